"""What a host call is expected to return, as graph types, as a run-time test and as tracers.

An expectation is an example of the result, with an `ExpectedArray` for each array. Whatever in it
is not None, a number, an array, a tuple, a list or a dict stays opaque.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import PYTHON_NUMBERS, declare_sizes, is_number
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Run
from numfuse.frontend.values.tracers import Opaque, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, OPAQUE, Array, ArrayType, DType, box
from numfuse.ops import build

Extractor = Callable[[Any, Run], list[Array]]


@dataclass(frozen=True)
class ExpectedArray:
    """A size of None is whatever the call returns."""

    shape: tuple[Dim | None, ...]
    dtype: DType
    declared: bool = False  # By the user, so anything that converts to it will do.


class Mismatch(Exception):
    """A result is of another kind than was expected."""


def _is_structure(expected: Any) -> bool:
    return isinstance(expected, tuple | list | dict) and structures.is_container(expected)


def declare(expected: Any, types: list[ArrayType]) -> None:
    if isinstance(expected, ExpectedArray):
        types.append(ArrayType(declare_sizes(expected.shape, types), expected.dtype))
    elif is_number(expected):
        types.append(ArrayType((), np.asarray(expected).dtype))
    elif _is_structure(expected):
        for part in structures.split(expected)[1]:
            declare(part, types)
    elif expected is not None:
        types.append(OPAQUE)


def size_in(size: Dim | None, deconstructor: Deconstructor) -> Callable[[Run], Any]:
    """How to get a size at run time."""
    if isinstance(size, dims.Expr):
        return deconstructor.operand(build.dim_value(size))
    return lambda run: size


def extractor(expected: Any, deconstructor: Deconstructor) -> Extractor:
    """The function that gives the arrays for the declared types, or raises Mismatch."""
    if isinstance(expected, ExpectedArray):
        return _array_extractor(expected, deconstructor)
    if _is_structure(expected):
        layout, parts = structures.split(expected)
        inner = [extractor(part, deconstructor) for part in parts]

        def structure(actual: Any, run: Run) -> list[Array]:
            if type(actual) is not layout.cls or (found := structures.split(actual))[0] != layout:
                raise Mismatch
            return [
                one for part, item in zip(inner, found[1], strict=True) for one in part(item, run)
            ]

        return structure
    if expected is not None and not is_number(expected):
        return lambda actual, run: [box(actual)]
    cls, dtype = type(expected), np.asarray(expected).dtype

    def scalar(actual: Any, run: Run) -> list[Array]:
        if type(actual) is not cls or (cls is int and not -(2**63) <= actual < 2**63):
            raise Mismatch
        return [] if actual is None else [np.array(actual, dtype)]

    return scalar


def _array_extractor(expected: ExpectedArray, deconstructor: Deconstructor) -> Extractor:
    wanted = [size_in(size, deconstructor) for size in expected.shape]

    fixed = expected.shape if all(type(size) is int for size in expected.shape) else None

    def extract(actual: Any, run: Run) -> list[Array]:
        if type(actual) is np.ndarray and actual.shape == fixed and actual.dtype == expected.dtype:
            return [actual.copy()]
        is_weak = expected.declared and type(actual) in PYTHON_NUMBERS
        dtype = np.result_type(actual, expected.dtype) if is_weak else None
        array = np.array(actual, dtype, order="C")
        if expected.declared and not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if (array.ndim, array.dtype) != (len(wanted), expected.dtype):
            raise Mismatch
        sizes = [(want(run), got) for want, got in zip(wanted, array.shape, strict=True)]
        is_array = expected.declared or type(actual) is np.ndarray
        if not is_array or any(want is not None and want != got for want, got in sizes):
            raise Mismatch
        return [*(np.array(got, INDEX) for want, got in sizes if want is None), array]

    return extract


def rebuild(expected: Any, values: Iterator[Value]) -> Any:
    if isinstance(expected, ExpectedArray):
        for _ in range(expected.shape.count(None)):
            next(values).low = 0
        value = next(values)
        if expected.declared and not value.ndim:
            return TracedScalar(value)
        return fresh(value, layout_known=False)
    if is_number(expected):
        return TracedScalar(next(values), type(expected) in PYTHON_NUMBERS)
    if _is_structure(expected):
        layout, parts = structures.split(expected)
        return current().born(structures.join(layout, [rebuild(part, values) for part in parts]))
    return None if expected is None else Opaque(next(values), expected)
