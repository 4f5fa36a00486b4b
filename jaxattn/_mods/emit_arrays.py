"""Arrays inside a modifier, and the primitives that move or combine their elements.

An array is a function from an index to a scalar, so only the elements that the result needs are ever computed:
`table[head][i]` is one read, and no row is copied.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxattn._mods.emit_elementwise import apply, choose, convert, select
from jaxattn._mods.emit_scalars import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Scalar,
    Unsupported,
    constant,
    in_order,
    is_float,
    is_half,
    operation,
    storage_type,
)

Shape = tuple[int, ...]
Coordinate = int | Scalar
Index = tuple[Coordinate, ...]
"""The index of one element. It is always in bounds, because whatever makes a coordinate from data clamps it."""

_MAX_UNROLLED = 64


@dataclasses.dataclass(frozen=True)
class Array:
    shape: Shape
    dtype: np.dtype
    at: Callable[[Index], Scalar]


def single(x: Scalar) -> Array:
    return Array((), x.dtype, lambda _: x)


def captured(slot: int, shape: Shape, dtype: np.dtype) -> Array:
    """Returns the captured array in this slot, whose elements are read from memory."""

    def at(index: Index) -> Scalar:
        read = f"captured.template read<{storage_type(dtype)}>({slot}, {{0}})"
        template = f"scalar::widen({read})" if is_half(dtype) else f"{read} != 0" if dtype == BOOL else read
        flat = _scalar(_flatten(index, shape), _index_dtype(math.prod(shape)))
        return operation(dtype, template, flat, meaning=("read", slot, math.prod(shape)))

    return Array(shape, dtype, at)


def tangent(slot: int, shape: Shape, dtype: np.dtype) -> Array:
    """Returns the tangent of a captured array, for its gradient. Its elements are placeholders; see emit_reads.py."""

    def at(index: Index) -> Scalar:
        flat = _scalar(_flatten(index, shape), _index_dtype(math.prod(shape)))
        return operation(dtype, "", flat, meaning=("tangent", slot))

    return Array(shape, dtype, at)


def known(values: np.ndarray) -> Array:
    """Returns an array of compile-time constants."""

    def at(index: Index) -> Scalar:
        flat = _flatten(index, values.shape)
        if isinstance(flat, int):
            return constant(values.flat[flat], values.dtype)
        return choose(flat, [constant(values[i], values.dtype) for i in _unrolled("a constant table", values.shape)])

    return Array(values.shape, values.dtype, at)


def row(x: Array, number: int) -> Array:
    return Array(x.shape[1:], x.dtype, lambda index: x.at((number, *index)))


def stacked(rows: Sequence[Array], shape: Shape, dtype: np.dtype) -> Array:
    def at(index: Index) -> Scalar:
        i, rest = index[0], index[1:]
        return rows[i].at(rest) if isinstance(i, int) else choose(convert(i, INT32), [x.at(rest) for x in rows])

    return Array(shape, dtype, at)


def broadcast_element(x: Array, index: Index) -> Scalar:
    """Returns the element of `x` at a broadcast index. `x` may have rank 0, or axes of size 1."""
    return x.at(tuple(0 if size == 1 else i for size, i in zip(x.shape, index, strict=False)))


# ---------------------------------------------------------------- coordinates


def _index_dtype(size: int) -> np.dtype:
    return INT32 if size < 2**31 else INT64


def _scalar(i: Coordinate, dtype: np.dtype) -> Scalar:
    return constant(i, dtype) if isinstance(i, int) else convert(i, dtype)


def _weighted_sum(addends: Iterable[tuple[Coordinate, int]], size: int) -> Coordinate:
    """Returns the sum of the coordinates times their weights, which must lie within `size` of zero."""
    dtype, fixed, moving = _index_dtype(size), 0, []
    for i, weight in addends:
        if isinstance(i, int):
            fixed += i * weight
        else:
            moving.append(
                convert(i, dtype) if weight == 1 else apply("mul", convert(i, dtype), constant(weight, dtype))
            )
    if not moving:
        return fixed
    return functools.reduce(functools.partial(apply, "add"), moving + [constant(fixed, dtype)] * (fixed != 0))


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _flatten(index: Index, shape: Shape) -> Coordinate:
    return _weighted_sum(zip(index, _strides(shape), strict=True), math.prod(shape))


def _digit(i: Coordinate, stride: int, size: int) -> Coordinate:
    if isinstance(i, int):
        return i // stride % size
    return 0 if size == 1 else apply("rem", apply("div", i, constant(stride, i.dtype)), constant(size, i.dtype))


def _clamped(i: Coordinate, last: int) -> Coordinate:
    if isinstance(i, int):
        return min(max(i, 0), last)
    if i.value is not None or last == 0:
        return _clamped(i.value or 0, last)
    return apply("min", apply("max", i, constant(0, i.dtype)), _limit(last, i.dtype))


def _limit(last: int, dtype: np.dtype) -> Scalar:
    return constant(min(last, np.iinfo(dtype).max), dtype)


def _unrolled(what: str, shape: Sequence[int]) -> list[tuple[int, ...]]:
    if not 0 < math.prod(shape) <= _MAX_UNROLLED:
        raise Unsupported(f"{what} over {math.prod(shape)} elements, of which a kernel takes 1 to {_MAX_UNROLLED}")
    return list(np.ndindex(*shape))


def _placed(rank: int, axes: Sequence[int], on_axes: Iterable[Coordinate], others: Iterable[Coordinate]) -> Index:
    """Returns the index that has `on_axes` at `axes`, and `others` in order on the remaining axes."""
    given, rest = dict(zip(axes, on_axes, strict=True)), iter(others)
    return tuple(given[axis] if axis in given else next(rest) for axis in range(rank))


# ---------------------------------------------------------------- primitives
#
# Each rule computes one element of the result `out`, from the operands and the primitive's parameters.


def _broadcast_in_dim(out: Array, index: Index, x: Array, *, broadcast_dimensions: Shape, **_: Any) -> Scalar:
    return broadcast_element(x, tuple(index[axis] for axis in broadcast_dimensions))


def _reshape(out: Array, index: Index, x: Array, *, dimensions: Shape | None, **_: Any) -> Scalar:
    axes = dimensions or range(len(x.shape))
    shape, flat = tuple(x.shape[axis] for axis in axes), _flatten(index, out.shape)
    digits = [_digit(flat, stride, size) for stride, size in zip(_strides(shape), shape, strict=True)]
    return x.at(_placed(len(shape), axes, digits, ()))


def _squeeze(out: Array, index: Index, x: Array, *, dimensions: Shape) -> Scalar:
    return x.at(_placed(len(x.shape), dimensions, [0] * len(dimensions), index))


def _transpose(out: Array, index: Index, x: Array, *, permutation: Shape) -> Scalar:
    return x.at(_placed(len(index), permutation, index, ()))


def _rev(out: Array, index: Index, x: Array, *, dimensions: Shape) -> Scalar:
    flipped = [_weighted_sum([(x.shape[axis] - 1, 1), (index[axis], -1)], x.shape[axis]) for axis in dimensions]
    return x.at(_placed(len(index), dimensions, flipped, (i for axis, i in enumerate(index) if axis not in dimensions)))


def _iota(out: Array, index: Index, *, dimension: int, **_: Any) -> Scalar:
    return _scalar(index[dimension], out.dtype)


def _slice(
    out: Array, index: Index, x: Array, *, start_indices: Sequence[Coordinate], strides: Shape | None = None, **_: Any
) -> Scalar:
    axes = zip(start_indices, index, strides or [1] * len(index), x.shape, strict=True)
    return x.at(tuple(_weighted_sum([(start, 1), (i, stride)], size) for start, i, stride, size in axes))


def _dynamic_slice(out: Array, index: Index, x: Array, *starts: Array, **_: Any) -> Scalar:
    axes = zip(starts, x.shape, out.shape, strict=True)
    return _slice(out, index, x, start_indices=[_clamped(start.at(()), size - taken) for start, size, taken in axes])


def _gather(
    out: Array, index: Index, x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Shape, **params: Any
) -> Scalar:
    axes, rank = dimension_numbers, len(x.shape)
    batch = tuple(i for axis, i in enumerate(index) if axis not in axes.offset_dims)
    starts: list[Coordinate] = [0] * rank
    for axis, indices_axis in zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True):
        starts[axis] = batch[indices_axis]
    in_bounds = []
    for number, axis in enumerate(axes.start_index_map):
        start, last = indices.at((*batch, number)), x.shape[axis] - slice_sizes[axis]
        starts[axis] = _clamped(start, last)
        in_bounds += [apply("ge", start, constant(0, start.dtype)), apply("le", start, _limit(last, start.dtype))]
    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    offsets = _placed(rank, dropped, [0] * len(dropped), (index[axis] for axis in axes.offset_dims))
    element = _slice(out, offsets, x, start_indices=starts)
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    # In its default mode JAX clamps an index that is out of range, but gives no gradient to the element that it reads.
    drops = params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS and any(
        "tangent" in step.meaning for step in in_order([element])
    )
    if not (fills or drops) or not in_bounds:
        return element
    found = functools.reduce(functools.partial(apply, "and"), in_bounds)
    return select(found, element, constant(params["fill_value"] if fills else 0, out.dtype))


def _concatenate(out: Array, index: Index, *parts: Array, dimension: int) -> Scalar:
    i, end, result = index[dimension], out.shape[dimension], None
    for part in reversed([part for part in parts if part.shape[dimension]]):
        start = end - part.shape[dimension]
        if not isinstance(i, int) or start <= i < end:
            within = _clamped(_weighted_sum([(i, 1), (start, -1)], out.shape[dimension]), end - start - 1)
            element = part.at((*index[:dimension], within, *index[dimension + 1 :]))
            here = apply("lt", _scalar(i, dtype := _index_dtype(out.shape[dimension])), constant(end, dtype))
            result = element if result is None else select(here, element, result)
        end = start
    assert result is not None
    return result


def _stack(out: Array, index: Index, *parts: Array, axis: int) -> Scalar:
    return choose(_scalar(index[axis], INT32), [part.at((*index[:axis], *index[axis + 1 :])) for part in parts])


def _reduce(name: str, combine: str, out: Array, index: Index, x: Array, *, axes: Shape, **_: Any) -> Scalar:
    inner = _unrolled(f"the primitive {name}", [x.shape[axis] for axis in axes])
    return functools.reduce(
        functools.partial(apply, combine), (x.at(_placed(len(x.shape), axes, i, index)) for i in inner)
    )


def _arg_extreme(name: str, beats: str, out: Array, index: Index, x: Array, *, axes: Shape, **_: Any) -> Scalar:
    """Computes argmax or argmin. The first extreme element wins, and NaN beats all numbers."""
    inner = _unrolled(f"the primitive {name}", [x.shape[axis] for axis in axes])
    best, *others = (x.at(_placed(len(x.shape), axes, i, index)) for i in inner)
    where = constant(0, out.dtype)
    for number, other in enumerate(others, 1):
        wins = apply(beats, other, best)
        if is_float(x.dtype):
            wins = apply("or", wins, apply("and", apply("ne", other, other), apply("eq", best, best)))
        best, where = select(wins, other, best), select(wins, constant(number, out.dtype), where)
    return where


def _dot_general(out: Array, index: Index, a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Scalar:
    (a_inner, b_inner), (a_batch, b_batch) = dimension_numbers
    batch, b_start = index[: len(a_batch)], len(a.shape) - len(a_inner)
    dtype, products = FLOAT32 if is_half(out.dtype) else out.dtype, []
    for i in _unrolled("the primitive dot_general", [a.shape[axis] for axis in a_inner]):
        x = a.at(_placed(len(a.shape), (*a_batch, *a_inner), (*batch, *i), index[len(batch) : b_start]))
        y = b.at(_placed(len(b.shape), (*b_batch, *b_inner), (*batch, *i), index[b_start:]))
        products.append(apply("mul", convert(x, dtype), convert(y, dtype)))
    return convert(functools.reduce(functools.partial(apply, "add"), products), out.dtype)


_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}

ELEMENT_RULES: dict[str, Callable[..., Scalar]] = {
    "argmax": functools.partial(_arg_extreme, "argmax", "gt"),
    "argmin": functools.partial(_arg_extreme, "argmin", "lt"),
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
    **{f"reduce_{name}": functools.partial(_reduce, f"reduce_{name}", how) for name, how in _REDUCTIONS.items()},
}


# These primitives have several results. Each rule computes one element of the result with the given number.


def _split(number: int, index: Index, x: Array, *, sizes: Shape, axis: int) -> Scalar:
    starts = [int(sum(sizes[:number])) * (other == axis) for other in range(len(index))]
    return _slice(x, index, x, start_indices=starts)


def _unstack(number: int, index: Index, x: Array, *, axis: int) -> Scalar:
    return x.at(_placed(len(x.shape), [axis], [number], index))


PART_RULES: dict[str, Callable[..., Scalar]] = {"split": _split, "unstack": _unstack}
