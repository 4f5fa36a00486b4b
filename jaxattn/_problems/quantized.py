"""The problems of `gguf.matmul`."""

import dataclasses
from typing import ClassVar

import numpy as np

from jaxattn._problems.base import Axes, Problem, Shapes
from jaxattn._quants.formats import Format

_AXES: dict[str, Axes] = {
    "x": ("in_features",),  # Its rows are batch axes.
    "weights": ("out_features", "packed"),  # uint16, in the device's layout.
    "out": ("out_features",),
}
_EXPERT_AXES: dict[str, Axes] = {
    "x": ("tokens", "slots", "in_features"),  # It may have one slot, which then serves all.
    "experts": ("tokens", "slots"),  # int32, with any values.
    "expert_index": ("experts",),  # 0, 1, 2, ..., from which a shard of the stack learns its first id.
    "weights": ("experts", *_AXES["weights"]),
    "out": ("tokens", "slots", "out_features"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul(Problem):
    """What the problems of `gguf.matmul` share. HIGHEST matters in every dtype: it forbids rounding the weights."""

    op = "gguf.matmul"
    differentiable_results = ("out",)

    def result_dtypes(self, operands: Shapes) -> dict[str, np.dtype]:
        return {"out": np.dtype(operands["x"].dtype)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedMatmul(Matmul):
    """All rows of `x` times one quantised matrix."""

    independent_axes: ClassVar[Axes] = ("out_features",)

    format: Format

    def axes(self, name: str) -> Axes:
        return _AXES[name]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertMatmul(QuantizedMatmul):
    """Each slot of each token times the quantised matrix that `experts` names. An id out of range gives zeros.

    So the experts can be sharded too: each shard gives zeros for the others' rows, and their results are summed.
    """

    independent_axes = ("tokens", "slots", "experts", "out_features")
    xla_can_partition = False

    all_experts: int
    """The experts of all shards together."""

    def axes(self, name: str) -> Axes:
        return _EXPERT_AXES[name]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainExpertMatmul(Matmul):
    """`ExpertMatmul` with weights that are a float array, and so have a gradient."""

    independent_axes = ExpertMatmul.independent_axes
    xla_can_partition = False

    def axes(self, name: str) -> Axes:
        return ("experts", "out_features", "in_features") if name == "weights" else _EXPERT_AXES[name]
