"""The choice of implementation: what `explain` reports, and what happens when kernels cannot be used."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn._backends.cuda.runtime import compiler, device, nvrtc
from jaxattn._transforms import dispatch
from tests.support import shaped


def self_attention(x, **options):
    return jaxattn.dot_product_attention(x, x, x, **options)


def gradient(fn):
    return jax.grad(lambda *args: fn(*args).astype(jnp.float32).sum())


@pytest.mark.parametrize(
    ("target", "dtype", "chosen", "declined"),
    [
        ("sm_90", "bfloat16", "cuda", {}),
        ("sm_90", "float32", "cuda_sm80", {"cuda": "float32"}),
        ("sm_80", "float16", "cuda_sm80", {"cuda": "need sm_90"}),
        ("sm_120", "bfloat16", "cuda_sm80", {"cuda": "sm_120"}),
        ("sm_75", "float16", "xla", {"cuda": "sm_75", "cuda_sm80": "need sm_80"}),
        ("sm_90", "float64", "xla", {"cuda": "float64", "cuda_sm80": "float64"}),
        ("tpu", "bfloat16", "xla", {"cuda": "NVIDIA", "cuda_sm80": "NVIDIA"}),
    ],
)
def test_choice(target, dtype, chosen, declined):
    with jax.enable_x64(dtype == "float64"):
        choices = jaxattn.explain(gradient(self_attention), shaped(1, 9, 2, 64, dtype=dtype), target=target)
    assert [(x.op, x.backward, x.implementation) for x in choices] == [
        ("dot_product_attention", backward, chosen) for backward in (False, True)
    ]
    for choice in choices:
        assert all(words in choice.declined[name] for name, words in declined.items())
        assert chosen not in choice.declined


def test_calls_are_found_inside_other_transformations():
    def model(x):
        x, _ = jax.lax.scan(lambda x, _: (jax.checkpoint(self_attention)(x), None), x, length=3)
        return jax.vmap(functools.partial(self_attention, implementation="xla"))(x)

    choices = jaxattn.explain(jax.jit(model), shaped(2, 9, 2, 64), target="sm_90")
    assert [x.implementation for x in choices] == ["cuda", "xla"]
    assert str(choices).splitlines()[1].split() == [
        "dot_product_attention",
        "forward",
        "cuda",
        "jaxattn_attention_sm90_forward",
    ]
    assert str(jaxattn.explain(jnp.sin, shaped(2))) == "no jaxattn calls"


@pytest.mark.parametrize(
    ("target", "head_dim", "kernels"),
    [
        ("sm_90", 128, ["attention_sm90_forward", "attention_sm90_backward_fused"]),
        ("sm_90", 136, ["attention_sm90_forward", "attention_sm90_backward_dkv"]),
        ("sm_90", 264, ["attention_sm90_large_head_forward", "attention_sm90_large_head_backward_gradients"]),
        ("sm_86", 256, ["attention_sm80_forward", "attention_sm80_backward_dkv"]),
        ("sm_86", 257, ["attention_sm80_large_head_forward", "attention_sm80_large_head_backward"]),
        ("metal", 128, ["metal_attention_forward", "metal_attention_backward_dkv"]),
        ("cpu", 128, [None, None]),
    ],
)
def test_kernels_are_named(target, head_dim, kernels):
    choices = jaxattn.explain(gradient(self_attention), shaped(1, 1024, 2, head_dim), target=target)
    assert [x.kernel for x in choices] == [kernel and f"jaxattn_{kernel}" for kernel in kernels]


def test_few_queries_show_the_decoding_kernel():
    query, cache = shaped(2, 1, 8, 64), shaped(2, 4096, 2, 64)
    (choice,) = jaxattn.explain(jaxattn.dot_product_attention, query, cache, cache, target="sm_90")
    assert (choice.implementation, choice.kernel, choice.declined) == ("cuda", "jaxattn_decode_sm80_split_kv", {})


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_cuda_is_not_said_to_decline_an_op_that_it_runs(target):
    arrays = [shaped(2, 8, 2, 64)] * 3
    (choice,) = jaxattn.explain(jaxattn.attention_with_weights, *arrays, implementation="cuda", target=target)
    assert (choice.implementation, choice.declined) == ("cuda_sm80", {})


def test_decoding_says_why_it_passes_over_hoppers_kernel():
    arrays = [shaped(2, 8, 2, 64)] * 3
    (choice,) = jaxattn.explain(jaxattn.decode_attention, *arrays, implementation="cuda", target="sm_90")
    assert choice.kernel == "jaxattn_decode_sm80_split_kv"
    assert "is faster with so few queries" in choice.declined["cuda"]


def test_an_empty_call_shows_that_no_kernel_runs():
    (choice,) = jaxattn.explain(self_attention, shaped(0, 9, 2, 64), implementation="cuda", target="sm_90")
    assert (choice.implementation, choice.kernel) == ("xla", None)
    assert "empty" in choice.declined["cuda"]


def test_tangents_are_labelled():
    choices = jaxattn.explain(lambda x: jax.jvp(self_attention, (x,), (x,)), shaped(1, 9, 2, 64), target="sm_90")
    assert [(x.tangent, x.backward, x.implementation) for x in choices] == [
        (False, False, "cuda"),
        (True, False, "cuda"),
    ]
    assert [line.split()[1] for line in str(choices).splitlines()[1:3]] == ["forward", "tangent"]


@pytest.mark.parametrize(
    ("target", "head_dim", "kernel"),
    [("sm_90", 256, "sm90"), ("sm_90", 264, "sm80_large_head"), ("sm_80", 256, "sm80"), ("sm_86", 128, "sm80")],
)
def test_tangent_kernels_are_named(target, head_dim, kernel):
    _, choice = jaxattn.explain(lambda x: jax.jvp(self_attention, (x,), (x,)), shaped(1, 9, 2, head_dim), target=target)
    assert choice.kernel == f"jaxattn_attention_{kernel}_tangent"


def test_second_order_terms_are_labelled():
    hessian = jax.hessian(lambda x: (self_attention(x) ** 2).sum())
    assert "backward, second order  xla" in str(jaxattn.explain(hessian, shaped(1, 2, 1, 8), target="sm_90"))


def test_keyword_arguments_go_to_the_function():
    seen = {}

    def attend(x, **options):
        seen.update(options)
        return self_attention(x, **options)

    ids = shaped(1, 9, dtype="int32")
    static = {"is_causal": True, "local_window_size": (3, None), "implementation": "cuda_sm80", "scale": None}
    (choice,) = jaxattn.explain(attend, shaped(1, 9, 2, 64), segment_ids=(ids, ids), target="sm_90", **static)
    assert choice.implementation == "cuda_sm80"
    assert [jax.typeof(x).shape for x in seen.pop("segment_ids")] == [(1, 9)] * 2
    assert seen == static


def test_bad_requests():
    x = shaped(1, 9, 2, 64)
    with pytest.raises(ValueError, match=r"target must be .* but is 'h100'"):
        jaxattn.explain(self_attention, x, target="h100")
    with pytest.raises(ValueError, match=r"implementation='cuda' cannot run this call: .* the target is cpu"):
        jax.jit(functools.partial(self_attention, implementation="cuda")).trace(x).lower(lowering_platforms=("cpu",))


def packed(length, **options):
    return lambda extra: {"segment_ids": extra["ids"], "is_causal": True, **options}, {
        "ids": shaped(2, length, dtype="int32")
    }


def given(options, **shapes):
    return lambda extra: extra | options, shapes


# Tokens, heads, key heads, width; then a function from more arrays to options, and those arrays.
MODELS = {
    "Llama 3, packed": (8192, 32, 8, 128, *packed(8192)),
    "Gemma 2": (8192, 16, 8, 256, *packed(8192, soft_cap=50.0, local_window_size=(4095, 0))),
    "Gemma 3": (8192, 32, 16, 128, *packed(8192, local_window_size=(1023, 0), scale=168**-0.5)),
    "Gemma 4, local": (8192, 32, 16, 256, *packed(8192, local_window_size=(1023, 0), scale=1.0)),
    "Gemma 4, global": (32768, 32, 4, 512, *packed(32768, scale=1.0)),
    "gpt-oss": (4096, 64, 8, 64, *given({"is_causal": True, "local_window_size": (127, 0)}, sinks=shaped(64))),
    "T5": (
        *(512, 12, 12, 64),
        *given(
            {"scale": 1.0, "dropout_rate": 0.1},
            bias=shaped(1, 12, 512, 512, dtype="float32"),
            mask=shaped(2, 1, 1, 512, dtype=bool),
            dropout_rng=shaped(2, dtype="uint32"),
        ),
    ),
    "AlphaFold": (384, 8, 8, 32, *given({}, bias=shaped(8, 384, 384), mask=shaped(2, 1, 1, 384, dtype=bool))),
    "ViT": (197, 16, 16, 80, *given({})),
}


@pytest.mark.parametrize(("target", "chosen"), [("sm_90", "cuda"), ("sm_80", "cuda_sm80"), ("sm_120", "cuda_sm80")])
@pytest.mark.parametrize("model", MODELS)
def test_models_train_in_kernels(model, target, chosen):
    length, heads, kv_heads, width, options, extra = MODELS[model]
    learned = {name: x for name, x in extra.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    operands = [shaped(2, length, count, width) for count in (heads, kv_heads, kv_heads)]

    def attend(trained, extra):
        return jaxattn.dot_product_attention(*trained[0], **options(extra | trained[1]))

    choices = jaxattn.explain(gradient(attend), (operands, learned), extra, target=target)
    assert [(x.backward, x.implementation) for x in choices] == [(False, chosen), (True, chosen)]


@pytest.fixture
def lower(monkeypatch):
    """Lowers self-attention for CUDA, as on a machine without a GPU, and gives the program's text."""
    monkeypatch.setattr(device, "present_gpu", lambda: None)
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm_90")
    dispatch._warn_once.cache_clear()

    def run(**options):
        jax.clear_caches()
        traced = jax.jit(functools.partial(self_attention, **options)).trace(shaped(1, 9, 2, 64))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    yield run
    jax.clear_caches()


@pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")
def test_lowering_for_an_absent_gpu(lower, monkeypatch):
    assert "jaxattn_flash_forward" in lower()
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "hopper")
    with pytest.raises(ValueError, match="JAXATTN_CUDA_ARCH must name"):
        lower()
    monkeypatch.delenv("JAXATTN_CUDA_ARCH")
    with pytest.raises(ValueError, match="set JAXATTN_CUDA_ARCH"):
        lower(implementation="cuda")


@pytest.mark.parametrize("broken", ["absent", "failing"])
def test_without_a_compiler_it_warns_once_or_raises(lower, monkeypatch, broken):
    def fail(kernels, arch):
        raise nvrtc.CompileError("NVRTC is out of order")

    monkeypatch.setattr(nvrtc, "fault_for", lambda *_: "NVRTC is out of order" if broken == "absent" else None)
    monkeypatch.setattr(compiler, "images", fail)
    with pytest.warns(RuntimeWarning, match="NVRTC is out of order"):
        assert "jaxattn_flash" not in lower()
    with warnings.catch_warnings(action="error"):
        lower(is_causal=True)
    with pytest.raises((ValueError, nvrtc.CompileError), match="NVRTC is out of order"):
        lower(implementation="cuda")
