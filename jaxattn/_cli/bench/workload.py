"""The parts of a timed case. All of them are hashable, so that cases share equal programs and inputs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

FORWARD, TRAIN = "forward", "train"


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array of random normal values."""

    shape: tuple[int, ...]
    dtype: str
    deviation: float = dataclasses.field(default=1.0, compare=False)  # No program depends on it.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Contender:
    """A function from a case's operands to its results, with the keyword arguments to give it."""

    name: str
    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...] = ()
    extras: Callable[..., dict[str, Any]] | None = None
    """Makes more keyword arguments from the operands, such as a page table. It is jitted, and not timed."""

    def where(self, **options: Any) -> "Contender":
        return dataclasses.replace(self, options=(*self.options, *options.items()))

    def prepare(self, operands: list[jax.Array]) -> dict[str, Any]:
        return self.extras(*operands) if self.extras else {}

    def forward(self, extras: dict[str, Any], operands: list[jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(self.function(*operands, **dict(self.options), **extras))

    def train(self, extras: dict[str, Any], operands: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        """Returns the results, then the gradients. Random cotangents stand in for a loss, whose kernels would count."""
        results, pull_back = jax.vjp(lambda xs: self.forward(extras, xs), operands)
        return results + pull_back(cotangents)[0]


@dataclasses.dataclass(frozen=True)
class Workload:
    """One problem, and the two contenders that solve it."""

    ours: Contender
    peer: Contender
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    flops: float | None
    """The FLOPs of the forward pass, or None if the case is memory-bound and its rate is in bytes."""
    exact: Contender | None = None
    """If given, training also reports each contender's error against this one in float32."""
    witness: Contender | None = None
    """An untimed contender that checks our results, where the peer computes something else."""
    bytes: float | None = None
    """The bytes that the forward pass must move, if that is not the size of the operands and results."""
    training_flops: float | None = None
    """The FLOPs of training, if they are not 3.5 times those of the forward pass."""

    def operations(self, mode: str = FORWARD) -> float:
        return (self.training_flops or 3.5 * (self.flops or 0)) if mode == TRAIN else self.flops or 0

    def moved_bytes(self, mode: str = FORWARD) -> float:
        """Returns the bytes moved.

        The backward pass reads every array again, and moves a gradient or cotangent of the same size.
        """
        moved = sum(x.bytes for x in self.operands + self.results) if self.bytes is None else self.bytes
        return moved * (3 if mode == TRAIN else 1)

    def work(self, mode: str) -> tuple[float, str]:
        """Returns the amount of work, and the unit that it has when divided by seconds."""
        if self.flops is None:
            return self.moved_bytes(mode) / 1e9, "GB/s"
        return self.operations(mode) / 1e12, "TFLOP/s"
