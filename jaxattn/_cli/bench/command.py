"""Time jaxattn beside its peers.

On an NVIDIA GPU a time is the median of a call's summed kernel times; elsewhere it is wall clock, on small shapes.
"train" is a forward and a backward pass. Exits with 1 if a case or its peer fails.
"""

import argparse
import fnmatch
import functools
import os
import pathlib
import sys
from collections.abc import Callable, Sequence

from jaxattn._cli import machine
from jaxattn._cli.bench import cases, catalog, runner
from jaxattn._cli.bench.report import Report
from jaxattn._cli.console import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="run the cases whose name contains any of these; * and ? are wildcards, as in 'dense/d128*train'",
    )
    parser.add_argument("--list", action="store_true", help="name the cases and run nothing")
    parser.add_argument("--json", action="store_true", help="print the results as JSON; the table goes to stderr")
    parser.add_argument("--plot", type=pathlib.Path, metavar="FILE", help="draw the ratios in a .png, .svg or .pdf")
    parser.add_argument(
        "--sustained", action="store_true", help="also read the wall clock under continuous load (3 s a case)"
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="turns for each contender (default: 3)")


def run(args: argparse.Namespace) -> int:
    if args.rounds < 1:
        raise UsageError(f"--rounds must be at least 1, but is {args.rounds}")
    selected = _select(args.patterns)
    if args.list:
        print("\n".join(case.name for case in selected))
        return 0
    draw = _plotter(args.plot, selected) if args.plot else None
    timings, readings = runner.run(selected, rounds=args.rounds, sustained=args.sustained)
    report = Report(machine.device_name(), machine.versions(), timings, readings)
    print(report, file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(report.to_json(), flush=True)
    if draw:
        draw(report)
    return 1 if report.failures else 0


def _select(patterns: Sequence[str]) -> list[cases.Case]:
    def matches(case: cases.Case, pattern: str) -> bool:
        return fnmatch.fnmatchcase(case.name, f"*{pattern}*")

    available = list(catalog.gpu_cases() if machine.target().gpu else catalog.other_cases())
    for pattern in patterns:
        if not any(matches(case, pattern) for case in available):
            needs_gpu = any(matches(case, pattern) for case in catalog.gpu_cases())
            hint = "those cases need an NVIDIA GPU" if needs_gpu else "--list names them all"
            raise UsageError(f"{pattern!r} matches no case on this device; {hint}")
    return [case for case in available if any(matches(case, pattern) for pattern in patterns or [""])]


def _plotter(path: pathlib.Path, selected: Sequence[cases.Case]) -> Callable[[Report], None]:
    """Returns the function that saves the plot. It raises at once for what would otherwise fail after the run."""
    try:
        from jaxattn._cli.bench import plot
    except ImportError as error:
        raise UsageError(f"--plot needs matplotlib ({error}); install jaxattn with its bench extra") from None
    if path.suffix[1:].lower() not in plot.FORMATS:
        raise UsageError(f"--plot takes a file that ends in one of {', '.join(plot.FORMATS)}, not {path.name!r}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"--plot cannot write to {str(path)!r}")
    if not any(isinstance(case, cases.Race) for case in selected):
        raise UsageError("--plot draws ratios, and none of these cases has a peer")
    return functools.partial(plot.save, path=path)
