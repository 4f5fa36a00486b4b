"""Operands that are slices of larger arrays, and results that are written into them.

From jax 0.11.2 on, XLA's GPU compiler fuses such slices and writes into a custom call, which then gets addresses inside
the larger arrays. The first tests read that compiler's output, and need only its plugin: scripts/test-gpu-compiler.
"""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn
from tests.support import absent_gpus, compare

KERNELS = pytest.mark.parametrize("kernels", ["cuda", "cuda_sm80"])
ROWS = (1, 1024, 8, 128)
LATENT, ROTARY = (1, 256, 512), (1, 256, 64)


@pytest.fixture
def compile_for_gpu():
    """Gives XLA's optimised program for a function of arrays with these shapes."""
    with absent_gpus.h100s(1) as devices:
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P())

        def compiled(fn, *shapes):
            return (
                jax.jit(fn).lower(*(jax.ShapeDtypeStruct(x, "bfloat16", sharding=sharding) for x in shapes)).compile()
            )

        yield compiled


def fused_into_calls(compiled):
    """The slices and writes that share a fusion with one of our calls."""
    text = compiled.as_text()
    assert 'custom_call_target="jaxattn' in text
    fusions = [body for body in re.findall(r"^%dynamic-slice-fusion.*?^}", text, re.S | re.M) if "jaxattn" in body]
    return [name for body in fusions for name in re.findall(r" ((?:dynamic-update-|dynamic-)?slice)\(", body)]


def ops(kernels):
    """Each op that has a kernel, as a function of three arrays like ROWS, with one result like them."""
    named = {"implementation": kernels}
    attend = functools.partial(jaxattn.dot_product_attention, **named)
    indices = np.broadcast_to(np.arange(0, 1024, 16), (1, 1024, 8, 64))
    return {
        "attention": attend,
        "gradient": lambda q, k, v: jax.vjp(lambda k: attend(q, k, v), k)[1](q)[0],
        "weights": lambda q, k, v: jaxattn.attention_with_weights(q, k, v, **named)[0],
        "decode": lambda q, k, v: jaxattn.decode_attention(q, k, v, **named),
        "mla": lambda q, k, v: jaxattn.mla_attention(q, q, k, k, v, scale=0.05, **named),
        "sparse": lambda q, k, v: jaxattn.sparse_mla_attention(q, q, k, k, v, indices, scale=0.05, **named),
    }


def overwriting(op, x):
    y = 2 * x
    return y.at[2].set(op(y[0], y[1], y[2]))


def overwriting_in_a_loop(op, x):
    def step(i, y):
        rows = lax.dynamic_index_in_dim(y, i, keepdims=False, allow_negative_indices=False)
        return lax.dynamic_update_index_in_dim(y, op(rows, rows, rows), i, 0, allow_negative_indices=False)

    return lax.fori_loop(0, len(x), step, x)


PROGRAMS = pytest.mark.parametrize("program", [overwriting, overwriting_in_a_loop])


@PROGRAMS
@pytest.mark.parametrize("op", ops(None))
def test_no_write_is_fused_into_a_call(compile_for_gpu, program, op):
    fused = fused_into_calls(compile_for_gpu(functools.partial(program, ops("cuda")[op]), (3, *ROWS)))
    assert fused
    assert "dynamic-update-slice" not in fused


@PROGRAMS
def test_xla_would_fuse_the_write(compile_for_gpu, program):
    with mock.patch.object(lax, "optimization_barrier", lambda x: x):
        compiled = compile_for_gpu(functools.partial(program, ops("cuda")["attention"]), (3, *ROWS))
    assert "dynamic-update-slice" in fused_into_calls(compiled)


def test_a_shifted_bias_is_copied_by_xla(compile_for_gpu):
    def attend(x, bias):
        return jaxattn.dot_product_attention(x, x, x, bias[:, None, None, 1:], implementation="cuda")

    assert fused_into_calls(compile_for_gpu(attend, ROWS, (1, 1025))) == []


@pytest.mark.parametrize("op", [jaxattn.decode_attention, jaxattn.dot_product_attention])
def test_a_layer_of_a_stacked_cache_is_not_copied(compile_for_gpu, op):
    def one_layer(query, keys, values):
        return op(query, keys[2], values[2], implementation="cuda")

    def all_layers(query, *caches):
        return lax.scan(lambda x, layer: (op(x, *layer, implementation="cuda"), None), query, caches)[0]

    layer = (2, 16384, 8, 128)
    for step in (one_layer, all_layers):
        compiled = compile_for_gpu(step, (2, 1, 32, 128), (4, *layer), (4, *layer))
        assert compiled.memory_analysis().temp_size_in_bytes < np.prod(layer) / 4


# ---------------------------------------------------------------- on a GPU


def as_with_copies(op):
    """Runs `op` as a program of its own, on copies of its operands."""
    return lambda *arrays: jax.block_until_ready(jax.jit(op)(*map(jnp.array, arrays)))


@pytest.mark.gpu
@KERNELS
@pytest.mark.parametrize("op", ops(None))
def test_results_written_over_operands(kernels, op):
    op, x = ops(kernels)[op], jnp.asarray(compare.normal((3, *ROWS), "bfloat16"))
    compare.assert_same_bits(jax.jit(functools.partial(overwriting, op))(x), overwriting(as_with_copies(op), x))
    looped = jax.jit(functools.partial(overwriting_in_a_loop, op))(x)
    compare.assert_same_bits(looped, jnp.stack([as_with_copies(op)(rows, rows, rows) for rows in x]))


@pytest.mark.gpu
def test_a_long_result_written_over_its_values():
    """With more tiles than SMs, later tiles would read what earlier ones wrote."""
    op, x = ops("cuda")["attention"], jnp.asarray(compare.normal((3, 1, 4096, 8, 128), "bfloat16"))
    compare.assert_same_bits(jax.jit(functools.partial(overwriting, op))(x), overwriting(as_with_copies(op), x))


def cut(flat, *shapes):
    """Misaligned slices: the first starts one element past a multiple of 16 bytes, and each next one three more."""
    starts = np.cumsum([1, *(np.prod(shape) + 3 for shape in shapes)])
    return [flat[start : start + np.prod(shape)].reshape(shape) for start, shape in zip(starts, shapes, strict=False)]


@pytest.mark.gpu
@KERNELS
@pytest.mark.parametrize("op", [*ops(None), "bias", "mla_decode"])
@pytest.mark.parametrize("in_a_graph", [False, True])
def test_operands_that_are_not_aligned(kernels, op, in_a_graph):
    named = {"implementation": kernels}
    others = {
        "bias": (functools.partial(jaxattn.dot_product_attention, **named), [*[ROWS] * 3, (1, 1, 1, 1024)]),
        "mla_decode": (
            functools.partial(jaxattn.mla_decode, scale=0.05, **named),
            [(1, 1, 16, 512), (1, 1, 16, 64), LATENT, ROTARY],
        ),
    }
    op, shapes = others.get(op) or (ops(kernels)[op], [ROWS] * 3)
    flats = [jnp.asarray(compare.normal(2**22, "bfloat16", seed)) for seed in range(2)]
    options = {"xla_gpu_graph_min_graph_size": 1} if in_a_graph else {"xla_gpu_enable_command_buffer": ""}
    program = jax.jit(lambda flat: op(*cut(flat, *shapes))).lower(flats[0]).compile(options)
    for flat in flats * 2:
        compare.assert_same_bits(program(flat), as_with_copies(op)(*cut(flat, *shapes)))
