"""Chooses the back end for a call. This happens at lowering, where platform and per-shard shapes are known."""

import dataclasses
import functools
import warnings

from jaxattn._backends import xla
from jaxattn._backends.cuda import device, families, nvrtc
from jaxattn._backends.metal import families as metal
from jaxattn._backends.metal.handler import Unusable
from jaxattn._backends.target import LeftToXla, Target
from jaxattn._problems import Arrays, Attention, Call, Mode, Shapes, primal

_Family = families.Family | metal.Family

# The kernels that each value of `implementation` may use, fastest first.
_CANDIDATES: dict[str | None, tuple[_Family, ...]] = {
    None: (families.HOPPER, families.PORTABLE),
    "cuda": (families.HOPPER, families.PORTABLE),
    "cuda_sm80": (families.PORTABLE,),
    "metal": (metal.MATRIX,),
    "metal_scalar": (metal.SCALAR,),
    "xla": (),
}


@dataclasses.dataclass(frozen=True)
class Decision:
    kernels: _Family | None
    """None stands for `jax.numpy`."""
    declined: dict[str, str]


def target_for(platform: str) -> Target:
    if platform == "cpu":
        return metal.cpu_target()
    return device.current_target() if platform == "cuda" else Target(platform)


def decide(call: Call, shapes: Shapes, target: Target) -> Decision:
    """Raises if the caller named an implementation that cannot run the call."""
    requested = call.problem.implementation
    declined: dict[str, str] = {}
    for family in _CANDIDATES["metal" if requested is None and target.name == "metal" else requested]:
        reason = "forward mode has no kernel" if call.mode is Mode.TANGENT else family.decline(call, shapes, target)
        if reason is None:
            return Decision(family, declined)
        declined[family.name] = reason
    if requested not in (None, "xla") and not any(isinstance(reason, LeftToXla) for reason in declined.values()):
        reasons = "; ".join(dict.fromkeys(declined.values()))
        raise ValueError(f"{call.problem.op}: implementation={requested!r} cannot run this call: {reasons}.")
    return Decision(None, declined)


def parts(call: Call, shapes: Shapes, target: Target) -> list[tuple[Call, Decision]]:
    """The call with its decision; or two, where kernels leave the gradients of a modifier's arrays to `jax.numpy`."""
    left = tuple(
        name for name in call.outputs if isinstance(call.problem, Attention) and primal(name) in call.problem.captured
    )
    rest = dataclasses.replace(call, outputs=tuple(name for name in call.outputs if name not in left))
    decision = decide(rest, shapes, target)
    if decision.kernels is None or not left:
        return [(call, decision)]
    reason = "the gradients of arrays that a modifier captures have no kernel"
    handed_over = dataclasses.replace(call, outputs=left), Decision(None, {decision.kernels.name: reason})
    return [(rest, decision), handed_over] if rest.outputs else [handed_over]


def run(platform: str, call: Call, arrays: Arrays) -> Arrays:
    target = target_for(platform)
    outputs: Arrays = {}
    for part, decision in parts(call, arrays, target):
        outputs |= _run(part, decision, arrays, target)
    return outputs


def _run(call: Call, decision: Decision, arrays: Arrays, target: Target) -> Arrays:
    if decision.kernels is not None:
        try:
            return decision.kernels.run(call, arrays, target)
        except (nvrtc.CompileError, Unusable) as error:
            if call.problem.implementation is not None:
                raise
            _warn_once(str(error))
    elif target.fault in decision.declined.values():
        _warn_once(target.fault)
    return xla.run(call, arrays)


@functools.cache
def _warn_once(fault: str) -> None:
    warnings.warn(f"jaxattn is using its slower jax.numpy implementation: {fault}", RuntimeWarning, stacklevel=1)
