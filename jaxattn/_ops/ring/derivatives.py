"""The derivative rules of ring attention, built as `_transforms.autodiff` builds those of a single call.

The tangent is a primitive whose transpose is the backward pass. Transposing the loop itself would save every shard's
keys on every device.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn._ops.ring import passes
from jaxattn._ops.ring.blocks import TRAVELLING, Ring
from jaxattn._problems import Arrays, Call, Mode, derivative, primal
from jaxattn._transforms import autodiff, debugging, primitive, sharding

_RESULTS = ("out", "lse")


def apply(ring: Ring, operands: Arrays) -> Arrays:
    """Runs the ring and returns `out` and `lse`, both differentiable."""
    return _apply(ring, debugging.needs_finite_residuals(), operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(ring: Ring, finite_residuals: bool, operands: Arrays) -> Arrays:
    if sharding.has_explicit_axes({name: jax.typeof(operands[name]) for name in TRAVELLING}):
        # Keys and values travel side by side along the last axis, so Explicit axes must divide only the others, alike.
        of_key = jax.typeof(operands["key"]).sharding
        alike = of_key.update(spec=jax.P(*of_key.spec[:-1]))
        operands = operands | {name: jax.reshard(operands[name], alike) for name in TRAVELLING}
    # The results differ from device to device even if no operand does.
    varying = sharding.vary_together(operands | {"device": lax.axis_index(ring.schedule.axes)})
    return _forward(ring, finite_residuals, {name: varying[name] for name in operands})


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(ring: Ring, finite_residuals: bool, operands: Arrays) -> Arrays:
    return _differentiable(passes.forward(ring, operands))


def _jvp(
    ring: Ring, finite_residuals: bool, primals: tuple[Arrays], tangents: tuple[dict[str, Any]]
) -> tuple[Arrays, Arrays]:
    def linear(arrays: Arrays) -> Arrays:
        call = Call(ring.problem, Mode.TANGENT, tuple(arrays), tuple(map(derivative, _RESULTS)))
        return dict(zip(_RESULTS, _tangent_p.bind(*arrays.values(), ring=ring, call=call), strict=True))

    results, moved = autodiff.with_tangents(
        linear, primals[0], passes.forward(ring, *primals), tangents[0], finite_residuals
    )
    return _differentiable(results), moved


def _differentiable(results: Arrays) -> Arrays:
    return {name: results[name] for name in _RESULTS}


_forward.defjvp(_jvp, symbolic_zeros=True)


def _tangent(*args: jax.Array, ring: Ring, call: Call) -> list[jax.Array]:
    arrays = dict(zip(call.inputs, args, strict=True))
    operands = {name: x for name, x in arrays.items() if name == primal(name) and name not in (*_RESULTS, "lse_lo")}
    moved = passes.tangent(ring, operands, {name: x for name, x in arrays.items() if name != primal(name)})
    return [moved[name] for name in call.outputs]


def _transpose(cotangents: Sequence[Any], *args: Any, ring: Ring, call: Call) -> list[jax.Array | None]:
    arrays = dict(zip(call.inputs, args, strict=True))
    saved = {name: x for name, x in arrays.items() if name == primal(name)}
    nonzero = {name: x for name, x in zip(_RESULTS, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    if "out" not in nonzero:
        nonzero["out"] = jnp.zeros_like(saved["out"])
    wanted = [primal(name) for name, x in arrays.items() if ad.is_undefined_primal(x)]
    with debugging.unchecked():
        gradients = passes.backward(ring, saved, nonzero, wanted)
    debugging.check("ring_attention", {derivative(name): x for name, x in gradients.items()})
    return [gradients[primal(name)] if ad.is_undefined_primal(x) else None for name, x in arrays.items()]


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> tuple[list[jax.Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    leading = [
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    ]
    return _tangent_p.bind(*leading, **params), [0] * len(_RESULTS)


_tangent_p = Primitive("jaxattn_ring_tangent")
"""The tangent pass round the ring. Its parameter `call` names its operands, and stands for its blocks in `explain`."""
_tangent_p.multiple_results = True
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(lambda *avals, ring, call: [avals[call.inputs.index(name)] for name in _RESULTS])
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent))
batching.primitive_batchers[_tangent_p] = _batch
ad.primitive_jvps[_tangent_p] = primitive.jvp_rule(_tangent)
ad.primitive_transposes[_tangent_p] = _transpose
