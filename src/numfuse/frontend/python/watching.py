"""Lifts the watch on unhooked methods during calls that cannot reach one.

Once an instance of the user's class may be in the hands of code without hooks, a profile hook sees
every call (`Session.expose`), and capture is five times slower. Most of those calls are numfuse's
own, made on the way from `x[i] + 1` to its nodes. That has only numbers to work on.
"""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, EllipsisType, ModuleType, NoneType
from typing import Any

import numpy as np

from numfuse.frontend import placement
from numfuse.frontend.boundary.session import session
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.values import lowerings
from numfuse.frontend.values.mixed import Mixed
from numfuse.frontend.values.tracers import TracedArray, TracedScalar
from numfuse.ir.python_release import PYTHON

_NUMERIC = frozenset({TracedArray, TracedScalar, Mixed, int, float, bool, NoneType, EllipsisType})
_LIBRARY_FUNCTIONS = (np.ufunc, type(np.sum))
_PURE_MODULES = ("_operator", "math")
_PURE_BUILTINS = (abs, bool, float, int, len, max, min, range)
# Later releases rewrite the bytecode of every function on the stack when the hook changes.
_IS_QUICK_TO_LIFT = PYTHON < (3, 12)


def _is_numeric(item: Any) -> bool:
    if type(item) is slice:
        item = (item.start, item.stop, item.step)
    return all(map(_is_numeric, item)) if type(item) is tuple else type(item) in _NUMERIC


def _is_arithmetic(function: Any) -> bool:
    if type(function) is BoundMethod:
        return type(function.receiver) in (TracedArray, TracedScalar)
    if type(function) is BuiltinFunctionType and type(module := function.__self__) is ModuleType:
        is_known = module.__name__ in _PURE_MODULES or function in _PURE_BUILTINS
    else:
        is_known = type(function) in _LIBRARY_FUNCTIONS or any(
            function is f for f in _PURE_BUILTINS
        )
    return is_known and not ((lowering := lowerings.lookup(function)) and lowering.is_taught)


def call_unwatched(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call in the user's code, without the profile hook if it needs none."""
    hook: Any = sys.getprofile()
    if not (_IS_QUICK_TO_LIFT and getattr(hook, "__self__", None) is session()):
        return placement.call_placing(function, *args, **kwargs)
    try:
        sys.setprofile(None)
        if not (_is_numeric((args, tuple(kwargs.values()))) and _is_arithmetic(function)):
            sys.setprofile(hook)
        return placement.call_placing(function, *args, **kwargs)
    finally:
        sys.setprofile(hook)
