"""Stores through indexes that may repeat. Each element gets its updates in NumPy's order."""

from __future__ import annotations

from numfuse.backends.codegen.llvm.builder import Index, Value
from numfuse.backends.codegen.llvm.evaluator import Evaluator
from numfuse.backends.codegen.schedule import collapse
from numfuse.backends.cuda.schedules.elementwise import elementwise
from numfuse.backends.cuda.schedules.sorts import sort_rows
from numfuse.backends.cuda.schedules.walks import lengths
from numfuse.backends.cuda.steps import HostStep, Launch, launch, with_temporaries
from numfuse.backends.cuda.thread import THREADS, WARP, Thread, coordinates, with_symbols
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.shapes import at_most, ceiling, offset_of
from numfuse.ir.types import INDEX
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Load,
    Place,
    Position,
    Rewriter,
    Slot,
    axes_in,
    axis_symbol,
    loads_in,
    stride,
)
from numfuse.loops.ir.program import Kernel, Nest, Store
from numfuse.ops.elementwise import Elementwise

_ATOMIC = {"add": "add", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_EXTREMES = {"maximum": "max", "minimum": "min"}
FEW_UPDATES = WARP  # One thread does so many sooner than a sort would.


def scatter(nest: Nest, fast_math: bool) -> list[HostStep] | None:
    """None unless the nest is a long scatter, whose points read no element but their own."""
    store, *others = nest.stores
    place = store.place
    is_short = at_most(dims.product(lengths(nest, nest.serial)), FEW_UPDATES)
    if others or not place.indirections or is_short:
        return None
    if any(load.slot is place.slot and load.offset != place.offset for load in nest.loads):
        return None
    if atomic := _as_atomic(store, fast_math):
        return [_atomically(nest, *atomic)]
    return _in_order(nest)


def _as_atomic(store: Store, fast_math: bool) -> tuple[str, Expression] | None:
    """The instruction and operand of an update whose order makes no difference."""
    value, slot = store.value, store.place.slot
    if not isinstance(value, Apply) or not isinstance(value.op, Elementwise):
        return None
    old, *rest = value.operands
    if not isinstance(old, Load) or old.place.slot is not slot or slot.dtype.itemsize < 4:
        return None
    table = {
        "i": _ATOMIC | _EXTREMES,
        "u": _ATOMIC | {name: f"u{instruction}" for name, instruction in _EXTREMES.items()},
        "f": {"add": "fadd"} if fast_math else {},
    }.get(slot.dtype.kind, {})
    is_apart = all(place.slot is not slot for place in loads_in(rest))
    return (table[value.op.name], rest[0]) if is_apart and value.op.name in table else None


def _point(thread: Thread, *numbered: tuple[Index, dict[int, Dim]]) -> Evaluator:
    """The point at these positions in C order, each in a box of some of the axes."""
    symbols = {
        axis_symbol(axis): entry
        for number, box in numbered
        for axis, entry in zip(box, coordinates(thread.frame, number, [*box.values()]), strict=True)
    }
    return Evaluator(with_symbols(thread.frame, symbols))


def _atomically(nest: Nest, instruction: str, operand: Expression) -> Launch:
    box, place = dict(enumerate(lengths(nest, range(len(nest.sizes))))), nest.stores[0].place
    count = dims.product(box.values())

    def emit(thread: Thread) -> None:
        with thread.builder.loop(
            thread.grid_rank, thread.frame.dim(count), thread.grid_size
        ) as loop:
            point = _point(thread, (loop.index, box))
            address = thread.row(place.slot).address(point.dim(place.offset))
            thread.builder.atomic_rmw(instruction, address, point.value(operand), "monotonic")

    return launch("scatter_atomically", ceiling(count, THREADS), emit, [Kernel((nest,))])


def _in_order(nest: Nest) -> list[HostStep]:
    """Sort the updates by destination. One thread then applies all those that share one."""
    place, axes = nest.stores[0].place, range(len(nest.sizes))
    sizes = lengths(nest, axes)
    steps = {axis: stride(place.offset, axis) for axis in axes if axis not in nest.serial}
    # Along these, every destination moves alike, so the same updates meet.
    even = {at: sizes[at] for at, step in steps.items() if step is not None and not axes_in(step)}
    listed = {axis: sizes[axis] for axis in axes if axis not in even}
    count, width = dims.product(listed.values()), dims.product(even.values())
    unsorted, keys, order = (Slot(INDEX, None) for _ in range(3))
    accumulates = any(load.slot is place.slot for load in nest.loads)

    def emit(thread: Thread) -> None:
        builder, frame, destinations = thread.builder, thread.frame, thread.row(keys)
        stop = frame.dim(count)
        with builder.loop(thread.grid_rank, frame.dim(count * width), thread.grid_size) as loop:
            start, column = coordinates(frame, loop.index, [count, width])
            key = destinations[start]

            def differs(position: Index) -> Value:
                inside = builder.minimum(builder.maximum(position, 0), stop - 1)
                return builder.or_(inside.differs(position), destinations[inside].differs(key))

            def update(position: Index) -> Evaluator:
                return _point(thread, (thread.row(order)[position], listed), (column, even))

            # Only the last of plain stores matters, so its run is itself alone.
            with builder.if_then(differs(start - 1 if accumulates else start + 1)):
                first = update(start)
                with builder.while_loop([start, first.value(Load(place))]) as run:
                    position, total = run.values
                    run.require(builder.not_(differs(position)))
                    point = update(position)
                    point.assume_loaded(place, total)
                    run.carry(position + 1, point.value(nest.stores[0].value))
                first.store(place, total)

    shape, own = tuple(listed.values()), [dims.axis(at) for at in range(len(listed))]
    moved = Rewriter([own[list(listed).index(axis)] if axis in listed else 0 for axis in axes])
    key = Store(
        Place.flat(unsorted, offset_of(shape, own)), moved.expression(Position(place.offset))
    )
    blocks = ceiling(count * width, THREADS)
    return with_temporaries(
        dict.fromkeys((unsorted, keys, order), count),
        [
            elementwise(collapse(Nest(shape, (key,)))),
            *sort_rows(unsorted, 1, count, keys, order),
            launch("scatter_in_order", blocks, emit, [Kernel((nest,))], reads=[keys, order]),
        ],
    )
