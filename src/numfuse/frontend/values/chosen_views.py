"""The abstract value of a view on one array, at a place that depends on the path.

Its place crosses a join as phis. So does its *serial*: see `addresses.serial_of`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from numfuse.frontend.values.addresses import serial_of
from numfuse.frontend.values.convert import equal
from numfuse.frontend.values.storage import Windowed
from numfuse.frontend.values.tracers import NOTHING, TracedArray
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.views import Window


def _window(view: TracedArray) -> Window | None:
    match view.steps:
        case [Windowed(window)]:
            return window
    return None


def form_of(item: Any) -> Hashable | None:
    """Equal for views that differ only in their start and their sizes, if it is such a view."""
    if not isinstance(item, TracedArray) or not (window := _window(item)):
        return None
    moves = tuple(map(window.steps, range(item.ndim)))
    # On a path that has no such view it starts at 0, which is in bounds only if it runs forward.
    if not all(isinstance(step, int) and step >= 0 for move in moves for step in move):
        return None
    return item.cell, moves, item.byte_strides, item.writeable


def _place(view: TracedArray) -> tuple[Dim, ...]:
    window = _window(view)
    assert window
    return view.offset, *view.dims, *window.start


@dataclass(frozen=True)
class Part:
    form: Hashable
    place: tuple[Dim | None, ...]  # The offset, the shape and the start. None for a phi.
    example: TracedArray = field(compare=False)

    @staticmethod
    def of(view: TracedArray, if_lasting: Callable[[Dim], Dim | None]) -> Part:
        return Part(form_of(view), tuple(map(if_lasting, _place(view))), view)

    def covering(self, view: TracedArray) -> Part:
        pairs = zip(self.place, _place(view), strict=True)
        return replace(self, place=tuple(a if a == b else None for a, b in pairs))

    def phi_operands(self, view: Any) -> list[Value]:
        place = (0,) * len(self.place) if view is NOTHING else _place(view)
        pairs = zip(place, self.place, strict=True)
        varying = [own for own, fixed in pairs if fixed is None]
        return list(map(build.dim_value, [*varying, 0 if view is NOTHING else serial_of(view)]))

    def filled(self, phis: Iterator[Value]) -> TracedArray:
        place, like, window = [], self.example, _window(self.example)
        assert window
        for at, fixed in enumerate(self.place):
            if fixed is None and (value := next(phis)).expression is None and at:
                value.low = 0
            place.append(value.dim if fixed is None else fixed)
        offset, shape, start = place[0], tuple(place[1 : 1 + like.ndim]), place[1 + like.ndim :]
        index = [
            first + sum(window.steps(axis)[at] * dims.axis(axis) for axis in range(like.ndim))
            for at, first in enumerate(start)
        ]
        steps = [Windowed(Window.of(shape, index))]
        view = TracedArray(
            like.cell, steps, shape, like.byte_strides, offset=offset, writeable=like.writeable
        )
        view.serial = next(phis).dim
        return view


def is_same(one: TracedArray, other: TracedArray) -> Value | None:
    """Whether NumPy has one object for both, or None unless a join may have made them so."""
    if not (one.is_chosen or other.is_chosen) or form_of(one) != form_of(other):
        return None
    return equal(serial_of(one), serial_of(other))
