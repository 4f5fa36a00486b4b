"""The problem of `gguf.matmul`."""

import dataclasses

import numpy as np

from jaxattn._problems.base import Axes, Problem, Shapes
from jaxattn._quants.formats import Format

_AXES: dict[str, Axes] = {
    "x": ("in_features",),  # Its rows are batch axes.
    "weights": ("out_features", "packed"),  # uint16, in the device's layout.
    "out": ("out_features",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedMatmul(Problem):
    """The problem of `gguf.matmul`. Here HIGHEST matters in every dtype: it forbids rounding the weights."""

    op = "gguf.matmul"
    differentiable_results = ("out",)
    independent_axes = ("out_features",)

    format: Format

    def axes(self, name: str) -> Axes:
        return _AXES[name]

    def result_dtypes(self, operands: Shapes) -> dict[str, np.dtype]:
        return {"out": np.dtype(operands["x"].dtype)}
