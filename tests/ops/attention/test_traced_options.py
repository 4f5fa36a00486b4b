"""A window, `is_causal` and `soft_cap` that are traced."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests import support
from tests.support import compare, compare_mla

INT32_MAX = 2**31 - 1


def inputs(**changes):
    return compare.inputs(**{"q_len": 270, "kv_len": 300, "heads": 2, "kv_heads": 1, "dtype": "bfloat16"} | changes)


@pytest.mark.metal
@pytest.mark.parametrize("head_dim", [64, *(pytest.param(x, marks=pytest.mark.gpu) for x in (128, 256, 512))])
def test_one_program_serves_every_window(implementation, head_dim):
    query, key, value = inputs(head_dim=head_dim)
    cotangents = compare.cotangents_for(query, key, value, "out")
    run = None
    for left, right, is_causal in [(20, -1, True), (-1, -1, False), (0, 140, False)]:
        options = {"local_window_size": (np.array(left), np.array(right)), "is_causal": np.array(is_causal)}
        arguments = {"query": query, "key": key, "value": value, **options}
        run = run or compare.differentiated(support.bind(implementation), arguments)
        out, gradients = run(arguments, cotangents["out"])
        expected = compare.Expected(**arguments, implementation=implementation)
        expected.check_results(out=out)
        expected.check_gradients(gradients, cotangents)


def test_any_side_is_exact_beside_any_offset():
    query, key, value = compare.ramp(3, 6, "float32", head_dim=1)
    sides = [-(2**31), -1, 0, 2, 2**27, 2**29 + 1, INT32_MAX - 1, INT32_MAX]
    offsets = [-(2**31), -INT32_MAX + 3, -(2**29), -1, 0, 4, 2**27 + 3, 2**29 + 3, INT32_MAX]
    cases = np.array(list(itertools.product(offsets, sides, sides)), np.int32)

    def attend(case):
        return jaxattn.dot_product_attention(query, key, value, q_offset=case[0], local_window_size=case[1:])

    for case, out in zip(cases.tolist(), np.asarray(jax.jit(jax.vmap(attend))(cases)), strict=True):
        offset, left, right = case
        rows = [[j + 1 for j in range(6) if (left < 0 or j >= p - left) and (right < 0 or j <= p + right)]
                for p in range(offset, offset + 3)]  # fmt: skip
        np.testing.assert_allclose(out.ravel(), [np.mean(row or 0) for row in rows], 2e-3, err_msg=str(case))


def test_a_static_offset_beyond_int32():
    query, key, value = compare.ramp(1, 6, "float32", head_dim=1)
    attend = jax.jit(lambda x: jaxattn.dot_product_attention(query, key, value, q_offset=2**31, local_window_size=x))
    compare.assert_rounds_to(attend(INT32_MAX - 2), 5)


@pytest.mark.metal
@pytest.mark.parametrize("cap", [1.5, 0.0])
def test_soft_cap_and_its_gradient(implementation, cap):
    modifier = {
        "score_mod": lambda s, b, h, i, j: s * (1 + h),
        "for_oracle": {"score_mod_slope": lambda s, b, h, *_: 1 + h},
    }
    compare.check(implementation, *inputs(q_len=70, kv_len=90), soft_cap=np.array(cap, np.float32), **modifier)


@pytest.mark.gpu
def test_mla(implementation):
    arrays = compare_mla.inputs(batch=(2,), q_len=270, heads=2, kv_heads=2, head_dim=128, dtype="bfloat16")
    compare_mla.check(implementation, arrays, local_window_size=(np.array(30), np.array(-1)), is_causal=np.array(True))


def test_jax_arrays_mean_the_same_without_jit():
    arrays = inputs(q_len=9, kv_len=9, head_dim=8, dtype="float32")
    out = jaxattn.dot_product_attention(*arrays, local_window_size=jnp.array([-1, 2]), soft_cap=jnp.array(0.0))
    compare.Expected(*arrays, local_window_size=(None, 2)).check_results(out=out)


@pytest.mark.parametrize(
    ("name", "x", "message"),
    [
        ("local_window_size", 1.0, "must be an int or a pair"),
        ("local_window_size", np.zeros(3, int), "must be an int or a pair"),
        ("is_causal", np.ones(2, bool), "must be True, False or one traced bool"),
        ("is_causal", 1.0, "must be True, False or one traced bool"),
        ("soft_cap", np.ones(2), "must be one real number"),
    ],
)
def test_errors(name, x, message):
    with pytest.raises(TypeError, match=f"^dot_product_attention: {name} {message}"):
        jax.jit(lambda x: jaxattn.dot_product_attention(*inputs(q_len=2, kv_len=2), **{name: x}))(x)


def test_a_bad_score_mod_is_named_beside_a_traced_cap():
    def attend(cap):
        return jaxattn.dot_product_attention(*inputs(q_len=2, kv_len=2), soft_cap=cap, score_mod=lambda score: score)

    with pytest.raises(TypeError, match=r"score_mod must be a function of .* but takes \(score\)"):
        jax.jit(attend)(1.0)
