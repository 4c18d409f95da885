"""Library functions that only arrange their arguments, and so can run on the stand-ins."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import operator
import types
import typing
import warnings
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend import placement
from numfuse.frontend.boundary.unsourced import MUTATING_METHODS
from numfuse.frontend.containers import iteration
from numfuse.frontend.heap.objects import PooledObject
from numfuse.frontend.origins import is_users
from numfuse.frontend.polyfills import loops
from numfuse.frontend.python import reading
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import lowerings, representations, structures
from numfuse.frontend.values.convert import has_tracers
from numfuse.frontend.values.lowerings import RULES
from numfuse.frontend.values.mixed import types_of
from numfuse.frontend.values.planes import Planar
from numfuse.frontend.values.slots import before_change, require_local
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import Opaque, Tracer

_COLLECTORS = (list, tuple, set, frozenset, dict, collections.deque, collections.Counter)
_TAKES_TEST = (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
_TAKES_FUNCTION = (*_TAKES_TEST, functools.reduce, itertools.starmap)
_LOOKS_INTO_LAST = (itertools.chain.from_iterable, itertools.starmap, itertools.compress)
_STRUCTURAL = frozenset(
    {
        *_COLLECTORS,
        *_TAKES_FUNCTION,
        *(contextlib.nullcontext, warnings.catch_warnings, enum.auto),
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
_STORING_METHODS = ("append", "appendleft", "insert", "setdefault", "get", "pop", "__setitem__")
_KEYED_METHODS = (*_STORING_METHODS, "add", "remove", "discard")


def _receiver(function: Any) -> Any:
    return getattr(function, "__self__", None)


def is_structural(function: Any) -> bool:
    """Whether the function only arranges its arguments, so that it can run on stand-ins."""
    if isinstance(function, type) and issubclass(function, BaseException | tuple):
        return True
    if isinstance(function, operator.itemgetter | operator.attrgetter):
        return True
    receiver = _receiver(function)
    if structures.is_container(receiver) or isinstance(receiver, BaseException | MappingView):
        return True
    owner = getattr(function, "__objclass__", receiver)  # As for `list.append` or `Point._make`.
    if isinstance(owner, type) and issubclass(owner, list | dict | set | tuple | BaseException):
        return True
    module = getattr(function, "__globals__", {}).get("__name__")
    return module == "dataclasses" or (
        isinstance(function, typing.Hashable) and function in _STRUCTURAL
    )


def only_stores(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether a structural function keeps the numbers that it is given, and looks at none."""
    if isinstance(function, type):
        return issubclass(function, BaseException | tuple) or function in (slice, functools.partial)
    name, receiver = getattr(function, "__name__", ""), _receiver(function)
    is_default = isinstance(receiver, dict) and name in _STORING_METHODS
    return name in ("append", "appendleft") or (is_default and not has_tracers(args[0]))


