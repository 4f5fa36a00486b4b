"""The host's side of materialized/array.cuh: a plan's buffers, and the tables that say which heads share a matrix.

A flat head is a query head of one sequence, numbered `batch * heads + head`.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxattn._plan import Pointer
from jaxattn._problems import Shaped, Shapes, primal


class Buffers:
    """Collects the inputs and outputs of one plan while its launches ask for their parameters."""

    def __init__(self, arrays: Shapes, batch: tuple[int, ...], heads: int) -> None:
        self._batch, self._heads = batch, heads
        self.shapes: dict[str, Shaped] = dict(arrays)
        """Every array that a launch may name: the call's own, the tables and the outputs."""
        self.inputs: dict[str, Shaped] = {}
        self.outputs: dict[str, Shaped] = {}
        self.tables: dict[str, np.ndarray] = {}
        """The index tables, which are inputs of the plan beside the call's own."""

    def add_output(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        self.shapes[name] = self.outputs[name] = jax.ShapeDtypeStruct(shape, dtype)

    def pointer(self, name: str) -> Pointer | None:
        """Returns None if the call has no such array. Only arrays that are pointed to become inputs of the plan."""
        if name not in self.shapes:
            return None
        if name not in self.outputs:
            self.inputs[name] = self.shapes[name]
        return Pointer(name)

    def array(self, name: str, *, by_flat_head: bool = True) -> dict[str, Any]:
        """Fills an `Array`. Unless `by_flat_head`, the kernel indexes the matrices directly and needs no table."""
        if name not in self.shapes:
            return {"data": None, "matrix_indices": None, "rows": 0, "interleaved": 0, "columns": 0}
        first, second, columns = self.shapes[name].shape[-3:]
        rows, interleaved = (first, second) if _is_interleaved(name) else (second, 1)
        indices = self._table(f"{name}_matrix_indices", self._matrix_indices(name)) if by_flat_head else None
        sizes = {"rows": rows, "interleaved": interleaved, "columns": columns}
        return {"data": self.pointer(name), "matrix_indices": indices, **sizes}

    def addend_heads(self, name: str) -> tuple[int, dict[str, Any]]:
        """Returns how many matrices a result has, and its `AddendHeads`."""
        indices = self._matrix_indices(name)
        matrices = int(indices.max()) + 1
        flat_heads = self._table(f"{name}_addend_heads", np.argsort(indices, kind="stable"))
        return matrices, {"flat_heads": flat_heads, "count": len(indices) // matrices}

    def _matrix_indices(self, name: str) -> np.ndarray:
        """Returns, for each flat head, the index of its matrix in the array."""
        shape = self.shapes[name].shape
        batch, core = shape[: len(self._batch)], shape[len(self._batch) :]
        heads = core[1 if _is_interleaved(name) else 0] if core else 1
        indices = np.arange(math.prod(batch) * heads).reshape(*batch, heads, 1)
        return np.broadcast_to(indices, (*self._batch, heads, self._heads // heads)).ravel()

    def _table(self, name: str, values: np.ndarray) -> Pointer | None:
        """Adds a table to the inputs. The table 0, 1, 2 and so on is left out, since a null pointer stands for it."""
        if np.array_equal(values, np.arange(len(values))):
            return None
        self.shapes[name] = self.tables[name] = values.astype(np.int32)
        return self.pointer(name)


def _is_interleaved(name: str) -> bool:
    """Returns whether the array's heads come after its rows."""
    return primal(name) in ("query", "key", "value", "out")
