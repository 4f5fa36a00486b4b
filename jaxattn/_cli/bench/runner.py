"""Runs cases. One that fails says so in its row, and the rest go on."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxattn._backends import platforms
from jaxattn._cli import console, machine
from jaxattn._cli.bench import clocks, programs, report
from jaxattn._cli.bench.cases import Case, Gauge, Race
from jaxattn._cli.bench.programs import Library, Program
from jaxattn._cli.bench.report import Demand, Reading, Side, Timing
from jaxattn._cli.bench.workload import TRAIN

# This is far above rounding error in any dtype. It keeps a wrong answer from being reported as a fast one.
_MAX_DISTANCE = 0.1


def run(cases: Sequence[Case], *, rounds: int, sustained: bool) -> tuple[list[Timing], list[Reading]]:
    races = [_Runner(case) for case in cases if isinstance(case, Race)]
    library = Library(program for race in races for program in race.programs())
    for done, race in enumerate(races if sustained else [], 1):
        race.sustain(library)
        console.progress(done, len(races), f"{race.row.name} under sustained load")
    for done, race in enumerate(races, 1):
        race.time(library, rounds)
        console.progress(done, len(cases), report.brief(race.row))
    readings = []
    for done, gauge in enumerate((case for case in cases if isinstance(case, Gauge)), len(races) + 1):
        readings.append(Reading(gauge.name, gauge.unit))
        with _noting_failure(readings[-1]):
            readings[-1].value = gauge.measure()
        console.progress(done, len(cases), " ".join(report.reading_cells(readings[-1])))
    return [race.row for race in races], readings


@contextlib.contextmanager
def _noting_failure(record: Side | Timing | Reading) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record.failure = console.describe(error)


class _Runner:
    """Fills in the row of one race."""

    def __init__(self, race: Race) -> None:
        self._workload, self._mode = workload, mode = race.workload, race.mode
        self._device = jax.local_devices(backend="cpu" if race.on_cpu else None)[0]
        self._has_cupti = not race.on_cpu and machine.target().gpu is not None
        self._has_errors = mode == TRAIN and workload.exact is not None
        clock = (
            "kernels" if self._has_cupti else "GPU / wall" if workload.ours.name in platforms.METAL_VARIANTS else "wall"
        )
        self.row = Timing(race.name, clock, *workload.work(mode), Side(workload.ours.name), Side(workload.peer.name))
        if self._device == jax.local_devices()[0] and workload.ours.name not in platforms.METAL_VARIANTS:
            self.row.demand = Demand(workload.operations(mode), workload.operands[0].dtype, workload.moved_bytes(mode))
        self._sides = [
            (self.row.ours, programs.timed(workload, workload.ours, mode, self._device)),
            (self.row.peer, programs.timed(workload, workload.peer, mode, self._device)),
        ]
        self._witness = workload.witness and programs.timed(workload, workload.witness, mode, self._device)

    def programs(self) -> Iterator[Program]:
        workload, mode, device = self._workload, self._mode, self._device
        yield from (program for _, program in self._sides)
        yield from (
            programs.preparation(workload, x, device)
            for x in (workload.ours, workload.peer, workload.witness)
            if x and x.extras
        )
        yield from (programs.generator(x, device) for group in programs.arguments(workload, mode) for x in group)
        yield from (programs.distance(x, device) for x in programs.outputs(workload, mode))
        if self._witness:
            yield self._witness
        if self._has_errors:
            yield programs.errors(workload, device)

    def sustain(self, library: Library) -> None:
        with _noting_failure(self.row):
            args = self._arguments(library)
            for side, program in self._standing():
                with _noting_failure(side):
                    side.sustained_seconds = clocks.sustained_time(
                        library[program], self._with_extras(library, program, args)
                    )

    def time(self, library: Library, rounds: int) -> None:
        usual = clocks.kernel_times if self._has_cupti else clocks.wall_times
        with _noting_failure(self.row):
            args = self._arguments(library)
            self._verify(library, args)
            samples: dict[int, list[float]] = {id(side): [] for side, _ in self._sides}
            for _ in range(rounds):
                for side, program in self._standing():
                    with _noting_failure(side):
                        clock = clocks.metal_times if side.name in platforms.METAL_VARIANTS else usual
                        samples[id(side)] += clock(library[program], self._with_extras(library, program, args))
            for side, _ in self._standing():
                side.seconds = statistics.median(samples[id(side)])

    def _standing(self) -> list[tuple[Side, Program]]:
        return [(side, program) for side, program in self._sides if side.failure is None]

    def _arguments(self, library: Library) -> list[list[jax.Array]]:
        seeds = itertools.count()
        return [
            [library[programs.generator(x, self._device)](np.int32(next(seeds)), np.float32(x.deviation)) for x in xs]
            for xs in programs.arguments(self._workload, self._mode)
        ]

    def _with_extras(self, library: Library, program: Program, args: list[list[jax.Array]]) -> list[Any]:
        if program.timed is None or program.timed.extras is None:
            return [{}, *args]
        extras = library[programs.preparation(self._workload, program.timed, self._device)](args[0])
        return [jax.block_until_ready(extras), *args]

    def _verify(self, library: Library, args: list[list[jax.Array]]) -> None:
        """Runs both contenders once, which also warms them up, and compares what they give."""
        outputs: list[Any] = []
        for side, program in self._standing():
            with _noting_failure(side):
                outputs.append(jax.block_until_ready(library[program](*self._with_extras(library, program, args))))
                if self._has_errors:
                    errors = library[programs.errors(self._workload, self._device)](*args, outputs[-1])
                    side.errors = dict(zip(report.ERROR_NAMES, map(float, errors), strict=True))
        if len(outputs) == len(self._sides):
            if self._witness:
                outputs[1] = library[self._witness](*self._with_extras(library, self._witness, args))
            triples = zip(programs.outputs(self._workload, self._mode), *outputs, strict=True)
            distances = [float(library[programs.distance(x, self._device)](*pair)) for x, *pair in triples]
            if not all(distance <= _MAX_DISTANCE for distance in distances):
                self.row.failure = f"the outputs differ from the peer's by {', '.join(f'{d:.1e}' for d in distances)}"
