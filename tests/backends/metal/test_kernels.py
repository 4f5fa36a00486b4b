"""What the shared suite leaves out for Metal: large heads, the scalar variant, few queries, and kernel choice."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.metal import score_options
from jaxattn._backends.metal.runtime import entry_point, handler, sources
from jaxattn._mods import emit, tracing
from jaxattn._plan import Plan
from tests import support
from tests.modifiers import test_emit
from tests.support import compare, meshes, shaped
from tests.support.compare import normal
from tests.transforms import test_sharding, test_transforms

pytestmark = pytest.mark.sampled


@pytest.fixture
def mac():
    with support.on_metal():
        yield


@pytest.mark.parametrize(
    ("variant", "dtype", "head_dim", "value_dim"),
    [
        ("metal", "bfloat16", 512, 512),
        ("metal", "float32", 576, 512),
        ("metal_scalar", "float16", 512, 512),
        ("metal_scalar", "float32", 20, 132),
    ],
)
def test_head_dims(mac, variant, dtype, head_dim, value_dim):
    shape = {"q_len": 45, "kv_len": 70, "head_dim": head_dim, "value_dim": value_dim}
    arrays = compare.inputs(batch=(1,), heads=2, kv_heads=1, dtype=dtype, **shape)
    compare.check(variant, *arrays, is_causal=True, q_offset="end")


def every_option(q_len, kv_len):
    rng = np.random.default_rng(1)
    return {
        "bias": normal((1, 4, 1, kv_len), seed=5),
        "mask": rng.random((2, 1, q_len, kv_len)) < 0.8,
        "scale": np.array(0.1, np.float32),
        "query_seq_lengths": np.array([q_len, q_len - 1]),
        "key_value_seq_lengths": np.array([kv_len - 30, kv_len]),
        "local_window_size": (kv_len // 2, 1),
        "q_offset": "end",
        "segment_ids": (rng.integers(0, 2, (2, q_len)), rng.integers(0, 2, (2, kv_len))),
        "soft_cap": 4.0,
        "sinks": normal(4, seed=6),
        "score_mod": lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / 64,
        "mask_mod": lambda b, h, p, j: (p + j + h + b) % 5 != 0,
        "for_oracle": {"score_mod_slope": lambda s, b, h, p, j: 1 + h / 4},
    }


@pytest.mark.parametrize(
    ("variant", "q_len", "kv_len", "head_dim"), [("metal_scalar", 40, 75, 16), ("metal", 3, 600, 200)]
)
def test_every_option(mac, variant, q_len, kv_len, head_dim):
    """Three queries take the split-KV kernel in the forward pass, and head dim 200 gives the backward pass slices."""
    compare.check(
        variant, *compare.inputs(q_len=q_len, kv_len=kv_len, head_dim=head_dim), **every_option(q_len, kv_len)
    )


def test_a_few_queries_drop_what_many_would(mac):
    arrays = compare.inputs(q_len=2, kv_len=150, head_dim=16)
    attend = functools.partial(jaxattn.dot_product_attention, dropout_rate=0.4, dropout_rng=jax.random.key(1))
    compare.assert_within(attend(*arrays, implementation="metal"), attend(*arrays, implementation="xla"), 1e-5)


@pytest.mark.parametrize("shape", [(64, 96), (1, 64, 96), (2, 1, 64, 96)])
def test_blocks_that_a_mask_empties_are_skipped(mac, shape):
    """Their values are NaN, which a probability of zero would let through."""
    query, key, value = compare.ramp(64, 96, "bfloat16", batch=2)
    is_hidden = np.arange(96) // 32 == 1
    value = jnp.where(is_hidden[:, None, None], jnp.nan, value)
    out = jaxattn.dot_product_attention(
        query, key, value, mask=np.broadcast_to(~is_hidden, shape), implementation="metal"
    )
    compare.assert_rounds_to(out, 48.5)


_EVALUATE = """
#include "modifiers/strict.cuh"
%(functions)s
struct Params {
  const device float* scores;
  const device int* counters;
  const device u8* captured;
  const device int* offsets;
  device float* out;
};
struct Arrays {
  const device u8* bytes;
  const device int* offsets;

