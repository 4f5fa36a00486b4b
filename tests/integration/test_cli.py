"""The commands of `python -m jaxattn`: info, check and bench."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._cli import check, machine
from jaxattn._cli.bench import cases, catalog, clocks, startup
from jaxattn._cli.bench.report import Demand, Reading, Report, Side, Timing
from jaxattn._cli.bench.workload import Contender
from jaxattn._cli.main import main

H100 = Target("sm_90", Gpu(90, 132))
NO_NVRTC = Target("sm_90", Gpu(90, 132), fault="NVRTC is not available")
CHECK_XLA = ["check", "--implementation", "xla", "--dtype", "float32-highest"]
TINY = {"batch": 1, "length": 32, "heads": 2, "head_dim": 8, "dtype": "float32"}


def pretend(monkeypatch, target):
    monkeypatch.setattr(machine, "target", lambda: target)


def offer(monkeypatch, *lists):
    for name in ("gpu_cases", "other_cases"):
        monkeypatch.setattr(catalog, name, lambda: [case for some in lists for case in some])


@pytest.mark.slow
def test_info_needs_only_the_base_dependencies():
    blocked = "import runpy, sys; sys.modules.update(cuda=None, matplotlib=None, optax=None)"
    command = [sys.executable, "-c", f"{blocked}; runpy.run_module('jaxattn', run_name='__main__')", "info"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert jax.__version__ in output
    assert "NVRTC is not available" in output
    assert "available: jax.numpy" in output


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (H100, "available: the Hopper kernels"),
        (Target("sm_86", Gpu(86, 80)), "available: the portable kernels"),
        (
            Target("sm_75", Gpu(75, 40)),
            "unavailable: the portable kernels need sm_80 or later, and the target is sm_75",
        ),
        (NO_NVRTC, "unavailable: NVRTC is not available"),
        (Target("cpu"), "unavailable: it needs an NVIDIA GPU"),
    ],
)
def test_info_says_why(monkeypatch, capsys, target, expected):
    pretend(monkeypatch, target)
    assert main(["info"]) == 0
    assert f" cuda {expected}" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("arch", [90, 100, 103, 120])
def test_info_points_a_b200_to_cudnn(monkeypatch, capsys, arch):
    pretend(monkeypatch, Target(f"sm_{arch}", Gpu(arch, 148)))
    assert main(["info"]) == 0
    assert ("probably much faster" in capsys.readouterr().out) == (arch in (100, 103))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["chek"], "invalid choice"),
        (["check", "--dtype", "int8"], "invalid choice"),
        (["bench", "small", "nothing"], "'nothing' matches no case"),
        (["bench", "dense"], "need an NVIDIA GPU"),
        (["bench", "--rounds", "0"], "at least 1"),
        (["bench", "--plot", "ratios.txt"], "ends in one of"),
        (["bench", "--plot", "no/such/folder/ratios.png"], "cannot write"),
        (["bench", "memory", "--plot", "ratios.png"], "has a peer"),
    ],
)
def test_bad_arguments(monkeypatch, capsys, argv, message):
    pretend(monkeypatch, Target("cpu"))
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_plot_without_matplotlib():
    program = "import runpy, sys; sys.modules['matplotlib'] = None; runpy.run_module('jaxattn', run_name='__main__')"
    child = subprocess.run([sys.executable, "-c", program, "bench", "--plot", "x.png"], capture_output=True, text=True)
    assert child.returncode == 2
    assert "--plot needs matplotlib" in child.stderr
    assert "compiling" not in child.stderr


@pytest.mark.slow
def test_check_passes(capsys):
    assert main(CHECK_XLA) == 0
    assert f"PASSED: all {len(check.CASES)}" in capsys.readouterr().out


def _cannot_build(attend, q, k, v):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda attend, q, k, v: 0 * attend(q, k, v), "out is off by 1.0e+00"),
        (lambda attend, q, k, v: 1.0001 * attend(q, k, v), "out is off by 1.0e-04"),
        (lambda attend, q, k, v: attend(q, k, v).at[0, 0, 0, 0].set(jnp.nan), "out is off by inf"),
        (lambda attend, q, k, v: attend(q, jax.lax.stop_gradient(k), v), ": d_key is off by 1.0e+00\n"),
        (_cannot_build, "RuntimeError: no kernel image"),
    ],
    ids=["zeros", "slightly", "nan", "gradient", "raises"],
)
def test_check_fails_a_broken_implementation(monkeypatch, capsys, broken, message):
    def attention(*operands, is_causal, precision, implementation):
        with jax.default_matmul_precision(precision):
            return broken(jax.nn.dot_product_attention, *operands)

    monkeypatch.setattr(check, "CASES", check.CASES[1:2])
    monkeypatch.setattr(jaxattn, "dot_product_attention", attention)
    assert main(CHECK_XLA) == 1
    assert message in capsys.readouterr().out


def test_check_fails_a_gpu_whose_kernels_are_unusable(monkeypatch, capsys):
    pretend(monkeypatch, NO_NVRTC)
    monkeypatch.setattr(check, "CASES", check.CASES[:1])
    assert main(["check", "--dtype", "float32"]) == 1
    assert "MISS cuda cannot run: NVRTC is not available" in capsys.readouterr().out


def test_check_fails_an_implementation_that_is_asked_for_and_absent(capsys):
    assert main(["check", "--implementation", "metal"]) == 1
    assert "MISS metal cannot run" in capsys.readouterr().out


def test_bench_filters(monkeypatch, capsys):
    pretend(monkeypatch, H100)
    assert main(["bench", "--list", "dense/*/train", "llama"]) == 0
    names = capsys.readouterr().out.split()
    assert len(set(names)) == 18 + 2
    assert {"dense/d256-t16384-full/train", "features/llama/forward"} < set(names)


def test_bench_cases_describe_their_contenders():
    races = [case for case in (*catalog.gpu_cases(), *catalog.other_cases()) if isinstance(case, cases.Race)]
    for workload in {race.workload for race in races if not race.name.startswith("dense")}:
        assert dict(workload.ours.options)["implementation"] == workload.ours.name
        operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in workload.operands]
        results = jax.eval_shape(workload.ours.forward, jax.eval_shape(workload.ours.prepare, operands), operands)
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in workload.results]


def test_bench_counts_work():
    assert cases.attention(is_causal=False).work("forward") == (4 * 4 * 16 * 4096**2 * 128 / 1e12, "TFLOP/s")
    assert cases.attention().work("train")[0] == 3.5 / 2 * cases.attention(is_causal=False).work("forward")[0]
    visible = sum(min(i + 1, 1024) for i in range(4096))
    assert cases.attention(window=1024).flops == pytest.approx(4 * 4 * 16 * 128 * visible, rel=1e-3)


def test_bench_reports(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(clocks, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(clocks, "_SUSTAINED_SECONDS", 0)
    workload = cases.attention(cases.FALLBACK, cases.XLA, errors=True, deviation=4, window=9, **TINY)
    offer(monkeypatch, cases.races("tiny/window", workload, on_cpu=True))
    assert main(["bench", "--json", "--sustained", "--rounds", "1", "--plot", str(tmp_path / "ratios.png")]) == 0
    output = capsys.readouterr()
    forward, train = json.loads(output.out)["timings"]
    assert forward["ratio"] == forward["peer"]["seconds"] / forward["ours"]["seconds"]
    assert train["sustained_ratio"] > 0
    assert 0 < max(train["ours"]["errors"].values()) < 1e-5
    assert "TFLOP/s" in output.err
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")


def test_bench_goes_on_after_failures(monkeypatch, capsys):
    def race(name, ours, peer):
        return cases.races(f"tiny/{name}", cases.attention(ours, peer, **TINY), ("forward",), on_cpu=True)

    zeros = Contender("zeros", lambda q, k, v, **options: 0 * q)
    offer(
        monkeypatch,
        race("ours", cases.CUDA, cases.XLA),
        race("peer", cases.XLA, Contender("absent", lambda *operands, **options: 1 / 0)),
        race("wrong", zeros, cases.XLA),
        race("fine", cases.XLA, cases.XLA),
        [cases.Gauge("tiny/gauge", "s", lambda: 1 / 0)],
    )
    assert main(["bench", "--json", "--rounds", "1"]) == 1
    output = capsys.readouterr()
    ours, peer, wrong, fine = json.loads(output.out)["timings"]
    assert "implementation='cuda' cannot run" in ours["ours"]["failure"]
    assert "ZeroDivisionError" in peer["peer"]["failure"]
    assert peer["ours"]["seconds"] > 0
    assert "differ from the peer's" in wrong["failure"]
    assert [row["ratio"] is None for row in (ours, peer, wrong, fine)] == [True, True, True, False]
    assert "1 of 4" in output.err
    assert "FAILED tiny/gauge: ZeroDivisionError" in output.err


def test_bench_summary():
    def row(name, ratio):
        return Timing(name, "kernels", 1.0, "TFLOP/s", Side("cuda", 1.0), Side("cuDNN", ratio))

    rows = [row("dense/a/train", 8.0), row("dense/b/train", 0.5), row("dense/a/forward", 3.0)]
    (summary,) = Report("", {}, rows, []).summaries()
    assert (summary.geometric_mean, summary.worst, summary.worst_case) == (pytest.approx(2.0), 0.5, "b")


@pytest.mark.parametrize(
    ("demand", "floor"),
    [
        (Demand(8e14, "bfloat16", 3e12), 2.0),
        (Demand(8e14, "bfloat16", 9e12), 3.0),
        (Demand(0, "float32", 3e12), 1.0),
        (Demand(8e14, "float32", 3e12), None),
        (None, None),
    ],
)
def test_bench_floor(demand, floor):
    ceilings = [Reading("ceiling/product-bfloat16", "TFLOP/s", 400.0), Reading("ceiling/read", "GB/s", 3000.0)]
    row = Timing("a/b/forward", "kernels", 1.0, "TFLOP/s", Side("cuda", 4.0), Side("cuDNN", 5.0), demand=demand)
    report = Report("", {}, [row], ceilings)
    assert json.loads(report.to_json())["timings"][0]["floor_seconds"] == floor
    assert (f" {floor / 4:.0%}" in str(report)) if floor else ("floor" not in str(report))


@pytest.mark.slow
def test_bench_measures_the_ceilings(monkeypatch, capsys):
    ceilings = [case for case in catalog.other_cases() if case.name.startswith("ceiling")]
    offer(monkeypatch, ceilings, cases.races("tiny/plain", cases.attention(cases.FALLBACK, cases.XLA, **TINY)))
    assert main(["bench", "--json", "--rounds", "1"]) == 0
    forward, train = json.loads(capsys.readouterr().out)["timings"]
    assert 0 < 2.9 * forward["floor_seconds"] < train["floor_seconds"] < 3.6 * forward["floor_seconds"]


def test_bench_measures_memory(capsys):
    assert main(["bench", "--json", "fallback*memory"]) == 0
    (reading,) = json.loads(capsys.readouterr().out)["readings"]
    assert 0 < reading["value"] < 1024


@pytest.mark.slow
def test_bench_start_up_runs_in_a_fresh_process(tmp_path):
    assert startup.in_fresh_process(str(tmp_path), "xla", length=8).keys() == {"forward", "train"}
