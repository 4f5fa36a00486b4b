"""XLA's GPU compiler without a GPU. It needs only the CUDA plugin, which scripts/test-gpu-compiler installs."""

import contextlib
import importlib.util
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.runtime import compiler, device

# An H100, as far as XLA's compiler needs to know it.
H100 = """
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 80000000000 memory_bandwidth: 3350000000000
}
"""


@contextlib.contextmanager
def h100s(count):
    """Gives devices to compile for. None of our kernels is compiled, so the programs can be read but not run."""
    if jax.__version_info__ < (0, 11, 2) or not importlib.util.find_spec("jax_plugins"):
        pytest.skip("needs the CUDA plugin of jax 0.11.2 or later")
    jax.devices()  # Loads the plugin.
    jax.clear_caches()
    with (
        mock.patch.object(device, "current_target", lambda: Target("sm_90", Gpu(90, 132))),
        mock.patch.object(compiler, "images", lambda kernels, arch: dict.fromkeys(kernels, b"image")),
    ):
        yield topologies.get_topology_desc("", "cuda", target_config=H100, topology=f"1x1x{count}").devices
    jax.clear_caches()
