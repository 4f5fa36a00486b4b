"""Plans attention/sm80_large_head/tangent.cu."""

import dataclasses

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention import tangent
from jaxattn._backends.cuda.attention.sm80.tangent import plan_with
from jaxattn._backends.cuda.attention.sm80.tiles import Pass
from jaxattn._backends.cuda.attention.sm80_large_head import launches
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan

KERNEL = EntryPoint("attention/sm80_large_head/tangent.cu")
_BLOCK_KV = 64
"""With more keys, P and W would not both fit the registers, nor 99 KB of shared memory."""


def plan(g: FlashGeometry, gpu: Gpu) -> Plan:
    tiles = dataclasses.replace(launches.tiles(Pass.FORWARD, g, gpu), block_kv=_BLOCK_KV)
    d_qk = [pair for pair in (("d_query", "key"), ("query", "d_key")) if set(pair) <= g.inputs.keys()]
    first, second = [*d_qk, None, None][:2]
    params = {
        "operands": launches.operands(("query", "key"), first, "value"),
        "second_operands": launches.operands(("query", "key"), second, "d_value" if "d_value" in g.inputs else None),
    }
    shared_bytes = launches.pipeline_bytes(g, tiles, g.value_dim, tangent.copies(g, "value")) + launches.REDUCER_BYTES
    return plan_with(KERNEL, g, tiles, params, shared_bytes, {"KV_IS_RESIDENT": False, "RESULT_DIM": g.value_dim})
