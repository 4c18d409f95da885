"""Walks a tree to name all that is stored of it, and makes another like it from a file.

Each thing that is met is stored, is a setting, or is refused. Nothing is left out otherwise.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numfuse.frontend.containers import trees
from numfuse.frontend.origins import is_users
from numfuse.frontend.values import structures
from numfuse.nn._files import arrays, encoding, holders
from numfuse.nn._files.arrays import StoredArray, Unstorable
from numfuse.nn._files.encoding import Reader
from numfuse.nn._files.settings import is_setting

_PLAIN = (tuple, list, dict, collections.OrderedDict, collections.defaultdict, collections.deque)


class _Path(NamedTuple):
    steps: tuple[Any, ...] = ()
    is_in_object: bool = False  # If so, text and functions are settings.

    @property
    def name(self) -> str:
        return ".".join(map(str, self.steps))

    def then(self, step: Any, is_object: bool) -> _Path:
        return _Path((*self.steps, step), self.is_in_object or is_object)


class TreeNode(NamedTuple):
    """One thing in the tree, with the positions in `Manifest.names` of all that it stores."""

    item: Any
    name: str
    span: slice
    make: Callable[[Loading], Any]


class Manifest:
    def __init__(self, tree: Any) -> None:
        self.stored: dict[str, StoredArray] = {}
        self.names: list[str] = []
        self.tied: dict[str, str] = {}  # The first name of each array that has an earlier one.
        self.static: list[str] = []
        self.refusals: dict[str, str] = {}  # By name, what the thing is.
        self.recent: list[TreeNode] = []  # What version 1 left out.
        self._first: dict[int, tuple[str, Any]] = {}
        self._ancestors: set[int] = set()
        self.root = self._visit(tree, _Path())

    def require_storable(self) -> None:
        for name, what in self.refusals.items():
            raise TypeError(
                f"cannot store the tree, because {name!r} is {what}. Hold its numbers in arrays, "
                "or leave it out by putting it in a static field"
            )

    def _visit(self, item: Any, path: _Path) -> TreeNode:
        start = len(self.names)
        try:
            make, is_recent = self._maker(item, path)
        except Unstorable as error:
            self.refusals[path.name] = str(error)
            make, is_recent = (lambda _: item), False
        node = TreeNode(item, path.name, slice(start, len(self.names)), make)
        if is_recent and len(self.names) > start:
            self.recent.append(node)
        return node

    def _maker(self, item: Any, path: _Path) -> tuple[Callable[[Loading], Any], bool]:
        """What loads the item, and whether version 1 left such things out."""
        if item is None:
            return (lambda _: None), False
        if stored := arrays.on_host(item):
            return self._array(item, stored, path), False
        if stored := arrays.elsewhere(item):
            return self._array(item, stored, path), True
        if id(item) in self._ancestors:
            raise Unstorable(f"a reference back to a {type(item).__name__} that holds it")
        self._ancestors.add(id(item))
        try:
            if _is_tree(item):
                return self._container(item, path), False
            if isinstance(item, types.MethodType) and _is_tree(item.__self__):
                return self._method(item, path), True
            if parts := holders.taken_apart(item):
                return self._holder(parts, path), True
        finally:
            self._ancestors.remove(id(item))
        if path.is_in_object and is_setting(item):
            return (lambda _: item), False
        if path.is_in_object and callable(item):
            raise Unstorable(f"a {type(item).__name__} that holds an array or a generator")
        is_array = hasattr(item, "dtype") and hasattr(item, "shape")
        raise Unstorable(
            f"{type(item).__name__} of {item.dtype}" if is_array else type(item).__name__
        )

    def _array(self, item: Any, stored: StoredArray, path: _Path) -> Callable[[Loading], Any]:
        name = path.name
        if not encoding.is_storable(dtype := stored.tensor.dtype):
            raise Unstorable(f"of dtype {dtype}, which safetensors lacks")
        if name in self.stored or name == encoding.METADATA:
            raise ValueError(f"the name {name!r} is already taken: rename a key")
        self.stored[name] = stored
        self.names.append(name)
        if _has_identity(item):
            if (first := self._first.setdefault(id(item), (name, item))[0]) != name:
                self.tied[name] = first
        return lambda loading: stored.restore(loading.reader.read(name))

    def _container(self, item: Any, path: _Path) -> Callable[[Loading], Any]:
        layout, values = structures.split(item)
        cls, count = layout.cls, len(values) - len(layout.attributes)
        keys: Sequence[Any] = layout.items if isinstance(item, dict) else range(count)
        keys = getattr(cls, "_fields", keys) if isinstance(item, tuple) else keys
        children: list[TreeNode | None] = []
        for key, value in zip([*keys, *layout.attributes], values, strict=True):
            inner = path.then(key, cls not in _PLAIN)
            if cls not in _PLAIN and trees.declared_static(cls, key):
                self.static.append(inner.name)
                children.append(None)
            else:
                children.append(self._visit(value, inner))

        def make(loading: Loading) -> Any:
            if is_fillable := structures.is_fillable(cls):
                made = loading.owners[id(item)] = structures.blank(layout)
            pairs = zip(children, values, strict=True)
            found = [value if child is None else loading.make(child) for child, value in pairs]
            return (
                structures.fill(made, layout, found)
                if is_fillable
                else structures.join(layout, found)
            )

        return make

    def _method(self, item: types.MethodType, path: _Path) -> Callable[[Loading], Any]:
        """After `self.step = self.fast_step`, the loaded `step` must be the loaded object's."""
        owner, function = item.__self__, item.__func__
        if id(owner) in self._ancestors and structures.is_fillable(type(owner)):
            return lambda loading: types.MethodType(function, loading.owners[id(owner)])
        join = functools.partial(types.MethodType, function)
        return self._holder(holders.Parts({"__self__": owner}, join), path)

    def _holder(self, parts: holders.Parts, path: _Path) -> Callable[[Loading], Any]:
        children = []
        for key, part in parts.named.items():
            inner = path._replace(is_in_object=True) if key is None else path.then(key, True)
            children.append(self._visit(part, inner))
            if key is not None and parts.extends_array:
                self.recent.append(children[-1])

        def make(loading: Loading) -> Any:
            found = list(map(loading.make, children))
            try:
                return parts.join(*found)
            except (ValueError, TypeError, LookupError) as error:
                raise loading.misfit([f"{path.name!r} cannot be restored: {error}"]) from None

        return make


