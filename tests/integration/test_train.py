"""examples/train.py, on a tiny model."""

import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from examples import train

TINY = "--steps 30 --batch 4 --length 32 --layers 1 --heads 2 --head-dim 16 --dtype float32 --log-every 1"


def run(*arguments, devices=1):
    """Runs the example in a process of its own, which is the only way to choose the number of devices."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "XLA_FLAGS": ""}
    command = [sys.executable, train.__file__, *TINY.split(), *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.fixture(scope="module")
def baseline():
    return run()


def test_loss_falls(baseline):
    first, *_, last = losses(baseline)
    assert first == pytest.approx(math.log(256), abs=0.1)
    assert last < 3.5
    assert "tokens/s" in baseline
    assert re.search(r"dot_product_attention +backward +xla", baseline)


@pytest.mark.slow
def test_pmap_tracks_jit(baseline):
    output = run(devices=2)
    assert "pmap on 2" in output
    assert re.search(r"dot_product_attention +backward +xla", output)
    np.testing.assert_allclose(losses(output), losses(baseline), atol=2e-3)


@pytest.mark.slow
def test_jax_nn_tracks_ours(baseline):
    output = run("--attention", "jax.nn", "--pmap")
    assert "pmap on 1" in output
    assert "no jaxattn calls" in output
    np.testing.assert_allclose(losses(output), losses(baseline), atol=2e-3)


@pytest.mark.slow
def test_shortest_text_in_any_encoding(tmp_path):
    (tmp_path / "text").write_bytes("déjà vu, déjà vu".encode("utf-16")[:33])
    first, *_, last = losses(run("--text", str(tmp_path / "text"), "--attention", "jax.nn"))
    assert last < first / 2


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"x" * 32, ["--length", "32"], "has 32 bytes, and --length 32 needs 33"),
        (b"x" * 9999, ["--steps", "0"], "must be a positive integer"),
        (b"x" * 9999, ["--head-dim", "15"], "must be even"),
    ],
    ids=["missing", "empty", "short", "steps", "head_dim"],
)
def test_bad_arguments(tmp_path, capsys, content, arguments, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        train.main(["--text", str(tmp_path / "text"), *arguments])
    assert message in capsys.readouterr().err
