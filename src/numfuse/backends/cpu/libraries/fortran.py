"""Calls LAPACK and BLAS, which take pointers alone and hold matrices by columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from numfuse.backends.cpu.libraries import addresses
from numfuse.backends.cpu.libraries.function import Buffer, Function, Size
from numfuse.backends.cpu.storage import largest
from numfuse.backends.llvm.builder import F64, I8, I32, I64, VOID, Index, Value
from numfuse.ir.types import DType

INTEGER: DType = np.dtype(np.int32)
_STRIP = 16


@dataclasses.dataclass(frozen=True)
class Work:
    """A workspace whose size the routine is asked for. With `counted`, its size follows it."""

    dtype: DType
    enough: Size  # At least the minimum in LAPACK's manual. It serves where none can be allocated.
    counted: bool = True


Argument = str | Size | Buffer | Work


class Fortran:
    """The routines for one dtype, whose names lack their first letter."""

    def __init__(self, function: Function, model: Buffer) -> None:
        self._function = function
        self._builder = function.builder
        self.dtype = model.dtype
        self.is_complex = model.dtype.kind == "c"
        function.grain = None  # The library has threads of its own.
        self.require_countable(*model.shape)

    def require_countable(self, *sizes: Size) -> None:
        for size in sizes:
            self._function.require(self._builder.index(size) < 2**31)

    def leading(self, size: Size) -> Size:
        """A leading dimension, which must be positive even if the matrix is empty."""
        return largest(self._builder, size, 1)

    def matrix(self, rows: Size, columns: Size) -> Buffer:
        """Room for a matrix by columns, which is its transpose in C order."""
        return self._function.allocate(self.dtype, columns, self.leading(rows))

    def _call(self, library: str, name: str, arguments: list[Argument]) -> None:
        name = ("z" if self.is_complex else "d") + name
        symbol = self._function.link(f"{name}_", partial(addresses.of_fortran, library, name))
        # Fortran passes the length of each string last, and its routines may write to that place.
        lengths = [1 for argument in arguments if isinstance(argument, str)]
        self._builder.call_named(symbol, VOID, *map(self._pointer, arguments), *lengths)

    def _pointer(self, argument: Argument) -> Value:
        builder = self._builder
        if isinstance(argument, Buffer):
            return argument.data
        if isinstance(argument, str):
            value = I8(ord(argument))
        else:
            value = builder.trunc(builder.index(argument), I32)
        slot = builder.stack(value.type)
        builder.store(value, slot)
        return slot

    def blas(self, name: str, *arguments: Argument) -> None:
        self._call("blas", name, list(arguments))

    def lapack(self, name: str, *arguments: Argument) -> Value:
        """Call a routine, and say whether it failed. The `info` argument is added."""
        info = self._function.allocate(INTEGER)
        self._call("lapack", name, [*arguments, info])
        return self._builder.icmp_signed("!=", info[0], I32(0))

    def prepare(self, name: str, *arguments: Argument) -> Callable[[], Value]:
        """Allocate each `Work`, and return what calls the routine."""
        builder, allocate = self._builder, self._function.allocate

        def with_workspaces(find: Callable[[int, Work], tuple[Buffer, Size]]) -> list[Argument]:
            filled: list[Argument] = []
            for at, item in enumerate(arguments):
                filled += find(at, item)[: 1 + item.counted] if isinstance(item, Work) else [item]
            return filled

        def planned(at: int, work: Work) -> tuple[Buffer, Size]:
            self.require_countable(work.enough + 1)
            return allocate(work.dtype, work.enough + 1), work.enough + 1

        if self._function.avoids_heap:
            if all(isinstance(item.enough, int) for item in arguments if isinstance(item, Work)):
                return partial(self.lapack, name, *with_workspaces(planned))
        answers: dict[int, Buffer] = {}

        def question(at: int, work: Work) -> tuple[Buffer, Size]:
            answers[at] = allocate(work.dtype)
            answers[at].clear()
            return answers[at], -1

        def workspace(at: int, work: Work) -> tuple[Buffer, Size]:
            if work.dtype == INTEGER:
                asked = builder.sext(answers[at][0], I64)
            else:
                asked = builder.fptosi(builder.read(F64, answers[at].data), I64)
            size = self.leading(builder.index(asked))
            self.require_countable(size)
            return allocate(work.dtype, size), size

        self.lapack(name, *with_workspaces(question))
        return partial(self.lapack, name, *with_workspaces(workspace))


def each_element(matrix: Buffer, element: Callable[[Index, Index], Value]) -> None:
    """Set a matrix in C order to `element(row, column)`."""
    rows, columns = matrix.shape
    with matrix.builder.loop(0, rows) as outer, matrix.builder.loop(0, columns) as inner:
        matrix[outer.index * columns + inner.index] = element(outer.index, inner.index)


def _transpose(result: Buffer, source: Buffer, rows: Size, columns: Size) -> None:
    """Fill a corner of `result`, in strips so that no cache line is fetched twice."""
    builder = result.builder
    with builder.loop(0, columns, _STRIP) as strip, builder.loop(0, rows) as outer:
        stop = builder.minimum(strip.index + _STRIP, columns)
        with builder.loop(strip.index, stop) as inner:
            i, j = outer.index, inner.index
            result[i * result.shape[1] + j] = source[j * source.shape[1] + i]


def to_columns(columns: Buffer, source: Buffer) -> None:
    """Copy a matrix into the corner of one that is held by columns."""
    _transpose(columns, source, *source.shape[::-1])


def from_columns(result: Buffer, columns: Buffer) -> None:
    _transpose(result, columns, *result.shape)
