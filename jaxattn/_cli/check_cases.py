"""The cases of `check`. Each attention op is called with a query, a key and a value, so one reference serves all."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from jaxattn._cli import reference

Results = dict[str, jax.Array]
Inputs = tuple[list[np.ndarray], dict[str, np.ndarray]]

_BATCH, _ROTARY_DIM, _PAGE_SIZE = 2, 64, 4


def _attention(*operands: jax.Array, **options: Any) -> Results:
    return {"out": jaxattn.dot_product_attention(*operands, **options)}


def _modifiers(*operands: jax.Array, is_causal: bool, **options: Any) -> Results:
    """Runs plain attention through modifiers: a `mask_mod` stands for causality, and a `score_mod` undoes a bias."""
    bias = jnp.arange(operands[1].shape[1], dtype=np.float32) % 4
    modifiers = {
        "mask_mod": lambda b, h, i, j: (j <= i) | (not is_causal),
        "score_mod": lambda s, b, h, i, j: s - j % 4,
    }
    return _attention(*operands, bias, **modifiers, **options)


def _merge(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Results:
    """Attends to each half of the keys and merges, so that `lse` and its gradient are checked too."""
    halves = zip(jnp.split(key, 2, axis=1), jnp.split(value, 2, axis=1), strict=True)
    parts = [jaxattn.dot_product_attention(query, k, v, return_residual=True, **options) for k, v in halves]
    return {"out": jaxattn.merge_attention([out for out, _ in parts], [lse for _, lse in parts])[0]}


def _weights(*operands: jax.Array, **options: Any) -> Results:
    return dict(zip(("out", "weights"), jaxattn.attention_with_weights(*operands, **options), strict=True))


def _ring(*operands: jax.Array, **options: Any) -> Results:
    """Runs a ring of one device, because `check` runs its cases concurrently, which collectives do not allow."""
    mesh, spec = jax.sharding.Mesh(jax.local_devices()[:1], ("ring",)), jax.P(None, "ring")
    ring = functools.partial(jaxattn.ring_attention, axis_name="ring", **options)
    return {"out": jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec)(*operands)}


def _paged_decode(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Results:
    pages = _BATCH * key.shape[1] // _PAGE_SIZE
    table, start = jnp.arange(pages)[::-1].reshape(_BATCH, -1), jnp.zeros(_BATCH, np.int32)
    caches = [
        jaxattn.update_cache(jnp.zeros((pages, _PAGE_SIZE, *x.shape[2:]), x.dtype), x, start, page_table=table)
        for x in (key, value)
    ]
    return {"out": jaxattn.decode_attention(query, *caches, page_table=table, **options)}


def _with_rotary_parts(op: Callable[..., Any], query: jax.Array, key: jax.Array, *rest: Any, **options: Any) -> Any:
    parts = [part for x in (query, key) for part in jnp.split(x, [x.shape[-1] - _ROTARY_DIM], axis=-1)]
    return op(*parts, *rest, scale=query.shape[-1] ** -0.5, **options)


def _mla(*operands: jax.Array, **options: Any) -> Results:
    return {"out": _with_rotary_parts(jaxattn.mla_attention, *operands, **options)}


def _sparse_mla(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Results:
    """Runs sparse MLA in which each query lists every key, last to first, and some indices that are out of range."""
    listed = jnp.arange(key.shape[1] + 1, -3, -1)
    indices = jnp.broadcast_to(listed, (*query.shape[:2], key.shape[2], listed.size))
    return {"out": _with_rotary_parts(jaxattn.sparse_mla_attention, query, key, value, indices, q_offset=0, **options)}


def _mla_decode(query: jax.Array, key: jax.Array, value: jax.Array, *, is_causal: bool, **options: Any) -> Results:
    return {"out": _with_rotary_parts(jaxattn.mla_decode, query, key[:, :, 0], **options)}


def _mla_partials(query: jax.Array, key: jax.Array, value: jax.Array, *, is_causal: bool, **options: Any) -> Results:
    parts = _with_rotary_parts(jaxattn.mla_decode_partials, query, key[:, :, 0], num_splits=3, **options)
    return {"out": jaxattn.merge_attention(*parts)[0]}


def _uniform(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape).astype(jnp.dtype(dtype)) for shape in shapes]


@dataclasses.dataclass(frozen=True)
class Attention:
    op: Callable[..., Results]
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    is_causal: bool = False

    def __str__(self) -> str:
        shape = f"H={self.heads}/{self.kv_heads} T={self.q_len} S={self.kv_len} D={self.head_dim}"
        return f"{self.op.__name__.lstrip('_')} {shape}{' causal' * self.is_causal}"

    @property
    def has_hopper_kernels(self) -> bool:
        return self.op in (_attention, _modifiers, _merge, _ring, _mla)

    @property
    def has_metal_kernels(self) -> bool:
        return self.op not in (_weights, _mla, _sparse_mla)

    def inputs(self, dtype: str) -> Inputs:
        """Returns the query, key and value, and a cotangent for each result."""
        value_dim = self.head_dim - _ROTARY_DIM * (self.op in (_mla, _sparse_mla, _mla_decode, _mla_partials))
        queries, keys = (_BATCH, self.q_len, self.heads), (_BATCH, self.kv_len, self.kv_heads)
        shapes = [(*queries, self.head_dim), (*keys, self.head_dim), (*keys, value_dim), (*queries, value_dim)]
        query, key, value, d_out, d_weights = _uniform(dtype, *shapes, (_BATCH, self.heads, self.q_len, self.kv_len))
        if self.op in (_mla_decode, _mla_partials):
            value = key[..., :value_dim]
        return [query, key, value], {"out": d_out} | ({"weights": d_weights} if self.op is _weights else {})

    def run(self, operands: list[jax.Array], cotangents: Results, **options: Any) -> Results:
        op = functools.partial(self.op, is_causal=self.is_causal, **options)
        if self.op in (_paged_decode, _mla_decode, _mla_partials):
            return op(*operands)
        results, pull_back = jax.vjp(op, *operands)
        return results | dict(zip(("d_query", "d_key", "d_value"), pull_back(cotangents), strict=True))

    def exact(self, operands: list[np.ndarray], cotangents: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        query, key, value = operands
        return reference.attention(query, key, value, *cotangents.values(), is_causal=self.is_causal)


@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matmul with a Q8_0 matrix, whose blocks are a float16 scale and 32 signed bytes."""

    rows: int
    out_features: int
    in_features: int
    has_hopper_kernels = False
    has_metal_kernels = False

    def __str__(self) -> str:
        return f"gguf.matmul Q8_0 rows={self.rows} N={self.out_features} K={self.in_features}"

    def inputs(self, dtype: str) -> Inputs:
        return _uniform(dtype, (self.rows, self.in_features)), {}

    def run(self, operands: list[jax.Array], cotangents: Results, **options: Any) -> Results:
        data = np.concatenate([x.view(np.uint8) for x in self._blocks()], -1).reshape(self.out_features, -1)
        return {
            "out": jaxattn.gguf.matmul(operands[0], jaxattn.gguf.QuantizedMatrix.from_bytes(data, "Q8_0"), **options)
        }

    def exact(self, operands: list[np.ndarray], cotangents: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        scales, quants = self._blocks()
        return {
            "out": operands[0].astype(np.float64)
            @ (scales.astype(np.float64) * quants).reshape(self.out_features, -1).T
        }

    def _blocks(self) -> tuple[np.ndarray, np.ndarray]:
        blocks = (self.out_features, self.in_features // 32)
        scales, quants = _uniform("float32", (*blocks, 1), (*blocks, 32))
        return (scales / 127).astype("<f2"), (quants * 127).astype(np.int8)


Case = Attention | Quantized

CASES: tuple[Case, ...] = (
    Attention(_attention, 4, 2, 1, 1, 32),
    Attention(_attention, 4, 2, 1, 17, 32),
    Attention(_attention, 4, 2, 1, 128, 32),
    Attention(_attention, 8, 2, 1, 512, 64),
    Attention(_attention, 4, 2, 16, 128, 32, is_causal=True),
    Attention(_attention, 4, 2, 16, 128, 32),
    Attention(_attention, 4, 4, 16, 64, 64, is_causal=True),
    Attention(_attention, 4, 2, 48, 48, 32, is_causal=True),
    Attention(_attention, 6, 3, 40, 40, 64, is_causal=True),
    Attention(_attention, 2, 1, 512, 512, 128, is_causal=True),
    Attention(_attention, 2, 1, 140, 140, 512, is_causal=True),
    Attention(_modifiers, 4, 2, 200, 200, 64, is_causal=True),
    Attention(_merge, 4, 2, 48, 200, 64),
    Attention(_ring, 4, 2, 48, 48, 32, is_causal=True),
    Attention(_weights, 4, 2, 70, 75, 64, is_causal=True),
    Attention(_paged_decode, 8, 2, 1, 300, 64),
    Attention(_mla, 2, 2, 70, 70, 192, is_causal=True),
    Attention(_sparse_mla, 4, 1, 20, 70, 128, is_causal=True),
    Attention(_mla_decode, 64, 1, 1, 300, 576),
    Attention(_mla_partials, 4, 1, 1, 300, 128),
    Quantized(3, 65, 576),
)
