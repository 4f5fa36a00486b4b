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
# The sum for a broadcast bias's gradient is split until each core of the largest GPUs has several threadgroups, and
# none does more than so many multiplications. Neither number has been tuned.
_TARGET_BIAS_THREADGROUPS, _MAX_BIAS_WORK = 1024, 2**30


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


@dataclasses.dataclass(frozen=True)
class BiasSum:
    """How attention/backward_dbias.metal divides the sum of dS over the axes along which a bias is broadcast."""

    shape: tuple[int, ...]
    """The shape of the partial sums, `[splits, batch, heads, rows, columns]`."""
    threadgroups: int
    streamed_rows: int
    """The most keys that one threadgroup streams, over all its addends."""
    params: dict[str, int]

    @classmethod
    def of(cls, g: FlashGeometry, tiles: Tiles) -> "BiasSum":
        batch, heads, rows, columns = g.inputs["bias"].shape
        summed = {
            "summed_batch": 1 if batch == g.batch else g.batch,
            "summed_heads": g.heads // heads,
            "summed_tiles": math.ceil(g.q_len / tiles.rows) if rows == 1 else 1,
        }
        addends, keys = math.prod(summed.values()), g.kv_len if columns == 1 else score_options.KIND_BLOCK
        rows, columns = tiles.rows if rows == 1 else rows, score_options.KIND_BLOCK if columns == 1 else columns
        blocks = batch * heads * math.ceil(rows / tiles.rows) * math.ceil(columns / score_options.KIND_BLOCK)
        wanted = max(_TARGET_BIAS_THREADGROUPS / blocks, addends * _work(g, tiles, keys) / _MAX_BIAS_WORK)
        splits = min(math.ceil(wanted), addends)
        params = {**summed, "splits": splits, "bias_batch": batch, "rows": rows, "columns": columns}
        return cls((splits, batch, heads, rows, columns), splits * blocks, math.ceil(addends / splits) * keys, params)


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
    work = _work(g, tiles, _reach(g, g.kv_len))
    return Plan("metal_forward", g.inputs, outputs, [*kinds.steps(), *entry_point.in_parts(forward, work)])


def plan_backward(g: FlashGeometry, variant: str, wanted: Collection[str]) -> Plan:
    """Launches only the kernels that the `wanted` gradients need."""
    kinds, tiles = score_options.BlockKinds(g.options, g.batch), Tiles.of(g, _MAX_BACKWARD_COLUMNS)
    per_row = g.results()["lse"]
    outputs = {"deltas": per_row, **kinds.scratch()}
    saved = score_options.pointers({**g.inputs, **outputs}, "d_out", "lse", "lse_lo", "deltas")
    steps = [*kinds.steps(), _preprocess(g, score_options.pointers(outputs, "deltas"))]

    def add(name: str, threadgroups: int, streamed_rows: int, **params: Any) -> None:
        whole = _launch(name, g, variant, tiles, threadgroups, {"saved": saved, **params})
        steps.extend(entry_point.in_parts(whole, 2 * _work(g, tiles, streamed_rows)))

    if "d_query" in wanted or "d_scale" in wanted:
        outputs |= {"d_query": g.gradients()["d_query"]} | ({"d_scales": per_row} if "d_scale" in wanted else {})
        threadgroups = g.batch * g.heads * math.ceil(g.q_len / tiles.rows)
        results = score_options.pointers(outputs, "d_query", "d_scales")
        add("attention/backward_dq", threadgroups, _reach(g, g.kv_len), **results)
    if "d_key" in wanted or "d_value" in wanted:
        outputs |= {name: g.gradients()[name] for name in ("d_key", "d_value")}
        threadgroups = g.batch * g.kv_heads * math.ceil(g.kv_len / tiles.rows)
        results = score_options.pointers(outputs, "d_key", "d_value")
        add(BACKWARD_DKV, threadgroups, g.heads_per_kv * _reach(g, g.q_len), **results)
    if "d_bias" in wanted:
        bias = BiasSum.of(g, tiles)
        outputs["d_bias"] = jax.ShapeDtypeStruct(bias.shape, np.float32)
        results = score_options.pointers(outputs, "d_bias")
        add("attention/backward_dbias", bias.threadgroups, bias.streamed_rows, **results, **bias.params)
    return Plan("metal_backward", g.inputs, outputs, steps)


def _backward(g: FlashGeometry, inputs: Arrays, variant: str, wanted: Collection[str]) -> Arrays:
    """Runs the backward plan, and adds up the partial gradients of the scale and of a broadcast bias."""
    outputs = handler.run(plan_backward(g, variant, wanted), inputs)
    if "d_scale" in wanted:
        outputs["d_scale"] = outputs["d_scales"].sum((1, 2))
    if "d_bias" in wanted:
        broadcast = [i for i in (2, 3) if inputs["bias"].shape[i] == 1]
        outputs["d_bias"] = outputs["d_bias"].sum(0).sum(broadcast, keepdims=True)
    return outputs


def _reach(g: FlashGeometry, length: int) -> int:
    """The most of an axis's `length` rows that one tile of the other axis sees, given the sliding window."""
    left, right = g.problem.window
    return length if left is None or right is None else min(length, left + right + 2 * score_options.KIND_BLOCK)


def _work(g: FlashGeometry, tiles: Tiles, streamed_rows: int) -> int:
    """The multiplications of a forward threadgroup that streams so many rows. A backward one does up to twice that."""
    return tiles.rows * streamed_rows * (g.head_dim + g.value_dim + score_options.SCORE_WORK)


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
