"""The hoisting rule for `custom_jvp` and `custom_vjp` calls, which must keep their derivatives when they are split."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxattn._mods import jaxprs
from jaxattn._mods.hoisting_values import Evaluator, Parts, Started, as_arrays, chosen, in_gaps, only_late, unsplit


def split_custom_derivative(evaluator: Evaluator, equation: core.JaxprEqn, operands: list[Any]) -> Started:
    """Splits the function and its derivative rule, and makes a `custom_jvp` of their second halves."""
    results: list[Any] = [None] * len(equation.outvars)
    moved = jaxprs.differentiable_operands(equation)
    function = evaluator.split(equation.params["call_jaxpr"], operands)
    rule = None if evaluator.in_rule else _split_rule(evaluator, equation, operands)
    if function.is_light() and (rule is None or rule.is_light()):
        return results, unsplit(equation)
    _, for_function = function.run_once(operands)
    for_rule = rule.run_once(operands)[1] if rule else []
    is_passed = [rule is None or x is None or i in moved for i, x in enumerate(operands)]

    @jax.custom_jvp
    def call(for_function: list[Any], for_rule: list[Any], arrays: list[Any]) -> list[Any]:
        return jaxprs.evaluate(function.rest, [*for_function, *only_late(arrays, operands)])

    @call.defjvp
    def call_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        # The residuals' tangents would count a second time what the rule makes of the operands' own.
        (_, for_rule, arrays), moves = primals, [tangents[2][i] for i in moved]
        if rule is None:
            return jax.jvp(*jaxprs.of_differentiable(equation, arrays), moves)
        outputs = jaxprs.evaluate(rule.rest, [*for_rule, *only_late(arrays, operands), *moves])
        return outputs[: len(results)], outputs[len(results) :]

    def finish(operands: list[Any]) -> list[Any]:
        arrays = as_arrays(chosen(operands, is_passed), chosen(equation.invars, is_passed))
        return call(for_function, for_rule, in_gaps(is_passed, arrays))

    return results, finish


def _split_rule(evaluator: Evaluator, equation: core.JaxprEqn, operands: list[Any]) -> Parts | None:
    """Splits a `custom_jvp`'s rule, or returns None if the rule is best left for JAX to call."""
    if equation.primitive.name != "custom_jvp_call" or not all(map(jaxprs.is_float, equation.outvars)):
        return None
    try:
        rule = jaxprs.jvp_program(equation)
    except Exception:  # A rule may raise anything, and must do so only when a derivative is asked for.
        return None
    # JAX gives no gradient to what a rule closes over, and refuses a tracer there.
    if any(isinstance(x, jax.core.Tracer) for x in rule.consts):
        return None
    return evaluator.split(rule, [*operands, *[None] * len(jaxprs.differentiable_operands(equation))], is_rule=True)
