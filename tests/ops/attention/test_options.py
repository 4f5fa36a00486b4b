"""Each option of `dot_product_attention` against the oracle, alone and together, on more than one tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.metal

B, T, S, H = 2, 270, 300, 4


def inputs(dtype, **changes):
    return compare.inputs(**{"q_len": T, "kv_len": S, "heads": H, "head_dim": 16, "dtype": dtype} | changes)


def ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(-1, 2, shape, np.int32)


def lengths(*values):
    return np.array(values, np.int32)


SCORE_OPTIONS = {"soft_cap": {"soft_cap": 1.5}}
"""Options that change scores. Each must be strong enough to matter on scores of size 1."""


@pytest.mark.parametrize("option", SCORE_OPTIONS)
@pytest.mark.parametrize(
    ("head_dim", "q_len", "kv_len", "has_bias"),
    [(64, 70, 72, False), (192, 70, 72, False), (512, 70, 72, False), (64, 70, 72, True), (64, 1, 1024, False)],
    ids=["fused", "split", "large-head", "stored-ds", "few-queries"],
)
def test_score_option_on_every_kernel(implementation, option, head_dim, q_len, kv_len, has_bias):
    arrays = inputs("bfloat16", batch=(1,), heads=2, q_len=q_len, kv_len=kv_len, head_dim=head_dim)
    bias = {"bias": normal((1, 2, q_len, kv_len), "bfloat16", 5)} if has_bias else {}
    compare.check(implementation, *arrays, **bias, **SCORE_OPTIONS[option])


@pytest.mark.parametrize("shape", [(B, H, T, S), (H, T, S), (B, 1, 1, S), (T, 1), ()], ids=str)
def test_bias(implementation, finest, shape):
    compare.check(implementation, *inputs(finest), bias=normal(shape, seed=5))


@pytest.mark.parametrize("shape", [(3, 1, 1, 131, 67), (2, H, 1, 67), (3, 2, 1, 131, 1)], ids=str)
def test_bias_that_some_batch_axes_share(implementation, finest, shape):
    arrays = inputs(finest, batch=(3, 2), q_len=131, kv_len=67)
    compare.check(implementation, *arrays, bias=normal(shape, seed=5))


@pytest.mark.parametrize(("element", "bias_dtype"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_bias_of_another_dtype(implementation, element, bias_dtype):
    compare.check(implementation, *inputs(element), bias=normal((1, 1, T, S), bias_dtype, 5), is_causal=True)


def test_bias_that_masks(implementation, finest):
    bias = np.where(ids(B, 1, T, S) > 0, -np.inf, normal((B, 1, T, S), seed=5))
    bias[0, 0, 3], bias[1, 0, 260], bias[1, 0, :9, :280] = -np.inf, np.finfo(np.float32).min, np.finfo(np.float32).min
    compare.check(implementation, *inputs(finest), bias=bias)


@pytest.mark.parametrize(
    "mask",
    [ids(B, H, T, S) > 0, ids(B, 1, 1, S), np.arange(T)[:, None] < np.arange(S) - 200],
    ids=["full", "integer-per-key", "with-empty-tiles"],
)
def test_mask(implementation, finest, mask):
    compare.check(implementation, *inputs(finest), mask=mask)


@pytest.mark.parametrize("scale", [0, -0.3, 0.7, np.array(-0.4, np.float32)], ids=repr)
def test_scale(implementation, scale):
    compare.check(implementation, *inputs("bfloat16", head_dim=64), scale=scale, is_causal=True)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"query_seq_lengths": lengths(100, 269)}, id="query"),
        pytest.param({"key_value_seq_lengths": lengths(1, 140), "is_causal": True, "q_offset": "end"}, id="key"),
        pytest.param({"query_seq_lengths": lengths(-5, 900), "key_value_seq_lengths": lengths(2**31 - 1, 7)}, id="far"),
        pytest.param({"segment_ids": (ids(B, T), ids(B, S, seed=1) * 2)}, id="scattered-segments"),
        pytest.param({"segment_ids": (np.arange(T) // 130, np.arange(S) // 130)}, id="packed-segments"),
        pytest.param({"soft_cap": 1.5}, id="soft-cap"),
        pytest.param({"sinks": np.array([-np.inf, 0, 6, 200], "f4"), "is_causal": True, "q_offset": -9}, id="sinks"),
    ],
)
def test_option(implementation, finest, options):
    compare.check(implementation, *inputs(finest), **options)


def test_one_array_of_segment_ids(implementation, finest):
    compare.check(implementation, *inputs(finest, q_len=20, kv_len=20), segment_ids=ids(B, 20))


def test_sinks_without_keys(implementation, finest):
    compare.check(implementation, *inputs(finest, q_len=3, kv_len=0), sinks=normal(H))


def everything(dtype):
    return {
        "bias": normal((B, 1, T, S), dtype, 5),
        "mask": ids(1, H, T, S) >= 0,
        "scale": np.array(0.3, dtype),
        "is_causal": True,
        "query_seq_lengths": lengths(T - 4, 131),
        "key_value_seq_lengths": lengths(200, S - 1),
        "local_window_size": (150, 3),
        "q_offset": "end",
        "segment_ids": (ids(B, T) % 2, ids(B, S, seed=1) % 2),
        "soft_cap": 4.0,
        "sinks": normal(H, dtype, 6),
        "score_mod": lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / 64,
        "mask_mod": lambda b, h, p, j: (p + j + h + b) % 5 != 0,
    }


SLOPE = {"score_mod_slope": lambda s, b, h, p, j: 1 + h / 4}


@pytest.mark.parametrize("element", ["float16", "float32", "float64"])
def test_everything_together(implementation, element):
    with jax.enable_x64(element == "float64"):
        options = everything(element)
        if element == "float64":  # JAX divides int32 by an int in float32.
            options["score_mod"] = lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / np.float64(64)
        compare.check(implementation, *inputs(element), **options, for_oracle=SLOPE)


@pytest.mark.parametrize("extras", ["plain", "everything"])
def test_padding_cannot_leak(attend, finest, extras):
    """NaN and infinities in every array's padding change no bit of any result or gradient."""
    options = everything(finest)
    if extras == "plain":
        options = {name: options[name] for name in ("query_seq_lengths", "key_value_seq_lengths", "bias")}
    arguments = dict(zip(("query", "key", "value"), inputs(finest), strict=True)) | options
    cotangents = tuple(compare.cotangents_for(*inputs(finest), "out", "lse").values())
    q_pad = np.arange(T) >= options["query_seq_lengths"][:, None]
    kv_pad = np.arange(S) >= options["key_value_seq_lengths"][:, None]
    padding = {
        "query": q_pad[..., None, None],
        "key": kv_pad[..., None, None],
        "value": kv_pad[..., None, None],
        "bias": q_pad[:, None, :, None] | kv_pad[:, None, None],
    }

    run = compare.differentiated(lambda **kwargs: attend(**kwargs, return_residual=True), arguments)
    clean = run(arguments, cotangents)
    assert all(np.isfinite(x).all() and np.any(x) for x in jax.tree.leaves((clean[0][0], clean[1])))
    for junk in (np.nan, np.inf, -np.inf):
        spoilt = {name: np.where(where, junk, arguments[name]) for name, where in padding.items()}
        d_out, d_lse = np.where(padding["query"], junk, cotangents[0]), np.where(q_pad[..., None], junk, cotangents[1])
        compare.assert_same_bits(run(arguments | spoilt, (d_out, d_lse)), clean)


def test_nan_that_is_seen_is_not_hidden(attend):
    query, key, value = inputs("bfloat16", q_len=5, kv_len=5, head_dim=64)
    key[0, 3] = np.nan
    out, lse = attend(query, key, value, is_causal=True, return_residual=True)
    expected = np.arange(5) >= np.array([[3], [5]])
    np.testing.assert_array_equal(jnp.isnan(out).all((2, 3)), expected)
    np.testing.assert_array_equal(jnp.isnan(lse).any(2), expected)
