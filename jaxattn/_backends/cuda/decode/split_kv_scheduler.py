"""The host side of decode/split_kv_scheduler.cuh and combine.cu, which any decoding kernel can use."""

import dataclasses
import math
from typing import Any

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.decode.geometry import DecodeGeometry
from jaxattn._backends.cuda.decode.results import COMBINE_CTAS_PER_SM, COMBINE_THREADS, Results
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan

_COMBINE = EntryPoint("decode/combine.cu")

_MAX_BLOCKS = 2**30
"""Balanced mode counts the KV blocks of the whole batch in an int."""
_OVERHEAD_BLOCKS = 2
"""A split's prologue and epilogue take about as long as this many KV blocks."""
_COMBINE_COST_BLOCKS = 4
"""A CTA group reads about this many KV blocks in the time that the combine kernel takes."""
_MAX_UNBALANCED_BLOCKS = 16
"""Sequences of up to this many blocks need no balancing by length. The worst case costs about 6 µs on an H100."""
_MIN_UTILIZATION = 0.9
"""The share of the SMs to keep busy. On an H100, 128 with whole sequences are 2 to 7% faster than 132 with splits."""


@dataclasses.dataclass(frozen=True)
class SplitKvScheduler:
    """Divides a call's keys among CTA groups, each of which is `ctas_per_group` consecutive CTAs."""

    g: DecodeGeometry
    block_kv: int
    ctas_per_group: int
    cta_groups: int
    groups_per_seq: int
    """The CTA groups that each sequence has to itself, or 0 to let the kernel balance the lengths at run time."""
    min_blocks_per_split: int
    float16_partials: bool = False
    """Whether the kernel writes its partial outputs in float16."""

    @classmethod
    def choose(
        cls, g: DecodeGeometry, *, block_kv: int, ctas_per_group: int, sm_count: int, two_ctas_fit: bool
    ) -> "SplitKvScheduler":
        """One CTA keeps an SM busy. If two fit on it, each hides the other's prologue and epilogue."""

        def per_sequence(splits: int, min_blocks_per_split: int) -> SplitKvScheduler:
            return cls(g, block_kv, ctas_per_group, g.batch * splits, splits, min_blocks_per_split)

        blocks = math.ceil(_max_visible_keys(g) / block_kv)
        if g.problem.num_splits is not None:
            return per_sequence(min(g.problem.num_splits, blocks), 1)

        cta_groups = sm_count // ctas_per_group
        if cta_groups * ctas_per_group < _MIN_UTILIZATION * sm_count:
            cta_groups = max(4 * sm_count // ctas_per_group, 1)  # In several waves, the last matters less.
        # A partial result is written and read back, so a split should read more of the KV cache than that.
        min_blocks_per_split = max(math.ceil(2 * g.rows * g.value_dim * 4 / (block_kv * max(g.token_bytes, 1))), 2)
        useful_splits = math.ceil(blocks / min_blocks_per_split)
        if g.has_equal_lengths or blocks <= _MAX_UNBALANCED_BLOCKS:
            waves, splits = math.ceil(g.batch / cta_groups), cta_groups // g.batch
            time_if_split = max(g.batch * blocks / cta_groups, min_blocks_per_split) + _COMBINE_COST_BLOCKS
            if (waves == 1 or two_ctas_fit) and waves * blocks <= time_if_split:
                return per_sequence(1, min_blocks_per_split)
            if g.batch * splits >= _MIN_UTILIZATION * cta_groups:
                return per_sequence(min(splits, useful_splits), min_blocks_per_split)
        if g.batch * useful_splits <= cta_groups:
            return per_sequence(min(cta_groups, useful_splits), min_blocks_per_split)
        if g.batch * (blocks + _OVERHEAD_BLOCKS) + cta_groups * min_blocks_per_split > _MAX_BLOCKS:
            return per_sequence(math.ceil(cta_groups / g.batch), min_blocks_per_split)
        # With slightly fewer groups, sequences of equal length may need no splitting at all.
        seqs_per_group = math.ceil(g.batch / cta_groups)
        if g.batch % seqs_per_group == 0 and g.batch // seqs_per_group >= _MIN_UTILIZATION * cta_groups:
            cta_groups = g.batch // seqs_per_group
        return cls(g, block_kv, ctas_per_group, cta_groups, 0, min_blocks_per_split)

    @property
    def ctas(self) -> int:
        return self.cta_groups * self.ctas_per_group

    @property
    def slots(self) -> int:
        """The number of partial results that the scratch buffers hold."""
        return (self.cta_groups + (0 if self.groups_per_seq else self.g.batch)) * self._may_split

    def constants(self) -> Constants:
        """Returns the constants of split_kv_scheduler.cuh and epilogue.cuh."""
        left, right = self.g.problem.window
        return {
            "BLOCK_KV": self.block_kv,
            "HAS_LEFT_BOUND": left is not None,
            "HAS_RIGHT_BOUND": right is not None,
            "HAS_TRACED_WINDOW": False,
            "HAS_LENGTHS": False,
            **self._results.constants(),
        }

    def params(self) -> dict[str, Any]:
        """Returns the kernel parameters `scheduler`, a `SplitKvScheduler`, and `results`, a `Results`."""
        g = self.g
        scheduler = {
            "lengths": g.per_sequence("lengths"),
            "q_lengths": g.per_sequence("q_lengths"),
            "q_offsets": g.per_sequence("q_offset"),
            "first_keys": g.per_sequence("first_key"),
            "batch_size": g.batch,
            "q_len": g.q_len,
            "capacity": g.kv_len,
            "split_length": g.problem.split_length or g.kv_len,
            "cta_groups": fast_divmod(self.cta_groups),
            "left": g.problem.window[0] or 0,
            "groups_per_seq": fast_divmod(self.cta_groups // g.batch),
            "always_per_sequence": self.groups_per_seq > 0,
            "min_blocks_per_split": self.min_blocks_per_split,
            "overhead_blocks": _OVERHEAD_BLOCKS,
        }
        return {"scheduler": scheduler, "results": self._results.params()}

    def plan(self, launch: Launch, gpu: Gpu) -> Plan:
        """Returns the plan of the whole call, given the launch of `ctas` CTAs that attends to the splits."""
        return Plan(
            "decode",
            self.g.inputs,
            self._results.outputs(),
            [launch, *([self._combine(gpu)] if self._may_split else [])],
        )

    @property
    def _may_split(self) -> bool:
        """Whether a sequence may have more than one split."""
        return self.groups_per_seq != 1 and self.cta_groups > 1

    @property
    def _results(self) -> Results:
        return Results(
            g=self.g,
            count=self.g.batch,
            tokens=self.g.q_len,
            slots=self.slots,
            combine_tasks=self.cta_groups,
            float16_partials=self.float16_partials,
        )

    def _combine(self, gpu: Gpu) -> Launch:
        # A thread takes four columns, and one group may have to combine a whole sequence by itself.
        wanted = math.ceil(self.g.rows * self._results.partial_columns / 4 / COMBINE_THREADS)
        ctas = max(min(wanted, COMBINE_CTAS_PER_SM * gpu.sm_count // self.cta_groups), 1)
        return self._results.combine(_COMBINE, {"ctas_per_group": fast_divmod(ctas)}, self.cta_groups * ctas)


def _max_visible_keys(g: DecodeGeometry) -> int:
    """Returns the most keys that the queries of one sequence can see."""
    left = g.problem.window[0]
    return min(g.kv_len, g.problem.split_length or g.kv_len, g.kv_len if left is None else left + g.q_len)
