"""Imports run downward, and the package imports quietly."""

import ast
import pathlib
import subprocess
import sys

import jaxattn

PACKAGE = pathlib.Path(jaxattn.__file__).parent
# A module may import from its own layer and from those after it.
LAYERS = ["__main__", "_cli", "flax", "equinox", "__init__", "gguf", "_ops", "_transforms", "_backends", "_mods"]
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


def test_only_public_jax_and_no_tests_are_imported():
    assert not [(path, name) for path, name in imports() if name.startswith(("jax._src", "tests"))]


def test_import_is_quiet_and_starts_no_back_end():
    # The number of CPU devices can be set only before a back end has started.
    program = "import jax, jaxattn; jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
