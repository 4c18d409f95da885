"""`np.frompyfunc`, whose arrays of Python objects are held as arrays of numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.containers.deferred_text import Deferred
from numfuse.frontend.trace import current
from numfuse.frontend.values.broadcasting import broadcast_together
from numfuse.frontend.values.convert import as_dtype, is_number, is_python_number
from numfuse.frontend.values.lowerings import implements, unsupported
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Choice, TracedArray, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.types import OBJECT, Array
from numfuse.libraries.numpy.conversions import python_number
from numfuse.libraries.numpy.mapping import for_each, part_at, store_at
from numfuse.libraries.numpy.operands import ABSENT, converted, one_axis, strong
from numfuse.libraries.numpy.ufunc_methods import crossed
from numfuse.ops import build


def _boxed(array: Array, is_python: bool) -> Array:
    if is_python:
        return array.astype(OBJECT)
    return np.fromiter(array.flat, OBJECT).reshape(array.shape)


class ObjectArray(Deferred):
    """Python makes the objects only if something other than `astype` needs them."""

    def __init__(self, numbers: TracedArray, is_python: bool) -> None:
        super().__init__(_boxed, (numbers, is_python), np.empty((1,) * numbers.ndim, OBJECT))
        self.numbers = numbers

    def astype(self, dtype: Any) -> Any:
        return converted(self.numbers, as_dtype(dtype))


def _varying_results() -> Exception:
    hint = "give its results the type of its operands"
    return unsupported("`np.frompyfunc` of a function whose results vary in type", hint)


class _Collector:
    """An array for numbers of one type, which is that of the first."""

    def __init__(self, shape: Shape, first: Any) -> None:
        self.is_python = is_python_number(first)
        self.array = fresh(build.broadcast(self._scalar(first).value, shape))

    def _scalar(self, item: Any) -> Any:
        if isinstance(item, Choice):
            raise _varying_results()
        if not is_number(item):
            raise unsupported("`np.frompyfunc` of a function that returns no number", "use a loop")
        return strong(item)

    def store(self, position: Shape, item: Any) -> None:
        if not np.can_cast(self._scalar(item).dtype, self.array.dtype):
            raise _varying_results()
        store_at(self.array, position, item)

    def load(self, position: Shape) -> Any:
        item = part_at(self.array, position)
        return python_number(item.value) if self.is_python else item

    def finish(self) -> Any:
        return ObjectArray(self.array, self.is_python) if self.array.ndim else self.load(())


def _numbers(item: Any) -> Any:
    return item.numbers if isinstance(item, ObjectArray) else strong(item)


def _require_first(shape: Shape) -> None:
    is_empty = build.at_most(dims.product(shape), 0)
    refuse_if(
        is_empty,
        "`np.frompyfunc` needs an element to learn its types from",
        "test for an empty input first",
    )


@dataclass(frozen=True)
class PythonUfunc:
    function: Callable[..., Any]
    nin: int

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        _reject(keywords)
        if len(args) != self.nin:
            raise unsupported(f"a call of this ufunc with other than {self.nin} arguments")
        arrays = list(map(fresh, broadcast_together([_numbers(item).value for item in args])))
        shape = arrays[0].dims
        _require_first(shape)

        def run(position: Shape) -> Any:
            return current().call(self.function, *(_python_at(array, position) for array in arrays))

        results = _Collector(shape, run((0,) * len(shape)))
        for_each(shape, lambda position: results.store(position, run(position)), 1)
        return results.finish()

    def outer(self, a: Any, b: Any, /, **keywords: Any) -> Any:
        return self(*crossed(_numbers(a), _numbers(b)), **keywords)

    def _running(self, array: Any, axis: Any, dtype: Any, initial: Any) -> tuple[_Collector, int]:
        """Each running result, with `axis` moved first. `initial` adds one in front."""
        if dtype is not None and np.dtype(dtype) != OBJECT:
            raise TypeError("No loop matching the specified signature and casting was found")
        value = _numbers(array).value
        if axis is None and value.ndim != 1:
            raise unsupported("`np.frompyfunc` along several axes at once", "flatten the array")
        axis = one_axis(0 if axis is None else axis, value.ndim)
        rows = fresh(build.move_axis(value, axis, 0))
        count, *rest = rows.dims
        offset = int(initial is not ABSENT)
        _require_first((count + offset, *rest))
        start = initial if offset else _python_at(rows, (0,) * rows.ndim)
        totals = _Collector((count + offset, *rest), start)
        if not offset:
            totals.array.write(build.cast(rows.value, totals.array.dtype))

        def step(position: Shape) -> None:
            index, *inner = position
            item = _python_at(rows, (index + 1 - offset, *inner))
            total = current().call(self.function, totals.load(position), item)
            totals.store((index + 1, *inner), total)

        for_each((count + offset - 1, *rest), step)
        return totals, axis

    def accumulate(self, array: Any, axis: Any = 0, dtype: Any = None, **keywords: Any) -> Any:
        _reject(keywords)
        totals, axis = self._running(array, axis, dtype, ABSENT)
        totals.array = fresh(build.move_axis(totals.array.value, 0, axis))
        return totals.finish()

    def reduce(
        self,
        array: Any,
        axis: Any = 0,
        dtype: Any = None,
        *,
        initial: Any = ABSENT,
        **keywords: Any,
    ) -> Any:
        _reject(keywords)
        totals, _ = self._running(array, axis, dtype, initial)
        totals.array = fresh(part_at(totals.array, (totals.array.dims[0] - 1,)).value)
        return totals.finish()


def _python_at(array: TracedArray, position: Shape) -> Any:
    return python_number(part_at(array, position).value)


def _reject(keywords: dict[str, Any]) -> None:
    for keyword in keywords:
        raise unsupported(f"a ufunc from `np.frompyfunc` with `{keyword}=`")


@implements(np.frompyfunc, creates=True)
def _frompyfunc(func: Any, /, nin: Any, nout: Any, *, identity: Any = None) -> Any:
    # The identity matters only to an empty reduction, which is refused.
    if nout != 1:
        raise unsupported("`np.frompyfunc` with several results", "use `np.vectorize`")
    return PythonUfunc(func, int(nin))
