"""Checks of KV caches, page tables, lengths and scales, shared by the functions that read and write caches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._ops import arguments, indices, layouts
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._ops.operands import Operands
from jaxattn._problems import MAX_OFFSET, Arrays, accumulator_dtype

QUANTIZED_DTYPES = ("float8_e4m3fn", "int8")


def cache(name: str, x: Any, partner: str, dtype: np.dtype, quantized: tuple[str, ...] = QUANTIZED_DTYPES) -> jax.Array:
    """Checks a cache. It must have one of the `quantized` dtypes, or `dtype`, which is that of argument `partner`."""
    x = arguments.array(name, x)
    if x.dtype.name in quantized:
        return arguments.on_device(x)
    if x.dtype.name not in arguments.FLOAT_DTYPES or jax.dtypes.canonicalize_dtype(x.dtype) != dtype:
        others = f", or {' or '.join(quantized)}" if quantized else ""
        raise BadType(f"{name} must have the dtype of {partner}, {dtype}{others}, but is {x.dtype}.")
    return arguments.on_device(x)


def layout(is_paged: bool, *token: str) -> str:
    """Returns a cache's axes as error messages write them, given the axes of one token."""
    return f"[{', '.join((*(('pages', 'page_size') if is_paged else ('B', 'S')), *token))}]"


def per_sequence(name: str, x: Any, batch: int) -> jax.Array:
    """Checks an array of one integer for each sequence, and returns it as int32 `[B]` or `[1]`."""
    return _int32(arguments.aligned(name, arguments.integers(name, x), (batch,), "[B]"))


def page_table(x: Any, batch: int) -> jax.Array:
    x = arguments.integers("page_table", x)
    if x.ndim != 2 or x.shape[0] != batch:
        raise BadValue(f"page_table must have shape [B, max_pages] with B = {batch}, but has {x.shape}.")
    return _int32(x)


def ragged_indices(lengths: Any, table: Any, cu_q_lens: Any) -> Arrays:
    """Checks the three index arrays of a ragged batch, and returns them by operand name."""
    table, offsets = arguments.integers("page_table", table), arguments.integers("cu_q_lens", cu_q_lens)
    if table.ndim != 2:
        raise BadValue(f"page_table must have shape [B, max_pages], but has {table.shape}.")
    batch = table.shape[0]
    if offsets.shape != (batch + 1,):
        raise BadValue(
            f"cu_q_lens must have shape [B + 1] = ({batch + 1},), where B is the number of page_table's rows, but has "
            f"{offsets.shape}. It holds each sequence's first row, and then the end of the last."
        )
    lengths = jnp.broadcast_to(per_sequence("lengths", lengths, batch), (batch,))
    return {"lengths": lengths, "page_table": _int32(table), "cu_q_lens": _int32(offsets)}


def capacity(cache: jax.Array, table: jax.Array | None) -> int:
    """Returns the most tokens that the cache can hold for one sequence."""
    tokens = cache.shape[1] * (1 if table is None else table.shape[1])
    if isinstance(tokens, int) and tokens > MAX_OFFSET:
        raise BadValue(f"a sequence's cache may have room for {MAX_OFFSET} tokens, but has it for {tokens}.")
    return tokens


def head_scales(name: str, x: Any, kv_heads: int, dtype: np.dtype) -> jax.Array:
    """Checks a scale for all KV heads or for each, and returns it as `[G]` in the accumulator's dtype."""
    x = arguments.array(name, x)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise BadType(f"{name} must hold real numbers, but is {x.dtype}.")
    if x.shape not in ((), (1,), (kv_heads,)):
        wanted = "a scalar" if kv_heads == 1 else f"a scalar or have shape [G] = ({kv_heads},)"
        raise BadValue(f"{name} must be {wanted}, but has shape {x.shape}.")
    if isinstance(x, jax.Array):
        return jnp.broadcast_to(x.astype(accumulator_dtype(dtype)), (kv_heads,))
    if not (abs(x.astype(np.float64)) <= np.finfo(accumulator_dtype(dtype)).max).all():
        raise BadValue(f"{name} must be finite in {accumulator_dtype(dtype)}, but is {x}.")
    return arguments.on_device(np.broadcast_to(x, (kv_heads,)), accumulator_dtype(dtype))


