"""Turns a user's function of scalars into a `Modifier`, and evaluates one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._mods import hidden_pairs, hoisting, jaxprs, retyping, strictness
from jaxattn._mods.fingerprint import fingerprint
from jaxattn._mods.hoisting_values import Parts
from jaxattn._mods.jaxprs import vary, varying_axes
from jaxattn._problems import Arrays, Modifier

__all__ = ["evaluate", "trace", "vary", "varying_axes"]

Signature = tuple[Callable[..., jax.Array], Sequence[np.dtype]]


def trace(functions: Mapping[str, Signature], beside: Arrays) -> tuple[dict[str, Modifier], Arrays]:
    """Traces each function on scalars of the given dtypes. Returns the modifiers and all the arrays they capture.

    Inside `shard_map` a back end gets operands that all vary over the same mesh axes, so the scalars are traced as
    varying over every axis that the other operands (`beside`) or the captured arrays do.
    """
    axes = varying_axes(beside.values())
    while True:
        modifiers: dict[str, Modifier] = {}
        captured: Arrays = {}
        for name, (fn, dtypes) in functions.items():
            with jax.disable_jit(False):  # With jit disabled, loops would be unrolled.
                parts = _stage(fn, dtypes, axes)
                arrays = _captured_arrays(parts)
                names = tuple(f"{name}_{i}" for i in range(len(arrays)))
                modifiers[name] = Modifier(parts.rest, names, *fingerprint(parts.rest))
            captured.update(zip(names, arrays, strict=True))
        if (found := varying_axes(captured.values())) <= axes:
            return modifiers, captured
        axes |= found


def evaluate(modifier: Modifier, *args: jax.Array, is_visible: jax.Array | None = None) -> jax.Array:
    """Runs a modifier in `jax.numpy` on its captured arrays, then its scalars.

    Where `is_visible` is false, a `score_mod`'s result is meaningless.
    """
    program = retyping.for_arguments(modifier.jaxpr, args)
    if is_visible is not None and any(jnp.issubdtype(x.dtype, jnp.floating) for x in args[: len(modifier.captured)]):
        args = (is_visible, *args)
        program = jax.make_jaxpr(functools.partial(hidden_pairs.guarded, program))(*args)
    (result,) = strictness.evaluate(program, args)
    return result


def _stage(fn: Callable[..., jax.Array], dtypes: Sequence[np.dtype], axes: frozenset[Any]) -> Parts:
    # Each equation remembers the mesh that it was traced under, but Explicit axes are Manual by the time it runs.
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if mesh.manual_axes else jax.sharding.AbstractMesh((), ())):
        scalars = jax.make_jaxpr(lambda: [vary(jnp.zeros((), dtype), axes) for dtype in dtypes])().out_avals
        try:
            # make_jaxpr caches on the function's identity, and would return what a closure held last time.
            program = jax.make_jaxpr(lambda *xs: fn(*xs))(*scalars)
        except TypeError:
            if not axes:
                raise
            # JAX refuses a loop whose carry starts as a number and comes to vary. The scalars vary by no choice of the
            # user's, so such a loop is unrolled.
            program = jax.make_jaxpr(jax.disable_jit()(fn))(*scalars)
        return hoisting.split(program)


def _captured_arrays(parts: Parts) -> list[jax.Array]:
    """Runs the part of a modifier that does not depend on its arguments.

    It runs under the caller's transformations, as `lax.axis_index` and the gradient of a replicated array require. As
    one program it holds its Python numbers as constants, where each eager step would send its own to the device.
    """
    consts, sources = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in parts.consts], parts.sources
    program, _ = jaxprs.pruned(parts.once, [number for number, source in enumerate(sources) if source is None])
    has_work = program.eqns or program.outvars
    computed = iter(_run(Modifier(program, (), *fingerprint(program)), *consts) if has_work else ())
    return [next(computed) if source is None else consts[source] for source in sources]


@functools.partial(jax.jit, static_argnums=0)
def _run(program: Modifier, *arrays: jax.Array) -> list[jax.Array]:
    # Any result may be a threshold, and strict steps cost nothing where they run once.
    return strictness.evaluate(program.jaxpr, arrays, results_decide=True)
