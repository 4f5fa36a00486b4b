"""Says which rows of a ragged batch belong to which sequence, whatever `cu_q_lens` holds.

A sequence is skipped if its rows run backward, leave the array, or start before an earlier sequence's end. So no row
has two owners. kernels_cuda/decode/ragged/schedule.cu follows the same rule.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def counts(cu_q_lens: jax.Array, rows: int) -> jax.Array:
    """Returns each sequence's number of rows, `[..., B]`. They start at its entry of `cu_q_lens [..., B + 1]`."""
    first, end, reach = cu_q_lens[..., :-1], cu_q_lens[..., 1:], _reach(cu_q_lens, rows)
    return jnp.where((reach[..., :-1] <= first) & (first < end) & (end <= rows), end - first, 0)


def owners(cu_q_lens: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Returns each row's sequence, and its distance from that sequence's end: 1 for the last row, and 0 for padding."""
    row = jnp.arange(rows, dtype=np.int32)
    # On a GPU this is one fused reduction, where a binary search would be a loop of kernels.
    sequences = (_reach(cu_q_lens, rows)[None, 1:-1] <= row[:, None]).sum(-1, np.int32)
    within, count = row - cu_q_lens[sequences], counts(cu_q_lens, rows)[sequences]
    return sequences, jnp.where((within >= 0) & (within < count), count - within, 0)


def _reach(cu_q_lens: jax.Array, rows: int) -> jax.Array:
    """Entry `b` is the farthest end of the sequences before `b` whose rows run forward within the array."""
    first, end = cu_q_lens[..., :-1], cu_q_lens[..., 1:]
    ends = jnp.where((first >= 0) & (first < end) & (end <= rows), end, 0)
    return lax.cummax(jnp.pad(ends, [(0, 0)] * (ends.ndim - 1) + [(1, 0)]), ends.ndim - 1)
