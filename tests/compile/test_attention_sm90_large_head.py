"""Hopper's large-head kernels compile without a complaint from ptxas."""

import pytest

from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import complaints, kernels_of, training

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]


def large_head_kernels(*arguments, **sizes):
    kernels = kernels_of(*training("cuda", *arguments, **sizes), "sm_90")
    return {kernel for kernel in kernels if "sm90_large_head" in kernel.name}


@pytest.mark.parametrize(
    ("head_dims", "dtype", "options"),
    [
        ((512, 512), "bfloat16", ("causal",)),
        ((576, 512), "float16", ()),
        ((320, 264), "float16", ("window", "cap", "sinks")),
        ((512, 512), "bfloat16", ("causal", "segments", "lengths")),
        ((512, 512), "bfloat16", ("bias",)),
        ((512, 512), "bfloat16", ("causal", "dropout")),
        ((128, 512), "bfloat16", ("causal", "alibi")),
    ],
    ids=str,
)
def test_attention(head_dims, dtype, options):
    found = {kernel.name: complaints(kernel, "sm_90") for kernel in large_head_kernels(head_dims, dtype, options)}
    assert len(found) == 3
    assert not any(found.values()), found


def test_a_new_length_or_batch_compiles_no_new_kernel():
    assert large_head_kernels((512, 512), batch=1, length=77) == large_head_kernels((512, 512), batch=3, length=32768)
