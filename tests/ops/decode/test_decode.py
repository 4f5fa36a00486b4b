"""`decode_attention` against the oracle, on every implementation. All padding holds junk."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxattn
from tests import support
from tests.support import compare, decoding
from tests.support.decoding import check

pytestmark = pytest.mark.metal

RAGGED = [2100, 0, 17, 1, 64]  # The longest is long enough for the split-KV scheduler to split it.


@pytest.mark.parametrize("page_size", [None, 1, 5, 400])
def test_pages_of_any_size(implementation, page_size):
    check(implementation, RAGGED, page_size=page_size)


def test_each_dtype(implementation, dtype):
    check(implementation, RAGGED, page_size=16, q_len=2, heads=32, kv_heads=8, head_dim=128, dtype=dtype)


def test_float64(x64):
    check("xla", RAGGED, page_size=7, q_len=2, dtype="float64", sinks=np.arange(4.0))


def test_no_lengths_means_a_full_cache(implementation):
    query, key, value = compare.inputs(q_len=2, kv_len=333, dtype="bfloat16")
    out = jaxattn.decode_attention(query, key, value, implementation=implementation)
    decoding.expected(implementation, query, key, value, [333, 333]).check_results(out=out)


@pytest.mark.parametrize("page_size", [None, 4])
def test_junk_in_padding(implementation, dtype, page_size):
    query, key, value = map(np.asarray, compare.ramp(1, 16, dtype))
    caches, table = decoding.stored([key, value], [6], page_size)
    out = jaxattn.decode_attention(query, *caches, [6], page_table=table, implementation=implementation)
    compare.assert_rounds_to(out, 3.5)


@pytest.mark.parametrize("page_size", [None, 4])
def test_empty_sequences(implementation, dtype, page_size):
    query, key, value = map(np.asarray, compare.ramp(1, 16, dtype, batch=2))
    for lengths, means, lses in (([0, 3], [0, 2], [-np.inf, np.log(3)]), ([0, 0], [0, 0], [-np.inf] * 2)):
        caches, table = decoding.stored([key, value], lengths, page_size)
        out, lse = jaxattn.decode_attention(
            query, *caches, lengths, page_table=table, implementation=implementation, return_residual=True
        )
        compare.assert_rounds_to(out, np.reshape(means, (2, 1, 1, 1)))
        compare.assert_within(lse.ravel(), lses, 1e-6)


@pytest.mark.parametrize("page_size", [None, 8])
def test_lengths_are_clamped(implementation, page_size):
    check(implementation, [2**31 - 1, -(2**31), 161, -1, 160], capacity=160, page_size=page_size)


def test_wide_integers_saturate(implementation):
    query, key, value = compare.ramp(1, 8, "bfloat16", batch=2)
    lengths = np.array([2**32 + 3, 3], np.uint64)
    out = jaxattn.decode_attention(query, key, value, lengths, implementation=implementation)
    compare.assert_rounds_to(out, np.reshape([4.5, 2], (2, 1, 1, 1)))


@pytest.mark.parametrize("window", [None, 3])
def test_an_overrun_does_not_shift_the_queries(implementation, attend, window):
    """The queries have positions 6 to 9, and the cache ends with key 7."""
    arrays, lengths = compare.ramp(4, 8, "bfloat16"), np.array([10])
    right = np.reshape([4, 4.5, 4.5, 4.5] if window is None else [5.5, 6.5, 7, 7.5], (4, 1, 1))
    decoded = jaxattn.decode_attention(*arrays, lengths, local_window_size=window, implementation=implementation)
    compare.assert_rounds_to(decoded, right)
    options = {"key_value_seq_lengths": lengths, "local_window_size": window, "is_causal": True, "q_offset": "end"}
    compare.assert_rounds_to(attend(*arrays, **options), right)


def test_an_overrun_of_a_latent_cache(implementation):
    latent = decoding.Latent([130, 128, 2**31 - 1], capacity=128, page_size=16, q_len=4)
    latent.check(implementation)
    latent.check_partials(implementation, 3)


def test_a_missing_page_is_not_another_sequences(implementation):
    pool = np.zeros((3, 4, 1, 64), "bfloat16")
    pool[0] = 777
    options = {"page_table": np.array([[2, -1]]), "implementation": implementation}
    assert not jaxattn.decode_attention(pool[None, 1, :1], pool, pool, np.array([5]), **options).any()


def with_holes(table, pages):
    """Points some of the table's entries, and all of the second sequence's, outside the pool. Says which are kept."""
    is_kept = np.random.default_rng(0).random(table.shape) < 0.7
    is_kept[1] = False
    return np.where(is_kept, table, np.resize([*decoding.WILD_ENTRIES, pages], table.shape)).astype(np.int32), is_kept


@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_pages_outside_the_pool_are_hidden(implementation, page_size):
    lengths, query = np.array([230, 100, 7]), compare.normal((3, 2, 4, 64), "bfloat16")
    key, value = (compare.normal((3, 240, 2, 64), "bfloat16", seed) for seed in (1, 2))
    pools, table = decoding.stored([key, value], lengths, page_size)
    table, is_kept = with_holes(table + 1, len(pools[0]) + 1)
    pools = [np.concatenate([np.full_like(x[:1], np.nan), x]) for x in pools]
    options = {"implementation": implementation, "score_mod": lambda s, b, h, i, j: s / 2 + 1}
    out, lse = decoding.call(
        jaxattn.decode_attention, query, *pools, lengths, page_table=table, **options, return_residual=True
    )
    mask = is_kept.repeat(page_size, 1)[:, None, None]
    decoding.expected(
        implementation, query, key, value, lengths, mask=mask, score_mod=options["score_mod"]
    ).check_results(out=out, lse=lse)


@pytest.mark.parametrize("page_size", [1, 16])
def test_latent_pages_outside_the_pool_are_hidden(implementation, page_size):
    latent = decoding.Latent([230, 100, 7], capacity=240, page_size=page_size, q_len=2)
    table, is_kept = with_holes(latent.options["page_table"], len(latent.arrays[2]))
    options = latent.options | {"page_table": table, "implementation": implementation, "return_residual": True}
    out, lse = decoding.call(jaxattn.mla_decode, *latent.arrays, **options)
    latent.expected(implementation, mask=is_kept.repeat(page_size, 1)[:, None, None]).check_results(out=out, lse=lse)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": False},
        {"local_window_size": (70, None)},
        {"local_window_size": (0, 1), "is_causal": False},
    ],
    ids=str,
)
def test_several_queries(implementation, options):
    check(implementation, [2100, 0, 2, 73, 75], q_len=4, page_size=8, **options)


@pytest.mark.parametrize("options", [{}, {"is_causal": False, "local_window_size": (70, None)}], ids=str)
def test_padded_queries(implementation, options):
    counts = np.int32([2, 4, 0, 1, 3, -1, 6])
    check(implementation, [2100, 73, 9, 1, 2, 5, 80], q_len=4, page_size=8, query_seq_lengths=counts, **options)


def test_padded_queries_of_a_latent_cache(implementation):
    latent = decoding.Latent([130, 2, 70, 9], page_size=16, q_len=4)
    latent.check(implementation, query_seq_lengths=np.int32([1, 2, 4, 0]))


def test_a_padded_update_and_padded_queries_agree(implementation):
    query, key, value = compare.ramp(4, 4, "bfloat16", batch=2)
    counts = np.array([2, 3])
    caches = [jaxattn.update_cache(jnp.full_like(x, jnp.nan), x, 0, lengths=counts) for x in (key, value)]
    out = jaxattn.decode_attention(query, *caches, counts, query_seq_lengths=counts, implementation=implementation)
    compare.assert_rounds_to(out, np.reshape([1, 1.5, 0, 0, 1, 1.5, 2, 0], (2, 4, 1, 1)))


@pytest.mark.no_metal_kernel
def test_a_fused_cache(implementation):
    check(implementation, RAGGED, is_fused=True, head_dim=20, kv_heads=4)


@pytest.mark.no_metal_kernel
@pytest.mark.parametrize("page_size", [None, 16])
def test_many_queries(implementation, page_size):
    options = {"query_seq_lengths": np.int32([70, 1, 0, 33, 75]), "sinks": np.float32([-np.inf, 0.5, 7, -2])}
    check(implementation, [300, 700, 9, 33, 90], q_len=70, page_size=page_size, **options if page_size else {})


@pytest.mark.slow
def test_a_wide_table():
    check("xla", [4500, 0, 300], capacity=4800, page_size=16, head_dim=8, local_window_size=(4000, None))
    check("xla", [70_000], head_dim=8, heads=1, kv_heads=1, local_window_size=(5000, None))


def test_soft_cap_and_sinks(implementation):
    sinks = np.array([-np.inf, 0.5, 7, -2], np.float32)
    check(implementation, RAGGED, soft_cap=1.5, sinks=sinks)


@pytest.mark.parametrize("scale", [np.array(0.3, np.float32), 0.0, -0.2], ids=["traced", "zero", "negative"])
def test_scale(implementation, scale):
    check(implementation, RAGGED, scale=scale)


@pytest.mark.parametrize("shape", [(3, 4, 2, 2104), (4, 1, 2104), (3, 1, 2, 1)], ids=str)
def test_bias_and_mask(implementation, shape):
    bias = compare.normal(shape, "float32", 5)
    bias[compare.normal(shape, seed=6) > 1] = -np.inf
    mask = compare.normal(shape, seed=7) > -0.5
    check(implementation, [2100, 0, 40], capacity=2104, page_size=8, q_len=2, bias=bias, mask=mask)


def test_a_huge_bias_loses_no_count_of_keys_between_splits(implementation):
    query, key, value = compare.ramp(2, 200, "bfloat16", heads=4, kv_heads=2)
    hidden = np.finfo(np.float32).min
    bias = np.stack([np.full(200, hidden), np.where(np.arange(200) < 128, hidden, 0)]).astype(np.float32)
    out = jaxattn.decode_attention(
        query, key, value, bias=bias, mask=np.ones(200, bool), num_splits=3, implementation=implementation
    )
    compare.assert_rounds_to(out, np.reshape([100, 164.5], (2, 1, 1)))


def test_score_mod(implementation):
    slopes, shifts = np.float32([0.1, 0.02, 0, -0.01]), np.float32([1, -2, 3, 0, 5])

    def alibi(score, batch, head, q_pos, kv_pos):
        xp = np if isinstance(score, np.ndarray) else jnp
        return score + xp.asarray(slopes)[head] * (kv_pos - q_pos) + xp.asarray(shifts)[batch]

    check(implementation, RAGGED, q_len=2, page_size=16, score_mod=alibi)


@pytest.mark.parametrize(("key_dtype", "value_dtype"), [("float8_e4m3fn", "int8"), ("int8", "float8_e4m3fn")])
def test_narrow_caches(implementation, key_dtype, value_dtype):
    scales = {"key_scale": np.float32([1 / 64, -1 / 100]), "value_scale": np.array(0.03, np.float32)}
    check(implementation, RAGGED, page_size=16, key_dtype=key_dtype, value_dtype=value_dtype, **scales)


@pytest.mark.parametrize(("key_dtype", "value_dtype"), [("float8_e4m3fn", "int8"), ("int8", "float8_e4m3fn")])
def test_every_narrow_value_is_exact(implementation, dtype, key_dtype, value_dtype):
    """A sequence of one token has its value as `out`, and with a one-hot query a column of its key as `lse`."""
    codes = np.arange(256, dtype=np.uint8)
    column = np.arange(64) == (codes % 64)[:, None]
    key, value = (
        np.where(column, codes[:, None], 0).astype(np.uint8).view(jnp.dtype(x)) for x in (key_dtype, value_dtype)
    )
    query, key, value = (
        np.tile(x[:, None, None], (1, 1, n, 1)) for x, n in ((column.astype(dtype), 4), (key, 2), (value, 2))
    )
    scales = {"scale": 1.0, "key_scale" if key_dtype == "int8" else "value_scale": 1.0}
    out, lse = jaxattn.decode_attention(
        query, key, value, **scales, implementation=implementation, return_residual=True
    )
    keys, values = (codes.view(jnp.dtype(x)).astype(np.float32) for x in (key_dtype, value_dtype))
    np.testing.assert_allclose(lse[:, 0, 0], keys, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(
        np.asarray(out, np.float32)[:, 0, 0][column], values + 0 * keys, rtol=1e-6 if dtype != "float32" else 1e-4
    )


@pytest.mark.parametrize("num_splits", [1, 3, 1000])
def test_num_splits(implementation, num_splits):
    check(implementation, RAGGED, page_size=16, num_splits=num_splits)


def test_with_num_splits_no_bit_depends_on_the_other_sequences(implementation):
    query, key, value = compare.inputs(batch=(3,), q_len=1, kv_len=400, dtype="bfloat16")
    run = functools.partial(
        jaxattn.decode_attention, query, key, value, num_splits=4, implementation=implementation, return_residual=True
    )
    first, second = run(np.array([400, 333, 5])), run(np.array([0, 333, 400]))
    compare.assert_same_bits([x[1] for x in first], [x[1] for x in second])


@pytest.mark.parametrize("axis", ["batch", "q_len", "heads", "capacity", "pages", "head_dim", "value_dim"])
def test_an_axis_of_size_zero(implementation, axis):
    sizes = {"batch": 2, "q_len": 1, "heads": 2, "capacity": 3, "pages": 4, "head_dim": 8, "value_dim": 8, axis: 0}
    batch, q_len, heads, capacity, pages, head_dim, value_dim = sizes.values()
    out, lse = jaxattn.decode_attention(
        np.zeros((batch, q_len, heads, head_dim), np.float32),
        np.ones((pages, 100, 1, head_dim), np.float32),
        np.ones((pages, 100, 1, value_dim), np.float32),
        page_table=np.zeros((batch, capacity), np.int32),
        implementation=implementation,
        return_residual=True,
    )
    has_keys = capacity > 0 and pages > 0
    compare.assert_within(out, np.full((batch, q_len, heads, value_dim), float(has_keys)), 1e-6)
    compare.assert_within(lse, np.full((batch, q_len, heads), np.log(300) if has_keys else -np.inf), 1e-5)


@pytest.mark.parametrize("page_size", [None, 24])
def test_any_lengths(implementation, page_size):
    query, key, value = compare.inputs(batch=(6,), q_len=3, kv_len=360, dtype="bfloat16")
    run = jax.jit(functools.partial(jaxattn.decode_attention, implementation=implementation, return_residual=True))

    @hypothesis.settings(max_examples=10 if support.is_simulated(implementation) else 25)
    @hypothesis.given(st.lists(st.integers(-1, 4) | st.integers(0, 365), min_size=6, max_size=6))
    def agrees(lengths):
        caches, table = decoding.stored([key, value], lengths, page_size)
        out, lse = run(query, *caches, np.array(lengths, np.int32), page_table=table)
        decoding.expected(implementation, query, key, value, lengths).check_results(out=out, lse=lse)

    agrees()


@pytest.mark.gpu
@support.large
def test_offsets_past_32_bits():
    @functools.partial(jax.jit, static_argnums=0)
    def ramp_in_last_page(token):
        page, row = (jax.lax.broadcasted_iota(np.int32, (65600, 64, *token), axis) for axis in (0, 1))
        return jnp.where(page == 65599, row + 1, 0).astype(jnp.bfloat16)

    def check_each(op, *arrays):
        for implementation in ("xla", "cuda", "cuda_sm80"):
            compare.assert_rounds_to(op(*arrays, scale=1.0, page_table=[[65599]], implementation=implementation), 32.5)

    check_each(jaxattn.decode_attention, jnp.zeros((1, 1, 8, 128), jnp.bfloat16), *[ramp_in_last_page((4, 128))] * 2)
    caches = ramp_in_last_page((512,)), ramp_in_last_page((64,))
    for heads in (16, 128):
        check_each(jaxattn.mla_decode, *(jnp.zeros((1, 1, heads, d), jnp.bfloat16) for d in (512, 64)), *caches)


@pytest.mark.gpu
def test_a_batch_past_65535(implementation):
    query, key, value = compare.ramp(1, 8, "bfloat16", batch=70_000)
    lengths = np.arange(70_000) % 9
    out = jaxattn.decode_attention(query, key, value, lengths, implementation=implementation)
    compare.assert_rounds_to(out, np.where(lengths, (lengths + 1) / 2, 0).reshape(-1, 1, 1, 1))


@pytest.mark.gpu
def test_one_long_sequence_among_short_ones_repeats_bit_for_bit(implementation):
    lengths = [9, 20_000, 0, 130, 1]
    run = functools.partial(check, implementation, lengths, page_size=16, heads=8, kv_heads=1)
    compare.assert_same_bits(run(), run())