  template <typename T, typename Index>
  DEVICE T read(int slot, Index index) const {
    return load(reinterpret_cast<const device T*>(bytes + offsets[slot]) + index);
  }
};
DEVICE void run(const thread Params& p, ThreadContext context) {
  const int i = int(context.threadgroup_index) * LANES + context.lane;
  const device int* c = p.counters + 4 * i;
  device float* out = p.out + 3 * i;
  const Arrays arrays = {p.captured, p.offsets};
  float slope;
  %(calls)s
}
"""
_CALL = """
  out[0] = case%(number)d::score_mod(arrays, p.scores[i], c[0], c[1], c[2], c[3]);
  out[1] = case%(number)d::score_mod_with_slope(arrays, p.scores[i], c[0], c[1], c[2], c[3], slope);
  out[2] = slope;
  out += 3 * %(points)d;
"""


@pytest.mark.parametrize(
    "test",
    [
        test_emit.test_integers_at_their_edges,
        test_emit.test_functions_of_floats,
        test_emit.test_captured_arrays,
        test_emit.test_functions_that_decide_something_are_correctly_rounded,
    ],
)
def test_emitted_modifiers(mac, monkeypatch, test):
    """Runs CUDA's tests of the modifiers' generated code on Metal."""

    def emitted(functions):
        text, offsets, captured = "", [], b""
        for number, fn in enumerate(functions):
            modifiers, arrays = tracing.trace({"f": (fn, test_emit.SCALARS)}, beside={})
            code = sources.from_cuda(emit.score_mod_code(modifiers["f"], len(offsets)).text)
            text += f"namespace case{number} {{\n{code}}}\n"
            for x in arrays.values():
                offsets.append(len(captured))
                captured += np.asarray(x).tobytes() + bytes(8 - x.nbytes % 8)
        calls = "".join(_CALL % {"number": n, "points": test_emit.POINTS} for n in range(len(functions)))
        source, read = _EVALUATE % {"functions": text, "calls": calls}, sources.read
        monkeypatch.setattr(sources, "read", lambda path: source if path == "evaluate.metal" else read(path))

        inputs = dict(zip(("scores", "counters"), test_emit.points(), strict=True))
        inputs |= {"captured": np.frombuffer(captured + b"0", "u1"), "offsets": np.array([*offsets, 0], np.int32)}
        outputs = {"out": jax.ShapeDtypeStruct((len(functions), test_emit.POINTS, 3), np.float32)}
        params = score_options.pointers(inputs | outputs, *inputs, "out")
        step = entry_point.launch("evaluate", {}, params, threadgroups=test_emit.POINTS // 32, threads=32)
        return handler.run_now(Plan("evaluate", inputs, outputs, [step]), inputs)["out"]

    monkeypatch.setattr(test_emit, "emitted", emitted)
    test()


def test_64_bit_integers_in_a_modifier(mac, x64):
    def mask_mod(b, h, p, j):
        return (p.astype("int64") * 2**33 + j) % (j.astype("uint64") + 3).astype("int64") != 1

    arrays = compare.inputs(q_len=9, kv_len=40, head_dim=16)
    attend = functools.partial(jaxattn.dot_product_attention, *arrays, mask_mod=mask_mod)
    compare.assert_within(attend(implementation="metal"), attend(implementation="xla"), 1e-5)


@pytest.mark.parametrize("axes", test_transforms.SUBSETS[:-1], ids=str)
def test_vmap(mac, axes):
    test_transforms.test_vmap("metal", "vmap of grad", axes)


@pytest.mark.parametrize("axes", [(0, 0, 0, None), (None, None, None, 0)], ids=str)
def test_vmap_with_a_bias(mac, axes):
    test_transforms.test_vmap_with_a_bias("metal", "grad of vmap", axes)


@meshes.each_axis_type
def test_cpu_devices_share_the_gpu_and_gather_nothing(mac, axis_type):
    test_sharding.test_nothing_is_gathered("metal", "batch and groups", axis_type)


def test_vmap_over_a_captured_array_and_a_cache(mac):
    query, key, value = compare.inputs(q_len=1, kv_len=50, head_dim=16)

    def decode(implementation, slopes, key):
        def score_mod(s, b, h, p, j):
            return s + slopes[h] * (j - p)

        return jaxattn.decode_attention(query, key, value, [50, 9], score_mod=score_mod, implementation=implementation)

    mapped = normal((3, 4), deviation=0.1), np.stack([key, -key, 2 * key])
    found, expected = (jax.vmap(functools.partial(decode, name))(*mapped) for name in ("metal", "xla"))
    compare.assert_within(found, expected, 1e-5)


# ---------------------------------------------------------------- kernel choice, which needs no Mac


LARGE = shaped(1, 2048, 8, 128)


def self_attention(**options):
    return lambda x: jaxattn.dot_product_attention(x, x, x, **options)


def test_large_calls_take_metal_both_ways():
    choices = jaxattn.explain(jax.grad(lambda x: self_attention()(x).sum()), LARGE, target="metal")
    assert [(x.backward, x.implementation, x.declined) for x in choices] == [(False, "metal", {}), (True, "metal", {})]


def test_a_small_call_takes_metal_only_by_name():
    (choice,) = jaxattn.explain(self_attention(), shaped(1, 64, 2, 64), target="metal")
    assert choice.implementation == "xla"
    assert "too small" in choice.declined["metal"]
    (choice,) = jaxattn.explain(self_attention(implementation="metal"), shaped(1, 64, 2, 64), target="metal")
    assert choice.implementation == "metal"


def many_arrays(*counters):
    return sum(jnp.asarray(np.arange(4.0, dtype="f4") + i)[counters[2]] for i in range(16))


@pytest.mark.parametrize(
    ("x", "options", "reason"),
    [
        (shaped(1, 2048, 8, 128, dtype="float64"), {}, "not float64"),
        (shaped(1, 2048, 8, 520), {}, "up to 576 for keys and 512 for values, not 520 and 520"),
        (shaped(2**14, 2048, 8, 8), {}, "one Metal grid covers"),
        (LARGE, {"score_mod": lambda s, *_: jnp.arctan(s)}, "the primitive atan"),
        (LARGE, {"score_mod": lambda s, *_: jnp.float32(jnp.float64(s) * np.pi)}, "float64, which Metal lacks"),
        (
            LARGE,
            {
                "score_mod": many_arrays,
                "segment_ids": np.zeros(2048, int),
                "sinks": np.zeros(8),
                "mask": True,
                "bias": 0.5,
            },
            "30 arrays",
        ),
    ],
)
def test_what_metal_declines_goes_to_xla_or_raises(x64, x, options, reason):
    (choice,) = jaxattn.explain(self_attention(**options), x, target="metal")
    assert choice.implementation == "xla"
    assert reason in choice.declined["metal"]
    with pytest.raises(ValueError, match=reason):
        jaxattn.explain(self_attention(**options, implementation="metal"), x, target="metal")


def test_an_op_without_a_kernel():
    (choice,) = jaxattn.explain(lambda x: jaxattn.attention_with_weights(x, x, x), LARGE, target="metal")
    assert choice.declined == {"metal": "there is no Metal kernel for attention_with_weights"}


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_other_targets_refuse_metal(target):
    with pytest.raises(ValueError, match=f"Mac with Apple silicon, and the target is {target}"):
        jaxattn.explain(self_attention(implementation="metal"), LARGE, target=target)
