"""A flash-attention call as the kernels of both families see it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxattn._backends.cuda import scoring
from jaxattn._backends.cuda.entry_point import Constants
from jaxattn._plan import Pointer
from jaxattn._problems import Attention, Shapes


@dataclasses.dataclass(frozen=True)
class Geometry:
    """One batch axis, and aligned widths.

    The buffers are `query`, `out` and their cotangents [batch, q_len, heads, width]; `key`, `value` and theirs
    [batch, kv_len, kv_heads, width]; `lse` and `d_lse` [batch, heads, q_len]; and the options of `scoring`.
    """

    problem: Attention
    inputs: Shapes
    dtype: np.dtype
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int

    @classmethod
    def of(cls, problem: Attention, inputs: Shapes) -> "Geometry":
        batch, q_len, heads, head_dim = inputs["query"].shape
        _, kv_len, kv_heads, value_dim = inputs["value"].shape
        dtype = np.dtype(inputs["query"].dtype)
        return cls(problem, inputs, dtype, batch, q_len, kv_len, heads, kv_heads, head_dim, value_dim)

    @property
    def heads_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def is_true_float32(self) -> bool:
        return self.dtype == np.float32 and self.problem.precision == jax.lax.Precision.HIGHEST

    @property
    def scoring(self) -> scoring.Scoring:
        return scoring.Scoring(self.problem, self.inputs, self.q_len, self.kv_len, self.heads, is_repaired=True)

    @property
    def has_edges(self) -> bool:
        """Whether a window or causality makes rows differ in the keys that they see."""
        return self.problem.window != (None, None)

    @property
    def tiles_differ(self) -> bool:
        """Whether some tiles may have more work than others."""
        return self.has_edges or self.scoring.has_lengths or self.scoring.has_pattern

    def constants(self) -> Constants:
        """Those that every flash kernel takes."""
        widths = {"HEAD_DIM": self.head_dim, "VALUE_DIM": self.value_dim}
        return {"Element": self.dtype, **widths, **self.scoring.constants()}

    def mask_params(self) -> dict[str, Any]:
        return self.scoring.mask_params()

    def optional(self, name: str) -> Pointer | None:
        return Pointer(name) if name in self.inputs else None

    def results(self, always_with_rest: bool = False) -> dict[str, jax.ShapeDtypeStruct]:
        out = jax.ShapeDtypeStruct((self.batch, self.q_len, self.heads, self.value_dim), self.dtype)
        has_rest = always_with_rest or self.scoring.writes_lse_rest
        return {"out": out, "lse": self._per_row()} | ({"lse_rest": self._per_row()} if has_rest else {})

    def gradients(self) -> dict[str, jax.ShapeDtypeStruct]:
        """With `deltas`, where other gradients may need them: `d_out·out - d_lse` of each query, and 0 for padding."""
        operands = ("query", "key", "value")
        gradients = {f"d_{name}": jax.ShapeDtypeStruct(self.inputs[name].shape, self.dtype) for name in operands}
        return gradients | ({"deltas": self._per_row()} if self.gives_deltas else {})

    @property
    def gives_deltas(self) -> bool:
        return not {"sinks", "bias", "scale"}.isdisjoint(self.inputs)

    def _per_row(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.heads, self.q_len), np.float32)
