"""Gets a kernel's cubin: from memory, from the disk cache or from NVRTC."""

import concurrent.futures
import functools
import hashlib
import json
import threading
from collections.abc import Sequence

from absl import logging

from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.runtime import cache, nvrtc, sources
from jaxattn._plan import Kernel, bundle

_locks: dict[tuple[Kernel, int], threading.Lock] = {}


def images_for(kernels: Sequence[Kernel], gpu: Gpu) -> dict[Kernel, bytes]:
    """Returns each kernel's image in a plan: its cubin, or a bundle of cubins if `gpu` stands for unlike ones."""
    by_arch = [images(kernels, arch) for arch in gpu.compiled_archs]
    return {kernel: bundle([cubins[kernel] for cubins in by_arch]) for kernel in kernels}


def images(kernels: Sequence[Kernel], arch: int) -> dict[Kernel, bytes]:
    """Returns the cubins of a plan's kernels. Those that are not cached are compiled in parallel."""

    def image(kernel: Kernel) -> bytes:
        with _locks.setdefault((kernel, arch), threading.Lock()):  # Only one thread compiles each kernel.
            return _cached_cubin(kernel, arch)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return dict(zip(kernels, pool.map(image, kernels), strict=True))


def compile_kernel(kernel: Kernel, arch: int) -> nvrtc.Compiled:
    """Compiles a kernel without the caches, so that the result has the compiler's log."""
    return nvrtc.compile_program(*sources.translation_unit(kernel), nvrtc.flags(arch))


def cache_key(kernel: Kernel, arch: int) -> str:
    ingredients = [*sources.translation_unit(kernel), nvrtc.flags(arch), nvrtc.version()]
    return hashlib.sha256(json.dumps(ingredients).encode()).hexdigest()


@functools.cache
def _cached_cubin(kernel: Kernel, arch: int) -> bytes:
    key = cache_key(kernel, arch)
    if (cubin := cache.read(key)) is not None:
        return cubin
    compiled = compile_kernel(kernel, arch)
    logging.vlog(1, "jaxattn compiled %s for sm_%d:\n%s", kernel.name, arch, compiled.log)
    cache.write(key, compiled.cubin)
    return compiled.cubin
