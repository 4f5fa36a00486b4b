"""The decoding ops for every GPU from Ampere on."""

from jaxattn._backends.cuda.decode import geometry
from jaxattn._backends.cuda.decode.plans import plan
from jaxattn._backends.target import Gpu
from jaxattn._problems import Arrays, Call, Shapes

__all__ = ["decline", "plan", "run"]

_WIDEST_KEY, _WIDEST_VALUE = 640, 512


def decline(call: Call, shapes: Shapes, gpu: Gpu) -> str | None:
    if reason := geometry.decline(call, shapes, ("bfloat16", "float16", "float32")):
        return reason
    key = sum(shapes[name].shape[-1] for name in ("key", "key_pe") if name in shapes)
    value = shapes.get("value", shapes["key"]).shape[-1]
    if key > _WIDEST_KEY or value > _WIDEST_VALUE:
        return f"the kernel takes keys and values up to {_WIDEST_KEY} and {_WIDEST_VALUE} wide, not {key} and {value}"
    return None


def run(call: Call, arrays: Arrays, gpu: Gpu) -> Arrays:
    return geometry.run(call, arrays, gpu, plan)
