"""Rules for `reduce` and `map`. Familiar bodies become the graph's own reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import arithmetic_dtype
from numfuse.ops import build
from numfuse.ops.elementwise import Cast
from numfuse.ops.reductions import ArgReduce, identity
from numfuse.ops.sources import Iota
from numfuse.ops.tools import counted_loop
from numfuse.ops.views import Window
from numfuse.stablehlo.importing.sizes import agreeing
from numfuse.stablehlo.importing.terms import combiners, terms_of
from numfuse.stablehlo.importing.translation import Body, OpContext, rule

_MOST_UNROLLED = 9  # A window of 3 by 3 fuses with its neighbours.


@rule("map")
def _map(site: OpContext, *arrays: Value) -> list[Value]:
    return site.bodies[0].mapped(*arrays)


@rule("reduce")
def _reduce(site: OpContext, *operands: Value) -> Sequence[Value]:
    (body,), count = site.bodies, len(operands) // 2
    arrays, initial = agreeing(*operands[:count]), operands[count:]
    return reduced(body, body.promoted(arrays), body.promoted(initial), sorted(site["dimensions"]))


def reduced(
    body: Body, arrays: Sequence[Value], initial: Sequence[Value], axes: Sequence[int]
) -> Sequence[Value]:
    if names := combiners(body.block):
        return [
            starting_from(start, name, array, functools.partial(build.reduce, axes=axes))
            for name, array, start in zip(names, arrays, initial, strict=True)
        ]
    if found := _extreme_and_position(body, arrays, initial, axes):
        return found
    shape = tuple(size for axis, size in enumerate(arrays[0].shape) if axis not in axes)
    return folded(body.mapped, [build.broadcast(start, shape) for start in initial], arrays, axes)


def _is_identity(start: Value, name: str) -> bool:
    known = build.known(start)
    return known is not None and bool(known == identity(name, start.dtype))


def starting_from(
    start: Value, name: str, array: Value, combine: Callable[[str, Value], Value]
) -> Value:
    """`combine(name, array)` with `start` combined in. 16-bit floats are rounded only once."""
    wide = arithmetic_dtype(array.dtype)
    result = combine(name, build.cast(array, wide))
    if not _is_identity(start, name):
        result = build.apply(name, result, build.cast(start, wide))
    return build.cast(result, array.dtype)


def folded(
    combine: Callable[..., Sequence[Value]],
    initial: Sequence[Value],
    arrays: Sequence[Value],
    axes: Sequence[int],
) -> Sequence[Value]:
    """`combine(*totals, *slices)` for each position along `axes`, in C order."""
    shape = arrays[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    count = dims.product(shape[axis] for axis in axes)

    def step(at: Dim, *totals: Value) -> Sequence[Value]:
        index: dict[int, Dim] = {axis: dims.axis(place) for place, axis in enumerate(kept)}
        for axis in reversed(axes):
            outer = dims.floordiv(at, shape[axis]) if axis != axes[0] else 0
            index[axis], at = at - outer * shape[axis], outer
        window = Window.of([shape[axis] for axis in kept], [index[axis] for axis in sorted(index)])
        return combine(*totals, *(build.view(array, window) for array in arrays))

    if not isinstance(count, int) or count > _MOST_UNROLLED:
        return counted_loop(count, initial, step)
    for at in range(count):
        initial = step(at, *initial)
    return initial


def _arg_outline(direction: str) -> list[Hashable]:
    """The body that JAX gives `argmax`, for `(value, position, other value, other position)`."""
    wins = ("or", (direction, 0, 2), ("NE", 0, 0))
    is_earlier_tie = ("and", ("EQ", 0, 2), ("LT", 1, 3))
    return [("select", wins, 0, 2), ("select", ("or", wins, is_earlier_tie), 1, 3)]


def _counts_along(value: Value, axis: int) -> bool:
    """Whether each element is visibly its own coordinate along `axis`."""
    size, node = value.shape[axis], value.producer
    if value.dtype.kind not in "iu" or (isinstance(size, int) and size > np.iinfo(value.dtype).max):
        return False
    if (view := build.as_view(value)) and view[1].index == (dims.axis(axis),):
        node = view[0].producer
    elif value.ndim != 1:
        return False
    if node and isinstance(node.op, Cast):
        node = node.operands[0].producer
    return node is not None and isinstance(node.op, Iota)


def _extreme_and_position(
    body: Body, arrays: Sequence[Value], initial: Sequence[Value], axes: Sequence[int]
) -> list[Value] | None:
    operations = body.block.walk()
    if any(each.attributes.get("compare_type") == "TOTALORDER" for each in operations):
        return None
    outline = [term.outline() for term in terms_of(body.block)]
    for direction, name in (("GT", "maximum"), ("LT", "minimum")):
        if outline == _arg_outline(direction) and len(axes) == 1:
            values, positions = arrays
            is_plain = _is_identity(initial[0], name) and build.known(initial[1]) == 0
            if is_plain and values.dtype.kind != "c" and _counts_along(positions, axes[0]):
                wide = build.cast(values, arithmetic_dtype(values.dtype))
                position = build.cast(ArgReduce(name, axes[0])(wide), positions.dtype)
                return [build.reduce(name, values, axes), position]
    return None
