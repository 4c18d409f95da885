"""The collectives, for functions under `shard_map`, `pmap` or `vmap`. They take trees too."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from numfuse.api.leaves import describe, settled, type_error, value_error
from numfuse.errors import CaptureError
from numfuse.frontend.containers import ties, trees
from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.origins import user_location
from numfuse.frontend.trace import refuse
from numfuse.frontend.values.convert import traced
from numfuse.frontend.values.tracers import TracedScalar
from numfuse.ir import meshes
from numfuse.ir.graph import Value
from numfuse.ir.meshes import Axes, Grid
from numfuse.ir.types import BOOL, INDEX, arithmetic_dtype
from numfuse.ops import build
from numfuse.ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    AxisIndex,
    Permute,
    ReduceScatter,
    named_axes,
)

AxisName = Hashable | Sequence[Hashable]


class _UnboundError(CaptureError, NameError):
    """A refusal for which JAX raises NameError."""


def _axis_named(name: Hashable) -> tuple[Grid, str]:
    known = {each: (mesh, axis) for each, mesh, axis in named_axes.get()}
    if name not in known:
        raise _UnboundError(
            f"no enclosing `shard_map`, `pmap` or `vmap` has an axis named {name!r}",
            user_location(),
            f"there is {', '.join(map(repr, known))}" if known else "",
        )
    mesh, axis = known[name]
    if not mesh:
        raise refuse(
            f"the size of the axis {name!r} is 0, or not static, so no collective can name it",
            "reduce the result of `vmap` instead",
        )
    return mesh, axis


def _groups(axis_name: AxisName) -> list[tuple[Grid, Axes]]:
    """The axes that are named, by mesh. Each `vmap` has its own."""
    names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    if len(set(names)) != len(names):
        raise value_error(f"a collective needs distinct axes, not {axis_name!r}")
    found: dict[Grid, Axes] = {}
    for mesh, axis in map(_axis_named, names):
        found[mesh] = (*found.get(mesh, ()), axis)
    return [*found.items()]


def _group(axis_name: AxisName) -> tuple[Grid, Axes]:
    if len(groups := _groups(axis_name)) != 1:
        raise value_error(f"this collective needs axes of one mesh or `vmap`, not {axis_name!r}")
    return groups[0]


def _count(axis_name: AxisName) -> int:
    return math.prod(meshes.count(*group) for group in _groups(axis_name))


def _all_reduce(axis_name: AxisName, combine: str) -> Callable[[Value], Value]:
    steps = [AllReduce(*group, combine) for group in _groups(axis_name)]
    return lambda value: functools.reduce(lambda partial, step: step(partial), steps, value)


def _each(x: Any, function: Callable[[Value], Value]) -> Any:
    leaves, structure = trees.flatten(settled(x, "the operand of a collective"))
    for leaf in leaves:
        if not trees.number_kind(leaf):
            raise type_error(f"a collective takes arrays and numbers, not {describe(leaf)}")
    return structure.build(
        ties.mapped(lambda leaf: like(leaf, function(traced(leaf).value)), leaves)
    )


def _summed(op: Callable[[Value], Value], value: Value) -> Value:
    """As in `np.sum`, bools are counted and 16-bit floats are added in float32."""
    dtype = INDEX if value.dtype == BOOL else value.dtype
    return build.cast(op(build.cast(value, arithmetic_dtype(dtype))), dtype)


def _axis(axis: Any, ndim: int, name: str) -> int:
    if not -ndim <= (axis := operator.index(axis)) < ndim:
        raise value_error(f"`{name}` is {axis}, but there are {ndim} axes")
    return int(axis % ndim)


def _rows(value: Value, axis: int, count: int, tiled: bool, name: str) -> Value:
    """`value` with a part for each rank along a new first axis."""
    axis = _axis(axis, value.ndim, name)
    size = value.shape[axis]
    if not isinstance(size, int) or (size % count if tiled else size != count):
        wanted = f"a multiple of {count}" if tiled else f"{count}, or pass `tiled=True`"
        raise value_error(f"axis {axis}, the `{name}`, has size {size}: it must be {wanted}")
    if tiled:
        shape = (*value.shape[:axis], count, size // count, *value.shape[axis + 1 :])
        value = build.reshape(value, shape)
    return build.move_axis(value, axis, 0)


def _joined(rows: Value, axis: int, tiled: bool, name: str) -> Value:
    """The other way round from `_rows`."""
    axis = _axis(axis, rows.ndim - bool(tiled), name)
    value = build.move_axis(rows, 0, axis)
    shape = value.shape
    if not tiled:
        return value
    return build.reshape(value, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


def psum(x: Any, axis_name: AxisName) -> Any:
    """The sum of `x` over the ranks along these mesh axes. `psum(1, name)` counts the ranks."""
    if type(x) in (int, float):
        return x * _count(axis_name)
    return _each(x, functools.partial(_summed, _all_reduce(axis_name, "add")))


def pmean(x: Any, axis_name: AxisName) -> Any:
    """The mean of `x` over the ranks along these mesh axes."""
    add_up = _all_reduce(axis_name, "add")

    def mean(value: Value) -> Value:
        dtype = np.dtype(np.float64) if value.dtype.kind in "biu" else value.dtype
        total = add_up(build.cast(value, arithmetic_dtype(dtype)))
        return build.cast(build.divide(total, _count(axis_name)), dtype)

    return _each(x, mean)


def pmax(x: Any, axis_name: AxisName) -> Any:
    """The elementwise maximum of `x` over the ranks along these mesh axes."""
    return _each(x, _all_reduce(axis_name, "maximum"))


def pmin(x: Any, axis_name: AxisName) -> Any:
    """The elementwise minimum of `x` over the ranks along these mesh axes."""
    return _each(x, _all_reduce(axis_name, "minimum"))


def all_gather(x: Any, axis_name: AxisName, *, axis: int = 0, tiled: bool = False) -> Any:
    """Every rank's `x`, stacked along a new `axis`, or with `tiled` joined along that one."""
    op = AllGather(*_group(axis_name))
    return _each(x, lambda value: _joined(op(value), axis, tiled, "axis"))


