"""Recognises the windows that are a slice along each axis, once their own axes are rearranged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.views import Window


@dataclass(frozen=True)
class Span:
    """A slice of one axis of the base, which the view's `axes` count through, slowest first."""

    start: Dim
    size: Dim
    step: int
    axes: tuple[int, ...]
    backwards: bool = False

    def is_whole(self, size: Dim) -> bool:
        return (self.start, self.size, self.step) == (0, size, 1)

    def avoids(self, other: Span) -> bool:
        gap = other.start - self.start
        if self.step == other.step and isinstance(gap, int) and gap % self.step:
            return True
        return self._precedes(other) or other._precedes(self)

    def _precedes(self, other: Span) -> bool:
        return dims.nonnegative(other.start - self.start - self.step * (self.size - 1) - 1)


Box = tuple[Span, ...]


def box_of(window: Window) -> Box | None:
    """The elements that a window reads, if it reads each once apart from its broadcasts."""
    steps: list[dict[int, Dim]] = [{} for _ in window.index]
    repeated = window.repeated_axes
    for axis in range(len(window.shape)):
        if axis not in repeated:
            moved = [(at, step) for at, step in enumerate(window.steps(axis)) if step != 0]
            if len(moved) > 1:
                return None
            steps[moved[0][0]][axis] = moved[0][1]
    spans = [
        _span(start, own, window.shape) for start, own in zip(window.start, steps, strict=True)
    ]
    return tuple(filter(None, spans)) if all(spans) else None


def _span(start: Dim, steps: dict[int, Dim], shape: Shape) -> Span | None:
    if not steps:
        return Span(start, 1, 1, ())
    unit = min((step for step in steps.values() if isinstance(step, int)), key=abs, default=0)
    axes: list[int] = []
    size: Dim = 1
    while len(axes) < len(steps):
        fitting = [at for at, step in steps.items() if step == unit * size and at not in axes]
        if not fitting:
            return None
        axes.insert(0, fitting[0])
        size = size * shape[fitting[0]]
    first = start if unit > 0 else start + unit * (size - 1)
    return Span(first, size, abs(unit), tuple(axes), unit < 0)


def covers(window: Window, shape: Shape) -> bool:
    """Whether a window is a rearrangement or broadcast of all of a base with this shape."""
    box = box_of(window)
    return box is not None and all(map(Span.is_whole, box, shape))


def arrange(value: Value, box: Box) -> Value:
    """The contents of a window with no broadcasts, laid out as they are in the base."""
    value = build.transpose(value, [axis for span in box for axis in span.axes])
    value = build.reshape(value, tuple(span.size for span in box))
    for axis, span in enumerate(box):
        if span.backwards:
            value = build.flip(value, axis)
    return value


def tiling(boxes: Sequence[Box], shape: Shape) -> tuple[int, list[int]] | None:
    """The axis along which the boxes join up to the whole base, and their order."""
    partial = {at for box in boxes for at, span in enumerate(box) if not span.is_whole(shape[at])}
    if len(partial) != 1:
        return None
    (axis,) = partial
    starts = {box[axis].start: at for at, box in enumerate(boxes) if box[axis].step == 1}
    order: list[int] = []
    end: Dim = 0
    while end in starts:
        order.append(starts.pop(end))
        end = end + boxes[order[-1]][axis].size
    return (axis, order) if end == shape[axis] and len(order) == len(boxes) else None
