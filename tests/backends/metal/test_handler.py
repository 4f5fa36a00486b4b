"""Tests of the Metal handler over the fake framework, and of what users see when Metal fails.

Leaving `metal.installed` checks that no object leaked or was misused, so every test here checks that too.
"""

import concurrent.futures
import dataclasses
import functools
import json
import re
import runpy
import shutil
import types
import warnings
import zipfile

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends import registry
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.metal import attention, limits, self_test
from jaxattn._backends.metal.runtime import handler, sources
from jaxattn._cli import check, check_cases
from jaxattn._cli.bench import cases_metal
from jaxattn._cli.main import main
from jaxattn._plan import Zero
from jaxattn._problems import Attention
from jaxattn._transforms import dispatch
from tests import simulator, support
from tests.simulator import metal
from tests.simulator.metal import build, runtime
from tests.support import compare

WRAP, ALLOCATE = "newBufferWithBytesNoCopy:length:options:deallocator:", "newBufferWithLength:options:"
COMPILE, PIPELINE = "newLibraryWithSource:options:error:", "newComputePipelineStateWithFunction:error:"

ARRAYS = compare.inputs(batch=(1,), q_len=40, heads=2, kv_heads=1, dtype="bfloat16")
attend = functools.partial(jaxattn.dot_product_attention, implementation="metal")


@pytest.fixture(autouse=True)
def _simulator():
    if support.has_mac():
        pytest.skip("needs the Metal simulator")
    with support.on_metal():
        assert self_test.fault("matrix") is None
    yield
    self_test._failure.cache_clear()
    dispatch._warn_once.cache_clear()


def assert_right(out):
    compare.Expected(*ARRAYS).check_results(out=out)


def sent_during(mac, action):
    """How many times `action` sends each Objective-C message."""
    before = mac.counts()
    action()
    return {name: count - before.get(name, 0) for name, count in mac.counts().items() if count != before.get(name, 0)}


def fresh_kernels(monkeypatch, label):
    """Makes every source one that the process has not compiled."""
    program = sources.program
    monkeypatch.setattr(sources, "program", lambda kernel: f"{program(kernel)}// {label}\n")


def test_xla_s_own_buffers_are_not_copied():
    with metal.installed(guards=False) as mac:
        sent = sent_during(mac, lambda: assert_right(jax.jit(attend)(*ARRAYS)))
    assert sent[WRAP] == 6
    assert ALLOCATE not in sent


def test_buffers_that_metal_will_not_wrap_are_copied():
    with metal.installed(failing=WRAP) as mac:
        assert sent_during(mac, lambda: assert_right(attend(*ARRAYS)))[ALLOCATE] == 6


def forward_plan(**changes):
    inputs = dict(zip(("query", "key", "value"), ARRAYS, strict=True))
    problem = Attention(implementation=None, precision=None, scale=0.125, q_offset=0, window=(None, None))
    plan = attention.plan_forward(FlashGeometry.of(problem, inputs), "matrix")
    return dataclasses.replace(plan, steps=[dataclasses.replace(plan.steps[0], **changes)]), inputs


def test_a_misaligned_buffer_is_copied():
    plan, inputs = forward_plan()
    query = np.zeros(ARRAYS[0].size + 1, ARRAYS[0].dtype)[1:].reshape(ARRAYS[0].shape)
    query[...] = ARRAYS[0]
    with metal.installed(guards=False) as mac:
        sent = sent_during(mac, lambda: assert_right(handler.run_now(plan, inputs | {"query": query})["out"]))
    assert (sent[WRAP], sent[ALLOCATE]) == (5, 1)


