"""Hopper's attention kernels and those of `attention_with_weights` compile with no spills or ptxas warnings.

No GPU is needed. The other compile tests import their helpers from here.
"""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn._backends.common.target import Target
from jaxattn._backends.cuda.runtime import compiler, device, nvrtc
from tests.support import shaped

pytestmark = [pytest.mark.sampled, pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")]

# A Hopper kernel's producer may spill a little, because it has only 24 registers and has time to spare.
PRODUCER_SPILL_BYTES = 64


def kernels_of(fn, args, target):
    """The kernels that lowering `fn` for the target asks for."""
    found = []

    def collect(kernels, arch):
        found.extend(kernels)
        return dict.fromkeys(kernels, b"image")

    jax.clear_caches()
    with (
        mock.patch.object(device, "current_target", lambda: Target(target, device.named_gpu(target))),
        mock.patch.object(compiler, "images", collect),
    ):
        jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))
    jax.clear_caches()
    assert found
    return list(dict.fromkeys(found))


def is_for_hopper(kernel):
    return not {"sm90", "sm90_large_head"}.isdisjoint(kernel.source.split("/"))


@functools.cache
def complaints(kernel, target):
    """The warnings and excess spills that compiling the kernel reports."""
    log = compiler.compile_kernel(kernel, device.named_gpu(target).arch).log
    spills = [int(size) for size in re.findall(r"(\d+) bytes (?:spill stores|stack frame)", log)]
    assert spills, log
    allowed = PRODUCER_SPILL_BYTES if is_for_hopper(kernel) else 0
    found = [line for line in log.splitlines() if "Performance Loss" in line or "warning" in line]
    return found + [f"{max(spills)} bytes in local memory"] * (max(spills) > allowed)


def assert_compiles_cleanly(fn, args, target):
    found = {kernel.name: complaints(kernel, target) for kernel in kernels_of(fn, args, target)}
    assert not any(found.values()), found


def training(implementation, head_dims, dtype="bfloat16", options=("causal",), batch=2, length=1024):
    """A function that takes the gradient of attention, and its arguments."""
    arrays = {
        "bias": shaped(1, 8, length, length, dtype=dtype),
        "float32 bias": shaped(batch, 1, length, length, dtype="float32"),
        "mask": shaped(length, length, dtype=bool),
        "ids": shaped(batch, length, dtype="int32"),
        "lengths": shaped(batch, dtype="int32"),
        "per_head": shaped(8, dtype="float32"),
        "scale": shaped(dtype="float32"),
    }

    def loss(query, key, value, floats, rest):
        x = floats | rest
        slopes = jax.lax.stop_gradient(x["per_head"])
        every = {
            "causal": {"is_causal": True},
            "window": {"local_window_size": (100, 30), "q_offset": x["lengths"]},
            "highest": {"precision": "highest"},
            "lengths": {"query_seq_lengths": x["lengths"], "key_value_seq_lengths": x["lengths"]},
            "segments": {"segment_ids": x["ids"]},
            "mask": {"mask": x["mask"]},
            "bias": {"bias": x["bias"]},
            "float32 bias": {"bias": x["float32 bias"]},
            "cap": {"soft_cap": 30.0},
            "sinks": {"sinks": x["per_head"]},
            "scale": {"scale": x["scale"]},
            "dropout": {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
            "alibi": {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i)},
            "blocks of 64": {"block_mask": x["mask"][::64, ::64], "block_size": 64},
            "blocks of 128": {"block_mask": x["mask"][::128, ::128]},
            "documents": {"mask_mod": lambda b, h, i, j: (x["ids"][b, i] == x["ids"][b, j]) | (j < 4)},
        }
        chosen = {name: value for option in options for name, value in every[option].items()}
        out = jaxattn.dot_product_attention(query, key, value, implementation=implementation, **chosen)
        return out.astype(jnp.float32).sum()

    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    rest = {name: x for name, x in arrays.items() if name not in floats}
    sizes = [(8, head_dims[0]), (1, head_dims[0]), (1, head_dims[1])]
    operands = [shaped(batch, length, *size, dtype=dtype) for size in sizes]
    return jax.grad(loss, (0, 1, 2, 3)), (*operands, floats, rest)


