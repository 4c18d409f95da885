"""Converts the arguments of a draw. Any that NumPy would reject for its type is `Unlowered`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.containers.iteration import Range
from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.broadcasting import broadcast_into, broadcast_shape
from numfuse.frontend.values.convert import as_shape, is_number, require, traced
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.mixed import Mixed
from numfuse.frontend.values.planes import Planar
from numfuse.frontend.values.tracers import Choice, Opaque, Traced, TracedArray, TracedScalar, fresh
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import DTYPES, DType
from numfuse.libraries.numpy.operands import FLOAT64, folded
from numfuse.ops import build


def array_of(item: Any) -> Traced:
    if isinstance(item, Range):
        item = item.as_array()
    if any(isinstance(leaf, Opaque | Choice) for leaf in structures.nested(item)):
        raise Unlowered
    if isinstance(item, list | tuple | structures.Standin):
        if any(isinstance(leaf, str | bytes | None) for leaf in structures.nested(item)):
            raise Unlowered
        item = current().call(np.asarray, item)
    if isinstance(item, TracedArray) and item.visible_dtype != item.dtype:
        raise Unlowered  # A sample of it would be byte-swapped too.
    return traced(item)


def population_of(item: Any) -> Any:
    """As `array_of`, but text, dates and records will do too."""
    if type(item) in (list, tuple) and item and all(type(one) is str for one in item):
        item = current().call(np.asarray, item)
    is_plain = isinstance(item, Planar) and item.python_type is np.ndarray
    return item if is_plain and item.ndim == 1 else array_of(item)


def numbers(item: Any, dtype: DType = FLOAT64) -> Value:
    if isinstance(item, Mixed) and dtype == FLOAT64:
        item = current().call(float, item)
    if is_number(item) and not isinstance(item, Traced) and np.can_cast(type(item), dtype):
        if type(item) is not int or abs(item) < 2**63:
            return build.constant(item, dtype)
    if not np.can_cast((found := array_of(item)).dtype, dtype):
        raise Unlowered
    return build.cast(found.value, dtype)


def dtype_among(dtype: Any, kinds: str) -> DType:
    if isinstance(dtype, Traced | Opaque | Choice) or (found := np.dtype(dtype)) not in DTYPES:
        raise Unlowered
    if found.kind not in kinds or (found.kind == "f" and found.itemsize < 4):
        raise Unlowered
    return DTYPES[DTYPES.index(found)]


def shape_of(size: Any) -> Shape:
    if any(isinstance(leaf, Opaque | Choice) for leaf in structures.nested(size)):
        raise Unlowered
    return () if size is None else as_shape(size)


def spread(values: Sequence[Value], size: Any) -> tuple[Shape, list[Value]]:
    """The shape to draw, and the parameters, each a scalar or of that shape."""
    shape = broadcast_shape([value.shape for value in values]) if size is None else shape_of(size)
    if any(value.ndim > len(shape) for value in values):
        raise Unlowered
    return shape, [broadcast_into(value, shape) if value.shape else value for value in values]


def insist(holds: Any, message: str, kind: type[Exception] = ValueError) -> None:
    """Raise unless every element is true."""
    value = holds if isinstance(holds, Value) else traced(holds).value
    require(build.reduce("bitwise_and", value) if value.shape else value, kind, message)


def forbid(holds: Any, message: str) -> None:
    insist(folded("invert", holds if isinstance(holds, Value) else traced(holds).value), message)


def result(value: Value, size: Any, is_python: bool = True) -> Traced:
    return TracedScalar(value, is_python) if size is None and not value.shape else fresh(value)
