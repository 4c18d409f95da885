"""A stable merge sort. In each pass, every element finds its own place by a binary search."""

from __future__ import annotations

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import I1, Index, Value
from numfuse.backends.cuda.schedules.walks import power_of_two
from numfuse.backends.cuda.steps import Bind, HostStep, Iterate, Launch, launch, with_temporaries
from numfuse.backends.cuda.thread import THREADS, Row, Thread, coordinates
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.shapes import ceiling
from numfuse.ir.types import BOOL, INDEX, DType, kind_of
from numfuse.loops.ir.expressions import Apply, Position, Slot
from numfuse.loops.ir.program import Swap
from numfuse.ops.elementwise import Elementwise

TILE = 512  # A block sorts so many elements in shared memory.
_MOST_PASSES = 63


def _precedes(thread: Thread, dtype: DType, first: Value, second: Value) -> Value:
    """NumPy's order: NaN is last, and complex numbers go by which parts are NaN before all else."""
    builder, part = thread.builder, types.component_dtype(dtype)

    def test(name: str, kind: DType, *operands: Value) -> Value:
        return maths.apply(builder, thread.frame.options.target, name, kind, operands)

    keys = [(part, first, second)]
    if dtype.kind == "c":
        extract = builder.extract_value
        keys = [(part, extract(first, at), extract(second, at)) for at in (0, 1)]
    if kind_of(dtype) in "fc":
        keys = [(BOOL, test("isnan", part, a), test("isnan", part, b)) for _, a, b in keys] + keys
    verdict = I1(0)
    for kind, a, b in reversed(keys):
        is_tie = builder.and_(verdict, builder.not_(test("less", kind, b, a)))
        verdict = builder.or_(test("less", kind, a, b), is_tie)
    return verdict


def _merge(
    thread: Thread, old: list[Row], new: list[Row], position: Index, length: Index, width: Index
) -> None:
    """Move an element to its place in the union of its run and the neighbouring one.

    `width` is that of the runs, and a power of two. The first of each list holds the keys.
    """
    builder, keys = thread.builder, old[0]
    key, start, is_second = (
        keys[position],
        position & (0 - 2 * width),
        (position & width).differs(0),
    )
    other = builder.minimum(builder.choose(is_second, start, start + width), length)
    with builder.while_loop([other, builder.minimum(other + width, length)]) as search:
        low, high = search.values
        search.require(low < high)
        middle = (low + high) >> 1
        found = keys[middle]
        # Equal keys of the first run stay ahead.
        pair = (maths.select(builder, is_second, *two) for two in ((key, found), (found, key)))
        is_ahead = builder.xor(_precedes(thread, keys.dtype, *pair), is_second)
        search.carry(
            builder.choose(is_ahead, middle + 1, low), builder.choose(is_ahead, high, middle)
        )
    place = start + (position & (width - 1)) + (low - other)
    for source, target in zip(old, new, strict=True):
        target[place] = source[position]


def _sort_tiles(
    source: Slot, rows: Dim, length: Dim, keys: Slot | None, order: Slot | None
) -> Launch:
    """Sorts each piece of a row, up to a tile long. Short rows share a block."""
    piece = min(power_of_two(length), TILE) if isinstance(length, int) else TILE
    pieces = dims.maximum(ceiling(length, piece), 1)
    tiles = ceiling(rows * pieces, TILE // piece)
    dtypes = [source.dtype, INDEX] if order else [source.dtype]

    def emit(thread: Thread) -> None:
        builder, frame = thread.builder, thread.frame
        boards = [thread.shared(dtype, 2 * TILE) for dtype in dtypes]

        def each(tile: Index, phase: str, side: Index, width: Index) -> None:
            with builder.loop(thread.rank, TILE, THREADS) as entries:
                number, position = (
                    tile * (TILE // piece) + entries.index // piece,
                    entries.index % piece,
                )
                row, first = number // frame.dim(pieces), number % frame.dim(pieces) * piece
                size = builder.minimum(frame.dim(length) - first, piece)
                old, new = (
                    [board.after(half + entries.index - position) for board in boards]
                    for half in (side, TILE - side)
                )
                element = row * frame.dim(length) + first + position
                with builder.if_then(builder.and_(row < frame.dim(rows), position < size)):
                    if phase == "load":
                        values = thread.row(source)[element], first + position
                        for board, value in zip(old, values, strict=False):
                            board[position] = value
                    elif phase == "merge":
                        _merge(thread, old, new, position, size, width)
                    else:
                        for slot, board in zip((keys, order), old, strict=False):
                            if slot:
                                thread.row(slot)[element] = board[position]
            thread.wait()

        zero = builder.index(0)
        with builder.loop(thread.block, frame.dim(tiles), thread.blocks) as loop:
            each(loop.index, "load", zero, zero)
            with builder.loop(0, piece.bit_length() - 1, carried=[0, 1]) as passes:
                side, width = passes.values
                each(loop.index, "merge", side, width)
                passes.carry(TILE - side, width * 2)
            each(loop.index, "store", side, zero)

    written = [slot for slot in (keys, order) if slot]
    shape, details = (rows, length), (bool(keys), bool(order))
    return launch("sort", tiles, emit, reads=[source], writes=written, sizes=shape, details=details)


def _merge_runs(old: list[Slot], new: list[Slot], rows: Dim, length: Dim, width: Dim) -> Launch:
    def emit(thread: Thread) -> None:
        frame = thread.frame
        with thread.builder.loop(
            thread.grid_rank, frame.dim(rows * length), thread.grid_size
        ) as loop:
            _, position = coordinates(frame, loop.index, [rows, length])
            before, after = (
                [thread.row(slot).after(loop.index - position) for slot in slots]
                for slots in (old, new)
            )
            _merge(thread, before, after, position, frame.dim(length), frame.dim(width))

    blocks = ceiling(rows * length, THREADS)
    return launch("merge", blocks, emit, reads=old, writes=new, sizes=(rows, length, width))


def sort_rows(
    source: Slot, rows: Dim, length: Dim, keys: Slot | None, order: Slot | None
) -> list[HostStep]:
    """Fill `keys` with the sorted rows, and `order` with where in its row each came from."""
    if dims.nonnegative(TILE - length):
        return [_sort_tiles(source, rows, length, keys, order)]
    dtypes = [source.dtype, INDEX] if order else [source.dtype]
    old, new = ([Slot(dtype, None) for dtype in dtypes] for _ in range(2))
    run = Symbol(1)
    width = dims.of(run)
    body: list[HostStep] = [
        _merge_runs(old, new, rows, length, width),
        *map(Swap, old, new),
        Bind((run,), (Position(2 * width),)),
    ]
    is_not_last = Apply(Elementwise("less"), (Position(2 * width), Position(length)), BOOL)
    results = [slot or spare for slot, spare in zip((keys, order), new, strict=False)]
    steps: list[HostStep] = [
        _sort_tiles(source, rows, length, old[0], old[1] if order else None),
        Bind((run,), (Position(TILE),)),
        Iterate(Symbol(0), _MOST_PASSES, body, is_not_last),
        _merge_runs(old, results, rows, length, width),
    ]
    return with_temporaries(dict.fromkeys([*old, *new], rows * length), steps)
