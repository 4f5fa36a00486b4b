"""The one primitive behind every op: its shape rule, batching, derivatives and lowering."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn._backends import xla
from jaxattn._problems import Arrays, Call, Mode, Shapes, derivative, primal
from jaxattn._transforms import dispatch, sharding

call_p = Primitive("jaxattn_call")
call_p.multiple_results = True


def bind(call: Call, arrays: Arrays) -> Arrays:
    return dict(zip(call.outputs, call_p.bind(*(arrays[name] for name in call.inputs), call=call), strict=True))


def _output_shapes(call: Call, inputs: Shapes) -> dict[str, tuple[int, ...]]:
    batch = call.batch_shape(inputs)
    if call.mode is Mode.BACKWARD:
        return {name: batch[: call.mapped] + inputs[primal(name)].shape[call.mapped :] for name in call.outputs}
    sizes: dict[str, int] = {}
    for name in call.inputs:
        for axis, size in zip(call.axes(name), inputs[name].shape[len(batch) :], strict=True):
            if sizes.get(axis, 1) == 1:
                sizes[axis] = size
    return {name: batch + tuple(sizes[axis] for axis in call.axes(name)) for name in call.outputs}


@call_p.def_abstract_eval
def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    inputs = dict(zip(call.inputs, avals, strict=True))
    split = sharding.Split(call, inputs)
    dtypes = {**{name: x.dtype for name, x in inputs.items()}, **call.problem.result_dtypes(inputs)}
    # Updating an input keeps the axes that it varies over inside shard_map; a new abstract value would lose them.
    return [
        avals[0].update(
            shape=shape,
            dtype=dtypes[primal(name)],
            weak_type=False,
            sharding=jax.sharding.NamedSharding(split.mesh, split.output_spec(name, shape)),
        )
        for name, shape in _output_shapes(call, inputs).items()
    ]


def _evaluate(backend: Callable[[Call, Arrays], Arrays], *args: jax.Array, call: Call) -> list[jax.Array]:
    def on_shard(local: Arrays) -> Arrays:
        if call.mode is Mode.BACKWARD:  # A back end gives each gradient the shape of its operand.
            shapes = _output_shapes(call, local)
            local = local | {primal(name): jnp.broadcast_to(local[primal(name)], shapes[name]) for name in shapes}
        outputs = backend(call, local)
        return {name: outputs[name] for name in call.outputs}

    arrays = dict(zip(call.inputs, args, strict=True))
    split = sharding.Split(call, {name: jax.typeof(x) for name, x in arrays.items()})
    outputs = split.run(on_shard, arrays, _output_shapes(call, arrays))
    return [outputs[name] for name in call.outputs]


def _register_lowerings() -> None:
    def rule(platform: str) -> Any:
        return mlir.lower_fun(functools.partial(_evaluate, functools.partial(dispatch.run, platform)))

    mlir.register_lowering(call_p, rule("a platform without kernels"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(call_p, rule(platform), platform=platform)


_register_lowerings()
_compiled = jax.jit(lambda *args, call: call_p.bind(*args, call=call), static_argnames="call")


@call_p.def_impl
def _run_eagerly(*args: jax.Array, call: Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*args, call=call)


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call) -> tuple[list[jax.Array], list[int]]:
    leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True)]
    outputs = call_p.bind(*leading, call=dataclasses.replace(call, mapped=call.mapped + 1))
    return outputs, [0] * len(outputs)


def _jvp(args: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> tuple[list[jax.Array], list[jax.Array]]:
    """The derivative of a pass itself. First derivatives never come here, so this is what gives the higher ones."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def evaluate(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return _evaluate(xla.run, *(moved.get(i, x) for i, x in enumerate(args)), call=call)

    return jax.jvp(evaluate, ({i: args[i] for i in moving},), (moving,))


def backward_call(call: Call, saved: Arrays, cotangents: dict[str, Any], wanted: Sequence[str]) -> Arrays:
    """The gradients named in `wanted`, given operands and results, and the results' cotangents or None for zeros."""
    arrays = saved | {derivative(name): x for name, x in cotangents.items() if x is not None}
    if "d_out" not in arrays:
        arrays["d_out"] = jnp.zeros_like(saved["out"])
    return bind(Call(call.problem, Mode.BACKWARD, tuple(arrays), tuple(wanted), call.mapped), arrays)


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call) -> list[jax.Array | None]:
    """A tangent call is linear in its tangents, and its transpose is the backward pass."""
    assert call.mode is Mode.TANGENT
    arrays = dict(zip(call.inputs, args, strict=True))
    saved = {name: x for name, x in arrays.items() if name == primal(name)}
    wanted = {name: x.aval.shape for name, x in arrays.items() if ad.is_undefined_primal(x)}
    if all(shape == saved[primal(name)].shape for name, shape in wanted.items()):
        call = dataclasses.replace(call, mapped=0)  # The back end can sum over the mapped axes as over any other.
    nonzero = {
        primal(name): None if isinstance(x, ad.Zero) else x for name, x in zip(call.outputs, cotangents, strict=True)
    }
    gradients = backward_call(call, saved, nonzero, tuple(wanted))
    for name, shape in wanted.items():
        if shared := [axis for axis in range(call.mapped) if shape[axis] != gradients[name].shape[axis]]:
            gradients[name] = gradients[name].sum(shared, keepdims=True)
    return [gradients.get(name) for name in call.inputs]


batching.primitive_batchers[call_p] = _batch
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
