"""The C++ plan decoder and launcher, on the simulator's fake driver."""

import concurrent.futures
import dataclasses
import struct
import threading

import numpy as np
import pytest

from jaxattn import _plan
from jaxattn._backends.common.target import Gpu
from tests import simulator
from tests.simulator import probe, runtime

pytestmark = pytest.mark.skipif(not simulator.available(), reason="the simulator needs Linux and a C++ compiler")

# This kernel uses every part of a plan. Rows 0 and 1 of a box are swizzled by 0 and 1 chunks of 16 bytes.
BODY = """
  init(1);
  if (thread == 0) barrier.arrive_expecting(1024), tma_load(data, p.map, {0, 0, 0, 0}, barrier);
  wait(0);
  if (thread != 0) return;
  fetch_increment(p.counter);
  p.out[0] = load_shared<u32>(data + 128), p.out[1] = p.in[255], p.out[2] = p.flag, p.out[3] = block_count();
"""

# Exported programs hold plans like this one, so it must run for as long as jaxattn exists. It is
# probe.plan(flag=7, blocks=5, blocks_per_sm=1, threads=256), with an image that names ./frozen.so.
VERSION_1 = bytes.fromhex("""
    4a58415001000000000000000300000000000000000400000000000000040000000000000400000000000000020000000000000000000000
    00000000020000000000000001000000000000002000000000000000a0ae96ad6200e3b7b6d9d84ea55ebb2b6c2d6eeb2bb17252f66194e7
    ea32ea04050000000000000070726f6265190000000000000039302033203233323434382030202e2f66726f7a656e2e736fc00000000000
    0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000
    0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000
    0000000000000000000000000000000000000000000000000000000000000000000000000000000000000700000000000000000000000000
    0000000000000000000000000000000000000000000000000000050000000000000001000000000000000001000000000000081000000000
    0000030000000000000080000000000000000000000000000000880000000000000001000000000000009000000000000000020000000000
    0000010000000000000000000000000000000000000000000000040000000000000080000000000000000000000000000000040000000000
    0000200000000000000008000000000000000100000000000000010000000000000000000000000000008000000000000000000400000000
    0000000400000000000000000000000000002000000000000000080000000000000001000000000000000100000000000000000000000000
    0000
""")


def run(plan=None, *, launcher=None, context=None, buffers=None, **options):
    """The outcome, and the words that BODY writes with the counter after them."""
    inputs, outputs = buffers or probe.buffers()
    plan = probe.encoded(BODY) if plan is None else plan
    outcome = (launcher or runtime.Launcher()).run(
        plan, context or runtime.Context(probe.GPU), inputs, outputs, **options
    )
    return outcome, [*outputs[0][:4], *outputs[-1]]


def count(outcome, call):
    return sum(line.split()[0] == call for line in outcome.calls)


def test_a_plan_runs():
    outcome, written = run(probe.encoded(BODY, flag=9, blocks=2))
    assert outcome.error == ""
    assert written == [36, 255, 9, 2, 2]


def test_a_kernel_that_is_launched_again_is_stored_once():
    plan, image = probe.plan(), runtime.image(probe.library("if (thread == 0) p.out[0] = ++*p.counter;"), probe.GPU)
    encoded = dataclasses.replace(plan, steps=[*plan.steps, *plan.steps[1:] * 2]).encode({probe.KERNEL: image})
    assert encoded.count(image) == 1
    inputs, outputs = probe.buffers()
    assert not runtime.Launcher().run(encoded, runtime.Context(probe.GPU), inputs, outputs).error
    assert outputs[0][0] == 3


def test_a_plan_of_version_1_still_runs(tmp_path, monkeypatch):
    (tmp_path / "frozen.so").symlink_to(probe.library(BODY))
    monkeypatch.chdir(tmp_path)
    outcome, written = run(VERSION_1)
    assert outcome.error == ""
    assert written == [36, 255, 7, 3, 3]
    assert {"cuFuncSetAttribute 4104", "cuMemsetD8Async 4", "cuLaunchKernel 3 256"} <= set(outcome.calls)


