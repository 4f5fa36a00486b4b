"""Plans `dot_product_attention` for the Hopper kernels."""

import functools

from jaxattn._backends.cuda import flash
from jaxattn._backends.cuda.sm90 import backward, bias_terms, forward
from jaxattn._backends.cuda.sm90.wide import backward as wide_backward
from jaxattn._backends.cuda.sm90.wide import forward as wide_forward
from jaxattn._backends.cuda.sm90.wide.roles import WIDEST
from jaxattn._backends.target import Gpu
from jaxattn._problems import Arrays, Call, Mode, Shapes

_WIDEST_FOR_ONE_WARPGROUP = 256


def decline(call: Call, shapes: Shapes, gpu: Gpu) -> str | None:
    return flash.decline(call, shapes, ("bfloat16", "float16"), WIDEST)


def run(call: Call, arrays: Arrays, gpu: Gpu) -> Arrays:
    is_wide = max(arrays["query"].shape[-1], arrays["value"].shape[-1]) > _WIDEST_FOR_ONE_WARPGROUP
    if call.mode is Mode.FORWARD:
        return flash.run(call, arrays, gpu, wide_forward.plan_forward if is_wide else forward.plan_forward)
    if is_wide or "d_bias" not in call.outputs:
        return flash.run(call, arrays, gpu, wide_backward.plan_backward if is_wide else backward.plan_backward)
    planner = functools.partial(backward.plan_backward, wants_d_bias=True)
    return flash.run(call, arrays, gpu, planner, bias_terms.round_size)
