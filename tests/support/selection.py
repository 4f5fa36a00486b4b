"""A pytest plugin that divides the tests into the default run and the slow ones.

Most of the time goes into building kernels, one for each case of a test. So the default run has one case of each test
that takes the `implementation` fixture or is marked `sampled`, nothing that is marked `slow`, and all other tests.
"""

import collections
import zlib

import pytest

from tests import support


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run only the tests that the default run leaves out")
    parser.addoption("--all", action="store_true", help="run every test, as naming files or giving -k also does")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of the default run")
    config.addinivalue_line("markers", "sampled: the default run has only one of each test's cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    options = config.option
    if options.all or (not options.slow and (options.file_or_dir or options.keyword)):
        return
    default = _default_run(items)
    config.hook.pytest_deselected(items=[item for item in items if (item in default) == options.slow])
    items[:] = [item for item in items if (item in default) != options.slow]


def _default_run(items):
    chosen, cases = set(), collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            continue
        if not item.get_closest_marker("sampled") and "implementation" not in item.fixturenames:
            chosen.add(item)
        elif not _is_skipped_here(item):
            cases[item.parent, item.originalname].append(item)
    # A checksum spreads the choice over implementations and shapes, and is the same in every process.
    return chosen | {min(group, key=lambda item: zlib.crc32(item.nodeid.encode())) for group in cases.values()}


def _is_skipped_here(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    lacks_gpu = item.get_closest_marker("gpu") and not support.has_gpu()
    return lacks_gpu or not support.runs_in(params.get("implementation", "xla"), params.get("dtype", "bfloat16"))
