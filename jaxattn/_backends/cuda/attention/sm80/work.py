"""The host's side of attention/sm80/work.cuh: how a launch divides its work among CTAs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm80.tiles import Tiles
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch

_L2_GROUP_BYTES = 32 << 20
"""How much the heads of one L2 group may stream. On an H100, half as much is 1% slower and twice as much no faster."""


@dataclasses.dataclass(frozen=True)
class Work:
    geometry: FlashGeometry
    tiles: Tiles
    block_lists: BlockLists
    schedule: TileSchedule
    gqa_split: GqaSplit
    stores_ds: bool = False
    """Whether the dQ kernel writes dS too, for the gradient of a bias."""

    @classmethod
    def with_resident_queries(cls, g: FlashGeometry, tiles: Tiles) -> "Work":
        count, kv_heads = math.ceil(g.q_len / tiles.block_q), _heads_per_l2_group(g, g.kv_len)
        if g.options.shares_bias_across_batch:
            schedule = TileSchedule(g.batch, g.heads, count, min(kv_heads, g.batch), across_batch=True)
        else:
            schedule = TileSchedule(g.batch, g.heads, count, kv_heads * g.heads_per_kv)
        return cls(g, tiles, BlockLists(g, tiles.block_q, tiles.block_kv), schedule, GqaSplit(g, 1))

    @classmethod
    def with_resident_keys(cls, g: FlashGeometry, tiles: Tiles, gpu: Gpu) -> "Work":
        gqa_split = GqaSplit.choose(g, block_kv=tiles.block_kv, concurrent_ctas=gpu.sm_count * tiles.blocks_per_sm)
        l2_group = _heads_per_l2_group(g, g.q_len * gqa_split.heads_per_split)
        across_batch = g.options.shares_bias_across_batch
        schedule = TileSchedule(
            g.batch,
            g.kv_heads * gqa_split.count,
            math.ceil(g.kv_len / tiles.block_kv),
            min(l2_group, g.batch) if across_batch else l2_group,
            across_batch,
        )
        return cls(g, tiles, BlockLists(g, tiles.block_q, tiles.block_kv, kv_is_resident=True), schedule, gqa_split)

    def launch(
        self, entry: EntryPoint, params: Mapping[str, Any], shared_bytes: int, constants: Constants | None = None
    ) -> Launch:
        """Makes a launch, adding the parameter `work` and the constants that all these kernels take."""
        g, tiles = self.geometry, self.tiles
        work = {
            "scores": g.options.params(),
            "block_lists": self.block_lists.params(),
            "schedule": self.schedule.params(),
            "kv_heads": g.kv_heads,
            "heads_per_kv": g.heads_per_kv,
            "gqa_splits": self.gqa_split.count,
            "heads_per_split": self.gqa_split.heads_per_split,
        }
        all_constants = {
            **g.constants(),
            "TRUE_FLOAT32": g.is_true_float32,
            "BLOCK_Q": tiles.block_q,
            "BLOCK_KV": tiles.block_kv,
            "STAGES": tiles.stages,
            "BLOCKS_PER_SM": tiles.blocks_per_sm,
            **(constants or {}),
        }
        return entry.launch(
            all_constants,
            {**params, "work": work},
            blocks=self.schedule.tiles,
            threads=32 * tiles.warps,
            shared_bytes=shared_bytes,
        )


def _heads_per_l2_group(g: FlashGeometry, streamed_rows: int) -> int:
    return max(_L2_GROUP_BYTES // (streamed_rows * (g.head_dim + g.value_dim) * g.dtype.itemsize), 1)
