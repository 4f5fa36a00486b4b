"""The one primitive behind every op: its shape rule, batching, transposition and lowering. `autodiff` adds its JVP."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn._backends import platforms
from jaxattn._backends.common.target import Target
from jaxattn._problems import Arrays, Call, Mode, derivative, primal
from jaxattn._transforms import debugging, dispatch, partitioning, sharding

call_p = Primitive("jaxattn_call")
call_p.multiple_results = True


def bind(call: Call, arrays: Arrays) -> Arrays:
    return dict(zip(call.outputs, call_p.bind(*(arrays[name] for name in call.inputs), call=call), strict=True))


@call_p.def_abstract_eval
def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    inputs = dict(zip(call.inputs, avals, strict=True))
    shardings = sharding.output_shardings(call, inputs)
    dtypes = {**{name: x.dtype for name, x in inputs.items()}, **call.problem.result_dtypes(inputs)}
    # Updating an input keeps the axes that it varies over inside shard_map; a new abstract value would lose them.
    return [
        avals[0].update(shape=shape, dtype=dtypes[primal(name)], weak_type=False, sharding=shardings[name])
        for name, shape in call.output_shapes(inputs).items()
    ]


def _on_one_device(backend: sharding.Backend, call: Call, arrays: Arrays) -> Arrays:
    if call.mode is Mode.BACKWARD:  # A back end gives each gradient the shape of its operand.
        shapes = call.output_shapes(arrays)
        arrays = arrays | {primal(name): jnp.broadcast_to(arrays[primal(name)], shapes[name]) for name in shapes}
    outputs = backend(call, arrays)
    return {name: outputs[name] for name in call.outputs}


def _evaluate(spread: Callable[..., Arrays], backend: sharding.Backend, call: Call, *args: Any) -> list[jax.Array]:
    """Computes the primitive's outputs. `spread` runs the back end on each device's part of the call."""
    outputs = spread(functools.partial(_on_one_device, backend), call, dict(zip(call.inputs, args, strict=True)))
    return [outputs[name] for name in call.outputs]


def _lower(platform: str, context: mlir.LoweringRuleContext, *args: Any, call: Call) -> Any:
    avals: dict[str, Any] = dict(zip(call.inputs, context.avals_in, strict=True))
    spread: Callable[..., Arrays] = sharding.on_explicit_axes
    # An export for "cpu" must run on any CPU, so it holds Metal's kernels only if the call names them.
    is_portable = context.module_context.lowering_parameters.for_export and call.problem.implementation is None
    target = Target("cpu") if platform == "cpu" and is_portable else platforms.target_for(platform)
    if partitioning.has_auto_axes(context, avals):
        has_kernels = any(decision.entry.kernel for _, decision in dispatch.parts(call, avals, target))
        if has_kernels or not partitioning.can_leave_to_xla(call, avals):
            if prepared := partitioning.prepare(context):
                context, spread = prepared, functools.partial(partitioning.on_auto_axes, bind, target)
            elif has_kernels:
                partitioning.warn_of_gathers(call)
    elif sharding.has_explicit_axes(avals):
        # The shard_map over the Explicit axes does not track which values vary, so the varying axes that an outer
        # shard_map found must not enter it.
        plain = [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in avals.values()]
        context = context.replace(avals_in=plain)
    backend = functools.partial(dispatch.run, target)
    return mlir.lower_fun(functools.partial(_evaluate, spread, backend, call))(context, *args)


def _register_lowerings() -> None:
    mlir.register_lowering(call_p, functools.partial(_lower, "a platform without kernels"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(call_p, functools.partial(_lower, platform), platform=platform)


_register_lowerings()
_compiled = jax.jit(lambda *args, call: call_p.bind(*args, call=call), static_argnames="call")


@call_p.def_impl
def _run_eagerly(*args: jax.Array, call: Call) -> list[jax.Array]:
    # To find the source of a NaN, JAX would run the program again step by step, and so come back here without end.
    with jax.disable_jit(False), debugging.unchecked():
        outputs = _compiled(*args, call=call)
    debugging.check(call.problem.op, dict(zip(call.outputs, outputs, strict=True)))
    return outputs


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call) -> tuple[list[jax.Array], list[int]]:
    leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True)]
    outputs = call_p.bind(*leading, call=dataclasses.replace(call, mapped=call.mapped + 1))
    return outputs, [0] * len(outputs)


def jvp_rule(evaluate: Callable[..., list[jax.Array]]) -> Callable[..., Any]:
    """Returns a JVP rule for a primitive, given a function that takes the same arguments and computes the same."""

    def rule(args: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

        def of(moved: dict[int, jax.Array]) -> list[jax.Array]:
            return evaluate(*(moved.get(i, x) for i, x in enumerate(args)), **params)

        return jax.jvp(of, ({i: args[i] for i in moving},), (moving,))

    return rule


def on_jax_numpy(call: Call, arrays: Arrays) -> Arrays:
    """Computes a pass in `jax.numpy`, so that JAX can differentiate it."""
    outputs = _evaluate(sharding.on_explicit_axes, dispatch.run_fallback, call, *(arrays[x] for x in call.inputs))
    return dict(zip(call.outputs, outputs, strict=True))


def tangent_call(call: Call, saved: Arrays, tangents: Arrays) -> Arrays:
    """Runs the tangent pass. `saved` has the operands and results, and `tangents` each nonzero `d_<operand>`."""
    arrays, outputs = saved | tangents, tuple(map(derivative, call.problem.differentiable_results))
    return bind(dataclasses.replace(call, mode=Mode.TANGENT, inputs=tuple(arrays), outputs=outputs), arrays)


def backward_call(call: Call, saved: Arrays, cotangents: dict[str, Any], wanted: Sequence[str]) -> Arrays:
    """Runs the backward pass for the gradients in `wanted`.

    `saved` has the operands and results, and a cotangent of None stands for zeros.
    """
    arrays = saved | {derivative(name): x for name, x in cotangents.items() if x is not None}
    if "d_out" not in arrays:
        arrays["d_out"] = jnp.zeros_like(saved["out"])
    return bind(Call(call.problem, Mode.BACKWARD, tuple(arrays), tuple(wanted), call.mapped), arrays)


def is_transposable(call: Call) -> bool:
    """Whether a call's transpose is the opposite pass.

    It is not for the backward pass of a block whose saved results are merged with those of other blocks.
    """
    return call.mode is Mode.TANGENT or (call.mode is Mode.BACKWARD and not getattr(call.problem, "is_merged", False))


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call) -> list[jax.Array | None]:
    """Transposes a tangent pass, which is linear in its tangents, into the backward pass, and the reverse."""
    assert is_transposable(call)
    arrays = dict(zip(call.inputs, args, strict=True))
    saved = {name: x for name, x in arrays.items() if name == primal(name)}
    wanted = {name: x.aval.shape for name, x in arrays.items() if ad.is_undefined_primal(x)}
    nonzero = {name: x for name, x in zip(call.outputs, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    if not nonzero:
        return [None] * len(args)
    if call.mode is Mode.BACKWARD:
        gradients = tangent_call(dataclasses.replace(call, is_higher_order=True), saved, nonzero)
    else:
        if all(shape == saved[primal(name)].shape for name, shape in wanted.items()):
            call = dataclasses.replace(call, mapped=0)  # The back end can sum over the mapped axes as over any other.
        gradients = backward_call(call, saved, {primal(name): x for name, x in nonzero.items()}, tuple(wanted))
    for name, shape in wanted.items():
        if shared := [axis for axis in range(call.mapped) if shape[axis] == 1 != gradients[name].shape[axis]]:
            gradients[name] = gradients[name].sum(shared, keepdims=True)
    return [jnp.broadcast_to(gradients[name], wanted[name]) if name in wanted else None for name in call.inputs]


batching.primitive_batchers[call_p] = _batch
ad.primitive_transposes[call_p] = _transpose
