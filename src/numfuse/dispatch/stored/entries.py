"""One stored capture: its guards, in a form that another process can follow, and then its result.

The first section has a step for each guard. A step reads its source, and compares the description
of what it finds with the one that was stored. For `lambda model: np.tanh(model.w)`:

    read   Global(object 4, "np")    gives the module `numpy`, whose dict is now object 7
    read   Attribute(1, "w")         gives a C-ordered vector of float64
    bind   "tanh" in object 7        gives NumPy's `tanh`, of this version

What the steps find makes this process's own guards. Only if they all pass is the second section
read, with the graph and the way to rebuild results. Its lines are counted from the first of their
function, and so follow that function if it moves.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import inspect
import math
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from numfuse.backends import records
from numfuse.backends.fingerprint import Indescribable
from numfuse.backends.records import Reader, Row, Writer
from numfuse.dispatch.stored import names
from numfuse.dispatch.stored.descriptions import BOUND, ERROR_MODES, Describer, digest
from numfuse.frontend import visits
from numfuse.frontend.boundary.guards import Binding, Guards, Read
from numfuse.frontend.boundary.signature import FlatInputs, Kind, Spelled, kind_of
from numfuse.frontend.boundary.sources import Derived, Fact, Fixed, Global, Lookup, Source
from numfuse.frontend.host import calling
from numfuse.frontend.origins import is_users, user_location
from numfuse.frontend.values import structures
from numfuse.frontend.values.reconstruction import Constant
from numfuse.frontend.values.tracers import UNBOUND
from numfuse.ir.location import Location

_NAMED_FLOATS = {
    id(getattr(module, name)): (module.__name__, name)
    for module in (np, math)
    for name in ("nan", "inf")
}
_UNDER_ERRSTATE = np.errstate()(iter).__code__
_COPYABLE = (tuple, list, dict, set, frozenset, slice, np.ndarray, types.CellType)


class Stale(Exception):
    """Something that capture read is not the same in this process."""


def write(
    describer: Describer,
    flat: FlatInputs,
    start: int,
    guards: Guards,
    visited: Iterable[FunctionType],
    calls_anything: bool,
    result: object,
    judge: object = None,
) -> bytes:
    """`describer` has described the `start` arguments, after which `flat` has what was read.

    With a `judge`, it holds only for that one, and for these very numbers and lengths.
    """
    entry = _Writing(describer, flat, start + len(guards.reads))
    entry.follow(guards, start)
    entry.cover(visited)
    if calls_anything:
        entry.writer.row("reach", digest(_reach(describer, flat)))
    if judge:
        entry.writer.row("verdict", digest(_case(judge, flat)))
    entry.writer.row("guards", dataclasses.replace(guards, reads=(), bindings=()))
    head = entry.writer.section()
    entry.guards = guards
    entry.writer.row("tuple", result)
    return records.joined([head, entry.writer.section()])


def head_of(entry: bytes) -> bytes:
    """Entries with one head serve the same calls."""
    return next(records.parted(entry), b"")


def read(describer: Describer, flat: FlatInputs, entry: bytes, judge: object = None) -> Any:
    """The result that was written, unless it raises `Stale`. It may extend `flat` either way."""
    head, body = records.parted(entry)
    reader = Reader(_Reading(describer, flat, judge).makers())
    reader.read(head)
    return reader.read(body)[0]


def _reach(describer: Describer, flat: FlatInputs) -> object:
    kinds = ((item, kind_of(item)) for item in flat.items)
    return describer.of_reach(
        type(item) if kind in (Kind.ARRAY, Kind.SCALAR, Kind.CONTAINER) else item
        for item, kind in kinds
    )


def _case(judge: object, flat: FlatInputs) -> object:
    """What the choice to compile depends on, beyond the program and the extents of arrays."""
    numbers = [item for item in flat.items if type(item) in (bool, int, float, complex)]
    scalars = [item.tobytes() for item in flat.items if issubclass(type(item), np.generic)]
    lengths = [len(item) for item in flat.items if type(item) in (list, dict, set, frozenset)]
    return judge, numbers, scalars, lengths


def _is_key_of(key: Any, item: Any) -> bool:
    """Whether it says that `item` is this very value, as it does of a string or a dtype."""
    key = key.key if type(key) is Spelled else key
    return type(key) is tuple and bool(key) and key[-1] is item


def _roots(source: Source) -> Sequence[Any]:
    """The objects that a source holds."""
    match source:
        case Global(owner) | Lookup(owner) | Fixed(owner):
            return [owner]
    return []


class _Writing:
    def __init__(self, describer: Describer, flat: FlatInputs, stop: int) -> None:
        self._describer, self._flat = describer, flat
        pairs = enumerate(zip(flat.items[:stop], flat.guard_keys, strict=False))
        self._positions = {id(item): at for at, (item, key) in pairs if _is_key_of(key, item)}
        self.writer = Writer(self._special)
        self.guards: Guards | None = None  # Once the head has made them.

    def _is_known(self, item: object) -> bool:
        return self._describer.number(item) is not None

    def follow(self, guards: Guards, start: int) -> None:
        """Each step comes after those that find its objects."""
        waiting = list(guards.bindings)
        for position, (source, key) in enumerate(guards.reads, start):
            if not all(map(self._is_known, _roots(source))):
                waiting = self._bind(waiting)
            if type(source) is Global and not self._is_known(source.names):
                self._find_owner(source.names, source.name)
            self.writer.number(source)  # This may describe more, which must come first.
            found = self._describer.of_input(self._flat.items[position], key)
            self.writer.row("read", source, digest(found))
        while waiting := self._bind(waiting):
            self._find_owner(waiting[0].names, waiting[0].spelling)

    def _bind(self, waiting: list[Binding]) -> list[Binding]:
        """Gives those that still have to wait."""
        while any(self._is_known(binding.names) for binding in waiting):
            later = []
            for binding in waiting:
                if self._is_known(binding.names):
                    found = digest(self._describer.of(binding.item))
                    self.writer.row("bind", binding.names, binding.name, binding.spelling, found)
                else:
                    later.append(binding)
            waiting = later
        return waiting

    def _find_owner(self, space: dict[str, Any], spelling: str) -> None:
        """Of a library's class or module, which numfuse's own code has come by."""
        module = space.get("__name__") or space.get("__module__")
        loaded = names.named(module, "")
        for owner in (loaded, *getattr(loaded, "__dict__", {}).values()):
            if names.holds(owner, space):
                self.writer.number(owner)
        if not self._is_known(space):
            raise Indescribable(spelling)

    def cover(self, visited: Iterable[FunctionType]) -> None:
        """The guards lead to all the code that the last attempt visited. Others may have more."""
        for function in visited:
            space, path = function.__globals__, function.__qualname__
            if self._is_known(function.__code__) or records.is_own(space.get("__name__")):
                continue
            if self._is_known(space) and records.member(space, path) is function:
                found = self._describer.of(function.__code__)
                self.writer.row("visited", space, path, digest(found))
            elif is_users(function):
                raise Indescribable(path)

    def _special(self, item: Any) -> Row | None:
        if (number := self._describer.number(item)) is not None:
            return "known", number
        cls = type(item)
        if cls is Location:
            return self._location(item)
        if id(item) in self._flat.first and cls is not FunctionType:
            raise Indescribable(f"an input's {cls.__name__} is kept")
        if item is self.guards:
            return ("made guards",)
        if cls is Constant and not self._is_known(item.item):
            if self.guards and (position := self._positions.get(id(item.item))) is not None:
                return "constant input", position  # The very string or number that was given.
            self._require_value(item.item)
        if cls is structures.Layout and issubclass(item.cls, set):
            if len(item.items) > 1 and not visits.has_steady_hash(item.items):
                raise Indescribable("the order of a set")
        if cls is float:
            return ("float named", *name) if (name := _NAMED_FLOATS.get(id(item))) else None
        if cls in _COPYABLE or (records.is_own(cls.__module__) and not issubclass(cls, type)):
            return None
        return self._code_row(item) or self._foreign_row(item)

    def _require_value(self, item: Any) -> None:
        """A copy of anything else would be another object, or a set in another order."""
        for leaf in item if type(item) is tuple else [item]:
            if type(leaf) is tuple:
                self._require_value(leaf)
            elif type(leaf) in _COPYABLE and type(leaf) is not slice and not self._is_known(leaf):
                raise Indescribable(f"a constant {type(leaf).__name__}")

    def _location(self, where: Location) -> Row:
        """Rewriting makes lambdas of its own, so no code need have the function's name."""
        codes = (code for code in self._describer.codes if code.co_filename == where.file)
        for code in sorted(codes, key=lambda code: code.co_name != where.function):
            lines = (line for _, _, line in code.co_lines() if line)
            if code.co_firstlineno <= where.line <= max(lines, default=0):
                return "line", code, where.line - code.co_firstlineno, where.function
        if where == user_location():  # A transform's own operations have the line of the call.
            return ("line of the call",)
        raise Indescribable(f"the line {where}")

    def _code_row(self, item: Any) -> Row | None:
        if type(item) is CodeType:  # Of a function that is defined while capturing.
            twins = (code for code in self._describer.codes if code == item)
            if twin := next((one for one in twins if one.co_filename == item.co_filename), None):
                return "known", self._describer.number(twin)
        if type(item) is FunctionType and (where := calling.place_of(item)):
            return "caller", where, item.__globals__
        if type(item) is FunctionType and item.__code__ is _UNDER_ERRSTATE:
            manager = inspect.getclosurevars(item).nonlocals["self"]
            modes = {name[1:]: getattr(manager, name) for name in ERROR_MODES}
            return "errstate", modes, vars(item)["__wrapped__"]
        return None

    def _foreign_row(self, item: Any) -> Row | None:
        """A library's function, class or module. The user's own must have been described."""
        cls = type(item)
        if cls is types.MethodType:
            return "method", item.__func__, item.__self__
        module: Any
        if isinstance(item, ModuleType):
            module, name = item.__name__, (item.__name__, "")
        elif cls is FunctionType:
            module, name = item.__globals__.get("__name__"), None
        elif callable(item) or item is ... or item is NotImplemented:
            module, name = getattr(item, "__module__", None), None
        else:
            return None
        if records.is_own(module) and not (name or self._is_captured_code(item)):
            return None
        if is_users(item) and not records.is_own(module):
            raise Indescribable(f"no guard leads to {getattr(item, '__qualname__', cls)}")
        if cls.__module__ in ("functools", "operator") and not hasattr(item, "__name__"):
            return None
        if (name := name or names.name_of(item)) and names.named(*name) is item:
            return "named", *name, digest(self._describer.of(item))
        if cls in BOUND and hasattr(type(item.__self__), item.__name__):
            return "bound", item.__self__, item.__name__
        return None

    def _is_captured_code(self, item: Any) -> bool:
        """As a polyfill is. It has to be described, since later steps read its globals."""
        return self.guards is None and is_users(item)