def test_threads_compile_a_kernel_once_and_new_lengths_none(monkeypatch):
    fresh_kernels(monkeypatch, "threads")

    def run(length):
        return np.asarray(attend(*compare.ramp(length, length, "bfloat16")))

    def run_all():
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            for length, out in enumerate(pool.map(run, range(60, 72)), 60):
                compare.assert_rounds_to(out, (length + 1) / 2)

    with metal.installed(variant="threads") as mac:
        sent = sent_during(mac, run_all)
    assert (sent[COMPILE], sent[PIPELINE], sent["commit"]) == (1, 1, 12)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"failing": "commandBuffer"}, "cannot make a command buffer"),
        ({"failing": "computeCommandEncoder"}, "cannot make a command encoder"),
        ({"failing": "waitUntilCompleted"}, "the GPU failed a command buffer: simulated failure"),
        ({"max_buffer_bytes": 4096}, "10240 bytes is more than Metal's limit for a buffer, 4096"),
        ({"max_threads": 64}, "needs 128 threads in a threadgroup, but this GPU gives it 64"),
        ({"lanes": 64}, "needs 32 lanes in a SIMD group, but this GPU gives it 64"),
    ],
)
def test_a_failure_while_running_is_an_xla_error(settings, message):
    with metal.installed():
        compiled = jax.jit(attend).lower(*ARRAYS).compile()
    with metal.installed(**settings), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        compiled(*ARRAYS).block_until_ready()
    with metal.installed():
        assert_right(compiled(*ARRAYS))


def test_a_copy_that_cannot_be_allocated():
    plan, inputs = forward_plan()
    inputs["key"] = np.zeros(ARRAYS[1].size + 1, ARRAYS[1].dtype)[1:]
    with metal.installed(guards=False, failing=ALLOCATE), pytest.raises(RuntimeError, match="cannot allocate 5120"):
        handler.run_now(plan, inputs)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"blocks_per_sm": 1}, ValueError, "only CUDA can run"),
        ({"shared_bytes": 8}, ValueError, "Metal cannot take"),
        ({"blocks": 2**25}, ValueError, "Metal cannot take"),
        ({"shared_bytes": 2**16}, handler.Unusable, "needs 65536 bytes of threadgroup memory"),
    ],
)
def test_a_plan_that_metal_cannot_run(changes, error, message):
    with metal.installed(), pytest.raises(error, match=message):
        handler.run_now(*forward_plan(**changes))


def test_a_plan_that_clears_or_is_for_other_buffers():
    plan, inputs = forward_plan()
    with metal.installed():
        with pytest.raises(ValueError, match="only CUDA can run"):
            handler.run_now(dataclasses.replace(plan, steps=[Zero("out")]), inputs)
        with pytest.raises(jax.errors.JaxRuntimeError, match="expects 5120 bytes in buffer 1, but the call has 128"):
            handler.run(plan, inputs | {"key": inputs["key"][:, :1]})["out"].block_until_ready()


@pytest.mark.parametrize(
    ("failing", "message"), [("MTLCreateSystemDefaultDevice", "finds no GPU"), ("newCommandQueue", "command queue")]
)
def test_a_mac_with_no_usable_gpu(tmp_path, monkeypatch, failing, message):
    mac = runtime.Mac(shutil.copy(build.runtime_library(), tmp_path))  # A fresh copy has not looked for a GPU yet.
    monkeypatch.setattr(handler, "_ffi", mac)
    mac.configure(runtime.Settings(failing=failing))
    assert message in handler.fault()
    assert not mac.counts().get("live device")
    mac.configure(runtime.Settings())
    assert handler.fault() is None


@pytest.fixture
def automatic(monkeypatch):
    """Makes every call count as large."""
    monkeypatch.setattr(limits, "_MIN_MULTIPLICATIONS", 0)
    return jaxattn.dot_product_attention


def test_a_large_call_runs_on_the_gpu_and_a_small_one_does_not(monkeypatch):
    for threshold, calls in ((2 * 40 * 40 * 128, 1), (2 * 40 * 40 * 128 + 1, 0)):
        monkeypatch.setattr(limits, "_MIN_MULTIPLICATIONS", threshold)
        with metal.installed(variant=threshold) as mac:
            sent = sent_during(mac, lambda: assert_right(jaxattn.dot_product_attention(*ARRAYS)))
        assert sent.get("commit", 0) == calls


