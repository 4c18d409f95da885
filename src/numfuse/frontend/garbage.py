"""Keeps the cycle collector from slowing a compile, and a compile from delaying finalisers."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused(collects: bool = False) -> Iterator[None]:
    """A compile makes many objects that all stay alive, and each collection would visit them.

    Capture leaves cycles that hold the user's objects, such as a file that should close when its
    last name goes. After the pause they are all still young, so collecting them is quick.
    """
    # Only a thread that will turn it on again may turn it off, or two could leave it off.
    if was_enabled := gc.isenabled():
        gc.disable()
    collections = gc.get_count()[1]
    try:
        yield
    finally:
        try:
            if collects:  # Every tenth collection of the middle generation may bring on a full one.
                gc.collect(0 if gc.get_count()[1] == collections else 1)
        finally:  # Ctrl-C during the collection is raised as it returns.
            if was_enabled:
                gc.enable()


def collect_attempt() -> None:
    """Free what an abandoned attempt has left. What survives stays young."""
    gc.collect(0)
