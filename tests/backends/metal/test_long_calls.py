"""Long calls on Metal: grids are launched in parts of bounded work, and a broadcast bias's gradient is spread."""

import dataclasses
import itertools

import numpy as np
import pytest

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.metal import attention, decode, self_test
from jaxattn._backends.metal.runtime import entry_point
from jaxattn._problems import Attention
from tests import support
from tests.simulator import metal
from tests.support import compare, shaped

PROBLEM = Attention(implementation=None, precision=None, scale=0.125, q_offset=0, window=(None, None))
GRADIENTS = ("d_query", "d_key", "d_value")


def geometry(batch, q_len, kv_len, heads, kv_heads, problem=PROBLEM, **others):
    query, key = shaped(batch, q_len, heads, 128), shaped(batch, kv_len, kv_heads, 128)
    return FlashGeometry.of(problem, {"query": query, "key": key, "value": key, **others})


def grids(plan):
    """The threadgroups in each launch, by kernel."""
    by_kernel = itertools.groupby(plan.steps, lambda step: step.kernel.source.removesuffix(".metal").partition("/")[2])
    return {name: [step.blocks for step in steps] for name, steps in by_kernel}


def test_no_launch_of_a_long_call_has_more_than_2_to_the_36_multiplications():
    length, heads, kv_heads = 32768, 32, 8
    g, gemm = geometry(1, length, length, heads, kv_heads), heads * length**2 * 128
    decoding = decode.plan(geometry(512, 4, 2**17, heads, kv_heads))
    found = grids(attention.plan_forward(g, "matrix")) | grids(attention.plan_backward(g, "matrix", GRADIENTS))
    totals = {"forward": 2 * gemm, "backward_dq": 3 * gemm, "backward_dkv": 4 * gemm}
    for name, total in (totals | {"split_kv": 512 * 4 * heads * 2**17 * 256}).items():
        parts = (found | grids(decoding))[name]
        assert 2**35 < total * max(parts) / sum(parts) <= 2**36, name


def test_a_sliding_window_needs_fewer_parts_and_a_short_call_only_one():
    windowed = geometry(1, 32768, 32768, 32, 8, dataclasses.replace(PROBLEM, window=(512, 0)))
    assert len(grids(attention.plan_forward(windowed, "matrix"))["forward"]) == 3
    short = attention.plan_backward(geometry(1, 2048, 2048, 8, 8), "matrix", GRADIENTS)
    assert [len(parts) for parts in grids(short).values()] == [1, 1, 1]


@pytest.mark.parametrize("bias", [(1, 1, 1, 1), (1, 16, 1, 1), (1, 1, 1, 2048), (8, 1, 2048, 1), (1, 1, 2048, 2048)])
def test_a_broadcast_bias_s_gradient_fills_the_gpu_with_little_scratch(bias):
    plan = attention.plan_backward(geometry(8, 2048, 2048, 16, 16, bias=shaped(*bias)), "matrix", ["d_bias"])
    assert sum(grids(plan)["backward_dbias"]) >= 1024
    assert plan.outputs["d_bias"].size <= max(np.prod(bias), 2**21)


@pytest.mark.parametrize(("q_len", "bias"), [(70, (2, 1, 1, 1, 75)), (3, (1, 1, 2, 1, 1)), (70, (2, 2, 1, 70, 1))])
def test_parts_give_the_same_bits_in_several_command_buffers(monkeypatch, q_len, bias):
    """Three queries take the split-KV kernel. The bias's threadgroups take unequal numbers of addends."""
    if support.has_mac():
        pytest.skip("needs the Metal simulator")
    monkeypatch.setattr(attention, "_TARGET_BIAS_THREADGROUPS", 5 * np.prod(bias[:3]))
    arrays = compare.inputs(batch=(2, 2), q_len=q_len, kv_len=75, heads=2, kv_heads=1, head_dim=16, dtype="bfloat16")

    def run(variant):
        with support.on_metal(), metal.installed(variant=(variant, bias)) as mac:
            assert self_test.fault("matrix") is None
            before = mac.counts()
            results = compare.check("metal", *arrays, bias=compare.normal(bias), is_causal=True, q_offset=2)
            dispatch = "dispatchThreadgroups:threadsPerThreadgroup:"
            return results, *(mac.counts()[name] - before[name] for name in ("commit", dispatch))

    whole, commits, dispatches = run("whole")
    monkeypatch.setattr(entry_point, "_MAX_PART_WORK", 1)
    monkeypatch.setattr(entry_point, "_MIN_PART_THREADGROUPS", 3)
    parts, more_commits, more_dispatches = run("parts")
    compare.assert_same_bits(parts, whole)
    assert commits == 2
    assert more_commits - commits == more_dispatches - dispatches > 5
