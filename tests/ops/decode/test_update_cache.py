"""`update_cache` against a loop in NumPy, and its promise to work in place."""

import functools
import itertools
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from tests import support
from tests.support import compare, decoding

TABLE = np.array([[4, 0, 7], [2, -1, 5], [2**31 - 1, 8, 1]], np.int32)


def by_hand(cache, new, start, lengths, table=None):
    cache, rows = cache.copy(), cache.shape[1]
    for b, t in np.ndindex(new.shape[:2]):
        position = int(start[b]) + t
        if t < lengths[b] and 0 <= position < rows * (1 if table is None else table.shape[1]):
            page = b if table is None else table[b, position // rows]
            if 0 <= page < len(cache):
                cache[page, position % rows] = new[b, t]
    return cache


@pytest.mark.parametrize("token", [(2, 3), (5,)], ids=["heads", "latent"])
@pytest.mark.parametrize("table", [None, TABLE], ids=["contiguous", "paged"])
def test_any_writes(token, table):
    cache = compare.normal((3, 9, *token) if table is None else (8, 3, *token), "bfloat16")
    new = compare.normal((3, 4, *token), "bfloat16", 1)
    triples = st.lists(st.integers(-5, 10) | st.sampled_from([2**31 - 1, -(2**31)]), min_size=3, max_size=3)

    @hypothesis.settings(max_examples=40)
    @hypothesis.given(triples, triples)
    def agrees(start, lengths):
        found = jaxattn.update_cache(cache, new, np.int32(start), lengths=np.int32(lengths), page_table=table)
        compare.assert_same_bits(found, by_hand(cache, new, start, lengths, table))

    agrees()


def test_one_start_for_all():
    cache, new = compare.normal((2, 6, 3)), compare.normal((2, 2, 3), seed=1)
    compare.assert_same_bits(jaxattn.update_cache(cache, new, 3), by_hand(cache, new, [3, 3], [2, 2]))


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        ("int8", [[2, 4, -128, 127], [0, 0, -128, 127]]),
        ("float8_e4m3fn", [[2.5, 3.5, -448, 448], [0.3125, 0.4375, -256, 448]]),
    ],
)
def test_a_narrow_cache_rounds_and_saturates(dtype, stored):
    new = np.tile(np.float32([1.25, 1.75, -1000, np.inf]), (1, 1, 2, 1))
    found = jaxattn.update_cache(jnp.zeros((1, 1, 2, 4), dtype), new, 0, scale=[0.5, 4])
    assert found.dtype == dtype
    assert np.asarray(found[0, 0], np.float32).tolist() == stored


def test_an_int8_cache_needs_its_scale_both_ways():
    new, empty = compare.normal((1, 16, 2, 64), deviation=0.3), np.zeros((1, 16, 2, 64), np.int8)
    with pytest.raises(ValueError, match=r"^update_cache: an int8 cache needs scale=.* divided by 127"):
        jaxattn.update_cache(empty, new, 0)
    step = float(np.abs(new).max()) / 127
    cache = jaxattn.update_cache(empty, new, 0, scale=step)
    compare.assert_within(np.asarray(cache) * step, new, 0.501 * step)
    for given, missing in itertools.permutations(("key_scale", "value_scale")):
        with pytest.raises(ValueError, match=f"^decode_attention: an int8 cache needs {missing}="):
            jaxattn.decode_attention(new[:, :1], cache, cache, **{given: step})


@pytest.mark.parametrize("deviation", [0.03, 0.3, 50])
def test_a_float8_cache_needs_no_scale(deviation):
    """Three bits of mantissa leave an error of 2.7% at the best of scales."""
    new = compare.normal((1, 16, 2, 64), deviation=deviation)
    stored = np.asarray(jaxattn.update_cache(jnp.zeros(new.shape, "float8_e4m3fn"), new, 0), np.float32)
    assert np.linalg.norm(stored - new) < 0.035 * np.linalg.norm(new)


@pytest.mark.parametrize(("cache", "new"), [((2, 0, 3), (2, 1, 3)), ((2, 4, 3), (2, 0, 3)), ((0, 4, 3), (0, 1, 3))])
def test_an_axis_of_size_zero(cache, new):
    compare.assert_same_bits(jaxattn.update_cache(np.ones(cache, "f"), np.zeros(new, "f"), 0), np.ones(cache, "f"))


