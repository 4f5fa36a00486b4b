"""Runs the Python in README.md and in the pages under docs/.

The blocks fenced as `python` on a page run in order, in one fresh namespace, in an empty directory, on the default
device. A block with `>>>` prompts is a doctest, and its output is compared. Keep shapes small: a page has about three
seconds. A block that cannot run here (a signature, a model file, a named kernel) is fenced as `py`, which looks alike.
"""

import doctest
import re
import textwrap

import jax
import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x.read_text(encoding="utf-8"))], ids=lambda x: x.name)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?![a-z]+:)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]
