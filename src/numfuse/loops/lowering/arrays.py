"""Lowers the nodes that make one stored value, in place wherever that is safe."""

from __future__ import annotations

import dataclasses

from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Node, Value
from numfuse.ir.sizes import follow_inputs
from numfuse.loops.ir.bookkeeping import last_product
from numfuse.loops.ir.borders import gaps_in
from numfuse.loops.ir.expressions import Load, Place, Slot, stride
from numfuse.loops.ir.program import Assign, Nest, Product
from numfuse.loops.ir.reasons import StoreReason
from numfuse.loops.lowering import stages
from numfuse.loops.lowering.fusion import is_undefined
from numfuse.loops.lowering.in_place import lower_version
from numfuse.loops.lowering.scope import Scope, fits, new_slot
from numfuse.ops.fusible import Modification
from numfuse.ops.reductions import Accumulate, MatMul, Reduce
from numfuse.ops.views import Concatenate, Window

_MOST_SERIAL_COST = 12  # So much work is done in the time that each step waits for the last.


def lower_value(scope: Scope, node: Node) -> None:
    value = node.result
    if homes := scope.arguments.homes(value):
        if slot := lower_version(scope, node):
            scope.bind(value, slot)
            return
        scope.arguments.moved |= homes
    match node.op:
        case Modification():
            slot = _modify(scope, node)
        case Concatenate() as op:
            slot = _concatenate(scope, node, op)
        case MatMul() as op if op.is_library_call(node):
            left, right = (_strided(scope, operand) for operand in node.operands)
            slot = scope.fresh(value)
            depth = node.operands[0].shape[-1]
            product = Product(value.shape, depth, left, right, slot, origin=node)
            scope.steps.append(_with_batch_as_rows(product))
        case Accumulate() as op:
            slot = scope.fresh(value)
            scope.run(*stages.accumulation(scope.elements, op, node.operands[0], slot))
        case Reduce(combine, in_order=True) if stages.is_reduction(node):
            slot = _fold(scope, node, combine)
        case _ if not value.ndim and not stages.is_reduction(node):
            scope.steps.append(Assign(value, scope.elements.compute(node, ())))
            return
        case _:
            slot = _evaluate(scope, node)
    scope.bind(value, slot)


def _evaluate(scope: Scope, node: Node) -> Slot:
    """Prefer a product that was just made, then the value's destination, then a dying operand."""
    value, model = node.result, new_slot(node.result.type)
    nest = stages.evaluation(scope.elements, node, model)
    (store,) = nest.stores

    def into(slot: Slot) -> Nest:
        place = dataclasses.replace(store.place, slot=slot)
        return nest.with_stores([dataclasses.replace(store, place=place)])

    def can_overwrite(slot: Slot) -> bool:
        is_alike = fits(slot, model) and scope.owners[slot].type.size == value.type.size
        return is_alike and stages.is_safe_in_place(into(slot))

    dying = scope.dying(node)
    position = last_product(scope.steps)
    last = None if position is None else scope.steps[position]
    if isinstance(last, Product) and last.result in dying and can_overwrite(last.result):
        epilogue = into(last.result).made_for(scope.origin())
        if not gaps_in(epilogue) and (fused := last.with_epilogue(epilogue)):
            scope.steps[position:] = [*scope.steps[position:][1:], fused]
            return last.result
    slot = scope.destinations.get(value)
    if slot and slot not in dying and fits(slot, model) and scope.is_released(slot):
        scope.reserve(slot, value.shape)
    elif not (slot and slot in dying and can_overwrite(slot)):
        # A result of run-time size is better off in the array that the caller makes for it.
        reusable = [] if model.size is None and value in scope.region.results else list(dying)
        spare = (item for item in reusable if item not in scope.promised and can_overwrite(item))
        slot = next(spare, None) or scope.fresh(value)
    scope.run(into(slot))
    return slot


def _fold(scope: Scope, node: Node, combine: str) -> Slot:
    """A serial inner loop has no vectors, so costly terms are stored first, by a loop that has."""
    (operand,), slot = node.operands, scope.fresh(node.result)
    start, steps = stages.fold(scope.elements, node, combine, slot)
    if len(steps.sizes) - 1 in steps.serial and steps.cost > _MOST_SERIAL_COST:
        stored = scope.elements.redirected({operand: scope.in_memory(operand)})
        start, steps = stages.fold(stored, node, combine, slot)
    scope.run(start, steps)
    return slot


def _with_batch_as_rows(product: Product) -> Product:
    """Stack the left matrices that share a right one, as far as their rows are evenly spaced."""
    while len(product.shape) > 2:
        *batch, count, rows, columns = product.shape
        axis, left = len(batch), product.left.offset
        matrix_step, row_step = stride(left, axis), stride(left, axis + 1)
        assert row_step is not None
        is_even = 1 in (count, rows) or matrix_step == rows * row_step
        if not is_even or stride(product.right.offset, axis) != 0:
            break
        outer, row, column = map(dims.axis, range(axis)), dims.axis(axis), dims.axis(axis + 1)
        axes: Shape = (*outer, 0, row, column)
        left_axes = (*axes[:axis], row, 0, column) if rows == 1 else axes
        product = dataclasses.replace(
            product,
            shape=(*batch, count * rows, columns),
            left=Place.flat(product.left.slot, dims.fill(left, "i", left_axes)),
            right=Place.flat(product.right.slot, dims.fill(product.right.offset, "i", axes)),
        )
    return product


def _strided(scope: Scope, value: Value) -> Place:
    index = Window.whole(value.shape).index
    element = scope.elements.at(value, index)
    if isinstance(element, Load) and not element.operands:
        steps = [stride(element.place.offset, axis) for axis in range(value.ndim)]
        if None not in steps:
            return element.place
    return Place(scope.in_memory(value), value.shape, index)


def _modify(scope: Scope, node: Node) -> Slot:
    base, elements = node.operands[0], scope.elements
    slot = scope.takeable(base, new_slot(base.type))
    if slot and stages.is_safe_in_place(nest := stages.modification(elements, node, slot)):
        scope.run(nest)
        return slot
    if (rim := stages.rim(node)) is not None:
        # Writing all of a second array takes one pass, where setting the update aside takes two.
        slot = scope.fresh(node.result)
        if not is_undefined(base):
            parts = (stages.copy(elements, base, slot, part) for part in rim)
            scope.run(*parts, origin=scope.origin(StoreReason.STILL_NEEDED))
    elif slot:
        elements = scope.set_aside(node.operands[1:], slot)
    else:
        slot = scope.fill(scope.fresh(node.result), base, StoreReason.STILL_NEEDED)
    scope.run(stages.modification(elements, node, slot))
    return slot


def _concatenate(scope: Scope, node: Node, op: Concatenate) -> Slot:
    result, (first, *others), elements = node.result, node.operands, scope.elements
    parts = list(zip(node.operands, op.windows([x.shape for x in node.operands]), strict=True))
    can_append = op.axis == 0 and not follow_inputs(result.shape)
    if can_append and (slot := scope.takeable(first, Slot(result.dtype, None))):
        elements, parts = scope.set_aside(others, slot), parts[1:]
        scope.reserve(slot, result.shape, first.type.size)
    else:
        slot = scope.fresh(result)
    for part, window in parts:
        if not is_undefined(part):
            scope.run(stages.placement(elements, part, slot, result.shape, window))
    return slot
