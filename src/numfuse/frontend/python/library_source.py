"""Captures a library's own Python source, as it does the user's, where that works.

`np.polynomial.polynomial.polyval(x, c)` has no lowering, but it is a short loop over NumPy's
operators, so it compiles, and can be differentiated. The attempt is all or nothing. It is given up
at the first refusal, exception or host call, or after a few dozen calls of Python functions.
Capture then starts again, and treats the user's call as one that only Python can make.

An object that capture cannot copy, such as a sparse matrix, is opaque. If it is an input whose
class is written in Python it is still *readable*: `matrix.data` is an input like any other, and a
method or a property that only reads its object is captured in the same way. An object of
a *covered* class, such as a spline, is copied as the user's own are: see `origins.cover`.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.sources import Fixed, Lookup, Source
from numfuse.frontend.decisions import Topic
from numfuse.frontend.host import effects
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.origins import COVERED, is_covered, is_third_party, is_users, may_be_numeric
from numfuse.frontend.rewrite import functions
from numfuse.frontend.trace import refuse
from numfuse.frontend.values import lowerings, representations, structures
from numfuse.frontend.values.lowerings import DECLINED
from numfuse.frontend.values.tracers import Opaque, Traced
from numfuse.ir.graph import Node

_MOST_CALLS = 64
_MOST_COVERED_CALLS = 512  # What is covered is known to be worth following.
# From what is covered, these are the library's answer. Others may show that its source has changed.
_BAD_INPUT = (ValueError, RuntimeError, NotImplementedError, np.exceptions.AxisError)
_log = logging.getLogger(__name__)  # At the level DEBUG, it says why an attempt was given up.


def captured(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call of a library's function, or DECLINED."""
    trace = session()
    if type(function) is not FunctionType or not may_be_numeric(function):
        return DECLINED
    if (entry := effects.of(function)) and entry.effect is not Effect.PURE:
        return DECLINED
    leaves = list(structures.nested((args, kwargs)))
    is_open = any(isinstance(leaf, Traced) or _has_state(leaf) for leaf in leaves)
    if trace.library_calls is not None:
        return _enter(function, args, kwargs) if is_open or not entry else DECLINED
    if not is_open or any(isinstance(leaf, Opaque) and not is_readable(leaf) for leaf in leaves):
        return DECLINED
    if function in trace.decisions[Topic.UNCAPTURED]:
        return DECLINED
    is_named = f"{function.__module__}.".startswith(tuple(COVERED.get(function.__qualname__, ())))
    most = _MOST_COVERED_CALLS if is_named or any(map(is_covered, args[:1])) else _MOST_CALLS
    return _attempt(function, functools.partial(_enter, function, args, kwargs), most)


def from_source(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a lowering: what the source of a library's function gives, whatever its own lowering."""
    if type(function) is not FunctionType:
        raise lowerings.Unlowered
    result = attempted(function, functools.partial(_enter, function, args, kwargs))
    if result is DECLINED:
        raise lowerings.Unlowered
    return result


def _has_state(item: Any) -> bool:
    is_users_object = is_users(item) and structures.is_container(item)
    return is_users_object or is_covered(item) or is_readable(item)


def attempted(callee: Any, run: Callable[[], Any]) -> Any:
    """What `run` gives, which follows a covered function or constructor, or DECLINED."""
    trace = session()
    if trace.library_calls is not None:
        return run()
    if callee in trace.decisions[Topic.UNCAPTURED]:
        return DECLINED
    return _attempt(callee, run, _MOST_COVERED_CALLS)


def is_readable(item: Any) -> bool:
    trace = session()
    if type(item) is not Opaque or id(item) not in trace.inputs.positions:
        return False
    cls: Any = type(item.example)
    is_plain = cls.__dictoffset__ and cls.__getattribute__ is object.__getattribute__
    return bool(is_plain) and _is_followed(cls) and not trace.decisions[Topic.KEEPS_OPAQUE]


def _is_followed(item: Any) -> bool:
    """The standard library's objects, such as an `Event`, are there to be changed from outside."""
    return is_users(item) or is_third_party(item)


def captured_method(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `captured`, for what the class of a readable object holds."""
    if type(function) is not FunctionType or not _is_followed(function):
        return DECLINED
    if lowerings.lookup(function):
        return session().call(function, *args, **kwargs)
    return captured(function, args, kwargs)


def _attempt(function: Any, run: Callable[[], Any], most_calls: int) -> Any:
    trace = session()
    scope, start, trace.library_calls = trace.scope, len(trace.scope.nodes), most_calls
    is_known, may_break = most_calls == _MOST_COVERED_CALLS, trace.may_break_here()
    try:
        with representations.cheaply():
            result = run()
        if is_known and may_break:  # A call that is refused at run time is replayed.
            return result
        # A refusal that waits for run time would fail where a host call succeeds.
        if not any(getattr(op, "kind", None) is CaptureError for op in _ops(scope.nodes[start:])):
            return result
    except (Exception, representations.Costly) as error:
        if is_known and not may_break and type(error) in _BAD_INPUT:
            raise
        _log.debug("%s is not followed", lowerings.name_of(function), exc_info=True)
    finally:
        trace.library_calls = None
    need = effects.graph_break(lowerings.name_of(function), function, ())
    if trace.decisions.may_break and not effects.of(function):
        raise need
    trace.decisions.require(Topic.UNCAPTURED, function, need=need)
    raise need


def _ops(nodes: Sequence[Node]) -> Iterator[Any]:
    for node in nodes:
        yield node.op
        yield from (inner.op for region in node.regions for inner in region.walk())


def _enter(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace = session()
    trace.library_calls = left = (trace.library_calls or 0) - 1
    if left < 0 or not (rewritten := functions.rewritten(function)):
        raise refuse("this library function is too long to follow", "call it outside")

    def part(name: str, source: Source) -> Any:
        return structures.read_whole(trace.inputs.root((id(function), name), source, name))

    cells: dict[str, CellType] = {
        name: part(name, Fixed(cell)) for name, cell in functions.cells_of(function).items()
    }
    defaults = part("__defaults__", Lookup(function, "__defaults__"))
    keyword_defaults = part("__kwdefaults__", Lookup(function, "__kwdefaults__"))
    namespace = trace.inputs.namespace(function.__globals__)
    trace.inputs.definitions.update(rewritten.nested)
    made = functions.make_function(rewritten.code, namespace, cells, defaults, keyword_defaults)
    return trace.call(made, *args, **kwargs)
