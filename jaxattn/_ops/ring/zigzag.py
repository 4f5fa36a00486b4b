"""`zigzag` and `unzigzag`."""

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
    chunks = np.arange(length).reshape(2 * shards, length // (2 * shards))
    order = np.stack([chunks[:shards], chunks[: shards - 1 : -1]], axis=1).ravel()
    order = order if op == "zigzag" else np.argsort(order)
    if isinstance(x, np.ndarray):
        return np.take(x, order, position)

    def take(x: jax.Array) -> jax.Array:
        return jnp.take(x, order, position, mode="clip", unique_indices=True)

    sharding = jax.typeof(x).sharding
    return jax.sharding.auto_axes(take, out_sharding=sharding)(x) if any(sharding.spec) else take(x)
