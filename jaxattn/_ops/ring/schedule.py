"""The ring's schedule: which query chunks meet which KV chunks, on which device and at which step."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxattn._ops.indices import Window

Pairs = dict[tuple[int, int], bool]
"""The query and KV chunks that meet during some steps, and whether they do so on all devices at all of those."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """At step `s`, device `i` holds the keys of device `i - s`. Steps and devices may be arrays, traced or not."""

    axes: tuple[Hashable, ...]
    """The mapped axes that make up the ring. The first is the most significant in a device's number."""
    shards: int
    chunks: int
    """The chunks in each shard: two in the zigzag layout, and otherwise one."""
    q_chunk: int
    """The queries in a chunk."""
    kv_chunk: int
    """The keys in a chunk."""
    window: Window

    def device(self) -> Any:
        """Returns this device's number in the ring."""
        return lax.axis_index(self.axes) if self.shards > 1 else np.int32(0)

    def gather(self, x: jax.Array) -> jax.Array:
        """Stacks every device's `x` along a new first axis."""
        return lax.all_gather(x[None], self.axes, tiled=True) if self.shards > 1 else x[None]

    def owner(self, device: Any, step: Any) -> Any:
        """Returns the device whose keys `device` holds at this step."""
        return (device - step) % self.shards

    def starts(self, device: Any, step: Any, q: int, kv: int) -> tuple[Any, Any]:
        """Returns the positions at which the device's query chunk `q`, and the KV chunk `kv` that it holds, start."""
        return self._number(device, q) * self.q_chunk, self._number(self.owner(device, step), kv) * self.kv_chunk

    def is_visible(self, first_query: Any, first_key: Any) -> Any:
        """Whether any query sees any key, in the chunks that start at these positions."""
        (left, right), offset = self.window, first_query - first_key
        reaches_first = right is None or offset + self.q_chunk + right > 0
        reaches_last = left is None or offset - left < self.kv_chunk
        return reaches_first & reaches_last

    def pairs(self, steps: Sequence[int]) -> Pairs:
        return {pair: bool(x[list(steps)].all()) for pair, x in self._visible.items() if x[list(steps)].any()}

    @functools.cached_property
    def legs(self) -> list[range]:
        """The fewest steps that cover all work on other devices' keys, as runs that lead away from step 0.

        Keys go up the ring at steps 1, 2 and so on. With a sliding window they stop early, and may also have to go down
        it, at steps -1, -2 and so on.
        """
        busy = [step for step in range(1, self.shards) if any(seen[step].any() for seen in self._visible.values())]
        last, first = max(reversed(list(itertools.pairwise([0, *busy, self.shards]))), key=lambda gap: gap[1] - gap[0])
        return [leg for leg in (range(1, last + 1), range(-1, first - self.shards - 1, -1)) if leg]

    def shift(self, x: jax.Array, distance: int) -> jax.Array:
        """Sends an array `distance` devices on round the ring."""
        axes, numbers = self.axes, np.arange(self.shards)
        if len(axes) > 1:
            # `ppermute` numbers the devices in the mesh's order of axes, and either ignores or refuses any other.
            axes = tuple(sorted(axes, key=jax.sharding.get_abstract_mesh().axis_names.index))
            grid = numbers.reshape([lax.axis_size(axis) for axis in axes])
            numbers = grid.transpose([axes.index(axis) for axis in self.axes]).ravel()
        return lax.ppermute(x, axes, list(zip(numbers.tolist(), np.roll(numbers, -distance).tolist(), strict=True)))

    @functools.cached_property
    def _visible(self) -> dict[tuple[int, int], np.ndarray]:
        """For each pair of chunks, a bool array `[step, device]` that says where any query sees any key."""
        steps, devices = np.indices((self.shards, self.shards))
        pairs = itertools.product(range(self.chunks), range(self.chunks))
        return {
            pair: np.broadcast_to(self.is_visible(*self.starts(devices, steps, *pair)), steps.shape) for pair in pairs
        }

    def _number(self, device: Any, chunk: int) -> Any:
        """Returns a chunk's index in the whole sequence."""
        return 2 * self.shards - 1 - device if chunk else device
