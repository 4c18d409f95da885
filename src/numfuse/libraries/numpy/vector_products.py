"""The generalised ufuncs `matmul`, `vecdot`, `matvec` and `vecmat`, with their keywords."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import as_dtype, asarray, scalar_or_array
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.libraries.numpy.operands import deliver, output_array, static
from numfuse.libraries.numpy.products import conjugated, matmul
from numfuse.libraries.numpy.shapes import expand_dims, moveaxis
from numfuse.libraries.numpy.ufuncs import fitted, loop_dtypes, new_result

# The most core axes that each operand has.
_CORES: dict[np.ufunc, tuple[int, int]] = {
    np.matmul: (2, 2),
    np.vecdot: (1, 1),
    np.matvec: (2, 1),
    np.vecmat: (1, 2),
}


def _core_last(array: TracedArray, axes: Any) -> TracedArray:
    found: TracedArray = moveaxis(array, axes, tuple(range(-np.size(axes), 0)))
    return found


def _as_matmul(ufunc: np.ufunc, left: TracedArray, right: TracedArray, dtype: Any) -> Any:
    """Each vector becomes a matrix by an axis of size 1, which the result then loses."""
    is_row, is_column = (count == 1 for count in _CORES[ufunc])
    left = expand_dims(conjugated(left), -2) if is_row else left
    right = expand_dims(right, -1) if is_column else right
    found = matmul(left, right, signature=(dtype,) * 3, casting="unsafe")
    if ufunc is np.matmul:
        return found
    value = found[..., 0 if is_row else slice(None), 0 if is_column else slice(None)].value
    return fresh(value, layout_known=False) if value.ndim > 2 else scalar_or_array(value)


def _call(
    ufunc: np.ufunc,
    x1: Any,
    x2: Any,
    /,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: Any = True,  # Traced arrays are of no subclass, so either setting gives the same.
    signature: Any = None,
    axes: Any = None,
    axis: Any = None,
    keepdims: Any = None,
) -> Any:
    left, right, target = asarray(x1), asarray(x2), output_array(out)
    given = {"dtype": dtype, "signature": signature, "axes": axes, "axis": axis}
    given = {**given, "keepdims": static(keepdims), "casting": casting}
    samples = [np.ones((1,) * x.ndim, x.dtype) for x in (left, right, target) if x is not None]
    ufunc(*samples, **{name: item for name, item in given.items() if item is not None})
    signature = (None, None, as_dtype(dtype)) if dtype is not None else signature or (None,) * 3
    dtypes = [left.dtype, right.dtype, None if target is None else target.dtype]
    dtype = loop_dtypes(ufunc, dtypes, signature=signature, casting=casting)[-1]
    cores = [min(count, x.ndim) for count, x in zip(_CORES[ufunc], (left, right), strict=True)]
    if axis is not None:
        axes = [axis, axis, axis if given["keepdims"] else ()]
    if axes is not None:
        left, right = _core_last(left, axes[0]), _core_last(right, axes[1])
    result, core = _as_matmul(ufunc, left, right, dtype), sum(cores) - 2
    if given["keepdims"]:
        result, core = expand_dims(result, -1), 1
    place = axes[2] if axes is not None and len(axes) > 2 and core else None
    if target is not None:
        view = target if place is None else _core_last(target, place)
        shape = (*view.dims[: view.ndim - core], *result.dims[result.ndim - core :])
        deliver(fresh(fitted(result.value, shape)), view)
        return target
    if place is not None:
        result = fresh(moveaxis(result, tuple(range(-core, 0)), place).value, layout_known=False)
    return result if order in ("K", None) else new_result(result.value, [left, right], order)


for _ufunc in _CORES:
    implements(_ufunc)(functools.partial(_call, _ufunc))
