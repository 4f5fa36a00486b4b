"""Hopper's MLA decoding kernel, for a latent of 512 and a rotary part of 64. All padding holds junk."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxattn
from jaxattn._backends import registry
from tests import support
from tests.backends.cuda.attention.test_sm90_large_head import gpu, hopper
from tests.support import compare, decoding

pytestmark = pytest.mark.sampled


class HeadsAsQueries:
    """The oracle copies the keys for every head. So it gets one head, with a query for each of ours."""

    def __init__(self, implementation, query, key, value, lengths, *, value_scale, mask=True, **options):
        batch, q_len, heads, _ = query.shape
        positions = (lengths[:, None] - q_len + np.arange(q_len)).repeat(heads, axis=1)
        mask = mask & (np.arange(key.shape[1]) <= positions[:, None, :, None])
        options.pop("num_splits", None)
        arrays = query.reshape(batch, q_len * heads, 1, -1), key, value.astype(np.float64) * value_scale
        self._expected = compare.Expected(*arrays, implementation=implementation, mask=mask, **options)

    def check_results(self, **results):
        self._expected.check_results(**{n: x.reshape(len(x), -1, 1, *x.shape[3:]) for n, x in results.items()})


class Latent(decoding.Latent):
    def expected(self, implementation, *, output_scale=1, **options):
        options = {"scale": self.options["scale"], **options}
        return HeadsAsQueries(implementation, *self._dense, self.lengths, value_scale=output_scale, **options)


@pytest.fixture(autouse=True)
def _no_other_kernel(monkeypatch):
    """The portable kernel would take a call that Hopper's declined."""
    monkeypatch.setattr(registry, "KERNELS", [entry for entry in registry.KERNELS if entry.family.name != "cuda_sm80"])


@pytest.mark.parametrize("page_size", [None, 16, 3, gpu(1), gpu(8), gpu(24), gpu(64), gpu(100), gpu(256)])
def test_ragged_lengths(page_size):
    """The long sequence is split among CTA groups, and some of those go on to other sequences."""
    with hopper(sm_count=8):
        Latent([5, 1900, 0, 64, 129], page_size=page_size, heads=72).check("cuda")


@pytest.mark.parametrize(("heads", "q_len"), [(1, 1), (20, 7), (128, 2), gpu(64, 1), gpu(16, 70)])
def test_heads_and_queries(heads, q_len):
    with hopper(seed=heads):
        Latent([131, 3, 65], heads=heads, q_len=q_len).check("cuda", num_splits=2)


@pytest.mark.parametrize("power", [-60, 60])
def test_partial_sums_far_outside_the_range_of_float16(power):
    """Scaling the latents by a power of two, and the queries by its inverse, scales the output exactly."""
    latent, factor = Latent([700, 130], heads=8), np.float32(2.0**power)
    query, query_pe, cache, *rest = latent.arrays
    with hopper(sm_count=8):
        out, _ = latent.check("cuda")
        scaled = (query / factor).astype(query.dtype), query_pe, (cache * factor).astype(cache.dtype), *rest
        found = decoding.call(jaxattn.mla_decode, *scaled, **latent.options, implementation="cuda")
    compare.assert_same_bits(found, out * 2.0**power)


def test_float16_and_traced_scales():
    scales = {"scale": np.array(-0.07, np.float32), "output_scale": np.array(-2.5, np.float32)}
    with hopper():
        Latent([700, 33], page_size=64, heads=64, dtype="float16").check("cuda", **scales)


@pytest.mark.parametrize(("page_size", "splits"), [(None, (3,)), (16, (3, 72)), gpu(16, (5, 51))], ids=str)
def test_partials(page_size, splits):
    with hopper():
        Latent([190, 0, 73], page_size=page_size, heads=40, q_len=2).check_partials("cuda", *splits)


def test_vmap_over_queries_shares_the_pool():
    latent = Latent([70, 130], page_size=16, heads=8)
    query, *others = latent.arrays

    def attend(query):
        return jaxattn.mla_decode(query, *others, **latent.options, implementation="cuda")

    with hopper():
        mapped = jax.vmap(attend)(jnp.stack([-query, query]))
    latent.expected("cuda").check_results(out=mapped[1])
    assert not np.allclose(mapped[0].astype("f4"), mapped[1].astype("f4"), atol=0.1)


@hypothesis.settings(max_examples=30 if support.has_gpu() else 4)
@hypothesis.given(lengths=st.lists(st.integers(0, 1200), min_size=4, max_size=4), seed=st.integers(0, 2))
def test_any_lengths(lengths, seed):
    with hopper(sm_count=4, seed=seed):
        Latent(lengths, capacity=1200, page_size=16, heads=16).check("cuda")


def test_results_repeat_bit_for_bit():
    latent, results = Latent([5, 1900, 129], page_size=16, heads=72), []
    for seed in range(2):
        with hopper(sm_count=8, seed=seed):
            results.append(latent.check("cuda"))
    compare.assert_same_bits(*results)
