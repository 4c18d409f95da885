"""Marks the polyfills of what CPython does in one step, such as `heappush`.

Midway through one, a container may lack an item or have it twice. So Ctrl-C waits for its loops,
which all end soon. It does not wait for the user's code that they call, such as a `__lt__`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from numfuse.frontend.origins import is_internal_code
from numfuse.frontend.trace import current

_Function = TypeVar("_Function", bound=Callable[..., Any])
_marked: set[tuple[str, str]] = set()  # By name, since capture runs a rewritten copy.


def indivisible(function: _Function) -> _Function:
    _marked.add((function.__code__.co_filename, function.__code__.co_name))
    return function


def is_indivisible_here() -> bool:
    running = itertools.takewhile(is_internal_code, reversed(current().calling))
    return any((code.co_filename, code.co_name) in _marked for code in running)
