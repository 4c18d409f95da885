"""Grids of ranks, and how an array's axes are spread over them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, TypeAlias

Axes: TypeAlias = tuple[str, ...]  # Names of a mesh's axes, the slowest first.


class Grid:
    """Ranks in row-major order along named axes. They are threads, or the members of `comm`."""

    __slots__ = ("_axes", "_comm")

    def __init__(self, axes: Mapping[str, int], comm: Any = None) -> None:
        if not isinstance(axes, Mapping) or not axes or {*map(type, axes)} != {str}:
            raise TypeError(f"a mesh needs names and sizes, such as {{'data': 2}}, not {axes!r}")
        self._axes = {name: operator.index(size) for name, size in axes.items()}
        self._comm = comm
        for name, size in self._axes.items():
            if size < 1:
                raise ValueError(f"the mesh axis {name!r} has size {size}: it needs at least 1")

    @property
    def shape(self) -> Mapping[str, int]:
        return MappingProxyType(self._axes)

    @property
    def axis_names(self) -> Axes:
        return tuple(self._axes)

    @property
    def size(self) -> int:
        return math.prod(self._axes.values())

    @property
    def comm(self) -> Any:
        return self._comm

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Grid):
            return NotImplemented
        return [*self._axes.items()] == [*other._axes.items()] and self._comm == other._comm

    def __hash__(self) -> int:
        return hash(tuple(self._axes.items()))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Mesh({self._axes}{'' if self._comm is None else ', comm=...'})"


def count(mesh: Grid, axes: Axes) -> int:
    """How many ranks lie along these axes."""
    return math.prod(mesh.shape[name] for name in axes)


def _stride(mesh: Grid, name: str) -> int:
    names = mesh.axis_names
    return count(mesh, names[names.index(name) + 1 :])


def position(mesh: Grid, rank: int, axes: Axes) -> int:
    """Where a rank lies along these axes, taken as one."""
    found = 0
    for name in axes:
        found = found * mesh.shape[name] + rank // _stride(mesh, name) % mesh.shape[name]
    return found


def moved(mesh: Grid, rank: int, axes: Axes, to: int) -> int:
    """The rank that has this position along `axes`, and is like `rank` along the others."""
    for name in reversed(axes):
        to, coordinate = divmod(to, mesh.shape[name])
        rank += (coordinate - position(mesh, rank, (name,))) * _stride(mesh, name)
    return rank


def group(mesh: Grid, rank: int, axes: Axes) -> list[int]:
    """The ranks that differ from `rank` only along these axes, in order of position."""
    return [moved(mesh, rank, axes, to) for to in range(count(mesh, axes))]


def others(mesh: Grid, used: Sequence[Axes]) -> Axes:
    """The mesh's axes that none of these mention."""
    return tuple(name for name in mesh.axis_names if not any(name in axes for axes in used))


class P:
    """For each axis of an array: the mesh axis that splits it, a tuple of those, or None.

    Axes that are left out at the end are not split, so `P()` is a copy on every rank.
    """

    __module__ = "numfuse"
    __slots__ = ("_entries",)

    def __init__(self, *entries: str | Sequence[str] | None) -> None:
        for entry in entries:
            names = entry if isinstance(entry, tuple | list) else [] if entry is None else [entry]
            if not all(isinstance(name, str) for name in names):
                raise TypeError(f"P takes names of mesh axes, tuples of them and None: {entry!r}")
        self._entries = tuple(
            entry if entry is None or isinstance(entry, str) else tuple(entry) for entry in entries
        )

    def __iter__(self) -> Iterator[str | Axes | None]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, axis: int) -> str | Axes | None:
        return self._entries[axis]

    def _key(self) -> tuple[Axes, ...]:
        found = list(spread(self, len(self)))
        while found and not found[-1]:
            found.pop()
        return tuple(found)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, P) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self._entries))})"


def spread(spec: P, ndim: int) -> tuple[Axes, ...]:
    """The mesh axes that split each of an array's axes."""
    given = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    return (*given, *[()] * (ndim - len(given)))[:ndim]


def spec_of(axes: Sequence[Axes]) -> P:
    return P(*(names[0] if len(names) == 1 else names or None for names in axes))


def misfit(spec: P, mesh: Grid, ndim: int, name: str) -> str | None:
    """Why this spec cannot apply to the array called `name`, if it cannot."""
    seen: dict[str, int] = {}
    for axis, names in enumerate(spread(spec, len(spec))):
        for each in names:
            splits = f"{spec} splits axis {axis} of {name} over {each!r}"
            if axis >= ndim:
                return f"{splits}, but it has {ndim} {'axis' if ndim == 1 else 'axes'}"
            if each not in mesh.shape:
                return f"{splits}, but the mesh has only {', '.join(map(repr, mesh.shape))}"
            if each in seen:
                return f"{splits}, which already splits axis {seen[each]}"
            seen[each] = axis
    if len(spec) > ndim:
        return f"{spec} has an entry for axis {ndim} of {name}, which has no such axis"
    return None
