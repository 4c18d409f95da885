"""One number from a NumPy `Generator`, by the C function that NumPy itself calls."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from numfuse.ir.graph import Value, primitive
from numfuse.ir.types import Array, ArrayType, DType
from numfuse.ops.effects import HostCall

OPENING = "Generator.bit_generator"  # The name of the host call to `open_generator`.
# By the address of its `bitgen_t`, the lock of each bit generator that has been opened.
locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def open_generator(generator: np.random.Generator) -> int:
    """The address of its state. Whoever draws from that must hold its lock."""
    bits = generator.bit_generator
    state = int(bits.ctypes.bit_generator.value or 0)
    if locks.get(state) is not bits.lock:
        locks[state] = bits.lock
    return state


@primitive
class Draw(HostCall):
    """A host call that a back end may make natively, to `symbol`.

    Its operands are scalars of 64 bits, of which the first is the address of a `bitgen_t`. The
    last is not passed on. It is the number's position in the array that is being drawn, or else 0.
    """

    symbol: str = field(repr=True)
    may_remember: bool = field(default=False, repr=False, kw_only=True)


def address_of(symbol: str) -> int:
    """NumPy exports its distributions from this library, for use through CFFI."""
    function = getattr(ctypes.CDLL(np.random._generator.__file__), symbol)
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


@functools.cache
def _caller(symbol: str, dtypes: tuple[DType, ...]) -> ctypes._FuncPointer:
    return ctypes.CFUNCTYPE(*map(np.ctypeslib.as_ctypes_type, dtypes))(address_of(symbol))


def _call(symbol: str, dtype: DType, *operands: Array) -> list[Array]:
    function = _caller(symbol, (dtype, *(operand.dtype for operand in operands[:-1])))
    with locks[int(operands[0])]:
        return [np.array(function(*(operand.item() for operand in operands[:-1])), dtype)]


def draw(name: str, symbol: str, dtype: DType, operands: Sequence[Value]) -> Value:
    function = functools.partial(_call, symbol, dtype)
    return Draw(name, function, (ArrayType((), dtype),), symbol)(*operands)
