"""The bits and bytes of elements: views under another dtype, `byteswap` and `packbits`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import as_dtype, equal, require
from numfuse.frontend.values.lowerings import Unlowered, implements, method, unsupported
from numfuse.frontend.values.specialisation import prefer_static
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, DType, kind_of, replaced
from numfuse.libraries.numpy.along import as_size, contents_along, like_fortran
from numfuse.libraries.numpy.operands import ABSENT, static
from numfuse.libraries.numpy.untouched import untouched
from numfuse.ops import build
from numfuse.ops.build import apply
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.reductions import PackBits
from numfuse.ops.slopes import differentiated_as
from numfuse.ops.views import Window

UINT8: DType = np.dtype(np.uint8)
_MOST_DEALT_BITS = 63  # Rows shorter than a vector are packed side by side.


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _as(value: Value, dtype: DType) -> Value:
    """The same bits as another real dtype of the same size."""
    if value.dtype == dtype or value.dtype == BOOL:
        return build.cast(value, dtype)
    if dtype != BOOL:
        return Bitcast(dtype)(value)
    is_other = build.reduce("bitwise_or", apply("greater", _as(value, UINT8), 1))
    refuse_if(is_other, "a byte other than 0 or 1 is viewed as a bool", "compare it with `!= 0`")
    return build.cast(value, BOOL)


def _every(value: Value, axis: int, step: int) -> list[Value]:
    """The axis dealt out into `step` arrays."""
    size = value.shape[axis] // step
    return [build.slice_axis(value, axis, start, size, step) for start in range(step)]


def _joined(parts: list[Value], dtype: DType, width: int) -> Value:
    """Fields of `width` bits as one number, the least significant first."""
    shifted = (apply("left_shift", build.cast(x, dtype), width * at) for at, x in enumerate(parts))
    return functools.reduce(functools.partial(apply, "bitwise_or"), shifted)


def _split(value: Value, axis: int, count: int, width: int, is_reversed: bool = False) -> Value:
    """Each element as `count` along the axis, which are its fields of `width` bits."""
    size = value.shape[axis]
    shape = replaced(value.shape, axis, size, count)
    copies = build.broadcast(value, shape, [at + (at > axis) for at in range(value.ndim)])
    place = build.cast(build.iota(shape, axis + 1), value.dtype)
    place = build.subtract(count - 1, place) if is_reversed else place
    fields = apply("right_shift", copies, build.multiply(place, width))
    fields = apply("bitwise_and", fields, (1 << width) - 1)
    return build.reshape(fields, replaced(value.shape, axis, size * count))


def _reinterpret(value: Value, dtype: DType) -> Value:
    """The bytes along the last axis as elements of `dtype`, on a little-endian machine."""
    last, old, new = value.ndim - 1, value.dtype.itemsize, dtype.itemsize
    if value.dtype == dtype:
        return value
    if value.dtype.kind == "c":
        parts = [build.reshape(apply(name, value), (*value.shape, 1)) for name in ("real", "imag")]
        shape = (*value.shape[:-1], 2 * value.shape[-1])
        return _reinterpret(build.reshape(build.concatenate(parts, last + 1), shape), dtype)
    if dtype.kind == "c":
        return apply("complex", *_every(_reinterpret(value, np.finfo(dtype).dtype), last, 2))
    if old == new:
        return _as(value, dtype)
    words, unsigned = _as(value, _unsigned(value.dtype)), _unsigned(dtype)
    if old < new:
        return _as(_joined(_every(words, last, new // old), unsigned, 8 * old), dtype)
    return _as(build.cast(_split(words, last, old // new, 8 * new), unsigned), dtype)


@dataclass(frozen=True)
class Reinterpreted:
    """The step from an array to its view under another dtype."""

    dtype: DType
    is_swapped: bool = False  # The view's byte order.
    was_swapped: bool = False  # That of the array.

    def read(self, base: Value) -> Value:
        if not base.ndim:
            return build.reshape(self.read(build.reshape(base, (1,))), ())
        found = _reinterpret(_swapped(base) if self.was_swapped else base, self.dtype)
        return _swapped(found) if self.is_swapped else found

    def write(self, base: Value, new: Value) -> Value:
        back = Reinterpreted(base.dtype, self.was_swapped, self.is_swapped)
        written = build.view(back.read(new), Window.whole(base.shape))
        is_alike = _real_dtype(base.dtype) == _real_dtype(self.dtype)
        if kind_of(base.dtype) not in "fc" or (is_alike and self.is_swapped == self.was_swapped):
            return written
        return differentiated_as(written, lambda: self._survivors(base, new))

    def _survivors(self, base: Value, new: Value) -> Value:
        """The real numbers in `base` of which no byte was written, and zeros for the others."""
        part, kept = _real_dtype(base.dtype), untouched(self.read(base), new)
        flags = build.select(kept, build.constant(1, UINT8), 0)
        flags = build.reshape(flags, flags.shape or (1,))
        flags = build.broadcast(flags, (*flags.shape, new.dtype.itemsize), range(flags.ndim))
        parts = _reinterpret(build.reshape(base, base.shape or (1,)), part)
        flags = build.reshape(flags, (*parts.shape, part.itemsize))
        is_whole = apply("equal", build.reduce("minimum", flags, [parts.ndim]), 1)
        return build.reshape(_reinterpret(build.select(is_whole, parts, 0), base.dtype), base.shape)


@method("view")
def _view(array: Traced, /, dtype: Any = ABSENT, type: Any = np.ndarray) -> Any:
    if dtype is not ABSENT and dtype is not np.ndarray and np.dtype(dtype).kind in "mM":
        raise Unlowered
    if type is not np.ndarray:
        raise unsupported("a view as a subclass of `ndarray`", "use plain arrays")
    dtype = array.visible_dtype if dtype is ABSENT or dtype is np.ndarray else np.dtype(dtype)
    is_swapped, was_swapped = not dtype.isnative, not array.visible_dtype.isnative
    dtype = as_dtype(dtype.newbyteorder() if is_swapped else dtype)
    if (dtype, is_swapped) == (array.dtype, was_swapped) and isinstance(array, TracedArray):
        return array.windowed(Window.whole(array.dims))
    step = Reinterpreted(dtype, is_swapped, was_swapped)
    old, new = array.dtype.itemsize, dtype.itemsize
    if old != new and not array.ndim:
        raise ValueError("Changing the dtype of a 0d array needs the same itemsize")
    if not isinstance(array, TracedArray):
        return TracedScalar(step.read(array.value))
    shape, strides = array.dims, array.byte_strides
    if old != new:
        if not array.cell.layout_known:
            raise unsupported(
                "changing the item size of an array whose layout is not known",
                "call `np.ascontiguousarray` on it first",
            )
        is_dense = [equal(strides[-1], old), equal(shape[-1], 1), equal(dims.product(shape), 0)]
        message = "To change to a dtype of a different size, the last axis must be contiguous"
        require(build.any_of(*is_dense), ValueError, message)
        message = "the size of the dtype must be a divisor of the size in bytes of the last axis"
        require(equal(shape[-1] * old % new, 0), ValueError, message)
        shape, strides = (*shape[:-1], shape[-1] * old // new), (*strides[:-1], new)
    return array.through(step, shape, strides, dtype=dtype)


def _swapped(value: Value) -> Value:
    if value.dtype.kind == "c":
        return apply("complex", *(_swapped(apply(name, value)) for name in ("real", "imag")))
    word = _as(value, _unsigned(value.dtype))
    shifts = reversed(range(0, 8 * word.dtype.itemsize, 8))
    parts = [apply("bitwise_and", apply("right_shift", word, shift), 255) for shift in shifts]
    return _as(_joined(parts, word.dtype, 8), value.dtype)


@method("byteswap")
def _byteswap(array: Traced, /, inplace: Any = False) -> Any:
    swapped = array.value if array.dtype.itemsize == 1 else _swapped(array.value)
    if not isinstance(array, TracedArray):
        array.dtype.type(0).byteswap(static(inplace))
        return TracedScalar(swapped)
    if not static(inplace):
        return like_fortran(swapped, array)
    array.write(swapped)
    return array


def _resized(value: Value, axis: int, size: Dim) -> Value:
    """Cut short, or lengthened with zeros."""
    kept = dims.minimum(value.shape[axis], size)
    zeros = build.full(replaced(value.shape, axis, size), 0, value.dtype)
    window = build.slice_window(zeros.shape, axis, 0, kept)
    return build.update(zeros, window, build.slice_axis(value, axis, 0, kept))


@implements(np.packbits)
def _packbits(a: Any, /, axis: Any = None, bitorder: Any = "big") -> Any:
    value, axis = contents_along(a, axis)
    is_big = np.packbits(np.ones(1, value.dtype), bitorder=bitorder)[0] != 1
    if axis == value.ndim - 1 and not dims.nonnegative(_MOST_DEALT_BITS - value.shape[axis]):
        return fresh(PackBits(bool(is_big))(build.cast(value, BOOL)), layout_known=False)
    size = (value.shape[axis] + 7) // 8
    bits = _every(_resized(build.cast(value, BOOL), axis, 8 * size), axis, 8)
    return fresh(_joined(bits[::-1] if is_big else bits, UINT8, 1), layout_known=False)


@implements(np.unpackbits)
def _unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: Any = "big") -> Any:
    value, axis = contents_along(a, axis)
    is_big = np.unpackbits(np.ones(1, value.dtype), bitorder=bitorder)[0] != 1
    bits = _split(value, axis, 8, 1, is_big)
    if count is not None:
        wanted, size = as_size(count), bits.shape[axis]
        require(build.at_most(-size, wanted), ValueError, "-count larger than number of elements")
        wanted = build.select(build.at_most(0, wanted), wanted, size + wanted).dim
        bits = _resized(bits, axis, dims.maximum(prefer_static(wanted), 0))
    return fresh(bits, layout_known=False)
