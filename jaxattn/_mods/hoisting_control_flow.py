"""The hoisting rules for `while_loop`, `scan` and `cond`. Each splits its primitive into two of the same kind."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxattn._mods import jaxprs
from jaxattn._mods.hoisting_values import (
    Constant,
    Evaluator,
    Parts,
    Started,
    as_arrays,
    chosen,
    in_gaps,
    merged,
    only_late,
    unsplit,
    with_gaps,
)
from jaxattn._mods.jaxprs import Program

_MOST_COUNTED_TRIPS = 1024
# This stands for a known array that is not at hand yet.
_AN_ARRAY = object()


def split_while(evaluator: Evaluator, equation: core.JaxprEqn, operands: list[Any]) -> Started:
    """Turns a loop with a constant trip count into a scan. Of any other loop, it computes the known results."""
    params = equation.params
    test, body, first = params["cond_jaxpr"], params["body_jaxpr"], params["cond_nconsts"]
    last = first + params["body_nconsts"]
    for_test, for_body, carry = operands[:first], operands[first:last], operands[last:]
    if (trips := _trips(evaluator, test, body, for_test, for_body, carry)) is not None:

        def as_scan(*xs: Any) -> list[Any]:
            def step(carry: list[Any], _: None) -> tuple[list[Any], None]:
                return jaxprs.evaluate(body, [*xs[first:last], *carry]), None

            return lax.scan(step, list(xs[last:]), length=trips)[0]

        return evaluator.start(jax.make_jaxpr(as_scan)(*jaxprs.avals(equation.invars)), operands)

    # No kernel runs what is left of such a loop, so only the results that need no argument matter here.
    stepping = _split_loop(evaluator, body, for_body, carry, [])
    late = stepping.per_score
    testing = evaluator.split(test, [*for_test, *(None if x else _AN_ARRAY for x in late)], [False])
    if all(late) or testing.per_score[0]:
        return [None] * len(carry), unsplit(equation)
    known = lax.while_loop(
        lambda xs: testing.run_once([*for_test, *xs])[0][0],
        lambda xs: stepping.run_once([*for_body, *xs])[0],
        as_arrays(chosen(carry, late, False), chosen(equation.outvars, late, False)),
    )
    return with_gaps(late, known), unsplit(equation)


def _trips(
    evaluator: Evaluator, test: Program, body: Program, for_test: list[Any], for_body: list[Any], carry: list[Any]
) -> int | None:
    """Returns the trip count of a `while_loop`, or None unless constants alone decide it."""

    def constants(values: Iterable[Any]) -> list[Any]:
        return [x if isinstance(x, Constant) else None for x in values]

    counted = [isinstance(x, Constant) for x in carry]
    counting, consts = jaxprs.pruned(body, chosen(range(len(carry)), counted))
    for trips in range(_MOST_COUNTED_TRIPS + 1):
        (goes_on,), _ = evaluator.start(test, constants([*for_test, *carry]))
        if not isinstance(goes_on, Constant):
            break
        if not goes_on.value:
            return trips
        stepped, _ = evaluator.start(counting, constants([*consts, *for_body, *carry]))
        carry = merged(counted, stepped, [None] * len(carry))
    return None


def split_scan(evaluator: Evaluator, equation: core.JaxprEqn, operands: list[Any]) -> Started:
    """Moves loop-invariant work out of the scan, and gives the rest of the known work a scan of its own."""
    params = equation.params
    first, count = jaxprs.scan_counts(params)
    scan = functools.partial(lax.scan, length=params["length"], reverse=params["reverse"])
    consts, carry, xs = operands[:first], operands[first : first + count], operands[first + count :]

    outside = evaluator.split(params["jaxpr"], [*consts, *[None] * (len(operands) - first)])
    _, invariants = outside.run_once(consts)
    inside = _split_loop(evaluator, outside.rest, [*invariants, *(x for x in consts if x is None)], carry, xs)
    late_carry, late_xs = inside.per_score[:count], [x is None for x in xs]
    fixed = inside.inputs(invariants)
    is_stacked = [i is None or i >= len(fixed) for i in inside.sources]
    unstacked = [fixed[i] for i in chosen(inside.sources, is_stacked, False)]

    def parted(operands: list[Any], late: bool) -> tuple[list[Any], list[Any]]:
        values, atoms = operands[first:], equation.invars[first:]
        carry = as_arrays(chosen(values[:count], late_carry, late), chosen(atoms[:count], late_carry, late))
        return carry, as_arrays(chosen(values[count:], late_xs, late), chosen(atoms[count:], late_xs, late))

    def step_once(carry: list[Any], xs: list[Any]) -> tuple[list[Any], tuple[list[Any], list[Any]]]:
        known, residuals = inside.run_once([*invariants, *carry, *xs])
        return known[: len(carry)], (known[len(carry) :], chosen(residuals, is_stacked))

    known, (known_ys, stacked) = scan(step_once, *parted(operands, False))

    def finish(operands: list[Any]) -> list[Any]:
        def step(carry: list[Any], rows: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
            residuals = merged(is_stacked, rows[0], unstacked)
            results = jaxprs.evaluate(inside.rest, [*residuals, *only_late(operands[:first], consts), *carry, *rows[1]])
            return results[: len(carry)], results[len(carry) :]

        carry, xs = parted(operands, True)
        carry, ys = scan(step, carry, (stacked, xs))
        return in_gaps(inside.per_score, [*carry, *ys])

    is_light = outside.is_light() and inside.is_light(params["length"])
    return with_gaps(inside.per_score, [*known, *known_ys]), unsplit(equation) if is_light else finish


def _split_loop(evaluator: Evaluator, body: Program, consts: list[Any], carry: list[Any], xs: list[Any]) -> Parts:
    """Splits a loop's body. A carried value that becomes late in any step counts as late in all of them."""
    late, rows = [x is None for x in carry], [None if x is None else _AN_ARRAY for x in xs]
    ys = len(jaxprs.opened(body)[0].outvars) - len(carry)
    while True:
        parts = evaluator.split(body, [*consts, *(None if x else _AN_ARRAY for x in late), *rows], late + [False] * ys)
        if parts.per_score[: len(carry)] == late:
            return parts
        late = parts.per_score[: len(carry)]


