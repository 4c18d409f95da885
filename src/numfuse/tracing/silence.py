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

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return self.thread == threading.get_ident()


@contextlib.contextmanager
def silenced(category: type[Warning] = Warning) -> Iterator[None]:
    if getattr(sys.flags, "context_aware_warnings", False):  # Each thread has its own filters.
        with warnings.catch_warnings(action="ignore", category=category):
            yield
        return
    filters: Any = warnings.filters
    pattern = _OnThread()
    filters.insert(0, entry := ("ignore", pattern, category, None, 0))
    try:
        yield
    finally:
        pattern.thread = None  # Another thread may have copied the filters.
        with contextlib.suppress(ValueError):  # Or reset them.
            filters.remove(entry)
