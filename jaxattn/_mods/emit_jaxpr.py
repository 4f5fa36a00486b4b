"""Evaluates a jaxpr on arrays of scalar expressions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxattn._mods import emit_arrays, emit_elementwise, jaxprs, strictness
from jaxattn._mods.emit_arrays import Array, Index
from jaxattn._mods.emit_scalars import MAX_STATEMENTS, Scalar, Unsupported

_IDENTITIES = (
    *("copy", "device_put", "name", "optimization_barrier"),
    *("pvary", "reshard", "sharding_constraint", "stop_gradient"),
)
_CALLS = {**jaxprs.CALLS, **dict.fromkeys(jaxprs.CUSTOM_DERIVATIVES, "call_jaxpr")}
_LARGEST_CARRY = 64


def evaluate(program: jaxprs.Program, arguments: Sequence[Array], repeats: int = 1) -> list[Array]:
    """Evaluates the program symbolically. `repeats` is the total trip count of the loops around it."""
    jaxpr, consts = jaxprs.opened(program)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(_known, consts), *arguments), strict=True))

    def read(x: Any) -> Array:
        return values[x] if isinstance(x, core.Var) else _known(x.val, x.aval.dtype)

    for equation in jaxprs.needed(jaxpr, jaxpr.outvars):
        results = _results(equation, [read(x) for x in equation.invars], repeats)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _known(value: Any, dtype: Any = None) -> Array:
    if isinstance(value, jax.core.Tracer):
        raise Unsupported("a custom_jvp_call whose rule captures a traced array")
    return emit_arrays.known(np.asarray(jax.device_get(value), dtype))


def _results(equation: core.JaxprEqn, operands: list[Array], repeats: int) -> list[Array]:
    name, params = equation.primitive.name, equation.params
    if name in _IDENTITIES:
        return operands
    if name in _CALLS:
        return evaluate(params[_CALLS[name]], operands, repeats)
    if name == jaxprs.COMPOSITE:
        return evaluate(jaxprs.expansion(equation), operands, repeats)
    if name == "scan":
        return _scan(equation, operands, repeats)
    if (factor := strictness.reciprocal(equation)) is not None:
        name, operands = "mul", [operands[0], _known(factor)]
    element = _element_rule(name, operands, params, repeats)
    return [_array(x.aval, functools.partial(element, number)) for number, x in enumerate(equation.outvars)]


def _element_rule(name: str, operands: list[Array], params: Any, repeats: int) -> Callable[[int, Array, Index], Scalar]:
    """Returns the function that computes an element from a result's number, that result and an index."""
    if name in emit_elementwise.PRIMITIVES:
        return lambda _, out, index: emit_elementwise.evaluate(
            name, [emit_arrays.broadcast_element(x, index) for x in operands], out.dtype, params
        )
    if name in emit_arrays.ELEMENT_RULES:
        return lambda _, out, index: emit_arrays.ELEMENT_RULES[name](out, index, *operands, **params)
    if name in emit_arrays.PART_RULES:
        return lambda number, _, index: emit_arrays.PART_RULES[name](number, index, *operands, **params)
    if name == "cond":  # Every branch runs, which is safe because every read is in bounds.
        which, branches = operands[0].at(()), [evaluate(x, operands[1:], repeats) for x in params["branches"]]
        return lambda number, _, index: emit_elementwise.choose(which, [xs[number].at(index) for xs in branches])
    if name == "custom_lin":
        # Kernels multiply the cotangent by one slope. A rule that is not linear in the cotangent, such as gradient
        # clipping, has no such slope.
        raise Unsupported("the derivative of a custom_vjp_call (that of a custom_jvp_call is fine)")
    raise Unsupported(f"the primitive {name}")


def _scan(equation: core.JaxprEqn, operands: list[Array], repeats: int) -> list[Array]:
    """Unrolls the loop."""
    params, length = equation.params, equation.params["length"]
    if not isinstance(length, int) or length * repeats > MAX_STATEMENTS:
        raise Unsupported(
            f"a loop of {length * repeats} steps for each score, of which a kernel takes {MAX_STATEMENTS}"
        )
    first, count = jaxprs.scan_counts(params)
    consts, carry, xs = operands[:first], operands[first : first + count], operands[first + count :]
    rows: list[list[Array]] = [[]] * length
    for i in reversed(range(length)) if params["reverse"] else range(length):
        results = evaluate(params["jaxpr"], [*consts, *carry, *(emit_arrays.row(x, i) for x in xs)], length * repeats)
        carry, rows[i] = results[:count], results[count:]
        for x in carry:  # Evaluate the carry eagerly, or a long chain of steps would exhaust Python's stack.
            if math.prod(x.shape) <= _LARGEST_CARRY:
                list(map(x.at, np.ndindex(x.shape)))
    ys = enumerate(jaxprs.avals(equation.outvars[count:]))
    return [*carry, *(emit_arrays.stacked([row[number] for row in rows], y.shape, y.dtype) for number, y in ys)]


def _array(aval: Any, element: Callable[[Array, Index], Scalar]) -> Array:
    @functools.cache
    def at(index: Index) -> Scalar:
        return element(array, index)

    array = Array(aval.shape, aval.dtype, at)
    if math.prod(aval.shape) != 1 or aval.dtype == jax.dtypes.float0:
        return array
    # A single element is evaluated eagerly, or a long chain of steps would exhaust Python's stack.
    only = at((0,) * len(aval.shape))
    return dataclasses.replace(array, at=lambda _: only)
