"""Both passes on arrays of more than 2^31 elements. Only the last sequence, which lies past that, is not zero."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from tests import support
from tests.support import compare

pytestmark = pytest.mark.gpu
ELEMENTS = 2**31


def check(op, implementation, names, elements_per_sequence, **sizes):
    """`names` are the names of the results of `op`."""
    arrays = compare.inputs(batch=(1,), heads=1, kv_heads=1, dtype="bfloat16", **sizes)
    cotangents = compare.cotangents_for(*arrays, *names)

    def behind_zeros(x):
        return jnp.pad(x, [(ELEMENTS // elements_per_sequence, 0)] + [(0, 0)] * (x.ndim - 1))

    def call(*arrays):
        return dict(zip(names, op(*arrays, implementation=implementation), strict=True))

    @jax.jit
    def run(arrays, cotangents):
        results, pullback = jax.vjp(call, *map(behind_zeros, arrays))
        gradients = dict(zip(("query", "key", "value"), pullback(jax.tree.map(behind_zeros, cotangents)), strict=True))
        spills = [jnp.any(x[:-1] != 0) for x in (results["out"], *gradients.values())]
        return jax.tree.map(lambda x: x[-1:], (results, gradients)), spills

    (results, gradients), spills = run(arrays, cotangents)
    assert not any(spills), "the other sequences are not zero"
    expected = compare.Expected(*arrays, implementation=implementation)
    expected.check_results(**results)
    expected.check_gradients(gradients, cotangents)


@support.large
@pytest.mark.parametrize("kernels", ["cuda", "cuda_sm80"])
@pytest.mark.parametrize("head_dim", [128, 256, 512])
@pytest.mark.parametrize("lengths", [(512, 16), (16, 512)], ids=["queries", "keys"])
def test_attention(kernels, head_dim, lengths):
    op = functools.partial(jaxattn.dot_product_attention, return_residual=True)
    check(op, kernels, ("out", "lse"), 512 * head_dim, q_len=lengths[0], kv_len=lengths[1], head_dim=head_dim)


@support.large
def test_weights():
    check(jaxattn.attention_with_weights, "cuda", ("out", "weights"), 512 * 512, q_len=512, head_dim=16)
