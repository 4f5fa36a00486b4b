"""Real models' masks. Each is timed against our own call with the same mask spelt in the easiest way, or with none."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._cli.bench.cases import CUDA, FALLBACK, Case, Shape, races
from jaxattn._cli.bench.workload import Contender, Workload

Extras = Callable[..., dict[str, Any]]

_VIDEO = Shape(batch=1, length=32768, heads=12, is_causal=False)
_GEMMA = Shape(batch=2, length=8192, heads=8, kv_heads=4, window=1024)
_PACKED = Shape(batch=1, length=16384, heads=64, kv_heads=8, head_dim=64)
_BERT = Shape(batch=64, length=512, heads=12, head_dim=64, is_causal=False)
_LONGFORMER = Shape(batch=2, length=16384, heads=12, head_dim=64, is_causal=False)
_STREAMING = Shape(batch=1, length=16384, heads=32, kv_heads=8)
_GLOBAL_TOKENS, _REACH = 64, 256
_SINK_TOKENS, _RECENT_TOKENS = 4, 1024
_DOCUMENTS, _PADDING = 32, 64
_SHORTEST = 64


def _with(extras: Extras, name: str = CUDA.name, **options: Any) -> Contender:
    return dataclasses.replace(CUDA.where(**options), name=name, extras=extras)


def _workload(shape: Shape, ours: Contender, peer: Contender, share: float = 1) -> Workload:
    """`share` is the part of the shape's scores that the mask keeps."""
    return Workload(ours, peer, shape.operands(), (shape.out(),), shape.flops() * share)


def _sparse_blocks(size: int, *_: jax.Array) -> dict[str, jax.Array]:
    """Keeps the diagonal, and a random eighth of each head's blocks."""
    count = _VIDEO.length // size
    is_drawn = jax.random.bernoulli(jax.random.key(0), 1 / 8, (_VIDEO.heads, count, count))
    return {"block_mask": is_drawn | jnp.eye(count, dtype=bool)}


def _by_mask_mod(*operands: jax.Array, block_mask: jax.Array, block_size: int, **options: Any) -> jax.Array:
    def mask_mod(batch: jax.Array, head: jax.Array, q_pos: jax.Array, kv_pos: jax.Array) -> jax.Array:
        return block_mask[head, q_pos // block_size, kv_pos // block_size]

    return CUDA.function(*operands, mask_mod=mask_mod, **options)


def _video(size: int) -> Iterator[Case]:
    ours = _with(functools.partial(_sparse_blocks, size), block_size=size)
    share = 1 / 8 + 7 / 8 * size / _VIDEO.length
    workload = _workload(_VIDEO, ours, dataclasses.replace(CUDA, name="ours, dense"), share)
    workload = dataclasses.replace(workload, witness=ours.where(implementation=FALLBACK.name))
    yield from races(f"models/video-{size}", workload)
    by_mask_mod = dataclasses.replace(ours, function=_by_mask_mod)
    yield from races(f"models/video-{size}-mask-mod", dataclasses.replace(workload, ours=by_mask_mod))


def _near_or_global(batch: Any, head: Any, q_pos: Any, kv_pos: Any) -> Any:
    return (abs(q_pos - kv_pos) <= _REACH) | (q_pos < _GLOBAL_TOKENS) | (kv_pos < _GLOBAL_TOKENS)


def _recent_or_sink(batch: Any, head: Any, q_pos: Any, kv_pos: Any) -> Any:
    return (q_pos - kv_pos < _RECENT_TOKENS) | (kv_pos < _SINK_TOKENS)


def _beside_its_window(shape: Shape, mask_mod: Callable[..., Any], window: tuple[int, int], seen: int) -> Workload:
    """A sliding window with a few tokens that are seen from everywhere. A query sees about `seen` keys."""
    ours = CUDA.where(is_causal=shape.is_causal, mask_mod=mask_mod)
    peer = dataclasses.replace(CUDA.where(is_causal=shape.is_causal, local_window_size=window), name="ours, window")
    workload = _workload(shape, ours, peer, seen / shape.length * (2 if shape.is_causal else 1))
    return dataclasses.replace(workload, witness=ours.where(implementation=FALLBACK.name))


def _gemma() -> Workload:
    assert _GEMMA.window is not None
    left = _GEMMA.window - 1

    def traced(*operands: jax.Array, left: jax.Array, **options: Any) -> jax.Array:
        return CUDA.function(*operands, local_window_size=(left, 0), **options)

    ours = dataclasses.replace(_with(lambda *_: {"left": jnp.int32(left)}, is_causal=True), function=traced)
    peer = dataclasses.replace(CUDA.where(is_causal=True, local_window_size=(left, 0)), name="ours, static")
    return _workload(_GEMMA, ours, peer)


def _document_ids(padding_id: int, *_: jax.Array) -> dict[str, jax.Array]:
    ids = 1 + jnp.arange(_PACKED.length) // ((_PACKED.length - _PADDING) // _DOCUMENTS)
    return {"segment_ids": jnp.where(ids > _DOCUMENTS, padding_id, ids)[None]}


def _packed() -> Workload:
    ours = _with(functools.partial(_document_ids, 0), is_causal=True)
    peer = _with(functools.partial(_document_ids, 999), "ours, id 999", is_causal=True)
    return _workload(_PACKED, ours, peer, 1 / _DOCUMENTS)


def _as_lengths(*_: jax.Array) -> dict[str, jax.Array]:
    lengths = jnp.linspace(_SHORTEST, _BERT.length, _BERT.batch).astype(jnp.int32)
    return {"key_value_seq_lengths": jax.random.permutation(jax.random.key(0), lengths)}


def _as_mask(*_: jax.Array) -> dict[str, jax.Array]:
    return {"mask": jnp.arange(_BERT.length) < _as_lengths()["key_value_seq_lengths"][:, None, None, None]}


def _as_bias(query: jax.Array, *_: jax.Array) -> dict[str, jax.Array]:
    return {"bias": jnp.where(_as_mask()["mask"], 0, jnp.finfo(query.dtype).min).astype(query.dtype)}


def _bert(extras: Extras) -> Workload:
    share = (_SHORTEST + _BERT.length) / (2 * _BERT.length)
    return _workload(_BERT, _with(extras), _with(_as_lengths, "ours, lengths"), share)


def gpu_cases() -> Iterator[Case]:
    yield from _video(128)
    yield from _video(64)
    longformer = _beside_its_window(_LONGFORMER, _near_or_global, (_REACH, _REACH), 2 * (_REACH + _GLOBAL_TOKENS))
    yield from races("models/longformer", longformer)
    streaming = _beside_its_window(_STREAMING, _recent_or_sink, (_RECENT_TOKENS - 1, 0), _RECENT_TOKENS)
    yield from races("models/sink-tokens", streaming)
    yield from races("models/gemma", _gemma())
    yield from races("models/packed", _packed())
    yield from races("models/bert-mask", _bert(_as_mask))
    yield from races("models/bert-bias", _bert(_as_bias))
