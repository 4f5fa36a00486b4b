"""Finds the float arithmetic in a modifier that leads to a decision, and runs it in `jax.numpy` with strict rounding.

An error in the last place of a score does no harm. Before a decision (a comparison, an index or a rounding to a whole
number) it changes the mask. So the steps that lead to one are strict: in every back end each is rounded on its own, as
it is outside `jit`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxattn._mods import folding, jaxprs

JUMPS = ("ceil", "floor", "rem", "round", "sign")
"""The discontinuous primitives on floats. Any primitive that turns a float into a bool or an integer decides too."""


def reciprocal(equation: core.JaxprEqn) -> np.ndarray | None:
    """Returns the factor to multiply by, if the equation divides by a literal.

    XLA multiplies by the reciprocal too, and the result can differ from the quotient by an ulp.
    """
    if equation.primitive.name != "div":
        return None
    dividend, divisor = equation.invars
    if isinstance(dividend, core.Literal) or not isinstance(divisor, core.Literal):
        return None
    dtype = jaxprs.avals(equation.outvars)[0].dtype
    if dtype not in (np.float32, np.float64) or np.ndim(divisor.val):
        return None
    value = np.asarray(divisor.val, dtype)
    return np.asarray(1 / value, dtype) if 2.0**-126 <= abs(value) <= 2.0**126 else None


def evaluate(program: jaxprs.Program, arguments: Sequence[Any], results_decide: bool = False) -> list[Any]:
    """Works like `eval_jaxpr`, but keeps XLA from fusing or reordering the strict steps."""
    jaxpr, _ = jaxprs.opened(program)
    deciding = set(jaxprs.variables(jaxpr.outvars) if results_decide else ())
    for equation in reversed(jaxpr.eqns):
        if _decides(equation) or not deciding.isdisjoint(equation.outvars):
            deciding.update(filter(jaxprs.is_float, jaxprs.variables(equation.invars)))

    def step(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        name, is_strict = equation.primitive.name, not deciding.isdisjoint(equation.outvars)
        if jaxprs.holds_jaxprs(equation) and (is_strict or _decides(equation)):
            # A loop's results are its next operands.
            run = functools.partial(evaluate, results_decide=is_strict or name in ("scan", "while"))
            return jaxprs.bind_with_bodies(equation, operands, run)
        if is_strict and name in folding.PRIMITIVES and jaxprs.is_float(equation.outvars[0]):
            return [_fenced(_strict_step(equation, operands))]
        return jaxprs.bind(equation, operands)

    return jaxprs.interpret(program, arguments, step)


def _decides(equation: core.JaxprEqn) -> bool:
    if jaxprs.holds_jaxprs(equation):
        return any(_decides(inner) for body in core.jaxprs_in_params(equation.params) for inner in body.eqns)
    jumps = equation.primitive.name in JUMPS or not all(map(jaxprs.is_float, equation.outvars))
    return jumps and any(map(jaxprs.is_float, equation.invars))


def _strict_step(equation: core.JaxprEqn, operands: list[Any]) -> jax.Array:
    if (factor := reciprocal(equation)) is not None:
        return operands[0] * factor
    if equation.primitive.name == "div":
        # Some versions of XLA multiply by the reciprocal of any divisor that is broadcast. This one is not.
        dividend, divisor = operands
        return lax.div(dividend, jnp.where(jnp.isnan(dividend), dividend, divisor))
    if equation.primitive.name == "exp2":
        return jnp.power(2, operands[0])  # Some versions of JAX compute exp(x log 2), which misses whole powers.
    return jaxprs.bind(equation, operands)[0]


def _fenced(x: jax.Array) -> jax.Array:
    """Returns `x` through a select that the compiler cannot see through. It is elementwise, so it costs no memory."""
    if x.dtype == jnp.bfloat16:
        x = lax.reduce_precision(x, 8, 7)  # XLA would keep the bits of a float32.
    return jnp.where(jnp.isnan(x), jnp.nan, x)
