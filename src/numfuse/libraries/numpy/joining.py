"""Joining arrays along an axis, and splitting them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import (
    as_dtype,
    asarray,
    equal,
    fit,
    is_python_number,
    require,
    result_like,
)
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.tracers import TracedArray, fresh, python_int
from numfuse.ir.dims import Dim
from numfuse.libraries.numpy.operands import deliver, example, one_axis, output_array
from numfuse.libraries.numpy.shapes import at_least, expand_dims, moveaxis, ravel, transpose
from numfuse.ops import build


def _items(arrays: Any) -> list[Any]:
    if not hasattr(arrays, "__getitem__"):
        raise TypeError("arrays to join must be passed as a sequence, such as a list or tuple")
    items = list(arrays)
    if not items:
        raise ValueError("need at least one array to join")
    return items


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    items = _items(arrays)
    parts = list(map(ravel if axis is None else asarray, items))
    if (target := output_array(out)) is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but not both")
    pairs = list(zip(items, parts, strict=True))
    kinds = [example(item) if is_python_number(item) else part.dtype for item, part in pairs]
    dtype = dtype if target is None else target.dtype
    kind = as_dtype(np.result_type(*kinds) if dtype is None else dtype)
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    along, shape = one_axis(axis or 0, parts[0].ndim), parts[0].dims
    values = []
    for item, part in pairs:
        if part.ndim != len(shape):
            raise ValueError("all the input arrays must have same number of dimensions")
        if not is_python_number(item) and not np.can_cast(part.dtype, kind, casting):
            raise TypeError(f"Cannot cast array data from {part.dtype!r} to {kind!r}")
        message = "all the input array dimensions except for the concatenation axis must match"
        own = (*shape[:along], part.dims[along], *shape[along + 1 :])
        values.append(build.cast(fit(part.value, own, message), kind))
    joined = build.concatenate(values, along)
    if target is None or all(part.cell is not target.cell for part in parts):
        return deliver(result_like(joined, parts), out)
    # NumPy copies one part after another, so each sees what the earlier ones wrote.
    fit(joined, target.dims, "Output array is the wrong shape")
    start: Dim = 0
    for part in parts:
        place = target.windowed(build.slice_window(target.dims, along, start, part.dims[along]))
        place.write(retype(build.cast(part.value, kind), place.dims))
        start += part.dims[along]
    return target


@implements(np.stack)
def stack(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if isinstance(arrays, TracedArray) and arrays.ndim:
        require(build.at_most(1, arrays.dims[0]), ValueError, "need at least one array to stack")
        moved = moveaxis(arrays, 0, axis)
        return concatenate(
            [fresh(moved.value, layout_known=False)], 0, out, dtype=dtype, casting=casting
        )
    parts = list(map(asarray, _items(arrays)))
    if len({part.ndim for part in parts}) > 1:
        raise ValueError("all input arrays must have the same shape")
    along = one_axis(axis, parts[0].ndim + 1)
    expanded = [expand_dims(part, along) for part in parts]
    return concatenate(expanded, along, out, dtype=dtype, casting=casting)


def _stack_at_least(
    ndim: int, /, tup: Any, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = [at_least(ndim, item) for item in _items(tup)]
    axis = {1: min(parts[0].ndim - 1, 1), 2: 0, 3: 2}[ndim]
    return concatenate(parts, axis, dtype=dtype, casting=casting)


for _ndim, _function in enumerate((np.hstack, np.vstack, np.dstack), 1):
    implements(_function)(functools.partial(_stack_at_least, _ndim))
if "row_stack" in vars(np):  # It is deprecated.
    implements(vars(np)["row_stack"])(functools.partial(_stack_at_least, 2))


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    parts = map(asarray, _items(tup))
    return concatenate(
        [part if part.ndim > 1 else transpose(at_least(2, part)) for part in parts], 1
    )


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([asarray(arr), asarray(values)], axis)


def _is_count(sections: Any) -> bool:
    return not (isinstance(sections, Sequence) or np.ndim(sections))


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[TracedArray]:
    array = asarray(ary)
    along = range(array.ndim)[operator.index(axis)]
    size: Dim = array.dims[along]
    if _is_count(indices_or_sections):
        if (count := int(indices_or_sections)) <= 0:
            raise ValueError("number sections must be larger than 0.")
        each, longer = python_int(size // count), python_int(size % count)
        cuts = [at * each + current().call(min, at, longer) for at in range(1, count)]
    else:
        cuts = list(indices_or_sections)
    ends = itertools.pairwise([None, *cuts, None])
    return [array[(*[slice(None)] * along, slice(start, stop))] for start, stop in ends]


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[TracedArray]:
    if _is_count(indices_or_sections):
        size, count = asarray(ary).dims[operator.index(axis)], int(indices_or_sections)
        message = "array split does not result in an equal division"
        require(equal(size % count, 0), ValueError, message)
    return _array_split(ary, indices_or_sections, axis)


def _split_at_least(ndim: int, /, ary: Any, indices_or_sections: Any) -> list[TracedArray]:
    array = asarray(ary)
    if array.ndim < ndim:
        raise ValueError(f"this split only works on arrays of {ndim} or more dimensions")
    return _split(array, indices_or_sections, {1: min(array.ndim - 1, 1), 2: 0, 3: 2}[ndim])


for _ndim, _splitter in enumerate((np.hsplit, np.vsplit, np.dsplit), 1):
    implements(_splitter)(functools.partial(_split_at_least, _ndim))


@implements(np.unstack)
def _unstack(x: Any, /, *, axis: Any = 0) -> Any:
    if not x.ndim:
        raise ValueError("Input array must be at least 1-d.")
    return current().call(tuple, moveaxis(x, axis, 0))
