"""What the planners of the tangent kernels share; see attention/tangent.cuh."""

from typing import Any

import jax

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import LeftToXla, Target
from jaxattn._plan import Pointer
from jaxattn._problems import Call, Shapes, derivative, primal

_OPERANDS = ("query", "key", "value", "bias", "scale", "sinks")
"""The operands whose tangents the kernels take."""


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    """Why no kernel takes the call's tangents, or None."""
    others = [primal(name) for name in call.inputs if name != primal(name) and primal(name) not in _OPERANDS]
    if not others:
        return None
    what = "arrays that a modifier captures" if others[0] in call.problem.captured else others[0]
    return LeftToXla(f"the tangents of {what} have no kernel")


def copies(g: FlashGeometry, name: str) -> int:
    """How many arrays a kernel loads for an operand: 2 if it has a tangent, and otherwise 1."""
    return 1 + (derivative(name) in g.inputs)


def constants(g: FlashGeometry) -> Constants:
    has_tangents = {f"HAS_D_{name.upper()}": derivative(name) in g.inputs for name in _OPERANDS}
    return {**has_tangents, "TRUE_FLOAT32": g.is_true_float32}


def params(g: FlashGeometry) -> dict[str, Any]:
    """The fields of `TangentParams`."""
    heads, rows, columns = g.inputs["d_bias"].shape[1:] if "d_bias" in g.inputs else (0, 0, 0)
    return {
        **{name: g.optional(name) for name in ("out", "lse", "lse_lo", "d_sinks")},
        "d_bias": {"array": g.options.batched_array("d_bias"), "heads": heads, "rows": rows, "columns": columns},
        "d_scales": g.optional("d_scale"),
        "d_lse": Pointer("d_lse"),
    }


def results(g: FlashGeometry) -> dict[str, jax.ShapeDtypeStruct]:
    """The tangent pass's outputs."""
    return {derivative(name): g.results()[name] for name in ("out", "lse")}
