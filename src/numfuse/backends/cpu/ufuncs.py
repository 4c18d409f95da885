"""Makes a real `np.ufunc`, whose inner loops are compiled functions of arrays.

NumPy calls an inner loop with pointers, sizes and strides, and perhaps without the GIL. A little
native code takes the GIL, views that memory as arrays and calls the function, whose guards are
checked as at any call. An exception stays pending, later calls of the loop do nothing, and NumPy
raises it when it has finished.

`reduce` and `accumulate` use the same inner loop, with a first operand that is the output, or the
output one step behind. Each of those cases has a function of its own.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    I32,
    I64,
    NULL,
    POINTER,
    VOID,
    Builder,
    Value,
    define,
)
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.runtime import cpython
from numfuse.backends.codegen.runtime.prebuilt import load_once
from numfuse.ir.types import DType

_LOOP, _CLEAR_FLAGS = "numfuse_ufunc_loop", "PyUFunc_clearfperr"
_PYTHON = (
    *("PyGILState_Ensure", "PyGILState_Release", "PyErr_Occurred", "PyObject_Vectorcall"),
    *("PyArray_NewFromDescr", "Py_IncRef", "Py_DecRef"),
)
_POSITIONS = {_CLEAR_FLAGS: 27, "make": 42}  # In NumPy's table for ufuncs, which its ABI fixes.
_NO_IDENTITY, _REORDERABLE, _HAS_IDENTITY = -1, -2, -3
_WRITEABLE = 0x400
# The words of a loop's record. The last is the first of its operands' dtypes.
_ARRAY_TYPE, _KERNEL, _EACH, _FOLDING, _RUNNING, _DTYPES = range(6)
_Cores = tuple[tuple[int, ...], ...]  # For each operand, where its axes' sizes are among NumPy's.


class InnerLoop(NamedTuple):
    """Each function takes the kernel first."""

    kernel: Callable[..., Any]
    each: Callable[..., None]  # Takes all the operands.
    folding: Callable[..., None] | None = None  # Takes a total of one element, and the items.
    running: Callable[..., None] | None = None  # Takes one more total than items, and those.
    unit_axes: tuple[int, ...] = ()  # The operands that get a last axis of size 1.


def _in_numpy(name: str) -> int:
    table = cpython.in_capsule(importlib.import_module("numpy._core._multiarray_umath")._UFUNC_API)
    return int(ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[_POSITIONS[name]])


class _Emitter:
    def __init__(self, cores: _Cores, unit_axes: Sequence[int], module: ir.Module) -> None:
        self.builder: Builder = define(module, _LOOP, VOID, [POINTER] * 4)
        builder = self.builder
        self.starts, self.sizes, self.strides, self.record = builder.arguments
        self.gil = builder.call_named("PyGILState_Ensure", I32)
        with builder.if_then(builder.is_not_null(builder.call_named("PyErr_Occurred", POINTER))):
            self._leave()
        if cores == ((), (), ()):
            self._carry()
        arrays, inner = [], iter(range(len(cores), len(cores) + sum(map(len, cores))))
        for at, core in enumerate(cores):
            shape = [builder.read(I64, self.sizes, place) for place in (0, *core)]
            steps = [self._stride(at), *(self._stride(next(inner)) for _ in core)]
            extra = int(at in unit_axes)
            arrays.append(self._view(at, shape + [1] * extra, steps + [0] * extra))
        given = arrays if any(cores) or unit_axes else self._with_shared_output(arrays)
        self._call(_EACH, given, arrays)

    def _word(self, at: int) -> Value:
        return self.builder.read(POINTER, self.record, at)

    def _start(self, operand: int) -> Value:
        return self.builder.read(I64, self.starts, operand)

    def _stride(self, at: int) -> Value:
        return self.builder.read(I64, self.strides, at)

    def _view(self, operand: int, shape: Sequence[Any], strides: Sequence[Any]) -> Value:
        builder, dtype = self.builder, self._word(_DTYPES + operand)
        builder.call_named("Py_IncRef", VOID, dtype)
        layout = I32(len(shape)), builder.words(shape), builder.words(strides)
        memory = self._start(operand), I32(_WRITEABLE), NULL
        kind = self._word(_ARRAY_TYPE), dtype
        return builder.call_named("PyArray_NewFromDescr", POINTER, *kind, *layout, *memory)

    def _is_like(self, one: int, other: int) -> Value:
        dtypes = (self._word(_DTYPES + at) for at in (one, other))
        is_typed_alike = self.builder.icmp_unsigned("==", *dtypes)
        return self.builder.and_(is_typed_alike, self._stride(one).equals(self._stride(other)))

    def _with_shared_output(self, arrays: Sequence[Value]) -> list[Value]:
        """An input that is the output is the same object, which is cheaper than an overlap."""
        builder, last = self.builder, len(arrays) - 1
        tests = (
            builder.and_(self._is_like(at, last), self._start(at).equals(self._start(last)))
            for at in range(len(arrays))
        )
        return [
            builder.select(is_same, arrays[last], own)
            for is_same, own in zip(tests, arrays, strict=True)
        ]

    def _carry(self) -> None:
        builder, step = self.builder, self._stride(0)
        is_behind = builder.and_(
            self._is_like(0, 2), (self._start(0) + step).equals(self._start(2))
        )
        with builder.if_then(builder.and_(is_behind, builder.is_not_null(self._word(_RUNNING)))):
            count = builder.read(I64, self.sizes, 0)
            items = self._view(1, [count], [self._stride(1)])
            with builder.if_then(step.equals(0)):
                self._call(_FOLDING, arrays := [self._view(0, [1], [0]), items], arrays)
            self._call(_RUNNING, arrays := [self._view(0, [count + 1], [step]), items], arrays)

    def _call(self, function: int, given: Sequence[Value], made: Sequence[Value]) -> None:
        builder = self.builder
        with builder.if_then(functools.reduce(builder.and_, map(builder.is_not_null, made))):
            args = builder.words([self._word(_KERNEL), *given]), 1 + len(given), NULL
            result = builder.call_named("PyObject_Vectorcall", POINTER, self._word(function), *args)
            builder.call_named("Py_DecRef", VOID, result)
        for array in made:
            builder.call_named("Py_DecRef", VOID, array)
        builder.call_named(_CLEAR_FLAGS, VOID)  # Compiled code may set them in lanes that it drops.
        self._leave()

    def _leave(self) -> None:
        self.builder.call_named("PyGILState_Release", VOID, self.gil)
        self.builder.ret_void()


def _native_loop(cores: _Cores, unit_axes: tuple[int, ...]) -> int:
    imports = cpython.addresses(_PYTHON) | {_CLEAR_FLAGS: _in_numpy(_CLEAR_FLAGS)}
    emit = functools.partial(_Emitter, cores, unit_axes)
    library = load_once((_LOOP, cores, unit_axes), emit, host(), [_LOOP], imports, is_hot=False)
    return library.address(_LOOP)


def _pointers(addresses: Sequence[int]) -> Any:
    return (ctypes.c_void_p * len(addresses))(*addresses)


def _record(dtypes: Sequence[DType], loop: InnerLoop) -> Any:
    items = np.ndarray, loop.kernel, loop.each, loop.folding, loop.running, *dtypes
    return _pointers([0 if item is None else id(item) for item in items])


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
    axes = list(dict.fromkeys(axis for core in cores for axis in core))
    places = tuple(tuple(1 + axes.index(axis) for axis in core) for core in cores)
    records = [_record(*entry) for entry in loops.items()]
    kept = (
        _pointers([_native_loop(places, loop.unit_axes) for loop in loops.values()]),
        _pointers(list(map(ctypes.addressof, records))),
        bytes(dtype.num for dtypes in loops for dtype in dtypes),
        name.encode(),
        doc.encode(),
    )
    cpython.keep_forever((kept, records, dict(loops)))
    is_named = identity is None or isinstance(identity, str)
    kind = _NO_IDENTITY if identity is None else _REORDERABLE if is_named else _HAS_IDENTITY
    pointer, text, number, item = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.py_object
    prototype = ctypes.PYFUNCTYPE(
        item, pointer, pointer, text, *[number] * 4, text, text, number, text, item
    )
    counted = len(loops), len(cores) - outputs, outputs
    ufunc: np.ufunc = prototype(_in_numpy("make"))(
        *kept[:3], *counted, kind, *kept[3:], 0, layout and layout.encode(), identity
    )
    return ufunc
