"""Seeded choices of sizes and values, which lean towards the edges of tiles."""

import numpy as np


class Dice:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def some_of(self, probability, *choices):
        return {choice for choice in choices if self.chance(probability)}

    def between(self, low, high, shape=None):
        """An integer from `low` to `high`, both included. With a shape the result is an array."""
        drawn = self.rng.integers(low, high + 1, shape)
        return int(drawn) if shape is None else np.asarray(drawn, np.int32)

    def seed(self):
        return self.between(0, 2**30)

    def length(self, longest):
        """A length from 1 to `longest`: tiny, beside a multiple of a tile, or anything."""
        tile = self.one_of(16, 64, 128)
        beside_tile = tile * self.between(1, max(longest // tile, 1)) + self.between(-1, 1)
        anything = self.between(1, longest)
        return min(self.one_of(self.between(1, 9), beside_tile, beside_tile, anything, anything), longest)

    def lengths(self, capacity, shape):
        """The lengths of sequences that are empty, full, in between, or out of range on either side."""
        drawn = [
            self.one_of(0, capacity, capacity + 2, -1) if self.chance(0.3) else self.length(capacity)
            for _ in range(int(np.prod(shape)))
        ]
        return np.array(drawn, np.int32).reshape(shape)

    def broadcast(self, shape):
        """A shape that broadcasts to `shape`. Its rank, up to 5, has no bearing on later choices."""
        stays = self.rng.random(5) < 0.65
        return tuple(size if stays[axis] else 1 for axis, size in enumerate(shape, -len(shape)))

    def keeps(self, shape):
        """A mask: scattered, or in rectangles so that whole blocks are empty and others full."""
        if self.chance(0.4):
            return self.rng.random(shape) < self.one_of(0.05, 0.8)
        rows, columns = (np.arange(size) // self.one_of(50, 128, 150) for size in shape[-2:])
        coarse = self.rng.random((*shape[:-2], rows[-1] + 1, columns[-1] + 1)) < 0.65
        return coarse[..., rows[:, None], columns]
