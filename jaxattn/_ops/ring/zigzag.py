"""`zigzag` and `unzigzag`: the token order that balances causal ring attention."""

import functools
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn._ops import arguments
from jaxattn._ops.arguments import BadType, BadValue, describe


@overload
def zigzag(x: jax.Array, shards: int, axis: int) -> jax.Array: ...
@overload
def zigzag(x: np.ndarray, shards: int, axis: int) -> np.ndarray: ...
@overload
def zigzag(x: ArrayLike, shards: int, axis: int) -> jax.Array | np.ndarray: ...
def zigzag(x: ArrayLike, shards: int, axis: int) -> jax.Array | np.ndarray:
    """Reorders a sequence into the zigzag layout, which balances the load of causal ring attention.

    The sequence is cut into `2 * shards` chunks, and shard `i` gets chunks `i` and `2 * shards - 1 - i`: one early and
      one late. Reorder tokens, positions and targets once, before the model, since only attention depends on their
      order. Then pass `layout="zigzag"` to `ring_attention`.

    Args:
      x: Any array. A NumPy array stays on the host.
      shards: The number of devices in the ring.
      axis: The sequence axis. Its length must be a multiple of `2 * shards`.

    Returns:
      The reordered array, of the same shape and dtype. It is a NumPy array if `x` is one.

    Raises:
      ValueError: If `shards` is below 1, `axis` is out of range, or its length is not a multiple of `2 * shards`.
      TypeError: If `x` is not an array of numbers, or `shards` or `axis` is not a static int.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> jaxattn.zigzag(jnp.arange(8), 2, axis=0).tolist()
      [0, 1, 6, 7, 2, 3, 4, 5]
    """
    return _reorder("zigzag", x, shards, axis)


@overload
def unzigzag(x: jax.Array, shards: int, axis: int) -> jax.Array: ...
@overload
def unzigzag(x: np.ndarray, shards: int, axis: int) -> np.ndarray: ...
@overload
def unzigzag(x: ArrayLike, shards: int, axis: int) -> jax.Array | np.ndarray: ...
def unzigzag(x: ArrayLike, shards: int, axis: int) -> jax.Array | np.ndarray:
    """Restores a sequence from ring attention's zigzag layout to its natural order: the inverse of `zigzag`.

    Args:
      x: Any array in the zigzag layout. A NumPy array stays on the host.
      shards: The number of devices in the ring, as given to `zigzag`.
      axis: The sequence axis. Its length must be a multiple of `2 * shards`.

    Returns:
      The reordered array, of the same shape and dtype. It is a NumPy array if `x` is one.

    Raises:
      ValueError: If `shards` is below 1, `axis` is out of range, or its length is not a multiple of `2 * shards`.
      TypeError: If `x` is not an array of numbers, or `shards` or `axis` is not a static int.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> jaxattn.unzigzag(jnp.array([0, 1, 6, 7, 2, 3, 4, 5]), 2, axis=0).tolist()
      [0, 1, 2, 3, 4, 5, 6, 7]
    """
    return _reorder("unzigzag", x, shards, axis)


def _reorder(op: str, given: Any, shards: Any, axis: Any) -> jax.Array | np.ndarray:
    with arguments.errors_from(op):
        x, shards = arguments.array("x", given), arguments.positive_int("shards", shards)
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
    """Returns the token indices of these chunks. The sequence's length may be symbolic if `xp` is `jax.numpy`."""
    size = length // len(chunks)
    return (xp.asarray(chunks)[:, None] * size + xp.arange(size)[None]).ravel()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _take(x: jax.Array, chunks: tuple[int, ...], axis: int) -> jax.Array:
    def take(x: jax.Array) -> jax.Array:
        return jnp.take(x, _order(jnp, chunks, x.shape[axis]), axis, mode="clip", unique_indices=True)

    sharding = jax.typeof(x).sharding
    return jax.sharding.auto_axes(take, out_sharding=sharding)(x) if any(sharding.spec) else take(x)
