"""Ways to time a compiled program. Each gives seconds per call."""

import time
from collections.abc import Sequence
from typing import Any

import jax

from jaxattn._backends.metal.runtime import handler as metal

_CALLS = 6
_REST_SECONDS = 0.05
_BURST_SECONDS = 0.05
_WARM_UP_SECONDS, _SUSTAINED_SECONDS = 0.5, 1.0


def kernel_times(program: Any, args: Sequence[Any]) -> list[float]:
    """Returns, for each of a few calls in a row, the sum of its kernels' times on an NVIDIA GPU.

    CUPTI stays attached and slows all later launches, so any wall clock must be read before this is first used.
    """
    from jax.experimental.mosaic.gpu import profiler  # It takes seconds to import.

    time.sleep(_REST_SECONDS)  # The pause keeps a program from inheriting the power state of the one before.
    _, milliseconds = profiler.Cupti(finalize=False).measure(program, iterations=_CALLS)(*args)
    if not milliseconds:
        raise RuntimeError("CUPTI saw no kernel; is another profiler attached?")
    return [ms / 1e3 for ms in milliseconds]


def metal_times(program: Any, args: Sequence[Any]) -> list[float]:
    """Returns, for each of a few calls, the sum of its command buffers' times by the clock of a Mac's GPU."""
    times = []
    for _ in range(_CALLS):
        before = metal.totals()[1]
        jax.block_until_ready(program(*args))
        times.append((metal.totals()[1] - before) / 1e9)
    if not all(times):
        raise RuntimeError("Metal gave no GPU timestamps for a call")
    return times


def wall_times(program: Any, args: Sequence[Any]) -> list[float]:
    """Returns the wall-clock times of a few single calls, or of fewer if they are slow."""
    times = [_burst(program, args, 1)]
    while len(times) < _CALLS and sum(times) < 10 * _BURST_SECONDS:
        times.append(_burst(program, args, 1))
    return times


def sustained_time(program: Any, args: Sequence[Any]) -> float:
    """Returns a call's wall-clock time under continuous load, after time for the device to reach its power limit."""
    calls = 1
    while _burst(program, args, calls) < _BURST_SECONDS:
        calls *= 2

    def run_for(seconds: float) -> float:
        bursts = [_burst(program, args, calls)]
        while sum(bursts) < seconds:
            bursts.append(_burst(program, args, calls))
        return sum(bursts) / (len(bursts) * calls)

    run_for(_WARM_UP_SECONDS)
    return run_for(_SUSTAINED_SECONDS)


def _burst(program: Any, args: Sequence[Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        results = program(*args)
    jax.block_until_ready(results)
    return time.perf_counter() - start
