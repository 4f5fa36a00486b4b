"""Meshes, and running a function on one. On a machine with one GPU they have one device."""

import math
import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

from tests.support.plain import jit

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
each_axis_type = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["Auto", "Explicit"])


def mesh_of(axis_type, shape=(2, 2)):
    """A mesh with the axes "x" and "y". `axis_type` may be a pair."""
    shape = shape if jax.device_count() >= math.prod(shape) else (1, 1)
    types = axis_type if isinstance(axis_type, tuple) else (axis_type,) * 2
    return jax.make_mesh(shape, ("x", "y"), axis_types=types, devices=jax.devices()[: math.prod(shape)])


def place(mesh, args, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]


def moves_in(compiled):
    """The program's collectives that move an array between devices. Reductions do not count."""
    return re.findall(r" (all-gather|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text())


def run_sharded(fn, mesh, args, specs, implementation="xla"):
    """The results, and `moves_in` the program. If `implementation` names kernels, the program must call some."""
    placed = place(mesh, args, specs)
    with jax.set_mesh(mesh):
        compiled = jit(fn).lower(*placed).compile()
        results = jax.device_get(compiled(*placed))
    assert implementation in (None, "xla") or 'custom_call_target="jaxattn_' in compiled.as_text()
    return results, moves_in(compiled)
