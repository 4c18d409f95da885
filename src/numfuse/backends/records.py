"""Writes numfuse's own records as plain data, and makes them again in another process.

Each object is a *row*: the name of a *maker*, and the numbers of earlier rows, which are its
arguments. Strings and small ints are *atoms*, with negative numbers. `[Operand(0)]` is

    0  own      "numfuse.frontend.values.reconstruction", "Operand"
    1  form     row 0, "position"
    2  record   row 1, 0
    3  list     row 2

So shared objects stay shared. One that is part of a cycle is made blank, and filled in later.

Unlike unpickling, reading calls only the makers that are listed here or given to the `Reader`. They
can name numfuse's own classes and functions, but call none, and they import nothing else.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import operator
import struct
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, TypeAlias

import numpy as np

from numfuse.backends.fingerprint import FOR_DERIVATIVES, Indescribable
from numfuse.errors import CaptureError
from numfuse.ir import dims
from numfuse.ir.dims import Expr, Placeholder, Symbol
from numfuse.ir.graph import Graph, Primitive, Region, Value
from numfuse.ir.location import Location
from numfuse.ir.meshes import Grid, P
from numfuse.ir.types import OBJECT, Array, ArrayType, box

Row: TypeAlias = tuple[Any, ...]  # A maker's name, and the objects that it takes.
Form: TypeAlias = tuple[type, tuple[str, ...]]  # A class, and the attributes that a record has.
_LENGTH_BYTES = 8
_BY_VALUE = (ArrayType, Location)  # A graph has many equal ones.
_GETTERS = {
    cls.__name__: cls for cls in (operator.methodcaller, operator.itemgetter, operator.attrgetter)
}
_MUTABLE = (list, dict, CellType)
_set = object.__setattr__


def joined(parts: Iterable[bytes]) -> bytes:
    return b"".join(piece for part in parts for piece in (len(part).to_bytes(_LENGTH_BYTES), part))


def parted(data: bytes) -> Iterator[bytes]:
    """The inverse of `joined`."""
    stop = 0
    while (start := stop + _LENGTH_BYTES) <= len(data):
        stop = start + int.from_bytes(data[stop:start])
        yield data[start:stop]


def is_own(module: object) -> bool:
    """Given a module's name."""
    return type(module) is str and module.partition(".")[0] == "numfuse"


def member(owner: Any, path: str) -> Any:
    """What a dotted name means in a module or its globals, or else None. No code is run."""
    for name in path.split(".") if path else ():
        names = owner if type(owner) is dict else getattr(owner, "__dict__", {})
        owner = names.get(name)
        owner = owner.__func__ if type(owner) in (staticmethod, classmethod) else owner
    return owner


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


def own(module: str, path: str) -> Any:
    """As `member`, in a module of numfuse's, which is imported if need be."""
    if not is_own(module) or module.endswith("__main__"):
        raise Indescribable(module)
    found = member(importlib.import_module(module), path)
    if path and not is_own(_home(found)):  # That module has only imported it.
        raise Indescribable(path)
    return found


def _home(item: Any) -> Any:
    is_function = type(item) is FunctionType
    return item.__globals__.get("__name__") if is_function else getattr(item, "__module__", None)


def _own_name(item: Any) -> tuple[str, str] | None:
    """A public class has the name of its package, and a lambda only that of a variable."""
    if not is_own(module := _home(item)):
        return None
    if member(sys.modules[module], path := item.__qualname__) is item:
        return module, path
    return None if "<locals>" in path else own_variable(item)


def own_variable(item: object) -> tuple[str, str] | None:
    """A module of numfuse's, and the global there that holds this very object."""
    for module in (getattr(item, "__module__", ""), *sys.modules.copy()):
        if module.startswith("numfuse."):
            for name, held in vars(sys.modules[module]).copy().items():
                if held is item:
                    return module, name
    return None


def _codes_under(module: str, path: str) -> list[CodeType]:
    outer = inspect.unwrap(member(own(module, ""), path))
    return list(codes_in(outer.__code__)) if type(outer) is FunctionType else []


def _closure(module: str, path: str, index: int, defaults: Any, named: Any, *cells: Any) -> Any:
    code = _codes_under(module, path)[index]
    made = FunctionType(code, vars(sys.modules[module]), None, defaults, cells)
    made.__kwdefaults__ = named
    return made


def _is_record(cls: type) -> bool:
    """Any other class of numfuse's may say that its attributes are all that there is to it."""
    is_listed = cls in (Symbol, Value, P) or issubclass(cls, CaptureError | Grid)
    is_data = dataclasses.is_dataclass(cls) or getattr(cls, "is_record", False)
    return is_own(cls.__module__) and (is_listed or is_data)


