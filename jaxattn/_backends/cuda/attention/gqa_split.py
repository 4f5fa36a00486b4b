"""Splits a GQA group's query heads over several CTAs, so that few KV heads still fill the GPU in the backward pass.

A CTA that owns a tile of keys normally visits all the query heads that share them. With `count` splits it visits
`heads_per_split` of them, and writes float32 partial sums to `d_key_partials` and `d_value_partials`. Those are laid
out like `d_key` and `d_value`, but with `kv_heads * count` heads, and attention/gqa_split_sum.cu adds them up. Where
there are too few query heads, a kernel may also split each head's queries.
"""

import dataclasses
import math

import jax
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.attention.tile_scheduler import launch_length
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

_SUM = EntryPoint("attention/gqa_split_sum.cu")
_THREADS = 256
# A split's overhead for each tile, as a number of queries (fitted on an H100 at head dim 128, with 32/1 heads).
_SPLIT_COST_QUERIES = 800
_MIN_QUERIES_PER_SPLIT, _MAX_QUERY_SPLITS = 128, 32
_TYPICAL_DOCUMENT = 2048
"""The tokens that a packed document is taken to have. Splitting for a longer one costs short ones up to 28% (H100)."""


@dataclasses.dataclass(frozen=True)
class GqaSplit:
    geometry: FlashGeometry
    count: int
    """The number of splits of each GQA group."""
    forces_partials: bool = False
    """Whether even a single split writes float32 partials, because several launches add to them."""
    query_splits: int = 1
    """How many ways each head's queries are split. It is a factor of `count`."""

    @classmethod
    def choose(
        cls, g: FlashGeometry, *, block_kv: int, concurrent_ctas: int, may_split_queries: bool = False
    ) -> "GqaSplit":
        """Picks the split with the shortest estimated time, for a GPU that runs `concurrent_ctas` CTAs at once."""
        left, right = g.problem.window
        banded = left is not None and right is not None
        longest = min(g.q_len, block_kv + (left or 0) + (right or 0)) if banded else g.q_len
        if "q_segments" in g.inputs:
            longest = min(longest, _TYPICAL_DOCUMENT)
        triangular = g.is_causal_or_windowed and not banded

        def time(count: int) -> float:
            waves = g.batch * g.kv_heads * count * math.ceil(g.kv_len / block_kv) / concurrent_ctas
            tile_times = launch_length(waves, triangular)
            return tile_times * longest * g.heads_per_kv / count + (count > 1) * max(waves, 1) * _SPLIT_COST_QUERIES

        counts = [n for n in range(1, g.heads_per_kv + 1) if g.heads_per_kv % n == 0]
        if may_split_queries and not g.tile_work_varies:  # No split may be empty.
            max_query_splits = min(g.q_len // _MIN_QUERIES_PER_SPLIT, _MAX_QUERY_SPLITS)
            counts += [g.heads_per_kv * n for n in range(2, max_query_splits + 1)]
        count = min(counts, key=time)
        return cls(g, count, query_splits=max(count // g.heads_per_kv, 1))

    @property
    def heads_per_split(self) -> int:
        """The query heads that one split visits."""
        return self.geometry.heads_per_kv * self.query_splits // self.count

    @property
    def has_partials(self) -> bool:
        """Whether the kernel writes float32 partials instead of dK and dV."""
        return self.count > 1 or self.forces_partials

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The partials, which the plan adds to its outputs."""
        if not self.has_partials:
            return {}
        g = self.geometry
        rows = (g.batch, g.kv_len, g.kv_heads * self.count)
        return {
            "d_key_partials": jax.ShapeDtypeStruct((*rows, g.head_dim), np.float32),
            "d_value_partials": jax.ShapeDtypeStruct((*rows, g.value_dim), np.float32),
        }

    def pointer(self, name: str) -> Pointer | None:
        """A pointer to `d_key_partials` or `d_value_partials`, or None if there are no partials."""
        return Pointer(name) if self.has_partials else None

    def steps(self) -> list[Launch]:
        """The launch that sums the partials, if there are any. It must follow the kernel that writes them."""
        if not self.has_partials:
            return []
        g = self.geometry
        rows = g.batch * g.kv_len * g.kv_heads
        params = {
            "d_key_partials": Pointer("d_key_partials"),
            "d_value_partials": Pointer("d_value_partials"),
            "d_key": Pointer("d_key"),
            "d_value": Pointer("d_value"),
            "rows": rows,
            "splits": self.count,
        }
        constants: Constants = {"Element": g.dtype, "HEAD_DIM": g.head_dim, "VALUE_DIM": g.value_dim}
        ctas = math.ceil(rows * (g.head_dim + g.value_dim) / 4 / _THREADS)
        return [_SUM.launch(constants, params, blocks=ctas, threads=_THREADS)]
