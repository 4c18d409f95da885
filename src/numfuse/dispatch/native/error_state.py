"""Finds where NumPy keeps its floating-point error modes, so that a guard can test them natively.

They are bit fields of the int that starts a capsule, which a context variable holds. None of that
is public, so it is learned by trying each mode.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import operator
from contextvars import ContextVar
from typing import Any

import numpy as np

from numfuse.backends.codegen.runtime import cpython

_ERRORS = ("divide", "over", "under", "invalid")


def _bits(variable: ContextVar[Any], error: str, mode: str) -> int:
    name_of = cpython.function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
    modes: dict[str, Any] = {"all": "ignore", error: mode}
    with np.errstate(**modes):
        capsule = variable.get()
        return ctypes.c_uint32.from_address(cpython.in_capsule(capsule, name_of(capsule))).value


@functools.cache
def loud_bits() -> tuple[ContextVar[Any], int] | None:
    """The variable, and bits that are all clear just when each mode is "ignore" or "warn".

    It is None if this release of NumPy does things differently.
    """
    module = importlib.import_module("numpy._core._multiarray_umath")
    variable = getattr(module, "_extobj_contextvar", None)
    if not isinstance(variable, ContextVar) or type(variable.get()).__name__ != "PyCapsule":
        return None
    quiet, loud = (
        [_bits(variable, error, mode) for error in _ERRORS for mode in modes]
        for modes in (("ignore", "warn"), ("raise", "call", "print", "log"))
    )
    mask = functools.reduce(operator.or_, loud) & ~functools.reduce(operator.or_, quiet)
    return (variable, mask) if all(bits & mask for bits in loud) else None
