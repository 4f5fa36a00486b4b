"""The fast paths that `dot_product_attention` has for particular calls. Each test checks that its path is taken."""

import jax
import numpy as np
import pytest

from jaxattn._backends.cuda.attention import packed_bias, score_gradient, stored_ds
from jaxattn._backends.cuda.attention.gqa_split import GqaSplit
from jaxattn._backends.cuda.attention.sm90 import backward_split, ds_scratch
from jaxattn._plan import Launch
from tests import support
from tests.backends.cuda.attention.test_sm90_large_head import gpu, hopper
from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.sampled


def launched(plans):
    return {kernel.source for plan in plans for kernel in plan.kernels}


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="full"),
        pytest.param({"is_causal": True, "q_offset": 700}, id="causal"),
        pytest.param({"is_causal": True, "q_offset": ints(-2, 5000, 64), "sinks": normal(4)}, id="offsets"),
        pytest.param({"is_causal": True, "q_offset": ints(-9, 1090, 30), "local_window_size": 70}, id="window"),
        pytest.param({"key_value_seq_lengths": ints(0, 1030, 9), "query_seq_lengths": ints(3, 1, 0)}, id="lengths"),
        pytest.param(
            {"key_value_seq_lengths": ints(2, 1030, 500), "query_seq_lengths": ints(3, 1, 0), "sinks": normal(4)}
            | {"is_causal": True, "q_offset": "end", "soft_cap": 3.0, "scale": np.array(0.2, np.float32)},
            id="all",
        ),
    ],
)
@pytest.mark.slow
def test_few_queries_decode(plans, options):
    arrays = compare.inputs(batch=(3,), q_len=3, kv_len=1040, dtype="bfloat16")
    with hopper(sm_count=5):
        compare.check("cuda", *arrays, **options)
    assert "decode/sm80/split_kv.cu" in launched(plans) and "attention/sm90/forward.cu" not in launched(plans)


@pytest.mark.parametrize(("name", "dtype"), [("cuda_sm80", "float32"), gpu("cuda", "float16")])
def test_one_query_with_an_odd_head_dim_and_two_batch_axes(plans, name, dtype):
    arrays = compare.inputs(batch=(2, 1), q_len=1, kv_len=1025, head_dim=19, value_dim=5, dtype=dtype)
    with hopper():
        compare.check(name, *arrays, is_causal=True, q_offset="end")
    assert "decode/sm80/split_kv.cu" in launched(plans)


@pytest.mark.parametrize(("head_dim", "heads"), [(64, 1), (128, 2), (256, 1)])
def test_few_key_tiles_split_their_queries(plans, head_dim, heads):
    sizes = {"q_len": 1300, "kv_len": 140, "heads": heads, "kv_heads": 1, "head_dim": head_dim}
    with hopper(sm_count=132):
        compare.check("cuda", *compare.inputs(batch=(1,), **sizes, dtype="bfloat16"))
    assert plans[-1].outputs["d_key_partials"].shape[2] > heads


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("shape", [(2, 4, 270, 333), (2, 1, 270, 333), (270, 1)], ids=str)
def test_masks_as_bits(plans, head_dim, shape):
    """The first mask has full, empty and partial blocks, which differ between the heads of a GQA group."""
    mask = np.random.default_rng(0).random(shape) < 0.7
    if shape[1] == 4:
        mask[:, :3, :128, 128:256], mask[:, 1:, 128:256, :128], mask[0, 0, 200, 7] = False, True, False
    with hopper():
        compare.check("cuda", *compare.inputs(q_len=270, kv_len=333, head_dim=head_dim, dtype="bfloat16"), mask=mask)
    assert "attention/prepass/pack_mask.cu" in launched(plans)


def test_a_mask_that_some_batch_axes_share():
    mask = np.random.default_rng(0).random((3, 1, 1, 70, 140)) < 0.5
    with hopper():
        compare.check("cuda", *compare.inputs(batch=(3, 2), q_len=70, kv_len=140, dtype="bfloat16"), mask=mask)


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "dtype", "options"),
    [
        pytest.param(192, 128, "bfloat16", {"is_causal": True}, id="causal"),
        pytest.param(136, 256, "float16", {"is_causal": True, "q_offset": -70, "soft_cap": 2.0}, id="blind queries"),
        pytest.param(256, 256, "bfloat16", {"is_causal": True, "q_offset": 65}, id="offset"),
        pytest.param(
            *(192, 128, "bfloat16"),
            {"is_causal": True, "q_offset": ints(9, -1, 200)}
            | {"query_seq_lengths": ints(150, 130, 3), "key_value_seq_lengths": ints(264, 0, 77)},
            id="lengths",
        ),
    ],
)
def test_dq_from_stored_ds_in_chunks(plans, monkeypatch, head_dim, value_dim, dtype, options):
    """The scratch has room for every block of one GQA group, and so for those that two causal ones visit."""
    monkeypatch.setattr(ds_scratch, "SCRATCH_BYTES", 2 * 3 * 5 * 8192)
    monkeypatch.setattr(ds_scratch, "_STORING", {"dkv": 0, "dq": 0})  # Chunks this small would not pay on a real GPU.
    sizes = {"q_len": 150, "kv_len": 264, "heads": 2, "kv_heads": 1, "head_dim": head_dim, "value_dim": value_dim}
    with hopper(sm_count=132):
        compare.check("cuda", *compare.inputs(batch=(3,), **sizes, dtype=dtype), **options)
    assert sum(isinstance(x, Launch) and x.kernel.name == backward_split.DQ_GEMM.name for x in plans[-1].steps) > 1
    assert plans[-1].outputs["ds_scratch"].size <= ds_scratch.SCRATCH_BYTES


