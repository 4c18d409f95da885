"""Tells one state of numfuse's own source from another, since an editable install has no version.

Import this module before any that shapes generated code.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _files(folder: str) -> Iterator[tuple[str, int, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _files(entry.path)


def stamp() -> str:
    """Changes whenever a source file does. It is empty if they cannot be read, as in a zip file."""
    try:
        return "".join(map(repr, sorted(_files(_PACKAGE))))
    except OSError:
        return ""


IMPORTED = stamp()
