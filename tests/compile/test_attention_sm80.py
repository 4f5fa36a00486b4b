"""The portable kernels compile for every target, without a GPU, and ptxas has no complaint."""

import pytest

from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import assert_compiles_cleanly, kernels_of, training

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]

TARGETS = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]

# Shared memory decides the tiles: sm_80 has 163 KB, sm_90 and sm_100 have 227, and the others 99.
CASES = [
    *((target, (128, 128), "bfloat16", ("causal",)) for target in TARGETS),
    ("sm_80", (64, 64), "float16", ()),
    ("sm_80", (192, 128), "float16", ("window",)),
    ("sm_86", (256, 256), "bfloat16", ("causal",)),
    ("sm_90", (128, 128), "float32", ("causal",)),
    ("sm_120", (256, 256), "float32", ()),
    ("sm_89", (72, 40), "float32", ("causal", "highest")),
    ("sm_80", (128, 128), "bfloat16", ("causal", "segments")),
    ("sm_80", (256, 256), "bfloat16", ("window", "cap")),
    ("sm_86", (128, 128), "float16", ("documents", "alibi", "dropout")),
    ("sm_89", (32, 32), "bfloat16", ("bias", "mask")),
    ("sm_100", (64, 64), "bfloat16", ("window", "sinks", "lengths", "segments")),
    ("sm_120", (64, 64), "float32", ("mask", "lengths", "cap")),
    ("sm_80", (512, 512), "bfloat16", ("causal",)),
    ("sm_86", (576, 512), "float16", ("window", "lengths", "cap")),
    ("sm_89", (512, 512), "float32", ("causal",)),
    ("sm_120", (512, 512), "bfloat16", ("bias", "segments")),
    ("sm_100", (320, 264), "float32", ("highest",)),
]


@pytest.mark.parametrize(("target", "head_dims", "dtype", "options"), CASES, ids=str)
def test_flash(target, head_dims, dtype, options):
    assert_compiles_cleanly(*training("cuda_sm80", head_dims, dtype, options), target)


def test_queries_of_64_gib_take_the_kernel_with_64_bit_indices():
    def sources(batch):
        return {kernel.source for kernel in kernels_of(*training("cuda_sm80", (128, 128), batch=batch), "sm_90")}

    assert "attention/sm80/backward_dkv.cu" in sources(2**15 - 1) - sources(2**15)
