"""How much memory a program needs beyond its arguments and results."""

import jax

from jaxattn._cli.bench import programs
from jaxattn._cli.bench.workload import TRAIN, Workload


def temporary_bytes(workload: Workload) -> int:
    """Of our training pass on the CPU, as the compiler reports it. Nothing runs."""
    program = programs.timed(workload, workload.ours, TRAIN, jax.local_devices(backend="cpu")[0])
    return program.compile().memory_analysis().temp_size_in_bytes