@functools.cache
def _cached_names(cls: type) -> frozenset[str]:
    found = (item for base in cls.__mro__ for item in vars(base).items())
    return frozenset(name for name, one in found if isinstance(one, functools.cached_property))


def state_of(record: Any) -> dict[str, Any]:
    """Its attributes, without those that it would compute again."""
    cls: Any = type(record)
    if not cls.__dictoffset__:
        slots = (name for base in cls.__mro__ for name in vars(base).get("__slots__", ()))
        return {name: getattr(record, name) for name in slots if hasattr(record, name)}
    state: dict[str, Any] = vars(record)
    if (cached := _cached_names(cls)).isdisjoint(state):
        return state
    return {name: value for name, value in state.items() if name not in cached}


def _form(cls: type, *names: str) -> Form:
    if not _is_record(cls):
        raise Indescribable(cls)
    return cls, names


def _fill_record(record: Any, form: Form, *values: Any) -> Any:
    """Asking for its `__dict__` would make one more object for the collector to visit."""
    for name, value in zip(form[1], values, strict=True):
        _set(record, name, value)
    return record


def _blank(form: Form) -> Any:
    cls: Any = form[0]
    return Exception.__new__(cls) if issubclass(cls, CaptureError) else object.__new__(cls)


def _error(form: Form, args: tuple[Any, ...], *values: Any) -> Any:
    error = _blank(form)
    vars(error).update(zip(form[1], values, strict=True))
    error.args = args
    return error


def _named_tuple(cls: Any, *items: Any) -> Any:
    return tuple.__new__(cls, items)


def _fill_dict(mapping: dict[Any, Any], *parts: Any) -> dict[Any, Any]:
    mapping.update(zip(parts[::2], parts[1::2], strict=True))
    return mapping


def _array(data: bytes, dtype: Any, dense: Any, shape: Any, is_writeable: bool) -> Array:
    array = np.frombuffer(data, dtype).reshape(dense).copy()  # A copy is aligned.
    array.flags.writeable = is_writeable
    return array if dense == shape else np.broadcast_to(array, shape)


def _polynomial(terms: Any) -> dims.Dim:
    return sum(dims.product(map(dims.of, monomial)) * factor for monomial, factor in terms)


def _placeholder(prefix: str, position: int) -> Any:
    return dims.as_atom({"i": dims.axis, "r": dims.result}[prefix](position))


_MAKERS: Mapping[str, Callable[..., Any]] = {
    "own": own,
    "closure": _closure,
    "form": _form,
    "record": lambda form, *values: _fill_record(object.__new__(form[0]), form, *values),
    "blank record": _blank,
    "fill record": _fill_record,
    "error": _error,
    "member": lambda cls, name: vars(cls)["_member_map_"][name],
    "named tuple": _named_tuple,
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "blank list": list,
    "fill list": lambda made, *items: list.extend(made, items),
    "dict": lambda *parts: _fill_dict({}, *parts),
    "blank dict": dict,
    "fill dict": _fill_dict,
    "cell": CellType,
    "blank cell": CellType,
    "fill cell": CellType.cell_contents.__set__,
    "defaultdict": collections.defaultdict,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "slice": slice,
    "range": range,
    "text": lambda data: data.decode("utf-8", "surrogatepass"),
    "int": lambda digits: int(digits, 16),
    "float": lambda data: struct.unpack("d", data)[0],
    "complex": complex,
    "partial": lambda function, args, named: functools.partial(function, *args, **named),
    "getter": lambda name, args: _GETTERS[name](*args),
    "dtype": np.dtype,
    "scalar": lambda data, dtype: np.frombuffer(data, dtype)[0],
    "array": _array,
    "box": box,
    "expression": Expr,
    "polynomial": _polynomial,
    "placeholder": _placeholder,
}


