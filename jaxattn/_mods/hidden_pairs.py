"""Keeps a `score_mod` finite on masked query-key pairs, for the sake of the gradients of the arrays that it captures.

A modifier may be undefined there, as `w * log1p(i - j)` is for a later key. A masked pair's cotangent is zero, but zero
times NaN would still reach the sum that is the gradient of `w`. So on a masked pair, each step takes 1 in place of the
floats that depend on the positions.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxattn._mods import jaxprs

Sides = frozenset[str]
"""Which of a pair's two positions a value depends on."""

_NEITHER, _BOTH = Sides(), Sides(("query", "key"))
_READS = ("dynamic_slice", "gather")


def guarded(program: jaxprs.Program, is_visible: jax.Array, *args: jax.Array) -> list[Any]:
    """Evaluates a `score_mod`. `args` are the captured arrays, then the score, batch, head, q_pos and kv_pos."""
    sides = [*[_NEITHER] * (len(args) - 5), _BOTH, _NEITHER, _NEITHER, Sides(("query",)), Sides(("key",))]
    return _evaluate(program, is_visible, args, sides)[0]


def _evaluate(
    program: jaxprs.Program, is_visible: jax.Array, args: Sequence[Any], sides: Sequence[Sides]
) -> tuple[list[Any], list[Sides]]:
    jaxpr, _ = jaxprs.opened(program)
    known = dict(zip(jaxpr.invars, sides, strict=True))

    def sides_of(atoms: Sequence[Any]) -> list[Sides]:
        return [known.get(x, _NEITHER) if isinstance(x, core.Var) else _NEITHER for x in atoms]

    def step(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        name, given = equation.primitive.name, sides_of(equation.invars)
        if name in jaxprs.CALLS:
            results, found = _evaluate(equation.params[jaxprs.CALLS[name]], is_visible, operands, given)
            known.update(zip(equation.outvars, found, strict=True))
            return results
        joined = _NEITHER.union(*given)
        known.update(dict.fromkeys(equation.outvars, joined))
        if joined and name in ("cond", "scan"):
            return (_branch if name == "cond" else _loop)(equation, is_visible, operands, given)
        for i, (atom, x) in enumerate(zip(equation.invars, operands, strict=True)):
            # Replacing a vector of one token would repeat that token's own work for each of its pairs.
            is_cheap = jnp.size(x) == 1 or (joined == _BOTH and name not in _READS)
            if given[i] and jaxprs.is_float(atom) and is_cheap:
                operands[i] = jnp.where(is_visible, x, 1)
        return jaxprs.bind(equation, operands)

    return jaxprs.interpret(program, args, step), sides_of(jaxpr.outvars)


def _branch(equation: core.JaxprEqn, is_visible: jax.Array, operands: list[Any], sides: list[Sides]) -> list[Any]:
    def run(body: jaxprs.Program) -> Any:
        return lambda: _evaluate(body, is_visible, operands[1:], sides[1:])[0]

    return lax.switch(operands[0], [run(body) for body in equation.params["branches"]])


def _loop(equation: core.JaxprEqn, is_visible: jax.Array, operands: list[Any], sides: list[Sides]) -> list[Any]:
    params = equation.params
    fixed, carried = jaxprs.scan_counts(params)
    inner = [*sides[:fixed], *[_NEITHER.union(*sides)] * carried, *sides[fixed + carried :]]

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results, _ = _evaluate(params["jaxpr"], is_visible, [*operands[:fixed], *carry, *slices], inner)
        return results[:carried], results[carried:]

    start, scanned = operands[fixed : fixed + carried], operands[fixed + carried :]
    carry, stacked = lax.scan(step, start, scanned, params["length"], params["reverse"])
    return [*carry, *stacked]
