"""The errors and warnings that users see."""

from __future__ import annotations

import contextlib
import linecache
import warnings
from collections.abc import Iterator, Sequence

from numfuse.ir.location import Location


class CaptureError(Exception):
    """numfuse cannot compile this and be sure of NumPy's answer."""

    __module__ = "numfuse"
    callers: Sequence[Location] = ()  # The lines that led to `where`, outermost first, if known.

    def __init__(self, message: str, where: Location | None = None, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.where = where
        self.hint = hint

    def __str__(self) -> str:
        lines = [self.message]
        if where := self.where:
            lines.append(f'  File "{where.file}", line {where.line}, in {where.function}')
            if source := linecache.getline(where.file, where.line).strip():
                lines.append(f"    {source}")
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class Unsupported(CaptureError):
    """A back end cannot run this part of a program and be sure of NumPy's answer."""

    __module__ = "numfuse.backends"


@contextlib.contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Goes round the imports of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{what} needs {error.name}: run `pip install '.[{extra}]'` in a clone of numfuse",
            name=error.name,
        ) from error


class HostCallWarning(UserWarning):
    """Part of a compiled function calls back into Python on every run."""

    __module__ = "numfuse"


class RecompileWarning(UserWarning):
    """A function keeps being called in ways that its compiled code does not cover."""

    __module__ = "numfuse"


def warn_at(where: Location | None, message: str, category: type[Warning]) -> None:
    """Warn at a line of the user's, wherever numfuse is when it finds out."""
    file, line = (where.file, where.line) if where else ("<unknown>", 0)
    warnings.warn_explicit(message, category, file, line)