@pytest.mark.parametrize(("blocks_per_sm", "expected"), [(0, [20, 20, 20]), (1, [1, 7, 20]), (2, [2, 14, 20])])
def test_a_persistent_grid_follows_the_device(blocks_per_sm, expected):
    launcher, plan = runtime.Launcher(), probe.encoded(BODY, blocks=20, blocks_per_sm=blocks_per_sm)
    contexts = [runtime.Context(Gpu(90, sm_count)) for sm_count in (1, 7, 132)]
    assert [run(plan, launcher=launcher, context=context)[1][3] for context in contexts] == expected


# ---------------------------------------------------------------- contexts and threads


def test_loading_launches_nothing_and_spares_the_run():
    launcher, context = runtime.Launcher(), runtime.Context(probe.GPU)
    loaded, _ = run(launcher=launcher, context=context, load_only=True)
    ran, _ = run(launcher=launcher, context=context)
    assert [count(loaded, "cuModuleLoadData"), count(loaded, "cuLaunchKernel")] == [1, 0]
    assert [count(ran, "cuModuleLoadData"), count(ran, "cuLaunchKernel")] == [0, 1]


def test_a_module_loads_once_for_each_context_however_many_threads_race():
    launcher, plan = runtime.Launcher(), probe.encoded(BODY)
    contexts = [runtime.Context(probe.GPU) for _ in range(3)] * 4
    start = threading.Barrier(len(contexts))

    def loads(context):
        start.wait()
        results = [run(plan, launcher=launcher, context=context) for _ in range(5)]
        assert [(outcome.error, written) for outcome, written in results] == [("", [36, 255, 0, 1, 1])] * 5
        return sum(count(outcome, "cuModuleLoadData") for outcome, _ in results)

    with concurrent.futures.ThreadPoolExecutor(len(contexts)) as pool:
        assert np.reshape(list(pool.map(loads, contexts)), (4, 3)).sum(0).tolist() == [1, 1, 1]


def test_each_gpu_loads_the_first_cubin_of_a_bundle_that_it_can():
    gpus = [Gpu(120, 3), Gpu(90, 3), Gpu(86, 3)]
    image = _plan.bundle([runtime.image(probe.library(BODY), gpu) for gpu in gpus])
    launcher, plan = runtime.Launcher(), probe.plan().encode({probe.KERNEL: image})
    outcomes = [run(plan, launcher=launcher, context=runtime.Context(gpu), load_only=True)[0] for gpu in gpus]
    assert [(outcome.error, count(outcome, "cuModuleLoadData")) for outcome in outcomes] == [("", 1), ("", 2), ("", 3)]
    assert run(plan)[1] == [36, 255, 0, 1, 1]
    assert "lowered for another kind of GPU" in run(plan, context=runtime.Context(Gpu(80, 3)))[0].error
    for damaged, cause in ((image[:-1], "it ends early"), (_plan.bundle([]), "a kernel is missing")):
        assert run(probe.plan().encode({probe.KERNEL: damaged}))[0].error == f"malformed launch plan: {cause}"


def test_a_new_context_at_an_old_address_loads_again():
    launcher, context = runtime.Launcher(), runtime.Context(probe.GPU)
    run(launcher=launcher, context=context)
    context.id = runtime.Context(probe.GPU).id
    assert count(run(launcher=launcher, context=context)[0], "cuModuleLoadData") == 1


def test_a_kernel_with_more_shared_memory_is_another_function():
    launcher, context = runtime.Launcher(), runtime.Context(probe.GPU)
    for shared_bytes in (4104, 200_000):
        assert run(probe.encoded(BODY, shared_bytes=shared_bytes), launcher=launcher, context=context)[0].error == ""


@pytest.mark.parametrize(("current", "pushes"), [("own", 0), ("foreign", 1), ("none", 1)])
def test_the_streams_context_is_made_current_and_then_put_back(current, pushes):
    context = runtime.Context(probe.GPU)
    outcome, _ = run(context=context, current={"own": context, "foreign": runtime.Context(probe.GPU)}.get(current))
    assert outcome.error == ""
    assert count(outcome, "cuCtxPushCurrent_v2") == count(outcome, "cuCtxPopCurrent_v2") == pushes
    assert outcome.context_restored


# ---------------------------------------------------------------- buffers that are slices of one array


