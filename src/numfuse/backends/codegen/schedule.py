"""Chooses how one thread runs a nest: which axis is a vector, how wide, and what is unrolled.

For `x.sum(axis=0)`, vectors along the reduced axis would gather from distant rows. Vectors along
the other axis load neighbours and need no folding of lanes, so their estimate is lower, and wins.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.llvm.types import component_dtype
from numfuse.backends.codegen.llvm.vectors import LONGEST_SHUFFLED_STRIDE
from numfuse.ir import dims
from numfuse.ir.dims import Application, Dim
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import guess, is_input_size
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import (
    Apply,
    Place,
    Position,
    Rewriter,
    axes_in,
    axis_symbol,
    cost,
    is_stretch,
    stride,
)
from numfuse.loops.ir.program import Nest, Store

_WIDEST = 64
_SHORT_AXIS = 4
_JAMMED = 4
_LONG_STRIDE = 8
_LONG_SCAN = 32  # The processor overlaps shorter ones by itself.
_ACCUMULATORS = 8
_LIGHT_BODY = 16
_LARGEST_UNROLLED = 120  # In expressions.


@dataclass(frozen=True)
class Schedule:
    """Free axes run in their order, outside the reduced ones."""

    nest: Nest
    axis: int | None = None  # The one that runs in vectors.
    lanes: int = 1  # In one register.
    width: int = 1  # In one step of the main loop.
    # Whether each store is the only one to its row, which the last axis runs along in order.
    is_scan: bool = False
    is_compact: bool = False  # Whether every step is masked, so that one loop does for any size.


def volume(nest: Nest, axes: Iterable[int]) -> int:
    return math.prod(max(1, guess(nest.sizes[axis])) for axis in axes)


def free_axes(nest: Nest) -> list[int]:
    return [axis for axis in range(len(nest.sizes)) if axis not in nest.reduced]


def collapse(nest: Nest) -> Nest:
    """Drop axes of size 1, and join neighbours that every index runs through evenly."""
    groups: list[list[int]] = []
    for axis, size in enumerate(nest.sizes):
        if size == 1 and not (nest.reduced and axis == max(nest.reduced)):
            continue
        if groups and _continues(nest, groups[-1][-1], axis):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if len(groups) == len(nest.sizes):
        return nest
    sizes = tuple(dims.product(nest.sizes[axis] for axis in group) for group in groups)
    return nest.renumbered([group[-1] for group in groups], sizes, {})


def _continues(nest: Nest, outer: int, inner: int) -> bool:
    if any((outer in marked) != (inner in marked) for marked in (nest.reduced, nest.serial)):
        return False
    for index in nest.indexes:
        slow, fast = (dims.coefficient(index, axis_symbol(axis)) for axis in (outer, inner))
        if slow is None or fast is None or slow != fast * nest.sizes[inner]:
            return False
    return True


def register_lanes(nest: Nest, target: Target) -> int:
    nodes = [node for node in nest.expressions if not isinstance(node, Position)]
    dtypes = [node.dtype for node in nodes if cost(node)]
    dtypes += [store.place.slot.dtype for store in nest.stores if not store.label]
    return target.lanes(max((component_dtype(dtype).itemsize for dtype in dtypes), default=8))


def vector_axis(nest: Nest, target: Target) -> int | None:
    """The axis along which vectors take the fewest instructions, if any beats scalar code."""
    lanes = register_lanes(nest, target)
    axes = [axis for axis in range(len(nest.sizes)) if axis not in nest.serial and lanes > 1]
    candidates = [*(axis for axis in reversed(axes) if nest.sizes[axis] != 1), None]
    return min(candidates, key=lambda axis: _instructions(nest, axis, lanes))


def _instructions(nest: Nest, axis: int | None, lanes: int) -> float:
    """An estimate for each point of the nest."""
    order = [*free_axes(nest), *sorted(nest.reduced, key=lambda at: (at == axis, at))]
    total = float(sum(cost(node) for node in nest.expressions if isinstance(node, Apply)) + 1)
    for place in nest.places:
        step = 0 if axis is None else stride(place.offset, axis)
        if step in (0, 1) or is_stretch(step):
            price = 1.0
        elif (
            isinstance(step, int)
            and abs(step) <= LONGEST_SHUFFLED_STRIDE
            and (place in nest.loads or _fills_gaps(nest, place, step))
        ):
            price = 1.0 + 1.5 * abs(step)
        else:
            price = 2.0 * lanes
        moving = axes_in(place.offset)
        innermost = max((order.index(at) for at in moving), default=-1)
        total += price / volume(nest, order[innermost + 1 :])
    if axis is None:
        # A scalar reduction waits for each addition in turn.
        return total + 3 * bool(nest.reduced)
    size = max(1, guess(nest.sizes[axis]))
    total *= math.ceil(size / lanes) / size
    if axis in nest.reduced:
        total += 3 * lanes.bit_length() * len(nest.stores) / volume(nest, nest.reduced)
    return total


def _fills_gaps(nest: Nest, place: Place, step: int) -> bool:
    """Whether what lies between a vector's lanes is stored too, once short axes are unrolled."""
    count = sum(store.place.slot is place.slot for store in nest.stores)
    inner = [axis for axis in free_axes(nest) if stride(place.offset, axis) == 1]
    return count * volume(nest, inner) == step


