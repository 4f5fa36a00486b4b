"""Kernels of a few lines, for testing the simulator and the launcher themselves."""

import pathlib
import struct

import jax
import numpy as np

from jaxattn._backends.common.target import Gpu
from jaxattn._plan import Kernel, Launch, Params, Plan, Pointer, TensorMap, Zero
from tests.simulator import build, runtime

GPU = Gpu(90, sm_count=3)
WORDS = 256
"""The size of `in` and of `out`. The tensor map views `in` as 8 rows of 128 bytes, and its box is all of it."""
KERNEL = Kernel("probe.cu", "probe", "", "")
MAP = TensorMap("in", 4, sizes=(32, 8, 1, 1), strides_bytes=(128, 1024, 1024), box=(32, 8, 1, 1))

_SOURCE = """
#include "ptx/sm80.cuh"
#include "ptx/sm90.cuh"
#include "ptx/wgmma.cuh"

struct Params {
  TensorMap map;
  u32 *in, *out, *counter;
  int flag;
};

KERNEL(384, 1) probe(PARAMS(Params) p) {
  const int thread = thread_index(), lane = lane_index();
  const u32 data = shared_base();
  const Barrier barrier{data + 4096};
  auto init = [&](int arrivals) {
    if (thread == 0) barrier.init(arrivals);
    sync_block();
  };
  auto wait = [&](u32 parity) {
    while (!barrier.try_wait(parity)) {}
  };
  BODY
}
"""


def library(body: str) -> pathlib.Path:
    return build.kernel_library(_SOURCE.replace("BODY", body), {})


def plan(*, flag: int = 0, tensor_map: TensorMap = MAP, **grid: int) -> Plan:
    """A plan that clears `counter` and then launches the kernel, by default as one CTA of two warps."""
    pointers = {128: Pointer("in"), 136: Pointer("out"), 144: Pointer("counter")}
    params = Params(struct.pack("<152xi36x", flag), pointers, {0: tensor_map})
    launch = Launch(KERNEL, params, **{"blocks": 1, "threads": 64, "shared_bytes": 4104, **grid})
    words, word = jax.ShapeDtypeStruct((WORDS,), np.uint32), jax.ShapeDtypeStruct((1,), np.uint32)
    return Plan("probe", {"in": words}, {"out": words, "counter": word}, [Zero("counter"), launch])


def encoded(body: str, **options) -> bytes:
    return plan(**options).encode({KERNEL: runtime.image(library(body), GPU)})


def buffers(words: np.ndarray | None = None) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Inputs and outputs for a plan. By default `in` counts up from zero."""
    words = np.arange(WORDS, dtype=np.uint32) if words is None else words
    return [words], [np.zeros(WORDS, np.uint32), np.zeros(1, np.uint32)]


def run(body: str, words: np.ndarray | None = None, *, seed: int = 0, **options) -> tuple[str, np.ndarray]:
    """The error, which is empty if there is none, and `out`."""
    inputs, outputs = buffers(words)
    outcome = runtime.Launcher().run(encoded(body, **options), runtime.Context(GPU), inputs, outputs, seed=seed)
    return outcome.error, outputs[0]
