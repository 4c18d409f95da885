"""An array's shape, and the functions that give the same elements under another."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numfuse.frontend.trace import current
from numfuse.frontend.values import layout
from numfuse.frontend.values.broadcasting import checked_stretching
from numfuse.frontend.values.convert import as_shape, as_sizes, asarray, equal, require, traced
from numfuse.frontend.values.lowerings import SETTERS, attribute, implements, method, unsupported
from numfuse.frontend.values.storage import Reshaped, refuse_if
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.operands import flat, one_axis, some_axes, static
from numfuse.ops import build
from numfuse.ops.views import Window


@implements(np.shape)
@attribute("shape")
def _shape(a: Any) -> tuple[Any, ...]:
    return tuple(map(python_int, traced(a).dims))


@implements(np.ndim)
@attribute("ndim")
def _ndim(a: Any) -> int:
    return traced(a).ndim


@implements(np.size)
@attribute("size")
def _size(a: Any, axis: Any = None) -> Any:
    shape = traced(a).dims
    return python_int(dims.product(shape[at] for at in some_axes(axis, len(shape))))


@implements(len)
def _len(item: Traced, /) -> Any:
    if not item.ndim:
        raise TypeError(f"object of type '{item.python_type.__name__}' has no len()")
    return python_int(item.dims[0])


@attribute("strides")
def _strides(array: Traced) -> tuple[Any, ...]:
    found = asarray(array)
    if not found.cell.layout_known:
        raise unsupported("`.strides` of this array", "call `np.ascontiguousarray` on it first")
    return tuple(map(python_int, found.byte_strides))


attribute("dtype")(operator.attrgetter("visible_dtype"))
attribute("itemsize")(operator.attrgetter("dtype.itemsize"))
attribute("nbytes")(lambda array: python_int(dims.product(array.dims) * array.dtype.itemsize))


def _keeps_scalars(function: Callable[..., TracedArray]) -> Callable[..., Any]:
    """NumPy's scalars have the array methods, which give a scalar where no axis is left."""

    @functools.wraps(function)
    def lowering(a: Any, *args: Any, **keywords: Any) -> Any:
        result = function(asarray(a), *args, **keywords)
        is_scalar = isinstance(a, TracedScalar) and not a.is_python and not result.ndim
        return TracedScalar(result.value) if is_scalar else result

    return lowering


def permuted(array: TracedArray, order: Sequence[int]) -> TracedArray:
    return array.windowed(Window.transposing(array.dims, order))


@implements(np.transpose)
@attribute("T")
@_keeps_scalars
def transpose(a: TracedArray, axes: Any = None) -> TracedArray:
    if axes is None:
        return permuted(a, range(a.ndim)[::-1])
    order = normalize_axis_tuple(static(axes), a.ndim)
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    return permuted(a, order)


@method("transpose")
def _transpose_method(a: Any, /, *axes: Any) -> Any:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes)
@method("swapaxes")
def swapaxes(a: Any, axis1: Any, axis2: Any) -> TracedArray:
    array = asarray(a)
    first, second = one_axis(axis1, array.ndim), one_axis(axis2, array.ndim)
    swapped = {first: second, second: first}
    return permuted(array, [swapped.get(axis, axis) for axis in range(array.ndim)])


@implements(np.matrix_transpose)
@attribute("mT")
def _matrix_transpose(x: Any, /) -> TracedArray:
    if asarray(x).ndim < 2:
        raise ValueError("matrix transpose with ndim < 2 is undefined")
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> TracedArray:
    array = asarray(a)
    old, new = (normalize_axis_tuple(static(axes), array.ndim) for axes in (source, destination))
    if len(old) != len(new):
        raise ValueError("`source` and `destination` must have the same number of elements")
    moved = dict(zip(new, old, strict=True))
    others = (axis for axis in range(array.ndim) if axis not in old)
    return permuted(array, [moved[at] if at in moved else next(others) for at in range(array.ndim)])


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> TracedArray:
    array, axes = asarray(a), axis if isinstance(axis, tuple | list) else (axis,)
    ndim = array.ndim + len(axes)
    added = normalize_axis_tuple(axes, ndim)
    kept = [at for at in range(ndim) if at not in added]
    shape = [array.dims[kept.index(at)] if at in kept else 1 for at in range(ndim)]
    return array.windowed(Window.of(shape, list(map(dims.axis, kept))))


