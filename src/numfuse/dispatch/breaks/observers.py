"""What a report can change about a private copy of a function with graph breaks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any


class Observer:
    """This one changes nothing, and is that of every function that a user calls."""

    is_eager = False  # Whether statements are captured at their first run, hot or not.
    probe: Callable[[Any], Any] | None = None  # See `frontend.breaks.probes`.

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """Goes round the work that a warm call does not do."""
        return contextlib.nullcontext()

    def untimed(self, site: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Goes round a site whose work a warm call would not do, or not so often."""
        return site

    def substitute(self, callee: Any) -> Any:
        """What a driver is to call, or hand to a library, in place of this."""
        return callee
