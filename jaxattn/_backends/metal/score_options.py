"""The host's side of attention/scores.h and attention/block_kind.h. The options reach Metal's kernels as they reach CUDA's."""

import dataclasses
import math
import re
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.score_options import ScoreOptions
from jaxattn._backends.metal.runtime import entry_point, sources
from jaxattn._mods import emit
from jaxattn._plan import Launch, Pointer
from jaxattn._problems import Attention, Shapes

CELL = 32

_PARAMS = (
    *("mask", "bias", "keep", "q_segments", "kv_segments", "scales", "sinks", "dropout_seeds", "batch_index"),
    *("head_index", "captured", "heads", "scale", "soft_cap", "dropout_threshold", "dropout_gain"),
)


def constants(options: ScoreOptions) -> Constants:
    """Without those that only CUDA reads, which would make needless variants."""
    words = set(re.findall(r"\w+", sources.read("attention/scores.h")))
    return {name: x for name, x in options.constants().items() if name in words or isinstance(x, str)}


def params(options: ScoreOptions) -> dict[str, Any]:
    """`ScoreParams`."""
    found, (left, right) = options.params(), options.problem.window
    edges = {"has_left_edge": left is not None, "has_right_edge": right is not None}
    return {name: found[name] for name in _PARAMS} | edges


def pointers(buffers: Shapes, *names: str) -> dict[str, Pointer | None]:
    """Null for those that the plan lacks."""
    return {name: Pointer(name) if name in buffers else None for name in names}


def needs_float64(problem: Attention) -> bool:
    """Whether a modifier does. The modifiers must be ones that `emit` takes."""
    emitters = ((problem.score_mod, emit.score_mod_code), (problem.mask_mod, emit.mask_mod_code))
    return any(re.search(r"\bdouble\b", code(modifier, 0).text) for modifier, code in emitters if modifier is not None)


@dataclasses.dataclass(frozen=True)
class BlockKinds:
    """The pre-pass. Without a pattern it has no steps and no scratch."""

    options: ScoreOptions
    batch: int

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {"kinds": jax.ShapeDtypeStruct(self._shape, np.uint8)} if self.options.has_block_mask else {}

    def steps(self) -> list[Launch]:
        if not self.options.has_block_mask:
            return []
        values = {"scores": params(self.options), "kinds": self.params()}
        groups = math.prod(self._shape[:-1])
        return [
            entry_point.launch("attention/classify_blocks", constants(self.options), values, groups=groups, threads=128)
        ]

    def params(self) -> dict[str, Any]:
        """`BlockKindParams`."""
        sizes = dict(zip(("items", "heads", "q_cells", "kv_cells"), self._shape, strict=True))
        return {"classes": Pointer("kinds") if self.options.has_block_mask else None, **sizes}

    @property
    def _shape(self) -> tuple[int, int, int, int]:
        s = self.options
        items, heads = self.batch if s.mask_varies_by_batch else 1, s.heads if s.mask_varies_by_head else 1
        return items, heads, math.ceil(s.q_len / CELL), math.ceil(s.kv_len / CELL)
