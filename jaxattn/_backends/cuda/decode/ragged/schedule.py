"""The host side of decode/ragged/: sizes the queues for the worst mix, and plans the schedule and combine kernels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common import score_options
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.decode.ragged.geometry import RaggedGeometry
from jaxattn._backends.cuda.decode.results import COMBINE_CTAS_PER_SM, Results
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer

_SCHEDULE = EntryPoint("decode/ragged/schedule.cu")
_COMBINE = EntryPoint("decode/ragged/combine.cu")
_THREADS = 256
_SHARED_BYTES = _THREADS * (12 + 1) * 4 + _THREADS // 32 * 5 * 4
_TILE_INTS, _HEADER_INTS = 12, 12

SHORT, LONG = range(2)
_WHOLE_ROWS = {SHORT: 256, LONG: 128}
"""A tile of this many rows is split only into whole fair shares. Fewer rows write less, and may be cut finer."""
_MIN_SHARE = 1 / 4
"""The shortest split, as a part of a CTA's fair share of the work."""
_MIN_SPLIT_KEYS = 256
_LONG_WEIGHT = 3.0
"""Where the queues share the CTAs, the long one gets so many times its share, so that it ends first."""
_MOST_SPLIT_TOKENS = 16
"""`num_splits` applies to sequences of up to this many tokens. Longer ones would need too much memory for it."""
_MOST_SPLITS = 256
_ROUNDING = 1.01
"""The margin for the kernel's float32 arithmetic, in the bounds on how much it splits."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Queue:
    """How the kernel that serves a queue divides its work."""

    tile_tokens: int
    block_kv: int
    head_tiles: int
    ctas: int


@dataclasses.dataclass(frozen=True)
class RaggedSchedule:
    g: RaggedGeometry
    queues: tuple[Queue, Queue]
    """The short queue and the long one."""
    shares_ctas: bool
    """Whether one launch serves both. They must then be equal."""

    @property
    def results(self) -> Results:
        g = self.g
        if g.problem.num_splits is None:
            slots = [math.ceil(self._fair_shares(queue) / self._share_per_token(queue)) for queue in (SHORT, LONG)]
            count = max(slots) if self.shares_ctas else sum(slots)
        else:
            count = min(g.all_rows, g.batch * _MOST_SPLIT_TOKENS) * self._num_splits * (self._num_splits > 1)
        return Results(g=g, count=g.all_rows, tokens=1, slots=count)

    def params(self, queue: int) -> dict[str, Any]:
        """Returns the parameters `queues`, `tree_mask` and `results` of the kernel that serves a queue."""
        queues = {
            "header": Pointer("header"),
            "tiles": Pointer("tiles"),
            "head_tiles": fast_divmod(self.queues[queue].head_tiles),
            "queue": queue,
            "serves_both": self.shares_ctas,
        }
        return {"queues": queues, "tree_mask": self.g.tree_mask(), "results": self.results.params()}

    def plan(self, launches: Sequence[Launch], gpu: Gpu) -> Plan:
        """Returns the plan of the whole call, given the launches that serve the queues."""
        g, results = self.g, self.results
        sizes = {
            "header": (_HEADER_INTS,),
            "tiles": (self._most_tiles(SHORT) + self._most_tiles(LONG), _TILE_INTS),
            "combinations": (results.slots // 2, 4),
            "gaps": (g.batch + 1, 2),
        }
        lists = {name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in sizes.items()}
        pointers = {name: Pointer(name) for name in lists}
        params = {
            **{name: x for name, x in pointers.items() if name != "tiles"},
            "padded_q_len": fast_divmod(0 if g.is_ragged else g.q_len),
        }
        combine = results.combine(_COMBINE, params, COMBINE_CTAS_PER_SM * gpu.sm_count)
        return Plan("decode", g.inputs, results.outputs() | lists, [self._schedule(pointers), *launches, combine])

    @property
    def _num_splits(self) -> int:
        """The call's `num_splits`, or 0. No sequence has more splits than blocks, so that limit changes nothing."""
        blocks = math.ceil(self.g.kv_len / min(queue.block_kv for queue in self.queues))
        return min(self.g.problem.num_splits or 0, blocks, _MOST_SPLITS)

    def _share_per_token(self, queue: int) -> float:
        return self.g.heads / min(self.queues[queue].head_tiles, self.g.heads) / _WHOLE_ROWS[queue]

    def _fair_shares(self, queue: int) -> float:
        """How many fair shares the tiles of one head tile add up to.

        A tile has no more splits than its length holds parts of a share. So this over the least part bounds the splits
        of all tiles, and this over a token's part bounds their slots.
        """
        return _ROUNDING * self.queues[queue].ctas / self.queues[queue].head_tiles

    def _most_tiles(self, queue: int) -> int:
        g, tokens = self.g, self.queues[queue].tile_tokens
        sequences = min(g.batch, g.all_rows)
        whole = sequences + (g.all_rows // tokens if queue == LONG else 0)
        if g.problem.num_splits is None:
            return whole + math.ceil(self._fair_shares(queue) / _MIN_SHARE)
        return whole + sequences * math.ceil(_MOST_SPLIT_TOKENS / max(tokens, 1)) * (self._num_splits - 1)

    def _schedule(self, lists: dict[str, Pointer]) -> Launch:
        g = self.g
        plans = [
            {
                "tile_tokens": fast_divmod(queue.tile_tokens),
                "block_kv": fast_divmod(queue.block_kv),
                "head_tiles": queue.head_tiles,
                "ctas": queue.ctas,
                "first_tile": self._most_tiles(SHORT) if index == LONG else 0,
                "min_blocks": math.ceil(_MIN_SPLIT_KEYS / queue.block_kv),
                "share_per_token": self._share_per_token(index),
                "min_share": _MIN_SHARE,
            }
            for index, queue in enumerate(self.queues)
        ]
        params = {
            "cu_q_lens": g.optional("cu_q_lens"),
            **{name: g.per_sequence(name) for name in ("lengths", "q_lengths")},
            "mask": score_options.mask_params(g.problem, g.q_len, g.kv_len, {}),
            "sequences_per_call": fast_divmod(g.batch // g.calls),
            "batch_size": g.batch,
            "rows": g.all_rows,
            "tree_width": g.tree_mask()["width"],
            "num_splits": self._num_splits,
            "most_split_tokens": _MOST_SPLIT_TOKENS,
            "shares_ctas": self.shares_ctas,
            "long_weight": _LONG_WEIGHT,
            "queues": plans,
            **lists,
        }
        constants = {**score_options.mask_constants(g.problem, {}), "HAS_LENGTHS": True}
        return _SCHEDULE.launch(constants, params, blocks=1, threads=_THREADS, shared_bytes=_SHARED_BYTES)
