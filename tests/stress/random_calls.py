"""For each op, a function that draws one call and compares it with the oracle.

Each takes two `Dice`. `kind` decides what is compiled into a kernel, and `size` all the rest, so that calls which share
the first share their kernels.
"""

import functools

import jax
import numpy as np

from jaxattn import gguf
from tests.support import compare, compare_mla, compare_tangents, decoding, learning, quants, rings, serving
from tests.support.latent_serving import ServedLatent

_HEAD_DIMS = [(64, 64), (128, 128), (256, 256), (192, 128), (80, 80), (96, 96), (32, 32), (512, 512), (576, 512)]
_OPTIONS = (
    *("bias", "mask", "scale", "query_seq_lengths", "key_value_seq_lengths", "local_window_size", "q_offset"),
    *("segment_ids", "soft_cap", "sinks", "score_mod", "mask_mod", "dropout_rate", "block_mask"),
)
# Each modifier comes with its derivative in the score.
_SCORE_MODS = [
    (lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / 64, lambda s, b, h, p, j: 1 + h / 4),
    (lambda s, b, h, p, j: s - abs(p - j) % 7 / (h + 1), lambda *_: 1.0),
]
_MASK_MODS = [
    lambda b, h, p, j: (p // 100 + j // 128 + h + b) % 3 != 0,
    lambda b, h, p, j: (j < 70) | (j <= p),
    lambda b, h, p, j: (p - j) % 5 == b % 5,
    lambda b, h, p, j: ((p // 64 + j // 128 + h) % 3 != 0) & (j != 2),
    lambda b, h, p, j: ((p + b) // 90 == (j + b) // 90) & (j <= p + 3),
]


def _dtype(kind):
    return kind.one_of("bfloat16", "bfloat16", "float16", "float16", "float32")


def _precision(kind, dtype):
    return {"precision": "highest"} if dtype == "float32" and kind.chance(0.5) else {}


def _head_dims(kind, largest=(576, 512)):
    if kind.chance(0.6):
        return tuple(map(min, kind.one_of(*_HEAD_DIMS), largest))
    return tuple(kind.length(min(most, kind.one_of(128, 256, 576))) for most in largest)


def _sizes(size, head_dim):
    """Calls with many rows have few heads and sequences, which keeps the oracle quick."""
    longest = size.one_of(150, 400, 400, 900) if head_dim <= 256 else size.one_of(150, 330)
    batch = size.one_of((), (1,), (2,), (2,), (3,), (2, 2)) if longest <= 400 else size.one_of((), (1,))
    kv_heads = size.between(1, 2)
    heads = kv_heads * size.between(1, 3 if longest > 150 else 5)
    q_len = size.length(longest)
    kv_len = q_len if size.chance(0.3) else size.length(longest)
    return {"batch": batch, "q_len": q_len, "kv_len": kv_len, "heads": heads, "kv_heads": kv_heads}


def _amplified(size, query):
    """Scores with a deviation of up to 16 make the online softmax update its row_max."""
    return (query * size.one_of(1, 1, 4, 16)).astype(query.dtype)


def _options(kind, size, names, scores, dtype, head_dim):
    """The named options for scores of shape `[..., H, T, S]`, and what the oracle needs beside them."""
    *batch, heads, q_len, kv_len = scores
    batch = tuple(batch)
    bias = compare.normal(kind.broadcast(scores), kind.one_of(dtype, "float32"), size.seed())
    if size.chance(0.4):
        bias[~size.keeps(bias.shape)] = -np.inf
    block_size = kind.one_of(64, 128, (128, 64), (kind.length(200), kind.length(200)))
    blocks = [-(-length // side) for length, side in zip((q_len, kv_len), np.broadcast_to(block_size, 2), strict=True)]
    scale = size.rng.uniform(-2, 2) / head_dim**0.5
    segments = [size.between(0, 3, (*batch, length)) for length in (q_len, kv_len)]
    is_packed = size.chance(0.8)
    labels = size.rng.permutation(9) - 4  # Documents may be numbered in any order.
    score_mod, slope = kind.one_of(*_SCORE_MODS)
    every = {
        "bias": bias,
        "mask": size.keeps(kind.broadcast(scores)),
        "scale": kind.one_of(np.array(scale, np.float32), abs(scale), -abs(scale)),
        "query_seq_lengths": size.lengths(q_len, batch),
        "key_value_seq_lengths": size.lengths(kv_len, batch),
        "local_window_size": tuple(size.length(300) - 1 if kind.chance(0.7) else None for _ in range(2)),
        "q_offset": kind.one_of("end", size.between(-q_len, kv_len), size.between(-q_len, kv_len, batch)),
        "segment_ids": tuple(labels[np.sort(x) if is_packed else x] for x in segments),
        "block_mask": size.rng.random(kind.broadcast((*batch, heads, *blocks))) < size.one_of(0.2, 0.7),
        "soft_cap": kind.one_of(2.0, 30.0),
        "sinks": compare.normal(heads, seed=size.seed(), deviation=3),
        "score_mod": score_mod,
        "mask_mod": kind.one_of(*_MASK_MODS),
        "dropout_rate": kind.one_of(0.1, 0.6),
    }
    options = {name: x for name, x in every.items() if name in names}
    options |= {"is_causal": kind.chance(0.5), **_precision(kind, dtype)}
    options |= {"block_size": block_size} if "block_mask" in names else {}
    for_oracle = {"score_mod_slope": slope} if "score_mod" in names else {}
    if "dropout_rate" in names:
        options |= {"dropout_rng": jax.random.key(size.seed()), "dropout_broadcast": kind.chance(0.3)}
        for_oracle["dropout_keeps"] = compare.dropout_keeps(scores, **options)
    return options, for_oracle


def _traced(kind, size, options):
    """Some of the options that may be either static or traced, as arrays."""
    sides = options.get("local_window_size", (None, None))
    every = {
        "local_window_size": tuple(np.array(-1 if side is None else side, np.int32) for side in sides),
        "is_causal": np.array(size.chance(0.5)),
        "soft_cap": np.array(options.get("soft_cap", 0), np.float32),
    }
    return {name: x for name, x in every.items() if kind.chance(0.15)}


def _junk_in_padding(arrays, options):
    """The arrays that have a length among the options, with NaN at and past it."""
    spoiled = {}
    for name, x in arrays.items():
        lengths = options.get("query_seq_lengths" if name.startswith("query") else "key_value_seq_lengths")
        if lengths is not None:
            is_padding = np.arange(x.shape[-3])[:, None, None] >= lengths[..., None, None, None]
            spoiled[name] = np.where(is_padding, np.nan, x).astype(x.dtype)
    return spoiled


def _junk_where_hidden(arrays, options, scores):
    """The arrays with NaN in each query and key of which `mask`, `segment_ids` or a bias of -inf hide every pair."""
    kept = np.ones(scores, bool) & options.get("mask", True) & (options.get("bias", 0) != -np.inf)
    if "segment_ids" in options:
        q_ids, kv_ids = options["segment_ids"]
        kept &= q_ids[..., None, :, None] == kv_ids[..., None, None, :]
    by_group = kept.reshape(*scores[:-3], arrays["key"].shape[-2], -1, scores[-1])
    is_seen = {"query": kept.any(-1), "key": by_group.any(-2), "value": by_group.any(-2)}
    return {
        name: np.where(np.swapaxes(is_seen[name], -1, -2)[..., None], x, np.nan).astype(x.dtype)
        for name, x in arrays.items()
    }


def _scores(sizes):
    return (*sizes["batch"], sizes["heads"], sizes["q_len"], sizes["kv_len"])


def attention(implementation, kind, size):
    dtype, (head_dim, value_dim) = _dtype(kind), _head_dims(kind)
    names = kind.some_of(kind.one_of(0.05, 0.25, 0.5), *_OPTIONS)
    sizes = _sizes(size, max(head_dim, value_dim))
    if size.chance(0.12):  # The planners have special paths for few queries with many keys, and the reverse.
        few, many = size.one_of(("q_len", "kv_len"), ("q_len", "kv_len"), ("kv_len", "q_len"))
        sizes |= {few: size.between(1, 12), many: size.between(1024, 1300)}
    if kind.chance(0.2):  # Many short sequences have their own kernels, and a bias that they share is packed.
        head_dim, value_dim = (min(dim, kind.one_of(32, 64, 128)) for dim in (head_dim, value_dim))
        sizes |= {name: kind.length(kind.one_of(64, 64, 200)) for name in ("q_len", "kv_len")}
        sizes["batch"] = size.one_of((8,), (19,), (2, 9), (8, 2))
    query, key, value = compare.inputs(**sizes, head_dim=head_dim, value_dim=value_dim, dtype=dtype, seed=size.seed())
    arrays = {"query": _amplified(size, query), "key": key, "value": value}
    options, for_oracle = _options(kind, size, names, _scores(sizes), dtype, head_dim)
    arrays |= _junk_in_padding(arrays, options)
    options |= _traced(kind, size, options)
    return_residual = kind.chance(0.6)
    if "score_mod" in names and kind.chance(0.6):  # A modifier that captures learned arrays takes its place.
        terms = sorted(kind.some_of(0.15, *learning.TERMS) | {kind.one_of(*learning.TERMS)})
        del options["score_mod"], for_oracle["score_mod_slope"]
        options["table_dtype"] = kind.one_of("float32", "float32", dtype)
        learning.check(implementation, **arrays, names=terms, **options, for_oracle=for_oracle)
    else:
        options["return_max_logit"] = kind.chance(0.2) and implementation != "metal"
        if size.chance(0.5):
            arrays, for_oracle = _junk_where_hidden(arrays, options, _scores(sizes)), for_oracle | arrays
        compare.check(implementation, **arrays, **options, for_oracle=for_oracle, return_residual=return_residual)


def weights(implementation, kind, size):
    dtype, (head_dim, value_dim) = _dtype(kind), _head_dims(kind, (200, 200))
    names = kind.some_of(0.4, "bias", "mask", "scale", "q_offset")
    sizes = _sizes(size, 512)
    query, key, value = compare.inputs(**sizes, head_dim=head_dim, value_dim=value_dim, dtype=dtype, seed=size.seed())
    options, _ = _options(kind, size, names, _scores(sizes), dtype, head_dim)
    results = kind.one_of(("out", "weights"), ("out",), ("weights",))
    compare.check_weights(implementation, _amplified(size, query), key, value, results=results, **options)


def mla(implementation, kind, size):
    dtype = _dtype(kind)
    odd_dims = kind.length(200), kind.length(64), kind.length(200)
    dims = kind.one_of((128, 64, 128), (128, 64, 128), (64, 32, 64), (192, 64, 256), (512, 64, 512), odd_dims)
    names = kind.some_of(kind.one_of(0.05, 0.3), *_OPTIONS)
    sizes = _sizes(size, dims[0] + dims[1])
    form = dict(zip(("head_dim", "rotary_dim", "value_dim"), dims, strict=True), shared=kind.chance(0.6))
    arrays = compare_mla.inputs(**sizes, **form, dtype=dtype, seed=size.seed())
    options, for_oracle = _options(kind, size, names, _scores(sizes), dtype, dims[0] + dims[1])
    options.setdefault("q_offset", 0)
    spoiled = _junk_in_padding(arrays, options)
    compare_mla.check(implementation, arrays, **options, for_oracle=for_oracle, spoiled=spoiled)


def tangent(implementation, kind, size):
    """`jax.jvp` of `dot_product_attention` or `mla_attention`, with tangents for some of the float arrays."""
    dtype, rotary_dim = _dtype(kind), kind.one_of(0, 0, 0, kind.length(64))
    head_dim, value_dim = _head_dims(kind, (576 - rotary_dim, 512))
    names = kind.some_of(kind.one_of(0.05, 0.25, 0.5), *_OPTIONS)
    sizes = _sizes(size, max(head_dim + rotary_dim, value_dim))
    form = {"head_dim": head_dim, "rotary_dim": rotary_dim, "value_dim": value_dim, "shared": kind.chance(0.6)}
    arrays = compare_mla.inputs(**sizes, **form, dtype=dtype, seed=size.seed())
    arrays = {name: x for name, x in arrays.items() if x.size} | {"query": _amplified(size, arrays["query"])}
    options, for_oracle = _options(kind, size, names, _scores(sizes), dtype, head_dim + rotary_dim)
    arguments = {"scale": (head_dim + rotary_dim) ** -0.5, "q_offset": 0, **arrays, **options}
    if "score_mod" in names and kind.chance(0.6):
        del arguments["score_mod"], for_oracle["score_mod_slope"]
        arguments |= learning.arrays_for(sorted(kind.some_of(0.25, *learning.TERMS)), arrays["query"])
    moving = kind.some_of(kind.one_of(0.5, 1), *compare_tangents.tangents_for(arguments)) or {"query"}

    def spoil(given):
        return _junk_in_padding({name: x for name, x in given.items() if name in arrays}, options)

    compare_tangents.check(implementation, arguments, sorted(moving), for_oracle=for_oracle, spoil=spoil)


def sparse(implementation, kind, size):
    dtype, group = _dtype(kind), kind.one_of(kind.length(40), 64, 70)
    absorbed = {"head_dim": kind.one_of(128, 256, 384, 512), "latent": True}
    general = {"head_dim": kind.length(300), "value_dim": kind.length(300), "rotary_dim": kind.length(128)}
    form = kind.one_of(absorbed, absorbed, general) | {"shared": kind.chance(0.6)}
    kv_heads, kv_len = size.between(1, 2), size.length(120)
    sizes = {"batch": size.one_of((), (1,), (2,)), "q_len": size.between(1, 7), "kv_len": kv_len, "kv_heads": kv_heads}
    arrays = compare_mla.inputs(**sizes, **form, heads=group * kv_heads, dtype=dtype, seed=size.seed())
    arrays["query"] = _amplified(size, arrays["query"])
    indices = compare_mla.lists(arrays, size.length(300), margin=size.one_of(0, 5, 200), seed=size.seed())
    offset = kind.one_of("end", size.between(-3, kv_len), size.between(-3, kv_len, sizes["batch"]))
    options = {"is_causal": kind.chance(0.5), "q_offset": offset, **_precision(kind, dtype)}
    compare_mla.check(implementation, arrays, indices=indices, **options)


def _cache_layout(kind, size, longest):
    page_size = kind.one_of(None, None, 16, 64, kind.length(100))
    capacity = -(-size.length(longest) // (page_size or 1)) * (page_size or 1)
    lengths = size.lengths(capacity, size.between(1, 5)).tolist()
    return {"lengths": lengths, "capacity": capacity, "page_size": page_size}


def _cache_form(kind, size, kv_heads, may_fuse):
    """The caches' dtypes and whether they are fused, and the scales of those in 8 bits."""
    dtypes = [kind.one_of("int8", "float8_e4m3fn") if kind.chance(0.25) else None for _ in range(2)]
    is_fused = kind.chance(0.3) and may_fuse
    form, scales = {"is_fused": is_fused}, {}
    for name, dtype in zip(("key", "value"), dtypes[:1] * 2 if is_fused else dtypes, strict=True):
        if dtype is not None:
            form[f"{name}_dtype"] = dtype
            scales[f"{name}_scale"] = size.rng.uniform(0.005, 0.02, kind.one_of((), kv_heads)).astype(np.float32)
    return form, scales


def ragged(implementation, kind, size):
    dtype, (head_dim, value_dim), kv_heads = _dtype(kind), _head_dims(kind), kind.between(1, 3)
    heads, page_size = kv_heads * kind.one_of(1, 4, 8, kind.between(2, 20)), kind.one_of(16, 16, 64, kind.length(100))
    is_wide = heads * head_dim > 2048
    capacity = -(-size.length(400 if is_wide else 1500) // page_size) * page_size
    lengths = size.lengths(capacity, size.between(1, 6))
    counts = [size.one_of(0, 1, 1, size.between(2, 17), size.length(60 if is_wide else 200)) for _ in lengths]
    rows, names = (
        sum(counts) + size.between(1, 9),
        kind.some_of(0.25, "scale", "local_window_size", "soft_cap", "sinks"),
    )
    options, _ = _options(kind, size, names, (heads, rows, capacity), dtype, head_dim)
    options |= {"score_mod": _SCORE_MODS[0][0]} if kind.chance(0.2) else {}
    options |= {"tree_mask": size.keeps((rows, size.one_of(4, 16, 200)))} if kind.chance(0.3) else {}
    form, scales = _cache_form(kind, size, kv_heads, may_fuse=head_dim == value_dim)
    form |= {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim, "dtype": dtype}
    layout = {"rows": rows, "capacity": capacity, "page_size": page_size, "seed": size.seed()}
    window = options.pop("local_window_size", None)
    step = serving.Step(list(zip(counts, lengths, strict=True)), **layout, **form, local_window_size=window)
    step.query = _amplified(size, step.query)
    step.check(implementation, **options, **scales, num_splits=kind.one_of(None, None, size.between(1, 9)))


def decode(implementation, kind, size):
    dtype, (head_dim, value_dim) = _dtype(kind), _head_dims(kind)
    q_len, kv_heads = kind.one_of(1, 1, kind.between(2, 9), kind.length(70)), kind.between(1, 3)
    heads = kv_heads * kind.one_of(1, 4, 8, kind.between(2, 20))
    layout = _cache_layout(kind, size, 2000 if heads * head_dim <= 2048 else 400)
    names = kind.some_of(0.25, "bias", "mask", "scale", "local_window_size", "soft_cap", "sinks", "query_seq_lengths")
    options, _ = _options(
        kind, size, names, (len(layout["lengths"]), heads, q_len, layout["capacity"]), dtype, head_dim
    )
    if kind.chance(0.2):
        options["score_mod"] = _SCORE_MODS[1][0]
    form, scales = _cache_form(kind, size, kv_heads, may_fuse=head_dim == value_dim and implementation != "metal")
    options |= form | scales
    sizes = {"q_len": q_len, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim}
    splits = kind.one_of(None, None, size.between(1, 9))
    decoding.check(implementation, **layout, **sizes, **options, dtype=dtype, num_splits=splits, seed=size.seed())


def latent_decode(implementation, kind, size):
    latent_dim, rotary_dim = kind.one_of((512, 64), (512, 64), (kind.length(512), kind.length(64)))
    heads, q_len = kind.one_of(16, 64, kind.length(70)), kind.one_of(1, 1, kind.between(2, 4))
    layout = _cache_layout(kind, size, 700 if heads <= 16 else 200)
    sizes = {"q_len": q_len, "heads": heads, "latent_dim": latent_dim, "rotary_dim": rotary_dim}
    if kind.chance(0.5):
        return _served_latent(implementation, kind, size, layout | sizes)
    latent = decoding.Latent(**layout, **sizes, dtype=_dtype(kind), seed=size.seed())
    if kind.chance(0.25):
        latent.check_partials(implementation, size.between(1, 4), size.one_of(None, layout["capacity"] + 5))
    else:
        options = {"output_scale": np.array(size.rng.uniform(-2, 2), np.float32)} if kind.chance(0.3) else {}
        latent.check(implementation, num_splits=kind.one_of(None, None, size.between(1, 9)), **options)


def _served_latent(implementation, kind, size, sizes):
    counts = [n for n in (1, 2, 4, 8, 16) if sizes["latent_dim"] % (8 * n) == 0 and implementation != "metal"]
    form = {"scales": kind.one_of(None, "none", *counts, *["scalar"] * bool(counts)), "sinks": kind.chance(0.4)}
    form |= {"topk": size.length(400)} if kind.chance(0.6) else {}
    form |= {"query_seq_lengths": size.lengths(sizes["q_len"], len(sizes["lengths"]))} if kind.chance(0.3) else {}
    latent = ServedLatent(**sizes, **form, lost_pages=size.one_of(0, 0.1), dtype=_dtype(kind), seed=size.seed())
    latent.check(implementation, num_splits=kind.one_of(None, None, size.between(1, 9)))


def quantized(implementation, kind, size):
    qtype, dtype = kind.one_of(*quants.QTYPES), _dtype(kind)
    rows, stack = kind.one_of(kind.between(1, 8), kind.length(70), kind.length(600)), kind.one_of((), (), (3,), (17,))
    block, budget = quants.BLOCKS[qtype][0], 1000 if rows <= 70 and not stack else 200
    shape = *stack, size.length(budget), block * kind.between(1, 5 * budget // block + 4)
    w = gguf.QuantizedMatrix.from_bytes(quants.random_bytes(qtype, shape, size.seed()), qtype)
    weights = np.asarray(gguf.dequantize(w), np.float64)
    matmul = jax.jit(functools.partial(gguf.matmul, implementation=implementation, **_precision(kind, dtype)))
    if not stack:
        x = quants.random_rows((rows, shape[-1]), dtype, size.seed())
        quants.assert_product(matmul(x, w), x, weights)
        return
    slots = kind.between(1, 3)
    x = quants.random_rows((rows, size.one_of(1, slots), shape[-1]), dtype, size.seed())
    uneven = size.rng.geometric(0.3, (rows, slots)) - 1
    ids = np.int32(size.one_of(uneven, size.between(-1, *stack, (rows, slots))))
    quants.assert_routed_product(matmul(x, w, experts=ids), x, weights, ids)


def ring(implementation, kind, size):
    dtype, head_dim = _dtype(kind), kind.one_of(64, 128, kind.length(100))
    layout, shards = kind.one_of("contiguous", "zigzag"), kind.between(2, 4)
    q_len, kv_len = (2 * shards * size.length(70) for _ in range(2))
    sizes = {"batch": (size.between(1, 2),), "q_len": q_len, "kv_len": size.one_of(q_len, kv_len), "heads": 4}
    query, key, value = compare.inputs(**sizes, head_dim=head_dim, dtype=dtype, seed=size.seed())
    arrays = {"query": query, "key": key, "value": value}
    names = kind.some_of(0.3, "local_window_size", "segment_ids", "soft_cap", "sinks", "score_mod", "mask_mod")
    names |= kind.some_of(0.3, "dropout_rate", "query_seq_lengths", "key_value_seq_lengths")
    options, for_oracle = _options(kind, size, names, _scores(sizes), dtype, head_dim)
    arrays |= _junk_in_padding(arrays, options)
    shared = {"sinks": options.pop("sinks")} if "sinks" in options else {}
    rings.check(implementation, layout, shards, **arrays, shared=shared, for_oracle=for_oracle, **options)
