"""The kernels of `mla_attention` and `sparse_mla_attention` compile without a GPU, and ptxas has no complaint."""

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import assert_compiles_cleanly, kernels_of
from tests.support import shaped

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]


def sparse(
    implementation, heads=128, head_dims=(512, 64, None), dtype="bfloat16", precision=None, length=1024, topk=256
):
    """Returns a function that takes the gradient of sparse attention, and its arguments."""

    def loss(operands, indices):
        options = {"scale": 0.07, "precision": precision, "implementation": implementation}
        return jaxattn.sparse_mla_attention(*operands, indices, **options).astype(jnp.float32).sum()

    sizes = [(heads, head_dims[0]), (heads, head_dims[1]), *((1, head_dim) for head_dim in head_dims)]
    operands = [size[1] and shaped(2, length, *size, dtype=dtype) for size in sizes]
    return jax.grad(loss), (operands, shaped(2, length, 1, topk, dtype="int32"))


@pytest.mark.parametrize(("head_dim", "dtype"), [(512, "bfloat16"), (384, "float16")])
def test_sparse_on_hopper(head_dim, dtype):
    assert_compiles_cleanly(*sparse("cuda", head_dims=(head_dim, 64, None), dtype=dtype), "sm_90")


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("sm_80", {}),
        ("sm_120", {"heads": 16, "dtype": "float16", "head_dims": (128, 64, 128)}),
        ("sm_90", {"dtype": "float32"}),
        ("sm_86", {"dtype": "float32", "precision": "highest", "head_dims": (72, 8, 40)}),
    ],
    ids=str,
)
def test_sparse_portable(target, options):
    assert_compiles_cleanly(*sparse("cuda_sm80", **options), target)


@pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"])
def test_a_new_length_or_topk_compiles_no_new_kernel(implementation):
    first, second = (kernels_of(*sparse(implementation, length=n, topk=n // 3), "sm_90") for n in (77, 8192))
    assert first == second


def dense(head_dims=(128, 64, 128), rotary_heads=1):
    def loss(operands):
        return jaxattn.mla_attention(*operands, scale=0.07, implementation="cuda").astype(jnp.float32).sum()

    head_dim, rotary_dim, value_dim = head_dims
    sizes = [(16, head_dim), (16, rotary_dim), (16, head_dim), (rotary_heads, rotary_dim), (16, value_dim)]
    return jax.grad(loss), ([shaped(2, 1024, *size) for size in sizes],)


@pytest.mark.parametrize(("head_dims", "rotary_heads"), [((128, 64, 128), 1), ((64, 32, 64), 16)])
def test_rotary_columns_apart_on_hopper(head_dims, rotary_heads):
    assert_compiles_cleanly(*dense(head_dims, rotary_heads), "sm_90")
