"""Finds native routines in NumPy and SciPy, through structures that their C headers declare."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import numpy as np

from numfuse.backends.codegen.runtime import cpython
from numfuse.ir.types import DType

_ADDRESS, _OBJECT = ctypes.c_void_p, ctypes.py_object
_SORT_KINDS = {False: 0, True: 2}  # NPY_QUICKSORT and NPY_STABLESORT.


class _ArrayFunctions(ctypes.Structure):
    """The start of `PyArray_ArrFuncs`."""

    _fields_ = (
        ("casts", _ADDRESS * 21),
        ("others", _ADDRESS * 12),
        ("sort", _ADDRESS * 3),
        ("argsort", _ADDRESS * 3),
    )


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, after the header of every object."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        ("functions", ctypes.POINTER(_ADDRESS)),
        ("data", ctypes.POINTER(_ADDRESS)),
        ("ntypes", ctypes.c_int),
    )


def _in_capsule(capsule: object) -> int:
    name = cpython.function("PyCapsule_GetName", ctypes.c_char_p, _OBJECT)(capsule)
    return cpython.in_capsule(capsule, name)


def _found(address: int | None, what: str) -> int:
    if not address:
        raise ImportError(f"NumPy {np.__version__} does not offer {what} where numfuse expects it")
    return address


def fortran_integer() -> DType:
    """The integers of SciPy's BLAS and LAPACK. Before SciPy 1.18 they always had 32 bits."""
    configuration = importlib.import_module("scipy").show_config("dicts")
    blas = configuration.get("Build Dependencies", {}).get("blas", {})
    return np.dtype(np.int64 if blas.get("cython blas ilp64") else np.int32)


@functools.cache
def scipy_build() -> bytes:
    """Tells builds of SciPy apart, without the time that it takes to import one."""
    spec = importlib.util.find_spec("scipy")
    if spec and spec.origin:
        with contextlib.suppress(OSError):
            return Path(spec.origin).with_name("__config__.py").read_bytes()
    return b""


@functools.cache
def _fortran_module(library: str) -> Any:
    """Its package takes a tenth of a second to import, and the extension needs none of that."""
    name, folders = f"scipy.linalg.cython_{library}", importlib.import_module("scipy").__path__
    spec = PathFinder.find_spec(name, [str(Path(folder, "linalg")) for folder in folders])
    if "scipy.linalg" in sys.modules or not (spec and spec.loader):
        return importlib.import_module(name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    # Cython has listed the module, and gives the same one to a later import. That import binds it
    # in its package only if it is not listed.
    if package := sys.modules.get("scipy.linalg"):
        setattr(package, f"cython_{library}", module)
    else:
        sys.modules.pop(name, None)
    return module


def of_fortran(library: str, name: str) -> int:
    """A routine of "blas" or "lapack". It takes pointers alone."""
    return _in_capsule(_fortran_module(library).__pyx_capi__[name])


def of_sort(name: str, dtype: DType, stable: bool) -> int:
    """`int sort(T *, intp, void *)` or `int argsort(T *, intp *, intp, void *)`."""
    functions_of = cpython.function("_PyDataType_GetArrFuncs", _ADDRESS, _OBJECT)
    functions = _ArrayFunctions.from_address(functions_of(dtype))
    return _found(getattr(functions, name)[_SORT_KINDS[stable]], f"its {name} of {dtype}")


def of_ufunc_loop(module: str, name: str, types: str, part: str) -> int:
    """The inner loop (`part` is "functions") of a ufunc, or its "data"."""
    ufunc = getattr(importlib.import_module(module), name)
    fields = _Ufunc.from_address(id(ufunc) + object.__basicsize__)
    fits = (fields.nin, fields.nout, fields.ntypes) == (ufunc.nin, ufunc.nout, ufunc.ntypes)
    table = getattr(fields, part) if fits and types in ufunc.types else None
    return _found(table[ufunc.types.index(types)] if table else None, f"the loop of {name}")
