"""`zigzag` and `unzigzag`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn._ops import arguments, caches
from jaxattn._ops.arguments import BadType, BadValue, describe


def zigzag(x: ArrayLike, shards: int, axis: int) -> Any:
    """Reorders a sequence so that each of `shards` equal parts holds one early and one late chunk of it.

    Of `2 * shards` chunks, part `i` gets chunks `i` and `2 * shards - 1 - i`. Reorder tokens, positions and targets
    once, before the model: nothing but attention depends on their order.

    Args:
      x: Any array. A NumPy array stays one.
      shards: The size of the ring.
      axis: The sequence's axis. Its length must be a multiple of `2 * shards`.

    Example:
      >>> zigzag(jnp.arange(8), 2, axis=0).tolist()
      [0, 1, 6, 7, 2, 3, 4, 5]
    """
    return _reorder("zigzag", x, shards, axis)


def unzigzag(x: ArrayLike, shards: int, axis: int) -> Any:
    """The inverse of `zigzag`, with the same arguments.

    Example:
      >>> unzigzag(jnp.array([0, 1, 6, 7, 2, 3, 4, 5]), 2, axis=0).tolist()
      [0, 1, 2, 3, 4, 5, 6, 7]
    """
    return _reorder("unzigzag", x, shards, axis)


def _reorder(op: str, given: Any, shards: Any, axis: Any) -> Any:
    with arguments.errors_from(op):
        x, shards = arguments.array("x", given), caches.positive_int("shards", shards)
        if (position := arguments.static_int(axis)) is None:
            raise BadType(f"axis must be an int, but is {describe(axis)}.")
        if not -x.ndim <= position < x.ndim:
            raise BadValue(f"axis must be one of the {x.ndim} axes of x, but is {axis}.")
        if (length := x.shape[position]) % (2 * shards):
            raise BadValue(f"axis {axis} of x must be a multiple of 2 * shards = {2 * shards} long, but is {length}.")
    order = np.stack([np.arange(shards), np.arange(2 * shards - 1, shards - 1, -1)], axis=1).ravel()
    chunks = tuple((order if op == "zigzag" else np.argsort(order)).tolist())
    if isinstance(x, np.ndarray):
        return np.take(x, _order(np, chunks, length), position)
    return _take(x, chunks, position)


def _order(xp: Any, chunks: tuple[int, ...], length: int) -> Any:
    """The tokens of these chunks of a sequence, whose length may be symbolic if `xp` is `jax.numpy`."""
    size = length // len(chunks)
    return (xp.asarray(chunks)[:, None] * size + xp.arange(size)[None]).ravel()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _take(x: jax.Array, chunks: tuple[int, ...], axis: int) -> jax.Array:
    def take(x: jax.Array) -> jax.Array:
        return jnp.take(x, _order(jnp, chunks, x.shape[axis]), axis, mode="clip", unique_indices=True)

    sharding = jax.typeof(x).sharding
    return jax.sharding.auto_axes(take, out_sharding=sharding)(x) if any(sharding.spec) else take(x)