def test_vmap():
    caches, news, start = compare.normal((2, 8, 3, 5)), compare.normal((2, 3, 4, 5), seed=1), np.array([0, 2, 6])
    found = jax.vmap(functools.partial(jaxattn.update_cache, start=start, page_table=TABLE))(caches, news)
    expected = [by_hand(cache, new, start, [4] * 3, TABLE) for cache, new in zip(caches, news, strict=True)]
    compare.assert_same_bits(found, np.stack(expected))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
@pytest.mark.parametrize("split", ["batch", "heads", "heads of pages"])
def test_sharding_gathers_nothing(axis_type, split):
    is_manual = axis_type == AxisType.Manual
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:3], "x", axis_types=AxisType.Explicit if is_manual else axis_type)
    table = TABLE if split == "heads of pages" else None
    cache, new = compare.normal((3, 9, 3, 2) if table is None else (8, 3, 3, 2)), compare.normal((3, 4, 3, 2), seed=1)
    start = np.array([0, 2, 6], np.int32)
    specs = (P("x"),) * 3 if split == "batch" else (P(None, None, "x"), P(None, None, "x"), P())

    def run(*args):
        return jaxattn.update_cache(*args, page_table=table)

    run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[0]) if is_manual else run
    args = jax.device_put((cache, new, start), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(*args).compile()
        found = compiled(*args)
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())
    assert found.sharding.is_equivalent_to(args[0].sharding, 4)
    compare.assert_same_bits(found, by_hand(cache, new, start, [4] * 3, table))


def copies_of(cache, compiled):
    """The program's copies of anything as large as the cache, and whether it has room for one."""
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", compiled.as_text())
    large = [shape for shape in shapes if np.prod([int(size) for size in shape.split(",")]) >= cache.size]
    memory = compiled.memory_analysis()
    fresh_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return large + ["a buffer"] * (fresh_bytes >= cache.size * cache.dtype.itemsize)


# On a CPU, XLA converts a whole array of these dtypes to a wider one to scatter into it.
WIDENED = [pytest.param(dtype, marks=pytest.mark.gpu) for dtype in ("bfloat16", "float8_e4m3fn")]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", *WIDENED])
@pytest.mark.parametrize("is_paged", [False, True])
def test_a_donated_cache_is_not_copied(dtype, is_paged):
    cache = jax.ShapeDtypeStruct((4, 4096, 2, 64), dtype)
    new = np.zeros((4, 1, 2, 64), dtype if cache.dtype.itemsize > 1 else "float32")
    table = np.arange(4)[:, None] if is_paged else None
    run = functools.partial(jaxattn.update_cache, page_table=table, scale=0.1 if dtype == "int8" else None)
    donating, keeping = (jax.jit(run, donate_argnums=x).lower(cache, new, np.arange(4)).compile() for x in (0, ()))
    assert copies_of(cache, keeping)
    assert not copies_of(cache, donating)


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_decoding_loop_copies_no_cache(implementation, is_paged):
    queries, keys, values = compare.inputs(q_len=3, dtype="bfloat16" if support.has_gpu() else "float16")
    table = np.array([[1], [0]]) if is_paged else None

    def step(carry, token):
        caches, lengths = carry
        query, *new = (x[:, None] for x in token)
        caches = [jaxattn.update_cache(c, x, lengths, page_table=table) for c, x in zip(caches, new, strict=True)]
        out = jaxattn.decode_attention(query, *caches, lengths + 1, page_table=table, implementation=implementation)
        return (caches, lengths + 1), out[:, 0]

    def generate(caches):
        tokens = [x.swapaxes(0, 1) for x in (queries, keys, values)]
        (caches, _), outs = jax.lax.scan(step, (caches, np.zeros(2, np.int32)), tokens)
        return caches, outs.swapaxes(0, 1)

    caches = [jnp.full((2, 16384, 2, 64), jnp.nan, keys.dtype) for _ in range(2)]
    compiled = jax.jit(generate, donate_argnums=0).lower(caches).compile()
    assert not copies_of(caches[0], compiled)
    decoding.expected(implementation, queries, keys, values, [3, 3]).check_results(out=compiled(caches)[1])
