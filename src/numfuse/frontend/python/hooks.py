"""Everything that rewritten code refers to by name."""

from __future__ import annotations

import builtins as builtins
import contextlib
import functools
import importlib.util
import operator
import sys
from collections.abc import Callable, Hashable
from collections.abc import Mapping as Mapping
from collections.abc import Sequence as Sequence
from types import FunctionType, ModuleType
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend import placement, visits
from numfuse.frontend.boundary.session import session
from numfuse.frontend.containers.deferred_text import formatted, of_pieces
from numfuse.frontend.containers.iteration import unrolled as unrolled
from numfuse.frontend.control import exceptions, regions
from numfuse.frontend.control.flags import flag as flag
from numfuse.frontend.control.generators import Pushable as Pushable
from numfuse.frontend.control.generators import can_push
from numfuse.frontend.control.raising import proxied, proxy
from numfuse.frontend.polyfills import loops
from numfuse.frontend.python import calls, dialects, library_calls, operators, reading, unpacking
from numfuse.frontend.python.frames import Frame as Frame
from numfuse.frontend.python.frames import LoopShape as LoopShape
from numfuse.frontend.python.managers import Managed as Managed
from numfuse.frontend.python.managers import barrier as barrier
from numfuse.frontend.python.matching import TEXTS as TEXTS
from numfuse.frontend.python.matching import has_part as has_part
from numfuse.frontend.python.matching import matched_part as matched_part
from numfuse.frontend.python.matching import read_part as read_part
from numfuse.frontend.python.unpacking import collected
from numfuse.frontend.python.unpacking import spread as spread
from numfuse.frontend.python.unpacking import unpacked as unpacked
from numfuse.frontend.python.watching import call_unwatched
from numfuse.frontend.trace import current, tick
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import truth
from numfuse.frontend.values.lowerings import unsupported as unsupported
from numfuse.frontend.values.slots import Global
from numfuse.frontend.values.structures import read_whole as read_whole
from numfuse.frontend.values.tracers import (
    BINARY_OPERATORS,
    COMPARISONS,
    UNBOUND,
    Choice,
    Opaque,
    Tracer,
)

NOT_THE_USERS = (*exceptions.NOT_THE_USERS, CaptureError)  # No `except` may catch these.
make_slice = slice

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, f"__{name}__")
        for name in (*BINARY_OPERATORS, *COMPARISONS, "neg", "pos", "invert", "not", "getitem")
    },
    **{f"i{name}": getattr(operator, f"__i{name}__") for name in BINARY_OPERATORS},
    "is": operator.is_,
    "is not": operator.is_not,
}


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if unpacking.Spread in map(type, args):
        return unpacking.call_spread(function, args, kwargs)
    if dialect := dialects.in_force():
        return dialect(function, args, kwargs)
    if sys.getprofile():
        return call_unwatched(function, args, kwargs)
    return placement.call_placing(function, *args, **kwargs)


def as_items(item: Any) -> Any:
    return item if isinstance(item, Opaque) or can_push(item) else collected(item)


def suppressed(function: Any, *kinds: Any) -> Any:
    """`with suppress(...)` is captured as `try`."""
    if function is not contextlib.suppress:
        raise unsupported("another context manager named `suppress`", "rename it")
    return kinds


def operate(name: str, *operands: Any) -> Any:
    if name in _OPERATORS:
        return call(_OPERATORS[name], *operands)
    found = call(operator.contains, *reversed(operands))
    return found if name == "in" else operators.negation(found)


def attribute(owner: Any, name: str) -> Any:
    return calls.call(getattr, owner, name)


def as_bool(item: Any) -> Any:
    return item if type(item) is bool else call(bool, item)


def choose(site: Hashable, test: Any, then: Callable[[], Any], orelse: Callable[[], Any]) -> Any:
    if isinstance(test, bool):
        return then() if test else orelse()
    return regions.branch(truth(test), then, orelse, site)


def both(site: Hashable, left: Any, right: Callable[[], Any]) -> Any:
    return choose(site, as_bool(left), right, lambda: left)


def either(site: Hashable, left: Any, right: Callable[[], Any]) -> Any:
    return choose(site, as_bool(left), lambda: left, right)


def compare(site: Hashable, names: Sequence[str], left: Any, *others: Callable[[], Any]) -> Any:
    right = others[0]()
    result = operate(names[0], left, right)
    if len(names) == 1:
        return result
    return both((site, len(names)), result, lambda: compare(site, names[1:], right, *others[1:]))


class _Loaded:
    """The old value in `x[i] += y`, whose in-place operators go through the hooks."""

    def __init__(self, item: Any) -> None:
        self.item = item


for _name in BINARY_OPERATORS:
    setattr(
        _Loaded, f"__i{_name}__", lambda old, new, name=f"i{_name}": operate(name, old.item, new)
    )


