"""Turns whatever the user passes for an array, a scalar or a size into its traced form."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values import layout
from numfuse.frontend.values.lowerings import Unlowered, unsupported
from numfuse.frontend.values.planes import family_of, fields_of, is_masked_constant, plane_of
from numfuse.frontend.values.specialisation import prefer_static
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.structures import Standin, map_nested, nested, read_whole
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar, Tracer, fresh
from numfuse.frontend.values.wide_ints import BEYOND_64_BITS as BEYOND_64_BITS
from numfuse.frontend.values.wide_ints import Unchecked, Wide
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, DTYPES, INDEX, INDEX_SCALAR, ArrayType, DType
from numfuse.ops import build

PYTHON_NUMBERS = (bool, int, float, complex)
_NUMBER_TYPES = frozenset(PYTHON_NUMBERS)


def has_tracers(item: Any) -> bool:
    if type(item) in (list, tuple) and _NUMBER_TYPES.issuperset(map(type, read_whole(item))):
        return False  # Long tables of numbers are asked about often.
    return any(isinstance(leaf, Tracer | Standin) for leaf in nested(item))


def is_python_number(item: object) -> bool:
    return item.is_python if isinstance(item, Traced) else type(item) in PYTHON_NUMBERS


def is_number(item: object) -> bool:
    """Whether this is a Python number or a NumPy scalar, traced or not."""
    if isinstance(item, np.generic):
        return item.dtype in DTYPES
    return isinstance(item, TracedScalar) or type(item) in PYTHON_NUMBERS


def as_dtype(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found not in DTYPES:
        raise unsupported(f"the dtype {found}", "use a bool, integer, float or complex dtype")
    return DTYPES[DTYPES.index(found)]


def traced(item: Any) -> Traced:
    """An array or scalar as it is, and anything else as `np.asarray` would take it."""
    if isinstance(item, Traced):
        return item
    if isinstance(item, Tracer) or is_masked_constant(item):
        raise Unlowered
    if isinstance(item, Standin):
        return traced(item.as_array())
    if has_tracers(item):
        if not isinstance(item, list | tuple):
            raise Unlowered
        return fresh(assemble(item))
    array = np.asarray(item)
    if array.dtype not in DTYPES:
        raise Unlowered
    value = build.constant(array, as_dtype(array.dtype))
    if isinstance(item, (np.generic, *PYTHON_NUMBERS)):
        return TracedScalar(value, is_python_number(item) and array.dtype.kind != "u")
    return fresh(value, layout.memory_order(array.ndim, [(array.shape, array.strides)]))


def asarray(item: Any) -> TracedArray:
    found = traced(item)
    return found if isinstance(found, TracedArray) else fresh(found.value)


def planar_constant(item: Any) -> Any:
    """The model of a new array, or of a date, whose dtype the graph lacks."""
    is_plain = type(item) is np.ndarray or isinstance(item, np.generic) or bool(item.dtype.names)
    if not is_plain or not (family := family_of(type(item), item.dtype)):
        raise Unlowered
    planes = tuple(traced(plane_of(item, *field)) for field in fields_of(item.dtype))
    return family.typed(item.dtype, type(item)).made(planes)


def adopt(result: Any) -> Any:
    """What a library returned while capturing, with each array replaced by a traced one."""

    def convert(item: Any) -> Any:
        if type(item) is np.ndarray and item.dtype in DTYPES:
            return traced(item)
        return planar_constant(item) if isinstance(item, np.ndarray) else item

    has_arrays = any(isinstance(leaf, np.ndarray) for leaf in nested(result))
    return map_nested(convert, result) if has_arrays else result


def assemble(item: Any, dtype: DType | None = None) -> Value:
    """Nested sequences of arrays and scalars as one value."""
    if dtype is None:
        leaves = [traced(leaf) for leaf in nested(item)]
        dtype = as_dtype(np.result_type(*dict.fromkeys(leaf.dtype for leaf in leaves)))
    if not isinstance(item, list | tuple) or not has_tracers(item):
        return value_of(item, dtype)
    parts = [assemble(part, dtype) for part in item]
    message = "setting an array element with a sequence: the array has an inhomogeneous shape"
    shape = (1, *parts[0].shape)
    rows = [build.reshape(fit(part, shape[1:], message), shape) for part in parts]
    return build.concatenate(rows, 0)


def require(holds: Value, kind: type[Exception], message: str, *details: Dim | Value) -> None:
    """Raise `kind` unless `holds`: now if that is certain, else at run time.

    The message has a `{}` for each detail.
    """
    truth = build.known(holds)
    if truth is not None and not truth and all(isinstance(detail, int) for detail in details):
        raise kind(message.format(*details) if details else message)
    if not truth:
        values = [item if isinstance(item, Value) else build.dim_value(item) for item in details]
        build.check(holds, kind, message, *values)


def equal(a: Dim, b: Dim) -> Value:
    if isinstance(difference := a - b, int):
        return build.constant(difference == 0)
    return build.apply("equal", a, b)


def shape_template(shape: Shape) -> str:
    """A shape as NumPy's messages show it, with a `{}` for each size."""
    return "({},)" if len(shape) == 1 else f"({','.join(['{}'] * len(shape))})"


