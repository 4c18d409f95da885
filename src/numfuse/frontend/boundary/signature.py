"""The inputs of one call, each with a *guard key*: all that compiled code may assume about it.

The function and its arguments come first, and their keys find the call's entry in the cache. Each
input that is then read from a source gets the next position. Two calls with equal keys have alike
things at equal positions, so compiled code names its inputs by position. Arrays' sizes are not in
their keys: see `extents`. Nor are the values of numbers and strings: see `guards.Specialised`.
"""

from __future__ import annotations

import collections
import decimal
import enum
import fractions
import functools
import math
import pathlib
import random
import re
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numfuse.frontend.boundary.extents import Label, Widening
from numfuse.frontend.boundary.sources import Contents, Fact, Plane, Source
from numfuse.frontend.origins import is_users
from numfuse.frontend.trace import escaped
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.planes import DATE_TYPES
from numfuse.frontend.values.tracers import UNBOUND, Marker, Tracer
from numfuse.ir.devices import DeviceArray
from numfuse.ir.meshes import Grid, P
from numfuse.ir.types import DTYPES, DType, is_bfloat16

C_ORDER, F_ORDER, _ALIGNED, WRITEABLE = 0x1, 0x2, 0x100, 0x400  # Bits of `ndarray.flags.num`.
FLAGS = C_ORDER | _ALIGNED | WRITEABLE
_NAMED_FLOATS = (np.nan, np.inf, math.nan, math.inf)
# Equal keys of one of these types are the same in every way.
PLAIN_KEYS = (str, int, bytes, type(None))
_PLAIN_KEYS = frozenset(PLAIN_KEYS)
_FEW_MEMBERS = 8
_KEYED_BY_CLASS = frozenset({float, tuple, str, bytes})
_CONTAINERS = frozenset({tuple, list, dict, types.CellType, types.SimpleNamespace})
# Two of one of these types may be equal and yet differ, as `range(0)` and `range(2, 2)`.
_LOOSELY_EQUAL = (
    *(range, frozenset, decimal.Decimal, float, complex, np.generic, pathlib.PurePath),
    *(types.GenericAlias, types.UnionType),
)
SCALAR_TYPES = frozenset({float, complex, *(dtype.type for dtype in DTYPES), np.longlong})
PLACEHOLDER = getattr(functools, "Placeholder", Marker("placeholder"))  # New in Python 3.14.
_FUNCTION_CLASSES = frozenset(
    {"cython_function_or_method", "_MaskedUnaryOperation", "_MaskedBinaryOperation"}
    | {"_DomainedBinaryOperation"}
)
_IMMUTABLE = (
    *(type(None), bool, int, str, bytes, type(...), range, frozenset, type(UNBOUND), type),
    *(types.ModuleType, types.GenericAlias, types.UnionType, np.dtype, np.ufunc, np.generic),
    *(np.finfo, np.iinfo, enum.Enum, re.Pattern, pathlib.PurePath, type(NotImplemented)),
    *(fractions.Fraction, decimal.Decimal, float, complex, type(np.sum), type(str.join)),
    *(type(np.r_), type(np.c_), type(np.s_), type(np.mgrid), type(np.ogrid), type(int.__add__)),
    *(Grid, P, type(PLACEHOLDER)),
)


@dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of an array, without its contents."""

    __module__ = "numfuse"

    shape: tuple[int, ...]
    dtype: DType

    def __init__(self, shape: Any, dtype: Any) -> None:
        object.__setattr__(self, "shape", (shape,) if np.isscalar(shape) else tuple(shape))
        object.__setattr__(self, "dtype", np.dtype(dtype))


class Wrapper:
    """A callable that, inside another compiled function, is just the function that it wraps."""

    _function: Any
    _has_plain_form = True  # Whether Python could do what it does, as it cannot for a transform.


def unwrapped(wrapper: Wrapper) -> Any:
    return wrapper._function


_GLOBAL_STREAMS = (vars(np.random.mtrand)["_rand"], vars(random)["_inst"])


class Kind(enum.Enum):
    ARRAY = enum.auto()
    SCALAR = enum.auto()
    STATIC = enum.auto()  # Part of the key.
    OPAQUE = enum.auto()
    CONTAINER = enum.auto()
    FUNCTION = enum.auto()
    BINDER = enum.auto()  # Its class makes it again from its parts, as for a bound method.
    METHOD = enum.auto()  # A built-in method of a mutable object.
    WRAPPER = enum.auto()


def is_static(item: object) -> bool:
    """Whether `item` is the same whenever it compares equal, and can never change."""
    if callable(item) and not isinstance(item, Tracer) and lowerings.lookup(item):
        return True  # Its lowering is captured, whatever it holds.
    if isinstance(item, types.FunctionType):
        return not is_users(item)
    if isinstance(item, types.BuiltinMethodType | types.MethodType):
        owner = item.__self__
        return any(owner is stream for stream in _GLOBAL_STREAMS) or (
            is_static(owner) and not is_users(getattr(item, "__func__", 0))
        )
    return isinstance(item, _IMMUTABLE) or type(item).__name__ in _FUNCTION_CLASSES


def kind_of(item: Any, is_call: bool = True) -> Kind:
    """Outside a call, an ArraySpec stands for an array."""
    cls: Any = type(item)
    if cls in SCALAR_TYPES or (cls is int and -(2**63) <= item < 2**63):
        return Kind.SCALAR
    if cls in _CONTAINERS:
        return Kind.CONTAINER
    if cls in weakref.ProxyTypes:  # It poses as its object, if that still lives.
        return Kind.OPAQUE
    if isinstance(item, np.generic) and is_bfloat16(item.dtype):
        return Kind.SCALAR
    if isinstance(item, np.void) or cls in DATE_TYPES:  # Each may have planes.
        return Kind.OPAQUE
    if isinstance(item, np.ndarray | DeviceArray) or (cls is ArraySpec and not is_call):
        return Kind.ARRAY
    if is_static(item) or cls is ArraySpec:
        return Kind.STATIC
    if cls is types.FunctionType:
        return Kind.FUNCTION
    if isinstance(item, Wrapper):
        return Kind.WRAPPER
    if _binder_parts(item):
        return Kind.BINDER
    if isinstance(item, types.BuiltinMethodType | types.MethodType):
        return Kind.METHOD
    if isinstance(item, Tracer):
        raise escaped()
    return Kind.CONTAINER if structures.is_container(item) else Kind.OPAQUE


class Spelled(NamedTuple):
    """A key, with what tells its thing from others that are equal to it."""

    key: Hashable
    spelling: str


def key_of(item: Any, kind: Kind) -> Hashable:
    """The key of anything but an array. It tells `1` from `True`, and `0.0` from `-0.0`."""
    cls: Any = type(item)
    if kind is Kind.STATIC:
        try:
            hash(item)
        except TypeError:
            return Spelled((cls, None), repr(item))
        key = (cls, item)
        if (own := _own_attributes(item)) or isinstance(item, _LOOSELY_EQUAL):
            return Spelled(key, repr((item, own)))
        return key
    if kind is Kind.FUNCTION:
        return item.__code__, id(item.__globals__)
    if kind is Kind.METHOD:
        return cls, item.__name__
    return Wrapper if kind is Kind.WRAPPER else cls


def contents_of(item: Any) -> tuple[Hashable, tuple[Any, ...]]:
    """The things directly inside `item`, after a key that says how they are arranged."""
    cls = type(item)
    if cls is tuple:
        return (tuple, len(item)), item
    if cls is types.FunctionType:
        return None, (*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item))
    if structures.is_container(item) and not isinstance(item, Wrapper):
        layout, values = structures.split(item)
        if isinstance(layout.items, int) or _PLAIN_KEYS.issuperset(map(type, layout.items)):
            return layout, tuple(values)
        is_known = structures.is_key(layout.items)
        return (Spelled(layout, repr(layout.items)), tuple(values)) if is_known else (None, ())
    if isinstance(item, Wrapper):
        return None, (unwrapped(item),)
    return None, _binder_parts(item) or (item.__self__,)


def has_known_keys(item: Any) -> bool:
    """Whether capture can compare the keys of this dict or set."""
    keys = tuple(structures.standard_base(type(item)).__iter__(item))
    return _PLAIN_KEYS.issuperset(map(type, keys)) or structures.is_key(keys)


def parts_of(item: Any) -> tuple[Any, ...]:
    is_leaf = kind_of(item) in (Kind.SCALAR, Kind.ARRAY, Kind.STATIC, Kind.OPAQUE)
    return () if is_leaf else contents_of(item)[1]


def reachable(*roots: Any) -> Iterator[Any]:
    """Each thing that these hold, at any depth, once. The nearest come first."""
    seen: dict[int, Any] = {}
    pending: collections.deque[Iterable[Any]] = collections.deque([roots])
    while pending:
        for item in pending.popleft():
            if id(item) not in seen:
                seen[id(item)] = item
                yield item
                pending.append(parts_of(item))


def _own_attributes(item: Any) -> dict[str, Any]:
    """Those of a number or a string of the user's own class."""
    has_any = isinstance(item, int | float | str) and not isinstance(item, enum.Enum)
    return getattr(item, "__dict__", {}) if has_any else {}


