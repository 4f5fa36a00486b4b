"""Seeded KV caches with junk in their padding, and the comparison of the decoding ops with the oracle.

check("cuda", lengths=[100, 0, 7], page_size=5, soft_cap=3.0)
Latent([100, 0, 7], heads=64).check("cuda")
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from tests.support import compare

WILD_ENTRIES = np.array([2**31 - 1, -(2**31), 2**31 - 7, -1, 123_456_789], np.int32)


def cache(shape, dtype, seed):
    """Random values that use the dtype's range."""
    if dtype == "int8":
        return np.random.default_rng(seed).integers(-128, 128, shape).astype(np.int8)
    return (
        compare.normal(shape, dtype, seed, deviation=64 if dtype == "float8_e4m3fn" else 1)
        .clip(-448, 448)
        .astype(dtype)
    )


def _junk(shape, dtype):
    values = [127, -128] if dtype == np.int8 else [np.nan] if dtype.itemsize == 1 else [np.nan, np.inf, -np.inf]
    return np.resize(np.array(values).astype(dtype), shape)


def stored(sequences, lengths, page_size=None, first_keys=0):
    """Caches that hold tokens `first_keys` to `lengths` of these arrays, and junk elsewhere; and their page table.

    Pages are shuffled, and the table's unused entries point outside the pool. `page_size` must divide the capacity.
    """
    batch, capacity = sequences[0].shape[:2]
    positions = np.arange(capacity)
    used = (positions >= np.reshape(first_keys, (-1, 1))) & (positions < np.reshape(lengths, (-1, 1)))
    used = np.broadcast_to(used, (batch, capacity))
    caches = [np.where(np.expand_dims(used, tuple(range(2, x.ndim))), x, _junk(x.shape, x.dtype)) for x in sequences]
    if page_size is None:
        return caches, None
    count = batch * capacity // page_size
    places = np.random.default_rng(0).permutation(count + 2)[:count]
    pools = [_junk((count + 2, page_size, *x.shape[2:]), x.dtype) for x in caches]
    for pool, x in zip(pools, caches, strict=True):
        pool[places] = x.reshape(count, page_size, *x.shape[2:])
    is_used = used.reshape(count, page_size).any(1)
    return pools, np.where(is_used, places, np.resize(WILD_ENTRIES, count)).astype(np.int32).reshape(batch, -1)


def expected(implementation, query, key, value, lengths, *, is_causal=True, key_scale=1, value_scale=1, **options):
    """The oracle's answer, given whole sequences."""
    lengths = np.clip(np.asarray(lengths, np.int64), 0, 2**30)
    key, value = (x.astype(np.float64) * np.reshape(s, (-1, 1)) for x, s in ((key, key_scale), (value, value_scale)))
    options = {name: x for name, x in options.items() if name != "num_splits"}
    if "score_mod" in options:
        options["score_mod_slope"] = lambda *_: 1.0
    queries = np.clip(np.asarray(options.get("query_seq_lengths", query.shape[1]), np.int64), 0, 2**30)
    positions = {"key_value_seq_lengths": lengths, "q_offset": lengths - queries, "is_causal": is_causal}
    return compare.Expected(query, key, value, implementation=implementation, **positions, **options)


def fused(key, value):
    """One cache with each head's key and then its value."""
    return np.stack([key, value], -2).reshape(*key.shape[:-2], -1, key.shape[-1])


def left_side(window):
    return window[0] if isinstance(window, tuple) else window


def call(op, *arrays, **options):
    """Runs an op under jit, with the arrays among its options traced."""
    traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray | jax.Array)}
    static = {name: x for name, x in options.items() if name not in traced}
    return jax.jit(functools.partial(op, **static))(*arrays, **traced)