@pytest.mark.parametrize(
    ("head_dim", "window"), [(128, (150, 0)), (64, (70, 90)), gpu(128, (400, 0)), gpu(256, (150, 0))], ids=str
)
def test_a_narrow_window_takes_a_group_head_by_head(monkeypatch, head_dim, window):
    """Each key tile has several blocks and four heads. One sequence is too short for its window to count as narrow."""
    monkeypatch.setattr(GqaSplit, "choose", lambda g, **_: GqaSplit(g, 1))
    arrays = compare.inputs(batch=(2,), q_len=520, heads=4, kv_heads=1, head_dim=head_dim, dtype="bfloat16")
    with hopper():
        compare.check("cuda", *arrays, local_window_size=window, query_seq_lengths=ints(520, 210))


def test_ds_is_recomputed_if_one_head_would_not_fit(plans, monkeypatch):
    monkeypatch.setattr(ds_scratch, "SCRATCH_BYTES", 8192)
    with hopper():
        compare.check("cuda", *compare.inputs(q_len=150, head_dim=192, dtype="bfloat16"), is_causal=True)
    assert backward_split.DQ.source in launched(plans) and "ds_scratch" not in plans[-1].outputs


@pytest.mark.parametrize(("head_dim", "shape"), [(64, (2, 1, 2)), (128, (1, 1, 1)), gpu(96, (2, 2, 1))], ids=str)
def test_a_bias_passes_through_shared_memory(plans, head_dim, shape):
    """Blocks overhang both lengths, and the bias empties some of them and all that the last tile has."""
    arrays = compare.inputs(batch=(2, 2), q_len=270, kv_len=296, heads=2, head_dim=head_dim, dtype="float16")
    bias = normal((*shape, 270, 296), "bfloat16", 5)
    bias[..., :128, 128:256] = bias[..., 256:, :] = -np.inf
    with hopper():
        out = support.bind("cuda")(*arrays, bias=bias)
    compare.Expected(*arrays, bias=bias).check_results(out=out)
    assert any("STAGES_BIAS = true" in kernel.prelude for kernel in plans[0].kernels)


def check_with_bias(shape, dtype, bias_dtype=None, **options):
    arrays = compare.inputs(batch=(2, 2), q_len=150, kv_len=264, heads=2, kv_heads=1, dtype=dtype)
    bias = normal((*shape, 150, 264), bias_dtype or dtype, 5)
    bias[..., 64:, :128] = -np.inf
    with hopper():
        compare.check("cuda", *arrays, bias=bias, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "bias_dtype"),
    [
        *((shape, "bfloat16", None) for shape in [(2, 2, 2), (2,), (2, 2, 1), (2, 1, 1), ()]),
        ((2,), "bfloat16", "float32"),
        ((2, 2, 2), "float16", None),
    ],
    ids=str,
)
def test_bias_gradient_from_stored_ds(plans, shape, dtype, bias_dtype):
    lengths = {"query_seq_lengths": ints([150, 3], [0, 90]), "key_value_seq_lengths": ints([264, 130], [9, 77])}
    check_with_bias(shape, dtype, bias_dtype, **lengths, is_causal=True, q_offset=100)
    assert score_gradient.KERNEL.source not in launched(plans)


def limit_stored_ds(monkeypatch, matrices):
    """Leaves room for the dS of so many (sequence, head) pairs."""
    monkeypatch.setattr(stored_ds, "_SCRATCH_BYTES", 2 * matrices * 150 * 264)


