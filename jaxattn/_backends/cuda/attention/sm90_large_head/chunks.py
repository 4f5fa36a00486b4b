"""Cuts the wide backward pass into chunks whose P and dS fit a scratch that grows no faster than the sequence."""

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
"""For each of P and dS. It is exceeded only where `MIN_ROWS` need more."""
MIN_ROWS = 8192
"""Queries times heads, for each key head of a chunk. With fewer, adding dK and dV to earlier sums costs too much."""


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`Chunk` of attention/sm90_large_head/backward.cuh."""

    heads: range
    """Counted through the batch; whole groups."""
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
    def adds(self) -> bool:
        """Whether earlier chunks have begun the sums for these heads' dK and dV."""
        return self.tiles.start > 0

    def key_tiles(self, g: FlashGeometry) -> range:
        """The first key of each tile of dK that the chunk has a part in."""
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


def cut(g: FlashGeometry) -> list[Chunk]:
    """Chunks that cover every query once. Those of one range of heads are adjacent, with the first queries first."""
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

    rounds = math.ceil(groups / (budget // max(smallest, 1)))
    bounds = [groups * i // rounds * g.heads_per_kv for i in range(rounds + 1)]
    return [chunk for start, stop in itertools.pairwise(bounds) for chunk in along_queries(range(start, stop))]
