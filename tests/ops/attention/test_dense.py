"""Results and gradients on shapes that cross several tiles, with the options that every kernel takes."""

import itertools

import numpy as np
import pytest

from tests.support import compare

pytestmark = pytest.mark.metal

MASKS = {
    "full": {},
    "causal": {"is_causal": True},
    "window": {"local_window_size": (70, 33)},
    "left": {"local_window_size": (45, None)},
}
HEAD_DIMS = [(d, d) for d in (64, 128, 256, 32, 72, 80, 96, 8, 19)] + [(192, 128), (64, 128)]
DTYPES = ["bfloat16", "float16", "float32"]

# Each kernel variant takes seconds to build for the simulator, so without a GPU only these run.
COVERING = [
    ("bfloat16", (64, 64), "window"),
    ("float16", (128, 128), "causal"),
    ("bfloat16", (128, 128), "full"),
    ("bfloat16", (256, 256), "causal"),
    ("float16", (32, 32), "left"),
    ("bfloat16", (72, 72), "full"),
    ("float16", (80, 80), "causal"),
    ("bfloat16", (96, 96), "window"),
    ("bfloat16", (192, 128), "causal"),
    ("float16", (64, 128), "full"),
    ("float16", (8, 8), "full"),
    ("bfloat16", (19, 19), "full"),
    ("float32", (64, 64), "causal"),
]


def variants():
    """On a GPU, each dtype meets each head dim, and each of both is tried full, causal and with a sliding window."""
    for case in itertools.product(DTYPES, HEAD_DIMS, MASKS):
        dtype, (head_dim, value_dim), mask = case
        if case in COVERING or (DTYPES.index(dtype) + HEAD_DIMS.index(case[1])) % 3 == list(MASKS).index(mask):
            marks = () if case in COVERING else pytest.mark.gpu
            yield pytest.param(*case, marks=marks, id=f"{dtype}-{head_dim}-{value_dim}-{mask}")


@pytest.mark.parametrize(("element", "dims", "mask"), list(variants()))
def test_head_dims_and_dtypes(implementation, element, dims, mask):
    shape = {"q_len": 300, "kv_len": 333, "head_dim": dims[0], "value_dim": dims[1]}
    arrays = compare.inputs(batch=(1,), heads=2, kv_heads=1, dtype=element, **shape)
    compare.check(implementation, *arrays, **MASKS[mask])


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [32, 64, 96, 128, 160, 192, 256])
@pytest.mark.parametrize("value_dim", [32, 64, 96, 128, 160, 192, 256])
def test_every_pair_of_head_dims(head_dim, value_dim):
    """Each has its own machine code, and a compiler has got a single pair wrong: 192 and 64."""
    shape = {"q_len": 300, "kv_len": 333, "head_dim": head_dim, "value_dim": value_dim}
    compare.check("cuda", *compare.inputs(batch=(1,), heads=2, kv_heads=1, dtype="bfloat16", **shape))


@pytest.mark.parametrize("mask", ["full", "causal"])
@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(1, 1), (1, 520), (63, 63), (129, 300), (300, 1), (520, 129), (256, 512)]
)
def test_lengths(implementation, q_len, kv_len, mask):
    arrays = compare.inputs(q_len=q_len, kv_len=kv_len, heads=2, kv_heads=2, dtype="bfloat16")
    compare.check(implementation, *arrays, return_residual=False, **MASKS[mask])


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"is_causal": True, "q_offset": "end"}, id="end"),
        pytest.param({"is_causal": True, "q_offset": 77}, id="ahead"),
        pytest.param({"is_causal": True, "q_offset": -150}, id="queries-that-see-nothing"),
        pytest.param({"is_causal": True, "q_offset": -1000}, id="nothing-is-seen"),
        pytest.param({"is_causal": True, "q_offset": np.array(31, np.int32)}, id="traced"),
        pytest.param({"is_causal": True, "q_offset": np.array([-131, 400], np.int32)}, id="per-sequence"),
        pytest.param({"local_window_size": (None, 40)}, id="right-only"),
        pytest.param({"local_window_size": 0}, id="diagonal"),
        pytest.param({"local_window_size": 17, "q_offset": 200}, id="keys-that-nobody-sees"),
        pytest.param({"local_window_size": (130, 9), "is_causal": True, "q_offset": "end"}, id="causal-window"),
        pytest.param({"local_window_size": (5, 140), "q_offset": np.array([-260, 390], np.int32)}, id="both-overhang"),
    ],
)
def test_offsets_and_windows(implementation, options):
    arrays = compare.inputs(q_len=300, kv_len=520, heads=2, kv_heads=1, dtype="bfloat16")
    compare.check(implementation, *arrays, **options)


