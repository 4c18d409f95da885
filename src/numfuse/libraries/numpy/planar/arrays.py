"""The model of an array of planes, and how a call on it finds its lowering.

A family of models has a table of lowerings by NumPy's name. An operator goes by the name of its
ufunc, and a method by its own, after a dot if it is unlike the function. So `a.max()` and
`np.max(a)` have one lowering. Of the families in a call, that with the highest priority is asked.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.control.regions import branch
from numfuse.frontend.host import effects
from numfuse.frontend.origins import is_user_frame
from numfuse.frontend.polyfills import planes as polyfills
from numfuse.frontend.python.models import Model
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.trace import current
from numfuse.frontend.values.abstract_values import Tree
from numfuse.frontend.values.convert import (
    as_index,
    has_tracers,
    planar_constant,
)
from numfuse.frontend.values.lowerings import DECLINED, RULES, Unlowered, name_of
from numfuse.frontend.values.mixed import Number
from numfuse.frontend.values.planes import (
    DATE_TYPES,
    FAMILIES,
    Planar,
    family_of,
    is_masked_constant,
)
from numfuse.frontend.values.specialisation import is_cheap
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.structures import Standin, map_nested, nested
from numfuse.frontend.values.tracers import (
    Opaque,
    Traced,
    TracedArray,
    TracedScalar,
    fresh,
    python_int,
)
from numfuse.ir import dims
from numfuse.ir.types import DType
from numfuse.libraries.numpy import creation, indexing
from numfuse.libraries.numpy.operands import example
from numfuse.ops import build
from numfuse.ops.views import Window

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BINARY = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"},
    **{"floordiv": "floor_divide", "mod": "remainder"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
}
_OTHERS = {
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal", "neg": "negative", "pos": "positive", "invert": "invert"},
}
_UFUNCS = {getattr(operator, f"__{op}__"): name for op, name in (_BINARY | _OTHERS).items()}
_UFUNCS |= {abs: "absolute"}
_IN_PLACE = {getattr(operator, f"__i{op}__"): name for op, name in _BINARY.items()}
_SYNONYMS = {"amin": "min", "amax": "max"}
_ATTRIBUTES = ("shape", "size", "ndim", "dtype", "itemsize", "nbytes", "T")
# The place of the dtype among the operands of a function that may make such an array of others.
_MAKERS = {
    **dict.fromkeys(("zeros", "empty", "ones", "zeros_like", "empty_like", "ones_like"), 1),
    **dict.fromkeys(("array", "asarray", "asanyarray", "astype", ".astype", ".view"), 1),
    **{"full": 2, "full_like": 2},
}
TABLES: dict[tuple[type, str], Callable[..., Any]] = {}
ENTRIES: dict[str, Callable[..., Any]] = {}  # Those that need no model among their operands.


def lowers(family: type, names: str) -> Callable[[_Function], _Function]:
    def register(lowering: _Function) -> _Function:
        TABLES.update({(family, name): lowering for name in names.split()})
        return lowering

    return register


def lowers_each(family: type, names: str) -> Callable[[_Function], _Function]:
    """As `lowers`, for one that takes the name first."""

    def register(lowering: _Function) -> _Function:
        TABLES.update({(family, n): functools.partial(lowering, n) for n in names.split()})
        return lowering

    return register


class ArrayModel(Planar, Model):
    kinds: ClassVar[Collection[str]] = ()  # Its keys in `FAMILIES`.
    priority: ClassVar[int] = 0
    inherits_lowerings: ClassVar[bool] = True  # Those of this class, which only move elements.

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls).get("kinds", ()), cls))
        if "python_type" in vars(cls):
            cls.attributes = {*_ATTRIBUTES, *cls.own_attributes()}
            members = inspect.getmembers_static(cls.python_type, callable)
            cls.methods = {name for name, _ in members if name[0] != "_"} - cls.attributes

    @classmethod
    def own_attributes(cls) -> Collection[str]:
        return ()

    @classmethod
    def converted(cls, item: Any) -> ArrayModel:
        """A new array of this dtype, as `np.array` makes it of `item`."""
        raise Unlowered

    def element(self, planes: Sequence[TracedArray]) -> Any:
        """What indexing gives for one element, of which these are views."""
        raise Unlowered

    def like(self, planes: Sequence[Any], is_new: bool = False) -> Any:
        """An array of the same kind with other planes."""
        cls = self.array_class()
        return cls.made(planes) if is_new else cls(tuple(planes))

    @classmethod
    def array_class(cls) -> Any:
        is_scalar = issubclass(cls.python_type, np.generic)
        return cls.family().typed(cls.dtype) if is_scalar else cls

    @classmethod
    def family(cls) -> Any:
        return cls.__base__

    def example(self) -> Any:
        """A small real one, which NumPy can be asked about."""
        shape = [min(n, 2) if isinstance(n, int) else 1 for n in self.dims]
        return np.ones(shape, self.dtype)[() if self.is_scalar else ...]

    def mapped(self, function: Callable[[Any], Any]) -> Any:
        """With a function applied to each plane. It copies all of them, or none."""
        planes = list(map(function, self.planes))
        if not isinstance(planes[0], TracedArray):
            raise Unlowered
        old = getattr(self.planes[0], "cell", None)
        if is_new := planes[0].cell is not old:  # The sizes of a selection are equal at run time.
            sizes = planes[0].dims[: planes[0].ndim - self.fields[0].dtype.ndim]
            planes = [_resized(plane, sizes) for plane in planes]
        return self.like(planes, is_new)

    def select(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) == self.ndim and all(map(_is_integer, parts)):
            pairs = enumerate(zip(parts, self.dims, strict=True))
            index = [indexing.position(as_index(part), size, axis) for axis, (part, size) in pairs]
            return self.element([_at(plane, index) for plane in self.planes])
        if any(isinstance(part, Model | str) for part in nested(parts)):
            raise Unlowered
        if self.is_scalar or any(getattr(part, "ndim", 1) == 0 for part in _arrays(parts)):
            raise Unlowered
        return self.mapped(lambda plane: plane[self.key_for(plane, key)])

    def key_for(self, plane: Any, key: Any) -> Any:
        """The same key, which leaves the axes whole that only the plane has."""
        parts = key if isinstance(key, tuple) else (key,)
        return (*parts, *[slice(None)] * (plane.ndim - self.ndim))

    def store(self, key: Any, value: Any) -> None:
        if self.is_scalar or any(isinstance(part, Model | str) for part in nested(key)):
            raise Unlowered
        is_alike = isinstance(value, ArrayModel) and value.family() is self.family()
        source = value if is_alike and value.dtype == self.dtype else self.converted(value)
        for plane, new in zip(self.planes, source.planes, strict=True):
            plane[self.key_for(plane, key)] = new

    def operate(self, function: Any, operands: Sequence[Any]) -> Any:
        if function is len and self.ndim:
            return python_int(self.dims[0])
        if function is operator.getitem and operands[0] is self:
            return self.select(operands[1])
        return _operate(function, operands)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def method(receiver: Any, /, *others: Any, **keywords: Any) -> Any:
            return current().call(getattr(receiver, name), *others, **keywords)

        return dispatch([f".{name}", name], (self, *args), kwargs, method)

    def lacks(self, name: str) -> bool:
        cls = self.python_type
        return not (cls.__dictoffset__ or hasattr(cls, name) or name in self.attributes)

    def read(self, name: str) -> Any:
        if name == "T":
            return self.call("transpose", (), {})
        size, itemsize = dims.product(self.dims), self.dtype.itemsize
        if name in (sizes := {"size": size, "itemsize": itemsize, "nbytes": size * itemsize}):
            return python_int(sizes[name])
        return tuple(map(python_int, self.dims)) if name == "shape" else getattr(self, name)

    def concrete(self, use: str) -> Any:
        raise self.refusal(use)

    def __getattribute__(self, name: str) -> Any:
        """Code without source has no hooks, and must not meet the model's own attributes."""
        if name[0] != "_" and is_user_frame(sys._getframe(1)):
            return current().call(getattr, self, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        current().call(setattr, self, name, value)

    def __len__(self) -> Any:
        return current().call(len, self)

    def __contains__(self, item: Any) -> Any:
        if self.is_scalar:
            raise self.refusal("the items")
        return current().call(np.any, self == item)

    def __hash__(self) -> int:
        raise self.refusal("the hash")

    def __repr__(self) -> str:
        raise self.refusal("the text")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise self.refusal("the contents")

    def __copy__(self) -> Any:
        return self.call("copy", (), {})

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise self.refusal("the bytes")


def _install(name: str, is_reflected: bool = False) -> None:
    def method(self: ArrayModel, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        return current().call(getattr(operator, f"__{name}__"), *operands)

    setattr(ArrayModel, f"__{'r' * is_reflected}{name}__", method)


for _operator in (*_BINARY, *_OTHERS):
    _install(_operator)
for _operator in _BINARY:
    _install(_operator, is_reflected=True)


def _is_array(item: Any) -> bool:
    return isinstance(item, TracedArray) or (isinstance(item, Planar) and not item.is_scalar)


def _arrays(parts: Sequence[Any]) -> Iterator[TracedArray]:
    return (part for part in parts if isinstance(part, TracedArray))


def _is_integer(item: Any) -> bool:
    if isinstance(item, TracedScalar | np.generic):
        return item.dtype.kind in "iu"
    return type(item) is int


def _at(plane: Any, index: Sequence[Any]) -> Any:
    if isinstance(plane, TracedScalar):
        return plane
    rest = plane.dims[len(index) :]
    return plane.windowed(Window.of(rest, [*index, *map(dims.axis, range(len(rest)))]))


def _resized(plane: TracedArray, sizes: Any) -> TracedArray:
    if (shape := (*sizes, *plane.dims[len(sizes) :])) == plane.dims or plane.cell.links:
        return plane
    return fresh(retype(plane.value, shape), plane.order, layout_known=plane.cell.layout_known)


def view_of(plane: Any) -> Any:
    """Another object for the same elements."""
    return plane.windowed(Window.whole(plane.dims)) if isinstance(plane, TracedArray) else plane


def examples(item: Any) -> Any:
    return map_nested(
        lambda one: one.example() if isinstance(one, ArrayModel) else example(one), item
    )


def model_class(dtype: Any) -> Any:
    """The class of the models of plain arrays of this dtype."""
    kind: DType = np.dtype(dtype)
    if not (family := family_of(np.ndarray, kind)):
        raise Unlowered
    return family.typed(kind)


def constant(item: Any, dtype: Any = None) -> Any:
    """The model of what NumPy makes of Python's own values, such as the text of a date."""
    if has_tracers(item) or effects.may_read_clock(np.array, item):
        raise Unlowered
    if not all(isinstance(leaf, _PLAIN) for leaf in nested(item)):
        raise Unlowered
    return planar_constant(np.array(item, dtype))


_PLAIN = (int, float, complex, str, bytes, type(None), np.number, np.bool_, np.datetime64, range)


@functools.cache
def _signature(lowering: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(lowering)


def _applied(lowering: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        _signature(lowering).bind(*args, **kwargs)
    except TypeError:
        raise Unlowered from None
    return lowering(*args, **kwargs)


def _class_of_items(item: Any) -> Any:
    """If this is a list that changes at run time, and its items are models of one class."""
    held = item.representation.item if isinstance(item, ListStorage) else None
    return (
        held.layout.cls if isinstance(held, Tree) and issubclass(held.layout.cls, Planar) else None
    )


def of_dynamic_list(items: ListStorage, dtype: Any) -> Any:
    held, cls = items.representation.item, _class_of_items(items)
    if dtype is None and cls:  # With no items, it is an array of floats.
        is_empty = build.at_most(items.size, 0)
        return branch(
            is_empty, lambda: creation.zeros(0), lambda: of_dynamic_list(items, cls.dtype)
        )
    kind = model_class(dtype).dtype
    if kind.names:
        is_fit = held is None or (isinstance(held, Tree) and issubclass(held.layout.cls, tuple))
    else:
        is_fit = held is None or isinstance(held, Number) or (cls and cls.dtype == kind)
        is_fit = is_fit and kind.kind in "mM" and np.datetime_data(kind)[0] != "generic"
    if not is_fit:
        raise items.unsupported("making such an array")
    return current().call(polyfills.to_array, items, kind)


def _family(name: str, args: Sequence[Any], kwargs: dict[str, Any], leaves: Sequence[Any]) -> Any:
    found = [type(leaf) for leaf in leaves if isinstance(leaf, ArrayModel)]
    if any(type(leaf) in DATE_TYPES for leaf in leaves):
        found.append(FAMILIES["M"])  # type: ignore[arg-type]
    found += filter(None, map(_class_of_items, leaves))
    if any(map(is_masked_constant, leaves)):
        found.append(FAMILIES["masked"])  # type: ignore[arg-type]
    if name in _MAKERS:
        place = _MAKERS[name]
        if (dtype := args[place] if len(args) > place else kwargs.get("dtype")) is not None:
            with contextlib.suppress(Unlowered, TypeError):
                found.append(model_class(dtype))
    return max(found, key=lambda cls: cls.priority, default=None)


def dispatch(
    names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any], function: Any = None
) -> Any:
    """The result of the first lowering of these names. Failing that, `function` gets constants."""
    leaves = list(nested((tuple(args), tuple(kwargs.values()))))
    others = leaves[1:] if names[0] in ("array", "asarray") else leaves
    if any(isinstance(leaf, Standin) and not isinstance(leaf, ArrayModel) for leaf in others):
        raise Unlowered
    if any(isinstance(leaf, Opaque) for leaf in leaves):
        raise Unlowered
    with contextlib.suppress(Unlowered):
        if names[-1] in ENTRIES:
            return _applied(ENTRIES[names[-1]], args, kwargs)
    with contextlib.suppress(Unlowered):
        family = _family(names[0], args, kwargs, leaves)
        for name in names if family else ():
            for base in family.__mro__:
                if (base, name) in TABLES and (base is not ArrayModel or family.inherits_lowerings):
                    return _applied(TABLES[base, name], args, kwargs)
    given = [leaf for leaf in leaves if isinstance(leaf, ArrayModel)]
    planes = [plane for model in given for plane in model.planes]
    are_known = all(isinstance(one, TracedScalar) and is_cheap(one.value) for one in planes)
    if not (function and given and are_known):
        raise Unlowered
    known, keywords = map_nested(_known, (tuple(args), kwargs))
    return current().call(function, *known, **keywords)


def _operate(function: Any, operands: Sequence[Any]) -> Any:
    if function in _IN_PLACE and is_masked_constant(operands[0]):
        return operands[0]
    if function in _IN_PLACE and _is_array(operands[0]):
        return dispatch([f"{_IN_PLACE[function]}="], operands, {})
    name = _IN_PLACE.get(function) or _UFUNCS.get(function, "")
    return dispatch([f"{name}.operator", name], operands, {}, function)


def _known(item: Any) -> Any:
    return item.concrete("a date") if isinstance(item, ArrayModel) else item


def _name(function: Any) -> str | None:
    """By which NumPy's function is in the tables."""
    if isinstance(function, BoundMethod):
        return f".{function.name}"
    if type(getattr(function, "__self__", None)) in DATE_TYPES:
        return None
    name, module = getattr(function, "__name__", None), getattr(function, "__module__", None)
    if not isinstance(name, str):
        return None
    if vars(np).get(name) is function:
        return _SYNONYMS.get(name, name)
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{owner.__name__}.{name}"
    for package in ("ma", "rec"):
        if f"{module}.".startswith(f"numpy.{package}."):
            return (
                f"{package}.{name}" if getattr(getattr(np, package), name, 0) is function else None
            )
    return None


def _takes_numbers(function: Any) -> bool:
    is_listed = any(function is one for one in (float, int, round, operator.setitem))
    return is_listed or getattr(function, "__self__", None) is math


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves = list(nested((args, tuple(kwargs.values()))))
    model = next((leaf for leaf in leaves if isinstance(leaf, ArrayModel)), None)
    is_traced = any(
        isinstance(one, Traced | ArrayModel | ListStorage) or is_masked_constant(one)
        for one in leaves
    )
    with contextlib.suppress(Unlowered):
        if any(function is one for one in (*_UFUNCS, *_IN_PLACE)):
            if is_traced:
                return _operate(function, args)
        elif any(map(is_masked_constant, leaves)) and _takes_numbers(function):
            return dispatch(["as_number"], args, kwargs)
        elif name := _name(function):
            if is_traced or name in ENTRIES or name in ("zeros", "empty", "ones", "full"):
                names = [name, name[1:]] if name[0] == "." else [name]
                return dispatch(names, args, kwargs, None if name[0] == "." else function)
    if model is not None and (function is operator.setitem or _name(function)):
        raise model.refusal(f"this `{getattr(function, 'name', None) or name_of(function)}`")
    return DECLINED


RULES.call_planar = _call


def as_model(item: Any) -> ArrayModel:
    if type(item) in DATE_TYPES:
        item = planar_constant(item)
    if not isinstance(item, ArrayModel):
        raise Unlowered
    return item
