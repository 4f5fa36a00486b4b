"""`mla_attention` on a back end that has only plain attention: the rotary columns are joined to the others."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxattn._problems import Arrays, Attention, Call, Mode, Shaped, Shapes, accumulator_dtype, derivative, primal

_SIDES = {"query": "query_pe", "key": "key_pe"}
_JOINED_TO = {named(rotary): named(side) for side, rotary in _SIDES.items() for named in (primal, derivative)}


def plain_call(call: Call) -> Call:
    """The call on joined queries and keys."""
    problem = Attention(**{field.name: getattr(call.problem, field.name) for field in dataclasses.fields(Attention)})
    inputs, outputs = (dict.fromkeys(_JOINED_TO.get(x, x) for x in names) for names in (call.inputs, call.outputs))
    return dataclasses.replace(call, problem=problem, inputs=tuple(inputs), outputs=tuple(outputs))


def plain_shapes(shapes: Shapes) -> Shapes:
    """The inputs of `plain_call`, for a forward or backward pass."""
    joined: dict[str, Shaped] = {name: x for name, x in shapes.items() if name not in _JOINED_TO}
    for side, rotary in _SIDES.items():
        x, y = shapes[side], shapes[rotary]
        joined[side] = jax.ShapeDtypeStruct((*_rows(x, y), x.shape[-1] + y.shape[-1]), x.dtype)
    return joined


def run_joined(call: Call, arrays: Arrays, run: Callable[[Call, Arrays], Arrays]) -> Arrays:
    """Has `run` do the plain call, and splits its gradients."""
    joined = {name: x for name, x in arrays.items() if name not in _JOINED_TO}
    for side, rotary in _SIDES.items():
        joined[side] = _join(arrays[side], arrays[rotary])
        if derivative(side) in arrays or derivative(rotary) in arrays:
            tangents = (arrays.get(derivative(name), jnp.zeros_like(arrays[name])) for name in (side, rotary))
            joined[derivative(side)] = _join(*tangents)
    outputs = run(plain_call(call), joined)
    for side, rotary in _SIDES.items():
        if call.mode is Mode.BACKWARD and derivative(side) in outputs:
            parts = jnp.split(outputs[derivative(side)], [arrays[side].shape[-1]], axis=-1)
            for name, x in zip((side, rotary), parts, strict=True):
                outputs[derivative(name)] = summed_to(x, arrays[name])
    return outputs


def summed_to(gradient: jax.Array, operand: Shaped) -> jax.Array:
    """The gradient of an operand, given that of a broadcast copy of it."""
    shared = [axis for axis, size in enumerate(operand.shape) if size != gradient.shape[axis]]
    if shared:
        gradient = gradient.sum(shared, accumulator_dtype(operand.dtype), keepdims=True)
    return gradient.astype(operand.dtype)


def _rows(x: Shaped, y: Shaped) -> tuple[int, ...]:
    return jnp.broadcast_shapes(x.shape[:-1], y.shape[:-1])


def _join(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.broadcast_to(part, (*_rows(x, y), part.shape[-1])) for part in (x, y)], axis=-1)
