"""When statements are worth capturing, judged from their syntax and from what they are given.

A capture takes milliseconds. So `y = np.tanh(w @ x)` on small arrays is captured once Python has
run it a few hundred times, and a loop at once. `key = name + str(n)` never is: nothing that it
reads leads to an array, so it could not repay a call of compiled code.
"""

from __future__ import annotations

import ast
import gc
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from numfuse.dispatch.breaks.payoff import ARRAY_STEP
from numfuse.frontend.boundary.signature import Wrapper
from numfuse.frontend.breaks.drivers import has_loop, operations
from numfuse.frontend.rewrite.scopes import own_nodes

_HOT = 2_000_000  # Statements are captured once Python has spent about this much on them.
_BLAZING = 30 * _HOT  # Statements that cost this much are captured before they have ever run.
_RUNS_IN_RECURSION = 16  # A function that calls itself is much like a loop.
_LIBRARY_CALL = 2500  # What a function such as `np.median` or `x.sum` spends before it starts.
_MANY_SCALARS = 64  # Operations. Fewer, on Python's own numbers, cost less than a region's entry.
_NEAREST = 64  # Of the things that a value holds, those that are looked at.
_LEAVES = (type, ModuleType, FunctionType, BuiltinFunctionType, Wrapper, np.ndarray)
_NUMERIC_PACKAGES = ("numpy", "scipy", "numfuse")


def may_pay(statements: Sequence[ast.stmt], read_first: Iterable[Any]) -> bool:
    """Whether a region could start here, given what the first statement reads."""
    if has_loop(statements) or operations(statements) >= _MANY_SCALARS:
        return True
    return any(_is_numeric(item) for given in read_first for item in _nearest(given))


def runs_until_hot(statements: Sequence[ast.stmt], inputs: Iterable[Any], recurs: bool) -> int:
    """The run at which to capture these statements. A loop is captured at its first."""
    if has_loop(statements):
        return 1
    calls = (node for node in own_nodes(statements) if isinstance(node, ast.Call))
    cost = _LIBRARY_CALL * sum(isinstance(call.func, ast.Attribute) for call in calls)
    cost += operations(statements) * (ARRAY_STEP + max(map(_size, inputs), default=0))
    runs = 1 if cost > _BLAZING else 2 + _HOT // max(cost, ARRAY_STEP)
    return min(runs, _RUNS_IN_RECURSION) if recurs else runs


def scale(inputs: Iterable[Any]) -> int:
    """The largest of the sizes and integers on which the length of a loop may depend."""

    def of(item: Any) -> int:
        if type(item) in (int, np.int64):
            return abs(int(item))
        return len(item) if type(item) in (list, tuple) else _size(item)

    return max([1, *map(of, inputs)])


def _nearest(root: Any) -> Iterator[Any]:
    """`root` and what it holds, breadth first. None of the user's code runs."""
    found = [root]
    for item in found:
        yield item
        if len(found) < _NEAREST and not issubclass(type(item), _LEAVES):
            held = item[:8] if type(item) in (list, tuple) else gc.get_referents(item)
            found += held[:_NEAREST]


def _is_numeric(item: Any) -> bool:
    cls = type(item)
    if issubclass(cls, ModuleType):  # One of the user's may hold arrays.
        return str(vars(item).get("__name__")).partition(".")[0] not in sys.stdlib_module_names
    owner = item if cls in (type, FunctionType, BuiltinFunctionType) else cls
    return str(owner.__module__).startswith(_NUMERIC_PACKAGES)


def _size(item: Any) -> int:
    """Of an array, or of the largest that an object holds."""
    return max((one.size for one in _nearest(item) if type(one) is np.ndarray), default=0)
