"""Tables of what is known at one place in a graph, which forget it when a region ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")


class Scopes:
    def __init__(self) -> None:
        self._undo: list[tuple[dict[Any, Any], Any, Any]] = []

    def put(self, table: dict[_Key, _Entry], key: _Key, entry: _Entry) -> None:
        """Set an entry, which is not None, until the innermost `nested` block ends."""
        self._undo.append((table, key, table.get(key)))
        table[key] = entry

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        start = len(self._undo)
        yield
        while len(self._undo) > start:
            table, key, previous = self._undo.pop()
            if previous is None:
                del table[key]
            else:
                table[key] = previous
