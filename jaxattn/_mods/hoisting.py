"""Splits a modifier into the work that is done once and the work that is done for each score.

This is partial evaluation. A value is a `Constant`, if it follows from Python numbers alone; an array, if it does not
depend on the modifier's arguments; or else None. Calls are inlined. A loop, a branch or a custom derivative is split
into two of its kind, so nothing is unrolled.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxattn._mods import folding, jaxprs
from jaxattn._mods.jaxprs import Program

# These leave an array whose elements are all equal so.
_REARRANGING = ("broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "stop_gradient")
_LIGHT = frozenset({*folding.PRIMITIVES, *_REARRANGING, "dynamic_slice", "slice"})
_MOST_LIGHT_STEPS = 64
_MOST_COUNTED_TRIPS = 1024
# Stands for an array that is not at hand yet.
_AN_ARRAY = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A number, or an array that holds it in every element."""

    value: Any


Finish = Callable[[list[Any]], list[Any]]
"""Computes the results that were left as None, from all the operands. Its other results mean nothing."""
Started = tuple[list[Any], Finish]
"""The results so far, and what finishes them."""


@dataclasses.dataclass(frozen=True)
class Parts:
    """A program in two halves. The residuals are the arrays that pass from the first to the second."""

    consts: list[Any]
    once: core.Jaxpr
    """From `consts` and the operands that are arrays, to the results that are known and then the residuals."""
    rest: core.Jaxpr
    """From the residuals and the operands that were None, to the other results."""
    per_score: list[bool]
    """Which results come from `rest`."""

    def inputs(self, operands: Iterable[Any]) -> list[Any]:
        return [*self.consts, *filter(_is_array, operands)]

    def run_once(self, operands: Iterable[Any]) -> tuple[list[Any], list[Any]]:
        """The known results, and the residuals."""
        outputs, known = jaxprs.evaluate(self.once, self.inputs(operands)), self.per_score.count(False)
        return outputs[:known], outputs[known:]

    @property
    def sources(self) -> list[int | None]:
        """For each residual, which of the `inputs` it is; None if it is computed."""
        numbers = {x: i for i, x in enumerate(self.once.invars)}
        residuals = self.once.outvars[self.per_score.count(False) :]
        return [numbers.get(x) if isinstance(x, core.Var) else None for x in residuals]

    def is_light(self, repeats: Any = 1) -> bool:
        """Whether the first half is only a few steps on scalars, which are not worth a kernel's slots for arrays."""
        steps = self.once.eqns
        results = jaxprs.avals(x for step in steps for x in step.outvars)
        return (
            not self.consts
            and isinstance(repeats, int)
            and len(steps) * repeats <= _MOST_LIGHT_STEPS
            and all(step.primitive.name in _LIGHT for step in steps)
            and all(math.prod(x.shape) == 1 and folding.takes(x.dtype) for x in results)
        )


def split(modifier: Program) -> Parts:
    """All of a modifier's arguments are None, and its result comes from `rest`."""
    return _split(modifier, [None] * len(jaxprs.opened(modifier)[0].invars), in_rule=False)


def _split(program: Program, operands: Sequence[Any], in_rule: bool, forced: Sequence[bool] | None = None) -> Parts:
    """The results that are `forced`, by default all, come from the second half even if the first knows them."""
    jaxpr, _ = jaxprs.opened(program)
    is_array, is_late = [_is_array(x) for x in operands], [x is None for x in operands]
    per_score, halves = list(forced or [True] * len(jaxpr.outvars)), []

    def once(*arrays: Any) -> list[Any]:
        given = _merged(is_array, arrays, _chosen(operands, is_array, False))
        results, finish = _Evaluation(in_rule).start(program, given)
        per_score[:] = [late or x is None for late, x in zip(per_score, results, strict=True)]

        def rest(*late: Any) -> list[Any]:
            finished = _filled(results, finish(_merged(is_late, late, _chosen(given, is_late, False))))
            return _arrays(_chosen(finished, per_score), _chosen(jaxpr.outvars, per_score))

        second, residuals = jaxprs.pruned(jax.make_jaxpr(rest)(*jaxprs.avals(_chosen(jaxpr.invars, is_late))))
        halves.append(second)
        return [*_arrays(_chosen(results, per_score, False), _chosen(jaxpr.outvars, per_score, False)), *residuals]

    first, consts = jaxprs.pruned(jax.make_jaxpr(once)(*jaxprs.avals(_chosen(jaxpr.invars, is_array))))
    return Parts(consts, first, halves[0], per_score)