class Writer:
    """`special` is asked first about each object but an atom, and may give its row.

    What has no row raises `Indescribable`.
    """

    def __init__(self, special: Callable[[Any], Row | None]) -> None:
        self._special = special
        self._numbers: dict[int, int] = {}  # By id.
        self._kept: list[Any] = []  # So that no id is used again.
        self._equal: dict[Hashable, int] = {}  # Atoms, and those of `_BY_VALUE`.
        self._forms: dict[Form, Form] = {}
        self._open: dict[int, Row] = {}  # By id, how to make a blank for each that is unfinished.
        self._row_count = self._atom_count = 0
        self._rows: list[list[Any]] = []
        self._atoms: list[Any] = []
        self._serials: list[int] = []
        self._raw = bytearray()

    def section(self) -> bytes:
        """The rows since the last section. Sections are read in order, and a reader may stop."""
        text = json.dumps([self._atoms, sorted(self._serials), self._rows], separators=(",", ":"))
        data = joined([text.encode(), bytes(self._raw)])
        self._rows, self._atoms, self._serials, self._raw = [], [], [], bytearray()
        return data

    def row(self, maker: str, *parts: Any) -> int:
        return self._add([maker, *map(self.number, parts)])

    def _add(self, row: list[Any]) -> int:
        self._rows.append(row)
        self._row_count += 1
        return self._row_count - 1

    def number(self, item: Any) -> int:
        if (number := self._numbers.get(key := id(item))) is not None:
            return number
        cls: Any = type(item)
        if key in self._open:
            number = self.row(*self._open.pop(key))
        elif cls in _BY_VALUE or _is_atom(item):
            if (number := self._equal.get(value := (cls, item))) is None:
                number = self._equal[value] = (self._new if cls in _BY_VALUE else self._atom)(item)
        else:
            number = self._new(item)
        self._kept.append(item)
        return self._numbers.setdefault(key, number)

    def _atom(self, item: Any) -> int:
        self._atoms.append(item)
        self._atom_count += 1
        return -self._atom_count

    def _new(self, item: Any) -> int:
        cls = type(item)
        if row := self._special(item):
            return self.row(*row)
        if cls is tuple:
            return self.row("tuple", *item)
        if cls in _MUTABLE:
            return self._cyclic(item, cls.__name__, (), _contents(item))
        if issubclass(cls, Symbol) and cls is not Placeholder:
            return self._symbol(item)
        if _is_record(cls):
            return self._record(item)
        if cls is bytes:
            self._raw += item
            return self.row("bytes", len(self._raw) - len(item), len(self._raw))
        return self.row(*_row_of(item))

    def _cyclic(self, item: Any, maker: str, first: Row, parts: Sequence[Any]) -> int:
        self._open[key := id(item)] = (f"blank {maker}", *first)
        numbers = [*map(self.number, first), *map(self.number, parts)]
        if self._open.pop(key, None):
            return self._add([maker, *numbers])
        self._add([f"fill {maker}", self._numbers[key], *numbers])
        return self._numbers[key]

    def _form(self, cls: type, names: Iterable[str]) -> Form:
        form = (cls, tuple(names))
        if form not in self._forms:
            self._forms[form], self._numbers[id(form)] = form, self.row("form", cls, *form[1])
        return self._forms[form]

    def _record(self, item: Any) -> int:
        cls: Any = type(item)
        state = state_of(item)
        if issubclass(cls, Primitive):
            state = state | {name: () for name in FOR_DERIVATIVES if name in state}
        form = self._form(cls, state)
        if isinstance(item, CaptureError):
            return self.row("error", form, item.args, *state.values())
        if cls.__hash__ not in (None, object.__hash__):  # A blank one could not be hashed.
            return self.row("record", form, *state.values())
        return self._cyclic(item, "record", (form,), list(state.values()))

    def _symbol(self, symbol: Symbol) -> int:
        """A size may still name a value of the trace, of which only the identity matters."""
        state = {name: one for name, one in vars(symbol).items() if name not in ("serial", "key")}
        if isinstance(symbol, Value) and type(symbol.region) not in (Region, Graph):
            state |= {"region": None, "producer": None}
        form = self._form(type(symbol), state)
        self._serials.append(symbol.serial)
        number = self._numbers[id(symbol)] = self.row("symbol", form, symbol.serial)
        self._add(["fill record", number, self.number(form), *map(self.number, state.values())])
        return number


def _is_atom(item: Any) -> bool:
    cls = type(item)
    if cls is str:
        return bool(item.isascii())
    return item is None or cls is bool or (cls is int and item.bit_length() <= 128)


def _contents(item: Any) -> Sequence[Any]:
    if type(item) is CellType:
        try:
            return [item.cell_contents]
        except ValueError:
            return []
    if type(item) is dict and "__builtins__" in item:  # A copy of a module's globals is no use.
        raise Indescribable(f"the globals of {item.get('__name__')}")
    return [part for pair in item.items() for part in pair] if type(item) is dict else list(item)


def _row_of(item: Any) -> Row:
    cls = type(item)
    if cls is Expr:
        # These are made when first needed, so in another process they may sort elsewhere.
        has_results = any(getattr(one, "prefix", "") == "r" for one in dims.symbols(item))
        return "polynomial" if has_results else "expression", item.terms
    if cls is Placeholder and item.prefix in "ir":
        return "placeholder", item.prefix, item.position
    if issubclass(cls, np.dtype | np.generic) or cls is np.ndarray:
        return _numpy_row(item)
    if is_own(cls.__module__) and issubclass(cls, enum.Enum):
        return "member", cls, item.name
    if is_own(cls.__module__) and issubclass(cls, tuple):
        return "named tuple", cls, *item
    if cls is FunctionType or issubclass(cls, type):
        return ("own", *name) if (name := _own_name(item)) else _closure_row(item)
    return _standard_row(item)


