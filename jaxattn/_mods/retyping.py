"""Runs a modifier inside `shard_map`, where its captured arrays no longer have the types that they were traced with.

By then every array varies over the same mesh axes, and Explicit axes have become Manual. A plain primitive accepts
that, but the body of a loop, a branch or a custom derivative has fixed types, and must be traced again.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from jaxattn._mods import jaxprs


def for_arguments(jaxpr: core.Jaxpr, arguments: Sequence[Any]) -> jaxprs.Program:
    """Returns the same function, with types that suit these arguments."""
    axes = jaxprs.varying_axes(arguments)
    if not jax.sharding.get_abstract_mesh().manual_axes or not _any_stale(jaxpr.invars, axes):
        return jaxpr
    return jax.make_jaxpr(lambda *xs: evaluate(jaxpr, xs, axes))(*arguments)


def _any_stale(atoms: Sequence[Any], axes: frozenset[Any]) -> bool:
    return any(x.sharding.mesh.explicit_axes or x.manual_axis_type.varying != axes for x in jaxprs.avals(atoms))


def evaluate(program: jaxprs.Program, arguments: Sequence[Any], axes: frozenset[Any]) -> list[Any]:
    """Runs the program with every value varying over these axes, and the arguments over no others."""

    def varying(values: Sequence[Any]) -> list[Any]:
        return [x if jax.typeof(x).dtype == jax.dtypes.float0 else jaxprs.vary(x, axes) for x in values]

    def step(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        name, operands = equation.primitive.name, varying(operands)
        if name == "pvary":
            return operands
        has_fixed_types = jaxprs.holds_jaxprs(equation) or name == jaxprs.COMPOSITE
        if not (has_fixed_types and _any_stale([*equation.invars, *equation.outvars], axes)):
            return jaxprs.bind(equation, operands)
        if name == jaxprs.COMPOSITE:
            return evaluate(jaxprs.expansion(equation), operands, axes)
        if name == "custom_jvp_call":
            return _custom_jvp(equation, operands, axes)
        return jaxprs.bind_with_bodies(equation, operands, lambda body, xs: evaluate(body, xs, axes), retyped)

    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())

    def retyped(aval: Any) -> Any:
        return aval.update(sharding=sharding, manual_axis_type=ManualAxisType(varying=axes))

    return varying(jaxprs.interpret(program, arguments, step))


def _custom_jvp(equation: core.JaxprEqn, operands: list[Any], axes: frozenset[Any]) -> list[Any]:
    @jax.custom_jvp
    def call(*xs: Any) -> list[Any]:
        return evaluate(equation.params["call_jaxpr"], xs, axes)

    @call.defjvp
    def call_jvp(xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moves = [tangents[i] for i in jaxprs.differentiable_operands(equation)]
        outputs = evaluate(jaxprs.jvp_program(equation), [*xs, *moves], axes)
        return outputs[: len(equation.outvars)], outputs[len(equation.outvars) :]

    return call(*operands)
