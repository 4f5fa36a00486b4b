"""Queries that are sharded along the sequence stay sharded, and keep their positions."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxattn
from tests.support.compare import normal
from tests.support.meshes import AUTO, EXPLICIT, each_axis_type, mesh_of, place, run_sharded
from tests.support.plain import assert_same, each_way, gradient, inputs, jit, on_kernels, ours, plain, with_gradient

pytestmark = pytest.mark.skipif(jax.device_count() < 6, reason="needs six devices")

BY_SEQUENCE = P(None, "y")
two_ways = pytest.mark.parametrize(
    ("implementation", "axis_type"),
    [pytest.param("xla", AUTO, id="xla-Auto"), pytest.param("cuda", EXPLICIT, id="cuda-Explicit")],
    indirect=["implementation"],
)
"""Half of the combinations, for tests of what depends on neither choice."""


def assert_stays_sharded(fn, reference, mesh, args, specs):
    """Checks the values, and that no device has an array with all the queries' rows, or all their scores.

    The first argument is the query. No other axis may be as long as its sequence.
    """
    placed = place(mesh, args, specs)
    with jax.set_mesh(mesh):
        compiled = jit(fn).lower(*placed).compile()
        found = jax.device_get(compiled(*placed))
    assert_same(found, jit(reference)(*args))
    assert not re.findall(rf"\w+\[(?:\d+,)*{args[0].shape[-3]}(?:,\d+)+\]", compiled.as_text())


@each_axis_type
@each_way
def test_both_passes(implementation, axis_type):
    """The batch is sharded too."""
    args, mesh = inputs(implementation, q_len=15, kv_len=18), mesh_of(axis_type, (2, 3))
    assert_stays_sharded(with_gradient(ours(implementation)), with_gradient(plain), mesh, args, [P("x", "y")] * 3)


def test_several_tiles_in_jax_numpy():
    """Left to XLA, the loop over tiles would gather the queries."""
    args = inputs("xla", batch=(1,), heads=2, kv_heads=1, q_len=600, kv_len=300)
    mesh = mesh_of(AUTO, (1, 2))
    assert_stays_sharded(gradient(ours("xla")), gradient(plain), mesh, args, [BY_SEQUENCE] * 3)


LAYOUTS = {
    "two axes": [P(None, ("x", "y"))] * 3,
    "two axes, against the mesh's order": [P(None, ("y", "x"))] * 3,
    "heads too, with one key head": [P(None, "y", "x"), BY_SEQUENCE, BY_SEQUENCE],
    "whole keys": [BY_SEQUENCE, P(), P()],
}


@each_axis_type
@pytest.mark.parametrize("layout", LAYOUTS)
@on_kernels
def test_layouts(implementation, layout, axis_type):
    args, mesh = inputs(implementation, kv_heads=1, q_len=18, kv_len=24), mesh_of(axis_type, (2, 3))
    assert_stays_sharded(gradient(ours(implementation)), gradient(plain), mesh, args, LAYOUTS[layout])


@pytest.mark.parametrize("types", [(AUTO, EXPLICIT), (EXPLICIT, AUTO)], ids=["sequence Explicit", "sequence Auto"])
@on_kernels
def test_mixed_axis_types(implementation, types):
    args, mesh = inputs(implementation, q_len=15, kv_len=18), mesh_of(types, (2, 3))
    assert_stays_sharded(gradient(ours(implementation)), gradient(plain), mesh, args, [P("x", "y")] * 3)


def with_every_option(implementation, q, k, v, bias, sinks, table, cap, q_ids, blocks, lengths, left, seed):
    """With 3 shards of 10 queries, the second begins inside a block, and the third is padding in one sequence."""
    out, lse, max_logit = jaxattn.dot_product_attention(
        q,
        k,
        v,
        bias,
        is_causal=True,
        local_window_size=(left, None),
        q_offset="end",
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
        segment_ids=(q_ids, np.arange(33) // 28),
        block_mask=blocks,
        block_size=(4, 8),
        soft_cap=cap,
        sinks=sinks,
        score_mod=lambda score, b, h, p, j: score + table[h, (p - j) % 5],
        mask_mod=lambda b, h, p, j: (p == j) | ((b + p + 2 * j) % 3 != 0),
        dropout_rate=0.25,
        dropout_rng=seed,
        precision="highest",
        implementation=implementation,
        return_residual=True,
        return_max_logit=True,
    )
    return out, lse + max_logit[:, None]


def forward_mode(f):
    def run(*args):
        count = sum(jnp.issubdtype(x.dtype, jnp.floating) for x in args)
        return jax.jvp(lambda *floats: f(*floats, *args[count:]), args[:count], args[:count])

    return run


def check_every_option(transform, implementation, axis_type):
    floats = [normal(shape, seed=1) for shape in ((4, 30, 33), (4,), (4, 5))]
    blocks = np.random.default_rng(0).random((4, 8, 5)) < 0.8
    integers = np.arange(30)[None] // 25, blocks, np.int32([[30, 14], [33, 21]]), np.int32(12), np.uint32([1, 2])
    args = [*inputs(implementation, q_len=30, kv_len=33), *floats, np.float32(3), *integers]
    specs = [*[BY_SEQUENCE] * 4, *[P()] * 3, BY_SEQUENCE, *[P()] * 4]
    sharded, whole = (transform(functools.partial(with_every_option, name)) for name in (implementation, "xla"))
    assert_stays_sharded(sharded, whole, mesh_of(axis_type, (1, 3)), args, specs)


@two_ways
def test_every_option_follows_its_queries(implementation, axis_type):
    check_every_option(with_gradient, implementation, axis_type)


@pytest.mark.slow
def test_every_option_in_forward_mode():
    check_every_option(forward_mode, "xla", EXPLICIT)


@each_axis_type
@on_kernels
def test_forward_mode(implementation, axis_type):
    args, mesh = inputs(implementation, q_len=15, kv_len=18), mesh_of(axis_type, (2, 3))
    assert_stays_sharded(forward_mode(ours(implementation)), forward_mode(plain), mesh, args, [P("x", "y")] * 3)


@two_ways
def test_mla_attention(implementation, axis_type):
    def attend(name):
        options = {"scale": 0.1, "is_causal": True, "q_offset": 2, "return_residual": True}
        return with_gradient(functools.partial(jaxattn.mla_attention, implementation=name, **options))

    shapes = (9, 4, 128), (9, 4, 64), (12, 4, 128), (12, 1, 64), (12, 4, 128)
    args = [normal((2, *x), "float32" if implementation == "xla" else "bfloat16", i) for i, x in enumerate(shapes)]
    assert_stays_sharded(attend(implementation), attend("xla"), mesh_of(axis_type, (1, 3)), args, [BY_SEQUENCE] * 5)


@two_ways
def test_sparse_mla_attention(implementation, axis_type):
    def attend(name):
        options = {"scale": 0.1, "q_offset": "end", "implementation": name, "return_residual": True}
        return with_gradient(lambda *xs: jaxattn.sparse_mla_attention(*xs[:4], None, xs[4], **options))

    shapes = (9, 4, 64), (9, 4, 64), (12, 1, 64), (12, 1, 64)
    args = [normal((2, *x), "float32" if implementation == "xla" else "bfloat16", i) for i, x in enumerate(shapes)]
    args.append(np.broadcast_to(np.int32([0, 4, 6, 9, 11]), (2, 9, 1, 5)))
    assert_stays_sharded(attend(implementation), attend("xla"), mesh_of(axis_type, (1, 3)), args, [BY_SEQUENCE] * 5)


@two_ways
def test_attention_with_weights(implementation, axis_type):
    def attend(name):
        return with_gradient(functools.partial(jaxattn.attention_with_weights, is_causal=True, implementation=name))

    args, mesh = inputs(implementation, q_len=9, kv_len=12), mesh_of(axis_type, (1, 3))
    assert_stays_sharded(attend(implementation), attend("xla"), mesh, args, [BY_SEQUENCE] * 3)


def test_one_query_in_each_shard_under_vmap():
    """A shard's bias then has one row, as a bias that all queries share does."""

    def transform(f):
        return jax.vmap(gradient(f), (0, None, None, None))

    q, k, v = inputs("xla", q_len=3)
    args, specs = (q, k[0], v[0], normal((3, 7))), (BY_SEQUENCE, P(), P(), P("y"))
    assert_stays_sharded(transform(ours("xla")), transform(plain), mesh_of(EXPLICIT, (1, 3)), args, specs)


