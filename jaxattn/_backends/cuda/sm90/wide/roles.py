"""Shares out the registers and shared memory of a kernel that is built on sm90/wide/roles.cuh."""

import dataclasses
import math

from jaxattn._backends.cuda.entry_point import Constants
from jaxattn._backends.cuda.sm90 import tiles
from jaxattn._backends.target import Gpu

WIDEST = (576, 512)
"""Of keys and of values."""
BLOCK = tiles.WARPGROUP_ROWS
"""Queries in a tile, and keys in a block."""
THREADS = 3 * tiles.WARPGROUP_THREADS

_HEADER_BYTES, _PANEL_BYTES, _STEP_BYTES = 1024, BLOCK * 128, BLOCK * 32
_LAUNCH_REGISTERS = 168
# ptxas keeps wgmma operands out of the lowest 24 registers and the highest two.
_RESERVED_REGISTERS = 26


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roles:
    """The constants of sm90/wide/slots.cuh."""

    slots: int
    slot_panels: int
    mixer_panels: int
    held_steps: int
    """How many of Q's steps of 16 columns the scorer keeps in registers."""
    scorer_registers: int
    mixer_registers: int

    @classmethod
    def of(cls, head_dim: int, value_dim: int, gpu: Gpu, *, spare_registers: int = 0) -> "Roles":
        """`spare_registers` are left to the scorer beyond what a plain softmax needs. They may cost the third slot."""
        mixer_panels = math.ceil(tiles.panels(value_dim) / 2)
        # P gets a panel of its own unless the keys are nine panels wide: three slots of nine are all that fit.
        slot_panels = min(max(tiles.panels(head_dim), 2 * mixer_panels) + 1, 9)
        mixer_registers = min(mixer_panels * tiles.PANEL_COLUMNS // 2 + 48, 160)
        scorer_registers = min(3 * _LAUNCH_REGISTERS - 2 * mixer_registers, 240)
        steps = math.ceil(head_dim / 16)
        held_steps = min(steps, (scorer_registers - _RESERVED_REGISTERS - BLOCK // 2 - spare_registers) // 4)
        room = gpu.shared_bytes - _HEADER_BYTES - (steps - held_steps) * _STEP_BYTES
        return cls(
            slots=min(room // (slot_panels * _PANEL_BYTES), 3),
            slot_panels=slot_panels,
            mixer_panels=mixer_panels,
            held_steps=held_steps,
            scorer_registers=scorer_registers,
            mixer_registers=mixer_registers,
        )

    def constants(self) -> Constants:
        return {**tiles.Tiles().constants(), **{name.upper(): x for name, x in dataclasses.asdict(self).items()}}
