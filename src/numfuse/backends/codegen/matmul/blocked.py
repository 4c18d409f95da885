"""The general product.

A task packs a block of B, which stays in the level 2 cache, and passes strips of A over it. A strip
stays in the level 1 cache, and is read where it lies if its rows are contiguous. Meanwhile the
tiles prefetch the next strip, and the source of the next block.

A very deep product packs half as much of B, and saves its compensated totals in the other half.
"""

from __future__ import annotations

from typing import NamedTuple

from numfuse.backends.codegen.llvm.builder import I1, I64, POINTER, VOID, Builder, Index, Value
from numfuse.backends.codegen.matmul.compensation import MOST_PLAIN_STEPS, Compensation
from numfuse.backends.codegen.matmul.descriptor import Gemm, Matrix
from numfuse.backends.codegen.matmul.machine import CACHE_LINE, SPARE_BYTES, Machine, block_bytes
from numfuse.backends.codegen.matmul.packing import emit_copy, emit_gather, emit_pack
from numfuse.backends.codegen.matmul.tasks import Method, TaskBlock, finish
from numfuse.backends.codegen.matmul.tile import TILE_PARAMETERS, Tile, emit_tile

_HEIGHT = 6
_SHORT_HEIGHT = 4  # With both heights, every even number of rows from 4 is covered exactly.
_DEPTH = 256
_MOST_ROWS = 1024
_MOST_COLUMNS = 1024
_GATHERED_ROWS = 48
_CACHE_WAY_BYTES = 4096
_SPREAD_TILES = 4  # Fewer tiles than this do not repay copying a strip.

# The price of packing B, in rows of arithmetic, and of reading A, in columns.
_PACKING_ROWS = 12
_READING_COLUMNS = 8
_SHARING_COLUMNS = 16  # Threads that work side by side contend for the lines at their border.


class _Strip(NamedTuple):
    """The arguments of the function that computes one row of tiles."""

    depth: Value
    rows: Value
    columns: Value
    a: Value
    a_stride: Value
    panels: Value
    panel_stride: Value
    c: Value
    c_stride: Value
    accumulate: Value
    upcoming: Value  # The words of an `_Upcoming`, which the strip advances.


_STRIP = _Strip(I64, I64, I64, POINTER, I64, POINTER, I64, POINTER, I64, I1, POINTER)


class _Upcoming(NamedTuple):
    """What remains to prefetch of the next block of B, as evenly spaced runs of bytes."""

    start: Value
    gap: Value
    step: Value
    runs: Value
    wait: Value  # Tiles to pass first: what is fetched too early is evicted again.


_UPCOMING = _Upcoming(POINTER, I64, I64, I64, I64)


