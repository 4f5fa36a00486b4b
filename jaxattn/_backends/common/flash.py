"""The steps around a flash-attention plan that CUDA and Metal share."""

from collections.abc import Callable

import jax.numpy as jnp

from jaxattn._backends.common import batch, score_options
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.sinks import sink_gradient
from jaxattn._problems import Arrays, Attention, Call, Mode, primal

_PADDED = ("query", "key", "value", "out", "d_query", "d_key", "d_value", "d_out")


def run_folded(call: Call, arrays: Arrays, execute: Callable[[FlashGeometry, Arrays], Arrays]) -> Arrays:
    """Calls `execute` on folded inputs with aligned head dims, and adds the outputs that need no kernel."""
    assert isinstance(call.problem, Attention)
    broadcast = [x for x in call.inputs if primal(x) in score_options.broadcast_operands(call.problem)]
    inputs = batch.fold(call, arrays, broadcast=broadcast, padded=_PADDED)
    outputs = execute(FlashGeometry.of(call.problem, inputs), inputs)
    if call.mode is Mode.FORWARD:
        outputs.setdefault("lse_lo", jnp.zeros_like(outputs["lse"]))
    elif "d_sinks" in call.outputs:
        outputs["d_sinks"] = sink_gradient(inputs, outputs["deltas"])
    return batch.unfold(call, arrays, outputs)
