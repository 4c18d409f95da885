"""One way to take apart and rebuild tuples, lists, dicts and the user's own objects."""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import operator
import types
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from numfuse.frontend.origins import Origin, is_covered, is_modelled, is_third_party, origin
from numfuse.frontend.trace import active

_Item = TypeVar("_Item")
_MUTABLE = (list, dict, set, collections.deque, types.CellType)
STANDARD = {
    *(object, tuple, slice, *_MUTABLE),
    *(collections.OrderedDict, collections.defaultdict, collections.Counter),
    *(types.SimpleNamespace, argparse.Namespace, *argparse.Namespace.__bases__),
}
# Bases that bring no state of their own.
_STATELESS_MODULES = ("abc", "typing", "collections.abc", "numbers")
_INTERCEPTORS = ("__new__", "__getattr__", "__getattribute__", "__setattr__", "__delattr__")
OWN_DICT = "__dict__"  # The setting of a dict whose items are its attributes too.
_KEYS = (str, int, float, bytes, type(None), enum.Enum, type, np.generic, np.dtype)


class Transparent:
    """Marks a class of numfuse's own whose attributes are inputs, like those of a user's."""


class Standin(Transparent):
    """Takes the place of a `python_type`, such as a list or a range, that has run-time contents."""

    python_type: Any
    representation: Any = None  # See `representations`.

    def as_array(self) -> Any:
        raise NotImplementedError

    def deconstruct(self, deconstructor: Any) -> Any:
        """How the real thing is made at run time: see `reconstruction`."""
        raise NotImplementedError


class Reference(Standin):
    """A list or an object that lies in a pool: see `frontend.heap.pools`. It never changes."""

    pool: Any  # Its representation.
    handle: Any

    @classmethod
    def pool_of(cls, representation: Any) -> Standin:
        raise NotImplementedError

    def is_same(self, other: object) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Layout:
    """Everything about a container but the values in it."""

    cls: type
    items: Any  # The keys of a dict or set, or the length of a sequence.
    attributes: tuple[str, ...]
    setting: Any = None  # A defaultdict's factory, a deque's limit, a pool, or OWN_DICT.


_slot_names: weakref.WeakKeyDictionary[type, tuple[str, ...] | None] = weakref.WeakKeyDictionary()


def slots(cls: type) -> tuple[str, ...] | None:
    """The names of the class's slots, or None if its instances cannot be taken apart."""
    if cls not in _slot_names:
        own = [base for base in cls.__mro__ if base not in STANDARD]
        plain = all(
            origin(base) is Origin.USER
            or (base.__bases__ == (tuple,) and "_fields" in vars(base))  # A library's named tuple.
            or (is_modelled(cls) and (is_covered(base) or _has_plain_attributes(base)))
            or base.__module__ in _STATELESS_MODULES
            or (issubclass(cls, Transparent) and origin(base) is Origin.NUMFUSE)
            for base in own
        )
        found = tuple(
            name
            for base in own
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        )
        is_odd = any("__del__" in vars(base) or "__class__" in vars(base) for base in own)
        usable = plain and cls is not object and not is_odd
        _slot_names[cls] = found if usable else None
    return _slot_names[cls]


def _has_plain_attributes(base: type) -> bool:
    """Whether this is a library's base, such as an estimator's, whose state is all attributes."""
    return is_third_party(base) and vars(base).keys().isdisjoint(_INTERCEPTORS)


def is_key(key: object) -> bool:
    return all(map(is_key, key)) if isinstance(key, tuple | frozenset) else isinstance(key, _KEYS)


def is_container(item: object) -> bool:
    return slots(type(item)) is not None


def is_mutable(cls: type) -> bool:
    frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    return not (frozen or issubclass(cls, tuple | slice | Reference))


def standard_base(cls: type) -> Any:
    """The standard class whose methods reach the contents without running the user's code."""
    return next(base for base in cls.__mro__ if base in STANDARD)


def has_only_attributes(cls: type) -> bool:
    """Whether its instances are containers that have no items."""
    return slots(cls) is not None and not issubclass(cls, (tuple, slice, *_MUTABLE))


def read_whole(item: _Item) -> _Item:
    """Call this before looking at the items of what may be an input: see `boundary.unread`."""
    if (trace := active()) and (partial := trace.partial.get(id(item))):
        partial.read_whole()
    return item


def split(item: Any) -> tuple[Layout, list[Any]]:
    """A container's layout, and its values: the items, then the attributes."""
    read_whole(item)
    cls = type(item)
    values: list[Any] = []
    items: Any = 0
    setting: Any = None
    if isinstance(item, dict):
        pairs = list(standard_base(cls).items(item))
        items, values = tuple(key for key, _ in pairs), [value for _, value in pairs]
        setting = item.default_factory if isinstance(item, collections.defaultdict) else None
        setting = OWN_DICT if is_own_dict(item) else setting
    elif isinstance(item, set):
        items = members(item)
    elif isinstance(item, list | tuple | collections.deque):
        values = list(standard_base(cls).__iter__(item))
        items = len(values)
        setting = item.maxlen if isinstance(item, collections.deque) else None
    elif isinstance(item, slice):
        items, values = 3, [item.start, item.stop, item.step]
    elif isinstance(item, types.CellType):
        with contextlib.suppress(ValueError):
            values = [item.cell_contents]
        items = len(values)
    elif isinstance(item, Reference):
        setting = item.pool
    own = attributes(item)
    return Layout(cls, items, tuple(own), setting), [*values, *own.values()]


