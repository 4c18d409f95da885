"""Emits calls back into Python."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value, emit
from numfuse.ir.location import Location
from numfuse.ir.types import (
    BOOL_SCALAR,
    DTYPES,
    INDEX,
    INDEX_SCALAR,
    OBJECT,
    OPAQUE,
    Array,
    ArrayType,
    DType,
    box,
)
from numfuse.ops import build
from numfuse.ops.effects import HostCall
from numfuse.tracing import containers
from numfuse.tracing.convert import PYTHON_NUMBERS
from numfuse.tracing.origins import user_location
from numfuse.tracing.recipes import Recipe, Run
from numfuse.tracing.storage import Cell, refuse_if
from numfuse.tracing.templates import Template
from numfuse.tracing.trace import HostUse, current, tracing
from numfuse.tracing.tracers import NOTHING, Opaque, TracedArray, TracedScalar, fresh


@dataclass(frozen=True)
class ExpectedArray:
    """In an expected result. A size of None is whatever the call returns."""

    shape: tuple[Dim | None, ...]
    dtype: DType
    declared: bool = False  # By the user, so anything that converts to it will do.


def itself(item: Any) -> Any:
    """As a host call, this makes the real thing that its argument stands for."""
    return item


class _Mismatch(Exception):
    pass


def _is_number(example: Any) -> bool:
    return type(example) in PYTHON_NUMBERS or (
        isinstance(example, np.generic) and example.dtype in DTYPES
    )


def _is_structure(expected: Any) -> bool:
    return isinstance(expected, tuple | list | dict) and containers.is_container(expected)


def _declare(expected: Any, types: list[ArrayType]) -> None:
    if isinstance(expected, ExpectedArray):
        shape: list[Dim] = []
        for size in expected.shape:
            shape.append(dims.result(len(types)) if size is None else size)
            types += [INDEX_SCALAR] * (size is None)
        types.append(ArrayType(tuple(shape), expected.dtype))
    elif _is_number(expected):
        types.append(ArrayType((), np.asarray(expected).dtype))
    elif _is_structure(expected):
        for part in containers.split(expected)[1]:
            _declare(part, types)
    elif expected is not None:
        types.append(OPAQUE)


def _extract(expected: Any, actual: Any, size_of: Callable[[Dim], Dim]) -> Iterator[Array]:
    """The arrays for the declared types. Raises _Mismatch if `actual` is of another kind."""
    if isinstance(expected, ExpectedArray):
        array = np.asarray(actual, order="C")
        sizes = list(zip(expected.shape, array.shape, strict=False))
        fits = all(want is None or size_of(want) == got for want, got in sizes)
        fits &= (array.ndim, array.dtype) == (len(expected.shape), expected.dtype)
        if not fits or not (expected.declared or type(actual) is np.ndarray):
            raise _Mismatch
        yield from (np.array(got, INDEX) for want, got in sizes if want is None)
        yield array.copy()
    elif _is_number(expected):
        if type(actual) is not type(expected):
            raise _Mismatch
        yield np.array(actual, np.asarray(expected).dtype)
    elif _is_structure(expected):
        layout, parts = containers.split(expected)
        if not _is_structure(actual) or containers.split(actual)[0] != layout:
            raise _Mismatch
        for part, value in zip(parts, containers.split(actual)[1], strict=True):
            yield from _extract(part, value, size_of)
    elif expected is not None:
        yield box(actual)
    elif actual is not None:
        raise _Mismatch


def _rebuild(expected: Any, values: Iterator[Value]) -> Any:
    if isinstance(expected, ExpectedArray):
        for _ in range(expected.shape.count(None)):
            next(values).low = 0
        value = next(values)
        if expected.declared and not value.ndim:
            return TracedScalar(value)
        return fresh(value, layout_known=False)
    if _is_number(expected):
        return TracedScalar(next(values), type(expected) in PYTHON_NUMBERS)
    if _is_structure(expected):
        layout, parts = containers.split(expected)
        return current().born(containers.join(layout, [_rebuild(part, values) for part in parts]))
    return None if expected is None else Opaque(next(values), expected)


def _fingerprint(item: Any, seen: set[int], skipped: Sequence[Any]) -> Any:
    """Something that is equal before and after a call unless the call changed `item`."""
    if id(item) in seen or any(item is other for other in skipped):
        return None
    seen.add(id(item))
    if isinstance(item, np.ndarray):
        return item.shape, item.tobytes()
    if containers.is_container(item):
        layout, values = containers.split(item)
        return layout, [(id(value), _fingerprint(value, seen, skipped)) for value in values]
    return None


class _Arguments(Template):
    """Remembers what it copies: a change to a copy would be lost."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[Recipe] = []
        self.arrays: list[tuple[Cell, Recipe]] = []
        self.borrowed: list[tuple[Cell, Value, Value]] = []

    def of(self, item: Any) -> Recipe:
        recipe = super().of(item)
        if isinstance(item, TracedArray) or containers.is_container(item):
            self.copies.append(recipe)
        if isinstance(item, TracedArray):
            self.arrays.append((item.cell, recipe))
        self.borrowed += item.borrowed if isinstance(item, Opaque) else ()
        return recipe


