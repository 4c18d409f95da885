"""NumPy's functions that call the user's own: on each element, on each row, or on each piece."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.trace import current
from numfuse.frontend.values.broadcasting import broadcast_into, broadcast_shape, stretching
from numfuse.frontend.values.convert import (
    as_dtype,
    asarray,
    equal,
    require,
    result_like,
    truth,
    value_of,
)
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Choice, TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL
from numfuse.libraries.numpy.choices import common_dtype, where
from numfuse.libraries.numpy.conversions import python_number
from numfuse.libraries.numpy.operands import ABSENT, converted, one_axis, operand, strong
from numfuse.ops import build
from numfuse.ops.tools import row_window
from numfuse.ops.views import Window


def coordinates(index: Dim, shape: Shape) -> Shape:
    found: list[Dim] = []
    for size in reversed(shape[1:]):
        outer = dims.floordiv(index, size)
        found.append(index - outer * size)
        index = outer
    return (index, *reversed(found))[: len(shape)]


def for_each(shape: Shape, visit: Callable[[Shape], None], first: int = 0) -> None:
    """One loop over the positions in `shape`, in C order, from the one numbered `first`."""

    def body(index: Dim) -> Value:
        visit(coordinates(index + first, shape))
        return build.constant(True)

    if (count := dims.maximum(dims.product(shape) - first, 0)) != 0:
        regions.loop(count, build.constant(True), body, None)


def part_at(array: TracedArray, position: Shape) -> Any:
    """`array[position]`, for a position that is known to be inside."""
    view = array.windowed(row_window(array.dims, position))
    return view if view.ndim else TracedScalar(view.value)


def settled(result: Any, use: Callable[[Any], Any]) -> Any:
    """`use(result)`, in a branch for each type that the user's function may have returned."""
    if isinstance(result, Choice):
        return regions.for_each_option(result, lambda option: settled(option, use))
    if type(result) is tuple and any(flags := [isinstance(part, Choice) for part in result]):
        at = flags.index(True)
        return settled(result[at], lambda one: settled((*result[:at], one, *result[at + 1 :]), use))
    return use(result)


def _require_numbers(result: Any) -> Any:
    """Leave other results to the host now, since that cannot be done from inside a branch."""
    if isinstance(result, Choice) or type(result) is tuple:
        for part in result.options if isinstance(result, Choice) else result:
            _require_numbers(part)
    else:
        strong(result)
    return result


def store_at(array: TracedArray, position: Shape, item: Any) -> None:
    view = array.windowed(row_window(array.dims, position))
    view.write(broadcast_into(value_of(item, array.dtype), view.dims))


def core_axes(signature: str) -> list[list[list[str]]]:
    """For a ufunc's inputs and then its outputs, the names of each one's own axes."""
    return [
        [re.findall(r"\w+", group) for group in re.findall(r"\(.*?\)", side)]
        for side in signature.split("->")
    ]


def _core_axes(vectorized: Any, count: int) -> tuple[list[list[str]], list[list[str]] | None]:
    """The names of the axes that the function itself sees, of each argument and each result."""
    if vectorized.signature is None:
        return [[]] * count, None
    inputs, outputs = core_axes(vectorized.signature)
    if len(inputs) != count:
        raise TypeError(
            f"wrong number of positional arguments: expected {len(inputs)}, got {count}"
        )
    return inputs, outputs


def spread(
    arrays: Sequence[TracedArray], cores: Sequence[Sequence[str]]
) -> tuple[Shape, list[TracedArray]]:
    """The shape to loop over, and the arrays broadcast to it in front of their core axes."""
    sizes: dict[str, Dim] = {}
    outers = []
    for array, core in zip(arrays, cores, strict=True):
        if array.ndim < len(core):
            raise ValueError("an argument does not have enough dimensions for its core dimensions")
        outers.append(array.dims[: array.ndim - len(core)])
        for name, size in zip(core, array.dims[len(outers[-1]) :], strict=True):
            same = equal(size, sizes.setdefault(name, size))
            require(same, ValueError, f"inconsistent size for core dimension {name!r}")
    shape = broadcast_shape(outers)
    windows = (
        stretching(array.dims, shape + array.dims[len(outer) :])
        for array, outer in zip(arrays, outers, strict=True)
    )
    return shape, [
        array.windowed(window, False) for array, window in zip(arrays, windows, strict=True)
    ]


