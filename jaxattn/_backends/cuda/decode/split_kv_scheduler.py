"""The host's side of decode/split_kv_scheduler.cuh, results.cuh and combine.cu, which any decoding kernel can use."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.decode.geometry import DecodeGeometry
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer

_COMBINE = EntryPoint("decode/combine.cu")
_COMBINE_THREADS = 128
_COMBINE_BLOCKS_PER_SM = 5

_MOST_BLOCKS = 2**30
_BLOCKS_TO_START = 2
_BLOCKS_WORTH_A_LAUNCH = 4
"""A worker reads about so many blocks in the time that the combining kernel takes."""
_MOST_UNBALANCED_BLOCKS = 16
"""Sequences up to this long may go to workers whatever their lengths. The worst case is about 6 µs on an H100."""
_BUSY_ENOUGH = 0.9
"""A share of the SMs. On an H100, 128 with whole sequences are 2 to 7% faster than 132 with cut ones."""


@dataclasses.dataclass(frozen=True)
class Division:
    """How a call's keys go to workers, each of which is `blocks_per_worker` consecutive thread blocks."""

    g: DecodeGeometry
    block_kv: int
    blocks_per_worker: int
    workers: int
    parts_per_item: int
    smallest_share: int
    narrow_partials: bool = False
    """Whether the kernel writes its partial sums in float16."""

    @classmethod
    def choose(
        cls, g: DecodeGeometry, *, block_kv: int, blocks_per_worker: int, sm_count: int, two_fit: bool
    ) -> "Division":
        """One thread block keeps an SM busy. If `two_fit` on it, each hides the start and end of the other."""

        def in_parts(parts: int, smallest_share: int) -> Division:
            return cls(g, block_kv, blocks_per_worker, g.batch * parts, parts, smallest_share)

        blocks = math.ceil(_most_keys(g) / block_kv)
        if g.problem.num_splits is not None:
            return in_parts(min(g.problem.num_splits, blocks), 1)

        workers = sm_count // blocks_per_worker
        if workers * blocks_per_worker < _BUSY_ENOUGH * sm_count:
            workers = max(4 * sm_count // blocks_per_worker, 1)  # In several waves, the last matters less.
        # A partial result is written and read, and a share should be worth more than that.
        smallest_share = max(math.ceil(2 * g.rows * g.value_dim * 4 / (block_kv * max(g.token_bytes, 1))), 2)
        useful_parts = math.ceil(blocks / smallest_share)
        if g.has_equal_lengths or blocks <= _MOST_UNBALANCED_BLOCKS:
            waves, parts = math.ceil(g.batch / workers), workers // g.batch
            time_if_cut = max(g.batch * blocks / workers, smallest_share) + _BLOCKS_WORTH_A_LAUNCH
            if (waves == 1 or two_fit) and waves * blocks <= time_if_cut:
                return in_parts(1, smallest_share)
            if g.batch * parts >= _BUSY_ENOUGH * workers:
                return in_parts(min(parts, useful_parts), smallest_share)
        if g.batch * useful_parts <= workers:
            return in_parts(min(workers, useful_parts), smallest_share)
        if g.batch * (blocks + _BLOCKS_TO_START) + workers * smallest_share > _MOST_BLOCKS:
            return in_parts(math.ceil(workers / g.batch), smallest_share)
        # With a few workers less, sequences of equal length may need no cutting at all.
        items_each = math.ceil(g.batch / workers)
        if g.batch % items_each == 0 and g.batch // items_each >= _BUSY_ENOUGH * workers:
            workers = g.batch // items_each
        return cls(g, block_kv, blocks_per_worker, workers, 0, smallest_share)

    @property
    def blocks(self) -> int:
        return self.workers * self.blocks_per_worker

    @property
    def slots(self) -> int:
        """For partial results."""
        return (self.workers + (0 if self.parts_per_item else self.g.batch)) * self._cuts

    def constants(self) -> Constants:
        """Those of division.cuh and results.cuh."""
        left, right = self.g.problem.window
        return {
            "BLOCK_KV": self.block_kv,
            "HAS_LEFT_EDGE": left is not None,
            "HAS_RIGHT_EDGE": right is not None,
            "HAS_LENGTHS": False,
            "Out": self._outputs()["out"].dtype,
            "PartialSum": self._outputs()["partial_out"].dtype,
            "VALUE_DIM": self.g.value_dim,
        }

    def params(self) -> dict[str, Any]:
        """A `Division` named `division` and `Results` named `results`."""
        g = self.g
        division = {
            "lengths": g.per_item("lengths"),
            "q_offsets": g.per_item("q_offset"),
            "first_keys": g.per_item("first_key"),
            "items": g.batch,
            "q_len": g.q_len,
            "capacity": g.kv_len,
            "split_length": g.problem.split_length or g.kv_len,
            "workers": fast_divmod(self.workers),
            "left": g.problem.window[0] or 0,
            "parts": fast_divmod(self.workers // g.batch),
            "always_in_parts": self.parts_per_item > 0,
            "smallest_share": self.smallest_share,
            "blocks_to_start": _BLOCKS_TO_START,
        }
        results = {
            **{name: Pointer(name) for name in self._outputs()},
            "sinks": g.items("sinks"),
            "value_scales": g.items("value_scale"),
            "rows": g.rows,
            "heads": fast_divmod(g.heads),
            "heads_per_kv": fast_divmod(g.heads_per_kv),
        }
        return {"division": division, "results": results}

    def plan(self, launch: Launch, gpu: Gpu) -> Plan:
        """The whole call, given the launch of `blocks` blocks that attends to the pieces."""
        return Plan("decode", self.g.inputs, self._outputs(), [launch, *([self._combine(gpu)] if self._cuts else [])])

    @property
    def _cuts(self) -> bool:
        """Whether an item may have more than one piece."""
        return self.parts_per_item != 1 and self.workers > 1

    @property
    def _partial_columns(self) -> int:
        return max(math.ceil(self.g.value_dim / 4), 1) * 4

    def _outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        g, dtypes = self.g, self.g.problem.result_dtypes(self.g.inputs)
        slots, partial = self.slots, np.float16 if self.narrow_partials else np.float32
        return {
            "out": jax.ShapeDtypeStruct((g.batch, g.q_len, g.heads, g.value_dim), dtypes["out"]),
            "lse": jax.ShapeDtypeStruct((g.batch, g.q_len, g.heads), dtypes["lse"]),
            "partial_out": jax.ShapeDtypeStruct((slots, g.rows, self._partial_columns), partial),
            "partial_scales": jax.ShapeDtypeStruct((slots * self.narrow_partials, g.rows, 2), np.float32),
            "totals": jax.ShapeDtypeStruct((slots, g.rows, 2), np.float32),
            "duties": jax.ShapeDtypeStruct((self.workers, 4), np.int32),
        }

    def _combine(self, gpu: Gpu) -> Launch:
        # A thread takes four columns, and the worker that continues an item may have all of it to itself.
        wanted = math.ceil(self.g.rows * self._partial_columns / 4 / _COMBINE_THREADS)
        each = max(min(wanted, _COMBINE_BLOCKS_PER_SM * gpu.sm_count // self.workers), 1)
        # It reads only the type and the width, so all tilings and windows share a kernel.
        constants = {**self.constants(), "BLOCK_KV": 1, "HAS_LEFT_EDGE": False, "HAS_RIGHT_EDGE": False}
        constants["BLOCKS_PER_SM"] = _COMBINE_BLOCKS_PER_SM
        params = {"results": self.params()["results"], "blocks_per_worker": fast_divmod(each)}
        return _COMBINE.launch(
            constants,
            params,
            blocks=self.workers * each,
            threads=_COMBINE_THREADS,
            shared_bytes=_COMBINE_THREADS * (4 + 2) * 4,
        )


def _most_keys(g: DecodeGeometry) -> int:
    """That the queries of one item can see."""
    left = g.problem.window[0]
    return min(g.kv_len, g.problem.split_length or g.kv_len, g.kv_len if left is None else left + g.q_len)