@implements(np.squeeze)
@method("squeeze")
@_keeps_scalars
def squeeze(a: TracedArray, axis: Any = None) -> TracedArray:
    dropped = some_axes(axis, a.ndim)
    for at in dropped:
        is_one = equal(a.dims[at], 1)
        if axis is None and not isinstance(a.dims[at], int):
            refuse_if(is_one, "`squeeze` meets a run-time size of 1", "name the axes with `axis=`")
        elif axis is not None:
            require(is_one, ValueError, "cannot squeeze out an axis whose size is not 1")
    kept = [at for at, n in enumerate(a.dims) if at not in dropped or (axis is None and n != 1)]
    index = [dims.axis(kept.index(at)) if at in kept else 0 for at in range(a.ndim)]
    return a.windowed(Window.of([a.dims[at] for at in kept], index))


def at_least(ndim: int, item: Any) -> TracedArray:
    array = asarray(item)
    if array.ndim >= ndim:
        return array
    return expand_dims(at_least(ndim - 1, array), 2 if ndim == 3 else 0)


def _all_at_least(ndim: int, /, *items: Any) -> Any:
    arrays = tuple(at_least(ndim, item) for item in items)
    return arrays[0] if len(arrays) == 1 else arrays


for _rank, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    implements(_function)(functools.partial(_all_at_least, _rank))


@implements(np.broadcast_to, creates=True)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> TracedArray:
    source, target = asarray(array), as_shape(shape)
    if source.ndim > len(target):
        raise ValueError("input operand has more dimensions than allowed by the axis remapping")
    return source.windowed(checked_stretching(source.dims, target), writeable=False)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    array = asarray(m)
    axes = some_axes(tuple(axis) if isinstance(axis, list) else axis, array.ndim)
    return array[tuple(slice(None, None, -1 if at in axes else 1) for at in range(array.ndim))]


def order_letter(array: TracedArray, order: Any, default: str) -> str:
    """`order=` as "C", "F" or "K"."""
    letter: str = default if order is None else order.upper()
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if letter != "A":
        return letter
    _strides(array)
    axes = range(array.ndim)
    is_fortran = array.is_dense(axes[::-1]) and not array.is_dense(axes)
    in_c, in_fortran = (is_dense_at_run_time(array, own) for own in (axes, axes[::-1]))
    differs = in_c if is_fortran else build.all_of(in_fortran, build.apply("invert", in_c))
    differs = build.all_of(differs, build.at_most(1, dims.product(array.dims)))
    refuse_if(differs, 'a run-time size decides what `order="A"` means', 'write "C" or "F"')
    return "F" if is_fortran else "C"


def is_dense_at_run_time(array: TracedArray, order: Sequence[int]) -> Value:
    """As `a[:, :k]` is, where `k` is the whole width."""
    wanted = layout.dense_strides(array.dims, array.dtype.itemsize, order)
    triples = zip(array.dims, array.byte_strides, wanted, strict=True)
    return build.all_of(
        *(build.any_of(equal(n, 1), equal(own, dense)) for n, own, dense in triples)
    )


def _fits_at_run_time(array: TracedArray, new: Shape) -> Value:
    """Whether each pair of neighbouring axes is evenly spaced, or stays apart in the new shape."""
    axes = [at for at, size in enumerate(array.dims) if size != 1]
    strides, fits = array.byte_strides, []
    for outer, inner in itertools.pairwise(axes):
        block = dims.product(array.dims[inner:])
        cuts = (equal(block, dims.product(new[at:])) for at in range(1, len(new)))
        fits.append(build.any_of(equal(strides[outer], array.dims[inner] * strides[inner]), *cuts))
    return build.all_of(*fits)


def _may_be_view(source: TracedArray, is_view: Value) -> Value:
    """`is_view` need be right only if the layout is known and no run-time size is below 2."""
    short = [build.at_most(size, 1) for size in source.dims if not isinstance(size, int)]
    return build.any_of(build.constant(not source.cell.layout_known), is_view, *short)


def _refuse_if_it_fits(array: TracedArray, new: Shape) -> None:
    """Ahead of NumPy's error for a reshape that may not copy."""
    doubt = _may_be_view(array, _fits_at_run_time(array, new))
    refuse_if(doubt, "a run-time size decides whether this needs a copy", "use plain `reshape`")


def perhaps_view(copy: TracedArray, source: TracedArray, is_view: Value) -> TracedArray:
    """A copy, which may not be written in the runs where NumPy might have given a view."""
    doubt = _may_be_view(source, is_view)
    if (known := build.known(doubt)) is None or known:
        copy.cell.link(source.cell, doubt, exact=False)
    return copy