def test_an_export_holds_metal_kernels_only_if_they_are_named(automatic):
    with metal.installed(variant="export"):
        attention = jax.jit(automatic)
        assert "jaxattn_metal" in attention.lower(*ARRAYS).as_text()
        exported = jax.export.export(attention)(*ARRAYS)
        assert "jaxattn_metal" not in exported.mlir_module()
        assert_right(exported.call(*ARRAYS))
        named = jax.export.export(jax.jit(attend), disabled_checks=jaxattn.export_checks())(*ARRAYS)
        assert "jaxattn_metal" in named.mlir_module()
        assert_right(named.call(*ARRAYS))


def assert_falls_back_or_raises(automatic, message):
    with pytest.warns(RuntimeWarning, match=message):
        assert_right(automatic(*ARRAYS))
    with warnings.catch_warnings(action="error"):
        automatic(*ARRAYS, is_causal=True)
    with pytest.raises((RuntimeError, ValueError), match=message):
        attend(*ARRAYS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"other_layout": True}, "self-test failed: an 8x8 simdgroup_matrix matmul is wrong with its operand set by"),
        ({"idles": True}, "self-test failed: an 8x8 simdgroup_matrix matmul is wrong with its operand loaded plain"),
        ({"threadgroup_bytes": 4096}, "self-test failed: jaxattn_metal_attention_forward needs 8192 bytes"),
    ],
)
def test_a_gpu_that_fails_the_self_test(automatic, settings, message):
    self_test._failure.cache_clear()
    with metal.installed(variant=message, **settings):
        assert_falls_back_or_raises(automatic, message)


def gradient(argnum):
    def run(attend, arrays):
        bias = [compare.normal((40, 40))] * (argnum == 3)
        return jax.grad(lambda *xs: attend(*xs).astype(np.float32).sum(), argnum)(*arrays, *bias)

    return run


def masked(attend, arrays):
    return attend(*arrays, mask=np.arange(40) % 3 > 0)


def one_query(attend, arrays):
    return attend(arrays[0][:, :1], *arrays[1:])


@pytest.mark.parametrize(
    ("kernel", "check", "run"),
    [
        ("attention/classify_blocks", "pre-pass", masked),
        ("attention/backward_preprocess", "backward", gradient(0)),
        ("attention/backward_dq", "backward", gradient(0)),
        ("attention/backward_dkv", "backward", gradient(1)),
        ("attention/backward_dbias", "bias gradient", gradient(3)),
        ("decode/split_kv", "split-KV", one_query),
        ("decode/combine", "split-KV", one_query),
    ],
)
def test_each_kernel_is_checked_before_its_first_use(automatic, monkeypatch, kernel, check, run):
    """The kernel is made to write nothing. Calls that need it fall back, and the forward kernel stays in use."""
    read = sources.read

    def broken(path):
        return re.sub(r"(void run\(.*\{)", r"\1 return;", read(path)) if path == f"{kernel}.metal" else read(path)

    monkeypatch.setattr(sources, "read", broken)
    self_test._failure.cache_clear()
    with metal.installed(variant=kernel):
        assert_right(attend(*ARRAYS))
        with pytest.warns(RuntimeWarning, match=f"self-test failed: .* in the {check} check"):
            found = run(automatic, ARRAYS)
        expected = run(functools.partial(jaxattn.dot_product_attention, implementation="xla"), ARRAYS)
        np.testing.assert_allclose(np.float32(found), np.float32(expected), atol=0.05)


def test_the_scalar_variant_needs_no_lane_layout_but_is_tested_too():
    with metal.installed(variant="scalar", other_layout=True):
        assert_right(attend(*ARRAYS, implementation="metal_scalar"))
    self_test._failure.cache_clear()
    with metal.installed(idles=True):
        assert "`out` of a small attention differs" in self_test.fault("scalar")


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (COMPILE, "cannot compile jaxattn_metal_attention_forward: simulated failure"),
        ("newFunctionWithName:", "lacks jaxattn_metal_attention_forward"),
        (PIPELINE, "cannot make a pipeline for jaxattn_metal_attention_forward: simulated failure"),
    ],
)
def test_a_kernel_that_does_not_compile(automatic, monkeypatch, failing, message):
    fresh_kernels(monkeypatch, "never compiled")
    with metal.installed(variant=failing, failing=failing):
        assert_falls_back_or_raises(automatic, message)


