"""`explain`: which implementation each call in a function gets, and why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxattn._backends.cuda import device
from jaxattn._backends.target import Target
from jaxattn._problems import Mode
from jaxattn._transforms import dispatch, primitive

_OTHER_TARGETS = ("cpu", "tpu", "rocm", "metal")


@dataclasses.dataclass(frozen=True)
class Choice:
    """The implementation chosen for one forward or backward call."""

    op: str
    """The function that was called, such as "dot_product_attention"."""
    backward: bool
    implementation: str
    """"cuda" for the Hopper kernels, "cuda_sm80" for the portable ones, "metal", "metal_scalar" or "xla"."""
    declined: dict[str, str]
    """Why each faster implementation was passed over, by name."""


class Explanation(tuple[Choice, ...]):
    """One `Choice` for each call, in program order. Prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "no jaxattn calls"
        rows = [("op", "pass", "implementation", "declined")]
        for choice in self:
            first, *rest = [f"{name}: {reason}" for name, reason in choice.declined.items()] or [""]
            rows.append((choice.op, "backward" if choice.backward else "forward", choice.implementation, first))
            rows += [("", "", "", reason) for reason in rest]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None) -> Explanation:
    """Says which implementation each jaxattn call in `fn` gets, and why each faster one declined.

    Nothing is compiled or run. A call in the body of a loop is listed once. Where kernels leave the gradients of a
    modifier's captured arrays to `jax.numpy`, that is listed as a backward call of its own.

    Args:
      fn: Any function that `jax.jit` accepts. Pass its gradient to see the backward calls too.
      *args: Its arguments: pytrees of arrays or of `jax.ShapeDtypeStruct`s.
      target: "sm_90", "sm_80", "sm_120", "cpu", "tpu", "metal" and so on; no such device is needed. By default,
        JAX's default device as this process finds it, with anything that is missing from the installation.

    Raises:
      ValueError: If a call names an implementation that cannot run it on the target.

    Example:
      >>> q = jax.ShapeDtypeStruct((1, 1024, 8, 128), "bfloat16")
      >>> [choice.implementation for choice in explain(dot_product_attention, q, q, q, target="sm_90")]
      ['cuda']
    """
    resolved = _default_target() if target is None else _named_target(target)
    choices = []
    for equation in _calls(jax.make_jaxpr(lambda *xs: fn(*xs))(*args).jaxpr):
        call = equation.params["call"]
        shapes = {name: x.aval for name, x in zip(call.inputs, equation.invars, strict=True)}
        for _, decision in dispatch.parts(call, shapes, resolved):  # type: ignore[arg-type]
            chosen = decision.kernels.name if decision.kernels else "xla"
            choices.append(Choice(call.problem.op, call.mode is Mode.BACKWARD, chosen, decision.declined))
    return Explanation(choices)


def _calls(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive is primitive.call_p:
            yield equation
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.ClosedJaxpr):
                yield from _calls(inner.jaxpr)
            elif isinstance(inner, core.Jaxpr):
                yield from _calls(inner)


def _default_target() -> Target:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    platform = getattr(chosen, "platform", chosen) or jax.default_backend()
    if platform == "gpu":
        platform = "cuda" if device.present_gpu() else "rocm"
    return dispatch.target_for(platform)


def _named_target(name: str) -> Target:
    if name == "cuda":
        return device.current_target()
    gpu = device.named_gpu(name) if isinstance(name, str) else None
    if gpu is None and name not in _OTHER_TARGETS:
        others = ", ".join(map(repr, ("cuda", *_OTHER_TARGETS)))
        raise ValueError(f"explain: target must be a GPU architecture such as 'sm_90', or {others}, but is {name!r}.")
    return Target(name, gpu)
