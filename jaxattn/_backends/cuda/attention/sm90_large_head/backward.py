"""Plans the backward pass for head dims above 256: the row statistics, then two kernels for each chunk."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import backward, tiles
from jaxattn._backends.cuda.attention.sm90_large_head.chunks import TILE_COLUMNS, TILE_ROWS, Chunk, make_chunks
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero

_SCORES = EntryPoint("attention/sm90_large_head/backward_scores.cu")
GRADIENTS = EntryPoint("attention/sm90_large_head/backward_gradients.cu")

_TILE_K = sm90.PANEL_COLUMNS
_L2_GROUP_BYTES = 16 << 20  # The tiles that run together stream at most this much shared data.
_CTAS_PER_ROW = 8  # This many CTAs work on one row of score tiles together, and so find its queries in L2.


def plan(g: FlashGeometry, gpu: Gpu) -> Plan:
    chunks = make_chunks(g)
    gqa_split = _choose_gqa_split(g, gpu, chunks)
    # A tile of dK reads the scores of all the heads in its GQA group, so they must all visit the same blocks.
    query_lists = BlockLists(g, TILE_ROWS, TILE_COLUMNS, shared_by_gqa_group=True)
    key_lists = BlockLists(g, TILE_ROWS, TILE_COLUMNS, kv_is_resident=True)
    launches = _Launches(g, gpu, gqa_split, query_lists, key_lists)

    scratch = jax.ShapeDtypeStruct((max(1, *(chunk.scratch_bytes for chunk in chunks)),), np.uint8)
    buffers = query_lists.scratch() | key_lists.scratch() | {"probs": scratch, "d_scores": scratch}

    steps: list[Zero | Launch] = [*query_lists.steps(), *key_lists.steps()]
    for i, chunk in enumerate(chunks):
        steps += [launches.scores(chunk, counter=2 * i), launches.gradients(chunk, counter=2 * i + 1)]
    return backward.plan(g, gqa_split, 2 * len(chunks), buffers, steps)


def _tiles_across(head_dim: int) -> int:
    return math.ceil(head_dim / TILE_COLUMNS)


def _choose_gqa_split(g: FlashGeometry, gpu: Gpu, chunks: list[Chunk]) -> GqaSplit:
    """Chooses enough GQA splits that no tile of dK or dV takes longer than an SM's share of its chunk."""
    chunk = max(chunks, key=lambda chunk: chunk.scratch_bytes)
    key_tiles = len(chunk.heads) // g.heads_per_kv * len(chunk.key_tiles(g))
    # dQ takes as much work as dK. A causal triangle has half the work of a rectangle with the same longest tile.
    work = (
        key_tiles * (2 * _tiles_across(g.head_dim) + _tiles_across(g.value_dim)) / (2 if g.is_causal_or_windowed else 1)
    )
    divisors = [n for n in range(1, g.heads_per_kv + 1) if g.heads_per_kv % n == 0]
    count = next((n for n in divisors if n * work >= gpu.sm_count), g.heads_per_kv)
    return GqaSplit(g, count, forces_partials=any(chunk.accumulates for chunk in chunks))


@dataclasses.dataclass(frozen=True)
class _Launches:
    g: FlashGeometry
    gpu: Gpu
    gqa_split: GqaSplit
    query_lists: BlockLists
    key_lists: BlockLists

    def scores(self, chunk: Chunk, counter: int) -> Launch:
        ctas_per_row = min(_CTAS_PER_ROW, max(len(chunk.blocks), 1))
        schedule = TileSchedule(1, len(chunk.heads) * len(chunk.tiles), ctas_per_row, self.gpu.sm_count // ctas_per_row)
        params = {
            **{name: tiles.load_map(self.g, name, TILE_ROWS) for name in ("query", "d_out")},
            **{name: tiles.load_map(self.g, name, TILE_COLUMNS) for name in ("key", "value")},
            "statistics": Pointer("statistics"),
            "block_lists": self.query_lists.params(),
            "chunk": chunk.params(counter),
            "schedule": schedule.params(),
            "padded_q_len": backward.padded_q_len(self.g),
        }
        return self._launch(_SCORES, schedule.tiles, params)

    def gradients(self, chunk: Chunk, counter: int) -> Launch:
        g, heads_per_split = self.g, self.gqa_split.heads_per_split
        # The first chunk of its heads writes all keys' gradients, if only as zeros.
        keys = chunk.key_tiles(g) if chunk.accumulates else range(0, g.kv_len, TILE_ROWS)
        row_bytes = 2 * max(g.head_dim, g.value_dim)
        splits_per_l2_group = _L2_GROUP_BYTES // (heads_per_split * len(chunk.tiles) * TILE_ROWS * row_bytes)
        kv_heads_per_l2_group = max(1, _L2_GROUP_BYTES // (g.kv_len * row_bytes))
        key_schedule = TileSchedule(1, len(chunk.heads) // heads_per_split, len(keys), splits_per_l2_group)
        query_schedule = TileSchedule(1, len(chunk.heads), len(chunk.tiles), kv_heads_per_l2_group * g.heads_per_kv)
        gradients = {f"d_{name}": g.inputs[name] for name in ("query", "key", "value")}
        params = {
            **{name: tiles.load_map(g, name, _TILE_K) for name in ("query", "key", "d_out")},
            **{name: sm90.panel_map(name, array, sm90.WARP_ROWS) for name, array in gradients.items()},
            **{name: self.gqa_split.pointer(name) for name in ("d_key_partials", "d_value_partials")},
            "query_lists": self.query_lists.params(),
            "key_lists": self.key_lists.params(),
            "chunk": chunk.params(counter),
            "query_schedule": query_schedule.params(),
            "key_schedule": key_schedule.params(),
            "first_key": keys.start,
            "heads_per_split": heads_per_split,
            "accumulates": chunk.accumulates,
        }
        key_tiles = key_schedule.tiles * (_tiles_across(g.head_dim) + _tiles_across(g.value_dim))
        return self._launch(GRADIENTS, key_tiles + query_schedule.tiles * _tiles_across(g.head_dim), params)

    def _launch(self, entry: EntryPoint, tile_count: int, params: dict[str, Any]) -> Launch:
        common = {
            "probs": Pointer("probs"),
            "d_scores": Pointer("d_scores"),
            "scores": self.g.options.params(),
            "heads_per_kv": self.g.heads_per_kv,
        }
        return entry.launch(
            {**self.g.constants(), **sm90.Config(consumer_registers=232).constants()},
            common | params,
            blocks=tile_count,
            blocks_per_sm=1,
            threads=3 * sm90.WARPGROUP_THREADS,
            shared_bytes=self.gpu.shared_bytes,
        )
