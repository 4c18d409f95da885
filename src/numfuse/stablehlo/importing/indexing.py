"""Rules for `gather`, which moves windows inside, and `scatter`, which drops what is outside."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.build import apply, select
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.reductions import identity
from numfuse.ops.tools import counted_loop, drop_axes, row, row_window
from numfuse.ops.views import Window
from numfuse.stablehlo.importing.movement import clamped_box
from numfuse.stablehlo.importing.sizes import agreeing, as_indexes, fit, index_of, require, shape_of
from numfuse.stablehlo.importing.terms import combiners, parameter, terms_of
from numfuse.stablehlo.importing.translation import Body, OpContext, rule


@dataclass(frozen=True)
class _Windows:
    """Windows of one `size` on an array, at a `batch` of places. The two operations share this."""

    size: Shape  # With an entry for each axis of the array.
    batch: Shape
    starts: dict[int, Value]  # By axis of the array. Along the others, windows start at 0.
    collapsed: Sequence[int]  # The axes of the array that a window has none for.
    window_axes: Sequence[int]  # Where the remaining ones lie among the axes of all the windows.

    @property
    def rest(self) -> list[int]:
        return [axis for axis in range(len(self.size)) if axis not in self.starts]

    @property
    def order(self) -> list[int]:
        """The axes of the array, with those that are indexed first."""
        return [*self.starts, *self.rest]

    def indexes(self) -> list[Value]:
        """Arrays for the indexed axes, with the batch's axes and then the window's."""
        spans = [axis for axis in self.starts if axis not in self.collapsed]
        shape = (*self.batch, *(self.size[axis] for axis in spans))
        found = []
        for axis, start in self.starts.items():
            index = build.broadcast(start, shape, range(len(self.batch)))
            if axis in spans:
                index = build.add(index, build.iota(shape, len(self.batch) + spans.index(axis)))
            found.append(index)
        return found

    def head(self, array: Value) -> Value:
        """The array with its indexed axes first, and only the window's part of the others."""
        shape = [
            n if axis in self.starts else self.size[axis] for axis, n in enumerate(array.shape)
        ]
        for needed, given in zip(shape, array.shape, strict=True):
            require(build.at_most(needed, given), needed, given)
        return build.transpose(
            build.view(array, Window.box(tuple(shape), [0] * array.ndim)), self.order
        )

    def positions(self) -> list[int]:
        """For each axis that indexing the `head` gives, where StableHLO puts it."""
        kept = [axis for axis in range(len(self.size)) if axis not in self.collapsed]
        count = len(self.batch) + len(kept)
        batch = [at for at in range(count) if at not in self.window_axes]
        return batch + [self.window_axes[kept.index(axis)] for axis in self.order if axis in kept]


def _starts(
    indices: Value,
    vector_axis: int,
    axes: Sequence[int],
    batching: Sequence[tuple[int, int]],
    collapsed: Sequence[int],
) -> tuple[Shape, dict[int, Value]]:
    if vector_axis == indices.ndim:
        indices = build.reshape(indices, (*indices.shape, 1))
    vectors = build.move_axis(indices, vector_axis, 0)
    batch = vectors.shape[1:]
    starts = {axis: build.full(batch, 0, np.dtype(np.int64)) for axis in collapsed}
    starts |= {axis: as_indexes(_component(vectors, at)) for at, axis in enumerate(axes)}
    starts |= {axis: build.iota(batch, at - (at > vector_axis)) for axis, at in batching}
    return batch, dict(sorted(starts.items()))


def _component(vectors: Value, at: int) -> Value:
    return row(vectors, at) if vectors.ndim > 1 else build.dim_value(index_of(vectors, at))


def _clamped(index: Value, highest: Dim) -> Value:
    return apply("minimum", apply("maximum", index, 0), highest)


@rule("gather", "dynamic_gather")
def _gather(site: OpContext, array: Value, indices: Value, *given: Value) -> Value:
    numbers = site["dimension_numbers"]
    size = shape_of(given[0]) if given else tuple(site["slice_sizes"])
    batching = [
        *zip(numbers["operand_batching_dims"], numbers["start_indices_batching_dims"], strict=True)
    ]
    collapsed = [*numbers["collapsed_slice_dims"], *numbers["operand_batching_dims"]]
    vector_axis, mapped = numbers["index_vector_dim"], numbers["start_index_map"]
    batch, starts = _starts(indices, vector_axis, mapped, batching, collapsed)
    if any(size[axis] == 0 for axis in collapsed):  # Nothing is read, and the result is open.
        return build.full(site.shape, 0, site.dtype)
    if not batch:
        corner = [starts[axis].dim if axis in starts else 0 for axis in range(array.ndim)]
        return drop_axes(build.view(array, clamped_box(array.shape, size, corner)), collapsed)
    for axis, whole in enumerate(array.shape):
        require(build.at_most(size[axis], whole), size[axis], whole)
        if size[axis] == whole and axis not in collapsed:
            starts.pop(axis, None)
        elif axis in starts:
            starts[axis] = _clamped(starts[axis], whole - size[axis])
    windows = _Windows(size, batch, starts, collapsed, numbers["offset_dims"])
    head = windows.head(array)
    found = (
        Gather()(head, *windows.indexes()) if starts else build.broadcast(head, batch + head.shape)
    )
    return build.transpose(found, np.argsort(windows.positions()).tolist())


