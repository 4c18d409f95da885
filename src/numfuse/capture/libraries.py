"""Calls of library functions that have no lowering: run them now, or leave them to the host.

Only what is known to be pure, or to do no more than arrange its arguments, runs while capturing.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
import types
import typing
import warnings
from collections.abc import Iterator, MappingView
from typing import Any

import numpy as np

from numfuse.capture import examples, iteration
from numfuse.capture.objects import BoundMethod
from numfuse.capture.signature import is_static
from numfuse.capture.unsourced import MUTATING_METHODS
from numfuse.tracing import containers, dispatch
from numfuse.tracing.convert import adopt, has_tracers
from numfuse.tracing.dispatch import Unlowered
from numfuse.tracing.host import call_host
from numfuse.tracing.origins import is_users
from numfuse.tracing.slots import before_change, require_local
from numfuse.tracing.templates import Deferred
from numfuse.tracing.trace import current
from numfuse.tracing.tracers import NOTHING, Opaque, Traced, Tracer

_COLLECTORS = (list, tuple, set, frozenset, collections.deque, sorted)
_TAKES_FUNCTION = (
    *(filter, functools.reduce, itertools.starmap, itertools.filterfalse),
    *(itertools.takewhile, itertools.dropwhile),
)
_STRUCTURAL = frozenset(
    {
        *_COLLECTORS,
        *_TAKES_FUNCTION,
        *(np.errstate, contextlib.nullcontext, warnings.catch_warnings),
        *(dict, slice, super, object, property, staticmethod, classmethod, issubclass),
        *(dict.fromkeys, object.__new__, tuple.__new__, object.__getattribute__, typing.cast),
        *(collections.OrderedDict, collections.defaultdict, collections.Counter),
        *(collections.namedtuple, types.SimpleNamespace, operator.itemgetter, operator.attrgetter),
        *(functools.partial, functools.wraps, functools.update_wrapper, functools.cached_property),
        *(dataclasses.dataclass, dataclasses.field, dataclasses.fields, dataclasses.asdict),
        *(dataclasses.astuple, dataclasses.is_dataclass, itertools.chain.from_iterable),
        *(item for item in vars(itertools).values() if isinstance(item, type)),
    }
)
_TEXT = (str, repr, format, ascii)
_STORING_METHODS = ("append", "appendleft", "insert", "setdefault", "get", "pop", "__setitem__")


def _receiver(function: Any) -> Any:
    return getattr(function, "__self__", None)


def is_structural(function: Any) -> bool:
    """Whether the function only arranges its arguments, so that it can run on stand-ins."""
    if isinstance(function, type) and issubclass(function, BaseException | tuple):
        return True
    if isinstance(function, operator.itemgetter | operator.attrgetter):
        return True
    receiver = _receiver(function)
    if containers.is_container(receiver) or isinstance(receiver, BaseException | MappingView):
        return True
    owner = getattr(function, "__objclass__", receiver)  # As for `list.append` or `Point._make`.
    if isinstance(owner, type) and issubclass(owner, list | dict | set | tuple | BaseException):
        return True
    module = getattr(function, "__globals__", {}).get("__name__")
    return module == "dataclasses" or (
        isinstance(function, typing.Hashable) and function in _STRUCTURAL
    )


def call_structural(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace, name = current(), getattr(function, "__name__", "")
    is_unbound = hasattr(function, "__objclass__") and _receiver(function) is None and args
    receiver = args[0] if is_unbound else _receiver(function)
    is_storing = name in _STORING_METHODS or (
        isinstance(function, type)
        and function is not tuple
        and issubclass(function, BaseException | tuple)
    )
    if function in _COLLECTORS and args:
        if isinstance(args[0], Opaque):
            return call_unlowered(function, args, kwargs)
        args = (
            list(iteration.unrolled(args[0]))
            if not containers.is_container(args[0]) or is_users(args[0])
            else args[0],
            *args[1:],
        )
        if function is sorted and _needs_values(args[0], kwargs.get("key")):
            return call_unlowered(function, args, kwargs)
    if function in _TAKES_FUNCTION and args[0] is not None:
        args = (functools.partial(trace.call, args[0]), *args[1:])
    if function is itertools.accumulate:
        combine = args[1] if len(args) > 1 else kwargs.pop("func", None)
        args = (args[0], functools.partial(trace.call, combine or operator.add))
    if kwargs.get("key") and (function is sorted or name in ("sort", "groupby")):
        kwargs = {**kwargs, "key": functools.partial(trace.call, kwargs["key"])}
    for item in () if is_storing else args:
        if isinstance(item, Iterator):
            require_local(item)
    if (
        isinstance(receiver, dict | set)
        and name in (*_STORING_METHODS, "add", "remove", "discard")
        and args
    ):
        args = (containers.map_nested(_concrete, args[0]), *args[1:])
    is_change = name in MUTATING_METHODS and not isinstance(receiver, type | BaseException)
    if is_change and containers.is_container(receiver):
        before_change(receiver)
    return function(*args, **kwargs)


def _concrete(item: Any) -> Any:
    return item.concrete("a key") if isinstance(item, Tracer) else item


def _needs_values(items: Any, key: Any) -> bool:
    return has_tracers([current().call(key, item) for item in items] if key else list(items))


def is_constant(item: Any) -> bool:
    if isinstance(item, set | MappingView):
        items: Any = item
        return all(map(is_constant, containers.nested(list(items))))
    return is_static(item) and not isinstance(item, Tracer)


def call_unlowered(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_pure = examples.is_pure(function)
    if is_pure:  # It would exhaust an iterator anyway, and a list can be handed to the host.
        args = tuple(
            current().call(list, item) if isinstance(item, Iterator) else item for item in args
        )
    if is_pure and all(map(is_constant, containers.nested((function, args, kwargs)))):
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
        leaves = containers.nested(result)
        if all(is_constant(leaf) or isinstance(leaf, np.ndarray | Iterator) for leaf in leaves):
            try:
                return adopt(result)
            except Unlowered:
                pass
    if function in _TEXT or (
        isinstance(_receiver(function), str) and function.__name__ in ("format", "join")
    ):
        return Deferred(functools.partial(_apply, function), (args, kwargs), "")
    if function is id:
        raise dispatch.unsupported("`id`", "compare with `is`")
    return call_host_learning(function, args, kwargs)


def _apply(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def call_host_learning(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A host call, whose result is as well typed as can be learned without an effect."""
    name = dispatch.name_of(function)
    if isinstance(function, BoundMethod):
        receiver = function.receiver
        cls = receiver.python_type if isinstance(receiver, Traced) else type(receiver.example)
        name = f"{cls.__name__}.{function.name}"
    elif isinstance(function, Opaque):
        name = (
            "a Python callable"
            if function.example is NOTHING
            else dispatch.name_of(function.example)
        )
    lesson = examples.learn(function, args, kwargs)
    result = call_host(name, function, args, kwargs, lesson.expected, lesson.written)
    return lesson.adjust(result)


def _advance(iterator: Iterator[Any]) -> tuple[bool, Any]:
    item = next(iterator, NOTHING)
    return item is not NOTHING, item


def host_next(iterator: Opaque) -> tuple[Any, Any]:
    """Whether a run-time iterator has another item, and that item."""
    found: tuple[Any, Any] = call_host("next", _advance, (iterator,), {}, (True, NOTHING))
    return found
