"""Checks and traces `score_mod` and `mask_mod`."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._mods import tracing
from jaxattn._ops.arguments import BadType, describe
from jaxattn._ops.operands import Operands
from jaxattn._problems import Modifier, accumulator_dtype

_COUNTERS = ("batch", "head", "q_pos", "kv_pos")


def add(operands: Operands, **functions: Any) -> dict[str, Modifier]:
    """Traces the functions that are not None, and adds the arrays that they capture. Add all other operands first."""
    counters = [np.dtype(np.int32)] * len(_COUNTERS)
    dtypes = {"score_mod": [accumulator_dtype(operands.dtype), *counters], "mask_mod": counters}
    checked = {name: (_checked(name, fn), dtypes[name]) for name, fn in functions.items() if fn is not None}
    if not checked:
        return {}
    modifiers, captured = tracing.trace(checked, beside=operands.arrays)
    for name, x in captured.items():
        operands.add_shared(name, x)
    return modifiers


def _checked(name: str, fn: Any) -> Callable[..., jax.Array]:
    scores = name == "score_mod"
    parameters = ("score", *_COUNTERS) if scores else _COUNTERS
    try:
        inspect.signature(fn).bind(*parameters)
    except TypeError:
        given = f"takes {inspect.signature(fn)}" if callable(fn) else f"is {describe(fn)}"
        raise BadType(f"{name} must be a function of ({', '.join(parameters)}), but {given}.") from None
    except ValueError:
        pass  # Some built-in functions have no signature.

    def checked(*scalars: jax.Array) -> jax.Array:
        try:
            result = fn(*scalars)
        except Exception as error:
            if type(error).__name__ == "ShardingTypeError":  # JAX does not export the class.
                error.add_note(f"{name} reads whole arrays. Pass those it captures through jax.reshard(x, P()).")
            raise
        kinds = (jnp.floating, jnp.integer) if scores else (jnp.bool_,)
        is_scalar = isinstance(result, jax.Array | np.ndarray | np.generic | int | float) and np.ndim(result) == 0
        if not is_scalar or not any(jnp.issubdtype(jnp.result_type(result), kind) for kind in kinds):
            wanted = "one real number" if scores else "one bool"
            raise BadType(f"{name} must return {wanted}, but returned {describe(result)}.")
        return jnp.asarray(result, scalars[0].dtype if scores else bool)

    return checked
