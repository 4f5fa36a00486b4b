"""The cases for forward mode. Their peer is `jax.nn` on XLA, because cuDNN has no forward mode."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxattn._cli.bench.cases import CUDA, PORTABLE, XLA, Case, attention, races
from jaxattn._cli.bench.workload import FORWARD, Contender, Workload

_MEANFLOW: dict[str, Any] = {"batch": 8, "length": 1024, "heads": 16, "head_dim": 72, "is_causal": False}


def _random_tangents(*operands: jax.Array) -> dict[str, tuple[jax.Array, ...]]:
    keys = jax.random.split(jax.random.key(0), len(operands))
    return {"tangents": tuple(jax.random.normal(key, x.shape, x.dtype) for key, x in zip(keys, operands, strict=True))}


def _meanflow(
    attend: Callable[..., jax.Array], *operands: jax.Array, tangents: tuple[jax.Array, ...], **options: Any
) -> jax.Array:
    """Computes MeanFlow's residual, in which the tangent is a target and so has no gradient."""
    u, du = jax.jvp(functools.partial(attend, **options), operands, tangents)
    return u - jax.lax.stop_gradient(du)


def _with_tangents(ours: Contender, **sizes: Any) -> Workload:
    contenders = (
        dataclasses.replace(x, function=functools.partial(_meanflow, x.function), extras=_random_tangents)
        for x in (ours, XLA)
    )
    # The ordinary count of FLOPs holds for the forward pass's two GEMMs, and the tangent adds five.
    workload = attention(*contenders, **sizes)
    assert workload.flops is not None
    return dataclasses.replace(workload, flops=workload.flops * 7 / 2, training_flops=workload.flops * 12 / 2)


def gpu_cases() -> Iterator[Case]:
    yield from races("models/meanflow", _with_tangents(CUDA, **_MEANFLOW))
    yield from races("tangents/portable", _with_tangents(PORTABLE, **_MEANFLOW), (FORWARD,))
    for head_dim in (64, 128, 256):
        workload = _with_tangents(CUDA, batch=1, heads=2048 // head_dim, length=2048, head_dim=head_dim)
        yield from races(f"tangents/d{head_dim}", workload, (FORWARD,))
