"""Automatic dynamic shapes: what has changed between calls is a run-time value at the next compile.

    f(edges[11], counts[10, 4])     compiled for these sizes
    f(edges[31], counts[30, 4])     compiled for edges[n + 1] and counts[n, 4]
    f(edges[71], counts[70, 4])     no compile
    f(edges[71], counts[70, 9])     compiled for edges[n + 1] and counts[n, m]

Extents that are nearly equal, and have moved by the same amount, share a symbol. Each compile
accepts all that the one before did, so there are only a few.

Widening must lose nothing. If the wider capture is refused or calls Python more often, the function
is compiled for the call's own sizes instead. For later refusals, see `boundary.preconditions`.
"""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from numfuse.dispatch.hot_shapes import HotShapes
from numfuse.frontend.boundary.extents import (
    LARGEST,
    NUMBER,
    Label,
    Place,
    Widening,
    extents_of,
)
from numfuse.frontend.boundary.signature import FlatInputs, bits
from numfuse.frontend.boundary.sources import Plane
from numfuse.frontend.program import Program
from numfuse.ir.types import GraphError
from numfuse.passes.runner import is_verifying

_CEILING = 2**31  # So that a product of two sizes needs no check for overflow.
_FLOOR = 2  # Sizes that are known to be neither 0 nor 1 need no code for broadcasting.
_MOST_OFFSET = 2  # As for the edges of bins, or a ghost cell at each end.
_log = logging.getLogger(__name__)


class _Moved(NamedTuple):
    place: Place
    was: int | Label
    value: int

    @property
    def motion(self) -> Hashable:
        """Equal for those that have kept their distance."""
        was = self.was
        symbol, origin = (was.symbol, was.offset) if isinstance(was, Label) else (None, was)
        return symbol, self.value - origin

    @property
    def low(self) -> int:
        return min(self.value, self.was.low if isinstance(self.was, Label) else self.was)


class _Reach(enum.Flag):
    """What may be widened."""

    ARRAYS = enum.auto()
    NUMBERS = enum.auto()
    BOTH = ARRAYS | NUMBERS


class Widener:
    """Remembers how far each of a function's keys can be widened."""

    def __init__(self) -> None:
        self._failed: dict[Hashable, set[_Reach]] = {}
        self._hot_shapes: dict[int, HotShapes] = {}  # By the id of the program that each holds.

    def capture(
        self,
        key: Hashable,
        flat: FlatInputs,
        earlier: Sequence[Program],
        capture: Callable[[], Program],
        widens_arrays: bool,
    ) -> Program:
        """The widest program that loses nothing. `capture` heeds `flat.widening`."""
        start, failed = len(flat.items), set(self._failed.get(key, ()))
        reaches = [_Reach.BOTH, _Reach.ARRAYS] if widens_arrays else []
        for reach in (*reaches, _Reach.NUMBERS):
            if not (found := _widest(earlier, flat, reach)):
                continue
            before, widening = found
            if (used := _reach_of(widening)) in failed:
                continue
            program = _attempt(capture, flat, widening)
            if program and not _loses(program, before):
                break
            flat.truncate(start)
            failed.add(used)
        else:
            program = capture()  # If this fails too, the fault is the call's and nothing is learnt.
        self._failed[key] = failed
        return program

    def narrow(self, key: Hashable) -> None:
        """A widened program for this key has failed to compile."""
        self._failed[key] = {_Reach.BOTH, *_Reach}

    def hot_shapes(self, program: Program) -> HotShapes:
        found = self._hot_shapes.get(id(program))
        return found or self._hot_shapes.setdefault(id(program), HotShapes(program))


def _reach_of(widening: Widening) -> _Reach:
    if widening.arrays and widening.numbers:
        return _Reach.BOTH
    return _Reach.ARRAYS if widening.arrays else _Reach.NUMBERS


def _attempt(capture: Callable[[], Program], flat: FlatInputs, found: Widening) -> Program | None:
    flat.widening = found
    try:
        return capture()
    except Exception as error:
        if isinstance(error, GraphError) and is_verifying():
            raise
        _log.debug("it cannot be widened: %r", getattr(error, "refusal", error))
        return None
    finally:
        flat.widening = None


def _widest(
    earlier: Sequence[Program], flat: FlatInputs, reach: _Reach
) -> tuple[Program, Widening] | None:
    """The widest program from whose calls this one differs only in numbers and extents, and how."""
    start = len(flat.items)
    for program in sorted(earlier, key=lambda program: -program.guards.extents.width):
        found = _widening(program, flat.items, reach) if program.guards.follow(flat) else None
        flat.truncate(start)
        if found:
            return program, found
    return None


