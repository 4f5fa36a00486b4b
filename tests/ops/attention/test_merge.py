"""`merge_attention`, which combines partial results by their log-sum-exps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.metal


def halves(attend, query, key, value, middle, sinks=None):
    options = {"is_causal": True, "return_residual": True}
    first = attend(query, key[:, :middle], value[:, :middle], sinks=sinks, **options)
    second = attend(query, key[:, middle:], value[:, middle:], q_offset=-middle, **options)
    out, lse = jaxattn.merge_attention(*zip(first, second, strict=True))
    return {"out": out, "lse": lse}


@pytest.mark.parametrize("options", [{}, {"sinks": normal(4)}], ids=["plain", "sinks"])
def test_halves_give_the_results_and_gradients_of_the_whole(implementation, attend, dtype, options):
    """The first 70 queries see nothing of the second half."""
    arrays = compare.inputs(q_len=150, dtype=dtype)
    arguments = dict(zip(("query", "key", "value"), arrays, strict=True)) | options
    cotangents = compare.cotangents_for(*arrays, "out", "lse")
    run = compare.differentiated(lambda **xs: halves(attend, middle=70, **xs), arguments)
    results, gradients = run(arguments, cotangents)
    expected = compare.Expected(**arguments, is_causal=True, implementation=implementation)
    expected.check_results(**results)
    expected.check_gradients(gradients, cotangents)


@pytest.mark.parametrize("axis", [0, 1, 3, -2, -5])
def test_stacked_parts(axis):
    outs, lses = normal((3, 2, 5, 4, 8)), normal((3, 2, 5, 4), seed=1)
    out, lse = jaxattn.merge_attention(np.moveaxis(outs, 0, axis % 5), np.moveaxis(lses, 0, axis % 5), axis=axis)
    total = np.logaddexp.reduce(lses.astype(np.float64))
    np.testing.assert_allclose(lse, total, atol=1e-6)
    np.testing.assert_allclose(out, (np.exp(lses - total)[..., None] * outs).sum(0), atol=1e-6)


def test_empty_parts_are_not_read():
    outs = jnp.array([[[3.0], [np.nan]], [[np.inf], [np.nan]]])
    lses = jnp.array([[0.5, -np.inf], [-np.inf, -np.inf]])
    (out, lse), pullback = jax.vjp(jaxattn.merge_attention, outs, lses)
    assert (out.tolist(), lse.tolist()) == ([[3], [0]], [0.5, -np.inf])
    d_outs, d_lses = pullback((jnp.ones((2, 1)), jnp.array([1, -np.inf])))
    assert (d_outs.ravel().tolist(), d_lses.ravel().tolist()) == ([1, 0, 0, 0], [1, 0, 0, 0])


def test_a_part_with_an_infinite_sink_takes_all_the_weight():
    outs, lses = jnp.array([[3.0], [0.0]]), jnp.array([0.5, np.inf])
    (out, lse), pullback = jax.vjp(jaxattn.merge_attention, outs, lses)
    assert (out.tolist(), lse.tolist()) == ([0], np.inf)
    d_outs, d_lses = pullback((jnp.ones(1), jnp.zeros(())))
    assert (d_outs.ravel().tolist(), d_lses.tolist()) == ([0, 1], [0, 0])


def test_no_parts():
    out, lse = jaxattn.merge_attention(jnp.zeros((0, 1, 2)), jnp.zeros((0, 1)))
    assert (out.tolist(), lse.tolist()) == ([[0, 0]], [-np.inf])


def test_parts_beside_a_huge_bias_are_averaged():
    out, _ = jaxattn.merge_attention(jnp.array([[1.0], [3.0]]), jnp.full(2, np.finfo(np.float32).min))
    assert out.tolist() == [2]


@pytest.mark.parametrize(("element", "lse_dtype"), [("bfloat16", "float32"), ("float64", "float64")])
def test_dtypes(x64, element, lse_dtype):
    out, lse = jaxattn.merge_attention(jnp.ones((2, 3, 4), element), jnp.zeros((2, 3), element))
    assert (out.dtype, lse.dtype) == (element, lse_dtype)
    compare.assert_rounds_to(lse, np.log(2))
