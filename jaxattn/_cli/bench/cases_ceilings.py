"""The device's best GEMM rate and read bandwidth. The report derives each case's roofline floor from these."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._cli import machine
from jaxattn._cli.bench import clocks, programs
from jaxattn._cli.bench.cases import Case, Gauge
from jaxattn._cli.bench.report import READ_CEILING, gemm_ceiling
from jaxattn._cli.bench.workload import Operand


def _seconds(function: Callable[..., Any], *operands: Operand) -> float:
    device = jax.local_devices()[0]
    arrays = [programs.generator(x, device).compile()(np.int32(i), np.float32(1)) for i, x in enumerate(operands)]
    program = jax.jit(function).lower(*arrays).compile()
    jax.block_until_ready(program(*arrays))
    clock = clocks.kernel_times if machine.target().gpu else clocks.wall_times
    return statistics.median(clock(program, arrays))


def _gemm_rate(dtype: str, side: int) -> float:
    return 2 * side**3 / _seconds(jnp.matmul, *[Operand((side, side), dtype)] * 2) / 1e12


def _read_rate(rows: int) -> float:
    x = Operand((rows, 8192), "float32")
    return x.bytes / _seconds(lambda x: x.sum(1), x) / 1e9


def _gauges(dtypes: tuple[str, ...], side: int, rows: int) -> Iterator[Case]:
    for dtype in dtypes:
        yield Gauge(gemm_ceiling(dtype), "TFLOP/s", functools.partial(_gemm_rate, dtype, side))
    yield Gauge(READ_CEILING, "GB/s", functools.partial(_read_rate, rows))


def gpu_cases() -> Iterator[Case]:
    return _gauges(("bfloat16", "float16", "float32"), side=8192, rows=65536)


def other_cases() -> Iterator[Case]:
    return _gauges(("float32",), side=2048, rows=8192)