def test_a_package_built_without_metal(automatic, monkeypatch, capsys):
    with metal.installed(variant="left out"), monkeypatch.context() as patch:
        patch.setattr(handler, "_ffi", types.SimpleNamespace(metal_left_out="metal-cpp is missing"))
        assert_falls_back_or_raises(automatic, "built without Metal: metal-cpp is missing")
        assert main(["info"]) == 0
        assert "unavailable: jaxattn was built without Metal: metal-cpp is missing" in capsys.readouterr().out


def test_metal_cpp_is_taken_from_where_the_variable_says(tmp_path, monkeypatch):
    headers, copy = runpy.run_path(str(simulator.build.FFI / "metal_cpp.py"))["headers"], build.metal_cpp()
    monkeypatch.setenv("JAXATTN_METAL_CPP", str(copy))
    assert headers(tmp_path) == copy.resolve()
    monkeypatch.setenv("JAXATTN_METAL_CPP", str(tmp_path))
    with pytest.raises(OSError, match="which holds no Metal/Metal"):
        headers(tmp_path)


def test_a_download_with_another_hash_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "mlx_metal.whl", "w") as wheel:
        wheel.writestr("mlx/include/metal_cpp/Metal/Metal.hpp", "")
    with pytest.raises(OSError, match=r"mlx_metal\.whl has SHA-256"):
        runpy.run_path(str(simulator.build.FFI / "metal_cpp.py"))["_unpack"](tmp_path / "mlx_metal.whl")
    assert not (tmp_path / "mlx").exists()


@pytest.mark.slow
def test_check_covers_the_probe_and_both_variants(monkeypatch, capsys):
    monkeypatch.setattr(
        check, "CASES", (check.CASES[1], check.CASES[4], check_cases.Attention(check_cases._weights, 2, 1, 5, 5, 32))
    )
    with metal.installed():
        assert main(["check", "--dtype", "float16"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("self-test passed", "\nmetal ", "\nmetal_scalar ", "PASSED: all 7 "))

    self_test._failure.cache_clear()
    with metal.installed(other_layout=True):
        assert main(["check", "--dtype", "float16", "--implementation", "metal"]) == 1
    assert "MISS metal cannot run: the Metal self-test failed" in capsys.readouterr().out


def test_check_tests_metal_where_a_plugin_is_the_default(monkeypatch, capsys):
    monkeypatch.setattr(check, "CASES", (check.CASES[1],))
    monkeypatch.setattr(jax, "default_backend", lambda: "mps")
    with metal.installed():
        assert main(["check", "--dtype", "float16"]) == 0
    assert "\nmetal " in capsys.readouterr().out


def test_check_misses_a_kernel_that_is_lost(monkeypatch, capsys):
    monkeypatch.setattr(check, "CASES", (check.CASES[1],))
    monkeypatch.setattr(registry, "KERNELS", [entry for entry in registry.KERNELS if entry.family.name != "metal"])
    with metal.installed(variant="lost kernel"):
        assert main(["check", "--dtype", "float16", "--implementation", "metal"]) == 1
    assert "MISS metal, float16" in capsys.readouterr().out


def test_bench_times_both_variants_by_the_gpu_s_clock(monkeypatch, capsys):
    monkeypatch.setattr(cases_metal, "_LENGTH", 32)
    with metal.installed():
        before = handler.totals()[1]
        assert main(["bench", "metal*d64/forward", "metal-decode/d128", "--json", "--rounds", "1"]) == 0
        spent = (handler.totals()[1] - before) / 1e9
    rows = json.loads(capsys.readouterr().out)["timings"]
    assert [row["ours"]["name"] for row in rows] == ["metal", "metal_scalar", "metal"]
    assert all(row["clock"] == "GPU / wall" and row["peer"]["seconds"] > 0 for row in rows)
    # At least three of a side's six timed calls take its median or longer.
    assert 0 < 3 * sum(row["ours"]["seconds"] for row in rows) <= spent
