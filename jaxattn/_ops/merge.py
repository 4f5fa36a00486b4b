"""`merge_attention`, and the log-sum-exp merge that it shares with ring attention."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxattn._ops import arguments
from jaxattn._ops.arguments import BadType, BadValue, describe
from jaxattn._problems import accumulator_dtype
from jaxattn._transforms import debugging


@debugging.checked_op("merge_attention", "out", "lse")
def merge_attention(
    outs: ArrayLike | Sequence[ArrayLike], lses: ArrayLike | Sequence[ArrayLike], *, axis: int = 0
) -> tuple[jax.Array, jax.Array]:
    """Merges partial attention results by their log-sum-exp, as in split-KV, cascade and ring attention.

    Each part is the `(out, lse)` of the same queries over a disjoint set of keys. The result, and its gradients, are
    those of attending to all the keys at once.

    - Where a part's `lse` is `-inf`, its output is not read.
    - Give `sinks` to one part only. A part whose `lse` is `inf`, as with an infinite sink, takes all the weight.
    - An `lse` near `finfo.min` has lost its count of keys to rounding, so such parts are weighted equally.

    Args:
      outs: The parts' outputs, each `[..., T, H, Dv]`: a list or tuple of them, or one array stacked along `axis`.
      lses: The parts' log-sum-exps, each `[..., T, H]`: a list or tuple of them, or one array stacked along `axis`.
      axis: The axis along which the parts are stacked in both arrays. A negative one counts from the end of `outs`.

    Returns:
      The pair `(out, lse)`. `out` is `[..., T, H, Dv]` in the dtype of `outs`, and `lse` is `[..., T, H]` in float32
        (float64 for float64).

    Raises:
      ValueError: If the parts differ in shape or dtype, `lses` does not match `outs`, or `axis` is out of range.
      TypeError: If an array is not floating point, or `axis` is not an int.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> query, kv = jnp.ones((4, 2, 8)), jnp.ones((6, 2, 8))
      >>> parts = [jaxattn.dot_product_attention(query, x, x, return_residual=True) for x in (kv[:3], kv[3:])]
      >>> out, lse = jaxattn.merge_attention(*zip(*parts))
      >>> out.shape, lse.shape
      ((4, 2, 8), (4, 2))
    """
    with arguments.errors_from("merge_attention"):
        if (number := arguments.static_int(axis)) is None:
            raise BadType(f"axis must be an int, but is {describe(axis)}.")
        outs, lses = _parts("outs", outs), _parts("lses", lses)
        rank = outs[0].ndim + 1 if isinstance(outs, list) else outs.ndim
        if not -rank <= number < rank or number % rank == rank - 1:
            raise BadValue(f"axis must be an axis of the stacked outs other than the last of {rank}, but is {axis}.")
        axis = number % rank
        out, lse = (jnp.stack(x, min(axis, x[0].ndim)) if isinstance(x, list) else x for x in (outs, lses))
        if lse.shape != out.shape[:-1]:
            raise BadValue(
                f"stacked, lses must have the shape of outs without its last axis, {out.shape[:-1]}, "
                f"but has {lse.shape}. A part's out is [..., T, H, Dv], and its lse [..., T, H]."
            )
    return _merge(out, lse, axis)


def _parts(name: str, given: Any) -> Any:
    """Returns one stacked array, or a list of arrays that can be stacked."""
    if not isinstance(given, list | tuple):
        return arguments.floats(name, given)
    parts = [arguments.floats(name, x) for x in given]
    if len(kinds := dict.fromkeys(f"{x.dtype}{list(x.shape)}" for x in parts)) != 1:
        raise BadValue(f"{name} must hold arrays of one shape and dtype, but holds {', '.join(kinds) or 'none'}.")
    return parts


@functools.partial(jax.jit, static_argnums=2)
def _merge(outs: jax.Array, lses: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    outs_wide = outs.astype(accumulator_dtype(outs.dtype))
    weights, lse, _ = merge_weights(lses.astype(outs_wide.dtype), 0.0, axis)
    out = (weights[..., None] * jnp.where(jnp.isneginf(lses)[..., None], 0, outs_wide)).sum(axis)
    return out.astype(outs.dtype), lse


def merge_weights(lses: jax.Array, lses_lo: Any, axis: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the weight of each part along `axis`, and the merged `lse` and `lse_lo`, which `Attention` describes."""
    max_lse = lax.stop_gradient(lses).max(axis, keepdims=True, initial=-jnp.inf)
    empty = jnp.isneginf(lses)
    # An infinite sink gives an infinite lse, and subtracting that from itself would give NaN.
    shares = jnp.where(empty, 0, jnp.exp(jnp.where(jnp.isinf(lses), 0, lses - max_lse) + lses_lo))
    # Dividing by the sum, rather than subtracting the merged lse, keeps the shares right when a bias is very large.
    total, max_lse = jnp.where(empty.all(axis), 1, shares.sum(axis)), max_lse.squeeze(axis)
    lse = max_lse + jnp.log(total)
    lse_lo = lax.stop_gradient(jnp.where(jnp.isinf(lse), 0, (max_lse - lse) + jnp.log(total)))
    return shares / jnp.expand_dims(total, axis), lse, lse_lo
