"""Finds the part of a `mask_mod` that is constant on blocks, as `table[h, q_pos // 128, kv_pos // 128]` is.

That part can be evaluated once for each block, as a block mask. No kernel then reads the table for each pair, and the
pre-pass need not bound it.
"""

import dataclasses
import math
from typing import Any

from jax.extend import core

from jaxattn._mods import jaxprs, terms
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

    if (per_block := terms.select(mask_mod, is_per_block)) is None:
        return None
    grain = _grains(per_block.jaxpr, q_offset)[per_block.jaxpr.outvars[0]]
    return Split(per_block, grain, terms.select(mask_mod, lambda term: not is_per_block(term)))


def _grains(jaxpr: core.Jaxpr, q_offset: int) -> dict[Any, Grain]:
    """Follows the positions, which are not negative, through the jaxpr. Values that ignore them are left out."""
    q_pos, kv_pos = jaxpr.invars[-2:]
    grains: dict[Any, Grain] = {q_pos: (1, 0), kv_pos: (0, 1)}
    makers = terms.makers_of(jaxpr)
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