@pytest.mark.parametrize(
    ("shape", "matrices", "chunk"),
    [
        pytest.param((4,), 8, (4, 2), id="heads"),
        pytest.param((4,), 7, (2, 2), id="heads and sequences that share"),
        pytest.param((4, 1), 9, (2, 4), id="sequences"),
        pytest.param((4, 1), 3, (1, 2), id="sequences and heads that share"),
        pytest.param((), 4, (1, 4), id="all share"),
    ],
)
@pytest.mark.slow
def test_a_large_ds_is_stored_in_chunks(plans, monkeypatch, shape, matrices, chunk):
    limit_stored_ds(monkeypatch, matrices)
    arrays = compare.inputs(batch=(4,), q_len=150, kv_len=264, heads=4, kv_heads=2, dtype="bfloat16")
    limits = ints(300, 40, 200, 100)
    options = {
        "bias": normal((*shape, 150, 264), "bfloat16", 5),
        "mask": normal((4, 1, 1, 264), seed=6) > -1,
        "mask_mod": lambda b, h, i, j: j - i < jax.numpy.asarray(limits)[b] - 9 * h,
        "key_value_seq_lengths": ints(264, 130, 0, 77),
        "sinks": normal(4),
        "scale": np.array(0.2, np.float32),
    }
    with hopper():
        compare.check("cuda", *arrays, **options)
    assert {plan.outputs[stored_ds.NAME].shape[:2] for plan in plans if stored_ds.NAME in plan.outputs} == {chunk}


@pytest.mark.parametrize(("shape", "matrices"), [((2,), 1), ((2,), 3), ((2, 1, 2), 7)], ids=str)
def test_ds_is_not_stored_beyond_the_limit(plans, monkeypatch, shape, matrices):
    """No chunk is small enough; no chunk would sum over anything; and only one of two batch axes shares the bias."""
    limit_stored_ds(monkeypatch, matrices)
    check_with_bias(shape, "bfloat16")
    assert not any(stored_ds.NAME in plan.outputs for plan in plans)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("cuda_sm80", "float32", (1, 1)),
        ("cuda", "bfloat16", (1, 1)),
        gpu("cuda", "float16", (2, 2)),
        gpu("cuda_sm80", "bfloat16", (1, 2)),
    ],
    ids=str,
)
def test_ds_is_stored_for_any_length(plans, name, dtype, shape):
    """A NaN in a hidden value has the repair kernel write rows of dS too, and no query sees the last block of keys."""
    query, key, value = compare.inputs(q_len=70, kv_len=141, heads=2, dtype=dtype)
    bias = normal((*shape, 70, 141), dtype, 5)
    bias[..., 125:] = -np.inf
    spoiled = value.copy()
    spoiled[:, 126] = np.nan
    with hopper():
        compare.check(name, query, key, spoiled, bias=bias, for_oracle={"value": value})
    assert score_gradient.KERNEL.source not in launched(plans)


@pytest.mark.parametrize(
    ("name", "dtype", "bias_dtype", "head_dim"),
    [
        ("cuda_sm80", "float32", "float32", 48),
        ("cuda", "bfloat16", "bfloat16", 64),
        gpu("cuda_sm80", "float16", "float16", 32),
        gpu("cuda", "bfloat16", "float32", 256),
        gpu("cuda", "bfloat16", "bfloat16", 320),
        gpu("cuda_sm80", "bfloat16", "bfloat16", 320),
    ],
    ids=str,
)
def test_a_widely_shared_bias_is_packed(plans, name, dtype, bias_dtype, head_dim):
    arrays = compare.inputs(batch=(4, 2), q_len=21, kv_len=277, heads=4, kv_heads=1, head_dim=head_dim, dtype=dtype)
    with hopper():
        compare.check(name, *arrays, bias=normal((2, 1, 21, 277), bias_dtype, 5))
    assert all(packed_bias.KERNEL.source in launched([plan]) for plan in plans)


def test_a_cta_passes_over_many_empty_addends_of_a_bias_gradient(plans):
    """A warp looks at 32 addends at a time. All of the first 32 are empty here, and some of the others."""
    arrays = compare.inputs(batch=(3,), q_len=5, kv_len=9, heads=100, kv_heads=2, head_dim=8, dtype="float16")
    mask = (np.arange(100) % 3 != 0)[:, None, None]
    with hopper(sm_count=1):
        compare.check("cuda_sm80", *arrays, bias=normal((5, 9)), mask=mask, key_value_seq_lengths=ints(0, 0, 8))
    assert score_gradient.KERNEL.source in launched(plans)


@pytest.mark.parametrize(("name", "dtype"), [("cuda", "bfloat16"), gpu("cuda_sm80", "float32")])
def test_a_shared_bias_with_a_mask_per_key(plans, name, dtype):
    """This is AlphaFold's call, with GQA too. One sequence's mask hides a whole block of keys, and another's none."""
    arrays = compare.inputs(batch=(3,), q_len=140, kv_len=270, heads=2, kv_heads=1, head_dim=32, dtype=dtype)
    mask = normal((3, 1, 1, 270), seed=6) > -1
    mask[0, ..., 128:256], mask[1] = False, True
    bias = normal((2, 140, 270), dtype, 5)
    bias[:, 0] = -np.inf  # The pre-pass must look beyond a block's first row.
    with hopper():
        compare.check(name, *arrays, bias=bias, mask=mask)
    assert any(stored_ds.NAME in plan.outputs for plan in plans)
