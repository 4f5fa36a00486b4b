"""The benchmark's results, as text and as JSON."""

import dataclasses
import json
import math
import statistics
from typing import Any

from jaxattn._cli import console

ERROR_NAMES = ("out", "d_query", "d_key", "d_value")
READ_CEILING = "ceiling/read"


def gemm_ceiling(dtype: str) -> str:
    return f"ceiling/product-{dtype}"


@dataclasses.dataclass(frozen=True)
class Demand:
    """The fewest operations and bytes that a call asks of the device, which set its roofline floor."""

    operations: float
    dtype: str
    bytes: float


@dataclasses.dataclass
class Side:
    """The measurements of one contender."""

    name: str
    seconds: float | None = None
    sustained_seconds: float | None = None
    errors: dict[str, float] | None = None
    failure: str | None = None


@dataclasses.dataclass
class Timing:
    """The result of one race."""

    name: str
    clock: str
    """The clock: "kernels", "wall", or "GPU / wall", which is Metal's timestamps for ours, wall time for the peer."""
    work: float
    unit: str
    """The unit of `work` per second."""
    ours: Side
    peer: Side
    failure: str | None = None
    demand: Demand | None = None
    """The call's demand, or None if the case runs on another device than the ceilings do."""

    @property
    def ratio(self) -> float | None:
        """The peer's time over ours."""
        return None if self.failure else _quotient(self.peer.seconds, self.ours.seconds)

    @property
    def sustained_ratio(self) -> float | None:
        return None if self.failure else _quotient(self.peer.sustained_seconds, self.ours.sustained_seconds)

    @property
    def failures(self) -> list[str]:
        sides = [f"{side.name}: {side.failure}" for side in (self.ours, self.peer) if side.failure]
        return [self.failure, *sides] if self.failure else sides


@dataclasses.dataclass
class Reading:
    """The result of one gauge."""

    name: str
    unit: str
    value: float | None = None
    failure: str | None = None


@dataclasses.dataclass(frozen=True)
class Summary:
    """The ratios of one pass over the cases of a group. Cases that failed have none."""

    group: str
    mode: str
    cases: int
    failed: int
    geometric_mean: float
    worst: float
    worst_case: str


@dataclasses.dataclass
class Report:
    device: str
    versions: dict[str, str]
    timings: list[Timing]
    readings: list[Reading]

    @property
    def failures(self) -> list[str]:
        timed = [f"{row.name}: {failure}" for row in self.timings for failure in row.failures]
        return timed + [f"{row.name}: {row.failure}" for row in self.readings if row.failure]

    def floor_seconds(self, row: Timing) -> float | None:
        """Returns the roofline time: the longer of the operations and the bytes at the ceilings, if measured."""
        if row.demand is None:
            return None
        rates = {reading.name: reading.value for reading in self.readings}
        needs = {READ_CEILING: row.demand.bytes / 1e9, gemm_ceiling(row.demand.dtype): row.demand.operations / 1e12}
        times = [_quotient(amount, rates.get(name)) for name, amount in needs.items() if amount]
        return None if None in times else max(filter(None, times), default=None)

    def summaries(self) -> list[Summary]:
        groups: dict[tuple[str, str], list[Timing]] = {}
        for row in self.timings:
            group, _, mode = row.name.split("/")
            groups.setdefault((group, mode), []).append(row)
        summaries = []
        for (group, mode), rows in groups.items():
            ratios = {row.name.split("/")[1]: row.ratio for row in rows if row.ratio is not None}
            if len(rows) > 1 and ratios:
                worst = min(ratios, key=ratios.__getitem__)
                mean = statistics.geometric_mean(ratios.values())
                summaries.append(Summary(group, mode, len(rows), len(rows) - len(ratios), mean, ratios[worst], worst))
        return summaries

    def to_json(self) -> str:
        data = dataclasses.asdict(self)
        for entry, row in zip(data["timings"], self.timings, strict=True):
            entry |= {"ratio": row.ratio, "sustained_ratio": row.sustained_ratio}
            entry["floor_seconds"] = self.floor_seconds(row)
        return json.dumps(_finite(data | {"summaries": list(map(dataclasses.asdict, self.summaries()))}), indent=1)

    def __str__(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        sections = [
            f"{self.device}; {software}",
            _timing_table(self.timings, list(map(self.floor_seconds, self.timings))),
            _summary_table(self.summaries()),
            _error_table([row for row in self.timings if row.ours.errors or row.peer.errors]),
            console.table(list(map(reading_cells, self.readings)), right=[1]) if self.readings else "",
            "\n".join(f"FAILED {failure}" for failure in self.failures),
        ]
        return "\n\n".join(filter(None, sections))


def brief(row: Timing) -> str:
    if row.failures:
        return f"{row.name} FAILED {'; '.join(row.failures)}"
    return f"{row.name} {_microseconds(row.ours.seconds)} / {_microseconds(row.peer.seconds)} µs, {row.ratio:.2f}x"


def reading_cells(row: Reading) -> list[str]:
    return [row.name, "FAILED"] if row.value is None else [row.name, _figure(row.value), row.unit]


def _timing_table(timings: list[Timing], floors: list[float | None]) -> str:
    if not timings:
        return ""
    sustained = any(row.ours.sustained_seconds or row.peer.sustained_seconds for row in timings)
    header = ["case", "ours", "µs", "rate", "", "peer", "µs", "ratio", "clock"]
    rows = [header + ["floor µs", "share"] * any(floors) + ["sustained µs", "peer's", "ratio"] * sustained]
    for row, floor in zip(timings, floors, strict=True):
        ours, peer = row.ours, row.peer
        cells = [row.name, ours.name, _microseconds(ours.seconds), _figure(_quotient(row.work, ours.seconds)), row.unit]
        cells += [peer.name, _microseconds(peer.seconds), "FAILED" if row.failures else _figure(row.ratio), row.clock]
        if any(floors):
            share = None if row.failures else _quotient(floor, ours.seconds)
            cells += [_microseconds(floor), f"{share:.0%}" if share else "-"]
        if sustained:
            cells += [*(_microseconds(x.sustained_seconds) for x in (ours, peer)), _figure(row.sustained_ratio)]
        rows.append(cells)
    return "A ratio is the peer's time over ours.\n" + console.table(rows, right=(2, 3, 6, 7, *range(9, 14)))


def _summary_table(summaries: list[Summary]) -> str:
    rows = [["group", "pass", "cases", "geometric mean", "worst", ""]]
    for s in summaries:
        count = f"{s.cases - s.failed} of {s.cases}" if s.failed else str(s.cases)
        rows.append([s.group, s.mode, count, f"{s.geometric_mean:.2f}", f"{s.worst:.2f}", s.worst_case])
    return console.table(rows, right=(2, 3, 4)) if summaries else ""


def _error_table(timings: list[Timing]) -> str:
    rows = [["relative error, ours / peer's", *ERROR_NAMES]]
    for row in timings:
        sides = [row.ours.errors, row.peer.errors]
        rows.append([row.name, *(" / ".join(f"{e[name]:.2e}" if e else "-" for e in sides) for name in ERROR_NAMES)])
    return console.table(rows) if timings else ""


def _quotient(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _microseconds(seconds: float | None) -> str:
    return _figure(seconds and seconds * 1e6)


def _figure(value: float | None) -> str:
    """Formats a number with at least three significant digits and no exponent."""
    if not value:
        return "-" if value is None else "0"
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def _finite(data: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by null."""
    return json.loads(json.dumps(data), parse_constant=lambda _: None)
