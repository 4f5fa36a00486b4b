"""Finds the part of a `mask_mod` that is constant on blocks, as `table[h, q_pos // 128, kv_pos // 128]` is.

That part can be evaluated once for each block, as a block mask. No kernel then reads the table for each pair, and the
pre-pass need not bound it.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxattn._mods import jaxprs, tracing
from jaxattn._mods.fingerprint import fingerprint
from jaxattn._problems import Modifier

Grain = tuple[int, int]
"""The queries and the keys in the blocks on which a value is constant. 0 stands for a whole axis."""

_FINEST = 64
"""Smaller blocks let no kernel skip work, and would take more memory."""


@dataclasses.dataclass(frozen=True)
class Split:
    """Two modifiers whose AND is the whole one. They take the same arguments."""

    per_block: Modifier
    grain: Grain
    rest: Modifier | None


def split(mask_mod: Modifier, q_offset: int) -> Split | None:
    """Splits a `mask_mod` whose first query has this position, or returns None if no part is constant on blocks."""
    jaxpr = mask_mod.jaxpr
    if q_offset < 0:
        return None
    grains = _grains(jaxpr, q_offset)

    def is_per_block(term: Any) -> bool:
        grain = grains.get(term, (0, 0)) if isinstance(term, core.Var) else (0, 0)
        return grain != (0, 0) and all(size % _FINEST == 0 for size in grain)

    if (per_block := _and_of(jaxpr, is_per_block)) is None:
        return None
    rest = _and_of(jaxpr, lambda term: not is_per_block(term))

    def modifier(part: core.Jaxpr) -> Modifier:
        return Modifier(part, mask_mod.captured, *fingerprint(part))

    grain = _grains(per_block, q_offset)[per_block.outvars[0]]
    return Split(modifier(per_block), grain, None if rest is None else modifier(rest))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def tabulate(
    mask_mod: Modifier, grain: Grain, q_offset: int, scores: tuple[int, ...], *captured: jax.Array
) -> jax.Array:
    """Evaluates a modifier at the first pair of each block of the scores `[..., H, T, S]`.

    An axis along which it does not vary gets size 1.
    """
    *batch, heads, q_len, kv_len = scores
    read = {x for equation in mask_mod.jaxpr.eqns for x in jaxprs.variables(equation.invars)}
    reads_batch, reads_head = (x in read for x in mask_mod.jaxpr.invars[-4:-2])
    batch = batch if reads_batch else [1] * len(batch)
    coordinates = [
        np.arange(math.prod(batch)),
        np.arange(heads if reads_head else 1),
        q_offset + (np.arange(0, q_len, grain[0]) if grain[0] else np.arange(1)),
        np.arange(0, kv_len, grain[1]) if grain[1] else np.arange(1),
    ]
    evaluate: Callable[..., jax.Array] = functools.partial(tracing.evaluate, mask_mod, *captured)
    for axis in reversed(range(4)):
        evaluate = jax.vmap(evaluate, [0 if i == axis else None for i in range(4)])
    axes = tracing.varying_axes(captured)
    table = evaluate(*(tracing.vary(jnp.asarray(x, np.int32), axes) for x in coordinates))
    return table.reshape(*batch, *table.shape[1:])


def _grains(jaxpr: core.Jaxpr, q_offset: int) -> dict[Any, Grain]:
    """Follows the positions, which are not negative, through the jaxpr. Values that ignore them are left out."""
    q_pos, kv_pos = jaxpr.invars[-2:]
    grains: dict[Any, Grain] = {q_pos: (1, 0), kv_pos: (0, 1)}
    makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, jaxprs.variables(equation.invars)
        grain = [math.gcd(*(grains[x][axis] for x in operands if x in grains)) for axis in range(2)]
        is_position_by_number = len(equation.invars) == 2 and operands == equation.invars[:1] in ([q_pos], [kv_pos])
        if is_position_by_number and name in ("div", "shift_right_arithmetic", "shift_right_logical"):
            number = int(equation.invars[1].val)  # type: ignore[union-attr]
            size = max(number, 1) if name == "div" else 2**number if 0 <= number < 31 else 1
            grain = [math.gcd(size, q_offset), 0] if operands == [q_pos] else [0, size]
        elif name == "and" and _is_floor_correction(equation, makers, (q_pos, kv_pos)):
            continue
        if any(grain):
            grains |= dict.fromkeys(equation.outvars, (grain[0], grain[1]))
    return grains


def _is_floor_correction(equation: core.JaxprEqn, makers: dict[Any, core.JaxprEqn], positions: tuple[Any, ...]) -> bool:
    """Whether this is `(sign(p) != 1) & (p rem n != 0)` of a position. `p // n` tests that, and it is always false."""

    def compared(atom: Any, primitive: str, number: int) -> Any:
        test = makers.get(atom) if isinstance(atom, core.Var) else None
        if test is None or test.primitive.name != "ne" or getattr(test.invars[1], "val", None) != number:
            return None
        maker = makers.get(test.invars[0]) if isinstance(test.invars[0], core.Var) else None
        return maker.invars[0] if maker is not None and maker.primitive.name == primitive else None

    signed, divided = compared(equation.invars[0], "sign", 1), compared(equation.invars[1], "rem", 0)
    return signed is divided and any(signed is x for x in positions)


def _and_of(jaxpr: core.Jaxpr, is_wanted: Callable[[Any], bool]) -> core.Jaxpr | None:
    """Takes the result as an AND of terms, and returns the jaxpr of the wanted ones, or None if there are none."""
    uses = collections.Counter(x for equation in jaxpr.eqns for x in jaxprs.variables(equation.invars))
    equations = list(jaxpr.eqns)
    ands = {x.outvars[0]: i for i, x in enumerate(equations) if x.primitive.name == "and" and uses[x.outvars[0]] <= 1}

    def reduced(atom: Any) -> Any:
        if not isinstance(atom, core.Var) or atom not in ands:
            return atom if is_wanted(atom) else None
        terms = [term for term in map(reduced, equations[ands[atom]].invars) if term is not None]
        if len(terms) < 2:
            return terms[0] if terms else None
        equations[ands[atom]] = equations[ands[atom]].replace(invars=terms)
        return atom

    result = reduced(jaxpr.outvars[0])
    return None if result is None else jaxprs.pruned(jaxpr.replace(eqns=equations, outvars=[result]))[0]
