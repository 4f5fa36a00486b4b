"""The host side of decode/epilogue.cuh and decode/combine.cuh: a decoding kernel's final and partial results."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.decode.geometry import DecodeGeometry
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

COMBINE_THREADS = 128
COMBINE_CTAS_PER_SM = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Results:
    """The buffers of `count` results and `slots` partial ones, each of `tokens` tokens."""

    g: DecodeGeometry
    count: int
    tokens: int
    slots: int
    combine_tasks: int = 0
    float16_partials: bool = False

    @property
    def rows(self) -> int:
        return self.tokens * self.g.heads

    @property
    def partial_columns(self) -> int:
        return max(math.ceil(self.g.value_dim / 4), 1) * 4

    def outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        g, dtypes = self.g, self.g.problem.result_dtypes(self.g.inputs)
        slots, partial = self.slots, np.float16 if self.float16_partials else np.float32
        return {
            "out": jax.ShapeDtypeStruct((self.count, self.tokens, g.heads, g.value_dim), dtypes["out"]),
            "lse": jax.ShapeDtypeStruct((self.count, self.tokens, g.heads), dtypes["lse"]),
            "partial_out": jax.ShapeDtypeStruct((slots, self.rows, self.partial_columns), partial),
            "partial_scales": jax.ShapeDtypeStruct((slots * self.float16_partials, self.rows, 2), np.float32),
            "partial_stats": jax.ShapeDtypeStruct((slots, self.rows, 2), np.float32),
            "combine_tasks": jax.ShapeDtypeStruct((self.combine_tasks, 4), np.int32),
        }

    def constants(self) -> Constants:
        outputs = self.outputs()
        return {"Out": outputs["out"].dtype, "PartialSum": outputs["partial_out"].dtype, "VALUE_DIM": self.g.value_dim}

    def params(self) -> dict[str, Any]:
        """Returns the fields of `Results`."""
        return {
            **{name: Pointer(name) for name in self.outputs()},
            "sinks": self.g.batched_array("sinks"),
            "value_scales": self.g.batched_array("value_scale"),
            "rows": self.rows,
            "heads": fast_divmod(self.g.heads),
            "heads_per_kv": fast_divmod(self.g.heads_per_kv),
        }

    def combine(self, kernel: EntryPoint, params: Mapping[str, Any], ctas: int) -> Launch:
        """Makes the launch of a combine kernel, adding the parameter `results`."""
        # The kernel depends only on the dtypes and the value's head dim, so all tilings and windows share it.
        no_mask = dict.fromkeys(("HAS_LEFT_BOUND", "HAS_RIGHT_BOUND", "HAS_TRACED_WINDOW", "HAS_LENGTHS"), False)
        return kernel.launch(
            {**self.constants(), **no_mask, "BLOCK_KV": 1, "CTAS_PER_SM": COMBINE_CTAS_PER_SM},
            {**params, "results": self.params()},
            blocks=ctas,
            threads=COMBINE_THREADS,
            shared_bytes=COMBINE_THREADS * (4 + 2) * 4,
        )
