"""Tied arrays: one array object in several places of a tree, which is one parameter.

The *ties* of a list of leaves give, for each, the first position that holds the same array. Those
of `[w, 1.0, v, w, 1.0]` are `(0, 1, 2, 0, 4)`. Numbers are never tied, and nor are two views of
the same memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from numfuse.frontend.containers import trees
from numfuse.frontend.values.abstract_values import identical
from numfuse.frontend.values.convert import fit, traced, value_of
from numfuse.frontend.values.storage import Allocation, refuse_if
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Value
from numfuse.ops import build

Ties = tuple[int, ...]
_T = TypeVar("_T")


def identity(item: Any) -> int | None:
    """As `id`, for an array. After a branch or loop, two tracers may stand for one array."""
    if isinstance(item, TracedArray):
        return id(item.identity)
    return id(item) if isinstance(item, np.ndarray | DeviceArray) else None


def among(leaves: Sequence[Any], keys: Sequence[Any] | None = None) -> Ties:
    """With `keys`, such as the axes to map, only places whose keys are equal are tied."""
    places: dict[int, list[int]] = {}
    found = []
    for at, leaf in enumerate(leaves):
        own = identity(leaf)
        earlier = [] if own is None else places.setdefault(own, [])
        earlier.append(at)
        found.append(next(one for one in earlier if not keys or keys[one] == keys[at]))
    return tuple(found)


def of_parameters(leaves: Sequence[Any], structure: trees.Structure) -> Ties:
    """Leaves out static fields, and refuses the runs in which further arrays turn out tied."""
    found = among(leaves)
    if tied := {place for at, first in enumerate(found) if first != at for place in (first, at)}:
        static = set(filter(structure.is_static, tied))
        found = among([None if at in static else leaf for at, leaf in enumerate(leaves)])
    whole: dict[Allocation, int] = {}
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, TracedArray) and not leaf.is_view and not structure.is_static(at):
            for link in leaf.cell.links:
                if link.exact and found[other := whole.get(link.other, at)] != found[at]:
                    refuse_if(
                        link.flag,
                        f"whether `{structure.name(other, 'tree')}` and "
                        f"`{structure.name(at, 'tree')}` are one array, and so one parameter, "
                        "depends on an earlier branch or loop",
                        "tie them on every path, or give one of them a `.copy()`",
                    )
            whole[leaf.cell] = at
    return found


def once(ties: Ties, make: Callable[[int], _T]) -> list[_T]:
    """`make(position)` for the first place of each array, and that result again for the others."""
    made: list[_T] = []
    for at, first in enumerate(ties):
        made.append(make(at) if first == at else made[first])
    return made


def retied(ties: Ties, leaves: Sequence[_T]) -> list[_T]:
    return [leaves[first] for first in ties]


def mapped(function: Callable[[Any], _T], leaves: Sequence[Any]) -> list[_T]:
    return once(among(leaves), lambda at: function(leaves[at]))


def _equal(one: Value, other: Value) -> Value:
    """Whether all elements are equal, or NaN in both."""
    nans = [build.apply("not_equal", value, value) for value in (one, other)]
    same = build.apply(
        "bitwise_or", build.apply("equal", one, other), build.apply("bitwise_and", *nans)
    )
    return build.reduce("minimum", same) if same.ndim else same


def _pairs(one: Any, other: Any) -> list[tuple[Any, Any]] | None:
    """The leaves of two trees that are not plainly the same, or None if their structures differ."""
    (left, structure), (right, other_structure) = trees.flatten(one), trees.flatten(other)
    if structure != other_structure:
        return None
    return [
        (a, b)
        for a, b in zip(left, right, strict=True)
        if not identical(a, b) and (identity(a) is None or identity(a) != identity(b))
    ]


def are_same(one: Any, other: Any) -> bool:
    """Whether two trees hold the same arrays and equal numbers.

    Numbers that only a run knows are taken to be equal, and a run in which they differ is refused.
    """
    pairs = _pairs(one, other)
    if pairs is None or not all(
        isinstance(a, TracedScalar) and isinstance(b, TracedScalar) and a.dtype == b.dtype
        for a, b in pairs
    ):
        return False
    for a, b in pairs:
        refuse_if(
            build.apply("invert", _equal(a.value, b.value)),
            "an array that a tree holds twice is paired with two different numbers",
            "give both places the same number, or one of them a `.copy()` of the array",
        )
    return True


def require_equal(one: Any, other: Any, names: Sequence[str]) -> None:
    """Raise ValueError unless the two things that are given for one tied array are equal."""
    message = (
        f"`{names[0]}` and `{names[1]}` differ, but belong to one tied array: "
        "make them equal, or untie it with `.copy()`"
    )
    pairs = _pairs(one, other)
    if pairs is None:
        raise ValueError(message)
    for a, b in pairs:
        if isinstance(a, Traced) or isinstance(b, Traced):
            if not (trees.number_kind(a) and trees.number_kind(b)):
                raise ValueError(message)
            dtype = np.result_type(traced(a).dtype, traced(b).dtype)
            first = value_of(a, dtype)
            second = fit(value_of(b, dtype), first.shape, message)
            build.check(_equal(first, second), ValueError, message)
        elif not np.array_equal(a, b, equal_nan=trees.number_kind(a) in ("f", "c")):
            raise ValueError(message)
