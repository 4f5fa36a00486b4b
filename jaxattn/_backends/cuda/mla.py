"""`mla_attention` on the kernels of plain attention."""

import dataclasses
from typing import Any

from jaxattn._backends import rotary
from jaxattn._backends.cuda import sm80, sm90
from jaxattn._backends.target import Gpu
from jaxattn._problems import Arrays, Call, Shapes


@dataclasses.dataclass(frozen=True)
class Joined:
    """A planner that joins the rotary columns to the others in memory."""

    plain: Any
    """The planner of `dot_product_attention`."""

    def decline(self, call: Call, shapes: Shapes, gpu: Gpu) -> str | None:
        return self.plain.decline(rotary.plain_call(call), rotary.plain_shapes(shapes), gpu)

    def run(self, call: Call, arrays: Arrays, gpu: Gpu) -> Arrays:
        return rotary.run_joined(call, arrays, lambda plain, joined: self.plain.run(plain, joined, gpu))


HOPPER, PORTABLE = Joined(sm90), Joined(sm80)
