"""Checks and traces `score_mod` and `mask_mod`."""

import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._mods import tracing
from jaxattn._ops.arguments import BadType, describe
from jaxattn._ops.operands import Operands
from jaxattn._problems import Modifier, accumulator_dtype

_INDICES = ("batch", "head", "q_pos", "kv_pos")
# For each error that JAX raises, the message says what the function did with a traced value and what to write instead.
_MISUSES: dict[type[Exception], str] = {
    jax.errors.TracerArrayConversionError: (
        "gives a traced value to NumPy{where}. Index a table as jnp.asarray(table)[i], and call the functions of "
        "jax.numpy."
    ),
    jax.errors.TracerBoolConversionError: (
        "needs a Python bool of a traced value{where}. Write &, | and ~ for and, or and not; (a < b) & (b < c) for "
        "a < b < c; jnp.where for if; and jnp.minimum and jnp.maximum for min and max."
    ),
    jax.errors.TracerIntegerConversionError: (
        "needs a Python int of a traced value{where}. Index a list as jnp.asarray(items)[i], and loop over a fixed "
        "range."
    ),
    jax.errors.ConcretizationTypeError: (
        "needs a Python number of a traced value{where}. Write x.astype(int) and x.astype(float) for int(x) and "
        "float(x), and call the functions of jax.numpy, not of math."
    ),
}


def add(operands: Operands, **functions: Any) -> dict[str, Modifier]:
    """Traces the functions that are not None, and adds the arrays that they capture. Add all other operands first."""
    index_dtypes = [np.dtype(np.int32)] * len(_INDICES)
    dtypes = {"score_mod": [accumulator_dtype(operands.dtype), *index_dtypes], "mask_mod": index_dtypes}
    checked = {name: (_checked(name, fn), dtypes[name]) for name, fn in functions.items() if fn is not None}
    if not checked:
        return {}
    modifiers, captured = tracing.trace(checked, beside=operands.arrays)
    for name, x in captured.items():
        # A mask has no derivative, even where its arrays are being differentiated.
        operands.add_shared(name, lax.stop_gradient(x) if name.startswith("mask_mod") else x)
    return modifiers


def _checked(name: str, fn: Any) -> Callable[..., jax.Array]:
    """Checks a modifier's signature, and wraps it to check its result and to explain JAX's tracing errors."""
    scores = name == "score_mod"
    parameters = ("score", *_INDICES) if scores else _INDICES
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
        except tuple(_MISUSES) as error:
            misuse = next(text for kind, text in _MISUSES.items() if isinstance(error, kind))
            raise BadType(f"{name} {misuse.format(where=_place_of(error))}") from None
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


def _place_of(error: Exception) -> str:
    """Names the user's line that raised, for a message that has no traceback into it."""
    libraries = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, np))
    frames = [x for x in traceback.extract_tb(error.__traceback__)[1:] if not x.filename.startswith(libraries)]
    if not frames:
        return ""
    return f" at {frames[-1].filename}:{frames[-1].lineno}" + (f" (`{frames[-1].line}`)" if frames[-1].line else "")
