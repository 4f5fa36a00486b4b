"""`mla_decode` and `mla_decode_partials` against the oracle, on every implementation. All padding holds junk."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.support import compare, decoding
from tests.support.decoding import Latent

pytestmark = pytest.mark.metal


@pytest.mark.parametrize("page_size", [None, 7])
def test_the_usual_head_dims(implementation, page_size):
    Latent([290, 0, 33], page_size=page_size).check(implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("heads", [16, 128])
def test_other_dtypes(implementation, dtype, heads):
    Latent([500, 33], page_size=16, heads=heads, dtype=dtype).check(implementation)


@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": 128},
        {"heads": 20, "q_len": 2},
        {"heads": 3, "latent_dim": 40, "rotary_dim": 10},
        {"heads": 3, "latent_dim": 40, "rotary_dim": 0, "dtype": "float32"},
    ],
    ids=str,
)
def test_other_sizes(implementation, sizes):
    Latent([70, 1], page_size=16, **sizes).check(implementation, num_splits=2)


def test_traced_scales(implementation):
    scales = {"scale": np.array(0.07, np.float32), "output_scale": np.array(-2.5, np.float32)}
    Latent([290, 0, 33]).check(implementation, **scales)


@pytest.mark.parametrize("page_size", [None, 4])
def test_junk_in_padding_and_empty_sequences(implementation, dtype, page_size):
    ramp = np.asarray(compare.ramp(1, 16, dtype, batch=3, head_dim=512)[2][:, :, 0])
    queries = [np.zeros((3, 1, 16, dim), ramp.dtype) for dim in (512, 64)]
    for lengths, means in (([6, 0, 3], [3.5, 0, 2]), ([0, 0, 0], [0, 0, 0])):
        caches, table = decoding.stored([ramp, np.zeros_like(ramp[..., :64])], lengths, page_size)
        out = jaxattn.mla_decode(*queries, *caches, lengths, scale=1.0, page_table=table, implementation=implementation)
        compare.assert_rounds_to(out, np.reshape(means, (3, 1, 1, 1)))


@pytest.mark.parametrize(("page_size", "splits"), [(None, (3,)), (8, (4, 37)), (8, (2, 1000))], ids=str)
def test_partials(implementation, page_size, splits):
    latent = Latent([100, 0, 38], page_size=page_size, heads=8, q_len=2)
    out, lse = jaxattn.merge_attention(*latent.check_partials(implementation, *splits))
    latent.expected(implementation).check_results(out=out.astype(jnp.bfloat16), lse=lse)
