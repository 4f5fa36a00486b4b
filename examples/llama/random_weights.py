"""Makes a `Model` with random weights, quantised or not, in the shapes of a published one. It is for timing."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import gguf
from llama.model import Config, Matrix, Model, Weights, rope_frequencies


@dataclasses.dataclass(frozen=True)
class Shapes:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    is_tied: bool = False
    has_qk_norm: bool = False
    experts: int = 0
    experts_used: int = 0


SHAPES = {
    "smollm2-135m": Shapes(30, 576, 1536, 9, 3, 64, 49152, is_tied=True),
    "llama-3.2-3b": Shapes(28, 3072, 8192, 24, 8, 128, 128256, is_tied=True),
    "qwen3-8b": Shapes(36, 4096, 12288, 32, 8, 128, 151936, has_qk_norm=True),
    "qwen3-30b-a3b": Shapes(48, 2048, 768, 32, 4, 128, 151936, has_qk_norm=True, experts=128, experts_used=8),
}


@dataclasses.dataclass(frozen=True)
class Block:
    """What it takes to make a quantised block of random bytes."""

    weights: int
    size: int
    scales: dict[int, float]
    """Its float16 numbers by their offsets, with values that give the weights a mean near 0 and a deviation of 1."""


BLOCKS = {
    "Q4_0": Block(32, 18, {0: 1 / 4.6}),
    "Q8_0": Block(32, 34, {0: 1 / 74}),
    "Q4_K": Block(256, 144, {0: 1 / 258, 2: 7.5 / 258}),
    "Q6_K": Block(256, 210, {208: 1 / 1366}),
}


def make(shapes: Shapes, dtype: str, qtype: str | None) -> Model:
    """Returns a model whose matrices are all of `qtype`, or if that is None, of `dtype`."""
    config = Config(
        layers=shapes.layers,
        heads=shapes.heads,
        kv_heads=shapes.kv_heads,
        head_dim=shapes.head_dim,
        norm_epsilon=1e-5,
        interleaved_pairs=False,
        context=8192,
        stop_tokens=(),
        has_qk_norm=shapes.has_qk_norm,
        experts_used=shapes.experts_used,
    )
    width, hidden, seeds = shapes.width, shapes.hidden, itertools.count()
    queries, keys = shapes.heads * shapes.head_dim, shapes.kv_heads * shapes.head_dim

    def matrix(*shape: int) -> Matrix:
        # Layers that add little keep tokens distinct, so that they spread over the experts as in a trained model.
        return _matrix(next(seeds), 0.3 * shape[-1] ** -0.5, shape, dtype, qtype)

    def layer() -> Weights:
        stack, suffix = ((shapes.experts,), "_exps") if shapes.experts else ((), "")
        weights: Weights = {name: matrix(keys, width) for name in ("attn_k", "attn_v")}
        weights |= {"attn_q": matrix(queries, width), "attn_output": matrix(width, queries)}
        weights |= {name + suffix: matrix(*stack, hidden, width) for name in ("ffn_gate", "ffn_up")}
        weights |= {"ffn_down" + suffix: matrix(*stack, width, hidden), "attn_norm": gain, "ffn_norm": gain}
        if shapes.experts:
            weights["ffn_gate_inp"] = _matrix(next(seeds), width**-0.5, (shapes.experts, width), "float32", None)
        if shapes.has_qk_norm:
            weights["attn_q_norm"] = weights["attn_k_norm"] = jnp.ones(shapes.head_dim, dtype)
        return weights

    gain, frequencies = jnp.ones(width, dtype), jnp.asarray(rope_frequencies(1e5, shapes.head_dim), jnp.float32)
    embedding = _matrix(next(seeds), 1.0, (shapes.vocabulary, width), dtype, qtype)
    output = None if shapes.is_tied else matrix(shapes.vocabulary, width)
    return Model(config, frequencies, embedding, [layer() for _ in range(shapes.layers)], gain, output)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _matrix(seed: int, deviation: float, shape: tuple[int, ...], dtype: str, qtype: str | None) -> Matrix:
    key = jax.random.key(seed, impl="rbg")
    if qtype is None:
        return (jax.random.bits(key, shape, np.uint8).view(np.int8) * (deviation / 74)).astype(dtype)
    block = BLOCKS[qtype]
    if shape[-1] % block.weights:
        raise ValueError(f"rows of {shape[-1]} weights are not whole {qtype} blocks of {block.weights}; try Q4_0")
    data = jax.random.bits(key, (*shape[:-1], shape[-1] // block.weights, block.size), np.uint8)
    # A random sign for each block cancels what mean its quants have.
    signed = jnp.where(data[..., min(block.scales), None] < 128, deviation, -deviation)
    for offset, scale in block.scales.items():
        data = data.at[..., offset : offset + 2].set((signed * scale).astype(np.float16).view(np.uint8))
    return gguf.QuantizedMatrix.from_bytes(data.reshape(*shape[:-1], -1), qtype)
