"""How reports spell operations, lines, quantities and tables."""

from __future__ import annotations

import itertools
import linecache
import os
from collections.abc import Iterable, Sequence

from numfuse.ir.location import Location


def short(where: Location | None) -> str:
    return f"{os.path.basename(where.file)}:{where.line}" if where else "an unknown line"


def spans(lines: Iterable[Location]) -> str:
    """Such as `model.py:4-6,9`."""
    parts = []
    places = sorted({(where.file, where.line) for where in lines})
    for file, group in itertools.groupby(places, key=lambda place: place[0]):
        numbers = enumerate(line for _, line in group)
        runs = [list(run) for _, run in itertools.groupby(numbers, lambda at: at[1] - at[0])]
        texts = (f"{run[0][1]}" + (f"-{run[-1][1]}" if run[1:] else "") for run in runs)
        parts.append(f"{os.path.basename(file)}:{','.join(texts)}")
    return " ".join(parts)


def source(where: Location) -> str:
    return linecache.getline(where.file, where.line).strip()


def quoted(where: Location | None) -> str:
    return f"{short(where)}  {clipped(source(where), 80)}".rstrip() if where else short(where)


def _scaled(amount: float, units: Sequence[str]) -> str:
    power = 0
    while amount >= 999.5 and power + 1 < len(units):
        amount, power = amount / 1000, power + 1
    return (
        f"{amount:.3g} {units[power]}".rstrip() if amount < 999.5 else f"{amount:,.0f} {units[-1]}"
    )


def in_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def in_flops(count: float) -> str:
    return _scaled(count, ("flop", "kflop", "Mflop", "Gflop", "Tflop", "Pflop"))


def in_seconds(seconds: float) -> str:
    return _scaled(round(seconds * 1e9), ("ns", "us", "ms", "s"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """`alignments` has `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = list(zip(alignments, widths, strict=True))
    return [
        "  ".join(f"{cell:{a}{w}}" for cell, (a, w) in zip(row, formats, strict=True)).rstrip()
        for row in rows
    ]
