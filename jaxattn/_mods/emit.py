"""Turns a modifier (a `score_mod` or `mask_mod`) into C functions of scalars, for a kernel to include.

The code is straight-line. Each statement defines a constant by one operation, or by one call into
modifiers/scalar.cuh or modifiers/strict.cuh; there is no branch, loop, pointer or lambda. It reads the modifier's n-th
captured array through `captured.template read<T>(first_slot + n, index)`, where `T` is the array's storage type and
`index` is row-major and in bounds whatever the arguments are.
"""

import dataclasses
import functools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxattn._mods import emit_arrays, emit_bounds, emit_jaxpr, emit_reads, emit_scalars, jaxprs, retyping
from jaxattn._mods.emit_elementwise import convert
from jaxattn._mods.emit_scalars import FLOAT32, INT32, Scalar, Unsupported
from jaxattn._problems import Modifier

__all__ = [
    "Code",
    "GradientCode",
    "Unsupported",
    "captured_gradient_code",
    "mask_mod_code",
    "score_mod_code",
    "tangent_code",
]

_INDICES = tuple(Scalar(INT32, name) for name in ("batch", "head", "q_pos", "kv_pos"))
_SCORE_AND_INDICES = (Scalar(FLOAT32, "score"), *_INDICES)


@dataclasses.dataclass(frozen=True)
class Code:
    """The C source of one modifier."""

    text: str
    reads: frozenset[str]
    """The parameters that the results depend on, out of score, batch, head, q_pos and kv_pos."""
    bounds: str = ""
    """For a `mask_mod`, the source of `mask_mod_bounds`."""


@dataclasses.dataclass(frozen=True)
class GradientCode:
    """The C source for the gradients of a `score_mod`'s captured arrays."""

    text: str
    reads: int
    """How many reads of those arrays the result varies with."""
    indexes_by_score: bool
    """Whether the index of any read depends on the score."""
    slopes_read_score: bool
    """Whether the derivative by any read does."""
    adds_along_lines: bool
    """Whether the modifier only adds to the score, and each index is the same along rows, columns or diagonals."""


@functools.lru_cache(maxsize=256)
def score_mod_code(modifier: Modifier, first_slot: int) -> Code:
    """Emits `score_mod`, and `score_mod_with_slope`, which also gives the derivative with respect to the score."""
    parameters = _SCORE_AND_INDICES
    result = _result(modifier.jaxpr, first_slot, parameters)
    slope = _result(_slope_jaxpr(modifier), first_slot, parameters)
    strict = _strict_steps(result, slope)
    text = _function("score_mod", parameters, strict, result)
    text += _function("score_mod_with_slope", parameters, strict, result, slope)
    return Code(_with_header(text), _reads(parameters, result, slope))


@functools.lru_cache(maxsize=256)
def mask_mod_code(modifier: Modifier, first_slot: int) -> Code:
    """Emits `mask_mod`, and `mask_mod_bounds`, which bounds it over a block."""
    result = _result(modifier.jaxpr, first_slot, _INDICES)
    text = _with_header(_function("mask_mod", _INDICES, _strict_steps(result), result))
    return Code(text, _reads(_INDICES, result), emit_bounds.function("mask_mod_bounds", _INDICES, result))


@functools.lru_cache(maxsize=256)
def captured_gradient_code(modifier: Modifier, slots: tuple[int, ...]) -> GradientCode:
    """Emits a struct for each read of the arrays in these slots, and `for_each_read`, which passes each to a function.

    A struct's `index` and `slope` take the arguments of `score_mod`. They give the element that is read, and the
    derivative of the result by it. Its constants say along which lines of the scores the index stays the same.
    """
    parameters = score, _, _, q_pos, kv_pos = _SCORE_AND_INDICES
    tangent = _tangent(modifier, slots, emit_arrays.tangent)
    reads = emit_reads.reads_in(tangent)
    strict = _strict_steps(_result(modifier.jaxpr, 0, parameters), tangent)
    lines = {"SAME_IN_ROW": (0, 1), "SAME_IN_COLUMN": (1, 0), "SAME_ON_DIAGONAL": (1, 1)}
    text, has_lines = "", True
    for number, read in enumerate(reads):
        facts = {
            x: emit_reads.is_unmoved(read.index, {score: None, q_pos: i, kv_pos: j}) for x, (i, j) in lines.items()
        }
        has_lines &= any(facts.values())
        facts["HAS_CONSTANT_SLOPE"] = emit_reads.is_constant(read.slope)
        body = f"static constexpr int NUMBER = {number}, SLOT = {read.slot};\n"
        body += "".join(f"static constexpr bool {name} = {str(x).lower()};\n" for name, x in facts.items())
        body += _function("index", parameters, strict, read.index)
        body += _function("slope", parameters, strict, convert(read.slope, FLOAT32))
        text += f"\nstruct Read{number} {{\n{textwrap.indent(body, '  ')}}};\n"
    calls = "".join(f"  fn(Read{number}{{}});\n" for number in range(len(reads)))
    text += f"\ntemplate <typename Fn>\nDEVICE void for_each_read(Fn fn) {{\n{calls}}}\n"
    by_score = [bool(_reads([score], *xs)) for xs in ([x.index for x in reads], [x.slope for x in reads])]
    only_adds = _result(_slope_jaxpr(modifier), 0, parameters).value == 1 and not any(by_score)
    return GradientCode(_with_header(text), len(reads), by_score[0], by_score[1], only_adds and has_lines)


