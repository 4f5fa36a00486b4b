"""On a mesh, the ops other than `dot_product_attention` give their one-device values and gather nothing."""

import functools

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxattn
from tests.support.compare import normal
from tests.support.meshes import each_axis_type, mesh_of, run_sharded
from tests.support.plain import assert_same, each_way, jit, with_gradient

ROWS, BY_BATCH, POOL = P("x", None, "y"), P("x"), P(None, None, "y")
LENGTHS = np.int32([24, 11]), BY_BATCH
TABLE = np.int32([[3, 0, 5], [1, 4, 2]]), BY_BATCH


def assert_splits(fn, implementation, axis_type, *operands, shape=(2, 2)):
    """`operands` are pairs of an array and its spec."""
    args, specs = zip(*operands, strict=True)
    found, moves = run_sharded(fn, mesh_of(axis_type, shape), args, specs, implementation)
    assert_same(found, jit(fn)(*args))
    assert not moves


def maker(implementation):
    """A function that makes an operand, paired with its spec, from a spec and a shape."""
    seeds = iter(range(100))
    dtype = "float32" if implementation == "xla" else "bfloat16"
    return lambda spec, *shape: (normal(shape, dtype, next(seeds)), spec)


@each_axis_type
@each_way
def test_attention_with_weights(implementation, axis_type):
    new = maker(implementation)
    fn = functools.partial(jaxattn.attention_with_weights, is_causal=True, implementation=implementation)
    operands = new(ROWS, 2, 5, 4, 64), new(ROWS, 2, 7, 2, 64), new(ROWS, 2, 7, 2, 64)
    assert_splits(with_gradient(fn), implementation, axis_type, *operands)


@each_axis_type
def test_merge_attention(axis_type):
    new, spec = maker("xla"), P(None, *ROWS)
    assert_splits(
        with_gradient(jaxattn.merge_attention), "xla", axis_type, new(spec, 3, 2, 5, 4, 8), new(spec, 3, 2, 5, 4)
    )


@each_axis_type
@pytest.mark.parametrize("cache", ["contiguous", "paged", "fewer heads than shards"])
@each_way
def test_decode_attention(implementation, cache, axis_type):
    def decode(query, key, value, lengths, scales, table=None):
        options = {"page_table": table, "value_scale": scales, "implementation": implementation}
        return jaxattn.decode_attention(query, key, value, lengths, **options, return_residual=True)

    new = maker(implementation)
    spec, shape = {"contiguous": (ROWS, (2, 24)), "paged": (POOL, (6, 8))}.get(cache, (BY_BATCH, (2, 24)))
    operands = [new(ROWS, 2, 1, 8, 64), new(spec, *shape, 2, 64), new(spec, *shape, 2, 64), LENGTHS]
    operands += [(np.float32([0.5, 2]), P()), *[TABLE] * (cache == "paged")]
    assert_splits(decode, implementation, axis_type, *operands, shape=(2, 4) if spec == BY_BATCH else (2, 2))


@each_axis_type
@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
def test_update_cache(paged, axis_type):
    def update(cache, tokens, start, table=None):
        return jaxattn.update_cache(cache, tokens, start, page_table=table, scale=np.float32([0.5, 2]))

    new, start = maker("xla"), np.int32([7, 2])
    if paged:  # Every device has the whole pool, so it must be given every sequence's tokens.
        operands = new(POOL, 6, 8, 2, 16), new(POOL, 2, 3, 2, 16), (start, P()), (TABLE[0], P())
    else:
        operands = new(ROWS, 2, 24, 2, 16), new(ROWS, 2, 3, 2, 16), (start, BY_BATCH)
    assert_splits(update, "xla", axis_type, *operands)


@each_axis_type
@each_way
def test_mla_decode(implementation, axis_type):
    def decode(*args):
        options = {"scale": 0.1, "implementation": implementation}
        return jaxattn.mla_decode(*args, **options), jaxattn.mla_decode_partials(*args, **options, num_splits=2)[0]

    new = maker(implementation)
    queries, caches = (
        [new(spec, *rows, dim) for dim in (128, 64)] for spec, rows in ((ROWS, (2, 1, 4)), (BY_BATCH, (2, 24)))
    )
    assert_splits(decode, implementation, axis_type, *queries, *caches, LENGTHS)


@each_axis_type
@each_way
def test_mla_attention(implementation, axis_type):
    new = maker(implementation)
    fn = functools.partial(jaxattn.mla_attention, scale=0.1, implementation=implementation, return_residual=True)
    queries = new(ROWS, 2, 7, 4, 128), new(ROWS, 2, 7, 4, 64)
    keys = new(ROWS, 2, 7, 4, 128), new(BY_BATCH, 2, 7, 1, 64), new(ROWS, 2, 7, 4, 128)
    assert_splits(with_gradient(fn), implementation, axis_type, *queries, *keys)


@each_axis_type
@pytest.mark.parametrize("kv_heads", [1, 2])
@each_way
def test_sparse_mla_attention(implementation, kv_heads, axis_type):
    def attend(query, query_pe, key, key_pe, indices):
        options = {"scale": 0.1, "is_causal": False, "implementation": implementation, "return_residual": True}
        return jaxattn.sparse_mla_attention(query, query_pe, key, key_pe, None, indices, **options)

    new, spec = maker(implementation), ROWS if kv_heads > 1 else BY_BATCH
    queries = new(ROWS, 2, 3, 4, 64), new(ROWS, 2, 3, 4, 64)
    keys = new(spec, 2, 9, kv_heads, 64), new(BY_BATCH, 2, 9, 1, 64)
    indices = np.random.default_rng(0).integers(0, 9, (2, 3, kv_heads, 5), np.int32), spec
    assert_splits(with_gradient(attend), implementation, axis_type, *queries, *keys, indices)
