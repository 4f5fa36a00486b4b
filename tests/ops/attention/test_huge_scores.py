"""Finite scores and sinks of any size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests import support
from tests.support import compare, decoding, oracle
from tests.support.compare import assert_rounds_to

pytestmark = pytest.mark.metal

LENGTH = 300
# Each query's raw scores are its own size times the keys' ranks.
SIZES = np.resize([1.0, 3e4, -3e4, 7, 0.01, -7], LENGTH)
RANKS = np.minimum(np.arange(LENGTH) // 23, 11) + 1.0
SCALES = [0.3, 1e5, 1e11, 9e32]


def ranked(dtype, head_dim=64, heads=1):
    """Query, key and value in which many keys tie for each row's largest score, across several blocks."""
    query, key, value = (np.zeros((1, LENGTH, n, head_dim), dtype) for n in (heads, 1, 1))
    query[0, :, :, 0], key[0, :, 0, 0] = SIZES[:, None], RANKS
    return query, key, compare.normal(value.shape, dtype)


def assert_right(out, lse, expected):
    compare.assert_within(out, expected.out, 4 * jnp.finfo("float16" if out.dtype == "float32" else out.dtype).eps)
    np.testing.assert_allclose(lse, expected.lse, rtol=1e-6, atol=1e-5)


def test_all_scores_equal_and_huge(attend, implementation, dtype):
    x = jnp.full((1, 4, 1, 128), 30000, dtype)
    out, pullback = jax.vjp(attend, x, x, jnp.ones_like(x))
    assert_rounds_to(out, 1)
    gradients = pullback(jnp.ones_like(out))
    assert all(np.isfinite(x).all() for x in gradients)
    if not implementation.startswith("cuda"):
        assert_rounds_to(gradients[2], 1)


@pytest.mark.parametrize("head_dim", [64, 256, 512])
@pytest.mark.parametrize("is_causal", [False, True])
def test_scores_of_every_size(attend, head_dim, is_causal):
    arrays = ranked("bfloat16", head_dim)
    for scale, gain in ((0.3, 1), (1e5, 1), (1e11, 1), (1.0, 2.0**109)):
        query = (arrays[0] * gain).astype("bfloat16")
        call = functools.partial(attend, scale=scale, is_causal=is_causal, return_residual=True)
        (out, lse), pullback = jax.vjp(call, query, *arrays[1:])
        assert_right(out, lse, oracle.Attention(query, *arrays[1:], scale=scale, is_causal=is_causal))
        d_query, d_key, d_value = pullback((jnp.ones_like(out) / 2**20, jnp.zeros_like(lse)))
        assert all(np.isfinite(x).all() for x in (d_query, d_key, d_value))


@pytest.mark.parametrize(
    "options",
    [{"soft_cap": 1e30}, {"bias": np.zeros((LENGTH,), np.float32)}, {"sinks": np.ones(1, np.float32)}],
    ids=lambda options: next(iter(options)),
)
def test_with_a_traced_scale_and_options(attend, finest, options):
    query, key, value = (x.astype(finest) for x in ranked("bfloat16"))

    @jax.jit
    def run(scale):
        results, pullback = jax.vjp(
            lambda v: attend(query, key, v, scale=scale, **options, return_residual=True), value
        )
        return *results, pullback(jax.tree.map(jnp.ones_like, results))[0]

    for scale in (2.0**17, 2.0**40):
        out, lse, d_value = run(scale)
        assert_right(out, lse, oracle.Attention(query, key, value, scale=scale, **options))
        assert np.isfinite(d_value).all()


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("scale", SCALES)
def test_decoding(implementation, num_splits, scale):
    query, key, value = ranked("bfloat16", 512)
    query = query[:, :6].reshape(1, 1, 6, 512)
    expected = oracle.Attention(query, key, value, scale=scale)
    options = {"scale": scale, "num_splits": num_splits, "implementation": implementation, "return_residual": True}
    assert_right(*decoding.call(jaxattn.decode_attention, query, key, value, **options), expected)
    latent = np.concatenate([key[..., :1], value[..., 1:]], -1)
    rotary = np.zeros((1, 1, 6, 64), "bfloat16"), np.zeros((1, LENGTH, 64), "bfloat16")
    out, lse = decoding.call(jaxattn.mla_decode, query, rotary[0], latent[:, :, 0], rotary[1], **options)
    assert_right(out[..., 1:], lse, oracle.Attention(query, key, value[..., 1:], scale=scale))


