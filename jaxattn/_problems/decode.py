"""The problems of `decode_attention`, `ragged_paged_attention`, `mla_decode` and `mla_decode_partials`."""

import dataclasses

import numpy as np

from jaxattn._problems.attention import Attention
from jaxattn._problems.base import Axes, Shapes, accumulator_dtype

CACHES = ("key", "key_pe", "latent_scale", "value")
"""The operands that are KV caches.

Without a `value`, the key is the value too, unless `Decode.is_fused`. A pool of pages has batch axes like any operand,
mostly of size 1.
"""

_AXES: dict[str, Axes] = {
    "query_pe": ("q_len", "heads", "rotary_dim"),
    "key_pe": ("kv_len", "kv_heads", "rotary_dim"),
    "latent_scale": ("kv_len", "kv_heads", "scales"),  # All tokens may share one. It has the accumulator's dtype.
    # These three are int32 and may hold anything. Clamping them ahead of a kernel would take a launch of its own.
    "lengths": (),
    "q_lengths": (),
    "page_table": ("table",),
    "key_scale": ("kv_heads",),  # Both scales have the accumulator's dtype.
    "value_scale": ("kv_heads",),
    "first_key": (),  # int32; see `Decode.split_length`.
    "lse": ("q_len", "heads"),
}
_RAGGED_AXES: dict[str, Axes] = {
    "lengths": ("sequences",),
    "page_table": ("sequences", "table"),
    "cu_q_lens": ("offsets",),  # int32, and may hold anything; see `_backends/common/ragged_rows.py`.
    "tree_mask": ("q_len", "drafts"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode(Attention):
    """The problem of `decode_attention`.

    Query `i` has position `lengths - q_lengths + i`, even if that lies past the cache's capacity or `q_lengths`, whose
    default is `q_len`, exceeds that.
    """

    op = "decode_attention"
    independent_axes = ("heads",)

    q_offset: int | None = None
    is_paged: bool
    is_fused: bool = False
    """Whether each row of the `key` holds a head's key and then its value, so that it is twice as wide as a query."""
    num_splits: int | None = None
    """The number of KV splits for each sequence. None lets the split-KV scheduler balance the whole batch."""
    split_length: int | None = None
    """If this is given, a sequence sees only this many keys, from its `first_key` on."""

    def axes(self, name: str) -> Axes:
        axes = _AXES[name] if name in _AXES else super().axes(name)
        if self.is_fused and name in ("key", "out"):
            axes = (*axes[:-1], "key_and_value" if name == "key" else "head_dim")
        return ("pages", "page_size", *axes[1:]) if self.is_paged and name in CACHES else axes

    def result_dtypes(self, operands: Shapes) -> dict[str, np.dtype]:
        dtype = np.dtype(operands["query"].dtype)
        return {"out": dtype, "lse": accumulator_dtype(dtype)}

    def capacity(self, operands: Shapes) -> int:
        """Returns the most keys that the cache can hold for one sequence."""
        rows = operands["key"].shape[-3]
        if not self.is_paged:
            return rows
        return operands["page_table"].shape[-1] * rows if operands["key"].shape[-4] != 0 else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedDecode(Decode):
    """The problem of `ragged_paged_attention`. `q_len` counts the rows of all sequences, which are no batch axis."""

    op = "ragged_paged_attention"

    def axes(self, name: str) -> Axes:
        return _RAGGED_AXES[name] if name in _RAGGED_AXES else super().axes(name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlaDecode(Decode):
    """The problem of `mla_decode`. The latent is the `key`, with one head, and `output_scale` is the `value_scale`."""

    op = "mla_decode"

    def axes(self, name: str) -> Axes:
        return ("q_len", "heads", "head_dim") if name == "out" else super().axes(name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlaDecodePartials(MlaDecode):
    """The problem of `mla_decode_partials`. The splits are a batch axis, along which only `first_key` varies."""

    op = "mla_decode_partials"

    def result_dtypes(self, operands: Shapes) -> dict[str, np.dtype]:
        return dict.fromkeys(("out", "lse"), accumulator_dtype(operands["query"].dtype))