def estimate(nest: Nest, target: Target) -> float:
    """Roughly how many instructions the whole nest takes."""
    nest = collapse(nest)
    each = _instructions(nest, vector_axis(nest, target), register_lanes(nest, target))
    return each * volume(nest, range(len(nest.sizes)))


def schedules(nest: Nest, target: Target, is_minor: bool = False) -> list[Schedule]:
    """The nest in one part, or in two if unrolling its rows may leave some over.

    One that `is_minor` gets the least code that still has vectors.
    """
    nest = collapse(nest)
    axis = vector_axis(nest, target)
    lanes = register_lanes(nest, target)
    if is_minor:
        return [_compact(nest, axis, lanes)]
    if axis is not None and (across := _squared_axis(nest, axis, lanes)) is not None:
        squares, rest = _whole_and_rest(nest, across, lanes)
        return [_schedule(squares, axis, lanes), _compact(rest, axis, lanes)]
    rows = _chained_rows(nest) if axis is None else _jammed_axis(nest, axis)
    if rows is None or _is_multiple(size := nest.sizes[rows], _JAMMED) or _is_few(size):
        return [_schedule(nest, axis, lanes)]
    return [_schedule(part, axis, lanes) for part in _whole_and_rest(nest, rows, _JAMMED)]


def _compact(nest: Nest, axis: int | None, lanes: int) -> Schedule:
    return Schedule(nest) if axis is None else Schedule(nest, axis, lanes, lanes, is_compact=True)


def _squared_axis(nest: Nest, vector: int, lanes: int) -> int | None:
    """The transposed axis, if it is of a run-time size that may not be made of whole squares."""
    across = transposed_axis(nest, vector)
    if across is None or lanes * len(nest.expressions) > _LARGEST_UNROLLED:
        return None
    size = nest.sizes[across]
    is_open = any(map(is_input_size, dims.symbols(size))) and guess(size) >= lanes
    return across if is_open and not _is_multiple(size, lanes) else None


def _whole_and_rest(nest: Nest, axis: int, factor: int) -> tuple[Nest, Nest]:
    size = nest.sizes[axis]
    whole = factor * dims.floordiv(size, factor)
    return _part(nest, axis, 0, whole), _part(nest, axis, whole, size - whole)


def _is_few(rows: Dim) -> bool:
    """Whether a second part would not repay its code. A run-time size is mostly a whole tile's."""
    return rows < 2 * _JAMMED if isinstance(rows, int) else at_most(rows, _JAMMED - 1)


def _chained_rows(nest: Nest) -> int | None:
    """The rows of a scan. Each step waits for the last, but those of several rows can overlap."""
    last = len(nest.sizes) - 1
    if last < 1 or nest.serial != {last} or guess(nest.sizes[last]) < _LONG_SCAN:
        return None
    return last - 1 if all(stride(store.place.offset, last) for store in nest.stores) else None


def _is_scan(nest: Nest) -> bool:
    store, last = nest.stores[0], len(nest.sizes) - 1
    if len(nest.stores) > 1 or nest.reduced or nest.serial != {last} or kept.masks(store):
        return False
    return not store.place.indirections and stride(store.place.offset, last) in (1, -1)


def _part(nest: Nest, axis: int, start: Dim, size: Dim) -> Nest:
    axes = [dims.axis(at) + (start if at == axis else 0) for at in range(len(nest.sizes))]
    return nest.rewritten(Rewriter(axes), (*nest.sizes[:axis], size, *nest.sizes[axis + 1 :]))


