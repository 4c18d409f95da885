"""Rules for sliding windows, which are all one strided view of a padded array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.reductions import Accumulate
from numfuse.ops.sources import Iota
from numfuse.ops.tools import counted_loop, row, row_window
from numfuse.ops.views import Window
from numfuse.stablehlo.importing.indexing import scattered
from numfuse.stablehlo.importing.movement import padded
from numfuse.stablehlo.importing.reductions import folded, reduced, starting_from
from numfuse.stablehlo.importing.sizes import agreeing, shape_of, sizes_of
from numfuse.stablehlo.importing.terms import combiners
from numfuse.stablehlo.importing.translation import Body, OpContext, rule


@dataclass(frozen=True)
class Sliding:
    """Each field has an entry for each axis."""

    size: Sequence[Dim]
    strides: Sequence[Dim]
    base_dilations: Sequence[Dim]
    window_dilations: Sequence[Dim]
    padding: Sequence[Sequence[Dim]]

    @staticmethod
    def of(site: OpContext) -> Sliding:
        size = site["window_dimensions"]
        names = ("window_strides", "base_dilations", "window_dilations")
        strides, base, window = (site.get(name) or [1] * len(size) for name in names)
        return Sliding(size, strides, base, window, site.get("padding") or [(0, 0)] * len(size))

    def over(self, x: Value, fill: Value) -> Value:
        """The axes of the windows' positions, and then those within a window."""
        lows, highs = ([pair[side] for pair in self.padding] for side in (0, 1))
        x = padded(x, fill, lows, highs, [dilation - 1 for dilation in self.base_dilations])
        counts, index = [], []
        for axis, length in enumerate(x.shape):
            stride, dilation = self.strides[axis], self.window_dilations[axis]
            room = length - dims.maximum((self.size[axis] - 1) * dilation + 1, 0)
            counts.append(dims.maximum(dims.floordiv(room, stride) + 1, 0) if length != 0 else 0)
            index.append(stride * dims.axis(axis) + dilation * dims.axis(x.ndim + axis))
        return build.view(x, Window.of([*counts, *self.size], index))

    def running_axis(self, shape: Shape) -> tuple[int, bool] | None:
        """If each window reaches from one end of an axis: the axis, and whether from its last."""
        steps = (*self.strides, *self.base_dilations, *self.window_dilations)
        axes = [at for at, n in enumerate(self.size) if (n, *self.padding[at]) != (1, 0, 0)]
        if len(axes) == 1 and set(steps) == {1} and self.size[axes[0]] == shape[axes[0]]:
            for is_reversed, ends in enumerate([(shape[axes[0]] - 1, 0), (0, shape[axes[0]] - 1)]):
                if tuple(self.padding[axes[0]]) == ends:
                    return axes[0], bool(is_reversed)
        return None


def pairs_of(padding: Value) -> list[Shape]:
    rank = padding.shape[0]
    assert isinstance(rank, int)
    return [sizes_of(row(padding, axis)) for axis in range(rank)]


@rule("reduce_window", "@stablehlo.dynamic_reduce_window")
def _reduce_window(site: OpContext, *operands: Value) -> Sequence[Value]:
    (body,), count = site.bodies, len(site.operation.types)
    arrays = body.promoted(agreeing(*operands[:count]))
    initial, given = body.promoted(operands[count : 2 * count]), operands[2 * count :]
    if given:
        size, strides, base, window = map(shape_of, given[:4])
        sliding = Sliding(size, strides, base, window, pairs_of(given[4]))
    else:
        sliding = Sliding.of(site)
    if running := sliding.running_axis(arrays[0].shape):
        return _running(body, arrays, initial, *running)
    views = [sliding.over(*pair) for pair in zip(arrays, initial, strict=True)]
    return reduced(body, views, initial, range(arrays[0].ndim, views[0].ndim))


def _running(
    body: Body, arrays: Sequence[Value], initial: Sequence[Value], axis: int, is_reversed: bool
) -> list[Value]:
    """This is how JAX writes `cumsum`. The initial value counts once, as a reduction's may."""
    arrays = [build.flip(array, axis) if is_reversed else array for array in arrays]
    if names := combiners(body.block):
        results = [
            starting_from(start, name, array, lambda name, wide: Accumulate(name, axis)(wide))
            for name, array, start in zip(names, arrays, initial, strict=True)
        ]
    else:
        rows = [build.move_axis(array, axis, 0) for array in arrays]
        count, shape = len(rows), rows[0].shape

        def step(at: Dim, *carried: Value) -> list[Value]:
            pair = [carried[:count], [row(array, at) for array in rows]]
            first, second = pair[::-1] if is_reversed else pair
            totals, window = body.mapped(*first, *second), row_window(shape, [at])
            stacks = zip(carried[count:], totals, strict=True)
            return [*totals, *(build.update(stack, window, total) for stack, total in stacks)]

        starts = [build.broadcast(start, shape[1:]) for start in initial]
        found = counted_loop(shape[0], [*starts, *(build.zeros(each.type) for each in rows)], step)
        results = [build.move_axis(stack, 0, axis) for stack in found[count:]]
    return [build.flip(result, axis) if is_reversed else result for result in results]


@rule("select_and_scatter")
def _select_and_scatter(site: OpContext, x: Value, source: Value, initial: Value) -> Value:
    """Padding has the position -1. It is never selected, and what is sent there is dropped."""
    (keeps, combine), sliding, size = site.bodies, Sliding.of(site), x.type.size
    values = sliding.over(x, build.constant(0, x.dtype))
    positions = sliding.over(build.reshape(Iota(size)(), x.shape), build.constant(-1, INDEX))

    def choose(best: Value, place: Value, value: Value, position: Value) -> list[Value]:
        holds = build.all_of(build.apply("greater_equal", place, 0), *keeps.mapped(best, value))
        stays = build.any_of(build.apply("less", position, 0), holds)
        return [build.select(stays, best, value), build.select(stays, place, position)]

    shape = values.shape[: x.ndim]
    nothing = [build.full(shape, 0, x.dtype), build.full(shape, -1, INDEX)]
    _, chosen = folded(choose, nothing, [values, positions], range(x.ndim, values.ndim))
    base = combine.promoted([build.broadcast(initial, (size,))])
    (result,) = scattered(combine, base, combine.promoted([source]), [chosen])
    return build.reshape(result, x.shape)