def steps(layout: Layout) -> list[str]:
    """How the user would reach each of the values, such as `[0]` or `.weight`."""
    cls = layout.cls
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        items = [f".{name}" for name in cls._fields]
    elif cls is types.CellType:
        items = [""] * layout.items
    elif issubclass(cls, set):
        items = []
    else:
        keys = layout.items if issubclass(cls, dict) else range(layout.items)
        items = [f"[{key!r}]" for key in keys]
    return [*items, *(f".{name}" for name in layout.attributes)]


def own_attribute(item: Any, name: str, default: Any) -> Any:
    """One of `attributes`. Of an input, only this one is read."""
    if (trace := active()) and (partial := trace.partial.get(id(item))):
        if type(item) is not list and type(item) is not dict:
            partial.read(name)
    if is_own_dict(item):
        return dict.get(item, name, default)
    return attributes(item).get(name, default)


def is_own_dict(item: Any) -> bool:
    """As after `self.__dict__ = self`."""
    return bool(type(item).__dictoffset__) and object.__getattribute__(item, "__dict__") is item


def attributes(item: object) -> dict[str, Any]:
    cls = type(item)
    held: Any = object.__getattribute__(item, "__dict__") if cls.__dictoffset__ else item
    found = {} if held is item else dict(held)
    for name in slots(cls) or ():
        try:
            found[name] = object.__getattribute__(item, name)
        except AttributeError:
            continue
    return found


def blank(layout: Layout) -> Any:
    """An empty mutable container, made without running the user's constructor."""
    base = standard_base(layout.cls)
    item = base.__new__(layout.cls)
    if layout.setting is OWN_DICT:
        object.__setattr__(item, "__dict__", item)
    elif base is collections.defaultdict:
        base.__init__(item, layout.setting)
    elif base is collections.deque:
        base.__init__(item, (), layout.setting)
    return item


def fill(item: Any, layout: Layout, values: Sequence[Any]) -> Any:
    """Give a container exactly this layout and these values."""
    base = standard_base(layout.cls)
    count = len(values) - len(layout.attributes)
    if isinstance(item, dict):
        if tuple(base.keys(item)) != layout.items:
            base.clear(item)
        for key, value in zip(layout.items, values, strict=False):
            base.__setitem__(item, key, value)
    elif isinstance(item, set):
        _fill_set(item, layout.items)
    elif isinstance(item, list):
        list.__setitem__(item, slice(None), values[:count])  # In one step, for the sake of Ctrl-C.
    elif isinstance(item, collections.deque):
        base.clear(item)
        base.extend(item, values[:count])
    elif isinstance(item, types.CellType):
        item.cell_contents = values[0] if values else None
        if not values:
            del item.cell_contents
    _set_attributes(item, zip(layout.attributes, values[count:], strict=True))
    return item


def members(item: set[Any]) -> tuple[Any, ...]:
    """In the order that Python's own set would have, if that is known."""
    trace, own = active(), tuple(set.__iter__(item))
    _, order = trace.set_orders.get(id(item), (item, own)) if trace else (item, own)
    return order if set(order) == set(own) else own


def _fill_set(item: set[Any], order: tuple[Any, ...]) -> None:
    """A set's order depends on its history, so filling one may give another."""
    if len(held := members(item)) != len(order) or any(map(operator.is_not, held, order)):
        set.__init__(item, order)
        if (trace := active()) and (id(item) in trace.set_orders or members(item) != order):
            trace.set_orders[id(item)] = item, order


def is_alike(one: set[Any], other: set[Any]) -> bool:
    """Whether two sets have the same order, in hash tables of one size."""
    is_as_large = set.__sizeof__(one) == set.__sizeof__(other)
    return is_as_large and tuple(set.__iter__(one)) == members(other)


def set_attribute(item: Any, name: str, value: Any) -> None:
    if name in (slots(type(item)) or ()):
        object.__setattr__(item, name, value)
    else:
        object.__getattribute__(item, "__dict__")[name] = value


def _set_attributes(item: Any, pairs: Iterable[tuple[str, Any]]) -> None:
    wanted = dict(pairs)
    held = attributes(item)
    for name in held.keys() - wanted.keys():
        object.__delattr__(item, name)
    if (kept := [name for name in held if name in wanted]) != list(wanted)[: len(kept)]:
        for name in set(kept).difference(slots(type(item)) or ()):
            # One that was deleted and set again has moved to the end, so all are set afresh.
            del object.__getattribute__(item, "__dict__")[name]
    for name, value in wanted.items():
        set_attribute(item, name, value)


def is_fillable(cls: type) -> bool:
    """Whether an instance can be made first and given its values later, as a cycle needs."""
    return not issubclass(cls, tuple | slice)


def join(layout: Layout, values: Sequence[Any]) -> Any:
    """A new container with this layout and these values."""
    if layout.cls is slice:
        return slice(*values)
    if issubclass(layout.cls, tuple):
        item = tuple.__new__(layout.cls, values[: layout.items])
        _set_attributes(item, zip(layout.attributes, values[layout.items :], strict=True))
        return item
    return fill(blank(layout), layout, values)


def nested(item: Any) -> Iterable[Any]:
    """The things inside nested tuples, lists, dicts and slices."""
    if isinstance(item, tuple | list):
        for part in read_whole(item) if type(item) is list else item:
            if type(part) is float or type(part) is int:
                yield part
            else:
                yield from nested(part)
    elif isinstance(item, dict | slice):
        yield from nested(split(item)[1])
    else:
        yield item


def map_nested(convert: Any, item: Any) -> Any:
    """`item`, with `convert` applied to each thing that `nested` finds."""
    if isinstance(item, tuple | list | dict | slice) and is_container(item):
        layout, values = split(item)
        return join(layout, [map_nested(convert, value) for value in values])
    return convert(item)
