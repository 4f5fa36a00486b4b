"""Plans the decoding ops, and `dot_product_attention` of a few queries, on kernels_metal/vector.metal."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends import xla
from jaxattn._backends.cuda import scoring
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.metal import entry_point, handler, options
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import MAX_LENGTH, Arrays, Call, Shapes
from jaxattn._problems.decode import CACHES, Decode

MOST_QUERIES = 4
"""Up to so many, `dot_product_attention` comes here: a flash tile would be mostly empty."""

_THREADS = 128
"""And keys in a step."""
_SHARED_BYTES = 32 << 10
# Enough threadgroups for several on each core of the largest GPUs, but not tiny ones. Neither has been tuned.
_WANTED_GROUPS, _FEWEST_KEYS_PER_SPLIT = 256, 512


def decode(call: Call, arrays: Arrays) -> Arrays:
    problem, batch = call.problem, call.batch_shape(arrays)
    assert isinstance(problem, Decode)
    q_len, heads, head_dim = arrays["query"].shape[-3:]
    kv_heads, value_dim = arrays.get("value", arrays["key"]).shape[-2:]
    capacity = problem.capacity(arrays)
    if 0 in (*batch, q_len, heads, head_dim, value_dim, capacity):
        return xla.run(call, arrays)

    inputs: Arrays = {}
    for name in call.inputs:
        x, core = arrays[name], arrays[name].shape[len(batch) :]
        if name in (*CACHES, *scoring.shared_operands(problem)):
            inputs |= scoring.fold_shared(name, x, batch)
        else:
            inputs[name] = jnp.broadcast_to(x, batch + core).reshape(math.prod(batch), *core)
    # On the CPU platform this arithmetic costs no launch.
    lengths = jnp.clip(inputs.pop("lengths", jnp.full(math.prod(batch), capacity, np.int32)), 0, MAX_LENGTH)
    inputs["q_offset"] = lengths - q_len
    lengths = jnp.minimum(lengths, capacity)
    if problem.split_length is not None:
        lengths = jnp.minimum(lengths, inputs["first_key"] + problem.split_length)
    inputs["kv_lengths"] = lengths

    dtype = np.dtype(inputs["query"].dtype)
    g = Geometry(problem, inputs, dtype, math.prod(batch), q_len, capacity, heads, kv_heads, head_dim, value_dim)
    outputs = handler.run(plan(g), inputs)
    outputs["lse"] = jnp.swapaxes(outputs["lse"], -1, -2)
    return {name: outputs[name].reshape(batch + outputs[name].shape[1:]) for name in call.outputs}


def plan(g: Geometry) -> Plan:
    inputs = g.inputs
    rotary_dim = inputs["query_pe"].shape[-1] if "query_pe" in inputs else 0
    query_quads = math.ceil(g.head_dim / 4) + math.ceil(rotary_dim / 4)
    all_rows = g.q_len * g.heads_per_kv
    rows = min(1 << (all_rows - 1).bit_length(), 16 if _shared_bytes(16, query_quads) <= _SHARED_BYTES else 8)
    groups = g.batch * g.kv_heads * math.ceil(all_rows / rows)
    splits = _splits(g, groups)

    out = g.problem.result_dtypes(inputs)["out"]
    per_split = (g.batch, g.q_len, g.heads, splits)
    outputs = g.results(always_with_rest=not isinstance(g.problem, Decode)) | {
        "out": jax.ShapeDtypeStruct(g.results()["out"].shape, out),
        "parts": jax.ShapeDtypeStruct((*per_split, g.value_dim), np.float32),
        "statistics": jax.ShapeDtypeStruct((*per_split, 2), np.float32),
    }
    constants = {"VALUE_DIM": g.value_dim, **options.constants(g.scoring)}
    params = {
        "scores": options.params(g.scoring),
        **options.pointers(outputs, "parts", "statistics"),
        "heads_per_kv": g.heads_per_kv,
        "splits": splits,
    }

    value = "value" if "value" in inputs else "key"
    types = {"Element": g.dtype, "Key": np.dtype(inputs["key"].dtype), "Value": np.dtype(inputs[value].dtype)}
    is_paged = "page_table" in inputs
    operands = {
        **options.pointers(inputs, "query", "query_pe", "page_table", "key_scale", "first_key"),
        **{"key": _items(inputs, "key"), "key_pe": _items(inputs, "key_pe"), "value": _items(inputs, value)},
        "kv_heads": g.kv_heads,
        "pages": inputs["key"].shape[1] if is_paged else 0,
        "page_size": inputs["key"].shape[2] if is_paged else 0,
        "table_size": inputs["page_table"].shape[1] if is_paged else 0,
    }
    attend = entry_point.launch(
        "vector",
        {**types, "HEAD_DIM": g.head_dim, "ROTARY_DIM": rotary_dim, "ROWS": rows, **constants},
        params | operands,
        groups=groups * splits,
        threads=_THREADS,
        shared_bytes=_shared_bytes(rows, query_quads),
    )
    merge = entry_point.launch(
        "vector_merge",
        {"Out": out, **constants},
        params | options.pointers({**inputs, **outputs}, "value_scale", "out", "lse", "lse_rest"),
        groups=g.batch * g.q_len * g.heads,
        threads=32,
    )
    return Plan("metal_vector", inputs, outputs, [attend, merge])


def _splits(g: Geometry, groups: int) -> int:
    keys = min(getattr(g.problem, "split_length", None) or g.kv_len, g.kv_len)
    if asked := getattr(g.problem, "num_splits", None):
        return min(asked, math.ceil(keys / _THREADS))  # Any more would be empty.
    return min(math.ceil(_WANTED_GROUPS / groups), math.ceil(keys / _FEWEST_KEYS_PER_SPLIT))


def _shared_bytes(rows: int, query_quads: int) -> int:
    """See `Shared`. Metal wants a multiple of 16."""
    return 16 * (rows * query_quads + _THREADS + math.ceil((rows * _THREADS + _THREADS + rows) / 4))


def _items(inputs: Shapes, name: str) -> dict[str, Any]:
    if name not in inputs:
        return {"data": None, "numbers": None, "stride": 0}
    items, *core = inputs[name].shape
    numbers = Pointer(f"{name}_items") if f"{name}_items" in inputs else None
    return {"data": Pointer(name), "numbers": numbers, "stride": math.prod(core) if items > 1 else 0}
