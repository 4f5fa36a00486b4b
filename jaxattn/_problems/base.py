"""`Problem`, the static options of an op, and `Call`, one pass over a problem."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Protocol, Self, get_args

import jax
import numpy as np

Axes = tuple[str, ...]
Arrays = dict[str, jax.Array]

Implementation = Literal["cuda", "cuda_sm80", "metal", "metal_scalar", "xla"]
"""The values of `implementation`."""
IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation)


class Shaped(Protocol):
    """An array, or a description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


Shapes = Mapping[str, Shaped]


def accumulator_dtype(dtype: Any) -> np.dtype:
    """Returns the dtype in which values of `dtype` are accumulated."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """The static options of one use of an op."""

    op: ClassVar[str]
    """The public function's name."""
    differentiable_results: ClassVar[tuple[str, ...]]
    """The results that have derivatives. Any other result is only saved for the backward pass."""
    independent_axes: ClassVar[Axes] = ("heads",)
    """The axes, besides the batch axes, that can be sharded with each device running the op on its own part.

    Every result must have them. `kv_heads` is divided along with `heads`. Any other sharded axis is gathered.
    """
    xla_can_partition: ClassVar[bool] = True
    """Whether XLA shards the op's `jax.numpy` form along those axes by itself. If not, it gets a partitioning rule."""

    implementation: Implementation | None
    precision: jax.lax.Precision
    """The precision of float32 matmuls. On a GPU, anything but HIGHEST is TF32."""

    @property
    def captured(self) -> tuple[str, ...]:
        """The names of the operands that a `score_mod` or `mask_mod` captures."""
        return ()

    def axes(self, name: str) -> Axes:
        """Returns the names of an operand's or a result's axes, after the batch axes."""
        raise NotImplementedError

    def result_dtypes(self, operands: Shapes) -> dict[str, np.dtype]:
        """Returns the forward pass's results, in order, with their dtypes."""
        raise NotImplementedError

    def without_statistics(self) -> Self:
        """Returns the problem that derivatives see. It lacks any results that only report on the forward pass."""
        return self


class Mode(enum.Enum):
    """The pass that a call computes."""

    FORWARD = "forward"
    """Computes the results from the operands."""
    BACKWARD = "backward"
    """Computes the wanted `d_<operand>` from the operands, the results, `d_out` and any other nonzero `d_<result>`."""
    TANGENT = "tangent"
    """Forward mode: computes each differentiable `d_<result>` from the operands, the results and some `d_<operand>`."""


def derivative(name: str) -> str:
    """The name of an array's tangent or cotangent."""
    return f"d_{name}"


def primal(name: str) -> str:
    """The inverse of `derivative`; other names are unchanged."""
    return name.removeprefix("d_")


@dataclasses.dataclass(frozen=True)
class Call:
    """One pass over a problem, with the names of the arrays that go in and come out."""

    problem: Problem
    mode: Mode
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    mapped: int = 0
    """How many of the leading batch axes `vmap` added. A gradient is never summed over those."""
    is_higher_order: bool = False
    """Whether a derivative of a derivative made the call. It may then fall back even from a named implementation."""

    @property
    def features(self) -> set[str]:
        """The names of all that a kernel must support to run the call.

        These are its operands and results, and each field of the problem that is not at its default. Captured arrays
        count as part of their modifier.
        """
        problem = self.problem
        arrays = {primal(name) for name in (*self.inputs, *self.outputs)}.difference(problem.captured)
        options = {field.name for field in dataclasses.fields(problem) if getattr(problem, field.name) != field.default}
        return arrays | options - {"implementation"}

    def axes(self, name: str) -> Axes:
        return self.problem.axes(primal(name))

    def batch_shape(self, arrays: Shapes) -> tuple[int, ...]:
        """The batch axes of all the inputs, broadcast together."""
        first = self.inputs[0]
        rank = len(arrays[first].shape) - len(self.axes(first))
        return jax.numpy.broadcast_shapes(*(arrays[name].shape[:rank] for name in self.inputs))

    def output_shapes(self, inputs: Shapes) -> dict[str, tuple[int, ...]]:
        batch = self.batch_shape(inputs)
        if self.mode is Mode.BACKWARD:
            return {name: batch[: self.mapped] + inputs[primal(name)].shape[self.mapped :] for name in self.outputs}
        sizes: dict[str, int] = {}
        for name in self.inputs:
            for axis, size in zip(self.axes(name), inputs[name].shape[len(batch) :], strict=True):
                if sizes.get(axis, 1) == 1:
                    sizes[axis] = size
        return {name: batch + tuple(sizes[axis] for axis in self.axes(name)) for name in self.outputs}
