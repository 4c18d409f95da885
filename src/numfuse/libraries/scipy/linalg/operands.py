"""What the lowerings of `scipy.linalg` share: their operands, and the types of their results."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from numfuse.frontend.silence import silenced
from numfuse.frontend.trace import tracing
from numfuse.frontend.values.convert import asarray, equal, require, value_of
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import Choice, Traced, TracedArray, TracedScalar, fresh
from numfuse.libraries.numpy.matrix_operands import require_finite, square
from numfuse.libraries.numpy.operands import example, static
from numfuse.ops.elementwise.markers import StopGradient


def operands(check_finite: Any, *items: Any) -> tuple[Any, list[TracedArray]]:
    """The dtype that SciPy works in, and the arrays in double precision."""
    arrays = list(map(asarray, items))
    if any(array.dtype.itemsize < 4 for array in arrays):
        raise Unlowered
    dtype = np.result_type(np.float32, *(array.dtype for array in arrays))
    for array in arrays if static(check_finite) else ():
        require_finite(array.value, "array must not contain infs or NaNs", ValueError)
    return dtype, [array.astype(np.promote_types(dtype, float), copy=False) for array in arrays]


def squares(a: TracedArray, kind: type[Exception] = ValueError) -> TracedArray:
    if a.ndim < 2:
        raise Unlowered
    require(equal(*a.dims[-2:]), kind, "expected a square matrix")
    return fresh(square(a.value))


def held(array: Any) -> TracedArray:
    return fresh(StopGradient()(array.value))


def _example(item: Any) -> Any:
    if not isinstance(item, TracedArray):
        return example(item)
    made = np.ones((2,) * item.ndim, item.dtype)
    return made + np.eye(2, dtype=item.dtype) if item.ndim > 1 else made


def asked(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """What SciPy gives for tiny arguments like these. A call that it objects to is left to it."""
    args, kwargs = tuple(map(_example, args)), {key: _example(one) for key, one in kwargs.items()}
    try:
        with tracing(None), silenced() as warned:
            found = getattr(sys.modules["scipy.linalg"], name)(*args, **kwargs)
    except Exception:
        raise Unlowered from None
    if warned:
        raise Unlowered
    return found


def like(result: Any, model: Any) -> Any:
    """`result`, with the types and dtypes of what `asked` gave."""
    if isinstance(result, Choice) or result is model is None:
        return result
    if isinstance(result, tuple) and type(model) is tuple and len(result) == len(model):
        return tuple(map(like, result, model))
    if not isinstance(result, Traced) or isinstance(model, tuple) or np.ndim(model) != result.ndim:
        raise Unlowered
    value = value_of(result, np.asarray(model).dtype)
    if isinstance(model, np.ndarray):
        return fresh(value, layout_known=False)
    return TracedScalar(value, is_python=not isinstance(model, np.generic))
