"""Diagonals and triangles of matrices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import (
    as_dtype,
    as_index,
    as_shape,
    asarray,
    equal,
    has_tracers,
    require,
    result_like,
    value_of,
)
from numfuse.frontend.values.lowerings import Unlowered, implements, method
from numfuse.frontend.values.tracers import TracedArray, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy.along import as_size, counting
from numfuse.libraries.numpy.operands import flat, one_axis, static, strong
from numfuse.libraries.numpy.repetition import cycled
from numfuse.ops import build
from numfuse.ops.reductions import Accumulate
from numfuse.ops.views import Window


def _relative(name: str, shape: Shape, k: Any) -> Value:
    """Compares each element's column with that of diagonal `k` in its row."""
    rows, columns = (build.iota(shape, len(shape) - back) for back in (2, 1))
    return build.apply(name, columns, build.add(rows, as_index(k)))


@implements(np.eye, creates=True)
def _eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None
) -> Any:
    is_fortran = np.empty((2, 2), order=order, device=device).flags.f_contiguous
    ones = _relative("equal", as_shape((N, N if M is None else M)), k)
    return fresh(build.cast(ones, as_dtype(dtype)), (1, 0) if is_fortran else None)


@implements(np.identity, creates=True)
def _identity(n: Any, dtype: Any = None) -> Any:
    return _eye(n, dtype=dtype)


@implements(np.tri, creates=True)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    if any(isinstance(item, float) for item in (N, M, k)):
        raise Unlowered  # NumPy accepts these, and deprecates them from 2.5 on.
    shape = tuple(dims.maximum(as_size(size), 0) for size in (N, N if M is None else M))
    return fresh(build.cast(_relative("less_equal", shape, k), as_dtype(dtype)))


def _triangle(name: str, /, m: Any, k: Any = 0) -> Any:
    array = asarray(m)
    if not array.ndim:
        raise TypeError("a triangle needs an array with at least one dimension")
    value = array.value if array.ndim > 1 else build.broadcast(array.value, array.dims * 2)
    mask = _relative(name, value.shape[-2:], k)
    kept = build.select(build.broadcast(mask, value.shape), value, 0)
    return result_like(kept, [fresh(mask), array])


implements(np.tril)(functools.partial(_triangle, "less_equal"))
implements(np.triu)(functools.partial(_triangle, "greater_equal"))


def _diagonal_window(shape: Shape, offset: Dim, first: int, second: int) -> Window:
    row, column = dims.maximum(-offset, 0), dims.maximum(offset, 0)
    length = dims.maximum(dims.minimum(shape[first] - row, shape[second] - column), 0)
    others = [axis for axis in range(len(shape)) if axis not in (first, second)]
    index = {axis: dims.axis(at) for at, axis in enumerate(others)}
    starts = {first: row + dims.axis(len(others)), second: column + dims.axis(len(others))}
    entries = [starts[axis] if axis in starts else index[axis] for axis in range(len(shape))]
    return Window.of([*(shape[axis] for axis in others), length], entries)


@implements(np.diagonal)
@method("diagonal")
def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    array = asarray(a)
    if array.ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    first, second = one_axis(axis1, array.ndim), one_axis(axis2, array.ndim)
    if first == second:
        raise ValueError("axis1 and axis2 cannot be the same")
    window = _diagonal_window(array.dims, as_size(offset), first, second)
    return array.windowed(window, writeable=False)


@implements(np.trace)
@method("trace")
def _trace(
    a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None
) -> Any:
    return np.add.reduce(_diagonal(a, offset, axis1, axis2), -1, dtype, out)


@implements(np.diagflat)
def _diagflat(v: Any, k: Any = 0) -> Any:
    vector, offset = flat(strong(v).value), as_size(k)
    row, column = dims.maximum(-offset, 0), dims.maximum(offset, 0)
    zeros = build.full((vector.shape[0] + row + column,) * 2, 0, vector.dtype)
    window = Window.of(vector.shape, (row + dims.axis(0), column + dims.axis(0)))
    return fresh(build.update(zeros, window, vector))


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Any:
    array = asarray(v)
    if array.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return _diagflat(array, k) if array.ndim == 1 else _diagonal(array, k)


def _require_cube(shape: Shape) -> None:
    if len(shape) < 2:
        raise ValueError("array must be at least 2-d")
    is_cube = build.all_of(*(equal(size, shape[0]) for size in shape))
    require(is_cube, ValueError, "All dimensions of input must be of equal length")


@implements(np.fill_diagonal)
def _fill_diagonal(a: TracedArray, val: Any, wrap: Any = False) -> None:
    if a.ndim != 2:
        _require_cube(a.dims)
    values = flat(value_of(val, a.dtype))
    if a.ndim == 2 and static(wrap):
        step = a.dims[1] + 1
        count = (dims.product(a.dims) + step - 1) // step
        window = Window.of((count,), (step * dims.axis(0),))
        old = flat(a.value)
        new = build.update(old, window, cycled(values, build.view(old, window)))
        a.write(build.reshape(new, a.dims))
    else:
        window = Window.of((dims.minimum(*a.dims[:2]),), (dims.axis(0),) * a.ndim)
        target = a.windowed(window)
        target.write(cycled(values, target.value))


@implements(np.diag_indices)
def _diag_indices(n: Any, ndim: Any = 2) -> Any:
    return (fresh(counting(dims.maximum(as_size(n), 0))),) * int(ndim)


@implements(np.diag_indices_from)
def _diag_indices_from(arr: Any) -> Any:
    _require_cube(arr.dims)
    return _diag_indices(python_int(arr.dims[0]), arr.ndim)


def _triangle_indices(
    function: Callable[..., Any], /, n: Any, k: Any = 0, m: Any = None
) -> tuple[Any, ...]:
    n, k, m = (python_int(as_size(item)) for item in (n, k, n if m is None else m))
    if not has_tracers((n, k, m)):  # NumPy's own answer has a static shape.
        return tuple(current().call(function, n, k, m))
    is_lower = function is np.tril_indices
    return np.nonzero(_tri(n, m, k, BOOL) if is_lower else ~_tri(n, m, k - 1, BOOL))


def _triangle_indices_from(function: Callable[..., Any], /, arr: Any, k: Any = 0) -> Any:
    if arr.ndim != 2:
        raise ValueError("input array must be 2-d")
    return current().call(function, python_int(arr.dims[0]), k, python_int(arr.dims[1]))


for _function in (np.tril_indices, np.triu_indices):
    implements(_function)(functools.partial(_triangle_indices, _function))
implements(np.tril_indices_from)(functools.partial(_triangle_indices_from, np.tril_indices))
implements(np.triu_indices_from)(functools.partial(_triangle_indices_from, np.triu_indices))


@implements(np.mask_indices, creates=True)
def _mask_indices(n: Any, mask_func: Any, k: Any = 0) -> Any:
    ones = fresh(build.full(as_shape((n, n)), 1, INDEX))
    return np.nonzero(current().call(mask_func, ones, k) != 0)


@implements(np.vander)
def _vander(x: Any, N: Any = None, increasing: Any = False) -> Any:
    points = strong(x)
    if points.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    shape = points.dims + (points.dims if N is None else as_shape(N))
    factors = build.broadcast(value_of(points, np.promote_types(points.dtype, INDEX)), shape, [0])
    factors = build.select(build.apply("equal", build.iota(shape, 1), 0), 1, factors)
    powers = Accumulate("multiply", 1)(factors)
    return fresh(powers if static(increasing) else build.flip(powers, 1))
