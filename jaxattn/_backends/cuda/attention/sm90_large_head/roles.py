"""Divides the registers and shared memory of a kernel that is built on attention/sm90_large_head/roles.cuh."""

import dataclasses
import math

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.arch import sm90

BLOCK = sm90.WARPGROUP_ROWS
"""Queries in a tile, and keys in a block."""
THREADS = 3 * sm90.WARPGROUP_THREADS

_HEADER_BYTES, _PANEL_BYTES, _STEP_BYTES = 1024, BLOCK * 128, BLOCK * 32
_LAUNCH_REGISTERS = 168
# ptxas keeps wgmma operands out of the lowest 24 registers and the highest two.
_RESERVED_REGISTERS = 26


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roles:
    """The constants of attention/sm90_large_head/slots.cuh."""

    slots: int
    slot_panels: int
    pv_panels: int
    resident_steps: int
    """How many of Q's steps of 16 columns the QK warpgroup keeps in registers."""
    qk_registers: int
    pv_registers: int

    @classmethod
    def of(cls, head_dim: int, value_dim: int, gpu: Gpu, *, spare_registers: int = 0) -> "Roles":
        """The QK warpgroup gets `spare_registers` beyond what a plain softmax needs. They may cost the third slot."""
        pv_panels = math.ceil(sm90.panels(value_dim) / 2)
        # P gets a panel of its own unless the keys take nine panels: three slots of nine are all that fit.
        slot_panels = min(max(sm90.panels(head_dim), 2 * pv_panels) + 1, 9)
        pv_registers = min(pv_panels * sm90.PANEL_COLUMNS // 2 + 48, 160)
        qk_registers = min(3 * _LAUNCH_REGISTERS - 2 * pv_registers, 240)
        steps = math.ceil(head_dim / 16)
        resident_steps = min(steps, (qk_registers - _RESERVED_REGISTERS - BLOCK // 2 - spare_registers) // 4)
        room = gpu.shared_bytes - _HEADER_BYTES - (steps - resident_steps) * _STEP_BYTES
        return cls(
            slots=min(room // (slot_panels * _PANEL_BYTES), 3),
            slot_panels=slot_panels,
            pv_panels=pv_panels,
            resident_steps=resident_steps,
            qk_registers=qk_registers,
            pv_registers=pv_registers,
        )

    def constants(self) -> Constants:
        return {**sm90.Config().constants(), **{name.upper(): x for name, x in dataclasses.asdict(self).items()}}
