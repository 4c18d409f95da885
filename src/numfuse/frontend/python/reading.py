"""How much of its arguments a call depends on, when its code is not captured.

Inputs are read part by part: see `boundary.unread`. A function that is listed here needs one part,
or one level, or nothing. Any other may look at all that it is given, so all that is read first.
"""

from __future__ import annotations

import abc
import copy
import enum
import functools
import gc
import operator
from collections.abc import Hashable, Iterable, Iterator, MappingView
from types import (
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    MethodWrapperType,
    SimpleNamespace,
    UnionType,
)
from typing import Any

from numfuse.frontend import budget, visits
from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.signature import PLAIN_KEYS
from numfuse.frontend.origins import is_modelled, is_users
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import representations, structures
from numfuse.frontend.values.convert import has_tracers
from numfuse.frontend.values.structures import Standin, read_whole
from numfuse.frontend.values.texts import wanted_at_run_time
from numfuse.frontend.values.tracers import BINARY_OPERATORS, Choice, Traced

FUNCTION_NAMES = ("__name__", "__qualname__", "__doc__", "__module__")
# These look at no part, or ask for the one that they need.
_BLIND = frozenset(
    {
        *(getattr, hasattr, setattr, delattr, object.__setattr__, callable, super, issubclass),
        *(operator.is_, operator.is_not, operator.not_, operator.truth, functools.partial),
        SimpleNamespace,
    }
)
_ITERATING = frozenset({iter, next, enumerate, zip, list, tuple, map, filter})
_REDUCING = (sum, min, max, any, all, sorted)  # They run only operators of their items.
_ARITHMETIC = frozenset(
    getattr(operator, f"__{kind}{name}__") for name in BINARY_OPERATORS for kind in ("", "i")
) | {operator.neg, operator.pos, operator.invert, abs}
# The methods of a list or a dict that do not look inside its values.
_ARRANGING = (
    *("append", "insert", "pop", "popitem", "setdefault", "get", "copy", "clear", "reverse"),
    *("keys", "values", "items"),
)
_STANDARD = (*representations.TABLES, frozenset)
_KEYED = ("get", "pop", "setdefault", "add", "remove", "discard")
_SUBSCRIPTS = (operator.getitem, operator.setitem, operator.delitem, operator.contains)
_UNORDERED = (
    *(operator.contains, operator.eq, operator.ne, operator.is_, operator.is_not, operator.not_),
    *(operator.truth, getattr, setattr, isinstance, len, bool, set, frozenset),
)
_PLAIN_CLASSES = (type, abc.ABCMeta, enum.EnumType, UnionType)
_LONG = 64  # A list of this length is not read just to find that it is only appended to.


def before_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Read what a library's function will look at."""
    if function is hash and not all(map(visits.has_steady_hash, args)):
        visits.object_to("it depends on a hash")
    _before_search(function, args)
    is_unordered = _ignores_order(function, args, kwargs)
    for item in () if is_unordered else args:
        visits.note_order(item)
    if type(function) in (BuiltinMethodType, MethodWrapperType):
        receiver, name = function.__self__, function.__name__
        if type(receiver) in (list, dict) and name in _ARRANGING:
            return _before_method(receiver, name, args)
        if name == "__setattr__" or (name == "__init__" and not args and not kwargs):
            return None
    if not isinstance(function, Hashable) or not _read_some(function, args):
        is_reducing = any(function is one for one in _REDUCING)
        given = (function, args, kwargs)
        read_all(given, with_names=True, exposes=not is_reducing, is_unordered=is_unordered)
    return None


def _before_search(function: Any, args: tuple[Any, ...]) -> None:
    """A dict or a set that is used with a run-time key may be better as a hash table."""
    if type(function) is BuiltinMethodType and function.__name__ in _KEYED:
        args = (function.__self__, *args)
    elif not any(function is one for one in _SUBSCRIPTS):
        return
    if len(args) < 2 or type(args[0]) not in _STANDARD:
        return
    if has_tracers(args[1]):
        session().inputs.before_search(args[0])
    elif type(args[1]) is str and len(args[0]) > _LONG:
        wanted_at_run_time(args[1], if_data=True)


