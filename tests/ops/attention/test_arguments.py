"""The forms that arguments may take: those of `jax.nn`, integers of any width, and every way to give a precision."""

import contextlib
import doctest
import functools
import logging

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn
from jaxattn._ops import indices
from jaxattn._problems import MAX_OFFSET
from tests.support import compare
from tests.support.compare import assert_rounds_to, normal, ramp

pytestmark = pytest.mark.metal

on_xla = functools.partial(jaxattn.dot_product_attention, implementation="xla")
INTEGER_DTYPES = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((2,), {}),
        ((), {"is_causal": True, "scale": np.float64(0.2)}),
        ((2,), {"local_window_size": [3, 1], "scale": jnp.array([0.2])}),
        ((2,), {"bias": normal((4, 9, 11)), "mask": np.tri(9, 11, 2, dtype=bool)}),
        ((2,), {"bias": np.arange(11), "key_value_seq_lengths": [4, 11]}),
        ((), {"bias": normal((1, 4, 9, 11)), "query_seq_lengths": np.array([6], np.int32)}),
    ],
)
def test_calls_written_for_jax_nn(attend, batch, options):
    arrays = compare.inputs(batch=batch, q_len=9, kv_len=11, dtype="bfloat16")
    expected = jax.nn.dot_product_attention(*(x.astype(np.float32) for x in arrays), **options)
    compare.assert_within(attend(*arrays, **options), expected, 2**-7 * compare.largest(expected))


def test_residual_and_mixed_ranks_as_in_jax_nn():
    query, key, value = compare.inputs(batch=(1,), q_len=9, kv_len=11)
    with jax.default_matmul_precision("highest"):
        for arrays in [(query[0], key, value), (query, key[0], value)]:
            expected = jax.nn.dot_product_attention(*arrays, return_residual=True)
            for x, y in zip(on_xla(*arrays, return_residual=True), expected, strict=True):
                compare.assert_within(x, y, 1e-5)


