"""Compiles many kernel variants with Apple's compiler, which needs Xcode but no GPU. Elsewhere clang tries a few."""

import itertools
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.metal import self_test
from jaxattn._backends.metal.runtime import handler, sources
from tests import support
from tests.simulator import metal

METAL_COMPILER = ("xcrun", "-sdk", "macosx", "metal", "-std=metal3.1", "-fno-fast-math")
DTYPES = ("bfloat16", "float16", "float32")
HEAD_DIMS = ((19, 19), (64, 64), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512))
SLOPES = np.ones(4, np.float32)
OPTIONS = {
    "score_mod": lambda s, b, h, p, j: jnp.tanh(s) + jnp.asarray(SLOPES)[h] * ((j - p) // (p + 1)),
    "mask_mod": lambda b, h, p, j: (p + j) % 3 != 0,
    "mask": np.ones((64, 64), bool),
    "query_seq_lengths": np.array([3, 64]),
    "segment_ids": np.zeros((2, 64), np.int32),
    "soft_cap": 30.0,
    "sinks": SLOPES,
    "dropout_rate": 0.1,
}


def training(variant, dtype, head_dims, has_options):
    def loss(query, key, value, extras):
        options = {**OPTIONS, **extras, "dropout_rng": jax.random.key(0)} if has_options else {}
        return jaxattn.dot_product_attention(query, key, value, **options, implementation=variant).sum()

    key, value = (jax.ShapeDtypeStruct((2, 64, 4, dim), dtype) for dim in head_dims)
    return jax.grad(loss, range(4)), key, key, value, {"bias": jax.ShapeDtypeStruct((64, 64), dtype), "scale": 0.1}


def decoding(dtype, head_dims, cache_dtype, heads):
    def decode(query, key, value, table):
        options = {name: OPTIONS[name] for name in ("score_mod", "soft_cap")} if heads > 1 else {}
        options |= {"key_scale": 0.1, "value_scale": 0.1} if cache_dtype == "int8" else {}
        return jaxattn.decode_attention(query, key, value, page_table=table, **options, implementation="metal")

    pools = (jax.ShapeDtypeStruct((8, 16, 1, dim), cache_dtype or dtype) for dim in head_dims)
    return decode, jax.ShapeDtypeStruct((2, 1, heads, head_dims[0]), dtype), *pools, np.zeros((2, 4), np.int32)


def mla_decoding(dtype):
    shapes = ((2, 1, 16, 512), (2, 1, 16, 64), (2, 64, 512), (2, 64, 64))
    arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return lambda *xs: jaxattn.mla_decode_partials(*xs, scale=0.1, num_splits=2, implementation="metal"), *arrays


VARIANTS = [
    *((training, *x) for x in itertools.product(("metal", "metal_scalar"), DTYPES, HEAD_DIMS, (False, True))),
    *((decoding, *x) for x in itertools.product(DTYPES, HEAD_DIMS, (None, "int8", "float8_e4m3fn"), (1, 16))),
    *((mla_decoding, dtype) for dtype in DTYPES),
]


class Recorder:
    """Takes the place of the compiled handler."""

    metal_handler = metal_device = metal_load = staticmethod(lambda *_: None)


def programs(monkeypatch, fn, *args):
    """The sources that lowering `fn` on a Mac would compile."""
    found, program = [], sources.program
    monkeypatch.setattr(sources, "program", lambda kernel: found.append(program(kernel)) or found[-1])
    monkeypatch.setattr(handler, "_ffi", Recorder)
    monkeypatch.setattr(handler, "is_apple_silicon", lambda: True)
    monkeypatch.setattr(self_test, "fault", lambda *_: None)
    jax.jit(fn).trace(*args).lower(lowering_platforms=("cpu",))
    assert found
    return found


def label(variant):
    return "-".join(getattr(x, "__name__", str(x)) for x in variant)


@pytest.mark.skipif(not (support.has_mac() and shutil.which("xcrun")), reason="needs Xcode")
@pytest.mark.parametrize("variant", VARIANTS, ids=label)
def test_apple_s_compiler(variant, monkeypatch, tmp_path):
    for source in programs(monkeypatch, *variant[0](*variant[1:])):
        (tmp_path / "kernel.metal").write_text(source)
        command = [*METAL_COMPILER, "kernel.metal", "-o", "k.metallib"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("variant", [VARIANTS[27], VARIANTS[-4], VARIANTS[-1]], ids=label)
def test_clang(variant, monkeypatch):
    if reason := metal.obstacle():
        pytest.skip(reason)
    for source in programs(monkeypatch, *variant[0](*variant[1:])):
        assert metal.build.kernel_library(source).exists()
