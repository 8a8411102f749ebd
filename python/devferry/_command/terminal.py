"""Terminal output: escaping of unsafe text, tables and progress bars."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

Report = dict[str, Any]

# A longer cell overflows its column, so that one long name does not widen every row.
_WIDEST_COLUMN = 80


def printable(text: str) -> str:
    """Escapes control characters, and any character that stdout cannot encode."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def size_text(nbytes: float) -> str:
    if nbytes < 1024:
        return f"{nbytes} B"
    for unit in ("KiB", "MiB", "GiB"):
        nbytes /= 1024
        if nbytes < 1024:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1024:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yields the rows with their columns aligned.

    The last cell of a row does not affect the column widths, so rows may have fewer cells.
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths.get(column, 0), min(len(cell), _WIDEST_COLUMN))
    for row in rows:
        yield "  ".join(cell.ljust(widths.get(column, 0)) for column, cell in enumerate(row))


@contextmanager
def progress_bar(title: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a `progress` callback. The bar appears only on a terminal, and only for long work."""
    from tqdm import tqdm

    options = {"unit_scale": unit == "B", "unit_divisor": 1024, "leave": False, "disable": None}
    with tqdm(desc=title, unit=unit, delay=0.5, **options) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