@rule("scatter")
def _scatter(site: OpContext, *operands: Value) -> list[Value]:
    numbers, (body,), count = site["scatter_dimension_numbers"], site.bodies, len(operands) // 2
    arrays, indices = body.promoted(agreeing(*operands[:count])), operands[count]
    updates = body.promoted(agreeing(*operands[count + 1 :]))
    shape = arrays[0].shape
    if 0 in shape or 0 in updates[0].shape:
        return arrays
    batching = [
        *zip(numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"], strict=True)
    ]
    collapsed = [*numbers["inserted_window_dims"], *numbers["input_batching_dims"]]
    vector_axis, mapped = numbers["index_vector_dim"], numbers["scattered_dims_to_operand_dims"]
    batch, starts = _starts(indices, vector_axis, mapped, batching, collapsed)
    spans = (updates[0].shape[at] for at in numbers["update_window_dims"])
    size = tuple(1 if axis in collapsed else next(spans) for axis in range(len(shape)))
    for axis in sorted({*mapped} - {*collapsed}):  # As in XLA, a window is dropped as a whole.
        fits = apply("equal", starts[axis], _clamped(starts[axis], shape[axis] - size[axis]))
        starts[axis] = select(fits, starts[axis], shape[axis])
    # An axis that windows do not fill is indexed too, so that the whole array is the base.
    partial = (axis for axis in range(len(shape)) if size[axis] != shape[axis])
    starts = {axis: build.full(batch, 0, np.dtype(np.int64)) for axis in partial} | starts
    windows = _Windows(
        size, batch, dict(sorted(starts.items())), collapsed, numbers["update_window_dims"]
    )
    bases = [windows.head(array) for array in arrays]
    updates = [build.transpose(update, windows.positions()) for update in updates]
    if starts:
        results = scattered(body, bases, updates, windows.indexes())
    else:
        bases = [build.broadcast(base, (1, *base.shape)) for base in bases]
        stacks = scattered(body, bases, updates, [build.full(batch, 0, np.dtype(np.int64))])
        results = [row(stack, 0) for stack in stacks]
    return [build.transpose(result, np.argsort(windows.order).tolist()) for result in results]


def scattered(
    body: Body, bases: Sequence[Value], updates: Sequence[Value], indexes: Sequence[Value]
) -> list[Value]:
    """Combine the updates into the bases in order, except where an index is out of range."""
    shape, item = bases[0].shape, bases[0].shape[len(indexes) :]
    updates = [fit(update, indexes[0].shape + item) for update in updates]
    inside = [_clamped(index, size - 1) for index, size in zip(indexes, shape, strict=False)]
    valid = build.all_of(*(apply("equal", *pair) for pair in zip(indexes, inside, strict=True)))
    count = len(bases)
    names = combiners(body.block)
    if terms_of(body.block) == [parameter(count + at) for at in range(count)]:
        names = ["set"] * count

    def combine() -> Sequence[Value]:
        if names is None:
            return _one_by_one(body, bases, updates, inside, valid)
        triples = zip(names, bases, updates, strict=True)
        return [_combined(*triple, inside, valid) for triple in triples]

    is_filled = build.all_of(*(build.at_most(1, n) for n in (*shape[: len(indexes)], *valid.shape)))
    return list(build.branch(is_filled, combine, lambda: bases))


def _flat(value: Value, axes: int) -> Value:
    return build.reshape(value, (dims.product(value.shape[:axes]), *value.shape[axes:]))


def _where(condition: Value, if_true: Value, if_false: Value) -> Value:
    spread = build.broadcast(condition, if_true.shape, range(condition.ndim))
    return select(spread, if_true, build.broadcast(if_false, if_true.shape))


def _combined(name: str, base: Value, update: Value, indexes: list[Value], valid: Value) -> Value:
    if name != "set":
        neutral = identity(name, base.dtype)
        if name == "add" and base.dtype.kind in "fcV":
            neutral = np.negative(neutral)  # Adding -0.0 keeps the sign of a zero.
        return Scatter(name)(base, _where(valid, update, build.constant(neutral)), *indexes)
    # A dropped write repeats the last valid one, which nothing overwrites. If there is none, it
    # writes what the base has already.
    update, *indexes = (_flat(value, valid.ndim) for value in (update, *indexes))
    valid = _flat(valid, valid.ndim)
    last = build.reduce("maximum", select(valid, build.iota(valid.shape, 0), 0)).dim
    last = dims.minimum(dims.maximum(last, 0), valid.shape[0] - 1)
    place = [row(index, last) for index in indexes]
    spare = _where(row(valid, last), row(update, last), Gather()(base, *place))
    indexes = [select(valid, *pair) for pair in zip(indexes, place, strict=True)]
    return Scatter()(base, _where(valid, update, spare), *indexes)


def _one_by_one(
    body: Body, bases: Sequence[Value], updates: Sequence[Value], indexes: list[Value], valid: Value
) -> Sequence[Value]:
    axes = valid.ndim
    updates, indexes = ([_flat(value, axes) for value in group] for group in (updates, indexes))
    valid = _flat(valid, axes)

    def step(at: Dim, *arrays: Value) -> list[Value]:
        window = row_window(bases[0].shape, [row(index, at).dim for index in indexes])
        olds = [build.view(array, window) for array in arrays]
        news = body.mapped(*olds, *(row(update, at) for update in updates))
        return [
            build.update(array, window, _where(row(valid, at), new, old))
            for array, old, new in zip(arrays, olds, news, strict=True)
        ]

    return counted_loop(valid.shape[0], bases, step)
