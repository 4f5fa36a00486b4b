"""The second-order terms in the derivative of a backward or tangent pass. They run in `jax.numpy`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn._problems import Arrays, Call
from jaxattn._transforms import primitive

REASON = "second-order terms have no kernel"


def terms(call: Call, arrays: Arrays, moves: Arrays) -> Arrays:
    """Returns the tangents of a pass's outputs, given those of some of its operands and saved results."""

    # With the checkpoint, reverse mode computes nothing here unless the terms turn out to be needed.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def differentiate(arrays: Arrays, moves: Arrays) -> Arrays:
        moving = {name: arrays[name] for name in moves}
        return jax.jvp(lambda moving: primitive.on_jax_numpy(call, arrays | moving), (moving,), (moves,))[1]

    moved = differentiate(arrays, moves)
    return dict(zip(moved, marker_p.bind(*moved.values(), call=call), strict=True))


def _mark_nonzero(arrays: Sequence[Any], call: Call) -> list[Any]:
    nonzero = [x for x in arrays if not isinstance(x, ad.Zero)]
    marked = iter(marker_p.bind(*nonzero, call=call) if nonzero else ())
    return [x if isinstance(x, ad.Zero) else next(marked) for x in arrays]


marker_p = Primitive("jaxattn_second_order")
"""An identity that stays with the terms through every transformation, so that `explain` can list them."""
marker_p.multiple_results = True
marker_p.def_impl(lambda *arrays, call: arrays)
marker_p.def_abstract_eval(lambda *avals, call: avals)
mlir.register_lowering(marker_p, lambda context, *arrays, call: arrays)
batching.primitive_batchers[marker_p] = lambda arrays, axes, call: (marker_p.bind(*arrays, call=call), axes)
ad.primitive_jvps[marker_p] = lambda arrays, moves, call: (_mark_nonzero(arrays, call), _mark_nonzero(moves, call))
ad.primitive_transposes[marker_p] = lambda cotangents, *arrays, call: [
    x if ad.is_undefined_primal(array) else None
    for x, array in zip(_mark_nonzero(cotangents, call), arrays, strict=True)
]
