"""Checks an attention op's arrays, and collects them in the form that `jaxattn._problems` describes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._ops import arguments, indices, layouts, traced_options
from jaxattn._ops.arguments import Array, BadType, BadValue, describe
from jaxattn._problems import MAX_LENGTH, MAX_OFFSET, Arrays, accumulator_dtype

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Operands:
    """The arrays of one call, by operand name.

    Each `add_` method checks an argument, which may be None, and adds it to `arrays`. If the argument has a static
    part, the method returns that, for the problem to hold.
    """

    def __init__(self, query: Any, key: Any, value: Any) -> None:
        given = {"query": query, "key": key, "value": value}
        self.arrays: Arrays = {name: arguments.floats(name, x) for name, x in given.items()}
        query, key, value = self.arrays.values()
        _check_together(query, key, value)
        self.batch: tuple[int, ...] = query.shape[:-3]
        self.q_len, self.heads, self.head_dim = query.shape[-3:]
        self.kv_len: int = key.shape[-3]
        self.dtype = np.dtype(query.dtype)
        self._given_lengths: dict[str, Array] = {}
        self._add("key", key, key.shape[-3:], "[..., S, G, D]")
        self._add("value", value, value.shape[-3:], "[..., S, G, Dv]")

    def add_shared(self, name: str, x: jax.Array) -> None:
        """Adds an array that all sequences of the batch share."""
        self.arrays[name] = jnp.expand_dims(x, range(len(self.batch)))

    def add_bias(self, bias: Any) -> None:
        if bias is None:
            return
        bias = arguments.array("bias", bias)
        if jnp.issubdtype(bias.dtype, jnp.integer):
            bias = bias.astype(accumulator_dtype(self.dtype))
        if not jnp.issubdtype(bias.dtype, jnp.floating):
            hint = " Pass an array that says which keys to keep as mask=." if bias.dtype == bool else ""
            raise BadType(f"bias must have a float dtype, but is {bias.dtype}.{hint}")
        if bias.dtype == np.float64 and self.dtype != np.float64:
            bias = _saturate_to_float32(bias)
        self._add_per_score("bias", bias)

    def add_mask(self, mask: Any) -> None:
        if mask is None:
            return
        mask = arguments.array("mask", mask)
        if mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.integer):
            raise BadType(
                f"mask must be bool or integer, but is {mask.dtype}. Pass values to add to the scores as bias=, "
                "and zeros and ones as mask > 0."
            )
        self._add_per_score("mask", mask if mask.dtype == bool else mask.astype(bool))

    def add_block_mask(self, block_mask: Any, block_size: Any) -> tuple[int, int] | None:
        """Returns the queries and the keys in a block, or None if there is no block mask."""
        sizes = indices.both_sides(block_size)
        if len(sizes) != 2:
            raise BadValue(f"block_size must be an int or a pair (rows, columns), but is {describe(block_size)}.")
        rows, columns = (min(arguments.positive_int("block_size", size), MAX_OFFSET) for size in sizes)
        if block_mask is None:
            return None
        block_mask = arguments.array("block_mask", block_mask)
        if block_mask.dtype != bool and not jnp.issubdtype(block_mask.dtype, jnp.integer):
            raise BadType(f"block_mask must be bool or integer, but is {block_mask.dtype}.")
        blocks = (self.heads, (self.q_len + rows - 1) // rows, (self.kv_len + columns - 1) // columns)
        axes = f"[..., H, ceil(T / {rows}), ceil(S / {columns})]"
        self._add("block_mask", block_mask if block_mask.dtype == bool else block_mask.astype(bool), blocks, axes)
        return rows, columns

    def add_scale(self, scale: Any) -> float | None:
        """Returns the softmax scale, or None if it is traced and so becomes an operand."""
        accumulator = accumulator_dtype(self.dtype)
        if scale is None:
            if isinstance(self.head_dim, int):
                return max(self.head_dim, 1) ** -0.5
            scale = jnp.asarray(self.head_dim, accumulator) ** -0.5
        if isinstance(scale := arguments.real_scalar("scale", scale), jax.core.Tracer):
            self.add_shared("scale", scale.reshape(()).astype(accumulator))
            return None
        if abs(value := arguments.finite_number("scale", scale)) > float(np.finfo(accumulator).max):
            raise BadValue(f"scale must be finite in {accumulator}, but is {value}.")
        return value

    def add_lengths(self, query_seq_lengths: Any, key_value_seq_lengths: Any) -> None:
        for operand, name, x, limit in (
            ("q_lengths", "query_seq_lengths", query_seq_lengths, self.q_len),
            ("kv_lengths", "key_value_seq_lengths", key_value_seq_lengths, self.kv_len),
        ):
            if x is not None:
                self._given_lengths[operand] = x = self._per_sequence(name, x)
                self.arrays[operand] = indices.lengths(x, limit)

    def add_positions(
        self, q_offset: Any, sides: tuple[traced_options.Side, traced_options.Side], *, are_read: bool = False
    ) -> tuple[int | None, indices.Window]:
        """Returns the query offset, or None if it becomes an operand, and the window. Add the lengths first.

        `are_read` says that a modifier or dropout reads the positions, so that they matter beyond the window.
        """
        offset: Any = arguments.static_int(q_offset) if isinstance(q_offset, int | np.generic | np.ndarray) else None
        if isinstance(q_offset, str):
            if q_offset != "end":
                raise BadValue(f"q_offset must be an int, an integer array or 'end', but is {q_offset!r}.")
            # A length past the end of its array still sets the queries' positions, or an overrun would shift them.
            given = {name: indices.lengths(x, MAX_LENGTH) for name, x in self._given_lengths.items()}
            ends = given.get("kv_lengths", self.kv_len), given.get("q_lengths", self.q_len)
            if any(isinstance(x, jax.Array) for x in ends):
                ends = arguments.on_device(ends[0], np.int32), arguments.on_device(ends[1], np.int32)
            q_offset = ends[0] - ends[1]
            offset = q_offset if isinstance(q_offset, int) else None
        if offset is None:
            offset = self._per_sequence(
                "q_offset", jnp.asarray(q_offset) if jax.export.is_symbolic_dim(q_offset) else q_offset
            )
        longest = max((size for size in (self.q_len, self.kv_len) if isinstance(size, int)), default=0)
        left, right = sides
        if isinstance(left, jax.Array) or isinstance(right, jax.Array):
            offset, window, traced = traced_options.within_range(offset, sides, longest, are_read)
            self.arrays["window_sides"] = jnp.expand_dims(traced, range(len(self.batch) + 1 - traced.ndim))
        else:
            offset, window = indices.within_range(offset, (left, right), longest, are_read)
        if isinstance(offset, int):
            return offset, window
        self.arrays["q_offset"] = arguments.on_device(offset, np.int32)
        return None, window

    def add_segments(self, segment_ids: Any) -> None:
        if segment_ids is None:
            return
        if not _is_pair(segment_ids):
            if self.q_len != self.kv_len:
                hint = self._layout_hint(getattr(segment_ids, "shape", ())[-1:] == (self.heads,))
                raise BadValue(
                    f"segment_ids must be a pair ([..., T], [..., S]) when T = {self.q_len} and S = {self.kv_len} "
                    f"differ, but is {describe(segment_ids)}.{hint}"
                )
            segment_ids = (segment_ids, segment_ids)
        sides = []
        for ids, size, axes in zip(segment_ids, (self.q_len, self.kv_len), ("[..., T]", "[..., S]"), strict=True):
            ids = arguments.integers("segment_ids", ids)
            if ids.shape[-1:] != (size,):
                hint = self._layout_hint(ids.shape[-1:] == (self.heads,))
                raise BadValue(
                    f"segment_ids must have shape {axes} = {(*self.batch, size)}, but has {ids.shape}.{hint}"
                )
            sides.append(arguments.aligned("segment_ids", ids, (*self.batch, size), axes))
        self.arrays["q_segments"], self.arrays["kv_segments"] = indices.segments(*sides)

    def add_sinks(self, sinks: Any) -> None:
        if sinks is None:
            return
        sinks = arguments.floats("sinks", sinks)
        if sinks.shape != (self.heads,):
            hint = self._layout_hint(sinks.shape == (self.q_len,))
            raise BadValue(f"sinks must have shape [H] = ({self.heads},), but has {sinks.shape}.{hint}")
        self.add_shared("sinks", sinks.astype(accumulator_dtype(self.dtype)))

    def add_dropout(self, rate: Any, rng: Any) -> float:
        rate = arguments.finite_number("dropout_rate", rate)
        if not 0 <= rate < 1:
            raise BadValue(f"dropout_rate must be at least 0 and below 1, but is {rate}.")
        if rate:
            self.add_shared("dropout_seed", jax.random.bits(_one_key(rng), (2,), np.uint32))
        return rate

    def add_batch_and_head_indices(self) -> None:
        """Adds the batch and head indices that modifiers and dropout read."""
        self.arrays["batch_index"] = jnp.arange(math.prod(self.batch), dtype=np.int32).reshape(self.batch)
        self.add_shared("head_index", jnp.arange(self.heads, dtype=np.int32))

    def drop_batch_and_head_indices(self) -> None:
        self.arrays = {name: x for name, x in self.arrays.items() if name not in ("batch_index", "head_index")}

    def _add(self, name: str, x: Array, core: tuple[int, ...], axes: str, hint: str = "") -> None:
        x = arguments.aligned(name, x, self.batch + core, axes, hint)
        self.arrays[name] = arguments.on_device(x)

    def _add_per_score(self, name: str, x: Array) -> None:
        hint = layouts.scores_hint(name, x.shape, self.arrays["query"].shape, self.kv_len, self.arrays["key"].shape[-2])
        self._add(name, x, (self.heads, self.q_len, self.kv_len), "[..., H, T, S]", hint)

    def _layout_hint(self, fits_if_swapped: bool) -> str:
        return layouts.heads_first_hint(self.arrays["query"].shape) if fits_if_swapped else ""

    def _per_sequence(self, name: str, x: Any) -> Array:
        return arguments.aligned(name, arguments.integers(name, x), self.batch, "the batch shape [...]")


def _check_together(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    axes = {"query": "[..., T, H, D]", "key": "[..., S, G, D]", "value": "[..., S, G, Dv]"}
    for (name, layout), x in zip(axes.items(), (query, key, value), strict=True):
        if x.ndim < 3:
            raise BadValue(f"{name} must have shape {layout}, but has {x.shape}.")
        if x.dtype != query.dtype:
            raise BadType(f"{name} must have the query's dtype, {query.dtype}, but is {x.dtype}.")
        # As in jax.nn, leading axes of size 1 make no difference.
        if (1,) * query.ndim + x.shape[:-3] != (1,) * x.ndim + query.shape[:-3]:
            raise BadValue(f"{name} must have the query's batch shape, {query.shape[:-3]}, but has {x.shape[:-3]}.")
    if key.shape[-1] != (head_dim := query.shape[-1]):
        raise BadValue(f"key must have the query's head dim, {head_dim}, but has {key.shape[-1]}.")
    if value.shape[-3:-1] != key.shape[-3:-1]:
        hint = layouts.HEADS_FIRST if value.shape[-2:-4:-1] == key.shape[-3:-1] else ""
        raise BadValue(
            f"value must have the key's length and heads, {key.shape[-3:-1]}, but has {value.shape[-3:-1]}.{hint}"
        )
    layouts.check_head_groups(query.shape, key.shape, axes["key"])


def _saturate_to_float32(x: Array) -> Array:
    """Narrows a bias to float32. A finite value must stay finite, because minus infinity would mask its key."""
    if isinstance(x, np.ndarray):
        return np.where(np.isfinite(x), x.clip(-_FLOAT32_MAX, _FLOAT32_MAX), x).astype(np.float32)
    return _saturate_on_device(x)


@functools.partial(jax.jit, inline=True)
def _saturate_on_device(x: jax.Array) -> jax.Array:
    fixed = lax.stop_gradient(x)
    return jnp.where(jnp.isfinite(x), fixed.clip(-_FLOAT32_MAX, _FLOAT32_MAX) + (x - fixed), x).astype(np.float32)


def _is_pair(ids: Any) -> bool:
    """Whether segment ids are a pair for queries and keys.

    Nested lists are one array, as everywhere in NumPy; a tuple or a list of two arrays is a pair.
    """
    if not isinstance(ids, tuple | list) or len(ids) != 2:
        return False
    return all(getattr(x, "ndim", 0) > 0 or (isinstance(ids, tuple) and isinstance(x, tuple | list)) for x in ids)


def _one_key(rng: Any) -> jax.Array:
    key = rng
    if isinstance(rng, jax.Array | np.ndarray) and rng.dtype == np.uint32:
        try:
            key = jax.random.wrap_key_data(jnp.asarray(rng))
        except TypeError:
            key = None
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ()):
        error = BadValue if rng is None else BadType
        raise error(f"dropout_rng must be one PRNG key when dropout_rate is not 0, but is {describe(rng)}.")
    return key
