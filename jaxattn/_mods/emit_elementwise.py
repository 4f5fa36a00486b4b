"""Elementwise primitives on scalars. The functions that they call are in scalar.cuh and strict.cuh."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxattn._mods import folding
from jaxattn._mods.emit_scalars import (
    BOOL,
    FLOAT32,
    Scalar,
    Unsupported,
    c_type,
    constant,
    is_float,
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
    "rem": "exact_remainder({0}, {1})",
}
# Each operator has a fast template and a strict one.
_OPERATORS = {
    "add": ("{0} + {1}", "unfused_add({0}, {1})"),
    "add_any": ("{0} + {1}", "unfused_add({0}, {1})"),
    "sub": ("{0} - {1}", "unfused_add({0}, -{1})"),
    "mul": ("{0} * {1}", "unfused_multiply({0}, {1})"),
}
# These are the fast forms. Each function is also in the namespaces `strict` and `float64`, and some are only there.
_FUNCTIONS = {
    **{name: f"scalar::{name}" for name in ("exp", "expm1", "log", "log2", "log1p", "pow", "sqrt")},
    **{name: f"scalar::{name}" for name in ("sin", "cos", "erf", "erfc")},
    **{"exp2": "fast_exp2", "tanh": "precise_tanh", "rsqrt": "fast_rsqrt"},
    **{name: f"strict::{name}" for name in ("cbrt", "tan", "sinh", "cosh")},
}
# These order NaN after all numbers, as sorting does.
_TOTAL_ORDER = {"lt_to": "({0} < {1}) | (({0} == {0}) & ({1} != {1}))", "le_to": "({0} <= {1}) | ({1} != {1})"}


def apply(name: str, *xs: Scalar) -> Scalar:
    """Applies a primitive without parameters to operands of one dtype."""
    dtype, last = xs[0].dtype, xs[-1]
    result = BOOL if name in (*_COMPARISONS, *_TOTAL_ORDER, "is_finite") else dtype
    if known := _folded(name, xs, result, {}):
        return known
    if name in _COMPARISONS:
        return operation(BOOL, f"{{0}} {_COMPARISONS[name]} {{1}}", *xs, meaning=(name,))
    if not is_float(dtype):
        if name in ("div", "rem") and last.value not in (None, 0, -1):
            return operation(dtype, "{0} / {1}" if name == "div" else "{0} % {1}", *xs, meaning=(name,))
        if template := (_ON_BOOLS if dtype == BOOL else _ON_INTEGERS).get(name):
            return operation(result, template, *xs, meaning=(name,))
    elif template := _EXACT_ON_FLOATS.get(name, _TOTAL_ORDER.get(name)):
        return operation(result, template, *xs, meaning=(name,))
    elif name == "pow" and last.value == 0.5:
        return apply("sqrt", xs[0])  # XLA does the same.
    elif templates := _rounding_templates(name, xs):
        return rounded(dtype, templates[0], *xs, meaning=(name,), strict=templates[1])
    raise Unsupported(f"the primitive {name} on {dtype.name}")


def _folded(name: str, xs: Sequence[Scalar], dtype: np.dtype, params: Mapping[str, Any]) -> Scalar | None:
    if any(x.value is None for x in xs):
        return None
    value = folding.fold(name, [np.asarray(x.value, x.dtype) for x in xs], dtype, params)
    return None if value is None else constant(value, dtype)


def _rounding_templates(name: str, xs: Sequence[Scalar]) -> tuple[str, str] | None:
    """Returns the fast and the strict template of an operation on floats."""
    is_double, divisor = xs[0].dtype == np.float64, xs[-1].value
    space, operands = "float64" if is_double else "strict", "({0}, {1})" if len(xs) == 2 else "({0})"
    if name == "div":
        strict = f"{space}::divide{operands}"
        if divisor is not None and 2.0**-126 <= abs(divisor) <= 2.0**126:
            return "{0} * " + constant(1 / divisor, xs[0].dtype if is_double else FLOAT32).template, strict
        return f"scalar::divide{operands}", strict
    if name == "logistic":
        strict = f"{space}::divide(1, unfused_add({space}::exp(-{{0}}), {constant(1, xs[0].dtype).template}))"
        return strict if is_double else "scalar::logistic({0})", strict
    if name in _FUNCTIONS:
        strict = f"{space}::{name}{operands}"
        return strict if is_double else _FUNCTIONS[name] + operands, strict
    return _OPERATORS.get(name)


def select(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    if condition.value is not None:
        return if_true if condition.value else if_false
    return operation(if_true.dtype, "scalar::select({0}, {1}, {2})", condition, if_true, if_false, meaning=("select",))


def choose(which: Scalar, cases: Sequence[Scalar]) -> Scalar:
    """Returns `cases[which]`, with `which` clamped to the list."""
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
    if known := _folded("convert_element_type", [x], dtype, {}):
        return known
    if is_float(x.dtype) and not is_float(dtype):
        return operation(dtype, f"scalar::to_integer<{c_type(dtype)}>({{0}})", x)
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
    return folding.power(x, exponent, functools.partial(apply, "mul")) if exponent else constant(1, x.dtype)


def _one_minus_square(x: Scalar) -> Scalar:
    one = constant(1, x.dtype)
    return apply("mul", apply("add", one, x), apply("sub", one, x))


def _polynomial(x: Scalar, *coefficients: Scalar) -> Scalar:
    return functools.reduce(lambda total, c: apply("add", apply("mul", total, x), c), reversed(coefficients))


def _round(x: Scalar, method: lax.RoundingMethod) -> Scalar:
    away = method == lax.RoundingMethod.AWAY_FROM_ZERO
    return operation(x.dtype, "scalar::round_away({0})" if away else "whole_nearest({0})", x, meaning=("round",))


# These primitives need rules of their own. Each takes the operands, the result's dtype and the primitive's parameters.
_SPECIAL: dict[str, Callable[[Sequence[Scalar], np.dtype, Mapping[str, Any]], Scalar]] = {
    "bitcast_convert_type": lambda xs, dtype, _: _bitcast(xs[0], dtype),
    "clamp": lambda xs, *_: apply("min", apply("max", xs[1], xs[0]), xs[2]),
    "convert_element_type": lambda xs, dtype, _: convert(xs[0], dtype),
    "integer_pow": lambda xs, _, params: _integer_pow(xs[0], params["y"]),
    "mul": lambda xs, dtype, _: apply("mul", *(convert(x, dtype) for x in xs)),
    "one_minus_square": lambda xs, *_: _one_minus_square(xs[0]),
    "polynomial": lambda xs, *_: _polynomial(*xs),
    "pow": lambda xs, dtype, _: apply("pow", *(convert(x, dtype) for x in xs)),
    "round": lambda xs, _, params: _round(xs[0], params["rounding_method"]),
    "select_n": lambda xs, *_: choose(xs[0], xs[1:]),
    "square": lambda xs, *_: _integer_pow(xs[0], 2),
}

PRIMITIVES = frozenset(
    {*_COMPARISONS, *_ON_INTEGERS, *_EXACT_ON_FLOATS, *_OPERATORS, *_FUNCTIONS, *_SPECIAL, "logistic"}
)


def evaluate(name: str, xs: Sequence[Scalar], dtype: np.dtype, params: Mapping[str, Any]) -> Scalar:
    """Applies one of `PRIMITIVES`, with a result of the given dtype."""
    return _SPECIAL[name](xs, dtype, params) if name in _SPECIAL else apply(name, *xs)
