"""`mla_decode` with `indices`, a float8 latent and `sinks`. Every token that no query attends to holds junk."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxattn
from tests.support import compare, decoding, shaped
from tests.support.latent_serving import ServedLatent
from tests.support.meshes import each_axis_type
from tests.transforms.test_sharded_ops import assert_splits

SMALL = {"heads": 4, "latent_dim": 48, "rotary_dim": 10}


def test_everything_at_once(implementation):
    sizes = {"page_size": 16, "q_len": 2, "heads": 6, "topk": 330, "scales": 4}
    latent = ServedLatent([400, 0, 9, 130], **sizes, sinks=True, query_seq_lengths=[2, 2, 1, 3], lost_pages=0.1)
    latent.check(implementation, output_scale=np.array(-2.5, np.float32), num_splits=2)


@pytest.mark.metal
@pytest.mark.parametrize("scales", [None, "none"])
def test_indices_into_a_contiguous_latent(implementation, scales):
    latent = ServedLatent([200, 2**31 - 1, -5], capacity=203, q_len=2, heads=3, topk=150, scales=scales, sinks=True)
    latent.check(implementation)


@pytest.mark.parametrize(("scales", "dtype"), [("scalar", "float16"), (3, "float32")])
def test_a_dense_float8_latent(implementation, scales, dtype):
    sizes = SMALL if dtype == "float32" else {"heads": 5}
    ServedLatent([300, 0, 33], q_len=2, **sizes, scales=scales, dtype=dtype).check(implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scales", "page_size", "topk"),
    [
        *itertools.product([None, 4], [None, 64], [None, 500]),
        *[(1, 7, None), (2, 1, 64), (8, 16, 700), (16, 16, 100), ("scalar", 64, 1), ("none", 24, None)],
    ],
)
def test_many_heads_and_sequences(implementation, scales, page_size, topk):
    sizes = {"page_size": page_size, "heads": 72, "q_len": 2, "topk": topk, "scales": scales}
    ServedLatent([900, 0, 64, 129, 1], **sizes, sinks=scales is None, lost_pages=0.05).check(implementation)


def test_a_listed_nan_shows_only_where_it_is_listed(implementation):
    query, query_pe = (compare.normal((1, 3, 6, dim), "bfloat16") for dim in (512, 64))
    latent, key_pe = np.ones((2, 8, 512), jnp.float8_e4m3fn), np.ones((2, 8, 64), jnp.bfloat16)
    scales = np.full((2, 8, 4), 0.5, np.float32)
    latent[0, 1, 300], scales[0, 2, 3] = np.nan, np.nan
    options = {"page_table": np.int32([[1, 0]]), "indices": np.int32([[[0, 9], [10, 0], [8, 11]]]), "scale": 0.01}
    options |= {"latent_scale": scales, "implementation": implementation}
    out = decoding.call(jaxattn.mla_decode, query, query_pe, latent, key_pe, **options)
    assert jnp.isnan(out[0, :2]).all()
    compare.assert_rounds_to(out[0, 2], 0.5)


@pytest.mark.parametrize(("tokens", "width", "topk"), [((3, 4), 2, 0), ((0, 4), 2, 5), ((3, 0), 2, 5), ((3, 4), 0, 5)])
def test_nothing_to_attend_to(tokens, width, topk):
    arrays = [jnp.ones((*rows, dim)) for rows in ((2, 1, 4), tokens) for dim in (8, 2)]
    lists = {"page_table": np.zeros((2, width), np.int32), "indices": np.zeros((2, 1, topk), np.int32)}
    out, lse = decoding.call(jaxattn.mla_decode, *arrays, **lists, scale=1.0, return_residual=True)
    assert out.shape == (2, 1, 4, 8) and not out.any() and (lse == -np.inf).all()


def test_partials_of_a_float8_latent(implementation):
    latent = ServedLatent([100, 38], page_size=8, **SMALL, scales=2)
    options = {**latent.options, "num_splits": 3, "implementation": implementation}
    out, lse = jaxattn.merge_attention(*decoding.call(jaxattn.mla_decode_partials, *latent.arrays, **options))
    latent.check_results(implementation, out.astype(jnp.bfloat16), lse)


def test_vmap_over_lists_and_scales(implementation):
    latent = ServedLatent([100, 38], page_size=8, **SMALL, topk=20, scales=2)
    lists, scales = latent.options["indices"], latent.options["latent_scale"]

    def attend(indices, latent_scale):
        options = latent.options | {"indices": indices, "latent_scale": latent_scale}
        return jaxattn.mla_decode(*latent.arrays, **options, implementation=implementation, return_residual=True)

    out, lse = jax.jit(jax.vmap(attend))(np.stack([lists, lists[..., ::-1]]), np.stack([np.zeros_like(scales), scales]))
    latent.check_results(implementation, out[1], lse[1])
    assert not out[0].any()


def test_gradients_equal_those_of_sparse_attention():
    latent = ServedLatent([30, 12], q_len=2, **SMALL, topk=9, dtype="float32")
    *arrays, lengths = latent.arrays

    def decode(*arrays):
        return jaxattn.mla_decode(*arrays, lengths, **latent.options, precision="highest")

    def sparse(query, query_pe, key, key_pe):
        keys, lists = (key[:, :, None], key_pe[:, :, None], None), latent.options["indices"][:, :, None]
        options = {"q_offset": lengths - 2, "scale": latent.options["scale"], "precision": "highest"}
        return jaxattn.sparse_mla_attention(query, query_pe, *keys, lists, **options)

    def gradients(op):
        return jax.jit(jax.grad(lambda xs: jnp.sin(op(*xs)).sum()))(arrays)

    for found, expected in zip(gradients(decode), gradients(sparse), strict=True):
        compare.assert_within(found, expected, 1e-5)


@each_axis_type
@pytest.mark.parametrize("page_size", [None, 8])
def test_sharded_over_sequences_and_heads(axis_type, page_size):
    latent = ServedLatent([20, 11], page_size=page_size, **SMALL, topk=12, scales=2, sinks=True, dtype="float32")
    options = {name: x for name, x in latent.options.items() if name != "scale"}
    rows, cache = P("x", None, "y"), P() if page_size else P("x")
    specs = [rows, rows, cache, cache, P("x")]
    specs += [{"sinks": P("y"), "latent_scale": cache}.get(name, P("x")) for name in options]

    def decode(*arrays):
        return jaxattn.mla_decode(*arrays[:5], **dict(zip(options, arrays[5:], strict=True)), scale=0.1)

    assert_splits(decode, "xla", axis_type, *zip((*latent.arrays, *options.values()), specs, strict=True))


@pytest.mark.parametrize("is_paged", [False, True])
def test_memory_follows_topk(is_paged):
    tokens = (16384, 64) if is_paged else (4, 262144)
    arrays = [shaped(4, 2, 16, 512), shaped(4, 2, 16, 64), shaped(*tokens, 512, dtype="float8_e4m3fn")]
    options = {"indices": shaped(4, 2, 512, dtype="int32"), "latent_scale": shaped(*tokens, 4, dtype="float32")}
    options |= {"page_table": shaped(4, 4096, dtype="int32")} if is_paged else {}
    decode = jax.jit(functools.partial(jaxattn.mla_decode, scale=0.1, implementation="xla"))
    program = decode.lower(*arrays, shaped(*tokens, 64), **options).compile()
    assert program.memory_analysis().temp_size_in_bytes < 32 << 20  # The latent alone takes 512 MiB.


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": np.zeros((2, 1, 1, 3), int)}, ValueError, r"indices must have shape \[B, T, topk\]"),
        ({"indices": np.zeros((2, 1, 3))}, TypeError, "indices must have an integer dtype"),
        ({"latent": np.ones((2, 6, 8), "f4"), "latent_scale": 2}, TypeError, "latent_scale is for a float8_e4m3fn"),
        ({"latent_scale": np.ones((2, 6, 3))}, ValueError, "an n that divides D = 8"),
        ({"latent_scale": np.ones((2, 6))}, ValueError, r"have shape \[B, S, n\]"),
        ({"latent_scale": np.ones((2, 6, 2), int)}, TypeError, "latent_scale must have a float dtype"),
        ({"latent_scale": np.inf}, ValueError, "latent_scale must be finite"),
        ({"key_pe": np.ones((2, 6, 2), jnp.float8_e4m3fn)}, TypeError, "key_pe must have the dtype of query"),
        ({"sinks": np.ones(3)}, ValueError, "sinks must have shape"),
    ],
)
def test_errors(changes, error, message):
    arrays = {"query": np.ones((2, 1, 4, 8), "f4"), "query_pe": np.ones((2, 1, 4, 2), "f4")}
    arrays |= {"latent": np.ones((2, 6, 8), jnp.float8_e4m3fn), "key_pe": np.ones((2, 6, 2), "f4")}
    with pytest.raises(error, match=message):
        jaxattn.mla_decode(**arrays | changes, scale=1.0)
