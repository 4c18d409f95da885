"""Nested containers of arrays, with the names of `jax.tree`. These work inside `jit` too.

Tuples, lists, dicts, named tuples, dataclasses and plain objects are containers, and None is an
empty one. What configures an object is a *setting*, not a leaf, and is passed along unchanged:
its functions, strings, Python ints and bools, and fields with `metadata={"static": True}`.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numfuse.tracing import trees
from numfuse.tracing.containers import Transparent, is_container
from numfuse.tracing.trace import active, refuse
from numfuse.tracing.tracers import Opaque

__all__ = [
    "Structure",
    "all",
    "flatten",
    "flatten_with_path",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "reduce",
    "structure",
    "transpose",
    "unflatten",
]

_IsLeaf = Callable[[Any], bool] | None
_MISSING: Any = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Structure(Transparent):
    """A tree without its leaves. Equal structures may have different settings."""

    # A function is a constant to `jit`, whereas the settings may be run-time values.
    _shape: Callable[[], trees.Structure]
    _settings: Mapping[int, Any]

    @property
    def num_leaves(self) -> int:
        return self._shape().spec.num_leaves - len(self._settings)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        given = list(leaves)
        if len(given) != self.num_leaves:
            raise ValueError(f"this structure has {self.num_leaves} leaves, not {len(given)}")
        for position, setting in self._settings.items():
            given.insert(position, setting)
        return self._shape().build(given)

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """What `tree` has where this structure has its leaves."""
        found = self._shape().leaves_of(tree)
        return [item for position, item in enumerate(found) if position not in self._settings]

    def _paths(self) -> list[tuple[Any, ...]]:
        shape = self._shape()
        return [shape.path(at) for at in range(shape.spec.num_leaves) if at not in self._settings]

    def _key(self) -> tuple[trees.Structure, tuple[int, ...]]:
        return self._shape(), tuple(self._settings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"<structure {self._shape()}>"


@functools.lru_cache(maxsize=1024)
def _constant(shape: trees.Structure, spelling: str) -> Callable[[], trees.Structure]:
    """Dicts whose keys differ only in order have equal structures, but not equal spellings."""
    return lambda: shape


def _call(function: Callable[..., Any], *args: Any) -> Any:
    trace = active()
    return trace.call(function, *args) if trace else function(*args)


def flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of a tree, with each dict's in the order of its sorted keys, and its structure."""
    chosen: set[int] = set()

    def stops(item: Any) -> bool:
        if is_leaf and _call(is_leaf, item):
            chosen.add(id(item))
        return id(item) in chosen

    found, shape = trees.flatten(tree, is_leaf and stops)
    if any(isinstance(leaf, Opaque) and is_container(leaf.example) for leaf in found):
        raise refuse(
            "the leaves of this container are known only at run time",
            "convert it with `np.array`, or give it a fixed length",
        )
    orders = [list(item) for item in trees.nodes(tree) if isinstance(item, dict)]
    constant = _constant(shape, repr(orders))
    settings = {
        position: leaf
        for position, leaf in enumerate(found)
        if id(leaf) not in chosen and constant().is_setting(position, leaf)
    }
    kept = [leaf for position, leaf in enumerate(found) if position not in settings]
    trace = active()
    return trace.born(kept) if trace else kept, Structure(constant, settings)


def unflatten(treedef: Structure, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves."""
    return treedef.unflatten(leaves)


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: _IsLeaf = None) -> Structure:
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """`tree` with `f(leaf, *others)` for each leaf, and the others at its place in `rest`."""
    found, shape = flatten(tree, is_leaf)
    columns = zip(found, *(shape.flatten_up_to(other) for other in rest), strict=True)
    return shape.unflatten([_call(f, *column) for column in columns])


def flatten_with_path(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], Structure]:
    """As `flatten`, with `(path, leaf)` pairs. A path is a tuple of keys, indexes and names."""
    found, shape = flatten(tree, is_leaf)
    return list(zip(shape._paths(), found, strict=True)), shape


def leaves_with_path(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    return flatten_with_path(tree, is_leaf)[0]


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """As `map`, with each leaf's path as the first argument."""
    paths = iter(structure(tree, is_leaf)._paths())
    return map(lambda *column: _call(f, next(paths), *column), tree, *rest, is_leaf=is_leaf)


def reduce(
    function: Callable[[Any, Any], Any],
    tree: Any,
    initializer: Any = _MISSING,
    is_leaf: _IsLeaf = None,
) -> Any:
    """As `functools.reduce`, over the leaves."""
    start = [] if initializer is _MISSING else [initializer]
    return functools.reduce(functools.partial(_call, function), start + leaves(tree, is_leaf))


def all(tree: Any, *, is_leaf: _IsLeaf = None) -> Any:
    """Whether every leaf is true."""
    return _call(builtins.all, leaves(tree, is_leaf))


def transpose(outer_treedef: Structure, inner_treedef: Structure | None, tree: Any) -> Any:
    """A tree of trees turned inside out, such as a list of dicts into a dict of lists."""
    parts = outer_treedef.flatten_up_to(tree)
    inner = structure(parts[0]) if inner_treedef is None else inner_treedef
    rows = [inner.flatten_up_to(part) for part in parts]
    columns = ([row[at] for row in rows] for at in range(inner.num_leaves))
    return inner.unflatten(outer_treedef.unflatten(column) for column in columns)
