"""Compare every available implementation with a float64 reference.

Prints max|error| / max|reference|, the worst over outputs and gradients, and exits with 1 on a miss. A kernel that
cannot be built or launched is a miss, and so is a GPU whose kernels cannot be used.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import itertools
import math
import os
from typing import Any

import jax
import numpy as np

import jaxattn
from jaxattn._backends import platforms
from jaxattn._backends.common.target import Target
from jaxattn._backends.metal.runtime import handler as metal
from jaxattn._cli import console, machine
from jaxattn._cli.check_cases import CASES, Case
from jaxattn._problems import IMPLEMENTATIONS


@dataclasses.dataclass(frozen=True)
class Format:
    """A dtype and a precision to check."""

    dtype: str
    precision: str
    gate: float
    """The largest relative error that passes."""


def _formats(target: Target) -> dict[str, Format]:
    # By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.
    default_gate = {"cpu": 1e-5, "metal": 1e-5, "tpu": 2e-2}.get(target.name, 2e-3)
    return {
        "bfloat16": Format("bfloat16", "default", 2e-2),
        "float16": Format("float16", "default", 2e-3),
        "float32": Format("float32", "default", default_gate),
        "float32-highest": Format("float32", "highest", 1e-5),
    }


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of checking one case."""

    label: str
    """What the table shows."""
    miss: str | None = None
    """Why the case failed, if it did."""


_NO_KERNEL = Outcome("no kernel")
"""The outcome for an op that Metal leaves to `jax.numpy`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation", nargs="+", choices=IMPLEMENTATIONS, help="check only these; one that cannot run is a miss"
    )
    parser.add_argument("--dtype", nargs="+", choices=list(_formats(Target("cpu"))), help="check only these")


def run(args: argparse.Namespace) -> int:
    # On a Mac the kernels run from the CPU device, even where a plugin for its GPU is JAX's default.
    device = jax.devices("cpu")[0] if metal.is_apple_silicon() else None
    with jax.default_device(device):
        return _run(args, device)


def _run(args: argparse.Namespace, device: Any) -> int:
    target = machine.target()
    obstacles = machine.obstacles(target)
    kernels = ["cuda", "cuda_sm80"] if machine.should_have_kernels(target) else []
    kernels += list(platforms.METAL_VARIANTS) if target.name == "metal" else []
    expected = list(dict.fromkeys(args.implementation or [*kernels, "xla"]))
    implementations = [name for name in expected if obstacles[name] is None]
    misses = [f"{name} cannot run: {obstacles[name]}" for name in expected if obstacles[name] is not None]
    formats = {name: x for name, x in _formats(target).items() if name in (args.dtype or [name])}

    trials = list(itertools.product(implementations, formats, CASES))
    outcomes: dict[tuple[str, str, Case], Outcome] = {}

    def attempt(trial: tuple[str, str, Case]) -> Outcome:
        with jax.default_device(device):  # The setting does not carry over to other threads.
            return _try(trial[0], formats[trial[1]], trial[2], target)

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(attempt, trials)
        for (implementation, dtype, case), outcome in zip(trials, results, strict=True):
            outcomes[implementation, dtype, case] = outcome
            if outcome.miss:
                misses.append(f"{implementation}, {dtype}, {case}: {outcome.miss}")
            if case == CASES[-1]:
                console.progress(len(outcomes), len(trials), f"{implementation}, {dtype}")

    if "metal" in implementations:
        print("Metal's self-test passed: 8x8 matmuls, plain and transposed, and a small call of each kernel")
    print(f"max|error| / max|reference| over outputs and gradients, on {machine.device_name()}")
    for implementation in implementations:
        rows = [[implementation, *formats], ["  gate", *(f"{x.gate:.1e}" for x in formats.values())]]
        rows += [[f"  {case}", *(outcomes[implementation, dtype, case].label for dtype in formats)] for case in CASES]
        print("\n" + console.table(rows, right=range(1, len(formats) + 1)))
    print()
    for miss in misses:
        print(f"MISS {miss}")
    ran = sum(outcome is not _NO_KERNEL for outcome in outcomes.values())
    print(f"FAILED: {len(misses)} missed" if misses else f"PASSED: all {ran} within their gates")
    return 1 if misses else 0


def _try(implementation: str, fmt: Format, case: Case, target: Target) -> Outcome:
    if implementation in platforms.METAL_VARIANTS and not case.has_metal_kernels:
        return _NO_KERNEL
    operands, cotangents = case.inputs(fmt.dtype)
    program = jax.jit(functools.partial(case.run, precision=fmt.precision, implementation=implementation))
    try:
        compiled = program.lower(operands, cotangents).compile(machine.UNTUNED)
        found = jax.device_get(compiled(operands, cotangents))
        if implementation == "cuda" and _suits_hopper(case, fmt, target):
            # The Hopper kernels must take the call, or the portable kernels would pass in their place.
            for choice in jaxattn.explain(program, operands, cotangents, target=target.name):
                if "cuda" in choice.declined:
                    return Outcome("declined", f"the Hopper kernels declined: {choice.declined['cuda']}")
    except Exception as error:  # Whatever stops one trial, the others still have something to say.
        return Outcome("error", console.describe(error))

    exact = case.exact(operands, cotangents)
    errors = {name: _error(x, exact[name]) for name, x in found.items()}
    over = [f"{name} is off by {error:.1e}" for name, error in errors.items() if error > fmt.gate]
    return Outcome(f"{'MISS ' * bool(over)}{max(errors.values()):.1e}", ", ".join(over) or None)


def _suits_hopper(case: Case, fmt: Format, target: Target) -> bool:
    return machine.has_hopper_kernels(target) and fmt.dtype != "float32" and case.has_hopper_kernels


def _error(found: np.ndarray, exact: np.ndarray) -> float:
    """Returns the relative error, which is infinite for a NaN or a wrong shape.

    It is absolute where the reference is zero, as `d_query` is with one key.
    """
    found = found.astype(np.float64)
    if found.shape != exact.shape or not np.isfinite(found).all():
        return math.inf
    return float(np.abs(found - exact).max() / (np.abs(exact).max() or 1))
