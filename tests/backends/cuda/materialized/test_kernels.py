"""Covers what is particular to the kernels of `attention_with_weights`: index tables, split sums and scratch."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import handler
from tests import simulator, support
from tests.support import compare

pytestmark = pytest.mark.sampled

ours, theirs = (
    functools.partial(jaxattn.attention_with_weights, precision="highest", implementation=name)
    for name in ("cuda", "xla")
)
inputs = functools.partial(compare.inputs, q_len=9, kv_len=11, head_dim=5, value_dim=3)


@pytest.fixture(autouse=True)
def _kernels():
    if not (support.has_gpu() or simulator.available()):
        pytest.skip("needs a CUDA device or the simulator")
    with contextlib.nullcontext() if support.has_gpu() else simulator.installed():
        yield


def assert_agree(program, *args):
    """Runs `program` with the kernels and with XLA. Its first argument is the `attention_with_weights` to call."""
    found, expected = (jax.tree.leaves(jax.jit(functools.partial(program, f))(*args)) for f in (ours, theirs))
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == y.dtype
        y = np.asarray(y, np.float64)
        compare.assert_within(x, y, 2e-5 * max(compare.largest(y), 1))


def loss(attend, query, key, value, bias, scale, q_offset=0):
    out, weights = attend(query, key, value, bias, scale=scale, is_causal=True, q_offset=q_offset)
    return jnp.sin(out).sum() + (weights**2).sum()


FLOATS = (1, 2, 3, 4, 5)


@pytest.mark.parametrize("mapped", [(0,), (1, 3), (4, 5)], ids=["query", "key_bias", "scale_offset"])
@pytest.mark.parametrize("outermost", ["grad", "vmap"])
def test_operands_that_vmap_shares(mapped, outermost):
    query, key, value = inputs(batch=(3, 2))
    bias, scales, offsets = compare.normal((3, 1, 4, 9, 11)), np.float32([0.5, -0.3, 0]), np.int32([0, 4, -2])
    args = [x if i in mapped else x[0] for i, x in enumerate((query, key, value, bias, scales, offsets))]
    axes = (None, *(0 if i in mapped else None for i in range(6)))

    def program(attend, *args):
        if outermost == "vmap":
            return jax.vmap(jax.grad(loss, FLOATS), axes)(attend, *args)
        return jax.grad(lambda *xs: jax.vmap(loss, axes)(*xs).sum(), FLOATS)(attend, *args)

    assert_agree(program, *args)


def test_mapped_cotangents_share_the_saved_weights():
    assert_agree(lambda attend, q, *rest: jax.jacrev(lambda q: attend(q, *rest)[0][:, 0, 0])(q), *inputs())


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1, 11), (2, 1, 4, 1, 11), (1, 3, 1, 9, 11), (2, 3, 4, 9, 11), (2, 3, 4, 9, 1)],
    ids=["split", "over_rows", "over_batch_and_heads", "whole", "constant_along_keys"],
)
def test_bias_gradient_sums(shape):
    program = jax.grad(loss, FLOATS)
    assert_agree(program, *inputs(batch=(2, 3)), compare.normal(shape), np.float32(0.4))


@pytest.mark.parametrize("sizes", [{"head_dim": 0}, {"value_dim": 0}], ids=str)
def test_head_dim_of_zero(sizes):
    assert_agree(jax.value_and_grad(loss, FLOATS), *inputs(**sizes), compare.normal((4, 9, 11)), np.float32(0.4))


def test_8_bit_bias():
    bias = compare.normal((4, 9, 11), "float8_e4m3fn")
    from_8_bits, from_float32 = (
        jax.grad(loss, 4)(ours, *inputs(), x, np.float32(0.4)) for x in (bias, bias.astype("float32"))
    )
    assert np.asarray(from_float32).any()
    compare.assert_same_bits(from_8_bits, from_float32.astype(bias.dtype))


def test_infinite_cotangent_of_a_hidden_weight():
    (out, weights), pull_back = jax.vjp(functools.partial(ours, is_causal=True), *inputs())
    finite = compare.normal(weights.shape)
    compare.assert_same_bits(pull_back((out, jnp.where(weights == 0, jnp.inf, finite))), pull_back((out, finite)))


def test_forward_pass_expands_nothing(monkeypatch):
    plans, run = [], handler.run
    monkeypatch.setattr(handler, "run", lambda plan, *rest: plans.append(plan) or run(plan, *rest))
    query, key, value = inputs(batch=(2, 3, 2))
    bias, mask = compare.normal((2, 1, 2, 1, 9, 11)), np.ones((1, 3, 1, 4, 1, 11), bool)
    jax.jit(ours).lower(query, key, value, bias, mask)
    (plan,) = plans
    assert list(plan.outputs) == ["out", "weights"]
    assert [plan.inputs[name].shape for name in ("key", "bias", "mask")] == [key.shape, bias.shape, mask.shape]
