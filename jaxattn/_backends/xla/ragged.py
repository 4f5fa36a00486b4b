"""`ragged_paged_attention`, as calls of `decode_attention`'s forward pass whose memory follows the number of tokens.

The sequences with one row go together, as one batch. A loop takes the others one tile of rows at a time.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common import ragged_rows
from jaxattn._backends.xla import decode
from jaxattn._mods import tracing
from jaxattn._problems import MAX_LENGTH, Arrays
from jaxattn._problems.decode import Decode, RaggedDecode

_TILE_ROWS = 64
_BY_ROW = ("query", "tree_mask")
_GATHERED = (*_BY_ROW, "lengths", "page_table", "cu_q_lens")


def forward(problem: RaggedDecode, arrays: Arrays, batch: tuple[int, ...]) -> Arrays:
    rows, batch_size = arrays["query"].shape[-3], arrays["page_table"].shape[-2]
    offsets = jnp.broadcast_to(arrays["cu_q_lens"], (*batch, batch_size + 1))
    call = _Call(problem, arrays, batch, offsets[..., :-1], ragged_rows.counts(offsets, rows))
    results = call.padding(rows)
    if 0 in (*batch, rows, batch_size):
        return results

    every = jnp.broadcast_to(jnp.arange(batch_size, dtype=np.int32), call.counts.shape)
    singles = _Tiles(every, jnp.zeros_like(every), (call.counts == 1).astype(np.int32), 1)
    results = call.with_rows(results, singles, call.attend(singles))

    size = min(rows, _TILE_ROWS) if isinstance(rows, int) else _TILE_ROWS
    tile_counts = jnp.where(call.counts > 1, -(-call.counts // size), 0)
    tile_ends = jnp.cumsum(tile_counts, -1, np.int32)

    # Differentiating the loop then saves nothing but its index.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run_tile(index: jax.Array, tile: _Tiles) -> Arrays:
        skipped = {name: jnp.expand_dims(x, len(batch)) for name, x in call.padding(size).items()}
        return lax.cond((index < tile_ends[..., -1]).any(), lambda: call.attend(tile), lambda: skipped)

    def step(results: Arrays, index: jax.Array) -> tuple[Arrays, None]:
        sequence = (tile_ends[..., :-1] <= index).sum(-1, np.int32, keepdims=True)
        first = (index - _pick(tile_ends - tile_counts, sequence)) * size
        tile = _Tiles(
            sequence, first, jnp.where(index < tile_ends[..., -1:], _pick(call.counts, sequence) - first, 0), size
        )
        # The results stay outside the conditional, which would copy them.
        return call.with_rows(results, tile, run_tile(index, tile)), None

    most_tiles = rows // size + jax.core.min_dim(batch_size, (rows + 1) // 2)
    return results if rows == 1 else lax.scan(step, results, jnp.arange(most_tiles, dtype=np.int32))[0]


backward = functools.partial(decode.backward, forward=forward)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Tiles:
    """`M` runs of up to `size` rows, each within one sequence. The arrays are `[..., M]`."""

    sequences: jax.Array
    first: jax.Array
    """The tile's first row, counted within its sequence."""
    remaining: jax.Array
    """The sequence's rows from there on, or 0 for a tile that is not to run."""
    size: int = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class _Call:
    problem: RaggedDecode
    arrays: Arrays
    batch: tuple[int, ...]
    first_rows: jax.Array
    counts: jax.Array

    def padding(self, rows: int) -> Arrays:
        """Returns the results of so many rows of padding."""
        query, dtypes = self.arrays["query"], self.problem.result_dtypes(self.arrays)
        shape = (*self.batch, rows, query.shape[-2])
        results = {
            "out": jnp.zeros((*shape, self.arrays.get("value", query).shape[-1]), dtypes["out"]),
            "lse": jnp.full(shape, -jnp.inf, dtypes["lse"]),
        }
        return {name: tracing.vary(x, tracing.varying_axes([query])) for name, x in results.items()}

    def attend(self, tiles: _Tiles) -> Arrays:
        """Runs the tiles as a batch of `M` sequences with padded queries. The results are `[..., M, size, ...]`."""
        arrays, rank = self.arrays, len(self.batch)
        lengths = jnp.clip(_pick(arrays["lengths"], tiles.sequences), 0, MAX_LENGTH)
        operands = {name: jnp.expand_dims(x, rank) for name, x in arrays.items() if name not in _GATHERED}
        operands |= {name: _pick(x, self._rows(tiles), rank) for name, x in arrays.items() if name in _BY_ROW}
        operands |= {
            "page_table": _pick(arrays["page_table"], tiles.sequences),
            "lengths": jnp.where(tiles.remaining > 0, lengths, 0),
            "q_lengths": tiles.remaining,
            "batch_index": tiles.sequences,
        }
        if "tree_mask" in arrays:
            counts = _pick(self.counts, tiles.sequences)
            operands["tree_start"] = jnp.where(counts <= arrays["tree_mask"].shape[-1], lengths - counts, MAX_LENGTH)
        return decode.forward(Decode(**vars(self.problem)), operands, tiles.sequences.shape)

    def with_rows(self, results: Arrays, tiles: _Tiles, parts: Arrays) -> Arrays:
        """Writes the real rows of what `attend` gave for the tiles into the results."""

        def put(whole: jax.Array, rows: jax.Array, part: jax.Array) -> jax.Array:
            return whole.at[rows].set(part, mode="drop")

        for _ in self.batch:
            put = jax.vmap(put)
        is_real = jnp.arange(tiles.size, dtype=np.int32) < tiles.remaining[..., None]
        rows = jnp.where(is_real, self._rows(tiles), self.arrays["query"].shape[-3])
        return {name: put(x, rows, parts[name]) for name, x in results.items()}

    def _rows(self, tiles: _Tiles) -> jax.Array:
        first = _pick(self.first_rows, tiles.sequences) + tiles.first
        return first[..., None] + jnp.arange(tiles.size, dtype=np.int32)


def _pick(x: jax.Array, indices: jax.Array, axis: int | None = None) -> jax.Array:
    """Indexes the first axis of `x` after the batch axes. By default those are all but the last axis of `indices`."""
    axis = indices.ndim - 1 if axis is None else axis
    x = jnp.expand_dims(x, range(axis, indices.ndim - 1))
    spread = jnp.expand_dims(indices, range(indices.ndim, x.ndim))
    return jnp.take_along_axis(x, spread, indices.ndim - 1, mode="clip")
