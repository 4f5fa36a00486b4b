"""Runs `mla_attention` on Hopper without joining its rotary columns to the others in memory.

TMA loads those columns as panels of their own; see attention/sm90/rotary.cuh.
"""

import dataclasses

import jax.numpy as jnp

from jaxattn._backends.common.batch import ROW_ALIGNMENT_BYTES, summed_to
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.support import Run
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention import flash
from jaxattn._problems import Arrays, Call, Shapes


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    """Why the kernels cannot read the rotary columns in place, or None if they can."""
    head_dim, rotary_dim = (shapes[name].shape[-1] for name in ("key", "key_pe"))
    if head_dim == 0 or head_dim % sm90.PANEL_COLUMNS:
        return f"the rotary columns must start at a multiple of {sm90.PANEL_COLUMNS}, not at {head_dim}"
    if rotary_dim == 0 or rotary_dim * shapes["key_pe"].dtype.itemsize % ROW_ALIGNMENT_BYTES:
        return f"{rotary_dim} rotary columns are not a positive multiple of {ROW_ALIGNMENT_BYTES} bytes"
    if not {"d_bias", "d_scale"}.isdisjoint(call.outputs):
        return "the kernel for the gradient of a bias or scale reads whole rows"
    return None


def running(planner: flash.Planner) -> Run:
    """Makes the registry's `run` from a planner of `dot_product_attention`."""

    def execute(g: FlashGeometry, inputs: Arrays, gpu: Gpu) -> Arrays:
        outputs = flash.run_plan(planner, dataclasses.replace(g, head_dim=g.head_dim + g.rotary_dim), inputs, gpu)
        if "d_key" not in outputs:
            return outputs
        if "d_key_pe" not in outputs:
            outputs["d_key"], outputs["d_key_pe"] = jnp.split(outputs["d_key"], [g.head_dim], axis=-1)
        return outputs | {"d_key_pe": summed_to(outputs["d_key_pe"], inputs["key_pe"])}

    return lambda call, arrays, target: flash.run(call, arrays, target, execute)
