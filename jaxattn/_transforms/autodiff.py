"""`apply`: runs an op so that its derivatives are the backward and tangent passes over the saved results."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxattn._problems import Arrays, Call, Mode, Problem, derivative, primal
from jaxattn._transforms import debugging, primitive, second_order, sharding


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
    (operands,), (moves,) = primals, tangents
    results, moved = _with_tangent_pass(call, operands, primitive.bind(call, operands), moves, finite_residuals)
    statistics = _statistics(call, operands, results)
    still: dict[str, Any] = {name: SymbolicZero(jax.typeof(x).to_tangent_aval()) for name, x in statistics.items()}
    return _differentiable(call, results) | statistics, moved | still


_forward.defjvp(_jvp, symbolic_zeros=True)


def _statistics(call: Call, operands: Arrays, results: Arrays) -> Arrays:
    """The results that only report on the forward pass, and have no derivative."""
    others = call.problem.without_statistics().result_dtypes(operands)
    return {name: x for name, x in results.items() if name not in others}


def _differentiable(call: Call, results: Arrays) -> Arrays:
    return {name: results[name] for name in call.problem.differentiable_results}


def _with_tangent_pass(
    call: Call, operands: Arrays, results: Arrays, moves: dict[str, Any], finite_residuals: bool
) -> tuple[Arrays, Arrays]:
    """Returns a forward call's results, and the tangents of those that are differentiable.

    Reverse mode transposes the tangent pass into the backward pass, and never runs it.
    """
    statistics = _statistics(call, operands, results)
    saved_results = {name: results[name] for name in call.outputs if name not in statistics}
    call = dataclasses.replace(call, problem=call.problem.without_statistics())

    def linear(arrays: Arrays) -> Arrays:
        saved = {name: arrays[name] for name in (*call.inputs, *saved_results)}
        moved = primitive.tangent_call(call, saved, {name: x for name, x in arrays.items() if name != primal(name)})
        return {primal(name): x for name, x in moved.items()}

    results, moved = with_tangents(linear, operands, saved_results, moves, finite_residuals)
    return results | statistics, moved


def _pass_jvp(args: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> tuple[list[jax.Array], list[Any]]:
    """Differentiates one pass, as a derivative of a derivative does. The pass itself keeps its kernel."""
    arrays = dict(zip(call.inputs, args, strict=True))
    moves = {
        name: x
        for name, x in zip(call.inputs, tangents, strict=True)
        if not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0
    }
    outputs, further = primitive.bind(call, arrays), dataclasses.replace(call, is_higher_order=True)
    if call.mode is Mode.FORWARD and moves:
        outputs, moved = _with_tangent_pass(further, arrays, outputs, moves, debugging.needs_finite_residuals())
    else:
        moved = _tangents_of_linear_pass(further, arrays, moves)
    zeros = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in outputs.items()}
    return [outputs[name] for name in call.outputs], [moved.get(name, zeros[name]) for name in call.outputs]


def _tangents_of_linear_pass(call: Call, arrays: Arrays, moves: Arrays) -> Arrays:
    """Returns the nonzero tangents of the outputs of a backward or tangent pass.

    Such a pass is linear in its `d_` inputs, so their share is the same pass on their tangents. Only the share of the
    operands and results is of second order.
    """
    linear = {name: x for name, x in moves.items() if name != primal(name) and primitive.is_transposable(call)}
    nonlinear = {name: x for name, x in moves.items() if name not in linear}
    shares = [second_order.terms(call, arrays, nonlinear)] if nonlinear else []
    if linear:
        given = {name: x for name, x in arrays.items() if name == primal(name)} | linear
        # A backward pass always takes `d_out`. Under vmap, an input that does not move may be the only mapped one.
        loses_axes = dataclasses.replace(call, inputs=tuple(given)).batch_shape(given) != call.batch_shape(arrays)
        for name in call.inputs:
            if name not in given and (name == "d_out" or loses_axes):
                given[name] = jnp.zeros_like(arrays[name])
        shares.append(primitive.bind(dataclasses.replace(call, inputs=tuple(given)), given))
    return functools.reduce(functools.partial(jax.tree.map, jnp.add), shares) if shares else {}


ad.primitive_jvps[primitive.call_p] = _pass_jvp
