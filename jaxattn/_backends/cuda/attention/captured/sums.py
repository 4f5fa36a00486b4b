"""The host's side of attention/captured/: the sums to which a kernel adds the gradients of captured arrays."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._mods import emit
from jaxattn._plan import Launch, Pointer, Zero
from jaxattn._problems import Arrays, Attention, Call, Shapes, derivative

_ROUND = EntryPoint("attention/captured/round_sums.cu")
_ROUND_THREADS = 128
_SLOTS, _SUM_WORDS = 16, 13  # These must equal the sizes in exact_sums.cuh.
_AT_ONCE = 1 << 22, 1 << 27
"""The bounds on how many sums scratch memory may hold. Between them, it may hold one for each token of each head."""

UNUSED_CONSTANTS: Constants = {"READS": 0, "INDEXES_BY_SCORE": False}
UNUSED_PARAMS = {"sums": {"words": None, "count": 0}, "firsts": [0] * _SLOTS}


def wanted(call: Call) -> list[str]:
    """The captured arrays whose gradients the call gives."""
    return [name for name in call.problem.captured if derivative(name) in call.outputs]


def code_of(call: Call) -> emit.GradientCode:
    """Raises `emit.Unsupported` if the derivative by one of the `wanted` arrays cannot become C."""
    assert isinstance(call.problem, Attention) and call.problem.score_mod is not None
    return emit.captured_gradient_code(call.problem.score_mod, tuple(map(call.problem.captured.index, wanted(call))))


def most_at_once(g: FlashGeometry) -> int:
    """How many elements one launch can give the gradients of."""
    return min(max(g.batch * g.heads * (g.q_len + g.kv_len), _AT_ONCE[0]), _AT_ONCE[1])


@dataclasses.dataclass(frozen=True)
class Sums:
    """One sum for each element of the wanted arrays, which lie one after another."""

    call: Call
    geometry: FlashGeometry

    @property
    def launches(self) -> range:
        """For each launch that is needed, the first element that it covers."""
        total = sum(math.prod(x.shape) for x in self._arrays.values())
        return range(0, total, min(total, most_at_once(self.geometry)))

    def constants(self) -> Constants:
        code = code_of(self.call)
        return {"READS": code.reads, "INDEXES_BY_SCORE": code.indexes_by_score, "for_each_read": code.text}

    def params(self, first: int = 0) -> dict[str, Any]:
        """The fields of `CapturedSums`."""
        firsts = [self._places.get(name, 0) - first for name in self.call.problem.captured]
        count = min(self.launches.step, self.launches.stop - first)
        return {
            "sums": {"words": Pointer("captured_sums"), "count": count},
            "firsts": firsts + [0] * (_SLOTS - len(firsts)),
        }

    def around(self, steps: Sequence[Zero | Launch], first: int = 0) -> list[Zero | Launch]:
        """Clears the sums ahead of the steps that add to them, and rounds them afterwards."""
        params = {"sums": self.params(first)["sums"], "gradients": Pointer("captured_gradients"), "first": first}
        blocks = math.ceil(self.launches.step / _ROUND_THREADS)
        return [Zero("captured_sums"), *steps, _ROUND.launch({}, params, blocks=blocks, threads=_ROUND_THREADS)]

    def outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The buffers that the sums add to a plan's outputs."""
        return {
            "captured_gradients": jax.ShapeDtypeStruct((self.launches.stop,), np.float32),
            "captured_sums": jax.ShapeDtypeStruct((_SUM_WORDS, self.launches.step, 2), np.uint32),
        }

    def gradients(self, outputs: Arrays) -> Arrays:
        """Takes each array's gradient out of a plan's outputs."""
        parts = jax.numpy.split(outputs["captured_gradients"], list(self._places.values())[1:])
        return {
            derivative(name): part.reshape(x.shape) for (name, x), part in zip(self._arrays.items(), parts, strict=True)
        }

    @property
    def _arrays(self) -> Shapes:
        return {name: self.geometry.inputs[name] for name in wanted(self.call)}

    @property
    def _places(self) -> dict[str, int]:
        sizes = (math.prod(x.shape) for x in self._arrays.values())
        return dict(zip(self._arrays, itertools.accumulate(sizes, initial=0), strict=False))
