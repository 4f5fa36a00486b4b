"""The types of the public functions' keyword arguments.

A function with `return_residual` has overloads, which take its other keywords as `**options` of a type from here
so as not to repeat them. tests/integration/test_types.py checks that each type agrees with the real signature.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, Required, TypedDict

import jax
from jax.typing import ArrayLike

from jaxattn._problems import Implementation

WindowSize = int | Sequence[int | None]
"""Both sides of a sliding window, or the pair `(left, right)`."""
TracedWindowSize = int | jax.Array | Sequence[int | jax.Array | None]
"""A `WindowSize` whose sides may be traced."""
SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike]
"""The ids of both queries and keys, or a pair with the ids of each."""
ScoreMod = Callable[..., ArrayLike]
"""A function `(score, batch, head, q_pos, kv_pos) -> score` of scalars."""
MaskMod = Callable[..., ArrayLike]
"""A function `(batch, head, q_pos, kv_pos) -> bool` of scalars."""

# ---------------------------------------------------------------- groups that several functions share


class _Common(TypedDict, total=False):
    precision: jax.lax.PrecisionLike
    implementation: Implementation | None


class _Serving(_Common, total=False):
    scale: ArrayLike | None
    is_causal: bool
    local_window_size: WindowSize | None
    soft_cap: float | None
    sinks: ArrayLike | None
    score_mod: ScoreMod | None
    key_scale: ArrayLike | None
    value_scale: ArrayLike | None
    num_splits: int | None


class _SequenceOptions(_Common, total=False):
    soft_cap: float | jax.Array | None
    sinks: ArrayLike | None
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    segment_ids: SegmentIds | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    deterministic_grad: bool


class _Training(_SequenceOptions, total=False):
    local_window_size: TracedWindowSize | None
    block_mask: ArrayLike | None
    block_size: int | tuple[int, int]


class _ScaleAndPositions(TypedDict, total=False):
    scale: ArrayLike | None
    is_causal: bool | jax.Array
    q_offset: ArrayLike | Literal["end"]


class _DenseMasks(TypedDict, total=False):
    bias: ArrayLike | None
    mask: ArrayLike | None


class DropoutOptions(TypedDict, total=False):
    dropout_rate: float
    dropout_rng: ArrayLike | None


# ---------------------------------------------------------------- each function's keywords


class AttentionOptions(_Training, _ScaleAndPositions, DropoutOptions, total=False):
    """The keywords of `dot_product_attention`."""

    dropout_broadcast: bool


class DecodeOptions(_Serving, _DenseMasks, total=False):
    """The keywords of `decode_attention`."""

    page_table: ArrayLike | None
    query_seq_lengths: ArrayLike | None


class RaggedOptions(_Serving, total=False):
    """The keywords of `ragged_paged_attention`."""

    tree_mask: ArrayLike | None


class SparseMlaOptions(_Common, total=False):
    """The keywords of `sparse_mla_attention`."""

    scale: Required[ArrayLike]
    is_causal: bool
    q_offset: ArrayLike | Literal["end"] | None


class MlaExtraOptions(_Training, _DenseMasks, DropoutOptions, total=False):
    """The arguments of `dot_product_attention` that `mla_attention` takes as `**options`."""

    dropout_broadcast: bool


class MlaOptions(MlaExtraOptions, total=False):
    """All the keywords of `mla_attention`."""

    scale: Required[ArrayLike]
    is_causal: bool | jax.Array
    q_offset: ArrayLike | Literal["end"] | None


class MlaDecodeOptions(_Common, total=False):
    """The keywords of `mla_decode`."""

    scale: Required[ArrayLike]
    page_table: ArrayLike | None
    query_seq_lengths: ArrayLike | None
    indices: ArrayLike | None
    latent_scale: ArrayLike | None
    sinks: ArrayLike | None
    output_scale: ArrayLike
    num_splits: int | None


class RingOptions(_SequenceOptions, DropoutOptions, total=False):
    """The keywords of `ring_attention`."""

    axis_name: Required[Hashable]
    layout: Literal["contiguous", "zigzag"]
    scale: ArrayLike | None
    is_causal: bool
    local_window_size: WindowSize | None
    dropout_broadcast: bool


class FlaxOptions(_Training, _ScaleAndPositions, _DenseMasks):
    """The arguments of `dot_product_attention` that `flax.attention_fn` takes."""


class EquinoxOptions(_Training, _ScaleAndPositions, total=False):
    """The arguments of `dot_product_attention` that a call of `equinox.MultiheadAttention` takes as `**options`."""

    bias: ArrayLike | None
    dropout_broadcast: bool
