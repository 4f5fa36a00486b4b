"""Plans `dot_product_attention` on the flash kernels. kernels_metal/arch/tile.h says how they divide the work."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common import flash
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.metal import score_options
from jaxattn._backends.metal.runtime import entry_point, handler
from jaxattn._plan import Launch, Plan
from jaxattn._problems import Arrays, Call, Mode

FORWARD, BACKWARD_DKV = "attention/forward", "attention/backward_dkv"

_LANES, _MAX_SIMD_GROUPS = 32, 8
# The most columns in one slice of the head dim. These keep a lane's resident rows and accumulators within about 100
# registers. Neither has been tuned.
_MAX_FORWARD_COLUMNS, _MAX_BACKWARD_COLUMNS = 160, 64


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How a flash kernel's threadgroup is divided into SIMD groups."""

    slices: int
    """How many SIMD groups share the same 8 resident rows, each with a slice of the head dim."""
    simd_groups: int

    @classmethod
    def of(cls, g: FlashGeometry, max_columns: int) -> "Tiles":
        needed = math.ceil(max(g.head_dim, g.value_dim) / max_columns)
        slices = min(1 << (needed - 1).bit_length(), _MAX_SIMD_GROUPS)
        return cls(slices, min(4 * slices, _MAX_SIMD_GROUPS))

    @property
    def rows(self) -> int:
        """The kernels' `RESIDENT_ROWS`."""
        return 8 * self.simd_groups // self.slices

    @property
    def shared_bytes(self) -> int:
        """Slices add up their scores in threadgroup memory, which needs one float32 row tile for each SIMD group."""
        return self.simd_groups * 8 * score_options.KIND_BLOCK * 4 if self.slices > 1 else 0


def run(variant: str, call: Call, arrays: Arrays) -> Arrays:
    if call.mode is Mode.BACKWARD:
        return flash.run_folded(call, arrays, lambda g, inputs: _backward(g, inputs, variant, call.outputs))
    return flash.run_folded(call, arrays, lambda g, inputs: handler.run(plan_forward(g, variant), inputs))


def plan_forward(g: FlashGeometry, variant: str) -> Plan:
    """`variant` is "matrix" for MMAs on `simdgroup_matrix`, or "scalar" for plain loops."""
    kinds, tiles = score_options.BlockKinds(g.options, g.batch), Tiles.of(g, _MAX_FORWARD_COLUMNS)
    outputs = g.results(always_with_lse_lo=True) | kinds.scratch()
    params = score_options.pointers(outputs, "out", "lse", "lse_lo")
    forward = _launch(FORWARD, g, variant, tiles, g.batch * g.heads * math.ceil(g.q_len / tiles.rows), params)
    return Plan("metal_forward", g.inputs, outputs, [*kinds.steps(), forward])


def plan_backward(g: FlashGeometry, variant: str, wanted: Collection[str]) -> Plan:
    """Launches only the kernels that the `wanted` gradients need."""
    kinds, tiles = score_options.BlockKinds(g.options, g.batch), Tiles.of(g, _MAX_BACKWARD_COLUMNS)
    per_row = g.results()["lse"]
    outputs = {"deltas": per_row, **kinds.scratch()}
    saved = score_options.pointers({**g.inputs, **outputs}, "d_out", "lse", "lse_lo", "deltas")
    steps = [*kinds.steps(), _preprocess(g, score_options.pointers(outputs, "deltas"))]

    def add(name: str, threadgroups: int, **params: Any) -> None:
        steps.append(_launch(name, g, variant, tiles, threadgroups, {"saved": saved, **params}))

    if "d_query" in wanted or "d_scale" in wanted:
        outputs |= {"d_query": g.gradients()["d_query"]} | ({"d_scales": per_row} if "d_scale" in wanted else {})
        threadgroups = g.batch * g.heads * math.ceil(g.q_len / tiles.rows)
        add("attention/backward_dq", threadgroups, **score_options.pointers(outputs, "d_query", "d_scales"))
    if "d_key" in wanted or "d_value" in wanted:
        outputs |= {name: g.gradients()[name] for name in ("d_key", "d_value")}
        threadgroups = g.batch * g.kv_heads * math.ceil(g.kv_len / tiles.rows)
        add(BACKWARD_DKV, threadgroups, **score_options.pointers(outputs, "d_key", "d_value"))
    if "d_bias" in wanted:
        bias_batch, heads, rows, columns = g.inputs["bias"].shape
        rows, columns = tiles.rows if rows == 1 else rows, score_options.KIND_BLOCK if columns == 1 else columns
        outputs["d_bias"] = jax.ShapeDtypeStruct((bias_batch, heads, rows, columns), np.float32)
        threadgroups = bias_batch * heads * math.ceil(rows / tiles.rows) * math.ceil(columns / score_options.KIND_BLOCK)
        sizes = {"batch": g.batch, "rows": rows, "columns": columns}
        add("attention/backward_dbias", threadgroups, **score_options.pointers(outputs, "d_bias"), **sizes)
    return Plan("metal_backward", g.inputs, outputs, steps)


def _backward(g: FlashGeometry, inputs: Arrays, variant: str, wanted: Collection[str]) -> Arrays:
    """Runs the backward plan, and adds up the partial gradients of the scale and of a broadcast bias."""
    outputs = handler.run(plan_backward(g, variant, wanted), inputs)
    if "d_scale" in wanted:
        outputs["d_scale"] = outputs["d_scales"].sum((1, 2))
    if "d_bias" in wanted:
        outputs["d_bias"] = outputs["d_bias"].sum([i for i in (2, 3) if inputs["bias"].shape[i] == 1], keepdims=True)
    return outputs


def _preprocess(g: FlashGeometry, result: Mapping[str, Any]) -> Launch:
    rows, rows_per_threadgroup = g.batch * g.heads * g.q_len, 4
    buffers = score_options.pointers(g.inputs, "out", "d_out", "lse", "d_lse", "q_lengths")
    return entry_point.launch(
        "attention/backward_preprocess",
        {"Element": g.dtype, "VALUE_DIM": g.value_dim},
        {**buffers, **result, "rows": rows, "q_len": g.q_len, "heads": g.heads},
        threadgroups=math.ceil(rows / rows_per_threadgroup),
        threads=_LANES * rows_per_threadgroup,
    )


def _launch(
    name: str, g: FlashGeometry, variant: str, tiles: Tiles, threadgroups: int, params: Mapping[str, Any]
) -> Launch:
    sizes = {"HEAD_DIM": g.head_dim, "VALUE_DIM": g.value_dim, "SLICES": tiles.slices}
    flash_params = {
        "scores": score_options.params(g.options),
        "kinds": score_options.BlockKinds(g.options, g.batch).params(),
        **score_options.pointers(g.inputs, "query", "key", "value"),
        "kv_heads": g.kv_heads,
        "heads_per_kv": g.heads_per_kv,
    }
    return entry_point.launch(
        name,
        {"Element": g.dtype, **sizes, "USES_MATRICES": variant == "matrix", **score_options.constants(g.options)},
        {"flash": flash_params, **params},
        threadgroups=threadgroups,
        threads=_LANES * tiles.simd_groups,
        shared_bytes=tiles.shared_bytes,
    )
