"""The cases for decoding. jaxattn always gets lengths, so its split-KV scheduler divides the keys at run time."""

import dataclasses
import functools
import importlib
import importlib.util
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from jaxattn._cli.bench.cases import CUDNN, XLA, Case, races
from jaxattn._cli.bench.workload import FORWARD, Contender, Operand, Workload

_PALLAS = "jax.experimental.pallas.ops.gpu.paged_attention"
_LATENT, _ROTARY, _MLA_SCALE = 512, 64, 192**-0.5

Arguments = dict[str, Any]


def _attend(query: jax.Array, *_: jax.Array, caches: list[jax.Array], **options: Any) -> jax.Array:
    return jaxattn.decode_attention(query, *caches, **options)


def _attend_latent(
    query: jax.Array, query_pe: jax.Array, *_: jax.Array, caches: list[jax.Array], **options: Any
) -> Any:
    return jaxattn.mla_decode(query, query_pe, *caches, **options, scale=_MLA_SCALE)


def _latent_einsums(query: jax.Array, query_pe: jax.Array, latent: jax.Array, key_pe: jax.Array) -> jax.Array:
    matmul = functools.partial(jnp.einsum, "bthd,bsd->bths", preferred_element_type=jnp.float32)
    probabilities = jax.nn.softmax((matmul(query, latent) + matmul(query_pe, key_pe)) * _MLA_SCALE)
    return jnp.einsum("bths,bsd->bthd", probabilities.astype(latent.dtype), latent)


def _pallas(
    *_: jax.Array, query: jax.Array, caches: list[jax.Array], page_table: Any, lengths: Any, **tiles: int
) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        paged_attention = importlib.import_module(_PALLAS).paged_attention
    return paged_attention(query[:, 0], *caches, page_table, lengths, **tiles)[:, None]


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Lays out the last two operands, which are whole sequences, as contiguous or paged KV caches."""

    page_size: int | None = None
    lengths: tuple[int, ...] | None = None
    """If these are given, each sequence repeats its tokens up to its length."""
    dtype: str | None = None
    for_pallas: bool = False

    def __call__(self, *operands: jax.Array) -> Arguments:
        sequences = [x.astype(self.dtype or x.dtype) for x in operands[-2:]]
        batch, period = sequences[0].shape[:2]
        lengths = np.array(self.lengths or [period] * batch, np.int32)
        if self.page_size is None:
            tokens = jnp.arange(lengths.max()) % period
            return {"caches": [x[:, tokens] for x in sequences], "lengths": jnp.asarray(lengths)}

        firsts = np.arange(0, lengths.max(), self.page_size)
        seqs, entries = np.random.default_rng(0).permutation(np.argwhere(firsts < lengths[:, None])).T
        table = np.zeros((batch, len(firsts)), np.int32)
        table[seqs, entries] = np.arange(len(seqs))
        tokens = (jnp.asarray(firsts[entries])[:, None] + jnp.arange(self.page_size)) % period
        pools = [x[seqs[:, None], tokens] for x in sequences]
        arguments = {"caches": pools, "lengths": jnp.asarray(lengths), "page_table": jnp.asarray(table)}
        if self.for_pallas:  # The Pallas kernel wants the heads first, and has no softmax scale.
            query = operands[0] * operands[0].shape[-1] ** -0.5
            arguments |= {"query": query, "caches": [jnp.moveaxis(x, 2, 0) for x in pools]}
        return arguments


_OURS = Contender("cuda", _attend, extras=_Layout()).where(implementation="cuda")
_OURS_LATENT = Contender("cuda", _attend_latent, extras=_Layout()).where(implementation="cuda")


def decode(
    peer: Contender, *, batch: int, length: int, heads: int = 32, kv_heads: int = 8, head_dim: int = 128
) -> Workload:
    query, cache = (Operand((batch, *shape, head_dim), "bfloat16") for shape in ((1, heads), (length, kv_heads)))
    return Workload(_OURS, peer, (query, cache, cache), (query,), flops=None)


def latent_decode(*, batch: int, heads: int, length: int = 4096) -> Workload:
    queries = [Operand((batch, 1, heads, dim), "bfloat16") for dim in (_LATENT, _ROTARY)]
    caches = [Operand((batch, length, dim), "bfloat16") for dim in (_LATENT, _ROTARY)]
    return Workload(_OURS_LATENT, Contender("einsums", _latent_einsums), (*queries, *caches), (queries[0],), flops=None)


def against_even(workload: Workload, **changes: Any) -> Workload:
    """Times jaxattn on another cache layout against itself on as many tokens, contiguous and in equal lengths."""
    layout, (key, value) = _Layout(**changes), workload.operands[-2:]
    assert layout.lengths is None or sum(layout.lengths) == key.shape[0] * key.shape[1]
    ours = dataclasses.replace(workload.ours, extras=layout)
    return dataclasses.replace(
        workload,
        ours=ours,
        peer=dataclasses.replace(workload.ours, name="cuda, even"),
        witness=ours.where(implementation="xla") if layout.lengths else None,
        bytes=sum(math.prod(x.shape) * jnp.dtype(layout.dtype or x.dtype).itemsize for x in (key, value)),
    )


def _against_pallas(workload: Workload, page_size: int, *, k_splits: int) -> Workload:
    """Times jaxattn against Pallas's paged attention, with the best of three tile sizes that were tried on an H100."""
    peer = Contender("Pallas", _pallas, extras=_Layout(page_size, for_pallas=True))
    peer = peer.where(k_splits=k_splits, pages_per_compute_block=4, num_warps=4)
    return dataclasses.replace(workload, ours=dataclasses.replace(_OURS, extras=_Layout(page_size)), peer=peer)


