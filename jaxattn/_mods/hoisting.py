"""Hoists out of a modifier the work that does not depend on its arguments, to run once and not for each score.

This is partial evaluation; `hoisting_values` describes the three kinds of value. Calls are inlined. A loop, a branch or
a custom derivative is split into two of its kind, so nothing is unrolled. Their rules are in `hoisting_control_flow`
and `hoisting_derivatives`.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxattn._mods import folding, hoisting_control_flow, hoisting_derivatives, jaxprs
from jaxattn._mods.hoisting_values import (
    LIGHT,
    REARRANGING,
    Constant,
    Parts,
    Started,
    as_arrays,
    chosen,
    is_array,
    merged,
    unsplit,
)
from jaxattn._mods.jaxprs import Program

# These rules split the primitives that hold jaxprs. Each is called only if some operand is late.
_RULES = {
    "cond": hoisting_control_flow.split_cond,
    "scan": hoisting_control_flow.split_scan,
    "while": hoisting_control_flow.split_while,
    **dict.fromkeys(jaxprs.CUSTOM_DERIVATIVES, hoisting_derivatives.split_custom_derivative),
}


def split(modifier: Program) -> Parts:
    """Splits a modifier. All its arguments are late, and its result comes from the second half."""
    return _split(modifier, [None] * len(jaxprs.opened(modifier)[0].invars), in_rule=False)


def _split(program: Program, operands: Sequence[Any], in_rule: bool, forced: Sequence[bool] | None = None) -> Parts:
    """Splits a program.

    The results that are `forced`, by default all, come from the second half even if the first knows them.
    """
    jaxpr, _ = jaxprs.opened(program)
    are_arrays, is_late = [is_array(x) for x in operands], [x is None for x in operands]
    per_score, halves = list(forced or [True] * len(jaxpr.outvars)), []

    def once(*arrays: Any) -> list[Any]:
        given = merged(are_arrays, arrays, chosen(operands, are_arrays, False))
        results, finish = _Evaluation(in_rule).start(program, given)
        per_score[:] = [late or x is None for late, x in zip(per_score, results, strict=True)]

        def rest(*late: Any) -> list[Any]:
            finished = _filled(results, finish(merged(is_late, late, chosen(given, is_late, False))))
            return as_arrays(chosen(finished, per_score), chosen(jaxpr.outvars, per_score))

        second, residuals = jaxprs.pruned(jax.make_jaxpr(rest)(*jaxprs.avals(chosen(jaxpr.invars, is_late))))
        halves.append(second)
        return [*as_arrays(chosen(results, per_score, False), chosen(jaxpr.outvars, per_score, False)), *residuals]

    first, consts = jaxprs.pruned(jax.make_jaxpr(once)(*jaxprs.avals(chosen(jaxpr.invars, are_arrays))))
    return Parts(consts, first, halves[0], per_score)


@dataclasses.dataclass
class _Evaluation:
    """The `Evaluator`, which computes in the current trace all that does not depend on late values."""

    in_rule: bool
    done: dict[Any, tuple[list[Any], list[Any]]] = dataclasses.field(default_factory=dict)
    """The operands and results of the equations so far, so that an array is not computed twice and given two slots."""

    def split(
        self, program: Program, operands: Sequence[Any], forced: Sequence[bool] | None = None, *, is_rule: bool = False
    ) -> Parts:
        return _split(program, operands, self.in_rule or is_rule, forced)

    def start(self, program: Program, operands: Sequence[Any]) -> Started:
        jaxpr, consts = jaxprs.opened(program)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands), strict=True))
        unfinished = []

        def read(atoms: Iterable[Any], values: dict[core.Var, Any]) -> list[Any]:
            return [values[x] if isinstance(x, core.Var) else _literal(x) for x in atoms]

        for equation in jaxprs.needed(jaxpr, jaxpr.outvars):
            given = read(equation.invars, values)
            results, finish = self._step(equation, given)
            values.update(zip(equation.outvars, results, strict=True))
            if any(x is None for x in given):
                unfinished.append((equation, results, finish))

        def finish_all(operands: list[Any]) -> list[Any]:
            late = values | dict(zip(jaxpr.invars, operands, strict=True))
            for equation, results, finish in unfinished:
                late.update(zip(equation.outvars, _filled(results, finish(read(equation.invars, late))), strict=True))
            return read(jaxpr.outvars, late)

        return read(jaxpr.outvars, values), finish_all

    def _step(self, equation: core.JaxprEqn, operands: list[Any]) -> Started:
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.CALLS:
            return self.start(params[jaxprs.CALLS[name]], operands)
        if name == "cond" and isinstance(operands[0], Constant):
            results, finish = self.start(params["branches"][int(operands[0].value)], operands[1:])
            return results, lambda xs: finish(xs[1:])
        if all(x is not None for x in operands):
            return self._known(equation, operands), unsplit(equation)
        if name in _RULES:
            return _RULES[name](self, equation, operands)
        return [None] * len(equation.outvars), unsplit(equation)

    def _known(self, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        """Computes an equation with no late operand, by constant folding if it can."""
        name, atoms = equation.primitive.name, list(zip(operands, jaxprs.avals(equation.invars), strict=True))
        if operands and all(isinstance(x, Constant) for x in operands):
            if name in REARRANGING:
                return operands[:1]
            if name in folding.PRIMITIVES:
                numbers, (out,) = [np.asarray(x.value, aval.dtype) for x, aval in atoms], jaxprs.avals(equation.outvars)
                if (value := folding.fold(name, numbers, out.dtype, equation.params)) is not None:
                    return [Constant(value)]
        if equation.effects or name not in LIGHT:
            return unsplit(equation)(operands)
        given = [id(x) if is_array(x) else (aval, np.asarray(x.value, aval.dtype).tobytes()) for x, aval in atoms]
        key = (name, *given, *equation.params.items())
        if key not in self.done:
            self.done[key] = operands, unsplit(equation)(operands)
        return self.done[key][1]


def _literal(atom: Any) -> Any:
    is_number = not isinstance(atom.val, jax.Array) and not atom.aval.shape and folding.takes(atom.aval.dtype)
    return Constant(atom.val) if is_number else atom.val


def _filled(results: Iterable[Any], finished: Iterable[Any]) -> list[Any]:
    """Returns the results, with each late one taken from `finished`."""
    return [late if x is None else x for x, late in zip(results, finished, strict=True)]
