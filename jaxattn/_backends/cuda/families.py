"""The two families of CUDA kernels, and the planner that each has for each op."""

import dataclasses
from collections.abc import Mapping
from typing import Protocol

from jaxattn._backends.cuda import decode, mla, quantized, sm80, sm90, weights
from jaxattn._backends.cuda.sm90.wide import latent_decode
from jaxattn._backends.cuda.sparse import hopper as sparse_sm90
from jaxattn._backends.cuda.sparse import portable as sparse_sm80
from jaxattn._backends.target import Gpu, Target
from jaxattn._problems import Arrays, Attention, AttentionWithWeights, Call, Problem, Shapes
from jaxattn._problems.decode import Decode, MlaDecode, MlaDecodePartials
from jaxattn._problems.mla import MlaAttention, SparseMla
from jaxattn._problems.quantized import QuantizedMatmul


class Planner(Protocol):
    """One op on one family of kernels."""

    def decline(self, call: Call, shapes: Shapes, gpu: Gpu) -> str | None:
        """Why these kernels cannot run the call, or None. Compiles nothing."""

    def run(self, call: Call, arrays: Arrays, gpu: Gpu) -> Arrays:
        """Traces the call: its custom call, and any reshaping around it."""


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    archs: range
    needs: str
    planners: Mapping[type[Problem], Planner]

    def decline(self, call: Call, shapes: Shapes, target: Target) -> str | None:
        if target.gpu is None:
            return target.fault or f"it needs an NVIDIA GPU, and the target is {target.name}"
        if target.gpu.arch not in self.archs:
            return f"{self.needs}, and the target is {target.name}"
        planner = self.planners.get(type(call.problem))
        if planner is None:
            return f"this family has no kernel for {call.problem.op}"
        return planner.decline(call, shapes, target.gpu) or target.fault

    def run(self, call: Call, arrays: Arrays, target: Target) -> Arrays:
        assert target.gpu is not None
        return self.planners[type(call.problem)].run(call, arrays, target.gpu)


HOPPER = Family(
    "cuda",
    range(90, 91),
    "the Hopper kernels need sm_90",
    {
        Attention: sm90,
        MlaAttention: mla.HOPPER,
        SparseMla: sparse_sm90,
        **dict.fromkeys((MlaDecode, MlaDecodePartials), latent_decode),
    },
)
PORTABLE = Family(
    "cuda_sm80",
    range(80, 1000),
    "the portable kernels need sm_80 or later",
    {
        Attention: sm80,
        AttentionWithWeights: weights,
        QuantizedMatmul: quantized,
        MlaAttention: mla.PORTABLE,
        SparseMla: sparse_sm80,
        **dict.fromkeys((Decode, MlaDecode, MlaDecodePartials), decode),
    },
)
