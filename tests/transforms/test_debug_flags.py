"""JAX's debugging flags object to no valid call, and `debug_nans` names the op that gave a NaN."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests import support
from tests.support import compare, quants
from tests.support.every_op import OPS, with_gradients

on_hopper = pytest.mark.parametrize("implementation", ["cuda"], indirect=True)


@contextlib.contextmanager
def every_flag():
    """Transfers to the host stay allowed, because JAX looks for NaN there."""
    with (
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.transfer_guard_host_to_device("disallow"),
        jax.transfer_guard_device_to_device("disallow"),
        jax.checking_leaks(),
        jax.debug_key_reuse(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        yield


def arrays_for(name, implementation="xla"):
    return jax.device_put(OPS[name].arrays(support.finest_dtype(implementation)))


def assert_finite(results):
    leaves = [np.asarray(x, np.float32) for x in jax.tree.leaves(results)]
    assert all(np.isfinite(x).all() for x in leaves)
    assert leaves[0].any()


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *((name, "cuda") for name in ("decode_attention", "mla_decode", "mla_decode_partials")),
        *((name, "xla") for name in ("dot_product_attention", "decode_attention", "sparse_mla_attention")),
        ("dot_product_attention", "cuda_sm80"),
        *(pytest.param(x, "metal", marks=pytest.mark.metal) for x in ("dot_product_attention", "decode_attention")),
    ],
    indirect=["implementation"],
)
def test_an_eager_call(name, implementation):
    arrays = arrays_for(name, implementation)
    with every_flag():
        out = OPS[name].forward(implementation)(arrays)
    assert_finite(out)


@on_hopper
@pytest.mark.parametrize("name", [name for name in OPS if "decode" not in name and "paged" not in name])
def test_an_eager_gradient(name, implementation):
    arrays = arrays_for(name, implementation)
    with every_flag():
        results = with_gradients(OPS[name].forward(implementation))(arrays)
    assert_finite(results)


@on_hopper
@pytest.mark.parametrize("name", ["dot_product_attention", "ring_attention"])
def test_the_residuals_that_leave_a_jitted_function_are_finite(name, implementation):
    arrays, op = arrays_for(name, implementation), OPS[name]
    expected = jax.jit(with_gradients(op.forward(implementation)))(arrays)
    with jax.debug_infs(True):
        found = with_gradients(jax.jit(op.forward(implementation)))(arrays)
    assert_finite(found)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-3), found, expected)


@on_hopper
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.slow
def test_a_gradient_through_a_tangent(implementation, wrap):
    arrays, forward = arrays_for("dot_product_attention", implementation), OPS["dot_product_attention"].forward
    floats = {name: x for name, x in arrays.items() if name in ("query", "key", "value")}

    def residual(floats):
        u, du = jax.jvp(lambda floats: forward(implementation)(arrays | floats), (floats,), (floats,))
        return u - jax.lax.stop_gradient(du)

    with every_flag():
        results = with_gradients(wrap(residual))(floats)
    assert_finite(results)


@on_hopper
def test_without_jit(implementation):
    arrays = arrays_for("dot_product_attention", implementation)
    run = with_gradients(OPS["dot_product_attention"].forward(implementation))
    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
        assert_finite(run(arrays))


def test_an_infinite_lse_and_nan_in_padding_are_valid():
    query, key, value = compare.ramp(2, 3, "float32", head_dim=4)
    value = value.at[:, 2].set(np.nan)
    with every_flag():
        lengths = {"query_seq_lengths": 1, "key_value_seq_lengths": 2}
        out, lse = jaxattn.dot_product_attention(query, key, value, **lengths, return_residual=True)
    compare.assert_rounds_to(out, np.array([1.5, 0])[:, None, None])
    compare.assert_within(lse[0, :, 0], [np.log(2), -np.inf], 1e-6)


@on_hopper
@pytest.mark.parametrize(("name", "spoiled"), [("dot_product_attention", "value"), ("mla_decode", "query")])
def test_a_nan_is_reported(name, spoiled, implementation):
    arrays = arrays_for(name, implementation)
    arrays[spoiled] *= np.nan
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=rf"\(nan\) encountered in {name}, in out"):
        OPS[name].forward(implementation)(arrays)


@on_hopper
@pytest.mark.parametrize(("flag", "number"), [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)], ids=["nan", "inf"])
def test_it_is_reported_under_transformations(implementation, flag, number):
    query, key, value = compare.ramp(2, 1, "float16")
    attend = functools.partial(jaxattn.dot_product_attention, query, key, implementation=implementation)
    spoiled, (_, pullback) = value * number, jax.vjp(attend, value)
    cotangent = jnp.full_like(query, np.minimum(number, 60000))  # Two of those overflow in the value's gradient.
    for run in (lambda: jax.jit(attend)(spoiled), lambda: jax.vjp(attend, spoiled), lambda: pullback(cotangent)):
        with flag(True), pytest.raises(FloatingPointError, match="encountered in dot_product_attention"):
            run()


@on_hopper
def test_a_nan_in_a_quantised_matmul_is_reported(implementation):
    x, (w, _) = np.full((2, 64), np.nan, np.float16), quants.random_matrix("Q8_0", 16, 64)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"encountered in gguf\.matmul"):
        jaxattn.gguf.matmul(x, w, implementation=implementation)


def options_of_every_type():
    put, ids = jax.device_put, np.array([0, 0, 1, 1])
    return {
        "numbers": {"scale": put(np.float32(0.5)), "is_causal": put(np.True_), "local_window_size": put(np.int32(1))},
        "lengths": {"key_value_seq_lengths": put(np.uint8([3])), "q_offset": "end", "is_causal": True},
        "lists": {"query_seq_lengths": [3], "segment_ids": ids.tolist(), "sinks": [0.5], "q_offset": [put(1)]},
        "wide window": {"q_offset": put(np.int32([2**28])), "local_window_size": (2**28 - 1, 2**30)},
        "mixed ids": {"segment_ids": (put(ids.astype(np.uint32)), put(ids.astype(np.int32)))},
        "wide ids": {"segment_ids": (ids * 2**40, put(ids.astype(np.int32)))},
        "integers": {"mask": put(ids), "bias": put(ids), "dropout_rate": 0.5, "dropout_rng": jax.random.key(0)},
    }


@pytest.mark.parametrize("case", ["numbers", "lengths", "lists", "wide window", "mixed ids", "wide ids", "integers"])
def test_no_option_makes_an_implicit_transfer(case):
    attend = functools.partial(jaxattn.dot_product_attention, *compare.ramp(4, 4, "float32", head_dim=4))
    options = options_of_every_type()[case]
    with jax.transfer_guard("disallow"):
        found = attend(**options, implementation="xla")
    compare.assert_same_bits(found, attend(**options, implementation="xla"))


def test_rows_of_a_quantised_matrix_make_no_implicit_transfer():
    w, weights = quants.random_matrix("Q8_0", 16, 64)
    tokens = jnp.array([5, 2])
    for index in (3, slice(2, 4), [5, 2], tokens):
        with jax.transfer_guard("disallow"):
            found = jaxattn.gguf.dequantize(w[index])
        np.testing.assert_array_equal(found, weights[index])


def test_the_guard_objects_only_where_the_caller_s_arrays_would_move():
    cache, new = jax.device_put((np.zeros((1, 2, 3), "f"), np.ones((1, 1, 3), "f")), jax.devices("cpu")[1])
    with jax.default_device(jax.devices("cpu")[0]), jax.transfer_guard("disallow"):
        elsewhere = jax.device_put(np.ones((1, 1, 3), "f"))
        written = jaxattn.update_cache(cache, new, 1)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            jaxattn.update_cache(cache, elsewhere, 1)
    assert written[0, :, 0].tolist() == [0, 1]
