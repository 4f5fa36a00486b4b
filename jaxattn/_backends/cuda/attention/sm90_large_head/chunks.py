"""Cuts the large-head backward pass into chunks, so that the scratch for P and dS grows only linearly with length."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._plan import Pointer

TILE_ROWS, TILE_COLUMNS = 128, 256
BLOCK_BYTES = TILE_ROWS * TILE_COLUMNS * 2

SCRATCH_BYTES = 512 << 20
"""The size limit of each scratch buffer, P's and dS's. It is exceeded only where `MIN_ROWS` need more."""
MIN_ROWS = 8192
"""The fewest queries times heads per KV head in a chunk. With fewer, adding to earlier dK and dV costs too much."""


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The host side of `Chunk` in attention/sm90_large_head/backward.cuh."""

    heads: range
    """The query heads, counted through the batch. The range holds whole GQA groups."""
    tiles: range
    blocks: range

    @classmethod
    def of(cls, g: FlashGeometry, heads: range, tiles: range) -> "Chunk":
        (left, right), offset = g.problem.window, g.problem.q_offset
        begin, end = 0, g.kv_len
        if offset is not None and left is not None:
            begin = max(begin, offset + tiles.start * TILE_ROWS - left)
        if offset is not None and right is not None:
            end = min(end, offset + min(tiles.stop * TILE_ROWS, g.q_len) + right)
        return cls(
            heads, tiles, range(begin // TILE_COLUMNS, math.ceil(end / TILE_COLUMNS)) if begin < end else range(0)
        )

    @property
    def scratch_bytes(self) -> int:
        return len(self.heads) * len(self.tiles) * len(self.blocks) * BLOCK_BYTES

    @property
    def accumulates(self) -> bool:
        """Whether earlier chunks have begun the sums for these heads' dK and dV."""
        return self.tiles.start > 0

    def key_tiles(self, g: FlashGeometry) -> range:
        """Returns the first key of each tile of dK to which the chunk contributes."""
        return range(self.blocks.start * TILE_COLUMNS, min(self.blocks.stop * TILE_COLUMNS, g.kv_len), TILE_ROWS)

    def params(self, counter: int) -> dict[str, Any]:
        return {
            "counters": Pointer("counters"),
            "counter": counter,
            "first_head": self.heads.start,
            "first_tile": self.tiles.start,
            "tiles": len(self.tiles),
            "first_block": self.blocks.start,
            "blocks": len(self.blocks),
        }


def make_chunks(g: FlashGeometry) -> list[Chunk]:
    """Returns chunks that cover every query once. Those of one range of heads are adjacent, in query order."""
    all_tiles, groups = math.ceil(g.q_len / TILE_ROWS), g.batch * g.kv_heads
    min_tiles = min(math.ceil(MIN_ROWS / (TILE_ROWS * g.heads_per_kv)), all_tiles)
    group = range(g.heads_per_kv)
    smallest = max(Chunk.of(g, group, range(t, t + min_tiles)).scratch_bytes for t in range(all_tiles - min_tiles + 1))
    budget = max(SCRATCH_BYTES, smallest)

    def along_queries(heads: range) -> Iterator[Chunk]:
        start = 0
        for stop in range(1, all_tiles + 1):
            if stop == all_tiles or Chunk.of(g, heads, range(start, stop + 1)).scratch_bytes > budget:
                yield Chunk.of(g, heads, range(start, stop))
                start = stop

    head_ranges = math.ceil(groups / (budget // max(smallest, 1)))
    bounds = [groups * i // head_ranges * g.heads_per_kv for i in range(head_ranges + 1)]
    return [chunk for start, stop in itertools.pairwise(bounds) for chunk in along_queries(range(start, stop))]
