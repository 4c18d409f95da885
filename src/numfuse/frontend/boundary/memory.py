"""The real memory of arguments: which of them overlap, and views at given byte offsets."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from numfuse.frontend.boundary.fetchers import Fetch
from numfuse.ir.changes import store_changes
from numfuse.ir.types import Array, DType

_MOST_WORK = 10_000  # For NumPy's exact overlap test, which is exponential at worst.


@dataclass(frozen=True, order=True)
class Group:
    """Arrays that share memory."""

    members: tuple[tuple[int, int], ...]  # Each one's position, and its first element's offset.
    nbytes: int

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self.members)


@dataclass(frozen=True, eq=False)
class Stretch:
    """A group for the next attempt at capture, which may meet its arrays at other positions."""

    offsets: dict[int, int]  # By an array's id.
    nbytes: int
    spacing: int  # Every element starts at a multiple of this, as those of one column do.

    @staticmethod
    def of(group: Group, items: Sequence[Any]) -> Stretch:
        offsets = {id(items[at]): offset for at, offset in group}
        axes = (zip(items[at].shape, items[at].strides, strict=True) for at, _ in group)
        strides = (stride for own in axes for size, stride in own if size > 1)
        return Stretch(offsets, group.nbytes, math.gcd(*offsets.values(), *strides))


class Copy(NamedTuple):
    """A written argument that compiled code gets as a copy, because of its layout."""

    parameter: int
    stored: Fetch  # Gives the real memory.
    is_partial: bool  # Whether some of its elements may not be written.


def originals(copies: Sequence[Copy], arguments: Sequence[Array]) -> dict[Fetch, Array]:
    """What the partly written copies hold before the run, by which its stores are told apart."""
    return {stored: arguments[at].copy() for at, stored, is_partial in copies if is_partial}


def copy_back(
    copies: Sequence[Copy],
    items: Sequence[Any],
    before: Mapping[Fetch, Array],
    arguments: Sequence[Array],
) -> None:
    """Give the real arrays what a run has written to their copies."""
    for at, stored, is_partial in copies:
        if is_partial:
            store_changes(stored(items), before[stored], arguments[at])
        else:
            np.copyto(stored(items), arguments[at])


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def with_views(saved: Sequence[Array], views: Sequence[Array]) -> Sequence[Array]:
    """A frame state, in which native code has given only the address of each of these views."""
    if not views:
        return saved
    real = {(_address(view), view.shape): view for view in views}
    return [real.get((_address(array), array.shape), array) for array in saved]


def laid_out_like(array: Array, contents: Array) -> Array:
    """A copy of `contents` with the array's strides. The memory between elements is not touched."""
    if array.flags.c_contiguous:
        return contents.copy()
    low, high = byte_bounds(array)
    room = np.empty(high - low, np.uint8)
    made = np.ndarray(array.shape, array.dtype, room, _address(array) - low, array.strides)
    made[...] = contents
    return made


def _shares(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps(items: Sequence[Any], arrays: Sequence[int], written: Collection[int]) -> list[Group]:
    """The groups, among the arrays at these positions, in which a write is seen by another."""
    if not written or all(getattr(items[at], "base", None) is None for at in arrays):
        return []
    real = [at for at in arrays if isinstance(items[at], np.ndarray) and items[at].size]
    runs: list[tuple[int, list[int]]] = []  # The lowest address, and who lies in one stretch.
    reach = 0
    for (low, high), position in sorted((byte_bounds(items[at]), at) for at in real):
        if low >= reach:
            runs.append((low, []))
        runs[-1][1].append(position)
        reach = max(reach, high)
    return sorted(
        Group(
            tuple((at, _address(items[at]) - low) for at in sorted(members)),
            max(byte_bounds(items[at])[1] for at in members) - low,
        )
        for low, members in runs
        if any(
            a != b and _shares(items[a], items[b]) for a in members if a in written for b in members
        )
    )


@dataclass
class _Memory:
    __array_interface__: dict[str, Any]
    owner: object


def view_at(
    base: Array,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: DType,
    writeable: bool,
) -> Array:
    """A view that starts `offset` bytes from the first element of `base`, and keeps it alive."""
    if type(base) is np.ndarray and not base.flags.forc and type(owner := base.base) is np.ndarray:
        base, offset = owner, offset + _address(base) - _address(owner)  # As NumPy's `.base` is.
    if type(base) is np.ndarray and base.flags.forc and base.flags.writeable >= writeable:
        with contextlib.suppress(TypeError, ValueError):  # It may reach beyond `base`.
            inside = np.ndarray(shape, dtype, base, 0 if 0 in shape else offset, strides)
            inside.flags.writeable = writeable
            return inside
    data = (_address(base) + (0 if 0 in shape else offset), not writeable)
    interface = {"shape": tuple(shape), "strides": tuple(strides), "typestr": dtype.str}
    view = np.asarray(_Memory({**interface, "data": data, "version": 3}, base))
    return view if view.dtype == dtype else view.view(dtype)  # No `typestr` spells bfloat16.


def span(items: Sequence[Any], group: Group, spacing: int) -> Array:
    """The stretch of memory that a group lies in, as one array with this stride."""
    position, offset = group.members[0]
    first = items[position]
    length = (group.nbytes - first.itemsize) // spacing + 1
    return view_at(first, -offset, [length], [spacing], first.dtype, True)
