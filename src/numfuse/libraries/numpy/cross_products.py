"""The Kronecker product and the cross product."""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.frontend.values.convert import equal, require, value_of
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.storage import refuse_if, retype
from numfuse.frontend.values.tracers import fresh
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.libraries.numpy.operands import strong
from numfuse.libraries.numpy.shapes import moveaxis
from numfuse.ops import build


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    left, right = strong(a), strong(b)
    if not left.ndim or not right.ndim:
        return np.multiply(left, right)
    ndim = max(left.ndim, right.ndim)
    outer, inner = ((1,) * (ndim - x.ndim) + x.dims for x in (left, right))
    pairs = list(zip(outer, inner, strict=True))
    spread = tuple(size for pair in pairs for size in pair)
    first, second = (
        fresh(build.broadcast(x.value, spread, range(2 * (ndim - x.ndim) + at, 2 * ndim, 2)))
        for at, x in enumerate((left, right))
    )
    product = build.reshape((first * second).value, tuple(m * n for m, n in pairs))
    return fresh(product, layout_known=False)


def _components(item: Any, axis: Any) -> list[Any]:
    array = strong(item)
    if not array.ndim:
        raise ValueError("At least one array has zero dimension")
    rows = np.moveaxis(array, axis, 0)
    size = count = rows.dims[0]
    if not isinstance(count, int):  # As after `[:2]` or `[:3]` of a run-time size.
        count = 2 if dims.nonnegative(2 - size) else 3
        is_other = build.all_of(equal(size, 2), build.constant(count == 3))
        refuse_if(is_other, "`cross` meets a run-time size of 2", "slice the axis with `:2`")
    is_valid = build.all_of(equal(size, count), build.constant(count in (2, 3)))
    require(is_valid, ValueError, "the dimension of a cross product must be 2 or 3")
    return [rows[at] for at in range(count)]


@implements(np.cross)
def _cross(
    a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    left, right = _components(a, axisa), _components(b, axisb)
    if 2 in (len(left), len(right)) and NUMPY >= (2, 5):
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors")

    def component(i: int, j: int) -> Value:
        """`left[i] * right[j] - left[j] * right[i]`, leaving out what a short vector lacks."""
        plus, minus = (
            left[m] * right[n] if m < len(left) and n < len(right) else None
            for m, n in ((i, j), (j, i))
        )
        if plus is None or minus is None:
            return value_of(plus if minus is None else -minus)
        return value_of(plus - minus)

    if len(left) == len(right) == 2:
        return fresh(component(0, 1))
    parts = [component(1, 2), component(2, 0), component(0, 1)]
    columns = [build.reshape(retype(part, parts[0].shape), (*parts[0].shape, 1)) for part in parts]
    return moveaxis(fresh(build.concatenate(columns, parts[0].ndim)), -1, axisc)
