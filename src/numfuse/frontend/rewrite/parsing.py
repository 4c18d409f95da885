"""Parses source while other threads may be parsing too."""

from __future__ import annotations

import ast
import contextlib

_RETRIES = 4


def parse(text: str, file: str = "<unknown>") -> ast.Module:
    """As `ast.parse`, which in some releases of CPython fails if a thread switch interrupts it."""
    for _ in range(_RETRIES):
        with contextlib.suppress(SystemError):
            return ast.parse(text, file)
    return ast.parse(text, file)
