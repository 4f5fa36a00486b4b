"""Describes the programs that a race runs, so that all can be compiled in parallel before anything is timed."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._cli import console, machine
from jaxattn._cli.bench.workload import TRAIN, Contender, Operand, Workload

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable[..., Any]
    static: tuple[Any, ...]
    """The function's first arguments, which are not traced."""
    arguments: tuple[Operand | tuple[Operand, ...], ...]
    """The remaining arguments. A tuple stands for a list of arrays."""
    device: Any
    timed: Contender | None = None
    """The contender whose program this is, if it is timed. Its extras then come before the other arguments."""

    def compile(self) -> Any:
        sharding = jax.sharding.SingleDeviceSharding(self.device)

        def abstract(x: Operand | tuple[Operand, ...]) -> Any:
            if isinstance(x, tuple):
                return list(map(abstract, x))
            return jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype), sharding=sharding)

        arguments = list(map(abstract, self.arguments))
        if self.timed:
            arguments.insert(0, jax.eval_shape(self.timed.prepare, arguments[0]))
        lowered = jax.jit(lambda *xs: self.function(*self.static, *xs)).lower(*arguments)
        return lowered.compile(None if self.timed else machine.UNTUNED)


class Library:
    """Compiles programs in parallel. Asking for one that failed to compile raises its error."""

    def __init__(self, programs: Iterable[Program]) -> None:
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            self._futures = {program: pool.submit(program.compile) for program in dict.fromkeys(programs)}
            total = len(self._futures)
            for done, _ in enumerate(concurrent.futures.as_completed(self._futures.values()), 1):
                if done % 10 == 1 or done == total:
                    console.progress(done, total, "compiling")

    def __getitem__(self, program: Program) -> Any:
        return self._futures[program].result()


def arguments(workload: Workload, mode: str) -> tuple[tuple[Operand, ...], ...]:
    return (workload.operands, workload.results) if mode == TRAIN else (workload.operands,)


def outputs(workload: Workload, mode: str) -> tuple[Operand, ...]:
    return workload.results + workload.operands if mode == TRAIN else workload.results


def timed(workload: Workload, contender: Contender, mode: str, device: Any) -> Program:
    function = Contender.train if mode == TRAIN else Contender.forward
    return Program(function, (contender,), arguments(workload, mode), device, contender)


def preparation(workload: Workload, contender: Contender, device: Any) -> Program:
    """Returns the program that makes the contender's extras from the operands."""
    return Program(Contender.prepare, (contender,), (workload.operands,), device)


def generator(operand: Operand, device: Any) -> Program:
    """Returns the program that makes the operand from a seed and a standard deviation."""
    return Program(_normal, (operand,), (Operand((), "int32"), Operand((), "float32")), device)


def distance(operand: Operand, device: Any) -> Program:
    """Returns the program that computes the relative distance between two arrays of this shape."""
    return Program(_distance, (), (operand, operand), device)


def errors(workload: Workload, device: Any) -> Program:
    """Returns the program that computes each output's relative error, from training's arguments and outputs."""
    return Program(_errors, (workload.exact,), (*arguments(workload, TRAIN), outputs(workload, TRAIN)), device)


def _normal(operand: Operand, seed: jax.Array, deviation: jax.Array) -> jax.Array:
    values = jax.random.normal(jax.random.key(seed, impl="rbg"), operand.shape, jnp.float32)
    return (deviation * values).astype(operand.dtype)


def _distance(found: jax.Array, exact: jax.Array) -> jax.Array:
    found, exact = found.astype(jnp.float32), exact.astype(jnp.float32)
    return jnp.sqrt(jnp.square(found - exact).sum() / jnp.square(exact).sum())


def _errors(exact: Contender, operands: Arrays, cotangents: Arrays, found: Arrays) -> Arrays:
    """Computes the errors of two heads of one sequence, whose scores fit in memory. It does not support GQA."""
    operands, cotangents, found = jax.tree.map(
        lambda x: x[:1, :, :2].astype(jnp.float32), (operands, cotangents, found)
    )
    with jax.default_matmul_precision("highest"):
        return list(map(_distance, found, exact.train({}, operands, cotangents)))
