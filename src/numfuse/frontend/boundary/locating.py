"""Gives the caller the array at a run-time address in place of a copy: see `addresses.py`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from numfuse.frontend.boundary import memory
from numfuse.frontend.trace import current
from numfuse.frontend.values.addresses import ITSELF, NOWHERE
from numfuse.frontend.values.reconstruction import Rebuild, Run
from numfuse.frontend.values.storage import Cell
from numfuse.frontend.values.tracers import TracedArray
from numfuse.ir.types import Array, DType

Integers = Callable[[Run], list[int]]


@dataclass
class _Found:
    """What one run has located so far."""

    memories: dict[int, Array]
    copies: dict[tuple[Any, ...], Array] = field(default_factory=dict)
    views: dict[tuple[Any, ...], Array] = field(default_factory=dict)

    def first(self, place: Sequence[int], view: Array) -> Array:
        """One object for each view that NumPy would have made, by its memory, serial and offset."""
        return self.views.setdefault((*place, view.shape, view.strides), view)


@dataclass(eq=False)
class Locator:
    """`memories` are those that the caller gets or has in any case, each with its number.

    `wholes` make the arrays that may turn out to be a whole memory, which others are views of.
    """

    memories: list[tuple[Integers, Rebuild]] = field(default_factory=list)
    wholes: list[Rebuild] = field(default_factory=list)

    def _found(self, run: Run) -> _Found:
        if (key := -id(self)) not in run.built:
            run.built[key] = _Found({number(run)[0]: make(run) for number, make in self.memories})
            for whole in self.wholes:
                whole(run)
        found: _Found = run.built[key]
        return found

    def locate(
        self,
        run: Run,
        address: Sequence[int],
        shape: Sequence[int],
        dtype: DType,
        copy: Callable[[], Array],
    ) -> Array:
        """`copy` makes an array of the same contents, for a memory that the caller cannot reach."""
        number, serial, is_writeable, offset, *strides = address
        is_itself = serial == ITSELF
        if number == NOWHERE:
            return copy()
        found, form = self._found(run), (tuple(shape), tuple(strides))
        if (base := found.memories.get(number)) is not None:
            if is_itself and base.shape == form[0] and (base.strides == form[1] or base.ndim < 2):
                return base
            view = memory.view_at(base, offset, shape, strides, dtype, bool(is_writeable))
            return view if is_itself else found.first((number, serial, offset), view)
        if (key := (number, offset, dtype, *form)) not in found.copies:
            made = found.copies[key] = copy()
            if is_itself and made.strides == form[1]:
                found.memories[number] = made
        return found.copies[key]

    def numbered(self, place: Integers, view: Rebuild) -> Rebuild:
        """For a view that is no copy, but which a copy may stand for."""
        return lambda run: self._found(run).first(place(run), view(run))

    def finder(self, address: Integers, shape: Integers, dtype: DType, copy: Rebuild) -> Rebuild:
        return lambda run: self.locate(run, address(run), shape(run), dtype, lambda: copy(run))


def needs_addresses(
    arrays: Sequence[TracedArray], shown: Collection[Cell], shows_listed: bool
) -> bool:
    """Whether a caller with these arrays and cells could tell that one is a copy."""
    for array in arrays:
        # An exact link finds a whole array without an address, but not the strides for a part.
        is_whole = array.is_whole(array.order) and array.writeable
        links = (link for link in array.cell.links if link.is_join and link.other in shown)
        if not all(link.exact and is_whole for link in links):
            return True
    is_shared = current().lists_share_arrays
    shows_held = any(cell.objection and cell.birth >= 0 for cell in shown)  # Put in or taken out.
    return (shows_listed and (is_shared or shows_held)) or (shows_held and is_shared)
