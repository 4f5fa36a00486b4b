"""The kernel for the gradients of captured arrays compiles with no spills or ptxas warnings, without a GPU."""

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import complaints, kernels_of
from tests.support import learning, shaped

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]


@pytest.mark.parametrize(
    ("target", "head_dim", "dtype", "terms", "has_options"),
    [
        ("sm_90", 64, "bfloat16", ["distance"], False),
        ("sm_90", 128, "bfloat16", ["gates"], False),
        ("sm_80", 64, "float16", ["temperature", "buckets"], False),
        ("sm_86", 128, "bfloat16", ["grid", "slopes"], True),
        ("sm_120", 512, "float32", ["distance"], False),
    ],
    ids=str,
)
def test_gradient(target, head_dim, dtype, terms, has_options):
    def loss(arrays, query, bias):
        options = {"bias": bias, "dropout_rate": 0.1, "dropout_rng": jax.random.key(0)} if has_options else {}
        modify = learning.score_mod(arrays)
        out = jaxattn.dot_product_attention(query, query, query, is_causal=True, score_mod=modify, **options)
        return out.astype(jnp.float32).sum()

    query = shaped(2, 1024, 8, head_dim, dtype=dtype)
    arguments = learning.arrays_for(terms, query), query, shaped(1024, 1024, dtype=dtype)
    own = [kernel for kernel in kernels_of(jax.grad(loss), arguments, target) if "captured" in kernel.source]
    assert [complaints(kernel, target) for kernel in own] == [[], []]
