"""Nested containers as leaves and a structure. The user's own objects need no registration."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import optree

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.trace import active, current, refuse, tracing
from numfuse.frontend.values import structures
from numfuse.frontend.values.structures import Layout
from numfuse.frontend.values.tracers import Choice, Traced
from numfuse.ir.devices import DeviceArray
from numfuse.ir.types import kind_of

NAMESPACE = "numfuse"
_PLAIN = (tuple, list, dict, collections.OrderedDict, collections.defaultdict, collections.deque)
_seen: set[type] = {*_PLAIN, set, slice, types.CellType}


def _split(item: Any) -> tuple[list[Any], Layout, tuple[Any, ...]]:
    layout, values = structures.split(item)
    keys = layout.items if isinstance(item, dict) else range(len(values) - len(layout.attributes))
    return values, layout, (*keys, *layout.attributes)


def _join(layout: Any, values: Iterable[Any]) -> Any:
    return structures.join(layout, list(values))


def _register(item: Any) -> None:
    cls = type(item)
    if cls in _seen:
        return
    if structures.is_container(item) and not optree.is_namedtuple_class(cls):
        entry = optree.GetItemEntry if issubclass(cls, _PLAIN) else optree.GetAttrEntry
        with contextlib.suppress(ValueError):  # Another thread, or the user, was first.
            optree.register_pytree_node(
                cls, _split, _join, path_entry_type=entry, namespace=NAMESPACE
            )
    _seen.add(cls)


def is_array(item: object) -> bool:
    """Whether this is an array or a NumPy scalar, traced or not."""
    if isinstance(item, Traced):
        return not item.is_python
    return isinstance(item, np.ndarray | np.generic) and kind_of(item.dtype) in "biufc"


def number_kind(item: object) -> str | None:
    """The kind of dtype that an array or a number has."""
    if isinstance(item, Traced | np.ndarray | np.generic):
        return kind if (kind := kind_of(item.dtype)) in "biufc" else None
    return {bool: "b", int: "i", float: "f", complex: "c"}.get(type(item))


def _is_data(item: object) -> bool:
    if isinstance(item, Choice):
        return any(_is_data(leaf) for leaf in flatten(item.options)[0])
    return is_array(item) or isinstance(item, DeviceArray) or number_kind(item) in ("f", "c")


@runtime_checkable
class _Guarding(Protocol):
    """A trace that has guards."""

    def watch_collection(self, cls: type, name: str) -> None: ...


def declared_static(cls: type, name: Any) -> bool | None:
    """Whether a class calls this field static, or None if it does not say."""
    if isinstance(trace := active(), _Guarding):
        trace.watch_collection(cls, "static_fields")
    for base in cls.__mro__:
        names = vars(base).get("static_fields")
        if isinstance(names, tuple | list | set | frozenset) and name in names:
            return True
        if isinstance(names, str) and name == names:
            return True
    field = getattr(cls, "__dataclass_fields__", {}).get(name)
    return bool(field.metadata["static"]) if field and "static" in field.metadata else None


def _made(node: Any) -> Any:
    return current().born(node) if structures.is_container(node) else node  # None is a node too.


@dataclass(frozen=True)
class Structure:
    """A tree without its leaves."""

    spec: optree.PyTreeSpec

    @functools.cached_property
    def _accessors(self) -> list[optree.PyTreeAccessor]:
        return self.spec.accessors()

    def name(self, position: int, root: str) -> str:
        """A leaf as the user would write it, as in `model.layers[0].weight`."""
        return self._accessors[position].codify(root)

    def path(self, position: int) -> tuple[Any, ...]:
        """The keys, indexes and attribute names that lead to a leaf."""
        return tuple(getattr(entry, "field", entry.entry) for entry in self._accessors[position])

    def is_in_object(self, position: int) -> bool:
        return any(entry.type not in _PLAIN for entry in self._accessors[position])

    def fields(self, position: int) -> list[tuple[type, Any]]:
        """The class and the field of each of the user's objects on the way to a leaf."""
        entries = (entry for entry in self._accessors[position] if entry.type not in _PLAIN)
        return [(entry.type, getattr(entry, "field", entry.entry)) for entry in entries]

    def is_static(self, position: int) -> bool:
        """Whether a leaf lies under a field that its class declares static."""
        return any(declared_static(*field) for field in self.fields(position))

    def is_setting(self, position: int, leaf: Any) -> bool:
        """Whether a leaf configures one of the user's objects, rather than being its data."""
        return self.is_static(position) or (self.is_in_object(position) and not _is_data(leaf))

    def build(self, leaves: Sequence[Any]) -> Any:
        return self.spec.traverse(leaves, _made if active() else None)

    def leaves_of(self, other: Any) -> list[Any]:
        """What `other` has where this has its leaves. Raises ValueError if it is shaped unlike."""
        try:
            with tracing(None):  # optree's message shows values, which must not be asked for.
                return self.spec.flatten_up_to(other)
        except ValueError:
            raise ValueError(f"expected the structure {self}, not {flatten(other)[1]}") from None

    def __str__(self) -> str:
        def shown(kind: type, details: Any, parts: tuple[str, ...]) -> str:
            if isinstance(details, Layout):
                names = (*(details.items if issubclass(kind, dict) else ()), *details.attributes)
            else:
                names = details[1] if kind is collections.defaultdict else details
            if isinstance(names, list | tuple) and len(names) == len(parts):
                parts = tuple(f"{name}={part}" for name, part in zip(names, parts, strict=True))
            return "None" if kind is type(None) else f"{kind.__name__}({', '.join(parts)})"

        return str(self.spec.walk(["*"] * self.spec.num_leaves, shown))


def flatten(tree: Any, is_leaf: Callable[[Any], Any] | None = None) -> tuple[list[Any], Structure]:
    def stops(item: Any) -> bool:
        if isinstance(item, ListStorage):  # Its attributes are columns, not the user's leaves.
            raise item.unsupported("use as a tree of arrays")
        if isinstance(item, structures.Reference):
            raise item.pool.give_up(refuse("linked objects are no tree of arrays", "pass arrays"))
        structures.read_whole(item)
        _register(item)  # optree asks before it looks the class up.
        return bool(is_leaf and is_leaf(item))

    try:
        leaves, spec = optree.tree_flatten(tree, stops, namespace=NAMESPACE)
    except RecursionError:
        raise refuse(
            f"this {type(tree).__name__} contains itself, so it is not a tree",
            "remove the reference back to it",
        ) from None
    return leaves, Structure(spec)


def nodes(tree: Any) -> list[Any]:
    """Every container and leaf of a tree. Trees of one structure give them in one order."""
    found: list[Any] = []
    flatten(tree, found.append)
    return found


def broadcast_prefix(prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` above it. None is a leaf of `prefix`."""
    entries, structure = flatten(prefix, lambda item: item is None)
    pairs = zip(entries, structure.leaves_of(tree), strict=True)
    return [entry for entry, part in pairs for _ in flatten(part)[0]]
