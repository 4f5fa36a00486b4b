"""The fallback beside `jax.nn` on the CPU, on the short sequences of BERT, a small GPT and ViT."""

from collections.abc import Iterator
from typing import Any

from jaxattn._cli.bench.cases import FALLBACK, XLA, Case, attention, races

_SHAPES: dict[str, dict[str, Any]] = {
    "t512": {"batch": 8, "length": 512, "heads": 12, "head_dim": 64, "is_causal": False},
    "t128-causal": {"batch": 32, "length": 128, "heads": 4, "head_dim": 32},
    "t197": {"batch": 16, "length": 197, "heads": 6, "head_dim": 64, "is_causal": False},
    "t1024": {"batch": 2, "length": 1024, "heads": 8, "head_dim": 64, "is_causal": False},
}


def other_cases() -> Iterator[Case]:
    for name, sizes in _SHAPES.items():
        yield from races(f"cpu/{name}", attention(FALLBACK, XLA, dtype="float32", **sizes), on_cpu=True)


gpu_cases = other_cases