def call_structural(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run it on the stand-ins. If it wants values that they lack, a container changes form."""
    trace, name = current(), getattr(function, "__name__", "")
    if getattr(function, "__module__", None) == "dataclasses":
        for item in filter(lambda item: isinstance(item, PooledObject), reading.read_parts(args)):
            item.give_up()
    is_unbound = hasattr(function, "__objclass__") and _receiver(function) is None and args
    if is_unbound:
        if type(args[0]) is function.__objclass__ or isinstance(args[0], Standin | Opaque):
            return trace.call(trace.call(getattr, args[0], name), *args[1:], **kwargs)
    receiver = args[0] if is_unbound else _receiver(function)
    is_change = name in MUTATING_METHODS and structures.is_container(receiver)
    if type(receiver) in representations.SEQUENCES and name == "extend" and len(args) == 1:
        if isinstance(args[0], Opaque) or iteration.is_long(args[0]):
            trace.call(loops.extend, receiver, *args)
            return None
    if type(receiver) in (list, tuple) and name in ("index", "count") and not is_unbound:
        if all(map(types_of, (*receiver, *args))) and has_tracers((receiver, args)):
            return trace.call(getattr(loops, name), receiver, *args)
    if name == "pop":
        iteration.require_order(receiver)
    if type(receiver) is list and name == "sort" and not args:
        ordered = trace.call(sorted, receiver, **kwargs)
        if type(ordered) is list:
            return trace.call(operator.setitem, receiver, slice(None), ordered)
        need = refuse("this list is sorted by run-time keys", "use `sorted`")
        representations.to_dynamic(receiver, need, receiver)
        raise representations.to_last_form(receiver, need)
    if function in _COLLECTORS and args:
        if isinstance(args[0], Iterator) or (
            is_users(args[0]) and not isinstance(args[0], dict | Standin)
        ):
            args = (_contents(function, args[0]), *args[1:])
        if isinstance(args[0], Opaque):
            raise _run_time_keys(function)
        is_table = (
            function in (*representations.TABLES, frozenset) and trace.decisions.allows_tables
        )
        if is_table and iteration.is_long(args[0]) and has_tracers(args[0]):
            return _made_at_run_time(function, args, kwargs, _run_time_keys(function))
    if is_change and name == "update" and any(isinstance(item, Opaque | Standin) for item in args):
        raise representations.to_last_form(
            receiver, refuse("this adds run-time keys", "use an array")
        )
    has_other_form = representations.may_be_table(receiver) or (
        function in representations.TABLES and trace.decisions.allows_tables
    )
    has_other_form |= trace.decisions.may_break and not is_change
    try:
        with representations.cheaply(
            has_other_form and not any(isinstance(item, Iterator) for item in args)
        ):
            return _arrange(function, name, receiver, is_change, args, kwargs)
    except representations.Costly as costly:
        if not structures.is_container(receiver):
            return _made_at_run_time(function, args, kwargs, costly.need)
        if is_change:
            representations.to_dynamic(receiver, costly.need, receiver)
        raise representations.to_last_form(receiver, costly.need) from None


def _contents(collector: Any, source: Any) -> Any:
    """What the collector takes from an iterator or the user's object, which may be a mapping."""
    call = current().call
    if isinstance(source, Iterator):
        is_mapping = False
    elif collector is dict:
        is_mapping = call(hasattr, source, "keys")
    else:
        is_mapping = collector is collections.Counter and call(isinstance, source, Mapping)
    if not is_mapping:
        return call(list, source)
    keys = call(list, call(call(getattr, source, "keys")))
    if type(keys) is not list:
        raise _run_time_keys(collector)
    return call(dict, [(key, call(operator.getitem, source, key)) for key in keys])


def _run_time_keys(function: Any) -> CaptureError:
    message = f"the items of this {function.__name__} are known only at run time"
    return refuse(message, "use an array")


def _made_at_run_time(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], need: CaptureError
) -> Any:
    if function in (set, frozenset, dict, collections.Counter) and len(args) == 1 and not kwargs:
        if (table := placement.table_of(function, *args)) is not None:
            return table
    raise need


def _arrange(
    function: Any,
    name: str,
    receiver: Any,
    is_change: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    trace = current()
    if function in _TAKES_TEST:
        args = (functools.partial(_passes, args[0]), *args[1:])
    elif function in _TAKES_FUNCTION:
        args = (functools.partial(trace.call, args[0]), *args[1:])
    if function is itertools.accumulate:
        combine = args[1] if len(args) > 1 else kwargs.get("func")
        args = (args[0], functools.partial(trace.call, combine or operator.add))
        kwargs = {key: item for key, item in kwargs.items() if key != "func"}
    if kwargs.get("key") and name == "groupby":
        kwargs = {**kwargs, "key": functools.partial(trace.call, kwargs["key"])}
    is_storing = name in _STORING_METHODS or (
        isinstance(function, type) and issubclass(function, BaseException | tuple)
    )
    for item in () if is_storing else args:
        if isinstance(item, Iterator):
            require_local(item)
    if function in _LOOKS_INTO_LAST and args:  # A generator may yield what has not been read.
        args = (*args[:-1], map(structures.read_whole, args[-1]))
    if isinstance(receiver, dict | set) and name in _KEYED_METHODS and args:
        args = (structures.map_nested(_concrete, args[0]), *args[1:])
    elif (
        function in (set, frozenset, collections.Counter) and args and not isinstance(args[0], dict)
    ):
        args = ([structures.map_nested(_concrete, item) for item in iteration.unrolled(args[0])],)
    elif function is dict and args and type(args[0]) in (list, tuple):
        args = ([(structures.map_nested(_concrete, key), item) for key, item in args[0]],)
    if is_change:
        before_change(receiver)
    result = function(*args, **kwargs)
    if is_change and isinstance(receiver, dict | set) and has_tracers(list(receiver)):
        raise lowerings.unsupported("this way of adding run-time keys", "add them one by one")
    return result


def _passes(test: Any, item: Any) -> Any:
    call = current().call
    return call(bool, item if test is None else call(test, item))


def _concrete(item: Any) -> Any:
    return item.concrete("a key") if isinstance(item, Tracer | Planar) else item


RULES.is_structural, RULES.only_stores = is_structural, only_stores
RULES.call_structural = call_structural
