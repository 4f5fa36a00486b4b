"""Edge cases of the portable decoding kernel: each way to tile a call, and each way to split its keys."""

import contextlib
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.decode import split_kv_scheduler
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.decode.geometry import DecodeGeometry
from jaxattn._backends.cuda.decode.sm80 import split_kv, tiles
from jaxattn._problems.decode import Decode
from tests import simulator, support
from tests.compile.test_attention_sm90 import shaped
from tests.support.decoding import Latent, check

pytestmark = [
    pytest.mark.sampled,
    pytest.mark.skipif(not (support.has_gpu() or simulator.available()), reason="needs a GPU or the simulator"),
]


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
    (90, {"heads": 4, "kv_heads": 4, "head_dim": 128, "value_dim": 512, "value_dtype": "int8", "value_scale": 1.0}),
    (86, {"heads": 46, "kv_heads": 2, "head_dim": 32, "q_len": 7}),
]


@pytest.mark.parametrize(("arch", "shape"), SHAPES, ids=str)
def test_tilings(arch, shape):
    with machine(arch=arch, sm_count=12, seed=arch):
        check("cuda_sm80", [2090, 0, 35], page_size=10, **shape)


@pytest.mark.parametrize("arch", [80, 86, 90])
def test_every_shape_has_tiles_that_fit(arch):
    gpu = Gpu(arch, 100)
    problem = Decode(implementation=None, precision=None, scale=1.0, window=(None, 0), is_paged=False)
    dtypes = [("float16", "float16"), ("float16", "int8"), ("float32", "float32"), ("float32", "int8")]
    head_dims = [(d, dv) for d in (0, 1, 65, 128, 161, 257, 640) for dv in (0, 8, 64, 129, 256, 512)]
    for (dtype, stored), (d, dv), kv_heads, rows in itertools.product(dtypes, head_dims, (1, 2, 8), (1, 16, 17, 200)):
        shapes = {"query": (rows * kv_heads, d, dtype), "key": (kv_heads, d, stored), "value": (kv_heads, dv, stored)}
        g = DecodeGeometry.of(problem, {name: jax.ShapeDtypeStruct((1, 1, *x[:2]), x[2]) for name, x in shapes.items()})
        chosen = tiles.choose(g, gpu)
        assert chosen.shared_bytes(g) <= gpu.shared_bytes, g
        assert chosen.warps <= 8 and chosen.block_kv <= 32 * chosen.warps, g


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("head_dim", [19, 59, 72, 96, 192, 256, 512])
def test_head_dims(head_dim, dtype):
    check("cuda_sm80", [1000, 0, 35], heads=8, kv_heads=4, head_dim=head_dim, dtype=dtype)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_latent_in_float32(precision):
    with machine(arch=86):
        Latent([150, 20], dtype="float32").check("cuda_sm80", precision=precision)


@pytest.mark.parametrize(
    ("sm_count", "lengths"),
    [
        (6, [*np.random.default_rng(0).integers(0, 300, 70).tolist(), 2100]),  # A lane sums several lengths.
        (20, [3, 3000, 0, 0, 40]),  # Many threads combine one row.
        (170, [21_700]),  # One sequence has all the CTA groups.
        (40, [2600, 3000]),  # There are CTA groups to spare.
        (2, [2400] * 4),  # No sequence needs splitting.
    ],
    ids=["many", "skewed", "one", "few", "even"],
)
def test_split_schedules(sm_count, lengths):
    with machine(sm_count=sm_count):
        check("cuda_sm80", lengths, page_size=32)


def test_more_splits_than_are_combined_at_once():
    with machine():
        check("cuda_sm80", [34_000], heads=1, kv_heads=1, num_splits=300)


@pytest.mark.parametrize(
    ("batch", "capacity", "has_lengths", "launches", "groups_per_seq"),
    [
        pytest.param(1, 256, True, 1, 1, id="too short to split"),
        pytest.param(1, 1024, True, 2, 8, id="few and short"),
        pytest.param(8, 1024, True, 2, 2, id="short"),
        pytest.param(32, 1024, True, 1, 1, id="many and short"),
        pytest.param(16, 4096, False, 1, 1, id="long and equal"),
        pytest.param(16, 4096, True, 2, 0, id="long"),
        pytest.param(24, 4096, False, 2, 0, id="a wave and a half"),
    ],
)
def test_lengths_are_balanced_only_where_that_pays(batch, capacity, has_lengths, launches, groups_per_seq, monkeypatch):
    chosen, plan = [], split_kv_scheduler.SplitKvScheduler.plan
    monkeypatch.setattr(
        split_kv_scheduler.SplitKvScheduler, "plan", lambda self, *rest: chosen.append(self) or plan(self, *rest)
    )
    problem = Decode(implementation=None, precision=None, scale=1.0, window=(None, 0), is_paged=False)
    cache = shaped(batch, capacity, 8, 128)
    inputs = {"query": shaped(batch, 1, 32, 128), "key": cache, "value": cache}
    inputs |= {"lengths": shaped(batch, dtype="int32")} if has_lengths else {}
    assert len(split_kv.plan(DecodeGeometry.of(problem, inputs), Gpu(90, 132)).steps) == launches
    assert chosen[0].groups_per_seq == groups_per_seq


@hypothesis.given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
@hypothesis.example(2**30 + 1, 2**31 - 1)
@hypothesis.example(7, 2**31 - 1)
@hypothesis.example(1, 2**31 - 1)
def test_fast_divmod_is_exact(value, dividend):
    d = fast_divmod(value)
    assert d["multiplier"] < 2**32
    for a in (dividend, dividend // value * value, max(dividend // value * value - 1, 0)):
        assert a * d["multiplier"] >> d["shift"] == a // value


def test_a_batch_with_too_many_blocks_to_count(monkeypatch):
    monkeypatch.setattr(split_kv_scheduler, "_MAX_BLOCKS", 10)
    jax.clear_caches()
    with machine():
        check("cuda_sm80", [30_000 if support.has_gpu() else 2500, 0, 77])
    jax.clear_caches()
