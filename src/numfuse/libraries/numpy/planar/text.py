"""Arrays of fixed-width text, `U` and `S`: one plane of codes, whose last axis is the width.

NumPy pads a short text with zeros, so `np.array(["ab", "c"])` is `[[97, 98], [99, 0]]`. Two arrays
compare as their padded rows do. An element is run-time text: see `frontend.values.texts`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import has_tracers, python_scalar, traced
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.reconstruction import Applied, Constant, Rebuild
from numfuse.frontend.values.texts import Text, as_text, kind_of_text
from numfuse.frontend.values.tracers import TracedScalar, Tracer, fresh
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, Array, DType
from numfuse.libraries.numpy.planar.arranging import stacked
from numfuse.libraries.numpy.planar.arrays import (
    ENTRIES,
    TABLES,
    ArrayModel,
    constant,
    lowers,
    lowers_each,
)
from numfuse.ops import build
from numfuse.ops.tools import row

_KINDS = {"U": str, "S": bytes}
_NARROW = 8  # Up to this width, each column is an operand of its own.
_MOST_TESTED = 64


class Texts(ArrayModel):
    kinds = "US"

    @property
    def codes(self) -> Any:
        return self.planes[0]

    @classmethod
    def converted(cls, item: Any) -> ArrayModel:
        width = cls.fields[0].dtype.shape[-1]
        if not has_tracers(item):
            made: ArrayModel = constant(item, cls.dtype)
            return made
        if type(item) in (list, tuple):
            return stacked(cls, item)
        if kind_of_text(item) is _KINDS[cls.dtype.kind]:
            return cls.made([fresh(_resized(as_text(item).codes, width))])
        if isinstance(item, Texts) and item.dtype.kind == cls.dtype.kind:
            return cls.made([fresh(_resized(item.codes.value, width))])
        raise Unlowered

    def element(self, planes: Sequence[Any]) -> Any:
        codes = planes[0].value
        size = _lengths(codes)
        size.low, size.high = 0, codes.shape[0]
        return Text(self.dtype.type, codes, size=size.dim)

    def deconstruct(self, deconstructor: Any) -> Rebuild:
        return Applied(_rebuilt, [*deconstructor.plane(self.codes), Constant(self.dtype.str)])


def _rebuilt(codes: Array, dtype: DType) -> Array:
    is_dense = codes.shape[-1] == 1 or codes.strides[-1] == codes.itemsize
    return (codes if is_dense else codes.copy()).view(dtype)[..., 0]


def _resized(codes: Value, width: int) -> Value:
    """Cut or padded along the last axis."""
    *shape, own = codes.shape
    kept = dims.minimum(own, width)
    padded = build.full((*shape, width), 0, codes.dtype)
    window = build.slice_window(padded.shape, len(shape), 0, kept)
    return build.update(padded, window, build.slice_axis(codes, len(shape), 0, kept))


def _lengths(codes: Value) -> Value:
    last = codes.ndim - 1
    if not last and codes.shape[0] <= _NARROW:  # type: ignore[operator]
        size = build.constant(0, INDEX)
        for at in range(operator.index(codes.shape[0])):  # type: ignore[arg-type]
            size = build.select(build.apply("not_equal", row(codes, at), 0), at + 1, size)
        return size
    ends = build.add(build.iota(codes.shape, last), 1)
    return build.reduce(
        "maximum", build.select(build.apply("not_equal", codes, 0), ends, 0), [last]
    )


def _texts(item: Any) -> Texts:
    found = item if isinstance(item, ArrayModel) else constant(item)
    if not isinstance(found, Texts):
        raise Unlowered
    return found


def _aligned(a: Any, b: Any) -> list[Any]:
    """Codes of one width. For a run-time text, one more column says whether it goes on."""
    given = [
        one if isinstance(one, Tracer) and kind_of_text(one) else _texts(one) for one in (a, b)
    ]
    arrays = [one for one in given if isinstance(one, Texts)]
    kinds = {
        _KINDS[one.dtype.kind] if isinstance(one, Texts) else kind_of_text(one) for one in given
    }
    if not arrays or len(kinds) > 1:
        raise Unlowered
    width = max(one.codes.dims[-1] for one in arrays)

    def codes(item: Any) -> Value:
        if isinstance(item, Texts):
            return _resized(item.codes.value, width + (len(arrays) == 1))
        text = as_text(item)
        rest = text.part(dims.minimum(width, text.size), dims.maximum(text.size - width, 0)).codes
        goes_on = build.cast(
            build.reduce("bitwise_or", build.apply("not_equal", rest, 0)), rest.dtype
        )
        return build.concatenate([_resized(text.codes, width), build.reshape(goes_on, (1,))], 0)

    return [fresh(codes(one)) for one in given]


def _scalar_or_array(found: Any) -> Any:
    return found if found.ndim else TracedScalar(found.value)


@lowers_each(Texts, "equal not_equal less less_equal greater greater_equal")
def _compare(name: str, a: Any, b: Any, /) -> Any:
    x, y = _aligned(a, b)
    width = x.dims[-1]
    if name.endswith("equal") and not name.startswith(("less", "greater")):
        if width > _NARROW:
            return np.all(x == y, axis=-1) if name == "equal" else np.any(x != y, axis=-1)
        same = functools.reduce(operator.and_, (x[..., at] == y[..., at] for at in range(width)))
        return _scalar_or_array(same if name == "equal" else ~same)
    # Twice the first column that differs, and one more if `x` is the greater there.
    places = fresh(build.multiply(build.iota((width,), 0), 2))
    first = np.min(np.where(x != y, places + (x > y), 2 * width), axis=-1)
    return getattr(np, name)(np.where(first == 2 * width, 0, 2 * (first & 1) - 1)[()], 0)


@lowers(Texts, "transpose .transpose")
def _transpose(a: Any, /) -> Any:
    axes = (*reversed(range(_texts(a).ndim)), _texts(a).ndim)
    return _texts(a).mapped(lambda codes: codes.transpose(axes))


def _where(condition: Any, x: Any, y: Any, /) -> Any:
    """Between two strings, there is no array of text yet to bring the call here."""
    if type(x) not in _KINDS.values() or type(y) is not type(x):
        raise Unlowered
    return TABLES[ArrayModel, "where"](condition, constant(x), constant(y))


ENTRIES["where"] = _where


@lowers(Texts, "array_equal")
def _array_equal(a1: Any, a2: Any) -> Any:
    if _texts(a1).dims != _texts(a2).dims:
        raise Unlowered
    return python_scalar(traced(np.all(_compare("equal", a1, a2))).value)


@lowers(Texts, "isin")
def _isin(element: Any, test_elements: Any, *, invert: Any = False) -> Any:
    tests, count = _texts(test_elements), _texts(test_elements).dims
    if len(count) != 1 or type(count[0]) is not int or count[0] > _MOST_TESTED:
        raise Unlowered
    if type(invert) is not bool or not _texts(element).ndim:
        raise Unlowered
    found = np.any(_compare("equal", _texts(element).select((..., None)), tests), axis=-1)
    return ~found if invert else found
