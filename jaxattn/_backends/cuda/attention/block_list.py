"""Plans the pre-pass that lists the blocks that a kernel's tiles must visit; see attention/block_list.cuh."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.attention.packed_mask import PackedMask
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

_CLASSIFY = EntryPoint("attention/prepass/classify_blocks.cu")
_LIST = EntryPoint("attention/prepass/list_blocks.cu")
_WARPS = 4


@dataclasses.dataclass(frozen=True)
class BlockLists:
    """The lists for one kernel. Without a pattern it has no steps and no scratch, and its parameters go unread."""

    geometry: FlashGeometry
    block_q: int
    block_kv: int
    kv_is_resident: bool = False
    """Whether a tile is a block of keys, which all the query heads of its group then visit together."""
    turns: int = 0
    """1 or -1 numbers the key tiles that visit each block of queries, first to last or last to first."""
    has_lists: bool = True
    """A kernel that looks up each block's cell needs none."""
    by_group: bool = False
    """Whether query tiles too share their lists with all the heads of their group."""
    packs_mask: bool = False
    """Whether the kernel reads a dense mask as bits."""

    @property
    def packed_mask(self) -> PackedMask:
        return PackedMask(self.geometry, self.kv_is_resident, self.packs_mask and "mask" in self.geometry.inputs)

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        if not self.geometry.options.has_block_mask:
            return {}
        tiles, blocks = self._tiles_and_blocks(self.kv_is_resident)
        if self._matrices * (tiles + 1) * (blocks + 1) >= 2**31:
            raise ValueError(
                f"{self.geometry.problem.op}: a mask or bias of 2^31 blocks is more than the kernels take."
            )
        scratch = {self._name("kinds"): jax.ShapeDtypeStruct((self._matrices, tiles * blocks), np.uint32)}
        scratch["repair_flag"] = jax.ShapeDtypeStruct((1,), np.uint32)
        if self.has_lists:
            scratch[self._name("lists")] = jax.ShapeDtypeStruct((self._matrices, tiles, 1 + blocks, 2), np.uint32)
        return scratch | self.packed_mask.scratch()

    def steps(self) -> list[Launch]:
        """They clear the repair flag, so they must come before every kernel that may raise it."""
        if not self.geometry.options.has_block_mask:
            return []
        first = [*self.packed_mask.steps(), self._classify()]
        if not self.has_lists:
            return first
        numbering = [self._list(kv_is_resident=False, lists=None, turns=self.turns)] if self.turns else []
        return [*first, *numbering, self._list(self.kv_is_resident, Pointer(self._name("lists")), turns=0)]

    def params(self) -> dict[str, Any]:
        """`BlockListParams`."""
        if not self.geometry.options.has_block_mask:
            return {"lists": None, "batch_stride": 0, "head_stride": 0, "tile_stride": 0, "heads_per_list": 1}
        tiles, blocks = self._tiles_and_blocks(self.kv_is_resident)
        matrix = tiles * (1 + blocks)
        return {
            "lists": Pointer(self._name("lists")),
            "batch_stride": self._lists_per_item * matrix * (self._items > 1),
            "head_stride": matrix * (self._lists_per_item > 1),
            "tile_stride": 1 + blocks,
            "heads_per_list": self.heads_per_list,
        }

    def kind_params(self) -> dict[str, Any]:
        """`BlockKindParams`."""
        q_blocks, kv_blocks = self._tiles_and_blocks(kv_is_resident=False)
        if not self.geometry.options.has_block_mask:
            return {"kinds": None, "batch_stride": 0, "head_stride": 0, "row_stride": 0}
        return {
            "kinds": Pointer(self._name("kinds")),
            "batch_stride": self._lists_per_item * q_blocks * kv_blocks * (self._items > 1),
            "head_stride": q_blocks * kv_blocks * (self._lists_per_item > 1),
            "row_stride": kv_blocks,
        }

    @property
    def _items(self) -> int:
        return self.geometry.batch if self.geometry.options.mask_varies_by_batch else 1

    @property
    def heads_per_list(self) -> int:
        shared = self.kv_is_resident or self.by_group
        return self.geometry.heads_per_kv if shared and self.geometry.options.mask_varies_by_head else 1

    @property
    def _lists_per_item(self) -> int:
        return self.geometry.heads // self.heads_per_list if self.geometry.options.mask_varies_by_head else 1

    @property
    def _matrices(self) -> int:
        return self._items * self._lists_per_item

    def _name(self, what: str) -> str:
        return f"{what}_{self.block_q}_{self.block_kv}_{'keys' if self.kv_is_resident else 'queries'}"

    def _tiles_and_blocks(self, kv_is_resident: bool) -> tuple[int, int]:
        g = self.geometry
        q_blocks, kv_blocks = math.ceil(g.q_len / self.block_q), math.ceil(g.kv_len / self.block_kv)
        return (kv_blocks, q_blocks) if kv_is_resident else (q_blocks, kv_blocks)

    def _classify(self) -> Launch:
        g, (q_blocks, kv_blocks) = self.geometry, self._tiles_and_blocks(kv_is_resident=False)
        kinds = self._matrices * q_blocks * kv_blocks
        params = {
            "scores": g.options.params(),
            "packed_mask": self.packed_mask.params(),
            "kinds": Pointer(self._name("kinds")),
            "block_count": kinds,
            "lists": self._lists_per_item,
            "q_blocks": q_blocks,
            "kv_blocks": kv_blocks,
            "heads_per_list": self.heads_per_list,
        }
        constants = {
            "Element": g.dtype,
            **g.options.constants(),
            **g.options.mask_mod_bounds(),
            **self.packed_mask.constants(),
            "BLOCK_Q": self.block_q,
            "BLOCK_KV": self.block_kv,
        }
        return _CLASSIFY.launch(constants, params, blocks=math.ceil(kinds / _WARPS), threads=32 * _WARPS)

    def _list(self, kv_is_resident: bool, lists: Pointer | None, turns: int) -> Launch:
        tiles, blocks = self._tiles_and_blocks(kv_is_resident)
        params = {
            "kinds": Pointer(self._name("kinds")),
            "lists": lists,
            "list_count": self._matrices * tiles,
            "tiles": tiles,
            "blocks": blocks,
            "tile_stride": 1 if kv_is_resident else blocks,
            "block_stride": tiles if kv_is_resident else 1,
            "turns": turns,
        }
        return _LIST.launch({}, params, blocks=math.ceil(self._matrices * tiles / _WARPS), threads=32 * _WARPS)
