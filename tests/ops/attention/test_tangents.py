"""`jax.jvp` of `dot_product_attention` and `mla_attention` on the tangent kernels, against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests import simulator
from tests.support import compare, compare_mla, compare_tangents, learning
from tests.support.compare import normal

T, S = 150, 200
QKV = ("query", "key", "value")
on_kernels = pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"], indirect=True)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def arrays(dtype="bfloat16", **sizes):
    sizes = {"q_len": T, "kv_len": S, "heads": 2, "kv_heads": 1} | sizes
    return dict(zip(QKV, compare.inputs(**sizes, dtype=dtype), strict=True))


def check(implementation, arguments, names=None, **kwargs):
    """Also tells the oracle what it must know of a `score_mod` and of dropout."""
    *batch, q_len, heads, _ = arguments["query"].shape
    for_oracle = {"score_mod_slope": lambda s, b, h, p, j: 1 + h / 4} if "score_mod" in arguments else {}
    if "dropout_rate" in arguments:
        scores = (*batch, heads, q_len, arguments["key"].shape[-3])
        for_oracle["dropout_keeps"] = compare.dropout_keeps(scores, **arguments)
    return compare_tangents.check(implementation, arguments, names, for_oracle=for_oracle, **kwargs)


def nan_in_padding(options):
    def spoil(arrays):
        lengths = dict.fromkeys(QKV, options.get("key_value_seq_lengths")) | {"query": options.get("query_seq_lengths")}
        return {
            name: np.where(np.arange(x.shape[1])[:, None, None] < lengths[name][:, None, None, None], x, np.nan).astype(
                x.dtype
            )
            for name, x in arrays.items()
            if lengths.get(name) is not None
        }

    return spoil


OPTIONS = {
    "window": {"local_window_size": (70, 20), "q_offset": -30},
    "traced window": {"local_window_size": (np.array(70), np.array(-1)), "is_causal": np.array(True)},
    "lengths": {"query_seq_lengths": np.array([100, 140]), "key_value_seq_lengths": np.array([190, 0])},
    "mask": {"mask": normal((2, 1, T, S)) > -0.5},
    "key mask": {"mask": np.arange(S) < np.array([70, 199])[:, None, None, None]},
    "block mask": {"block_mask": normal((2, 3, 4), seed=3) > -0.3, "block_size": 64},
    "segments": {"segment_ids": (np.arange(T) // 130, np.arange(S) // 70)},
    "mask_mod": {"mask_mod": lambda b, h, p, j: (p // 50 + j // 64 + h + b) % 3 != 0},
    "bias": {"bias": normal((2, T, S), "bfloat16")},
    "float32 bias": {"bias": np.where(normal((T, S), seed=1) > -1, normal((2, 1, T, S)), -np.inf).astype(np.float32)},
    "key bias": {"bias": np.where(np.arange(S) < 60, normal((2, 1, 1, S)), np.finfo(np.float32).min).astype("float32")},
    "scale": {"scale": np.array(-0.1, np.float32)},
    "soft cap": {"soft_cap": 2.0},
    "traced cap": {"soft_cap": np.array(2, np.float32)},
    "sinks": {"sinks": normal(2, deviation=3)},
    "score_mod": {"score_mod": lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / 64},
    "dropout": {"dropout_rate": 0.3, "dropout_rng": jax.random.key(1)},
}
MIXTURES = [
    ("window", "lengths", "sinks", "dropout"),
    ("mask", "segments", "bias", "scale", "soft cap", "score_mod", "sinks", "dropout", "lengths"),
    on_gpu(("traced window", "block mask", "key mask", "traced cap")),
    on_gpu(("mask_mod", "float32 bias")),
    on_gpu(("key bias",)),
]


def with_options(names, **sizes):
    return arrays(**sizes) | {key: x for name in names for key, x in OPTIONS[name].items()}


@pytest.mark.parametrize("names", MIXTURES, ids="-".join)
@on_kernels
def test_options(implementation, names):
    arguments = with_options(names)
    check(implementation, arguments, spoil=nan_in_padding(arguments))


def test_the_fallback_agrees():
    arguments = with_options(MIXTURES[1], dtype="float32", head_dim=8) | {"precision": "highest"}
    check("xla", arguments, spoil=nan_in_padding(arguments))


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim"),
    [
        ("bfloat16", 72, 72),
        ("float16", 256, 256),
        on_gpu("float16", 5, 19),
        on_gpu("float16", 128, 128),
        on_gpu("bfloat16", 192, 128),
    ],
)
@on_kernels
def test_head_dims(implementation, dtype, head_dim, value_dim):
    sizes = {"batch": (1,), "q_len": 260, "kv_len": 270, "head_dim": head_dim, "value_dim": value_dim}
    check(implementation, arrays(dtype, **sizes) | {"is_causal": head_dim != 72})


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim", "options"),
    [
        ("float32", 20, 36, {}),
        ("float32", 64, 64, {"precision": "highest"}),
        ("bfloat16", 320, 264, OPTIONS["segments"] | OPTIONS["sinks"] | OPTIONS["bias"]),
        on_gpu("float32", 256, 256, {"precision": "highest"}),
        on_gpu("float32", 576, 512, {}),
        on_gpu("float16", 512, 512, OPTIONS["dropout"]),
    ],
)
@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
def test_what_hopper_leaves_to_the_portable_kernels(implementation, dtype, head_dim, value_dim, options):
    check(implementation, arrays(dtype, batch=(1,), head_dim=head_dim, value_dim=value_dim) | options)


@pytest.mark.skipif(not simulator.available(), reason="needs the simulator")
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "head_dim"), [("bfloat16", 128), ("bfloat16", 256), ("float32", 512)])
def test_99_kb_of_shared_memory_suffice(dtype, head_dim):
    with jax.default_device(jax.devices("cpu")[0]), simulator.installed(arch=86):
        check("cuda", arrays(dtype, batch=(1,), q_len=70, kv_len=100, heads=1, head_dim=head_dim))


@pytest.mark.parametrize(
    ("names", "head_dim"),
    [
        (("key",), 64),
        (("value", "sinks"), 64),
        (("query",), 264),
    ],
    ids=str,
)
@on_kernels
def test_only_some_operands_move(implementation, names, head_dim):
    check(implementation, with_options(["sinks"], batch=(1,), head_dim=head_dim), names)


@pytest.mark.parametrize("names", [None, ("key_pe",)], ids=str)
@on_kernels
def test_mla(implementation, names):
    given = compare_mla.inputs(batch=(1,), q_len=T, head_dim=40, rotary_dim=32, value_dim=72, dtype="bfloat16")
    check(implementation, given | {"scale": 0.1, "is_causal": False}, names)


@on_kernels
def test_a_lone_key_passes_on_its_value_s_tangent(implementation):
    """Its score's tangent must cancel, however large it is."""
    arguments = arrays(kv_len=1, heads=1, head_dim=72) | {"is_causal": False}
    tangents = compare_tangents.tangents_for(arguments)
    tangents["query"] *= 64
    found = compare_tangents.jvp(implementation, arguments)(arguments, tangents)
    compare.assert_rounds_to(found["out"], tangents["value"])


