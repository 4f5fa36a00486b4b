"""The cap on near misses passes the measured rates, and fails a run with many more."""

import os
import pathlib
import subprocess
import sys

import pytest

from tests.stress import near_misses

CALLS = """
import pytest
from tests.stress import near_misses

@pytest.mark.parametrize("seed", range(24))
def test_call(request, seed):
    near_misses.record(request.node, "cuda", seed < {misses})
    if seed < {misses}:
        pytest.xfail("a near miss")
"""


@pytest.mark.parametrize(
    ("misses", "status", "workers"), [(4, 0, 0), (5, 1, 0), (5, 1, 2)], ids=["at the cap", "over", "over with xdist"]
)
def test_too_many_near_misses_fail_the_run(tmp_path, misses, status, workers):
    if workers:
        pytest.importorskip("xdist")
    (tmp_path / "test_calls.py").write_text(CALLS.format(misses=misses))
    sharing = ["-p", "xdist.plugin", f"--numprocesses={workers}"] if workers else []
    variables = {"PYTHONPATH": str(pathlib.Path(__file__).parents[2]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", near_misses.__name__, *sharing]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == status
    assert f"\n{'FAILED ' * status}near misses of cuda: {misses} in 24 calls, and the cap is 4\n" in done.stdout


def test_this_run_has_the_cap(pytestconfig):
    assert pytestconfig.pluginmanager.is_registered(near_misses)


@pytest.mark.parametrize(
    ("implementation", "calls", "measured"),
    [("cuda", 1060, 11), ("cuda_sm80", 528, 9), ("metal", 152, 1), ("xla", 308, 17)],
)
def test_the_cap_is_well_above_the_measured_count_and_far_below_all(implementation, calls, measured):
    assert 2 * measured <= near_misses.cap(implementation, calls) <= 0.15 * calls
