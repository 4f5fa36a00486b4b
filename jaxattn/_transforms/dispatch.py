"""Runs a call on the kernel that the registry chooses, at lowering, when the platform and shard shapes are known."""

import dataclasses
import functools
import warnings

from jaxattn._backends import registry
from jaxattn._backends.common.target import ANY_DEVICE, Target, Unusable
from jaxattn._backends.registry import Decision
from jaxattn._problems import Arrays, Call, Shapes, primal


def parts(call: Call, shapes: Shapes, target: Target) -> list[tuple[Call, Decision]]:
    """Returns the call with the registry's decision for it.

    A backward call that runs on a kernel becomes two if it wants the gradients of a modifier's captured arrays, and the
    kernel does not give them. They then have an entry of their own.
    """
    captured = tuple(name for name in call.outputs if primal(name) in call.problem.captured)
    rest = dataclasses.replace(call, outputs=tuple(name for name in call.outputs if name not in captured))
    decision = registry.choose(rest, shapes, target)
    if decision.entry.kernel is None or not captured:
        return [(call, decision)]
    if rest.outputs and decision.entry.gives_captured(call, shapes):
        return [(call, decision)]
    apart = dataclasses.replace(call, outputs=captured)
    last = apart, registry.choose(apart, shapes, target)
    return [(rest, decision), last] if rest.outputs else [last]


def run(target: Target, call: Call, arrays: Arrays) -> Arrays:
    """Runs the call on the best implementation that the target has for it."""
    outputs: Arrays = {}
    for part, decision in parts(call, arrays, target):
        outputs |= _run(part, decision, arrays, target)
    return outputs


def run_fallback(call: Call, arrays: Arrays) -> Arrays:
    """Runs the call in `jax.numpy`, whatever implementation it names."""
    return registry.fallback(call, arrays).run(call, arrays, ANY_DEVICE)


def _run(call: Call, decision: Decision, arrays: Arrays, target: Target) -> Arrays:
    if target.fault in decision.declined.values():
        _warn_once(target.fault)
    try:
        return decision.entry.run(call, arrays, target)
    except Unusable as error:
        if call.problem.implementation is not None:
            raise
        _warn_once(str(error))
    return run_fallback(call, arrays)


@functools.cache
def _warn_once(fault: str) -> None:
    warnings.warn(f"jaxattn is using its slower jax.numpy implementation: {fault}", RuntimeWarning, stacklevel=1)
