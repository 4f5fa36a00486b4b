"""pmap, shard_map and meshes. On a machine with one GPU the meshes have one device."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.plain import assert_same, each_way, gradient, inputs, jit, ours, plain

BY_BATCH_AND_HEADS = P("x", None, "y", None)


def mesh_of(axis_type):
    shape = (2, 2) if jax.device_count() >= 4 else (1, 1)
    return jax.make_mesh(shape, ("x", "y"), axis_types=(axis_type,) * 2, devices=jax.devices()[: np.prod(shape)])


def run_sharded(fn, mesh, args, specs):
    """The results, and the instructions that moved an array between devices."""
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jit(fn).lower(*placed).compile()
        results = jax.device_get(compiled(*placed))
    return results, re.findall(r" (all-gather|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text())


def with_gradient(f):
    return lambda *args: (f(*args), gradient(f)(*args))


@each_way
def test_pmap(implementation):
    q, k, v = inputs(implementation, batch=(min(jax.device_count(), 4), 2))
    args, axes = (q, k, v[0]), (0, 0, None)
    f = ours(implementation)
    assert_same(jax.pmap(gradient(f), in_axes=axes)(*args), jit(jax.vmap(gradient(plain), axes))(*args))
    assert_same(gradient(jax.pmap(f, in_axes=axes))(*args), jit(gradient(jax.vmap(plain, axes)))(*args))


@pytest.mark.parametrize("check_vma", [True, False])
@each_way
def test_shard_map_with_one_key_head_for_all(implementation, check_vma):
    mesh, args = mesh_of(AxisType.Auto), inputs(implementation, kv_heads=1)
    specs = (BY_BATCH_AND_HEADS, P("x"), P("x"))
    results = (BY_BATCH_AND_HEADS, P("x", None, "y"))
    f = jax.shard_map(ours(implementation), mesh=mesh, in_specs=specs, out_specs=results, check_vma=check_vma)
    found, moves = run_sharded(with_gradient(f), mesh, args, specs)
    assert_same(found, jit(with_gradient(plain))(*args))
    assert not moves


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@each_way
def test_explicit_mesh_gathers_nothing(implementation, kv_heads):
    args = inputs(implementation, kv_heads=kv_heads)
    specs = (BY_BATCH_AND_HEADS, *[BY_BATCH_AND_HEADS if kv_heads > 1 else P("x")] * 2)
    found, moves = run_sharded(with_gradient(ours(implementation)), mesh_of(AxisType.Explicit), args, specs)
    assert_same(found, jit(with_gradient(plain))(*args))
    assert not moves


@pytest.mark.parametrize("bias_spec", [P(), P(None, "y")], ids=str)
def test_explicit_mesh_sums_a_shared_bias_gradient(bias_spec):
    args = [*inputs("xla"), np.random.default_rng(1).standard_normal((1, 4, 5, 7), np.float32)]
    specs = (*[BY_BATCH_AND_HEADS] * 3, bias_spec)
    found, _ = run_sharded(gradient(ours("xla")), mesh_of(AxisType.Explicit), args, specs)
    assert_same(found, jit(gradient(plain))(*args))


@each_way
def test_vmap_over_an_explicit_axis(implementation):
    q, k, v = inputs(implementation)
    args, axes, specs = (q, k[0], v[0]), (0, None, None), (BY_BATCH_AND_HEADS, P(None, "y"), P(None, "y"))
    found, _ = run_sharded(jax.vmap(gradient(ours(implementation)), axes), mesh_of(AxisType.Explicit), args, specs)
    assert_same(found, jit(jax.vmap(gradient(plain), axes))(*args))


def test_second_derivative_on_an_explicit_mesh():
    def transform(f):
        return jax.grad(lambda *xs: sum((g**2).sum() for g in gradient(f)(*xs)), (0, 1, 2))

    args, specs = inputs("xla", kv_heads=1), (BY_BATCH_AND_HEADS, P("x"), P("x"))
    found, _ = run_sharded(transform(ours("xla")), mesh_of(AxisType.Explicit), args, specs)
    assert_same(found, jit(transform(plain))(*args))


AWKWARD = {
    "sequence": ({"q_len": 6, "kv_len": 8}, [P("x", "y")] * 3),
    "key heads that do not divide": ({"heads": 6, "kv_heads": 3}, [BY_BATCH_AND_HEADS, P("x"), P("x")]),
    "only keys": ({}, [P(), BY_BATCH_AND_HEADS, BY_BATCH_AND_HEADS]),
    "crossed": ({}, [BY_BATCH_AND_HEADS, P("y", None, "x"), P()]),
    "batch and heads": ({}, [BY_BATCH_AND_HEADS] * 3),
}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("layout", AWKWARD)
@each_way
def test_any_sharding_gives_the_right_values(implementation, layout, axis_type):
    sizes, specs = AWKWARD[layout]
    args = inputs(implementation, **sizes)
    found, _ = run_sharded(gradient(ours(implementation)), mesh_of(axis_type), args, specs)
    assert_same(found, jit(gradient(plain))(*args))


@pytest.mark.parametrize("spec", [P(("x", "y")), P(None, None, ("x", "y"))], ids=["batch", "heads"])
def test_fallback_on_an_auto_mesh_gathers_nothing(spec):
    args = inputs("xla", batch=(4,), kv_heads=4, q_len=16, kv_len=16)
    found, moves = run_sharded(with_gradient(ours("xla")), mesh_of(AxisType.Auto), args, [spec] * 3)
    assert_same(found, jit(with_gradient(plain))(*args))
    assert not moves
