"""Covers what the shared suite misses of the portable kernels: tiles for less shared memory, and large heads."""

import contextlib

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.runtime import device
from tests import simulator, support
from tests.ops.attention.test_dropout import pattern
from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.sampled

B, T, S, H = 2, 150, 200, 2


@pytest.fixture(autouse=True)
def _planned_for(request, monkeypatch):
    """Plans for the shared memory of a consumer card, or of the architecture that a test names; on a real GPU too."""
    arch = getattr(request, "param", 86)
    if support.has_gpu():
        monkeypatch.setattr(Gpu, "shared_bytes", min(Gpu(arch, 1).shared_bytes, device.present_gpu().shared_bytes))
        jax.clear_caches()
    elif not simulator.available():
        pytest.skip("needs a CUDA device or the simulator")
    with contextlib.nullcontext() if support.has_gpu() else simulator.installed(arch=arch):
        yield


def inputs(dtype, head_dims, **changes):
    sizes = {"batch": (B,), "q_len": T, "kv_len": S, "heads": H, "kv_heads": 1} | changes
    return compare.inputs(**sizes, head_dim=head_dims[0], value_dim=head_dims[1], dtype=dtype)


def lengths():
    return {"query_seq_lengths": np.array([T - 3, 70], "i4"), "key_value_seq_lengths": np.array([131, S], "i4")}


def everything(dtype):
    rng = np.random.default_rng(0)
    return lengths() | {
        "bias": normal((1, H, T, S), dtype, 5),
        "mask": (rng.random((B, 1, T, S)) < 0.9) & (np.arange(S) // 64 != 1),  # The block lists have a gap.
        "scale": np.array(-0.05, "f4"),
        "local_window_size": (150, 90),
        "segment_ids": (np.arange(T) // 100, np.arange(S) // 170),
        "soft_cap": 4.0,
        "sinks": normal(H, seed=6),
        "score_mod": lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / 64,
        "mask_mod": lambda b, h, p, j: (p + j + h + b) % 5 != 0,
    }


SLOPE = {"score_mod_slope": lambda s, b, h, p, j: 1 + h / 4}


@pytest.mark.parametrize(
    ("dtype", "head_dims", "options"),
    [
        ("bfloat16", (128, 128), {"is_causal": True}),
        ("float16", (256, 256), {}),
        ("bfloat16", (200, 248), {"local_window_size": (70, 9)}),
        ("float32", (256, 256), {"is_causal": True}),
        ("float32", (100, 128), {"precision": "highest"}),
        ("bfloat16", (512, 512), {"is_causal": True, "q_offset": -70}),
        ("float16", (576, 512), {"local_window_size": (70, 9)}),
        ("bfloat16", (264, 40), {}),
        ("float16", (24, 424), {"is_causal": True}),
        ("float32", (576, 512), {"is_causal": True}),
        ("float32", (300, 268), {"is_causal": True, "precision": "highest"}),
    ],
    ids=str,
)
def test_head_dims_and_dtypes(dtype, head_dims, options):
    compare.check("cuda_sm80", *inputs(dtype, head_dims, batch=(1,)), **options)


@pytest.mark.parametrize("_planned_for", [80], indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_tiles_for_163_kb(dtype):
    compare.check("cuda_sm80", *inputs(dtype, (128, 128), batch=(1,), q_len=270), is_causal=True)


@pytest.mark.parametrize(("dtype", "head_dims"), [("float16", (128, 128)), ("float16", (320, 272))], ids=str)
@pytest.mark.slow
def test_everything_together(dtype, head_dims):
    compare.check("cuda_sm80", *inputs(dtype, head_dims), **everything(dtype), for_oracle=SLOPE)


@pytest.mark.parametrize(("heads", "kv_heads", "q_len"), [(4, 2, 70), (4, 1, 520)], ids=["unsplit", "gqa-split"])
def test_gqa_with_large_heads(heads, kv_heads, q_len):
    arrays = inputs("bfloat16", (264, 40), batch=(1,), heads=heads, kv_heads=kv_heads, q_len=q_len, kv_len=60)
    compare.check("cuda_sm80", *arrays)


def test_dropout_with_large_heads():
    options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0)}
    for_oracle = {"dropout_keeps": pattern(T, S, batch=1, heads=H, rate=0.3)}
    compare.check("cuda_sm80", *inputs("float32", (260, 260), batch=(1,)), **options, for_oracle=for_oracle)


def test_padding_cannot_leak_with_large_heads():
    arrays, options = inputs("bfloat16", (264, 264), heads=1), lengths()
    cotangents = compare.cotangents_for(*arrays, "out")
    clean = compare.check("cuda_sm80", *arrays, cotangents=cotangents, return_residual=False, **options)

    @jax.jit
    def run(query, key, value, d_out):
        out, pullback = jax.vjp(
            lambda *xs: jaxattn.dot_product_attention(*xs, **options, implementation="cuda_sm80"), query, key, value
        )
        return {"out": out}, dict(zip(("query", "key", "value"), pullback(d_out), strict=True))

    def with_nan_padding(x):
        ends = options["query_seq_lengths" if x.shape[1] == T else "key_value_seq_lengths"]
        return np.where((np.arange(x.shape[1]) < ends[:, None])[..., None, None], x, np.nan).astype(x.dtype)

    compare.assert_same_bits(run(*map(with_nan_padding, (*arrays, cotangents["out"]))), clean)


def test_too_large_a_head_dim_is_refused():
    with pytest.raises(ValueError, match="up to 576 for keys and 512 for values, not 64 and 520"):
        jaxattn.dot_product_attention(*inputs("bfloat16", (64, 520)), implementation="cuda_sm80")
