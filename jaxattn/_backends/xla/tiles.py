"""Cuts a call into tiles of queries by keys, and loops over those that can hold a visible score.

The loops are scans with a `cond` inside, not loops with dynamic bounds, because second derivatives transpose them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._mods import tracing
from jaxattn._problems import Arrays, Scores, accumulator_dtype, primal

State = TypeVar("State")

_LENGTHS = {"q_len": "q_lengths", "kv_len": "kv_lengths"}


@dataclasses.dataclass(frozen=True)
class Blocks:
    """An axis in `count` blocks of `size` rows. The last overlaps the one before it, so nothing is ever padded."""

    length: int
    size: int
    count: int

    @classmethod
    def of(cls, length: int, largest: int | None) -> "Blocks":
        if largest is None or not isinstance(length, int) or length <= largest:
            return cls(length, length, 1)
        count = -(-length // largest)
        return cls(length, min(-(-length // (16 * count)) * 16, largest), count)

    @property
    def overlap(self) -> bool:
        return self.count * self.size != self.length


class Grid:
    """The tiles of one call. `block_q` and `block_kv` bound their sides; None takes the whole axis."""

    def __init__(
        self, problem: Scores, arrays: Arrays, batch: tuple[int, ...], block_q: int | None, block_kv: int | None
    ) -> None:
        self.problem, self.arrays, self.batch = problem, arrays, batch
        self.q_len, self.heads = arrays["query"].shape[-3:-1]
        self.kv_len, self.kv_heads, self.value_dim = arrays["value"].shape[-3:]
        self.dtype = arrays["query"].dtype
        self.accumulator = accumulator_dtype(self.dtype)
        # 16-bit factors are widened on loading. These precisions lose none of their bits, on a GPU or a TPU.
        exact = {"bfloat16": lax.Precision.DEFAULT, "float16": lax.Precision.HIGH, "float64": lax.Precision.HIGHEST}
        self.precision = exact.get(self.dtype.name, problem.precision)
        self.blocks = {"q_len": Blocks.of(self.q_len, block_q), "kv_len": Blocks.of(self.kv_len, block_kv)}
        self.has_rows = 0 not in (*batch, self.q_len, self.heads)

    def vary(self, x: Any) -> jax.Array:
        """Inside `shard_map`, gives a value made here the type of one computed from the operands."""
        return tracing.vary(x, tracing.varying_axes([self.arrays["query"]]))

    def zeros(self, *shape: int, dtype: Any = None) -> jax.Array:
        """With the batch axes in front."""
        return self.vary(jnp.zeros(self.batch + shape, dtype or self.accumulator))

    def per_item(self, name: str, default: Any, trailing: int = 0) -> Any:
        """An operand with only batch axes, followed by axes of size 1; or `default` if the call has none."""
        return self.arrays[name][(..., *[None] * trailing)] if name in self.arrays else default

    def over_rows(self, visit: Callable[["Tile", State], State], state: State) -> State:
        """Folds `visit` over the blocks of queries, each as a tile of all the keys."""
        if not self.has_rows:
            return state

        # Differentiating the loop then keeps one block's scores at a time.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(number: Any, state: State) -> State:
            return visit(Tile(self, {"q_len": number}), state)

        return _loop(self.blocks["q_len"].count, step, state)

    def over_keys(self, rows: "Tile", visit: Callable[["Tile", State], State], state: State) -> State:
        """Folds `visit` over a run of tiles that holds all the keys that `rows` see."""
        if self.kv_len == 0:
            return state
        keys, (left, right) = self.blocks["kv_len"], self.problem.window
        first, count = 0, keys.count
        offset = self.per_item("q_offset", self.problem.q_offset)
        if count > 1 and left is not None and right is not None and np.size(offset) == 1:
            reach = self.blocks["q_len"].size + left + right
            count = min(count, -(-reach // keys.size) + 1) if isinstance(reach, int) else count
            first_key = rows.start("q_len") + jnp.reshape(offset, ()) - left
            first = jnp.clip(first_key // keys.size, 0, keys.count - count).astype(np.int32)  # type: ignore[assignment]
        return _loop(count, lambda i, state: visit(Tile(self, rows.numbers | {"kv_len": first + i}), state), state)


@dataclasses.dataclass(frozen=True)
class Tile:
    grid: Grid
    numbers: dict[str, Any]
    """Which block of "q_len" and of "kv_len" this is. An axis that is left out is taken whole."""

    def size(self, axis: str) -> int:
        blocks = self.grid.blocks[axis]
        return blocks.size if axis in self.numbers else blocks.length

    def start(self, axis: str) -> Any:
        blocks = self.grid.blocks[axis]
        if axis not in self.numbers or blocks.count == 1:
            return np.int32(0)
        return jnp.minimum(self.numbers[axis] * blocks.size, blocks.length - blocks.size)

    def indices(self, axis: str) -> jax.Array:
        return self.start(axis) + jnp.arange(self.size(axis), dtype=np.int32)

    def is_new(self, axis: str) -> jax.Array | None:
        """`[size]`: the rows that no earlier block holds, or None for all."""
        blocks = self.grid.blocks[axis]
        if axis not in self.numbers or not blocks.overlap:
            return None
        return self.indices(axis) >= self.numbers[axis] * blocks.size

    def is_real(self, axis: str) -> jax.Array | None:
        """`[..., size]`: the rows that are not padding, or None for all."""
        lengths = self.grid.per_item(_LENGTHS[axis], None, trailing=1)
        return None if lengths is None else self.along(self.indices(axis), 0) < lengths

    def along(self, rows: jax.Array, trailing: int, between: int = 0) -> jax.Array:
        """Reshapes `[size]` or `[..., size]` to batch axes, `between` axes of size 1, `size` and `trailing` more."""
        batch = rows.shape[:-1] or (1,) * len(self.grid.batch)
        return rows.reshape(*batch, *(1,) * between, rows.shape[-1], *(1,) * trailing)

    def keep(self, rows: jax.Array | None, axis: str, name: str, x: jax.Array) -> jax.Array:
        """Zeroes all but `rows` along `axis` of `x`, which is laid out as the array `name`."""
        axes = self.grid.problem.axes(primal(name))
        if rows is None:
            return x
        position = axes.index(axis)
        return jnp.where(self.along(rows, len(axes) - position - 1, position), x, jnp.zeros((), x.dtype))

    def take(self, name: str, whole: jax.Array | None = None) -> jax.Array:
        """This tile's part of the array `name`, or of `whole`, which is laid out like it."""
        whole = self.grid.arrays[name] if whole is None else whole
        cuts = self._cuts(name, whole)
        sizes = [self.size(cuts[i]) if i in cuts else size for i, size in enumerate(whole.shape)]
        return (
            lax.dynamic_slice(whole, self._corner(name, whole), sizes, allow_negative_indices=False) if cuts else whole
        )

    def add(self, name: str, whole: jax.Array, part: jax.Array) -> jax.Array:
        """Adds the rows of `part` that are new to this tile's part of `whole`."""
        cuts = self._cuts(name, whole)
        for axis in cuts.values():
            part = self.keep(self.is_new(axis), axis, name, part)
        total = self.take(name, whole) + part.astype(whole.dtype)
        if not cuts:
            return total
        return lax.dynamic_update_slice(whole, total, self._corner(name, whole), allow_negative_indices=False)

    def _cuts(self, name: str, whole: jax.Array) -> dict[int, str]:
        """The axes of `whole` that the tile divides, by position."""
        axes = enumerate(self.grid.problem.axes(primal(name)), len(self.grid.batch))
        return {i: axis for i, axis in axes if axis in self.numbers and whole.shape[i] not in (1, self.size(axis))}

    def _corner(self, name: str, whole: jax.Array) -> list[Any]:
        cuts = self._cuts(name, whole)
        return [self.start(cuts[i]) if i in cuts else np.int32(0) for i in range(whole.ndim)]


def _loop(count: int, step: Callable[[Any, State], State], state: State) -> State:
    if count == 1:
        return step(np.int32(0), state)
    return lax.scan(lambda state, i: (step(i, state), None), state, jnp.arange(count, dtype=np.int32))[0]
