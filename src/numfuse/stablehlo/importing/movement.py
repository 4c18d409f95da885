"""Rules that make arrays, or move their elements by position."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.sources import Constant
from numfuse.ops.views import Window
from numfuse.stablehlo.importing.sizes import fit, index_of, require, shape_of, sizes_of
from numfuse.stablehlo.importing.translation import OpContext, rule


@rule("constant")
def _constant(site: OpContext) -> Value:
    array = site["value"]
    return Constant(array)() if array.ndim else build.full(site.shape, array, site.dtype)


@rule("chlo.constant_like")
def _constant_like(site: OpContext, like: Value) -> Value:
    return build.full(like.shape, site["value"], site.dtype)


@rule("tuple", "optimization_barrier", "tensor.cast")
@rule("@Sharding", "@LayoutConstraint", "@annotate_device_placement")
@rule("sdy.sharding_constraint", "sdy.reshard")
def _identity(site: OpContext, *operands: Value) -> Sequence[Value]:
    return operands


@rule("after_all", "create_token")
def _token(site: OpContext, *tokens: Value) -> Value:
    return build.constant(False)


@rule("get_dimension_size")
def _dimension_size(site: OpContext, x: Value) -> Value:
    size = x.shape[site["dimension"]]
    if isinstance(size, int):
        return build.constant(size, site.dtype)
    return build.cast(build.dim_value(size), site.dtype)


def _result_shape(site: OpContext, given: Sequence[Value]) -> Shape:
    """The dynamic form of an operation has its result's shape as a last operand."""
    return shape_of(given[0]) if given else site.shape


@rule("iota", "dynamic_iota")
def _iota(site: OpContext, *given: Value) -> Value:
    shape, axis = _result_shape(site, given), site["iota_dimension"]
    return build.broadcast(build.cast(build.iota((shape[axis],), 0), site.dtype), shape, [axis])


@rule("broadcast_in_dim", "dynamic_broadcast_in_dim")
def _broadcast_in_dim(site: OpContext, x: Value, *given: Value) -> Value:
    shape, index = _result_shape(site, given), []
    for size, axis in zip(x.shape, site["broadcast_dimensions"], strict=True):
        step: Dim = 1
        if size != shape[axis]:
            fits = [
                build.all_of(*map(build.at_most, (size, n), (n, size))) for n in (1, shape[axis])
            ]
            require(build.any_of(*fits), shape[axis], size)
            step = dims.minimum(size - 1, 1)
        index.append(step * dims.axis(axis))
    return build.view(x, Window.of(shape, index))


@rule("broadcast")
def _broadcast(site: OpContext, x: Value) -> Value:
    return build.broadcast(x, (*site["broadcast_sizes"], *x.shape))


@rule("reshape", "dynamic_reshape")
def _reshape(site: OpContext, x: Value, *given: Value) -> Value:
    shape = _result_shape(site, given)
    needed, size = dims.product(shape), x.type.size
    require(build.all_of(build.at_most(needed, size), build.at_most(size, needed)), needed, size)
    return build.reshape(x, shape)


@rule("transpose")
def _transpose(site: OpContext, x: Value) -> Value:
    return build.transpose(x, site["permutation"])


@rule("reverse")
def _reverse(site: OpContext, x: Value) -> Value:
    for axis in site["dimensions"]:
        x = build.flip(x, axis)
    return x


@rule("concatenate")
def _concatenate(site: OpContext, *parts: Value) -> Value:
    axis, shape = site["dimension"], parts[0].shape
    fitted = [fit(part, (*shape[:axis], part.shape[axis], *shape[axis + 1 :])) for part in parts]
    return build.concatenate(fitted, axis)


@rule("slice", "real_dynamic_slice")
def _slice(site: OpContext, x: Value, *given: Value) -> Value:
    names = ("start_indices", "limit_indices", "strides")
    starts, stops, steps = map(sizes_of, given) if given else (site[name] for name in names)
    shape = []
    for size, start, stop, step in zip(x.shape, starts, stops, steps, strict=True):
        ordered = map(build.at_most, (0, start, stop, 1), (start, stop, size, step))
        require(build.all_of(*ordered), stop, size)
        shape.append(dims.maximum(dims.floordiv(stop - start + step - 1, step), 0))
    return build.view(x, Window.box(tuple(shape), starts, steps))


def clamped_box(within: Shape, shape: Shape, starts: Sequence[Dim]) -> Window:
    """A box that would stick out is moved inside."""
    inside = []
    for whole, size, start in zip(within, shape, starts, strict=True):
        require(build.at_most(size, whole), size, whole)
        inside.append(dims.minimum(dims.maximum(start, 0), whole - size) if size != whole else 0)
    return Window.box(shape, inside)


@rule("dynamic_slice")
def _dynamic_slice(site: OpContext, x: Value, *starts: Value) -> Value:
    window = clamped_box(x.shape, tuple(site["slice_sizes"]), list(map(index_of, starts)))
    return build.view(x, window)


@rule("dynamic_update_slice")
def _dynamic_update_slice(site: OpContext, x: Value, update: Value, *starts: Value) -> Value:
    return build.update(x, clamped_box(x.shape, update.shape, list(map(index_of, starts))), update)


def padded(
    x: Value, fill: Value, lows: Sequence[Dim], highs: Sequence[Dim], gaps: Sequence[Dim]
) -> Value:
    """`gaps` go between the elements. A negative amount at an edge removes elements."""
    spans = [n + dims.maximum(n - 1, 0) * gap for n, gap in zip(x.shape, gaps, strict=True)]
    before, after = ([dims.maximum(amount, 0) for amount in side] for side in (lows, highs))
    larger = tuple(map(sum, zip(before, spans, after, strict=True)))
    window = Window.box(x.shape, before, [gap + 1 for gap in gaps])
    x = build.update(build.broadcast(fill, larger), window, x)
    shape = tuple(dims.maximum(sum(parts), 0) for parts in zip(lows, spans, highs, strict=True))
    return build.view(x, Window.box(shape, [dims.maximum(-low, 0) for low in lows]))


@rule("pad", "dynamic_pad")
def _pad(site: OpContext, x: Value, fill: Value, *given: Value) -> Value:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    lows, highs, gaps = map(sizes_of, given) if given else (site[name] for name in names)
    for gap in gaps:
        require(build.at_most(0, gap), 0, gap)
    return padded(x, fill, lows, highs, gaps)