@pytest.mark.parametrize("kernels", ["xla", "cuda", "cuda_sm80"])
@pytest.mark.parametrize("scale", SCALES)
def test_sparse_mla(kernels, scale):
    query, key, value = ranked("bfloat16", 128)
    query, latent = query[:, :64].reshape(1, 1, 64, 128), np.concatenate([key[..., :1], value[..., 1:]], -1)
    rotary = np.zeros((1, 1, 64, 64), "bfloat16"), np.zeros((1, LENGTH, 1, 64), "bfloat16")

    def attend(query, latent):
        options = {"scale": scale, "is_causal": False, "implementation": kernels, "return_residual": True}
        indices = np.arange(LENGTH).reshape(1, 1, 1, -1)
        return jaxattn.sparse_mla_attention(query, rotary[0], latent, rotary[1], None, indices, **options)

    with support.running(kernels):
        (out, lse), pullback = jax.vjp(attend, query, latent)
        assert_right(out[..., 1:], lse, oracle.Attention(query, key, value[..., 1:], scale=scale))
        assert all(np.isfinite(x).all() for x in pullback((jnp.ones_like(out) / 2**20, jnp.zeros_like(lse))))


def test_ring_attention(implementation):
    """The shards hold different numbers of the keys that tie."""
    arrays, options = ranked("bfloat16"), {"scale": 1e11, "is_causal": True}
    ring = functools.partial(jaxattn.ring_attention, axis_name="x", implementation=implementation, return_residual=True)
    results = jax.vmap(functools.partial(ring, **options), 1, 1, axis_name="x")(
        *(x.reshape(1, 3, -1, 1, 64) for x in arrays)
    )
    assert_right(*(jax.lax.collapse(x, 1, 3) for x in results), oracle.Attention(*arrays, **options))


@pytest.mark.parametrize("op", ["dot_product_attention", "with a bias", "ring_attention", "decode_attention"])
def test_huge_sinks(implementation, op):
    query, key, value = compare.inputs(batch=(1,), q_len=3, heads=3, kv_heads=1, dtype="bfloat16")
    sinks = np.array([2.4e38, np.inf, np.finfo(np.float32).max], np.float32)
    named = {"implementation": implementation, "return_residual": True}

    def attend(query, key, value, sinks):
        if op == "ring_attention":
            ring = functools.partial(jaxattn.ring_attention, axis_name="x", sinks=sinks, **named)
            return jax.vmap(ring, axis_name="x")(query, key, value)
        if op == "decode_attention":
            return jaxattn.decode_attention(query, key, value, sinks=sinks, **named)
        bias = np.zeros(3, np.float32) if op == "with a bias" else None
        return jaxattn.dot_product_attention(query, key, value, bias, sinks=sinks, **named)

    out, lse = attend(query, key, value, sinks)
    assert not np.asarray(out).any()
    np.testing.assert_array_equal(lse, np.broadcast_to(sinks, lse.shape))
    if op != "decode_attention":
        *gradients, d_sinks = jax.vjp(attend, query, key, value, sinks)[1]((jnp.ones_like(out), jnp.ones_like(lse)))
        assert not any(np.asarray(x).any() for x in gradients)
        np.testing.assert_allclose(d_sinks, 3, rtol=1e-6)


def test_merging_with_an_infinite_sink():
    out, lse = jaxattn.merge_attention(np.array([[[0.0]], [[5.0]]]), np.array([[np.inf], [1.0]]))
    assert (out.item(), lse.item()) == (0, np.inf)
