"""Checks of single arguments, shared by the public functions."""

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._problems import IMPLEMENTATIONS, Implementation

Array = jax.Array | np.ndarray
Shape = tuple[int, ...]

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")

# For each dot algorithm, the lowest precision that is at least as exact on a GPU and on a TPU. Others get DEFAULT.
_ALGORITHMS = {
    "F16_F16_F32": lax.Precision.HIGH,
    "TF32_TF32_F32": lax.Precision.HIGH,
    "BF16_BF16_F32_X3": lax.Precision.HIGHEST,
    "BF16_BF16_F32_X6": lax.Precision.HIGHEST,
    "BF16_BF16_F32_X9": lax.Precision.HIGHEST,
    "TF32_TF32_F32_X3": lax.Precision.HIGHEST,
    "F32_F32_F32": lax.Precision.HIGHEST,
    "F64_F64_F64": lax.Precision.HIGHEST,
}


class BadValue(ValueError):
    """An argument of the right type that cannot be used."""


class BadType(TypeError):
    """An argument of the wrong type or dtype."""


@contextlib.contextmanager
def errors_from(op: str) -> Iterator[None]:
    """Turns a `BadValue` or `BadType` into a plain `ValueError` or `TypeError` that starts with the op's name."""
    try:
        yield
    except (BadValue, BadType) as error:
        plain = ValueError if isinstance(error, BadValue) else TypeError
        raise plain(f"{op}: {error}") from None


def describe(x: Any) -> str:
    """Returns a short phrase for `x` in an error message."""
    if isinstance(x, jax.Array | np.ndarray):
        return f"{'a traced' if isinstance(x, jax.core.Tracer) else 'an'} array {x.dtype}{list(x.shape)}"
    return text if len(text := repr(x)) <= 60 else f"a {type(x).__name__}"


def array(name: str, x: Any) -> Array:
    """Returns `x` as an array. Host values stay on the host, because JAX would narrow 64-bit ones without a check."""
    if isinstance(x, jax.Array):
        return x
    with contextlib.suppress(TypeError, ValueError):
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)) or hasattr(x, "__jax_array__"):
            return jnp.asarray(jax.tree.map(lambda y: jax.device_put(y) if isinstance(y, int | float) else y, x))
        if jnp.issubdtype((host := np.asarray(x)).dtype, jnp.number) or host.dtype == bool:
            return host
    raise BadType(f"{name} must be an array of numbers, but is {describe(x)}.")


def on_device(x: Any, dtype: Any = None) -> jax.Array:
    """Works like `jnp.asarray`, but sends a host value by an explicit transfer, which `jax.transfer_guard` allows."""
    if isinstance(x, np.ndarray | np.generic | int | float):
        return jax.device_put(np.asarray(x, dtype))
    return x if isinstance(x, jax.Array) and dtype is None else jnp.asarray(x, dtype)


def on_host(x: Any) -> Any:
    """Fetches a device array whose value is needed while tracing, by a transfer that `jax.transfer_guard` allows."""
    return jax.device_get(x) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) else x


def floats(name: str, x: Any) -> jax.Array:
    x = array(name, x)
    if x.dtype.name not in FLOAT_DTYPES:
        raise BadType(f"{name} must be float16, bfloat16, float32 or float64, but is {x.dtype}.")
    return on_device(x)


def integers(name: str, x: Any) -> Array:
    x = array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise BadType(f"{name} must have an integer dtype, but is {x.dtype}.")
    return x


def broadcasts(given: Shape, shape: Shape) -> bool:
    """Whether `given` broadcasts to `shape`, once any extra leading axes of size 1 are dropped."""
    padded = shape[::-1] + (1,) * (len(given) - len(shape))
    return all(size in (1, wanted) for size, wanted in zip(given[::-1], padded, strict=False))


