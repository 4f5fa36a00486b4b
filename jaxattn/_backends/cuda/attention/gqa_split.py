"""Splits a group of query heads over several blocks, so that few key heads still fill the GPU in the backward pass.

A block that owns a tile of keys normally visits all the query heads that share them. With `count` parts it visits
`heads_per_kv / count` of them, and writes float32 sums to `d_key_partials` and `d_value_partials`, which are laid out like
`d_key` and `d_value` but with `kv_heads * count` heads. One more kernel adds those up. Where the heads are too few, a
kernel may also cut each one's queries into runs.
"""

import dataclasses
import math

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

_SUM = EntryPoint("attention/gqa_split_sum.cu")
_THREADS = 256
# A tile that is split off costs about as much as this many queries do (fitted on an H100: width 128, 32/1 heads).
_PART_COST_QUERIES = 800
_SHORTEST_RUN, _MOST_RUNS = 128, 32


@dataclasses.dataclass(frozen=True)
class GqaSplit:
    geometry: FlashGeometry
    count: int
    in_float32: bool = False
    """Whether even a single part is kept in float32, because several launches add to it."""
    query_splits: int = 1
    """The factor of `count` that cuts the queries."""

    @classmethod
    def choose(cls, g: FlashGeometry, *, block_kv: int, resident_blocks: int, cuts_queries: bool = False) -> "GqaSplit":
        """The split with the shortest estimated time, when the GPU holds `resident_blocks` blocks at once."""
        left, right = g.problem.window
        banded = left is not None and right is not None
        longest = min(g.q_len, block_kv + (left or 0) + (right or 0)) if banded else g.q_len
        triangular = g.has_edges and not banded

        def time(count: int) -> float:
            waves = g.batch * g.kv_heads * count * math.ceil(g.kv_len / block_kv) / resident_blocks
            # Tiles of all lengths pack closely, but for half a long one at the end; equal tiles go in whole waves.
            in_tiles = max((waves + 1) / 2, 1) if triangular else math.ceil(waves)
            return in_tiles * longest * g.heads_per_kv / count + (count > 1) * max(waves, 1) * _PART_COST_QUERIES

        counts = [n for n in range(1, g.heads_per_kv + 1) if g.heads_per_kv % n == 0]
        if cuts_queries and not g.tiles_differ:  # No run may be empty.
            counts += [g.heads_per_kv * n for n in range(2, min(g.q_len // _SHORTEST_RUN, _MOST_RUNS) + 1)]
        count = min(counts, key=time)
        return cls(g, count, query_splits=max(count // g.heads_per_kv, 1))

    @property
    def heads_per_split(self) -> int:
        """The query heads of a part."""
        return self.geometry.heads_per_kv * self.query_splits // self.count

    @property
    def are_kept(self) -> bool:
        return self.count > 1 or self.in_float32

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The plan's extra outputs."""
        if not self.are_kept:
            return {}
        g = self.geometry
        rows = (g.batch, g.kv_len, g.kv_heads * self.count)
        return {
            "d_key_partials": jax.ShapeDtypeStruct((*rows, g.head_dim), np.float32),
            "d_value_partials": jax.ShapeDtypeStruct((*rows, g.value_dim), np.float32),
        }

    def pointer(self, name: str) -> Pointer | None:
        """To `d_key_partials` or `d_value_partials`, if there are parts."""
        return Pointer(name) if self.are_kept else None

    def steps(self) -> list[Launch]:
        """What follows the kernel that wrote the parts."""
        if not self.are_kept:
            return []
        g = self.geometry
        rows = g.batch * g.kv_len * g.kv_heads
        params = {
            "key_parts": Pointer("d_key_partials"),
            "value_parts": Pointer("d_value_partials"),
            "d_key": Pointer("d_key"),
            "d_value": Pointer("d_value"),
            "rows": rows,
            "parts": self.count,
        }
        constants = {"Element": g.dtype, "HEAD_DIM": g.head_dim, "VALUE_DIM": g.value_dim}
        blocks = math.ceil(rows * (g.head_dim + g.value_dim) / 4 / _THREADS)
        return [_SUM.launch(constants, params, blocks=blocks, threads=_THREADS)]  # type: ignore[arg-type]
