"""A pytest plugin whose option `--gpu-arch` runs another architecture's kernels on the local GPU.

Calls get that architecture's kernels, tiles and limit on shared memory. Each kernel is compiled to that architecture's
PTX, which the driver translates for the GPU at hand.
"""

import concurrent.futures
import dataclasses
import functools
from unittest import mock

import pytest

from jaxattn._backends.cuda.runtime import compiler, device, nvrtc, sources


def pytest_addoption(parser):
    parser.addoption("--gpu-arch", metavar="sm_86", help="run this architecture's kernels and tiles on the local GPU")


@pytest.fixture(scope="session", autouse=True)
def _other_gpu(pytestconfig):
    if (name := pytestconfig.getoption("gpu_arch")) is None:
        yield
        return
    other, own = device.named_gpu(name), device.present_gpu()
    if other is None or own is None or other.arch == 90 or other.shared_bytes > own.shared_bytes:
        reason = "must name an architecture other than sm_90, and needs a GPU with at least as much shared memory"
        pytest.exit(
            f"--gpu-arch {reason}, but is {name!r} on {own or 'a machine with no GPU'}.", pytest.ExitCode.USAGE_ERROR
        )
    other = dataclasses.replace(other, sm_count=min(other.sm_count, own.sm_count))

    def images(kernels, arch):
        # A driver translates only PTX that is no newer than its GPU.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return dict(zip(kernels, pool.map(functools.partial(_ptx, min(arch, own.arch)), kernels), strict=True))

    with mock.patch.object(device, "local_gpus", lambda: [other]), mock.patch.object(compiler, "images", images):
        yield


@functools.cache
def _ptx(arch, kernel):
    flags = [f"-arch=compute_{arch}" if flag.startswith("-arch=") else flag for flag in nvrtc.flags(arch)]
    return nvrtc.compile_program(*sources.translation_unit(kernel), flags).ptx
