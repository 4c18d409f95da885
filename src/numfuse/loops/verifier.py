"""Checks that a loop program is well formed.

It follows the steps in order, and keeps the set of what may be used there: the scalars that are in
scope, and the slots of run-time size that point at memory on every path. So it rejects

    if s0:
      reserve m1[s1]
    kernel:
      for i0 < s1:
        m1[i0] = m0[i0]

since `m1` has no memory where `s0` is false. It also checks ranks, dtypes, that no read-only slot
is written, and that the memory plan keeps apart the slots of each step. It does not prove that
indexes are in bounds, or that the points of a nest are independent.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from numfuse.ir import dims
from numfuse.ir.graph import Primitive, Value, values_in
from numfuse.ir.shapes import static_size
from numfuse.ir.types import BOOL, ArrayType, DType, require
from numfuse.loops.ir import expressions
from numfuse.loops.ir import program as ir
from numfuse.loops.ir.expressions import Apply, Expression, Load, Slot, axes_in, ordered

_Available: TypeAlias = set[Value | Slot]


def verify(program: ir.Program) -> None:
    """Raise GraphError unless scopes, memory and types are all in order."""
    available: _Available = set()
    _verify_block(program.body, (), available)
    for delivery in program.deliveries:
        _use([delivery.slot], available)
    offsets = program.memory.offsets
    for step in ir.walk_with_cold(program.body) if offsets else ():
        spans = sorted((offsets[at], at.nbytes) for at in ir.slots_of(step) if at in offsets)
        for (start, size), (following, _) in itertools.pairwise(spans):
            require(start + size <= following, "two slots of one step overlap in the arena")


def _verify_block(block: ir.Block, yields: Sequence[DType], available: _Available) -> None:
    for step in block.steps:
        _verify_step(step, available)
    _verify_copy(block.scalars, yields, available)


def _verify_step(step: ir.Step, available: _Available) -> None:
    if exit := ir.exit_of(step):
        saving = available | set(ir.bound_by(step))
        _verify_block(exit.block, (), saving)
        _use(exit.operands, saving)
    match step:
        case ir.Kernel(nests, depth, scratch):
            require(len({nest.sizes[:depth] for nest in nests}) == 1, "nests differ in their rows")
            for nest in nests:
                _verify_nest(nest, available.union(scratch) if scratch else available)
        case ir.Assign(value, expression):
            _verify_copy([expression], [expressions.dtype_of(value)], available)
        case ir.Product(shape, depth, left, right, result):
            places = left, right, step.output
            require(left.slot.dtype == right.slot.dtype == result.dtype, "a product mixes dtypes")
            _use([*map(Load, places), *values_in([*shape, depth])], available, len(shape))
            for nest in ir.nests_of(step):
                require(nest.sizes == shape, "an epilogue does not cover its product")
                _verify_nest(nest, available)
        case ir.RoutineCall(_, count, slots, shapes):
            _use([*slots, *values_in(itertools.chain([count], step.offsets, *shapes))], available)
        case ir.Reserve(slot, shape) | ir.Allocate(slot, shape):
            require(slot.size is None, "room is made in a slot of static size")
            _use(values_in(shape), available)
            available.add(slot)
        case ir.Swap(first, second):
            require((first.dtype, first.size) == (second.dtype, second.size), "unlike slots swap")
            available.update(slot for slot in (first, second) if slot.home is not None)
            if (first in available) != (second in available):
                available ^= {first, second}
        case ir.Callback(_, operands, results, unless, _, fallback):
            _use(operands, available)
            if unless:
                _verify_copy([unless], [BOOL], available)
            if fallback:
                _verify_block(fallback, (), set(available))
            available.update(results)
        case ir.Branch(condition, sides, results):
            _verify_copy([condition], [BOOL], available)
            outcomes = set(available), set(available)
            for side, outcome in zip(sides, outcomes, strict=True):
                _verify_block(side, list(map(expressions.dtype_of, results)), outcome)
            available.clear()
            available |= outcomes[0] & outcomes[1]
        case ir.Repeat():
            state = [BOOL, *map(expressions.dtype_of, step.carried)]
            _use([*step.slots, *values_in([step.count])], available)
            _verify_copy(step.initial, state, available)
            returned = list(map(expressions.dtype_of, step.results))
            require(returned == state[1:], "a loop does not return what it carries")
            inside = available | set(ir.bound_by(step))
            _verify_block(step.body, state, inside)
            _use(step.slots, inside)
            if isinstance(step, ir.Tiles):
                _verify_tiles(step, available)
    require(available.isdisjoint(ir.defined_by(step)), "a scalar is defined twice")
    available.update(ir.defined_by(step))


def _verify_tiles(step: ir.Tiles, available: _Available) -> None:
    require(step.runs_through and not step.carried, "scalars pass from tile to tile")
    require(step.work is not None or not step.reductions, "tiles of unknown work have partials")
    _use(values_in([step.work or 0]), available)
    for slot in step.private:
        require(slot.home is None and slot not in step.slots, "a private slot outlives its tile")
    for slot, shape, _ in step.reductions:
        require(slot in step.slots, "a reduction slot is not among those that tiles pass on")
        _use(values_in(shape), available)


def _verify_nest(nest: ir.Nest, available: _Available) -> None:
    rank = len(nest.sizes)
    require(nest.reduced | nest.serial <= set(range(rank)), "a nest marks an axis that it lacks")
    _use(values_in(nest.sizes), available)
    _use([*nest.expressions, *(Load(store.place) for store in nest.stores)], available, rank)
    for store in nest.stores:
        slot = store.place.slot
        require(slot.writable, "a read-only slot is stored to")
        require(bool(store.label) or store.value.dtype == slot.dtype, "a store changes the dtype")
        if store.combine:
            is_fixed = nest.reduced.isdisjoint(axes_in(store.place.offset))
            require(bool(nest.reduced) and is_fixed, "a reduction does not match the reduced axes")


def _verify_copy(
    sources: Sequence[Expression], dtypes: Sequence[DType], available: _Available
) -> None:
    _use(sources, available)
    require([item.dtype for item in sources] == list(dtypes), "scalars do not fit their receivers")


def _use(items: Iterable[Expression | Value | Slot], available: _Available, rank: int = 0) -> None:
    """Check what is read at each point of a nest with so many axes."""
    items = list(items)
    nodes = ordered(item for item in items if isinstance(item, Expression))
    for node in nodes:
        if isinstance(node, Load):
            place, size = node.place, static_size(node.place.shape) or 0
            require(len(place.index) == len(place.shape), "an index has the wrong rank")
            require(place.slot.size is None or size <= place.slot.size, "an array exceeds its slot")
            items.append(place.slot)
        elif isinstance(node, Apply):
            inferred = _result_dtype(node.op, *(operand.dtype for operand in node.operands))
            require(node.dtype == inferred, "an expression has the wrong dtype")
    for item in (*items, *expressions.symbols_in(nodes)):
        if isinstance(item, Slot) and item.size is None and item.home is None:
            require(item in available, "a slot is used before it has memory")
        elif isinstance(item, Value):
            require(item in available, "a scalar is used that is not in scope")
        elif isinstance(item, dims.Placeholder):
            require(item.position < rank, "an index uses an axis that its nest lacks")


@functools.lru_cache(1024)
def _result_dtype(op: Primitive, *dtypes: DType) -> DType:
    result = op.infer(*(ArrayType((), dtype) for dtype in dtypes))
    assert isinstance(result, ArrayType)
    return result.dtype
