"""Tests the GPU once in each process, before any call relies on it.

Asking Metal for the GPU's family would prove nothing, because virtual GPUs under-report theirs.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.support import Run
from jaxattn._backends.common.target import Target, Unusable
from jaxattn._backends.metal import attention, score_options
from jaxattn._backends.metal.runtime import entry_point, handler
from jaxattn._plan import Plan
from jaxattn._problems import Arrays, Attention, Call

_PROBES = ("loaded plain", "loaded transposed", "set by lane", "set by lane, transposed")


def guarded(variant: str, run: Callable[[Call, Arrays], Arrays]) -> Run:
    """Wraps `run` for the registry, so that it raises `Unusable` if the variant fails its self-test."""

    def checked(call: Call, arrays: Arrays, target: Target) -> Arrays:
        if found := fault(variant):
            raise Unusable(found)
        return run(call, arrays)

    return checked


@functools.cache
def fault(variant: str) -> str | None:
    """Why the "matrix" or "scalar" variant cannot be trusted on this GPU, or None."""
    try:
        found = (probe() if variant == "matrix" else None) or _attention(variant)
    except Unusable as error:
        found = str(error)
    return found and f"the Metal self-test failed: {found}"


def probe() -> str | None:
    """Checks the lane layout of `simdgroup_matrix`. The operands are small integers, so the matmuls are exact."""
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 8, 8)).astype(np.float32)
    inputs, outputs = {"a": a, "b": b}, {"results": jax.ShapeDtypeStruct((4, 8, 8), np.float32)}
    params = score_options.pointers({**inputs, **outputs}, "a", "b", "results")
    step = entry_point.launch("arch/probe", {"Element": a.dtype, "SLICES": 1}, params, threadgroups=1, threads=32)
    results = handler.run_now(Plan("metal_probe", inputs, outputs, [step]), inputs)["results"]
    wrong = [how for how, x, y in zip(_PROBES, results, [a @ b, a @ b.T] * 2, strict=True) if not (x == y).all()]
    return f"an 8x8 simdgroup_matrix matmul is wrong with its operand {', and '.join(wrong)}" if wrong else None


def _attention(variant: str) -> str | None:
    """Checks a small forward pass that has two tiles with tails, two slices, and a first query that sees no key."""
    length, head_dim = 41, 192
    query, key, value = np.random.default_rng(0).uniform(-1, 1, (3, length, head_dim)).astype(jnp.bfloat16)
    inputs = {"query": query[None, :, None], "key": key[None, :, None], "value": value[None, :, None]}
    problem = Attention(
        implementation=None, precision=jax.lax.Precision.HIGHEST, scale=0.25, q_offset=-1, window=(None, 0)
    )
    found = handler.run_now(attention.plan_forward(FlashGeometry.of(problem, inputs), variant), inputs)

    q, k, v = (x.astype(np.float64) for x in (query, key, value))
    probs = np.tril(np.exp(0.25 * q @ k.T), -1)
    row_sums = probs.sum(-1)
    with np.errstate(divide="ignore"):
        exact = {"out": probs @ v / np.where(row_sums, row_sums, 1)[:, None], "lse": np.log(row_sums)}
    for name, tolerance in {"out": 2**-8, "lse": 1e-4}.items():
        if not np.allclose(found[name].astype(np.float64).squeeze(), exact[name], rtol=0, atol=tolerance):
            return f"`{name}` of a small attention differs from the reference"
    return None
