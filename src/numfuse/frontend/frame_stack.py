"""Gives a compile one large piece of CPython's frame stack.

CPython keeps frames in chunks of 16 KiB. It maps a new chunk when a call does not fit, and unmaps
it when that call returns. A compiler goes up and down a deep stack all the time, so it would cross
those borders, and fault the same pages in, a hundred thousand times. A frame that is too large for
a chunk gets a larger one, rounded up to a power of two, and later frames use the rest of that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_WORDS = 1 << 16  # As many again are left over. Pages that are never touched cost nothing.


def with_stack_room(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    def roomy(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return function(*args, **kwargs)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=_WORDS)
    return functools.wraps(function)(roomy)
