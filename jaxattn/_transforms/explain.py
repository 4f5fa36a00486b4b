"""`explain`: which implementation and kernel each call in a function gets, and why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxattn._backends import platforms
from jaxattn._problems import Implementation, Mode
from jaxattn._transforms import dispatch, primitive


@dataclasses.dataclass(frozen=True)
class Choice:
    """The implementation and kernel chosen for one pass of one call."""

    op: str
    """The function that was called, such as "dot_product_attention"."""
    backward: bool
    """Whether this is a backward pass."""
    implementation: Implementation
    """`"cuda"` for the Hopper kernels, `"cuda_sm80"` for the portable ones, `"metal"`, `"metal_scalar"` or `"xla"`."""
    declined: dict[str, str]
    """Why each faster implementation was passed over, by name."""
    kernel: str | None = None
    """The kernel's name in a profile; of a pass with several kernels, the main one's. None for `"xla"`."""
    tangent: bool = False
    """Whether this is the tangent of forward-mode differentiation, as in `jax.jvp`."""


class Explanation(tuple[Choice, ...]):
    """One `Choice` for each pass of each call, in program order. Prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "no jaxattn calls"
        rows = [("op", "pass", "implementation", "kernel", "declined")]
        for choice in self:
            first, *rest = [f"{name}: {reason}" for name, reason in choice.declined.items()] or [""]
            label = "tangent" if choice.tangent else "backward" if choice.backward else "forward"
            rows.append((choice.op, label, choice.implementation, choice.kernel or "", first))
            rows += [("", "", "", "", reason) for reason in rest]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """Says which implementation and kernel each jaxattn call in `fn` gets, and why each faster one declined.

    Nothing is compiled or run. A call in the body of a loop is listed once. Where kernels leave the gradients of a
    modifier's captured arrays to `jax.numpy`, that is listed as a backward call of its own.

    Args:
      fn: Any function that `jax.jit` accepts. Pass its gradient to see the backward calls too.
      *args: Its positional arguments: pytrees of arrays or of `jax.ShapeDtypeStruct`s.
      target: "sm_90", "sm_80", "sm_120", "cpu", "tpu", "metal" and so on; no such device is needed. By default,
        JAX's default device as this process finds it, with anything that is missing from the installation.
      **kwargs: Its keyword arguments. A `jax.ShapeDtypeStruct` among them stands for an array, and all else is
        passed as it is, so static options such as `is_causal=True` work.

    Returns:
      The choices, which print as a table.

    Raises:
      ValueError: If a call names an implementation that cannot run it on the target.

    Example:
      >>> q = jax.ShapeDtypeStruct((1, 1024, 8, 128), "bfloat16")
      >>> (choice,) = explain(dot_product_attention, q, q, q, is_causal=True, target="sm_90")
      >>> choice.implementation, choice.kernel
      ('cuda', 'jaxattn_attention_sm90_forward')
    """
    resolved = platforms.default_target() if target is None else platforms.named_target(target)
    leaves, tree = jax.tree.flatten(kwargs)
    abstract = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}

    def traced(args: tuple[Any, ...], arrays: dict[int, jax.Array]) -> Any:
        return fn(*args, **jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)]))

    choices = []
    for equation in _calls(jax.make_jaxpr(traced)(args, abstract).jaxpr):
        call = equation.params["call"]
        shapes = {name: x.aval for name, x in zip(call.inputs, equation.invars, strict=True)}
        for _, decision in dispatch.parts(call, shapes, resolved):  # type: ignore[arg-type]
            entry, backward, tangent = decision.entry, call.mode is Mode.BACKWARD, call.mode is Mode.TANGENT
            choices.append(
                Choice(call.problem.op, backward, entry.family.name, decision.declined, entry.kernel, tangent)
            )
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
