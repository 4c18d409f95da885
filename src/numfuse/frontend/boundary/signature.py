"""Input flattening: lists whatever a call can reach, and gives each thing a guard key.

Each thing visited gets the next position. For the arguments `(x, {"rate": 0.1, "again": x})`:

    item      guard key
    x         its shape, dtype and flags
    the dict  its class and keys
    0.1       `float`, since the value is a parameter of the graph
    x         its first position, which says that this is the same object

Two calls with equal guard keys have alike things at equal positions. So code is cached under the
keys, and names its inputs by position.
"""

from __future__ import annotations

import decimal
import enum
import fractions
import functools
import math
import pathlib
import re
import types
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numfuse.frontend.origins import is_users
from numfuse.frontend.trace import escaped
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.representations import Form
from numfuse.frontend.values.tracers import UNBOUND, Marker, Tracer
from numfuse.ir.devices import DeviceArray
from numfuse.ir.meshes import Grid, P
from numfuse.ir.types import DTYPES, DType, is_bfloat16

_C_ORDER, F_ORDER, _ALIGNED, _WRITEABLE = 0x1, 0x2, 0x100, 0x400  # Bits of `ndarray.flags.num`.
FLAGS = _C_ORDER | _ALIGNED | _WRITEABLE
_FEWEST_PACKED = 1024
_NAMED_FLOATS = (np.nan, np.inf, math.nan, math.inf)
# Equal keys of one of these types are the same in every way.
PLAIN_KEYS = (str, int, bytes, type(None))
# Two of one of these types may be equal and yet differ, as `range(0)` and `range(2, 2)`.
_LOOSELY_EQUAL = (
    *(range, frozenset, decimal.Decimal, float, complex, np.generic, pathlib.PurePath),
    *(types.GenericAlias, types.UnionType),
)
SCALAR_TYPES = frozenset({float, complex, *(dtype.type for dtype in DTYPES), np.longlong})
PLACEHOLDER = getattr(functools, "Placeholder", Marker("placeholder"))  # New in Python 3.14.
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
        is_global_generator = owner is getattr(np.random.rand, "__self__", None)
        return is_global_generator or (
            is_static(owner) and not is_users(getattr(item, "__func__", 0))
        )
    return isinstance(item, _IMMUTABLE) or type(item).__name__ == "cython_function_or_method"


def dissect(item: Any, is_call: bool) -> tuple[Kind, Hashable, Sequence[Any]]:
    """What `item` is, its guard key, and the things inside it. Arrays get theirs elsewhere."""
    cls: Any = type(item)
    if cls in SCALAR_TYPES or (cls is int and -(2**63) <= item < 2**63):
        return Kind.SCALAR, cls, ()
    if isinstance(item, np.generic) and is_bfloat16(item.dtype):
        return Kind.SCALAR, cls, ()
    if isinstance(item, np.ndarray | DeviceArray) or (cls is ArraySpec and not is_call):
        return Kind.ARRAY, cls, ()
    if is_static(item) or cls is ArraySpec:
        return Kind.STATIC, (cls, item if isinstance(item, Hashable) else repr(item)), ()
    if cls is types.FunctionType:
        parts = (*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item))
        return Kind.FUNCTION, (item.__code__, id(item.__globals__)), parts
    if isinstance(item, Wrapper):
        return Kind.WRAPPER, Wrapper, (unwrapped(item),)
    if parts := _binder_parts(item):
        return Kind.BINDER, cls, parts
    if isinstance(item, types.BuiltinMethodType | types.MethodType):
        return Kind.METHOD, (cls, item.__name__), (item.__self__,)
    if isinstance(item, Tracer):
        raise escaped()
    if structures.is_container(item):
        layout, values = structures.split(item)
        if isinstance(layout.items, int) or structures.is_key(layout.items):
            return Kind.CONTAINER, layout, values
    return Kind.OPAQUE, cls, ()


class Spelled(NamedTuple):
    """A guard key, with what tells its thing from others that are equal to it."""

    key: Hashable
    spelling: str


def describe(item: Any, is_call: bool) -> tuple[Kind, Hashable, Sequence[Any]]:
    """As `dissect`, with a guard key that tells `1` from `True`, and `0.0` from `-0.0`."""
    kind, key, parts = dissect(item, is_call)
    if kind is Kind.STATIC:
        if (own := _own_attributes(item)) or isinstance(item, _LOOSELY_EQUAL):
            key = Spelled(key, repr((item, own)))
    elif isinstance(key, structures.Layout) and isinstance(keys := key.items, tuple):
        if not all(type(one) in PLAIN_KEYS for one in keys):
            key = Spelled(key, repr(keys))
    return kind, key, parts


def _own_attributes(item: Any) -> dict[str, Any]:
    """Those of an enum member, or of a number or string of the user's own class."""
    if not isinstance(item, enum.Enum | int | float | str) or not hasattr(item, "__dict__"):
        return {}
    own = vars(item).items()
    return {name: value for name, value in own if not name[0] == name[-1] == "_"}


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


class Closed(NamedTuple):
    """The guard key of a container whose contents are not flattened."""

    form: Form
    cls: type


class Packed(NamedTuple):
    """The guard key of a long list of Python numbers of one type, passed as an array."""

    cls: type
    length: int


