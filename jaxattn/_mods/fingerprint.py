"""A digest of what a jaxpr computes. Its printed form will not do: that leaves out arrays and derivative rules."""

import enum
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# Their rules are Python functions, made anew in each trace, so they are compared by the derivatives that they give.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_ORDERS_COMPARED = 3
_FULLY_PRINTED = (str, int, float, complex, type(None), enum.Enum, np.dtype, jax.sharding.Sharding)


def fingerprint(jaxpr: core.Jaxpr) -> str:
    """For a jaxpr with one scalar result and no constants."""
    words = latest = list(_jaxpr_words(jaxpr))
    for _ in range(_ORDERS_COMPARED):
        if not any(name in latest for name in _CUSTOM_DERIVATIVES):
            break
        try:
            jaxpr, consts = _gradient(jaxpr)
        except (TypeError, ValueError, NotImplementedError):
            break  # There is no such derivative to tell two functions apart.
        latest = [*_jaxpr_words(jaxpr), *_words(consts)]
        words = words + latest
    return hashlib.sha256(repr(words).encode()).hexdigest()


def _gradient(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[Any]]:
    """The first result's gradients with respect to the float inputs, last input first: the score's comes first."""
    avals: list[Any] = [x.aval for x in (*jaxpr.constvars, *jaxpr.invars)]
    floats = [i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.floating)]
    count = len(jaxpr.constvars)

    def first_result(*args: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(jaxpr, args[:count], *args[count:])[0].sum()

    closed = jax.make_jaxpr(jax.grad(first_result, floats[::-1]))(*avals)
    return closed.jaxpr, list(closed.consts)


def _jaxpr_words(jaxpr: core.Jaxpr) -> Iterator[str]:
    numbers: dict[core.Var, int] = {}

    def atoms(*xs: Any) -> Iterator[str]:
        yield f"{len(xs)} atoms"
        for x in xs:
            yield repr(x.aval)
            yield from _words(x.val) if isinstance(x, core.Literal) else [f"%{numbers.setdefault(x, len(numbers))}"]

    yield from atoms(*jaxpr.constvars, *jaxpr.invars)
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from atoms(*equation.invars)
        for name, value in sorted(equation.params.items()):
            if equation.primitive.name not in _CUSTOM_DERIVATIVES or name == "call_jaxpr":
                yield name
                yield from _words(value)
        yield from atoms(*equation.outvars)
    yield from atoms(*jaxpr.outvars)


def _words(value: Any) -> Iterator[str]:
    yield type(value).__name__
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        yield from _jaxpr_words(value.jaxpr if isinstance(value, core.ClosedJaxpr) else value)
        yield from _words(list(getattr(value, "consts", ())))
    elif isinstance(value, tuple | list):
        yield str(len(value))
        for item in value:
            yield from _words(item)
    elif isinstance(value, _FULLY_PRINTED):
        yield repr(value)
    elif hasattr(value, "__array__") and not isinstance(value, jax.core.Tracer):
        host = np.asarray(value)
        yield f"{host.dtype}{host.shape}{hashlib.sha256(host.tobytes()).hexdigest()}"
    else:
        # The jaxpr keeps the object alive, so no other can have its address while the two might be compared.
        yield f"at {id(value)}"
