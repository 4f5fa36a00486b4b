"""The host's side of attention/sm90/rotary.cuh.

If `query_pe` and `key_pe` are among a geometry's inputs, its `head_dim` counts their columns too.
"""

import jax

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import tiles
from jaxattn._plan import TensorMap


def constants(g: FlashGeometry) -> Constants:
    heads, rotary_dim = g.inputs["key_pe"].shape[-2:] if "key_pe" in g.inputs else (0, 0)
    return {"ROTARY_DIM": rotary_dim, "SHARES_ROTARY_KEY": heads == 1}


def load_map(g: FlashGeometry, side: str, rows: int) -> TensorMap | None:
    """The tensor map that loads the rotary columns of "query" or "key", if there are any."""
    return tiles.load_map(g, f"{side}_pe", rows) if "key_pe" in g.inputs else None


def store_map(g: FlashGeometry, side: str, rows: int) -> TensorMap | None:
    """The tensor map that stores the gradient of the rotary columns of "query" or "key", if there are any."""
    return sm90.panel_map(f"d_{side}_pe", _gradient(g, side), rows) if "key_pe" in g.inputs else None


def gradients(g: FlashGeometry, split: GqaSplit) -> dict[str, jax.ShapeDtypeStruct]:
    """The plan's extra outputs. Where dK is summed over GQA splits, it includes the rotary columns."""
    if "key_pe" not in g.inputs:
        return {}
    joined = jax.ShapeDtypeStruct((g.batch, g.kv_len, g.kv_heads, g.head_dim), g.dtype)
    key_gradients = {"d_key": joined} if split.has_partials else {"d_key_pe": _gradient(g, "key")}
    return {"d_query_pe": _gradient(g, "query"), **key_gradients}


def _gradient(g: FlashGeometry, side: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*g.inputs[side].shape[:-1], g.inputs["key_pe"].shape[-1]), g.dtype)
