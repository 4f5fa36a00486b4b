"""The host's side of attention/tile_scheduler.cuh."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TileSchedule:
    batch: int
    heads: int
    tiles_per_head: int
    heads_per_l2_group: int
    across_batch: bool = False

    @property
    def tiles(self) -> int:
        return self.batch * self.heads * self.tiles_per_head

    def params(self) -> dict[str, int]:
        all_heads = self.batch * self.heads
        return {
            "tiles_per_head": self.tiles_per_head,
            "heads": self.heads,
            "all_heads": all_heads,
            "heads_per_l2_group": min(max(self.heads_per_l2_group, 1), all_heads),
            "across_batch": self.batch if self.across_batch else 0,
        }
