"""The cases between the usual shapes, where a kernel that is tuned for those may fall behind."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._cli.bench import footprint
from jaxattn._cli.bench.cases import CUDA, CUDNN, FALLBACK, Case, Gauge, attention, races
from jaxattn._cli.bench.workload import FORWARD, Contender, Operand, Workload

Attend = Callable[..., jax.Array]


def _heads_first(attend: Attend, *operands: jax.Array, **options: Any) -> jax.Array:
    return attend(*(x.swapaxes(1, 2) for x in operands), **options).swapaxes(1, 2)


def _heads_as_batch(*operands: jax.Array, **options: Any) -> jax.Array:
    return CUDA.function(*(x[..., None, :] for x in operands), **options)[..., 0, :]


def _sliced(attend: Attend, joined: jax.Array, **options: Any) -> jax.Array:
    return attend(*jnp.unstack(joined, axis=2), **options)


def _through(adapter: Attend) -> Workload:
    """Returns the default workload, with both contenders called through `adapter`."""
    return attention(*(dataclasses.replace(x, function=functools.partial(adapter, x.function)) for x in (CUDA, CUDNN)))


def _layouts() -> Iterator[tuple[str, Workload]]:
    (out,) = attention().results
    batch, length, heads, head_dim = out.shape
    swapped, joined = (Operand((batch, *x, head_dim), out.dtype) for x in ((heads, length), (length, 3, heads)))
    first = dataclasses.replace(_through(_heads_first), operands=(swapped,) * 3, results=(swapped,))
    yield "heads-first", first
    yield "heads-as-batch", dataclasses.replace(first, ours=dataclasses.replace(first.ours, function=_heads_as_batch))
    yield "fused-qkv", dataclasses.replace(_through(_sliced), operands=(joined,))


def _ragged(batch: int, length: int) -> Workload:
    """Returns a workload with random lengths.

    What cuDNN leaves in the padding is not defined, so the fallback checks the kernels' results.
    """
    lengths = np.random.default_rng(0).integers(1, length + 1, batch, np.int32)

    def extras(*_: jax.Array) -> dict[str, jax.Array]:
        return dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), jnp.asarray(lengths))

    def given_lengths(contender: Contender) -> Contender:
        return dataclasses.replace(contender, extras=extras)

    workload = attention(given_lengths(CUDA), given_lengths(CUDNN), batch=batch, length=length)
    assert workload.flops is not None
    shares = lengths / length
    return dataclasses.replace(
        workload,
        flops=workload.flops * float(np.mean(shares**2)),
        bytes=workload.moved_bytes() * (3 * float(shares.mean()) + 1) / 4,  # All of the output is written.
        witness=workload.ours.where(implementation=FALLBACK.name),
    )


def _cross(batch: int, q_len: int, kv_len: int, heads: int, kv_heads: int, head_dim: int) -> Workload:
    query, key = (Operand((batch, *x, head_dim), "bfloat16") for x in ((q_len, heads), (kv_len, kv_heads)))
    return Workload(CUDA, CUDNN, (query, key, key), (query,), 4 * batch * q_len * kv_len * heads * head_dim)


def gpu_cases() -> Iterator[Case]:
    for head_dim in (64, 128):
        for length in (128, 256, 512):
            workload = attention(batch=16384 // length, length=length, heads=2048 // head_dim, head_dim=head_dim)
            yield from races(f"short/d{head_dim}-t{length}", workload)
    yield from races("short/vit", attention(batch=64, length=196, heads=12, head_dim=64, is_causal=False))
    for length in (1024, 4096, 16384):
        yield from races(f"one-head/t{length}", attention(batch=1, length=length, heads=1))
    yield from races("one-head/t4096-full", attention(batch=1, heads=1, is_causal=False))
    yield from races("one-head/t4096-d64", attention(batch=1, heads=1, head_dim=64))
    for q_len in (1, 16):
        yield from races(f"cross/t{q_len}-s4096", _cross(8, q_len, 4096, 32, 8, 128), (FORWARD,))
    yield from races("cross/t64-s4096-d64", _cross(8, 64, 4096, 8, 8, 64))
    yield from races("cross/t4096-s128-d64", _cross(8, 4096, 128, 8, 8, 64))
    yield from races("long/t40960", attention(length=40960))
    yield from races("long/t131072", attention(batch=1, length=131072, heads=8))
    for length in (4096, 40960):
        measure = functools.partial(footprint.total_gib, attention(length=length))
        yield Gauge(f"long/t{length}-memory/train", "GiB", measure)
    yield from races("ragged/t512", _ragged(64, 512))
    yield from races("ragged/t4096", _ragged(8, 4096))
    for name, workload in _layouts():
        yield from races(f"layouts/{name}", workload)
