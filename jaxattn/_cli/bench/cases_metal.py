"""The cases for a Mac: both variants of the Metal kernels, and the decoding kernel, beside XLA on the CPU."""

from collections.abc import Iterator
from typing import Any

import jaxattn
from jaxattn._cli import machine
from jaxattn._cli.bench.cases import XLA, Case, attention, races
from jaxattn._cli.bench.workload import FORWARD, Contender, Operand, Workload

_LENGTH = 2048
_SHAPES: dict[str, dict[str, Any]] = {
    "d64": {"heads": 8, "head_dim": 64},
    "d128": {"heads": 8, "kv_heads": 2, "head_dim": 128},
    "d128-float32": {"heads": 8, "kv_heads": 2, "head_dim": 128, "dtype": "float32"},
    "d512": {"heads": 2, "kv_heads": 1, "head_dim": 512},
}


def _decoding(heads: int, kv_heads: int, length: int, head_dim: int) -> Workload:
    ours = Contender("metal", jaxattn.decode_attention).where(implementation="metal")
    query, cache = Operand((1, 1, heads, head_dim), "bfloat16"), Operand((1, length, kv_heads, head_dim), "bfloat16")
    return Workload(ours, XLA, (query, cache, cache), (query,), flops=None)


def other_cases() -> Iterator[Case]:
    if machine.target().name != "metal":
        return
    for group, name in {"metal-matrix": "metal", "metal-scalar": "metal_scalar"}.items():
        ours = Contender(name, jaxattn.dot_product_attention).where(implementation=name)
        for label, shape in _SHAPES.items():
            yield from races(f"{group}/{label}", attention(ours, XLA, batch=1, length=_LENGTH, **shape))
    yield from races("metal-decode/d128", _decoding(32, 8, 16 * _LENGTH, 128), (FORWARD,))
    yield from races("metal-decode/d512", _decoding(16, 2, 8 * _LENGTH, 512), (FORWARD,))
