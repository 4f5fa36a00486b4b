"""A decoding call as its kernels see it: one batch axis, along which the KV cache is never copied."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxattn._backends.common import batch, score_options
from jaxattn._backends.common.constants import Constants, type_alias
from jaxattn._backends.common.geometry import Geometry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.runtime import handler
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Arrays, Call, Scores, Shapes
from jaxattn._problems.decode import Decode

# Any sequences may share any operand but those listed here. attention/scores.cuh indexes these by sequence.
_PER_SEQUENCE = ("scale", "batch_index", "head_index")
# The scheduler takes either one of each for the whole batch, or one for each sequence.
_SHARED_OR_PER_SEQUENCE = ("lengths", "q_lengths", "q_offset", "first_key")
MAX_ROWS = 2**30


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeGeometry(Geometry):
    """The inputs have the problem's axes after one batch axis, folded as by `batch.fold`."""

    problem: Decode

    @classmethod
    def of(cls, problem: Scores, inputs: Shapes, **fields: Any) -> Self:
        return super().of(problem, inputs, value_dim=inputs.get("value", inputs["query"]).shape[-1], **fields)

    @property
    def key_is_value(self) -> bool:
        return super().key_is_value and not self.problem.is_fused

    @property
    def rows(self) -> int:
        """The number of rows in one sequence's output: one for each query and head."""
        return self.q_len * self.heads

    @property
    def rows_per_kv(self) -> int:
        return self.q_len * self.heads_per_kv

    @property
    def has_equal_lengths(self) -> bool:
        """Whether all sequences see the same range of keys."""
        return all(self.inputs[name].shape[0] == 1 for name in _SHARED_OR_PER_SEQUENCE if name in self.inputs)

    @property
    def key_dtype(self) -> np.dtype:
        """The dtype in which the keys reach the GEMMs. A latent that has scales is dequantised as it is loaded."""
        return self.dtype if self.scales_per_token else np.dtype(self.inputs["key"].dtype)

    @property
    def value_dtype(self) -> np.dtype:
        return np.dtype(self.inputs["value"].dtype) if "value" in self.inputs else self.key_dtype

    @property
    def scales_per_token(self) -> int:
        return self.inputs["latent_scale"].shape[-1] if "latent_scale" in self.inputs else 0

    @property
    def token_bytes(self) -> int:
        """The size of one token in the KV cache."""
        value = 0 if self.key_is_value else self.value_dim * self.value_dtype.itemsize
        return self.kv_heads * ((self.head_dim + self.rotary_dim) * self.key_dtype.itemsize + value)

    @property
    def options(self) -> score_options.ScoreOptions:
        return score_options.ScoreOptions(self.problem, self.inputs, self.q_len, self.kv_len, self.heads)

    def constants(self) -> Constants:
        """Returns the constants that describe the queries, the caches and the score options."""
        return {
            "Element": self.dtype,
            "Key": cache_type("Key", self.key_dtype),
            "Value": cache_type("Value", self.value_dtype),
            "HEAD_DIM": self.head_dim,
            "IS_PAGED": self.problem.is_paged,
            "SCALES_PER_TOKEN": self.scales_per_token,
            "IS_FUSED": self.problem.is_fused,
            **self.options.constants(),
            "HAS_SINKS": False,  # decode/epilogue.cuh applies the sinks, once for all of a row's splits.
        }

    def batched_array(self, name: str) -> dict[str, Any]:
        """Returns the fields of an input's `BatchedArray`."""
        return self.options.batched_array(name)

    def per_sequence(self, name: str) -> dict[str, Any]:
        """Returns the fields of an input's `PerSequence`."""
        x = self.inputs.get(name)
        return {"data": None, "stride": 0} if x is None else {"data": Pointer(name), "stride": x.shape[0] > 1}

    def kv_cache(self) -> dict[str, Any]:
        """Returns the fields of `KvCache`."""
        pages, page_size = self.inputs["key"].shape[1:3] if self.problem.is_paged else (1, 1)
        arrays = {name: self.batched_array(name) for name in ("key", "key_pe", "value", "page_table")}
        scales = self.inputs.get("latent_scale")
        return {
            **arrays,
            "latent_scales": self.batched_array("latent_scale"),
            "scale_stride": self.scales_per_token if scales is not None and math.prod(scales.shape[1:-1]) > 1 else 0,
            "value": arrays["key" if self.problem.is_fused else "value"],
            "kv_heads": self.kv_heads,
            "pages": min(pages, 2**31 - 1),
            "page_size": fast_divmod(page_size),
        }


def cache_type(name: str, dtype: np.dtype) -> np.dtype | str:
    return dtype if dtype.itemsize > 1 else f'#include "ptx/narrow.cuh"\n{type_alias(name, dtype)}'


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if (rows := math.prod(shapes["query"].shape[-3:-1])) > MAX_ROWS:
        return f"the kernels take up to {MAX_ROWS} queries times heads, not {rows}"
    if "latent_scale" in shapes and (columns := shapes["key"].shape[-1] // shapes["latent_scale"].shape[-1]) % 8:
        return f"the kernels take a latent_scale for a multiple of 8 columns, not for {columns}"
    return None


def fold(call: Call, arrays: Arrays) -> Arrays:
    """Gives each input one batch axis, and copies only the small ones that a kernel cannot broadcast."""
    expanded = [*_PER_SEQUENCE, *(name for name in _SHARED_OR_PER_SEQUENCE if name in arrays and arrays[name].size > 1)]
    return batch.fold(call, arrays, broadcast=[name for name in call.inputs if name not in expanded])


def run(call: Call, arrays: Arrays, gpu: Gpu, planner: Callable[[DecodeGeometry, Gpu], Plan]) -> Arrays:
    """Folds the batch axes into one, runs the plan, and unfolds the results."""
    assert isinstance(call.problem, Decode)
    inputs = fold(call, arrays)
    g = DecodeGeometry.of(call.problem, inputs, batch=math.prod(call.batch_shape(arrays)))
    return batch.unfold(call, arrays, handler.run(planner(g, gpu), inputs, gpu))
