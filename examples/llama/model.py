"""A Llama, Qwen3 or Qwen3-MoE model, whose matrices may be quantised. The caller supplies the attention."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import gguf

Matrix = jax.Array | gguf.QuantizedMatrix
Weights = dict[str, Any]
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]
"""Takes the query, key, value and a layer's KV cache, and returns the output and the new cache."""

_DENSE = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    interleaved_pairs: bool
    """Whether the rotary embedding pairs neighbouring channels, as Llama's GGUF files do, or a head's two halves."""
    context: int
    stop_tokens: tuple[int, ...]
    has_qk_norm: bool = False
    """Whether each head's query and key are normalised before they are rotated, as in Qwen3."""
    experts_used: int = 0
    """The experts that each token goes to, or 0 if the feed-forward layers are dense."""

    @property
    def layer_weights(self) -> tuple[str, ...]:
        """GGUF's names for the weights of a layer."""
        attention = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output")
        qk_norm = ("attn_q_norm", "attn_k_norm") if self.has_qk_norm else ()
        return *attention, *qk_norm, "ffn_norm", *(("ffn_gate_inp", *_EXPERTS) if self.experts_used else _DENSE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    config: Config = dataclasses.field(metadata={"static": True})
    frequencies: jax.Array
    """The RoPE frequencies, in radians per position."""
    embedding: Matrix
    layers: list[Weights]
    """Each layer's weights, under GGUF's names. A matrix is `[outputs, inputs]`, after any axis of experts."""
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
                gguf.matmul(h, layer[name]).reshape(*tokens.shape, -1, self.config.head_dim)
                for name in ("attn_q", "attn_k", "attn_v")
            )
            if self.config.has_qk_norm:
                query, key = self._normalise(query, layer["attn_q_norm"]), self._normalise(key, layer["attn_k_norm"])
            out, cache = attend(self._rotate(query, cos, sin), self._rotate(key, cos, sin), value, cache)
            x += gguf.matmul(out.reshape(*tokens.shape, -1), layer["attn_output"])
            return x + self._feed_forward(self._normalise(x, layer["ffn_norm"]), layer), cache

        new_caches = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = apply(x, layer, cache)
            new_caches.append(cache)
        return x, new_caches

    def logits(self, state: jax.Array) -> jax.Array:
        return gguf.matmul(self._normalise(state, self.norm), self.embedding if self.output is None else self.output)

    def _feed_forward(self, x: jax.Array, layer: Weights) -> jax.Array:
        if not self.config.experts_used:
            return _swiglu(x, [layer[name] for name in _DENSE])
        # The router works in float32, because bfloat16 would often make its scores tie.
        scores = gguf.matmul(x.astype(jnp.float32), layer["ffn_gate_inp"])
        scores, experts = jax.lax.top_k(scores, self.config.experts_used)
        outputs = _swiglu(x[..., None, :], [layer[name] for name in _EXPERTS], experts)
        return (jax.nn.softmax(scores)[..., None] * outputs).sum(-2).astype(x.dtype)

    def _normalise(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.config.norm_epsilon)
        return (wide * gain).astype(x.dtype)

    def _rotate(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        # Scores do not depend on the order of the channels, so either kind of pairs may end up in halves.
        a, b = (x[..., ::2], x[..., 1::2]) if self.config.interleaved_pairs else jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _swiglu(x: jax.Array, matrices: list[Matrix], experts: jax.Array | None = None) -> jax.Array:
    gate, up, down = matrices
    hidden = jax.nn.silu(gguf.matmul(x, gate, experts=experts)) * gguf.matmul(x, up, experts=experts)
    return gguf.matmul(hidden, down, experts=experts)


def rope_frequencies(base: float, head_dim: int) -> np.ndarray:
    return base ** (-np.arange(0, head_dim, 2) / head_dim)
