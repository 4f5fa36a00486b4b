"""Finds the terms of a `mask_mod` that are segment ids or a sliding window, which the kernels test faster."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from jaxattn._mods import terms
from jaxattn._mods.terms import BATCH, KV_POS, Q_POS
from jaxattn._problems import Modifier

_LARGEST_SHIFT = 2**27  # Positions are within 2^29 of zero, so with such numbers no sum or difference overflows.
_COMPARISONS = {"le": (1, 0), "lt": (1, 1), "ge": (-1, 0), "gt": (-1, 1)}
"""Each comparison of a with b, as `sign * (a - b) + strictness <= 0`."""


class Segments(NamedTuple):
    q_ids: Modifier
    kv_ids: Modifier
    rest: Modifier | None


class Window(NamedTuple):
    left: int | None
    right: int | None
    rest: Modifier | None


def segments(mask_mod: Modifier) -> Segments | None:
    """Finds a term such as `ids[batch, q_pos] == ids[batch, kv_pos]`."""
    for test in terms.tests(mask_mod):
        if test.primitive.name != "eq" or not jnp.issubdtype(_dtype(test.invars[0]), jnp.integer):
            continue
        parts = (terms.part(mask_mod, x) for x in test.invars)
        sides = {tuple(terms.arguments_read(side) - {BATCH}): side for side in parts}
        if sides.keys() == {(Q_POS,), (KV_POS,)}:
            return Segments(sides[Q_POS,], sides[KV_POS,], terms.without(mask_mod, [test]))
    return None


def window(mask_mod: Modifier) -> Window | None:
    """Finds the terms such as `kv_pos <= q_pos` and `q_pos - kv_pos < 1024` that keep a query's own position."""
    makers, found = terms.makers_of(mask_mod.jaxpr), []
    sides: dict[int, list[int]] = {1: [], -1: []}  # The bounds on `q_pos - kv_pos` and on its negative.
    for test in terms.tests(mask_mod):
        if test.primitive.name not in _COMPARISONS:
            continue
        a, b = (_linear(x, mask_mod.jaxpr.invars[-2:], makers) for x in test.invars)
        if a is None or b is None:
            continue
        sign, strictness = _COMPARISONS[test.primitive.name]
        q, kv, shift = (sign * (x - y) for x, y in zip(a, b, strict=True))
        if q in sides and kv == -q and shift + strictness <= 0:
            sides[q].append(-shift - strictness)
            found.append(test)
    if not found:
        return None
    return Window(min(sides[1], default=None), min(sides[-1], default=None), terms.without(mask_mod, found))


def _dtype(atom: Any) -> Any:
    return atom.aval.dtype


def _linear(atom: Any, positions: list[core.Var], makers: dict[Any, core.JaxprEqn]) -> tuple[int, ...] | None:
    """Returns an int32 as its multiples of `q_pos`, `kv_pos` and 1, or None if it is no such sum or might overflow."""
    if _dtype(atom) != jnp.int32:
        return None
    if not isinstance(atom, core.Var):
        form = (0, 0, int(atom.val))
    elif atom in positions:
        form = (int(atom is positions[0]), int(atom is positions[1]), 0)
    elif atom in makers and (sign := {"add": 1, "sub": -1}.get(makers[atom].primitive.name)):
        a, b = (_linear(x, positions, makers) for x in makers[atom].invars)
        if a is None or b is None:
            return None
        form = (a[0] + sign * b[0], a[1] + sign * b[1], a[2] + sign * b[2])
    else:
        return None
    return (
        form
        if max(abs(form[0]), abs(form[1]), abs(form[0] + form[1])) <= 1 and abs(form[2]) <= _LARGEST_SHIFT
        else None
    )
