"""`np.errstate` and `np.seterr` inside a function that is being captured.

Compiled code detects no floating-point errors, so it can stand only for "ignore" and "warn".
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from numfuse.frontend.boundary.misses import leave_to_python
from numfuse.frontend.boundary.session import session
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.origins import Origin, origin
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.tracers import Opaque

QUIET = frozenset({"ignore", "warn"})
_ERRORS = ("divide", "over", "under", "invalid")
_DECORATED_CODE = np.errstate()(iter).__code__


def _require_quiet(name: str, modes: Iterable[Any]) -> None:
    for mode in modes:
        if mode is not None and not (type(mode) is str and mode in QUIET):
            which = f"the mode {mode!r}" if type(mode) is str else "a mode chosen at run time"
            message = f"`{name}` sets {which}, and compiled code detects no floating-point errors"
            leave_to_python(refuse(message, 'use "ignore" or "warn", and test with `np.isfinite`'))


def make_errstate(*args: Any, **kwargs: Any) -> np.errstate:
    """It is checked where it is made, since `ExitStack` or code with no source may enter it."""
    manager = np.errstate(*args, **kwargs)
    _modes_of(manager)
    return manager


def _modes_of(manager: Any) -> dict[str, Any]:
    if current().decisions.is_rehearsal:  # The whole block is going to run in Python.
        return {}
    if isinstance(manager, Opaque):  # The next call may bring another.
        modes = {"all": manager}
    else:
        own = {error: getattr(manager, f"_{error}") or manager._all for error in _ERRORS}
        modes = {error: mode for error, mode in own.items() if mode is not None}
    _require_quiet("np.errstate", modes.values())
    return modes


def set_or_get(function: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """`np.seterr` or `np.geterr`, as a host call. To set what either has returned is harmless."""
    trace, modes = session(), [*args, *kwargs.values()]
    new = (mode for mode in modes if not any(mode is saved for saved in trace.saved_modes))
    _require_quiet("np.seterr", new)
    if modes and trace.error_modes:
        message = "`np.seterr` is called inside `np.errstate`, which would have to undo it"
        leave_to_python(refuse(message, "use a second `np.errstate`"))
    expected = dict.fromkeys(np.geterr(), "")
    old: dict[str, Any] = call_host(
        f"numpy.{function.__name__}", function, args, kwargs, expected, effect=Effect.PURE
    )
    trace.saved_modes += old.values()
    return old


def is_errstate(manager: Any) -> bool:
    return isinstance(manager.example if isinstance(manager, Opaque) else manager, np.errstate)


@contextlib.contextmanager
def within(manager: Any) -> Iterator[None]:
    """Capture a block under an `np.errstate`. Only its host calls can tell."""
    trace, outer = current(), current().error_modes
    trace.error_modes = outer | _modes_of(manager)
    try:
        yield
    finally:
        trace.error_modes = outer


def _call_within(manager: np.errstate, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with within(manager):
        return current().call(function, *args, **kwargs)


def decorate(manager: np.errstate, function: Any) -> Any:
    """What `manager(function)` returns, in a form that capture can follow."""
    return functools.partial(_call_within, manager, function)


def is_decorated(function: Any) -> bool:
    """Whether this is the user's function under an `np.errstate` decorator."""
    if type(function) is not FunctionType or function.__code__ is not _DECORATED_CODE:
        return False
    inner = vars(function)["__wrapped__"]
    return origin(inner) is not Origin.LIBRARY or is_decorated(inner)


def undecorated(function: Any) -> Any:
    manager = inspect.getclosurevars(function).nonlocals["self"]
    return decorate(manager, function.__wrapped__)
