"""The parameters of the tile scheduler; see attention/tile_scheduler.cuh."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class TileSchedule:
    batch: int
    heads: int
    tiles_per_head: int
    heads_per_l2_group: int
    """How many heads' tiles run together, so that what they stream stays in L2. `params` clamps it."""
    across_batch: bool = False
    """Whether one head of all sequences comes before the next head, so that a shared bias is read once."""
    chunk: range | None = None
    """The heads of a launch that does not take them all, counted through the batch."""

    @property
    def tiles(self) -> int:
        return len(self._launched_heads) * self.tiles_per_head

    @property
    def _launched_heads(self) -> range:
        return self.chunk or range(self.batch * self.heads)

    def params(self) -> dict[str, int]:
        """The fields of the kernels' `TileSchedule`."""
        all_heads = len(self._launched_heads)
        return {
            "tiles_per_head": self.tiles_per_head,
            "heads": self.heads,
            "first_head": self._launched_heads.start,
            "all_heads": all_heads,
            "heads_per_l2_group": min(max(self.heads_per_l2_group, 1), all_heads),
            "across_batch": self.batch if self.across_batch else 0,
        }


def launch_length(waves: float, is_triangular: bool) -> float:
    """Estimates how long so many waves of tiles take, in times of the longest tile.

    Tiles of mixed lengths pack closely, with a tail of half a long tile. Equal tiles run in whole waves.
    """
    return max((waves + 1) / 2, 1) if is_triangular else math.ceil(waves)


def split_count(tiles: int, steps: int, concurrent_ctas: int, setup_steps: int) -> int:
    """Returns over how many CTAs to spread each tile's equal `steps`, so that all finish soonest."""

    def time(splits: int) -> int:
        return math.ceil(splits * tiles / concurrent_ctas) * (math.ceil(steps / splits) + setup_steps)

    # More splits than this would hardly fill the last wave better, and each has its own partial result.
    return min(range(1, min(steps, max(4 * concurrent_ctas // tiles, 1)) + 1), key=time)
