"""How the simulator fits in: what it replaces, and which calls it takes. Also its agreement with a real GPU."""

import concurrent.futures
import functools
import re

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import device, nvrtc, sources
from tests import simulator
from tests.simulator import build
from tests.support import compare, oracle

needs_simulator = pytest.mark.skipif(not simulator.available(), reason="the simulator needs Linux and a C++ compiler")


def kernel_files():
    """The code of each kernel source, without comments."""
    root = sources.directory()
    paths = sorted(path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): re.sub(r"//.*", "", path.read_text()) for path in paths}


def test_the_stand_ins_replace_exactly_the_ptx_headers():
    def functions(files):
        return {name: set(re.findall(r"\bDEVICE [\w<>:*& ]+? (\w+)\(", text)) for name, text in files.items()}

    real = functions({name: text for name, text in kernel_files().items() if name.startswith("ptx/")})
    assert all(real.values())
    real["ptx/base.cuh"] |= {"min", "max", "fmaxf", "fminf", "fmaf", "fmax", "fma"}  # CUDA provides these.
    assert functions(build.stand_ins()) == real


def test_only_the_ptx_headers_hold_ptx_or_intrinsics():
    pattern = r"\basm\b|\b__(?!restrict__)\w+|\b(?:threadIdx|blockIdx|blockDim|gridDim|warpSize|atomic[A-Z]\w*)\b"
    holders = {name for name, text in kernel_files().items() if re.search(pattern, text)}
    assert holders == set(build.stand_ins())


# ---------------------------------------------------------------- installing


def attend(implementation):
    return functools.partial(jaxattn.dot_product_attention, is_causal=True, implementation=implementation)


def on_cpu(arrays):
    return jax.device_put(arrays, jax.devices("cpu")[0])


def operands(**options):
    return compare.inputs(**{"head_dim": 128, "dtype": "bfloat16", **options})


def images(lowered):
    """The architecture and the SM count in each simulated kernel's image."""
    return set(re.findall(r"(\d{2,3}) (\d+) \d+ \d+ /", lowered.as_text().replace("\\00", "\n")))


@needs_simulator
def test_only_calls_that_name_a_kernel_are_simulated_and_only_while_it_is_installed():
    arrays, named = on_cpu(operands()), jax.jit(attend("cuda"))
    with simulator.installed():
        compare.Expected(*operands(), is_causal=True).check_results(out=named(*arrays))
        assert "jaxattn_flash_forward" in named.lower(*arrays).as_text()
        for implementation in (None, "xla"):
            assert "jaxattn_flash_forward" not in jax.jit(attend(implementation)).lower(*arrays).as_text()
    with pytest.raises(ValueError, match="it needs an NVIDIA GPU"):
        named(*arrays)


@needs_simulator
def test_installations_nest():
    arrays, named = on_cpu(operands()), jax.jit(attend("cuda"))
    with simulator.installed():
        outer = named.lower(*arrays)
        with simulator.installed(arch=86, sm_count=2):
            inner = named.lower(*arrays)
        assert named.lower(*arrays).as_text() == outer.as_text()
    assert (images(outer), images(inner)) == ({("90", "3")}, {("86", "2")})
    assert ["sm90" in lowered.as_text() for lowered in (outer, inner)] == [True, False]
    compare.Expected(*operands(), is_causal=True).check_results(out=inner.compile()(*arrays))


@needs_simulator
@pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")
def test_lowering_for_a_real_gpu_still_makes_a_cubin(monkeypatch):
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm_90")
    with simulator.installed():
        lowered = jax.jit(attend("cuda")).trace(*operands()).lower(lowering_platforms=("cuda",))
    assert "\\7FELF" in lowered.as_text()
    assert not images(lowered)


@needs_simulator
@pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"])
def test_several_devices_simulate_at_once(implementation):
    arrays, f = operands(batch=(4, 1), q_len=200), attend(implementation)
    devices = jax.devices("cpu")[:4]
    spec = jax.P("batch")
    mesh = jax.sharding.Mesh(devices, ("batch",))
    with simulator.installed():
        alone = jax.vmap(f)(*on_cpu(arrays))
        compare.assert_same_bits(jax.pmap(f, devices=devices)(*arrays), alone)
        compare.assert_same_bits(jax.jit(jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec))(*arrays), alone)


# ---------------------------------------------------------------- against the hardware


@pytest.mark.gpu
@needs_simulator
@pytest.mark.parametrize(
    ("implementation", "dtype", "head_dim"),
    [("cuda", "bfloat16", 128), ("cuda", "float16", 64), ("cuda_sm80", "bfloat16", 128), ("cuda_sm80", "float32", 64)],
)
def test_the_simulator_agrees_with_the_gpu(implementation, dtype, head_dim, capsys, record_property):
    """The two differ in the last bits of sums and exponentials, which sometimes tips a rounding to 16 bits or TF32."""
    arrays = operands(batch=(1,), q_len=300, head_dim=head_dim, dtype=dtype)
    cotangents = compare.cotangents_for(*arrays, "out")
    gpu = device.present_gpu()

    @jax.jit
    def results(arrays, d_out):
        out, pullback = jax.vjp(attend(implementation), *arrays)
        return dict(zip(("out", "query", "key", "value"), (out, *pullback(d_out)), strict=True))

    def run_on(place):
        return jax.tree.map(np.float64, jax.device_get(results(*jax.device_put((arrays, cotangents["out"]), place))))

    with simulator.installed(gpu.arch, gpu.sm_count), concurrent.futures.ThreadPoolExecutor() as pool:
        real, simulated = pool.map(run_on, [jax.devices()[0], jax.devices("cpu")[0]])
    answer = oracle.Attention(*arrays, is_causal=True)
    exact = {"out": answer.out, **answer.gradients(**cotangents)}

    ratios, report = [], f"\n{implementation}, {dtype}, head dim {head_dim}: mean absolute differences"
    for name in real:
        pairs = [(simulated, real), (real, exact), (simulated, exact)]
        between, *errors = (np.abs(a[name] - b[name]).mean() for a, b in pairs)
        ratios.append(between / min(errors))
        report += (
            f"\n  {name:5}  simulator-GPU {between:.2e}  GPU-float64 {errors[0]:.2e}  simulator-float64 {errors[1]:.2e}"
            f"  ratio {ratios[-1]:.3f}  same bits {np.mean(simulated[name] == real[name]):.2%}"
        )
    record_property("differences", report)
    with capsys.disabled():
        print(report)
    assert all(ratio < 0.2 for ratio in ratios), report
