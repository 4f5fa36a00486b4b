"""Plans `dot_product_attention` for the Hopper kernels."""

from jaxattn._backends.cuda import flash
from jaxattn._backends.cuda.sm90.backward import plan_backward
from jaxattn._backends.cuda.sm90.forward import plan_forward
from jaxattn._backends.target import Gpu
from jaxattn._problems import Arrays, Call, Mode, Shapes


def decline(call: Call, shapes: Shapes, gpu: Gpu) -> str | None:
    return flash.decline(call, shapes, ("bfloat16", "float16"), takes_options=True)


def run(call: Call, arrays: Arrays, gpu: Gpu) -> Arrays:
    return flash.run(call, arrays, gpu, plan_forward if call.mode is Mode.FORWARD else plan_backward)
