"""Places in the user's source, and tracebacks that point at them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, TracebackType
from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _unstarted() -> Iterator[None]:
    """Its frame has no caller. A running one would hold the stack, in a cycle with the error."""
    yield


def blame(error: _Error, where: Location | None) -> _Error:
    """Add a traceback entry for `where`, as if that line had been running."""
    if where is None:
        return error
    code = _unstarted.__code__.replace(
        co_filename=where.file, co_name=where.function, co_qualname=where.function, co_firstlineno=1
    )
    frame = FunctionType(code, {})().gi_frame
    # With no instruction to look up, tracebacks take the line number given here.
    return error.with_traceback(TracebackType(error.__traceback__, frame, -1, where.line))