def _resolved(shape: Any, size: Dim) -> Shape:
    sizes = list(as_sizes(shape))
    unknown = [at for at, n in enumerate(sizes) if isinstance(n, int) and n < 0]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    for at, n in enumerate(sizes):
        if not isinstance(n, int) and not dims.nonnegative(n):
            refuse_if(build.at_most(n, -1), "a run-time size is negative", "write -1 literally")
            sizes[at] = dims.maximum(n, 0)
    shown = ", ".join("newaxis" if at in unknown else "{}" for at in range(len(sizes)))
    message = f"cannot reshape array of size {{}} into shape ({shown})"
    given = [n for at, n in enumerate(sizes) if at not in unknown]
    fits: list[Value] = []
    for at in unknown:
        rest = dims.product(given)
        fits.append(build.at_most(1, rest))
        sizes[at] = dims.exact_quotient(size, rest) or dims.floordiv(size, rest)
    fits.append(equal(dims.product(sizes), size))
    require(build.all_of(*fits), ValueError, message, size, *given)
    return tuple(sizes)


def _reshaped_view(array: TracedArray, shape: Shape) -> TracedArray | None:
    if window := build.splitting_window(array.dims, shape):
        return array.windowed(window)
    strides = layout.reshaped_strides(array.dims, array.byte_strides, shape, array.dtype.itemsize)
    if strides is None or not array.cell.layout_known:
        return None
    return array.through(Reshaped(shape), shape, strides)


@implements(np.reshape)
@_keeps_scalars
def reshape(a: TracedArray, /, shape: Any, order: Any = "C", *, copy: Any = None) -> TracedArray:
    letter, new = order_letter(a, order, "C"), _resolved(shape, dims.product(a.dims))
    if letter == "K":
        raise ValueError("order 'K' is not permitted for reshaping")
    if letter == "F":
        a, new = transpose(a), new[::-1]
    if (result := None if static(copy) else _reshaped_view(a, new)) is None:
        if static(copy) is False:
            _strides(a)
            _refuse_if_it_fits(a, new)
            raise ValueError("Unable to avoid creating a copy while reshaping.")
        result = fresh(build.reshape(a.value, new))
        result = result if static(copy) else perhaps_view(result, a, _fits_at_run_time(a, new))
    return permuted(result, range(result.ndim)[::-1]) if letter == "F" else result


@method("reshape")
def _reshape_method(a: Any, /, *shape: Any, order: Any = "C", copy: Any = None) -> Any:
    if not shape:
        raise TypeError("reshape() takes exactly 1 argument (0 given)")
    return reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def _in_order(array: TracedArray, order: Any) -> TracedArray:
    """The array with its axes in the order in which `order=` runs through them."""
    letter = order_letter(array, order, "C")
    if letter == "K":
        _strides(array)
    axes = range(array.ndim)
    return permuted(array, {"C": axes, "F": axes[::-1], "K": array.order}[letter])


@implements(np.ravel)
@method("ravel")
def ravel(a: Any, order: Any = "C") -> TracedArray:
    array = _in_order(asarray(a), order)
    is_view = array.is_dense(range(array.ndim)) and array.cell.layout_known
    view = _reshaped_view(array, (dims.product(array.dims),)) if is_view else None
    if view is not None:
        return view
    is_dense = is_dense_at_run_time(array, range(array.ndim))
    return perhaps_view(fresh(flat(array.value)), array, is_dense)


@method("flatten")
def _flatten(a: Any, /, order: Any = "C") -> TracedArray:
    return fresh(flat(_in_order(asarray(a), order).value))


def _set_shape(array: Traced, shape: Any) -> None:
    if not isinstance(array, TracedArray):
        raise AttributeError("attribute 'shape' of a scalar is not writable")
    is_elsewhere = array.birth < current().scope.start or array.is_chosen or array.cell.links
    if is_elsewhere or not array.cell.layout_known:
        raise unsupported("assigning to `.shape` of an array made elsewhere", "use `reshape`")
    new = _resolved(shape, dims.product(array.dims))
    if (view := _reshaped_view(array, new)) is None:
        _refuse_if_it_fits(array, new)
        raise AttributeError("Incompatible shape for in-place modification")
    array.steps, array.dims, array.byte_strides = view.steps, view.dims, view.byte_strides


SETTERS["shape"] = _set_shape
