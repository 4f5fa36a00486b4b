"""Arrays of more than 2^31 elements. Only what lies past that many is not zero."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import gguf
from tests import support
from tests.support import compare, compare_tangents, quants, serving

pytestmark = pytest.mark.gpu
ELEMENTS = 2**31


def behind(count, x):
    """Puts so many zeros before `x`, along its first axis."""
    return jnp.pad(x, [(count, 0)] + [(0, 0)] * (x.ndim - 1))


def check(op, implementation, names, elements_per_sequence, **sizes):
    """`names` are the names of the results of `op`."""
    arrays = compare.inputs(batch=(1,), heads=1, kv_heads=1, dtype="bfloat16", **sizes)
    cotangents = compare.cotangents_for(*arrays, *names)

    behind_zeros = functools.partial(behind, ELEMENTS // elements_per_sequence)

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


@support.large
@pytest.mark.parametrize("kernels", ["cuda", "cuda_sm80"])
@pytest.mark.parametrize("lengths", [(512, 16), (16, 512)], ids=["queries", "keys"])
def test_tangents(kernels, lengths):
    sizes = {"q_len": lengths[0], "kv_len": lengths[1], "heads": 1, "kv_heads": 1, "head_dim": 128}
    arrays = dict(zip(("query", "key", "value"), compare.inputs(batch=(1,), **sizes, dtype="bfloat16"), strict=True))
    tangents, jvp = compare_tangents.tangents_for(arrays), compare_tangents.jvp(kernels, arrays)

    @jax.jit
    def run(*given):
        found = jvp(*jax.tree.map(functools.partial(behind, ELEMENTS // (512 * 128)), given))
        return jax.tree.map(lambda x: x[-1:], found), jnp.any(found["out"][:-1] != 0)

    found, spills = run(arrays, tangents)
    assert not spills, "the other sequences are not zero"
    compare_tangents.Expected(kernels, arrays, tangents).check(**found)


@support.large
@pytest.mark.parametrize("kernels", ["cuda", "cuda_sm80"])
def test_a_serving_step(kernels):
    step = serving.Step([(1, 300), (150, 420), (5, 33)], heads=8, head_dim=128)
    query, key, value, lengths, table, offsets = step.arrays
    skipped = ELEMENTS // key[0].size
    pools = (jax.jit(behind, static_argnums=0)(skipped, pool) for pool in (key, value))
    table = np.where((table >= 0) & (table < len(key)), table + skipped, -1)
    found = jaxattn.ragged_paged_attention(
        query, *pools, lengths, table, offsets, implementation=kernels, return_residual=True
    )
    step.check_results(kernels, *found)


@support.large
@pytest.mark.parametrize("kernels", ["cuda", "cuda_sm80"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts(kernels, tokens):
    w, weights = quants.random_matrix("Q8_0", 3, 64, 4096)
    skipped = ELEMENTS // (64 * 4096)
    stack = jax.jit(lambda w: jax.tree.map(functools.partial(behind, skipped), w))(w)
    x, ids = (
        quants.random_rows((tokens, 1, 4096)),
        np.random.default_rng(0).integers(3, size=(tokens, 2), dtype=np.int32),
    )
    found = gguf.matmul(x, stack, experts=ids + skipped, implementation=kernels)
    quants.assert_routed_product(found, x, weights, ids)
