"""Cuts a backward pass into chunks of heads whose dS fits one scratch buffer; see attention/sm90/ds_scratch.cuh."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.tile_scheduler import launch_length
from jaxattn._plan import Pointer

SCRATCH_BYTES = 1 << 30
BLOCK = 64
UNUSED_PARAMS = {"data": None, **dict.fromkeys(("first_head", "head_blocks", "first_row_blocks", "row_blocks"), 0)}

_NAME = "ds_scratch"
_BLOCK_BYTES = 2 * BLOCK * BLOCK
# The time that each kernel takes for a block of scores, without stored dS and with it (H100, head dims 192 and 256).
_RECOMPUTING, _STORING = {"dkv": 4.0, "dq": 2.7}, {"dkv": 4.2, "dq": 1.3}


@dataclasses.dataclass(frozen=True)
class DsScratch:
    geometry: FlashGeometry
    kv_heads: int
    """The KV heads in a chunk, counted through the batch. The last chunk may have fewer."""

    @classmethod
    def choose(cls, g: FlashGeometry, split: GqaSplit, sm_count: int) -> Self | None:
        """Picks the chunks with the shortest estimated time, or None if it is quicker to recompute dS.

        The buffer has room for all blocks, so a call that skips most of them would run in many small launches.
        """
        if g.options.has_prepass or g.problem.window[0] is not None:
            return None
        all_heads, most = g.batch * g.kv_heads, SCRATCH_BYTES // cls(g, 1).bytes
        if not most:
            return None
        q_blocks, kv_blocks = math.ceil(g.q_len / BLOCK), math.ceil(g.kv_len / BLOCK)

        def launch_time(tiles: int, steps: float) -> float:
            return steps * launch_length(tiles / sm_count, g.is_causal_or_windowed)

        def time(chunks: list[range], costs: dict[str, float]) -> float:
            key_tiles, query_tiles = split.count * kv_blocks, g.heads_per_kv * math.ceil(q_blocks / 2)
            return sum(
                launch_time(len(chunk) * key_tiles, costs["dkv"] * q_blocks * g.heads_per_kv / split.count)
                + launch_time(len(chunk) * query_tiles, costs["dq"] * 2 * kv_blocks)
                for chunk in chunks
            )

        fewest_chunks = math.ceil(all_heads / most)
        sizes = sorted({math.ceil(all_heads / n) for n in range(fewest_chunks, 2 * fewest_chunks + 1)})
        best = min((cls(g, size) for size in sizes), key=lambda x: time(x.chunks, _STORING))
        return best if time(best.chunks, _STORING) < time([range(all_heads)], _RECOMPUTING) else None

    @property
    def chunks(self) -> list[range]:
        """The KV heads of each chunk."""
        heads = range(self.geometry.batch * self.geometry.kv_heads)
        return [heads[first : first + self.kv_heads] for first in heads[:: self.kv_heads]]

    @property
    def bytes(self) -> int:
        return self.kv_heads * self.geometry.heads_per_kv * sum(self._row_blocks) * _BLOCK_BYTES

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {_NAME: jax.ShapeDtypeStruct((self.bytes,), np.uint8)}

    def params(self, chunk: range) -> dict[str, Any]:
        """The fields of the kernels' `DsScratch`."""
        rows = self._row_blocks
        return {
            "data": Pointer(_NAME),
            "first_head": chunk.start * self.geometry.heads_per_kv,
            "head_blocks": sum(rows),
            "first_row_blocks": rows[0],
            "row_blocks": rows[-1],
        }

    @property
    def _row_blocks(self) -> list[int]:
        """How many blocks of keys each block of queries has room for."""
        g = self.geometry
        right, offset = g.problem.window[1], g.problem.q_offset
        q_blocks, kv_blocks = math.ceil(g.q_len / BLOCK), math.ceil(g.kv_len / BLOCK)
        if right is None or offset is None or "window_sides" in g.inputs:
            return [kv_blocks] * q_blocks
        first = max(math.ceil((offset + right) / BLOCK) + 1, 1)
        return [min(first + row, kv_blocks) for row in range(q_blocks)]
