"""Checks of KV caches, page tables, lengths and scales, shared by the functions that read and write caches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._ops import arguments, indices, layouts
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._ops.operands import Operands
from jaxattn._problems import MAX_OFFSET, accumulator_dtype

QUANTIZED_DTYPES = ("float8_e4m3fn", "int8")


def cache(name: str, x: Any, partner: str, dtype: np.dtype, *, may_be_quantized: bool = True) -> jax.Array:
    """Checks a cache. Unless it is quantised, it must have `dtype`, which is that of the argument `partner`."""
    x = arguments.array(name, x)
    if may_be_quantized and x.dtype.name in QUANTIZED_DTYPES:
        return arguments.on_device(x)
    if x.dtype.name not in arguments.FLOAT_DTYPES or jax.dtypes.canonicalize_dtype(x.dtype) != dtype:
        others = f", or {' or '.join(QUANTIZED_DTYPES)}" if may_be_quantized else ""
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

    def __init__(self, query: Any, lengths: Any, table: Any) -> None:
        query = arguments.floats("query", query)
        if query.ndim != 4:
            raise BadValue(f"query must have shape [B, T, H, D], but has {query.shape}.")
        self.arrays = {"query": query}
        self.batch = query.shape[:1]
        self.q_len, self.heads, self.head_dim = query.shape[1:]
        self.dtype = np.dtype(query.dtype)
        self.is_paged = table is not None
        if lengths is not None:
            self.arrays["lengths"] = per_sequence("lengths", lengths, *self.batch)
        if table is not None:
            self.arrays["page_table"] = page_table(table, *self.batch)

    def add_keys_and_values(self, key_cache: Any, value_cache: Any) -> None:
        key = self._cache("key_cache", key_cache, ("G", "D"))
        value = self._cache("value_cache", value_cache, ("G", "Dv"))
        if key.shape[-1] != self.head_dim:
            raise BadValue(f"key_cache must have the query's head dim, {self.head_dim}, but has {key.shape[-1]}.")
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
        latent = self._cache("latent", latent, ("D",), may_be_quantized=False)
        key_pe = self._cache("key_pe", key_pe, ("P",), may_be_quantized=False)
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
            require_scale(name, x, self.arrays[operand], advice)
            self.add_head_scales(name, name, x)

    def add_head_scales(self, operand: str, name: str, x: Any) -> None:
        if x is not None:
            self.add_shared(operand, head_scales(name, x, self.arrays["key"].shape[-2], self.dtype))

    def _cache(self, name: str, x: Any, row: tuple[str, ...], *, may_be_quantized: bool = True) -> jax.Array:
        x = cache(name, x, "query", self.dtype, may_be_quantized=may_be_quantized)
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
        self.arrays |= {name: jnp.expand_dims(x, 0) if self.is_paged else x for name, x in caches.items()}
