"""Flash attention for every GPU from Ampere on."""

from jaxattn._backends.cuda import flash
from jaxattn._backends.cuda.sm80.plans import plan_backward, plan_forward
from jaxattn._backends.cuda.sm80.wide import WIDEST
from jaxattn._backends.target import Gpu
from jaxattn._problems import Arrays, Call, Mode, Shapes

__all__ = ["decline", "plan_backward", "plan_forward", "run"]


def decline(call: Call, shapes: Shapes, gpu: Gpu) -> str | None:
    return flash.decline(call, shapes, ("bfloat16", "float16", "float32"), WIDEST)


def run(call: Call, arrays: Arrays, gpu: Gpu) -> Arrays:
    return flash.run(call, arrays, gpu, plan_forward if call.mode is Mode.FORWARD else plan_backward)