@dataclass(frozen=True, eq=False)
class _Callback:
    name: str
    where: Location | None
    call: Recipe
    copies: Sequence[Recipe]
    written: Sequence[Recipe]
    lent: Sequence[Recipe]  # Arrays that an opaque result may keep.
    expected: Any
    sizes: Mapping[Dim, Callable[[Run], Array]]
    types: Sequence[ArrayType]
    # Inside `try`: the cause to report for each kind of exception, or a refusal.
    routes: Sequence[tuple[type[BaseException], int | CaptureError]]

    def __call__(self, *arrays: Array) -> list[Array]:
        run = Run(arrays)
        if not self.routes:
            return self._results(run)
        try:
            return [*self._results(run), np.array(0, INDEX), box(None)]
        except CaptureError:
            raise
        except tuple(kind for kind, _ in self.routes) as error:
            cause = next(cause for kind, cause in self.routes if isinstance(error, kind))
            if isinstance(cause, CaptureError):
                raise CaptureError(cause.message, cause.where, cause.hint) from error
            unused = [self._blank(type, run) for type in self.types]
            changed = [recipe(run).copy() for recipe in self.written]
            return [
                *unused,
                *changed,
                *[np.array(False)] * len(self.lent),
                np.array(cause, INDEX),
                box(error),
            ]

    def _blank(self, type: ArrayType, run: Run) -> Array:
        sizes = (self.sizes[n](run) if n in self.sizes else 0 for n in type.shape)
        shape = [
            n if isinstance(n, int) else size for n, size in zip(type.shape, sizes, strict=True)
        ]
        return np.zeros(shape, type.dtype)

    def _results(self, run: Run) -> list[Array]:
        function, args, kwargs = self.call(run)
        written = [recipe(run) for recipe in self.written]
        copies = tuple(recipe(run) for recipe in self.copies)
        skipped = [*written, *(array.item() for array in run.arrays if array.dtype == OBJECT)]
        before = _fingerprint(copies, set(), skipped)
        lent = [recipe(run) for recipe in self.lent]
        references = list(map(sys.getrefcount, lent))
        with tracing(None):
            result = function(*args, **kwargs)
        kept = [
            np.array(a > b) for a, b in zip(map(sys.getrefcount, lent), references, strict=True)
        ]
        if before != _fingerprint(copies, set(), skipped):
            message = f"`{self.name}` runs in Python on copies of its arguments, and changed one"
            raise CaptureError(message, self.where, "have it return the new value instead")

        def size_of(size: Dim) -> Dim:
            return size if isinstance(size, int) else int(self.sizes[size](run))

        try:
            return [
                *_extract(self.expected, result, size_of),
                *(item.copy() for item in written),
                *kept,
            ]
        except _Mismatch:
            got = (
                f"{result.dtype}{list(result.shape)}" if hasattr(result, "dtype") else type(result)
            )
            message = f"`{self.name}` returned {got}, which is not the result that was expected"
            hint = "declare its result with `nf.host_call`, and convert it to that"
            raise CaptureError(message, self.where, hint) from None


def call_host(
    name: str,
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    expected: Any = NOTHING,
    written: Sequence[TracedArray] = (),
    is_explicit: bool = False,
) -> Any:
    """Call `function` at run time, in order. It may change only the arrays in `written`.

    `expected` is an example of the result, with an ExpectedArray for each array. Whatever in it is
    not None, a number, an array, a tuple, a list or a dict stays opaque.
    """
    trace, where = current(), user_location()
    trace.host_calls.append(HostUse(name, where, is_explicit))
    template = _Arguments()
    call = template.of((function, tuple(args), dict(kwargs)))
    changed = list(map(template.of, written))
    types: list[ArrayType] = []
    _declare(expected, types)
    sizes: dict[Dim, Callable[[Run], Array]] = {
        size: template.operand(build.dim_value(size))
        for leaf in containers.nested(expected)
        if isinstance(leaf, ExpectedArray)
        for size in leaf.shape
        if isinstance(size, dims.Expr)
    }
    for cell, contents, is_kept in template.borrowed:
        if cell.value is not contents:
            message = "this uses a Python object that keeps a copy of an array that has changed"
            refuse_if(is_kept, message, "make the object again, or give it a `.copy()`")
    lent, routes = dict(template.arrays if OPAQUE in types else ()), trace.attempts.routes()
    callback = _Callback(
        name,
        where,
        call,
        template.copies,
        changed,
        [*lent.values()],
        expected,
        sizes,
        types,
        routes,
    )
    declared = (
        *types,
        *(ArrayType(array.dims, array.dtype) for array in written),
        *[BOOL_SCALAR] * len(lent),
        *[INDEX_SCALAR, OPAQUE] * bool(routes),
    )
    values = iter(emit(HostCall(name, callback, declared), template.values).results)
    result = _rebuild(expected, values)
    for array in written:
        array.write(next(values))
    borrowed = [(cell, cell.value, next(values)) for cell in lent]
    for leaf in containers.nested(result):
        if isinstance(leaf, Opaque):
            leaf.borrowed = borrowed
    if routes:
        trace.attempts.set_cause(TracedScalar(next(values), True), Opaque(next(values)))
        trace.attempts.resume()
    return result
