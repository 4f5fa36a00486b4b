"""All the benchmark's cases: those of every module in this package whose name starts with `cases_`."""

import importlib
import pathlib
import pkgutil
from collections.abc import Iterator

from jaxattn._cli.bench.cases import Case


def gpu_cases() -> Iterator[Case]:
    """Returns the cases for an NVIDIA GPU."""
    return _gathered("gpu_cases")


def other_cases() -> Iterator[Case]:
    """Returns the cases for any other device."""
    return _gathered("other_cases")


def _gathered(table: str) -> Iterator[Case]:
    for found in pkgutil.iter_modules([str(pathlib.Path(__file__).parent)]):
        if found.name.startswith("cases_"):
            yield from getattr(importlib.import_module(f"{__package__}.{found.name}"), table, tuple)()
