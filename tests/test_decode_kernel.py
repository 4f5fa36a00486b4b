"""The portable decoding kernel's own corners: each way to tile a call, and each way to divide its keys."""

import contextlib
import itertools

import jax
import numpy as np
import pytest

from jaxattn._backends.cuda.decode import division, tiles
from jaxattn._backends.cuda.decode.geometry import Geometry
from jaxattn._backends.target import Gpu
from jaxattn._problems.decode import Decode
from tests import simulator, support
from tests.decoding import Latent, check

pytestmark = pytest.mark.skipif(not (support.has_gpu() or simulator.available()), reason="needs a GPU or the simulator")


def machine(**simulated):
    return contextlib.nullcontext() if support.has_gpu() else simulator.installed(**simulated)


# The simulated GPU's architecture decides how much shared memory there is.
SHAPES = [
    (90, {"dtype": "float32"}),
    (80, {"dtype": "float32", "precision": "highest", "heads": 12, "kv_heads": 1, "head_dim": 72, "value_dim": 19}),
    (86, {"dtype": "float32", "heads": 16, "kv_heads": 1, "head_dim": 512}),
    (90, {"dtype": "float32", "key_dtype": "int8", "value_dtype": "float8_e4m3fn", "key_scale": 0.01, "head_dim": 72}),
    (89, {"dtype": "float16", "key_dtype": "float8_e4m3fn", "key_scale": 0.01, "head_dim": 59}),
    (90, {"heads": 9, "kv_heads": 3, "head_dim": 80}),
    (120, {"heads": 2, "kv_heads": 2, "head_dim": 511}),
    (90, {"heads": 16, "kv_heads": 2, "head_dim": 256, "q_len": 3}),
    (90, {"heads": 4, "kv_heads": 1, "head_dim": 576, "value_dim": 512}),
    (90, {"heads": 4, "kv_heads": 4, "head_dim": 128, "value_dim": 512, "value_dtype": "int8"}),
    (86, {"heads": 46, "kv_heads": 2, "head_dim": 32, "q_len": 7}),
]


@pytest.mark.parametrize(("arch", "shape"), SHAPES, ids=str)
def test_tilings(arch, shape):
    with machine(arch=arch, sm_count=4, seed=arch):
        check("cuda_sm80", [290, 0, 35], page_size=10, **shape)


@pytest.mark.parametrize("arch", [80, 86, 90])
def test_every_shape_has_tiles_that_fit(arch):
    gpu = Gpu(arch, 100)
    problem = Decode(implementation=None, precision=None, scale=1.0, window=(None, 0), is_paged=False)
    dtypes = [("float16", "float16"), ("float16", "int8"), ("float32", "float32"), ("float32", "int8")]
    widths = [(d, dv) for d in (0, 1, 65, 128, 161, 257, 640) for dv in (0, 8, 64, 129, 256, 512)]
    for (dtype, stored), (d, dv), kv_heads, rows in itertools.product(dtypes, widths, (1, 2, 8), (1, 16, 17, 200)):
        shapes = {"query": (rows * kv_heads, d, dtype), "key": (kv_heads, d, stored), "value": (kv_heads, dv, stored)}
        g = Geometry.of(problem, {name: jax.ShapeDtypeStruct((1, 1, *x[:2]), x[2]) for name, x in shapes.items()}, 1)
        chosen = tiles.choose(g, gpu)
        assert chosen.blocks_per_sm * (chosen.shared_bytes(g) + 1024) <= gpu.shared_bytes + 1024, g
        assert chosen.blocks_per_sm * chosen.warps <= 8, g


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("head_dim", [19, 59, 72, 96, 192, 256, 512])
def test_widths(head_dim, dtype):
    check("cuda_sm80", [1000, 0, 35], heads=8, kv_heads=4, head_dim=head_dim, dtype=dtype)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_latent_in_float32(precision):
    with machine(arch=86):
        Latent([150, 20], dtype="float32").check("cuda_sm80", precision=precision)


@pytest.mark.parametrize(
    ("sm_count", "lengths"),
    [
        (1, np.random.default_rng(0).integers(0, 300, 70).tolist()),  # A lane sums several lengths.
        (20, [3, 3000, 0, 0, 40]),  # Many threads combine one row.
        (170, [21_700]),  # Each does so in several batches.
        (40, [260, 300]),  # There are workers to spare.
        (2, [400] * 16),  # Nothing needs cutting.
    ],
    ids=["many", "skewed", "one", "few", "even"],
)
def test_divisions(sm_count, lengths):
    with machine(sm_count=sm_count):
        check("cuda_sm80", lengths, page_size=32)


def test_a_batch_with_too_many_blocks_to_count(monkeypatch):
    monkeypatch.setattr(division, "_MOST_BLOCKS", 10)
    jax.clear_caches()
    with machine():
        check("cuda_sm80", [30_000 if support.has_gpu() else 500, 0, 77])
    jax.clear_caches()