def require_scale(name: str, scale: Any, cache: jax.Array, advice: str) -> None:
    """Raises if an int8 cache has no scale. An FP8 cache needs none, because each value has its own exponent."""
    if scale is None and cache.dtype == np.int8:
        raise BadValue(f"an int8 cache needs {name}=, the value of one integer step. {advice}")


def _int32(x: arguments.Array) -> jax.Array:
    """Converts to int32. Values of another dtype saturate rather than wrap."""
    return arguments.on_device(x if x.dtype == np.int32 else indices.clamp(x, -(2**30), 2**30 - 1))


class CacheOperands(Operands):
    """The operands of an op that reads a KV cache. Add the caches before anything else."""

    def __init__(self, query: Any, lengths: Any, table: Any, query_seq_lengths: Any = None) -> None:
        self._start(query, ("B", "T", "H", "D"), is_paged=table is not None)
        if lengths is not None:
            self.arrays["lengths"] = per_sequence("lengths", lengths, *self.batch)
        if query_seq_lengths is not None:
            self.arrays["q_lengths"] = per_sequence("query_seq_lengths", query_seq_lengths, *self.batch)
        if table is not None:
            self.arrays["page_table"] = page_table(table, *self.batch)

    def add_keys_and_values(self, key_cache: Any, value_cache: Any) -> None:
        """Adds two caches, or one fused cache if `value_cache` is None."""
        key = self._cache("key_cache", key_cache, ("2 G" if value_cache is None else "G", "D"))
        if key.shape[-1] != self.head_dim:
            raise BadValue(f"key_cache must have the query's head dim, {self.head_dim}, but has {key.shape[-1]}.")
        if value_cache is None:
            self._add_fused(key)
            return
        value = self._cache("value_cache", value_cache, ("G", "Dv"))
        if value.shape[:3] != key.shape[:3]:
            raise BadValue(f"value_cache must start with key_cache's axes, {key.shape[:3]}, but has {value.shape}.")
        layouts.check_head_groups(self.arrays["query"].shape, key.shape, layout(self.is_paged, "G", "D"))
        self._add_caches(key=key, value=value)

    def add_latent(self, query_pe: Any, latent: Any, key_pe: Any) -> None:
        query_pe = arguments.floats("query_pe", query_pe)
        if query_pe.dtype != self.dtype:
            raise BadType(f"query_pe must have the dtype of query, {self.dtype}, but is {query_pe.dtype}.")
        if query_pe.shape[:-1] != (rows := self.arrays["query"].shape[:-1]):
            raise BadValue(f"query_pe must have shape [B, T, H, P] with [B, T, H] = {rows}, but has {query_pe.shape}.")
        latent = self._cache("latent", latent, ("D",), quantized=("float8_e4m3fn",))
        key_pe = self._cache("key_pe", key_pe, ("P",), quantized=())
        if latent.shape[-1] != self.head_dim:
            raise BadValue(f"latent must have the query's head dim, {self.head_dim}, but has {latent.shape[-1]}.")
        if key_pe.shape != (wanted := (*latent.shape[:2], query_pe.shape[-1])):
            raise BadValue(f"key_pe must have latent's rows and query_pe's head dim, {wanted}, but has {key_pe.shape}.")
        self.arrays["query_pe"] = query_pe
        self._add_caches(key=jnp.expand_dims(latent, 2), key_pe=jnp.expand_dims(key_pe, 2))

    def add_cache_scales(self, key_scale: Any, value_scale: Any) -> None:
        advice = "Pass the scale that update_cache was given, or 1.0 to read the integers as they are."
        for operand, x in (("key", key_scale), ("value", value_scale)):
            name = f"{operand}_scale"
            require_scale(name, x, self.arrays.get(operand, self.arrays["key"]), advice)
            self.add_head_scales(name, name, x)

    def add_head_scales(self, operand: str, name: str, x: Any) -> None:
        if x is not None:
            self.add_shared(operand, head_scales(name, x, self.arrays["key"].shape[-2], self.dtype))

    def _start(self, query: Any, axes: tuple[str, ...], *, is_paged: bool) -> None:
        query = arguments.floats("query", query)
        if query.ndim != len(axes):
            raise BadValue(f"query must have shape [{', '.join(axes)}], but has {query.shape}.")
        self.arrays = {"query": query}
        self.batch = query.shape[:-3]
        self.q_len, self.heads, self.head_dim = query.shape[-3:]
        self.dtype = np.dtype(query.dtype)
        self.is_paged = is_paged

    def _add_fused(self, fused: jax.Array) -> None:
        *tokens, rows, head_dim = fused.shape
        if rows % 2 or (self.heads % (rows // 2) if rows else self.heads):
            raise BadValue(
                f"with value_cache=None, key_cache must have shape {layout(self.is_paged, '2 G', 'D')}, with each KV "
                f"head's key and then its value, and G must divide H = {self.heads}; but it has {fused.shape}."
            )
        # An Explicit sharding passes through a reshape that splits an axis or joins two, but not one that does both.
        pairs = fused.reshape(*tokens, rows // 2, 2, head_dim)
        self._add_caches(key=pairs.reshape(*tokens, rows // 2, 2 * head_dim))

    def _cache(
        self, name: str, x: Any, row: tuple[str, ...], quantized: tuple[str, ...] = QUANTIZED_DTYPES
    ) -> jax.Array:
        x = cache(name, x, "query", self.dtype, quantized)
        axes = layout(self.is_paged, *row)
        if x.ndim != 2 + len(row):
            raise BadValue(f"{name} must have shape {axes}, but has {x.shape}.")
        if not self.is_paged and x.shape[:1] != self.batch:
            raise BadValue(
                f"{name} must have shape {axes} with the query's B = {self.batch[0]}, but has {x.shape}. "
                "A pool of pages needs page_table=."
            )
        return x

    def _add_caches(self, **caches: jax.Array) -> None:
        self.kv_len = capacity(caches["key"], self.arrays.get("page_table"))
        shared = range(len(self.batch) if self.is_paged else 0)
        self.arrays |= {name: jnp.expand_dims(x, shared) for name, x in caches.items()}


class RaggedOperands(CacheOperands):
    """The operands of `ragged_paged_attention`, which have no batch axis."""

    def __init__(self, query: Any, lengths: Any, table: Any, cu_q_lens: Any) -> None:
        self._start(query, ("N", "H", "D"), is_paged=True)
        self.arrays |= ragged_indices(lengths, table, cu_q_lens)

    def add_tree_mask(self, tree_mask: Any) -> None:
        if tree_mask is None:
            return
        tree_mask = arguments.array("tree_mask", tree_mask)
        if tree_mask.dtype != bool and not jnp.issubdtype(tree_mask.dtype, jnp.integer):
            raise BadType(f"tree_mask must be bool or integer, but is {tree_mask.dtype}.")
        if tree_mask.ndim != 2 or tree_mask.shape[0] != self.q_len:
            raise BadValue(f"tree_mask must have shape [N, W] with N = {self.q_len}, but has {tree_mask.shape}.")
        if tree_mask.shape[1] != 0:
            self.arrays["tree_mask"] = arguments.on_device(tree_mask.astype(bool))

    def add_batch_and_head_indices(self) -> None:
        """Adds only the head indices. The sequences are never sharded, so a back end can count them itself."""
        self.arrays["head_index"] = jnp.arange(self.heads, dtype=np.int32)
