"""Windows, reshapes and joins. A window is a slice where it can be, and otherwise is indexed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node
from numfuse.ir.types import replaced
from numfuse.ops.views import Concatenate, Reshape, Update, View, Window
from numfuse.stablehlo.exporting import arrays
from numfuse.stablehlo.exporting.arrays import iota, reshape, resize
from numfuse.stablehlo.exporting.builder import Tensor, broadcast, clip, full, scalar, where
from numfuse.stablehlo.exporting.elementwise import function
from numfuse.stablehlo.exporting.lowering import Exporter, lowers

_MOST_SLICES = 16  # A sliding window with no more positions is a stack of slices.


@dataclass(frozen=True)
class _Entry:
    """How a window moves along one axis of its base: by these steps for these axes of its own."""

    start: Dim
    axes: tuple[int, ...]
    steps: tuple[Dim, ...]
    lengths: Shape  # The axes' capacities.
    size: Dim  # The true number of positions.
    is_padded: bool
    is_ragged: bool  # Whether there is padding between its positions, and not only after them.

    @property
    def length(self) -> Dim:
        return dims.product(self.lengths)

    @property
    def step(self) -> int | None:
        """The constant distance between its positions in C order, if there is one."""
        last = self.steps[-1] if self.steps else 1
        pairs = zip(self.steps, self.steps[1:], self.lengths[1:], strict=False)
        is_even = all(outer == inner * length for outer, inner, length in pairs)
        return last if is_even and not self.is_ragged and isinstance(last, int) else None

    def positions(self, shape: Shape, axes: Sequence[int]) -> Tensor:
        total = broadcast(scalar(self.start), shape)
        for axis, step in zip(axes, self.steps, strict=True):
            total = total + (iota(shape, axis) if step == 1 else iota(shape, axis) * step)
        return total


def _entries(lowering: Exporter, window: Window) -> list[_Entry]:
    steps = {axis: window.steps(axis) for axis, size in enumerate(window.shape) if size != 1}
    entries = []
    for at, start in enumerate(window.start):
        moves = {axis: own[at] for axis, own in steps.items() if own[at] != 0}
        distances: Any = moves
        if all(isinstance(step, int) for step in moves.values()):
            moves = dict(sorted(distances.items(), key=lambda move: -abs(move[1])))
        sizes = [window.shape[axis] for axis in moves]
        own = tuple(moves), tuple(moves.values()), tuple(map(lowering.capacity, sizes))
        padded = list(map(lowering.is_padded, sizes))
        entries.append(_Entry(start, *own, dims.product(sizes), any(padded), any(padded[1:])))
    return entries


def _fits(entry: _Entry, whole: Dim) -> bool:
    """Whether the entry is a slice of an axis this long, padding included."""
    if entry.step is None:
        return False
    room = whole - 1 - (entry.length - 1) * abs(entry.step)
    if entry.is_padded:
        return (
            entry.step > 0 and isinstance(entry.start, int) and dims.nonnegative(room - entry.start)
        )
    return not isinstance(room, int) or room >= 0  # It may be negative after a failed check.


def _read(x: Tensor, entries: Sequence[_Entry]) -> Tensor:
    """A tensor with the entries' axes, in their order."""
    sliced = {at: entry for at, entry in enumerate(entries) if _fits(entry, x.shape[at])}
    starts: list[Dim] = [0] * x.ndim
    shape, steps = list(x.shape), [1] * x.ndim
    for at, entry in sliced.items():
        step = entry.step or 1
        starts[at] = entry.start + min(step, 0) * (entry.length - 1)
        shape[at], steps[at] = entry.length, abs(step)
    x = arrays.sliced(x, starts, shape, steps)
    x = arrays.reverse(x, [at for at, entry in sliced.items() if (entry.step or 1) < 0])
    for at, entry in reversed(list(enumerate(entries))):
        if at not in sliced:
            x = _indexed(x, at, entry)
    return reshape(x, [length for entry in entries for length in entry.lengths])


def _indexed(x: Tensor, at: int, entry: _Entry) -> Tensor:
    if len(entry.axes) == 2 and not entry.is_padded:
        short = int(dims.nonnegative(entry.lengths[0] - entry.lengths[1]))
        count, step, length = entry.lengths[short], entry.steps[1 - short], entry.lengths[1 - short]
        fits = dims.nonnegative(x.shape[at] - 1 - (length - 1) * step)
        if isinstance(step, int) and step > 0 and fits:
            if isinstance(count, int) and count <= _MOST_SLICES:
                shape, steps = replaced(x.shape, at, length), replaced([1] * x.ndim, at, step)
                lifted, parts = replaced(x.shape, at, *replaced(entry.lengths, short, 1)), []
                for position in range(count):
                    starts = replaced([0] * x.ndim, at, entry.start + position * entry.steps[short])
                    parts.append(reshape(arrays.sliced(x, starts, shape, steps), lifted))
                return arrays.concatenate(parts, at + short)
    return arrays.gather(x, [entry.positions(entry.lengths, range(len(entry.axes)))], at)


