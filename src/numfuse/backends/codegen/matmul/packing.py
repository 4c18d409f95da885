"""Copies parts of matrices into the layouts that the inner loops read."""

from __future__ import annotations

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import I32, I64, POINTER, Builder, Index, Value
from numfuse.backends.codegen.matmul.machine import Machine, prefetch, shuffle

_AHEAD = 16  # How many rows or columns early a source is prefetched.
_COPY = [POINTER, I64, I64, POINTER, I64, I64, I64, I64]


def emit_copy(machine: Machine) -> Value:
    """`copy(out, out_row, out_column, source, source_row, source_column, rows, columns)`.

    It takes any strides, but is fast only for contiguous rows.
    """
    builder = machine.function("copy", _COPY)
    out, out_row, out_column, source, source_row, source_column, rows, columns = builder.arguments
    with builder.if_then(builder.and_(out_column.equals(1), source_column.equals(1))):
        with builder.loop(0, rows) as down:
            to = machine.at(builder, out, down.index * out_row)
            start = machine.at(builder, source, down.index * source_row)
            builder.call_named("memcpy", POINTER, to, start, columns * machine.itemsize)
        builder.ret_void()
    with builder.loop(0, rows) as down, builder.loop(0, columns) as across:
        row, column = down.index, across.index
        element = builder.read(machine.element, source, row * source_row + column * source_column)
        builder.write(element, out, row * out_row + column * out_column)
    return builder.finish()


def emit_gather(machine: Machine, copy: Value) -> Value:
    """`gather(out, out_row, source, source_row, source_column, rows, columns)`.

    It makes rows contiguous, and is fast where the source's columns are.
    """
    builder = machine.function("gather", [POINTER, I64, POINTER, I64, I64, I64, I64])
    out, out_row, source, source_row, source_column, rows, columns = builder.arguments
    # More columns at once than this would evict each other when their stride is a power of two.
    width = min(machine.lanes, 32 // machine.itemsize)
    height = min(machine.lanes, 16 // machine.itemsize)
    fast_rows = rows // height * height
    fast_columns = builder.choose(source_row.equals(1), columns // width * width, 0)
    with builder.loop(0, fast_columns, width) as across:
        sources = [
            machine.at(builder, source, (across.index + column) * source_column)
            for column in range(width)
        ]
        with builder.loop(0, fast_rows, height) as down:
            for column in sources:
                prefetch(builder, machine.at(builder, column, down.index + _AHEAD * source_column))
            vectors = _load_transposed(machine, builder, sources, down.index, height)
            for row, vector in enumerate(vectors):
                machine.store(builder, vector, out, (down.index + row) * out_row + across.index)

    def copy_rest(row: Value, column: Value, column_stop: Index) -> None:
        to = machine.at(builder, out, out_row * row + column)
        start = machine.at(builder, source, source_row * row + source_column * column)
        shape = [rows - row, column_stop - column]
        with builder.if_then(builder.and_(shape[0] > 0, shape[1] > 0)):
            builder.call(copy, [to, out_row, I64(1), start, source_row, source_column, *shape])

    copy_rest(fast_rows, 0, fast_columns)
    copy_rest(0, fast_columns, columns)
    return builder.finish()


def _load_transposed(
    machine: Machine, builder: Builder, columns: list[Value], row: Index, height: int
) -> list[Value]:
    """Read `height` elements of each column, as `height` rows.

    Loads fill each 16-byte half of a vector, so the shuffles never cross halves, which is cheap.
    """
    piece = ir.VectorType(machine.element, height)
    vectors = [
        builder.load(machine.at(builder, column, row), typ=piece, align=machine.itemsize)
        for column in columns
    ]
    width = len(columns)
    if width > height:
        pairs = zip(vectors[:height], vectors[height:], strict=True)
        vectors = [shuffle(builder, low, high, range(width)) for low, high in pairs]
    half = height // 2
    interleavings = [
        [
            base + start + lane + side
            for base in range(0, width, height)
            for lane in range(half)
            for side in (0, width)
        ]
        for start in (0, half)
    ]
    for _ in range(height.bit_length() - 1):
        vectors = [
            shuffle(builder, vectors[index], vectors[index + half], lanes)
            for index in range(half)
            for lanes in interleavings
        ]
    return vectors


def emit_pack(machine: Machine, gather: Value, width: int) -> Value:
    """`pack(out, panel_stride, b, row_stride, column_stride, rows, columns)`.

    It cuts a block of B into contiguous panels of `width` columns. The last is padded with zeros,
    because stale subnormal numbers there could slow the arithmetic.
    """
    builder = machine.function("pack", [POINTER, I64, POINTER, I64, I64, I64, I64])
    out, panel_stride, b, row_stride, column_stride, rows, columns = builder.arguments
    whole, rest = columns // width, columns % width
    last = machine.at(builder, out, whole * panel_stride)
    offsets = range(0, width, machine.lanes)
    with builder.if_then(column_stride.equals(1)):
        with builder.loop(0, rows) as down, builder.loop(0, whole) as panels:
            source = machine.at(builder, b, down.index * row_stride + panels.index * width)
            to = machine.at(builder, out, panels.index * panel_stride + down.index * width)
            for offset in range(0, width, machine.line):
                prefetch(builder, machine.at(builder, source, _AHEAD * row_stride + offset))
            for offset in offsets:
                machine.store(builder, machine.load(builder, source, offset), to, offset)
        with builder.if_then(rest > 0), builder.loop(0, width, machine.lanes) as across:
            mask = machine.first_lanes(builder, rest - across.index)
            source = machine.at(builder, b, whole * width + across.index)
            with builder.loop(0, rows) as down:
                vector = machine.load(builder, source, down.index * row_stride, mask)
                machine.store(builder, vector, last, down.index * width + across.index)
        builder.ret_void()
    with builder.if_then(rest > 0):
        builder.call_named("memset", POINTER, last, I32(0), rows * (width * machine.itemsize))
    with builder.loop(0, builder.ceil_divide(columns, width)) as panels:
        column = panels.index * width
        to = machine.at(builder, out, panels.index * panel_stride)
        source = machine.at(builder, b, column * column_stride)
        count = builder.minimum(columns - column, width)
        builder.call(gather, [to, I64(width), source, row_stride, column_stride, rows, count])
    return builder.finish()
