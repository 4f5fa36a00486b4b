"""Evaluates a jaxpr on arrays of scalar expressions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxattn._mods import emit_arrays, emit_elementwise
from jaxattn._mods.emit_arrays import Array, Index
from jaxattn._mods.emit_scalars import Scalar, Unsupported

_IDENTITIES = ("copy", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient")
# The parameter that holds what each calls.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def evaluate(program: core.Jaxpr | core.ClosedJaxpr, arguments: Sequence[Array]) -> list[Array]:
    jaxpr: Any = getattr(program, "jaxpr", program)
    consts = [_known(x) for x in getattr(program, "consts", ())]
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True))

    def read(x: Any) -> Array:
        return values[x] if isinstance(x, core.Var) else _known(x.val, x.aval.dtype)

    for equation in _needed(jaxpr):
        values.update(zip(equation.outvars, _results(equation, [read(x) for x in equation.invars]), strict=True))
    return [read(x) for x in jaxpr.outvars]


def _known(value: Any, dtype: Any = None) -> Array:
    if isinstance(value, jax.core.Tracer):
        raise Unsupported("a custom_jvp_call whose rule captures a traced array")
    return emit_arrays.known(np.asarray(value, dtype))


def _needed(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    live, needed = {x for x in jaxpr.outvars if isinstance(x, core.Var)}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(equation.outvars):
            needed.append(equation)
            live.update(x for x in equation.invars if isinstance(x, core.Var))
    return needed[::-1]


def _results(equation: core.JaxprEqn, operands: list[Array]) -> list[Array]:
    name, params = equation.primitive.name, equation.params
    if name in _IDENTITIES:
        return operands
    if name in _CALLS:
        return evaluate(params[_CALLS[name]], operands)
    element = _element_rule(name, operands, params)
    return [_array(x.aval, functools.partial(element, number)) for number, x in enumerate(equation.outvars)]


def _element_rule(name: str, operands: list[Array], params: Any) -> Callable[[int, Array, Index], Scalar]:
    """The function from a result's number, the result and an index to the element."""
    if name in emit_elementwise.PRIMITIVES:
        return lambda _, out, index: emit_elementwise.evaluate(
            name, [emit_arrays.broadcast_element(x, index) for x in operands], out.dtype, params
        )
    if name in emit_arrays.ELEMENT_RULES:
        return lambda _, out, index: emit_arrays.ELEMENT_RULES[name](out, index, *operands, **params)
    if name in emit_arrays.PART_RULES:
        return lambda number, _, index: emit_arrays.PART_RULES[name](number, index, *operands, **params)
    if name == "cond":  # Every branch runs, which is safe because every read is in bounds.
        which, branches = operands[0].at(()), [evaluate(branch, operands[1:]) for branch in params["branches"]]
        return lambda number, _, index: emit_elementwise.choose(which, [xs[number].at(index) for xs in branches])
    if name == "custom_lin":
        # Kernels multiply the cotangent by one slope. A rule that is not linear in it, as clipping is not, has none.
        raise Unsupported("the derivative of a custom_vjp_call (that of a custom_jvp_call is fine)")
    raise Unsupported(f"the primitive {name}")


def _array(aval: Any, element: Callable[[Array, Index], Scalar]) -> Array:
    @functools.cache
    def at(index: Index) -> Scalar:
        return element(array, index)

    array = Array(aval.shape, aval.dtype, at)
    if math.prod(aval.shape) != 1 or aval.dtype == jax.dtypes.float0:
        return array
    only = at((0,) * len(aval.shape))  # At once, or a long chain of steps would exhaust Python's stack.
    return dataclasses.replace(array, at=lambda _: only)
