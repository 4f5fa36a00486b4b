"""The simulator's instructions and checks, one at a time, on kernels of a few lines."""

import os
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest

from tests import simulator
from tests.simulator import build, probe

pytestmark = pytest.mark.skipif(not simulator.available(), reason="the simulator needs Linux and a C++ compiler")

POISON = 0xFFFFFFFF
COUNT = np.arange(probe.WORDS, dtype=np.uint32)

_LOAD = "if (thread == 0) barrier.arrive_expecting({}), bulk_load(data, p.in, 1024, barrier);"
_WGMMA = """
  float d[8];
  u32 a[4] = {};
  auto start = [&] {
    wgmma_fence();
    Wgmma<bf16, 16>::from_registers<false>(d, a, wgmma_descriptor<8>(data >> 4), false);
    wgmma_commit();
  };
"""
_STORE = "if (thread) return; store_shared(data, Vector<u32, 4>{});"

# Each kernel is sound until p.flag is set.
FAULTS = {
    "read past the end": ("p.out[0] = p.in[255 + p.flag];", "thread .*global memory, at byte 1024 of input 0"),
    "read far before the start": ("p.out[0] = p.in[-4096 * p.flag];", "global memory, at byte -16384 of input 0"),
    "write before the start": ("p.out[-p.flag] = 0;", "write to global memory, at byte -4 of output 0"),
    "write just past the end": ("p.counter[p.flag] = 0;", "write to global memory, at byte 4 of output 1"),
    "write to an input": ("(p.flag ? p.in : p.out)[0] = 0;", "input 0, which has 1024 and is read-only"),
    "misaligned vector": (
        "*reinterpret_cast<Vector<u32, 4>*>(p.out + 4 + p.flag) = {};",
        "misaligned access to global memory, at byte 20 of output 0",
    ),
    "past shared memory": ("store_shared(data + 4100 + 4 * p.flag, 0);", "4 bytes at offset 4104 of 4104"),
    "before shared memory": ("load_shared<u32>(data - 4 * p.flag);", "shared memory: 4 bytes at offset -4"),
    "misaligned ldmatrix": ("u32 r[4]; load_matrices(r, data + 8 * p.flag);", "offset 8 is not a multiple of 16"),
    "cp.async past the end": (
        "copy_async<16>(data, p.in + 256, p.flag); commit_copies(); wait_copies<0>();",
        "16 bytes at byte 1024 of input 0",
    ),
    "cp.async in the latest group": (
        """const u32 own = data + 16 * thread;
           copy_async<16>(own, p.in);
           commit_copies();
           if (!p.flag) commit_copies();
           wait_copies<1>();
           load_shared<u32>(own);""",
        "race: a load reads shared memory .* in flight",
    ),
    "cp.async never committed": (
        "copy_async<16>(data, p.in); if (!p.flag) commit_copies(); wait_copies<0>();",
        "exits while a cp.async is pending",
    ),
    "too many bytes expected": (
        f"init(1); {_LOAD.format('1024 + 16 * p.flag')} wait(0);",
        r"deadlock\s+block 0, threads 0 to 63 wait for the mbarrier at offset 4096, .* and 16 bytes",
    ),
    "wrong parity": (
        f"init(1); {_LOAD.format(1024)} wait(p.flag); load_shared<u32>(data);",
        "race: a load reads shared memory",
    ),
    "load never waited for": (
        f"init(1); {_LOAD.format(1024)} if (!p.flag) wait(0);",
        "exits while a TMA load is pending",
    ),
    "mbarrier never initialised": ("if (!p.flag) init(64); barrier.arrive();", "no mbarrier has been initialised"),
    "mbarrier overwritten": (
        "init(64); store_shared(data + 4092 + 4 * p.flag, 0); barrier.arrive();",
        "mbarrier at offset 4096 has been overwritten",
    ),
    "one arrival too many": (
        "init(1); if (thread == 0) barrier.arrive_expecting(16 * p.flag), barrier.arrive();",
        "one arrival too many",
    ),
    "copied tensor map": (
        "const TensorMap copy = p.map; prefetch_map(p.flag ? copy : p.map);",
        "copied out of the kernel's parameters",
    ),
    "misaligned box": (
        """init(1);
           if (thread == 0) barrier.arrive_expecting(1024), tma_load(data, p.map, {p.flag, 0, 0, 0}, barrier);
           wait(0);""",
        "misaligned TMA box",
    ),
    "no proxy fence": (
        _STORE + "if (!p.flag) fence_async_shared(); bulk_store(p.out, data, 16); commit_stores(); wait_stores_read();",
        "thread 0 wrote with no fence_async_shared",
    ),
    "store's source reused": (
        _STORE
        + """fence_async_shared();
             bulk_store(p.out, data, 16);
             commit_stores();
             if (!p.flag) wait_stores_read();
             store_shared(data, 1);
             wait_stores_read();""",
        "race: .* was written between the issue of a TMA store",
    ),
    "store never waited for": (
        "bulk_store(p.out, data, 16); commit_stores(); if (!p.flag) wait_stores_read();",
        "exits while a TMA store",
    ),
    "wgmma's tile reused": (
        _WGMMA + "start(); store_shared(data + (p.flag ? 0 : 2048), 0); wgmma_wait<0>();",
        "race: .* between the issue of a wgmma",
    ),
    "wgmma's registers reused": (
        _WGMMA + "start(); a[0] = p.flag; wgmma_wait<0>(); pin(a);",
        "race: these registers were written",
    ),
    "another warp's wgmma still running": (
        """float d[8];
           const u64 tile = wgmma_descriptor<8>(data >> 4);
           Wgmma<bf16, 16>::from_shared<false, false>(d, tile, tile + 128, false);
           wgmma_commit();
           if (p.flag) sync_block();
           if (p.flag && thread >= 32) sync_named(1, 64);
           wgmma_wait<0>();
           if (!p.flag) sync_block();
           if (thread == 0) store_shared(data, 0);
           if (p.flag && thread < 32) sync_named(1, 64);""",
        "race: .* between the issue of a wgmma",
    ),
    "wgmma never waited for": (_WGMMA + "start(); if (!p.flag) wgmma_wait<0>();", "exits while a wgmma is pending"),
    "named barrier miscounted": (
        "sync_named(3, 64 + 32 * p.flag);",
        "deadlock.*named barrier 3, where 64 of 96 have arrived",
    ),
    "divergent shuffle": ("if (p.flag && lane == 5) sync_warp(); shuffle_xor(1, 1);", "divergence"),
    "mma without a lane": (
        "if (p.flag && lane == 5) return; float c[4] = {}; u32 a[4] = {}; mma_m16n8k16<f16>(c, a, 0, 0);",
        "mma.sync needs all 32 lanes",
    ),
    "register budget": (
        "if (thread < 32) shrink_registers<104>(); else p.flag ? grow_registers<240>() : grow_registers<232>();",
        "deadlock.*the budget exceeds the file",
    ),
    "spinning on a counter": (
        "if (thread == 63 && !p.flag) increment_release(p.counter); while (load_acquire(p.counter) == 0) {}",
        "deadlock.*a change from 0 in the counter at byte 0 of output 1",
    ),
    "division by zero": ("p.out[0] = p.in[7] / (p.in[1] - p.flag);", "integer division by zero"),
    "trap": ("if (p.flag && thread == 37) trap();", "kernel probe: block 0, thread 37: trap"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_reported(name):
    if name == "division by zero" and os.uname().machine != "x86_64":
        pytest.skip("only x86 traps on it")
    body, report = FAULTS[name]
    assert probe.run(body)[0] == ""
    error, _ = probe.run(body, flag=1)
    assert re.search(report, error, re.DOTALL), error


def outputs(body, words=None, **options):
    error, out = probe.run(body, words, **options)
    assert error == ""
    return out


def test_what_was_never_written_is_poison():
    out = outputs("if (thread == 0) p.out[0] = 0, p.out[1] = load_shared<u32>(data), p.out[2] = p.in[-1];")
    assert out[0] == 0
    assert (out[1:] == POISON).all()


def test_a_cta_cannot_wait_for_one_that_has_not_started():
    body = "if (thread) return; increment_release(p.counter); while (load_acquire(p.counter) < block_count()) {}"
    assert probe.run(body, blocks=probe.GPU.sm_count)[0] == ""
    assert "deadlock" in probe.run(body, blocks=probe.GPU.sm_count + 1)[0]


def test_a_loop_may_poll_two_barriers_in_turn():
    body = """
      const Barrier never{data};
      if (thread == 0) never.init(1);
      init(1);
      if (thread == 63) barrier.arrive();
      while (!never.try_wait(0) && !barrier.try_wait(0)) {}
      p.out[thread] = 1;"""
    assert (outputs(body)[:64] == 1).all()


def test_the_order_of_warps_follows_the_seed():
    def order(seed):
        body = "if (lane == 0) p.out[fetch_increment(p.counter)] = thread;"
        return tuple(outputs(body, threads=384, seed=seed)[:12])

    orders = [order(seed) for seed in range(8)]
    assert len(set(orders)) == 8
    assert orders == [order(seed) for seed in range(8)]


@pytest.mark.parametrize(("sync", "partner"), [("sync_block", 32), ("sync_warp", 1)])
def test_a_dropped_barrier_shows_with_every_seed(sync, partner):
    body = f"""
      store_shared(data + 4 * thread, thread);
      if (!p.flag) {sync}();
      p.out[thread] = load_shared<u32>(data + 4 * (thread ^ {partner}));"""
    for seed in range(4):
        np.testing.assert_array_equal(outputs(body, seed=seed)[:64], COUNT[:64] ^ partner)
        assert POISON in outputs(body, seed=seed, flag=1)[:64]


def test_a_store_reaches_global_memory_only_at_its_wait():
    body = """
      if (thread) return;
      store_shared(data, Vector<float, 4>{{1, 2, 3, 4}});
      fence_async_shared();
      bulk_store(p.out, data, 16);
      commit_stores();
      wait_stores_read();
      p.out[4] = p.out[0];
      wait_stores_written();
      p.out[5] = p.out[0];
      bulk_add(reinterpret_cast<float*>(p.out), data, 16);
      commit_stores();
      wait_stores_read();"""
    np.testing.assert_array_equal(outputs(body).view(np.float32)[:6], [2, 4, 6, 8, np.nan, 1])


def test_tma_swizzles_and_fills_with_zeros():
    body = """
      init(1);
      if (thread == 0) barrier.arrive_expecting(1024), tma_load(data, p.map, {4, -1, 0, 0}, barrier);
      wait(0);
      for (int i = thread; i < 256; i += 64) p.out[i] = load_shared<u32>(data + 4 * i);"""
    box = np.pad(COUNT.reshape(8, 8, 4), [(1, 0), (0, 1), (0, 0)])[:8, 1:]
    row, chunk = np.indices((8, 8))
    np.testing.assert_array_equal(outputs(body).reshape(8, 8, 4)[row, chunk ^ row], box)


def test_tf32_mmas_drop_low_bits_and_round_towards_zero():
    body = """
      float c[4] = {0, 0, 1, 1};
      const u32 a[4] = {bits_of(1 + 0x1p-10f + 0x1.8p-11f), bits_of(0x1.8p-27f), 0, 0};
      mma_m16n8k8_tf32(c, a, bits_of(2), 0);
      p.out[0] = bits_of(c[0]), p.out[1] = bits_of(c[2]), p.out[2] = round_tf32(1 + 0x1.8p-11f);"""
    np.testing.assert_array_equal(outputs(body).view(np.float32)[:3], [8 + 2**-7, 1, 1 + 2**-10])


@pytest.mark.parametrize(("element", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_conversions_agree_with_numpy(element, dtype):
    body = f"p.out[thread] = bits_of(unpack<{element}>(pack<{element}>(0, float_of(p.in[thread])), 1));"
    edges = [0, np.inf, np.nan, 65504, 65519.9, 65520, 3.4e38, 1e-40, 2**-25, 1.5 * 2**-24, 2**-14 - 2**-25]
    edges += [1 + n * 2.0**-bits for n in (1, 3) for bits in (8, 11)]
    rng = np.random.default_rng(0)
    random = probe.WORDS // 2 - len(edges)
    x = np.array([*edges, *rng.uniform(1, 2, random) * 2.0 ** rng.integers(-28, 18, random)], np.float32)
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(outputs(body, x.view(np.uint32), threads=probe.WORDS).view(np.float32), expected)


def test_the_context_switch_for_other_processors(tmp_path):
    """The fibers are built alone, so that the test needs no second copy of the whole runtime."""
    (tmp_path / "main.cc").write_text("""
      #include <cstdio>
      #include "core/fiber.cc"
      #include "core/memory.cc"
      simulator::Continuation outer, inner;
      int main() {
        const simulator::Stack stack;
        inner.Prepare([] { for (int i = 0;; ++i) std::printf("%d", i), inner.SwitchTo(outer); },
                      stack.bottom(), stack.top());
        for (char c : {'a', 'b', 'c'}) outer.SwitchTo(inner), std::putchar(c);
      }""")
    flags = ["-std=c++17", "-DSIMULATOR_PORTABLE_SWITCH", f"-I{build.HERE}", "-pthread"]
    subprocess.run([*build.compiler(), *flags, "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout == b"0a1b2c"
