"""Plans `mla_attention`, which runs on the kernels of plain attention."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp

from jaxattn._backends import rotary
from jaxattn._backends.cuda import flash, handler, repair, sm80, sm90
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.cuda.sm90 import backward, forward, tiles
from jaxattn._backends.target import Gpu
from jaxattn._problems import Arrays, Call, Mode, Shapes

_WIDEST_APART = 256


@dataclasses.dataclass(frozen=True)
class Joined:
    """A planner that joins the rotary columns to the others in memory."""

    plain: Any
    """The planner of `dot_product_attention`."""

    def decline(self, call: Call, shapes: Shapes, gpu: Gpu) -> str | None:
        return self.plain.decline(rotary.plain_call(call), rotary.plain_shapes(shapes), gpu)

    def run(self, call: Call, arrays: Arrays, gpu: Gpu) -> Arrays:
        return rotary.run_joined(call, arrays, functools.partial(self.plain.run, gpu=gpu))


class Apart(Joined):
    """Hopper's planner, which leaves them apart where the kernels can load them as panels of their own."""

    def run(self, call: Call, arrays: Arrays, gpu: Gpu) -> Arrays:
        if not _can_stay_apart(call, arrays):
            return super().run(call, arrays, gpu)
        return flash.run_folded(*flash.without_unread_rest(call, arrays), functools.partial(_execute, call.mode, gpu))


HOPPER, PORTABLE = Apart(sm90), Joined(sm80)


def _can_stay_apart(call: Call, shapes: Shapes) -> bool:
    width, rotary_width, value_width = (shapes[name].shape[-1] for name in ("key", "key_pe", "value"))
    return (
        min(width, rotary_width) > 0
        and width % tiles.PANEL_COLUMNS == 0
        and rotary_width * shapes["key_pe"].dtype.itemsize % flash.ROW_ALIGNMENT_BYTES == 0
        and max(width + rotary_width, value_width) <= _WIDEST_APART
        and {"d_bias", "d_scale"}.isdisjoint(call.outputs)  # Their kernel reads whole rows.
    )


def _execute(mode: Mode, gpu: Gpu, g: Geometry, inputs: Arrays) -> Arrays:
    joined = dataclasses.replace(g, head_dim=g.head_dim + inputs["key_pe"].shape[-1])
    planner = forward.plan_forward if mode is Mode.FORWARD else backward.plan_backward
    outputs = handler.run(repair.appended_to(planner(joined, gpu), joined), inputs, gpu)
    if mode is Mode.FORWARD:
        return outputs
    if "d_key_pe" not in outputs:
        outputs["d_key"], outputs["d_key_pe"] = jnp.split(outputs["d_key"], [g.head_dim], axis=-1)
    return outputs | {"d_key_pe": rotary.summed_to(outputs["d_key_pe"], inputs["key_pe"])}