def _binder_parts(item: Any) -> tuple[Any, ...]:
    if isinstance(item, types.MethodType) and is_users(item.__func__):
        return item.__func__, item.__self__
    if isinstance(item, types.MethodType) and isinstance(item.__func__, Wrapper):
        return item.__func__, item.__self__
    if type(item) is functools.partial:
        return item.func, item.args, item.keywords
    if type(item) is np.vectorize:
        excluded = frozenset(item.excluded)
        return item.pyfunc, item.otypes, None, excluded, item.cache, item.signature
    if type(item) is property:
        return item.fget, item.fset, item.fdel
    if type(item) is functools.cached_property:
        return (item.func,)
    return (item.__func__,) if type(item) in (staticmethod, classmethod) else ()


class Packed(NamedTuple):
    """Describes a long list of Python numbers of one type, which is passed as an array."""

    cls: type
    length: int


def packed(items: list[Any]) -> Packed | None:
    kinds = set(map(type, items))
    fits = kinds == {float} or (kinds == {int} and min(items) >= -(2**63) and max(items) < 2**63)
    return Packed(kinds.pop(), len(items)) if fits else None


def packed_class(items: list[Any]) -> type | None:
    """Of the numbers in a list that could be passed as an array, whatever its length."""
    found = packed(items)
    return found and found.cls


class ArrayKey(NamedTuple):
    rank: int
    dtype: DType
    flags: int  # Those of `FLAGS`, and `F_ORDER` if it is not in C order.


class Resident(NamedTuple):
    """The key of an array on a device."""

    array: ArrayKey
    cls: type
    place: Hashable


Labels = Mapping[int, Mapping[int, str]]  # By an array's id, the name of each dynamic axis.


class Example(NamedTuple):
    """How to take an argument that only shows what calls will be like, and all that it holds."""

    dynamic: Labels | None
    # For export: each array is taken for its ArraySpec, nothing is shared, and bools vary.
    is_abstract: bool = False


