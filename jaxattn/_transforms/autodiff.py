"""`apply`: runs an op so that its gradient is the backward pass over the saved results."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxattn._problems import Arrays, Call, Mode, Problem, derivative
from jaxattn._transforms import primitive, sharding


@functools.partial(jax.jit, static_argnums=0)
def apply(problem: Problem, operands: Arrays) -> Arrays:
    """The differentiable results of `problem`. The operands must follow the rules in `jaxattn._problems`."""
    # The query goes first: where operands are sharded differently, the first decides.
    inputs = tuple(sorted(operands, key=lambda name: name != "query"))
    call = Call(problem, Mode.FORWARD, inputs, tuple(problem.result_dtypes(operands)))
    # Forward mode has no kernel, so only a call that may use jax.numpy offers it.
    differentiate = _both_modes if problem.implementation in (None, "xla") else _reverse_mode
    return differentiate(call, sharding.vary_together(operands))


def _forward(call: Call, operands: Arrays) -> Arrays:
    return _differentiable(call, primitive.bind(call, operands))


def _forward_to_save(call: Call, operands: Arrays) -> Arrays:
    # Named here, inside the rule, so that the residuals are the values that a remat policy saves.
    return {name: checkpoint_name(x, f"jaxattn_{name}") for name, x in primitive.bind(call, operands).items()}


def _differentiable(call: Call, results: Arrays) -> Arrays:
    return {name: results[name] for name in call.problem.differentiable_results}


def _vjp_forward(call: Call, primals: dict[str, CustomVJPPrimal]) -> tuple[Arrays, Any]:
    operands = {name: x.value for name, x in primals.items()}
    results = _forward_to_save(call, operands)
    # A dict's keys are static, so this one carries names to the backward rule and holds no array.
    wanted = {name: None for name, x in primals.items() if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)}
    return _differentiable(call, results), (operands | results, wanted)


def _vjp_backward(call: Call, residuals: Any, cotangents: dict[str, Any]) -> tuple[dict[str, jax.Array | None]]:
    saved, wanted = residuals
    nonzero = {name: None if isinstance(x, SymbolicZero) else x for name, x in cotangents.items()}
    gradients = primitive.backward_call(call, _in_order(call, saved), nonzero, tuple(map(derivative, wanted)))
    return ({name: gradients.get(derivative(name)) for name in call.inputs},)


def _jvp(call: Call, primals: tuple[Arrays], tangents: tuple[dict[str, Any]]) -> tuple[Arrays, Arrays]:
    """The tangent call runs on `jax.numpy`; reverse mode transposes it into the backward pass and never runs it."""
    (operands,), (moves,) = primals, tangents
    results = _forward_to_save(call, operands)
    arrays = _in_order(call, operands | results)
    for name, x in moves.items():
        if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0:
            arrays[derivative(name)] = x
    names = call.problem.differentiable_results
    moved = primitive.bind(Call(call.problem, Mode.TANGENT, tuple(arrays), tuple(map(derivative, names))), arrays)
    return _differentiable(call, results), {name: moved[derivative(name)] for name in names}


def _in_order(call: Call, saved: Arrays) -> Arrays:
    return {name: saved[name] for name in call.inputs + call.outputs}


_reverse_mode = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_reverse_mode.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)

_both_modes = jax.custom_jvp(_forward, nondiff_argnums=(0,))
_both_modes.defjvp(_jvp, symbolic_zeros=True)
