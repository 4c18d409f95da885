"""Operations that do the same along some axes, described as `einsum` would: by labels for those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Node, Value
from numfuse.ir.meshes import Axes
from numfuse.ops import build
from numfuse.ops.elementwise import Bitcast, Cast, Elementwise, Select
from numfuse.ops.indexing import Gather, Nonzero, Scatter
from numfuse.ops.reductions import Accumulate, ArgReduce, MatMul, Reduce
from numfuse.ops.routines import Routine
from numfuse.ops.sources import Constant, Iota
from numfuse.ops.views import View
from numfuse.transforms.partitioning.layouts import Layout, Split

Labels: TypeAlias = Sequence[int | None]  # For each axis. None is for one that must be whole.
Splits: TypeAlias = dict[int, Split]  # By label.


@dataclass(frozen=True)
class Factors:
    """Axes with one label are cut alike. If no result has it, ranks `combine` their results."""

    operands: Sequence[Labels]
    results: Sequence[Labels]
    combine: str = "add"
    # The operands that count along an axis, and so count from 0 within a block.
    counters: Mapping[int, int] = field(default_factory=dict)
    # Whether the split of an axis that must be whole goes to another axis, rather than away.
    moves_splits: bool = False

    def is_reduced(self, label: int) -> bool:
        return not any(label in labels for labels in self.results)

    def reduced_axes(self, splits: Splits) -> Axes:
        reduced = (split for label, split in splits.items() if self.is_reduced(label))
        return tuple(name for split in reduced for name in split.axes)


def laid_out(labels: Labels, splits: Splits) -> Layout:
    return tuple(None if label is None else splits.get(label) for label in labels)


def _leading(count: int, value: Value) -> Labels:
    return [axis if axis < count else None for axis in range(value.ndim)]


def unsplit(node: Node) -> Factors:
    """What is right for any operation: every rank does all of it."""
    return _stacked(node, 0)


def _stacked(node: Node, count: int) -> Factors:
    operands = [_leading(count, value) for value in node.operands]
    return Factors(operands, [_leading(count, value) for value in node.results], moves_splits=True)


def factors_of(node: Node) -> Factors:
    axes = range(node.operands[0].ndim if node.operands else 0)
    match node.op:
        case Elementwise() | Select() | Cast() | Bitcast():
            return _stacked(node, len(axes))
        case Reduce(_, reduced, in_order=True):
            labels = [None if axis in reduced else axis for axis in axes]
            kept = [axis for axis in axes if axis not in reduced]
            return Factors([labels], [kept], moves_splits=True)
        case Reduce(combine, reduced):
            return Factors([axes], [[axis for axis in axes if axis not in reduced]], combine)
        case ArgReduce(_, along):  # Of the ranks that hold the extreme, the first has the answer.
            return Factors([axes], [[axis for axis in axes if axis != along]], "minimum")
        case Accumulate(_, along):
            labels = [None if axis == along else axis for axis in axes]
            return Factors([labels], [labels], moves_splits=True)
        case MatMul():
            *batch, rows, depth, columns = range(len(axes) + 1)
            operands = [[*batch, rows, depth], [*batch, depth, columns]]
            return Factors(operands, [[*batch, rows, columns]])
        case Gather() | Scatter():
            return _indexed(node)
        case Routine() as op if not isinstance(op, Nonzero) and not op.dim_values:
            return _stacked(node, len(axes) - op.item_axes)
    return unsplit(node)


def _counted_axis(index: Value) -> int | None:
    """The axis along which an index array is 0, 1, 2, ..., if it is constant along the others."""
    match index.producer:
        case Node(Iota()):
            return 0
        case Node(Constant()) if index.ndim == 1:  # As from `range(n)`.
            known = np.asarray(build.known(index))
            return 0 if np.array_equal(known, np.arange(known.size)) else None
        case Node(View(_, (entry,)), [base]) if _counted_axis(base) == 0:
            return next((axis for axis in range(index.ndim) if entry == dims.axis(axis)), None)
    return None


def _indexed(node: Node) -> Factors:
    """In `z[np.arange(n), y]`, the first axis of `z` goes with that of the indexes."""
    op, base = node.op, node.operands[0]
    first = 1 if isinstance(op, Gather) else 2
    indexes = node.operands[first:]
    counters: dict[int, int] = {}
    shape = indexes[0].shape
    for at, index in enumerate(indexes):
        axis = _counted_axis(index)
        if axis is not None and shape[axis] == base.shape[at] and axis not in counters.values():
            counters[first + at] = axis
    trailing = range(len(shape), len(shape) + base.ndim - len(indexes))
    of_base = [*(counters.get(first + at) for at in range(len(indexes))), *trailing]
    # Ranks may add up a scatter's terms apart, which pays if the terms outnumber the sums.
    is_free = not isinstance(op, Scatter) or (
        op.combine == "add" and dims.nonnegative(node.operands[1].type.size - base.type.size)
    )
    of_index = [axis if is_free or axis in of_base else None for axis in range(len(shape))]
    selected, of_indexes = [*of_index, *trailing], [of_index] * len(indexes)
    if isinstance(op, Gather):
        return Factors([of_base, *of_indexes], [selected], counters=counters)
    return Factors([of_base, selected, *of_indexes], [of_base], counters=counters)
