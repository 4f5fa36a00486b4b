"""Plans the backward pass for widths above 256: the statistics, then two kernels for each chunk."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.cuda.head_parts import HeadParts
from jaxattn._backends.cuda.routes import Routes
from jaxattn._backends.cuda.schedule import Schedule
from jaxattn._backends.cuda.sm90 import backward, tiles
from jaxattn._backends.cuda.sm90.wide.chunks import TILE_COLUMNS, TILE_ROWS, Chunk, cut
from jaxattn._backends.target import Gpu
from jaxattn._plan import Launch, Plan, Pointer, Zero

_SCORES = EntryPoint("sm90/wide/backward_scores.cu", "jaxattn_sm90_wide_backward_scores")
_GRADIENTS = EntryPoint("sm90/wide/backward_gradients.cu", "jaxattn_sm90_wide_backward_gradients")

_DEPTH = tiles.PANEL_COLUMNS
_SECTION_BYTES = 16 << 20  # Of what the tiles that run together all stream.
_SHARES = 8  # Blocks that work on one row of score tiles together, and so find its queries in L2.


def plan_backward(g: Geometry, gpu: Gpu) -> Plan:
    chunks = cut(g)
    parts = _choose_parts(g, gpu, chunks)
    # A tile of dK reads the scores of all the heads in its group, so they must all visit the same blocks.
    query_routes = Routes(g, TILE_ROWS, TILE_COLUMNS, by_group=True)
    key_routes = Routes(g, TILE_ROWS, TILE_COLUMNS, holds_keys=True)
    launches = _Launches(g, gpu, parts, query_routes, key_routes)

    scratch = jax.ShapeDtypeStruct((max(1, *(chunk.scratch_bytes for chunk in chunks)),), np.uint8)
    outputs = g.gradients() | parts.scratch() | query_routes.scratch() | key_routes.scratch()
    outputs |= {"weights": scratch, "d_scores": scratch}
    outputs["statistics"] = jax.ShapeDtypeStruct((g.batch * g.heads * backward.padded_q_len(g), 8), jnp.bfloat16)
    outputs["counters"] = jax.ShapeDtypeStruct((2 * len(chunks),), np.uint32)

    steps: list[Zero | Launch] = [backward.prepare(g, 2 * len(chunks)), *query_routes.steps(), *key_routes.steps()]
    for i, chunk in enumerate(chunks):
        steps += [launches.scores(chunk, counter=2 * i), launches.gradients(chunk, counter=2 * i + 1)]
    return Plan("flash_backward", g.inputs, outputs, steps + parts.steps())


def _tiles_across(width: int) -> int:
    return math.ceil(width / TILE_COLUMNS)


def _choose_parts(g: Geometry, gpu: Gpu, chunks: list[Chunk]) -> HeadParts:
    """Enough parts that no tile of dK or dV takes longer than an SM's share of its chunk."""
    chunk = max(chunks, key=lambda chunk: chunk.scratch_bytes)
    key_tiles = len(chunk.heads) // g.heads_per_kv * len(chunk.key_tiles(g))
    # dQ makes as much work as dK. A triangle has half the work beside its longest tile.
    work = key_tiles * (2 * _tiles_across(g.head_dim) + _tiles_across(g.value_dim)) / (2 if g.has_edges else 1)
    divisors = [n for n in range(1, g.heads_per_kv + 1) if g.heads_per_kv % n == 0]
    count = next((n for n in divisors if n * work >= gpu.sm_count), g.heads_per_kv)
    return HeadParts(g, count, in_float32=any(chunk.adds for chunk in chunks))


@dataclasses.dataclass(frozen=True)
class _Launches:
    g: Geometry
    gpu: Gpu
    parts: HeadParts
    query_routes: Routes
    key_routes: Routes

    def scores(self, chunk: Chunk, counter: int) -> Launch:
        shares = min(_SHARES, max(len(chunk.blocks), 1))
        schedule = Schedule(1, len(chunk.heads) * len(chunk.tiles), shares, self.gpu.sm_count // shares)
        params = {
            **{name: tiles.load_map(self.g, name, TILE_ROWS) for name in ("query", "d_out")},
            **{name: tiles.load_map(self.g, name, TILE_COLUMNS) for name in ("key", "value")},
            "statistics": Pointer("statistics"),
            "routes": self.query_routes.params(),
            "chunk": chunk.params(counter),
            "schedule": schedule.params(),
            "padded_q_len": backward.padded_q_len(self.g),
        }
        return self._launch(_SCORES, schedule.tiles, params)

    def gradients(self, chunk: Chunk, counter: int) -> Launch:
        g, members = self.g, self.parts.members
        # The first chunk of its heads writes all keys' gradients, if only as zeros.
        keys = chunk.key_tiles(g) if chunk.adds else range(0, g.kv_len, TILE_ROWS)
        row_bytes = 2 * max(g.head_dim, g.value_dim)
        parts_per_section = _SECTION_BYTES // (members * len(chunk.tiles) * TILE_ROWS * row_bytes)
        kv_heads_per_section = max(1, _SECTION_BYTES // (g.kv_len * row_bytes))
        key_schedule = Schedule(1, len(chunk.heads) // members, len(keys), parts_per_section)
        query_schedule = Schedule(1, len(chunk.heads), len(chunk.tiles), kv_heads_per_section * g.heads_per_kv)
        gradients = {f"d_{name}": g.inputs[name] for name in ("query", "key", "value")}
        params = {
            **{name: tiles.load_map(g, name, _DEPTH) for name in ("query", "key", "d_out")},
            **{name: tiles.panel_map(name, array, tiles.WARP_ROWS) for name, array in gradients.items()},
            **{name: self.parts.pointer(name) for name in ("d_key_parts", "d_value_parts")},
            "query_routes": self.query_routes.params(),
            "key_routes": self.key_routes.params(),
            "chunk": chunk.params(counter),
            "query_schedule": query_schedule.params(),
            "key_schedule": key_schedule.params(),
            "first_key": keys.start,
            "members": members,
            "adds": chunk.adds,
        }
        key_tiles = key_schedule.tiles * (_tiles_across(g.head_dim) + _tiles_across(g.value_dim))
        return self._launch(_GRADIENTS, key_tiles + query_schedule.tiles * _tiles_across(g.head_dim), params)

    def _launch(self, entry: EntryPoint, tile_count: int, params: dict[str, Any]) -> Launch:
        common = {
            "weights": Pointer("weights"),
            "d_scores": Pointer("d_scores"),
            "scores": self.g.scoring.params(),
            "heads_per_kv": self.g.heads_per_kv,
        }
        return entry.launch(
            {**self.g.constants(), **tiles.Tiles(consumer_registers=232).constants()},
            common | params,
            blocks=tile_count,
            blocks_per_sm=1,
            threads=3 * tiles.WARPGROUP_THREADS,
            shared_bytes=self.gpu.shared_bytes,
        )
