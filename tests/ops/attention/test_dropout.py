"""Dropout: what its mask depends on, how random it is, and the results and gradients that follow from it."""

import jax
import numpy as np
import pytest

from tests.support import compare

pytestmark = pytest.mark.metal


def pattern(q_len=64, kv_len=64, *, batch=2, heads=4, seed=0, rate=0.5, **options):
    options = {"dropout_rng": jax.random.key(seed), "dropout_rate": rate} | options
    return compare.dropout_keeps((batch, heads, q_len, kv_len), **options)


@pytest.mark.parametrize("dropout_broadcast", [False, True])
def test_results_and_gradients_follow_the_pattern(implementation, finest, dropout_broadcast):
    options = {"dropout_broadcast": dropout_broadcast, "q_offset": 11}
    for_oracle = {"dropout_keeps": pattern(270, 300, rate=0.3, **options)}
    options |= {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0), "is_causal": True}
    arrays = compare.inputs(q_len=270, kv_len=300, head_dim=16, dtype=finest)
    compare.check(implementation, *arrays, **options, for_oracle=for_oracle)


def test_pattern_depends_on_positions_and_not_on_shapes():
    whole = pattern(270, 300)
    np.testing.assert_array_equal(pattern(20, 50, batch=1, heads=3, q_offset=245), whole[:1, :3, 245:265, :50])


def test_broadcast_uses_one_pattern():
    kept = pattern(dropout_broadcast=True)
    assert (kept == kept[0, 0]).all()
    assert 0.45 < kept.mean() < 0.55


def test_legacy_and_other_keys():
    np.testing.assert_array_equal(pattern(dropout_rng=jax.random.PRNGKey(7)), pattern(seed=7))
    assert 0.48 < pattern(dropout_rng=jax.random.key(7, impl="rbg")).mean() < 0.52


def test_rate_zero_needs_no_key(attend):
    arrays = compare.inputs(dtype="bfloat16")
    compare.assert_same_bits(attend(*arrays, dropout_rate=0.0, dropout_broadcast=True), attend(*arrays))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_pattern_looks_independent(rate):
    """Each statistic is standard normal for independent draws. Of the 2 million below, none should pass 6."""
    kept = np.stack([pattern(256, 256, seed=seed, rate=rate) for seed in (0, 1)])
    z = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))
    assert abs(z.sum()) / np.sqrt(z.size) < 4
    # Every lag along every axis, diagonals included.
    correlations = np.fft.irfftn(abs(np.fft.rfftn(z)) ** 2, z.shape, range(z.ndim)).ravel()[1:]
    assert abs(correlations).max() / np.sqrt(2 * z.size) < 6
    assert 0.98 < correlations.std() / np.sqrt(z.size) < 1.02
    # Too even a count in each row or column would be as wrong as too uneven a one.
    for axis in (-1, -2):
        assert 0.9 < z.sum(axis).var() / 256 < 1.1