HOPPER = [
    ((64, 64), "bfloat16", ()),
    ((64, 64), "float16", ("causal",)),
    ((128, 128), "bfloat16", ("causal",)),
    ((128, 128), "float16", ()),
    ((256, 256), "bfloat16", ("causal",)),
    ((192, 128), "bfloat16", ("causal",)),
    ((8, 72), "float16", ("window",)),
    ((128, 128), "bfloat16", ("causal", "segments")),
    ((128, 128), "bfloat16", ("documents",)),
    ((128, 128), "bfloat16", ("causal", "alibi")),
    ((128, 128), "bfloat16", ("causal", "cap")),
    ((128, 128), "bfloat16", ("bias",)),
    ((128, 128), "float16", ("float32 bias", "lengths", "scale")),
    ((128, 128), "bfloat16", ("causal", "dropout")),
    ((64, 64), "bfloat16", ("window", "sinks", "lengths", "segments")),
    ((32, 32), "bfloat16", ("bias", "mask")),
    ((64, 64), "bfloat16", ("mask",)),
    ((128, 128), "float16", ("causal", "mask")),
    ((256, 256), "bfloat16", ("window", "cap")),
    ((256, 256), "bfloat16", ("bias", "segments")),
]


@pytest.mark.parametrize(("head_dims", "dtype", "options"), HOPPER, ids=str)
def test_hopper(head_dims, dtype, options):
    assert_compiles_cleanly(*training("cuda", head_dims, dtype, options), "sm_90")


@pytest.mark.parametrize(
    ("head_dim", "options"),
    [
        (128, ("blocks of 64",)),
        (128, ("blocks of 128", "causal")),
        (64, ("blocks of 128",)),
        (128, ("documents", "cap")),
        (64, ("blocks of 64", "dropout")),
    ],
    ids=str,
)
def test_both_backward_passes_of_a_scattered_mask(head_dim, options):
    assert_compiles_cleanly(*training("cuda", (head_dim, head_dim), options=options, length=8192), "sm_90")


PORTABLE_TARGETS = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("target", "dtype"),
    list(zip(PORTABLE_TARGETS, ["bfloat16", "float32", "float16", "float64", "bfloat16", "float16"], strict=True)),
)
def test_attention_with_weights(target, dtype):
    def loss(*args):
        out, weights = jaxattn.attention_with_weights(*args, is_causal=True, implementation="cuda")
        return out.sum() + (weights**2).sum()

    with jax.enable_x64(dtype == "float64"):
        args = [shaped(2, 300, heads, 64, dtype=dtype) for heads in (4, 2, 2)] + [shaped(4, 300, 300, dtype=dtype)]
        assert_compiles_cleanly(jax.grad(loss, (0, 1, 2, 3)), args, target)


@pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_new_length_or_batch_compiles_no_new_kernel(implementation, head_dim):
    def kernels(**sizes):
        return set(kernels_of(*training(implementation, (head_dim, head_dim), **sizes), "sm_90"))

    few_tiles = kernels(batch=1, length=1024)
    # Above head dim 128, Hopper's backward pass has a second schedule, for a dS that is too large to store.
    recomputing = kernels(batch=1, length=65536) if (implementation, head_dim) == ("cuda", 256) else set()
    assert kernels(batch=64, length=8192) <= few_tiles | recomputing
    assert kernels(batch=64, length=1024) <= few_tiles
    assert kernels(batch=3, length=77) <= few_tiles


def test_a_spill_is_noticed():
    (kernel, *_) = kernels_of(*training("cuda", (256, 256)), "sm_90")
    greedy = kernel.prelude.replace("CONSUMER_REGISTERS = 240", "CONSUMER_REGISTERS = 168")
    assert greedy != kernel.prelude
    assert complaints(type(kernel)(kernel.source, kernel.name, greedy, kernel.epilogue), "sm_90")
