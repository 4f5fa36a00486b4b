"""Decides which probabilities dropout keeps, by hashing the seed, batch index, head, query position and key position.

The first three are mixed into two words, once for each head. The query's position is mixed into one of those words,
once for each row. Each probability then costs two multiplications, two shifts and a few additions and XORs in uint32,
in any order of traversal. kernels_cuda/attention/dropout.cuh gives the same bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The multipliers of Chris Wellons's "lowbias32" hash, and 2^32 over the golden ratio.
_FIRST, _SECOND, _STRIDE = np.uint32(0x7FEB352D), np.uint32(0x846CA68B), np.uint32(0x9E3779B9)


def keeps(seed: jax.Array, rate: float, row: list[jax.Array], kv_pos: jax.Array) -> jax.Array:
    """True where dropout keeps a probability. All the arrays broadcast against each other.

    `seed` is `[..., 2]`. `row` holds the batch index and head, unless they share one mask, and then the query position.
    """
    start, salt = seed[..., 0], seed[..., 1]
    *head, q_pos = (counter.astype(np.uint32) for counter in row)
    for counter in head:
        start = _mix(start + counter * _STRIDE, salt)
        salt = _mix(salt + _STRIDE, start)
    start = _mix(start + q_pos * _STRIDE, salt)
    # The hash's last shift is left out: it changes only low bits, which hardly ever decide the comparison.
    bits = _multiply_twice(start + kv_pos.astype(np.uint32) * _STRIDE, salt)
    return bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def _multiply_twice(x: Any, salt: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * _FIRST
    return jnp.asarray((x ^ (x >> 15) ^ salt) * _SECOND)


def _mix(x: jax.Array, salt: jax.Array) -> jax.Array:
    x = _multiply_twice(x, salt)
    return x ^ (x >> 16)
