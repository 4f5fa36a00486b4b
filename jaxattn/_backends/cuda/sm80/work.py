"""The host's side of sm80/work.cuh: how a launch divides its work among blocks."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxattn._backends.cuda.entry_point import Constants, EntryPoint
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.cuda.head_parts import HeadParts
from jaxattn._backends.cuda.routes import Routes
from jaxattn._backends.cuda.schedule import Schedule
from jaxattn._backends.cuda.sm80.tiles import Tiles
from jaxattn._backends.target import Gpu
from jaxattn._plan import Launch

_SECTION_BYTES = 32 << 20
"""What the heads in progress may stream together. On an H100, half as much is 1% slower and twice as much no faster."""


@dataclasses.dataclass(frozen=True)
class Work:
    geometry: Geometry
    tiles: Tiles
    routes: Routes
    schedule: Schedule
    parts: HeadParts

    @classmethod
    def holding_queries(cls, g: Geometry, tiles: Tiles) -> "Work":
        count, kv_heads = math.ceil(g.q_len / tiles.block_q), _heads_per_section(g, g.kv_len)
        if g.scoring.shares_bias_across_batch:
            schedule = Schedule(g.batch, g.heads, count, min(kv_heads, g.batch), across_batch=True)
        else:
            schedule = Schedule(g.batch, g.heads, count, kv_heads * g.heads_per_kv)
        return cls(g, tiles, Routes(g, tiles.block_q, tiles.block_kv), schedule, HeadParts(g, 1))

    @classmethod
    def holding_keys(cls, g: Geometry, tiles: Tiles, gpu: Gpu) -> "Work":
        parts = HeadParts.choose(g, block_kv=tiles.block_kv, resident_blocks=gpu.sm_count * tiles.blocks_per_sm)
        section = _heads_per_section(g, g.q_len * parts.members)
        across_batch = g.scoring.shares_bias_across_batch
        schedule = Schedule(
            g.batch,
            g.kv_heads * parts.count,
            math.ceil(g.kv_len / tiles.block_kv),
            min(section, g.batch) if across_batch else section,
            across_batch,
        )
        return cls(g, tiles, Routes(g, tiles.block_q, tiles.block_kv, holds_keys=True), schedule, parts)

    def launch(
        self, entry: EntryPoint, params: Mapping[str, Any], shared_bytes: int, constants: Constants | None = None
    ) -> Launch:
        """Adds the parameter `work`, and the constants that all the kernels take."""
        g, tiles = self.geometry, self.tiles
        work = {
            "scores": g.scoring.params(),
            "routes": self.routes.params(),
            "schedule": self.schedule.params(),
            "kv_heads": g.kv_heads,
            "heads_per_kv": g.heads_per_kv,
            "parts": self.parts.count,
            "heads_per_part": self.parts.members,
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


def _heads_per_section(g: Geometry, streamed_rows: int) -> int:
    return max(_SECTION_BYTES // (streamed_rows * (g.head_dim + g.value_dim) * g.dtype.itemsize), 1)
