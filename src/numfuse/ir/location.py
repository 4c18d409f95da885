"""Places in the user's source, and tracebacks that point at them."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import TracebackType
from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def blame(error: _Error, where: Location | None) -> _Error:
    """Add a traceback entry for `where`, as if that line had been running."""
    if where is None:
        return error
    code = compile("frame()", where.file, "eval")
    frame = eval(code.replace(co_name=where.function), {"frame": sys._getframe})
    # With no instruction to look up, tracebacks take the line number given here.
    return error.with_traceback(TracebackType(error.__traceback__, frame, -1, where.line))
