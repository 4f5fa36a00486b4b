"""The cases for plain attention, and for the `jax.numpy` fallback. To add one, add a line to a function here."""

from collections.abc import Iterator
from typing import Any

from jaxattn._cli.bench import footprint, startup
from jaxattn._cli.bench.cases import CUDNN_PADDED, FALLBACK, PORTABLE, XLA, Case, Gauge, attention, races, with_weights
from jaxattn._cli.bench.workload import FORWARD, TRAIN

_MASKS = {"full": False, "causal": True}


def gpu_cases() -> Iterator[Case]:
    """Yields the cases for an NVIDIA GPU."""
    for head_dim in (64, 128, 256):
        for length in (1024, 4096, 16384):
            sizes: dict[str, Any] = {"batch": 16384 // length, "length": length, "heads": 2048 // head_dim}
            for mask, is_causal in _MASKS.items():
                workload = attention(head_dim=head_dim, is_causal=is_causal, **sizes)
                yield from races(f"dense/d{head_dim}-t{length}-{mask}", workload)
    yield from races("portable/bfloat16", attention(PORTABLE))
    yield from races("portable/float32", attention(PORTABLE, XLA, dtype="float32"), (FORWARD,))
    for kv_heads in (1, 2):
        yield from races(f"few-kv-heads/h32-g{kv_heads}", attention(batch=1, heads=32, kv_heads=kv_heads))
    for mask, is_causal in _MASKS.items():
        yield from races(f"float16/{mask}", attention(dtype="float16", is_causal=is_causal))
    yield from races("widths/d80", attention(head_dim=80))
    yield from races("widths/d96", attention(head_dim=96))
    yield from races("widths/d192-v128", attention(peer=CUDNN_PADDED, head_dim=192, value_dim=128))
    for deviation in (1, 4, 8, 16, 32):
        yield from races(f"sharp/deviation{deviation:02}", attention(deviation=deviation, errors=True))
    for mask, is_causal in _MASKS.items():
        yield from races(f"weights/{mask}", with_weights("cuda", length=2048, head_dim=64, is_causal=is_causal))
    yield from _fallback_cases()
    for cache in ("cold", "warm"):
        for mode in (FORWARD, TRAIN):
            yield Gauge(f"start-up/{cache}-cache/{mode}", "s", startup.reader(cache, mode))
    yield Gauge("start-up/handler-per-launch", "µs", startup.reader("warm", "handler"))


def other_cases() -> Iterator[Case]:
    """Yields the cases for any other device."""
    small: dict[str, Any] = {"batch": 1, "length": 512, "heads": 4, "head_dim": 64, "dtype": "float32"}
    for mask, is_causal in _MASKS.items():
        yield from races(f"small/{mask}", attention(FALLBACK, XLA, is_causal=is_causal, **small))
    yield from races("small/grouped", attention(FALLBACK, XLA, kv_heads=1, **small))
    yield from races("small/window", attention(FALLBACK, XLA, window=128, **small))
    yield from races("small/weights", with_weights("xla", **small))
    yield from _fallback_cases()


def _fallback_cases() -> Iterator[Case]:
    sizes: dict[str, Any] = {"batch": 1, "head_dim": 64, "dtype": "float32"}
    yield from races("fallback/t4096", attention(FALLBACK, XLA, heads=8, **sizes), on_cpu=True)
    long = attention(FALLBACK, XLA, length=32768, heads=4, **sizes)
    yield Gauge("fallback/t32768-memory/train", "MiB", lambda: footprint.temporary_bytes(long) / 2**20)
