"""Faults planted in the product's own kernels, all of which the simulator must catch."""

import functools
import re
from typing import NamedTuple

import jax
import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import sources
from tests import simulator
from tests.support import compare

pytestmark = pytest.mark.skipif(not simulator.available(), reason="the simulator needs Linux and a C++ compiler")

WRONG_ANSWER = r"\d+ of \d+ miss"


class Fault(NamedTuple):
    file: str
    sound: str
    """A regular expression."""
    faulty: str
    report: str


HOPPER = {
    "dropped CTA barrier": Fault(
        "attention/sm90/forward.cu", r"sync_block\(\);", "", "no mbarrier has been initialised"
    ),
    "dropped warpgroup barrier": Fault("attention/sm90/dq_sum.cuh", r"sync_named\(.*?\);", "", f"race|{WRONG_ANSWER}"),
    "dropped wait for a load": Fault(
        "attention/sm90/forward_consumer.cuh", r"keys\.wait_full\(\);", "", "race|one arrival too many"
    ),
    "dropped wait for a buffer": Fault(
        "attention/sm90/forward.cu", r"keys\.wait_empty\(\);", "", "race|deadlock|too many"
    ),
    "dropped wait for an MMA": Fault(
        "attention/sm90/forward_consumer.cuh", r"wgmma_wait<0>\(\);", "", "race|a wgmma is pending"
    ),
    "dropped wait for a store": Fault("attention/sm90/dq_sum.cuh", r"wait_stores_written\(\);", "", WRONG_ANSWER),
    "dropped wait for another CTA": Fault(
        "attention/sm90/dq_sum.cuh", r"load_acquire\(", "1 || load_acquire(", WRONG_ANSWER
    ),
    "dropped proxy fence": Fault("arch/sm90/tile.cuh", r"fence_async_shared\(\);", "", "no fence_async_shared"),
    "tail overrun": Fault(
        "attention/sm90/backward_preprocess.cu", r"row >= length", "row > length", "out-of-bounds access"
    ),
    "wrong swizzle": Fault("arch/sm90/tile.cuh", r"row & 7", "row & 3", WRONG_ANSWER),
    "wrong swizzle in a descriptor": Fault("arch/sm90/tile.cuh", r"1u << 30", "2u << 30", f"race|{WRONG_ANSWER}"),
    "deadlock in a CTA": Fault(
        "attention/sm90/forward_consumer.cuh", r"values\.release\(\);", "values.advance();", "deadlock.*mbarrier"
    ),
    "deadlock between CTAs": Fault("attention/sm90/dq_sum.cuh", r"increment_release\(.*?\);", "", "deadlock.*counter"),
}
PORTABLE = {
    "dropped barrier": Fault("arch/sm80/tile.cuh", r"sync_named\(.*?\);", "", f"race|{WRONG_ANSWER}"),
    "dropped wait": Fault("arch/sm80/tile.cuh", r"wait_copies<0>\(\);", "", "race.*in flight"),
    "wait for too few groups": Fault("arch/sm80/tile.cuh", r"wait_copies<0>", "wait_copies<1>", "race.*in flight"),
    "tail overrun in a load": Fault("arch/sm80/tile.cuh", r"row < own_rows", "row <= own_rows", "out-of-bounds"),
    "tail overrun in a store": Fault("arch/sm80/mma.cuh", r"< to\.count", "<= to.count", "out-of-bounds"),
    "wrong chunk": Fault("arch/sm80/mma.cuh", r"lane % 16, lane / 16\)", "lane % 16, lane / 16 ^ 1)", WRONG_ANSWER),
    "deadlock": Fault("arch/sm80/tile.cuh", r"sync_named\(1,", "sync_named(1 + thread_index() / 32 % 2,", "deadlock"),
}
FAULTS = {"cuda": HOPPER, "cuda_sm80": PORTABLE}


def inputs(head_dim=128):
    """Several tiles for each CTA, several steps for each tile, and a tail."""
    return compare.inputs(batch=(1,), q_len=420, heads=2, kv_heads=2, head_dim=head_dim, dtype="bfloat16")


def check(implementation, variant=None):
    with simulator.installed(variant=variant), jax.default_device(jax.devices("cpu")[0]):
        compare.check(implementation, *inputs(), is_causal=True)


@pytest.mark.parametrize("implementation", FAULTS)
def test_the_sound_kernels_pass(implementation):
    check(implementation)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("implementation", FAULTS)
def test_the_sound_kernels_give_the_same_bits_whichever_warps_run_ahead(implementation, head_dim):
    arrays = jax.device_put(inputs(head_dim), jax.devices("cpu")[0])
    attend = functools.partial(jaxattn.dot_product_attention, is_causal=True, implementation=implementation)

    @jax.jit
    def results(*arrays):
        out, pullback = jax.vjp(attend, *arrays)
        return out, pullback(out)

    def under(seed):
        with simulator.installed(seed=seed):
            return results(*arrays)

    first = under(0)
    for seed in (1, 2):
        compare.assert_same_bits(under(seed), first)


@pytest.mark.sampled
@pytest.mark.parametrize(("implementation", "name"), [(family, name) for family in FAULTS for name in FAULTS[family]])
def test_a_planted_fault_is_caught(implementation, name, monkeypatch):
    fault, translation_unit, patches = FAULTS[implementation][name], sources.translation_unit, []

    def patched(kernel):
        main, files = translation_unit(kernel)
        if fault.file in files:
            files[fault.file], count = re.subn(fault.sound, fault.faulty, files[fault.file])
            patches.append(count)
        return main, files

    monkeypatch.setattr(sources, "translation_unit", patched)
    caught = ""
    try:
        check(implementation, variant=fault)
    except (AssertionError, jax.errors.JaxRuntimeError) as error:
        caught = str(error)
    assert patches and all(patches), f"{fault.file} no longer holds {fault.sound}; plant this fault elsewhere"
    assert re.search(fault.report, caught, re.DOTALL), caught or "the fault went unnoticed"