def run_on_slices(operand_at, result_at, counter_at=4096, **options):
    whole = np.zeros(8192, np.uint8)
    operand, result, counter = (
        whole[at : at + 4 * words].view(np.uint32)
        for at, words in ((operand_at, probe.WORDS), (result_at, probe.WORDS), (counter_at, 1))
    )
    operand[:] = np.arange(probe.WORDS)
    return run(buffers=([operand], [result, counter]), whole=whole, **options)


@pytest.mark.parametrize(("operand_at", "result_at"), [(16, 1040), (1024, 0)])
def test_aligned_slices_that_touch_are_used_in_place(operand_at, result_at):
    outcome, written = run_on_slices(operand_at, result_at)
    assert (outcome.error, written) == ("", [36, 255, 0, 1, 1])
    assert count(outcome, "cuMemAlloc_v2") == count(outcome, "cuMemcpyDtoDAsync_v2") == 0


@pytest.mark.parametrize("offset", [1, 2, 8])
def test_an_operand_that_is_not_aligned_is_copied(offset):
    outcome, written = run_on_slices(offset, 2048)
    assert (outcome.error, written) == ("", [36, 255, 0, 1, 1])
    assert [line for line in outcome.calls if line.startswith(("cuThread", "cuMemA", "cuMemc", "cuMemF"))] == [
        "cuThreadExchangeStreamCaptureMode 2",
        "cuMemAlloc_v2 1024",
        "cuThreadExchangeStreamCaptureMode 0",
        "cuMemcpyDtoDAsync_v2 1024",
        "cuMemFree_v2",
    ]
    assert outcome.context_restored


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ((0, 0), "result 0 overlaps operand 0"),
        ((0, 1008), "result 0 overlaps operand 0"),
        ((1008, 0), "result 0 overlaps operand 0"),
        ((0, 2048, 512), "result 1 overlaps operand 0"),
        ((0, 2048, 2064), "result 1 overlaps result 0"),
        ((0, 2050), "result 0 is not aligned to 16 bytes"),
    ],
)
def test_a_result_in_a_bad_place_is_refused(places, cause):
    outcome, _ = run_on_slices(*places)
    assert outcome.error.startswith(cause)
    assert outcome.calls == []


def test_an_operand_that_is_not_aligned_is_refused_if_no_copy_fits():
    outcome, _ = run_on_slices(2, 2048, failing_call="cuMemAlloc_v2")
    assert outcome.error.startswith("operand 0 is a slice that is not aligned to 16 bytes, and there is no memory")
    assert count(outcome, "cuLaunchKernel") == count(outcome, "cuMemFree_v2") == 0
    assert count(outcome, "cuThreadExchangeStreamCaptureMode") == 2


# ---------------------------------------------------------------- the driver fails


def test_each_failure_of_the_driver_is_named_and_leaves_the_launcher_usable():
    calls = {line.split()[0] for line in run()[0].calls}
    assert len(calls) == 13  # All of cuda_driver.h but cuGetErrorName, cuModuleUnload and those for aligned copies.
    for call in calls:
        launcher, context = runtime.Launcher(), runtime.Context(probe.GPU)
        outcome, _ = run(launcher=launcher, context=context, failing_call=call)
        assert outcome.error == f"{call} failed with CUDA_ERROR_UNKNOWN"
        assert outcome.context_restored or call == "cuCtxPopCurrent_v2"
        assert count(outcome, "cuModuleUnload") == (call in ("cuModuleGetFunction", "cuFuncSetAttribute"))
        outcome, written = run(launcher=launcher, context=context)
        assert (outcome.error, written) == ("", [36, 255, 0, 1, 1])


def test_an_error_without_a_name_is_given_by_number():
    outcome, _ = run(probe.plan().encode({probe.KERNEL: b"no cubin"}), failing_call="cuGetErrorName")
    assert outcome.error == "cuModuleLoadData failed with error 200"


def test_a_program_for_another_gpu_says_so():
    outcome, _ = run(context=runtime.Context(Gpu(80, 108)))
    assert "CUDA_ERROR_NO_BINARY_FOR_GPU: the program was lowered for another kind of GPU" in outcome.error


def test_too_much_shared_memory_is_refused():
    outcome, _ = run(probe.encoded(BODY, shared_bytes=probe.GPU.shared_bytes + 1))
    assert outcome.error == "cuFuncSetAttribute failed with CUDA_ERROR_INVALID_VALUE"


