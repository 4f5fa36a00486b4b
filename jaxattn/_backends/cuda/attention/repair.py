"""Plans the kernels in attention/repair/, which keep NaN and infinity from leaking through masked pairs."""

import dataclasses
import math
from typing import Any

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.attention import tangent
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Shapes, primal

_FORWARD = EntryPoint("attention/repair/forward.cu")
_BACKWARD = EntryPoint("attention/repair/backward.cu")
_TANGENT = EntryPoint("attention/repair/tangent.cu")
_WARPS = 8
_CTAS_PER_SM = 1
"""The CTAs nearly always exit at once, and more of them would take longer to do so."""


def with_repair(plan: Plan, g: FlashGeometry) -> Plan:
    """Appends the repair kernel to a flash kernel's plan, of any pass, if the call has a pre-pass."""
    if not g.options.has_prepass:
        return plan
    buffers = {**plan.inputs, **plan.outputs}
    arrays, pointers = ["query", "key", "value", "out"], {"lse": "lse", "lse_lo": "lse_lo"}
    constants: Constants = {"TRUE_FLOAT32": g.is_true_float32}
    fields: dict[str, Any] = {}
    kernel = _FORWARD
    if "d_out" in buffers:
        arrays += ["d_out", "d_query", "d_key", "d_value"]
    if "d_out" in plan.inputs:
        kernel, pointers = _BACKWARD, pointers | {"d_lse": "d_lse", "d_scores": "stored_ds"}
        fields = {"ds_row_length": buffers["stored_ds"].shape[-1] if "stored_ds" in buffers else 0}
    elif "d_out" in plan.outputs:
        kernel, pointers, constants, fields = _TANGENT, {}, tangent.constants(g), {"tangents": tangent.params(g)}
    params = {
        "scores": g.options.params(),
        **{name: _token_array(buffers, name if name in buffers else primal(name)) for name in arrays},
        **fields,
        **{field: Pointer(name) if name in buffers else None for field, name in pointers.items()},
        "batch": g.batch,
        "heads_per_kv": g.heads_per_kv,
    }
    launch = kernel.launch(
        {**g.constants(), **constants},
        params,
        blocks=min(math.ceil(g.batch * max(g.q_len * g.heads, g.kv_len * g.kv_heads) / _WARPS), 2**30),
        blocks_per_sm=_CTAS_PER_SM,
        threads=32 * _WARPS,
    )
    return dataclasses.replace(plan, steps=[*plan.steps, launch])


def _token_array(buffers: Shapes, name: str) -> dict[str, Any]:
    """The named buffer, and any rotary columns that go with it, as the fields of a `TokenArray`."""
    _, tokens, heads, head_dim = buffers[name].shape
    rotary = buffers.get(f"{name}_pe")
    return {
        "data": Pointer(name),
        "rotary": None if rotary is None else Pointer(f"{name}_pe"),
        "tokens": tokens,
        "heads": heads,
        "rotary_heads": 1 if rotary is None else rotary.shape[2],
        "rotary_start": head_dim,
    }
