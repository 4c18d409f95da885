"""Nested containers of arrays, with the names of `jax.tree`. These work inside `jit` too.

Tuples, lists, dicts, named tuples, dataclasses and plain objects are containers, and None is an
empty one. What configures an object is a *setting*, not a leaf, and is passed along unchanged:
its functions, strings, Python ints and bools, and the fields that its class declares static.

An array that a tree holds in several places is *tied*. It is one leaf, and stays one array.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from numfuse.frontend.containers import ties, trees
from numfuse.frontend.trace import active, refuse
from numfuse.frontend.values.structures import Transparent, is_container
from numfuse.frontend.values.tracers import Opaque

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


class _Shape(NamedTuple):
    """Its positions count settings, and every place of a tied array."""

    whole: trees.Structure
    ties: ties.Ties


@dataclasses.dataclass(frozen=True, eq=False)
class Structure(Transparent):
    """A tree without its leaves. Equal structures may have different settings."""

    # A function is a constant to `jit`, whereas the settings may be run-time values.
    _shape: Callable[[], _Shape]
    _settings: Mapping[int, Any]

    def _places(self) -> list[int]:
        """The position of each leaf."""
        firsts = dict.fromkeys(self._shape().ties)
        return [at for at in firsts if at not in self._settings]

    @property
    def num_leaves(self) -> int:
        return len(self._places())

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        given, (whole, tied) = list(leaves), self._shape()
        if len(given) != self.num_leaves:
            raise ValueError(f"this structure has {self.num_leaves} leaves, not {len(given)}")
        found = {**self._settings, **dict(zip(self._places(), given, strict=True))}
        return whole.build([found[first] for first in tied])

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """What `tree` has where this structure has its leaves. Tied places must agree."""
        whole, tied = self._shape()
        found = whole.leaves_of(tree)
        for at, first in enumerate(tied):
            if first != at:
                names = [whole.name(place, "tree") for place in (first, at)]
                ties.require_equal(found[first], found[at], names)
        return [found[at] for at in self._places()]

    def _retied(self, tied: Iterable[int]) -> Structure:
        shape = _Shape(self._shape().whole, tuple(tied))
        return Structure(lambda: shape, self._settings)

    def _untied(self) -> Structure:
        return self._retied(range(len(self._shape().ties)))

    def _paths(self) -> list[tuple[Any, ...]]:
        return [self._shape().whole.path(at) for at in self._places()]

    def _key(self) -> tuple[_Shape, tuple[int, ...]]:
        return self._shape(), tuple(self._settings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        whole, tied = self._shape()
        again = [whole.name(at, "") for at, first in enumerate(tied) if first != at]
        return f"<structure {whole}{', tied at ' if again else ''}{', '.join(again)}>"


@functools.lru_cache(maxsize=1024)
def _constant(shape: _Shape, spelling: str) -> Callable[[], _Shape]:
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
    constant = _constant(_Shape(shape, ties.of_parameters(found, shape)), repr(orders))
    settings = {
        position: leaf
        for position, leaf in enumerate(found)
        if id(leaf) not in chosen and constant().whole.is_setting(position, leaf)
    }
    treedef, trace = Structure(constant, settings), active()
    kept = [found[at] for at in treedef._places()]
    return trace.born(kept) if trace else kept, treedef


def unflatten(treedef: Structure, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves."""
    return treedef.unflatten(leaves)


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: _IsLeaf = None) -> Structure:
    return flatten(tree, is_leaf)[1]


def _columns(tree: Any, rest: Iterable[Any], is_leaf: _IsLeaf) -> tuple[list[Any], Structure]:
    """What all the trees have at each leaf. Places stay tied only if no tree tells them apart."""
    found, shape = flatten(tree, is_leaf)
    whole, tied = shape._shape()
    own = dict(zip(shape._places(), found, strict=True))
    others = [whole.leaves_of(other) for other in rest]
    kept: list[int] = []
    for at, first in enumerate(tied):
        alike = (
            earlier
            for earlier in range(first, at)
            if tied[earlier] == first and kept[earlier] == earlier
            if builtins.all(ties.are_same(other[earlier], other[at]) for other in others)
        )
        kept.append(next(alike, at))
    shape = shape._retied(kept)
    return [(own[tied[at]], *(other[at] for other in others)) for at in shape._places()], shape


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """`tree` with `f(leaf, *others)` for each leaf, and the others at its place in `rest`.

    `f` is called once for a tied array, unless `rest` has different things at its places.
    """
    columns, shape = _columns(tree, rest, is_leaf)
    return shape.unflatten([_call(f, *column) for column in columns])


def flatten_with_path(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], Structure]:
    """As `flatten`, with `(path, leaf)` pairs. A path is a tuple of keys, indexes and names."""
    found, shape = flatten(tree, is_leaf)
    return list(zip(shape._paths(), found, strict=True)), shape


def leaves_with_path(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    return flatten_with_path(tree, is_leaf)[0]


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """As `map`, with each leaf's path as the first argument."""
    columns, shape = _columns(tree, rest, is_leaf)
    pairs = zip(shape._paths(), columns, strict=True)
    return shape.unflatten([_call(f, path, *column) for path, column in pairs])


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
    outer = outer_treedef._untied()  # Nothing is computed, so tied arrays stay as they are.
    parts = outer.flatten_up_to(tree)
    inner = (structure(parts[0]) if inner_treedef is None else inner_treedef)._untied()
    rows = [inner.flatten_up_to(part) for part in parts]
    columns = ([row[at] for row in rows] for at in range(inner.num_leaves))
    return inner.unflatten(outer.unflatten(column) for column in columns)