@lowers(View)
def _view(lowering: Exporter, op: View, node: Node) -> Tensor:
    x, type = lowering.tensors[node.operands[0]], lowering.type(node.result)
    window = op.window
    if 0 in type.shape or 0 in x.shape:
        return full(type)
    if window.index == Window.whole(window.shape).index and x.ndim == type.ndim:
        return x  # It is cut where it is used. So a list that loses its end stays in place.
    entries = _entries(lowering, window)
    axes = [axis for entry in entries for axis in entry.axes]
    if len(set(axes)) < len(axes):
        return arrays.gather(x, [entry.positions(type.shape, entry.axes) for entry in entries])
    x = arrays.transpose(_read(x, entries), sorted(range(len(axes)), key=axes.__getitem__))
    return broadcast(x, type.shape, sorted(axes))


def _write(lowering: Exporter, x: Tensor, window: Window, new: Tensor, combine: str) -> Tensor:
    if 0 in new.shape or 0 in x.shape:
        return x
    entries, add = _entries(lowering, window), functools.partial(function, lowering.target, combine)
    axes = [axis for entry in entries for axis in entry.axes]
    unused = [axis for axis, size in enumerate(window.shape) if axis not in axes]
    if unused and any(window.shape[axis] != 1 for axis in unused) and combine == "add":
        mask = lowering.within(new, window.shape, unused)
        new = arrays.reduce(where(mask, new, 0) if mask else new, unused, add, 0)
        shape = tuple(1 if axis in unused else size for axis, size in enumerate(window.shape))
        window, new = Window(shape, window.index), reshape(new, list(map(lowering.capacity, shape)))
    is_box = len(set(axes)) == len(axes) and all(window.shape[axis] == 1 for axis in unused)
    if is_box and all(entry.step for entry in entries):
        new = reshape(arrays.transpose(new, [*unused, *axes]), [entry.length for entry in entries])
        return _write_box(x, entries, new, None if combine == "set" else add)
    indexes = [entry.positions(new.shape, entry.axes) for entry in entries]
    if not indexes:
        x, indexes = reshape(x, [1]), [broadcast(scalar(0), new.shape)]
    if mask := lowering.within(new, window.shape, range(new.ndim)):
        indexes[0] = where(mask, indexes[0], x.shape[0])
    x = arrays.scatter(x, indexes, new, None if combine == "set" else add)
    return x if entries else reshape(x, [])


def _write_box(
    x: Tensor, entries: Sequence[_Entry], new: Tensor, combine: arrays.Combine | None
) -> Tensor:
    """Replace a box that holds the window, keeping the elements of it that the window misses."""
    starts: list[Dim | Tensor] = []
    chosen: dict[int, Tensor] = {}
    for at, entry in enumerate(entries):
        step, whole = entry.step or 1, x.shape[at]
        if abs(step) == 1 and _fits(entry, whole):
            starts.append(entry.start + min(step, 0) * (entry.length - 1))
            new = arrays.reverse(new, [at] if step < 0 else [])
            if entry.is_padded:
                chosen[at] = iota([entry.length]) < entry.size
            continue
        extent = dims.minimum((entry.length - 1) * abs(step) + 1, whole)
        lowest = entry.start if step > 0 else entry.start - extent + 1
        starts.append(start := clip(scalar(lowest), 0, whole - extent))
        distance = iota([extent]) + (start - entry.start)
        source = distance / step
        chosen[at] = (distance % step).equals(0) & (source >= 0) & (source < entry.size)
        new = arrays.gather(new, [source], at)
    if chosen or combine:
        old = arrays.sliced(x, starts, new.shape)
        new = combine(old, new) if combine else new
        for at, mask in chosen.items():
            new = where(broadcast(mask, new.shape, [at]), new, old)
    return arrays.overwrite(x, new, starts)


@lowers(Update)
def _update(lowering: Exporter, op: Update, node: Node) -> Tensor:
    base, new = lowering.tensors[node.operands[0]], lowering.operand(node.operands[1])
    return _write(lowering, base, op.window, new, op.combine)


@lowers(Reshape)
def _reshape(lowering: Exporter, op: Reshape, node: Node) -> Tensor:
    (x,), type = lowering.operands(), lowering.type(node.result)
    old, new = node.operands[0].shape, node.result.shape
    if not any(map(lowering.is_padded, (*old[1:], *new[1:]))):  # Any padding is at the very end.
        if x.type.size != type.size:
            x = resize(reshape(x, [x.type.size]), [type.size])
        return reshape(x, type.shape)
    flat = broadcast(scalar(0), type.shape)
    for axis, size in enumerate(new):
        flat = flat * size + iota(type.shape, axis)
    return arrays.gather(x, arrays.unravel(flat, old)) if old else broadcast(x, type.shape)


@lowers(Concatenate)
def _concatenate(lowering: Exporter, op: Concatenate, node: Node) -> Tensor:
    axis, (first, *others) = op.axis, node.operands
    if not any(lowering.is_padded(value.shape[axis]) for value in node.operands[:-1]):
        return arrays.concatenate(lowering.operands(), axis)
    joined, windows = lowering.tensors[first], op.windows([part.shape for part in node.operands])
    joined = resize(joined, list(map(dims.maximum, joined.shape, lowering.type(node.result).shape)))
    for value, window in zip(others, windows[1:], strict=True):
        joined = _write(lowering, joined, window, lowering.operand(value), "set")
    return joined
