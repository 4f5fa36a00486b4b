"""Which GPUs a program is lowered for, and whether this NVRTC can serve them and their driver."""

import ctypes
import shutil
import subprocess
import warnings

import jax
import pytest

import jaxattn
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.runtime import compiler, device, nvrtc
from jaxattn._transforms import dispatch
from tests.support import compare

pytestmark = pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")


@pytest.fixture
def machine(monkeypatch):
    """Makes this machine one with a GPU or several, a driver for a major version of CUDA, and perhaps another NVRTC."""

    def pretend(gpu, driver_major=99, nvrtc_version=None, archs=None):
        monkeypatch.setattr(device, "local_gpus", lambda: gpu if isinstance(gpu, list) else [gpu])
        monkeypatch.setattr(device, "_driver_major", lambda: driver_major)
        if nvrtc_version:
            monkeypatch.setattr(nvrtc, "version", lambda: nvrtc_version)
        if archs:
            monkeypatch.setattr(nvrtc, "supported_archs", lambda: archs)

    monkeypatch.delenv("JAXATTN_CUDA_ARCH", raising=False)
    dispatch._warn_once.cache_clear()
    device._warn_of_unlike_gpus.cache_clear()
    jax.clear_caches()
    yield pretend
    jax.clear_caches()


def lowered(**options):
    x = jax.ShapeDtypeStruct((1, 8, 1, 64), "bfloat16")
    attend = jax.jit(lambda x: jaxattn.dot_product_attention(x, x, x, **options))
    return attend.trace(x).lower(lowering_platforms=("cuda",)).as_text()


def test_the_named_architecture_wins_over_the_local_gpu(machine, monkeypatch):
    """The local driver does not matter either, since another machine will run the program."""
    machine(Gpu(86, 84), driver_major=11)
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm_90")
    assert "jaxattn_attention_sm90_forward" in lowered()


def test_naming_the_local_architecture_keeps_its_sm_count(machine, monkeypatch):
    machine(Gpu(90, 114))
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm_90")
    assert device.current_target().gpu == Gpu(90, 114)


@pytest.mark.parametrize(
    ("gpus", "common"),
    [
        ([Gpu(90, 132), Gpu(90, 114)], Gpu(90, 114)),
        ([Gpu(86, 84), Gpu(89, 128), Gpu(86, 82)], Gpu(86, 82, (89, 86))),
        ([Gpu(80, 108), Gpu(120, 170)], Gpu(86, 108, (120, 80))),
        ([Gpu(100, 148), Gpu(80, 108)], Gpu(80, 108, (100, 80))),
    ],
    ids=str,
)
def test_unlike_gpus_share_a_plan_that_fits_them_all(machine, gpus, common):
    machine(gpus)
    with warnings.catch_warnings(action="error"):
        assert device.current_target().gpu == common


def test_each_of_unlike_gpus_gets_its_cubin(machine, monkeypatch):
    machine([Gpu(90, 132), Gpu(120, 170)])
    monkeypatch.setattr(compiler, "images", lambda kernels, arch: dict.fromkeys(kernels, f"<for {arch}>".encode()))
    with pytest.warns(RuntimeWarning, match=r"portable kernels on all .*\(sm_90, sm_120\).*CUDA_ARCH, e.g. to sm_90"):
        text = lowered()
    assert "jaxattn_attention_sm80_forward" in text
    assert 0 < text.index("<for 120>") < text.index("<for 90>")

    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm_90")
    assert device.current_target().gpu == Gpu(90, 132)


def test_a_gpu_that_has_no_kernels_keeps_them_from_the_others(machine):
    machine([Gpu(86, 84), Gpu(75, 14)])
    with pytest.warns(RuntimeWarning, match=r"jax.numpy on all .*\(sm_75, sm_86\).*CUDA_ARCH, e.g. to sm_86"):
        assert "jaxattn_flash" not in lowered()


@pytest.mark.gpu
def test_the_driver_finds_its_cubin_among_those_for_other_gpus(request, monkeypatch):
    (own, *_), others = device.local_gpus(), [Gpu(120, 170), Gpu(100, 148), Gpu(86, 84), Gpu(80, 108)]
    monkeypatch.setattr(device, "local_gpus", lambda: [own, *others])
    request.addfinalizer(jax.clear_caches)
    jax.clear_caches()
    with warnings.catch_warnings(action="ignore"):
        out = jaxattn.dot_product_attention(*compare.ramp(40, 40, "bfloat16"), implementation="cuda")
    compare.assert_rounds_to(out, 20.5)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ((Gpu(90, 132), 12, (13, 0)), "NVRTC 13.0 .* CUDA 12 driver cannot load.*pip install .*nvidia-cuda-nvrtc-cu12"),
        ((Gpu(121, 48), 13, (12, 8), {90, 120}), "NVRTC 12.8 does not know sm_121.*--upgrade nvidia-cuda-nvrtc-cu12"),
        ((Gpu(990, 48),), "does not know sm_990"),
        (([Gpu(86, 84), Gpu(990, 48)],), "does not know sm_990"),
    ],
    ids=["old driver", "old NVRTC", "future GPU", "future GPU beside another"],
)
def test_an_nvrtc_that_cannot_serve_the_gpu_falls_back_and_gives_the_command(machine, setup, message):
    machine(*setup)
    with pytest.warns(RuntimeWarning, match=message):
        assert "jaxattn_flash" not in lowered()
    with pytest.raises(ValueError, match=message):
        lowered(implementation="cuda")


@pytest.mark.parametrize(("driver_major", "nvrtc_version"), [(12, (12, 9)), (13, (12, 9)), (13, (13, 5))])
def test_a_driver_takes_any_minor_version_and_older_majors(machine, driver_major, nvrtc_version):
    machine(Gpu(90, 132), driver_major, nvrtc_version)
    assert device.current_target().fault is None


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_drivers_version_is_read(tmp_path, monkeypatch):
    source = b"int cuDriverGetVersion(int* version) { *version = 12040; return 0; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source, check=True)
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(tmp_path / name))
    assert device._driver_major.__wrapped__() == 12


@pytest.mark.gpu
def test_the_local_gpu_can_be_served():
    assert device._driver_major() >= 12
    assert device.current_target().fault is None
