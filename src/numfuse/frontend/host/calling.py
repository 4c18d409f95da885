"""Makes a host call as the user's line would make it.

`warnings` and `logging` look at their caller's frame, for the file and the line to report and for
the module whose filters apply. So the call comes from a frame that looks like the user's, under the
error modes and the filters of the blocks around that line.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, FunctionType
from typing import Any, TypeAlias

import numpy as np

from numfuse.frontend.origins import is_internal_frame, user_frames
from numfuse.frontend.rewrite.desugaring import BLOCK
from numfuse.frontend.trace import current
from numfuse.ir.location import Location

Caller: TypeAlias = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
_CALL: Caller = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
_NO_COLUMNS = bytes([0xE8, 0])  # In a line table: one instruction, on the same line as the last.


def caller_at(where: Location, namespace: dict[str, Any]) -> Caller:
    code = _CALL.__code__.replace(
        co_filename=where.file,
        co_name=where.function,
        co_firstlineno=where.line,
        co_linetable=_NO_COLUMNS * (len(_CALL.__code__.co_code) // 2),
    )
    return FunctionType(code, namespace)


def place_of(function: FunctionType) -> Location | None:
    """The line that it stands for, if `caller_at` has made it."""
    code, model = function.__code__, _CALL.__code__
    is_alike = code.co_code == model.co_code and set(code.co_linetable) == set(_NO_COLUMNS)
    return Location(code.co_filename, code.co_firstlineno, code.co_name) if is_alike else None


def _like(frame: FrameType) -> Caller:
    where = Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return caller_at(where, getattr(frame.f_globals, "owner", frame.f_globals))


def _captured_callers() -> list[Caller]:
    """One for each function that is being captured, innermost first."""
    callers, is_inner = [], True
    for frame in user_frames():
        if type(frame.f_globals) is dict:
            break
        if is_inner:
            callers.append(_like(frame))
        is_inner = frame.f_code.co_qualname != BLOCK
    return callers


def _warn(callers: Sequence[Caller], function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Its `stacklevel` counts the captured functions, and then those around the compiled call."""
    options = dict(zip(("message", "category", "stacklevel", "source"), args, strict=False))
    options |= kwargs
    level, callers = max(options.pop("stacklevel", 1), 1), list(callers)
    frame: FrameType | None = sys._getframe(1)
    while frame and len(callers) < level:
        if not is_internal_frame(frame):
            callers.append(_like(frame))
        frame = frame.f_back
    return callers[:level][-1](function, (), options)


def _filtered(filters: Sequence[Callable[[], None]], call: Caller, *parts: Any) -> Any:
    with warnings.catch_warnings():
        for add in filters:
            add()
        return call(*parts)


def call_method(receiver: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def _bound(call: Caller, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """As `call_method`, without a frame between the caller's and the method's."""
    return call(getattr(args[0], args[1]), args[2:], kwargs)


def as_called_here(function: Any) -> Caller:
    trace, callers = current(), _captured_callers()
    call: Caller = callers[0] if callers else _CALL
    if function is warnings.warn:
        call = functools.partial(_warn, callers)
    elif function is call_method:
        call = functools.partial(_bound, call)
    if trace.warning_filters:
        call = functools.partial(_filtered, tuple(trace.warning_filters[0]), call)
    return np.errstate(**trace.error_modes)(call) if trace.error_modes else call
