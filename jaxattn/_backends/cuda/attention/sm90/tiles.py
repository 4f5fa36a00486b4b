"""The Hopper kernels' tile sizes, tuned on an H100 SXM with 16,384 tokens at head dims 64, 128 and 256.

They depend only on head dims and options, so a new length compiles no new kernel. The kernels assert that they fit.
"""

import dataclasses

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention import packed_bias
from jaxattn._plan import TensorMap


def load_map(g: FlashGeometry, name: str, rows: int) -> TensorMap:
    """The `LoadMap` of an input, for loads that take their coordinates from a `SeqStart`; see load_map.cuh."""
    return sm90.panel_map(name, g.inputs[name], rows, stops_at_length=g.options.has_lengths)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardTiles(sm90.Config):
    block_q: int = 128
    block_kv: int = 128
    q_stages: int = 2
    kv_stages: int = 2
    out_panels: int = 2
    """How many panels of its output a warp stages at a time."""
    early_probs: int = 0
    """How many probabilities a thread has spare registers to compute while the previous block's PV GEMM runs."""
    stages_bias: bool = False
    """Whether the bias passes through shared memory; see staged_bias.cuh."""
    skips_blocks: bool = False
    """Whether a warpgroup passes over the blocks that the block mask hides from its own 64 queries."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardTiles(sm90.Config):
    kv_is_resident: bool
    resident_rows: int
    step_rows: int = 64
    score_stages: int = 2
    value_stages: int = 2
    stores_ds: bool = False
    """Whether dS goes to device memory too: from the fused kernel for the gradient of a bias, and otherwise for dQ."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedTiles(BackwardTiles):
    kv_is_resident: bool = True
    resident_rows: int = 128
    out_panels: int = 2
    delays_dq: bool = False
    """Whether a step runs the dQ GEMM on the previous step's dS; see backward_fused.cu."""


def _has_blocks_of_64(g: FlashGeometry, axis: int) -> bool:
    """Whether a block mask lets tiles of 64 queries (axis 0) or keys (axis 1) skip more than tiles of 128 could."""
    return g.problem.block_size is not None and g.problem.block_size[axis] % 128 == 64


def _has_only_a_mask_per_key(g: FlashGeometry) -> bool:
    has_others = not {"bias", "block_mask", "q_segments"}.isdisjoint(g.inputs) or g.problem.mask_mod is not None
    return g.options.mask_is_per_key and not has_others


def _can_stage_bias(g: FlashGeometry) -> bool:
    """Whether the call has a bias with a 16-bit value for each pair, not packed, in rows that TMA can read."""
    is_matrix = g.options.bias_bytes == 2 and min(g.inputs["bias"].shape[2:]) > 1
    return is_matrix and packed_bias.BY_QUERY not in g.inputs and g.kv_len % 8 == 0


def forward_tiles(g: FlashGeometry) -> ForwardTiles:
    key_panels, value_panels, options = sm90.panels(g.head_dim), sm90.panels(g.value_dim), g.options
    # These options keep values of their own in registers, and a bias keeps a whole block of them.
    has_heavy_mask = options.has_prepass and not _has_only_a_mask_per_key(g)
    short_of_registers = has_heavy_mask or options.has_unbounded_scores or g.problem.dropout_rate > 0
    early_probs = 0 if options.bias_bytes else 16 if options.has_unbounded_scores or g.problem.dropout_rate else 32
    if _has_blocks_of_64(g, axis=1) and key_panels <= 2 and value_panels <= 2:
        tiles = ForwardTiles(block_kv=64, out_panels=value_panels, early_probs=min(early_probs, 16))
        return dataclasses.replace(tiles, kv_stages=4, skips_blocks=True) if _has_blocks_of_64(g, axis=0) else tiles
    if _can_stage_bias(g) and key_panels <= 2 and value_panels <= 2:
        # At head dim 128 the bias takes the place of Q's second buffer.
        q_stages = 2 if key_panels == value_panels == 1 else 1
        return ForwardTiles(q_stages=q_stages, out_panels=value_panels, stages_bias=True)
    if key_panels == value_panels == 1:
        # The exponentials take as long as the GEMMs here, so a third warpgroup pays.
        three_warpgroups = ForwardTiles(block_q=192, consumer_registers=160, out_panels=1)
        return ForwardTiles(consumer_registers=232, out_panels=1) if short_of_registers else three_warpgroups
    if value_panels <= 2 and (options.bias_bytes < 4 or options.bias_is_per_key):
        if key_panels <= 2:
            return ForwardTiles(early_probs=early_probs)
        if key_panels == 3:
            return ForwardTiles(q_stages=1, out_panels=1, early_probs=early_probs)
    # 128 keys would overflow shared memory or, with a large value_dim, the registers.
    return ForwardTiles(block_kv=32 if value_panels == 4 and options.bias_bytes == 4 else 64, q_stages=1)


def _has_light_steps(g: FlashGeometry) -> bool:
    """Whether the options leave a backward kernel the registers for steps of 128 rows."""
    return g.options.is_plain_softmax and g.problem.mask_mod is None


def fused_tiles(g: FlashGeometry) -> FusedTiles:
    most_panels = sm90.panels(max(g.head_dim, g.value_dim))
    if most_panels == 1 and _has_light_steps(g) and not _has_blocks_of_64(g, 0):
        return FusedTiles(step_rows=128, out_panels=1, delays_dq=True)
    has_heavier_option = g.options.has_slope or g.problem.dropout_rate or g.problem.mask_mod is not None
    if most_panels == 1 and g.options.bias_bytes and not has_heavier_option:
        return FusedTiles(out_panels=1, delays_dq=True)
    return FusedTiles()


def dkv_tiles(stores_ds: bool = False) -> BackwardTiles:
    return BackwardTiles(kv_is_resident=True, resident_rows=64, stores_ds=stores_ds)


def small_head_dkv_tiles(step_rows: int) -> BackwardTiles:
    # With four stages, a warpgroup that skips a step can run ahead of the other.
    return BackwardTiles(kv_is_resident=True, resident_rows=128, step_rows=step_rows, score_stages=4, value_stages=4)


def dq_tiles(g: FlashGeometry) -> BackwardTiles:
    panels = sm90.panels(g.head_dim) + sm90.panels(g.value_dim)
    tiles = BackwardTiles(kv_is_resident=False, resident_rows=128)
    if max(g.head_dim, g.value_dim) > 128:
        # With eight panels between them, a second buffer for V would overflow shared memory.
        return dataclasses.replace(tiles, value_stages=2 if panels < 8 else 1)
    if _has_light_steps(g) and not (_has_blocks_of_64(g, 0) or _has_blocks_of_64(g, 1)):
        return dataclasses.replace(tiles, step_rows=128)
    return dataclasses.replace(tiles, score_stages=4, value_stages=4)
