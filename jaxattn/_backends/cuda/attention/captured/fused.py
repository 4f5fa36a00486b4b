"""Decides when attention/sm90/backward_fused.cu gives the gradients of captured arrays from its own dS."""

import math

from jaxattn._backends.cuda.attention import flash
from jaxattn._backends.cuda.attention.captured import sums
from jaxattn._mods import emit
from jaxattn._problems import Call, Shapes, derivative

_MOST_READS = 4
"""Each read takes a register for the whole of a tile, and its own copy of the code that sums."""


def gives_captured(call: Call, shapes: Shapes) -> bool:
    """Whether the kernel gives all of the call's outputs."""
    try:
        code = sums.code_of(call)
    except emit.Unsupported:
        return False
    g, outputs = flash.geometry_of(call, shapes), call.output_shapes(shapes)
    return (
        0 < code.reads <= _MOST_READS
        and code.adds_along_lines
        and g.problem.soft_cap is None  # With any slope but 1, the kernel's dS is not the gradient by the final score.
        and "bias" not in shapes  # The kernel cannot keep the bias long enough to tell which pairs it hides.
        and sum(math.prod(outputs[derivative(name)]) for name in sums.wanted(call)) <= sums.most_at_once(g)
    )