@pytest.mark.parametrize(
    "change",
    [{"box": (64, 8, 1, 1)}, {"box": (3, 8, 1, 1)}, {"strides_bytes": (120, 1024, 1024)}],
    ids=["wider than its swizzle", "rows of 12 bytes", "stride of 120 bytes"],
)
def test_a_tensor_map_that_the_driver_refuses(change):
    outcome, _ = run(probe.encoded(BODY, tensor_map=dataclasses.replace(probe.MAP, **change)))
    assert outcome.error == "cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID_VALUE"


# ---------------------------------------------------------------- the plan is wrong


def test_a_plan_cut_short_anywhere_is_refused():
    plan, launcher = probe.encoded(BODY), runtime.Launcher()
    for length in range(len(plan)):
        outcome, _ = run(plan[:length], launcher=launcher)
        assert (outcome.error, outcome.calls) == ("malformed launch plan: it ends early", [])


def test_a_plan_from_a_later_release_names_both_versions():
    plan = probe.encoded(BODY)
    outcome, _ = run(plan[:4] + struct.pack("<Q", _plan.VERSION + 1) + plan[12:])
    assert f"version {_plan.VERSION + 1}, but this jaxattn reads version {_plan.VERSION}" in outcome.error


def test_what_is_not_a_plan_is_refused():
    plan = probe.encoded(BODY)
    assert "does not start with JXAP" in run(b"\x7fELF" + plan[4:])[0].error
    assert "bytes follow its last step" in run(plan + b"\0")[0].error


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"blocks": 0}, "the grid is out of range"),
        ({"blocks": 2**31}, "the grid is out of range"),
        ({"threads": 1025}, "a block is out of range"),
        ({"shared_bytes": 2**32 + 16}, "a block is out of range"),
        ({"sizes": (32, 9, 1, 1)}, "a tensor map reaches past its buffer"),
        ({"sizes": (32, 2**57 + 1, 1, 1)}, "a tensor map reaches past its buffer"),
        ({"box": (32, 257, 1, 1)}, "a tensor map's size or box is bad"),
        ({"element_bytes": 3}, "a tensor map's elements are not 1, 2, 4 or 8 bytes"),
        ({"swizzle_bytes": 16}, "a tensor map's swizzle is not 0, 32, 64 or 128 bytes"),
    ],
)
def test_a_value_out_of_range_is_refused(options, cause):
    if hasattr(probe.MAP, next(iter(options))):
        options = {"tensor_map": dataclasses.replace(probe.MAP, **options)}
    outcome, _ = run(probe.encoded(BODY, **options))
    assert outcome.error == f"malformed launch plan: {cause}"
    assert count(outcome, "cuLaunchKernel") == 0


def test_no_corrupt_byte_crashes_the_launcher():
    """Each byte in turn gets its top bit flipped. Launching is refused, so an intact plan ends in an error too."""
    plan, causes = probe.encoded(BODY), set()
    launcher, context = runtime.Launcher(), runtime.Context(probe.GPU)
    for at in range(len(plan)):
        corrupt = plan[:at] + bytes([plan[at] ^ 0x80]) + plan[at + 1 :]
        outcome, _ = run(corrupt, launcher=launcher, context=context, failing_call="cuLaunchKernel")
        assert outcome.error.startswith(("malformed launch plan: ", "the plan expects", "the program holds", "cu"))
        assert outcome.context_restored
        causes.add(outcome.error.removeprefix("malformed launch plan: "))
    assert causes >= {
        "a step is of no known kind",
        "a step clears no buffer",
        "a slot lies outside the parameters",
        "a pointer names no buffer",
        "a tensor map names no buffer",
        "a tensor map's rank is not 1 to 5",
    }


def test_buffers_must_be_those_that_were_planned_for():
    inputs, outputs = probe.buffers()
    missing, _ = run(buffers=(inputs, outputs[:1]))
    short, _ = run(buffers=([inputs[0][:-1]], outputs))
    assert (missing.error, missing.calls) == ("the plan is for 3 buffers, but the call has 2", [])
    assert (short.error, short.calls) == ("the plan expects 1024 bytes in buffer 0, but the call has 1020", [])
