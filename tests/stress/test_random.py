"""Seeded random calls of every op against the oracle. `--calls` says how many, and each test's name has its seed."""

import contextlib

import jax
import pytest

from tests import simulator, support
from tests.stress import near_misses, random_calls, slicing
from tests.stress.dice import Dice
from tests.support import compare

_OPS = (
    *("attention", "decode", "attention", "latent_decode", "attention", "mla", "tangent", "sparse"),
    *("attention", "weights", "attention", "quantized", "attention", "ring", "attention", "ragged"),
)
_ON_METAL = ("attention", "decode", "latent_decode")


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_call:
        return
    first, count = map(metafunc.config.getoption, ("first_call", "calls"))
    calls = []
    for seed in range(first, first + count):
        kind = seed // near_misses.CALLS_OF_A_KIND
        op = _OPS[kind % len(_OPS)]
        names = ["cuda"] * 4 + ["cuda_sm80"] * 2 + ["xla"] + ["metal"] * (op in _ON_METAL)
        name = Dice(0, kind).one_of(*names)
        marks = pytest.mark.xdist_group(f"kind{kind}")
        calls.append(pytest.param(op, name, seed, id=f"{op}-{name}-{seed}", marks=marks))
    metafunc.parametrize(("op", "name", "seed"), calls)


def _machine(name, kind, size):
    """A context that runs the implementation. Without a GPU, it simulates one of random architecture and size."""
    if name == "metal":
        return support.on_metal()
    if not support.is_simulated(name):
        return contextlib.nullcontext()
    if not simulator.available():
        pytest.skip("needs a CUDA device or the simulator")
    arch = 90 if name == "cuda" else kind.one_of(80, 86, 89, 90, 100, 120)
    return simulator.installed(arch, size.one_of(1, 2, 3, 7, 132), seed=size.seed())


@pytest.mark.sampled
def test_call(request, op, name, seed):
    kind = seed // near_misses.CALLS_OF_A_KIND
    slices = slicing.operands_as_slices() if seed % 2 else contextlib.nullcontext()
    try:
        with _machine(name, Dice(1, kind), Dice(2, seed)), slices, compare.listing_near_misses() as misses:
            getattr(random_calls, op)(name, Dice(3, kind), Dice(4, seed))
    finally:
        if seed % 64 == 0:
            jax.clear_caches()  # Each CPU executable holds memory mappings, and a process may have only so many.
    near_misses.record(request.node, name, bool(misses))
    if misses:
        pytest.xfail(f"outside the rule by rounding: {misses[0]}")


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float16", 0.02), ("bfloat16", 0.1)])
def test_a_wrong_result_is_no_near_miss(dtype, error):
    arrays = compare.inputs(dtype=dtype)
    expected, cotangents = compare.Expected(*arrays, precision="highest"), compare.cotangents_for(*arrays, "out")
    d_key = expected.exact.gradients(**cotangents)["key"]
    with compare.listing_near_misses():
        with pytest.raises(AssertionError, match=r"^out"):
            expected.check_results(out=(expected.exact.out * (1 + error)).astype(dtype))
        with pytest.raises(AssertionError, match=r"^gradient of key"):
            expected.check_gradients({"key": (d_key * (1 + error)).astype(dtype)}, cotangents)
