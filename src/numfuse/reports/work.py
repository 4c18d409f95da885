"""The arithmetic and the memory traffic of one run of a step, as polynomials in its sizes.

A flop is one operation on one real floating number, be it an addition or an `exp`. The bytes are
those of the distinct elements that the step reads, plus those of the ones that it writes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import at_most
from numfuse.ir.types import OBJECT, DType
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Load,
    Place,
    Position,
    Slot,
    axes_in,
    cost,
    index_range,
    ordered,
)
from numfuse.loops.ir.program import Assign, Callback, Kernel, Nest, Product, RoutineCall, Step
from numfuse.loops.passes.tiling.interleaving import Interleave
from numfuse.ops import factorisations
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.fourier import Fourier


class Access(NamedTuple):
    """A place, at every point of a box."""

    place: Place
    sizes: Shape


@dataclass
class Work:
    flops: Dim = 0
    reads: dict[Slot, Dim] = field(default_factory=dict)  # In elements.
    writes: dict[Slot, Dim] = field(default_factory=dict)
    # Roughly how many additions each operation is worth.
    effort: dict[Node | None, Dim] = field(default_factory=dict)
    dtype: DType | None = None  # The widest in which it has flops.

    @property
    def bytes(self) -> Dim:
        moved = (*self.reads.items(), *self.writes.items())
        return sum(count * slot.dtype.itemsize for slot, count in moved)

    def charge(self, node: Node | None, effort: Dim) -> None:
        self.effort[node] = self.effort.get(node, 0) + effort

    def compute(self, name: str, dtype: DType, count: Dim) -> None:
        if dtype.kind not in "biu":
            self.flops += count * (1 if dtype.kind != "c" else 6 if name == "multiply" else 2)
            self.dtype = self.dtype if self.dtype and self.dtype >= dtype else dtype


def work_of(step: Step, resolve: Callable[[Dim], Dim]) -> Work:
    """Without that of the step's blocks. `resolve` puts in the sizes that are known."""
    work = Work()
    match step:
        case Kernel(nests, scratch=scratch):
            for nest in nests:
                _add_nest(work, nest)
            _add_traffic(work, nests, [], set(scratch))
            if not nests[0].sizes:
                _drop_registers(work)
        case Assign(_, expression):
            nodes = ordered([expression])
            _add_expressions(work, nodes, Nest((), ()), None)
            loads = (node.place for node in nodes if isinstance(node, Load))
            work.reads = _distinct(Access(place, ()) for place in loads)
            _drop_registers(work)
        case Product():
            _add_product(work, step)
        case RoutineCall(Interleave(is_undone), _, (rows, _), (_, shape)):
            (work.writes if is_undone else work.reads)[rows] = dims.product(shape)
        case RoutineCall(_, count, slots, shapes):
            operands = len(step.origin.operands) if step.origin else 1
            for position, (slot, shape) in enumerate(zip(slots, shapes, strict=True)):
                side = work.reads if position < operands else work.writes
                side[slot] = count * dims.product(shape)
            work.flops, work.dtype = count * _routine_flops(step, resolve), slots[0].dtype
            work.charge(step.origin, step.work)
        case Callback(node, operands, results, unless=None):
            work.reads = _whole(zip(operands, node.inputs, strict=True))
            work.writes = _whole(zip(results, node.results, strict=True))
            work.charge(node, 1)
    return work


def _whole(pairs: Iterable[tuple[Expression | Slot, Value]]) -> dict[Slot, Dim]:
    arrays = ((slot, value) for slot, value in pairs if value.ndim and value.dtype != OBJECT)
    return {slot: value.type.size for slot, value in arrays if isinstance(slot, Slot)}


def _drop_registers(work: Work) -> None:
    """A value with no axes only passes through memory on its way to or from a register."""
    for side in (work.reads, work.writes):
        for slot in [slot for slot in side if slot.size == 1 or _is_lent(slot)]:
            del side[slot]


def _is_lent(slot: Slot) -> bool:
    """Whether it is where a host call leaves a result."""
    return not slot.writable and slot.home is None and slot.constant is None


def _add_expressions(
    work: Work, nodes: Sequence[Expression], nest: Nest, owner: Node | None
) -> None:
    """What does not change along an axis counts once along it, as it would under NumPy."""
    written = {store.place.slot for store in nest.stores}
    axes: dict[Expression, set[int]] = {}
    for node in nodes:
        own = axes[node] = set().union(*(axes[operand] for operand in node.operands))
        if isinstance(node, Load):
            own |= axes_in(node.place.offset) | (
                nest.serial if node.place.slot in written else set()
            )
        elif isinstance(node, Position):
            own |= axes_in(node.dim)
        count = dims.product(nest.sizes[axis] for axis in sorted(own))
        if isinstance(node, Apply | Load):
            work.charge(node.origin or owner, count * cost(node))
        if isinstance(node, Apply) and isinstance(node.op, Elementwise):
            work.compute(node.op.name, node.operands[0].dtype, count)