def _widening(earlier: Program, items: Sequence[Any], reach: _Reach) -> Widening | None:
    found = Widening()
    numbers = _moved_numbers(earlier, items) if _Reach.NUMBERS in reach else {}
    labels: dict[Place, Label] = {}
    if _Reach.ARRAYS in reach:  # Otherwise an int gets no label, and is like any argument.
        sizes = [
            _Moved((at, NUMBER), was, items[at]) for at, was in numbers.items() if was is not None
        ]
        for moved in _moved_extents(earlier, items):
            if moved.place[1] < len(items[moved.place[0]].shape):
                sizes.append(moved)
            elif label := _stride_label(moved, items, f"#stride{len(labels)}"):
                labels[moved.place] = label
        labels |= _size_labels([one for one in sizes if one.low >= 0 and one.value <= _CEILING])
    for at in numbers:
        found.numbers[earlier.names[at], bits(items[at])] = labels.pop((at, NUMBER), None)
    for (at, index), label in labels.items():
        found.arrays.setdefault(id(items[at]), {})[index] = label
        found.held.append(items[at])
    return found if found.arrays or found.numbers else None


def _moved_numbers(earlier: Program, items: Sequence[Any]) -> dict[int, int | Label | None]:
    """By position, what each was if it is an int."""
    found: dict[int, int | Label | None] = {
        at: label if label and items[at] >= label.low else None  # The next may well be negative.
        for at, label in earlier.guards.extents.numbers.items()
    }
    for at, known, _ in earlier.guards.specialised:
        if bits(items[at]) != known:
            found[at] = known if isinstance(known, int) else None
    return found


def _moved_extents(earlier: Program, items: Sequence[Any]) -> Iterator[_Moved]:
    known = earlier.guards.extents.arrays
    wholes = {source.parent for source, _ in earlier.guards.reads if type(source) is Plane}
    for at in (*earlier.arrays, *sorted(wholes.intersection(known))):
        extents = items[at].shape if at in wholes else extents_of(items[at])
        for index, (was, value) in enumerate(zip(known[at], extents, strict=False)):
            if was.is_automatic if isinstance(was, Label) else was != value:
                yield _Moved((at, index), was, value)


def _stride_label(moved: _Moved, items: Sequence[Any], symbol: str) -> Label | None:
    """A stride keeps its sign, and is a whole number of elements."""
    itemsize = items[moved.place[0]].itemsize
    if not moved.value or moved.value % itemsize:
        return None
    low, high = (itemsize, LARGEST) if moved.value > 0 else (-LARGEST, -itemsize)
    return Label(symbol, 0, low, high, True)


def _size_labels(sizes: Sequence[_Moved]) -> dict[Place, Label]:
    groups: list[list[_Moved]] = []
    latest: dict[Hashable, list[_Moved]] = {}
    for moved in sorted(sizes, key=lambda moved: moved.value):
        group = latest.get(moved.motion)
        if not group or moved.value - group[0].value > _MOST_OFFSET:
            groups.append(group := [])
            latest[moved.motion] = group
        group.append(moved)
    # Once one symbol has gone under the floor, the others are not given a compile each to follow.
    has_sunk = any(isinstance(one.was, Label) and one.value < one.was.low for one in sizes)
    labels = {}
    for number, group in enumerate(groups):
        offsets = {one.place: one.value - group[0].value for one in group}
        is_low = has_sunk or any(one.low - offsets[one.place] < _FLOOR for one in group)
        for place, offset in offsets.items():
            low = offset if is_low else offset + _FLOOR
            labels[place] = Label(f"#{number}", offset, low, _CEILING + offset, True)
    return labels


def _constant_texts(program: Program) -> set[Hashable]:
    return {known for _, known, _ in program.guards.specialised if type(known) is str}


def _loses(wider: Program, before: Program) -> bool:
    """Whether it calls Python more, or has run-time sizes for a device or a mesh."""
    now, then = ({call[:2] for call in one.host_calls} for one in (wider, before))
    has_symbols = any(label.is_automatic for _, label in wider.guards.extents.labels)
    is_other_code = not _constant_texts(wider) <= _constant_texts(before)
    return bool(now - then and not is_other_code) or (
        has_symbols and bool(wider.mesh or wider.resident is not None)
    )