@pytest.mark.parametrize("element", INTEGER_DTYPES)
@pytest.mark.parametrize("traced", [False, True])
def test_extreme_lengths_and_offsets(element, traced):
    info = np.iinfo(element)
    values = np.array([info.min, 2, info.max, info.max // 2 + 2], element)

    def run(x):
        arrays = ramp(1, 4, "float32", batch=4, head_dim=1)
        return on_xla(*arrays, key_value_seq_lengths=x).ravel(), on_xla(*arrays, is_causal=True, q_offset=x).ravel()

    with jax.enable_x64(traced and info.bits == 64):
        by_length, by_offset = (jax.jit(run) if traced else run)(values)
    assert_rounds_to(by_length, [0, 1.5, 2.5, 2.5])
    assert_rounds_to(by_offset, [0 if info.min else 1, 2, 2.5, 2.5])


def test_huge_offset_and_window(attend):
    arrays = ramp(2, 4, "bfloat16")
    assert_rounds_to(attend(*arrays, q_offset=2**70, local_window_size=(2**70 - 1, 5))[0, :, 0, 0], [3, 3.5])
    assert_rounds_to(attend(*arrays, local_window_size=2**31 - 1), 2.5)
    traced = jax.jit(lambda x: attend(*arrays, q_offset=x, local_window_size=(0, 2**31)))
    assert_rounds_to(traced(np.int32(-(2**31)))[0, :, 0, 0], [1, 1.5])


_NEAR_A_LIMIT = st.builds(
    lambda power, sign, step: sign * 2**power + step,
    st.sampled_from([0, 27, 28, 29, 30, 31, 32, 62]),
    st.sampled_from([-1, 1]),
    st.integers(-4, 4),
)
_SIDE = st.none() | _NEAR_A_LIMIT.map(abs)


@hypothesis.settings(max_examples=500)
@hypothesis.given(_NEAR_A_LIMIT, _SIDE, _SIDE, st.sampled_from(["int", "numpy", "int32", "uint32"]))
def test_bringing_offsets_within_range_hides_the_same_keys(offset, left, right, form):
    def seen(offset, left, right):
        distances = [*range(-6, 7), 1 - 2**27, 2**27 - 1]
        return [(left is None or d >= offset - left) and (right is None or d <= offset + right) for d in distances]

    if form in ("int32", "uint32"):
        offset = min(max(offset, np.iinfo(form).min), np.iinfo(form).max)
    given = offset if form == "int" else np.array([offset]) if form == "numpy" else jnp.array([offset], form)
    moved, window = indices.within_range(given, (left, right), 2**27, positions_are_read=False)
    moved = np.asarray(moved).item()
    assert max(abs(moved), *(side or 0 for side in window)) <= MAX_OFFSET
    assert seen(moved, *window) == seen(offset, left, right)


@pytest.mark.parametrize(
    ("q_ids", "kv_ids"),
    [
        (np.array([2**32 + 1, 1, 5]), np.array([1, 2**32 + 1, -(2**40)])),
        (np.array([2**32 + 1, 1, 5]), ([1, -1, 1], "int32")),
        (([-1, 7, 0], "int32"), np.array([2**64 - 1, 7, 2**32], np.uint64)),
        (([-1, 7, -2], "int32"), ([2**32 - 1, 7, 2**32 - 2], "uint32")),
        (([2**32 - 1, 7, 0], "uint32"), ([0, 2**32 - 1, 2**31], "uint32")),
        (([-1, 7, 0], "int8"), ([255, 7, 7], "uint8")),
    ],
)
def test_segment_ids_of_any_dtypes(q_ids, kv_ids):
    ids = tuple(jnp.array(*x) if isinstance(x, tuple) else x for x in (q_ids, kv_ids))
    query, key, _ = ramp(3, 3, "float32")
    out = on_xla(query, key, jnp.eye(3)[None, :, None], segment_ids=ids)
    assert (out[0, :, 0] > 0).tolist() == [[a == b for b in ids[1].tolist()] for a in ids[0].tolist()]


def test_wide_integer_mask():
    assert_rounds_to(on_xla(*ramp(1, 3, "float32"), mask=np.array([0, 2**32, -1])), 2.5)


@pytest.mark.parametrize(
    ("given", "default", "expected"),
    [
        (None, None, "DEFAULT"),
        ("highest", None, "HIGHEST"),
        ("float32", "bfloat16", "HIGHEST"),
        ("default", "highest", "DEFAULT"),
        (None, "highest", "HIGHEST"),
        (None, "tensorfloat32", "HIGH"),
        (None, "F32_F32_F32", "HIGHEST"),
        ((lax.Precision.DEFAULT, lax.Precision.HIGHEST), None, "HIGHEST"),
        (("high", "default"), None, "HIGH"),
        (lax.DotAlgorithmPreset.TF32_TF32_F32, None, "HIGH"),
        (lax.DotAlgorithmPreset.BF16_BF16_F32_X6, None, "HIGHEST"),
        (lax.DotAlgorithm(np.float32, np.float32, np.float32), None, "HIGHEST"),
    ],
)
def test_precision(given, default, expected):
    with jax.default_matmul_precision(default) if default else contextlib.nullcontext():
        text = jax.jit(functools.partial(on_xla, precision=given)).lower(*ramp(2, 2, "float32")).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert len(matmuls) == 2
    assert all(f"precision = [{expected}, {expected}]" in line for line in matmuls)


def test_plain_call_adds_nothing_around_the_pass():
    equations = jax.make_jaxpr(functools.partial(jaxattn.dot_product_attention, is_causal=True))(*compare.inputs()).eqns
    assert [equation.params.get("name") for equation in equations] == ["_apply"]


def test_repeated_eager_calls_compile_nothing(caplog):
    def run(seed):
        slopes = jnp.asarray(normal(4, seed=seed))
        options = {
            "score_mod": lambda s, b, h, p, j: jax.nn.relu(s) + slopes[h] * jnp.where(p > j, 1, jnp.abs(p - j)),
            "mask_mod": lambda b, h, p, j: lax.cond(h > 1, lambda: p >= j, lambda: True),
            "key_value_seq_lengths": np.array([seed, 3]),
            "dropout_rate": 0.1,
            "dropout_rng": jax.random.key(seed),
        }
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            caplog.clear()
            jaxattn.dot_product_attention(*compare.inputs(q_len=3, head_dim=5, seed=seed), **options)
        return [message for message in caplog.messages if message.startswith("Compiling")]

    assert run(1)
    assert not run(2)


def test_strict_promotion_settings():
    arrays = compare.inputs(q_len=260, head_dim=4, dtype="bfloat16")
    options = {"bias": normal(260), "sinks": normal(4), "query_seq_lengths": np.array([4, 260], "i2")}

    def loss(*xs):
        return on_xla(*xs, **options, is_causal=True, q_offset="end").sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.jit(jax.grad(loss)).lower(*arrays).out_info.shape == arrays[0].shape


@pytest.mark.parametrize("name", ["dot_product_attention", "attention_with_weights", "merge_attention"])
def test_docstring_example(name):
    (example,) = doctest.DocTestFinder().find(getattr(jaxattn, name), globs={"jax": jax, "jnp": jnp, **vars(jaxattn)})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
