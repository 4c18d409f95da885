"""Chooses the schedule of each kernel, product and routine."""

from __future__ import annotations

import functools

import numpy as np

from numfuse.backends.codegen.schedule import collapse
from numfuse.backends.cuda.schedules.elementwise import elementwise
from numfuse.backends.cuda.schedules.held_rows import held_rows
from numfuse.backends.cuda.schedules.products import product
from numfuse.backends.cuda.schedules.reductions import reduction
from numfuse.backends.cuda.schedules.rows import Rows, scratch_sizes, suits_rows
from numfuse.backends.cuda.schedules.scans import Scan, scan
from numfuse.backends.cuda.schedules.scatters import scatter
from numfuse.backends.cuda.schedules.sorts import sort_rows
from numfuse.backends.cuda.steps import HostStep, with_temporaries
from numfuse.ir import dims
from numfuse.ir.types import BOOL
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    Position,
    Slot,
    combined,
)
from numfuse.loops.ir.program import Kernel, Nest, Product, RoutineCall, Store
from numfuse.ops.elementwise import Elementwise, Select
from numfuse.ops.indexing import Nonzero
from numfuse.ops.reductions import ArgSort, Extremes, PackBits, Partition, Sort

ROUTINES = (Sort, ArgSort, Partition, Extremes, Nonzero, PackBits, Scan)


def schedule(step: Kernel | Product | RoutineCall, fast_math: bool) -> list[HostStep]:
    alone = functools.partial(_nest, fast_math=fast_math)
    if isinstance(step, Product):
        return product(step, alone)
    if isinstance(step, RoutineCall):
        return _routine(step)
    if suits_rows(step):
        return held_rows(step) or Rows(step).steps()
    return with_temporaries(scratch_sizes(step), (at for nest in step.nests for at in alone(nest)))


def _nest(nest: Nest, fast_math: bool) -> list[HostStep]:
    nest = collapse(nest)
    if nest.reduced:
        return reduction(nest)
    return (scatter(nest, fast_math) if nest.serial else None) or [elementwise(nest)]


def _routine(step: RoutineCall) -> list[HostStep]:
    source, result, (length,) = step.slots[0], step.slots[-1], step.item_shapes[0]
    match step.op:
        case Sort() | Partition(gives_order=False):
            return sort_rows(source, step.count, length, result, None)
        case ArgSort() | Partition():
            return sort_rows(source, step.count, length, None, result)
        case Extremes() as op:
            return _extremes(step, op)
        case Scan(combine):
            return scan(combine, source, result, step.count, length)
        case Nonzero():
            return scan("add", source, result, 1, length, positions=step.item_shapes[-1][0])
    assert isinstance(step.op, PackBits)
    return [elementwise(collapse(_packing(step, step.op.is_big)))]


def _extremes(step: RoutineCall, op: Extremes) -> list[HostStep]:
    (source, result), ((length,), (count,)) = step.slots, step.item_shapes
    whole, row, column = Slot(result.dtype, None), dims.axis(0), dims.axis(1)
    keys, order = (None, whole) if op.gives_order else (whole, None)
    found = Load(Place.flat(whole, row * length + (length - count) * op.is_largest + column))
    copy = Nest((step.count, count), (Store(Place.flat(result, row * count + column), found),))
    steps = [*sort_rows(source, step.count, length, keys, order), elementwise(collapse(copy))]
    return with_temporaries({whole: step.count * length}, steps)


def _packing(step: RoutineCall, is_big: bool) -> Nest:
    (source, result), ((length,), (size,)) = step.slots, step.item_shapes
    row, byte, dtype = dims.axis(0), dims.axis(1), np.dtype(np.uint8)
    bits: list[Expression] = []
    for bit in range(8):
        position = 8 * byte + bit
        is_inside = Apply(Elementwise("less"), (Position(position), Position(length)), BOOL)
        element = Load(Place.flat(source, row * length + dims.minimum(position, length - 1)))
        choices = Literal(128 >> bit if is_big else 1 << bit, dtype), Literal(0, dtype)
        bits.append(Apply(Select(), (combined("bitwise_and", is_inside, element), *choices), dtype))
    packed = functools.reduce(functools.partial(combined, "bitwise_or"), bits)
    return Nest((step.count, size), (Store(Place.flat(result, row * size + byte), packed),))
