"""The host's side of attention/scores.h and attention/block_kind.h.

Metal's kernels take a subset of the constants and parameters that `ScoreOptions` makes for CUDA's.
"""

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

KIND_BLOCK = 32
"""The queries, and the keys, in a block that has one kind. The flash kernels also stream this many rows at a time."""

SCORE_WORK = 64
"""What the masks and the softmax cost for one score, counted in multiplications. It is an estimate."""

_PARAMS = (
    *("mask", "bias", "keep", "q_segments", "kv_segments", "scales", "sinks", "dropout_seeds", "batch_index"),
    *("head_index", "captured", "heads", "scale", "soft_cap", "dropout_threshold", "dropout_gain"),
    *("block_table", "kv_offsets"),
)


def constants(options: ScoreOptions) -> Constants:
    """The modifiers' code, and the constants that attention/scores.h names. Others would compile needless variants."""
    words = set(re.findall(r"\w+", sources.read("attention/scores.h")))
    return {name: x for name, x in options.constants().items() if name in words or isinstance(x, str)}


def params(options: ScoreOptions) -> dict[str, Any]:
    """The fields of `ScoreParams`."""
    found, (left, right) = options.params(), options.problem.window
    bounds = {"has_left_bound": left is not None, "has_right_bound": right is not None}
    return {name: found[name] for name in _PARAMS} | bounds


def pointers(buffers: Shapes, *names: str) -> dict[str, Pointer | None]:
    """A pointer to each named buffer, or null where `buffers` lacks it."""
    return {name: Pointer(name) if name in buffers else None for name in names}


def needs_float64(problem: Attention) -> bool:
    """Whether a modifier computes in float64. `emit` must already have accepted the modifiers."""
    emitters = ((problem.score_mod, emit.score_mod_code), (problem.mask_mod, emit.mask_mod_code))
    return any(re.search(r"\bdouble\b", code(modifier, 0).text) for modifier, code in emitters if modifier is not None)


@dataclasses.dataclass(frozen=True)
class BlockKinds:
    """The pre-pass that finds each block empty, full or partial. A call that needs none gets no steps or scratch."""

    options: ScoreOptions
    batch: int

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {"kinds": jax.ShapeDtypeStruct(self._shape, np.uint8)} if self.options.has_prepass else {}

    def steps(self) -> list[Launch]:
        if not self.options.has_prepass:
            return []
        values = {"scores": params(self.options), "kinds": self.params()}
        threadgroups = math.prod(self._shape[:-1])
        whole = entry_point.launch(
            "attention/classify_blocks", constants(self.options), values, threadgroups=threadgroups, threads=128
        )
        return entry_point.in_parts(whole, KIND_BLOCK * self.options.kv_len * SCORE_WORK)

    def params(self) -> dict[str, Any]:
        """The fields of `BlockKindParams`."""
        sizes = dict(zip(("batch", "heads", "q_blocks", "kv_blocks"), self._shape, strict=True))
        return {"data": Pointer("kinds") if self.options.has_prepass else None, **sizes}

    @property
    def _shape(self) -> tuple[int, int, int, int]:
        options = self.options
        batch = self.batch if options.mask_varies_by_batch else 1
        heads = options.heads if options.mask_varies_by_head else 1
        return batch, heads, math.ceil(options.q_len / KIND_BLOCK), math.ceil(options.kv_len / KIND_BLOCK)
