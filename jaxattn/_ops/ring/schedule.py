"""The ring's schedule: which query chunks meet which KV chunks, on which device and at which step."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import Any, TypeVar

import numpy as np
from jax import lax

from jaxattn._ops.indices import Window

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Schedule:
    """At step `s`, device `i` holds the keys of device `i - s`. Steps and devices may be arrays, traced or not."""

    axis_name: Hashable
    shards: int
    chunks: int
    """The chunks in each shard: two in the zigzag layout, and otherwise one."""
    q_chunk: int
    """The queries in a chunk."""
    kv_chunk: int
    """The keys in a chunk."""
    window: Window

    def offset(self, device: Any, step: Any, q: int, kv: int) -> Any:
        """How far the device's query chunk `q` starts after the key chunk `kv` that it holds."""
        return self._number(device, q) * self.q_chunk - self._number((device - step) % self.shards, kv) * self.kv_chunk

    def is_visible(self, offset: Any) -> Any:
        """Whether any query sees any key, where the query chunk starts `offset` after the key chunk."""
        left, right = self.window
        reaches_first = right is None or offset + self.q_chunk + right > 0
        reaches_last = left is None or offset - left < self.kv_chunk
        return reaches_first & reaches_last

    @functools.cached_property
    def pairs(self) -> dict[tuple[int, int], bool]:
        """The query and key chunks that ever meet, and whether they do so on all devices at all `steps`."""
        return {pair: bool(seen[self.steps].all()) for pair, seen in self._visible.items() if seen.any()}

    @functools.cached_property
    def steps(self) -> range:
        """The shortest range of steps that covers all work. It starts below 0 if queries see the next device's keys."""
        busy = [step for step in range(1, self.shards) if any(seen[step].any() for seen in self._visible.values())]
        last, first = max(reversed(list(itertools.pairwise([0, *busy, self.shards]))), key=lambda gap: gap[1] - gap[0])
        return range(first - self.shards, last + 1)

    def shift(self, arrays: Tree, distance: int) -> Tree:
        """Sends arrays `distance` devices on round the ring."""
        if distance % self.shards == 0:
            return arrays
        return lax.ppermute(arrays, self.axis_name, [(i, (i + distance) % self.shards) for i in range(self.shards)])

    @functools.cached_property
    def _visible(self) -> dict[tuple[int, int], np.ndarray]:
        """For each pair of chunks, a bool array `[step, device]` that says where any query sees any key."""
        steps, devices = np.indices((self.shards, self.shards))
        pairs = itertools.product(range(self.chunks), range(self.chunks))
        return {
            pair: np.broadcast_to(self.is_visible(self.offset(devices, steps, *pair)), steps.shape) for pair in pairs
        }

    def _number(self, device: Any, chunk: int) -> Any:
        """Returns a chunk's index in the whole sequence."""
        return 2 * self.shards - 1 - device if chunk else device