def psum_scatter(
    x: Any, axis_name: AxisName, *, scatter_dimension: int = 0, tiled: bool = False
) -> Any:
    """This rank's part of `psum(x)`: one slice along the dimension, or with `tiled` a block."""
    op, name = ReduceScatter(*_group(axis_name)), "scatter_dimension"
    return _each(
        x, lambda value: _summed(op, _rows(value, scatter_dimension, op.count, tiled, name))
    )


def all_to_all(
    x: Any, axis_name: AxisName, split_axis: int, concat_axis: int, *, tiled: bool = False
) -> Any:
    """Send each rank its slice along `split_axis`, and stack what arrives along `concat_axis`.

    With `tiled` the parts are blocks, which are joined.
    """
    op = AllToAll(*_group(axis_name))

    def swapped(value: Value) -> Value:
        rows = _rows(value, split_axis, op.count, tiled, "split_axis")
        return _joined(op(rows), concat_axis, tiled, "concat_axis")

    return _each(x, swapped)


def ppermute(x: Any, axis_name: AxisName, perm: Iterable[tuple[int, int]]) -> Any:
    """Send `x` along each `(source, target)` pair of positions. Other ranks get zeros."""
    mesh, axes = _group(axis_name)
    count = meshes.count(mesh, axes)
    pairs = tuple((operator.index(a) % count, operator.index(b) % count) for a, b in perm)
    if any(len(set(side)) != len(pairs) for side in zip(*pairs, strict=True)):
        raise value_error(f"the sources and the targets of `ppermute` must be unique: {pairs}")
    return _each(x, Permute(mesh, axes, pairs))


def axis_index(axis_name: AxisName) -> Any:
    """This rank's position along a mesh axis, or along several taken as one."""
    op = AxisIndex(*_group(axis_name))
    index = op()
    index.low, index.high = 0, op.count - 1
    return TracedScalar(index, True)
