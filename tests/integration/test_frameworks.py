"""The Flax and Equinox adapters against those frameworks' own attention."""

import doctest
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.support import compare
from tests.support.plain import assert_same, jit, on_kernels

linen, nnx, eqx = map(pytest.importorskip, ("flax.linen", "flax.nnx", "equinox"))

X, MEMORY = compare.normal((2, 6, 32)), compare.normal((2, 9, 32), seed=1)
MASK = (np.random.default_rng(2).random((2, 1, 6, 9)) < 0.6) | (np.arange(9) == 4)
CAUSAL = np.tril(np.ones((1, 1, 6, 6), np.float32))
KEY = np.uint32([0, 7])


@pytest.fixture(autouse=True)
def _true_float32():
    with jax.default_matmul_precision("highest"):
        yield


def with_gradients(fn, *args):
    """The result, and all gradients in one array, because on its own that of the keys' bias is only rounding error."""

    def run(*xs):
        out, pullback = jax.vjp(fn, *xs)
        return out, jnp.concatenate([x.ravel() for x in jax.tree.leaves(pullback(jnp.cos(out)))])

    return jit(run)(*args)


@functools.cache
def linen_weights(features=32):
    return jit(linen.MultiHeadDotProductAttention(4, qkv_features=features).init)(KEY, X)


def linen_layer(ours=None, **options):
    """`ours` are the adapter's options; None makes the stock layer."""
    hook = {} if ours is None else {"attention_fn": jaxattn.flax.attention_fn(**ours)}
    return linen.MultiHeadDotProductAttention(4, **hook, **options)


def nnx_layer(ours=None, **options):
    hook = {} if ours is None else {"attention_fn": jaxattn.flax.attention_fn(**ours)}
    return nnx.MultiHeadAttention(4, 32, **hook, **{"decode": False} | options, rngs=nnx.Rngs(0))


def run_nnx(layer, *inputs, **call):
    graph, weights, rest = nnx.split(layer, nnx.Param, ...)
    return with_gradients(lambda w, *xs: nnx.merge(graph, w, rest, copy=True)(*xs, **call), weights, *inputs)


@pytest.mark.parametrize("mask", [None, MASK, MASK.astype(np.float32)], ids=["no mask", "bool", "float"])
def test_linen(mask):
    def run(ours):
        return with_gradients(functools.partial(linen_layer(ours).apply, mask=mask), linen_weights(), X, MEMORY)

    assert_same(run({}), run(None))


@on_kernels
def test_linen_on_kernels_in_the_module_s_dtype(implementation):
    def run(ours, mask):
        layer = linen_layer(ours, qkv_features=256, dtype=np.float16)
        return with_gradients(functools.partial(layer.apply, mask=mask), linen_weights(256), X)

    assert_same(run({"is_causal": True, "implementation": implementation}, None), run(None, CAUSAL))


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_nnx(kv_heads):
    ours, stock = (nnx_layer(options, num_kv_heads=kv_heads) for options in ({}, None))
    assert_same(run_nnx(ours, X, MEMORY, mask=MASK), run_nnx(stock, X, MEMORY, mask=MASK))
    assert_same(run_nnx(ours, X, is_causal=True), run_nnx(stock, X, is_causal=True))


DECODING = {
    "mask alone": ({}, CAUSAL),
    "causal": ({"is_causal": True}, CAUSAL),
    "window": ({"is_causal": True, "local_window_size": 2}, np.triu(CAUSAL, -2)),
    "window at the end": ({"is_causal": True, "local_window_size": 2, "q_offset": "end"}, np.triu(CAUSAL, -2)),
}


@pytest.mark.parametrize("case", DECODING)
def test_linen_decodes_what_it_would_compute_at_once(case):
    options, mask = DECODING[case]
    layer = linen_layer(options, decode=True)

    def step(cache, token):
        out, changed = layer.apply(linen_weights() | cache, token[:, None], mutable="cache")
        return changed, out[:, 0]

    expected = jit(functools.partial(linen_layer().apply, mask=mask))(linen_weights(), X)
    found = jit(lambda: jax.lax.scan(step, {"cache": layer.init(KEY, X)["cache"]}, X.swapaxes(0, 1))[1])()
    assert_same(found.swapaxes(0, 1), expected)


def test_nnx_decodes_with_grouped_heads():
    layer = nnx_layer({"is_causal": True}, num_kv_heads=2, decode=True)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, token: layer(token))
    found = np.concatenate([step(layer, X[:, i : i + 1]) for i in range(6)], 1)
    assert_same(found, run_nnx(nnx_layer(num_kv_heads=2), X, is_causal=True)[0])


