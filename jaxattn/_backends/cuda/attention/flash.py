"""The steps around a CUDA flash-attention plan: folding the batch, the repair kernel, and dBias and dScale."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from jaxattn._backends.common import flash, score_options
from jaxattn._backends.common.batch import aligned_size
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.support import Run
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.attention import packed_bias, repair, score_gradient
from jaxattn._backends.cuda.runtime import handler
from jaxattn._plan import Plan
from jaxattn._problems import Arrays, Attention, Call, Shapes

Planner = Callable[[FlashGeometry, Gpu], Plan]

_SCORE_GRADIENTS = {"d_bias": score_gradient.bias_gradient, "d_scale": score_gradient.scale_gradient}


def geometry_of(call: Call, shapes: Shapes) -> FlashGeometry:
    """The sizes that a call will have once it is folded, for a registry entry's `limits`. Its `inputs` are unfolded."""
    assert isinstance(call.problem, Attention)
    head_dim, value_dim = (aligned_size(shapes[name].shape[-1], shapes[name].dtype) for name in ("key", "value"))
    batch = math.prod(call.batch_shape(shapes))
    return FlashGeometry.of(call.problem, shapes, batch=batch, head_dim=head_dim, value_dim=value_dim)


def running(planner: Planner) -> Run:
    """Makes a registry entry's `run` for a pass that is a single plan."""
    return lambda call, arrays, target: run(call, arrays, target, functools.partial(run_plan, planner))


def run(call: Call, arrays: Arrays, target: Target, execute: Callable[[FlashGeometry, Arrays, Gpu], Arrays]) -> Arrays:
    """Runs a pass by calling `execute` on folded inputs. Another kernel computes dBias and dScale if it does not."""
    gpu = target.cuda_gpu

    def with_score_gradients(g: FlashGeometry, inputs: Arrays) -> Arrays:
        outputs = execute(g, inputs, gpu)
        for name, gradient in _SCORE_GRADIENTS.items():
            if name in call.outputs and name not in outputs:
                outputs[name] = gradient(g, inputs | {"deltas": outputs["deltas"]}, gpu)
        return outputs

    return flash.run_folded(*_without_unread_lse_lo(call, arrays), with_score_gradients)


def run_plan(planner: Planner, g: FlashGeometry, inputs: Arrays, gpu: Gpu, bias_layouts: Sequence[str] = ()) -> Arrays:
    """Emits the custom call for a plan, with the kernels that pack its bias and repair its results if it needs them.

    `bias_layouts` are those that the plan's kernels read. By default a backward pass gets both.
    """
    usual = score_options.PACKED_BIASES if "d_out" in inputs else [packed_bias.BY_QUERY]
    plan = packed_bias.planned(lambda g: planner(g, gpu), g, bias_layouts or usual)
    return handler.run(repair.with_repair(plan, g), inputs, gpu)


def _without_unread_lse_lo(call: Call, arrays: Arrays) -> tuple[Call, Arrays]:
    """Leaves `lse_lo` out of a backward pass whose kernels would not read it."""
    assert isinstance(call.problem, Attention)
    if score_options.has_unbounded_scores(call.problem, arrays):
        return call, arrays
    inputs = tuple(name for name in call.inputs if name != "lse_lo")
    return dataclasses.replace(call, inputs=inputs), {name: arrays[name] for name in inputs}
