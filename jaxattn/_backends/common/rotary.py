"""`mla_attention` on a back end that has only plain attention: the rotary columns are joined to the others."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxattn._backends.common.batch import summed_to
from jaxattn._backends.common.support import Entry
from jaxattn._backends.common.target import Target
from jaxattn._problems import Arrays, Attention, Call, Mode, Shaped, Shapes, derivative, primal
from jaxattn._problems.mla import MlaAttention

FEATURES = frozenset({"query_pe", "key_pe", "shares_rotary_key"})
"""What `mla_attention` has beyond plain attention."""

_SIDES = {"query": "query_pe", "key": "key_pe"}
_JOINED_TO = {named(rotary): named(side) for side, rotary in _SIDES.items() for named in (primal, derivative)}


def joining(plain: Entry) -> Entry:
    """The registry's entry that runs `mla_attention` on a kernel of plain attention."""

    def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
        return plain.limits(_plain_call(call), _plain_shapes(shapes), target) if plain.limits else None

    def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
        return _run_joined(call, arrays, lambda call, arrays: plain.run(call, arrays, target))

    return dataclasses.replace(plain, run=run, limits=limits, problems=(MlaAttention,), takes=plain.takes | FEATURES)


def _plain_call(call: Call) -> Call:
    """The call on joined queries and keys."""
    problem = Attention(**{field.name: getattr(call.problem, field.name) for field in dataclasses.fields(Attention)})
    inputs, outputs = (dict.fromkeys(_JOINED_TO.get(x, x) for x in names) for names in (call.inputs, call.outputs))
    return dataclasses.replace(call, problem=problem, inputs=tuple(inputs), outputs=tuple(outputs))


def _plain_shapes(shapes: Shapes) -> Shapes:
    """The inputs of `_plain_call`."""
    joined: dict[str, Shaped] = {name: x for name, x in shapes.items() if name not in _JOINED_TO}
    for side, rotary in _SIDES.items():
        x, y = shapes[side], shapes[rotary]
        joined[side] = jax.ShapeDtypeStruct((*_rows(x, y), x.shape[-1] + y.shape[-1]), x.dtype)
        if derivative(side) in shapes or derivative(rotary) in shapes:
            joined[derivative(side)] = joined[side]
    return joined


def _run_joined(call: Call, arrays: Arrays, run: Callable[[Call, Arrays], Arrays]) -> Arrays:
    """Has `run` do the plain call, and splits its gradients."""
    joined = {name: x for name, x in arrays.items() if name not in _JOINED_TO}
    for side, rotary in _SIDES.items():
        joined[side] = _join(arrays[side], arrays[rotary])
        if derivative(side) in arrays or derivative(rotary) in arrays:
            tangents = (arrays.get(derivative(name), jnp.zeros_like(arrays[name])) for name in (side, rotary))
            joined[derivative(side)] = _join(*tangents)
    outputs = run(_plain_call(call), joined)
    for side, rotary in _SIDES.items():
        if call.mode is Mode.BACKWARD and derivative(side) in outputs:
            parts = jnp.split(outputs[derivative(side)], [arrays[side].shape[-1]], axis=-1)
            for name, x in zip((side, rotary), parts, strict=True):
                outputs[derivative(name)] = summed_to(x, arrays[name])
    return outputs


def _rows(x: Shaped, y: Shaped) -> tuple[int, ...]:
    return jnp.broadcast_shapes(x.shape[:-1], y.shape[:-1])


def _join(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.broadcast_to(part, (*_rows(x, y), part.shape[-1])) for part in (x, y)], axis=-1)
