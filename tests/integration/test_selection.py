"""The default run and the slow one hold every test between them."""

import collections
import subprocess
import sys

import pytest

from tests.support import ROOT


def collected(*arguments):
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-p", "no:cacheprovider", *arguments]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    return [line for line in lines if line.startswith("tests/") and "::" in line]


@pytest.mark.slow
def test_no_test_is_lost_or_run_twice():
    default, slow, everything = collected(), collected("--slow"), collected("--all")
    assert 0 < len(default) < len(everything)
    assert collections.Counter(default + slow) == collections.Counter(everything)

    path = "tests/ops/attention/test_dense.py"
    in_file = [name for name in everything if name.startswith(path)]
    assert collected(path) == in_file
    assert sum(name.startswith(f"{path}::test_lengths[") for name in default) == 1
