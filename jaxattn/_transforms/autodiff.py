"""`apply`: runs an op so that its gradient is the backward pass over the saved results."""

import functools
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaxattn._problems import Arrays, Call, Mode, Problem, derivative
from jaxattn._transforms import primitive, sharding


@functools.partial(jax.jit, static_argnums=0)
def apply(problem: Problem, operands: Arrays) -> Arrays:
    """The differentiable results of `problem`. The operands must follow the rules in `jaxattn._problems`."""
    return _forward(forward_call(problem, operands), sharding.vary_together(operands))


def forward_call(problem: Problem, operands: Arrays) -> Call:
    # The query goes first: where operands are sharded differently, the first decides.
    inputs = tuple(sorted(operands, key=lambda name: (name != "query", name)))
    return Call(problem, Mode.FORWARD, inputs, tuple(problem.result_dtypes(operands)))


def named_for_remat(results: Arrays) -> Arrays:
    """Call it inside a derivative rule, so that the residuals are the very values that a policy saves."""
    return {name: checkpoint_name(x, f"jaxattn_{name.removesuffix('_rest')}") for name, x in results.items()}


def nonzero_tangents(tangents: dict[str, Any]) -> Arrays:
    """By the names of derivatives."""
    return {
        derivative(name): x
        for name, x in tangents.items()
        if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
    }


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(call: Call, operands: Arrays) -> Arrays:
    return _differentiable(call, primitive.bind(call, operands))


def _jvp(call: Call, primals: tuple[Arrays], tangents: tuple[dict[str, Any]]) -> tuple[Arrays, Arrays]:
    """The tangent call runs on `jax.numpy`; reverse mode transposes it into the backward pass and never runs it."""
    (operands,), (moves,) = primals, tangents
    results = named_for_remat(primitive.bind(call, operands))
    arrays = {name: operands[name] for name in call.inputs} | results | nonzero_tangents(moves)
    names = call.problem.differentiable_results
    moved = primitive.bind(Call(call.problem, Mode.TANGENT, tuple(arrays), tuple(map(derivative, names))), arrays)
    return _differentiable(call, results), {name: moved[derivative(name)] for name in names}


_forward.defjvp(_jvp, symbolic_zeros=True)


def _differentiable(call: Call, results: Arrays) -> Arrays:
    return {name: results[name] for name in call.problem.differentiable_results}
