"""Plans the kernel that packs a dense mask into bits; see attention/packed_mask.cuh."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

_PACK = EntryPoint("attention/prepass/pack_mask.cu")
_GROUP_COLUMNS = 128
_WARPS = 4


@dataclasses.dataclass(frozen=True)
class PackedMask:
    geometry: FlashGeometry
    rows_are_keys: bool
    """Whether the rows of the reading kernel's fragments are keys, as when K and V are resident."""
    is_used: bool
    """Whether the mask is packed. If not, there are no steps and no scratch, and `params` go unread."""

    def constants(self) -> Constants:
        """The constants of packed_mask.cuh. Merge them after the score options', whose `HAS_MASK` they override."""
        flags = {"PACKS_MASK": self.is_used, "ROWS_ARE_KEYS": self.is_used and self.rows_are_keys}
        return flags | ({"HAS_MASK": False} if self.is_used else {})

    def params(self) -> dict[str, Any]:
        """The packed mask as the fields of a `BroadcastTensor`."""
        if not self.is_used:
            return {"array": {"data": None, "indices": None, "stride": 0}, "heads": 0, "rows": 0, "columns": 0}
        batch, heads, groups, rows = self._shape
        packed = {"data": Pointer(self._buffer_name), "stride": heads * groups * rows * (batch > 1)}
        array = self.geometry.options.batched_array("mask") | packed
        return {"array": array, "heads": heads, "rows": groups, "columns": rows}

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {self._buffer_name: jax.ShapeDtypeStruct((*self._shape, 4), np.uint32)} if self.is_used else {}

    def steps(self) -> list[Launch]:
        if not self.is_used:
            return []
        (*outer, rows), (queries, keys) = self._shape, self.geometry.inputs["mask"].shape[2:]
        warps = math.prod(outer) * math.ceil(rows / 32)
        params = {"mask": Pointer("mask"), "packed": Pointer(self._buffer_name), "warps": warps}
        params |= {"queries": queries, "keys": keys}
        return [_PACK.launch(self.constants(), params, blocks=math.ceil(warps / _WARPS), threads=32 * _WARPS)]

    @property
    def _buffer_name(self) -> str:
        return f"mask_by_{'keys' if self.rows_are_keys else 'queries'}"

    @property
    def _shape(self) -> tuple[int, int, int, int]:
        """The packed array's `[batch, heads, groups, rows]`, in units of `MaskGroup`."""
        batch, heads, queries, keys = self.geometry.inputs["mask"].shape
        rows, columns = (keys, queries) if self.rows_are_keys else (queries, keys)
        return batch, heads, math.ceil(columns / _GROUP_COLUMNS), rows
