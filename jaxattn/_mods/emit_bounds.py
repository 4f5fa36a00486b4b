"""Emits C that bounds a `mask_mod` over a whole block, by interval arithmetic; see kernels_cuda/modifiers/bounds.cuh.

The intervals follow bools and integers of up to 32 bits through the usual operations. The result of any other step gets
the whole range of its type.
"""

from collections.abc import Sequence

import numpy as np

from jaxattn._mods import emit_scalars
from jaxattn._mods.emit_scalars import BOOL, Scalar

_ON_INTEGERS = {
    **{name: f"bounds::{name}({{0}}, {{1}})" for name in ("add", "sub", "mul", "div", "rem", "min", "max", "lt", "eq")},
    **{name: f"bounds::{name}({{0}})" for name in ("neg", "abs", "sign")},
    "gt": "bounds::lt({1}, {0})",
    "le": "bounds::negation(bounds::lt({1}, {0}))",
    "ge": "bounds::negation(bounds::lt({0}, {1}))",
    "ne": "bounds::negation(bounds::eq({0}, {1}))",
    "shift_right_arithmetic": "bounds::shift_right({0}, {1})",
    "select": "bounds::select({0}, {1}, {2})",
    "convert": "{0}",
}
_ON_BOOLS = {
    **{name: _ON_INTEGERS[name] for name in ("min", "max", "lt", "gt", "le", "ge", "eq", "ne", "select", "convert")},
    "and": _ON_INTEGERS["min"],
    "or": _ON_INTEGERS["max"],
    "xor": _ON_INTEGERS["ne"],
    "not": "bounds::negation({0})",
}


def function(name: str, parameters: Sequence[Scalar], result: Scalar) -> str:
    """Emits the function `name<LANES>`, which takes and returns `Bounds`.

    All lanes of a warp must call it, and each run of LANES lanes with the same arguments.
    """
    names = {x: x.template for x in parameters}
    lines: list[str] = []
    for x in emit_scalars.in_order([result], follows=lambda x: _template(x) is not None):
        if x not in names:
            names[x] = f"b{len(lines)}"
            lines.append(f"  const Bounds {names[x]} = {_expression(x, names)};\n")
    declared = ", ".join(f"Bounds {x.template}" for x in parameters)
    signature = f"template <int LANES, typename Captured>\nDEVICE Bounds {name}(const Captured& captured, {declared})"
    return f'#include "modifiers/bounds.cuh"\n\n{signature} {{\n{"".join(lines)}  return {names[result]};\n}}\n'


def _expression(x: Scalar, names: dict[Scalar, str]) -> str:
    if x.value is not None:
        return f"{{{int(x.value)}ll, {int(x.value)}ll}}"
    low, high = (0, 1) if x.dtype == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    anything = f"{{{low}ll, {high}ll}}"
    if (template := _template(x)) is None:
        return anything
    return f"bounds::within({template.format(*(names[operand] for operand in x.operands))}, {anything})"


def _template(x: Scalar) -> str | None:
    if not x.meaning or not all(map(_is_followed, (x, *x.operands))):
        return None
    name, *details = x.meaning
    if name == "read":
        stored = emit_scalars.storage_type(x.dtype)
        return f"bounds::read<{stored}, LANES>(captured, {', '.join(map(str, details))}, {{0}})"
    if name == "shift_right_arithmetic" and x.dtype.kind == "u":
        return None  # It copies the top bit, which is no sign.
    return (_ON_BOOLS if x.operands[-1].dtype == BOOL else _ON_INTEGERS).get(str(name))


def _is_followed(x: Scalar) -> bool:
    return not emit_scalars.is_float(x.dtype) and x.dtype.itemsize <= 4