@functools.lru_cache(maxsize=256)
def tangent_code(modifier: Modifier, slots: tuple[int, ...], slot_offset: int) -> Code:
    """Emits `score_mod_tangent`, the tangent that a `score_mod`'s result has from those of the arrays in these slots.

    It reads an array's tangent as one more captured array, `slot_offset` slots further on.
    """
    parameters = _SCORE_AND_INDICES
    tangent = _tangent(modifier, slots, lambda slot, *form: emit_arrays.captured(slot_offset + slot, *form))
    strict = _strict_steps(_result(modifier.jaxpr, 0, parameters), tangent)
    return Code(_with_header(_function("score_mod_tangent", parameters, strict, tangent)), _reads(parameters, tangent))


def _result(
    program: core.Jaxpr | core.ClosedJaxpr,
    first_slot: int,
    parameters: Sequence[Scalar],
    leading: Sequence[emit_arrays.Array] = (),
) -> Scalar:
    """Evaluates a program that takes any `leading` arrays, then the captured ones, and then the parameters."""
    avals = jaxprs.avals(jaxprs.opened(program)[0].invars[len(leading) : -len(parameters)])
    arrays = [emit_arrays.captured(slot, aval.shape, aval.dtype) for slot, aval in enumerate(avals, first_slot)]
    (result,) = emit_jaxpr.evaluate(program, [*leading, *arrays, *map(emit_arrays.single, parameters)])
    return result.at(())


def _slope_jaxpr(modifier: Modifier) -> core.ClosedJaxpr:
    count = len(modifier.captured)

    def slope(*args: jax.Array) -> jax.Array:
        def of_score(score: jax.Array) -> jax.Array:
            return retyping.evaluate(modifier.jaxpr, [*args[:count], score, *args[count + 1 :]], frozenset())[0]

        return jax.jvp(of_score, (args[count],), (jnp.ones_like(args[count]),))[1]

    return _trace_derivative(slope, jaxprs.avals(modifier.jaxpr.invars))


def _tangent(modifier: Modifier, slots: Sequence[int], array: Callable[..., emit_arrays.Array]) -> Scalar:
    """Returns the tangent of a `score_mod`'s result, in terms of the tangents of the arrays in these slots.

    `array` makes each of those from its slot, shape and dtype.
    """

    def tangent(*args: jax.Array) -> jax.Array:
        tangents, primals = args[: len(slots)], args[len(slots) :]

        def of_arrays(*moved: jax.Array) -> jax.Array:
            given = dict(enumerate(primals)) | dict(zip(slots, moved, strict=True))
            return retyping.evaluate(modifier.jaxpr, list(given.values()), frozenset())[0]

        return jax.jvp(of_arrays, tuple(primals[slot] for slot in slots), tangents)[1]

    avals = jaxprs.avals(modifier.jaxpr.invars)
    program = _trace_derivative(tangent, [*(avals[slot] for slot in slots), *avals])
    tangents = [array(slot, avals[slot].shape, avals[slot].dtype) for slot in slots]
    return _result(program, 0, _SCORE_AND_INDICES, tangents)


def _trace_derivative(fn: Callable[..., jax.Array], avals: Sequence[Any]) -> core.ClosedJaxpr:
    # A modifier that was traced inside `shard_map` may be emitted outside it.
    mesh, shapes = avals[-1].sharding.mesh, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.make_jaxpr(fn, axis_env=[(name, mesh.shape[name]) for name in mesh.manual_axes])(*shapes)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Unsupported(f"a function that jax.jvp refuses ({error})") from error


def _strict_steps(result: Scalar, *slope: Scalar) -> set[Scalar]:
    """Returns the steps that lead to a decision; see strictness.py.

    They are the same with the slope and without it, so the forward and backward passes compute the same score.
    """
    # The slopes of `maximum` and `abs` compare the score, but only to choose a side of a kink, and either will do.
    of_score = {_SCORE_AND_INDICES[0]}
    for x in emit_scalars.in_order(slope):
        if not of_score.isdisjoint(x.operands):
            of_score.add(x)
    steps = [*emit_scalars.in_order([result]), *(x for x in emit_scalars.in_order(slope) if x not in of_score)]
    return set(emit_scalars.in_order(list(filter(emit_scalars.decides, steps))))


def _with_header(text: str) -> str:
    return f'#include "modifiers/{"strict" if "strict::" in text else "scalar"}.cuh"\n{text}'


def _function(
    name: str, parameters: Sequence[Scalar], strict: set[Scalar], result: Scalar, slope: Scalar | None = None
) -> str:
    declared = ["const Captured& captured", *(f"{emit_scalars.c_type(x.dtype)} {x.template}" for x in parameters)]
    lines, names = emit_scalars.statements([result] if slope is None else [result, slope], strict)
    if slope is not None:
        declared.append("float& slope")
        lines.append(f"slope = {names[1]};")
    body = "".join(f"  {line}\n" for line in (*lines, f"return {names[0]};"))
    signature = f"DEVICE {emit_scalars.c_type(result.dtype)} {name}({', '.join(declared)})"
    return f"\ntemplate <typename Captured>\n{signature} {{\n{body}}}\n"


def _reads(parameters: Sequence[Scalar], *results: Scalar) -> frozenset[str]:
    return frozenset(x.template for x in emit_scalars.in_order(results) if x in parameters)
