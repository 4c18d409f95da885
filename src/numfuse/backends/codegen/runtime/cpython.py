"""Finds the functions of CPython's and NumPy's C interfaces."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any

IS_FREE_THREADED = "t" in sys.abiflags
# Positions in NumPy's table, which its ABI fixes.
_NUMPY = {
    "PyArray_Pack": 65,
    "PyArray_NewFromDescr": 94,
    "PyArray_SetBaseObject": 282,
    "PyDataMem_SetHandler": 304,
    "PyDataMem_DefaultHandler": 306,
    "_PyDataType_GetArrFuncs": 365,
}


def function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)(address(name))


def in_capsule(capsule: object, name: bytes | None = None) -> int:
    contents = function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(contents(capsule, name))


@functools.cache
def address(name: str) -> int:
    if name not in _NUMPY:
        return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
    table = in_capsule(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API)
    return int(ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[_NUMPY[name]])


def addresses(names: Iterable[str]) -> dict[str, int]:
    return {name: address(name) for name in names}


def keep_forever(item: object) -> None:
    """For what native code points to, which may still run while the interpreter shuts down."""
    function("Py_IncRef", None, ctypes.py_object)(item)
