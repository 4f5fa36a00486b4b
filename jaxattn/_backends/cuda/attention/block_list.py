"""Plans the pre-pass, which lists the blocks that each tile visits; see attention/block_list.cuh."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.attention.negligible_keys import NegligibleKeys
from jaxattn._backends.cuda.attention.packed_mask import PackedMask
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

_CLASSIFY = EntryPoint("attention/prepass/classify_blocks.cu")
_LIST = EntryPoint("attention/prepass/list_blocks.cu")
_WARPS = 4
# Up to these sizes the pre-pass is one launch, with a CTA for each matrix. Each launch saved is 1.6 µs on an H100.
_MOST_BLOCKS, _MOST_MATRICES, _WARPS_PER_MATRIX = 32, 128, 16
# A warp bounds a mask_mod over several blocks at once, but tests their pairs in turn. So it gets several only while
# enough warps are left to fill a large GPU.
_MOST_BOUNDED_BLOCKS, _RESIDENT_WARPS = 8, 2048


@dataclasses.dataclass(frozen=True)
class BlockLists:
    """One kernel's block lists. Without a pre-pass there are no steps and no scratch, and `params` go unread."""

    geometry: FlashGeometry
    block_q: int
    block_kv: int
    kv_is_resident: bool = False
    """Whether a tile is a block of keys, whose list all the query heads of its GQA group then share."""
    turns: int = 0
    """1 or -1 numbers the key tiles that visit each block of queries, upward or downward: the order of adding to dQ."""
    has_lists: bool = True
    """Whether to build the lists. A kernel that only looks up each block's kind needs none."""
    shared_by_gqa_group: bool = False
    """Whether a tile of queries also shares its list with all the heads of its GQA group."""
    packs_mask: bool = False
    """Whether the kernel reads a dense mask as bits."""
    cancelled: Pointer | None = None
    """A flag by which an earlier kernel can have the pre-pass do nothing."""

    @property
    def packed_mask(self) -> PackedMask:
        # Bits are loaded ahead of their use. A mask per key needs that too where a dense bias drives it out of L1.
        options, inputs = self.geometry.options, self.geometry.inputs
        has_matrix = not options.mask_is_per_key or ("bias" in inputs and not options.bias_is_per_key)
        return PackedMask(self.geometry, self.kv_is_resident, self.packs_mask and "mask" in inputs and has_matrix)

    @property
    def _negligible_keys(self) -> NegligibleKeys:
        return NegligibleKeys(self.geometry, self.block_kv)

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The buffers that the pre-pass adds to the plan's outputs."""
        if not self.geometry.options.has_prepass:
            return {}
        tiles, blocks = self._tiles_and_blocks(self.kv_is_resident)
        if self._matrices * (tiles + 1) * (blocks + 1) >= 2**31:
            raise ValueError(f"{self.geometry.problem.op}: the kernels take a mask or bias of fewer than 2^31 blocks.")
        scratch = {self._buffer_name("kinds"): jax.ShapeDtypeStruct((self._matrices, tiles * blocks), np.uint32)}
        scratch["repair_flag"] = jax.ShapeDtypeStruct((1,), np.uint32)
        if self.has_lists:
            scratch[self._buffer_name("lists")] = jax.ShapeDtypeStruct(
                (self._matrices, tiles, 1 + blocks, 2), np.uint32
            )
        return scratch | self.packed_mask.scratch() | self._negligible_keys.scratch()

    def steps(self) -> list[Launch]:
        """The pre-pass's launches. They clear the repair flag, so they must precede every kernel that may raise it."""
        if not self.geometry.options.has_prepass:
            return []
        first = [*self.packed_mask.steps(), *self._negligible_keys.steps(), self._classify()]
        return first + [
            _LIST.launch(
                {},
                {"pass": x, "cancelled": self.cancelled},
                blocks=math.ceil(x["list_count"] / _WARPS),
                threads=32 * _WARPS,
            )
            for x in self._list_passes()
            if x["tiles"] and not self._is_one_launch
        ]

    def params(self) -> dict[str, Any]:
        """The fields of `BlockListParams`."""
        if not (self.geometry.options.has_prepass and self.has_lists):
            return {"lists": None, "batch_stride": 0, "head_stride": 0, "tile_stride": 0, "heads_per_list": 1}
        tiles, blocks = self._tiles_and_blocks(self.kv_is_resident)
        matrix = tiles * (1 + blocks)
        return {
            "lists": Pointer(self._buffer_name("lists")),
            "batch_stride": self._head_groups * matrix * (self._mask_batch > 1),
            "head_stride": matrix * (self._head_groups > 1),
            "tile_stride": 1 + blocks,
            "heads_per_list": self.heads_per_list,
        }

    def kind_params(self) -> dict[str, Any]:
        """The fields of `BlockKindParams`."""
        q_blocks, kv_blocks = self._tiles_and_blocks(kv_is_resident=False)
        if not self.geometry.options.has_prepass:
            return {"kinds": None, "batch_stride": 0, "head_stride": 0, "row_stride": 0}
        return {
            "kinds": Pointer(self._buffer_name("kinds")),
            "batch_stride": self._head_groups * q_blocks * kv_blocks * (self._mask_batch > 1),
            "head_stride": q_blocks * kv_blocks * (self._head_groups > 1),
            "row_stride": kv_blocks,
        }

    @property
    def _mask_batch(self) -> int:
        """The batch size, or 1 if all sequences have the same masks."""
        varies = self.geometry.options.mask_varies_by_batch or self._negligible_keys.verdicts is not None
        return self.geometry.batch if varies else 1

    @property
    def heads_per_list(self) -> int:
        """The heads whose masks are merged into one list. It is 1 if all heads have the same masks."""
        shared = self.kv_is_resident or self.shared_by_gqa_group
        return self.geometry.heads_per_kv if shared and self.geometry.options.mask_varies_by_head else 1

    @property
    def _head_groups(self) -> int:
        """The groups of heads in a sequence that each have their own lists."""
        return self.geometry.heads // self.heads_per_list if self.geometry.options.mask_varies_by_head else 1

    @property
    def _matrices(self) -> int:
        """The number of matrices of block kinds."""
        return self._mask_batch * self._head_groups

    @property
    def _is_one_launch(self) -> bool:
        blocks = math.prod(self._tiles_and_blocks(kv_is_resident=False))
        return self.has_lists and blocks <= _MOST_BLOCKS and self._matrices <= _MOST_MATRICES

    def _buffer_name(self, what: str) -> str:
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
            "kinds": Pointer(self._buffer_name("kinds")),
            "verdicts": self._negligible_keys.verdicts,
            "block_count": kinds,
            "lists": self._head_groups,
            "q_blocks": q_blocks,
            "kv_blocks": kv_blocks,
            "blocks_per_warp": self._blocks_per_warp(kinds),
            "heads_per_list": self.heads_per_list,
            "passes": self._list_passes(),
            "cancelled": self.cancelled,
        }
        constants = {
            "Element": g.dtype,
            **g.options.constants(),
            **g.options.mask_mod_bounds(),
            **self.packed_mask.constants(),
            "BLOCK_Q": self.block_q,
            "BLOCK_KV": self.block_kv,
            "SKIPS_NEGLIGIBLE_KEYS": self._negligible_keys.are_skipped,
            "LISTS_BLOCKS": self._is_one_launch,
        }
        if self._is_one_launch:
            return _CLASSIFY.launch(constants, params, blocks=self._matrices, threads=32 * _WARPS_PER_MATRIX)
        warps = math.ceil(kinds / self._blocks_per_warp(kinds))
        return _CLASSIFY.launch(constants, params, blocks=math.ceil(warps / _WARPS), threads=32 * _WARPS)

    def _blocks_per_warp(self, blocks: int) -> int:
        if "block_mask" in self.geometry.inputs:
            return 32
        if self.geometry.problem.mask_mod is None or self.heads_per_list > 1:
            return 1
        return min(max(blocks // _RESIDENT_WARPS, 1), _MOST_BOUNDED_BLOCKS)

    def _list_passes(self) -> list[dict[str, Any]]:
        """The `ListParams` for numbering the turns and then for listing. A pass that is not needed has no tiles."""
        lists = Pointer(self._buffer_name("lists")) if self.has_lists else None
        return [
            self._list_pass(False, None, self.turns * self.has_lists),
            self._list_pass(self.kv_is_resident, lists, 0),
        ]

    def _list_pass(self, kv_is_resident: bool, lists: Pointer | None, turns: int) -> dict[str, Any]:
        tiles, blocks = self._tiles_and_blocks(kv_is_resident) if lists or turns else (0, 0)
        return {
            "kinds": Pointer(self._buffer_name("kinds")),
            "lists": lists,
            "list_count": self._matrices * tiles,
            "tiles": tiles,
            "blocks": blocks,
            "tile_stride": 1 if kv_is_resident else blocks,
            "block_stride": tiles if kv_is_resident else 1,
            "turns": turns,
        }
