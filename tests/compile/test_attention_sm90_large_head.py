"""Hopper's wide kernels compile without a complaint from ptxas."""

import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import complaints, kernels_of, shaped, training

pytestmark = pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")


def wide_kernels(*arguments, **sizes):
    return {kernel for kernel in kernels_of(*training("cuda", *arguments, **sizes), "sm_90") if "wide" in kernel.name}


@pytest.mark.parametrize(
    ("widths", "dtype", "options"),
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
def test_attention(widths, dtype, options):
    found = {kernel.name: complaints(kernel, "sm_90") for kernel in wide_kernels(widths, dtype, options)}
    assert len(found) == 3
    assert not any(found.values()), found


def test_a_new_length_or_batch_compiles_no_new_kernel():
    assert wide_kernels((512, 512), batch=1, length=77) == wide_kernels((512, 512), batch=3, length=32768)


@pytest.mark.parametrize(("page_size", "dtype"), [(None, "bfloat16"), (16, "bfloat16"), (1, "float16")])
def test_latent_decode(page_size, dtype):
    def decode(*arrays):
        return jaxattn.mla_decode(*arrays[:5], scale=0.1, page_table=arrays[5] if page_size else None)

    tokens = (8, 4096) if page_size is None else (32768 // page_size, page_size)
    arrays = [shaped(*axes, width, dtype=dtype) for axes in ((8, 1, 128), tokens) for width in (512, 64)]
    integers = [shaped(8, dtype="int32"), shaped(8, 4096 // (page_size or 1), dtype="int32")]
    (kernel,) = (kernel for kernel in kernels_of(decode, arrays + integers, "sm_90") if "wide" in kernel.name)
    assert not complaints(kernel, "sm_90")
