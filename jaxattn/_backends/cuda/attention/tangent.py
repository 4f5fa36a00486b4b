"""What the planners of the tangent kernels share; see attention/tangent.cuh."""

from typing import Any

import jax

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.target import LeftToXla, Target
from jaxattn._mods import emit
from jaxattn._plan import Pointer
from jaxattn._problems import Attention, Call, Shapes, derivative, primal

_OPERANDS = ("query", "key", "value", "bias", "scale", "sinks")
"""The operands that can have tangents, besides the arrays that a `score_mod` captures."""
_CAPTURED_SLOTS = 16  # This must equal CAPTURED_SLOTS in attention/tangent.cuh.


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    """Why no kernel takes the call's tangents, or None."""
    assert isinstance(call.problem, Attention)
    known = (*_OPERANDS, *call.problem.captured)
    if unknown := [primal(name) for name in call.inputs if name != primal(name) and primal(name) not in known]:
        return f"the tangent kernels take no tangent of {unknown[0]}"
    try:
        _captured_code(call.problem, shapes)
    except emit.Unsupported as error:
        return LeftToXla(f"the tangent of score_mod by the arrays that it captures uses what no kernel can do: {error}")
    return None


def copies(g: FlashGeometry, name: str) -> int:
    """How many arrays a kernel loads for an operand: 2 if it has a tangent, and otherwise 1."""
    return 1 + (derivative(name) in g.inputs)


def constants(g: FlashGeometry) -> Constants:
    has_tangents = {f"HAS_D_{name.upper()}": derivative(name) in g.inputs for name in _OPERANDS}
    return {**has_tangents, **_captured_code(g.problem, g.inputs), "TRUE_FLOAT32": g.is_true_float32}


def params(g: FlashGeometry) -> dict[str, Any]:
    """The fields of `TangentParams`."""
    heads, rows, columns = g.inputs["d_bias"].shape[1:] if "d_bias" in g.inputs else (0, 0, 0)
    slots = [*g.problem.captured, *[""] * _CAPTURED_SLOTS][:_CAPTURED_SLOTS]
    return {
        **{name: g.optional(name) for name in ("out", "lse", "lse_lo", "d_sinks")},
        "d_bias": {"array": g.options.batched_array("d_bias"), "heads": heads, "rows": rows, "columns": columns},
        "d_captured": [g.options.batched_array(derivative(name)) for name in slots],
        "d_scales": g.optional("d_scale"),
        "d_lse": Pointer("d_lse"),
    }


def results(g: FlashGeometry) -> dict[str, jax.ShapeDtypeStruct]:
    """The tangent pass's outputs."""
    return {derivative(name): g.results()[name] for name in ("out", "lse")}


def _captured_code(problem: Attention, inputs: Shapes) -> Constants:
    """The source of `score_mod_tangent`, if any array that the `score_mod` captures has a tangent."""
    slots = tuple(slot for slot, name in enumerate(problem.captured) if derivative(name) in inputs)
    if problem.score_mod is None or not slots:
        return {"HAS_D_CAPTURED": False}
    code = emit.tangent_code(problem.score_mod, slots, _CAPTURED_SLOTS)
    return {"HAS_D_CAPTURED": True, "score_mod_tangent": code.text}
