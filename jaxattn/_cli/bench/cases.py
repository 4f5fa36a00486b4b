"""The kinds of benchmark case, and the workloads that the `cases_*` modules build their cases from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxattn
from jaxattn._cli.bench.workload import FORWARD, TRAIN, Contender, Operand, Workload


@dataclasses.dataclass(frozen=True)
class Race:
    """A case that times one pass of a workload, on jaxattn and on a peer."""

    name: str
    """The name, of the form `group/case/pass`."""
    workload: Workload
    mode: str
    on_cpu: bool
    """Whether it runs on the CPU rather than on JAX's default device."""


@dataclasses.dataclass(frozen=True)
class Gauge:
    """A case that measures one figure, and has no peer."""

    name: str
    unit: str
    measure: Callable[[], float]


Case = Race | Gauge


def _jax_nn_padded(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """Pads the values to the keys' head dim, because `jax.nn` needs the two to be equal."""
    padded = jnp.pad(value, [(0, 0)] * 3 + [(0, key.shape[-1] - value.shape[-1])])
    return jax.nn.dot_product_attention(query, key, padded, **options)[..., : value.shape[-1]]


def _einsums(query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool) -> tuple[jax.Array, jax.Array]:
    """Computes attention as one would write it to get the weights, with the softmax in float32."""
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
    """The sizes of a self-attention call. The defaults are the shape that most groups vary."""

    batch: int = 4
    length: int = 4096
    heads: int = 16
    kv_heads: int | None = None
    head_dim: int = 128
    value_dim: int | None = None
    dtype: str = "bfloat16"
    is_causal: bool = True
    window: int | None = None
    """The sliding window: how many keys a causal query sees, counting its own."""
    deviation: float = 1.0
    """The standard deviation of the scores."""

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
        """Returns the forward FLOPs. Only unmasked scores count, so causal attention counts half, as is usual."""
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
