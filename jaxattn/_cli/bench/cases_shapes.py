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
from jaxattn._cli.bench.workload import Contender, Operand, Workload

Attend = Callable[..., jax.Array]


def _heads_first(attend: Attend, *operands: jax.Array, **options: Any) -> jax.Array:
    return attend(*(x.swapaxes(1, 2) for x in operands), **options).swapaxes(1, 2)


def _sliced(attend: Attend, joined: jax.Array, **options: Any) -> jax.Array:
    return attend(*jnp.unstack(joined, axis=2), **options)


def _through(adapter: Attend) -> Workload:
    """The usual shape, with both contenders behind `adapter`."""
    return attention(*(dataclasses.replace(x, function=functools.partial(adapter, x.function)) for x in (CUDA, CUDNN)))


def _layouts() -> Iterator[tuple[str, Workload]]:
    (out,) = attention().results
    batch, length, heads, width = out.shape
    swapped, joined = (Operand((batch, *x, width), out.dtype) for x in ((heads, length), (length, 3, heads)))
    yield "heads-first", dataclasses.replace(_through(_heads_first), operands=(swapped,) * 3, results=(swapped,))
    yield "fused-qkv", dataclasses.replace(_through(_sliced), operands=(joined,))


def _ragged(batch: int, length: int) -> Workload:
    """Lengths at random. What cuDNN leaves in the padding is not defined, so our fallback vouches for the kernels."""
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


def gpu_cases() -> Iterator[Case]:
    for width in (64, 128):
        for length in (128, 256, 512):
            workload = attention(batch=16384 // length, length=length, heads=2048 // width, head_dim=width)
            yield from races(f"short/d{width}-t{length}", workload)
    yield from races("short/vit", attention(batch=64, length=196, heads=12, head_dim=64, is_causal=False))
    for length in (1024, 4096, 16384):
        yield from races(f"one-head/t{length}", attention(batch=1, length=length, heads=1))
    yield from races("long/t40960", attention(length=40960))
    yield from races("long/t131072", attention(batch=1, length=131072, heads=8))
    for length in (4096, 40960):
        held = functools.partial(footprint.held_gib, attention(length=length))
        yield Gauge(f"long/t{length}-memory/train", "GiB", held)
    yield from races("ragged/t512", _ragged(64, 512))
    yield from races("ragged/t4096", _ragged(8, 4096))
    for name, workload in _layouts():
        yield from races(f"layouts/{name}", workload)