def _listed(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


@implements(np.vectorize, creates=True)
def _vectorize(*args: Any, **keywords: Any) -> Any:
    return np.vectorize(*args, **keywords)


@implements(np.vectorize.__call__, creates=True)
def _call_vectorized(vectorized: Any, /, *args: Any, **keywords: Any) -> Any:
    if vectorized.pyfunc is ABSENT:  # It is a decorator so far.
        return vectorized(*args, **keywords)
    given: dict[Any, Any] = {**dict(enumerate(args)), **keywords}
    mapped = [key for key in given if key not in vectorized.excluded]
    if not mapped:
        return current().call(vectorized.pyfunc, *args, **keywords)
    cores, result_cores = _core_axes(vectorized, len(mapped))
    shape, arrays = spread([asarray(given[key]) for key in mapped], cores)

    def run(position: Shape, is_python: bool) -> Any:
        items = (part_at(array, position) for array in arrays)
        chosen = given | {
            key: python_number(item.value) if is_python else item
            for key, item in zip(mapped, items, strict=True)
        }
        named = {key: chosen[key] for key in keywords}
        return current().call(vectorized.pyfunc, *(chosen[k] for k in range(len(args))), **named)

    # Without a signature, NumPy passes Python numbers, after one trial with NumPy scalars.
    is_python, origin = result_cores is None, (0,) * len(shape)

    def run_all(first: Any) -> Any:
        trial = list(map(strong, _listed(first)))
        dtypes = [as_dtype(item) for item in vectorized.otypes or [item.dtype for item in trial]]
        inner = [()] * len(dtypes) if is_python else [item.dims for item in trial]
        if result_cores is not None and list(map(len, result_cores)) != list(map(len, inner)):
            raise ValueError("the results of the function do not fit the signature")
        results = [
            fresh(build.full(shape + rest, 0, dtype))
            for rest, dtype in zip(inner, dtypes, strict=True)
        ]

        def store(position: Shape, returned: Any) -> None:
            for result, item in zip(results, _listed(returned), strict=True):
                store_at(result, position, item)

        def visit(position: Shape) -> None:
            settled(run(position, is_python), functools.partial(store, position))

        is_reused = bool(trial) and (vectorized.cache or not is_python)
        if is_reused:
            store(origin, tuple(trial))
        for_each(shape, visit, int(is_reused))
        if is_python:
            results = [result_like(result.value, arrays) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    if vectorized.otypes is not None and is_python:
        return run_all(())
    is_filled = build.at_most(1, dims.product(shape))
    if vectorized.otypes is not None:
        refuse_if(
            build.apply("invert", is_filled),
            "`np.vectorize` with a signature needs a row to learn from",
            "test for an empty input first",
        )
    message = "cannot call `vectorize` on size 0 inputs unless `otypes` is set"
    require(is_filled, ValueError, message)
    return settled(_require_numbers(run(origin, False)), run_all)


@implements(np.apply_along_axis, creates=True)
def _apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **keywords: Any) -> Any:
    array = asarray(arr)
    axis = one_axis(axis, array.ndim)
    order = [*range(axis), *range(axis + 1, array.ndim), axis]
    rows = array.windowed(Window.transposing(array.dims, order))
    shape = rows.dims[:-1]
    message = "Cannot apply_along_axis when any iteration dimensions are 0"
    require(build.at_most(1, dims.product(shape)), ValueError, message)

    def run(position: Shape) -> Any:
        return current().call(func1d, part_at(rows, position), *args, **keywords)

    def run_rest(returned: Any) -> TracedArray:
        first = strong(returned).value
        result = fresh(build.broadcast(first, shape + first.shape))

        def visit(position: Shape) -> None:
            settled(run(position), functools.partial(store_at, result, position))

        for_each(shape, visit, 1)
        order = [*range(axis), *range(len(shape), result.ndim), *range(axis, len(shape))]
        return result.windowed(Window.transposing(result.dims, order))

    # The first row's result decides the shape and dtype.
    return settled(_require_numbers(run((0,) * len(shape))), run_rest)


@implements(np.apply_over_axes, creates=True)
def _apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    array = asarray(a)
    ndim = array.ndim
    for axis in axes if np.iterable(axes) else [axes]:
        axis = one_axis(axis, ndim)
        array = asarray(current().call(func, array, axis))
        array = array if array.ndim == ndim else asarray(np.expand_dims(array, axis))
        if array.ndim != ndim:
            raise ValueError("function is not returning an array of the correct shape")
    return array


@implements(np.piecewise, creates=True)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **keywords: Any) -> Any:
    array, conditions = asarray(x), strong(condlist)
    if not conditions.ndim or (conditions.ndim == 1 and array.ndim):
        conditions = conditions[None]
    conditions = converted(conditions, BOOL)
    # The parts of a list stay apart, so that each condition fuses with its own piece.
    is_listed = isinstance(condlist, list | tuple) and strong(condlist[0]).ndim == array.ndim
    masks = [converted(item, BOOL) for item in (condlist if is_listed else conditions)]
    if len(funclist) == len(masks) + 1:
        masks.append(~functools.reduce(np.logical_or, masks))
    if len(funclist) != len(masks):
        raise ValueError("there must be a function for each condition, and at most one more")
    result = result_like(build.zeros(array.value.type), [array])

    def fill(mask: Any, piece: Any) -> None:
        result[mask] = current().call(piece, array[mask], *args, **keywords)

    for mask, piece in zip(masks, funclist, strict=True):
        if callable(piece):
            regions.branch(truth(np.any(mask)), functools.partial(fill, mask, piece), lambda: None)
        else:
            result[mask] = piece
    return result


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("there must be a choice for each condition, and at least one")
    choices, result = list(map(operand, choicelist)), operand(default)
    dtype = common_dtype(*choices, result)
    result = converted(strong(result), dtype)
    for condition, choice in reversed(list(zip(map(strong, condlist), choices, strict=True))):
        if condition.dtype != BOOL:
            raise TypeError("invalid entry in condlist: should be boolean ndarray")
        result = where(condition, choice, result)
    return fresh(result.value)
