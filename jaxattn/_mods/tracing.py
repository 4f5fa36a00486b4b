"""Turns a user's function of scalars into a `Modifier`, and evaluates one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxattn._mods.fingerprint import fingerprint
from jaxattn._problems import Arrays, Modifier

Signature = tuple[Callable[..., jax.Array], Sequence[np.dtype]]


def trace(functions: Mapping[str, Signature], beside: Arrays) -> tuple[dict[str, Modifier], Arrays]:
    """Traces each function on scalars of the given dtypes. Returns the modifiers and all the arrays they capture.

    Inside `shard_map` a back end gets operands that all vary over the same mesh axes, so the scalars are traced as
    varying over every axis that the other operands (`beside`) or the captured arrays do.
    """
    axes = varying_axes(beside.values())
    while True:
        modifiers: dict[str, Modifier] = {}
        captured: Arrays = {}
        for name, (fn, dtypes) in functions.items():
            jaxpr, arrays = _hoist(_stage(fn, dtypes, axes))
            names = tuple(f"{name}_{i}" for i in range(len(arrays)))
            modifiers[name] = Modifier(jaxpr, names, fingerprint(jaxpr))
            captured.update(zip(names, arrays, strict=True))
        if (found := varying_axes(captured.values())) <= axes:
            return modifiers, captured
        axes |= found


def evaluate(modifier: Modifier, *args: jax.Array) -> jax.Array:
    """`args` are the captured arrays, then the scalars."""
    (result,) = jax.core.eval_jaxpr(modifier.jaxpr, (), *args)
    return result


def varying_axes(arrays: Iterable[Any]) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def vary(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    missing = axes - varying_axes([x])
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def _stage(fn: Callable[..., jax.Array], dtypes: Sequence[np.dtype], axes: frozenset[Any]) -> core.ClosedJaxpr:
    # make_jaxpr caches on the function's identity, and would return what a closure held last time.
    def fresh(*args: jax.Array) -> jax.Array:
        with jax.disable_jit():  # Inlines nested calls, and so lays bare the arrays that they capture.
            return fn(*args)

    # Each equation remembers the mesh that it was traced under, but Explicit axes are Manual by the time it runs.
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if mesh.manual_axes else jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(fresh)(*(vary(jnp.zeros((), dtype), axes) for dtype in dtypes))


def _hoist(closed: core.ClosedJaxpr) -> tuple[core.Jaxpr, list[jax.Array]]:
    """Runs now whatever does not depend on the scalars, and returns the rest with the values that it needs.

    That work is then done once, not for each score, and under the caller's transformations, as `lax.axis_index` and
    the gradient of a replicated array require.
    """
    jaxpr = closed.jaxpr
    moving, once, per_score = set(jaxpr.invars), [], []
    for equation in jaxpr.eqns:
        if moving.isdisjoint(_variables(equation.invars)):
            once.append(equation)
        else:
            per_score.append(equation)
            moving.update(equation.outvars)
    read = _variables([*(x for equation in per_score for x in equation.invars), *jaxpr.outvars])
    needed = list(dict.fromkeys(x for x in read if x not in moving))

    def part(inputs: Sequence[core.Var], outputs: Sequence[Any], equations: Sequence[core.JaxprEqn]) -> core.Jaxpr:
        effects = frozenset().union(*(equation.effects for equation in equations))
        return core.Jaxpr((), inputs, outputs, equations, effects, jaxpr.debug_info.with_unknown_names())

    values = jax.core.eval_jaxpr(part(jaxpr.constvars, needed, once), (), *closed.consts)
    return part([*needed, *jaxpr.invars], jaxpr.outvars, per_score), [jnp.asarray(x) for x in values]


def _variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [x for x in atoms if isinstance(x, core.Var)]
