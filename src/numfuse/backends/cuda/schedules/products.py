"""Matrix products, as calls of cuBLAS. An operand whose strides it cannot take is copied first."""

from __future__ import annotations

from collections.abc import Callable

from numfuse.backends.cuda.schedules.walks import likely
from numfuse.backends.cuda.steps import (
    Choose,
    HostStep,
    Iterate,
    Multiply,
    Operand,
    with_temporaries,
)
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.shapes import at_most, offset_of
from numfuse.ir.types import BOOL
from numfuse.loops.ir.expressions import Apply, Literal, Load, Place, Position, Slot, stride
from numfuse.loops.ir.program import Nest, Product, Store
from numfuse.ops.elementwise import Elementwise


def _steps(place: Place, shape: Shape) -> list[Dim]:
    return [stride(place.offset, axis) or 0 for axis in range(len(shape))]


def _layout(place: Place, shape: Shape) -> tuple[Dim, bool] | None:
    """The spacing of the rows, or of the columns and True, if cuBLAS can read the matrices."""
    (*batch, down, across), (rows, columns) = _steps(place, shape), shape[-2:]
    if not all(map(dims.nonnegative, batch)):
        return None
    for is_turned, count, spacing, length, step in (
        (False, rows, down, columns, across),
        (True, columns, across, rows, down),
    ):
        if (step == 1 or length == 1) and (count == 1 or at_most(length, spacing)):
            return length if count == 1 else spacing, is_turned
    return None


def _packed(place: Place, shape: Shape) -> tuple[Place, Nest]:
    """A C-ordered copy, which has just one of the matrices that a batch axis repeats."""
    steps = _steps(place, shape)
    sizes = (*(1 if steps[at] == 0 else size for at, size in enumerate(shape[:-2])), *shape[-2:])
    index = [0 if size == 1 else dims.axis(axis) for axis, size in enumerate(sizes)]
    copy = Place.flat(Slot(place.slot.dtype, None), offset_of(sizes, index))
    return copy, Nest(sizes, (Store(copy, Load(place)),))


def _batches(step: Product, places: list[Place]) -> list[tuple[Dim, list[Dim]]]:
    """Each batch axis as its length and its stride in each operand. Even neighbours are joined."""
    batches: list[tuple[Dim, list[Dim]]] = []
    for axis, size in enumerate(step.shape[:-2]):
        strides = [stride(place.offset, axis) or 0 for place in places]
        if batches and batches[-1][1] == [item * size for item in strides]:
            batches[-1] = batches[-1][0] * size, strides
        elif size != 1:
            batches.append((size, strides))
    return sorted(batches, key=lambda batch: likely(batch[0])) or [(1, [0, 0, 0])]


def product(step: Product, schedule: Callable[[Nest], list[HostStep]]) -> list[HostStep]:
    *batch, rows, columns = step.shape
    shapes = [(*batch, rows, step.depth), (*batch, step.depth, columns)]
    places, layouts, room = [step.left, step.right, step.output], [], {}
    steps: list[HostStep] = []
    for at, shape in enumerate(shapes):
        if not (layout := _layout(places[at], shape)):
            places[at], copy = _packed(places[at], shape)
            room[places[at].slot], layout = dims.product(copy.sizes), (shape[-1], False)
            steps += schedule(copy)
        layouts.append(layout)
    layouts.append((columns if rows == 1 else _steps(step.output, step.shape)[-2], False))
    # cuBLAS takes the longest batch axis, and the host loops over the others.
    *looped, (count, strides) = _batches(step, places)
    indexes = [Symbol(0) for _ in looped]
    operands = []
    for at, (place, (spacing, is_turned)) in enumerate(zip(places, layouts, strict=True)):
        start = dims.fill(place.offset, "i", (0,) * len(step.shape))
        start += sum(
            dims.of(index) * gaps[at] for index, (_, gaps) in zip(indexes, looped, strict=True)
        )
        operands.append(Operand(place.slot, start, spacing, strides[at], is_turned))
    call: HostStep = Multiply((count, rows, columns, step.depth), tuple(operands))
    for index, (length, _) in zip(indexes, looped, strict=True):
        call = Iterate(index, length, [call])
    steps = with_temporaries(room, [*steps, call])
    if not at_most(1, step.depth):
        zeros = Nest(step.shape, (Store(step.output, Literal(0, step.result.dtype)),))
        is_empty = Apply(Elementwise("less"), (Position(step.depth), Position(1)), BOOL)
        steps = [Choose(is_empty, (schedule(zeros), steps))]
    return steps + (schedule(step.epilogue) if step.epilogue else [])
