"""Says what a live object is, in words that mean the same in every process.

A guard asks for *that very* class, function or module, which another process does not have. It has
a *counterpart*: what it finds by the same way, if that has the same description. Objects are
numbered as they are described, so where all descriptions have been equal, equal numbers are
counterparts. A stored program names the user's objects only by these numbers.

An identity stands for all that capture assumes without a guard, so a description has all of that:

    code            its instructions and constants, and its lines counted from its first
    a function      its code. If no guard looks inside it, also its defaults, cells and globals
    a class         its bases, its data and special methods, and the names of its other methods
    a library's     its name, and the library's version

The place in the file is left out, so an edit elsewhere changes nothing. So is the code of an
ordinary method, since capture guards each one that it calls.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import decimal
import dis
import enum
import fractions
import functools
import hashlib
import operator
import pathlib
import re
import struct
import sys
import types
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from numfuse.backends.fingerprint import Indescribable
from numfuse.backends.records import codes_in, is_own, state_of
from numfuse.dispatch.stored.names import name_of, named, release_of
from numfuse.frontend.boundary.signature import Spelled, Wrapper, is_static, unwrapped
from numfuse.frontend.boundary.sources import names_of
from numfuse.frontend.origins import Origin, is_users, is_written_in_c, module_origin
from numfuse.frontend.values import structures
from numfuse.frontend.values.tracers import Marker
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Region

ERROR_MODES = ("_all", "_divide", "_over", "_under", "_invalid")  # Of an `np.errstate`.
_MOST_STEPS = 50_000  # For one description.
_ATOMS = (type(None), bool, str, bytes, type(...), type(NotImplemented))
_SPELLED = (range, fractions.Fraction, decimal.Decimal, np.finfo, np.iinfo)
_NUMBERS = (int, float, complex, str, bytes)
_DESCRIPTORS = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
)
# Where each of these classes keeps what makes one differ from the next.
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset", "fdel"),
    enum.property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    types.GenericAlias: ("__origin__", "__args__"),
    types.UnionType: ("__args__",),
    **dict.fromkeys(_DESCRIPTORS, ("__objclass__", "__name__")),
}
BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)
_MODULE_FACTS = ("__name__", "__package__", "__file__")  # Capture reads these without a guard.
# They say where a class is written, or come and go as it is used. A guard covers any that is read.
_INCIDENTAL = frozenset(
    """
    __firstlineno__ __doc__ __static_attributes__ __slotnames__ __annotations__ __annotate__
    __annotate_func__ __annotations_cache__ _abc_impl _inverted_ __weakref__ __dict__
    """.split()  # noqa: SIM905
)
# Python may run the methods of these classes' subclasses unseen.
_UNWATCHED = (enum.Enum, BaseException, type, ModuleType, *_NUMBERS)
_METHODS = (FunctionType, property, functools.cached_property, staticmethod, classmethod, Wrapper)
_CLASS_HOOKS = ("__class_getitem__", "__init_subclass__", "__subclasshook__")  # And these.
# What code reads through these modules is another thing in each process.
_VOLATILE = ("os", "posix", "nt", "sys", "time", "datetime", "random", "pathlib", "platform")
_CALLED_BY_CAPTURE = ("__init__", "__post_init__", "__call__")
_CODE_FIELDS = operator.attrgetter(
    *("co_name", "co_qualname", "co_flags", "co_argcount", "co_posonlyargcount"),
    *("co_kwonlyargcount", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_code"),
    "co_exceptiontable",
)


class _Depth(enum.IntEnum):
    """How much of the user's objects a description takes in."""

    GUARDED = 0  # Capture reads their attributes and calls their methods only under guards.
    REACHED = 1  # All of those.
    UNGUARDED = 2  # And the contents of arrays.


def digest(description: object) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()


