"""Constant folding: computes elementwise primitives of constants on the host, so that their results are constants."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

T = TypeVar("T")

_FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ON_BOOLS = {
    **_COMPARISONS,
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "not": np.invert,
}
_ARITHMETIC = {
    **_COMPARISONS,
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs, "square": np.square},
    **{"max": np.maximum, "min": np.minimum, "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high)},
}
# None stands for a case in which NumPy and XLA differ.
_ON_INTEGERS = {
    **_ON_BOOLS,
    **_ARITHMETIC,
    "sign": np.sign,
    "div": lambda a, b: (a - np.fmod(a, b)) // b if b else ~b,
    "rem": lambda a, b: np.fmod(a, b) if b else a,
    "shift_left": lambda x, count: x << count if 0 <= count < 8 * x.itemsize else None,
    "shift_right_logical": lambda x, count: x >> count if x >= 0 and 0 <= count < 8 * x.itemsize else None,
    "shift_right_arithmetic": lambda x, count: x >> count if x.dtype.kind == "i" and count >= 0 else None,
}
# These are computed in float64 and then rounded, which gives what kernels_cuda/modifiers/strict.cuh does.
_ON_FLOATS = {
    **_ARITHMETIC,
    **{name: getattr(np, name) for name in ("floor", "ceil", "sqrt", "cbrt", "exp", "exp2", "expm1")},
    **{name: getattr(np, name) for name in ("log", "log2", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{"div": np.divide, "rem": np.fmod, "pow": np.power, "is_finite": np.isfinite, "erf": math.erf, "erfc": math.erfc},
    "sign": lambda x: np.sign(x) if x else x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}

PRIMITIVES = frozenset({*_ON_INTEGERS, *_ON_FLOATS, "convert_element_type", "integer_pow", "round", "select_n"})


def takes(dtype: Any) -> bool:
    """Whether values of a dtype can be constants in a kernel."""
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.name in _FLOAT_DTYPES)


def fold(name: str, xs: Sequence[np.ndarray], dtype: np.dtype, params: Mapping[str, Any]) -> np.ndarray | None:
    """Returns the primitive's result in the given dtype, or None if it must be left to the device."""
    if name not in PRIMITIVES or not all(map(takes, (dtype, *(x.dtype for x in xs)))):
        return None
    with np.errstate(all="ignore"):
        result = _result(name, xs, dtype, params)
        return None if result is None else np.asarray(result).astype(dtype)


def power(x: T, exponent: int, multiply: Callable[[T, T], T]) -> T:
    """Raises `x` to a positive integer power. The products come in the order of JAX's, so that they round alike."""
    result = None
    while True:
        if exponent % 2:
            result = x if result is None else multiply(result, x)
        if not (exponent := exponent // 2):
            assert result is not None
            return result
        x = multiply(x, x)


def _result(name: str, xs: Sequence[np.ndarray], dtype: np.dtype, params: Mapping[str, Any]) -> Any:
    x, is_float = xs[0], jnp.issubdtype(xs[0].dtype, jnp.floating)
    if name == "select_n":
        return xs[1 + min(max(int(x), 0), len(xs) - 2)]
    if name == "convert_element_type":
        if not is_float or dtype.kind not in "iu":
            return x
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.asarray(0 if np.isnan(x) else int(min(max(float(x), low), high)), dtype)
    if name == "integer_pow":
        size = power(x, abs(params["y"]), np.multiply) if params["y"] else 1
        return size if params["y"] >= 0 else 1 / size
    if name == "round":
        size, away = np.abs(np.float64(x)), params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
        return np.copysign(np.floor(size) + (size % 1 >= 0.5) if away else np.rint(size), np.float64(x))
    function = (_ON_FLOATS if is_float else _ON_BOOLS if x.dtype == bool else _ON_INTEGERS).get(name)
    if function is None or (name == "mul" and x.dtype != dtype):
        return None
    return function(*(np.float64(x) if is_float else x for x in xs))