@dataclasses.dataclass
class _Evaluation:
    """Computes what it can in the current trace."""

    in_rule: bool
    """Whether this is part of a derivative's rule. Rules call their own functions, so those within are not split."""
    done: dict[Any, tuple[list[Any], list[Any]]] = dataclasses.field(default_factory=dict)
    """The operands and results of the equations so far. An array that is computed twice would take two slots."""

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
            return self._known(equation, operands), _whole(equation)
        if name == "while":
            return self._while(equation, operands)
        rule = {"scan": _scan, "cond": _cond, **dict.fromkeys(jaxprs.CUSTOM_DERIVATIVES, _custom_derivative)}.get(name)
        return rule(equation, operands, self.in_rule) if rule else ([None] * len(equation.outvars), _whole(equation))

    def _known(self, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        name, atoms = equation.primitive.name, list(zip(operands, jaxprs.avals(equation.invars), strict=True))
        if operands and all(isinstance(x, Constant) for x in operands):
            if name in _REARRANGING:
                return operands[:1]
            if name in folding.PRIMITIVES:
                numbers, (out,) = [np.asarray(x.value, aval.dtype) for x, aval in atoms], jaxprs.avals(equation.outvars)
                if (value := folding.fold(name, numbers, out.dtype, equation.params)) is not None:
                    return [Constant(value)]
        if equation.effects or name not in _LIGHT:
            return _whole(equation)(operands)
        given = [id(x) if _is_array(x) else (aval, np.asarray(x.value, aval.dtype).tobytes()) for x, aval in atoms]
        key = (name, *given, *equation.params.items())
        if key not in self.done:
            self.done[key] = operands, _whole(equation)(operands)
        return self.done[key][1]

    def _while(self, equation: core.JaxprEqn, operands: list[Any]) -> Started:
        params = equation.params
        test, body, first = params["cond_jaxpr"], params["body_jaxpr"], params["cond_nconsts"]
        last = first + params["body_nconsts"]
        for_test, for_body, carry = operands[:first], operands[first:last], operands[last:]
        if (trips := self._trips(test, body, for_test, for_body, carry)) is not None:

            def as_scan(*xs: Any) -> list[Any]:
                def step(carry: list[Any], _: None) -> tuple[list[Any], None]:
                    return jaxprs.evaluate(body, [*xs[first:last], *carry]), None

                return lax.scan(step, list(xs[last:]), length=trips)[0]

            return self.start(jax.make_jaxpr(as_scan)(*jaxprs.avals(equation.invars)), operands)

        # No kernel runs what is left of such a loop, so only the results that need no argument matter here.
        stepping = _split_loop(body, for_body, carry, [], self.in_rule)
        late = stepping.per_score
        testing = _split(test, [*for_test, *(None if x else _AN_ARRAY for x in late)], self.in_rule, [False])
        if all(late) or testing.per_score[0]:
            return [None] * len(carry), _whole(equation)
        known = lax.while_loop(
            lambda xs: testing.run_once([*for_test, *xs])[0][0],
            lambda xs: stepping.run_once([*for_body, *xs])[0],
            _arrays(_chosen(carry, late, False), _chosen(equation.outvars, late, False)),
        )
        return _with_gaps(late, known), _whole(equation)

    def _trips(
        self, test: Program, body: Program, for_test: list[Any], for_body: list[Any], carry: list[Any]
    ) -> int | None:
        """How often a `while_loop` runs, if constants alone say so."""

        def constants(values: Iterable[Any]) -> list[Any]:
            return [x if isinstance(x, Constant) else None for x in values]

        counted = [isinstance(x, Constant) for x in carry]
        counting, consts = jaxprs.pruned(body, _chosen(range(len(carry)), counted))
        for trips in range(_MOST_COUNTED_TRIPS + 1):
            (goes_on,), _ = self.start(test, constants([*for_test, *carry]))
            if not isinstance(goes_on, Constant):
                break
            if not goes_on.value:
                return trips
            stepped, _ = self.start(counting, constants([*consts, *for_body, *carry]))
            carry = _merged(counted, stepped, [None] * len(carry))
        return None


# ---------------------------------------------------------------- primitives that hold jaxprs
#
# Each has some operand that is None.


def _scan(equation: core.JaxprEqn, operands: list[Any], in_rule: bool) -> Started:
    """What is the same in all steps leaves the loop. What else needs no argument gets a loop of its own."""
    params = equation.params
    first, count = jaxprs.scan_counts(params)
    scan = functools.partial(lax.scan, length=params["length"], reverse=params["reverse"])
    consts, carry, xs = operands[:first], operands[first : first + count], operands[first + count :]

    outside = _split(params["jaxpr"], [*consts, *[None] * (len(operands) - first)], in_rule)
    _, invariants = outside.run_once(consts)
    inside = _split_loop(outside.rest, [*invariants, *(x for x in consts if x is None)], carry, xs, in_rule)
    late_carry, late_xs = inside.per_score[:count], [x is None for x in xs]
    fixed = inside.inputs(invariants)
    is_stacked = [i is None or i >= len(fixed) for i in inside.sources]
    unstacked = [fixed[i] for i in _chosen(inside.sources, is_stacked, False)]

    def parted(operands: list[Any], late: bool) -> tuple[list[Any], list[Any]]:
        values, atoms = operands[first:], equation.invars[first:]
        carry = _arrays(_chosen(values[:count], late_carry, late), _chosen(atoms[:count], late_carry, late))
        return carry, _arrays(_chosen(values[count:], late_xs, late), _chosen(atoms[count:], late_xs, late))

    def step_once(carry: list[Any], xs: list[Any]) -> tuple[list[Any], tuple[list[Any], list[Any]]]:
        known, residuals = inside.run_once([*invariants, *carry, *xs])
        return known[: len(carry)], (known[len(carry) :], _chosen(residuals, is_stacked))

    known, (known_ys, stacked) = scan(step_once, *parted(operands, False))

    def finish(operands: list[Any]) -> list[Any]:
        def step(carry: list[Any], rows: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
            residuals = _merged(is_stacked, rows[0], unstacked)
            results = jaxprs.evaluate(inside.rest, [*residuals, *_late(operands[:first], consts), *carry, *rows[1]])
            return results[: len(carry)], results[len(carry) :]

        carry, xs = parted(operands, True)
        carry, ys = scan(step, carry, (stacked, xs))
        return _in_gaps(inside.per_score, [*carry, *ys])

    is_light = outside.is_light() and inside.is_light(params["length"])
    return _with_gaps(inside.per_score, [*known, *known_ys]), _whole(equation) if is_light else finish


def _split_loop(body: Program, consts: list[Any], carry: list[Any], xs: list[Any], in_rule: bool) -> Parts:
    """Splits a loop's body, in which whatever comes to depend on the arguments in any step does so in all."""
    late, rows = [x is None for x in carry], [None if x is None else _AN_ARRAY for x in xs]
    ys = len(jaxprs.opened(body)[0].outvars) - len(carry)
    while True:
        parts = _split(body, [*consts, *(None if x else _AN_ARRAY for x in late), *rows], in_rule, late + [False] * ys)
        if parts.per_score[: len(carry)] == late:
            return parts
        late = parts.per_score[: len(carry)]


def _cond(equation: core.JaxprEqn, operands: list[Any], in_rule: bool) -> Started:
    which, *given = operands
    late = [which is None] * len(equation.outvars)
    while True:
        branches = [_split(branch, given, in_rule, late) for branch in equation.params["branches"]]
        if all(branch.per_score == late for branch in branches):
            break
        late = [any(flags) for flags in zip(*(branch.per_score for branch in branches), strict=True)]

    known: list[Any]
    if which is None:
        known, residuals = [], [branch.run_once(given)[1] for branch in branches]
    else:
        known, residuals = _run_one_branch(which, branches, given)

    def finish(operands: list[Any]) -> list[Any]:
        def run(number: int) -> list[Any]:
            return jaxprs.evaluate(branches[number].rest, [*residuals[number], *_late(operands[1:], given)])

        return _in_gaps(late, lax.switch(operands[0], [functools.partial(run, i) for i in range(len(branches))]))

    return _with_gaps(late, known), _whole(equation) if all(branch.is_light() for branch in branches) else finish


def _run_one_branch(which: Any, branches: list[Parts], operands: list[Any]) -> tuple[list[Any], list[list[Any]]]:
    """The known results and each branch's residuals. The others might never end, or give NaN to a gradient."""
    is_computed = [[i is None for i in branch.sources] for branch in branches]

    def run(number: int) -> tuple[list[Any], list[list[Any]]]:
        known, residuals = branches[number].run_once(operands)
        computed = []
        for other, (branch, flags) in enumerate(zip(branches, is_computed, strict=True)):
            atoms = _chosen(branch.rest.invars[: len(flags)], flags)
            zeros = [Constant(np.zeros((), aval.dtype)) for aval in jaxprs.avals(atoms)]
            computed.append(_chosen(residuals, flags) if other == number else _arrays(zeros, atoms))
        return known, computed

    known, computed = lax.switch(which, [functools.partial(run, i) for i in range(len(branches))])
    passed = [[branch.inputs(operands)[i] for i in branch.sources if i is not None] for branch in branches]
    return known, [_merged(*lists) for lists in zip(is_computed, computed, passed, strict=True)]


def _custom_derivative(equation: core.JaxprEqn, operands: list[Any], in_rule: bool) -> Started:
    """Makes a `custom_jvp` of the second halves of the function and of its rule."""
    results: list[Any] = [None] * len(equation.outvars)
    moved = jaxprs.differentiable_operands(equation)
    function = _split(equation.params["call_jaxpr"], operands, in_rule)
    rule = None if in_rule else _split_rule(equation, operands)
    if function.is_light() and (rule is None or rule.is_light()):
        return results, _whole(equation)
    _, for_function = function.run_once(operands)
    for_rule = rule.run_once(operands)[1] if rule else []
    is_passed = [rule is None or x is None or i in moved for i, x in enumerate(operands)]

    @jax.custom_jvp
    def call(for_function: list[Any], for_rule: list[Any], arrays: list[Any]) -> list[Any]:
        return jaxprs.evaluate(function.rest, [*for_function, *_late(arrays, operands)])

    @call.defjvp
    def call_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        # The residuals' tangents would count a second time what the rule makes of the operands' own.
        (_, for_rule, arrays), moves = primals, [tangents[2][i] for i in moved]
        if rule is None:
            return jax.jvp(*jaxprs.of_differentiable(equation, arrays), moves)
        outputs = jaxprs.evaluate(rule.rest, [*for_rule, *_late(arrays, operands), *moves])
        return outputs[: len(results)], outputs[len(results) :]

    def finish(operands: list[Any]) -> list[Any]:
        arrays = _arrays(_chosen(operands, is_passed), _chosen(equation.invars, is_passed))
        return call(for_function, for_rule, _in_gaps(is_passed, arrays))

    return results, finish


def _split_rule(equation: core.JaxprEqn, operands: list[Any]) -> Parts | None:
    """None if the rule is best left for JAX to call."""
    if equation.primitive.name != "custom_jvp_call" or not all(map(jaxprs.is_float, equation.outvars)):
        return None
    try:
        rule = jaxprs.jvp_program(equation)
    except Exception:  # A rule may raise anything, and must do so only when a derivative is asked for.
        return None
    # JAX gives no gradient to what a rule closes over, and refuses a tracer there.
    if any(isinstance(x, jax.core.Tracer) for x in rule.consts):
        return None
    return _split(rule, [*operands, *[None] * len(jaxprs.differentiable_operands(equation))], in_rule=True)


# ---------------------------------------------------------------- values, and lists of them


def _whole(equation: core.JaxprEqn) -> Finish:
    return lambda operands: jaxprs.bind(equation, _arrays(operands, equation.invars))


def _literal(atom: Any) -> Any:
    is_number = not isinstance(atom.val, jax.Array) and not atom.aval.shape and folding.takes(atom.aval.dtype)
    return Constant(atom.val) if is_number else atom.val


def _is_array(x: Any) -> bool:
    return x is not None and not isinstance(x, Constant)


def _arrays(values: Iterable[Any], atoms: Iterable[Any]) -> list[Any]:
    """The values, with each constant made into what a primitive takes for its atom."""

    def array(x: Constant, aval: Any) -> Any:
        return jaxprs.vary(lax.broadcast(x.value, aval.shape) if aval.shape else x.value, aval.manual_axis_type.varying)

    return [array(x, atom.aval) if isinstance(x, Constant) else x for x, atom in zip(values, atoms, strict=True)]


def _chosen(items: Iterable[Any], flags: Iterable[bool], wanted: bool = True) -> list[Any]:
    return [x for x, flag in zip(items, flags, strict=True) if flag == wanted]


def _late(items: Iterable[Any], values: Iterable[Any]) -> list[Any]:
    """The items whose values were None."""
    return _chosen(items, (x is None for x in values))


def _merged(flags: Iterable[bool], where_true: Iterable[Any], where_false: Iterable[Any]) -> list[Any]:
    sources = iter(where_false), iter(where_true)
    return [next(sources[flag]) for flag in flags]


def _with_gaps(flags: Sequence[bool], items: Iterable[Any]) -> list[Any]:
    """The items, with None wherever a flag is set."""
    return _merged(flags, [None] * len(flags), items)


def _in_gaps(flags: Sequence[bool], items: Iterable[Any]) -> list[Any]:
    """The items wherever a flag is set, and None elsewhere."""
    return _merged(flags, items, [None] * len(flags))


def _filled(results: Iterable[Any], finished: Iterable[Any]) -> list[Any]:
    return [late if x is None else x for x, late in zip(results, finished, strict=True)]