def capacity_for(lengths, capacity, page_size):
    return capacity or -(-(max(lengths) + 3) // (page_size or 1)) * (page_size or 1)


def check(
    implementation,
    lengths,
    *,
    capacity=None,
    page_size=None,
    q_len=1,
    heads=4,
    kv_heads=2,
    head_dim=64,
    value_dim=None,
    dtype="bfloat16",
    key_dtype=None,
    value_dtype=None,
    is_fused=False,
    seed=0,
    **options,
):
    """Checks one `decode_attention` call, and returns its `out` and `lse`."""
    rows = (len(lengths), capacity_for(lengths, capacity, page_size), kv_heads)
    query = compare.normal((len(lengths), q_len, heads, head_dim), dtype, seed + 1)
    key = cache((*rows, head_dim), key_dtype or dtype, seed + 2)
    value = cache((*rows, head_dim if value_dim is None else value_dim), value_dtype or dtype, seed + 3)
    left, queries = left_side(options.get("local_window_size")), options.get("query_seq_lengths", q_len)
    first_keys = 0 if left is None else np.clip(lengths, 0, 2**30) - np.clip(queries, 0, 2**30) - left
    caches, table = stored([key, value], lengths, page_size, first_keys)
    caches = [fused(*caches), None] if is_fused else caches
    query[np.broadcast_to(np.arange(q_len) >= np.reshape(queries, (-1, 1)), query.shape[:2])] = np.nan
    common = {"page_table": table, "implementation": implementation, "return_residual": True}
    out, lse = call(jaxattn.decode_attention, query, *caches, np.array(lengths, np.int32), **common, **options)
    expected(implementation, query, key, value, lengths, **options).check_results(out=out, lse=lse)
    return out, lse


class Latent:
    """The operands of `mla_decode`, and the oracle's answers."""

    def __init__(
        self,
        lengths,
        *,
        capacity=None,
        page_size=None,
        q_len=1,
        heads=16,
        latent_dim=512,
        rotary_dim=64,
        dtype="bfloat16",
        seed=0,
    ):
        self.lengths, self.capacity = np.array(lengths, np.int32), capacity_for(lengths, capacity, page_size)
        queries = [
            compare.normal((len(lengths), q_len, heads, d), dtype, i)
            for i, d in enumerate((latent_dim, rotary_dim), seed)
        ]
        sequences = [
            cache((len(lengths), self.capacity, d), dtype, i) for i, d in enumerate((latent_dim, rotary_dim), seed + 2)
        ]
        caches, table = stored(sequences, lengths, page_size)
        self.arrays = (*queries, *caches, self.lengths)
        self.options = {"page_table": table, "scale": (latent_dim + rotary_dim) ** -0.5}
        self._dense = np.concatenate(queries, -1), np.concatenate(sequences, -1)[:, :, None], sequences[0][:, :, None]

    def expected(self, implementation, *, output_scale=1, **options):
        options = {"scale": self.options["scale"], **options}
        return expected(implementation, *self._dense, self.lengths, value_scale=output_scale, **options)

    def check(self, implementation, **options):
        every = {**self.options, **options, "implementation": implementation, "return_residual": True}
        out, lse = call(jaxattn.mla_decode, *self.arrays, **every)
        self.expected(implementation, **options).check_results(out=out, lse=lse)
        return out, lse

    def check_partials(self, implementation, num_splits, split_length=None):
        splits = {"num_splits": num_splits, "split_length": split_length}
        outs, lses = call(
            jaxattn.mla_decode_partials, *self.arrays, **self.options, **splits, implementation=implementation
        )
        assert (outs.dtype, len(outs), len(lses)) == (jnp.float32, num_splits, num_splits)
        split_of_key = np.arange(self.capacity) // (split_length or -(-self.capacity // num_splits))
        for split, (out, lse) in enumerate(zip(np.asarray(outs), np.asarray(lses), strict=True)):
            answer = self.expected(implementation, mask=split_of_key == split)
            answer.check_results(out=out.astype(self.arrays[0].dtype), lse=lse)
        return outs, lses
