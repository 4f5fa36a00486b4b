"""The GEMV kernel of `gguf.matmul` compiles for every quantisation type and target, and ptxas has no complaint."""

import functools
import itertools

import jax
import pytest

from jaxattn import gguf
from jaxattn._backends.cuda.runtime import nvrtc
from tests.compile.test_attention_sm90 import PORTABLE_TARGETS, assert_compiles_cleanly
from tests.support import shaped
from tests.support.quants import BLOCKS, QTYPES

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]


def assert_matmuls_compile(qtype, shape, dtype, target, **options):
    weights, size, _ = BLOCKS[qtype]
    data = shaped(shape[0], shape[1] // weights * size, dtype="uint8")
    w = jax.eval_shape(functools.partial(gguf.QuantizedMatrix.from_bytes, qtype=qtype), data)

    def matmuls(x, w):
        return [gguf.matmul(rows, w, implementation="cuda", **options) for rows in (x, x[0])]

    assert_compiles_cleanly(matmuls, (shaped(8, shape[1], dtype=dtype), w), target)


@pytest.mark.parametrize("qtype", QTYPES)
def test_each_type(qtype):
    assert_matmuls_compile(qtype, (28672, 8192), "bfloat16", "sm_90")


@pytest.mark.parametrize(
    ("target", "qtype", "dtype"),
    list(zip(PORTABLE_TARGETS, QTYPES[4:], itertools.cycle(["bfloat16", "float32", "float16"]))),
)
def test_each_target(target, qtype, dtype):
    assert_matmuls_compile(qtype, (1024, 4096), dtype, target, precision="highest")
