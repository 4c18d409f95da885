"""Context managers, and blocks that a run-time error cannot unwind through."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.capture.prelude.managers import Manager
from numfuse.errors import CaptureError
from numfuse.tracing import containers
from numfuse.tracing.attempts import NOT_THE_USERS, Handler
from numfuse.tracing.dispatch import unsupported
from numfuse.tracing.trace import current


def barrier(kinds: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """Around a block that run-time errors of these kinds would have to reach, and cannot."""
    handler = Handler(tuple(containers.nested(kinds())), is_barrier=True)
    manager: contextlib.AbstractContextManager[None] = current().attempts.handling(handler)
    return manager


class Managed:
    """The manager of a `with` statement. Only in a generator does Python run that itself."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.is_inert = isinstance(
            manager, np.errstate | warnings.catch_warnings | contextlib.nullcontext
        )

        # A generator cannot be resumed both on the path that raises and on the one that does not.
        self.leaves_once = isinstance(manager, Manager)

    def _call(self, name: str, *args: Any) -> Any:
        call = current().call
        return call(call(getattr, self._manager, name), *args)

    def enter(self) -> Any:
        if isinstance(self._manager, np.errstate):
            names = ("all", "divide", "over", "under", "invalid")
            if any(getattr(self._manager, f"_{name}") in ("raise", "call") for name in names):
                raise unsupported("raising on floating-point errors", "test with `np.isfinite`")
        if isinstance(self._manager, warnings.catch_warnings) and vars(self._manager)["_record"]:
            raise unsupported("recording warnings", "record them around the compiled call")
        if self.is_inert:
            return getattr(self._manager, "enter_result", None)
        return self._call("__enter__")

    def leave(self, error: BaseException | None) -> Any:
        """Whether the manager swallows the exception."""
        return self._call("__exit__", None if error is None else type(error), error, None)

    def __enter__(self) -> Any:
        entered = self.enter()
        self._barrier = barrier(lambda: () if self.is_inert else BaseException)
        self._barrier.__enter__()
        return entered

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._barrier.__exit__(None, None, None)
        if self.is_inert or isinstance(error, (*NOT_THE_USERS, CaptureError)):
            return False
        swallows = self.leave(error)
        return error is not None and bool(swallows)
