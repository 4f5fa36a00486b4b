"""Small inputs that attention libraries get wrong, with their exact answers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests import support
from tests.support import compare
from tests.support.compare import assert_rounds_to, ramp

pytestmark = pytest.mark.metal

LOWEST = np.finfo(np.float32).min


def rows(*values):
    """One value for each query, in the shape of an output."""
    return np.array(values)[:, None, None]


def gradients_of_sum(fn, *arrays):
    return jax.jit(jax.grad(lambda *xs: fn(*xs).astype(jnp.float32).sum(), range(len(arrays))))(*arrays)


@pytest.fixture(
    params=["dot_product_attention", pytest.param("attention_with_weights", marks=pytest.mark.no_metal_kernel)]
)
def either_op(request, attend, implementation):
    if request.param == "dot_product_attention":
        return attend
    return lambda *args, **options: jaxattn.attention_with_weights(*args, **options, implementation=implementation)[0]


@pytest.mark.parametrize(
    "hide", [{"mask": np.array([[True], [False]])}, {"bias": np.array([[0], [-np.inf]], "f4")}], ids=["mask", "bias"]
)
def test_row_with_no_key(either_op, dtype, hide):
    assert_rounds_to(either_op(*ramp(2, 4, dtype), **hide), rows(2.5, 0))
    d_query, d_key, d_value = gradients_of_sum(lambda *xs: either_op(*xs, **hide), *ramp(2, 4, dtype))
    assert_rounds_to(d_query, 0)
    assert_rounds_to(d_key, 0)
    assert_rounds_to(d_value, 0.25)


def test_huge_finite_bias(either_op, dtype):
    bias = np.full((2, 4), LOWEST)
    assert_rounds_to(either_op(*ramp(2, 4, dtype), bias), 2.5)
    assert_rounds_to(gradients_of_sum(either_op, *ramp(2, 4, dtype), bias)[2], 0.5)


def test_huge_float64_bias_stays_finite(either_op):
    bias = np.full((2, 4), np.finfo(np.float64).min)
    assert_rounds_to(either_op(*ramp(2, 4, "bfloat16"), bias), 2.5)
    with jax.enable_x64(True):
        assert_rounds_to(either_op(*ramp(2, 4, "bfloat16"), jnp.asarray(bias)), 2.5)


def test_whole_tile_masked_first(either_op, dtype):
    assert_rounds_to(either_op(*ramp(2, 200, dtype), np.where(np.arange(200) < 128, LOWEST, 0)), 164.5)


@pytest.mark.parametrize("bias", [LOWEST, -np.inf])
def test_several_tiles_masked_first(attend, finest, bias):
    assert_rounds_to(attend(*ramp(300, 700, finest), np.where(np.arange(700) < 600, bias, 0)), 650.5)


def test_causal_alignment(either_op, dtype):
    assert_rounds_to(either_op(*ramp(2, 5, dtype), is_causal=True), rows(1, 1.5))
    assert_rounds_to(either_op(*ramp(2, 5, dtype), is_causal=True, q_offset="end"), rows(2.5, 3))


def test_more_queries_than_keys(attend, dtype):
    out, lse = attend(*ramp(5, 2, dtype), is_causal=True, q_offset="end", return_residual=True)
    assert_rounds_to(out, rows(0, 0, 0, 1, 1.5))
    np.testing.assert_allclose(lse[0, :, 0], [-np.inf, -np.inf, -np.inf, 0, np.log(2)], atol=1e-6)


def test_cotangents_of_rows_with_no_key_are_ignored(implementation):
    """The cotangent of an infinite lse is itself infinite under most losses."""
    arrays = compare.inputs(q_len=5, kv_len=2, dtype="bfloat16")
    cotangents = compare.cotangents_for(*arrays, "out", "lse")
    cotangents["lse"][:, :3] = -np.inf
    compare.check(implementation, *arrays, cotangents=cotangents, is_causal=True, q_offset="end")


def test_window_on_its_own(attend, dtype):
    assert_rounds_to(attend(*ramp(5, 5, dtype), local_window_size=(1, 0)), rows(1, 1.5, 2.5, 3.5, 4.5))


def test_one_length_array_only(attend, dtype):
    arrays = ramp(2, 4, dtype, batch=2)
    assert_rounds_to(attend(*arrays, key_value_seq_lengths=np.array([1, 3])), rows(1, 2)[:, None])
    assert_rounds_to(attend(*arrays, query_seq_lengths=np.array([1, 2])), np.stack([rows(2.5, 0), rows(2.5, 2.5)]))


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_junk_in_padding(attend, dtype, junk):
    query, key, value = ramp(1, 8, dtype)
    out = attend(query, key.at[:, 6:].set(junk), value.at[:, 6:].set(junk), key_value_seq_lengths=np.array([6]))
    assert_rounds_to(out, 3.5)


def test_empty_sequence(attend, dtype):
    arrays = ramp(2, 4, dtype, batch=2)
    assert_rounds_to(attend(*arrays, key_value_seq_lengths=np.array([0, 3])), rows(0, 2)[:, None])
    assert_rounds_to(attend(*arrays, key_value_seq_lengths=np.array([0, 0])), 0)


@pytest.mark.parametrize("length", [1, 63, 65, 129, 192])
def test_lengths_off_the_tile(either_op, dtype, length):
    assert_rounds_to(either_op(*ramp(length, length, dtype)), (length + 1) / 2)


@pytest.mark.parametrize("head_dim", [19, 59, 72, 80, 511])
def test_odd_head_dims(either_op, dtype, head_dim):
    query = jnp.zeros((1, 1, 1, head_dim), dtype).at[..., -1].set(1)
    key = jnp.zeros((1, 2, 1, head_dim), dtype).at[:, 1, :, -1].set(math.log(3))
    value = jnp.zeros((1, 2, 1, head_dim), dtype).at[:, 1].set(4)
    assert_rounds_to(either_op(query, key, value, scale=1), 3)


@pytest.mark.parametrize(("head_dim", "value_dim"), [(128, 512), (192, 128), (576, 512)])
def test_value_head_dim_differs(either_op, dtype, head_dim, value_dim):
    out = either_op(*ramp(2, 4, dtype, head_dim=head_dim, value_dim=value_dim))
    assert out.shape == (1, 2, 1, value_dim)
    assert_rounds_to(out, 2.5)


@pytest.mark.parametrize("float32_bias", [False, True])
def test_broadcast_bias_gradient(either_op, dtype, float32_bias):
    bias = jnp.zeros((1, 2, 2, 4), "float32" if float32_bias else dtype)
    d_bias = gradients_of_sum(either_op, *ramp(2, 4, dtype, batch=3, heads=2, head_dim=8), bias)[3]
    assert (d_bias.shape, d_bias.dtype) == (bias.shape, bias.dtype)
    assert_rounds_to(d_bias, [-9, -3, 3, 9])


def test_grouped_heads_gradient(either_op, dtype):
    assert_rounds_to(gradients_of_sum(either_op, *ramp(4, 4, dtype, heads=6, kv_heads=2))[2], 3)


@pytest.mark.parametrize("axis", ["batch", "q_len", "kv_len", "heads", "all_heads", "head_dim", "value_dim"])
def test_zero_size_axes(either_op, axis):
    sizes = {"batch": {"batch": (2, 0)}, "all_heads": {"heads": 0, "kv_heads": 0}}.get(axis, {axis: 0})
    shape = {"q_len": 3, "kv_len": 4, "head_dim": 8, "value_dim": 8, "dtype": "bfloat16"} | sizes
    query, key, value = compare.inputs(**shape)
    value = np.ones_like(value)
    out = either_op(query, key, value)
    assert out.shape == (*query.shape[:-1], value.shape[-1])
    assert_rounds_to(out, 0 if axis == "kv_len" else 1)
    gradients = gradients_of_sum(either_op, query, key, value)
    assert [x.shape for x in gradients] == [query.shape, key.shape, value.shape]
    assert_rounds_to(gradients[2], 1.5 if axis == "head_dim" else 0)
    assert not any(np.asarray(x).any() for x in gradients[:2])


@pytest.mark.parametrize("axis", ["batch", "heads"])
@pytest.mark.gpu
@pytest.mark.no_metal_kernel
@pytest.mark.xdist_group("large")  # Its scratch takes gigabytes, which the large tests' worker may hold for good.
def test_more_than_65535_sequences_or_heads(implementation, axis):
    sizes = {"batch": (66000,), "heads": 1, "kv_heads": 1} if axis == "batch" else {"heads": 66000, "kv_heads": 66000}
    arrays = compare.inputs(**{"batch": (1,), "q_len": 2, "kv_len": 3, "head_dim": 8, "dtype": "bfloat16"} | sizes)
    compare.check(implementation, *arrays)
    compare.check_weights(implementation, *arrays)


@pytest.mark.gpu
@support.large
@pytest.mark.parametrize("kernels", ["cuda", "cuda_sm80"])
def test_offsets_past_32_bits(kernels):
    """The last sequence starts past element 2^31 of the keys."""
    batch = 2**31 // (1024 * 128) + 1

    @jax.jit
    def run():
        positions = jnp.arange(1024)[:, None, None]
        is_last = jnp.arange(batch)[:, None, None, None] == batch - 1
        value = jnp.broadcast_to(jnp.where(is_last, positions % 64 + 1, 0), (batch, 1024, 1, 128)).astype("bfloat16")
        query = jnp.zeros((batch, 1, 1, 128), "bfloat16")
        return jaxattn.dot_product_attention(query, value, value, implementation=kernels)

    out = run()
    assert_rounds_to(out[-1], 32.5)
    assert_rounds_to(out[:-1], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_repeatability(either_op, is_causal, kv_heads):
    arrays = compare.inputs(batch=(1,), q_len=1024, heads=4, kv_heads=kv_heads, dtype="bfloat16")

    @jax.jit
    def run(*arrays):
        out, pullback = jax.vjp(lambda *xs: either_op(*xs, is_causal=is_causal), *arrays)
        return out, pullback(out)

    first = run(*arrays)
    for _ in range(29):
        compare.assert_same_bits(run(*arrays), first)
