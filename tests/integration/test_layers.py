"""Imports and includes run downward, back ends stay apart, and the package imports quietly."""

import ast
import pathlib
import re
import subprocess
import sys

import pytest

import jaxattn
from tests.support import ROOT

PACKAGE = pathlib.Path(jaxattn.__file__).parent
# A module may import from its own layer and from those after it.
LAYERS = ["__main__", "_cli", "__init__", "flax", "equinox", "gguf", "_ops", "_transforms", "_backends", "_mods"]
LAYERS += ["_plan", "_problems", "_quants", "_ffi"]


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_run_downward():
    inner = [(path, name.split(".")) for path, name in imports() if name.split(".")[0] == "jaxattn"]
    assert inner
    for path, parts in inner:
        importer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imported = parts[1] if len(parts) > 1 and parts[1] in LAYERS else "__init__"
        assert LAYERS.index(importer) <= LAYERS.index(imported), f"{path} imports {'.'.join(parts)}"


def backend_imports():
    """Each import from `_backends`: the importer's path within the package, and the first name after `_backends`."""
    for path, name in imports():
        if name.startswith("jaxattn._backends."):
            yield path.relative_to(PACKAGE).parts, name.split(".")[2]


def test_back_ends_share_only_through_common():
    found = {(path[1], name) for path, name in backend_imports() if path[0] == "_backends" and len(path) > 2}
    assert {importer for importer, _ in found} == {"common", "cuda", "metal", "xla"}
    assert not [(importer, name) for importer, name in found if name not in (importer, "common")]


def test_upper_layers_know_back_ends_only_through_the_registry():
    """The command line is exempt: it reports on each back end's installation."""
    found = {name for path, name in backend_imports() if path[0] not in ("_backends", "_cli")}
    assert found == {"registry", "platforms", "common"}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("kernels_cuda/ptx", {"ptx"}),
        ("kernels_cuda/common", {"ptx", "common"}),
        ("kernels_cuda/arch", {"ptx", "common", "arch", "constants.cuh"}),
        ("kernels_metal/arch", {"common", "arch"}),
    ],
)
def test_tile_and_mma_layers_know_nothing_of_attention(folder, allowed):
    text = "".join(path.read_text(encoding="utf-8") for path in (ROOT / folder).rglob("*.*"))
    assert {path.split("/")[0] for path in re.findall(r'#include "(.+)"', text)} <= allowed
    assert not re.findall(r"\b(?:HAS_[A-Z_]+|HEAD_DIM|VALUE_DIM|BLOCK_Q|BLOCK_KV)\b", text)


def test_only_public_jax_and_no_tests_are_imported():
    assert not [(path, name) for path, name in imports() if name.startswith(("jax._src", "tests"))]


def test_import_is_quiet_and_starts_no_back_end():
    # The number of CPU devices can be set only before a back end has started.
    program = "import jax, jaxattn; jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
