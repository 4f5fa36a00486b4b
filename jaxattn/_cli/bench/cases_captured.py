"""The cases that train an array which a `score_mod` captures. The peer is the same call with that array frozen."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._cli.bench.cases import CUDA, FALLBACK, Case, attention, races
from jaxattn._cli.bench.workload import TRAIN, Operand, Workload

_T5: dict[str, Any] = {"batch": 8, "length": 1024, "heads": 12, "head_dim": 64, "is_causal": False}


def _by_distance(table: jax.Array, batch: jax.Array, head: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    return table[head, j - i + table.shape[1] // 2]


def _by_clipped_distance(table: jax.Array, batch: jax.Array, head: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    reach = table.shape[1] // 2
    return table[head, jnp.clip(j - i, -reach, reach) + reach]


def _by_gates(gates: jax.Array, batch: jax.Array, head: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    return gates[batch, head, i] - gates[batch, head, j]


def _learning(term: Callable[..., jax.Array], shape: tuple[int, ...], **sizes: Any) -> Workload:
    """Adds `term(array, batch, head, q_pos, kv_pos)` to each score. The fallback checks the array's gradient."""

    def learned(query: jax.Array, key: jax.Array, value: jax.Array, array: jax.Array, **options: Any) -> jax.Array:
        return CUDA.function(query, key, value, score_mod=lambda s, *where: s + term(array, *where), **options)

    def frozen(query: jax.Array, key: jax.Array, value: jax.Array, array: jax.Array, **options: Any) -> jax.Array:
        return learned(query, key, value, lax.stop_gradient(array), **options)

    peer = dataclasses.replace(CUDA, name="cuda, frozen", function=frozen)
    workload = attention(dataclasses.replace(CUDA, function=learned), peer, **sizes)
    operands = (*workload.operands, Operand(shape, "float32"))
    return dataclasses.replace(workload, operands=operands, witness=workload.ours.where(implementation=FALLBACK.name))


def gpu_cases() -> Iterator[Case]:
    yield from races("models/t5", _learning(_by_distance, (12, 2047), **_T5), (TRAIN,))
    yield from races("models/clipped-distance", _learning(_by_clipped_distance, (12, 129), **_T5), (TRAIN,))
    yield from races("models/forget-gates", _learning(_by_gates, (4, 16, 4096)), (TRAIN,))
