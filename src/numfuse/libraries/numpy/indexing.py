"""`array[key]` and `array[key] = value`: reads the key, and does the part of it that is a view."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_into
from numfuse.frontend.values.convert import as_index, asarray, equal, require, traced, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.slices import from_start, sliced
from numfuse.frontend.values.structures import Standin, nested
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar, Tracer, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy.conversions import python_number
from numfuse.libraries.numpy.operands import example
from numfuse.libraries.numpy.selection import Selection
from numfuse.ops import build
from numfuse.ops.views import Window

_INVALID = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or "
    "boolean arrays are valid indices"
)


def position(index: Dim, size: Dim, axis: int = 0) -> Dim:
    """An index, checked, and counted from the start if it is negative."""
    inside = build.all_of(build.at_most(-size, index), build.at_most(index, size - 1))
    message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
    require(inside, IndexError, message, index, size)
    return from_start(index, size)


def _entry(item: Any) -> Any:
    """One part of a key as None, an ellipsis, a slice, a dimension, or an array's value."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if not isinstance(item, Tracer | bool | np.bool_ | list | tuple | range):
        if not hasattr(item, "__index__"):
            raise IndexError(_INVALID)
        return operator.index(item)
    found = traced(item)
    if found.dtype.kind in "iu" and not found.ndim:
        return as_index(found)
    if found.dtype.kind in "biu":
        return found.value
    if 0 in found.dims and not isinstance(item, Traced):
        return build.cast(found.value, INDEX)
    raise IndexError(_INVALID)


def _axes_used(entry: Any) -> int:
    if isinstance(entry, Value) and entry.dtype == BOOL:
        return entry.ndim
    return int(entry is not None and entry is not ...)


@dataclass
class Key:
    """A key that has been checked against an array."""

    view: TracedArray  # What the integers and slices leave, with the axes for arrays first.
    selection: Selection | None
    is_element: bool
    is_view: bool


def _result_axis(entries: list[Any], skipped: int) -> int:
    """Where the index arrays' axes go: in their place if they stand together, else first."""
    places = [at for at, entry in enumerate(entries) if isinstance(entry, Value | int | dims.Expr)]
    if places[-1] - places[0] >= len(places):
        return 0
    return sum(skipped if entry is ... else 1 for entry in entries[: places[0]])


def parse(array: TracedArray, key: Any) -> Key:
    parts = key if isinstance(key, tuple) else (key,)
    entries = list(map(_entry, parts))
    ellipses, used = sum(entry is ... for entry in entries), sum(map(_axes_used, entries))
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > array.ndim:
        raise IndexError(
            f"too many indices for array: array is {array.ndim}-dimensional, "
            f"but {used} were indexed"
        )
    arrays = [entry for entry in entries if isinstance(entry, Value)]
    leading = sum(max(_axes_used(entry), 1) for entry in arrays)
    selected: list[Dim] = []
    kept: list[Dim] = []
    index: list[Dim] = []
    axes = []
    for entry in entries if ellipses else [*entries, ...]:
        sizes = array.dims[len(index) :]
        if entry is None:
            kept.append(1)
        elif isinstance(entry, Value):
            axes.append(len(index))
            for size in sizes[: _axes_used(entry)]:
                index.append(dims.axis(len(selected)))
                selected.append(size)
            if not _axes_used(entry):
                selected.append(1)
        elif entry is ... or isinstance(entry, slice):
            for size in sizes[: array.ndim - used if entry is ... else 1]:
                start, step, length = (0, 1, size) if entry is ... else sliced(entry, size)
                index.append(start + step * dims.axis(leading + len(kept)))
                kept.append(length)
        else:
            index.append(position(entry, sizes[0], len(index)))
    view = array.windowed(Window.of([*selected, *kept], index))
    if arrays:
        place = _result_axis(entries, array.ndim - used)
        return Key(view, Selection(view, arrays, axes, place), False, False)
    is_view = not any(isinstance(part, TracedArray) for part in parts)
    return Key(view, None, not view.ndim and not ellipses, is_view)


def _is_in_order(part: Any) -> bool:
    if isinstance(part, TracedArray):
        return part.cell.layout_known and part.is_dense(range(part.ndim))
    return not isinstance(part, Standin)


@implements(operator.getitem)
def get_item(array: Any, key: Any, /) -> Any:
    if not isinstance(array, Traced):
        raise Unlowered
    if array.is_python:
        raise TypeError(f"'{array.python_type.__name__}' object is not subscriptable")
    found = parse(asarray(array), key)
    if found.selection:
        return found.selection.read(all(map(_is_in_order, nested(key))))
    if found.is_element:
        return TracedScalar(found.view.value)
    return found.view if found.is_view else fresh(found.view.value, found.view.order)


def assign(target: TracedArray, item: Any) -> None:
    """As `target[...] = item`."""
    if isinstance(item, TracedArray) and (item.cell, item.steps) == (target.cell, target.steps):
        if target.writeable:  # The second half of `x[key] += y`.
            return
    if isinstance(item, TracedScalar) and target.dtype.kind == "i":
        # NumPy gives its own scalars to signed integers by way of `int`, which checks the range.
        if item.dtype.kind in "iuf" and not np.can_cast(item.dtype, target.dtype):
            item = python_number(item.value)
    if isinstance(item, np.generic):
        converted = np.empty((), target.dtype)
        converted[()] = item
        item = converted[()]
    value = value_of(item, target.dtype)
    if isinstance(item, list | tuple) and value.ndim > target.ndim:
        raise ValueError("setting an array element with a sequence")
    target.write(broadcast_into(value, target.dims))


@implements(operator.setitem)
def set_item(array: Any, key: Any, item: Any, /) -> None:
    if not isinstance(array, Traced):
        raise Unlowered
    if not isinstance(array, TracedArray):
        raise TypeError(f"'{array.python_type.__name__}' object does not support item assignment")
    if not array.writeable:
        raise ValueError("assignment destination is read-only")
    found = parse(array, key)
    if found.selection:
        found.selection.write(value_of(item, array.dtype))
        return
    if found.is_element and isinstance(item, TracedArray | list | tuple):
        np.empty(1, array.dtype)[0] = example(item)  # NumPy's versions differ on what fits.
        if not isinstance(item, TracedArray):
            raise Unlowered  # A bool element takes the truth of the list.
        source = item.value
        require(equal(source.type.size, 1), ValueError, "setting an array element with a sequence")
    assign(found.view, item)