def _packed(items: list[Any]) -> Packed | None:
    kinds = set(map(type, items))
    fits = kinds == {float} or (kinds == {int} and min(items) >= -(2**63) and max(items) < 2**63)
    return Packed(kinds.pop(), len(items)) if fits else None


class Resident(NamedTuple):
    """The guard key of an array on a device."""

    array: Hashable
    cls: type
    place: Hashable


class FlatInputs:
    """`dynamic` gives, by an array's id, the name of each axis whose size may change.

    `forms` says which containers are not looked into, because they are only appended to.
    Its keys are a position, then the `context` there.
    """

    def __init__(
        self,
        dynamic: Mapping[int, Mapping[int, str]] | None = None,
        forms: Mapping[int, Mapping[int, Form]] | None = None,
    ) -> None:
        self.forms = {} if forms is None else forms
        self.revision = lowerings.revision
        self._contexts = [0]
        self.is_call = True  # If not, an ArraySpec among the arguments stands for an array.
        # For export: each array is taken for its ArraySpec, nothing is shared, and bools vary.
        self.is_abstract = False
        self.items: list[Any] = []
        self.guard_keys: list[Hashable] = []
        self.dynamic = dynamic
        self.first: dict[int, int] = {}  # Where each thing with an identity was first met, by id.

    def visit(self, item: Any) -> None:
        if self.is_abstract and isinstance(item, np.ndarray | DeviceArray | ArraySpec):
            item = self._abstracted(item)
        cls: Any = type(item)
        position = len(self.items)
        self.items.append(item)
        if (
            cls is float
            or (cls is int and -(2**63) <= item < 2**63)
            or (cls is bool and self.is_abstract)
        ):
            self.guard_keys.append(cls)
        elif item is None or cls is str or cls is types.ModuleType:
            self.guard_keys.append((item,))
        elif cls is tuple:
            self.guard_keys.append((tuple, len(item)))
            for part in item:
                self.visit(part)
        elif id(item) in self.first:
            self.guard_keys.append(self.first[id(item)])
        elif cls is np.ndarray:
            self.first[id(item)] = position
            self.guard_keys.append(self._array_key(item))
        elif position in self.forms and (form := self._closed(item, position)):
            self.first[id(item)] = position
            self.guard_keys.append(Closed(form, cls))
        elif cls is list and len(item) >= _FEWEST_PACKED and (packed := _packed(item)):
            self.first[id(item)] = position
            # One that could be neither an array nor a tail is too long to take apart.
            has_failed = position in self.forms and self.context(position) in self.forms[position]
            self.guard_keys.append(Closed(Form.PLAIN, cls) if has_failed else packed)
        elif cls is dict and not item:
            self.first[id(item)] = position
            self.guard_keys.append((dict,))  # `dict` is the guard key of one with unusual keys.
        else:
            self._visit_other(item, position)

    def _abstracted(self, array: Any) -> ArraySpec:
        spec = ArraySpec(array.shape, array.dtype.newbyteorder("="))
        if self.dynamic and id(array) in self.dynamic:
            self.dynamic = {**self.dynamic, id(spec): self.dynamic[id(array)]}
        return spec

    def context(self, position: int) -> int:
        """A hash of the guard keys before this position."""
        for key in self.guard_keys[len(self._contexts) - 1 : position]:
            self._contexts.append(hash((self._contexts[-1], key)))
        return self._contexts[position]

    def _closed(self, item: Any, position: int) -> Form | None:
        form = self.forms[position].get(self.context(position))
        return form if form is Form.DYNAMIC and type(item) is list else None

    def _visit_other(self, item: Any, position: int) -> None:
        kind, key, parts = describe(item, self.is_call)
        if kind is Kind.ARRAY and isinstance(item, ArraySpec | np.memmap):
            key = self._array_key(item)
        elif isinstance(item, DeviceArray):
            key = Resident(self._array_key(item), type(item), item.place)
        if kind not in (Kind.SCALAR, Kind.STATIC) and not isinstance(item, ArraySpec):
            self.first[id(item)] = position
        self.guard_keys.append(key)
        for part in parts:
            self.visit(part)
        if self.is_abstract and kind is Kind.CONTAINER:
            del self.first[id(item)]

    def _array_key(self, array: Any) -> Hashable:
        shape = array.shape
        flags = array.flags.num if isinstance(array, np.ndarray) else FLAGS
        if self.dynamic and (names := self.dynamic.get(id(array))):
            shape = tuple(names.get(axis, size) for axis, size in enumerate(shape))
        if flags & _C_ORDER:
            return shape, array.dtype, flags & FLAGS
        return shape, array.dtype, flags & FLAGS, None if flags & F_ORDER else array.strides

    def truncate(self, length: int) -> None:
        for item in self.items[length:]:
            if self.first.get(id(item), -1) >= length:
                del self.first[id(item)]
        del self.items[length:], self.guard_keys[length:], self._contexts[length + 1 :]


def bits(scalar: Any) -> Hashable:
    """A key that tells 0.0 from -0.0, and finds a NaN equal to itself.

    It also tells a library's own NaN or infinity from others, as `is` and `in` do.
    """
    if type(scalar) is float and not math.isfinite(scalar):
        return np.asarray(scalar).tobytes(), *(scalar is named for named in _NAMED_FLOATS)
    return scalar if type(scalar) is int else np.asarray(scalar).tobytes()
