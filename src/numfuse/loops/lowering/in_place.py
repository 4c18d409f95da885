"""Makes each version of a partly written argument in that argument's memory: see `arguments.py`."""

from __future__ import annotations

import dataclasses

from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import domain
from numfuse.ir.types import ArrayType
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import Expression, Kept, Load, Place, Rewriter, Slot
from numfuse.loops.ir.program import Nest, Store
from numfuse.loops.ir.reasons import StoreReason
from numfuse.loops.lowering import stages
from numfuse.loops.lowering.scope import Scope, new_slot
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.fusible import Modification
from numfuse.ops.views import Update, View


def lower_version(scope: Scope, node: Node) -> Slot | None:
    """The slot in which the node's result has been made, or None if it has to be moved."""
    source = _predecessor(scope, node)
    slot = source and scope.home_of(source, new_slot(node.result.type))
    if not source or not slot:
        return None
    nest = _nest(scope, node, source, slot)
    if scope.is_released(slot) and stages.is_safe_in_place(nest):
        scope.run(nest)
    elif node in scope.arguments.repeated and _is_better_moved(node):
        return None
    elif not scope.is_released(slot):
        if not scope.vacate(source):
            return None
        scope.run(_nest(scope, node, source, slot))
    elif conditions := kept.masks(nest.stores[0]):
        _set_aside(scope, nest, conditions)
    else:
        scope.run(stages.modification(scope.set_aside(node.operands[1:], slot), node, slot))
    return slot


def _is_better_moved(node: Node) -> bool:
    """Whether a second array takes one pass, where staying in place takes two."""
    return not node.op.updates_base or stages.rim(node) is not None


def _predecessor(scope: Scope, node: Node) -> Value | None:
    """The one stored version whose elements the node passes on."""
    if node.op.updates_base:
        return scope.fusion.stored_front(node.operands[0])
    found = [
        source
        for source in dict.fromkeys(scope.sources(node.operands))
        if scope.arguments.homes(source, node.result)
        and kept.masks(_nest(scope, node, source, scope.elements.slots[source]).stores[0])
    ]
    return found[0] if len(found) == 1 else None


def _nest(scope: Scope, node: Node, source: Value, slot: Slot) -> Nest:
    """Computes the node in a slot that holds `source`, with `Kept` for what it leaves as it is."""
    op, elements = node.op, scope.elements
    if isinstance(op, Modification):
        nest = stages.modification(elements, node, slot)
        if op.may_collide:
            return nest
    else:
        nest = stages.evaluation(elements, node, slot)
    (store,) = nest.stores
    place, holder = store.place, elements.slots[source]
    if original := scope.arguments.originals.get(node):
        shape = node.operands[1].shape
        before = Load(Place(elements.slots[original], shape, domain(shape)[1]))
        return nest.with_stores([kept.changes(place, before, store.value)])
    if op.updates_base and not node.operands[1].ndim:
        return nest.with_stores([_one_part(node, store)])

    def keep(read: Place) -> Expression | None:
        return Kept(place) if read.slot is holder and read.offset == place.offset else None

    marked = dataclasses.replace(store, value=Rewriter(forward=keep).expression(store.value))
    return nest.with_stores([marked]) if kept.masks(marked) else nest


def _one_part(node: Node, store: Store) -> Store:
    """`z.real[i] = x` passes the imaginary part through a register, where no load shows it."""
    base, number = node.operands

    def is_old(part: Value, name: str) -> bool:
        match part.producer:
            case Node(Elementwise(taken), [Value(Node(View() as view, [array]))]):
                return taken == name and array is base and node.op == Update(view.shape, view.index)
        return False

    match number.producer:
        case Node(Elementwise("complex"), parts):
            if any(olds := list(map(is_old, parts, ("real", "imag")))):
                conditions = [kept.NEVER if old else kept.ALWAYS for old in olds]
                return kept.masked(store.place, store.value, conditions)
    return store


def _set_aside(scope: Scope, nest: Nest, conditions: list[Expression]) -> None:
    """Run a masked store that reads what it overwrites, by way of its values and its masks."""
    (store,) = nest.stores
    index = domain(nest.sizes)[1]
    saved: list[Store] = []

    def save(value: Expression) -> Expression:
        if value in (kept.ALWAYS, kept.NEVER):
            return value
        slot = scope.reserve(new_slot(ArrayType(nest.sizes, value.dtype)), nest.sizes)
        saved.append(Store(Place(slot, nest.sizes, index), value))
        return Load(saved[-1].place)

    last = kept.masked(store.place, save(store.value), list(map(save, conditions)))
    scope.run(nest.with_stores(saved), origin=scope.origin(StoreReason.OVERLAP))
    scope.run(nest.with_stores([last]))


def store_changes(scope: Scope, home: Slot, parameter: Value, result: Value) -> None:
    """Give an argument those elements of its result that differ from its snapshot."""
    sizes, index = domain(result.shape)
    before, after = (scope.elements.at(value, index) for value in (parameter, result))
    store = kept.changes(Place(home, result.shape, index), before, after)
    scope.run(Nest(sizes, (store,)), origin=scope.origin(StoreReason.CHANGES, result))