@pytest.mark.parametrize("q_offset", [0, np.array(-300, np.int32), 500])
def test_narrow_window_on_a_long_sequence(implementation, q_offset):
    arrays = compare.inputs(batch=(1,), q_len=1100, kv_len=1300, heads=1, kv_heads=1, dtype="bfloat16")
    compare.check(implementation, *arrays, local_window_size=(100, 20), q_offset=q_offset)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads"), [((), 3, 3), ((3,), 6, 2), ((1,), 16, 1), ((2, 1, 2), 3, 1), ((1,), 10, 2)]
)
def test_batches_and_head_groups(implementation, batch, heads, kv_heads):
    arrays = compare.inputs(batch=batch, q_len=140, kv_len=150, heads=heads, kv_heads=kv_heads, dtype="bfloat16")
    compare.check(implementation, *arrays, is_causal=True)


@pytest.mark.parametrize(("element", "head_dim"), [("bfloat16", 64), ("float16", 128), ("float32", 64)])
@pytest.mark.parametrize("deviation", [1 / 64, 8, 32])
def test_flat_and_sharp_scores(implementation, element, head_dim, deviation):
    arrays = compare.inputs(batch=(1,), q_len=200, kv_len=520, heads=2, head_dim=head_dim, dtype=element)
    compare.check(implementation, *arrays, scale=deviation * head_dim**-0.5, is_causal=True, q_offset="end")


@pytest.mark.parametrize(("element", "head_dim"), [("bfloat16", 64), ("float16", 128)])
@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_that_fall_or_rise_steeply_along_the_keys(implementation, element, head_dim, slope):
    """Here a row_max that lags too far behind overflows, and one that is guessed from the first keys underflows."""
    query, key, value = compare.inputs(batch=(1,), q_len=130, kv_len=520, heads=2, head_dim=head_dim, dtype=element)
    query[..., 0], key[..., 0] = head_dim**0.5, slope * (np.arange(520)[:, None] - 260)
    compare.check(implementation, query, key, value, is_causal=True, q_offset="end")


def test_true_float32(implementation):
    arrays = compare.inputs(batch=(1,), q_len=150, kv_len=300, heads=2, kv_heads=1)
    compare.check(implementation, *arrays, precision="highest")


def test_true_float64(implementation, x64):
    arrays = compare.inputs(q_len=300, kv_len=270, head_dim=16, dtype="float64")
    compare.check(implementation, *arrays, is_causal=True)


def test_16_bit_inputs_under_x64(implementation, x64):
    arrays = compare.inputs(q_len=300, heads=2, dtype="bfloat16")
    compare.check(implementation, *arrays, is_causal=True, q_offset=np.array([5, -9], np.int64))


def test_gradients_in_any_order(implementation):
    arrays = compare.inputs(q_len=300, heads=2, dtype="bfloat16")
    compare.check(implementation, *arrays, is_causal=True, deterministic_grad=False)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("mask", ["full", "causal"])
def test_more_tiles_than_the_gpu_runs_at_once(implementation, head_dim, mask):
    arrays = compare.inputs(batch=(3,), q_len=650, heads=12, kv_heads=4, head_dim=head_dim, dtype="bfloat16")
    compare.check(implementation, *arrays, **MASKS[mask])
