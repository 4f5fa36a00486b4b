"""Divides a call into tiles of queries by keys, and loops over those that can hold a visible score.

The loops are scans with a `cond` inside, not loops with dynamic bounds, because second derivatives transpose them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.xla import tile_sizes
from jaxattn._mods import tracing
from jaxattn._problems import Arrays, Scores, accumulator_dtype, primal

State = TypeVar("State")

_LENGTHS = {"q_len": "q_lengths", "kv_len": "kv_lengths"}


@dataclasses.dataclass(frozen=True)
class Blocks:
    """An axis divided into `count` blocks of `size` rows. The last may overlap the one before, so none is padded."""

    length: int
    size: int
    count: int

    @classmethod
    def of(cls, length: int, max_size: int | None) -> "Blocks":
        if max_size is None or not isinstance(length, int) or length <= max_size:
            return cls(length, length, 1)
        count = -(-length // max_size)
        return cls(length, min(-(-length // (16 * count)) * 16, max_size), count)

    def start(self, index: Any) -> Any:
        return np.int32(0) if self.count == 1 else jnp.minimum(index * self.size, self.length - self.size)

    @property
    def overlaps(self) -> bool:
        return self.count * self.size != self.length


class Grid:
    """The tiles of one call. `block_q` and `block_kv` are their largest sides, except on a plugin's device."""

    def __init__(
        self, problem: Scores, arrays: Arrays, batch: tuple[int, ...], block_q: int | None, block_kv: int | None
    ) -> None:
        self.problem, self.arrays, self.batch = problem, arrays, batch
        self.q_len, self.heads = arrays["query"].shape[-3:-1]
        self.kv_len, self.kv_heads, self.value_dim = arrays["value"].shape[-3:]
        self.dtype = arrays["query"].dtype
        self.accumulator = accumulator_dtype(self.dtype)
        # 16-bit operands are widened on loading. These precisions lose none of their bits, on a GPU or a TPU.
        exact = {"bfloat16": lax.Precision.DEFAULT, "float16": lax.Precision.HIGH, "float64": lax.Precision.HIGHEST}
        self.precision = exact.get(self.dtype.name, problem.precision)
        sizes = math.prod(batch) * self.heads, self.q_len, self.kv_len, arrays["query"].shape[-1]
        block_q, block_kv = tile_sizes.enlarged((block_q, block_kv), *sizes)
        self.blocks = {"q_len": Blocks.of(self.q_len, block_q), "kv_len": Blocks.of(self.kv_len, block_kv)}
        self.has_rows = 0 not in (*batch, self.q_len, self.heads)

    def vary(self, x: Any) -> jax.Array:
        """Inside `shard_map`, gives a value made here the type of one computed from the operands."""
        return tracing.vary(x, tracing.varying_axes([self.arrays["query"]]))

    def zeros(self, *shape: int, dtype: Any = None) -> jax.Array:
        """Zeros with the batch axes in front of `shape`, by default in the accumulator's dtype."""
        return self.vary(jnp.zeros(self.batch + shape, dtype or self.accumulator))

    def per_sequence(self, name: str, default: Any, trailing: int = 0) -> Any:
        """A per-sequence operand with `trailing` axes of size 1 appended, or `default` if the call lacks it."""
        return self.arrays[name][(..., *[None] * trailing)] if name in self.arrays else default

    def over_query_blocks(self, visit: Callable[["Tile", State], State], state: State) -> State:
        """Folds `visit` over the blocks of queries, each as a tile of all the keys."""
        if not self.has_rows:
            return state

        # Differentiating the loop then keeps one block's scores at a time.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(index: Any, state: State) -> State:
            return visit(Tile(self, {"q_len": index}), state)

        return _loop(self.blocks["q_len"].count, step, state)

    def over_key_blocks(self, rows: "Tile", visit: Callable[["Tile", State], State], state: State) -> State:
        """Folds `visit` over a run of tiles that holds all the keys that `rows` see."""
        if self.kv_len == 0:
            return state
        keys, (left, right) = self.blocks["kv_len"], self.problem.window
        first, count = 0, keys.count
        offset = self.per_sequence("q_offset", self.problem.q_offset)
        if count > 1 and left is not None and right is not None and np.size(offset) == 1:
            reach = self.blocks["q_len"].size + left + right
            count = min(count, -(-reach // keys.size) + 1) if isinstance(reach, int) else count
            first_key = rows.start("q_len") + jnp.reshape(offset, ()) - left
            first = jnp.clip(first_key // keys.size, 0, keys.count - count).astype(np.int32)  # type: ignore[assignment]
        return _loop(count, lambda i, state: visit(Tile(self, rows.block_index | {"kv_len": first + i}), state), state)


class Tile:
    """One block of queries by one block of keys. It slices the call's arrays by their named axes.

    `block_index` has the tile's index along "q_len" and along "kv_len". An axis that is left out is taken whole.
    """

    def __init__(self, grid: Grid, block_index: dict[str, Any]) -> None:
        self.grid, self.block_index = grid, block_index
        # Each start is computed once, or XLA would not see that two slices of one array are the same.
        self._starts = {axis: grid.blocks[axis].start(index) for axis, index in block_index.items()}

    def size(self, axis: str) -> int:
        blocks = self.grid.blocks[axis]
        return blocks.size if axis in self.block_index else blocks.length

    def start(self, axis: str) -> Any:
        return self._starts.get(axis, np.int32(0))

    def indices(self, axis: str) -> jax.Array:
        return self.start(axis) + jnp.arange(self.size(axis), dtype=np.int32)

    def is_new(self, axis: str) -> jax.Array | None:
        """A `[size]` mask of the rows that no earlier block covers, or None if that is all of them."""
        blocks = self.grid.blocks[axis]
        if axis not in self.block_index or not blocks.overlaps:
            return None
        return self.indices(axis) >= self.block_index[axis] * blocks.size

    def is_unpadded(self, axis: str) -> jax.Array | None:
        """A `[..., size]` mask of the rows that are not padding, or None if that is all of them."""
        lengths = self.grid.per_sequence(_LENGTHS[axis], None, trailing=1)
        return None if lengths is None else self.along(self.indices(axis), 0) < lengths

    def along(self, rows: jax.Array, trailing: int, between: int = 0) -> jax.Array:
        """Reshapes `[size]` or `[..., size]` to batch axes, `between` axes of size 1, `size` and `trailing` more."""
        batch = rows.shape[:-1] or (1,) * len(self.grid.batch)
        return rows.reshape(*batch, *(1,) * between, rows.shape[-1], *(1,) * trailing)

    def as_queries(self, rows: jax.Array) -> jax.Array:
        """Reshapes one value for each query so that it broadcasts against the scores."""
        return self.along(rows, trailing=1, between=1)

    def as_keys(self, rows: jax.Array) -> jax.Array:
        """Reshapes one value for each key so that it broadcasts against the scores."""
        return self.along(rows, trailing=0, between=2)

    def keep(self, rows: jax.Array | None, axis: str, name: str, x: jax.Array) -> jax.Array:
        """Zeroes all but `rows` along `axis` of `x`, which is laid out as the array `name`."""
        axes = self.grid.problem.axes(primal(name))
        if rows is None:
            return x
        position = axes.index(axis)
        return jnp.where(self.along(rows, len(axes) - position - 1, position), x, jnp.zeros((), x.dtype))

    def take(self, name: str, whole: jax.Array | None = None) -> jax.Array:
        """This tile's slice of the array `name`, or of `whole`, which is laid out like it."""
        whole = self.grid.arrays[name] if whole is None else whole
        sliced = self._sliced_axes(name, whole)
        sizes = [self.size(sliced[i]) if i in sliced else size for i, size in enumerate(whole.shape)]
        if not sliced:
            return whole
        return lax.dynamic_slice(whole, self._origin(name, whole), sizes, allow_negative_indices=False)

    def add(self, name: str, whole: jax.Array, part: jax.Array) -> jax.Array:
        """Adds `part` to this tile's slice of `whole`, leaving out rows that an earlier block covered."""
        sliced = self._sliced_axes(name, whole)
        for axis in sliced.values():
            part = self.keep(self.is_new(axis), axis, name, part)
        total = self.take(name, whole) + part.astype(whole.dtype)
        if not sliced:
            return total
        return lax.dynamic_update_slice(whole, total, self._origin(name, whole), allow_negative_indices=False)

    def _sliced_axes(self, name: str, whole: jax.Array) -> dict[int, str]:
        """The axes of `whole` that the tile slices, by position."""
        axes = enumerate(self.grid.problem.axes(primal(name)), len(self.grid.batch))
        return {i: axis for i, axis in axes if axis in self.block_index and whole.shape[i] not in (1, self.size(axis))}

    def _origin(self, name: str, whole: jax.Array) -> list[Any]:
        sliced = self._sliced_axes(name, whole)
        return [self.start(sliced[i]) if i in sliced else np.int32(0) for i in range(whole.ndim)]


def _loop(count: int, step: Callable[[Any, State], State], state: State) -> State:
    if count == 1:
        return step(np.int32(0), state)
    return lax.scan(lambda state, i: (step(i, state), None), state, jnp.arange(count, dtype=np.int32))[0]
