"""Draws each case's ratio as a bar. Needs matplotlib."""

import pathlib

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jaxattn._cli.bench.report import Report
from jaxattn._cli.bench.workload import FORWARD, TRAIN

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())

_BAR_HEIGHT = 0.4


def save(report: Report, path: pathlib.Path) -> None:
    ratios: dict[str, dict[str, float]] = {}
    for row in report.timings:
        case, _, mode = row.name.rpartition("/")
        by_mode = ratios.setdefault(f"{case} ({row.peer.name})", {})
        if row.ratio is not None:
            by_mode[mode] = row.ratio
    figure = Figure(figsize=(9, 1.6 + 0.34 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for mode, shift in ((FORWARD, -_BAR_HEIGHT / 2), (TRAIN, _BAR_HEIGHT / 2)):
        bars = {i + shift: by_mode[mode] for i, by_mode in enumerate(ratios.values()) if mode in by_mode}
        if bars:
            drawn = axes.barh(list(bars), list(bars.values()), _BAR_HEIGHT, label=mode)
            axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set(ylim=(len(ratios), -1), xlabel="the peer's time over jaxattn's", title=report.device)
    if any(ratios.values()):
        figure.legend(loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=150)
