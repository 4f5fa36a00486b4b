"""A Llama-architecture model, whose matrices may be quantised. The caller supplies the attention."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn import gguf

Matrix = jax.Array | gguf.QuantizedMatrix
Weights = dict[str, Any]
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]
"""Takes the query, key, value and a layer's KV cache, and returns the output and the new cache."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    interleaved_pairs: bool
    """Whether the rotary embedding pairs neighbouring channels, as GGUF files do, or a head's two halves."""
    context: int
    stop_tokens: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    config: Config = dataclasses.field(metadata={"static": True})
    frequencies: jax.Array
    """The RoPE frequencies, in radians per position."""
    embedding: Matrix
    layers: list[Weights]
    """Each layer's weights, under GGUF's names. A matrix is `[outputs, inputs]`."""
    norm: jax.Array
    output: Matrix | None
    """The LM head, or None if it is tied to the embedding."""

    @property
    def dtype(self) -> jnp.dtype:
        return self.norm.dtype

    def states(self, tokens: jax.Array, start: jax.Array, caches: list[Any], attend: Attend) -> tuple[jax.Array, Any]:
        """Returns the last layer's output for `tokens [B, T]`, which begin at `start [B]`, and the new KV caches."""
        rows = self.embedding[tokens]
        x = gguf.dequantize(rows, self.dtype) if isinstance(rows, gguf.QuantizedMatrix) else rows
        positions = start[:, None] + jnp.arange(tokens.shape[1])
        angles = positions[..., None, None] * self.frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        @jax.jit  # Layers of the same types are then traced only once.
        def apply(x: jax.Array, layer: Weights, cache: Any) -> tuple[jax.Array, Any]:
            h = self._normalise(x, layer["attn_norm"])
            query, key, value = (
                linear(h, layer[name]).reshape(*tokens.shape, -1, self.config.head_dim)
                for name in ("attn_q", "attn_k", "attn_v")
            )
            out, cache = attend(self._rotate(query, cos, sin), self._rotate(key, cos, sin), value, cache)
            x += linear(out.reshape(*tokens.shape, -1), layer["attn_output"])
            h = self._normalise(x, layer["ffn_norm"])
            h = jax.nn.silu(linear(h, layer["ffn_gate"])) * linear(h, layer["ffn_up"])
            return x + linear(h, layer["ffn_down"]), cache

        new_caches = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = apply(x, layer, cache)
            new_caches.append(cache)
        return x, new_caches

    def logits(self, state: jax.Array) -> jax.Array:
        return linear(self._normalise(state, self.norm), self.embedding if self.output is None else self.output)

    def _normalise(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.config.norm_epsilon)
        return (wide * gain).astype(x.dtype)

    def _rotate(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        # Scores do not depend on the order of the channels, so either kind of pairs may end up in halves.
        a, b = (x[..., ::2], x[..., 1::2]) if self.config.interleaved_pairs else jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def linear(x: jax.Array, w: Matrix) -> jax.Array:
    return gguf.matmul(x, w) if isinstance(w, gguf.QuantizedMatrix) else jnp.einsum("...k,nk->...n", x, w)
