"""Questions about an array's memory, and the functions that work on strides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from numfuse.frontend.trace import current
from numfuse.frontend.values import layout
from numfuse.frontend.values.convert import as_shape, as_sizes, asarray, equal
from numfuse.frontend.values.lowerings import attribute, implements, method, unsupported
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Traced, TracedArray, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.libraries.numpy import creation
from numfuse.libraries.numpy.grids import unwritable
from numfuse.libraries.numpy.operands import folded, require_all, static
from numfuse.libraries.numpy.shapes import ravel
from numfuse.ops import build
from numfuse.ops.views import Window


def _stand_in(array: TracedArray, memory: Any) -> Any:
    """A real array with the same shape and strides, at its place in `memory`. Never read it."""
    if not array.cell.layout_known:
        raise unsupported("asking about this array's memory", "call `.copy()` on it first")
    offset, *numbers = (
        int(python_int(dim)) for dim in (array.offset, *array.dims, *array.byte_strides)
    )
    start = as_strided(memory, (2, memory.size), (offset, 1))[1, : array.dtype.itemsize]
    return as_strided(start.view(array.dtype), numbers[: array.ndim], numbers[array.ndim :])


def _memory() -> Any:
    return np.zeros(np.dtype(np.complex128).itemsize, np.uint8)


class Flags:
    """`array.flags`, as far as it can be known while capturing."""

    __slots__ = ("_array",)
    _LAYOUT = ("c_contiguous", "f_contiguous", "contiguous", "fortran", "fnc", "forc")

    def __init__(self, array: TracedArray) -> None:
        self._array = array

    def __getattr__(self, name: str) -> bool:
        if name not in self._LAYOUT:
            raise unsupported(f"`.flags.{name}`", "read it outside the compiled function")
        is_dense = self._array.cell.layout_known and self._array.is_dense(range(self._array.ndim))
        if is_dense and name in ("c_contiguous", "contiguous"):  # Whatever its sizes.
            return True
        return bool(getattr(_stand_in(self._array, _memory()).flags, name))

    def __getitem__(self, key: str) -> Any:
        short = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}
        return getattr(self, short.get(key, key.lower()))

    def _set(self, *_: Any, **keywords: Any) -> None:
        raise unsupported("changing an array's flags", "do it outside the compiled function")

    writeable = property(lambda self: self._array.writeable, _set)


@attribute("flags")
def _flags(array: Traced) -> Any:
    return current().born(Flags(asarray(array)))


implements(Flags.__getitem__, creates=True)(Flags.__getitem__)
method("setflags")(Flags._set)


@implements(np.isfortran)
def _isfortran(a: Any) -> Any:
    return Flags(asarray(a)).fnc


def _overlap(function: Callable[..., bool], a: Any, b: Any, /, max_work: Any = None) -> bool:
    first, second = asarray(a), asarray(b)
    if first.cell is second.cell:
        memory = _memory()
        return function(_stand_in(first, memory), _stand_in(second, memory), static(max_work))
    for link in first.cell.links:
        if link.other is second.cell:
            refuse_if(link.flag, "these arrays may or may not share memory", "copy one of them")
    if first.cell.birth < 0 and second.cell.birth < 0:
        raise unsupported("asking whether two inputs share memory", "ask before the call")
    return False


for _function in (np.shares_memory, np.may_share_memory):
    implements(_function)(functools.partial(_overlap, _function))


@implements(as_strided)
def _as_strided(
    x: Any, shape: Any = None, strides: Any = None, subok: Any = False, writeable: Any = True
) -> TracedArray:
    array, hint = asarray(x), "use `sliding_window_view`, or slices"
    if not array.cell.layout_known or not array.is_dense(array.order):
        raise unsupported("`as_strided` of an array with gaps", hint)
    sizes, itemsize = array.dims if shape is None else as_shape(shape), array.dtype.itemsize
    if strides is None:
        given = layout.dense_strides(sizes, itemsize)
        given = array.byte_strides if not array.is_dense(range(array.ndim)) else given
    else:
        given = as_sizes(strides)
    if len(given) != len(sizes):
        raise ValueError("mismatch in length of strides and shape")
    steps = [stride // itemsize for stride in given]
    last: Dim = sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    is_inside = build.all_of(
        build.at_most(last, dims.product(array.dims) - 1),
        *(equal(step * itemsize, stride) for step, stride in zip(steps, given, strict=True)),
        *(build.at_most(0, step) for step in steps),
    )
    is_inside = build.any_of(is_inside, equal(dims.product(sizes), 0))
    is_outside = folded("invert", is_inside)
    refuse_if(is_outside, "`as_strided` reaches outside the elements of its array", hint)
    index: Dim = sum(step * dims.axis(axis) for axis, step in enumerate(steps))
    view = ravel(array, "K").windowed(Window.of(sizes, (index,)), bool(static(writeable)))
    return unwritable(view)


@implements(np.require)
def _require(a: Any, dtype: Any = None, requirements: Any = None) -> TracedArray:
    np.require(np.ones(1), requirements=requirements)
    wanted = {"A" if name.upper() == "ALIGNED" else name[0].upper() for name in requirements or ()}
    if "O" in wanted:
        raise unsupported("`require` with 'OWNDATA'", "call `.copy()`")
    order = next((letter for letter in "CF" if letter in wanted), "A")
    found = creation.array(a, dtype, copy=None, order=order)
    return creation.array(found, order=order) if "W" in wanted and not found.writeable else found


@implements(np.asarray_chkfinite)
def _asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> TracedArray:
    found = creation.array(a, dtype, copy=None, order=order)
    if found.dtype.kind in "fc":
        require_all(np.isfinite(found), ValueError, "array must not contain infs or NaNs")
    return found