def _schedule(nest: Nest, axis: int | None, lanes: int) -> Schedule:
    if axis is None:
        rows, is_scan = _chained_rows(nest), _is_scan(nest)
        if rows is not None and _can_unroll(nest, rows, _JAMMED):
            nest = _unrolled(nest, rows, _JAMMED)
        return Schedule(nest, is_scan=is_scan)
    across = transposed_axis(nest, axis)
    if across is not None and _can_unroll(nest, across, lanes):
        # The evaluator turns the loads of such a square into whole rows and shuffles.
        return Schedule(_unrolled(nest, across, lanes), axis, lanes, lanes)
    nest = _unroll_and_jam(nest, axis)
    accumulators = sum(2 if store.label else 1 for store in nest.stores if store.combine)
    registers = 2
    if accumulators and nest.cost <= _LIGHT_BODY * accumulators:
        registers = 4 if accumulators <= 1 else 2
    if accumulators * registers > _ACCUMULATORS or _has_scattered_access(nest, axis):
        registers = 1
    return Schedule(nest, axis, lanes, max(lanes, min(lanes * registers, _WIDEST)))


def _has_scattered_access(nest: Nest, axis: int) -> bool:
    """Such loops are bound by their loads and stores, so width would only add code."""
    inside = [place for place in nest.places if max(axes_in(place.offset), default=0) >= axis]
    innermost = max(nest.reduced, default=len(nest.sizes) - 1)
    if axis not in nest.reduced:
        inside = [place for place in inside if innermost in axes_in(place.offset)]
    steps = (stride(place.offset, axis) for place in inside)
    return any(step not in (0, 1, -1) and not is_stretch(step) for step in steps)


def _jammed_axis(nest: Nest, vector: int) -> int | None:
    """The innermost other free axis, if several of its points at once would share work."""
    others = [at for at in free_axes(nest) if at != vector and nest.sizes[at] != 1]
    if not others or others[-1] in nest.serial or 2 * len(nest.expressions) > _LARGEST_UNROLLED:
        return None
    other = others[-1]
    size = nest.sizes[other]
    is_short = isinstance(size, int) and size <= _SHORT_AXIS and other > vector
    moving = [axes_in(place.offset) for place in nest.loads]
    is_shared = any(other not in axes and not axes.isdisjoint(nest.reduced) for axes in moving)
    return (
        other
        if is_short or (is_shared and (len(nest.stores) == 1 or _is_masked_mean(nest)))
        else None
    )


def _is_masked_mean(nest: Nest) -> bool:
    """Whether it makes a count and one other reduction, which wait on little but their loads."""
    kinds = [store.value.dtype.kind for store in nest.stores if store.combine and not store.label]
    return len(nest.stores) == len(kinds) == 2 and "i" in kinds


def _unroll_and_jam(nest: Nest, vector: int) -> Nest:
    other = _jammed_axis(nest, vector)
    if other is None:
        return nest
    factors = [factor for factor in range(_JAMMED, 1, -1) if _can_unroll(nest, other, factor)]
    return _unrolled(nest, other, factors[0]) if factors else nest


def transposed_axis(nest: Nest, vector: int) -> int | None:
    """In a plain nest, an axis along which it reads an array whose rows the vectors cut across."""
    for place in [] if nest.reduced or nest.serial else nest.loads:
        step = stride(place.offset, vector)
        is_short = is_stretch(step) or (isinstance(step, int) and abs(step) < _LONG_STRIDE)
        if step is not None and not is_short:
            for axis in range(len(nest.sizes)):
                if stride(place.offset, axis) == 1:
                    return axis
    return None


def _can_unroll(nest: Nest, axis: int, factor: int) -> bool:
    is_modest = factor * len(nest.expressions) <= _LARGEST_UNROLLED
    return is_modest and _is_multiple(nest.sizes[axis], factor)


def _unrolled(nest: Nest, other: int, factor: int) -> Nest:
    size = nest.sizes[other]
    stores: list[Store] = []
    for copy in range(factor):
        axes: list[Dim] = [dims.axis(at) for at in range(len(nest.sizes))]
        axes[other] = factor * axes[other] + copy
        stores += nest.rewritten(Rewriter(axes)).stores
    sizes = (*nest.sizes[:other], dims.floordiv(size, factor), *nest.sizes[other + 1 :])
    return Nest(sizes, tuple(stores), nest.reduced, nest.serial)


def _is_multiple(size: Dim, factor: int) -> bool:
    atom = dims.as_atom(size)
    if isinstance(atom, Application) and atom.name == "min":
        return _is_multiple(atom.left, factor) and _is_multiple(atom.right, factor)
    return all(coefficient % factor == 0 for _, coefficient in dims.terms(size))