class Target:
    """Stands for `owner` on the left of an assignment, or after `del`."""

    def __init__(self, owner: Any) -> None:
        object.__setattr__(self, "owner", owner)

    def __getattribute__(self, name: str) -> Any:
        return _Loaded(attribute(_owner(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        call(setattr, _owner(self), name, value)

    def __delattr__(self, name: str) -> None:
        call(delattr, _owner(self), name)

    def __getitem__(self, key: Any) -> Any:
        return _Loaded(call(operator.getitem, _owner(self), key))

    def __setitem__(self, key: Any, value: Any) -> None:
        owner = _owner(self)
        if isinstance(owner, Tracer) and type(value) is Choice:
            regions.for_each_option(value, lambda held: call(operator.setitem, owner, key, held))
        else:
            call(operator.setitem, owner, key, value)

    def __delitem__(self, key: Any) -> None:
        call(operator.delitem, _owner(self), key)


def _owner(target: Target) -> Any:
    return object.__getattribute__(target, "owner")


def made(column: int, item: Any) -> Any:
    if type(item) is dict and not structures.is_key(tuple(item)):
        item = {operators.concrete_key(key): value for key, value in item.items()}
    since = tick()
    return placement.placed(current().born(item), column, since)


def made_class(cls: type) -> type:
    current().born(cls)
    return cls


def gathered(column: int, kind: str, items: tuple[Any, ...]) -> Any:
    """A set or dict display, whose keys may be known only at run time."""
    since = tick()
    return placement.placed(calls.call(set if kind == "set" else dict, items), column, since)


def first_of(function: Any) -> Any:
    """For `next` of a generator expression or of `iter(...)`, with which nothing can go on."""
    return functools.partial(_first, tick()) if function is next else function


def _first(since: int, items: Any, *default: Any) -> Any:
    is_new = can_push(items) and current().birth(items) > since
    return calls.call(loops.first if is_new else next, items, *default)


def raisable(error: Any) -> Any:
    if isinstance(error, Choice):
        raise unsupported("raising one of several exceptions", "raise each in its own branch")
    if error is KeyboardInterrupt or isinstance(error, KeyboardInterrupt):  # It looks like Ctrl-C.
        raise unsupported("raising `KeyboardInterrupt`", "raise an exception of your own")
    return proxy(Exception, error) if isinstance(error, Opaque) else error


def require_own_exception() -> None:
    """For a bare `raise`. What the caller is handling will be another exception next time."""
    if sys.exception() in (None, current().callers_exception):
        raise unsupported("a bare `raise` outside its `except` block", "name the exception")


def require_bound(item: Any) -> None:
    if isinstance(item, Choice) and any(option is UNBOUND for option in item.options):
        regions.for_each_option(item, lambda held: None)


def cause(error: Any) -> Any:
    if isinstance(error, Opaque):
        return proxy(Exception, error)
    return None if isinstance(error, Tracer) else error


def caught(error: BaseException) -> Any:
    real = proxied(error)
    return error if real is None else real


def defined(key: int, function: FunctionType) -> FunctionType:
    trace = session()
    trace.defined[id(function)] = (function, key)
    trace.born(vars(function))
    trace.born(function)
    return function


def definer(key: int) -> Callable[[FunctionType], FunctionType]:
    return functools.partial(defined, key)


def decorator(function: Any) -> Callable[[Any], Any]:
    return functools.partial(call, function)


_FAILED_IMPORT = "an import has failed, which it may not in another process"


def imported(name: str, level: int, *members: str) -> ModuleType:
    """`members` are what a `from` statement is about to take from it."""
    package = sys._getframe(1).f_globals.get("__package__")
    name = importlib.util.resolve_name("." * level + name, package)
    try:
        module = __import__(name, fromlist=members) if members else importlib.import_module(name)
        for member in members:
            if not hasattr(module, member):
                session().inputs.watch(module, member)
                visits.object_to(_FAILED_IMPORT)
        return module
    except Exception:
        visits.object_to(_FAILED_IMPORT)
        raise
    finally:
        session().inputs.watch(sys.modules, name, f"sys.modules[{name!r}]")


def fetch_globals(names: Sequence[str]) -> None:
    for name in names:
        reading.read_all(Global(sys._getframe(1).f_globals, name).get())


_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def _render(*parts: Any) -> str:
    def shown(value: Any, conversion: int, spec: str) -> str:
        return format(_CONVERSIONS[conversion](value) if conversion >= 0 else value, spec)

    return "".join(part if isinstance(part, str) else shown(*part) for part in parts)


def text(*parts: Any) -> Any:
    """An f-string: literal parts, and a (value, conversion, format) for each field."""
    reading.read_all(parts, with_names=True)
    if all(map(library_calls.is_constant, structures.nested(parts))):
        return _render(*parts)
    pieces = [part[0] if _is_bare(part) else part for part in parts]
    return of_pieces(formatted(_render, parts), pieces)


def _is_bare(part: Any) -> bool:
    """Whether this is a field with no conversion and no format."""
    return type(part) is tuple and part[1] < 0 and type(part[2]) is str and not part[2]
