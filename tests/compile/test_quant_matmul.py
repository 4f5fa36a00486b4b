"""The kernels of `gguf.matmul` compile for every quantisation type and target, and ptxas has no complaint."""

import functools
import itertools

import jax
import pytest

from jaxattn import gguf
from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import PORTABLE_TARGETS, assert_compiles_cleanly, complaints, kernels_of
from tests.support import shaped
from tests.support.quants import BLOCKS, QTYPES

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]


def assert_matmuls_compile(qtype, shape, row_counts, dtype, target, **options):
    """A `shape` of three axes is a stack of experts."""
    weights, size, _ = BLOCKS[qtype]
    data = shaped(*shape[:-1], shape[-1] // weights * size, dtype="uint8")
    w = jax.eval_shape(functools.partial(gguf.QuantizedMatrix.from_bytes, qtype=qtype), data)

    def matmul(x, w, ids):
        return gguf.matmul(x, w, experts=ids if w.ndim == 3 else None, implementation="cuda", **options)

    for rows in row_counts:
        assert_compiles_cleanly(matmul, (shaped(rows, shape[-1], dtype=dtype), w, shaped(rows, dtype="int32")), target)


@pytest.mark.parametrize(("qtype", "rows"), list(zip(QTYPES, itertools.cycle([16, 64, 128, 32, 512]))))
def test_each_type(qtype, rows):
    assert_matmuls_compile(qtype, (28672, 8192), (1, 8, rows), "bfloat16", "sm_90")


@pytest.mark.parametrize(
    ("target", "qtype", "dtype"),
    list(zip(PORTABLE_TARGETS, QTYPES[7:], itertools.cycle(["bfloat16", "float32", "float16"]))),
)
def test_each_target(target, qtype, dtype):
    assert_matmuls_compile(qtype, (1024, 4096), (1, 8, 32), dtype, target, precision="highest")


@pytest.mark.parametrize(
    ("target", "qtype", "shape", "rows", "dtype"),
    [
        ("sm_90", "Q6_K", (28672, 8192), 512, "float16"),
        ("sm_90", "Q5_K", (28672, 8192), 512, "float32"),
        ("sm_90", "Q4_K", (128, 768, 2048), 4096, "bfloat16"),
        ("sm_90", "Q4_K", (128, 768, 2048), 1024, "bfloat16"),
        ("sm_90", "MXFP4", (32, 2880, 2880), 16384, "bfloat16"),
        ("sm_80", "Q6_K", (28672, 8192), 64, "bfloat16"),
        ("sm_89", "Q4_K", (128, 768, 2048), 4096, "float16"),
    ],
)
def test_the_gemms_that_need_most_registers(target, qtype, shape, rows, dtype):
    assert_matmuls_compile(qtype, shape, (rows,), dtype, target)


def test_the_tallest_portable_tile_spills_only_a_few_words():
    """They are the schedule's state, which the main loop hardly touches."""
    w = gguf.QuantizedMatrix(shaped(28672, 2304, dtype="uint16"), "Q4_K", 8192)
    (kernel,) = kernels_of(gguf.matmul, (shaped(512, 8192), w), "sm_80")
    assert "X_ROWS = 128" in kernel.prelude
    for complaint in complaints(kernel, "sm_80"):
        assert int(complaint.removesuffix(" bytes in local memory")) <= 64
