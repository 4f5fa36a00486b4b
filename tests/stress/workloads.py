"""Calls that between them launch every CUDA kernel, each with enough blocks of keys to go round its pipeline."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

import jaxattn
from jaxattn import gguf
from tests.support import compare, compare_mla, compare_tangents, decoding, learning, quants, serving
from tests.support.latent_serving import ServedLatent

DTYPE = "bfloat16"


@dataclasses.dataclass(frozen=True)
class Workload:
    function: Callable
    """It maps `arrays` to a dict of results."""
    arrays: dict
    unordered: tuple[str, ...] = ()
    """The results that are summed atomically, and so repeat only to rounding."""


def _training(op, arrays, **options):
    floats = [name for name, x in arrays.items() if x is not None and jax.numpy.issubdtype(x.dtype, np.floating)]

    def function(arrays):
        results, pullback = jax.vjp(lambda xs: op(**arrays | xs, **options), {name: arrays[name] for name in floats})
        named = {f"result {i}": x for i, x in enumerate(jax.tree.leaves(results))}
        return named | {f"gradient of {name}": x for name, x in pullback(results)[0].items()}

    return Workload(function, arrays)


def _operands(**sizes):
    return dict(zip(("query", "key", "value"), compare.inputs(**sizes, dtype=DTYPE), strict=True))


def _dense(implementation, head_dim, size, **options):
    arrays = _operands(batch=(size,), q_len=390 if head_dim <= 256 else 200, heads=1, kv_heads=1, head_dim=head_dim)
    return _training(jaxattn.dot_product_attention, arrays, is_causal=True, implementation=implementation, **options)


def _few_key_heads(implementation, size):
    arrays = _operands(batch=(1,), q_len=900, kv_len=20 * size, heads=4, kv_heads=1)
    return _training(jaxattn.dot_product_attention, arrays, implementation=implementation)


def _masked(implementation, size):
    arrays = _operands(batch=(size,), q_len=392, heads=1, kv_heads=1)
    arrays |= {"bias": compare.normal((392, 392), DTYPE), "segment_ids": np.arange(392) // 256}
    arrays["mask"] = compare.normal((392, 392), seed=1) > -1
    arrays["key_value_seq_lengths"] = np.resize(np.int32([300, 392, 0]), size)
    arrays["scale"] = np.array(0.1, np.float32)  # Its gradient recomputes the scores.
    return _training(jaxattn.dot_product_attention, arrays, implementation=implementation)


def _unshared_bias(size):
    arrays = _operands(batch=(size,), q_len=392, heads=1, kv_heads=1, head_dim=128)
    arrays["bias"] = compare.normal((size, 1, 392, 392), DTYPE)
    return _training(jaxattn.dot_product_attention, arrays, implementation="cuda")


def _scattered(block_size, size):
    """Every other 128 queries see no key. With blocks of 64, each warpgroup skips a third of its steps."""
    arrays = _operands(batch=(size,), q_len=1100, kv_len=700, heads=1, kv_heads=1, head_dim=block_size)
    queries, keys = (np.arange(0, length, block_size) for length in (1100, 700))
    arrays["block_mask"] = (queries[:, None] // 128 % 2 == 0) & ((queries[:, None] + keys) // block_size % 3 != 0)
    return _training(jaxattn.dot_product_attention, arrays, block_size=block_size, implementation="cuda")


def _short(size):
    arrays = _operands(batch=(16 * size,), q_len=49, heads=2, kv_heads=2, head_dim=32)
    arrays["bias"] = compare.normal((2, 49, 49), DTYPE)
    return _training(jaxattn.dot_product_attention, arrays, implementation="cuda")


def _captured(size):
    def attend(query, key, value, **tables):
        return jaxattn.dot_product_attention(
            query, key, value, score_mod=learning.score_mod(tables), implementation="cuda"
        )

    arrays = _operands(batch=(size,), q_len=260, heads=1, kv_heads=1)
    return _training(attend, arrays | learning.arrays_for(["buckets", "gates", "grid"], arrays["query"]))


def _tangent(implementation, head_dim, size, **masks):
    arrays = _operands(batch=(size,), q_len=390 if head_dim <= 256 else 200, heads=1, kv_heads=1, head_dim=head_dim)
    run = compare_tangents.jvp(implementation, arrays | masks | {"is_causal": True})
    return Workload(lambda given: run(given | masks, given), arrays)


def _padded_by_bias(size):
    arrays = _operands(batch=(size,), q_len=800, heads=1, kv_heads=1)
    bias = np.where(np.arange(800) < 130, 0, np.finfo(np.float32).min).astype(np.float32)
    return _forward(jaxattn.dot_product_attention, *arrays.values(), bias, implementation="cuda")


def _rotary(size):
    arrays = compare_mla.inputs(batch=(size,), q_len=260, heads=1, kv_heads=1, head_dim=128, dtype=DTYPE)
    return _training(jaxattn.mla_attention, arrays, scale=0.07, implementation="cuda")


def _weights(size):
    arrays = _operands(batch=(size,), q_len=130, heads=2, kv_heads=1) | {"bias": compare.normal((1, 130))}
    return _training(jaxattn.attention_with_weights, arrays, is_causal=True, implementation="cuda")


def _sparse(implementation, size):
    sizes = {"batch": (1,), "q_len": size, "kv_len": 300, "heads": 64, "kv_heads": 1, "head_dim": 512}
    arrays = compare_mla.inputs(**sizes, latent=True, dtype=DTYPE)
    arrays["indices"] = compare_mla.lists(arrays, 330, margin=9)
    options = {"scale": 0.04, "is_causal": False, "implementation": implementation}
    workload = _training(jaxattn.sparse_mla_attention, arrays, **options)
    return dataclasses.replace(workload, unordered=("gradient of key", "gradient of key_pe"))


def _forward(op, *arrays, **options):
    return Workload(lambda given: {"out": op(*given["arrays"], **options)}, {"arrays": arrays})


def _lengths(size):
    return np.resize(np.int32([1100, 70, 0, 333]), min(size + 1, 24))


def _decode(size):
    query, *sequences = compare.inputs(
        batch=_lengths(size).shape, q_len=1, kv_len=1104, heads=8, head_dim=128, dtype=DTYPE
    )
    caches, table = decoding.stored(sequences, _lengths(size), 16)
    return _forward(jaxattn.decode_attention, query, *caches, _lengths(size), page_table=table, implementation="cuda")


def _serving_step(implementation, size, **cache):
    sequences = [(1, 1100), (150, 420), (0, 9), (5, 333), (40, 40)] * min(size, 6)
    step = serving.Step(sequences, heads=8, head_dim=128, **cache)
    scales = {"key_scale": 0.01} if cache else {}
    return _forward(jaxattn.ragged_paged_attention, *step.arrays, **scales, implementation=implementation)


def _latent_decode(implementation, size):
    latent = decoding.Latent(_lengths(size), page_size=16, heads=32)
    return _forward(jaxattn.mla_decode, *latent.arrays, **latent.options, implementation=implementation)


def _served_latent(implementation, size, **form):
    latent = ServedLatent([700, 0, 333, 64] * min(size, 12), page_size=16, heads=72, sinks=True, **form)
    return _forward(jaxattn.mla_decode, *latent.arrays, **latent.options, implementation=implementation)


def _quantized(implementation, rows, size):
    w, _ = quants.random_matrix("Q4_K", 100 * size, 4096)
    return _forward(gguf.matmul, quants.random_rows((rows, 4096)), w, implementation=implementation)


def _experts(implementation, size, tokens=None):
    w, _ = quants.random_matrix("Q4_K", 100 * size, 4096)
    stack = w[np.arange(5 * (40 + 4 * size)).reshape(5, -1) % w.shape[0]]
    ids = np.random.default_rng(0).geometric(0.4, (tokens or 20 + 2 * size, 2)).astype(np.int32) - 1
    x = quants.random_rows((len(ids), 1, 4096))
    return _forward(gguf.matmul, x, stack, experts=ids, implementation=implementation)


def _of_a_family(name):
    return {
        **{f"{name}-d{head_dim}": functools.partial(_dense, name, head_dim) for head_dim in (64, 128, 256, 512)},
        f"{name}-few-key-heads": functools.partial(_few_key_heads, name),
        f"{name}-masked": functools.partial(_masked, name),
        f"{name}-tangent": functools.partial(_tangent, name, 72),
        f"{name}-sparse": functools.partial(_sparse, name),
        f"{name}-serving-step": functools.partial(_serving_step, name),
        f"{name}-latent-decode": functools.partial(_latent_decode, name),
        f"{name}-latent-sparse-float8": functools.partial(_served_latent, name, topk=400, scales=4),
        **{f"{name}-quantized-rows{rows}": functools.partial(_quantized, name, rows) for rows in (20, 130)},
        f"{name}-experts": functools.partial(_experts, name),
    }


WORKLOADS = {
    **_of_a_family("cuda"),
    **_of_a_family("cuda_sm80"),
    "window-d256": functools.partial(_dense, "cuda", 256, local_window_size=200),
    "soft-cap": functools.partial(_dense, "cuda", 128, soft_cap=2.0),
    "unshared-bias": _unshared_bias,
    **{f"scattered-{size}": functools.partial(_scattered, size) for size in (64, 128)},
    "short": _short,
    "captured": _captured,
    "large-head-masked-tangent": functools.partial(_tangent, "cuda", 264, segment_ids=np.arange(200) // 150),
    "padded-by-bias": _padded_by_bias,
    "rotary": _rotary,
    "weights": _weights,
    "decode": _decode,
    "experts-one-token": functools.partial(_experts, "cuda", tokens=1),
    "latent-sparse": functools.partial(_served_latent, "cuda", topk=400),
    "serving-step-float8": functools.partial(
        _serving_step, "cuda", key_dtype="float8_e4m3fn", value_dtype="float8_e4m3fn"
    ),
    **{f"quantized-rows{rows}": functools.partial(_quantized, "cuda", rows) for rows in (1, 8)},
}
"""Each takes a `size`, which scales its work: 1 is enough for the simulator's few SMs, and 80 for an H100's."""