def split_cond(evaluator: Evaluator, equation: core.JaxprEqn, operands: list[Any]) -> Started:
    """Splits every branch alike: a result that is late in one branch is late in all of them."""
    which, *given = operands
    late = [which is None] * len(equation.outvars)
    while True:
        branches = [evaluator.split(branch, given, late) for branch in equation.params["branches"]]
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
            return jaxprs.evaluate(branches[number].rest, [*residuals[number], *only_late(operands[1:], given)])

        return in_gaps(late, lax.switch(operands[0], [functools.partial(run, i) for i in range(len(branches))]))

    return with_gaps(late, known), unsplit(equation) if all(branch.is_light() for branch in branches) else finish


def _run_one_branch(which: Any, branches: list[Parts], operands: list[Any]) -> tuple[list[Any], list[list[Any]]]:
    """Returns the known results and each branch's residuals.

    Only the chosen branch runs, because another might never end, or give NaN to a gradient.
    """
    is_computed = [[i is None for i in branch.sources] for branch in branches]

    def run(number: int) -> tuple[list[Any], list[list[Any]]]:
        known, residuals = branches[number].run_once(operands)
        computed = []
        for other, (branch, flags) in enumerate(zip(branches, is_computed, strict=True)):
            atoms = chosen(branch.rest.invars[: len(flags)], flags)
            zeros = [Constant(np.zeros((), aval.dtype)) for aval in jaxprs.avals(atoms)]
            computed.append(chosen(residuals, flags) if other == number else as_arrays(zeros, atoms))
        return known, computed

    known, computed = lax.switch(which, [functools.partial(run, i) for i in range(len(branches))])
    passed = [[branch.inputs(operands)[i] for i in branch.sources if i is not None] for branch in branches]
    return known, [merged(*lists) for lists in zip(is_computed, computed, passed, strict=True)]
