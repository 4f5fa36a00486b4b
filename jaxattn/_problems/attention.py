"""The problems of `dot_product_attention` and `attention_with_weights`."""

import dataclasses
from collections.abc import Hashable
from typing import ClassVar, Self

import numpy as np
from jax.extend.core import Jaxpr

from jaxattn._problems.base import Axes, Problem, Shapes, accumulator_dtype


@dataclasses.dataclass(frozen=True)
class Modifier:
    """A user's `score_mod` or `mask_mod`, traced on scalars.

    The jaxpr takes the arrays that the function captured, then the scalars. Those arrays travel as the operands named
    in `captured`.
    """

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    captured: tuple[str, ...]
    fingerprint: str
    """A digest of what the jaxpr computes, which is the same in every process."""
    objects: tuple[Hashable, ...] = dataclasses.field(repr=False)
    """The objects in the jaxpr that a digest cannot identify, such as callbacks."""


_ATTENTION_AXES: dict[str, Axes] = {
    "query": ("q_len", "heads", "head_dim"),
    "key": ("kv_len", "kv_heads", "head_dim"),
    "value": ("kv_len", "kv_heads", "value_dim"),
    "bias": ("heads", "q_len", "kv_len"),  # Each of the three axes may have size 1.
    "mask": ("heads", "q_len", "kv_len"),  # It is bool, and broadcasts like the bias.
    "block_mask": ("heads", "q_blocks", "kv_blocks"),  # Likewise.
    "scale": (),  # It is an operand only when traced, in the accumulator's dtype.
    "q_offset": (),  # It is an operand only when it is not a Python int, as int32.
    "window_sides": ("sides",),  # A traced window: two int32 within MAX_OFFSET of zero, which may be negative.
    "q_lengths": (),  # int32, clamped to 0 .. q_len.
    "kv_lengths": (),  # int32, clamped to 0 .. kv_len.
    "q_segments": ("q_len",),
    "kv_segments": ("kv_len",),  # It has the dtype of q_segments.
    "sinks": ("heads",),  # It has the accumulator's dtype.
    # Modifiers and dropout read these two, because a kernel's own indices would be wrong in a shard or under vmap.
    "batch_index": (),
    "head_index": ("heads",),
    # Modifiers and dropout see this int32 added to the positions of both queries and keys. Nothing else does.
    "kv_offset": (),
    "dropout_seed": ("seed",),  # Two uint32.
    "out": ("q_len", "heads", "value_dim"),
    "lse": ("heads", "q_len"),
    "lse_lo": ("heads", "q_len"),
    "max_logit": ("heads", "q_len"),  # Each row's largest visible score.
    "weights": ("heads", "q_len", "kv_len"),
}

MAX_OFFSET = 2**29
"""Offsets and window sides lie within this of zero, so that sums of them and of positions fit in int32."""
MAX_LENGTH = 2**30
"""A length that sets the queries' positions is clamped to this, so that they fit in int32 too."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores(Problem):
    """The options of every op that scores queries against keys."""

    independent_axes: ClassVar[Axes] = ("heads", "q_len")

    scale: float | None
    """The softmax scale, or None when it is an operand."""
    q_offset: int | None
    """The first query's position, or None when it is an operand."""
    window: tuple[int | None, int | None]
    """The sliding window: position `p` sees keys `p - left .. p + right`.

    None is unbounded, and causality is `right == 0`. With the operand `window_sides`, these are its upper limits.
    """

    def axes(self, name: str) -> Axes:
        return _ATTENTION_AXES[name]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Scores):
    """The problem of `dot_product_attention`.

    When scores are very large, `lse` loses the logarithm of the row's sum to rounding. So there is a third result,
    `lse_lo`, that holds what was lost: a probability is `exp((score - lse) - lse_lo)`. A back end may give zeros for it
    unless the call has a bias or a `score_mod`, or `is_merged`.
    """

    op = "dot_product_attention"
    differentiable_results = ("out", "lse")

    soft_cap: float | None = None
    block_size: tuple[int, int] | None = None
    """The queries and the keys that an entry of the operand `block_mask` stands for."""
    score_mod: Modifier | None = None
    mask_mod: Modifier | None = None
    dropout_rate: float = 0.0
    dropout_broadcast: bool = False
    deterministic_grad: bool = True
    is_merged: bool = False
    """Whether the results will be merged with those over other keys."""
    returns_max_logit: bool = False
    """Whether there is a last result, `max_logit`. Only the forward pass sees this flag."""

    @property
    def captured(self) -> tuple[str, ...]:
        return tuple(name for mod in (self.score_mod, self.mask_mod) if mod is not None for name in mod.captured)

    def axes(self, name: str) -> Axes:
        for modifier in (self.score_mod, self.mask_mod):
            if modifier is not None and name in modifier.captured:
                rank = modifier.jaxpr.invars[modifier.captured.index(name)].aval.ndim  # type: ignore[attr-defined]
                return tuple(f"{name}_{i}" for i in range(rank))
        return super().axes(name)

    def result_dtypes(self, operands: Shapes) -> dict[str, np.dtype]:
        dtype = np.dtype(operands["query"].dtype)
        per_row = ["lse", "lse_lo", *["max_logit"] * self.returns_max_logit]
        return {"out": dtype, **dict.fromkeys(per_row, accumulator_dtype(dtype))}

    def without_statistics(self) -> Self:
        return dataclasses.replace(self, returns_max_logit=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionWithWeights(Scores):
    """The problem of `attention_with_weights`."""

    op = "attention_with_weights"
    differentiable_results = ("out", "weights")

    def result_dtypes(self, operands: Shapes) -> dict[str, np.dtype]:
        return dict.fromkeys(("out", "weights"), np.dtype(operands["query"].dtype))
