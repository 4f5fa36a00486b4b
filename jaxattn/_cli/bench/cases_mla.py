"""The cases for MLA prefill, sparse MLA and sparse MLA decoding, at DeepSeek's head dims."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxattn
from jaxattn._cli.bench.cases import CUDNN_PADDED, Case, Shape, races
from jaxattn._cli.bench.cases_decode import latent_decode
from jaxattn._cli.bench.workload import FORWARD, Contender, Operand, Workload

_HEAD_DIM, _LATENT, _ROTARY = 128, 512, 64
_SCALE = (_HEAD_DIM + _ROTARY) ** -0.5


def _joined_for_cudnn(*operands: jax.Array) -> jax.Array:
    query, query_pe, key, key_pe, value = operands
    key = jnp.concatenate([key, jnp.broadcast_to(key_pe, (*key.shape[:-1], _ROTARY))], -1)
    query = jnp.concatenate([query, query_pe], -1)
    return CUDNN_PADDED.where(is_causal=True).forward({}, [query, key, value])[0]


def _dense() -> Workload:
    shape = Shape(head_dim=_HEAD_DIM + _ROTARY, value_dim=_HEAD_DIM)
    rows = shape.out()
    rotary = [Operand((shape.batch, shape.length, heads, _ROTARY), shape.dtype) for heads in (shape.heads, 1)]
    ours = Contender("cuda", jaxattn.mla_attention).where(scale=_SCALE, implementation="cuda")
    peer = Contender("cuDNN, joined and padded", _joined_for_cudnn)
    return Workload(ours, peer, (rows, rotary[0], rows, rotary[1], rows), (rows,), shape.flops())


def _distinct_indices(topk: int, query: jax.Array, _: jax.Array, latent: jax.Array, __: jax.Array) -> dict[str, Any]:
    """Returns each query's own top-k keys, distinct and in random order."""
    draws = jax.random.bits(jax.random.key(0), (*query.shape[:2], 1, latent.shape[1]))
    return {"indices": jnp.argsort(draws)[..., :topk]}


def _absorbed(*operands: jax.Array, indices: jax.Array, implementation: str) -> jax.Array:
    options: dict[str, Any] = {"scale": _SCALE, "is_causal": False, "implementation": implementation}
    query, query_pe, latent, key_pe = operands
    return jaxattn.sparse_mla_attention(query, query_pe, latent, key_pe, None, indices, **options)


def _gather_and_einsums(*operands: jax.Array, indices: jax.Array) -> jax.Array:
    """Computes sparse MLA for one sequence. Concatenating the keys first makes it one gather."""
    query, query_pe, latent, key_pe = (x[0] for x in operands)
    keys = jnp.concatenate([latent, key_pe], -1)[indices[0, :, 0], 0]
    queries = jnp.concatenate([query, query_pe], -1)
    scores = jnp.einsum("thd,tkd->thk", queries, keys, preferred_element_type=jnp.float32) * _SCALE
    return jnp.einsum("thk,tkd->thd", jax.nn.softmax(scores).astype(query.dtype), keys[..., :_LATENT])[None]


def _sparse(implementation: str = "cuda", heads: int = 128) -> Workload:
    q_len, kv_len, topk = 4096, 8192, 2048
    queries = [Operand((1, q_len, heads, dim), "bfloat16", deviation=3**-0.5) for dim in (_LATENT, _ROTARY)]
    keys = [Operand((1, kv_len, 1, dim), "bfloat16") for dim in (_LATENT, _ROTARY)]
    indices = functools.partial(_distinct_indices, topk)
    ours = Contender(implementation, _absorbed, extras=indices).where(implementation=implementation)
    peer = Contender("gather, einsums", _gather_and_einsums, extras=indices)
    flops = 2 * q_len * heads * topk * (2 * _LATENT + _ROTARY)
    # The peer sums each key's gradient in bfloat16, which is too coarse to check ours against.
    return Workload(ours, peer, (*queries, *keys), (queries[0],), flops, witness=ours.where(implementation="xla"))


def _sparse_pool(is_float8: bool, length: int, *operands: jax.Array) -> dict[str, Any]:
    """Repeats each sequence up to `length` in shuffled pages of 64, and lists as many tokens as it had, at random."""
    latent, key_pe = operands[-2:]
    batch, topk, page_size = *latent.shape[:2], 64
    table = jax.random.permutation(jax.random.key(0), batch * length // page_size)
    sources = jnp.argsort(table)

    def pool(x: jax.Array) -> jax.Array:
        pages = x.reshape(batch, topk // page_size, page_size, -1)
        return pages[sources // (length // page_size), sources % (topk // page_size)]

    indices = jnp.argsort(jax.random.bits(jax.random.key(1), (batch, 1, length)))[..., :topk]
    arguments = {"lengths": jnp.full(batch, length), "page_table": table.reshape(batch, -1), "indices": indices}
    if is_float8:
        groups = latent.astype(jnp.float32).reshape(batch, topk, -1, 128)
        scales = abs(groups).max(-1) / 448
        latent, arguments["latent_scale"] = (groups / scales[..., None]).astype(jnp.float8_e4m3fn), pool(scales)
    return arguments | {"caches": [pool(latent), pool(key_pe)]}


def _sparse_decode(*, is_float8: bool) -> Workload:
    """Times 2048 of 16k tokens against dense decoding of 2048 in bfloat16. A float8 token has four scales."""
    batch, topk = 64, 2048
    dense = latent_decode(batch=batch, heads=128, length=topk)
    ours = dataclasses.replace(dense.ours, extras=functools.partial(_sparse_pool, is_float8, 16384))
    return dataclasses.replace(
        dense,
        ours=ours,
        peer=dataclasses.replace(dense.ours, name="cuda, dense"),
        witness=ours.where(implementation="xla"),
        bytes=batch * topk * ((_LATENT + 16 if is_float8 else 2 * _LATENT) + 2 * _ROTARY),
    )


def gpu_cases() -> Iterator[Case]:
    yield from races("serving/mla-prefill", _dense())
    yield from races("serving/sparse-mla", _sparse())
    yield from races("serving/sparse-mla-h64", _sparse(heads=64), (FORWARD,))
    yield from races("serving/mla-sparse-bfloat16", _sparse_decode(is_float8=False), (FORWARD,))
    yield from races("serving/mla-sparse-float8", _sparse_decode(is_float8=True), (FORWARD,))
    yield from races("portable/sparse-mla", _sparse("cuda_sm80"))
