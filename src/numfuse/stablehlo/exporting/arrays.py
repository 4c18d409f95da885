"""StableHLO's operations on whole tensors. Each takes its dynamic form where a size needs that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.types import INDEX, ArrayType, replaced
from numfuse.stablehlo.exporting.builder import (
    Tensor,
    broadcast,
    clip,
    constant,
    full,
    is_static,
    operation,
    overridable,
    region,
    scalar,
    simple,
    vector,
)
from numfuse.stablehlo.exporting.syntax import integers, listed

Combine = Callable[[Tensor, Tensor], Tensor]


def iota(shape: Sequence[Dim], axis: int = 0) -> Tensor:
    type = ArrayType((shape[axis],), INDEX)
    if is_static(type.shape):
        (line,) = operation("iota", [], [type], "iota_dimension = 0 : i64")
    else:
        (line,) = operation(
            "dynamic_iota", [vector(type.shape)], [type], "iota_dimension = 0 : i64"
        )
    return broadcast(line, shape, [axis])


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    type = x.type.with_shape(tuple(shape))
    if type == x.type:
        return x
    if is_static(shape):
        return simple("reshape", [x], type)
    return simple("dynamic_reshape", [x, vector(shape)], type)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x
    type = x.type.with_shape(tuple(x.shape[axis] for axis in order))
    return simple("transpose", [x], type, f", dims = {listed(order)}")


def reverse(x: Tensor, axes: Sequence[int]) -> Tensor:
    return simple("reverse", [x], x.type, f", dims = {listed(axes)}") if axes else x


@overridable
def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    if len(parts) == 1:
        return parts[0]
    return simple("concatenate", parts, parts[0].type.with_shape(shape), f", dim = {axis}")


@overridable
def sliced(
    x: Tensor, starts: Sequence[Dim | Tensor], shape: Sequence[Dim], steps: Sequence[int] = ()
) -> Tensor:
    """A box, which is no larger than `x`. One that starts too near the end is moved back."""
    type, steps = x.type.with_shape(tuple(shape)), steps or [1] * x.ndim
    if 0 in shape:
        return full(type)
    if type == x.type:
        return x
    extents = list(map(_extent, shape, steps))
    rooms = [whole - extent for whole, extent in zip(x.shape, extents, strict=True)]
    known: Any = starts
    if is_static([*known, *extents, *rooms]):
        firsts = [dims.maximum(dims.minimum(*pair), 0) for pair in zip(known, rooms, strict=True)]
        ranges = zip(firsts, extents, steps, strict=True)
        text = listed(f"{a}:{a + n}" + (f":{step}" if step > 1 else "") for a, n, step in ranges)
        return simple("slice", [x], type, f" {text}")
    box, origin = x.type.with_shape(tuple(extents)), [0] * x.ndim
    if is_static(extents):
        x = simple(
            "dynamic_slice", [x, *map(_position, starts)], box, f", sizes = {listed(extents)}"
        )
    elif list(starts) == origin:
        return simple(
            "real_dynamic_slice", [x, vector(origin), vector(extents), vector(steps)], type
        )
    else:
        # Shape refinement knows a moving slice only by `limits = starts + sizes` and unit steps.
        lows = vector([0 if a == 0 else clip(a, 0, n) for a, n in zip(starts, rooms, strict=True)])
        operands = [x, lows, lows + vector(extents), vector([1] * x.ndim)]
        x = simple("real_dynamic_slice", operands, box)
    return sliced(x, origin, shape, steps)


def _extent(size: Dim, step: int) -> Dim:
    return size if step == 1 else dims.maximum((size - 1) * step + 1, 0)


def slice_axis(x: Tensor, axis: int, start: Dim | Tensor, size: Dim) -> Tensor:
    return sliced(x, replaced([0] * x.ndim, axis, start), replaced(x.shape, axis, size))


def _position(start: Dim | Tensor) -> Tensor:
    return start if isinstance(start, Tensor) else scalar(start)


@overridable
def overwrite(x: Tensor, new: Tensor, starts: Sequence[Dim | Tensor]) -> Tensor:
    """`x` with a box replaced, which is moved back as in `sliced`."""
    if new.shape == x.shape:
        return new
    return simple("dynamic_update_slice", [x, new, *map(_position, starts)], x.type)


def resize(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Cut each axis, or pad it with zeros, at its end."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if 0 in x.shape:
        return full(x.type.with_shape(shape))
    x = sliced(x, [0] * x.ndim, list(map(dims.minimum, x.shape, shape)))
    if x.shape == shape:
        return x
    added, none = [new - old for old, new in zip(x.shape, shape, strict=True)], [0] * x.ndim
    if not is_static(added):
        return overwrite(full(x.type.with_shape(shape)), x, none)
    suffix = f", low = {none}, high = {listed(added)}, interior = {none}"
    return simple("pad", [x, constant(0, x.dtype)], x.type.with_shape(shape), suffix)


def _stacked(indexes: Sequence[Tensor]) -> Tensor:
    shape = indexes[0].shape
    return concatenate([reshape(index, (*shape, 1)) for index in indexes], len(shape))


@overridable
def gather(x: Tensor, indexes: Sequence[Tensor], first: int = 0) -> Tensor:
    """Index the axes from `first` on with tensors of one shape. Indexes are clipped."""
    inner, last = indexes[0].shape, first + len(indexes)
    type = x.type.with_shape((*x.shape[:first], *inner, *x.shape[last:]))
    if 0 in x.shape or 0 in inner:
        return full(type)
    sizes = (*x.shape[:first], *[1] * len(indexes), *x.shape[last:])
    offsets = [*range(first), *range(first + len(inner), type.ndim)]
    axes = list(range(first, last))
    numbers = (
        f"dimension_numbers = #stablehlo.gather<offset_dims = {offsets}, collapsed_slice_dims = "
        f"{axes}, start_index_map = {axes}, index_vector_dim = {len(inner)}>"
    )
    operands = [x, _stacked(indexes)]
    if not is_static(sizes):
        return operation("dynamic_gather", [*operands, vector(sizes)], [type], numbers)[0]
    return operation("gather", operands, [type], f"{numbers}, slice_sizes = {integers(sizes)}")[0]


@overridable
def scatter(x: Tensor, indexes: Sequence[Tensor], new: Tensor, combine: Combine | None) -> Tensor:
    """Set or combine along the leading axes, in any order. An index out of range is skipped."""
    if 0 in x.shape or 0 in new.shape:
        return x
    inner, axes = indexes[0].ndim, list(range(len(indexes)))
    numbers = (
        f"scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = "
        f"{list(range(inner, new.ndim))}, inserted_window_dims = {axes}, "
        f"scatter_dims_to_operand_dims = {axes}, index_vector_dim = {inner}>"
    )
    body = region(_pair(x), lambda a, b: [combine(a, b) if combine else b], is_closed=True)
    return operation("scatter", [x, _stacked(indexes), new], [x.type], numbers, [body])[0]


def _pair(x: Tensor) -> list[ArrayType]:
    return [x.type.with_shape(())] * 2


@overridable
def reduce(x: Tensor, axes: Sequence[int], combine: Combine, identity: Any) -> Tensor:
    type = x.type.with_shape(tuple(n for axis, n in enumerate(x.shape) if axis not in axes))
    if 0 in x.shape:
        return full(type, identity)
    if not axes:
        return x
    body = region(_pair(x), lambda a, b: [combine(a, b)], is_closed=True)
    operands = [x, constant(identity, x.dtype)]
    return operation("reduce", operands, [type], f"dimensions = {integers(axes)}", [body])[0]


def any_true(mask: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return reduce(mask, range(mask.ndim) if axes is None else axes, Tensor.__or__, False)


@overridable
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """In the operands' full precision, which accelerators would otherwise trade for speed."""
    type, batch = a.type.with_shape((*a.shape[:-1], b.shape[-1])), list(range(a.ndim - 2))
    if 0 in a.shape or 0 in b.shape:
        return full(type)
    suffix = f", batching_dims = {batch} x {batch}" if batch else ""
    suffix += f", contracting_dims = [{a.ndim - 1}] x [{a.ndim - 2}]"
    return simple("dot_general", [a, b], type, f"{suffix}, precision = [HIGHEST, HIGHEST]")


def repeat_while(
    condition: Callable[..., Tensor], body: Callable[..., Sequence[Tensor]], *state: Tensor
) -> list[Tensor]:
    types = [tensor.type for tensor in state]
    regions = [region(types, lambda *now: [condition(*now)]), region(types, body)]
    return operation("while", state, types, regions=regions)


def repeat(
    count: Dim | Tensor, body: Callable[..., Sequence[Tensor]], *state: Tensor
) -> list[Tensor]:
    """`for index in range(count): state = body(index, *state)`."""
    if count == 0:
        return list(state)
    return repeat_while(
        lambda index, *_: index < count,
        lambda index, *now: [index + 1, *body(index, *now)],
        scalar(0),
        *state,
    )[1:]


def unravel(flat: Tensor, shape: Shape) -> list[Tensor]:
    """The coordinates of positions in C order."""
    coordinates = []
    for size in shape[:0:-1]:
        divisor = scalar(dims.maximum(size, 1))
        coordinates.append(flat % divisor)
        flat = flat / divisor
    return [flat, *coordinates[::-1]]
