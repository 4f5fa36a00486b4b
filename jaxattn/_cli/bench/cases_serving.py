"""The cases for one step of a server: `ragged_paged_attention` on shuffled pages, with a needlessly wide table."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from jaxattn._cli.bench.cases import Case, races
from jaxattn._cli.bench.workload import FORWARD, Contender, Operand, Workload

Sequences = tuple[tuple[int, int], ...]
"""Each sequence's new tokens and length."""

_TABLE_TOKENS = 32768
_DRAFTS = 16


def _old(tokens: int) -> Sequences:
    return tuple((tokens, length) for length in range(64, 4096, 64))


_CHUNK: Sequences = ((2048, 8192),)
_PROMPTS: Sequences = tuple((length, length) for length in range(128, 1025, 128))
_MIXED: Sequences = (*_old(1), (512, 4096))


@dataclasses.dataclass(frozen=True)
class _Pages:
    """Lays out the last two operands, which hold the tokens of one sequence after another, as pools of pages."""

    sequences: Sequences
    page_size: int = 16
    dtype: str | None = None
    is_fused: bool = False
    has_tree_mask: bool = False

    def __call__(self, query: jax.Array, key: jax.Array, value: jax.Array) -> dict[str, Any]:
        counts, lengths = np.array(self.sequences, np.int32).T
        order = np.random.default_rng(0).permutation(len(key) // self.page_size)
        table = np.zeros((len(lengths), _TABLE_TOKENS // self.page_size), np.int32)
        table[np.arange(0, _TABLE_TOKENS, self.page_size) < lengths[:, None]] = np.argsort(order)
        pools = [x.reshape(-1, self.page_size, *x.shape[1:])[order].astype(self.dtype or x.dtype) for x in (key, value)]
        fused = jnp.stack(pools, -2).reshape(*pools[0].shape[:2], -1, key.shape[-1])
        arguments = {
            "key_cache": fused if self.is_fused else pools[0],
            "value_cache": None if self.is_fused else pools[1],
            "lengths": jnp.asarray(lengths),
            "page_table": jnp.asarray(table),
            "cu_q_lens": jnp.asarray(np.cumsum([0, *counts], dtype=np.int32)),
        }
        if self.dtype is not None:
            arguments |= dict.fromkeys(("key_scale", "value_scale"), jnp.ones(key.shape[1], np.float32))
        if self.has_tree_mask:  # A chain of drafts, so that the result is the peer's.
            arguments["tree_mask"] = jnp.tile(jnp.tri(_DRAFTS, dtype=bool), (len(counts), 1))
        return arguments


@dataclasses.dataclass(frozen=True)
class _Contiguous:
    """Lays out the operands for separate calls on contiguous caches: one for the prompts, and one for the rest."""

    sequences: Sequences

    def __call__(self, query: jax.Array, key: jax.Array, value: jax.Array) -> dict[str, Any]:
        counts, lengths = np.array(self.sequences, np.int32).T
        first_rows, first_keys = np.cumsum(counts) - counts, np.cumsum(lengths) - lengths
        calls = []
        for is_decoding, group in itertools.groupby(range(len(counts)), lambda b: counts[b] <= _DRAFTS):
            members = np.array(list(group))
            rows, keys = (
                jnp.asarray(first[members])[:, None] + jnp.arange(sizes[members].max())
                for first, sizes in ((first_rows, counts), (first_keys, lengths))
            )
            call = {"query": query[rows], "key": key[keys], "value": value[keys]}
            if is_decoding:
                call["lengths"] = jnp.asarray(lengths[members])
            elif len(members) > 1:  # Whole prompts are packed into one sequence, which is quicker than padding them.
                call = {"query": query[None], "key": key[None], "value": value[None]}
                call["segment_ids"] = jnp.asarray(np.repeat(members, counts[members]), np.int32)[None]
            calls.append(call)
        return {"calls": calls}


def _ragged(query: jax.Array, *_: jax.Array, **arguments: Any) -> jax.Array:
    return jaxattn.ragged_paged_attention(query, **arguments)


def _separately(*_: jax.Array, calls: list[dict[str, Any]], implementation: Any) -> list[jax.Array]:
    return [
        jaxattn.decode_attention(x["query"], x["key"], x["value"], x["lengths"], implementation=implementation)
        if "lengths" in x
        else jaxattn.dot_product_attention(**x, is_causal=True, q_offset="end", implementation=implementation)
        for x in calls
    ]


def step(
    sequences: Sequences, implementation: str = "cuda", *, heads: int = 32, kv_heads: int = 8, head_dim: int = 128
) -> Workload:
    """Times the one call against jaxattn's own separate calls on contiguous caches."""
    counts, lengths = np.array(sequences).T
    query = Operand((int(counts.sum()), heads, head_dim), "bfloat16")
    cache = Operand((int(lengths.sum()), kv_heads, head_dim), "bfloat16")
    ours = Contender(implementation, _ragged, extras=_Pages(sequences)).where(implementation=implementation)
    peer = Contender("separate calls", _separately, extras=_Contiguous(sequences)).where(implementation=implementation)
    flops = float(4 * heads * head_dim * (counts * (lengths - counts / 2)).sum()) if counts.min() > _DRAFTS else None
    return Workload(ours, peer, (query, cache, cache), (query,), flops, witness=ours.where(implementation="xla"))


def against_plain(workload: Workload, **changes: Any) -> Workload:
    """Times the call on another form of its arguments against itself on the usual one."""
    assert isinstance(workload.ours.extras, _Pages)
    ours = dataclasses.replace(workload.ours, extras=dataclasses.replace(workload.ours.extras, **changes))
    peer = dataclasses.replace(workload.ours, name="cuda, plain")
    return dataclasses.replace(workload, ours=ours, peer=peer, witness=ours.where(implementation="xla"))


def _workloads() -> Iterator[tuple[str, Workload]]:
    yield "step-tokens", step(_old(1))
    yield "step-drafts", step(_old(4))
    yield "step-chunk", step(_CHUNK)
    yield "step-prompts", step(_PROMPTS)
    yield "step-mixed", step(_MIXED)
    yield "step-mixed-fused", against_plain(step(_MIXED), is_fused=True)
    yield "step-mixed-pages1", against_plain(step(_MIXED), page_size=1)
    yield "step-chunk-float8", against_plain(step(_CHUNK), dtype="float8_e4m3fn")
    yield "step-tree", against_plain(step(_old(_DRAFTS)), has_tree_mask=True)
    yield "step-mixed-portable", step(_MIXED, "cuda_sm80")


def gpu_cases() -> Iterator[Case]:
    for name, workload in _workloads():
        yield from races(f"serving/{name}", workload, (FORWARD,))
