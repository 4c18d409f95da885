"""Makes `fork` wait for the compiles of other threads, whose locks the child would inherit held."""

from __future__ import annotations

import logging  # noqa: F401  (So that `fork` takes its lock, which a compile may need, after ours.)
import os
import threading
import weakref
from typing import Any

_joining = threading.RLock()
_gates: weakref.WeakSet[Any] = weakref.WeakSet()
_closed: list[Any] = []


class _Gate(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _joining:
            _gates.add(self.lock)


_gate = _Gate()


def no_fork() -> threading.RLock:
    """Hold this, ahead of any other lock, while compiling. Each thread has its own."""
    return _gate.lock


def _close() -> None:
    _joining.acquire()
    for lock in list(_gates):
        lock.acquire()
        _closed.append(lock)


def _open() -> None:
    while _closed:
        _closed.pop().release()
    _joining.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close, after_in_parent=_open, after_in_child=_open)