def test_sown_weights():
    def in_linen(ours):
        apply = functools.partial(linen_layer(ours).apply, mask=MASK, sow_weights=True, mutable="intermediates")
        return jit(apply)(linen_weights(), X, MEMORY)

    def in_nnx(ours):
        def run(layer):
            return layer(X, MEMORY, mask=MASK, sow_weights=True), nnx.pop(layer, nnx.Intermediate)

        return jit(run)(nnx_layer(ours, num_kv_heads=2))

    for run in (in_linen, in_nnx):
        found = run({})
        assert len(jax.tree.leaves(found)) == 2
        assert_same(found, run(None))


def test_linen_sows_where_nnx_cannot_be_imported(monkeypatch):
    def run(ours):
        return jit(functools.partial(linen_layer(ours).apply, sow_weights=True, mutable="intermediates"))(weights, X)

    weights = linen_weights()
    expected = run(None)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delattr("flax.nnx")
    assert_same(run({}), expected)


@pytest.mark.parametrize("sow_weights", [False, True])
def test_linen_s_float32_softmax(sow_weights):
    """With bfloat16 parameters and no dtype, the flag widens the module's result as well as the weights."""

    def run(ours):
        layer = linen_layer(ours, force_fp32_for_softmax=True)
        apply = functools.partial(layer.apply, sow_weights=sow_weights, mutable="intermediates")
        return jax.tree.leaves(jit(apply)(*jax.tree.map(lambda x: x.astype(jnp.bfloat16), (linen_weights(), X))))

    found, expected = run({}), run(None)
    assert [x.dtype for x in found] == [x.dtype for x in expected] == [np.float32] * (1 + sow_weights)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=0.03), found, expected)
    if sow_weights:  # Weights that had been rounded to bfloat16 would be off by a thousand times more.
        np.testing.assert_allclose(found[1].sum(-1), 1, atol=1e-6)


@pytest.mark.parametrize("broadcast", [False, True])
def test_flax_dropout(broadcast):
    """With equal scores and one-hot values, the output is the weights."""
    zeros, one_hot = np.zeros((2, 64, 2, 64), np.float32), np.tile(np.eye(64, dtype=np.float32)[:, None], (2, 1, 2, 1))
    options = {"dropout_rate": 0.25, "dropout_rng": KEY, "broadcast_dropout": broadcast}

    def weights(**more):
        return 64 * np.asarray(
            jit(functools.partial(jaxattn.flax.attention_fn(), **options, **more))(zeros, zeros, one_hot)
        )

    dropped = weights()
    np.testing.assert_allclose(np.unique(dropped.round(4)), [0, 4 / 3], atol=1e-4)
    assert abs((dropped == 0).mean() - 0.25) < 0.03
    assert (dropped == dropped[:1, :, :1]).all() == broadcast
    np.testing.assert_allclose(weights(deterministic=True), 1, atol=1e-5)


def test_sowing_changes_no_dropped_output():
    def run(sow_weights):
        layer = linen_layer({}, dropout_rate=0.5, deterministic=False)
        apply = functools.partial(layer.apply, dropout_rng=KEY, sow_weights=sow_weights, mutable="intermediates")
        return jit(apply)(linen_weights(), X)

    (out, sown), (expected, _) = run(True), run(False)
    assert_same(out, expected)
    np.testing.assert_allclose(jax.tree.leaves(sown)[0].sum(-1), 1, atol=1e-5)
    assert abs(out - jit(linen_layer().apply)(linen_weights(), X)).max() > 0.1


def test_the_module_s_bias_and_mask_join_the_options():
    q, k, v = compare.inputs(q_len=6, kv_len=9, kv_heads=4)
    bias, ours = compare.normal((2, 4, 6, 9)), np.arange(9) != 1
    found = jit(jaxattn.flax.attention_fn(bias=2 * bias, mask=ours))(q, k, v, bias, MASK)
    assert_same(found, jit(linen.dot_product_attention)(q, k, v, 3 * bias, MASK & ours))


def test_the_module_s_bias_and_mask_hide_no_option_of_the_wrong_dtype():
    arrays = compare.inputs(q_len=6, kv_len=9)
    with pytest.raises(TypeError, match="mask must be bool or integer"):
        jaxattn.flax.attention_fn(mask=np.where(MASK, 0, -np.inf))(*arrays, mask=MASK)
    with pytest.raises(TypeError, match="bias must have a float dtype"):
        jaxattn.flax.attention_fn(bias=MASK)(*arrays, bias=np.zeros(9, np.float32))


