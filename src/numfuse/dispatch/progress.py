"""Says what is being compiled, when that takes long and someone is watching."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

PATIENCE = 2.0  # Seconds.


def _is_watched(stream: Any) -> bool:
    """Whether it is a terminal or a notebook's output."""
    try:
        return type(stream).__module__.startswith("ipykernel") or bool(stream.isatty())
    except (AttributeError, OSError, ValueError):  # There may be none, or it may be closed.
        return False


def _announce(stream: TextIO, function: Any) -> None:
    text = f"`{getattr(function, '__name__', type(function).__name__)}`"
    if code := getattr(inspect.unwrap(function), "__code__", None):
        text += f" ({os.path.basename(code.co_filename)}, line {code.co_firstlineno})"
    with contextlib.suppress(OSError, ValueError):
        print(f"numfuse: still compiling {text}...", file=stream, flush=True)


@contextlib.contextmanager
def announcing(function: Any) -> Iterator[None]:
    """Around a compile. A thread keeps the time, since LLVM may be at work for all of it."""
    timer = threading.Timer(PATIENCE, _announce, (sys.stderr, function))
    timer.daemon = True
    if _is_watched(sys.stderr):
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.ident:
            timer.join()
