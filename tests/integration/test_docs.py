"""Runs the Python in README.md and in the pages under docs/, and checks that the names and paths in them exist.

The blocks fenced as `python` on a page run in order, in one fresh namespace, in an empty directory, on the default
device. A block with `>>>` prompts is a doctest, and its output is compared. Keep shapes small: a page has about three
seconds. A block that cannot run here (a signature, a model file, a named kernel) is fenced as `py`, which looks alike.
"""

import doctest
import importlib
import inspect
import re
import textwrap

import jax
import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".cc", ".h", ".metal", ".md", ".yml", ".toml")
CHECKPOINT_NAMES = {"jaxattn_out", "jaxattn_lse", "jaxattn_weights"}


def page_id(page):
    return str(page.relative_to(ROOT))


def blocks(text):
    """Each block's code, and the number of lines before it."""
    found = re.finditer(r"^( *)```python\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL)
    return [(textwrap.dedent(match[2]), text.count("\n", 0, match.start(2))) for match in found]


def run(text, name):
    namespace = {"__name__": "__main__"}
    for code, before in blocks(text):
        if code.startswith(">>>"):
            example = doctest.DocTestParser().get_doctest(code, namespace, name, name, before)
            assert not doctest.DocTestRunner().run(example, clear_globs=False).failed
            namespace |= example.globs
        else:
            exec(compile("\n" * before + code, name, "exec"), namespace)


@pytest.mark.sampled
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x.read_text(encoding="utf-8"))], ids=page_id)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.set_mesh(None):  # Takes back any mesh that the page sets.
        run(page.read_text(encoding="utf-8"), str(page))


def test_a_wrong_page_fails():
    start = "```python\nx = 1\n```\n```py\nnot run\n```\n"
    run(start + "```python\n>>> x\n1\n```\n", "page")
    with pytest.raises(AssertionError):
        run(start + "```python\n>>> x\n2\n```\n", "page")
    with pytest.raises(ZeroDivisionError):
        run(start + "- Item\n  ```python\n  x / 0\n  ```\n", "page")


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?![a-z]+:)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


def public_names(module):
    """The dotted names that a module exports, with those of the modules that it exports."""
    for name in module.__all__:
        member = getattr(module, name)
        yield from public_names(member) if inspect.ismodule(member) else [f"{module.__name__}.{name}"]


def test_the_reference_has_every_public_name_once():
    modules = map(importlib.import_module, ("jaxattn", "jaxattn.flax", "jaxattn.equinox"))
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs" / "reference").glob("*.md"))
    listed = re.findall(r"^::: (\S+)$", text, re.MULTILINE)
    assert sorted(listed) == sorted(name for module in modules for name in public_names(module))


def missing_paths(text):
    """The source paths in a page's code that are neither in the repository's root nor in a folder that it names."""
    code = " ".join(re.findall(r"```.*?```|`[^`\n]*`", text, re.DOTALL))
    code = re.sub(r"^ +at \S+:\d+$|bench '.*?`", "", code, flags=re.MULTILINE)  # Backtraces and benchmark patterns.
    words = set(re.findall(r"(?<![^\s`])[\w.][\w./-]*(?=[\s`])", code))
    files = {word for word in words if word.endswith(SOURCE_SUFFIXES) and word not in SOURCE_SUFFIXES}
    paths = files | {word for word in words if word.endswith("/") or word.startswith(("scripts/", ".ci/"))}
    folders = [ROOT, *(ROOT / path for path in paths if (ROOT / path).is_dir())]
    return sorted(path for path in paths if not any((folder / path).exists() for folder in folders))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_source_paths_exist(page):
    assert not missing_paths(page.read_text(encoding="utf-8"))


def test_a_wrong_path_is_found():
    assert not missing_paths("`ffi/` has `plan.h`. Run `scripts/test tests/conftest.py`.")
    text = "`plan.h` is not in `ffi/gone/`.\n```\nscripts/gone tests/gone.py\n```\n"
    assert missing_paths(text) == ["ffi/gone/", "plan.h", "scripts/gone", "tests/gone.py"]


def test_kernel_names_exist():
    sources = ROOT / "kernels_cuda"
    kernels = {"_".join(("jaxattn", *x.relative_to(sources).with_suffix("").parts)) for x in sources.rglob("*.cu")}
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert not set(re.findall(r"\bjaxattn_\w*[a-z]\b", text)) - kernels - CHECKPOINT_NAMES
