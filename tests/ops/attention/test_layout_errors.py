"""Arrays in another library's layout get a message that names ours, and following its advice mends the call."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxattn

B, T, S, H, G, D = 2, 5, 7, 6, 3, 8
SWAP = re.escape("pass an array in [B, H, T, D] as x.swapaxes(-3, -2)")


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def mla(query, key, value, **options):
    return jaxattn.mla_attention(query, query, key, key, value, scale=1.0, q_offset="end", **options)


def sparse_mla(query, key, value):
    indices = zeros(B, T, G, 4, dtype="int32")
    return jaxattn.sparse_mla_attention(query, query, key, key, value, indices, scale=1.0, q_offset="end")


def ring(*arrays):
    attend = functools.partial(jaxattn.ring_attention, axis_name="ring")
    return jax.vmap(attend, axis_name="ring")(*(x[None] for x in arrays))


def paged_decode(query, key, value, **options):
    return jaxattn.decode_attention(query, key, value, page_table=zeros(B, 1, dtype="int32"), **options)


WITH_MASKS = [
    jaxattn.dot_product_attention,
    jaxattn.attention_with_weights,
    jaxattn.decode_attention,
    paged_decode,
    mla,
    pytest.param(jaxattn.flax.attention_fn(), id="flax"),
]
ARRAYS = zeros(B, T, H, D), zeros(B, S, G, D), zeros(B, S, G, D)


def trace(op, *arrays, **options):
    jax.eval_shape(lambda: op(*arrays, **options))


@pytest.mark.parametrize("op", [*WITH_MASKS, sparse_mla, ring])
def test_heads_before_the_length(op):
    swapped = [x.swapaxes(-3, -2) for x in ARRAYS]
    read_as = re.escape(f"The query is read as [..., T, H, D] = {swapped[0].shape}")
    with pytest.raises(ValueError, match=f"{read_as}.*{SWAP}"):
        trace(op, *swapped)
    trace(op, *ARRAYS)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": zeros(S, S, dtype=bool)},
        {"bias": zeros(B, H, S, S)},
        {"segment_ids": zeros(B, S, dtype="int32")},
        {"sinks": zeros(H)},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("kv_heads", [H, G])
def test_self_attention_with_the_heads_first_shows_in_another_argument(options, kv_heads):
    query, key = zeros(B, H, S, D), zeros(B, kv_heads, S, D)
    with pytest.raises(ValueError, match=SWAP):
        trace(jaxattn.dot_product_attention, query, key, key, **options)


@pytest.mark.parametrize(
    ("table", "layout"), [(None, "[B, S, G, D]"), (zeros(B, 1, dtype="int32"), "[pages, page_size, G, D]")]
)
def test_a_cache_with_the_heads_first(table, layout):
    with pytest.raises(ValueError, match=f"{re.escape(layout)}.*{SWAP}"):
        trace(jaxattn.update_cache, zeros(B, G, S, D), zeros(B, G, 1, D), 0, page_table=table)
    with pytest.raises(ValueError, match=f"{re.escape(layout)}.*{SWAP}"):
        trace(jaxattn.decode_attention, zeros(B, 1, H, D), zeros(B, G, S, D), zeros(B, G, S, D), page_table=table)


def test_an_lse_with_the_heads_first():
    with pytest.raises(ValueError, match=re.escape("its lse [..., T, H]")):
        jaxattn.merge_attention([zeros(B, T, H, D)] * 2, [zeros(B, H, T)] * 2)


@pytest.mark.parametrize("op", WITH_MASKS)
@pytest.mark.parametrize(("name", "dtype"), [("mask", bool), ("bias", "float32")])
@pytest.mark.parametrize("shape", [(B, S), (B, T, S), (B, 1, S)], ids=str)
def test_a_mask_or_bias_without_its_middle_axes(op, name, dtype, shape):
    given = zeros(*shape, dtype=dtype)
    with pytest.raises(ValueError, match=f"{name} must broadcast to .* add ") as error:
        trace(op, *ARRAYS, **{name: given})
    advice = re.search(rf"(?m): ({name}\[.*\])\.$", str(error.value))[1]
    mended = eval(advice, {name: given})
    assert mended.shape == (B, 1, shape[1] if len(shape) == 3 else 1, S)
    trace(op, *ARRAYS, **{name: mended})


def test_a_shape_that_no_advice_fits_gets_none():
    with pytest.raises(ValueError, match=r"(?m)but has shape \(2, 9\)\.$"):
        trace(jaxattn.dot_product_attention, *ARRAYS, mask=zeros(B, 9, dtype=bool))
