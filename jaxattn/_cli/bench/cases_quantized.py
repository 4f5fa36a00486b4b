"""The cases for quantised matmuls, beside the same matmul in bfloat16.

With few rows the rate counts the bytes of the GGUF file, and with many the FLOPs.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import gguf
from jaxattn._cli.bench.cases import Case, races
from jaxattn._cli.bench.workload import FORWARD, Contender, Operand, Workload
from jaxattn._quants.formats import FORMATS, Format

_COMPUTE_BOUND_ROWS = 128
# These are the sizes of a gate or up projection of Qwen3-30B-A3B.
_EXPERTS, _SLOTS, _EXPERT_SHAPE = 128, 8, (768, 2048)


def _random_matrix(format: Format, shape: tuple[int, ...], seed: int = 0) -> gguf.QuantizedMatrix:
    # All bits are random, but for the exponents of the scales, which are then near 2 ** -7.
    kept, exponents = np.full(format.block_bytes, 0xFF, np.uint8), np.zeros(format.block_bytes, np.uint8)
    high_bytes = [bits[-1] // 8 for bits in format.factors or format.scales + format.minimums]
    kept[high_bytes], exponents[high_bytes] = (0x03, 0x78) if format.has_exponents else (0x83, 0x20)
    blocks = (*shape[:-1], shape[-1] // format.block, format.block_bytes)
    data = jax.random.bits(jax.random.key(seed, impl="rbg"), blocks, np.uint8) & kept | exponents
    return gguf.QuantizedMatrix.from_bytes(data.reshape(*shape[:-1], -1), format.name)


def _file_bytes(format: Format, shape: tuple[int, ...]) -> int:
    return math.prod(shape) // format.block * format.block_bytes


@dataclasses.dataclass(frozen=True)
class _Layers:
    """Makes random weight matrices, as a contender's `extras`."""

    format: Format
    shape: tuple[int, int]
    count: int
    is_dequantized: bool

    def __call__(self, x: jax.Array) -> dict[str, Any]:
        layers = [_random_matrix(self.format, self.shape, seed) for seed in range(self.count)]
        return {"layers": [gguf.dequantize(w, x.dtype) for w in layers] if self.is_dequantized else layers}


def _quantized(x: jax.Array, layers: list[gguf.QuantizedMatrix], **options: Any) -> jax.Array:
    return functools.reduce(functools.partial(gguf.matmul, **options), layers, x)


def _dense(x: jax.Array, layers: list[jax.Array]) -> jax.Array:
    return functools.reduce(functools.partial(jnp.einsum, "rk,nk->rn"), layers, x)


def _matmul(
    qtype: str, rows: int, shape: tuple[int, int] = (28672, 8192), *, count: int = 1, implementation: str = "cuda"
) -> Workload:
    """`count` matmuls in turn. With several, no part of a matrix stays in L2 from one call to the next."""
    layers = functools.partial(_Layers, FORMATS[qtype], shape, count)
    ours = Contender(implementation, _quantized, extras=layers(False)).where(implementation=implementation)
    peer = Contender("bfloat16", _dense, extras=layers(True))
    x, out = Operand((rows, shape[1]), "bfloat16"), Operand((rows, shape[0]), "bfloat16")
    flops = 2 * count * rows * math.prod(shape) if rows >= _COMPUTE_BOUND_ROWS else None
    return Workload(ours, peer, (x,), (out,), flops, bytes=count * _file_bytes(FORMATS[qtype], shape))


# ---------------------------------------------------------------- experts


def _routes(tokens: int) -> np.ndarray:
    """Each token's experts: distinct, and drawn evenly."""
    return np.random.default_rng(0).random((tokens, _EXPERTS)).argsort()[:, :_SLOTS].astype(np.int32)


def _routed(x: jax.Array) -> dict[str, Any]:
    return {"w": _random_matrix(FORMATS["Q4_K"], (_EXPERTS, *_EXPERT_SHAPE)), "experts": jnp.asarray(_routes(len(x)))}


def _gathered(x: jax.Array) -> dict[str, Any]:
    """A row and a copy of a matrix for each slot of each token."""
    return {"rows": jnp.repeat(x[:, 0], _SLOTS, axis=0), "w": _routed(x)["w"][_routes(len(x)).ravel()]}


def _sorted(x: jax.Array) -> dict[str, Any]:
    """The same number of rows for each expert, and dequantised weights."""
    rows = jnp.repeat(x, _SLOTS, axis=1).reshape(_EXPERTS, -1, x.shape[-1])
    return {"rows": rows, "w": gguf.dequantize(_routed(x)["w"], x.dtype)}


def _mapped(x: jax.Array, rows: jax.Array, w: gguf.QuantizedMatrix) -> jax.Array:
    return jax.vmap(functools.partial(gguf.matmul, implementation="cuda"))(rows, w)


def _batched(x: jax.Array, rows: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.einsum("erk,enk->ern", rows, w)


def _experts(tokens: int, peer: Contender) -> Workload:
    """The peers are spared the routing, so `jax.numpy` checks the results."""
    ours, witness = (Contender(x, gguf.matmul, extras=_routed).where(implementation=x) for x in ("cuda", "xla"))
    x, out = Operand((tokens, 1, _EXPERT_SHAPE[1]), "bfloat16"), Operand((tokens, _SLOTS, _EXPERT_SHAPE[0]), "bfloat16")
    size = len(np.unique(_routes(tokens))) * _file_bytes(FORMATS["Q4_K"], _EXPERT_SHAPE)
    return Workload(ours, peer, (x,), (out,), flops=None, witness=witness, bytes=size)


def _workloads() -> Iterator[tuple[str, Workload]]:
    for qtype in FORMATS:
        for rows in (1, 8, 16, 32, 64, 128, 512, 3072) if qtype == "Q4_K" else (1, 8, 32, 3072):
            yield f"{qtype}-rows{rows}", _matmul(qtype, rows)
    for rows in (16, 32, 64, 512):
        yield f"Q4_K-rows{rows}-sm80", _matmul("Q4_K", rows, implementation="cuda_sm80")
    yield "Q4_K-rows1-4096x4096", _matmul("Q4_K", 1, (4096, 4096))
    for rows in (16, 32, 64, 256, 2048):
        yield f"Q4_0-rows{rows}-four-8192x8192", _matmul("Q4_0", rows, (8192, 8192), count=4)
    yield "experts-tokens8", _experts(8, Contender("gathered", _mapped, extras=_gathered))
    yield "experts-tokens512", _experts(512, Contender("bfloat16, sorted", _batched, extras=_sorted))


def gpu_cases() -> Iterator[Case]:
    for name, workload in _workloads():
        yield from races(f"quantised/{name}", workload, (FORWARD,))
