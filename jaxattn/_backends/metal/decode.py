"""Plans split-KV attention (flash-decoding), for the decoding ops and for `dot_product_attention` of a few queries."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common import batch, flash
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.score_options import broadcast_operands
from jaxattn._backends.common.target import Target
from jaxattn._backends.metal import limits, score_options
from jaxattn._backends.metal.runtime import entry_point, handler
from jaxattn._plan import Plan
from jaxattn._problems import MAX_LENGTH, Arrays, Call, Shapes
from jaxattn._problems.decode import CACHES, Decode

KERNEL = "decode/split_kv"

_MAX_QUERIES = 4
"""`dot_product_attention` uses this kernel for up to this many queries, which would leave a flash tile mostly empty."""

_THREADS = 128
"""The threads in a threadgroup, which is also the number of keys in a block."""
_SHARED_BYTES = 32 << 10
# The keys are split until each core of the largest GPUs has several threadgroups, as long as no split becomes tiny.
# Neither number has been tuned.
_TARGET_THREADGROUPS, _MIN_KEYS_PER_SPLIT = 256, 512


def few_queries_limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if shapes["query"].shape[-3] > _MAX_QUERIES:
        return f"the flash kernel is faster with more than {_MAX_QUERIES} queries"
    return limits.decline(call, shapes, target)


def run_few_queries(call: Call, arrays: Arrays) -> Arrays:
    return flash.run_folded(call, arrays, lambda g, inputs: handler.run(plan(g), inputs))


def run(call: Call, arrays: Arrays) -> Arrays:
    """Runs a decoding op. The kernel takes the KV cache's lengths as query offsets and key lengths."""
    problem = call.problem
    assert isinstance(problem, Decode)
    inputs = batch.fold(call, arrays, broadcast=(*CACHES, *broadcast_operands(problem)))
    (batch_size, q_len, *_), capacity = inputs["query"].shape, problem.capacity(arrays)
    # On the CPU platform this arithmetic costs no launch.
    lengths = jnp.clip(inputs.pop("lengths", jnp.full(batch_size, capacity, np.int32)), 0, MAX_LENGTH)
    inputs["q_offset"] = lengths - jnp.clip(inputs.get("q_lengths", q_len), 0, MAX_LENGTH)
    if "q_lengths" in inputs:
        inputs["q_lengths"] = jnp.clip(inputs["q_lengths"], 0, q_len)
    lengths = jnp.minimum(lengths, capacity)
    if problem.split_length is not None:
        lengths = jnp.minimum(lengths, inputs["first_key"] + problem.split_length)
    inputs["kv_lengths"] = lengths

    outputs = handler.run(plan(FlashGeometry.of(problem, inputs)), inputs)
    return batch.unfold(call, arrays, outputs | {"lse": jnp.swapaxes(outputs["lse"], -1, -2)})


def plan(g: FlashGeometry) -> Plan:
    inputs = g.inputs
    rotary_dim = inputs["query_pe"].shape[-1] if "query_pe" in inputs else 0
    query_vecs = math.ceil(g.head_dim / 4) + math.ceil(rotary_dim / 4)
    all_rows = g.q_len * g.heads_per_kv
    rows = min(1 << (all_rows - 1).bit_length(), 16 if _shared_bytes(16, query_vecs) <= _SHARED_BYTES else 8)
    work_tiles = g.batch * g.kv_heads * math.ceil(all_rows / rows)
    splits = _splits(g, work_tiles)

    out_dtype = g.problem.result_dtypes(inputs)["out"]
    per_split = (g.batch, g.q_len, g.heads, splits)
    outputs = g.results(always_with_lse_lo=not isinstance(g.problem, Decode)) | {
        "out": jax.ShapeDtypeStruct(g.results()["out"].shape, out_dtype),
        "partial_out": jax.ShapeDtypeStruct((*per_split, g.value_dim), np.float32),
        "partial_stats": jax.ShapeDtypeStruct((*per_split, 2), np.float32),
    }
    constants = {"VALUE_DIM": g.value_dim, **score_options.constants(g.options)}
    params = {
        "scores": score_options.params(g.options),
        **score_options.pointers(outputs, "partial_out", "partial_stats"),
        "heads_per_kv": g.heads_per_kv,
        "splits": splits,
    }

    value = "value" if "value" in inputs else "key"
    types = {"Element": g.dtype, "Key": np.dtype(inputs["key"].dtype), "Value": np.dtype(inputs[value].dtype)}
    is_paged = "page_table" in inputs
    operands = {
        **score_options.pointers(inputs, "query", "query_pe", "page_table", "key_scale", "first_key"),
        "key": g.options.batched_array("key"),
        "key_pe": g.options.batched_array("key_pe"),
        "value": g.options.batched_array(value),
        "kv_heads": g.kv_heads,
        "pages": inputs["key"].shape[1] if is_paged else 0,
        "page_size": inputs["key"].shape[2] if is_paged else 0,
        "table_size": inputs["page_table"].shape[1] if is_paged else 0,
    }
    split_kv = entry_point.launch(
        KERNEL,
        {**types, "HEAD_DIM": g.head_dim, "ROTARY_DIM": rotary_dim, "ROWS": rows, **constants},
        params | operands,
        threadgroups=work_tiles * splits,
        threads=_THREADS,
        shared_bytes=_shared_bytes(rows, query_vecs),
    )
    combine = entry_point.launch(
        "decode/combine",
        {"Out": out_dtype, **constants},
        params | score_options.pointers({**inputs, **outputs}, "value_scale", "out", "lse", "lse_lo"),
        threadgroups=g.batch * g.q_len * g.heads,
        threads=32,
    )
    work = rows * math.ceil(g.kv_len / splits) * (4 * query_vecs + g.value_dim + score_options.SCORE_WORK)
    return Plan("metal_vector", inputs, outputs, [*entry_point.in_parts(split_kv, work), combine])


def _splits(g: FlashGeometry, work_tiles: int) -> int:
    """How many splits the keys get, if each split takes `work_tiles` threadgroups."""
    keys = min(getattr(g.problem, "split_length", None) or g.kv_len, g.kv_len)
    if asked := getattr(g.problem, "num_splits", None):
        return min(asked, math.ceil(keys / _THREADS))  # Any more would be empty.
    return min(math.ceil(_TARGET_THREADGROUPS / work_tiles), math.ceil(keys / _MIN_KEYS_PER_SPLIT))


def _shared_bytes(rows: int, query_vecs: int) -> int:
    """The size of the kernel's `SharedMemory`, rounded up to the multiple of 16 that Metal requires."""
    return 16 * (rows * query_vecs + _THREADS + math.ceil((rows * _THREADS + _THREADS + rows) / 4))
