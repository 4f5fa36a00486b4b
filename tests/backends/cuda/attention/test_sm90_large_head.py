"""Hopper's kernels for head dims above 256, against the oracle."""

import contextlib
import functools
import itertools
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxattn
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.attention.sm90_large_head import chunks
from jaxattn._problems import Attention
from tests import simulator, support
from tests.ops.attention.test_dropout import pattern as dropout_pattern
from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.sampled

B, T, S, H = 2, 140, 300, 2
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


@contextlib.contextmanager
def hopper(**machine):
    """Runs `"cuda"` on the GPU or in the simulator."""
    if support.has_gpu():
        if jax.devices()[0].compute_capability != "9.0":
            pytest.skip("needs a Hopper GPU")
        yield
    elif simulator.available():
        with simulator.installed(**machine):
            yield
    else:
        pytest.skip("needs a CUDA device or the simulator")


@contextlib.contextmanager
def small_scratch(blocks):
    """Makes the backward pass take as many chunks as a long sequence would."""
    jax.clear_caches()
    with (
        mock.patch.multiple(chunks, SCRATCH_BYTES=blocks * chunks.BLOCK_BYTES, MIN_ROWS=1),
        mock.patch.object(chunks.Chunk, "params", autospec=True, side_effect=chunks.Chunk.params) as params,
    ):
        yield
    jax.clear_caches()
    planned = {call.args[0] for call in params.call_args_list}
    assert len({chunk.heads for chunk in planned}) > 1
    assert any(chunk.accumulates for chunk in planned)


def inputs(head_dims=(512, 512), dtype="bfloat16", **changes):
    sizes = {"batch": (B,), "q_len": T, "kv_len": S, "heads": H, "kv_heads": 1} | changes
    return compare.inputs(**sizes, head_dim=head_dims[0], value_dim=head_dims[1], dtype=dtype)


def check(*arrays, seed=0, **options):
    with hopper(seed=seed):
        return compare.check("cuda", *arrays, **options)


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("head_dims", "dtype"),
    [
        ((576, 512), "float16"),
        ((40, 512), "bfloat16"),
        ((511, 72), "bfloat16"),
        ((264, 320), "float16"),
        *(
            gpu(head_dims, "bfloat16")
            for head_dims in [(576, 512), (128, 512), (512, 128), (384, 384), (520, 8), (449, 257)]
        ),
        gpu((512, 512), "float16"),
    ],
    ids=str,
)
def test_head_dims(head_dims, dtype):
    check(*inputs(head_dims, dtype, batch=(1,)), is_causal=True, q_offset="end")


@pytest.mark.parametrize(
    ("q_len", "kv_len", "heads", "kv_heads", "q_offset"),
    [(1, 1, 1, 1, 0), (65, 520, 2, 2, 400), (300, 63, 4, 2, -170), (257, 257, 3, 1, 0), gpu(1500, 1700, 8, 2, 200)],
)
def test_lengths_and_groups(q_len, kv_len, heads, kv_heads, q_offset):
    arrays = inputs(batch=(1,), q_len=q_len, kv_len=kv_len, heads=heads, kv_heads=kv_heads)
    check(*arrays, is_causal=True, q_offset=q_offset, seed=q_len)


def test_scores_that_keep_rising():
    """Later blocks overflow against the row max that the first one set."""
    query, key, value = inputs(batch=(1,), heads=1)
    key = (key * np.linspace(12, 0.1, S)[:, None, None]).astype(key.dtype)
    check(query, key, value, is_causal=True, q_offset=S - T)


def everything(q_len=T, kv_len=S, dtype="float16"):
    random = np.random.default_rng(0)
    return {
        "bias": normal((B, 1, q_len, kv_len), dtype, 5),
        "mask": random.random((1, H, q_len, kv_len)) < 0.8,
        "scale": np.array(0.05, "float32"),
        "query_seq_lengths": ints(q_len - 4, 67),
        "key_value_seq_lengths": ints(200, kv_len - 1),
        "local_window_size": (150, 3),
        "q_offset": ints(70, 200),
        "segment_ids": tuple(random.integers(0, 2, (B, length), np.int32) for length in (q_len, kv_len)),
        "soft_cap": 4.0,
        "sinks": normal(H, "float32", 6),
        "score_mod": lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / 64,
        "mask_mod": lambda b, h, p, j: (p + j + h + b) % 5 != 0,
    }


@pytest.mark.parametrize("head_dims", [(512, 512), gpu((576, 512)), gpu((320, 264))], ids=str)
@pytest.mark.slow
def test_every_option_together(head_dims):
    slope = {"score_mod_slope": lambda s, b, h, p, j: 1 + h / 4}
    check(*inputs(head_dims, "float16"), **everything(), for_oracle=slope)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(everything().keys() - {"q_offset", "score_mod"}))
def test_each_option(name):
    check(*inputs(dtype="float16"), **{name: everything()[name]})


def test_dropout():
    """At this head dim the options' registers cost the forward pass its third slot."""
    keeps = dropout_pattern(T, S, batch=1, heads=H, rate=0.3)
    options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0), "for_oracle": {"dropout_keeps": keeps}}
    check(*inputs((576, 512), batch=(1,)), **options)


def test_extreme_and_infinite_biases():
    bias = normal((T, S), seed=5)
    bias[3], bias[130], bias[:9, 20:], bias[64:128] = -np.inf, np.finfo("f4").min, np.finfo("f4").min, -np.inf
    check(*inputs((264, 8), batch=(1,), heads=1), bias=bias)


