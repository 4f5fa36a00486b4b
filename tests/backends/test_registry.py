"""The registry: each entry runs the kernel that it names, and declines whatever it does not list."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn import gguf
from jaxattn._backends import platforms, registry
from jaxattn._backends.cuda.runtime import compiler
from jaxattn._backends.metal import self_test
from jaxattn._backends.metal.runtime import handler as metal_handler
from jaxattn._problems import Attention, Mode
from jaxattn._problems import attention as attention_problem
from jaxattn._transforms import autodiff
from tests.support import shaped


def attention(head_dim, value_dim, q_len=256):
    return jaxattn.dot_product_attention, [shaped(1, q_len, 4, head_dim), *cache(head_dim, value_dim)], {}


def mla(head_dim, rotary_dim, value_dim, q_len=256):
    queries = [shaped(1, q_len, 4, dim) for dim in (head_dim, rotary_dim)]
    return jaxattn.mla_attention, queries + cache(head_dim, rotary_dim, value_dim), {"scale": 0.1, "is_causal": False}


def short_sequences():
    heads = shaped(8, 49, 2, 24)
    yield jaxattn.dot_product_attention, [heads] * 3, {}
    yield jaxattn.mla_attention, [heads] * 5, {"scale": 0.1, "is_causal": False}


def cache(*dims):
    return [shaped(1, 2048, 1, dim) for dim in dims]


def quantized(*experts, rows=2):
    data = shaped(*experts, 64, 34, dtype="uint8")
    w = jax.eval_shape(functools.partial(gguf.QuantizedMatrix.from_bytes, qtype="Q8_0"), data)
    return gguf.matmul, [shaped(rows, 32), w], {"experts": [0, 1]} if experts else {}


def learned(op, args, options):
    """The same call with a `score_mod` that captures a further argument."""

    def call(table, *args, **options):
        return op(*args, **options, score_mod=lambda s, b, h, i, j: s + table[j - i])

    return call, [shaped(9), *args], options


def op_calls():
    """Functions with their arguments and options. Between them they reach every entry."""
    for head_dim, value_dim in ((64, 64), (192, 128), (128, 512), (512, 512)):
        yield attention(head_dim, value_dim)
        yield mla(head_dim - 32, 32, value_dim)
    yield from (attention(64, 64, q_len=1), mla(32, 32, 64, q_len=1), mla(64, 32, 64), mla(128, 64, 128), quantized())
    yield from (quantized(4), quantized(rows=9))
    yield from short_sequences()
    for head_dim in (64, 192):
        yield from (learned(*attention(head_dim, 64)), learned(*mla(head_dim - 32, 32, 64)))
    yield jaxattn.attention_with_weights, *attention(64, 64)[1:]
    yield jaxattn.decode_attention, *attention(64, 64, q_len=1)[1:]
    indices = [shaped(*shape, dtype="int32") for shape in ((2,), (2, 1), (3,))]
    yield jaxattn.ragged_paged_attention, [shaped(256, 4, 64), *cache(64, 64), *indices], {}
    queries = [shaped(1, 1, 64, 512), shaped(1, 1, 64, 64)]
    yield jaxattn.mla_decode, [*queries, shaped(1, 2048, 512), shaped(1, 2048, 64)], {"scale": 0.1}
    sparse = [*queries, *cache(512, 64), None, shaped(1, 1, 1, 64, dtype="int32")]
    yield jaxattn.sparse_mla_attention, sparse, {"scale": 0.1, "is_causal": False}


@functools.cache
def examples():
    """For each entry's index in the registry, a call that it was chosen for, with its shapes and target."""
    found, choose = {}, registry.choose

    def record(call, shapes, target):
        decision = choose(call, shapes, target)
        found.setdefault(registry.KERNELS.index(decision.entry), (call, shapes, target))
        return decision

    def train(op, args):
        floats = {i: x for i, x in enumerate(args) if isinstance(x, jax.Array) and x.dtype == jnp.bfloat16}
        results, pullback = jax.vjp(lambda floats: op(*(floats.get(i, x) for i, x in enumerate(args))), floats)
        return pullback(results)

    def move(op, args):
        return jax.jvp(lambda first: op(first, *args[1:]), args[:1], args[:1])

    targets = {"cuda": "sm_90", "cuda_sm80": "sm_80", "metal": "metal", "metal_scalar": "metal", "xla": "cpu"}
    with mock.patch.object(registry, "choose", record):
        for function, args, options in op_calls():
            for implementation, target in targets.items():
                op = functools.partial(function, **options, implementation=implementation)
                try:
                    for transform in (train, move):
                        jaxattn.explain(functools.partial(transform, op), args, target=target)
                except ValueError as error:
                    assert "cannot run this call" in str(error)
    return found


