"""An attention call's sizes as kernels see them: after `batch.fold`, with one batch axis."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.score_options import ScoreOptions
from jaxattn._plan import Pointer
from jaxattn._problems import Attention, Scores, Shapes
from jaxattn._problems.decode import Decode


@dataclasses.dataclass(frozen=True, kw_only=True)
class Geometry:
    """The sizes that every attention op has. An op's planners extend it with what only they need."""

    problem: Scores
    inputs: Shapes
    dtype: np.dtype
    """The queries' dtype."""
    batch: int
    q_len: int
    kv_len: int
    """The keys of one sequence; in decoding, the KV cache's capacity."""
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    """The columns of MLA's `query_pe` and `key_pe`, or 0."""
    value_dim: int

    @classmethod
    def of(cls, problem: Scores, inputs: Shapes, **fields: Any) -> Self:
        """Reads the sizes from the inputs. `fields` gives any others, and `batch` if the query may be broadcast."""
        query, value = inputs["query"], inputs.get("value", inputs["key"])
        sizes = {
            "batch": query.shape[0],
            **dict(zip(("q_len", "heads", "head_dim"), query.shape[-3:], strict=True)),
            **dict(zip(("kv_heads", "value_dim"), value.shape[-2:], strict=True)),
            "kv_len": problem.capacity(inputs) if isinstance(problem, Decode) else value.shape[-3],
            "rotary_dim": inputs["key_pe"].shape[-1] if "key_pe" in inputs else 0,
        }
        return cls(problem=problem, inputs=inputs, dtype=np.dtype(query.dtype), **(sizes | fields))

    @property
    def heads_per_kv(self) -> int:
        """The size of a GQA group."""
        return self.heads // self.kv_heads

    @property
    def key_is_value(self) -> bool:
        """Whether the keys also serve as the values, as in MLA's latent cache."""
        return "value" not in self.inputs

    @property
    def is_true_float32(self) -> bool:
        """Whether matmuls must keep all of float32's bits, where they would otherwise use TF32."""
        return self.dtype == np.float32 and self.problem.precision == jax.lax.Precision.HIGHEST

    def optional(self, name: str) -> Pointer | None:
        """A pointer to an input, or null if the call lacks it."""
        return Pointer(name) if name in self.inputs else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlashGeometry(Geometry):
    """A call of a flash-attention kernel, on CUDA or Metal.

    The buffers are `query`, `out` and their cotangents [batch, q_len, heads, head_dim]; `key`, `value` and theirs
    [batch, kv_len, kv_heads, head_dim]; `lse` and `d_lse` [batch, heads, q_len]; and the operands of `options`.
    """

    problem: Attention

    @property
    def options(self) -> ScoreOptions:
        return ScoreOptions(self.problem, self.inputs, self.q_len, self.kv_len, self.heads, has_repair_flag=True)

    @property
    def is_causal_or_windowed(self) -> bool:
        """Whether causality or a sliding window makes queries differ in the keys that they see."""
        return self.problem.window != (None, None)

    @property
    def tile_work_varies(self) -> bool:
        """Whether some tiles may have more work than others."""
        return self.is_causal_or_windowed or self.options.has_lengths or self.options.has_prepass

    def constants(self) -> Constants:
        """The constants that every flash kernel takes."""
        head_dims = {"HEAD_DIM": self.head_dim, "VALUE_DIM": self.value_dim}
        return {"Element": self.dtype, **head_dims, **self.options.constants()}

    def mask_params(self) -> dict[str, Any]:
        return self.options.mask_params()

    def results(self, always_with_lse_lo: bool = False) -> dict[str, jax.ShapeDtypeStruct]:
        """The forward pass's outputs. `lse_lo` is the rounding error of the log-sum-exp."""
        out = jax.ShapeDtypeStruct((self.batch, self.q_len, self.heads, self.value_dim), self.dtype)
        has_lse_lo = always_with_lse_lo or self.options.writes_lse_lo
        per_row = ["lse", *["lse_lo"] * has_lse_lo, *["max_logit"] * self.problem.returns_max_logit]
        return {"out": out, **dict.fromkeys(per_row, self._per_row())}

    def gradients(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The backward pass's outputs. `deltas` is `d_out·out - d_lse` of each query, and 0 for padding."""
        operands = ("query", "key", "value")
        gradients = {f"d_{name}": jax.ShapeDtypeStruct(self.inputs[name].shape, self.dtype) for name in operands}
        return gradients | ({"deltas": self._per_row()} if self.outputs_deltas else {})

    @property
    def outputs_deltas(self) -> bool:
        """Whether the backward pass must output `deltas`, which the gradients of sinks, a bias and a scale need."""
        return not {"sinks", "bias", "scale"}.isdisjoint(self.inputs)

    def _per_row(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.heads, self.q_len), np.float32)
