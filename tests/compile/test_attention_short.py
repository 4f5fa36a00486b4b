"""The kernels for many short sequences, and those that read a packed bias, compile with no spills or warnings."""

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import assert_compiles_cleanly, kernels_of
from tests.support import shaped

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]


@pytest.mark.parametrize(
    ("target", "shape", "dtype", "has_mask", "source"),
    [
        pytest.param("sm_90", (2048, 49, 6, 32), "bfloat16", False, "sm80_short/backward.cu", id="swin"),
        pytest.param("sm_86", (2048, 49, 6, 32), "float32", False, "sm80_short/backward.cu", id="swin-float32"),
        pytest.param("sm_90", (384, 384, 4, 32), "bfloat16", True, "sm90/backward_fused.cu", id="triangle"),
        pytest.param("sm_90", (48, 384, 16, 48), "float32", False, "sm80/backward_dq.cu", id="diffusion"),
    ],
)
def test_a_learned_bias(target, shape, dtype, has_mask, source):
    def loss(query, key, value, bias, mask):
        out = jaxattn.dot_product_attention(query, key, value, bias, mask, implementation="cuda")
        return out.astype(jnp.float32).sum()

    batch, length, heads, _ = shape
    mask = shaped(batch, 1, 1, length, dtype=bool) if has_mask else None
    args = (*[shaped(*shape, dtype=dtype)] * 3, shaped(1, heads, length, length, dtype=dtype), mask)
    train = jax.grad(loss, (0, 1, 2, 3))
    sources = {kernel.source.removeprefix("attention/") for kernel in kernels_of(train, args, target)}
    assert {source, "prepass/pack_bias.cu"} <= sources and "score_gradient.cu" not in sources
    assert_compiles_cleanly(train, args, target)
