"""What the flash-attention planners of both families share: the calls they take, and the steps around a plan."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends import xla
from jaxattn._backends.cuda import few_queries, handler, repair, rounds, score_gradient, scoring
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.target import Gpu
from jaxattn._backends.xla import gradients
from jaxattn._plan import Plan
from jaxattn._problems import MAX_OFFSET, Arrays, Attention, Call, Mode, Shapes, primal

ROW_ALIGNMENT_BYTES = 16
"""TMA and cp.async both move rows that start at multiples of this. Other widths are padded in a copy."""

_OPERANDS_WITH_ROWS = ("query", "key", "value", "out", "d_out")


def decline(call: Call, shapes: Shapes, dtypes: tuple[str, ...], widest: tuple[int, int]) -> str | None:
    """Why a family that has kernels for `dtypes`, up to the `widest` keys and values, cannot run the call; or None."""
    problem = call.problem
    assert isinstance(problem, Attention)
    if (dtype := np.dtype(shapes["query"].dtype).name) not in dtypes:
        return f"the kernels take {', '.join(dtypes[:-1])} and {dtypes[-1]}, not {dtype}"
    if not all(isinstance(size, int) for x in shapes.values() for size in x.shape):
        return "the kernels need concrete shapes, not symbolic ones"
    widths = (shapes["query"].shape[-1], shapes["value"].shape[-1])
    if widths[0] > widest[0] or widths[1] > widest[1]:
        return (
            f"the kernels take keys and values up to {widest[0]} and {widest[1]} wide, not {widths[0]} and {widths[1]}"
        )
    if (length := max(shapes["query"].shape[-3], shapes["key"].shape[-3])) > MAX_OFFSET:
        return f"the kernels take sequences of up to {MAX_OFFSET} tokens, not {length}"
    return scoring.decline(problem)


def run(
    call: Call,
    arrays: Arrays,
    gpu: Gpu,
    planner: Callable[[Geometry, Gpu], Plan],
    round_size: Callable[[Geometry], rounds.Size | None] | None = None,
) -> Arrays:
    """`round_size` may cut a backward pass into rounds, whose plans must give the terms of the bias's gradient."""
    if few_queries.suits(call, arrays, gpu):
        return few_queries.run(call, arrays, gpu)

    def run_plan(geometry: Geometry, inputs: Arrays) -> Arrays:
        outputs = handler.run(repair.appended_to(planner(geometry, gpu), geometry), inputs, gpu)
        if "bias_terms" in outputs:
            outputs["d_bias"] = score_gradient.of_bias_from_terms(outputs["bias_terms"], inputs["bias"])
        return outputs

    def execute(geometry: Geometry, inputs: Arrays) -> Arrays:
        size = round_size(geometry) if round_size else None
        outputs = rounds.run(geometry, inputs, size, run_plan) if size else run_plan(geometry, inputs)
        for name, gradient in {"d_bias": score_gradient.of_bias, "d_scale": score_gradient.of_scale}.items():
            if name in call.outputs and name not in outputs:
                outputs[name] = gradient(geometry, inputs | {"deltas": outputs["deltas"]}, gpu)
        return outputs

    return run_folded(*without_unread_rest(call, arrays), execute)


def without_unread_rest(call: Call, arrays: Arrays) -> tuple[Call, Arrays]:
    """Leaves `lse_rest` out of a backward pass whose kernels would not read it."""
    assert isinstance(call.problem, Attention)
    if scoring.may_be_huge(call.problem, arrays):
        return call, arrays
    inputs = tuple(name for name in call.inputs if name != "lse_rest")
    return dataclasses.replace(call, inputs=inputs), {name: arrays[name] for name in inputs}


def run_folded(call: Call, arrays: Arrays, execute: Callable[[Geometry, Arrays], Arrays]) -> Arrays:
    """Folds the batch axes into one and aligns the widths, runs the kernels, and undoes both."""
    assert isinstance(call.problem, Attention)
    batch = call.batch_shape(arrays)
    if 0 in (*batch, *arrays["query"].shape[-3:-1], arrays["key"].shape[-3]):
        return xla.run(call, arrays)  # There is no score to compute, so the results are constants.

    inputs: Arrays = {}
    for name in call.inputs:
        if name in scoring.shared_operands(call.problem):
            inputs |= scoring.fold_shared(name, arrays[name], batch)
        else:
            inputs[name] = _fold(name, arrays[name], batch)
    outputs = execute(Geometry.of(call.problem, inputs), inputs)
    if call.mode is Mode.FORWARD:
        outputs.setdefault("lse_rest", jnp.zeros_like(outputs["lse"]))
        outputs["out"] = outputs["out"][..., : arrays["value"].shape[-1]]
        return {name: outputs[name].reshape(batch + outputs[name].shape[1:]) for name in call.outputs}
    if "d_sinks" in call.outputs:
        outputs["d_sinks"] = gradients.of_sinks(inputs, outputs["deltas"])
    return {name: _unfold_gradient(outputs[name], arrays[primal(name)], batch) for name in call.outputs}


def _fold(name: str, x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    core = x.shape[len(batch) :]
    x = jnp.broadcast_to(x, batch + core).reshape(math.prod(batch), *core)
    if name not in _OPERANDS_WITH_ROWS:
        return x
    multiple = ROW_ALIGNMENT_BYTES // x.dtype.itemsize
    padding = -core[-1] % multiple if core[-1] else multiple
    return jnp.pad(x, [(0, 0)] * 3 + [(0, padding)]) if padding else x


def _unfold_gradient(x: jax.Array, operand: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """`x` has one item for each of the batch's or, if a kernel has summed them already, for each of the operand's."""
    core = operand.shape[len(batch) :]
    x = x[..., : core[-1]] if core else x
    if x.size == operand.size:
        return x.reshape(operand.shape).astype(operand.dtype)
    shared = [axis for axis, size in enumerate(batch) if size != operand.shape[axis]]
    return x.reshape(batch + core).sum(shared, keepdims=True).astype(operand.dtype)