@on_kernels
def test_shards_of_unequal_length_are_gathered(implementation):
    def attend(*xs):
        return ours(implementation)(*jax.lax.with_sharding_constraint(xs, BY_SEQUENCE))

    args = inputs(implementation)
    found, _ = run_sharded(gradient(attend), mesh_of(AUTO), args, [P()] * 3, implementation)
    assert_same(found, jit(gradient(plain))(*args))


@pytest.mark.parametrize("ignores_callbacks", [False, True])
def test_jax_numpy_does_not_make_the_persistent_cache_miss(ignores_callbacks):
    """Only lowering is tested, so nothing is written to the cache."""
    settings = {
        "jax_compilation_cache_dir": "unused",
        "jax_remove_custom_partitioning_ptr_from_cache_key": ignores_callbacks,
    }
    args = place(mesh_of(AUTO), inputs("xla", q_len=8, kv_len=8), [BY_SEQUENCE] * 3)
    before = {name: getattr(jax.config, name) for name in settings}
    jax.clear_caches()
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        text = jax.jit(ours("xla")).lower(*args).as_text()
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        jax.clear_caches()
    assert ("CustomSPMDPartitioning" in text) == ignores_callbacks


def test_float64_that_is_enabled_only_on_this_thread(x64):
    args = [x.astype(np.float64) for x in inputs("xla", q_len=9)]
    attend = functools.partial(jaxattn.dot_product_attention, is_causal=True)
    found, _ = run_sharded(attend, mesh_of(AUTO, (1, 3)), args, [BY_SEQUENCE, P(), P()])
    np.testing.assert_allclose(found, jit(attend)(*args), rtol=0, atol=1e-13)


def test_a_modifier_with_a_host_callback():
    def on_host(score, b, h, p, j):
        return score + jax.pure_callback(np.float32, jax.typeof(score), p - j, vmap_method="broadcast_all")

    def attend(score_mod):
        return functools.partial(jaxattn.dot_product_attention, score_mod=score_mod)

    args = inputs("xla", q_len=9)
    found, _ = run_sharded(attend(on_host), mesh_of(AUTO, (2, 3)), args, [P("x")] * 3)
    assert_same(found, jit(attend(lambda score, b, h, p, j: score + (p - j)))(*args))
