"""`explain`: which implementation and kernel each call in a function gets, and why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxattn._backends import platforms
from jaxattn._problems import Call, Implementation, Mode
from jaxattn._transforms import dispatch, second_order


@dataclasses.dataclass(frozen=True)
class Choice:
    """The implementation and kernel chosen for one pass of one call: a row of what `explain` returns."""

    op: str
    """The function that was called, such as `"dot_product_attention"`."""
    backward: bool
    """Whether this is a backward pass."""
    implementation: Implementation
    """`"cuda"` for the Hopper kernels, `"cuda_sm80"` for the portable ones, `"metal"`, `"metal_scalar"` or `"xla"`."""
    declined: dict[str, str]
    """For each faster implementation, by name, the reason why it cannot run the call."""
    kernel: str | None = None
    """The kernel's name in a profile, or None for `"xla"`. A backward pass of several goes by its dK and dV kernel."""
    tangent: bool = False
    """Whether this is the tangent of forward-mode differentiation, as in `jax.jvp`."""
    second_order: bool = False
    """Whether these are the second-order terms in the derivative of a backward pass or a tangent, not that pass."""


class Explanation(tuple[Choice, ...]):
    """What `explain` returns: a tuple with one `Choice` for each pass of each call, which prints as a table."""

    def __str__(self) -> str:
        """Formats the choices as a table, with one line for each reason to decline."""
        if not self:
            return "no jaxattn calls"
        rows = [("op", "pass", "implementation", "kernel", "declined")]
        for choice in self:
            first, *rest = [f"{name}: {reason}" for name, reason in choice.declined.items()] or [""]
            label = "tangent" if choice.tangent else "backward" if choice.backward else "forward"
            label += ", second order" * choice.second_order
            rows.append((choice.op, label, choice.implementation, choice.kernel or "", first))
            rows += [("", "", "", "", reason) for reason in rest]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """Shows which kernel each jaxattn call in a function gets, and why a call falls back to a slower one.

    It only traces `fn`: nothing is compiled or run. Calls are listed in program order, and a call in the body of a loop
    is listed once. Where the backward kernel does not give the gradients of a modifier's captured arrays, they are
    listed as a backward call of their own. A derivative of a derivative lists each pass that it runs, and its
    second-order terms.

    Args:
      fn: Any function that `jax.jit` accepts. Pass its gradient to see the backward calls too.
      *args: The positional arguments of `fn`: pytrees of arrays or of `jax.ShapeDtypeStruct`s.
      target: The device to answer for: `"sm_90"`, `"sm_80"`, `"sm_120"`, `"metal"`, `"cpu"`, `"tpu"` and so on. No such
        device is needed. By default it is JAX's default device, and the answer allows for anything that is missing from
        this installation.
      **kwargs: The keyword arguments of `fn`. A `jax.ShapeDtypeStruct` among them stands for an array. All else is
        passed as it is, so static options such as `is_causal=True` work.

    Returns:
      A tuple with one `Choice` for each pass of each call, which prints as a table.

    Raises:
      ValueError: If `target` is unknown, or a call names an implementation that cannot run it on the target.

    Examples:
      >>> import jax
      >>> import jaxattn
      >>> q = jax.ShapeDtypeStruct((1, 1024, 8, 128), "bfloat16")
      >>> (choice,) = jaxattn.explain(jaxattn.dot_product_attention, q, q, q, is_causal=True, target="sm_90")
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
        backward, tangent = call.mode is Mode.BACKWARD, call.mode is Mode.TANGENT
        if equation.primitive is second_order.marker_p:
            wanted = call.problem.implementation or ("metal" if resolved.name == "metal" else "cuda")
            declined = {} if wanted == "xla" else {str(wanted): second_order.REASON}
            choices.append(Choice(call.problem.op, backward, "xla", declined, None, tangent, second_order=True))
            continue
        shapes = {name: x.aval for name, x in zip(call.inputs, equation.invars, strict=True)}
        for _, decision in dispatch.parts(call, shapes, resolved):  # type: ignore[arg-type]
            entry = decision.entry
            choices.append(
                Choice(call.problem.op, backward, entry.family.name, decision.declined, entry.kernel, tangent)
            )
    return Explanation(choices)


def _calls(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if isinstance(equation.params.get("call"), Call):
            yield equation
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.ClosedJaxpr):
                yield from _calls(inner.jaxpr)
            elif isinstance(inner, core.Jaxpr):
                yield from _calls(inner)