class Describer:
    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.codes: list[CodeType] = []
        self.mentioned: set[str] = set()  # The globals and attributes that those name.
        self._numbers: dict[int, int] = {}  # By id.
        self._described: dict[int, _Depth] = {}  # By number.
        self._depth = _Depth.GUARDED
        self._steps = 0
        self._number(sys.modules)
        self._number(names_of(sys.modules["builtins"]))

    def copy(self) -> Describer:
        other = copy.copy(self)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def number(self, item: object) -> int | None:
        return self._numbers.get(id(item))

    def _number(self, item: object) -> int:
        number = self._numbers.setdefault(id(item), len(self.objects))
        if number == len(self.objects):
            self.objects.append(item)
        return number

    def of(self, item: Any) -> object:
        self._steps = 0
        return self._any(item)

    def of_input(self, item: Any, key: Any) -> object:
        """Of its guard key. Other guards look inside a function that has a key like this."""
        if type(item) is FunctionType and type(key) is tuple and key[0] is item.__code__:
            self._steps = 0
            return self._outside(item)
        return self.of(key)

    def of_reach(self, items: Iterable[Any]) -> object:
        """Of all the user's code that these lead to, for where Python is free to run any of it."""
        self._depth = _Depth.REACHED
        return self.of(tuple(items))

    @contextlib.contextmanager
    def _at(self, depth: _Depth) -> Iterator[None]:
        outer, self._depth = self._depth, depth
        try:
            yield
        finally:
            self._depth = outer

    def _each(self, items: Iterable[Any], is_exact: bool = False) -> list[object]:
        return [self._any(item, is_exact) for item in items]

    def _any(self, item: Any, is_exact: bool = False) -> object:
        """Capture reads arrays and objects under guards, unless numfuse's own code holds them."""
        cls = type(item)
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Indescribable("too many objects")
        if cls in _ATOMS:
            return item
        if cls is tuple:
            return self._each(item, is_exact)
        if cls in _NUMBERS:
            return _number(cls, item)
        if (number := self._numbers.get(id(item))) is not None:
            if self._described.get(number, -1) >= self._depth:
                return "the", number
        if (value := self._value(item, is_exact)) is not None:
            return value
        number = self._number(item)
        self._described[number] = self._depth
        return "a", number, self._object(item, is_exact)

    def _value(self, item: Any, is_exact: bool) -> object:
        """Of what has no identity that matters. Otherwise None."""
        cls = type(item)
        if cls is Spelled:  # Each kind of thing has an exact description.
            is_unhashable = type(item.key) is tuple and item.key[-1] is None
            return "spelled", self._any(item.key), is_unhashable and item.spelling
        if cls is structures.Layout:
            items = self._members(item.items) if issubclass(item.cls, set) else None
            parts = (item.cls, items is None and item.items, item.attributes, item.setting)
            return "layout", items, self._each(parts)
        if issubclass(cls, np.dtype):
            is_plain = item.isbuiltin == 1
            return item.char, is_plain or (repr(item), self._any(item.metadata, is_exact))
        if cls is Marker:
            return "marker", item.name
        if cls is types.MappingProxyType:
            return "view", self._each(item.items(), is_exact)
        if issubclass(cls, np.generic) and not is_users(cls):
            return self._any(item.dtype), item.tobytes()
        if issubclass(cls, tuple) and is_own(cls.__module__):
            return cls.__qualname__, self._each(item, is_exact)
        return None

    def _members(self, members: Iterable[Any]) -> object:
        """No guard looks inside these. A capture that depends on their order is not stored."""
        listed = list(members)
        with self._at(_Depth.UNGUARDED):
            return self._each(sorted(listed) if set(map(type, listed)) == {str} else listed)

    def _object(self, item: Any, is_exact: bool) -> object:
        cls = type(item)
        if cls is FunctionType:
            return self._outside(item), self._inside(item)
        if cls is CodeType:
            return self._code(item)
        if issubclass(cls, type):
            return self._class(item)
        if issubclass(cls, ModuleType):
            with self._at(_Depth.UNGUARDED):
                hook = self._any(is_users(item) and vars(item).get("__getattr__"))
            return self._any(cls), self._namespace(vars(item)), hook
        if cls is CellType:
            return self._each(structures.split(item)[1], is_exact)
        if cls in _FIELDS:
            return cls.__name__, self._each((getattr(item, at) for at in _FIELDS[cls]), is_exact)
        if cls in _GETTERS:
            return self._each(item.__reduce__(), is_exact)
        if cls in BOUND and not isinstance(item.__self__, ModuleType | None):
            return item.__qualname__, self._any(item.__self__, is_exact)
        if cls in _SPELLED or (issubclass(cls, pathlib.PurePath) and not is_users(cls)):
            return cls.__name__, repr(item)
        if issubclass(cls, np.ndarray):
            is_exact |= self._depth is _Depth.UNGUARDED
            if is_exact and (cls is not np.ndarray or item.dtype.hasobject):
                raise Indescribable(cls)
            contents = is_exact and hashlib.sha256(item.tobytes()).hexdigest()
            return self._each((cls, item.dtype, item.shape)), contents
        if issubclass(cls, Wrapper):
            return "wrapper", self._any(unwrapped(item))
        return self._any(cls), self._instance(item, is_exact)

    def _instance(self, item: Any, is_exact: bool) -> object:
        cls = type(item)
        if cls.__dictoffset__:
            self._number(object.__getattribute__(item, "__dict__"))
        if issubclass(cls, Region | Symbol):
            raise Indescribable(cls)
        if is_own(cls.__module__):
            return self._attributes(item, is_exact or not issubclass(cls, structures.Transparent))
        if cls is named("optree", "PyTreeSpec"):
            return self._any(item.__getstate__(), is_exact)
        if cls is np.errstate:
            return self._each(getattr(item, name) for name in ("_call", *ERROR_MODES))
        is_valued = issubclass(cls, (enum.Enum, *_NUMBERS, frozenset, tuple))
        if is_valued or cls.__module__ in ("dataclasses", "typing"):
            return self._items(item, is_exact), self._attributes(item, is_exact)
        if is_static(item):
            if not (name := name_of(item)):
                raise Indescribable(cls)
            return name, release_of(name[0])
        if structures.is_container(item) and not is_users(cls):
            return self._items(item, is_exact), self._attributes(item, is_exact)
        if is_exact:
            raise Indescribable(cls)
        if self._depth and (is_users(cls) or callable(item)):
            return self._items(item, False), self._attributes(item, False)
        return None

    def _items(self, item: Any, is_exact: bool) -> object:
        """By the methods of the standard class, so that none of the user's runs."""
        base: Any
        for base in type(item).__mro__:
            if base in _NUMBERS:
                return _number(base, item)
            if base in (set, frozenset):
                return self._members(base.__iter__(item))
            if base in (list, tuple, collections.deque):
                return self._each(base.__iter__(item), is_exact)
            if base in (dict, collections.OrderedDict):
                return self._each(base.items(item), is_exact)
        return None

    def _attributes(self, item: Any, is_exact: bool) -> object:
        cls = type(item)
        if cls.__dictoffset__:
            held = object.__getattribute__(item, "__dict__")
            state = state_of(item) if is_own(cls.__module__) else held
        else:
            state = {} if is_users(cls) and not structures.slots(cls) else state_of(item)
        return self._each((one for one in state.items() if one[0] not in _INCIDENTAL), is_exact)

    def _namespace(self, names: dict[str, Any]) -> object:
        facts = self._each(names.get(name) for name in _MODULE_FACTS)
        return self._number(names), facts

    def _code(self, code: CodeType) -> object:
        self.codes.append(code)
        self.mentioned.update(code.co_names)
        first = code.co_firstlineno
        lines = [(start, line and line - first) for start, _, line in code.co_lines()]
        return _CODE_FIELDS(code), lines, self._each(code.co_consts)

    def _outside(self, function: FunctionType) -> object:
        self._number(function)
        return self._any(function.__code__), self._namespace(function.__globals__)

    def _inside(self, function: FunctionType) -> object:
        module = function.__globals__.get("__name__")
        cells, defaults = function.__closure__, (function.__defaults__, function.__kwdefaults__)
        names = (function.__name__, function.__qualname__, function.__module__)
        if is_users(function) and not is_own(module):
            own = self._each((names, cells, defaults, tuple(vars(function).items())))
            return own, self._globals(function)
        if (name := name_of(function)) and module_origin(name[0]) is Origin.LIBRARY:
            for cell in cells or ():  # Guards cover what they hold, if its source is captured.
                self._number(cell)
            return name, release_of(module), self._any(defaults)
        parts = (names, cells, defaults, vars(function).get("__wrapped__"))
        return release_of(module), self._each(parts, not is_users(function))

    def _globals(self, function: FunctionType) -> object:
        """Those that it names, and the members of the user's modules that it may name."""
        codes, found = list(codes_in(function.__code__)), []
        steps = (step for code in codes for step in dis.get_instructions(code))
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        mentioned = sorted({name for code in codes for name in code.co_names})
        spaces = [(function.__globals__, sorted(read))]
        for space, names in spaces:
            for name in filter(space.__contains__, names):
                found.append((name, self._any(item := space[name])))
                if self._depth is _Depth.UNGUARDED and is_volatile(item):
                    raise Indescribable(f"code that Python may run unseen uses `{name}`")
                if type(item) is ModuleType and is_users(item):
                    if not any(vars(item) is known for known, _ in spaces[1:]):
                        spaces.append((vars(item), mentioned))
        return found

    def _class(self, cls: type) -> object:
        self._number(names_of(cls))
        module, name = cls.__module__, cls.__qualname__
        head = name, cls.__name__, self._each((module, type(cls), cls.__mro__[1:]))
        is_named = not is_users(cls) and named(module, name) is cls
        if is_own(module) or is_named or is_written_in_c(cls):
            return head, release_of(module), self._any(vars(cls).get("_fields"))
        bases = (cls, *filter(is_users, cls.__mro__[1:]))
        with self._at(_Depth.UNGUARDED if issubclass(cls, _UNWATCHED) else self._depth):
            return head, [self._members_of(base, cls) for base in bases]

    def _members_of(self, base: type, cls: type) -> object:
        """A special method of one class may name an attribute of another."""
        unhooked, members = _unhooked(cls), dict(vars(base))
        if issubclass(cls, enum.Flag):  # It makes members as they are asked for.
            members.pop("_value2member_map_", None)
        return [
            (name, self._member(name, one))
            if self._depth or name in unhooked or not issubclass(type(one), _METHODS)
            else (name, type(one).__qualname__)
            for name, one in members.items()
            if name not in _INCIDENTAL
        ]

    def _member(self, name: str, item: Any) -> object:
        with self._at(_Depth.UNGUARDED if name in _CLASS_HOOKS else self._depth):
            return self._any(item)