def _standard_row(item: Any) -> Row:
    cls = type(item)
    if cls is str:
        return "text", item.encode("utf-8", "surrogatepass")
    if cls is int:
        return "int", hex(item)
    if cls is float:
        return "float", struct.pack("d", item)
    if cls is complex:
        return "complex", item.real, item.imag
    if cls in (set, frozenset):
        return cls.__name__, *item
    if cls in (slice, range):
        return cls.__name__, item.start, item.stop, item.step
    if cls is collections.defaultdict:
        return "defaultdict", item.default_factory, dict(item)
    if cls is functools.partial and not vars(item):
        return "partial", item.func, item.args, item.keywords
    if cls in _GETTERS.values() and (reduced := item.__reduce__())[0] is cls:
        return "getter", cls.__name__, reduced[1]
    if is_own(getattr(item, "__module__", None)) and (name := own_variable(item)):
        return "own", *name
    raise Indescribable(cls)


def _dtype_parts(dtype: Any) -> object:
    """What `np.dtype` makes a structured or a subarray dtype of. None for any other."""
    if not dtype.names or len(dtype.fields) != len(dtype.names):  # The others are titles.
        return dtype.subdtype
    formats, offsets = map(list, zip(*(dtype.fields[name] for name in dtype.names), strict=True))
    parts = {"names": list(dtype.names), "formats": formats, "offsets": offsets}
    spelling: Any = {**parts, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    return spelling if dtype.type is np.void else (dtype.type, np.dtype(spelling))


def _numpy_row(item: Any) -> Row:
    if isinstance(item, np.dtype):
        if item.metadata is None and item.kind != "V":
            spelling = item.byteorder + item.char if item.kind in "biufc" else item.str
            if np.dtype(spelling) == item:
                return "dtype", spelling
        if item.metadata is None and (parts := _dtype_parts(item)):
            return "dtype", parts
        if item.isbuiltin == 2:  # Another library's, such as bfloat16.
            return "dtype", item.type
    elif item.dtype == OBJECT:
        if not item.ndim:
            return "box", item[()]
    elif type(item) is np.ndarray:
        dense = item[(*(slice(None) if step else slice(1) for step in item.strides), ...)]
        return "array", dense.tobytes(), item.dtype, dense.shape, item.shape, item.flags.writeable
    elif type(item) is item.dtype.type and item.itemsize:
        return "scalar", item.tobytes(), item.dtype
    raise Indescribable(type(item))


def _closure_row(item: Any) -> Row:
    if type(item) is FunctionType and is_own(module := item.__globals__.get("__name__", "")):
        code, path = item.__code__, item.__code__.co_qualname.partition(".<locals>")[0]
        for index, other in enumerate(() if vars(item) else _codes_under(module, path)):
            if other is code:
                parts = item.__defaults__, item.__kwdefaults__, *(item.__closure__ or ())
                return "closure", module, path, index, *parts
    raise Indescribable(item.__qualname__)


class Reader:
    """`makers` are those of the writer's special rows."""

    def __init__(self, makers: Mapping[str, Callable[..., Any]]) -> None:
        self._makers: dict[str, Any] = {
            **_MAKERS,
            "bytes": self._bytes,
            "symbol": self._symbol,
            **makers,
        }
        self._made: dict[int, Any] = {}
        self._row_count = self._atom_count = 0
        self._raw = b""
        self._serials: dict[int, int] = {}

    def read(self, section: bytes) -> Any:
        """Gives what its last row makes."""
        text, self._raw = parted(section)
        atoms, serials, rows = json.loads(text)
        # Sizes are in canonical form by the order of their symbols' ages.
        self._serials = {old: Symbol().serial for old in serials}
        made, makers, get = self._made, self._makers, self._made.__getitem__
        for number, atom in enumerate(atoms, self._atom_count + 1):
            made[-number] = sys.intern(atom) if type(atom) is str and atom.isidentifier() else atom
        for number, row in enumerate(rows, self._row_count):
            made[number] = makers[row.pop(0)](*map(get, row))
        self._atom_count += len(atoms)
        self._row_count += len(rows)
        return made[self._row_count - 1]

    def _bytes(self, start: int, stop: int) -> bytes:
        return self._raw[start:stop]

    def _symbol(self, form: Form, serial: int) -> Any:
        symbol: Any = object.__new__(form[0])
        symbol.serial = self._serials[serial]
        symbol.key = (symbol.serial,)
        return symbol