class Blocked(Method):
    row_unit = 2

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.vectors = 4 if machine.target.vector_registers == 32 else 2
        self.width = self.vectors * machine.lanes
        self.column_unit = max(16, self.width)
        self.thread_work = machine.lanes << 15
        self.copy = emit_copy(machine)
        self.gather = emit_gather(machine, self.copy)
        self.pack = emit_pack(machine, self.gather, self.width)
        self.strip = self._emit_strip()
        self.compensation = Compensation(machine)

    def _block_depth(self, builder: Builder, product: Gemm) -> Index:
        """Equal steps through the depth. They alone fix the order of summation."""
        depth = builder.maximum(product.depth, 1)
        return builder.round_up(builder.ceil_divide(depth, builder.ceil_divide(depth, _DEPTH)), 16)

    def grid(
        self, builder: Builder, product: Gemm, batches: Index, threads: Index
    ) -> tuple[Index, Index]:
        """Try each way to share the threads between rows and columns, and keep the quickest."""
        capacity = block_bytes(self.machine.target) // self.machine.itemsize
        is_deep = builder.index(product.depth) > MOST_PLAIN_STEPS * _DEPTH
        room = builder.choose(is_deep, capacity // 2, capacity)
        step = self._block_depth(builder, product)
        widest = builder.minimum(room // step, _MOST_COLUMNS)
        column_units = builder.ceil_divide(product.columns, self.column_unit)
        row_units = builder.ceil_divide(product.rows, self.row_unit)
        fewest_columns = builder.ceil_divide(column_units, widest // self.column_unit)
        fewest_rows = builder.ceil_divide(product.rows, builder.choose(is_deep, step, _MOST_ROWS))
        with builder.loop(1, threads + 1, 1, [1 << 62, 1, 1]) as search:
            row_parts = builder.minimum(builder.round_up(fewest_rows, search.index), row_units)
            across = builder.ceil_divide(threads, row_parts * batches)
            column_parts = builder.minimum(builder.round_up(fewest_columns, across), column_units)
            rounds = builder.ceil_divide(batches * row_parts * column_parts, threads)
            height = builder.ceil_divide(product.rows, row_parts) + _PACKING_ROWS
            units = builder.ceil_divide(column_units * rounds, column_parts)
            cost = height * (units * self.column_unit + rounds * _READING_COLUMNS)
            cost += height * builder.choose(across > 1, _SHARING_COLUMNS, 0)
            better = cost < search.values[0]
            pairs = zip([cost, row_parts, column_parts], search.values, strict=True)
            search.carry(*(builder.choose(better, new, old) for new, old in pairs))
        return search.values[1], search.values[2]

    def compute(
        self,
        builder: Builder,
        product: Gemm,
        block: TaskBlock,
        following: TaskBlock,
        scratch: Value,
    ) -> None:
        machine, a, b = self.machine, product.a, product.b
        step = self._block_depth(builder, product)
        # An odd line between panels, and between rows, spreads them over the cache's sets.
        panel_stride = step * self.width + machine.line
        gathered_stride = _DEPTH + machine.line
        gathered_bytes = _GATHERED_ROWS * gathered_stride * machine.itemsize
        assert gathered_bytes + _MOST_COLUMNS // self.width * CACHE_LINE <= SPARE_BYTES
        gathered, panels = scratch, builder.offset(scratch, gathered_bytes)
        in_place = builder.index(a.column_stride).equals(1)
        a_stride = builder.choose(in_place, a.row_stride, gathered_stride)
        group = builder.choose(in_place, block.rows, _GATHERED_ROWS)
        saved = builder.offset(scratch, SPARE_BYTES + block_bytes(machine.target) // 2)
        step_count = builder.ceil_divide(product.depth, step)
        # In a triangle, row `i` of the block needs `i + lead` of its columns.
        is_triangle = builder.index(product.triangle).differs(0)
        lead = builder.choose(is_triangle, block.row - block.column + 1, block.columns)
        first_row = builder.maximum(1 - lead, 0)
        extent = builder.choose(first_row < block.rows, builder.maximum(product.depth, 1), 0)

        # With no depth, one empty step stores the zeros.
        with builder.loop(0, extent, step) as steps:
            start, number = steps.index, steps.index // step
            depth = builder.minimum(product.depth - start, step)
            is_last = start + step >= product.depth
            source = machine.at(builder, block.b, start * b.row_stride)
            strides = [b.row_stride, b.column_stride]
            builder.call(self.pack, [panels, panel_stride, source, *strides, depth, block.columns])
            next_b = builder.choose(
                is_last, following.b, machine.at(builder, source, step * b.row_stride)
            )
            next_depth = builder.minimum(product.depth, step)
            plan = self._plan_prefetch(builder, product, block, next_b, next_depth, depth)
            upcoming = builder.words(plan)

            with builder.loop(first_row, block.rows, group) as groups:
                count = builder.minimum(block.rows - groups.index, group)
                corner = groups.index * a.row_stride + start * a.column_stride
                source = machine.at(builder, block.a, corner)
                with builder.if_then(builder.not_(in_place)):
                    strides = [a.row_stride, a.column_stride]
                    builder.call(self.gather, [gathered, a_stride, source, *strides, count, depth])
                source = builder.choose(in_place, source, gathered)
                with builder.while_loop([0]) as strips:
                    (done,) = strips.values
                    strips.require(done < count)
                    rows = _strip_height(builder, count - done)
                    row = groups.index + done
                    needed = row + rows - 1 + lead + (self.width // 2 - 1) & -(self.width // 2)
                    strip = _Strip(
                        depth=depth,
                        rows=rows,
                        columns=builder.minimum(block.columns, needed),
                        a=machine.at(builder, source, done * a_stride),
                        a_stride=a_stride,
                        panels=panels,
                        panel_stride=panel_stride,
                        c=machine.at(builder, block.c, row * product.c.row_stride),
                        c_stride=product.c.row_stride,
                        accumulate=start > 0,
                        upcoming=upcoming,
                    )
                    builder.call(self.strip, strip)
                    self.compensation.after_step(
                        builder,
                        number,
                        step_count,
                        Matrix(strip.c, strip.c_stride, 1),
                        Matrix(machine.at(builder, saved, row * block.columns), block.columns, 1),
                        (rows, block.columns),
                    )
                    with builder.if_then(is_last):
                        finish(builder, product, block, row, rows)
                    strips.carry(done + rows)

    def _plan_prefetch(
        self,
        builder: Builder,
        product: Gemm,
        block: TaskBlock,
        start: Value,
        next_depth: Index,
        depth: Index,
    ) -> _Upcoming:
        itemsize = self.machine.itemsize
        by_rows = builder.index(product.b.column_stride).equals(1)
        gap = builder.choose(by_rows, product.b.row_stride, product.b.column_stride) * itemsize
        runs = builder.choose(by_rows, next_depth, block.columns)
        length = builder.choose(by_rows, block.columns, next_depth) * itemsize + CACHE_LINE
        step = builder.minimum(
            length // builder.maximum(depth // self.machine.unroll, 1), CACHE_LINE
        )
        tiles = block.rows // _HEIGHT * builder.ceil_divide(block.columns, self.width)
        return _Upcoming(start, gap, step, runs, tiles - runs // 2)

    def _emit_strip(self) -> Value:
        machine, width = self.machine, self.width
        tall, short = (
            emit_tile(machine, height, self.vectors, width) for height in (_HEIGHT, _SHORT_HEIGHT)
        )
        builder = machine.function("strip", _STRIP)
        strip = _Strip(*builder.arguments)
        wide = builder.select(strip.rows > _SHORT_HEIGHT, tall, short)
        edge = self._emit_edge()
        a, a_stride = self._spread(builder, strip)
        start, gap, step, runs, wait = (
            builder.read(type, strip.upcoming, position) for position, type in enumerate(_UPCOMING)
        )
        count = builder.ceil_divide(strip.columns, width)
        with builder.loop(0, count, 1, [start, runs, wait]) as tiles:
            start, runs, wait = tiles.values
            panel = machine.at(builder, strip.panels, tiles.index * strip.panel_stride)
            active = builder.and_(wait <= 0, runs > 0)
            next_row = strip.rows + builder.minimum(tiles.index, _HEIGHT - 1)
            tile = Tile(
                depth=strip.depth,
                rows=strip.rows,
                a=a,
                a_stride=a_stride,
                panel=panel,
                c=machine.at(builder, strip.c, tiles.index * width),
                c_stride=strip.c_stride,
                accumulate=strip.accumulate,
                next_a=machine.at(builder, strip.a, next_row * strip.a_stride),
                next_b=builder.choose(active, start, a),
                next_b_gap=builder.choose(active, gap, 0),
                next_b_step=builder.choose(active, step, 0),
            )
            columns = strip.columns - tiles.index * width
            with builder.if_else(columns >= width) as (whole, partial):
                with whole:
                    builder.call_pointer(wide, VOID, *tile)
                with partial:
                    builder.call(edge, [wide, columns, *tile])
            moved = builder.choose(active, 2, 0)
            tiles.carry(builder.offset(start, moved * gap), runs - moved, wait - 1)
        for name, value in zip(("start", "runs", "wait"), tiles.values, strict=True):
            builder.write(value, strip.upcoming, _Upcoming._fields.index(name))
        return builder.finish()

    def _spread(self, builder: Builder, strip: _Strip) -> tuple[Value, Value]:
        """The strip of A and its stride: a copy, if its rows would compete for one cache set."""
        machine = self.machine
        stride = _DEPTH + machine.line
        buffer = builder.stack(machine.element, _HEIGHT * stride, align=CACHE_LINE)
        collides = (strip.a_stride * machine.itemsize & _CACHE_WAY_BYTES - 1).equals(0)
        copies = builder.and_(collides, strip.columns >= _SPREAD_TILES * self.width)
        copies = builder.and_(copies, (strip.depth & machine.lanes - 1).equals(0))
        with builder.if_then(copies), builder.loop(0, strip.rows) as down:
            source = machine.at(builder, strip.a, down.index * strip.a_stride)
            row = machine.at(builder, buffer, down.index * stride)
            with builder.loop(0, strip.depth, machine.lanes) as along:
                machine.store(builder, machine.load(builder, source, along.index), row, along.index)
        a = builder.choose(copies, buffer, strip.a)
        return a, builder.choose(copies, stride, strip.a_stride)

    def _emit_edge(self) -> Value:
        """`edge(tile_function, columns, *tile)` computes a partial tile, through a whole one."""
        machine, width = self.machine, self.width
        builder = machine.function("edge", [POINTER, I64, *TILE_PARAMETERS])
        function, columns, *arguments = builder.arguments
        tile = Tile(*arguments)
        buffer = builder.stack(machine.element, _HEIGHT * width, align=CACHE_LINE)
        in_c, in_buffer = [tile.c, tile.c_stride, I64(1)], [buffer, I64(width), I64(1)]
        with builder.if_then(tile.accumulate):
            builder.call(self.copy, [*in_buffer, *in_c, tile.rows, columns])
        advance: Value = I64(width)
        if self.vectors > 2:
            # Up to half of a wide tile is quicker to compute one vector at a time.
            is_narrow = columns <= width // 2
            narrow = builder.offset(emit_tile(machine, _HEIGHT, 1, width), 0)
            function = builder.select(is_narrow, narrow, function)
            advance = builder.choose(is_narrow, machine.lanes, width)
        with builder.loop(0, columns, advance) as parts:
            panel, c = (machine.at(builder, base, parts.index) for base in (tile.panel, buffer))
            builder.call_pointer(function, VOID, *tile._replace(panel=panel, c=c, c_stride=width))
        builder.call(self.copy, [*in_c, *in_buffer, tile.rows, columns])
        return builder.finish()


def _strip_height(builder: Builder, remaining: Index) -> Index:
    """Eight rows make two short strips, which waste less than a tall one and a short one."""
    two_short = builder.and_(remaining > _HEIGHT, remaining <= 2 * _SHORT_HEIGHT)
    return builder.minimum(remaining, builder.choose(two_short, _SHORT_HEIGHT, _HEIGHT))
