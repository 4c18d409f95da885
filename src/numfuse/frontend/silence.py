"""Hides the warnings that capture itself causes, on its own thread alone.

`warnings.catch_warnings` saves and restores the filters of the whole process. If two threads are
inside it at once, the one that leaves last can restore the other's "ignore" for good.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _OnThread:
    """Stands for a filter's pattern, and matches any message that one thread issues."""

    def __init__(self, matches: bool = True) -> None:
        self.matches = matches  # Otherwise it only takes note.
        self.thread: int | None = threading.get_ident()
        self.messages: list[Any] = []

    def match(self, message: str) -> bool:
        if is_own := self.thread == threading.get_ident():
            self.messages.append(message)
        return is_own and self.matches


@contextlib.contextmanager
def silenced(category: type[Warning] = Warning) -> Iterator[list[Any]]:
    """Gives a list, which is not empty once there has been a warning."""
    if getattr(sys.flags, "context_aware_warnings", False):  # Each thread has its own filters.
        with warnings.catch_warnings(record=True, action="always", category=category) as issued:
            yield issued
        return
    with _first_filter(_OnThread(), category) as messages:
        yield messages


def overheard() -> contextlib.AbstractContextManager[list[Any]]:
    """Gives the messages of the warnings that are not silenced, and leaves them to the filters."""
    return _first_filter(_OnThread(matches=False), Warning)


@contextlib.contextmanager
def _first_filter(pattern: _OnThread, category: type[Warning]) -> Iterator[list[Any]]:
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    filters.insert(0, entry := ("ignore", pattern, category, None, 0))
    try:
        yield pattern.messages
    finally:
        pattern.thread = None  # Another thread may have copied the filters.
        with contextlib.suppress(ValueError):  # Or reset them.
            filters.remove(entry)