def _spread(batch: int, mean: int) -> tuple[int, ...]:
    """Returns random lengths between 0 and twice the mean."""
    halves = np.random.default_rng(0).integers(0, mean, batch // 2)
    return tuple(np.concatenate([mean - halves, mean + halves]).tolist())


def _skewed(batch: int, mean: int) -> tuple[int, ...]:
    """Returns lengths of which one has half of the tokens."""
    short = mean // 2
    return (*[short] * (batch - 1), batch * mean - (batch - 1) * short)


def _workloads() -> Iterator[tuple[str, Workload]]:
    single, batched = decode(CUDNN, batch=1, length=32768), decode(CUDNN, batch=64, length=4096)
    yield "decode-b1", single
    yield "decode-b64", batched
    yield "decode-d512", decode(XLA, batch=8, length=16384, heads=16, kv_heads=2, head_dim=512)
    yield "decode-b8-s1024", decode(CUDNN, batch=8, length=1024)
    yield "decode-b8-d64", decode(CUDNN, batch=8, length=8192, head_dim=64)
    yield "decode-b16-s2048", decode(CUDNN, batch=16, length=2048)
    yield "decode-b128-one-kv-head", decode(CUDNN, batch=128, length=2048, heads=16, kv_heads=1)
    yield "decode-b64-ungrouped", decode(CUDNN, batch=64, length=512, heads=12, kv_heads=12, head_dim=64)
    yield "decode-b32-small-model", decode(CUDNN, batch=32, length=1024, heads=9, kv_heads=3, head_dim=64)
    yield "decode-b1-pages16", against_even(single, page_size=16)
    yield "decode-b64-pages16", against_even(batched, page_size=16)
    yield "decode-b64-ragged", against_even(batched, lengths=_spread(64, 4096))
    yield "decode-b64-skewed-pages16", against_even(batched, lengths=_skewed(64, 4096), page_size=16)
    yield "decode-b64-float8", against_even(batched, dtype="float8_e4m3fn")
    if importlib.util.find_spec(_PALLAS):
        yield "decode-b1-pallas", _against_pallas(single, 16, k_splits=64)
        yield "decode-b64-pallas", _against_pallas(batched, 16, k_splits=1)
    for heads in (16, 128):
        latent = latent_decode(batch=128, heads=heads)
        yield f"mla-decode-h{heads}", latent
        yield f"mla-decode-h{heads}-pages16", against_even(latent, page_size=16)
        yield f"mla-decode-h{heads}-ragged", against_even(latent, lengths=_spread(128, 4096))
    yield "mla-decode-h128-b8", latent_decode(batch=8, heads=128)


def gpu_cases() -> Iterator[Case]:
    for name, workload in _workloads():
        yield from races(f"serving/{name}", workload, (FORWARD,))
