"""One number from a NumPy `Generator`, by the C function that NumPy itself calls."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import field

import numpy as np

from numfuse.ir.graph import Value, primitive
from numfuse.ir.types import Array, ArrayType, DType
from numfuse.ops.effects import HostCall


@primitive
class Draw(HostCall):
    """A host call that a back end may make natively, to `symbol`.

    Its operands are scalars of 64 bits, of which the first is the address of a `bitgen_t`.
    """

    symbol: str = field(repr=True)


def address_of(symbol: str) -> int:
    """NumPy exports its distributions from this library, for use through CFFI."""
    function = getattr(ctypes.CDLL(np.random._generator.__file__), symbol)
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


@functools.cache
def _caller(symbol: str, dtypes: tuple[DType, ...]) -> ctypes._FuncPointer:
    return ctypes.CFUNCTYPE(*map(np.ctypeslib.as_ctypes_type, dtypes))(address_of(symbol))


def _call(symbol: str, dtype: DType, *operands: Array) -> list[Array]:
    function = _caller(symbol, (dtype, *(operand.dtype for operand in operands)))
    return [np.array(function(*(operand.item() for operand in operands)), dtype)]


def draw(name: str, symbol: str, dtype: DType, operands: Sequence[Value]) -> Value:
    function = functools.partial(_call, symbol, dtype)
    return Draw(name, function, (ArrayType((), dtype),), symbol)(*operands)
