"""The parameters of the tile scheduler; see attention/tile_scheduler.cuh."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TileSchedule:
    batch: int
    heads: int
    tiles_per_head: int
    heads_per_l2_group: int
    """How many heads' tiles run together, so that what they stream stays in L2. `params` clamps it."""
    across_batch: bool = False
    """Whether one head of all sequences comes before the next head, so that a shared bias is read once."""

    @property
    def tiles(self) -> int:
        return self.batch * self.heads * self.tiles_per_head

    def params(self) -> dict[str, int]:
        """The fields of the kernels' `TileSchedule`."""
        all_heads = self.batch * self.heads
        return {
            "tiles_per_head": self.tiles_per_head,
            "heads": self.heads,
            "all_heads": all_heads,
            "heads_per_l2_group": min(max(self.heads_per_l2_group, 1), all_heads),
            "across_batch": self.batch if self.across_batch else 0,
        }
