"""The nests that compute each kind of stored value, and when they may overwrite what they read."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import at_most, domain
from numfuse.ir.sizes import follow_inputs, when_large
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    Position,
    Slot,
    are_apart,
    axes_in,
    combined,
    stride,
)
from numfuse.loops.ir.program import Nest, Store
from numfuse.loops.lowering.concatenations import replaced_box
from numfuse.loops.lowering.elements import Elements
from numfuse.loops.lowering.fusion import rules_of
from numfuse.ops.build import slice_window
from numfuse.ops.elementwise import Cast
from numfuse.ops.fusible import Cone, Modification
from numfuse.ops.reductions import Accumulate, ArgReduce, Reduction, identity
from numfuse.ops.views import Window


def is_reduction(node: Node) -> bool:
    """Whether the node combines too many terms to write them out."""
    return node.op.is_reduction and rules_of(node).cone(node, Cone()) is None


def evaluation(elements: Elements, node: Node, slot: Slot) -> Nest:
    """Computes a node that could have been inlined, or a reduction."""
    if is_reduction(node):
        return _reduction(elements, node, slot)
    sizes, index = domain(node.result.shape)
    place = Place(slot, node.result.shape, index)
    return Nest(sizes, (Store(place, elements.compute(node, index)),))


def _reduction(elements: Elements, node: Node, slot: Slot) -> Nest:
    op = node.op
    assert isinstance(op, Reduction)
    shape, axes, combine = op.terms(node)
    sizes, index = domain(shape)
    value = op.term(elements, node, index)
    label = _label(node.operands[0], op.axis, index) if isinstance(op, ArgReduce) else None
    kept = tuple(entry for axis, entry in enumerate(index) if axis not in axes)
    reduced = frozenset(found for axis in axes for found in axes_in(index[axis]))
    place = Place(slot, node.result.shape, kept)
    if not reduced:
        reduced, sizes = frozenset([len(sizes)]), (*sizes, 1)
    return Nest(sizes, (Store(place, value, combine, label),), reduced)


def _label(operand: Value, axis: int, index: Shape) -> Expression:
    """The position along an axis. Narrow labels let a vector hold as many of them as of values."""
    position = Position(index[axis])
    if operand.dtype.itemsize <= 4 and at_most(operand.shape[axis], 2**31):
        return Apply(Cast(np.dtype(np.int32)), [position], np.dtype(np.int32))
    return position


def copy(elements: Elements, value: Value, slot: Slot, part: Window | None = None) -> Nest:
    """Writes a value, or only a part of it, to a slot."""
    part = part or Window.whole(value.shape)
    sizes, index = domain(part.shape)
    position = part.at(index)
    return Nest(sizes, (Store(Place(slot, value.shape, position), elements.at(value, position)),))


def placement(elements: Elements, value: Value, slot: Slot, shape: Shape, window: Window) -> Nest:
    """Writes a value to a window on an array of this shape."""
    sizes, index = domain(value.shape)
    return Nest(sizes, (Store(Place(slot, shape, window.at(index)), elements.at(value, index)),))


def modification(elements: Elements, node: Node, slot: Slot) -> Nest:
    """Applies an Update or a Scatter to a slot that already holds the base."""
    op, update = node.op, node.operands[1]
    assert isinstance(op, Modification)
    sizes, index = domain(update.shape)
    place = Place(slot, node.result.shape, op.target(elements, node, index))
    value = elements.at(update, index)
    if op.combine != "set":
        value = combined(op.combine, Load(place), value)
    serial = [axis for axis in range(len(sizes)) if op.may_collide and not _separates(place, axis)]
    return Nest(sizes, (Store(place, value),), serial=frozenset(serial))


def _separates(place: Place, axis: int) -> bool:
    """Whether points that differ along this axis never meet at one element."""
    steps = (stride(entry, axis) for entry in place.index if axes_in(entry) == {axis})
    return any(isinstance(step, int) and step != 0 for step in steps)


def accumulation(elements: Elements, op: Accumulate, operand: Value, slot: Slot) -> Iterator[Nest]:
    shape, length = operand.shape, operand.shape[op.axis]
    yield copy(elements, operand, slot, slice_window(shape, op.axis, 0, dims.minimum(length, 1)))
    rest = slice_window(shape, op.axis, 1, dims.maximum(length - 1, 0))
    sizes, index = domain(rest.shape)
    position = rest.at(index)
    previous = tuple(entry - (axis == op.axis) for axis, entry in enumerate(position))
    total: Expression = Load(Place(slot, shape, previous))
    total = combined(op.combine, total, elements.at(operand, position))
    store = Store(Place(slot, shape, position), total)
    yield Nest(sizes, (store,), serial=frozenset(axes_in(index[op.axis])))


def fold(elements: Elements, node: Node, combine: str, slot: Slot) -> tuple[Nest, Nest]:
    """A reduction in order: each result starts at the identity, and takes in one term at a time."""
    sizes, index = domain(node.result.shape)
    neutral = Literal(identity(combine, slot.dtype)[()], slot.dtype)
    start = Nest(sizes, (Store(Place(slot, node.result.shape, index), neutral),))
    nest = _reduction(elements, node, slot)
    place, term = nest.stores[0].place, nest.stores[0].value
    store = Store(place, combined(combine, Load(place), term))
    return start, Nest(nest.sizes, (store,), serial=nest.reduced)


def rim(node: Node) -> list[Window] | None:
    """The rest of an array, if the node replaces a box that covers most of it."""
    window, shape = replaced_box(node), node.result.shape
    if not window or not follow_inputs(shape):
        return None
    size = when_large(dims.product(window.shape))
    if size == 0 or when_large(dims.product(shape)) > 2 * size:
        return None
    parts, starts, lengths = list[Window](), list[Dim](), list[Dim]()
    for axis, length in enumerate(shape):
        # A window that turns out to be empty may lie anywhere.
        start = dims.minimum(dims.maximum(window.start[axis], 0), length)
        stop = dims.minimum(dims.maximum(window.start[axis] + window.shape[axis], start), length)
        for first, count in ((0, start), (stop, length - stop)):
            corner = (*starts, first, *[0] * (len(shape) - axis - 1))
            parts.append(Window.box((*lengths, count, *shape[axis + 1 :]), corner))
        starts.append(start)
        lengths.append(stop - start)
    return parts


def is_safe_in_place(nest: Nest) -> bool:
    """Whether no point of a nest with one store reads what another point writes."""
    (store,) = nest.stores
    written = store.place
    for read in nest.loads:
        if read.slot is not written.slot or read is written or not nest.sizes:
            continue
        if nest.reduced or read.shape != written.shape:
            if nest.reduced or nest.serial or read.offset != written.offset:
                return False
            continue
        pairs = list(zip(read.index, written.index, strict=True))
        # Entries that no axis moves either agree, or keep the two apart altogether.
        in_step = all(a == b or not (axes_in(a) or axes_in(b)) for a, b in pairs)
        is_apart = are_apart(read, nest.sizes, written, nest.sizes)
        if not (in_step and not nest.serial) and not is_apart:
            return False
    return True
