"""Which lines of a function with graph breaks are native, which are Python's, and why.

One cause often keeps several statements in Python: its own, the loops around it, and the calls that
lead to it. Reports name it once, at its own line, and list the others.
"""

from __future__ import annotations

import enum
import itertools
import linecache
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from numfuse.ir.location import Location
from numfuse.reports.wording import clipped, quoted, short, spans, table

WHY = "Why lines run in Python"
_WIDTH = 96


class Way(enum.StrEnum):
    NATIVE = "native"
    PYTHON = "Python"
    BOTH = "both"  # For a line that has run in each way.
    NOT_RUN = "not run"


class Cause(NamedTuple):
    where: Location | None  # None if no one line is to blame, and nothing needs changing.
    message: str
    hint: str = ""


class Statement(NamedTuple):
    where: Location
    way: Way
    region: int = 0  # If it is native. The first is 1.
    cause: Cause | None = None  # A statement such as `y = x` is Python's with none.


@dataclass(frozen=True)
class GraphBreak:
    """A reason why some lines run in Python."""

    where: Location | None  # The line to change, if there is one.
    reason: str
    hint: str
    lines: tuple[Location, ...]
    seconds: float  # That Python spent on those lines, if they were timed.

    @property
    def heading(self) -> str:
        return quoted(self.where) if self.where else clipped(spans(self.lines), _WIDTH - 16)

    def sentences(self, seen_from: Location | None = None) -> Iterator[str]:
        is_elsewhere = seen_from and self.where and not _is_at(seen_from, self.where)
        yield f"at {short(self.where)}, {self.reason}" if is_elsewhere else self.reason
        if self.where and (others := [at for at in self.lines if not _is_at(at, self.where)]):
            yield f"that also keeps {spans(others)} in Python"
        if self.hint:
            yield f"way out: {self.hint}"


def described(breaks: Iterable[GraphBreak], label: Callable[[GraphBreak], str]) -> Iterator[str]:
    """A paragraph for each, which starts with its label."""
    hint = ""
    for one in breaks:
        yield label(one) + one.heading
        shown = replace(one, hint="as above") if hint and one.hint == hint else one
        hint, indent = one.hint, " " * (len(label(one)) + 4)
        wrapper = textwrap.TextWrapper(
            _WIDTH, indent, f"{indent}  ", break_long_words=False, break_on_hyphens=False
        )
        yield from (line for sentence in shown.sentences() for line in wrapper.wrap(sentence))


def _is_at(one: Location, other: Location) -> bool:
    return (one.file, one.line) == (other.file, other.line)


@dataclass(frozen=True)
class Survey:
    first: Cause  # Why the function is not one graph.
    statements: Sequence[Statement]  # Of each function that CPython has run, in order.

    def breaks(self, seconds: Mapping[Location, float]) -> list[GraphBreak]:
        """The costliest first. Without times, those that the user can change come first."""
        groups: dict[Cause, dict[Location, None]] = {}
        timed = dict(seconds)
        own_first = sorted(
            self.statements, key=lambda at: not at.cause or at.cause.where != at.where
        )
        causes = [*(one.cause for one in own_first if one.cause), self.first]
        blamed: dict[Location | None, Cause] = {one.where: one for one in causes[::-1] if one.where}
        for one in self.statements:
            # A line has one cause, though it may be cold too, or hold two statements.
            if cause := one.cause:
                cause = blamed.get(one.where) or blamed.get(cause.where) or cause
                groups.setdefault(cause, {})[one.where] = None
        if not self.statements:  # It has not run, or CPython has run it as it is.
            groups[self.first] = dict.fromkeys(timed)
        elif blamed.get(self.first.where) is self.first:
            groups.setdefault(self.first, {})
        found = [
            GraphBreak(*cause, tuple(lines), sum(timed.pop(at, 0) for at in lines))
            for cause, lines in sorted(groups.items(), key=lambda item: item[0].where is None)
        ]
        return sorted(found, key=lambda one: -one.seconds)

    def listing(self) -> Iterator[str]:
        """The source of each function, with how each statement runs."""
        functions = itertools.groupby(
            self.statements, lambda at: (at.where.file, at.where.function)
        )
        for (file, name), statements in functions:
            lines: dict[int, dict[str, None]] = {}
            for one in statements:
                way = f"{one.way} r{one.region}" if one.region else one.way
                lines.setdefault(one.where.line, {})[way] = None
            code = "\n".join(linecache.getline(file, number).rstrip() for number in lines)
            texts = textwrap.dedent(code).split("\n")
            rows = [
                [str(number), " + ".join(ways), clipped(text, 76)]
                for (number, ways), text in zip(lines.items(), texts, strict=True)
            ]
            yield f"{name}, in {os.path.basename(file)}"
            yield from (f"  {row}" for row in table(rows, "><<"))
