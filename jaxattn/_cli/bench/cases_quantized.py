"""The cases for quantised matmuls, beside the same matmul in bfloat16. The rate counts the bytes of the GGUF file."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import gguf
from jaxattn._cli.bench.cases import Case, races
from jaxattn._cli.bench.workload import FORWARD, Contender, Operand, Workload
from jaxattn._quants.formats import FORMATS, Format


@dataclasses.dataclass(frozen=True)
class _RandomMatrix:
    """Makes a random weight matrix, as a contender's `extras`."""

    format: Format
    out_features: int
    is_dequantized: bool = False

    def __call__(self, x: jax.Array) -> dict[str, Any]:
        format = self.format
        # All bits are random, but for the exponents of the scales, which are then near 2 ** -7.
        kept, exponents = np.full(format.block_bytes, 0xFF, np.uint8), np.zeros(format.block_bytes, np.uint8)
        high_bytes = [bits[-1] // 8 for bits in format.factors or format.scales + format.minimums]
        kept[high_bytes], exponents[high_bytes] = (0x03, 0x78) if format.has_exponents else (0x83, 0x20)
        shape = (self.out_features, x.shape[-1] // format.block, format.block_bytes)
        blocks = jax.random.bits(jax.random.key(0, impl="rbg"), shape, np.uint8) & kept | exponents
        w = gguf.QuantizedMatrix.from_bytes(blocks.reshape(self.out_features, -1), format.name)
        return {"w": gguf.dequantize(w, x.dtype) if self.is_dequantized else w}


def _dense(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.einsum("rk,nk->rn", x, w)


def _matmul(qtype: str, rows: int, out_features: int = 28672, in_features: int = 8192) -> Workload:
    format = FORMATS[qtype]
    ours = Contender("cuda", gguf.matmul, extras=_RandomMatrix(format, out_features)).where(implementation="cuda")
    peer = Contender("bfloat16", _dense, extras=_RandomMatrix(format, out_features, is_dequantized=True))
    x, out = Operand((rows, in_features), "bfloat16"), Operand((rows, out_features), "bfloat16")
    size = out_features * in_features // format.block * format.block_bytes
    return Workload(ours, peer, (x,), (out,), flops=None, bytes=size)


def gpu_cases() -> Iterator[Case]:
    for qtype in FORMATS:
        for rows in (1, 8):
            yield from races(f"quantised/{qtype}-rows{rows}", _matmul(qtype, rows), (FORWARD,))
    yield from races("quantised/Q4_K-rows1-4096x4096", _matmul("Q4_K", 1, 4096, 4096), (FORWARD,))
    for rows in (16, 2048):  # These go to XLA's matmul.
        yield from races(f"quantised/Q4_K-rows{rows}-sliced", _matmul("Q4_K", rows), (FORWARD,))
