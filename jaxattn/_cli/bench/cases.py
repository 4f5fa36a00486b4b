"""What a case is, and the cases for plain attention. To add one, add a line to a table at the end."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxattn
from jaxattn._cli.bench import footprint, startup
from jaxattn._cli.bench.workload import FORWARD, TRAIN, Contender, Operand, Workload


@dataclasses.dataclass(frozen=True)
class Race:
    """Times one pass of a workload, ours beside the peer's."""

    name: str
    """"group/case/pass"."""
    workload: Workload
    mode: str
    on_cpu: bool
    """Otherwise it runs on JAX's default device."""


@dataclasses.dataclass(frozen=True)
class Gauge:
    """A figure that has no peer."""

    name: str
    unit: str
    measure: Callable[[], float]


Case = Race | Gauge


def _jax_nn_padded(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """`jax.nn` takes only values that are as wide as the keys."""
    padded = jnp.pad(value, [(0, 0)] * 3 + [(0, key.shape[-1] - value.shape[-1])])
    return jax.nn.dot_product_attention(query, key, padded, **options)[..., : value.shape[-1]]


def _einsums(query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool) -> tuple[jax.Array, jax.Array]:
    """Attention as one would write it to get the weights, with the softmax in float32."""
    scores = jnp.einsum("bthd,bshd->bhts", query, key, preferred_element_type=jnp.float32) * query.shape[-1] ** -0.5
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[1], key.shape[1], dtype=bool), scores, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(query.dtype)
    return jnp.einsum("bhts,bshd->bthd", weights, value), weights


def _ours(implementation: str) -> Contender:
    return Contender(implementation, jaxattn.dot_product_attention).where(implementation=implementation)


CUDA, PORTABLE, FALLBACK = _ours("cuda"), _ours("cuda_sm80"), _ours("xla")
CUDNN = Contender("cuDNN", jax.nn.dot_product_attention).where(implementation="cudnn")
CUDNN_PADDED = Contender("cuDNN, padded", _jax_nn_padded).where(implementation="cudnn")
XLA = Contender("jax.nn", jax.nn.dot_product_attention).where(implementation="xla")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """Self-attention. The defaults are the shape that most groups vary."""

    batch: int = 4
    length: int = 4096
    heads: int = 16
    kv_heads: int | None = None
    head_dim: int = 128
    value_dim: int | None = None
    dtype: str = "bfloat16"
    is_causal: bool = True
    window: int | None = None
    """How many keys a causal query sees, counting its own."""
    deviation: float = 1.0
    """Of the scores."""

    def operands(self) -> tuple[Operand, ...]:
        keys = (self.batch, self.length, self.kv_heads or self.heads)
        return (
            Operand((self.batch, self.length, self.heads, self.head_dim), self.dtype, self.deviation),
            Operand((*keys, self.head_dim), self.dtype),
            Operand((*keys, self.value_dim or self.head_dim), self.dtype),
        )

    def out(self) -> Operand:
        return Operand((self.batch, self.length, self.heads, self.value_dim or self.head_dim), self.dtype)

    def flops(self) -> float:
        """Only visible scores count; causal attention counts half, as is usual."""
        reach = min(self.window or self.length, self.length)
        scores = reach * (self.length - reach / 2) if self.is_causal else self.length**2
        return 2 * self.batch * self.heads * scores * (self.head_dim + (self.value_dim or self.head_dim))


def attention(ours: Contender = CUDA, peer: Contender = CUDNN, *, errors: bool = False, **sizes: Any) -> Workload:
    shape = Shape(**sizes)
    window = None if shape.window is None else (shape.window - 1, 0)
    ours, peer, exact = (x.where(is_causal=shape.is_causal, local_window_size=window) for x in (ours, peer, XLA))
    return Workload(ours, peer, shape.operands(), (shape.out(),), shape.flops(), exact if errors else None)


def with_weights(implementation: str, **sizes: Any) -> Workload:
    shape = Shape(**sizes)
    ours = Contender(implementation, jaxattn.attention_with_weights).where(implementation=implementation)
    ours, peer = (x.where(is_causal=shape.is_causal) for x in (ours, Contender("einsums", _einsums)))
    weights = Operand((shape.batch, shape.heads, shape.length, shape.length), shape.dtype)
    return Workload(ours, peer, shape.operands(), (shape.out(), weights), flops=None)


def races(
    name: str, workload: Workload, modes: tuple[str, ...] = (FORWARD, TRAIN), *, on_cpu: bool = False
) -> list[Race]:
    return [Race(f"{name}/{mode}", workload, mode, on_cpu) for mode in modes]


_MASKS = {"full": False, "causal": True}


def gpu_cases() -> Iterator[Case]:
    """For an NVIDIA GPU."""
    for width in (64, 128, 256):
        for length in (1024, 4096, 16384):
            sizes: dict[str, Any] = {"batch": 16384 // length, "length": length, "heads": 2048 // width}
            for mask, is_causal in _MASKS.items():
                workload = attention(head_dim=width, is_causal=is_causal, **sizes)
                yield from races(f"dense/d{width}-t{length}-{mask}", workload)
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
    """For any other device."""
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
