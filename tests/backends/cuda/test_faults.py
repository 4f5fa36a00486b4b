"""Faults around the kernels, each in a process of its own. All end in the right result or a clear error."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest

from jaxattn._backends.cuda.runtime import nvrtc
from tests.simulator import probe
from tests.support import ROOT

needs_compiler = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and c++")
needs_nvrtc = pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")

COMPILE = """
import hashlib, sys
from jaxattn._backends.cuda.runtime import compiler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Kernel
entry = EntryPoint("attention/prepass/list_blocks.cu")
kernel = Kernel(entry.source, entry.name, "constexpr int THREADS = 128;", "")
print("ready", flush=True)
sys.stdin.read()
print(hashlib.sha256(compiler.images([kernel], 90)[kernel]).hexdigest())
"""


def python(program, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | {name: str(x) for name, x in variables.items()}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True, **pipes)


def finish(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return out, errors


def build(*arguments):
    subprocess.run(["c++", "-std=c++17", f"-I{ROOT / 'ffi'}", *arguments], check=True)


@pytest.mark.slow
@needs_nvrtc
def test_eight_processes_compile_one_kernel_at_once(tmp_path):
    processes = [python(COMPILE, JAXATTN_CACHE_DIR=tmp_path) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        process.stdin.close()
        process.stdin = None
    (digest,) = {finish(process)[0] for process in processes}
    (entry,) = tmp_path.iterdir()
    written = entry.stat().st_mtime_ns
    assert finish(python(COMPILE, JAXATTN_CACHE_DIR=tmp_path))[0] == f"ready\n{digest}"
    assert entry.stat().st_mtime_ns == written


@needs_nvrtc
@pytest.mark.slow
def test_a_disk_that_fills_up_during_the_write(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    out, _ = finish(python(limit + COMPILE, JAXATTN_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1))
    assert len(out.split()[1]) == 64
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_without_nvrtc_a_gpu_call_falls_back_and_says_what_to_install():
    program = """
import sys; sys.modules["cuda"] = None
import jax, jaxattn
x = jax.ShapeDtypeStruct((1, 8, 1, 64), "bfloat16")
print(jax.jit(jaxattn.dot_product_attention).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text())
"""
    out, errors = finish(python(program, JAXATTN_CUDA_ARCH="sm_90"))
    assert "dot_general" in out
    assert "jaxattn_flash" not in out
    assert errors.count("NVRTC is not available") == 1
    assert "install jaxattn with its cuda13 or cuda12 extra" in errors


@needs_compiler
def test_a_driver_that_is_too_old_is_named(tmp_path):
    (tmp_path / "driver.cc").write_text('extern "C" int cuGetErrorName() { return 0; }')
    (tmp_path / "main.cc").write_text("""
        #include <iostream>
        #include "cuda_driver.h"
        int main() try { jaxattn::cuda::OpenDriver(); } catch (const std::exception& e) { std::cout << e.what(); }
    """)
    build("-shared", "-fPIC", tmp_path / "driver.cc", "-o", tmp_path / "libcuda.so.1")
    build(tmp_path / "main.cc", ROOT / "ffi/cuda_driver.cc", "-ldl", "-o", tmp_path / "main")
    said = subprocess.check_output(tmp_path / "main", env={"LD_LIBRARY_PATH": str(tmp_path)}, text=True)
    assert said == "the NVIDIA driver is too old: it lacks cuStreamGetCtx; CUDA 12 or later is needed"


@pytest.mark.slow
@needs_compiler
def test_mutated_plans_under_the_sanitizers(tmp_path):
    sanitizers, fuzzer = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"], tmp_path / "fuzzer"
    trial = ["c++", *sanitizers, "-xc++", "-", "-o", fuzzer]
    if subprocess.run(trial, input=b"int main() {}", capture_output=True, check=False).returncode:
        pytest.skip("this compiler has no sanitizers")
    build(*sanitizers, ROOT / "tests/backends/cuda/plan_fuzzer.cc", ROOT / "ffi/plan.cc", "-o", fuzzer)
    plan = probe.plan()
    encoded = dataclasses.replace(plan, steps=[*plan.steps] * 2).encode({probe.KERNEL: b"an image"})
    counts = subprocess.check_output([fuzzer, "100000"], input=encoded, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert min(map(int, counts.split())) > 10000, "both accepted and refused plans must be common"
