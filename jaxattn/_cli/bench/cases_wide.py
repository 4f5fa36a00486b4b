"""The cases for heads wider than 256 columns, which cuDNN does not take."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxattn._cli.bench import programs
from jaxattn._cli.bench.cases import CUDA, XLA, Case, Gauge, attention, races
from jaxattn._cli.bench.workload import TRAIN


def _training_gib() -> float:
    """Runs a training step at 32k tokens. Gives all that it holds: arguments, results, gradients and scratch."""
    workload = attention(CUDA, XLA, batch=1, length=32768, heads=32, kv_heads=4, head_dim=512)
    device = jax.local_devices()[0]
    program = programs.timed(workload, workload.ours, TRAIN, device).compile()
    arguments = [
        [programs.generator(x, device).compile()(np.int32(10 * i + j), np.float32(1)) for j, x in enumerate(group)]
        for i, group in enumerate(programs.arguments(workload, TRAIN))
    ]
    jax.block_until_ready(program({}, *arguments))
    memory = program.memory_analysis()
    return (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 2**30


def gpu_cases() -> Iterator[Case]:
    yield from races("wide/d512", attention(CUDA, XLA, batch=1, length=8192, kv_heads=2, head_dim=512))
    yield from races("wide/d512-t1024", attention(CUDA, XLA, batch=8, length=1024, kv_heads=2, head_dim=512))
    yield Gauge("wide/d512-t32768-memory/train", "GiB", _training_gib)
