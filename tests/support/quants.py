"""Random quantised matrices, and the bound on a matmul's error. Nothing here needs the gguf package."""

import functools

import jax.numpy as jnp
import numpy as np

from jaxattn import gguf

# For each type: the weights in a block, its size in bytes, and the offsets of its float16 scales and minimums.
BLOCKS = {
    "Q4_0": (32, 18, [0]),
    "Q4_1": (32, 20, [0, 2]),
    "Q5_0": (32, 22, [0]),
    "Q5_1": (32, 24, [0, 2]),
    "Q8_0": (32, 34, [0]),
    "Q2_K": (256, 84, [80, 82]),
    "Q3_K": (256, 110, [108]),
    "Q4_K": (256, 144, [0, 2]),
    "Q5_K": (256, 176, [0, 2]),
    "Q6_K": (256, 210, [208]),
    "IQ4_NL": (32, 18, [0]),
    "IQ4_XS": (256, 136, [0]),
    "MXFP4": (32, 17, []),
}
QTYPES = list(BLOCKS)
# These tolerances are what float32's own roundings leave, and what operands of 16 significant bits do.
EXACT, SIXTEEN_BITS = 4e-6, 5e-5


def random_bytes(qtype, shape, seed=0, deviation=1.0):
    """Blocks of random bits. Their scales give weights near `deviation`, or if that is None are any finite numbers."""
    weights, size, offsets = BLOCKS[qtype]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // weights, size), dtype=np.uint8)
    for offset in offsets:
        numbers = blocks[..., offset : offset + 2].view(np.float16)
        if deviation is None:
            numbers[~np.isfinite(numbers)] = -0.0
        else:
            numbers[...] = rng.normal(0, deviation / weights, numbers.shape)
    if qtype == "MXFP4":  # Its first byte is the scale's exponent.
        lowest, count = (0, 253) if deviation is None else (122 + round(np.log2(deviation)), 4)
        blocks[..., 0] = lowest + blocks[..., 0] % count
    return blocks.reshape(*shape[:-1], shape[-1] // weights * size)


@functools.cache
def random_matrix(qtype, *shape):
    """The matrix, and its weights in float64. tests/ops/gguf/test_matrix.py checks `dequantize` itself."""
    w = gguf.QuantizedMatrix.from_bytes(random_bytes(qtype, shape), qtype)
    return w, np.asarray(gguf.dequantize(w), np.float64)


def some_matrix(qtype):
    """A matrix whose numbers of rows and columns are multiples of no tile size."""
    return random_matrix(qtype, 65, 576 if BLOCKS[qtype][0] == 32 else 768)


def random_rows(shape, dtype="bfloat16", seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def assert_product(found, x, weights, *, tolerance=None):
    """Checks that `found` is `x @ weights.T`, within a fraction of the sum's typical size plus one rounding."""
    assert found.dtype == x.dtype
    assert found.shape == (*x.shape[:-1], len(weights))
    rounding = float(jnp.finfo(x.dtype).eps)
    x = np.asarray(x, np.float64)
    exact, size = x @ weights.T, np.sqrt(x**2 @ weights.T**2)
    # XLA's matmul takes weights that are rounded to bfloat16 or TF32.
    tolerance = tolerance or 4 * max(rounding, 2**-10)
    excess = np.abs(np.asarray(found, np.float64) - exact) - (tolerance * size + rounding / 2 * np.abs(exact))
    assert (excess <= 0).all(), f"{np.count_nonzero(~(excess <= 0))} of {excess.size} are off, by up to {excess.max()}"


def assert_routed_product(found, x, weights, experts, **options):
    """Checks each row of `found` against the matrix that `experts` names, and for zeros if it names none."""
    assert found.shape == (*experts.shape, weights.shape[1])
    found, x = np.asarray(found), np.broadcast_to(x, (*experts.shape, x.shape[-1]))
    assert not found[(experts < 0) | (experts >= len(weights))].any()
    for expert in np.intersect1d(experts, np.arange(len(weights))):
        assert_product(found[experts == expert], x[experts == expert], weights[expert], **options)
