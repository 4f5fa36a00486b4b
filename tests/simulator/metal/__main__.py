"""`python -m tests.simulator.metal` builds the simulator, and fails where the tests would only skip it."""

import sys

from tests.simulator.metal import build

if reason := build.obstacle():
    sys.exit(reason)
print(build.runtime_library())
