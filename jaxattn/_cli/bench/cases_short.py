"""The calls of models that attend many short sequences with small heads, and learn a bias that they all share."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from jaxattn._cli.bench.cases import CUDA, CUDNN, XLA, Case, attention, races
from jaxattn._cli.bench.workload import Contender, Operand, Workload


def _with_learned_bias(ours: Contender, peer: Contender, **sizes: Any) -> Workload:
    workload = attention(ours, peer, is_causal=False, **sizes)
    (_, length, heads, _), dtype = workload.operands[0].shape, workload.operands[0].dtype
    return dataclasses.replace(workload, operands=(*workload.operands, Operand((1, heads, length, length), dtype)))


def _key_mask(query: jax.Array, *_: jax.Array) -> dict[str, jax.Array]:
    """Hides a tenth of each sequence's keys at random, so that no block is empty or full."""
    batch, length = query.shape[:2]
    return {"mask": jax.random.bernoulli(jax.random.key(0), 0.9, (batch, 1, 1, length))}


def gpu_cases() -> Iterator[Case]:
    yield from races("models/swin", _with_learned_bias(CUDA, XLA, batch=2048, length=49, heads=6, head_dim=32))
    ours = dataclasses.replace(CUDA, extras=_key_mask)
    peer = dataclasses.replace(CUDNN, extras=_key_mask)
    triangle = _with_learned_bias(ours, peer, batch=384, length=384, heads=4, head_dim=32)
    yield from races("models/alphafold-triangle", triangle)
    diffusion = _with_learned_bias(CUDA, XLA, batch=48, length=384, heads=16, head_dim=48, dtype="float32")
    yield from races("models/alphafold-diffusion", diffusion)
