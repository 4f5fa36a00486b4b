"""Helpers for walking, evaluating and pruning a modifier's jaxpr."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

Program = core.Jaxpr | core.ClosedJaxpr

CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
"""The primitives that only call a jaxpr, and the parameter that holds it."""
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
"""These call their parameter `call_jaxpr`. Their first `num_consts` operands are what the function closed over."""
COMPOSITE = "call_hi_primitive"
"""The primitive for what JAX defines by other primitives, as newer versions do `searchsorted` and `einsum`."""


def opened(program: Program) -> tuple[Any, list[Any]]:
    """Returns the jaxpr and the values of its `constvars`."""
    return getattr(program, "jaxpr", program), list(getattr(program, "consts", ()))


def evaluate(program: Program, arguments: Iterable[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(*opened(program), *arguments)


def bind(equation: core.JaxprEqn, operands: Iterable[Any], **changed: Any) -> list[Any]:
    """Evaluates an equation on these operands, with any `changed` parameters."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changed))
    return list(results) if primitive.multiple_results else [results]


def interpret(
    program: Program, arguments: Iterable[Any], step: Callable[[core.JaxprEqn, list[Any]], list[Any]]
) -> list[Any]:
    """Works like `evaluate`, but calls `step` for each equation in place of `bind`."""
    jaxpr, consts = opened(program)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[x] if isinstance(x, core.Var) else x.val for x in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, step(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def holds_jaxprs(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name in (*CALLS, *CUSTOM_DERIVATIVES, "cond", "scan", "while")


def bind_with_bodies(
    equation: core.JaxprEqn,
    operands: Iterable[Any],
    run: Callable[[Program, Sequence[Any]], list[Any]],
    retyped: Callable[[Any], Any] = lambda aval: aval,
) -> list[Any]:
    """Binds an equation that `holds_jaxprs`, with each jaxpr replaced by a trace of `run(jaxpr, arguments)`."""

    def replaced(body: Any) -> Any:
        with equation.ctx.manager:
            closed = jax.make_jaxpr(lambda *xs: run(body, xs))(*map(retyped, avals(opened(body)[0].invars)))
        return closed if isinstance(body, core.ClosedJaxpr) else closed.jaxpr

    changed = {name: replaced(x) for name, x in equation.params.items() if isinstance(x, Program)}
    if equation.primitive.name == "cond":
        changed["branches"] = tuple(map(replaced, equation.params["branches"]))
    return bind(equation, operands, **changed)


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [x for x in atoms if isinstance(x, core.Var)]


def avals(atoms: Iterable[Any]) -> list[Any]:
    return [x.aval for x in atoms]


def is_float(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and bool(jnp.issubdtype(atom.aval.dtype, jnp.floating))


def differentiable_operands(equation: core.JaxprEqn) -> list[int]:
    """Returns the indices of the operands that a custom derivative's rule differentiates."""
    return [i for i, x in enumerate(equation.invars) if i >= equation.params["num_consts"] and is_float(x)]


def of_differentiable(equation: core.JaxprEqn, operands: Sequence[Any]) -> tuple[Callable[..., list[Any]], list[Any]]:
    """Returns the equation as a function of its `differentiable_operands`, and the values of those operands."""
    moved = differentiable_operands(equation)

    def function(*floats: Any) -> list[Any]:
        changed = dict(zip(moved, floats, strict=True))
        return bind(equation, [changed.get(i, x) for i, x in enumerate(operands)])

    return function, [operands[i] for i in moved]


def jvp_program(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    """Traces a `custom_jvp`'s rule.

    The program takes the operands and the differentiable ones' tangents, and returns the results and their tangents.
    """
    inputs = avals(equation.invars)
    rule = jax.make_jaxpr(lambda operands, tangents: jax.jvp(*of_differentiable(equation, operands), tangents))
    with equation.ctx.manager:
        return rule(inputs, [inputs[i] for i in differentiable_operands(equation)])


def expansion(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    """Traces the primitives that a `COMPOSITE` stands for."""
    primitive, shapes = (
        equation.params["_prim"],
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals(equation.invars)],
    )
    return jax.make_jaxpr(lambda *xs: primitive.expand(*xs))(*jax.tree.unflatten(primitive.in_tree, shapes))


def needed(jaxpr: core.Jaxpr, results: Sequence[Any]) -> list[core.JaxprEqn]:
    """Returns the equations that these atoms depend on, and those with effects."""
    live, found = set(variables(results)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(equation.outvars):
            found.append(equation)
            live.update(variables(equation.invars))
    return found[::-1]


def pruned(program: Program, results: Sequence[int] | None = None) -> tuple[core.Jaxpr, list[Any]]:
    """Removes dead code, keeping the results with these indices, or all.

    Returns the jaxpr and the constants that it uses, which become its first inputs.
    """
    jaxpr, consts = opened(program)
    outputs = jaxpr.outvars if results is None else [jaxpr.outvars[i] for i in results]
    equations = needed(jaxpr, outputs)
    used = set(variables([*outputs, *(x for equation in equations for x in equation.invars)]))
    kept = {x: value for x, value in zip(jaxpr.constvars, consts, strict=True) if x in used}
    effects = frozenset().union(*(equation.effects for equation in equations))
    names = jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr((), [*kept, *jaxpr.invars], outputs, equations, effects, names), list(kept.values())


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns the numbers of a scan's loop-invariant operands and of the carried operands that follow them."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def varying_axes(arrays: Iterable[Any]) -> frozenset[Any]:
    """Returns the manual mesh axes over which any of the arrays varies."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def vary(x: Any, axes: frozenset[Any]) -> Any:
    """Marks `x` as varying over these manual mesh axes."""
    missing = axes - varying_axes([x])
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x
