"""An entry of the registry: what a kernel supports, and the one check of a call against that."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxattn._backends.common import score_options
from jaxattn._backends.common.target import LeftToXla, Target
from jaxattn._problems import Arrays, Attention, Call, Implementation, Mode, Problem, Shapes

Decline = Callable[[Call, Shapes, Target], str | None]
"""Says why a kernel cannot run a call, or gives None. It compiles nothing."""
Run = Callable[[Call, Arrays, Target], Arrays]
"""Traces a call: its custom call, and any reshaping around that."""

# If any of these axes or a batch axis has size 0, a call has nothing to multiply.
_WORK_AXES = {"q_len", "heads", "kv_len", "pages", "page_size", "table", "topk", "in_features", "out_features"}
_WORK_AXES |= {"tokens", "slots", "experts", "sequences"}


@dataclasses.dataclass(frozen=True)
class Family:
    """The kernels behind one value of `implementation`."""

    name: Implementation
    label: str
    """What messages call them, as in "the Hopper kernels"."""
    obstacle: Callable[[Target], str | None]
    """Says why they cannot run on a target's hardware, or gives None."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """One kernel, with everything that it supports. A call that needs anything else is declined."""

    family: Family
    kernel: str | None
    """The name that a profile shows, or None for `jax.numpy`.

    A backward pass of several kernels goes by the one that gives dK and dV.
    """
    run: Run
    _: dataclasses.KW_ONLY
    problems: tuple[type[Problem], ...]
    """The exact types. A subclass is another op, and must be listed too."""
    passes: tuple[Mode, ...]
    takes: frozenset[str]
    """The operands, results and static options that it handles; see `Call.features`."""
    for_captured: bool = False
    """Whether the kernel gives the gradients of the arrays that a `score_mod` captures, which then are all it gives."""
    gives_captured: Callable[[Call, Shapes], bool] = lambda call, shapes: False
    """For any other kernel, whether it gives those gradients too in a call that it takes."""
    dtypes: tuple[str, ...] | None = None
    """The dtypes that the queries may have. None allows all."""
    max_dims: tuple[int, int] | None = None
    """The largest head dim of the keys, with MLA's rotary columns, and that of the values."""
    max_tokens: int | None = None
    """The most queries, and the most keys, in one sequence."""
    limits: Decline | None = None
    """Any further conditions. It sees only calls that meet all the others and are not empty."""

    def decline(self, call: Call, shapes: Shapes, target: Target) -> str | None:
        """Why the kernel cannot run a call of one of its `problems` and `passes` on its hardware, or None."""
        subject = f"the {self.family.label} kernels" if self.kernel else "the jax.numpy forms"
        if unknown := sorted(call.features - self.takes):
            return f"{subject} do not take {', '.join(unknown)} in {call.problem.op}"
        if self.kernel is None:
            return None
        return (
            self._decline_arrays(subject, shapes)
            or (score_options.decline(call.problem) if isinstance(call.problem, Attention) else None)
            or (LeftToXla("the call is empty, so its results are constants") if _is_empty(call, shapes) else None)
            or (self.limits(call, shapes, target) if self.limits else None)
            or target.fault
        )

    def _decline_arrays(self, subject: str, shapes: Shapes) -> str | None:
        if self.dtypes and (dtype := np.dtype(shapes["query"].dtype).name) not in self.dtypes:
            return f"{subject} take {', '.join(self.dtypes[:-1])} and {self.dtypes[-1]}, not {dtype}"
        if not all(isinstance(size, int) for x in shapes.values() for size in x.shape):
            return "the kernels need concrete shapes, not symbolic ones"
        if self.max_dims is not None:
            head_dim = sum(shapes[name].shape[-1] for name in ("query", "query_pe") if name in shapes)
            value_dim = shapes.get("value", shapes["query"]).shape[-1]
            if head_dim > self.max_dims[0] or value_dim > self.max_dims[1]:
                most = f"{self.max_dims[0]} for keys and {self.max_dims[1]} for values"
                return f"{subject} take head dims up to {most}, not {head_dim} and {value_dim}"
        if self.max_tokens is not None:
            tokens = max(shapes["query"].shape[-3], shapes["key"].shape[-3])
            if tokens > self.max_tokens:
                return f"{subject} take sequences of up to {self.max_tokens} tokens, not {tokens}"
        return None


def _is_empty(call: Call, shapes: Shapes) -> bool:
    batch = call.batch_shape(shapes)
    return 0 in batch or any(
        size == 0 and axis in _WORK_AXES
        for name in call.inputs
        for axis, size in zip(call.axes(name), shapes[name].shape[len(batch) :], strict=True)
    )
