"""A pytest plugin that fails the run if too many of an implementation's random calls are near misses.

It reads the tests' reports, which xdist passes from its workers to the main process, so it sees every call.
"""

import collections
import math

import pytest

CALLS_OF_A_KIND = 4
"""This many seeds in a row share their dtype and options, and so tend to miss together."""

_PROPERTY = "near_miss"
_KERNEL_RATE, _XLA_RATE = 0.012, 0.055  # The measured shares of near misses; see docs/internals/testing.md.
# The count's variance is this many times that of independent calls, because calls of a kind miss together.
_DISPERSION = 2.5


def record(item, implementation, is_near_miss):
    """Counts the call that this test made."""
    item.user_properties.append((_PROPERTY, (implementation, is_near_miss)))


def cap(implementation, calls):
    """The most near misses allowed: four standard deviations above the usual count, and at least one whole kind."""
    usual = calls * (_XLA_RATE if implementation == "xla" else _KERNEL_RATE)
    return max(math.ceil(usual + 4 * math.sqrt(_DISPERSION * usual)), CALLS_OF_A_KIND)


class _Tally:
    def __init__(self):
        self._calls, self._misses = collections.Counter(), collections.Counter()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and (recorded := dict(report.user_properties).get(_PROPERTY)):
            implementation, is_near_miss = recorded
            self._calls[implementation] += 1
            self._misses[implementation] += is_near_miss

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and any(map(self._is_over, self._calls)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for name, calls in sorted(self._calls.items()):
            line = f"near misses of {name}: {self._misses[name]} in {calls} calls, and the cap is {cap(name, calls)}"
            terminalreporter.write_line("FAILED " * self._is_over(name) + line, red=self._is_over(name))

    def _is_over(self, name):
        return self._misses[name] > cap(name, self._calls[name])


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # A worker of xdist sees only its own share.
        config.pluginmanager.register(_Tally())
