"""Takes a `score_mod`'s derivative apart into its reads of captured arrays, and finds how each one is indexed."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxattn._mods import emit_scalars
from jaxattn._mods.emit_scalars import Scalar, constant

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclasses.dataclass(frozen=True)
class Read:
    """One place where a modifier reads an element of a captured array."""

    slot: int
    index: Scalar
    slope: Scalar
    """The derivative of the modifier's result by the value that is read."""


def reads_in(tangent: Scalar) -> list[Read]:
    """Returns the reads that a result's tangent depends on.

    It is linear in the elements that it takes from each `emit_arrays.tangent`. So a read's slope is the tangent with 1
    in place of that element, and 0 for every step that follows from the other elements alone.
    """
    steps = list(emit_scalars.in_order([tangent]))
    sources = {x: int(x.meaning[1]) for x in steps if _name(x) == "tangent"}
    linear = set(sources)
    for x in steps:
        if not linear.isdisjoint(x.operands):
            linear.add(x)

    def slope(source: Scalar) -> Scalar:
        nonzero = {source: constant(1, source.dtype)}
        for x in steps:
            if moved := [nonzero[operand] for operand in x.operands if operand in nonzero]:
                operands = [nonzero.get(y, constant(0, y.dtype) if y in linear else y) for y in x.operands]
                is_lone_addend = _name(x) in ("add", "add_any") and len(moved) == 1
                nonzero[x] = moved[0] if is_lone_addend else _with_operands(x, operands)
        return nonzero[tangent]

    return [Read(slot, source.operands[0], slope(source)) for source, slot in sources.items()]


def is_constant(x: Scalar) -> bool:
    """Whether a value follows from constants alone."""
    return all(y.value is not None or (y.operands and _name(y) != "read") for y in emit_scalars.in_order([x]))


def is_unmoved(x: Scalar, moves: Mapping[Scalar, int | None]) -> bool:
    """Whether `x` surely stays the same when each of these parameters grows by its amount. None is any amount."""
    found = dict(moves)
    for step in emit_scalars.in_order([x]):
        if step not in found:
            are_parameters = all(operand in moves for operand in step.operands)
            found[step] = _move(step, [found[operand] for operand in step.operands], are_parameters)
    return found[x] == 0


def _move(x: Scalar, moves: Sequence[int | None], are_parameters: bool) -> int | None:
    """Returns how much a step grows, given how much its operands do, or None if that is no constant."""
    known = [move for move in moves if move is not None]
    if len(known) < len(moves):
        return None
    if not any(known):
        return 0
    name, first, last = _name(x), known[0], known[-1]
    # Only integers move by a constant. These rules hold even where their arithmetic wraps.
    if name in ("add", "sub", "neg"):
        return first + last if name == "add" else first - last if name == "sub" else -first
    if name == "mul":
        factors = [operand.value for operand in x.operands if operand.value is not None]
        return (first + last) * factors[0] if factors else None
    if name == "select":
        return last if known[1] == last else None
    # These do not, but the positions themselves never wrap.
    if are_parameters and first == last:
        if name in ("min", "max") or (name == "convert" and x.dtype == emit_scalars.INT64):
            return first
        if name in _COMPARISONS:
            return 0
    return None


def _name(x: Scalar) -> str | int | None:
    return x.meaning[0] if x.meaning else None


def _with_operands(x: Scalar, operands: Sequence[Scalar]) -> Scalar:
    return emit_scalars.operation(x.dtype, x.template, *operands, meaning=x.meaning, strict=x.strict)
