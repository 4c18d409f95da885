"""Context managers, and blocks that a run-time error cannot unwind through."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend.containers.deferred_text import Deferred
from numfuse.frontend.control.exceptions import NOT_THE_USERS, Handler
from numfuse.frontend.control.raising import proxied, raised_at
from numfuse.frontend.polyfills.managers import Manager
from numfuse.frontend.python import error_modes, warning_filters
from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.lowerings import unsupported
from numfuse.ir.location import Location, blame


def barrier(kinds: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """Around a block that run-time errors of these kinds would have to reach, and cannot."""
    handler = Handler(tuple(structures.nested(kinds())), is_barrier=True)
    manager: contextlib.AbstractContextManager[None] = current().exceptions.handling(handler)
    return manager


def _traceback(where: Location | None, error: BaseException | None) -> TracebackType | None:
    """That of an exception from run time, or else one that names the line that raised."""
    return getattr(error, "__traceback__", None) or blame(Exception(), where).__traceback__


class Managed:
    """The manager of a `with` statement. Only in a generator does Python run that itself."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.is_inert = error_modes.is_errstate(manager) or isinstance(
            manager, warnings.catch_warnings | contextlib.nullcontext
        )

        # A generator cannot be resumed both on the path that raises and on the one that does not.
        self.leaves_once = isinstance(manager, Manager)

    def _call(self, name: str, *args: Any) -> Any:
        call = current().call
        return call(call(getattr, self._manager, name), *args)

    def enter(self) -> Any:
        if isinstance(self._manager, warnings.catch_warnings) and vars(self._manager)["_record"]:
            raise unsupported("recording warnings", "record them around the compiled call")
        if self.is_inert:
            return getattr(self._manager, "enter_result", None)
        return self._call("__enter__")

    def leave(self, error: BaseException | None) -> Any:
        """Whether the manager swallows the exception."""
        if error is None:
            return self._call("__exit__", None, None, None)
        find = functools.partial(_traceback, raised_at(error))
        traceback = Deferred(find, [proxied(error)], find(None))
        return self._call("__exit__", type(error), error, traceback)

    def __enter__(self) -> Any:
        self._inside = contextlib.ExitStack()
        if error_modes.is_errstate(self._manager):
            self._inside.enter_context(error_modes.within(self._manager))
            return None
        entered = self.enter()
        if isinstance(self._manager, warnings.catch_warnings):
            self._inside.enter_context(warning_filters.within(self._manager))
        self._inside.enter_context(barrier(lambda: () if self.is_inert else BaseException))
        return entered

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._inside.close()
        if self.is_inert or isinstance(error, (*NOT_THE_USERS, CaptureError)):
            return False
        swallows = self.leave(error)
        return error is not None and bool(swallows)