def test_equal_options_compile_once():
    fn = jaxattn.flax.attention_fn
    assert len({fn(is_causal=True, local_window_size=(4, 0)), fn(local_window_size=(4, 0), is_causal=True)}) == 1
    assert len({fn(scale=1.0), fn(scale=2.0), fn(soft_cap=2.0), fn(sinks=X), fn(sinks=MEMORY)}) == 5


def test_what_flax_cannot_have_raises():
    with pytest.raises(TypeError, match=r"but not dropout_rate\. Set dropout on the module"):
        jaxattn.flax.attention_fn(dropout_rate=0.1)
    hooks = dict.fromkeys(("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), lambda: jnp.einsum)
    with pytest.raises(ValueError, match="qk_attn_weights_einsum and attn_weights_value_einsum must be None"):
        jax.eval_shape(linen_layer({}, **hooks).init, KEY, X)
    with pytest.raises(ValueError, match="sow_weights cannot be combined with soft_cap"):
        jax.eval_shape(functools.partial(linen_layer({"soft_cap": 5.0}).init, sow_weights=True), KEY, X)
    with pytest.raises(ValueError, match="input_positions must be None"):
        jaxattn.flax.attention_fn()(X, X, X, input_positions=np.arange(2))


def equinox_layers(**options):
    kinds = (jaxattn.equinox.MultiheadAttention, eqx.nn.MultiheadAttention)
    return [kind(4, 32, qk_size=16, vo_size=8, use_value_bias=True, **options, key=jax.random.key(0)) for kind in kinds]


def run_equinox(layer, *inputs, **call):
    weights, rest = eqx.partition(layer, eqx.is_array)
    return with_gradients(
        lambda w, *xs: jax.vmap(functools.partial(eqx.combine(w, rest), **call))(*xs), weights, *inputs
    )


@pytest.mark.parametrize(
    "call",
    [{}, {"mask": MASK[0, 0]}, {"process_heads": lambda q, k, v: (2 * q, k[::-1], v)}],
    ids=["plain", "mask", "process_heads"],
)
def test_equinox(call):
    ours, stock = (run_equinox(layer, X, MEMORY, MEMORY, **call) for layer in equinox_layers())
    assert_same(ours, stock)


def test_equinox_takes_a_mask_for_each_head_and_our_options():
    ours, stock = equinox_layers()
    mask = (np.random.default_rng(0).random((4, 6, 6)) < 0.5) | np.eye(6, dtype=bool)
    assert_same(run_equinox(ours, X, X, X, mask=mask, is_causal=True), run_equinox(stock, X, X, X, mask=np.tril(mask)))
    assert len(jaxattn.explain(jax.vmap(ours), X, X, X)) == 1


def test_equinox_dropout():
    (ours, stock), x = equinox_layers(dropout_p=0.5), X[0]
    expected = jit(lambda: stock(x, x, x, inference=True))()
    assert_same(jit(lambda: eqx.nn.inference_mode(ours)(x, x, x))(), expected)
    samples = jit(jax.vmap(lambda key: ours(x, x, x, key=key)))(jax.random.split(jax.random.key(0), 2000))
    assert abs(samples[0] - expected).max() > 0.05 > abs(samples.mean(0) - expected).max()
    with pytest.raises(RuntimeError, match="dropout needs a key"):
        jax.eval_shape(lambda: ours(x, x, x))


def test_equinox_loads_the_stock_module_s_weights(tmp_path):
    ours, stock = equinox_layers()
    stock = jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, stock)
    eqx.tree_serialise_leaves(tmp_path / "weights.eqx", stock)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "weights.eqx", ours)
    assert_same(*(run_equinox(layer, X, X, X) for layer in (loaded, stock)))


def test_equinox_errors():
    layer, _ = equinox_layers()
    with pytest.raises(ValueError, match=r"query must have shape \[length, features\].*jax.vmap"):
        layer(X, X, X)
    with pytest.raises(ValueError, match="process_heads must keep the shapes"):
        jax.eval_shape(lambda x: layer(x, x, x, process_heads=lambda q, k, v: (q[1:], k, v)), X[0])
    with pytest.raises(TypeError, match="the module itself sets dropout_rate"):
        layer(X[0], X[0], X[0], dropout_rate=0.1)


@pytest.mark.parametrize("name", ["flax", "equinox"])
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(getattr(jaxattn, name))
    assert attempted and not failed
