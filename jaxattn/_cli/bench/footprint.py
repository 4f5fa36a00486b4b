"""Measures how much memory jaxattn's forward and backward passes need."""

import itertools

import jax
import numpy as np

from jaxattn._cli.bench import programs
from jaxattn._cli.bench.workload import TRAIN, Workload


def temporary_bytes(workload: Workload) -> int:
    """Returns the memory beyond arguments and results, on the CPU, as the compiler reports it. Nothing runs."""
    program = programs.timed(workload, workload.ours, TRAIN, jax.local_devices(backend="cpu")[0])
    return program.compile().memory_analysis().temp_size_in_bytes


def total_gib(workload: Workload) -> float:
    """Runs training on the default device, and returns all its memory: arguments, results, gradients and scratch."""
    device, seeds = jax.local_devices()[0], itertools.count()
    program = programs.timed(workload, workload.ours, TRAIN, device).compile()
    arguments = [
        [programs.generator(x, device).compile()(np.int32(next(seeds)), np.float32(1)) for x in group]
        for group in programs.arguments(workload, TRAIN)
    ]
    jax.block_until_ready(program({}, *arguments))
    memory = program.memory_analysis()
    return (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 2**30
