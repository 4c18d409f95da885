"""The real and imaginary parts of arrays and numbers. An array's parts are writable views."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.values import byte_order
from numfuse.frontend.values.convert import asarray, python_scalar, result_like, traced, truth
from numfuse.frontend.values.lowerings import SETTERS, attribute, implements, method
from numfuse.frontend.values.tracers import TracedArray, TracedScalar
from numfuse.ir.graph import Value
from numfuse.ir.types import is_bfloat16
from numfuse.libraries.numpy.operands import deliver, example, strong
from numfuse.libraries.numpy.ufuncs import apply_ufunc
from numfuse.ops import build


@dataclass(frozen=True)
class Part:
    """The step from a complex array to its "real" or "imag" view."""

    name: str

    def read(self, base: Value) -> Value:
        return build.apply(self.name, base)

    def write(self, base: Value, new: Value) -> Value:
        parts = (new if name == self.name else build.apply(name, base) for name in ("real", "imag"))
        return build.apply("complex", *parts)


def _part(name: str, /, val: Any) -> Any:
    found: Any = traced(val)
    if found.dtype.kind == "c":
        if not isinstance(found, TracedArray):
            return TracedScalar(build.apply(name, found.value), found.is_python)
        dtype = np.finfo(found.dtype).dtype
        offset = dtype.itemsize if name == "imag" else 0
        return found.through(Part(name), found.dims, found.byte_strides, offset=offset, dtype=dtype)
    if name == "real":
        return +found if found.is_python else found  # A bool's real part is an int.
    if not isinstance(found, TracedArray):
        return example(found).imag
    zeros = byte_order.like(result_like(build.zeros(found.value.type), [found]), found)
    zeros.writeable = False
    return zeros


def _set_part(name: str, array: Any, new: Any) -> None:
    setattr(example(array), name, 0)  # Raises for a scalar, and for a real array's `imag`.
    operator.setitem(_part(name, array), ..., new)


for _name in ("real", "imag"):
    implements(getattr(np, _name))(attribute(_name)(functools.partial(_part, _name)))
    SETTERS[_name] = functools.partial(_set_part, _name)


@implements(np.real_if_close)
def _real_if_close(a: Any, tol: Any = 100) -> Any:
    array = asarray(a)
    if array.dtype.kind != "c":
        return array
    limit = np.where(strong(tol) > 1, np.finfo(array.dtype).eps * tol, tol)
    is_real = truth(np.all(abs(_part("imag", array)) < limit))
    return regions.branch(is_real, lambda: _part("real", array), lambda: array)


@method("conj", "conjugate")
def _conjugate(item: Any, out: Any = None, /) -> Any:
    if item.dtype.kind != "c" and not is_bfloat16(item.dtype):
        return deliver(_part("real", item), out)
    if item.is_python:
        return python_scalar(build.apply("conjugate", item.value))
    return apply_ufunc(np.conjugate, item, out=out)
