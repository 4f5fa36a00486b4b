"""The tangent kernel, and gradients through it, on meshes."""

import jax
import pytest
from jax.sharding import PartitionSpec as P

from tests.support.meshes import AUTO, each_axis_type, mesh_of, run_sharded
from tests.support.plain import assert_same, inputs, jit, ours, plain
from tests.transforms.test_transforms import meanflow

pytestmark = pytest.mark.parametrize("implementation", ["cuda"], indirect=True)

BY_BATCH_AND_HEADS = P("x", None, "y")
LAYOUTS = {
    "batch and groups": [BY_BATCH_AND_HEADS] * 3,
    "split groups": [P(None, None, ("x", "y")), P(), P()],
    "queries": [P("x", "y"), P("x"), P("x")],
}


@each_axis_type
@pytest.mark.parametrize("layout", LAYOUTS)
def test_meanflow_gathers_nothing(implementation, layout, axis_type):
    args = [x / 2 for x in inputs(implementation, q_len=6)]
    found, moves = run_sharded(
        meanflow(ours(implementation)), mesh_of(axis_type), args, LAYOUTS[layout], implementation
    )
    assert_same(found, jit(meanflow(plain))(*args))
    assert not moves


def test_second_order_terms_inside_shard_map(implementation):
    mesh, args = mesh_of(AUTO), [x / 2 for x in inputs(None, kv_heads=1)]
    specs = (BY_BATCH_AND_HEADS, P("x"), P("x"))
    f = jax.shard_map(ours(implementation), mesh=mesh, in_specs=specs, out_specs=BY_BATCH_AND_HEADS)
    found, _ = run_sharded(meanflow(f, is_stopped=False), mesh, args, specs, implementation)
    assert_same(found, jit(meanflow(plain, is_stopped=False))(*args))