def fit(
    value: Value, shape: Shape, message: str, *details: Dim, kind: type[Exception] = ValueError
) -> Value:
    """`value` with exactly this shape. Raises `kind` unless its own is equal."""
    if value.shape == shape:
        return value
    same = [equal(a, b) for a, b in zip(value.shape, shape, strict=False)]
    require(build.all_of(build.constant(value.ndim == len(shape)), *same), kind, message, *details)
    return retype(value, shape)


def declare_sizes(shape: Sequence[Dim | None], types: list[ArrayType]) -> Shape:
    """Append to a node's result types one for each unknown size. Gives the shape in their terms."""
    sizes = []
    for size in shape:
        if size is None:
            size = dims.result(len(types))
            types.append(INDEX_SCALAR)
        sizes.append(size)
    return tuple(sizes)


def value_of(item: Any, dtype: DType | None = None) -> Value:
    """The contents of `item`, converted as assignment to an array of `dtype` converts them."""
    if dtype is None:
        return traced(item).value
    if isinstance(item, list | tuple) and has_tracers(item):
        return assemble(item, dtype)
    if not isinstance(item, Tracer | Standin):
        return build.constant(item, dtype)
    if isinstance(item, Wide | Unchecked) and (exact := item.converted(dtype)) is not None:
        return exact
    found = traced(item)
    value = found.value
    if found.is_python and value.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError("a complex number cannot be converted to a real dtype")
    if found.is_python and dtype.kind in "iu" and value.dtype.kind in "if":
        value = float_to_int(value, dtype != np.uint64) if value.dtype.kind == "f" else value
        limits = np.iinfo(dtype)
        if dtype != INDEX:
            low, high = int(limits.min), min(int(limits.max), 2**63 - 1)
            inside = build.all_of(build.at_most(low, value.dim), build.at_most(value.dim, high))
            require(inside, OverflowError, f"Python integer {{}} out of bounds for {dtype}", value)
    return build.cast(value, dtype)


def float_to_int(value: Value, is_stored: bool = False) -> Value:
    """As Python's `int`, which rejects what is not finite. Storing rejects what is huge, too."""
    value = build.cast(value, np.dtype(np.float64))
    require(build.apply("equal", value, value), ValueError, "cannot convert float NaN to integer")
    small = build.apply("less", build.apply("absolute", value), 2.0**63)
    message = "cannot convert float {} to a 64-bit integer"
    if not is_stored and current().exceptions.handlers:  # They catch only Python's own error.
        is_finite = build.apply("isfinite", value)
        require(is_finite, OverflowError, "cannot convert float infinity to integer")
    require(small, OverflowError, message if is_stored else f"{BEYOND_64_BITS}: {message}", value)
    return build.cast(value, INDEX)


def as_index(item: Any) -> Dim:
    """As `operator.index`."""
    if not isinstance(item, Tracer):
        return operator.index(item)
    found = traced(item)
    if found.ndim or found.dtype.kind not in ("ib" if found.is_python else "iu"):
        raise TypeError(
            f"'{found.python_type.__name__}' object cannot be interpreted as an integer"
        )
    value = found.value
    if value.dtype == np.uint64:  # What would wrap to a negative index stays out of range.
        value = build.apply("minimum", value, 2**63 - 1)
    return build.cast(value, INDEX).dim


def as_sizes(shape: Any) -> Shape:
    """An int or a sequence of ints, which may be negative."""
    is_sequence = shape.ndim if isinstance(shape, Traced | np.ndarray) else np.iterable(shape)
    return tuple(prefer_static(as_index(size)) for size in (shape if is_sequence else [shape]))


def as_shape(shape: Any) -> Shape:
    sizes = as_sizes(shape)
    for size in sizes:
        require(build.at_most(0, size), ValueError, "negative dimensions are not allowed")
    if isinstance(total := dims.product(size or 1 for size in sizes), int) and total >= 2**63:
        raise ValueError("array is too big: it is larger than the maximum possible size")
    return tuple(dims.maximum(size, 0) for size in sizes)  # So range analysis knows it too.


def result_like(value: Value, operands: Sequence[Any]) -> TracedArray:
    """A new array, laid out as NumPy lays out the result of these broadcast operands."""
    arrays = [item for item in operands if isinstance(item, TracedArray) and item.ndim > 1]
    order = layout.memory_order(value.ndim, [(item.dims, item.byte_strides) for item in arrays])
    return fresh(value, order, layout_known=all(item.cell.layout_known for item in arrays))


def scalar_or_array(value: Value, operands: Sequence[Any] = ()) -> Traced:
    """As `result_like`, but a result with no axes is a NumPy scalar, as from a ufunc."""
    return result_like(value, operands) if value.ndim else TracedScalar(value)


def truth(item: Any) -> Value:
    """`bool(item)` as a value."""
    return value_of(current().call(bool, item), BOOL)


def python_scalar(value: Value) -> Any:
    """A bool, int64, float64 or complex128 value as a Python number, itself if it is constant."""
    if (known := build.known(value)) is not None:
        return known.item()
    if isinstance(value.expression, int):
        return value.expression
    return TracedScalar(value, is_python=True)
