"""Elementwise primitives on scalars. The functions that they call are in kernels_cuda/common/scalar.cuh."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxattn._mods.emit_scalars import (
    BOOL,
    FLOAT32,
    Scalar,
    Unsupported,
    c_type,
    constant,
    is_float,
    is_half,
    operation,
    rounded,
)

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ON_ANY_NUMBER = {"max": "scalar::max({0}, {1})", "min": "scalar::min({0}, {1})", "sign": "scalar::sign({0})"}
_ON_INTEGERS = {
    **_ON_ANY_NUMBER,
    "add": "scalar::add({0}, {1})",
    "sub": "scalar::subtract({0}, {1})",
    "mul": "scalar::multiply({0}, {1})",
    "div": "scalar::quotient({0}, {1})",
    "rem": "scalar::remainder({0}, {1})",
    "neg": "scalar::negate({0})",
    "abs": "scalar::abs({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shift_left": "scalar::shift_left({0}, {1})",
    "shift_right_logical": "scalar::shift_right_logical({0}, {1})",
    "shift_right_arithmetic": "scalar::shift_right_arithmetic({0}, {1})",
    "population_count": "scalar::population_count({0})",
    "clz": "scalar::leading_zeros({0})",
    "lt_to": "{0} < {1}",
    "le_to": "{0} <= {1}",
}
_ON_BOOLS = {**_ON_INTEGERS, "not": "!{0}", "add": "{0} | {1}", "mul": "{0} & {1}"}
_EXACT_ON_FLOATS = {
    **_ON_ANY_NUMBER,
    "neg": "-{0}",
    "abs": "magnitude({0})",
    "floor": "whole_below({0})",
    "ceil": "scalar::ceil({0})",
    "is_finite": "scalar::is_finite({0})",
}
_ROUNDED_ON_FLOATS = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "scalar::divide({0}, {1})",
    # The rest take and return float, in float64 too.
    "exp": "scalar::exp({0})",
    "exp2": "fast_exp2({0})",
    "expm1": "scalar::expm1({0})",
    "log": "scalar::log({0})",
    "log2": "scalar::log2({0})",
    "log1p": "scalar::log1p({0})",
    "logistic": "scalar::logistic({0})",
    "tanh": "precise_tanh({0})",
    "pow": "scalar::pow({0}, {1})",
    "sqrt": "scalar::sqrt({0})",
    "rsqrt": "fast_rsqrt({0})",
    "erf": "scalar::erf({0})",
    "sin": "scalar::sin({0})",
    "cos": "scalar::cos({0})",
}


def apply(name: str, *xs: Scalar) -> Scalar:
    """A primitive without parameters, on operands of one dtype."""
    dtype, last = xs[0].dtype, xs[-1]
    if name in _COMPARISONS:
        if all(x.value is not None for x in xs):
            return constant(getattr(operator, name)(*(x.value for x in xs)), BOOL)
        return operation(BOOL, f"{{0}} {_COMPARISONS[name]} {{1}}", *xs, meaning=(name,))
    result = BOOL if name in ("is_finite", "lt_to", "le_to") else dtype
    if not is_float(dtype):
        if name in ("div", "rem") and last.value not in (None, 0, -1):
            return operation(dtype, "{0} / {1}" if name == "div" else "{0} % {1}", *xs, meaning=(name,))
        if template := (_ON_BOOLS if dtype == BOOL else _ON_INTEGERS).get(name):
            return operation(result, template, *xs, meaning=(name,))
    elif name == "div" and last.value is not None and 2.0**-126 <= abs(last.value) <= 2.0**126:
        return rounded(dtype, "{0} * {1}", xs[0], constant(1 / last.value, FLOAT32 if is_half(dtype) else dtype))
    elif name in _EXACT_ON_FLOATS:
        return operation(result, _EXACT_ON_FLOATS[name], *xs)
    elif name in _ROUNDED_ON_FLOATS:
        return rounded(dtype, _ROUNDED_ON_FLOATS[name], *xs)
    raise Unsupported(f"the primitive {name} on {dtype.name}")


def select(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    if condition.value is not None:
        return if_true if condition.value else if_false
    return operation(if_true.dtype, "scalar::select({0}, {1}, {2})", condition, if_true, if_false, meaning=("select",))


def choose(which: Scalar, cases: Sequence[Scalar]) -> Scalar:
    """`cases[which]`, or the nearest end."""
    if which.dtype == BOOL:
        return select(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = select(apply("ge", which, constant(number, which.dtype)), case, result)
    return result


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return apply("ne", x, constant(0, x.dtype))
    if is_float(x.dtype) and not is_float(dtype):
        return operation(dtype, f"scalar::to_integer<{c_type(dtype)}>({{0}})", x)
    if x.value is not None:
        return constant(x.value, dtype)
    cast = f"static_cast<{c_type(dtype)}>({{0}})"
    return rounded(dtype, cast, x) if is_float(dtype) else operation(dtype, cast, x, meaning=("convert",))


def _bitcast(x: Scalar, dtype: np.dtype) -> Scalar:
    if x.dtype.itemsize == dtype.itemsize:
        if x.dtype == dtype or not (is_float(x.dtype) or is_float(dtype)):
            return convert(x, dtype)
        if FLOAT32 in (x.dtype, dtype):
            return operation(dtype, "float_of({0})" if dtype == FLOAT32 else "bits_of({0})", x)
    raise Unsupported(f"the primitive bitcast_convert_type from {x.dtype.name} to {dtype.name}")


def _integer_pow(x: Scalar, exponent: int) -> Scalar:
    if exponent < 0:
        return apply("div", constant(1, x.dtype), _integer_pow(x, -exponent))
    if exponent < 2:
        return x if exponent else constant(1, x.dtype)
    half = _integer_pow(apply("mul", x, x), exponent // 2)
    return apply("mul", x, half) if exponent % 2 else half


def _one_minus_square(x: Scalar) -> Scalar:
    one = constant(1, x.dtype)
    return apply("mul", apply("add", one, x), apply("sub", one, x))


def _round(x: Scalar, method: lax.RoundingMethod) -> Scalar:
    away = method == lax.RoundingMethod.AWAY_FROM_ZERO
    return operation(x.dtype, "scalar::round_away({0})" if away else "whole_nearest({0})", x)


# Each takes the operands, the result's dtype and the primitive's parameters.
_SPECIAL: dict[str, Callable[[Sequence[Scalar], np.dtype, Mapping[str, Any]], Scalar]] = {
    "bitcast_convert_type": lambda xs, dtype, _: _bitcast(xs[0], dtype),
    "clamp": lambda xs, *_: apply("min", apply("max", xs[1], xs[0]), xs[2]),
    "convert_element_type": lambda xs, dtype, _: convert(xs[0], dtype),
    "integer_pow": lambda xs, _, params: _integer_pow(xs[0], params["y"]),
    "mul": lambda xs, dtype, _: apply("mul", *(convert(x, dtype) for x in xs)),
    "one_minus_square": lambda xs, *_: _one_minus_square(xs[0]),
    "pow": lambda xs, dtype, _: apply("pow", *(convert(x, dtype) for x in xs)),
    "round": lambda xs, _, params: _round(xs[0], params["rounding_method"]),
    "select_n": lambda xs, *_: choose(xs[0], xs[1:]),
    "square": lambda xs, *_: _integer_pow(xs[0], 2),
}

PRIMITIVES = frozenset({*_COMPARISONS, *_ON_INTEGERS, *_EXACT_ON_FLOATS, *_ROUNDED_ON_FLOATS, *_SPECIAL})


def evaluate(name: str, xs: Sequence[Scalar], dtype: np.dtype, params: Mapping[str, Any]) -> Scalar:
    """One of `PRIMITIVES`, with a result of the given dtype."""
    return _SPECIAL[name](xs, dtype, params) if name in _SPECIAL else apply(name, *xs)