class FlatInputs:
    def __init__(self, dynamic: Labels | None = None) -> None:
        self.revision = lowerings.revision
        self.items: list[Any] = []
        self.guard_keys: list[Hashable] = []
        self.dynamic = dict(dynamic or {})
        self.widening: Widening | None = None  # For a capture.
        self.first: dict[int, int] = {}  # Where each thing with an identity was first met, by id.
        self.examples: dict[int, tuple[Example, int | None]] = {}  # By position, with its parent's.
        # By an array's id and a field. Labels go by id, so each attempt must meet the same view.
        self._planes: dict[Hashable, tuple[Any, Any]] = {}

    def visit(self, item: Any, example: Example | None = None, parent: int | None = None) -> Any:
        """Give `item` the next position. Returns its key: an int if it has an earlier one too."""
        cls: Any = type(item)
        key: Hashable
        if (
            cls in _KEYED_BY_CLASS
            or (cls is int and -(2**63) <= item < 2**63)
            or (cls is frozenset and len(item) > _FEW_MEMBERS)
        ):
            key = cls
        elif item is None or cls is types.ModuleType:
            key = (item,)
        elif example and example.is_abstract and (found := self._abstract(item, example, parent)):
            item, key = found
        elif id(item) in self.first:
            key = self.first[id(item)]
        elif cls is np.ndarray:
            self.first[id(item)] = len(self.items)
            key = _array_key(item)
        else:
            key = self._other_key(item, example is None)
        if example:
            self.examples[len(self.items)] = example, parent
        self.items.append(item)
        self.guard_keys.append(key)
        return key

    def read(self, source: Source) -> Hashable:
        """As `visit`, for what a source gives."""
        parent, example = source.parent, None
        if self.examples and parent in self.examples:
            example = self.examples[parent][0]
        item: Any
        if type(source) is Contents:
            key, item = contents_of(self.items[source.parent])
        elif type(source) is Fact:
            key = (item := source.function(self.items[source.parent]),)
        else:
            item = self._plane(source) if type(source) is Plane else source.read(self.items)  # type: ignore[union-attr]
            found: Hashable = self.visit(item, example, parent)
            return found
        if example:
            self.examples[len(self.items)] = example, parent
        self.items.append(item)
        self.guard_keys.append(key)
        return key

    def _plane(self, source: Plane) -> Any:
        whole = self.items[source.parent]
        if (key := (id(whole), source)) not in self._planes:
            self._planes[key] = whole, source.read(self.items)
            if id(whole) in self.dynamic:
                self.dynamic[id(self._planes[key][1])] = self.dynamic[id(whole)]
        return self._planes[key][1]

    def _abstract(
        self, item: Any, example: Example, parent: int | None
    ) -> tuple[Any, Hashable] | None:
        if isinstance(item, np.ndarray | DeviceArray | ArraySpec):
            spec = ArraySpec(item.shape, item.dtype.newbyteorder("="))
            self.dynamic[id(spec)] = (example.dynamic or {}).get(id(item), {})
            return spec, _array_key(spec)
        if type(item) is bool:
            return item, bool
        if kind_of(item) is not Kind.CONTAINER:
            return None
        while parent is not None and self.items[parent] is not item:
            parent = self.examples[parent][1]
        return item, key_of(item, Kind.CONTAINER) if parent is None else parent

    def _other_key(self, item: Any, is_call: bool) -> Hashable:
        kind = kind_of(item, is_call)
        if kind is not Kind.SCALAR and kind is not Kind.STATIC and type(item) is not ArraySpec:
            self.first[id(item)] = len(self.items)
        if kind is Kind.ARRAY and isinstance(item, ArraySpec | np.memmap):
            return _array_key(item)
        if kind is Kind.ARRAY and isinstance(item, DeviceArray):
            return Resident(_array_key(item), type(item), item.place)
        return key_of(item, kind)

    def arrays(self) -> list[int]:
        """The position of each array, where it was first met."""
        return [at for at, key in enumerate(self.guard_keys) if type(key) in (ArrayKey, Resident)]

    def labels(self, position: int) -> dict[int, Label]:
        """Those of an array's extents that are to be run-time values, by their indexes."""
        array = id(self.items[position])
        given = {axis: Label(name) for axis, name in self.dynamic.get(array, {}).items()}
        return self.widening.arrays.get(array, {}) | given if self.widening else given

    def truncate(self, length: int) -> None:
        while self.first and next(reversed(self.first.values())) >= length:
            self.first.popitem()
        while self.examples and next(reversed(self.examples)) >= length:
            self.examples.popitem()
        del self.items[length:], self.guard_keys[length:]


def _array_key(array: Any) -> ArrayKey:
    flags = array.flags.num if isinstance(array, np.ndarray) else FLAGS
    mask = FLAGS if flags & C_ORDER else FLAGS | F_ORDER
    return ArrayKey(len(array.shape), array.dtype, flags & mask)


def bits(scalar: Any) -> Hashable:
    """A key that tells 0.0 from -0.0, and finds a NaN equal to itself.

    It also tells a library's own NaN or infinity from others, as `is` and `in` do.
    """
    if type(scalar) is frozenset:
        return key_of(scalar, Kind.STATIC)
    if type(scalar) is float and not math.isfinite(scalar):
        return np.asarray(scalar).tobytes(), *(scalar is named for named in _NAMED_FLOATS)
    return scalar if type(scalar) in (int, str, bytes) else np.asarray(scalar).tobytes()
