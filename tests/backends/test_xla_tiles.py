"""The tiles of `jax.numpy` on a CPU and on a plugin's device. All other tests have an accelerator's smaller ones."""

import functools
import math
import re
from unittest import mock

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends import platforms
from jaxattn._backends.common.target import Target
from jaxattn._backends.xla import tile_sizes
from tests.support import compare, shaped

CPUS = tile_sizes._CPUS  # This is read before conftest.py changes it.
on_xla = functools.partial(jaxattn.dot_product_attention, implementation="xla")


@pytest.fixture(scope="module", autouse=True)
def _own_tiles():
    jax.clear_caches()
    with mock.patch.object(tile_sizes, "_CPUS", CPUS), jax.default_device(jax.devices("cpu")[0]):
        yield


def training(x, platform="cpu", **options):
    def step(query, key, value, d_out):
        out, pullback = jax.vjp(functools.partial(on_xla, **options), query, key, value)
        return out, pullback(d_out)

    return jax.jit(step).trace(x, x, x, x).lower(lowering_platforms=(platform,))


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_short_call_trains_with_six_matmuls_and_transposes_no_scores(is_causal):
    """`jax.nn` has six too, but transposes P and dS. XLA is slow if dK and dV come out with their keys first."""
    text = training(shaped(2, 512, 3, 32, dtype="float32"), is_causal=is_causal).compile().as_text()
    matmuls = sorted(re.findall(r"(\d+,\d+)\]\S* dot\(", text))
    assert matmuls == ["32,512"] * 2 + ["512,32"] * 2 + ["512,512"] * 2
    assert not re.search(r"512,512\]\S* (transpose|copy)\(| while\(", text)


def test_a_long_call_needs_little_temporary_memory():
    compiled = training(shaped(1, 16384, 4, 64, dtype="float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 2**20


@pytest.mark.parametrize("deviation", [1, 1e10])
def test_the_fused_softmax(deviation):
    """XLA fuses only arrays of some size. Huge scores would overflow if their scaling were fused unrounded."""
    query, key, value = compare.inputs(batch=(2,), q_len=300, kv_len=310, heads=4, kv_heads=2, head_dim=32)
    if deviation == 1:
        compare.check("xla", query, key, value, return_residual=False)
    else:
        compare.Expected(query * deviation, key, value).check_results(
            out=jax.jit(on_xla)(query * deviation, key, value)
        )


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "q_offset": -3}], ids=str)
def test_the_fused_softmax_with_constant_operands(options):
    """Without a backward pass XLA fuses PV too. The cotangent of a sum is a scalar that it has to broadcast."""
    query, key, value = compare.inputs(batch=(2,), q_len=300, kv_len=310, heads=2, kv_heads=2, head_dim=32)
    out = jax.jit(lambda *xs: on_xla(*xs, jax.numpy.full(value.shape, 0.5, value.dtype), **options))(query, key)
    compare.Expected(query, key, np.full_like(value, 0.5), **options).check_results(out=out)
    found = jax.jit(jax.grad(lambda x: on_xla(**x, **options).sum()))({"query": query, "key": key, "value": value})
    compare.Expected(query, key, value, **options).check_gradients(found, {"out": np.ones_like(query)})


def test_the_fused_softmax_with_empty_rows_and_hidden_nan():
    query, key, value = compare.inputs(batch=(2,), q_len=300, kv_len=310, heads=4, kv_heads=2, head_dim=32)
    bias = compare.normal((4, 300, 310))
    bias[:, 7], bias[..., 9] = -np.inf, -np.inf
    cotangents = compare.cotangents_for(query, key, value, "out")
    clean = compare.check("xla", query, key, value, bias=bias, cotangents=cotangents, return_residual=False)
    query[:, 7], cotangents["out"][:, 7], key[:, 9], value[:, 9] = np.nan, np.nan, np.inf, np.nan
    arguments = {"query": query, "key": key, "value": value, "bias": bias}
    spoiled = compare.differentiated(on_xla, arguments)(arguments, cotangents["out"])
    compare.assert_same_bits(jax.tree.leaves(spoiled), jax.tree.leaves(clean))


def test_a_forward_pass_on_whole_rows_serves_a_backward_pass_on_tiles():
    compare.check("xla", *compare.inputs(batch=(1,), q_len=610, kv_len=1000, heads=1, kv_heads=1, head_dim=8))


def largest_array(text):
    return max(math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)xf32>", text))


def test_a_plugin_gets_no_loop_where_one_tile_fits():
    assert "stablehlo.while" not in training(shaped(2, 2048, 8, 64), "mps", is_causal=True).as_text()
    assert "stablehlo.while" in training(shaped(2, 2048, 8, 64), "tpu", is_causal=True).as_text()
    query, cache = shaped(1, 1, 8, 64), shaped(1, 32768, 8, 64)
    decoding = jax.jit(jaxattn.decode_attention).trace(query, cache, cache, shaped(1, dtype="int32"))
    assert "stablehlo.while" not in decoding.lower(lowering_platforms=("mps",)).as_text()


@pytest.mark.parametrize("shape", [(1, 32768, 8, 64), (64, 1024, 12, 64), (3, 5000, 5, 128)], ids=str)
def test_a_plugin_s_tiles_are_as_large_as_their_bound_allows(shape):
    assert 2**24 < largest_array(training(shaped(*shape), "mps").as_text()) <= 2**26


def test_a_plugin_s_tiles_give_the_right_results(monkeypatch):
    monkeypatch.setattr(platforms, "target_for", lambda platform: Target("mps"))
    monkeypatch.setattr(tile_sizes, "_PLUGIN_SCORES", 2 * 300 * 300)
    arrays = compare.inputs(batch=(1,), q_len=590, kv_len=570, heads=2, kv_heads=1, head_dim=8)
    compare.check("xla", *arrays, local_window_size=(200, 3))
