"""Devices, and the fixtures that run one test on every implementation."""

import os
import tempfile
from unittest import mock

# Several workers share one GPU, and tuning each of the tests' small products would take longer than running them.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
# The oracle's products are small too, and NumPy's idle threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
pytest.register_assert_rewrite("tests.support.compare", "tests.support")

from jaxattn._backends.xla import tile_sizes  # noqa: E402
from tests import support  # noqa: E402
from tests.stress import near_misses  # noqa: E402

pytest_plugins = ["tests.support.selection", "tests.support.other_gpus"]

# Even without a database, hypothesis would keep a cache in the working directory.
_hypothesis_home = tempfile.TemporaryDirectory()
hypothesis.configuration.set_hypothesis_home_dir(_hypothesis_home.name)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    group = parser.getgroup("stress", "the length of the tests in tests/stress")
    group.addoption("--calls", type=int, default=64, help="how many random calls to check")
    group.addoption("--first-call", type=int, default=0, help="the seed of the first")
    group.addoption("--repeats", type=int, default=3, help="how many times each kernel must repeat its results")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "metal: the implementation fixture includes Metal, which must have a kernel")
    config.addinivalue_line("markers", "no_metal_kernel: takes a test or a parameter out of a module marked metal")
    config.addinivalue_line("markers", "xdist_group(name): these tests share a worker")
    config.pluginmanager.register(near_misses)
    config.add_cleanup(_hypothesis_home.cleanup)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def is_on_metal(item):
        return getattr(getattr(item, "callspec", None), "params", {}).get("implementation") == "metal"

    def is_in_suite(item):
        return item.get_closest_marker("metal") and not item.get_closest_marker("no_metal_kernel")

    nodes = {node for item in items for node in item.listchain()}
    items[:] = [item for item in items if not is_on_metal(item) or is_in_suite(item)]
    # `-k` matches the names of markers, so `-k metal` would select a marked test on every other implementation too.
    for node in nodes:
        node.own_markers[:] = [mark for mark in node.own_markers if mark.name not in ("metal", "no_metal_kernel")]
    for item in filter(is_on_metal, items):
        item.add_marker("metal")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not support.has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def _release_executables():
    """Each CPU executable holds memory mappings, and a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session", autouse=True)
def _small_tiles():
    """Gives the CPU an accelerator's smaller tiles, so that a few hundred tokens reach the loops of `jax.numpy`.

    tests/backends/test_xla_tiles.py has the CPU's own.
    """
    with mock.patch.object(tile_sizes, "_CPUS", ()):
        yield


@pytest.fixture(params=["xla", "cuda", "cuda_sm80", "metal"])
def implementation(request):
    """Each implementation's name. Without a GPU, calls that name a kernel run in the simulator.

    Only tests with the marker `metal` get "metal".
    """
    with support.running(request.param):
        yield request.param


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, implementation):
    """Each dtype, or for a simulated kernel only bfloat16."""
    if not support.runs_in(implementation, request.param):
        pytest.skip("simulated in bfloat16 only")
    return request.param


@pytest.fixture
def finest(implementation):
    """One dtype, which reaches the implementation's own kernels."""
    return support.finest_dtype(implementation)


@pytest.fixture
def attend(implementation):
    """`dot_product_attention` on each implementation."""
    return support.bind(implementation)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
