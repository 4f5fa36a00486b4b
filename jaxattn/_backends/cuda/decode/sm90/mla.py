"""Plans decode/sm90/mla.cu, for `mla_decode` and `mla_decode_partials`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.sm90_large_head.roles import BLOCK, THREADS, Roles
from jaxattn._backends.cuda.decode import geometry
from jaxattn._backends.cuda.decode.geometry import DecodeGeometry
from jaxattn._backends.cuda.decode.split_kv_scheduler import SplitKvScheduler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, TensorMap
from jaxattn._problems import Arrays, Call, Shapes
from jaxattn._problems.decode import CACHES

KERNEL = EntryPoint("decode/sm90/mla.cu")
_LATENT_DIM, _ROTARY_DIM = 512, 64
_MAX_TOKENS = 2**31 - 1 - 2 * BLOCK  # TMA's coordinates are int32.
_SCALES_PER_TOKEN = (1, 2, 4, 8)
_MIN_BOX_ROWS = 8
"""Tokens that lie in shorter runs than this are gathered."""


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if reason := geometry.limits(call, shapes, target):
        return reason
    latent, rotary = (shapes[name].shape[-1] if name in shapes else 0 for name in ("key", "key_pe"))
    if (latent, rotary) != (_LATENT_DIM, _ROTARY_DIM):
        return (
            f"the Hopper kernel takes {_LATENT_DIM} latent and {_ROTARY_DIM} rotary columns, not {latent} and {rotary}"
        )
    if (tokens := max(math.prod(shapes[name].shape[:-1]) for name in CACHES if name in shapes)) > _MAX_TOKENS:
        return f"the Hopper kernel takes caches of up to {_MAX_TOKENS} tokens, not {tokens}"
    if "latent_scale" in shapes and (scales := shapes["latent_scale"].shape[-1]) not in _SCALES_PER_TOKEN:
        return f"the Hopper kernel takes 1, 2, 4 or 8 scales for each token, not {scales}"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return geometry.run(call, arrays, target.cuda_gpu, _plan)


def _plan(g: DecodeGeometry, gpu: Gpu) -> Plan:
    row_tiles, box_rows = math.ceil(g.rows / BLOCK), _box_rows(g)
    latent_dtype = np.dtype(g.inputs["key"].dtype)
    gathers = latent_dtype != g.dtype or box_rows < _MIN_BOX_ROWS
    scheduler = SplitKvScheduler.choose(
        g, block_kv=BLOCK, ctas_per_group=row_tiles, sm_count=gpu.sm_count, two_ctas_fit=False
    )
    out_dtype = g.problem.result_dtypes(g.inputs)["out"]
    scheduler = dataclasses.replace(scheduler, float16_partials=out_dtype == jnp.bfloat16)
    constants = {
        "Element": g.dtype,
        "HEAD_DIM": _LATENT_DIM + _ROTARY_DIM,
        "IS_PAGED": g.problem.is_paged,
        "Latent": geometry.cache_type("Latent", latent_dtype),
        "SCALES_PER_TOKEN": g.scales_per_token,
        "GATHERS_KEYS": gathers,
        "BOX_ROWS": BLOCK if gathers else box_rows,
        **Roles.of(_LATENT_DIM + _ROTARY_DIM, _LATENT_DIM, gpu).constants(),
        **g.options.constants(),
        "HAS_SINKS": False,  # decode/epilogue.cuh applies them.
        **scheduler.constants(),
    }
    out_is_16_bit, has_float16_partials = out_dtype == g.dtype, scheduler.float16_partials and scheduler.slots > 0
    partial_shape = (scheduler.slots, _LATENT_DIM)
    params = {
        **{f"{name}_map": _row_map(g, name, g.inputs[name].shape, BLOCK) for name in ("query", "query_pe")},
        **{f"{name}_map": None if gathers else _cache_map(g, name, box_rows) for name in ("key", "key_pe")},
        "out_map": _row_map(g, "out", (g.batch, _LATENT_DIM), sm90.WARP_ROWS) if out_is_16_bit else None,
        "partial_map": _row_map(g, "partial_out", partial_shape, sm90.WARP_ROWS) if has_float16_partials else None,
        **{name: g.batched_array(name) for name in ("query", "query_pe")},
        "cache": g.kv_cache(),
        **scheduler.params(),
        "scores": g.options.params(),
        "row_tiles": row_tiles,
        "tokens": math.prod(g.inputs["key"].shape[1:-1]),
    }
    launch = KERNEL.launch(constants, params, blocks=scheduler.ctas, threads=THREADS, shared_bytes=gpu.shared_bytes)
    return scheduler.plan(launch, gpu)


def _box_rows(g: DecodeGeometry) -> int:
    """Returns the most tokens that are sure to be contiguous in the cache, wherever a block starts."""
    if not g.problem.is_paged:
        return BLOCK
    return math.gcd(BLOCK, g.inputs["key"].shape[2], g.problem.split_length or 0)


def _row_map(g: DecodeGeometry, name: str, shape: tuple[int, ...], rows: int) -> TensorMap:
    """Returns a tensor map over an array in which each sequence or slot has a row for every query and head."""
    return sm90.panel_map(name, jax.ShapeDtypeStruct((shape[0], g.rows, 1, shape[-1]), g.dtype), rows)


def _cache_map(g: DecodeGeometry, name: str, box_rows: int) -> TensorMap:
    *tokens, head_dim = g.inputs[name].shape
    rows = jax.ShapeDtypeStruct((1, math.prod(tokens), 1, head_dim), g.dtype)
    return sm90.panel_map(name, rows, box_rows, stops_at_length=True)
