"""`dot_product_attention` under pmap and shard_map, and on meshes."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn._transforms import partitioning
from tests.support.meshes import AUTO, EXPLICIT, each_axis_type, mesh_of, moves_in, place, run_sharded
from tests.support.plain import assert_same, each_way, gradient, inputs, jit, on_kernels, ours, plain, with_gradient

BY_BATCH_AND_HEADS = P("x", None, "y", None)
BY_HEADS = P(None, None, ("x", "y"))


def assert_like_plain(transform, implementation, mesh, args, specs):
    """Returns the collectives that move arrays in the sharded program."""
    found, moves = run_sharded(transform(ours(implementation)), mesh, args, specs, implementation)
    assert_same(found, jit(transform(plain))(*args))
    return moves


@each_way
def test_pmap(implementation):
    q, k, v = inputs(implementation, batch=(min(jax.device_count(), 4), 2))
    args, axes = (q, k, v[0]), (0, 0, None)
    f = ours(implementation)
    assert_same(jax.pmap(gradient(f), in_axes=axes)(*args), jit(jax.vmap(gradient(plain), axes))(*args))
    assert_same(jit(gradient(jax.pmap(f, in_axes=axes)))(*args), jit(gradient(jax.vmap(plain, axes)))(*args))


@pytest.mark.parametrize("check_vma", [True, False])
@each_way
def test_shard_map_with_one_key_head_for_all(implementation, check_vma):
    mesh, args = mesh_of(AUTO), inputs(implementation, kv_heads=1)
    specs = (BY_BATCH_AND_HEADS, P("x"), P("x"))
    results = (BY_BATCH_AND_HEADS, P("x", None, "y"))
    f = jax.shard_map(ours(implementation), mesh=mesh, in_specs=specs, out_specs=results, check_vma=check_vma)
    found, moves = run_sharded(with_gradient(f), mesh, args, specs, implementation)
    assert_same(found, jit(with_gradient(plain))(*args))
    assert not moves


@each_axis_type
@each_way
def test_shard_map_over_some_axes(implementation, axis_type):
    args, specs = inputs(implementation), [BY_BATCH_AND_HEADS] * 3
    f = jax.shard_map(ours(implementation), in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    found, _ = run_sharded(with_gradient(f), mesh_of(axis_type), args, specs, implementation)
    assert_same(found, jit(with_gradient(plain))(*args))


LAYOUTS = {
    "batch": ({"batch": (4,), "kv_heads": 4}, [P(("x", "y"))] * 3),
    "heads": ({"batch": (4,), "kv_heads": 4}, [BY_HEADS] * 3),
    "batch and groups": ({}, [BY_BATCH_AND_HEADS] * 3),
    "two batch axes": ({"batch": (2, 2)}, [P("y", "x")] * 3),
    "one key head": ({"kv_heads": 1}, [BY_BATCH_AND_HEADS, P("x"), P("x")]),
    "key heads on one axis of two": ({}, [BY_HEADS, P(None, None, "x"), P(None, None, "x")]),
}


@each_axis_type
@pytest.mark.parametrize("layout", LAYOUTS)
@each_way
def test_nothing_is_gathered(implementation, layout, axis_type):
    sizes, specs = LAYOUTS[layout]
    args = inputs(implementation, **sizes)
    assert not assert_like_plain(with_gradient, implementation, mesh_of(axis_type), args, specs)


@each_axis_type
@pytest.mark.parametrize(("heads", "kv_heads", "shards"), [(8, 2, 4), (6, 3, 2), (12, 2, 3), (6, 2, 6)])
@each_way
def test_key_heads_that_the_shards_do_not_divide(implementation, heads, kv_heads, shards, axis_type):
    args, specs = inputs(implementation, heads=heads, kv_heads=kv_heads), [P(None, None, "y"), P(), P()]
    assert not assert_like_plain(with_gradient, implementation, mesh_of(axis_type, (1, shards)), args, specs)


@pytest.mark.parametrize("types", [(AUTO, EXPLICIT), (EXPLICIT, AUTO)], ids=["heads Explicit", "batch Explicit"])
@each_way
def test_mixed_axis_types(implementation, types):
    """The odd head dim has each shard pad its operands, so there are other operations around its kernel."""
    args = [x[..., 1:] for x in inputs(implementation)]
    assert not assert_like_plain(with_gradient, implementation, mesh_of(types), args, [BY_BATCH_AND_HEADS] * 3)


@on_kernels
def test_without_a_current_mesh(implementation):
    mesh, args = mesh_of(AUTO, (2, 3)), inputs(implementation, heads=6, kv_heads=3)
    shardings = NamedSharding(mesh, BY_BATCH_AND_HEADS)
    compiled = jit(with_gradient(ours(implementation)), in_shardings=shardings).lower(*args).compile()
    expected = jit(with_gradient(plain))(*args)
    assert_same(compiled(*args), expected)
    assert not moves_in(compiled)
    out, _ = ours(implementation)(*place(mesh, args, [BY_BATCH_AND_HEADS] * 3))
    assert_same(out, expected[0][0])
    assert out.sharding.is_equivalent_to(shardings, 4)


@each_axis_type
@each_way
def test_every_option_follows_its_shard(implementation, axis_type):
    """Modifiers and dropout must see the batch and head indices of the whole array, not those of the shard."""

    def attend(q, k, v, bias, sinks, slopes, segments, lengths, seed):
        return ours(implementation)(
            q,
            k,
            v,
            bias,
            sinks=sinks,
            segment_ids=segments,
            key_value_seq_lengths=lengths,
            score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i) * (b + 1),
            mask_mod=lambda b, h, i, j: (i == j) | ((b + h + j) % 3 != 0),
            dropout_rate=0.25,
            dropout_rng=seed,
        )

    rng = np.random.default_rng(1)
    floats = [rng.standard_normal(shape, np.float32) / 4 for shape in ((1, 4, 7, 7), (4,), (4,))]
    integers = [np.int32([[0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1]]), np.int32([7, 6]), np.uint32([1, 2])]
    args = [*inputs(implementation, q_len=7), *floats, *integers]
    specs = [*[BY_BATCH_AND_HEADS] * 3, P(None, "y"), P("y"), P(), P("x"), P("x"), P()]
    found, moves = run_sharded(with_gradient(attend), mesh_of(axis_type), args, specs, implementation)
    assert_same(found, jit(with_gradient(attend))(*args))
    assert not moves


@each_axis_type
@each_way
def test_modifiers_may_capture_sharded_arrays(implementation, axis_type):
    def attend(q, k, v, slopes, documents):
        if any(jax.typeof(slopes).sharding.spec):  # JAX cannot index along an Explicit axis.
            slopes, documents = jax.reshard((slopes, documents), P())
        return ours(implementation)(
            q,
            k,
            v,
            score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i),
            mask_mod=lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (documents[b, j] >= 0),
        )

    documents = np.int32([[0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1]])
    args = [*inputs(implementation, q_len=7), np.float32([0.1, 0.2, 0.3, 0.4]), documents]
    specs = [*[BY_BATCH_AND_HEADS] * 3, P("y"), P("x")]
    found, _ = run_sharded(with_gradient(attend), mesh_of(axis_type), args, specs, implementation)
    assert_same(found, jit(with_gradient(attend))(*args))


@on_kernels
def test_shardings_that_only_the_compiler_knows(implementation):
    """The operands get their shardings from the projections."""

    def transform(f):
        return gradient(lambda x, *weights: f(*(jax.numpy.einsum("bte,ehd->bthd", x, w) for w in weights)))

    q, k, v = inputs(implementation, batch=(), q_len=8, kv_len=8)
    args, specs = (q[:2, :, :8] / 3, q, k, v), (P("x"), *[P(None, "y")] * 3)
    assert not assert_like_plain(transform, implementation, mesh_of(AUTO), args, specs)


@each_axis_type
@each_way
def test_a_bias_that_all_share(implementation, axis_type):
    args = [*inputs(implementation), np.random.default_rng(1).standard_normal((5, 7), np.float32)]
    assert not assert_like_plain(gradient, implementation, mesh_of(axis_type), args, (*[BY_BATCH_AND_HEADS] * 3, P()))


@each_axis_type
@each_way
def test_vmap_over_a_sharded_axis(implementation, axis_type):
    q, k, v = inputs(implementation)
    args, specs = (q, k[0], v[0]), (BY_BATCH_AND_HEADS, P(None, "y"), P(None, "y"))

    def transform(f):
        return jax.vmap(gradient(f), (0, None, None))

    assert not assert_like_plain(transform, implementation, mesh_of(axis_type), args, specs)


@each_axis_type
@on_kernels
def test_remat_in_scan(implementation, axis_type):
    def transform(f):
        return gradient(lambda q, k, v: jax.lax.scan(jax.checkpoint(lambda x, _: f(x, k, v)), q, length=2))

    args = inputs(implementation)
    assert not assert_like_plain(transform, implementation, mesh_of(axis_type), args, [BY_BATCH_AND_HEADS] * 3)


def test_second_derivative_on_an_explicit_mesh():
    def transform(f):
        return jax.grad(lambda *xs: sum((g**2).sum() for g in gradient(f)(*xs)), (0, 1, 2))

    assert_like_plain(transform, "xla", mesh_of(EXPLICIT), inputs("xla"), (BY_HEADS, P(), P()))


AWKWARD = {
    "only the keys' sequence": ({"kv_len": 8}, [P("x"), P("x", "y"), P("x", "y")]),
    "only keys": ({}, [P(), BY_BATCH_AND_HEADS, BY_BATCH_AND_HEADS]),
    "crossed": ({}, [BY_BATCH_AND_HEADS, P("y", None, "x"), P(None, None, None, "x")]),
}


@each_axis_type
@pytest.mark.parametrize("layout", AWKWARD)
@on_kernels
def test_any_sharding_gives_the_right_values(implementation, layout, axis_type):
    sizes, specs = AWKWARD[layout]
    assert_like_plain(gradient, implementation, mesh_of(axis_type), inputs(implementation, **sizes), specs)


@on_kernels
def test_shards_of_unequal_size(implementation):
    mesh, args = mesh_of(AUTO), inputs(implementation, batch=(3,))

    def attend(*xs):
        return ours(implementation)(*jax.lax.with_sharding_constraint(xs, BY_BATCH_AND_HEADS))

    found, _ = run_sharded(gradient(attend), mesh, args, [P()] * 3, implementation)
    assert_same(found, jit(gradient(plain))(*args))


@each_axis_type
@on_kernels
def test_no_keys(implementation, axis_type):
    args = inputs(implementation, kv_len=0)
    attend = functools.partial(jaxattn.dot_product_attention, implementation=implementation)
    out, _ = run_sharded(attend, mesh_of(axis_type), args, [BY_BATCH_AND_HEADS] * 3)
    np.testing.assert_array_equal(out, np.zeros_like(args[0]))


@pytest.mark.parametrize("shape", [(2, 2, 2), (2, 3, 1), (3, 2, 1), (1, 6, 1), (4, 1, 2)], ids=str)
def test_shardings_are_recovered_without_their_mesh(shape):
    devices = np.reshape(jax.devices("cpu")[: math.prod(shape)][::-1], shape)
    mesh = jax.sharding.Mesh(devices, ("a", "b", "c"))
    specs = [
        P(order[:i] or None, order[i:j] or None)
        for order in itertools.permutations(mesh.axis_names)
        for i, j in itertools.combinations_with_replacement(range(4), 2)
    ]
    for pair in zip(specs, specs[7:] + specs[:7], strict=True):
        arrays = {i: jax.ShapeDtypeStruct((24, 24), int, sharding=NamedSharding(mesh, x)) for i, x in enumerate(pair)}
        found_mesh, found = partitioning.decode(arrays)
        assert all(NamedSharding(found_mesh, found[i]).is_equivalent_to(x.sharding, 2) for i, x in arrays.items())
