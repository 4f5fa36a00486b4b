"""Decides which probabilities dropout keeps, by hashing the seed, batch index, head, query position and key position.

The first three are mixed into two words, once for each head. One seeds a random odd factor for each query, and the
other one for each key. A probability is kept if the product of its two factors, modulo 2^32, reaches a threshold. That
is multiply-shift hashing: one multiplication for each probability, whether a kernel's rows are queries or keys.
kernels_cuda/attention/dropout.cuh gives the same bits.
"""

import jax
import numpy as np

# The multipliers of Chris Wellons's "lowbias32" hash, and 2^32 over the golden ratio.
_FIRST, _SECOND, _STRIDE = np.uint32(0x7FEB352D), np.uint32(0x846CA68B), np.uint32(0x9E3779B9)


def keeps(seed: jax.Array, rate: float, row: list[jax.Array], kv_pos: jax.Array) -> jax.Array:
    """True where dropout keeps a probability. All the arrays broadcast against each other.

    `seed` is `[..., 2]`. `row` holds the batch index and head, unless they share one mask, and then the query position.
    """
    start, salt = seed[..., 0], seed[..., 1]
    *head, q_pos = row
    for counter in head:
        start = _mix(start + counter.astype(np.uint32) * _STRIDE, salt)
        salt = _mix(salt + _STRIDE, start)
    return _factor(start, q_pos) * _factor(salt, kv_pos) >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def _mix(x: jax.Array, salt: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15) ^ salt) * _SECOND
    return x ^ (x >> 16)


def _factor(seed: jax.Array, position: jax.Array) -> jax.Array:
    """Squares a term of a Weyl sequence in 64 bits, and XORs the square's halves."""
    x = seed + position.astype(np.uint32) * _STRIDE
    high, low = x >> 16, x & 0xFFFF
    upper_half = high * high + ((high * low + (low * low >> 17)) >> 15)
    return (upper_half ^ (x * x)) | 1
