"""The innermost loop: one tile of C, held in registers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from numfuse.backends.codegen.llvm.builder import I1, I64, POINTER, Builder, Value
from numfuse.backends.codegen.matmul.machine import Machine, prefetch


class Tile(NamedTuple):
    """The arguments of a tile function."""

    depth: Value
    rows: Value  # May be fewer than the tile has.
    a: Value  # Its rows are contiguous.
    a_stride: Value
    panel: Value
    c: Value
    c_stride: Value
    accumulate: Value  # Add to C, rather than replace it.
    # Memory that is needed soon is prefetched a little at a time, so that the loop never stalls.
    next_a: Value  # One row of `depth` elements.
    next_b: Value  # Two runs, which advance by `next_b_step` bytes in each unrolled iteration.
    next_b_gap: Value
    next_b_step: Value


TILE_PARAMETERS = Tile(
    I64, I64, POINTER, I64, POINTER, POINTER, I64, I1, POINTER, POINTER, I64, I64
)


def emit_tile(machine: Machine, height: int, vectors: int, panel_width: int) -> Value:
    """A function that multiplies `height` rows of A by the first `vectors` vectors of a panel."""
    builder = machine.function(f"tile{height}x{vectors}", TILE_PARAMETERS)
    tile = Tile(*builder.arguments)
    # Rows past the end repeat the last one, so they store the same values to the same place.
    rows = [builder.minimum(row, tile.rows - 1) for row in range(height)]
    a_rows = [machine.at(builder, tile.a, row * tile.a_stride) for row in rows]
    c_rows = [machine.at(builder, tile.c, row * tile.c_stride) for row in rows]
    width = vectors * machine.lanes
    offsets = range(0, width, machine.lanes)
    for c_row in c_rows:
        for offset in (*range(0, width, machine.line), width - 1):
            prefetch(builder, machine.at(builder, c_row, offset))

    def steps(start: Value, count: int, totals: list[Value]) -> list[Value]:
        sources = [machine.at(builder, a_row, start) for a_row in a_rows]
        panel = machine.at(builder, tile.panel, start * panel_width)
        for step in range(count):
            b = [machine.load(builder, panel, step * panel_width + offset) for offset in offsets]
            totals = list(_update(machine, builder, sources, step, b, iter(totals)))
        return totals

    unrolled = tile.depth & -machine.unroll
    zeros = [machine.vector(None)] * (height * vectors)
    with builder.loop(0, unrolled, machine.unroll, [tile.next_b, *zeros]) as main:
        next_b, *totals = main.values
        prefetch(builder, machine.at(builder, tile.next_a, main.index), level=2)
        prefetch(builder, next_b, level=2)
        prefetch(builder, builder.offset(next_b, tile.next_b_gap), level=2)
        main.carry(
            builder.offset(next_b, tile.next_b_step), *steps(main.index, machine.unroll, totals)
        )
    with builder.loop(unrolled, tile.depth, 1, main.values[1:]) as tail:
        tail.carry(*steps(tail.index, 1, tail.values))

    places = [machine.at(builder, c_row, offset) for c_row in c_rows for offset in offsets]

    def store(totals: list[Value]) -> None:
        for total, place in zip(totals, places, strict=True):
            machine.store(builder, total, place)
        builder.ret_void()

    with builder.if_then(tile.accumulate):
        # Every load comes before any store, since rows may repeat.
        pairs = zip(tail.values, places, strict=True)
        store([builder.fadd(total, machine.load(builder, place)) for total, place in pairs])
    store(tail.values)
    return builder.function


def _update(
    machine: Machine,
    builder: Builder,
    a_rows: list[Value],
    step: int,
    b: list[Value],
    totals: Iterator[Value],
) -> Iterator[Value]:
    """Add the outer product of one column of A and one row of B."""
    for a_row in a_rows:
        scale = machine.broadcast(builder, a_row, step)
        for vector in b:
            yield machine.multiply_add(builder, scale, vector, next(totals))
