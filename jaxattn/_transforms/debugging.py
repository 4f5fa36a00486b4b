"""Makes JAX's debugging flags judge an op by its arguments and results, and not by the steps between them.

`debug_nans` and `debug_infs` check the outputs of every program that JAX runs, residuals included. In a valid call,
`lse` is minus infinity for a query that sees no key, a bias may be too, and padding may hold anything.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._problems import Arrays

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MAY_BE_INFINITE = ("lse", "lse_lo", "max_logit", "bias", "sinks")
_suspended_debug_infs = contextvars.ContextVar("suspended_debug_infs", default=False)


def _flags() -> tuple[bool, bool]:
    return jax.config.jax_debug_nans, jax.config.jax_debug_infs  # type: ignore[attr-defined]


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Suspends `debug_nans` and `debug_infs`."""
    token = _suspended_debug_infs.set(_flags()[1] or _suspended_debug_infs.get())
    try:
        with jax.debug_nans(False), jax.debug_infs(False):
            yield
    finally:
        _suspended_debug_infs.reset(token)


def check(op: str, results: Arrays) -> None:
    """Raises `FloatingPointError` for a value that a flag forbids. An `lse` may be infinite."""
    nans, infs = _flags()
    for name, x in results.items() if nans or infs else ():
        try:
            with jax.debug_infs(infs and name not in _MAY_BE_INFINITE):
                jnp.copy(x)  # JAX checks the copy, even where `x` is a tracer of `grad` or `vmap`.
        except FloatingPointError as error:
            kind = "nan" if "(nan)" in str(error) else "inf"
            raise FloatingPointError(f"invalid value ({kind}) encountered in {op}, in {name}") from None


def checked_op(op: str, *names: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorates a public function so that the flags check only its results.

    The function returns the first of `names`, or a tuple of them all. Its signature is kept.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            guards_transfers = jax.config.jax_transfer_guard_device_to_device not in (None, "allow")  # type: ignore[attr-defined]
            if not (any(_flags()) or guards_transfers):
                return function(*args, **kwargs)
            with unchecked(), _own_transfers_allowed((args, kwargs)):
                results = function(*args, **kwargs)
            check(op, dict(zip(names, jax.tree.leaves(results), strict=False)))
            return results

        return checked

    return decorate


def _own_transfers_allowed(arguments: Any) -> contextlib.AbstractContextManager[Any]:
    """Lets the small operands that an op makes, such as head indices, move from the default device to the caller's.

    The guard stays on if the caller's arrays lie on different devices, since one of those would then move.
    """
    arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
    if len({frozenset(x.sharding.device_set) for x in arrays}) > 1:
        return contextlib.nullcontext()
    return jax.transfer_guard_device_to_device("allow")


def needs_finite_residuals() -> bool:
    """Whether `debug_infs` may check the residuals of a call that is being traced.

    That happens in `grad(jit(f))`, although `jit` itself ignores the flag.
    """
    return (_flags()[1] or _suspended_debug_infs.get()) and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def split_infinities(arrays: Arrays) -> dict[str, Any]:
    """Replaces each array that may be infinite by a pair: its finite values, and the signs of the others."""

    def split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        signs = jnp.isposinf(x).astype(np.int8) - jnp.isneginf(x).astype(np.int8)
        return jnp.where(signs == 0, x, 0), signs

    return {name: split(x) if name in _MAY_BE_INFINITE else x for name, x in arrays.items()}


def join_infinities(arrays: dict[str, Any]) -> Arrays:
    """The inverse of `split_infinities`."""

    def join(finite: jax.Array, signs: jax.Array) -> jax.Array:
        return jnp.where(signs == 0, finite, jnp.where(signs > 0, np.inf, -np.inf).astype(finite.dtype))

    return {name: join(*x) if isinstance(x, tuple) else x for name, x in arrays.items()}
