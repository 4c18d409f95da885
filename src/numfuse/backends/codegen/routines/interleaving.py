"""Copies items to where they lie side by side, and back: see `loops.passes.tiling.interleaving`."""

from __future__ import annotations

from collections.abc import Iterator

from numfuse.backends.codegen.llvm.builder import Value
from numfuse.backends.codegen.llvm.vectors import Access, Lanes, transposed
from numfuse.backends.codegen.routines.function import BufferView, Function, Size
from numfuse.loops.passes.tiling.interleaving import Interleave

_MOST_UNROLLED = 2  # Squares.


def interleave(function: Function, op: Interleave, rows: BufferView, columns: BufferView) -> None:
    """A square at a time. Idle lanes repeat the last row, which is therefore stored last."""
    builder, dtype = function.builder, rows.dtype
    (count, pitch), (length, lanes) = rows.shape, columns.shape
    # Wider squares would take twice the code.
    width = 1 if dtype.kind == "c" else min(lanes, function.target.lanes(8))

    if isinstance(pitch, int) and pitch == length == 1:
        with builder.if_then(builder.index(count).equals(lanes), likely=True):
            own, mirror = (array.part(0, lanes) for array in (rows, columns))
            source, destination = (mirror, own) if op.is_undone else (own, mirror)
            destination.copy_from(source)
            function.leave()
        width = 1

    whole = Access(builder, dtype, Lanes(width, width))

    def parts() -> Iterator[tuple[Size, int]]:
        """The start and the length of each square's rows."""
        full = length - length % width
        if full > _MOST_UNROLLED * width:
            with builder.loop(0, full, width) as loop:
                yield loop.index, width
        else:
            yield from ((start, width) for start in range(0, full, width))
        if length > full:
            yield full, length - full

    with builder.loop(0, count if op.is_undone else lanes, width) as groups:
        first = groups.index
        numbers: list[Size] = [first + lane for lane in range(width)]
        if not (isinstance(count, int) and count == lanes):
            numbers = [builder.minimum(number, count - 1) for number in numbers]
        starts = [rows.part(number * pitch, length) for number in numbers]
        for start, active in parts():
            part = Access(builder, dtype, Lanes(width, active))
            places = [columns.pointer((start + at) * lanes + first) for at in range(active)]
            vectors: list[Value]
            if op.is_undone:
                vectors = [whole.load(place, 1) for place in places]
                vectors = transposed(builder, vectors + vectors[:1] * (width - active))
                for row, vector in reversed(list(zip(starts, vectors, strict=True))):
                    part.store(vector, row.pointer(start), 1)
            else:
                vectors = transposed(builder, [part.load(row.pointer(start), 1) for row in starts])
                for place, vector in zip(places, vectors, strict=False):
                    whole.store(vector, place, 1)
