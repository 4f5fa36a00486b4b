"""Plans the kernels of attention/sm80_short/, and says which calls they take."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.attention import flash, packed_bias, score_gradient
from jaxattn._backends.cuda.attention.block_list import BlockLists
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._backends.cuda.attention.sm80_short import tiles
from jaxattn._backends.cuda.attention.tile_scheduler import TileSchedule, split_count
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Call, Mode, Shapes

FORWARD = EntryPoint("attention/sm80_short/forward.cu")
BACKWARD = EntryPoint("attention/sm80_short/backward.cu")

# These bounds are where the kernels stop beating the flash kernels on an H100.
_MAX_TOKENS = 64
_MAX_SMALL_HEAD_TOKENS, _SMALL_HEAD_DIM = 160, 64
_MAX_GQA_HEAD_DIM = 32
_SETUP_SEQUENCES = 2
"""What it costs to start and end a run, as a number of sequences."""


def limits(call: Call, shapes: Shapes, target: Target, *, rival_is_hopper: bool) -> str | None:
    g = flash.geometry_of(call, shapes)
    head_dim = max(g.head_dim, g.value_dim)
    # Hopper's tiles suit the longer sequences, unless there is a bias.
    takes_longer = head_dim <= _SMALL_HEAD_DIM and (not rival_is_hopper or tiles.bias_groups(g) > 0)
    if g.batch < tiles.MIN_RUN or max(g.q_len, g.kv_len) > (_MAX_SMALL_HEAD_TOKENS if takes_longer else _MAX_TOKENS):
        return "a flash kernel is faster with so few or such long sequences"
    if call.mode is Mode.BACKWARD and g.heads_per_kv > 1 and head_dim > _MAX_GQA_HEAD_DIM:
        return "a flash kernel is faster with GQA, because it needs no partial sums of dK and dV"
    return None if tiles.choose(call.mode, g, target.cuda_gpu) else "a sequence does not fit in one CTA"


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    def execute(g: FlashGeometry, inputs: Arrays, gpu: Gpu) -> Arrays:
        if tiles.bias_groups(g):
            inputs = score_gradient.with_batch_order(inputs)
            g = FlashGeometry.of(g.problem, inputs)
        if call.mode is Mode.FORWARD:
            return flash.run_plan(_plan_forward, g, inputs, gpu)
        # With both a slope and dropout, the kernel never holds the probabilities that dBias needs.
        holds_probs = not (g.options.has_slope and g.problem.dropout_rate)
        sums_d_bias = "d_bias" in call.outputs and tiles.bias_groups(g) > 0 and holds_probs
        planner = functools.partial(_plan_backward, sums_d_bias=sums_d_bias)
        outputs = flash.run_plan(planner, g, inputs, gpu, [packed_bias.BY_QUERY])
        if sums_d_bias:
            outputs["d_bias"] = score_gradient.bias_gradient_from_ds(outputs["d_bias_partials"].sum(0), inputs["bias"])
        return outputs

    return flash.run(call, arrays, target, execute)


def _plan_forward(g: FlashGeometry, gpu: Gpu) -> Plan:
    lse = {name: Pointer(name) if name in g.results() else None for name in ("lse", "lse_lo")}
    launch = _launch(FORWARD, _work(Mode.FORWARD, g, gpu), {"out": Pointer("out"), "lse": lse})
    return _plan("flash_forward", g, g.results(), [launch])


def _plan_backward(g: FlashGeometry, gpu: Gpu, sums_d_bias: bool) -> Plan:
    work = _work(Mode.BACKWARD, g, gpu)
    outputs = g.gradients() | work.gqa_split.scratch()
    if sums_d_bias:
        shape = (work.schedule.tiles_per_head, work.schedule.batch, g.heads, g.q_len, g.kv_len)
        outputs["d_bias_partials"] = jax.ShapeDtypeStruct(shape, np.float32)
    written = ("d_query", "d_key", "d_value", "d_key_partials", "d_value_partials", "d_bias_partials")
    params = {
        **{name: Pointer(name) if name in outputs else None for name in written},
        "d_out": Pointer("d_out"),
        "stats": {
            **{name: g.optional(name) for name in ("out", "lse", "lse_lo", "d_lse")},
            "deltas": Pointer("deltas") if g.outputs_deltas else None,
            "saved": None,
        },
    }
    launch = _launch(BACKWARD, work, params, SUMS_BIAS_GRADIENT=sums_d_bias)
    return _plan("flash_backward", g, outputs, [launch, *work.gqa_split.steps()])


def _plan(name: str, g: FlashGeometry, outputs: Shapes, steps: list[Launch]) -> Plan:
    """Adds the repair flag, which no pre-pass clears here."""
    if not g.options.has_prepass:
        return Plan(name, g.inputs, outputs, steps)
    flag = {"repair_flag": jax.ShapeDtypeStruct((1,), np.uint32)}
    return Plan(name, g.inputs, {**outputs, **flag}, [Zero("repair_flag"), *steps])


def _work(mode: Mode, g: FlashGeometry, gpu: Gpu) -> Work:
    """Divides each group of sequences into as many runs as finish soonest."""
    t = tiles.choose(mode, g, gpu)
    assert t is not None, "`limits` declines such calls"
    groups = tiles.bias_groups(g) or 1
    runs = split_count(groups * g.heads, g.batch // groups, gpu.sm_count * t.blocks_per_sm, _SETUP_SEQUENCES)
    no_lists = BlockLists(g, t.block_q, t.block_kv, has_lists=False)
    return Work(g, t, no_lists, TileSchedule(groups, g.heads, runs, g.heads), GqaSplit(g, g.heads_per_kv))


def _launch(kernel: EntryPoint, work: Work, params: Mapping[str, Any], **constants: bool) -> Launch:
    g, t = work.geometry, work.tiles
    assert isinstance(t, tiles.ShortTiles)
    shared = {
        **{name: Pointer(name) for name in ("query", "key", "value")},
        "run": {"batch_order": g.optional("batch_order"), "group_size": g.batch // work.schedule.batch},
    }
    own_constants = {"KEY_STEP": t.key_step, **constants}
    return work.launch(kernel, {**shared, **params}, t.shared_bytes, own_constants)
