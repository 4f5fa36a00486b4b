"""Plans the decoding ops, and `dot_product_attention` of a few queries, on kernels_metal/decode/split_kv.metal."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common import batch, flash
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.score_options import broadcast_operands
from jaxattn._backends.common.target import Target
from jaxattn._backends.metal import limits, score_options
from jaxattn._backends.metal.runtime import entry_point, handler
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import MAX_LENGTH, Arrays, Call, Shapes
from jaxattn._problems.decode import CACHES, Decode

KERNEL = "decode/split_kv"

_MOST_QUERIES = 4
"""Up to so many, `dot_product_attention` comes here: a flash tile would be mostly empty."""

_THREADS = 128
"""And keys in a step."""
_SHARED_BYTES = 32 << 10
# Enough threadgroups for several on each core of the largest GPUs, but not tiny ones. Neither has been tuned.
_WANTED_GROUPS, _FEWEST_KEYS_PER_SPLIT = 256, 512


def few_queries_limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if shapes["query"].shape[-3] > _MOST_QUERIES:
        return f"the flash kernel is faster with more than {_MOST_QUERIES} queries"
    return limits.decline(call, shapes, target)


def run_few_queries(call: Call, arrays: Arrays) -> Arrays:
    return flash.run_folded(call, arrays, lambda g, inputs: handler.run(plan(g), inputs))


def run(call: Call, arrays: Arrays) -> Arrays:
    problem = call.problem
    assert isinstance(problem, Decode)
    inputs = batch.fold(call, arrays, broadcast=(*CACHES, *broadcast_operands(problem)))
    (batch_size, q_len, *_), capacity = inputs["query"].shape, problem.capacity(arrays)
    # On the CPU platform this arithmetic costs no launch.
    lengths = jnp.clip(inputs.pop("lengths", jnp.full(batch_size, capacity, np.int32)), 0, MAX_LENGTH)
    inputs["q_offset"] = lengths - q_len
    lengths = jnp.minimum(lengths, capacity)
    if problem.split_length is not None:
        lengths = jnp.minimum(lengths, inputs["first_key"] + problem.split_length)
    inputs["kv_lengths"] = lengths

    outputs = handler.run(plan(FlashGeometry.of(problem, inputs)), inputs)
    return batch.unfold(call, arrays, outputs | {"lse": jnp.swapaxes(outputs["lse"], -1, -2)})


def plan(g: FlashGeometry) -> Plan:
    inputs = g.inputs
    rotary_dim = inputs["query_pe"].shape[-1] if "query_pe" in inputs else 0
    query_quads = math.ceil(g.head_dim / 4) + math.ceil(rotary_dim / 4)
    all_rows = g.q_len * g.heads_per_kv
    rows = min(1 << (all_rows - 1).bit_length(), 16 if _shared_bytes(16, query_quads) <= _SHARED_BYTES else 8)
    groups = g.batch * g.kv_heads * math.ceil(all_rows / rows)
    splits = _splits(g, groups)

    out = g.problem.result_dtypes(inputs)["out"]
    per_split = (g.batch, g.q_len, g.heads, splits)
    outputs = g.results(always_with_lse_lo=not isinstance(g.problem, Decode)) | {
        "out": jax.ShapeDtypeStruct(g.results()["out"].shape, out),
        "parts": jax.ShapeDtypeStruct((*per_split, g.value_dim), np.float32),
        "statistics": jax.ShapeDtypeStruct((*per_split, 2), np.float32),
    }
    constants = {"VALUE_DIM": g.value_dim, **score_options.constants(g.options)}
    params = {
        "scores": score_options.params(g.options),
        **score_options.pointers(outputs, "parts", "statistics"),
        "heads_per_kv": g.heads_per_kv,
        "splits": splits,
    }

    value = "value" if "value" in inputs else "key"
    types = {"Element": g.dtype, "Key": np.dtype(inputs["key"].dtype), "Value": np.dtype(inputs[value].dtype)}
    is_paged = "page_table" in inputs
    operands = {
        **score_options.pointers(inputs, "query", "query_pe", "page_table", "key_scale", "first_key"),
        **{"key": _items(inputs, "key"), "key_pe": _items(inputs, "key_pe"), "value": _items(inputs, value)},
        "kv_heads": g.kv_heads,
        "pages": inputs["key"].shape[1] if is_paged else 0,
        "page_size": inputs["key"].shape[2] if is_paged else 0,
        "table_size": inputs["page_table"].shape[1] if is_paged else 0,
    }
    attend = entry_point.launch(
        KERNEL,
        {**types, "HEAD_DIM": g.head_dim, "ROTARY_DIM": rotary_dim, "ROWS": rows, **constants},
        params | operands,
        groups=groups * splits,
        threads=_THREADS,
        shared_bytes=_shared_bytes(rows, query_quads),
    )
    merge = entry_point.launch(
        "decode/combine",
        {"Out": out, **constants},
        params | score_options.pointers({**inputs, **outputs}, "value_scale", "out", "lse", "lse_lo"),
        groups=g.batch * g.q_len * g.heads,
        threads=32,
    )
    return Plan("metal_vector", inputs, outputs, [attend, merge])


def _splits(g: FlashGeometry, groups: int) -> int:
    keys = min(getattr(g.problem, "split_length", None) or g.kv_len, g.kv_len)
    if asked := getattr(g.problem, "num_splits", None):
        return min(asked, math.ceil(keys / _THREADS))  # Any more would be empty.
    return min(math.ceil(_WANTED_GROUPS / groups), math.ceil(keys / _FEWEST_KEYS_PER_SPLIT))


def _shared_bytes(rows: int, query_quads: int) -> int:
    """See `Shared`. Metal wants a multiple of 16."""
    return 16 * (rows * query_quads + _THREADS + math.ceil((rows * _THREADS + _THREADS + rows) / 4))


def _items(inputs: Shapes, name: str) -> dict[str, Any]:
    if name not in inputs:
        return {"data": None, "indices": None, "stride": 0}
    items, *core = inputs[name].shape
    indices = Pointer(f"{name}_indices") if f"{name}_indices" in inputs else None
    return {"data": Pointer(name), "indices": indices, "stride": math.prod(core) if items > 1 else 0}
