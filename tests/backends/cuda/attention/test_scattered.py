"""Hopper's two backward passes for a block mask or a `mask_mod`, between which the device chooses."""

from unittest import mock

import jax
import numpy as np
import pytest

from jaxattn._backends.cuda.attention.sm90 import backward_fused, backward_scattered
from jaxattn._backends.cuda.runtime import handler
from tests import support
from tests.backends.cuda.attention.test_sm90_large_head import gpu, hopper
from tests.support import compare, compare_mla

pytestmark = pytest.mark.sampled


@pytest.fixture
def choices(monkeypatch):
    """Offers both passes to calls of any size, and lists the one that each ran."""
    chosen, run = [], handler.run

    def noting(plan, inputs, gpu):
        outputs = run(plan, inputs, gpu)
        if any(kernel.source == backward_scattered.DKV.source for kernel in plan.kernels):
            jax.debug.callback(lambda x: chosen.append("fused" if int(x) else "split"), outputs["keeps_fused"][0])
        return outputs

    monkeypatch.setattr(backward_scattered, "LEAST_PAIRS", 0)
    monkeypatch.setattr(backward_scattered, "LEAST_KEYS", 0)
    monkeypatch.setattr(handler, "run", noting)
    jax.clear_caches()
    with hopper():
        yield lambda: jax.effects_barrier() or set(chosen)
    jax.clear_caches()


def scattered(heads, size, q_len, kv_len):
    """Keeps half of the blocks at random, but none in every other 128 queries, nor in the first head's first keys."""
    rows, columns = np.broadcast_to(size, 2)
    table = np.random.default_rng(0).random((heads, -(-q_len // rows), -(-kv_len // columns))) < 0.5
    table[:, np.arange(table.shape[1]) * rows // 128 % 2 == 1] = False
    table[0, :, : 128 // columns] = False
    table[:, 0, -1] = table[:, -1, -1] = True
    return {"block_mask": table, "block_size": size}


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "size", "heads", "kv_heads"),
    [
        (128, 128, 64, 2, 2),
        (64, 64, 128, 2, 1),
        gpu(128, 128, 128, 4, 2),
        gpu(64, 64, 64, 2, 2),
        gpu(72, 72, (128, 64), 2, 2),
        gpu(64, 128, (64, 128), 2, 2),
        gpu(128, 32, (32, 16), 3, 1),
    ],
    ids=str,
)
def test_a_scattered_mask_takes_two_kernels(choices, head_dim, value_dim, size, heads, kv_heads):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim}
    arrays = compare.inputs(batch=(1,), q_len=600, kv_len=300, **sizes, dtype="bfloat16")
    compare.check("cuda", *arrays, **scattered(heads, size, 600, 300))
    assert choices() == {"split"}


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "q_offset": 260, "query_seq_lengths": np.int32([590, 560]), "sinks": compare.normal(2)},
        gpu({"mask_mod": lambda b, h, i, j: (i + j) % 7 != 0, "key_value_seq_lengths": np.int32([0, 290])}),
        gpu({"mask": np.random.default_rng(1).random((2, 1, 1, 300)) < 0.7, "soft_cap": 5.0}),
        gpu({"score_mod": lambda s, b, h, i, j: s - 0.01 * abs(i - j), "scale": np.array(0.1, np.float32)}),
        {"dropout_rate": 0.2},
    ],
)
@pytest.mark.parametrize(("head_dim", "size"), [(64, 128), gpu(128, 64)])
def test_with_other_options(choices, head_dim, size, options):
    arrays = compare.inputs(batch=(2,), q_len=600, kv_len=300, heads=2, kv_heads=2, head_dim=head_dim, dtype="float16")
    for_oracle = {"score_mod_slope": lambda *_: 1.0} if "score_mod" in options else {}
    if "dropout_rate" in options:
        options = options | {"dropout_rng": jax.random.key(1)}
        for_oracle["dropout_keeps"] = compare.dropout_keeps((2, 2, 600, 300), **options)
    compare.check("cuda", *arrays, **scattered(2, size, 600, 300), **options, for_oracle=for_oracle)
    assert choices() == {"split"}


@pytest.mark.parametrize("head_dim", [128, gpu(64)])
def test_a_band_takes_the_fused_kernel(choices, head_dim):
    arrays = compare.inputs(batch=(1,), q_len=600, kv_len=300, heads=1, kv_heads=1, head_dim=head_dim, dtype="bfloat16")
    band = abs(np.arange(10)[:, None] - np.arange(5)) <= 2
    compare.check("cuda", *arrays, block_mask=band, block_size=64)
    assert choices() == {"fused"}


@pytest.mark.parametrize(
    ("mask_mod", "expected"),
    [
        pytest.param(lambda b, h, i, j: (j <= i) & ((i - j < 100) | (j < 4)), "split", id="sink tokens"),
        pytest.param(lambda b, h, i, j: (abs(i - j) < 50) | (i < 4), "split", id="global queries"),
        pytest.param(lambda b, h, i, j: (j <= i) & (i // 400 <= j // 400), "fused", id="documents"),
    ],
)
def test_the_blocks_of_a_mask_mod_decide(choices, mask_mod, expected):
    arrays = compare.inputs(batch=(1,), q_len=900, kv_len=900, heads=2, kv_heads=1, head_dim=64, dtype="bfloat16")
    with mock.patch.object(backward_fused, "_goes_upward", lambda *_: False):
        compare.check("cuda", *arrays, mask_mod=mask_mod)
    assert choices() == {expected}


def test_the_first_tiles_of_long_heads_lead(choices):
    """From 16 tiles on, they are claimed out of order."""
    sizes = {"q_len": 2100, "kv_len": 2100, "heads": 2, "kv_heads": 2, "head_dim": 16}
    arrays = compare.inputs(batch=(1,), **sizes, dtype="bfloat16")
    compare.check("cuda", *arrays, mask_mod=lambda b, h, i, j: (abs(i - j) < 20) | (i < 4) | (j < 4))
    assert choices() == {"split"}


@pytest.mark.gpu
def test_rotary_columns_in_place(choices):
    arrays = compare_mla.inputs(batch=(1,), q_len=600, kv_len=300, heads=2, kv_heads=2, head_dim=64, dtype="bfloat16")
    compare_mla.check("cuda", arrays, **scattered(2, 64, 600, 300), q_offset=300)
    assert choices() == {"split"}


def test_nan_in_hidden_blocks_reaches_no_gradient(choices):
    query, key, value = compare.inputs(batch=(1,), q_len=600, kv_len=300, heads=1, kv_heads=1, dtype="bfloat16")
    mask = scattered(1, 64, 600, 300)
    mask["block_mask"][..., 2] = False
    gradients = jax.jit(jax.grad(lambda *x: support.bind("cuda")(*x, **mask).astype("float32").sum(), (0, 1, 2)))
    expected = gradients(query, key, value)
    query, key, value = (np.array(x) for x in (query, key, value))
    query[:, 128:256] = key[:, :192] = value[:, :192] = np.nan
    for found, clean in zip(gradients(query, key, value), expected, strict=True):
        np.testing.assert_array_equal(np.float32(found), np.float32(clean))
    assert choices() == {"split"}
