"""Operations that move elements by position: affine views, their updates, reshapes and joins."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Node, Value, primitive
from numfuse.ir.shapes import offset_of
from numfuse.ir.sizes import follow_inputs
from numfuse.ir.types import Array, ArrayType, replaced, require
from numfuse.ops.fusible import Cone, E, Elements, Fusible, Modification, Read


@dataclass(frozen=True)
class Window:
    """An affine index map: element `i` of the view is element `index(i)` of the base.

    `index` has an entry for each axis of the base, affine in `dims.axis(0)`, `dims.axis(1)`, ...
    That covers slices, flips, transposes, broadcasts, diagonals and sliding windows.
    """

    shape: Shape
    index: Shape

    @staticmethod
    def of(shape: Sequence[Dim], index: Sequence[Dim]) -> Window:
        """The canonical form, in which an axis of size 1 appears in no index."""
        if 1 in shape:
            kept = tuple(0 if size == 1 else dims.axis(at) for at, size in enumerate(shape))
            index = [dims.fill(entry, "i", kept) for entry in index]
        return Window(tuple(shape), tuple(index))

    @staticmethod
    def whole(shape: Shape) -> Window:
        return Window.of(shape, [dims.axis(at) for at in range(len(shape))])

    @staticmethod
    def box(shape: Shape, starts: Sequence[Dim], steps: Sequence[Dim] | None = None) -> Window:
        """A slice along each axis of the base."""
        pairs = enumerate(zip(starts, steps or [1] * len(shape), strict=True))
        return Window.of(shape, [start + step * dims.axis(axis) for axis, (start, step) in pairs])

    @staticmethod
    def transposing(shape: Shape, order: Sequence[int]) -> Window:
        """As `np.transpose` of a base of this shape. It stays at 0 along axes that are left out."""
        index = [dims.axis(order.index(at)) if at in order else 0 for at in range(len(shape))]
        return Window.of([shape[at] for at in order], index)

    def at(self, position: Sequence[Dim]) -> Shape:
        """Where in the base this position of the view lies."""
        return tuple(dims.fill(entry, "i", tuple(position)) for entry in self.index)

    def then(self, outer: Window) -> Window:
        """The window on the base that `outer`, a window on this view, amounts to."""
        return Window(outer.shape, self.at(outer.index))

    @property
    def start(self) -> Shape:
        return self.at([0] * len(self.shape))

    @property
    def repeated_axes(self) -> list[int]:
        """The axes along which it stays on one element, those of size 1 included."""
        return [at for at in range(len(self.shape)) if all(step == 0 for step in self.steps(at))]

    @property
    def repeats(self) -> bool:
        """Whether it shows some element more than once in that way."""
        return any(self.shape[axis] != 1 for axis in self.repeated_axes)

    def steps(self, axis: int) -> Shape:
        """How far each index moves for one step along this axis of the view."""
        (symbol,) = dims.symbols(dims.axis(axis))
        return tuple(dims.split(entry, symbol)[0] for entry in self.index)

    def is_whole(self, base: Shape) -> bool:
        return self == Window.whole(base)

    def contiguous_start(self, base: Shape) -> Dim | None:
        """Where the window starts, if it is an unbroken run of the base in C order."""
        own = offset_of(self.shape, Window.whole(self.shape).index)
        start = offset_of(base, self.start)
        return start if offset_of(base, self.index) == start + own else None

    def any_position(self) -> list[Dim]:
        """A position of the view, as new symbols of which only the range is known."""
        return [dims.of(Symbol(0, size - 1)) for size in self.shape]

    def stays_inside(self, base: Shape) -> bool:
        """Whether every position provably lies in a base of this shape."""
        index = self.at(self.any_position())
        margins = [size - 1 - entry for size, entry in zip(base, index, strict=True)]
        return all(map(dims.nonnegative, (*index, *margins)))

    def positions(self) -> tuple[Array, ...]:
        """Index arrays that select this window, whose dimensions must all be ints."""
        shape: Any = self.shape
        found = [np.full([1] * len(shape), start, np.int64) for start in self.start]
        for axis, grid in enumerate(np.indices(shape, sparse=True)):
            steps: Any = self.steps(axis)
            found = [
                old + step * grid if step else old for old, step in zip(found, steps, strict=True)
            ]
        return tuple(np.broadcast_to(entry, shape) for entry in found)


@primitive
class View(Fusible):
    """Reads a `Window`, which lies inside the operand unless it is empty."""

    reindexes = copies_operand = is_free = True

    shape: Shape
    index: Shape

    @property
    def window(self) -> Window:
        return Window(self.shape, self.index)

    def infer(self, operand: ArrayType) -> ArrayType:
        require(len(self.index) == operand.ndim, "a view needs an index for each axis")
        return operand.with_shape(self.shape)

    def reference(self, operand: Array) -> Array:
        shape: Any = self.shape
        if not operand.ndim:
            return np.broadcast_to(operand, shape)
        if 0 in shape:
            return np.empty(shape, operand.dtype)
        return np.asarray(operand[self.window.positions()])

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        return elements.at(node.operands[0], self.window.at(index))

    def cone(self, node: Node, below: Cone) -> Cone:
        is_unbroken = self.window.contiguous_start(node.operands[0].shape) is not None
        cone = below._replace(flat=not self.index or (below.flat and is_unbroken))
        return cone._replace(cost=0, loads=0) if self.window.repeats else cone

    def reads(self, node: Node) -> Iterator[Read]:
        straight = follow_inputs(self.shape + self.index) and all(map(_is_straight, self.index))
        yield Read(node.operands[0], self, self.window.repeats, straight=straight)

    def is_prefix(self, node: Node) -> bool:
        return bool(self.index) and self.window.contiguous_start(node.operands[0].shape) == 0

    def may_fail(self, node: Node) -> bool:
        return not (node.has_valid_sizes and self.window.stays_inside(node.operands[0].shape))

    @property
    def is_generated(self) -> bool:
        return not self.index


def _is_straight(entry: Dim) -> bool:
    """Whether an index follows at most one axis, in static steps."""
    axes = {symbol for symbol in dims.symbols(entry) if isinstance(symbol, dims.Placeholder)}
    return len(axes) <= 1 and all(isinstance(dims.coefficient(entry, at), int) for at in axes)


def combine_at(base: Array, positions: tuple[Array, ...], update: Array, combine: str) -> Array:
    """A copy of `base` with `update` set, or combined by a ufunc, at each position in turn."""
    changed = base.copy()
    if not update.size:
        return changed
    if not positions:
        positions = (np.zeros(update.shape, np.int64),)
    target = changed if changed.ndim else changed[None]
    if combine == "set":
        target[tuple(map(np.ascontiguousarray, positions))] = update.copy()
    else:
        getattr(np, combine).at(target, positions, update)
    return changed


@primitive
class Update(Modification):
    """The base, with the update written to a `Window` on it.

    With `combine="set"` no two positions of the window coincide. With "add" they may, and all
    are added, which makes it the adjoint of `View`.
    """

    title = "setitem"

    shape: Shape
    index: Shape
    combine: str = "set"

    @property
    def window(self) -> Window:
        return Window(self.shape, self.index)

    @property
    def may_collide(self) -> bool:
        return self.combine != "set"

    def infer(self, base: ArrayType, update: ArrayType) -> ArrayType:
        require(len(self.index) == base.ndim, "an update needs an index for each axis")
        require(update == base.with_shape(self.shape), "an update does not fit its window")
        return base

    def reference(self, base: Array, update: Array) -> Array:
        return combine_at(base, self.window.positions(), update, self.combine)

    def target(self, elements: Elements[E], node: Node, index: Shape) -> Shape:
        return self.window.at(index)

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        """Only for an update that pads a box: see `loops.lowering.concatenations`."""
        fill, inner = node.operands
        position = [entry - first for entry, first in zip(index, self.window.start, strict=True)]
        gaps = [*position, *(size - 1 - at for size, at in zip(inner.shape, position, strict=True))]

        def inside(gap: Dim, *others: Dim) -> E:
            within = (lambda: inside(*others)) if others else (lambda: elements.at(inner, position))
            return elements.either(gap, lambda: elements.at(fill, index), within)

        return inside(*gaps)

    def reads(self, node: Node) -> Iterator[Read]:
        yield Read(node.operands[0], (node, 0))
        yield Read(node.operands[1], (node, 1), straight=self.combine == "set")

    def may_fail(self, node: Node) -> bool:
        return not self.window.stays_inside(node.operands[0].shape)


@primitive
class Reshape(Fusible):
    """The same elements in C order. Capture has checked that the sizes agree."""

    reindexes = copies_operand = is_free = True

    shape: Shape

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand.with_shape(self.shape)

    def reference(self, operand: Array) -> Array:
        return operand.reshape(self.shape)

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        return elements.reshaped(node.operands[0], self.shape, index)

    def is_prefix(self, node: Node) -> bool:
        return True

    def may_fail(self, node: Node) -> bool:
        return node.result.type.size != node.operands[0].type.size or not node.has_valid_sizes


@primitive
class Concatenate(Fusible):
    """Joins arrays. Along axis 0, onto an array that is not used again, it is a stack's push."""

    is_total = True

    axis: int

    def windows(self, shapes: Sequence[Shape]) -> list[Window]:
        """Where in the result the operands of these shapes lie."""
        starts = itertools.accumulate((shape[self.axis] for shape in shapes), initial=0)
        corners = (replaced([0] * len(shapes[0]), self.axis, start) for start in starts)
        return list(map(Window.box, shapes, corners))

    def infer(self, *operands: ArrayType) -> ArrayType:
        def resized(operand: ArrayType, size: Dim) -> ArrayType:
            return operand.with_shape(replaced(operand.shape, self.axis, size))

        require(len({resized(item, 0) for item in operands}) == 1, "concatenated types differ")
        return resized(operands[0], sum(item.shape[self.axis] for item in operands))

    def reference(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        def joined(start: Dim, part: Value, *others: Value) -> E:
            within = replaced(index, self.axis, index[self.axis] - start)
            if not others:
                return elements.at(part, within)
            stop = start + part.shape[self.axis]
            gap = index[self.axis] - stop
            return elements.either(gap, lambda: joined(start, part), lambda: joined(stop, *others))

        return joined(0, *node.operands)

    def reads(self, node: Node) -> Iterator[Read]:
        return (read._replace(straight=True) for read in super().reads(node))
