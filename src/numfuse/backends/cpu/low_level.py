"""A compiled function as a `scipy.LowLevelCallable`, which SciPy calls without running Python.

The function's arguments choose among the C signatures that SciPy accepts. A small *entry* checks
the sizes that it is given, points the program's arrays at SciPy's memory, runs the program and
converts its results to doubles. An exception is left pending. `ndimage` then stops and raises it.
`quad` has no way to stop, so it gets NaN, and Python raises a SystemError from that exception.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_double, c_int, c_ssize_t, c_void_p
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm import engine, maths
from numfuse.backends.codegen.llvm.builder import F64, I8, I32, I64, POINTER, VOID, Value, define
from numfuse.backends.codegen.llvm.target import host
from numfuse.backends.codegen.llvm.vectors import ONE_LANE, Access
from numfuse.backends.codegen.runtime import cpython
from numfuse.backends.cpu import shim
from numfuse.backends.cpu.backend import CPU
from numfuse.errors import Unsupported
from numfuse.ir.dims import Dim
from numfuse.ir.standalone import Role, Standalone
from numfuse.ir.types import INDEX

_ENTRY = "numfuse_low_level"
_DOUBLE = np.dtype(np.float64)
_MOST_ON_STACK = 1 << 14  # Bytes of workspace.
_PYTHON = (
    *("PyGILState_Ensure", "PyGILState_Release", "PyErr_Occurred", "PyErr_SetObject"),
    "PyErr_NoMemory",
)
_C_TYPES = {"double": (F64, c_double), "int": (I32, c_int), "intptr_t": (I64, c_ssize_t)}


class _Entry:
    """The C function with this signature, while it is being emitted."""

    def __init__(self, function: Standalone, result: str, *parameters: str) -> None:
        self.graph, self.signature = function.graph, f"{result} ({', '.join(parameters)})"
        self.executable = CPU(fast_math=function.fast_math).compile(self.graph)
        self.kept: list[object] = [self.executable]  # All that the code points to.
        types: list[Any] = [
            _C_TYPES.get(name, (POINTER, c_void_p)) for name in (result, *parameters)
        ]
        returned, *taken = (llvm for llvm, _ in types)
        self.prototype = ctypes.PYFUNCTYPE(*(python for _, python in types))
        self.builder = define(ir.Module(_ENTRY), _ENTRY, returned, taken)
        self.failure = F64(math.nan) if returned == F64 else I32(0)
        self.gil = self.builder.call_named("PyGILState_Ensure", I32)
        with self._failing_unless(self.builder.call_named("PyErr_Occurred", I64).equals(0)):
            pass

    def _address(self, item: object) -> Value:
        self.kept.append(item)
        return self.builder.inttoptr(I64(id(item)), POINTER)

    @contextlib.contextmanager
    def _failing_unless(self, holds: Value) -> Iterator[None]:
        with self.builder.if_then(self.builder.not_(holds), likely=False):
            yield
            self.leave(self.failure)

    def leave(self, result: Value) -> None:
        self.builder.call_named("PyGILState_Release", VOID, self.gil)
        self.builder.ret(result)

    def require(self, count: Value, wanted: Value | int, what: str) -> None:
        builder = self.builder
        with self._failing_unless(builder.index(builder.sext(count, I64)).equals(wanted)):
            size = wanted if isinstance(wanted, int) else "another number of"
            message = f"`{self.graph.name}` was compiled for {size} {what}"
            builder.call_named("PyErr_SetObject", VOID, *map(self._address, (ValueError, message)))

    def words_at(self, start: Value) -> list[Value]:
        """A pointer for each parameter, all of which are numbers that lie in a row."""
        return [self.builder.offset(start, at, I64) for at in range(len(self.graph.parameters))]

    def vectors(self, *given: tuple[Value, Value]) -> list[Value]:
        """A pointer for each parameter, from each vector's start and length. Sizes come first."""
        parameters = self.graph.parameters
        sizes: dict[Dim, Value] = {}
        for parameter, (_, length) in zip(parameters[-len(given) :], given, strict=True):
            (size,) = parameter.shape
            wanted = size if isinstance(size, int) else sizes.setdefault(size, length)
            self.require(length, wanted, "elements at a time")
        words = [self.builder.words([sizes[size.dim]]) for size in parameters[: -len(given)]]
        return [*words, *(start for start, _ in given)]

    def run(self, parameters: Sequence[Value], count: int) -> list[Value]:
        """The first `count` results, as doubles."""
        builder, executable = self.builder, self.executable
        results = [builder.stack(I64) for _ in self.graph.results]
        if is_small := (size := executable.workspace_bytes) <= _MOST_ON_STACK:
            workspace = builder.stack(I8, size + 1)
        else:
            workspace = builder.call_named("malloc", POINTER, size)
            with self._failing_unless(builder.is_not_null(workspace)):
                builder.call_named("PyErr_NoMemory", POINTER)
        arrays = builder.words([*parameters, *results, workspace])
        handler, keeps_gil = self._address(executable.new_call()), int(executable.is_brief)
        status = builder.call_named(
            shim.RUN, I64, executable.main, arrays, handler, keeps_gil, 0, 0
        )
        if not is_small:
            builder.call_named("free", VOID, workspace)
        with (
            self._failing_unless(status.equals(0)),
            builder.if_then(builder.call_named("PyErr_Occurred", I64).equals(0)),
        ):
            builder.call_named("PyErr_NoMemory", POINTER)
        doubles = []
        for value, place in zip(self.graph.results[:count], results, strict=False):
            loaded = Access(builder, value.dtype, ONE_LANE).load(place, 1)
            doubles.append(maths.cast(builder, host(), loaded, value.dtype, _DOUBLE))
        return doubles

    def finish(self, result: Value) -> Any:
        from scipy import LowLevelCallable  # SciPy is slow to import.

        self.leave(result)
        code = engine.object_code(str(self.builder.module), host(), engine.Effort.TIDY)
        library = engine.Library(code, [_ENTRY], cpython.addresses(_PYTHON) | shim.imports())
        pointer: Any = self.prototype(library.address(_ENTRY))
        pointer.kept = library, self.kept
        return LowLevelCallable(pointer, signature=self.signature)