def _add_nest(work: Work, nest: Nest) -> None:
    owners = [store.origin.node if store.origin else None for store in nest.stores]
    _add_expressions(work, nest.expressions, nest, next(filter(None, owners), None))
    for store, owner in zip(nest.stores, owners, strict=True):
        work.charge(owner, dims.product(nest.sizes))
        if store.combine:
            work.compute(store.combine, store.value.dtype, dims.product(nest.sizes))


def _add_product(work: Work, step: Product) -> None:
    *batch, rows, columns = step.shape
    terms = dims.product(step.shape) * step.depth
    terms = terms // 2 if step.is_triangle else terms
    work.compute("multiply", step.result.dtype, 2 * terms)
    work.charge(step.origin, terms)
    left = Access(step.left, (*batch, rows, step.depth))
    right = Access(step.right, (*batch, step.depth, columns))
    nests = [step.epilogue] if step.epilogue else []
    for nest in nests:
        _add_nest(work, nest)
    _add_traffic(work, nests, [left, right], {step.result})
    work.writes[step.result] = dims.product(step.shape)


def _add_traffic(work: Work, nests: Sequence[Nest], reads: list[Access], hidden: set[Slot]) -> None:
    """What a step reads after writing it is still in the cache, as is all that is `hidden`."""
    writes: list[Access] = []
    for nest in nests:
        cached = hidden | {access.place.slot for access in writes}
        reads += [Access(place, nest.sizes) for place in nest.loads if place.slot not in cached]
        stored = (store.place for store in nest.stores if not store.is_alarm)
        writes += [Access(place, nest.sizes) for place in stored if place.slot not in hidden]
    work.reads, work.writes = _distinct(reads), _distinct(writes)


def _distinct(accesses: Iterable[Access]) -> dict[Slot, Dim]:
    """How many elements they touch in each slot: no more than lie in the box around them."""
    by_slot: dict[Slot, dict[tuple[Dim, Shape], Access]] = {}
    for access in accesses:
        offset = access.place.offset
        moving = tuple(access.sizes[axis] for axis in sorted(axes_in(offset)))
        by_slot.setdefault(access.place.slot, {})[offset, moving] = access
    found = {}
    for slot, own in by_slot.items():
        total = sum(dims.product(moving) for _, moving in own)
        found[slot] = functools.reduce(dims.minimum, _bounds(list(own.values()), total), total)
    return found


def _bounds(accesses: Sequence[Access], total: Dim) -> Iterator[Dim]:
    first = accesses[0].place
    if first.slot.size is not None:
        yield first.slot.size
    if any(access.place.shape != first.shape for access in accesses):
        return
    if 0 not in first.shape:  # A flat place has no shape of its own.
        yield dims.product(first.shape)
    if any(access.place.indirections for access in accesses):
        return
    box: Dim = 1
    for axis in range(len(first.index)):
        ranges = [index_range(place.index[axis], sizes) for place, sizes in accesses]
        lows, highs = [each[0] for each in ranges if each], [each[1] for each in ranges if each]
        if len(lows) < len(ranges):
            return
        box *= functools.reduce(dims.maximum, highs) - functools.reduce(dims.minimum, lows) + 1
    # A box that moves with a loop's counter would only hide a count that does not.
    if set(dims.symbols(box)) <= set(dims.symbols(total)) and not at_most(total, box):
        yield dims.maximum(box, 0)


def _routine_flops(step: RoutineCall, resolve: Callable[[Dim], Dim]) -> Dim:
    """The leading term for one item, as textbooks give it. A sort has none."""
    op, shape = step.op, tuple(map(resolve, step.item_shapes[0]))
    if isinstance(op, Fourier) and isinstance(length := resolve(op.length), int):
        is_real = any(slot.dtype.kind == "f" for slot in step.slots)
        return round(length * math.log2(max(length, 1)) * (2.5 if is_real else 5))
    if len(shape) != 2:
        return 0
    short, long = dims.minimum(*shape), dims.maximum(*shape)
    # A complex multiplication and addition take four times the flops of real ones.
    return _matrix_flops(step, short, long) * (4 if step.slots[0].dtype.kind == "c" else 1)


def _matrix_flops(step: RoutineCall, short: Dim, long: Dim) -> Dim:
    cube = short * short * long
    match step.op:
        case factorisations.LU():
            return dims.floordiv(2 * cube, 3)
        case factorisations.Cholesky():
            return dims.floordiv(cube, 3)
        case factorisations.TriangularSolve():
            return short * short * step.item_shapes[1][-1]
        case factorisations.QR(mode):
            return (2 * cube - dims.floordiv(2 * short * short * short, 3)) * (1 + (mode != "r"))
        case factorisations.Eigh(_, vectors):
            return 9 * cube if vectors else dims.floordiv(4 * cube, 3)
        case factorisations.Eig(vectors):
            return (25 if vectors else 10) * cube
        case factorisations.SVD(mode) if mode != "values":
            return 14 * cube + 8 * short * short * short
    return 4 * cube
