"""The host's side of attention/sm90/rotary.cuh. With `query_pe` and `key_pe` among its inputs, a `head_dim` counts them too."""

import jax

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import tiles
from jaxattn._plan import TensorMap


def constants(g: FlashGeometry) -> Constants:
    heads, width = g.inputs["key_pe"].shape[-2:] if "key_pe" in g.inputs else (0, 0)
    return {"ROTARY_DIM": width, "SHARES_ROTARY_KEY": heads == 1}


def load_map(g: FlashGeometry, side: str, rows: int) -> TensorMap | None:
    """Of the rotary part of "query" or "key", if there is one."""
    return tiles.load_map(g, f"{side}_pe", rows) if "key_pe" in g.inputs else None


def store_map(g: FlashGeometry, side: str, rows: int) -> TensorMap | None:
    """Of its gradient."""
    return sm90.panel_map(f"d_{side}_pe", _gradient(g, side), rows) if "key_pe" in g.inputs else None


def gradients(g: FlashGeometry, parts: GqaSplit) -> dict[str, jax.ShapeDtypeStruct]:
    """The plan's extra outputs. Where dK is summed from parts, it comes with the rotary columns joined to it."""
    if "key_pe" not in g.inputs:
        return {}
    joined = jax.ShapeDtypeStruct((g.batch, g.kv_len, g.kv_heads, g.head_dim), g.dtype)
    of_keys = {"d_key": joined} if parts.are_kept else {"d_key_pe": _gradient(g, "key")}
    return {"d_query_pe": _gradient(g, "query"), **of_keys}


def _gradient(g: FlashGeometry, side: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*g.inputs[side].shape[:-1], g.inputs["key_pe"].shape[-1]), g.dtype)