def _is_tree(item: Any) -> bool:
    is_function = callable(item) and not is_users(item)  # Such as one with a custom derivative.
    if not structures.is_container(item) or isinstance(item, set | slice) or is_function:
        return False
    cls = type(item)
    if structures.standard_base(cls) is not object:
        return True
    # A class that an extension defines is larger than its attributes account for.
    pointers = len(structures.slots(cls) or ()) + (cls.__dictoffset__ > 0)
    pointers += cls.__weakrefoffset__ > 0
    return cls.__basicsize__ <= object.__basicsize__ + pointers * np.dtype(np.intp).itemsize


def _has_identity(item: Any) -> bool:
    """Whether it is a mutable thing, so that being one or two makes a difference."""
    is_frozen = isinstance(item, tuple | frozenset | range) or np.isscalar(item)
    return not (is_frozen or arrays.is_instance(item, "pandas", "Index"))


class Loading:
    """Fills the structure of some contents from a file."""

    _MOST_LISTED = 5

    def __init__(self, contents: Manifest, reader: Reader) -> None:
        self.reader, self._contents = reader, contents
        self.owners: dict[int, Any] = {}  # By the id of each container, the one made for it.
        self.separated: list[tuple[str, str]] = []  # Places that are tied, but not in the file.
        self._made: dict[int, tuple[TreeNode, Any]] = {}
        self._kept: set[int] = set()
        self.absent: list[str] = []  # What version 1 left out, and so is not loaded.
        optional: set[str] = set()
        if reader.version == 1:
            self.absent += contents.refusals
            for node in reversed(contents.recent):  # Holders come before their parts.
                names = contents.names[node.span]
                if optional.issuperset(names) or any(name in reader.places for name in names):
                    continue
                self._kept.add(id(node))
                self.absent.append(node.name)
                optional.update(names)
        else:
            contents.require_storable()
        if problems := self._differences(optional):
            raise self.misfit(problems)

    def _differences(self, optional: set[str]) -> list[str]:
        found, contents, places = [], self._contents, self.reader.places
        for name, ((shape, dtype, _), _, is_resizable) in contents.stored.items():
            if (place := places.get(name)) is None:
                if name not in optional:
                    found.append(f"{name!r} is missing")
            elif is_resizable and place.dtype.kind == dtype.kind:
                continue
            elif (place.shape, place.dtype) != (shape, dtype.newbyteorder("=")):
                found.append(f"{name!r} is {place.dtype}{place.shape}, not {dtype}{shape}")
        # A field may have been declared static since the file was written.
        static = tuple(f"{name}." for name in contents.static)
        extra = (
            name for name in places.keys() - contents.stored if not f"{name}.".startswith(static)
        )
        return found + [f"{name!r} is unexpected" for name in sorted(extra)]

    def misfit(self, problems: list[str]) -> ValueError:
        rest = len(problems) - self._MOST_LISTED
        listed = problems[: self._MOST_LISTED] + ([f"and {rest} more"] if rest > 0 else [])
        return ValueError(f"{self.reader.path} does not fit the model: {'; '.join(listed)}")

    def make(self, node: TreeNode) -> Any:
        """What the tree holds twice is made once, unless the file has two different ones."""
        if id(node) in self._kept:
            return node.item
        if not _has_identity(node.item):
            return node.make(self)
        if id(node.item) not in self._made:
            self._made[id(node.item)] = node, node.make(self)
        first, made = self._made[id(node.item)]
        names, places = self._contents.names, self.reader.places
        pairs = zip(names[first.span], names[node.span], strict=True)
        if first is node or all(
            self.reader.are_equal(a, b) for a, b in pairs if a in places and b in places
        ):
            return made
        self.separated.append((first.name, node.name))
        return node.make(self)
