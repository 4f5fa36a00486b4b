"""Attention's matmuls over only the visible query-key pairs, so that NaN and infinity never cross a hidden pair.

A probability of zero would let them through an ordinary matmul. The three matmuls here are the derivatives of
`sum over the visible (t, s), and over d, of pairs[t, s] * rows[t, d] * keys[s, d]`: each takes two of those arrays and
gives the third. So they are each other's transposes, and the guarantee holds for derivatives of any order.

With `G` key/value heads of `R` query heads each, the arrays are `pairs [..., G, R, T, S]`, `rows [..., G, R, T, D]` and
`keys [..., G, S, D]`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn._backends.xla.matmul_guard import never_a_scalar

_ROLES = ("pairs", "rows", "keys")
_LARGEST_OPERAND = float(jnp.finfo(jnp.bfloat16).max)
"""A float32 above this would become infinite when a GPU or a TPU rounds it for a matmul."""


def matmul(visible: jax.Array | None, precision: lax.Precision, **operands: jax.Array) -> jax.Array:
    """Takes two of `pairs`, `rows` and `keys`, and gives the third.

    `visible` has the rank of `pairs` and broadcasts to it. None means that all pairs are visible. Hidden `pairs` must
    be zero, except in a row that is NaN anyway, as P's are.
    """
    (gives,) = set(_ROLES) - set(operands)
    first, second = (operands[role] for role in _ROLES if role != gives)
    if visible is None:
        return _dense_matmul(first, second, gives, precision)
    return _matmul_p.bind(visible, first, second, gives=gives, precision=precision)


def _dense_matmul(first: jax.Array, second: jax.Array, gives: str, precision: lax.Precision) -> jax.Array:
    last = first.ndim - 1
    shared = tuple(range(last - 2))
    if gives == "keys":
        # The pairs are the right operand. XLA's CPU back end would transpose a left one, at the cost of three matmuls.
        # The guard keeps it from folding the transposition into the matmul, which would swap the operands back.
        summed = (last - 2, last - 1)
        transposed = lax.dot_general(second, first, ((summed, summed), (shared, shared)), precision=precision)
        return never_a_scalar(transposed).mT
    key_axis = last - 1 if gives == "pairs" else last - 2
    return lax.dot_general(first, second, (((last,), (key_axis,)), (shared, shared)), precision=precision)


def _evaluate(
    visible: jax.Array, first: jax.Array, second: jax.Array, *, gives: str, precision: Any, may_branch: bool = False
) -> jax.Array:
    with jax.numpy_rank_promotion("allow"):
        if gives == "pairs":
            return jnp.where(visible, _dense_matmul(first, second, gives, precision), 0)
        # What is not finite enters the matmul as zero, and the results that see its vector are made NaN afterwards. So
        # the pairs do not depend on `second`, and matmuls that take the same pairs share one masked copy.
        is_finite = jnp.isfinite(second)
        if second.dtype == jnp.float32 and precision != lax.Precision.HIGHEST:
            second = jnp.clip(second, -_LARGEST_OPERAND, _LARGEST_OPERAND)
        pairs = jnp.where(visible, first, 0) if gives == "keys" else first
        result = _dense_matmul(pairs, jnp.where(is_finite, second, 0), gives, precision)
        return jnp.where(_reached(visible, ~is_finite.all(-1), gives, may_branch)[..., None], jnp.nan, result)


def _reached(visible: jax.Array, is_marked: jax.Array, gives: str, may_branch: bool) -> jax.Array:
    """Which rows see a marked key, or which keys a marked row."""

    def search() -> jax.Array:
        if gives == "rows":
            return (visible & is_marked[..., None, None, :]).any(-1)
        return (visible & is_marked[..., None]).any((-3, -2))

    if not may_branch:
        return search()
    is_any = is_marked.any()
    return lax.cond(is_any, search, lambda: jnp.broadcast_to(is_any, jax.eval_shape(search).shape))


def _abstract_eval(*avals: Any, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_evaluate, **params))(*avals).out_avals[0]


def _transpose(cotangent: Any, visible: jax.Array, *operands: Any, gives: str, precision: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * 3
    given = dict(zip((role for role in _ROLES if role != gives), operands, strict=True))
    known = {role: x for role, x in given.items() if not ad.is_undefined_primal(x)}
    if gives == "pairs":
        cotangent = jnp.where(visible, cotangent, 0)
    gradient = matmul(visible, precision, **known, **{gives: cotangent})
    return [None, *(None if role in known else gradient for role in given)]


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> tuple[jax.Array, int]:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    leading = (
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    )
    return _matmul_p.bind(*leading, **params), 0


_matmul_p = Primitive("jaxattn_visible_product")
_matmul_p.def_impl(_evaluate)
_matmul_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_matmul_p, mlir.lower_fun(_evaluate, multiple_results=False))
# A branch is free on a CPU. Other devices would stall on it, and can fuse the search instead.
mlir.register_lowering(
    _matmul_p, mlir.lower_fun(functools.partial(_evaluate, may_branch=True), multiple_results=False), platform="cpu"
)
batching.primitive_batchers[_matmul_p] = _batch
ad.defjvp(
    _matmul_p,
    None,
    lambda tangent, visible, _, second, **params: _matmul_p.bind(visible, tangent, second, **params),
    lambda tangent, visible, first, _, **params: _matmul_p.bind(visible, first, tangent, **params),
)
ad.primitive_transposes[_matmul_p] = _transpose