def _integrand(function: Standalone) -> Any:
    if (count := len(function.parameters)) == 1:
        entry = _Entry(function, "double", "double")
        numbers = entry.builder.words(entry.builder.arguments)
    else:
        entry = _Entry(function, "double", "int", "double *")
        given, numbers = entry.builder.arguments
        entry.require(given, count, "numbers")
    return entry.finish(*entry.run(entry.words_at(numbers), 1))


def _window_filter(function: Standalone) -> Any:
    entry = _Entry(function, "int", "double *", "intptr_t", "double *", "void *")
    window, length, result, _ = entry.builder.arguments
    entry.builder.write(entry.run(entry.vectors((window, length)), 1)[0], result)
    return entry.finish(I32(1))


def _line_filter(function: Standalone) -> Any:
    entry = _Entry(function, "int", "double *", "intptr_t", "double *", "intptr_t", "void *")
    source, length, target, size, _ = entry.builder.arguments
    entry.run(entry.vectors((source, length), (target, size)), 0)
    return entry.finish(I32(1))


def _mapping(function: Standalone) -> Any:
    entry = _Entry(function, "int", "intptr_t *", "double *", "int", "int", "void *")
    position, source, rank, source_rank, _ = entry.builder.arguments
    entry.require(rank, len(function.parameters), "output axes")
    entry.require(source_rank, count := len(function.results), "input axes")
    for axis, coordinate in enumerate(entry.run(entry.words_at(position), count)):
        entry.builder.write(coordinate, source, axis)
    return entry.finish(I32(1))


def _form(function: Standalone) -> Callable[[Standalone], Any] | None:
    graph, count = function.graph, len(function.results)
    pairs = zip(function.parameters, graph.parameters, strict=True)
    given = [(value.ndim, value.dtype) for port, value in pairs if port.role is not Role.SIZE]
    if any(port.role is Role.CAPTURED for port in function.parameters):  # It writes to a global.
        return None
    if any(value.ndim or value.dtype.kind not in "biuf" for value in graph.results[:count]):
        return None
    if set(given) == {(0, _DOUBLE)} and count == 1:
        return _integrand
    if given == [(1, _DOUBLE)] and count == 1:
        return _window_filter
    if given == [(1, _DOUBLE)] * 2 and not count:
        return _line_filter
    return _mapping if set(given) == {(0, INDEX)} and count else None


def low_level_callable(function: Standalone) -> Any:
    if not (form := _form(function)):
        raise Unsupported(
            f"SciPy has no low-level callback with the arguments and results of "
            f"`{function.graph.name}`",
            hint="lower it on floats for `quad`, on a float64 vector for `generic_filter`, on two "
            "for `generic_filter1d`, or on a tuple of ints for `geometric_transform`",
        )
    return form(function)
