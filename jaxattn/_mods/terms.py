"""Takes a `mask_mod` apart as an AND of terms, and evaluates a part on a grid of its arguments."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxattn._mods import jaxprs, tracing
from jaxattn._mods.fingerprint import fingerprint
from jaxattn._problems import Modifier

BATCH, HEAD, Q_POS, KV_POS = range(4)
"""The scalar arguments of a `mask_mod`, which follow its captured arrays."""


def tests(mask_mod: Modifier) -> list[core.JaxprEqn]:
    """Returns the equations that compute the terms."""
    makers, ands, found = makers_of(mask_mod.jaxpr), _ands(mask_mod.jaxpr), []
    pending = jaxprs.variables(mask_mod.jaxpr.outvars)
    while pending:
        if (atom := pending.pop()) in ands:
            pending += jaxprs.variables(makers[atom].invars)
        elif atom in makers:
            found.append(makers[atom])
    return found


def without(mask_mod: Modifier, dropped: Sequence[core.JaxprEqn]) -> Modifier | None:
    """Returns the AND of the terms that these equations do not compute, or None if there are none."""
    return select(mask_mod, lambda term: not any(term is equation.outvars[0] for equation in dropped))


def select(mask_mod: Modifier, is_wanted: Callable[[Any], bool]) -> Modifier | None:
    """Returns the AND of the wanted terms, or None if there are none. It takes the same arguments."""
    jaxpr = mask_mod.jaxpr
    equations, ands = list(jaxpr.eqns), _ands(jaxpr)

    def reduced(atom: Any) -> Any:
        if not isinstance(atom, core.Var) or atom not in ands:
            return atom if is_wanted(atom) else None
        terms = [term for term in map(reduced, equations[ands[atom]].invars) if term is not None]
        if len(terms) < 2:
            return terms[0] if terms else None
        equations[ands[atom]] = equations[ands[atom]].replace(invars=terms)
        return atom

    result = reduced(jaxpr.outvars[0])
    return None if result is None else _computing(result, jaxpr.replace(eqns=equations), mask_mod.captured)


def part(mask_mod: Modifier, atom: Any) -> Modifier:
    """Returns the function of the same arguments that gives one of the intermediate values."""
    return _computing(atom, mask_mod.jaxpr, mask_mod.captured)


def makers_of(jaxpr: core.Jaxpr) -> dict[Any, core.JaxprEqn]:
    return {x: equation for equation in jaxpr.eqns for x in equation.outvars}


def arguments_read(modifier: Modifier) -> set[int]:
    jaxpr = modifier.jaxpr
    read = set(jaxprs.variables([*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]))
    return {i for i, x in enumerate(jaxpr.invars[-4:]) if x in read}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def tabulate(
    modifier: Modifier, batch: Sequence[int], heads: int, positions: tuple[range, range], *captured: jax.Array
) -> jax.Array:
    """Evaluates a modifier as `[..., H, queries, keys]`. The batch and the heads get size 1 unless it reads them."""
    read = arguments_read(modifier)
    batch = batch if BATCH in read else [1] * len(batch)
    coordinates = [range(math.prod(batch)), range(heads if HEAD in read else 1), *positions]
    evaluate: Callable[..., jax.Array] = functools.partial(tracing.evaluate, modifier, *captured)
    for axis in reversed(range(4)):
        evaluate = jax.vmap(evaluate, [0 if i == axis else None for i in range(4)])
    axes = tracing.varying_axes(captured)
    table = evaluate(*(tracing.vary(jnp.arange(x.start, x.stop, x.step, np.int32), axes) for x in coordinates))
    return table.reshape(*batch, *table.shape[1:])


def _ands(jaxpr: core.Jaxpr) -> dict[Any, int]:
    """Returns the index of the equation of each AND that at most one other uses."""
    uses = collections.Counter(x for equation in jaxpr.eqns for x in jaxprs.variables(equation.invars))
    return {x.outvars[0]: i for i, x in enumerate(jaxpr.eqns) if x.primitive.name == "and" and uses[x.outvars[0]] <= 1}


def _computing(atom: Any, jaxpr: core.Jaxpr, captured: tuple[str, ...]) -> Modifier:
    program, _ = jaxprs.pruned(jaxpr.replace(outvars=[atom]))
    return Modifier(program, captured, *fingerprint(program))
