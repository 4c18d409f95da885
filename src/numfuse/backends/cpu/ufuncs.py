"""Makes a real `np.ufunc`, whose inner loops are Python callables.

NumPy calls an inner loop with pointers, sizes and strides, and perhaps without the GIL. A few
native instructions take the GIL and call Python, which views that memory as arrays. An exception
stays pending, later calls of the loop do nothing, and NumPy raises it when it has finished.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import I32, I64, POINTER, VOID, define
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime import cpython
from numfuse.backends.codegen.runtime.prebuilt import load_once
from numfuse.ir.types import Array, DType

_LOOP = "numfuse_ufunc_loop"
_PYTHON = (
    *("PyGILState_Ensure", "PyGILState_Release", "PyErr_Occurred"),
    *("PyLong_FromLongLong", "PyObject_CallOneArg", "Py_DecRef"),
)
_CLEAR_FLAGS, _MAKE = 27, 42  # Positions in NumPy's table for ufuncs, which its ABI fixes.
_NO_IDENTITY, _REORDERABLE, _HAS_IDENTITY = -1, -2, -3
_FIRST = 4096  # All of memory is one buffer, which cannot start at 0: NumPy takes that for none.
_BYTES = memoryview((ctypes.c_char * (sys.maxsize - 7)).from_address(_FIRST)).cast("B")
_WORDS = _BYTES.cast("q")
InnerLoop = Callable[[list[int], list[int], list[int]], None]  # Addresses, sizes and strides.


def view(address: int, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _BYTES, address - _FIRST, strides)


def _words(address: int, count: int) -> list[int]:
    start = (address - _FIRST) // 8
    return _WORDS[start : start + count].tolist()


def _emit(module: ir.Module) -> None:
    builder = define(module, _LOOP, VOID, [I64, I64, I64, POINTER])
    *tables, function = builder.arguments
    state = builder.call_named("PyGILState_Ensure", I32)
    with builder.if_then(builder.is_null(builder.call_named("PyErr_Occurred", POINTER))):
        where = builder.ptrtoint(builder.words(tables), I64)
        number = builder.call_named("PyLong_FromLongLong", POINTER, where)
        with builder.if_then(builder.is_not_null(number)):
            result = builder.call_named("PyObject_CallOneArg", POINTER, function, number)
            builder.call_named("Py_DecRef", VOID, result)
            builder.call_named("Py_DecRef", VOID, number)
    builder.call_named("PyGILState_Release", VOID, state)
    builder.ret_void()


@functools.cache
def _in_numpy(position: int, result: Any, *parameters: Any) -> Any:
    table = cpython.in_capsule(importlib.import_module("numpy._core._multiarray_umath")._UFUNC_API)
    return ctypes.PYFUNCTYPE(result, *parameters)(_words(table, position + 1)[-1])


def _receiving(loop: InnerLoop, operands: int, sizes: int, strides: int) -> Callable[[int], None]:
    clear_flags = _in_numpy(_CLEAR_FLAGS, None)

    def receive(tables: int) -> None:
        try:
            loop(*map(_words, _words(tables, 3), (operands, sizes, strides)))
        finally:
            clear_flags()  # Compiled code may raise flags in lanes that it discards.

    return receive


def make_ufunc(
    name: str,
    doc: str,
    loops: Mapping[tuple[DType, ...], InnerLoop],
    cores: Sequence[Sequence[str]],
    outputs: int,
    layout: str | None,
    identity: Any,
) -> np.ufunc:
    """`cores` names the axes of each operand. What the ufunc points to is never freed."""
    library = load_once(_LOOP, _emit, host(), [_LOOP], cpython.addresses(_PYTHON), is_hot=False)
    axes = [axis for core in cores for axis in core]
    counts = len(cores), 1 + len(set(axes)), len(cores) + len(axes)
    receivers = [_receiving(loop, *counts) for loop in loops.values()]
    table = ctypes.c_void_p * len(loops)
    kept = (
        table(*[library.address(_LOOP)] * len(loops)),
        table(*map(id, receivers)),
        bytes(dtype.num for dtypes in loops for dtype in dtypes),
        name.encode(),
        doc.encode(),
    )
    cpython.keep_forever((kept, receivers))
    is_named = identity is None or isinstance(identity, str)
    kind = _NO_IDENTITY if identity is None else _REORDERABLE if is_named else _HAS_IDENTITY
    pointer, text, number, item = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.py_object
    make = _in_numpy(
        _MAKE, item, pointer, pointer, text, *[number] * 4, text, text, number, text, item
    )
    counted = len(loops), len(cores) - outputs, outputs
    ufunc: np.ufunc = make(
        *kept[:3], *counted, kind, *kept[3:], 0, layout and layout.encode(), identity
    )
    return ufunc
