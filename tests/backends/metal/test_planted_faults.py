"""Faults planted in the Metal kernels, all of which the simulator must catch."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.metal import self_test
from jaxattn._backends.metal.runtime import sources
from tests import support
from tests.simulator import metal
from tests.support import compare, decoding

WRONG_ANSWER = r"\d+ of \d+ miss"


@pytest.fixture(autouse=True)
def _simulator():
    if support.has_mac():
        pytest.skip("needs the Metal simulator")
    with support.on_metal():
        assert self_test.fault("matrix") is None  # Cache a pass, or the self-test would find the faults first.


def prefill(gradients=False):
    """A call with two slices, partly filled tiles, and blocks of all three kinds."""
    arrays = compare.inputs(batch=(1,), q_len=70, kv_len=75, heads=1, kv_heads=1, head_dim=192, dtype="bfloat16")
    mask = np.arange(70)[:, None] + 5 >= np.arange(75)
    if gradients:
        return compare.check("metal", *arrays, mask=mask)
    out = jaxattn.dot_product_attention(*arrays, mask=mask, implementation="metal")
    compare.Expected(*arrays, mask=mask).check_results(out=out)
    return out


def decode():
    """A call with several blocks of keys, and a page table that names a page outside the pool."""
    query = compare.normal((1, 1, 8, 64), "bfloat16")
    pools = [compare.normal((3, 100, 1, 64), "bfloat16", seed) for seed in (1, 2)]
    table = np.array([[2, 3, 0, 1]], np.int32)
    out = jaxattn.decode_attention(query, *pools, [390], page_table=table, implementation="metal")
    sequences = (pool[table.clip(0, 2)].reshape(1, 400, 1, 64) for pool in pools)
    in_pool = np.repeat(table[0] < 3, 100)
    decoding.expected("metal", query, *sequences, [390], mask=in_pool).check_results(out=out)
    return out


def without_barrier(state):
    return rf"sync_threadgroup\(\);(?= +// {state})", ""


train = functools.partial(prefill, gradients=True)

# Each fault has the call that shows it, the file, a regular expression, its replacement, and the expected error.
FAULTS = {
    "no barrier after writing partial tiles": (
        prefill,
        "arch/tile.h",
        *without_barrier("The partial tiles are written"),
        WRONG_ANSWER,
    ),
    "no barrier after reading partial tiles": (
        prefill,
        "arch/tile.h",
        *without_barrier("The partial tiles are read"),
        WRONG_ANSWER,
    ),
    "no barrier after writing queries": (
        decode,
        "decode/split_kv.metal",
        *without_barrier("The queries are"),
        WRONG_ANSWER,
    ),
    "no barrier after writing raw scores": (
        decode,
        "decode/split_kv.metal",
        *without_barrier("The raw scores are"),
        WRONG_ANSWER,
    ),
    "no barrier after writing P": (
        decode,
        "decode/split_kv.metal",
        *without_barrier("P is written"),
        WRONG_ANSWER,
    ),
    "no barrier after reading P": (
        decode,
        "decode/split_kv.metal",
        *without_barrier("P is read"),
        WRONG_ANSWER,
    ),
    "no barrier after writing accumulators": (
        decode,
        "decode/split_kv.metal",
        *without_barrier("The accumulators are written"),
        WRONG_ANSWER,
    ),
    "no barrier after reading accumulators": (
        decode,
        "decode/split_kv.metal",
        *without_barrier("The accumulators are read"),
        WRONG_ANSWER,
    ),
    "a barrier that some skip": (prefill, "arch/tile.h", r"SLICES == 1", "context.simd_group == 3", "deadlock"),
    "an MMA that some lanes skip": (
        prefill,
        "attention/forward.metal",
        r"accumulate_visible\(",
        "if (query < q_len) accumulate_visible(",
        "divergence|deadlock",
    ),
    "a load past the last row": (prefill, "arch/tile.h", r"row < matrix\.rows", "row <= matrix.rows", "out-of-bounds"),
    "a store past the last query": (
        prefill,
        "attention/forward.metal",
        r"query >= q_len",
        "query > q_len",
        "out-of-bounds",
    ),
    "a store past the last key": (
        train,
        "attention/backward_dkv.metal",
        r"key >= kv_len",
        "key > kv_len",
        "out-of-bounds",
    ),
    "a page outside the pool": (
        decode,
        "decode/split_kv.metal",
        r"page < p\.pages",
        "page <= p.pages",
        "out-of-bounds",
    ),
    "past threadgroup memory": (
        prefill,
        "arch/tile.h",
        r"context\.shared \+",
        "context.shared + 8 +",
        "of threadgroup memory",
    ),
    "a partial block taken for full": (
        prefill,
        "attention/classify_blocks.metal",
        r"return PARTIAL",
        "return FULL",
        WRONG_ANSWER,
    ),
    "a wrong lane layout": (prefill, "arch/tile.h", r"shuffle_xor\(x, 8\)", "shuffle_xor(x, 2)", WRONG_ANSWER),
    "a barrier that orders nothing": (
        prefill,
        "common/base.h",
        r"mem_threadgroup",
        "mem_none",
        "no member named 'mem_none'",
    ),
    "a wrong address space": (
        prefill,
        "arch/tile.h",
        r"threadgroup float\* own",
        "device float* own",
        "cannot initialize",
    ),
    "a reference without a space": (prefill, "arch/tile.h", r"clear\(thread ", "clear(", "needs an address space"),
    "a global without a space": (prefill, "arch/tile.h", r"constant constexpr", "constexpr", "needs `constant`"),
    "a lambda": (prefill, "arch/tile.h", r"return tile;", "return [&] { return tile; }();", "no lambdas"),
    "a double": (prefill, "attention/forward.metal", r"float row_max", "double row_max", "no such type"),
}


@pytest.mark.parametrize("run", [train, decode])
def test_the_sound_kernels_give_the_same_bits_whichever_groups_run_ahead(run):
    results = []
    for seed in range(3):
        with metal.installed(seed=seed):
            results.append(run())
    for result in results[1:]:
        compare.assert_same_bits(result, results[0])


@pytest.mark.sampled
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    run, file, sound, faulty, report = FAULTS[name]
    read = sources.read
    text, count = re.subn(sound, faulty, read(file))
    assert count, f"{file} no longer holds {sound}; plant this fault elsewhere"
    monkeypatch.setattr(sources, "read", lambda path: text if path == file else read(path))
    with (
        metal.installed(variant=name),
        pytest.raises((AssertionError, RuntimeError, jax.errors.JaxRuntimeError), match=report),
    ):
        run()