def _ignores_order(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a set's order can bear on nothing but that of another set."""
    if type(function) is BuiltinMethodType and type(function.__self__) in (set, frozenset):
        return function.__name__ != "pop" and not function.__name__.startswith("_")
    if function is sorted and not kwargs and args and type(args[0]) in (set, frozenset):
        return set(map(type, args[0])) == {str}
    return any(function is one for one in _UNORDERED)


def _read_some(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether this is a call that needs less than everything, which has then been read."""
    if function in _BLIND or type(function) is operator.attrgetter:
        return True
    if function is type and len(args) == 1:
        return True
    if not args:
        return False
    first = args[0]
    if function is isinstance:  # A protocol asks which attributes there are.
        if not all(type(cls) in _PLAIN_CLASSES for cls in structures.nested(args[1:])):
            read_whole(first)
    elif function is len or function is bool:
        if type(first) in (list, dict) and (partial := current().partial.get(id(first))):
            partial.measure(function)
    elif function in (operator.getitem, operator.setitem, operator.contains) and len(args) > 1:
        return _before_subscript(function, *args)
    elif function in _ITERATING or (function is reversed and type(first) is list):
        for item in args:
            if type(item) in (list, dict):
                read_whole(item)
            elif _has_own_methods(item) and hasattr(type(item), "__getitem__"):
                read_all(() if hasattr(type(item), "__iter__") else item)  # Python calls that.
    elif function is vars:
        read_whole(first)
    elif function is copy.copy:
        _watch(read_whole(first))
        session().note_reached(first)
    elif function in _ARITHMETIC and not isinstance(first, str | bytes):
        read_all([item for item in args if not _has_own_methods(item)])
    else:
        return False
    return True


def _has_own_methods(item: Any) -> bool:
    """Whether an operator can reach its parts only through the user's code, which is captured."""
    cls = type(item)
    is_object = cls not in (list, tuple, dict) and structures.has_only_attributes(cls)
    return is_object and is_modelled(cls)


def _is_key(owner: Any, key: Any) -> bool:
    if type(owner) is list:
        return type(key) is int
    return type(owner) is dict and (type(key) in PLAIN_KEYS or isinstance(key, enum.Enum))


def _before_subscript(function: Any, owner: Any, key: Any, *value: Any) -> bool:
    if _has_own_methods(owner):
        return hasattr(type(owner), f"__{function.__name__}__")
    is_search = function is operator.contains and type(owner) is not dict
    if type(owner) not in (list, tuple, dict) or is_search or (value and type(key) is slice):
        return False
    partial = current().partial.get(id(owner))
    if not partial or not _is_key(owner, key) or (value and type(owner) is list):
        read_whole(owner)
        read_all(key)
    elif not value:  # A store reads nothing.
        partial.read(key)
    return True


def _before_method(owner: Any, name: str, args: tuple[Any, ...]) -> None:
    if partial := current().partial.get(id(owner)):
        if name == "get" and args and _is_key(owner, args[0]):
            return partial.read(args[0])
        if name == "append" and len(owner) >= _LONG:
            need = refuse("a list that is passed in grows with each call", "use an array")
            representations.to_dynamic(owner, need, ())
        partial.read_whole()
    return None


def read_all(
    root: Any, with_names: bool = False, exposes: bool = True, is_unordered: bool = False
) -> None:
    """Read all that code which is not captured could reach from `root`, or call on it."""
    trace = session()
    for item in read_parts(root):
        if not is_unordered:
            visits.note_order(item)
        if exposes:
            trace.note_reached(item)
        if type(item) is FunctionType:
            for name in FUNCTION_NAMES if with_names else ():
                trace.inputs.read_member(item, name)
        else:
            _watch(item, with_names)


def read_parts(root: Any) -> Iterable[Any]:
    """Read each container that `root` holds, at any depth. Gives what it has met, but for leaves.

    It stops at the user's functions and methods, which are captured whoever calls them.
    """
    seen: dict[int, Any] = {}
    pending, trace = [root], current()
    while pending:
        item = pending.pop()
        if not (type(item) in PLAIN_KEYS or isinstance(item, Traced | float) or id(item) in seen):
            budget.step(trace)
            seen[id(item)] = item
            pending += reversed(_inside(item))
    return seen.values()


def _watch(item: Any, with_names: bool = False) -> None:
    trace, cls = session(), type(item)
    trace.classes.watch_special_methods(cls)
    for named in (item, cls) if with_names else ():
        if isinstance(named, type) and trace.classes.may_be_patched(named):
            for name in ("__name__", "__qualname__", "__module__"):
                trace.classes.watch_field(named, name)
    if isinstance(item, enum.Enum) and trace.classes.may_be_patched(cls):
        for name in vars(item):
            if name in ("_name_", "_value_") or not name.endswith("_"):
                trace.inputs.watch(vars(item), name, f"{cls.__name__}.{item._name_}.{name}")


def _inside(item: Any) -> Any:
    if type(item) is tuple:
        return item
    if isinstance(item, Choice):
        return item.options
    if structures.is_container(item):
        return () if isinstance(item, Standin) else structures.split(item)[1]
    if type(item) in (BuiltinMethodType, MethodWrapperType):
        return (item.__self__,)
    if isinstance(item, functools.partial):
        is_captured = type(item.func) is FunctionType and is_users(item.func)
        return () if is_captured else (item.func, item.args, item.keywords)
    if isinstance(item, Iterator) and type(item) is not GeneratorType:
        return gc.get_referents(item)
    if isinstance(item, BaseException):
        return item.args
    mapping = getattr(item, "mapping", None) if isinstance(item, MappingView) else None
    return () if mapping is None else list(mapping.values())
