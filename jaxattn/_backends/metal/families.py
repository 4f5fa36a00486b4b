"""The two arms of the Metal kernels: what they take, and which planner gets a call."""

import dataclasses
import math

import numpy as np

from jaxattn._backends.cuda import flash as folding
from jaxattn._backends.cuda import scoring
from jaxattn._backends.cuda.geometry import Geometry
from jaxattn._backends.metal import entry_point, flash, handler, options, self_test, vector
from jaxattn._backends.target import Target
from jaxattn._problems import MAX_OFFSET, Arrays, Attention, Call, Mode, Shapes
from jaxattn._problems.decode import CACHES, Decode

_DTYPES = ("bfloat16", "float16", "float32")
_WIDEST_KEY, _WIDEST_VALUE = 576, 512
# A grid has fewer than 2^32 threads, and a row takes up to 32 of them.
_MOST_ROWS = 2**26
# Each call waits for the GPU, so small ones are better left on the CPU. This is a guess: no Mac has timed it.
_FEWEST_MULTIPLICATIONS = 2**28


def cpu_target() -> Target:
    """What lowering for the "cpu" platform means in this process."""
    return Target("metal", fault=handler.fault()) if handler.is_apple_silicon() else Target("cpu")


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    arm: str

    def decline(self, call: Call, shapes: Shapes, target: Target) -> str | None:
        problem = call.problem
        if target.name != "metal":
            return f"it needs the CPU platform of a Mac with Apple silicon, and the target is {target.name}"
        if not (type(problem) is Attention or isinstance(problem, Decode)):
            return f"there is no Metal kernel for {problem.op}"
        if isinstance(problem, Decode) and call.mode is not Mode.FORWARD:
            return f"the derivatives of {problem.op} have no kernel"
        return _decline_shapes(call, shapes) or _decline_modifiers(problem) or target.fault

    def run(self, call: Call, arrays: Arrays, target: Target) -> Arrays:
        """Raises `handler.Unusable` if the self-test fails or a kernel does not compile."""
        if fault := self_test.fault(self.arm):
            raise handler.Unusable(fault)
        if isinstance(call.problem, Decode):
            return vector.decode(call, arrays)

        def execute(g: Geometry, inputs: Arrays) -> Arrays:
            if call.mode is Mode.BACKWARD:
                return flash.backward(g, inputs, self.arm, call.outputs)
            is_short = self.arm == "matrix" and g.q_len <= vector.MOST_QUERIES
            return handler.run(vector.plan(g) if is_short else flash.plan_forward(g, self.arm), inputs)

        return folding.run_folded(call, arrays, execute)


MATRIX, SCALAR = Family("metal", "matrix"), Family("metal_scalar", "scalar")
BY_NAME = {family.name: family for family in (MATRIX, SCALAR)}


def _decline_shapes(call: Call, shapes: Shapes) -> str | None:
    problem = call.problem
    assert isinstance(problem, Attention)
    if (dtype := np.dtype(shapes["query"].dtype).name) not in _DTYPES:
        return f"the kernels take bfloat16, float16 and float32, not {dtype}"
    if not all(isinstance(size, int) for x in shapes.values() for size in x.shape):
        return "the kernels need concrete shapes, not symbolic ones"

    key_dim = sum(shapes[name].shape[-1] for name in ("query", "query_pe") if name in shapes)
    value_dim = shapes.get("value", shapes["key"]).shape[-1]
    if key_dim > _WIDEST_KEY or value_dim > _WIDEST_VALUE:
        widest = f"{_WIDEST_KEY} and {_WIDEST_VALUE}"
        return f"the kernels take keys and values up to {widest} wide, not {key_dim} and {value_dim}"

    batch, (q_len, heads, _) = call.batch_shape(shapes), shapes["query"].shape[-3:]
    kv_len = problem.capacity(shapes) if isinstance(problem, Decode) else shapes["key"].shape[-3]
    if (slots := math.prod(shapes["key"].shape[len(batch) : -2])) > MAX_OFFSET:
        return f"the kernels take sequences and pools of up to {MAX_OFFSET} tokens, not {slots}"
    rows = math.prod(batch) * heads * (max(q_len, kv_len if call.mode is Mode.BACKWARD else 0) + options.CELL)
    if rows > _MOST_ROWS:
        return f"one Metal grid covers up to {_MOST_ROWS} rows over all batch items and heads, and this call has {rows}"

    # An operand that only some batch items share comes with a table, and a plan has up to five buffers of its own.
    shared = [
        shapes[name].shape[: len(batch)] for name in (*CACHES, *scoring.shared_operands(problem)) if name in shapes
    ]
    buffers = len(shapes) + sum(math.prod(own) not in (1, math.prod(batch)) for own in shared) + 5
    if buffers > entry_point.MAX_BUFFERS:
        return f"a Metal kernel takes {entry_point.MAX_BUFFERS} arrays, and this call needs up to {buffers}"

    multiplications = math.prod(batch) * heads * q_len * kv_len * (key_dim + value_dim)
    if problem.implementation is None and multiplications < _FEWEST_MULTIPLICATIONS:
        return "the call is too small to be worth waiting for the GPU; implementation='metal' runs it there anyway"
    return None


def _decline_modifiers(problem: Attention) -> str | None:
    if reason := scoring.decline(problem):
        return reason
    return "a modifier computes in float64, which Metal lacks" if options.needs_float64(problem) else None
