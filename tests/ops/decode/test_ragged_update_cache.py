"""`ragged_update_cache` against a loop in NumPy."""

import itertools

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxattn
from tests.support import compare, decoding, shaped

ROWS, PAGES, PAGE_SIZE = 12, 13, 3
TABLE = np.int32([[3, 0, 7], [12, -1, 1], [2, 13, 4], [5, 6, 8]])


def written(pool, new, lengths, offsets):
    pool, reach = pool.copy(), 0
    for b, (first, end) in enumerate(itertools.pairwise(offsets)):
        if not 0 <= first < end <= len(new):
            continue
        for row in range(first, end) if first >= reach else ():
            entry, slot = divmod(lengths[b] - (end - row), PAGE_SIZE)
            if 0 <= entry < TABLE.shape[1] and 0 <= TABLE[b, entry] < PAGES:
                pool[TABLE[b, entry], slot] = new[row]
        reach = max(reach, end)
    return pool


def integers(count, most):
    return st.lists(st.integers(-1, most) | st.sampled_from([2**31 - 1, -(2**31)]), min_size=count, max_size=count)


@pytest.mark.parametrize("token", [(2, 4), (4,)], ids=["heads", "latent"])
@hypothesis.given(lengths=integers(4, 12), offsets=integers(5, ROWS + 1), is_sorted=st.booleans())
def test_any_offsets_lengths_and_pages(token, lengths, offsets, is_sorted):
    offsets = sorted(offsets) if is_sorted else offsets
    pool, new = compare.normal((PAGES, PAGE_SIZE, *token)), compare.normal((ROWS, *token), seed=1)
    updated = jaxattn.ragged_update_cache(pool, new, np.int32(lengths), TABLE, np.int32(offsets))
    np.testing.assert_array_equal(updated, written(pool, new, lengths, offsets))


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_narrow_caches_get_what_update_cache_gives_them(dtype):
    pool, new = np.zeros((PAGES, PAGE_SIZE, 2, 4), jax.numpy.dtype(dtype)), compare.normal((5, 2, 4))
    scale = np.float32([0.001, 0.02])
    padded = jaxattn.update_cache(pool, new[None], 2, page_table=TABLE[:1], scale=scale)
    compare.assert_same_bits(jaxattn.ragged_update_cache(pool, new, [7], TABLE[:1], [0, 5], scale=scale), padded)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_tokens_in_the_caches_dtype_are_copied(dtype):
    pool, new = decoding.cache((PAGES, PAGE_SIZE, 2, 4), dtype, 0), decoding.cache((5, 2, 4), dtype, 1)
    right = written(pool, new, [7], [0, 5])
    compare.assert_same_bits(jaxattn.ragged_update_cache(pool, new, [7], TABLE[:1], [0, 5]), right)
    compare.assert_same_bits(jaxattn.update_cache(pool, new[None], 2, page_table=TABLE[:1], scale=0.5), right)


def test_a_donated_pool_is_written_in_place():
    pool, new = shaped(4096, 16, 2, 64, dtype="float32"), shaped(32, 2, 64, dtype="float32")
    indices = [shaped(*shape, dtype="int32") for shape in ((4,), (4, 64), (5,))]
    memory = (
        jax.jit(jaxattn.ragged_update_cache, donate_argnums=0).lower(pool, new, *indices).compile().memory_analysis()
    )
    assert memory.alias_size_in_bytes == 4 * pool.size and memory.temp_size_in_bytes < pool.size // 8