def _number(base: Any, item: Any) -> object:
    if base is float:
        return "float", struct.pack("d", float.__float__(item))
    if base is complex:
        parts = (vars(complex)[part].__get__(item) for part in ("real", "imag"))
        return "complex", struct.pack("dd", *parts)
    return ("int", int.__format__(item, "x")) if base is int else base.__repr__(item)


def is_volatile(item: Any) -> bool:
    cls = type(item)
    has_home = cls in (FunctionType, types.BuiltinFunctionType) or issubclass(cls, type)
    home = item.__name__ if cls is ModuleType else (item if has_home else cls).__module__
    return str(home).partition(".")[0] in _VOLATILE


def _unhooked(cls: type) -> set[str]:
    """The attributes that Python may use by itself while capturing, and all that those name."""
    members = [pair for base in filter(is_users, cls.__mro__) for pair in vars(base).items()]
    found = {
        name
        for name, _ in members
        if len(name) > 2 and name[0] == name[-1] == "_" and name not in _CALLED_BY_CAPTURE
    }
    count = 0
    while count < len(found):
        count = len(found)
        for member in [one for name, one in members if name in found]:
            fields = (getattr(member, field) for field in _FIELDS.get(type(member), ()))
            for function in (member, *fields):
                if type(function) is FunctionType:
                    found.update(*(code.co_names for code in codes_in(function.__code__)))
    return found
