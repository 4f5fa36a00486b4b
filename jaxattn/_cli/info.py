"""Show versions, devices, and the implementations that can run here.

For one that cannot, say why.
"""

import argparse
import textwrap

import jax

from jaxattn._backends.cuda.runtime import cache, handler, nvrtc
from jaxattn._cli import console, machine

_TCGEN05_ARCHS = range(100, 120)  # Blackwell's data-centre GPUs. From sm_120 on, its GPUs have only mma.sync.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, because `info` takes no arguments."""


def run(args: argparse.Namespace) -> int:
    target = machine.target()
    gpu = f"planned as {target.name}, {target.gpu.sm_count} SMs" if target.gpu else ""
    kernels = "the Hopper kernels, then the portable ones" if machine.has_hopper_kernels(target) else None
    meanings = {"cuda": kernels or "the portable kernels", "cuda_sm80": "the portable kernels", "xla": "jax.numpy"}
    meanings |= {"metal": "the simdgroup_matrix kernels", "metal_scalar": "their scalar variant"}
    sections: dict[str, list[tuple[str, ...]]] = {
        "Versions": list(machine.versions().items()),
        "Devices": [(str(device), device.device_kind, gpu) for device in jax.local_devices()],
        "CUDA kernels": [
            ("handler", handler.fault() or "loaded"),
            ("compiler", nvrtc.fault() or "loaded"),
            ("cache", str(cache.directory())),
        ],
        "Implementations": [
            (name, f"unavailable: {obstacle}" if obstacle else f"available: {meanings[name]}")
            for name, obstacle in machine.obstacles(target).items()
        ],
    }
    for title, rows in sections.items():
        print(f"{title}\n{textwrap.indent(console.table(rows), '  ')}")
    if target.gpu and any(arch in _TCGEN05_ARCHS for arch in target.gpu.compiled_archs):
        print("The kernels cannot use this GPU's newest tensor-core instructions.")
        print("For plain calls, jax.nn.dot_product_attention with implementation='cudnn' is probably much faster.")
    return 0
