"""Takes numfuse's own frames out of the tracebacks that users see."""

from __future__ import annotations

import os
from types import TracebackType

from numfuse.frontend.origins import is_internal_frame
from numfuse.frontend.rewrite.desugaring import BLOCK
from numfuse.ir.types import GraphError

_PLUMBING = ("contextlib", "numpy._core._ufunc_config")  # Their decorators wrap our functions.


def hide_internals(error: BaseException) -> None:
    if isinstance(error, GraphError) or os.environ.get("NUMFUSE_FULL_TRACEBACK"):
        return
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        frame = entry.tb_frame
        if not is_internal_frame(frame) and frame.f_globals.get("__name__") not in _PLUMBING:
            if frame.f_code.co_qualname == BLOCK and kept:
                kept.pop()  # The same function, at the line of the `if` or loop.
            kept.append(entry)
        entry = entry.tb_next
    rebuilt = None
    for entry in reversed(kept):
        rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = rebuilt