def aligned(name: str, x: Array, shape: Shape, axes: str, hint: str = "") -> Array:
    """Gives `x` the rank of `shape`, to which it must broadcast. If it does not, `hint` ends the message."""
    if not broadcasts(x.shape, shape):
        raise BadValue(f"{name} must broadcast to {axes} = {shape}, but has shape {x.shape}.{hint}")
    if (extra := x.ndim - len(shape)) == 0:
        return x
    return x.squeeze(tuple(range(extra))) if extra > 0 else x[(None,) * -extra]


def flag(name: str, x: Any) -> bool:
    if not isinstance(x, jax.core.Tracer | str) and np.ndim(x) == 0 and on_host(x) in (None, False, True):
        return bool(on_host(x))
    raise BadType(f"{name} must be True or False, known while tracing, but is {describe(x)}.")


def static_int(x: Any) -> int | None:
    """The value of an integer that is known while tracing, or None for anything else."""
    try:
        return None if isinstance(x, bool) else operator.index(on_host(x))
    except TypeError:
        return None


def positive_int(name: str, x: Any) -> int:
    if (value := static_int(x)) is None:
        raise BadType(f"{name} must be an int that is known while tracing, but is {describe(x)}.")
    if value < 1:
        raise BadValue(f"{name} must be at least 1, but is {value}.")
    return value


def real_scalar(name: str, x: Any) -> Array:
    if isinstance(x, int) and not isinstance(x, bool):
        x = float(x)
    x = array(name, x)
    if x.size != 1 or not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise BadType(f"{name} must be one real number, but is {describe(x)}.")
    return x


def finite_number(name: str, x: Any) -> float:
    x = real_scalar(name, x)
    if isinstance(x, jax.core.Tracer):
        raise BadType(f"{name} must be a number that is known while tracing, but is {describe(x)}.")
    if not math.isfinite(value := float(on_host(x).item())):
        raise BadValue(f"{name} must be finite, but is {value}.")
    return value


def soft_cap(given: Any) -> float | None:
    if given is None:
        return None
    cap, info = finite_number("soft_cap", given), np.finfo(np.float32)
    if not float(info.tiny) <= cap <= 1 / float(info.tiny):
        raise BadValue(f"soft_cap must be positive and within float32's range, or None, but is {cap}.")
    return cap


def implementation(name: Any) -> Implementation | None:
    if name is None or (isinstance(name, str) and name in IMPLEMENTATIONS):
        return name
    hint = " For jaxattn's own GPU kernels, pass 'cuda'." if isinstance(name, str) and name == "cudnn" else ""
    names = ", ".join(map(repr, IMPLEMENTATIONS))
    raise BadValue(f"implementation must be None or one of {names}, but is {describe(name)}.{hint}")


def precision(given: Any, dtype: np.dtype) -> lax.Precision:
    """Resolves `given` as `jnp.matmul` would at this point. Only float32 has a choice, so other dtypes get DEFAULT."""
    resolved = _precision(jax.config.jax_default_matmul_precision if given is None else given)  # type: ignore[attr-defined]
    return resolved if dtype == np.float32 else lax.Precision.DEFAULT


def _precision(given: Any) -> lax.Precision:
    if isinstance(given, tuple | list) and not isinstance(given, lax.DotAlgorithm) and len(given) == 2:
        return max(map(_precision, given), key=lambda precision: precision.value)
    if isinstance(given, lax.DotAlgorithm):
        narrow = all(jnp.finfo(dtype).bits < 32 for dtype in (given.lhs_precision_type, given.rhs_precision_type))
        return lax.Precision.HIGH if narrow and given.num_primitive_operations == 1 else lax.Precision.HIGHEST
    name = given.name if isinstance(given, lax.DotAlgorithmPreset) else given
    if isinstance(name, str) and name in lax.DotAlgorithmPreset.__members__:
        return _ALGORITHMS.get(name, lax.Precision.DEFAULT)
    if given is None or isinstance(given, str | lax.Precision):
        with contextlib.suppress(ValueError):
            return lax.Precision(given)
    raise BadValue(
        "precision must be None, a lax.Precision, a name such as 'highest', a pair of those or a dot algorithm, "
        f"but is {describe(given)}."
    )
