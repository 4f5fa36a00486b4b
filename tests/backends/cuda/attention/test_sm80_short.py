"""The kernels for many short sequences. Each test checks that its call reaches them."""

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.cuda.attention import score_gradient
from jaxattn._backends.cuda.attention.sm80_short import plans as short
from tests.backends.cuda.attention.test_shortcuts import launched
from tests.backends.cuda.attention.test_sm90_large_head import gpu, hopper
from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.sampled

B, T, S, H = 17, 37, 49, 2


def inputs(dtype="bfloat16", **changes):
    sizes = {"batch": (B,), "q_len": T, "kv_len": S, "heads": H, "kv_heads": H, "head_dim": 32} | changes
    return compare.inputs(**sizes, dtype=dtype)


def check(plans, name, *arrays, recomputes_ds=False, **options):
    """With one SM, each CTA takes several sequences."""
    with hopper(sm_count=1):
        compare.check(name, *arrays, **options)
    assert launched(plans) >= {short.FORWARD.source, short.BACKWARD.source}
    assert (score_gradient.KERNEL.source in launched(plans)) == recomputes_ds


def lengths():
    rng = np.random.default_rng(0)
    names = {"query_seq_lengths": T, "key_value_seq_lengths": S}
    return {name: np.int32([0, most, *rng.integers(1, most, B - 2)]) for name, most in names.items()}


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "head_dims"),
    [
        ("cuda", "bfloat16", (49, 49), (32, 32)),
        ("cuda_sm80", "float32", (17, 50), (20, 12)),
        gpu("cuda", "float16", (64, 3), (64, 40)),
        gpu("cuda", "bfloat16", (2, 64), (8, 64)),
        gpu("cuda", "float32", (64, 64), (32, 32)),
        gpu("cuda", "bfloat16", (144, 144), (32, 32)),
        gpu("cuda_sm80", "float16", (100, 81), (64, 64)),
        gpu("cuda", "bfloat16", (33, 16), (128, 80)),
    ],
    ids=str,
)
def test_a_shared_bias(plans, name, dtype, tokens, head_dims):
    sizes = dict(zip(("q_len", "kv_len", "head_dim", "value_dim"), (*tokens, *head_dims), strict=True))
    check(plans, name, *inputs(dtype, **sizes), bias=normal((H, *tokens), dtype, 5))


@pytest.mark.gpu
def test_long_runs(plans):
    check(plans, "cuda", *inputs(batch=(1001,), q_len=S), bias=normal((H, S, S), "float32", 5))


@pytest.mark.parametrize(
    ("shape", "recomputes_ds"),
    [((1, 2, H, T, S), False), ((T, S), False), gpu((9, 2, H, T, S), True), gpu((9, 2, 1, 1, S), True)],
    ids=str,
)
def test_biases_that_other_axes_share(plans, shape, recomputes_ds):
    """The first is Swin's, with the mask of its shifted windows. The last two are shared by too few sequences."""
    check(plans, "cuda", *inputs(batch=(9, 2)), bias=normal(shape, "bfloat16", 5), recomputes_ds=recomputes_ds)


@pytest.mark.parametrize(("dtype", "options"), [("float16", {}), gpu("float32", {"precision": "highest"})], ids=str)
def test_nan_in_the_padding_of_causal_gqa(plans, dtype, options):
    arrays, ends = inputs(dtype, kv_heads=1), lengths()
    for x, own_ends in zip(arrays, (*ends.values(), ends["key_value_seq_lengths"]), strict=True):
        x[np.arange(x.shape[1]) >= own_ends[:, None]] = np.nan
    check(plans, "cuda", *arrays, is_causal=True, q_offset="end", **ends, **options)


@pytest.mark.parametrize(
    "parts", [("slope",), gpu(("dropout",)), gpu(("slope", "dropout", "scale"))], ids=lambda parts: "-".join(parts)
)
def test_everything_together(plans, parts):
    options = lengths() | {
        "bias": normal((H, T, S), "float32", 5),
        "mask": normal((B, 1, 1, S), seed=6) > -1,
        "segment_ids": (np.arange(T) // 30, np.arange(S) // 40),
        "mask_mod": lambda b, h, p, j: (p + j + h + b) % 5 != 0,
        "local_window_size": (30, 20),
        "sinks": normal(H, seed=7),
    }
    for_oracle = {}
    if "slope" in parts:
        options |= {"soft_cap": 4.0, "score_mod": lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / 64}
        for_oracle["score_mod_slope"] = lambda s, b, h, p, j: 1 + h / 4
    if "dropout" in parts:
        options |= {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
        for_oracle["dropout_keeps"] = compare.dropout_keeps((B, H, T, S), **options)
    if "scale" in parts:
        options["scale"] = np.array(-0.2, np.float32)
    check(plans, "cuda", *inputs(kv_heads=1), **options, for_oracle=for_oracle, recomputes_ds="scale" in parts)


@pytest.mark.parametrize("way", ["bias", "mask"])
def test_nan_in_a_hidden_key_reaches_nothing(plans, way):
    """The last sequence has the NaN, so that the gradient of the bias holds the others' sums by then."""
    query, key, value = inputs(q_len=S)
    arguments = {"query": query, "key": key, "value": value, "bias": normal((H, S, S), "bfloat16", 5)}
    if way == "bias":
        arguments["bias"][..., 7] = -np.inf
    else:
        arguments["mask"] = np.arange(S) != 7
    expected, cotangents = compare.Expected(**arguments), compare.cotangents_for(query, key, value, "out")
    spoiled = {name: arguments[name].copy() for name in ("key", "value")}
    for x in spoiled.values():
        x[-1, 7] = np.nan

    def call(**given):
        return {"out": jaxattn.dot_product_attention(**given, implementation="cuda")}

    with hopper(sm_count=1):
        results, gradients = compare.differentiated(call, arguments)(arguments | spoiled, cotangents)
    expected.check_results(**results)
    expected.check_gradients(gradients, cotangents)
    assert short.BACKWARD.source in launched(plans)
