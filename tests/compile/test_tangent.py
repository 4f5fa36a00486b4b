"""The tangent kernels compile without a GPU, and ptxas has no complaint."""

import jax
import pytest

from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import complaints, kernels_of, training

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]

CASES = [
    ("cuda", "sm_90", (72, 72), "bfloat16", ()),
    ("cuda", "sm_90", (128, 128), "float16", ("causal", "segments")),
    ("cuda", "sm_90", (64, 64), "bfloat16", ("float32 bias", "mask")),
    ("cuda", "sm_90", (256, 256), "bfloat16", ("window", "cap", "sinks")),
    ("cuda_sm80", "sm_80", (72, 72), "bfloat16", ()),
    ("cuda_sm80", "sm_86", (128, 128), "float16", ("causal", "alibi", "lengths")),
    ("cuda_sm80", "sm_120", (64, 64), "float32", ("causal",)),
    ("cuda_sm80", "sm_89", (512, 512), "bfloat16", ("causal",)),
]


def tangent_kernels(implementation, target, head_dims, dtype, options):
    gradient, (*floats, rest) = training(implementation, head_dims, dtype, options)

    def moved(*floats, rest):
        return jax.jvp(lambda *xs: gradient.__wrapped__(*xs, rest), floats, floats)

    found = kernels_of(lambda floats, rest: moved(*floats, rest=rest), (floats, rest), target)
    return [kernel for kernel in found if kernel.name.endswith("tangent")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_tangent(case):
    found = {kernel.name: complaints(kernel, case[1]) for kernel in tangent_kernels(*case)}
    assert found
    assert not any(found.values()), found
