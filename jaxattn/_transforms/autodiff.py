"""`apply`: runs an op so that its gradient is the backward pass over the saved results."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaxattn._problems import Arrays, Call, Mode, Problem, derivative, primal
from jaxattn._transforms import debugging, primitive, sharding


def apply(problem: Problem, operands: Arrays) -> Arrays:
    """Runs `problem` and returns its differentiable results and its statistics.

    The operands must follow the rules in `jaxattn._problems`.
    """
    return _apply(problem, debugging.needs_finite_residuals(), operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(problem: Problem, finite_residuals: bool, operands: Arrays) -> Arrays:
    return _forward(forward_call(problem, operands), finite_residuals, sharding.vary_together(operands))


def forward_call(problem: Problem, operands: Arrays) -> Call:
    # The query goes first: where operands are sharded differently, the first decides.
    inputs = tuple(sorted(operands, key=lambda name: (name != "query", name)))
    return Call(problem, Mode.FORWARD, inputs, tuple(problem.result_dtypes(operands)))


def with_tangents(
    linear: Callable[[Arrays], Arrays], operands: Arrays, results: Arrays, moves: dict[str, Any], finite_residuals: bool
) -> tuple[Arrays, Arrays]:
    """Returns the results and their tangents, as a JVP rule must.

    `linear` computes the tangents from the operands, the results and the operands' nonzero tangents.
    """
    tangents = {
        derivative(name): x
        for name, x in moves.items()
        if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
    }
    if not finite_residuals:
        results = _named_for_remat(results)
        return results, linear(operands | results | tangents)
    saved = _named_for_remat(debugging.split_infinities(results))
    # The checkpoint leaves the joining to the backward pass, so that the residuals are the finite halves.
    joining = jax.checkpoint(lambda saved, tangents: linear(debugging.join_infinities(saved) | tangents))
    return debugging.join_infinities(saved), joining(debugging.split_infinities(operands) | saved, tangents)


def _named_for_remat(results: dict[str, Any]) -> dict[str, Any]:
    """Names the results for `jax.checkpoint` policies.

    Call it inside a derivative rule, so that the residuals are the very values that a policy saves.
    """
    return {name: checkpoint_name(x, f"jaxattn_{name.removesuffix('_lo')}") for name, x in results.items()}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(call: Call, finite_residuals: bool, operands: Arrays) -> Arrays:
    results = primitive.bind(call, operands)
    return _differentiable(call, results) | _statistics(call, operands, results)


def _jvp(
    call: Call, finite_residuals: bool, primals: tuple[Arrays], tangents: tuple[dict[str, Any]]
) -> tuple[Arrays, Arrays]:
    """Computes the results and their tangents.

    The tangent call runs on `jax.numpy`; reverse mode transposes that call into the backward pass and never runs it.
    """
    (operands,), (moves,) = primals, tangents
    names, results = call.problem.differentiable_results, primitive.bind(call, operands)
    statistics = _statistics(call, operands, results)
    call = forward_call(call.problem.without_statistics(), operands)

    def linear(arrays: Arrays) -> Arrays:
        inputs = (*call.inputs, *call.outputs, *(name for name in arrays if name != primal(name)))
        moved = primitive.bind(Call(call.problem, Mode.TANGENT, inputs, tuple(map(derivative, names))), arrays)
        return {name: moved[derivative(name)] for name in names}

    results, moved = with_tangents(linear, operands, {x: results[x] for x in call.outputs}, moves, finite_residuals)
    still: dict[str, Any] = {name: SymbolicZero(jax.typeof(x).to_tangent_aval()) for name, x in statistics.items()}
    return _differentiable(call, results) | statistics, moved | still


_forward.defjvp(_jvp, symbolic_zeros=True)


def _statistics(call: Call, operands: Arrays, results: Arrays) -> Arrays:
    """The results that only report on the forward pass, and have no derivative."""
    others = call.problem.without_statistics().result_dtypes(operands)
    return {name: x for name, x in results.items() if name not in others}


def _differentiable(call: Call, results: Arrays) -> Arrays:
    return {name: results[name] for name in call.problem.differentiable_results}
