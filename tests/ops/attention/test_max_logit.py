"""`return_max_logit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests import support
from tests.support import compare


def inputs(**changes):
    return compare.inputs(**{"q_len": 140, "kv_len": 300, "heads": 2, "dtype": "bfloat16"} | changes)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize("head_dim", [64, on_gpu(128), on_gpu(256), 512])
def test_the_true_maximum_of_the_visible_scores(implementation, head_dim):
    """The kernels' own running maximum lags, and sinks and padded rows would raise it."""
    options = {"is_causal": True, "q_offset": "end", "query_seq_lengths": np.array([99, 0]), "return_max_logit": True}
    arrays, sinks = inputs(head_dim=head_dim), np.float32([50, 0])
    _, max_logit = support.bind(implementation)(*arrays, sinks=sinks, **options)
    del options["return_max_logit"]
    compare.Expected(*arrays, **options, implementation=implementation).check_results(max_logit=max_logit)
    assert np.isneginf(max_logit[1]).all()


@pytest.mark.parametrize(
    "options",
    [
        {"bias": compare.normal((140, 300)) - 20},
        on_gpu({"soft_cap": 2.0}),
        on_gpu({"scale": -0.2}),
        on_gpu({"score_mod": lambda s, b, h, i, j: s + j / 9}),
    ],
    ids=["bias", "soft-cap", "negative-scale", "score-mod"],
)
def test_it_is_of_the_final_scores_and_leaves_gradients_alone(implementation, options):
    for_oracle = {"score_mod_slope": lambda *_: 1.0}
    compare.check(implementation, *inputs(), **options, return_max_logit=True, for_oracle=for_oracle)


def test_only_a_visible_nan_shows(implementation):
    query, key, value = inputs()
    bias = np.broadcast_to(np.where(np.arange(300) == 7, -np.inf, 0).astype(np.float32), (140, 300))
    expected = compare.Expected(query[:1], key[:1], value[:1], bias=bias, implementation=implementation)
    key[:, 7], key[1, 8, 1] = np.nan, np.nan
    _, _, found = support.bind(implementation)(query, key, value, bias, return_residual=True, return_max_logit=True)
    assert np.isnan(found).tolist() == [[False, False], [False, True]]
    expected.check_results(max_logit=found[:1])


def test_it_has_no_derivative():
    query, key, value = inputs(q_len=3, kv_len=4, head_dim=8, dtype="float32")

    def attend(query):
        return jaxattn.dot_product_attention(query, key, value, return_max_logit=True)

    _, (d_out, d_max_logit) = jax.jvp(jax.vmap(attend), (query[None],), (query[None],))
    assert d_out.any()
    assert d_max_logit.shape == (1, 2, 2)
    assert not d_max_logit.any()
    assert not jax.grad(lambda query: attend(query)[1].sum())(query).any()


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 4), (3, 0)])
def test_no_scores(q_len, kv_len):
    _, max_logit = jaxattn.dot_product_attention(*inputs(q_len=q_len, kv_len=kv_len), return_max_logit=True)
    assert max_logit.tolist() == [[-np.inf] * 2] * 2


def test_mla():
    query, key, value = inputs(q_len=5, kv_len=5, head_dim=16, dtype="float32")
    parts = query[..., :8], query[..., 8:], key[..., :8], key[..., 8:]
    _, max_logit = jaxattn.mla_attention(*parts, value, scale=0.25, is_causal=jnp.array(True), return_max_logit=True)
    compare.Expected(query, key, value, is_causal=True).check_results(max_logit=max_logit)


def test_metal_declines_by_name():
    (choice,) = jaxattn.explain(jaxattn.dot_product_attention, *inputs(), return_max_logit=True, target="metal")
    assert "do not take max_logit" in choice.declined["metal"]
