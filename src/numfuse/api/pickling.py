"""What it takes to send a compiled function to another process."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

_TWIN = "_twin"


def named(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def reduce_decorated(compiled: Any, remake: Callable[[Any], Any]) -> str | tuple[Any, ...]:
    """For a compiled function that has taken its function's name."""
    if compiled.__module__ != "__main__" or not isinstance(compiled._function, FunctionType):
        return str(compiled.__qualname__)
    # A worker of joblib has no such name. Its pickler sends the twin by value, and others by name.
    return _from_twin, (compiled._twin, remake)


def twin_of(function: FunctionType) -> FunctionType:
    """A copy whose name leads to it through the compiled function."""
    state = function.__globals__, function.__name__, function.__defaults__, function.__closure__
    twin = FunctionType(function.__code__, *state)
    twin.__module__, twin.__qualname__ = function.__module__, f"{function.__qualname__}.{_TWIN}"
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
    return twin


def _from_twin(twin: FunctionType, remake: Callable[[Any], Any]) -> Any:
    owner = named("__main__", twin.__qualname__.removesuffix(f".{_TWIN}"))
    return owner if getattr(owner, _TWIN, None) is twin else remake(twin)
