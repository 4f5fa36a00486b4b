"""Tables, progress and errors. Results go to stdout and everything else to stderr."""

import sys
from collections.abc import Collection, Sequence

_MAX_ERROR_LENGTH = 600


class UsageError(Exception):
    """The arguments ask for something that cannot be done."""


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Aligns the cells in columns, right-aligned in the columns `right`. Rows may be short."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows)))]
    aligned = [[(str.rjust if i in right else str.ljust)(x, widths[i]) for i, x in enumerate(row)] for row in rows]
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def progress(done: int, total: int, text: str) -> None:
    print(f"[{done:{len(str(total))}}/{total}] {text}", file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    """Formats an exception on one line."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= _MAX_ERROR_LENGTH else text[:_MAX_ERROR_LENGTH] + " ..."