each_entry = pytest.mark.parametrize(
    "index",
    range(len(registry.KERNELS)),
    ids=[f"{entry.family.name}-{entry.problems[0].op}-{entry.kernel}" for entry in registry.KERNELS],
)


@each_entry
def test_an_unknown_operand_is_declined(index):
    entry, (call, shapes, target) = registry.KERNELS[index], examples()[index]
    assert entry.decline(call, shapes, target) is None
    extended = dataclasses.replace(call, inputs=(*call.inputs, "novelty"))
    assert "do not take novelty" in entry.decline(extended, {**shapes, "novelty": shaped(1)}, target)


@each_entry
def test_an_unknown_option_is_declined_unless_it_is_at_its_default(index):
    entry, (call, shapes, target) = registry.KERNELS[index], examples()[index]
    kind = dataclasses.make_dataclass("Extended", [("novelty", int, 0)], bases=(type(call.problem),), frozen=True)

    def reason(novelty):
        problem = kind(**vars(call.problem), novelty=novelty)
        return entry.decline(dataclasses.replace(call, problem=problem), shapes, target)

    assert reason(0) is None
    assert "do not take novelty" in reason(1)


@pytest.mark.parametrize("index", [i for i, entry in enumerate(registry.KERNELS) if entry.kernel])
def test_the_named_kernel_is_launched(index, monkeypatch):
    entry, (call, shapes, target) = registry.KERNELS[index], examples()[index]
    launched = []
    monkeypatch.setattr(compiler, "images", lambda kernels, _: launched.extend(kernels) or dict.fromkeys(kernels, b""))
    monkeypatch.setattr(metal_handler, "encode", lambda plan: launched.extend(plan.kernels) or b"")
    monkeypatch.setattr(self_test, "fault", lambda *_: None)
    arrays = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in shapes.items()}
    jax.eval_shape(lambda arrays: entry.run(call, arrays, target), arrays)
    assert entry.kernel in {kernel.name for kernel in launched}


@pytest.mark.parametrize("implementation", [None, "xla", "cuda"])
def test_an_operand_that_nothing_lists_is_an_error(implementation, monkeypatch):
    monkeypatch.setitem(attention_problem._ATTENTION_AXES, "novelty", ())
    problem = Attention(
        implementation=implementation, precision=jax.lax.Precision.DEFAULT, scale=1.0, q_offset=0, window=(None, None)
    )
    operands = dict.fromkeys(("query", "key", "value"), shaped(1, 8, 1, 64)) | {"novelty": shaped(1)}
    with pytest.raises(ValueError if implementation == "cuda" else NotImplementedError, match="do not take novelty"):
        jaxattn.explain(functools.partial(autodiff.apply, problem), operands, target="sm_90")


def test_every_op_and_pass_has_a_fallback():
    def covered(entries):
        return {(problem, mode) for entry in entries for problem in entry.problems for mode in entry.passes}

    everything = {(problem, mode) for problem, _ in covered(registry.KERNELS) for mode in Mode}
    assert covered(entry for entry in registry.KERNELS if entry.kernel is None) == everything


def test_the_released_custom_calls_stay():
    """Exported programs refer to them."""
    names = "flash_forward flash_backward weights_forward weights_backward quantized_matvec sparse_forward"
    names += " sparse_backward decode metal_forward metal_backward metal_vector"
    assert {f"jaxattn_{name}" for name in names.split()} <= set(platforms.CUSTOM_CALLS)