class _Reading:
    def __init__(self, describer: Describer, flat: FlatInputs, judge: object) -> None:
        self._describer, self._flat, self._judge = describer, flat, judge
        self._reads: list[Read] = []
        self._bindings: list[Binding] = []
        self._guards = Guards()

    def makers(self) -> dict[str, Callable[..., Any]]:
        return {
            "read": self._read,
            "bind": self._bind,
            "visited": self._visited,
            "reach": lambda known: _require(_reach(self._describer, self._flat), known, "a callee"),
            "verdict": lambda known: _require(_case(self._judge, self._flat), known, "its payoff"),
            "guards": self._accept,
            "made guards": lambda: self._guards,
            "known": self._describer.objects.__getitem__,
            "constant input": lambda position: Constant(self._flat.items[position]),
            "named": self._named,
            "float named": names.named,
            "method": types.MethodType,
            "bound": _bound,
            "line": lambda code, line, function: Location(
                code.co_filename, code.co_firstlineno + line, function
            ),
            "line of the call": user_location,
            "caller": calling.caller_at,
            "errstate": lambda modes, inner: np.errstate(**modes)(inner),
        }

    def _may_load(self, space: dict[str, Any], name: str) -> bool:
        """A module may load an attribute when first asked. Only the live code can ask for that."""
        is_plain = "__getattr__" not in space or records.is_own(space.get("__name__"))
        return is_plain or name in self._describer.mentioned

    def _read(self, source: Source, known: str) -> None:
        if type(source) is Lookup and isinstance(source.owner, ModuleType):
            if not self._may_load(vars(source.owner), source.name):
                raise Stale(source.name)
        elif isinstance(source, Fact | Derived) and not _is_fact(source.function):
            raise Stale(source.function)
        key = self._flat.read(source)
        _require(self._describer.of_input(self._flat.items[-1], key), known, source)
        self._reads.append(Read(source, key))

    def _bind(self, space: dict[str, Any], name: str, spelling: str, known: str) -> None:
        module = names.named(space.get("__name__"), "") if "__getattr__" in space else None
        if name not in space and names.holds(module, space) and not is_users(module):
            if known != _ABSENT and self._may_load(space, name):
                with contextlib.suppress(AttributeError):
                    getattr(module, name)
        item = space.get(name, UNBOUND)
        _require(self._describer.of(item), known, spelling)
        self._bindings.append(Binding(space, name, item, spelling))

    def _visited(self, space: dict[str, Any], path: str, known: str) -> None:
        function = records.member(space, path)
        _require(
            type(function) is FunctionType and self._describer.of(function.__code__), known, path
        )

    def _named(self, module: str, path: str, known: str) -> Any:
        item = (records.own if records.is_own(module) else names.named)(module, path)
        _require(self._describer.of(item), known, f"{module}.{path}")
        return item

    def _accept(self, others: Guards) -> None:
        """The guards that are plain data need no counterparts."""
        steps: Any = {"reads": tuple(self._reads), "bindings": tuple(self._bindings)}
        self._guards = dataclasses.replace(others, **steps)
        if not dataclasses.replace(self._guards, reads=()).accept(self._flat):  # Those are made.
            raise Stale("a number or a size")


_ABSENT = digest(Describer().of(UNBOUND))


def _require(description: object, known: str, what: object) -> None:
    if digest(description) != known:
        raise Stale(getattr(what, "name", what))


def _is_fact(function: Any) -> bool:
    """Following a guard calls this, so it must be one that only looks."""
    if type(function) is FunctionType:
        return records.is_own(function.__globals__.get("__name__"))
    if type(function) is functools.partial:
        return function.func is abc.ABCMeta.__subclasscheck__ or _is_fact(function.func)
    return function in (len, bool) or type(function) is operator.attrgetter


def _bound(owner: Any, name: str) -> Any:
    """A method that is written in C."""
    found = inspect.getattr_static(type(owner), name)
    if not isinstance(found, types.MethodDescriptorType | types.WrapperDescriptorType):
        raise Stale(name)
    return found.__get__(owner)
