"""Numba's types for captured values, and its conversions between them."""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.values import mixed
from numfuse.frontend.values.convert import is_number
from numfuse.frontend.values.lowerings import Unlowered, imported
from numfuse.frontend.values.tracers import Choice, TracedArray, TracedScalar
from numfuse.frontend.values.wide_ints import Wide
from numfuse.ir.types import DType
from numfuse.libraries.numpy.conversions import python_number
from numfuse.libraries.numpy.operands import example


def numba(path: str) -> Any:
    return imported("numba", path)


def context() -> Any:
    """What types Numba's calls."""
    return numba("core.registry.cpu_target.typing_context")


def is_scalar_type(kind: Any) -> bool:
    return isinstance(kind, numba("types.Number") | numba("types.Boolean"))


def dtype_for(kind: Any) -> DType:
    if not is_scalar_type(kind):
        raise Unlowered
    dtype: DType = np.dtype(numba("types.unliteral")(kind).name)
    return dtype


def is_numeric(item: Any) -> bool:
    return all(map(is_numeric, item.options)) if isinstance(item, Choice) else is_number(item)


def type_of(item: Any) -> Any:
    """A variable has one type in Numba, which covers all that its paths give it."""
    if isinstance(item, Choice) and is_numeric(item):
        return context().unify_types(*map(type_of, item.options))
    if isinstance(item, Wide):
        raise Unlowered  # Its type would depend on its value.
    if isinstance(item, TracedArray) and not item.is_swapped:
        axes = range(item.ndim)
        layout = "C" if item.is_dense(axes) else "F" if item.is_dense(axes[::-1]) else "A"
        return numba("typeof")(example(item)).copy(layout=layout, readonly=not item.writeable)
    if type(item) is tuple:
        return numba("types.BaseTuple").from_types(list(map(type_of, item)))
    if not (
        is_number(item) or item is None or isinstance(item, numba("core.dispatcher.Dispatcher"))
    ):
        raise Unlowered
    try:
        return numba("typeof")(example(item))
    except (ValueError, NotImplementedError, numba("core.errors.NumbaError")):
        raise Unlowered from None


def cast(item: Any, dtype: DType) -> Any:
    """A NumPy scalar, converted as C does: with no check."""
    if not is_numeric(item):
        raise Unlowered
    if type(item) is Choice:
        return for_each_option(item, lambda option: cast(option, dtype))
    if isinstance(item, TracedScalar | Choice):
        return TracedScalar(mixed.converted(item, dtype))
    if type(item) is int and not -(2**63) <= item < 2**64:
        raise Unlowered
    return mixed.cast_constant(item, dtype)[()]


def unified(item: Any) -> Any:
    return (
        cast(item, dtype_for(type_of(item)))
        if isinstance(item, Choice) and is_numeric(item)
        else item
    )


def converted(item: Any, kind: Any, is_boxed: bool = False) -> Any:
    """As an argument or a result of this type. Python gets Python's own numbers."""
    if is_scalar_type(kind):
        scalar = cast(unified(item), dtype_for(kind))
        if not is_boxed:
            return scalar
        return python_number(scalar.value) if isinstance(scalar, TracedScalar) else scalar.item()
    if isinstance(item, Choice):
        return for_each_option(item, lambda option: converted(option, kind, is_boxed))
    if isinstance(kind, numba("types.Optional")):
        return item if item is None else converted(item, kind.type, is_boxed)
    if type(item) is tuple and isinstance(kind, numba("types.BaseTuple")):
        return tuple(converted(*pair, is_boxed) for pair in zip(item, kind, strict=True))
    if isinstance(item, TracedArray) and isinstance(kind, numba("types.Array")):
        if item.ndim and (item.ndim, item.dtype) == (kind.ndim, dtype_for(kind.dtype)):
            return item
    elif item is None or isinstance(kind, numba("types.Dispatcher")):
        return item
    raise Unlowered
