"""Bad arguments to the decoding functions raise while tracing, and say what is wrong."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxattn


def ones(*shape, dtype="float32"):
    return np.ones(shape, jax.numpy.dtype(dtype))


LATENT = {
    "query": ones(2, 1, 4, 8),
    "query_pe": ones(2, 1, 4, 2),
    "latent": ones(2, 6, 8),
    "key_pe": ones(2, 6, 2),
    "scale": 1.0,
}
INDICES = {"lengths": [3, 4], "page_table": [[0], [1]], "cu_q_lens": [0, 1, 3]}
GOOD = {
    "ragged_paged_attention": {"query": ones(3, 4, 8), "key_cache": ones(2, 6, 2, 8), "value_cache": None, **INDICES},
    "ragged_update_cache": {"cache": ones(2, 6, 2, 8), "new": ones(3, 2, 8), **INDICES},
    "decode_attention": {"query": ones(2, 1, 4, 8), "key_cache": ones(2, 6, 2, 8), "value_cache": ones(2, 6, 2, 8)},
    "mla_decode": LATENT,
    "mla_decode_partials": {**LATENT, "num_splits": 2},
    "update_cache": {"cache": ones(2, 6, 2, 8), "new": ones(2, 1, 2, 8), "start": 0},
}

BAD = {
    "ragged_paged_attention": [
        ({"query": ones(1, 3, 4, 8)}, ValueError, "query must have shape [N, H, D], but has (1, 3, 4, 8)"),
        ({"key_cache": ones(2, 6, 3, 8)}, ValueError, "key_cache must have shape [pages, page_size, 2 G, D], with"),
        ({"key_cache": ones(2, 6, 6, 8)}, ValueError, "G must divide H = 4"),
        ({"key_cache": ones(2, 6, 2, 8, dtype="int8"), "key_scale": 1.0}, ValueError, "needs value_scale="),
        ({"cu_q_lens": [1, 3]}, ValueError, "cu_q_lens must have shape [B + 1] = (3,)"),
        ({"cu_q_lens": ones(3)}, TypeError, "cu_q_lens must have an integer dtype"),
        ({"lengths": [1, 2, 3]}, ValueError, "lengths must broadcast to [B] = (2,)"),
        ({"page_table": [0, 1]}, ValueError, "page_table must have shape [B, max_pages], but has (2,)"),
        ({"tree_mask": ones(2, 2, dtype="bool")}, ValueError, "tree_mask must have shape [N, W] with N = 3"),
        ({"tree_mask": ones(3, 2)}, TypeError, "tree_mask must be bool or integer"),
    ],
    "ragged_update_cache": [
        ({"new": ones(1, 3, 2, 8)}, ValueError, "new must have shape [N, G, D] or [N, D]"),
        ({"new": ones(3, 1, 8)}, ValueError, "new, which is read as [N, G, D] = (3, 1, 8), but has"),
        ({"new": ones(3, 2, 8, dtype="int8")}, TypeError, "new may be int8 only if the cache is too"),
        ({"cache": ones(2, 6, 2, 8, dtype="int8")}, ValueError, "an int8 cache needs scale="),
    ],
    "decode_attention": [
        ({"query": ones(2, 4, 8)}, ValueError, "query must have shape [B, T, H, D], but has (2, 4, 8)"),
        ({"query": ones(2, 1, 5, 8)}, ValueError, "5 query heads cannot share 2 key/value heads"),
        ({"key_cache": ones(2, 6, 2, 7)}, ValueError, "key_cache must have the query's head dim, 8, but has 7"),
        ({"key_cache": ones(2, 6, 16)}, ValueError, "key_cache must have shape [B, S, G, D], but has (2, 6, 16)"),
        ({"key_cache": ones(9, 6, 2, 8)}, ValueError, "A pool of pages needs page_table="),
        ({"key_cache": ones(2, 6, 2, 8, dtype="float16")}, TypeError, "or float8_e4m3fn or int8, but is float16"),
        ({"value_cache": ones(2, 6, 2, 8, dtype="uint8")}, TypeError, "value_cache must have the dtype of query"),
        ({"value_cache": ones(2, 5, 2, 8)}, ValueError, "value_cache must start with key_cache's axes, (2, 6, 2)"),
        ({"lengths": ones(2)}, TypeError, "lengths must have an integer dtype, but is float32"),
        ({"lengths": [1, 2, 3]}, ValueError, "lengths must broadcast to [B] = (2,), but has shape (3,)"),
        ({"query_seq_lengths": [1, 1, 1]}, ValueError, "query_seq_lengths must broadcast to [B] = (2,)"),
        ({"page_table": [0, 1]}, ValueError, "page_table must have shape [B, max_pages] with B = 2, but has (2,)"),
        ({"page_table": ones(2, 1)}, TypeError, "page_table must have an integer dtype"),
        ({"key_scale": ones(4)}, ValueError, "key_scale must be a scalar or have shape [G] = (2,), but has shape (4,)"),
        ({"value_scale": np.nan}, ValueError, "value_scale must be finite"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"mask": ones(6)}, TypeError, "mask must be bool or integer"),
        ({"bias": ones(7)}, ValueError, "bias must broadcast to"),
        ({"sinks": ones(2)}, ValueError, "sinks must have shape [H] = (4,)"),
        ({"local_window_size": -1}, ValueError, "local_window_size must not be negative"),
        ({"num_splits": 0}, ValueError, "num_splits must be at least 1, but is 0"),
        ({"num_splits": 2.0}, TypeError, "num_splits must be an int"),
        ({"implementation": "cudnn"}, ValueError, "pass 'cuda'"),
    ],
    "mla_decode": [
        ({"scale": None}, TypeError, "no default fits the absorbed form"),
        ({"query_pe": ones(2, 1, 3, 2)}, ValueError, "query_pe must"),
        ({"query_pe": ones(2, 1, 4, 2, dtype="float16")}, TypeError, "query_pe must"),
        ({"latent": ones(2, 6, 1, 8)}, ValueError, "latent must have shape [B, S, D]"),
        ({"latent": ones(2, 6, 10)}, ValueError, "latent must have the query's head dim, 8, but has 10"),
        (
            {"latent": ones(2, 6, 8, dtype="int8")},
            TypeError,
            "latent must have the dtype of query, float32, or float8_e4m3fn, but is int8",
        ),
        ({"key_pe": ones(2, 5, 2)}, ValueError, "key_pe must have latent's rows and query_pe's head dim, (2, 6, 2)"),
        ({"output_scale": ones(4)}, ValueError, "output_scale must be a scalar, but has shape (4,)"),
    ],
    "mla_decode_partials": [
        ({"split_length": 2}, ValueError, "num_splits = 2 times split_length = 2 must cover all S = 6 keys"),
        ({"num_splits": None}, TypeError, "num_splits must be an int"),
    ],
    "update_cache": [
        ({"new": ones(2, 8)}, ValueError, "new must have shape [B, T, G, D] or [B, T, D]"),
        ({"new": ones(2, 1, 2, 7)}, ValueError, "new, which is read as [B, T, G, D] = (2, 1, 2, 7), but has"),
        ({"new": ones(3, 1, 2, 8)}, ValueError, "A pool of pages needs page_table="),
        ({"new": ones(2, 1, 2, 8, dtype="float16")}, TypeError, "cache must have the dtype of new, float16"),
        ({"start": 0.5}, TypeError, "start must have an integer dtype"),
        ({"scale": ones(3)}, ValueError, "scale must be a scalar or have shape [G] = (2,)"),
        ({"scale": 1e300}, ValueError, "scale must be finite in float32"),
        ({"scale": 0}, ValueError, "scale must not be zero"),
    ],
}


@pytest.mark.parametrize(
    ("op", "changes", "error", "text"),
    [pytest.param(op, *case, id=f"{op}-{i}") for op, cases in BAD.items() for i, case in enumerate(cases)],
)
def test_a_bad_argument(op, changes, error, text):
    with pytest.raises(error, match=f"^{op}: .*{re.escape(text)}"):
        jax.eval_shape(lambda: getattr(jaxattn, op)(**GOOD[op] | changes))


def test_a_cache_too_long_for_its_positions():
    pool, table = jax.ShapeDtypeStruct((2, 2**15, 2, 8), "float32"), np.zeros((2, 2**16), np.int32)
    with pytest.raises(ValueError, match="may have room for 536870912 tokens, but has it for 2147483648"):
        jax.eval_shape(functools.partial(jaxattn.decode_attention, page_table=table), ones(2, 1, 4, 8), pool, pool)
    with pytest.raises(ValueError, match="may have room for 536870912 tokens, but has it for 2147483648"):
        jax.eval_shape(functools.partial(jaxattn.update_cache, page_table=table), pool, ones(2, 1, 2, 8), 0)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "target", "reason"),
    [
        ("float64", 8, "sm_90", "not float64"),
        ("float32", 513, "sm_80", "up to 640 for keys and 512 for values, not 513 and 513"),
        ("float32", 8, "cpu", "needs an NVIDIA GPU"),
    ],
)
def test_a_named_kernel_says_what_stands_in_the_way(x64, dtype, head_dim, target, reason):
    args = [ones(1, 1, 1, head_dim, dtype=dtype)] * 3
    with pytest.raises(ValueError, match=f"implementation='cuda' cannot run this call: .*{reason}"):
        jaxattn.explain(functools.partial(jaxattn.decode_attention, implementation="cuda"), *args, target=target)
    assert [choice.implementation for choice in jaxattn.explain(jaxattn.decode_attention, *args, target=target)] == [
        "xla"
    ]
