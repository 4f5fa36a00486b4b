"""The decoding kernels compile for every target, without a GPU, and ptxas has no complaint."""

import functools

import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn._backends.cuda.decode.sm90 import mla
from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import assert_compiles_cleanly, complaints, kernels_of
from tests.support import shaped

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]


def decoding(
    heads, kv_heads, head_dim, dtype="bfloat16", cache_dtype=None, *, q_len=1, batch=4, length=4096, **options
):
    def decode(query, key, value, lengths, bias):
        extras = {}
        if options.get("soft_cap"):
            slopes = jnp.arange(heads, dtype=jnp.float32)
            extras = {"bias": bias, "mask": bias > 0, "score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i)}
        return jaxattn.decode_attention(query, key, value, lengths, implementation="cuda_sm80", **options, **extras)

    cache = shaped(batch, length, kv_heads, head_dim, dtype=cache_dtype or dtype)
    query, bias = shaped(batch, q_len, heads, head_dim, dtype=dtype), shaped(heads, q_len, length, dtype="float32")
    return decode, (query, cache, cache, shaped(batch, dtype="int32"), bias)


def latent(heads, dtype="bfloat16", **options):
    queries = [shaped(4, 1, heads, head_dim, dtype=dtype) for head_dim in (512, 64)]
    caches = [shaped(4, 4096, head_dim, dtype=dtype) for head_dim in (512, 64)]
    return functools.partial(jaxattn.mla_decode, scale=0.1, implementation="cuda_sm80", **options), (*queries, *caches)


CASES = {
    "usual": ("sm_90", decoding(32, 8, 128)),
    "float8": ("sm_80", decoding(32, 8, 128, cache_dtype="float8_e4m3fn")),
    "float8 by instruction": ("sm_89", decoding(32, 2, 128, "float16", "float8_e4m3fn")),
    "int8 and float32": ("sm_100", decoding(9, 3, 64, "float32", "int8", key_scale=0.1, value_scale=0.1)),
    "every option": ("sm_90", decoding(64, 8, 128, q_len=4, soft_cap=30.0, local_window_size=1000)),
    "odd head dim": ("sm_86", decoding(16, 2, 511, "float16")),
    "largest float32 head": ("sm_120", decoding(32, 2, 512, "float32", precision="highest")),
    "latent": ("sm_90", latent(16)),
    "latent, many heads": ("sm_80", latent(128)),
    "latent in float32": ("sm_86", latent(16, "float32")),
}


@pytest.mark.parametrize("case", CASES)
def test_compiles_cleanly(case):
    target, (fn, args) = CASES[case]
    assert_compiles_cleanly(fn, args, target)


@pytest.mark.parametrize(
    ("page_size", "dtype", "scales"),
    [(None, "bfloat16", 0), (16, "bfloat16", 0), (1, "float16", 0), (1, "bfloat16", 4)],
)
def test_mla_decode_on_hopper(page_size, dtype, scales):
    def decode(*arrays):
        options = {"page_table": arrays[5]} if page_size else {}
        options |= {"latent_scale": jnp.ones((*tokens, scales))} if scales else {}
        return jaxattn.mla_decode(*arrays[:5], scale=0.1, **options)

    tokens = (8, 4096) if page_size is None else (32768 // page_size, page_size)
    arrays = [shaped(*axes, head_dim, dtype=dtype) for axes in ((8, 1, 128), tokens) for head_dim in (512, 64)]
    arrays[2] = shaped(*tokens, 512, dtype="float8_e4m3fn" if scales else dtype)
    integers = [shaped(8, dtype="int32"), shaped(8, 4096 // (page_size or 1), dtype="int32")]
    (kernel,) = (kernel for kernel in kernels_of(decode, arrays + integers, "sm_90") if kernel.name == mla.KERNEL.name)
    assert not complaints(kernel, "sm_90")


def serving(implementation, heads=32, kv_heads=8, head_dim=128, cache_dtype="bfloat16", page_size=16, **options):
    def attend(tree_mask, *arrays):
        extras = {}
        if options.get("soft_cap"):
            slopes = jnp.arange(heads, dtype=jnp.float32)
            extras = {"tree_mask": tree_mask, "score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i)}
        return jaxattn.ragged_paged_attention(*arrays, implementation=implementation, **options, **extras)

    pool = shaped(1000, page_size, kv_heads, head_dim, dtype=cache_dtype)
    indices = [shaped(*shape, dtype="int32") for shape in ((64,), (64, 2048), (65,))]
    return attend, (shaped(512, 16, dtype="bool"), shaped(512, heads, head_dim), pool, pool, *indices)


RAGGED_CASES = {
    "usual": ("sm_90", serving("cuda")),
    "float8": ("sm_90", serving("cuda", cache_dtype="float8_e4m3fn", key_scale=0.1)),
    "every option": ("sm_90", serving("cuda", 28, 4, 256, "float8_e4m3fn", soft_cap=30.0, local_window_size=1000)),
    "portable": ("sm_86", serving("cuda_sm80")),
}


@pytest.mark.parametrize("case", RAGGED_CASES)
def test_a_ragged_batch_compiles_cleanly(case):
    target, (fn, args) = RAGGED_CASES[case]
    assert_compiles_cleanly(fn, args, target)


def test_a_new_length_or_batch_compiles_no_new_kernel():
    def kernels(**sizes):
        return set(kernels_of(*decoding(32, 8, 128, **sizes), "sm_90"))

    first = kernels(batch=1, length=32768)
    assert kernels(batch=300, length=3000) == first
    assert kernels(batch=3, length=7, num_splits=2) < first