def test_padding_cannot_leak():
    arrays = dict(zip(("query", "key", "value"), inputs(), strict=True))
    arguments = arrays | {"query_seq_lengths": ints(70, 129), "key_value_seq_lengths": ints(131, 257)}
    d_out, d_lse = compare.cotangents_for(*arrays.values(), "out", "lse").values()
    q_pad = (np.arange(T) >= arguments["query_seq_lengths"][:, None])[..., None]
    kv_pad = (np.arange(S) >= arguments["key_value_seq_lengths"][:, None])[..., None]

    def spoil(x, padding):
        return np.where(padding.reshape(padding.shape + (1,) * (x.ndim - 3)), np.array(np.nan, x.dtype), x)

    spoilt = {name: spoil(x, q_pad if name == "query" else kv_pad) for name, x in arrays.items()}
    attend = functools.partial(jaxattn.dot_product_attention, implementation="cuda", return_residual=True)
    with hopper():
        (out, lse), gradients = compare.differentiated(attend, arguments)(
            arguments | spoilt, (spoil(d_out, q_pad), spoil(d_lse, q_pad))
        )
    expected = compare.Expected(**arguments, implementation="cuda")
    expected.check_results(out=out, lse=lse)
    expected.check_gradients(gradients, {"out": d_out, "lse": d_lse})


def heads_see_different_blocks():
    mask = np.zeros((4, 400, 600), bool)
    mask[0, :130, :9], mask[1, 300:, 500:], mask[2, 100:140], mask[3, 390:, 250:260] = True, True, True, True
    return mask


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"local_window_size": (100, 0), "q_offset": 150}, id="window"),
        pytest.param({"mask": heads_see_different_blocks()}, id="block-mask"),
        gpu({}, id="full"),
        gpu({"is_causal": True, "q_offset": -200}, id="first-chunk-empty"),
    ],
)
def test_backward_in_many_chunks(options):
    with small_scratch(blocks=2):
        check(*inputs((264, 16), batch=(1,), q_len=400, kv_len=600, heads=4, kv_heads=2), **options)


def test_empty_blocks_are_skipped():
    """A block that was visited would let its NaN through a probability of zero."""
    query, key, value = inputs((264, 16), batch=(1,), q_len=128, kv_len=512, heads=1)
    mask = np.tile(np.arange(512) >= 256, (1, 128, 1))
    arguments = {"query": query, "key": key, "value": value, "mask": mask}
    spoilt = {name: np.where(mask[0, 0, :, None, None], arguments[name], np.nan) for name in ("key", "value")}
    attend = functools.partial(jaxattn.dot_product_attention, implementation="cuda")
    with hopper():
        run, d_out = compare.differentiated(attend, arguments), normal((1, 128, 1, 16), "bfloat16")
        spoilt = {name: x.astype(key.dtype) for name, x in spoilt.items()}
        compare.assert_same_bits(run(arguments | spoilt, d_out), run(arguments, d_out))


def test_gradients_repeat_bit_for_bit():
    length, runs = (2048, 20) if support.has_gpu() else (130, 2)
    arrays = inputs(batch=(1,), q_len=length, kv_len=length, heads=4)
    arguments = dict(zip(("query", "key", "value"), arrays, strict=True))
    attend = functools.partial(jaxattn.dot_product_attention, implementation="cuda", is_causal=True)
    run, results = compare.differentiated(attend, arguments), []
    for seed in range(runs):
        with hopper(seed=seed):
            results.append(run(arguments, arrays[0]))
    for result in results[1:]:
        compare.assert_same_bits(result, results[0])


def geometry(batch, q_len, kv_len, heads, kv_heads, window, q_offset):
    shapes = {"query": (q_len, heads), "key": (kv_len, kv_heads), "value": (kv_len, kv_heads)}
    arrays = {name: jax.ShapeDtypeStruct((batch, *shape, 512), jnp.bfloat16) for name, shape in shapes.items()}
    problem = Attention(implementation="cuda", precision=None, scale=1.0, q_offset=q_offset, window=window)
    return FlashGeometry.of(problem, arrays)


sides = st.none() | st.integers(0, 50_000)


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    batch=st.integers(1, 5),
    lengths=st.tuples(st.integers(1, 40_000), st.integers(1, 200_000)),
    groups=st.tuples(st.integers(1, 4), st.integers(1, 16)),
    window=st.tuples(sides, sides),
    q_offset=st.none() | st.integers(-50_000, 50_000),
)
def test_chunks_cover_every_query_once_in_linear_memory(batch, lengths, groups, window, q_offset):
    g = geometry(batch, *lengths, groups[0] * groups[1], groups[0], window, q_offset)
    planned = chunks.make_chunks(g)
    covered = [pair for chunk in planned for pair in itertools.product(chunk.heads, chunk.tiles)]
    assert sorted(covered) == list(itertools.product(range(batch * g.heads), range(-(-g.q_len // chunks.TILE_ROWS))))
    rows = chunks.MIN_ROWS + chunks.TILE_ROWS * g.heads_per_kv
    limit = max(chunks.SCRATCH_BYTES, 2 * rows * (g.kv_len + chunks.TILE_COLUMNS))
    assert max(chunk.scratch_bytes for chunk in planned) <= limit
