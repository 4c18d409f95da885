"""Switches that apply to every compiled function."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from numfuse.frontend.trace import active

_disabled = ContextVar(
    "disabled", default=os.environ.get("NUMFUSE_DISABLE_JIT", "0") not in ("", "0")
)
is_disabled = _disabled.get


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Run compiled functions as plain Python inside the block, in this thread."""
    token = _disabled.set(disable)
    try:
        yield
    finally:
        _disabled.reset(token)


def is_compiling() -> bool:
    """Whether the calling code is being captured, rather than run by Python."""
    return active() is not None
