"""What only a real GPU can show: CUDA graphs, threads, and bits that repeat although CTAs run in any order."""

import concurrent.futures
import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import handler
from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.gpu
KERNELS = pytest.mark.parametrize("kernels", ["cuda", "cuda_sm80"])


def step(implementation, query, key, value):
    attend = functools.partial(jaxattn.dot_product_attention, is_causal=True, implementation=implementation)
    out, pullback = jax.vjp(attend, query, key, value)
    return out, pullback(out)


def inputs(seed, q_len=700):
    return jax.device_put(compare.inputs(q_len=q_len, dtype="bfloat16", seed=seed))


@KERNELS
def test_cuda_graphs(kernels):
    lowered = jax.jit(functools.partial(step, kernels)).lower(*inputs(0))
    plain = lowered.compile({"xla_gpu_enable_command_buffer": ""})
    graphed = lowered.compile({"xla_gpu_graph_min_graph_size": 1})
    batches = [inputs(seed) for seed in range(4)]  # All are alive at once, so that their addresses differ.
    for arrays in batches * 2:
        compare.assert_same_bits(graphed(*arrays), plain(*arrays))

    def launches(program):
        before = handler.totals()[0]
        for _ in range(20):
            jax.block_until_ready(program(*batches[0]))
        return handler.totals()[0] - before

    assert launches(graphed) < launches(plain) / 2, "a graph that is replayed does not call the handler"


@KERNELS
def test_threads_on_every_gpu(kernels):
    """Each thread has a length of its own, so all of them compile and load at once too."""
    run = jax.jit(functools.partial(step, kernels))

    def work(seed):
        arrays = jax.device_put(inputs(seed, 300 + seed), jax.devices()[seed % jax.device_count()])
        return [run(*arrays) for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for seed, results in enumerate(list(pool.map(work, range(8)))):
            expected = run(*inputs(seed, 300 + seed))
            compare.assert_same_bits(results, [expected] * len(results))


def test_a_cache_at_the_start_of_mapped_memory():
    """For a box that is out of bounds, TMA still accesses its map's address. Here nothing is mapped before an array."""
    program = """
import jax.numpy as jnp, jaxattn
shapes = [(1, 1, 72, 512), (1, 1, 72, 64), (2**14, 16, 512), (2**14, 16, 64)]
options = {"scale": 0.1, "page_table": jnp.array([[3, 4, 5, 6]]), "implementation": "cuda"}
assert (jaxattn.mla_decode(*(jnp.ones(x, "bfloat16") for x in shapes), jnp.array([5]), **options) == 1).all()
"""
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@KERNELS
@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
def test_gradients_repeat_with_every_option(kernels, head_dim):
    length = 1500
    query, key, value = compare.inputs(q_len=length, heads=8, head_dim=head_dim, dtype="bfloat16")
    slopes = jax.numpy.arange(8) / 99
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "bias": normal((length, length), "bfloat16"),
        "mask": normal((2, 1, 1, length)) > -1,
        "scale": np.array(0.1, np.float32),
        "sinks": normal(8),
        "segment_ids": np.arange(length) // 900,
        "key_value_seq_lengths": np.array([1400, 1111]),
        "soft_cap": 20.0,
        "score_mod": lambda s, b, h, p, j: s + slopes[h] * (j - p),
        "mask_mod": lambda b, h, p, j: j <= p + 200,
        "dropout_rate": 0.1,
        "dropout_rng": jax.random.key(0),
    }
    run = compare.differentiated(functools.partial(jaxattn.dot_product_attention, implementation=kernels), arguments)
    cotangent = compare.cotangents_for(query, key, value, "out")["out"]
    first = run(arguments, cotangent)
    assert all(np.isfinite(x).all() and np.any(x) for x in jax.tree.leaves(first))
    for _ in range(9):
        compare.assert_same_bits(run(arguments, cotangent), first)
