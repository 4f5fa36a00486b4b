"""The problems of `mla_attention` and `sparse_mla_attention`."""

import dataclasses

import numpy as np

from jaxattn._problems.attention import Attention, Scores
from jaxattn._problems.base import Axes, Shapes, accumulator_dtype


def _rotary_axes(name: str, shares_rotary_key: bool) -> Axes | None:
    return {
        "query_pe": ("q_len", "heads", "rotary_dim"),
        "key_pe": ("kv_len", "shared_head" if shares_rotary_key else "kv_heads", "rotary_dim"),
    }.get(name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlaAttention(Attention):
    """The problem of `mla_attention`: attention whose head dim continues in `query_pe` and `key_pe`."""

    op = "mla_attention"

    shares_rotary_key: bool
    """Whether `key_pe` has one head, however many the key has."""

    def axes(self, name: str) -> Axes:
        return _rotary_axes(name, self.shares_rotary_key) or super().axes(name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseMla(Scores):
    """The problem of `sparse_mla_attention`.

    Its `indices` are int32 and may hold anything. Its window is causal or unbounded.
    """

    op = "sparse_mla_attention"
    differentiable_results = ("out", "lse")
    xla_can_partition = False

    shares_rotary_key: bool
    key_is_value: bool
    """Whether the key serves as the value too, in which case there is no operand `value`."""

    @property
    def is_causal(self) -> bool:
        return self.window[1] is not None

    def axes(self, name: str) -> Axes:
        own = {
            "indices": ("q_len", "kv_heads", "topk"),
            "out": ("q_len", "heads", "head_dim" if self.key_is_value else "value_dim"),
            "lse": ("q_len", "heads"),
        }
        return own.get(name) or _rotary_axes(name, self.shares_rotary_key) or super().axes(name)

    def result_dtypes(self, operands: Shapes) -> dict[str, np.dtype]:
        dtype = np.dtype(operands["query"].dtype)
        return {"out": dtype, "lse": accumulator_dtype(dtype)}