@on_kernels
def test_infinite_sinks(implementation):
    arguments = arrays(batch=(1,)) | {"sinks": np.float32([np.inf, 2.4e38])}
    tangents = compare_tangents.tangents_for(arguments, ("value", "sinks"))
    found = compare_tangents.jvp(implementation, arguments)(arguments, tangents)
    assert not np.any(found["out"])
    compare.assert_rounds_to(found["lse"], tangents["sinks"])


IDS = np.repeat(np.arange(3, dtype=np.int32), (40, 60, 50))
SAME = IDS[:, None] == IDS
WAYS = {
    "bias": {"bias": np.where(SAME, normal((T, T)), -np.inf).astype(np.float32)},
    "segment_ids": {"segment_ids": IDS},
    "mask_mod": {"mask_mod": lambda b, h, i, j: ((i < 40) == (j < 40)) & ((i < 100) == (j < 100))},
}


@pytest.mark.parametrize(("way", "head_dim"), [("bias", 64), ("segment_ids", 64), on_gpu("mask_mod", 264)])
@on_kernels
def test_nan_does_not_cross_a_hidden_pair(implementation, way, head_dim):
    """Token 99, of the middle document, is spoilt in each operand and tangent in turn."""
    arguments = arrays(batch=(1,), kv_len=T, heads=1, head_dim=head_dim) | WAYS[way]
    tangents = compare_tangents.tangents_for(arguments)
    expected, run = (
        compare_tangents.Expected(implementation, arguments, tangents),
        compare_tangents.jvp(implementation, arguments),
    )
    if way == "bias":
        tangents["bias"] = np.where(SAME, tangents["bias"], np.float32(np.nan))
    for side in range(2):
        for name in QKV:
            for junk in (np.nan, np.inf):
                given = [dict(arguments), dict(tangents)]
                given[side][name] = given[side][name].copy()
                given[side][name][:, 99, :, 5] = junk
                found = {result: np.array(x) for result, x in run(*given).items()}
                assert not np.isnan(junk) or np.isnan(found["out"][:, 99]).any()
                for result, x in found.items():
                    x[:, IDS == 1] = expected.tangents[result][:, IDS == 1]
                expected.check(**found)


@pytest.mark.parametrize(
    ("terms", "moving", "head_dim"),
    [
        (["clipped", "buckets", "gates"], ("query", "clipped", "gates"), 64),
        on_gpu(["temperature"], ("temperature",), 264),
    ],
    ids=str,
)
@on_kernels
def test_captured_arrays(implementation, terms, moving, head_dim):
    arguments = with_options(["segments", "soft cap"], head_dim=head_dim)
    check(implementation, arguments | learning.arrays_for(terms, arguments["query"]), moving)


@on_kernels
def test_vmap_over_the_tangents_of_a_captured_array_and_a_bias(implementation):
    arguments = with_options(["bias"])
    arguments |= learning.arrays_for(["slopes"], arguments["query"])
    tangents = compare_tangents.tangents_for(arguments, ("slopes", "bias"))
    stacked = {name: np.stack([x, x[::-1]]) for name, x in tangents.items()}
    run = compare_tangents.jvp(implementation, arguments)
    found = jax.vmap(lambda tangents: run(arguments, tangents))(stacked)
    for i in range(2):
        expected = compare_tangents.Expected(implementation, arguments, {name: x[i] for name, x in stacked.items()})
        expected.check(found["out"][i], found["lse"][i])


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
def test_a_derivative_that_no_kernel_can_compute_is_left_to_jax_numpy(implementation):
    """JAX differentiates a product by padding."""

    def attend(factors):
        def score_mod(s, b, h, i, j):
            return s + jnp.prod(factors * j)

        return jaxattn.dot_product_attention(**arrays(), score_mod=score_mod, implementation=implementation)

    forward, tangent = jaxattn.explain(lambda x: jax.jvp(attend, (x,), (x,)), normal(3), target="sm_90")
    assert (forward.implementation, tangent.implementation, tangent.tangent) == ("cuda", "xla", True)
    assert "arrays that it captures" in tangent.declined["cuda"]
