"""The cases for masks and modifiers. Where cuDNN lacks the feature, it runs the nearest call that it has."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._cli.bench.cases import CUDA, CUDNN, FALLBACK, Case, attention, races
from jaxattn._cli.bench.workload import Contender, Operand, Workload

_DOCUMENT_TOKENS = 2048
_ONE_LONG_SEQUENCE: dict[str, Any] = {"batch": 1, "length": 16384}


def _document_ids(query: jax.Array, *_: jax.Array) -> dict[str, jax.Array]:
    return {"segment_ids": jnp.broadcast_to(jnp.arange(query.shape[1]) // _DOCUMENT_TOKENS, query.shape[:2])}


def _by_mask_mod(*operands: jax.Array, segment_ids: jax.Array, is_causal: bool, **options: Any) -> jax.Array:
    """Masks documents and the future with one `mask_mod`, as a user of FlexAttention would."""

    def mask_mod(batch: jax.Array, head: jax.Array, q_pos: jax.Array, kv_pos: jax.Array) -> jax.Array:
        return (segment_ids[batch, q_pos] == segment_ids[batch, kv_pos]) & (kv_pos <= q_pos)

    return CUDA.function(*operands, mask_mod=mask_mod, **options)


def _unpacked(*operands: jax.Array, **options: Any) -> jax.Array:
    documents = [x.reshape(-1, _DOCUMENT_TOKENS, *x.shape[2:]) for x in operands]
    return CUDNN.function(*documents, **options).reshape(operands[0].shape)


def _documents(ours: Contender) -> Workload:
    peer = dataclasses.replace(CUDNN, name="cuDNN, unpacked", function=_unpacked)
    workload = attention(dataclasses.replace(ours, extras=_document_ids), peer, **_ONE_LONG_SEQUENCE)
    assert workload.flops is not None
    return dataclasses.replace(workload, flops=workload.flops * _DOCUMENT_TOKENS / _ONE_LONG_SEQUENCE["length"])


def _alibi(query: jax.Array, *operands: jax.Array, **options: Any) -> jax.Array:
    heads = query.shape[2]
    slopes = 2.0 ** (-8 * jnp.arange(1, heads + 1) / heads)
    return CUDA.function(query, *operands, score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i), **options)


def _dropout(*operands: jax.Array, **options: Any) -> jax.Array:
    return CUDA.function(*operands, dropout_rate=0.1, dropout_rng=jax.random.key(0), **options)


def _beside_plain(ours: Contender) -> Workload:
    """Times a feature against cuDNN without it.

    That gives another answer, so the fallback checks the kernels' results.
    """
    workload = attention(ours, dataclasses.replace(CUDNN, name="cuDNN, without"))
    return dataclasses.replace(workload, witness=workload.ours.where(implementation=FALLBACK.name))


def _with_bias(bias_batch: int = 1, **sizes: Any) -> Workload:
    workload = attention(is_causal=False, **sizes)
    _, length, heads, _ = workload.operands[0].shape
    bias = Operand((bias_batch, heads, length, length), "bfloat16")
    return dataclasses.replace(workload, operands=(*workload.operands, bias))


def _random_mask(query: jax.Array, *_: jax.Array) -> dict[str, jax.Array]:
    """Returns a dense mask in which no block is empty or full."""
    batch, length = query.shape[:2]
    return {"mask": jax.random.bernoulli(jax.random.key(0), 0.9, (batch, 1, length, length))}


def gpu_cases() -> Iterator[Case]:
    yield from races("features/llama", attention(batch=2, length=8192, heads=32, kv_heads=8))
    yield from races("features/window", attention(window=1024, **_ONE_LONG_SEQUENCE))
    yield from races("features/window-gqa", attention(window=1024, heads=32, kv_heads=8, **_ONE_LONG_SEQUENCE))
    yield from races("features/documents", _documents(CUDA))
    yield from races("features/documents-mask-mod", _documents(dataclasses.replace(CUDA, function=_by_mask_mod)))
    yield from races("features/soft-cap", _beside_plain(CUDA.where(soft_cap=50.0)))
    yield from races("features/alibi", _beside_plain(dataclasses.replace(CUDA, function=_alibi)))
    yield from races("features/dropout", _beside_plain(dataclasses.replace(CUDA, function=_dropout)))
    yield from races("features/bias", _with_bias())
    yield from races("features/bias-t5", _with_bias(batch=32, length=512, heads=12, head_dim=64))
    yield from races("features/bias-unshared", _with_bias(8, batch=8, length=1024, heads=8, head_dim=64))
    masked = (dataclasses.replace(x, extras=_random_mask) for x in (CUDA, CUDNN))
    yield from races("features/mask", attention(*masked, is_causal=False))
