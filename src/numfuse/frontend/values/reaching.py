"""Finds the runs in which a part of a Python value is built at all.

Only one option of a `Choice` is built. So in

    return {"total": total, "matrix": matrix if wanted else None}

the matrix is *reached* only where the choice's tag picks it. A part that is held in several places
is reached if any of them is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from numfuse.ir.graph import Value
from numfuse.ops import build

_ROOT = object()


class Reach:
    def __init__(self) -> None:
        self._path: list[Hashable] = [_ROOT]
        self._holders: dict[Hashable, dict[Hashable, None]] = {}
        self._options: dict[Hashable, tuple[Value, int]] = {}
        self._conditions: dict[Hashable, Value] = {}

    def note(self, part: Hashable) -> None:
        """The part that was entered last holds this one."""
        self._holders.setdefault(part, {})[self._path[-1]] = None

    def enter(self, part: Hashable) -> None:
        self.note(part)
        self._path.append(part)

    def leave(self) -> None:
        self._path.pop()

    @contextlib.contextmanager
    def option(self, tag: Value, number: int) -> Iterator[None]:
        self.enter(part := object())
        self._options[part] = tag, number
        try:
            yield
        finally:
            self.leave()

    def condition(self, part: Hashable) -> Value:
        """A boolean that holds at least in the runs that build the part."""
        if part not in self._conditions:
            self._conditions[part] = build.constant(True)  # For a part that holds itself.
            if self._options and part is not _ROOT:
                found = build.any_of(*map(self.condition, self._holders[part]))
                if part in self._options:
                    found = build.all_of(found, build.apply("equal", *self._options[part]))
                self._conditions[part] = found
        return self._conditions[part]
