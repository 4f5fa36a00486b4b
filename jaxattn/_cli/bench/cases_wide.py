"""The cases for head dims above 256, which cuDNN does not take."""

from collections.abc import Iterator

from jaxattn._cli.bench import footprint
from jaxattn._cli.bench.cases import CUDA, XLA, Case, Gauge, attention, races


def gpu_cases() -> Iterator[Case]:
    yield from races("wide/d512", attention(CUDA, XLA, batch=1, length=8192, kv_heads=2, head_dim=512))
    yield from races("wide/d512-t1024", attention(CUDA, XLA, batch=8, length=1024, kv_heads=2, head_dim=512))
    long = attention(CUDA, XLA, batch=1, length=32768, heads=32, kv_heads=4, head_dim=512)
    yield Gauge("wide/d512-t32768-memory/train", "GiB", lambda: footprint.total_gib(long))
