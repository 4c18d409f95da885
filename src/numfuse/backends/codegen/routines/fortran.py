"""Calls LAPACK and BLAS, which take pointers alone and hold matrices by columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from numfuse.backends.codegen.llvm.builder import F64, I8, I32, I64, VOID, Index, Value
from numfuse.backends.codegen.routines import addresses
from numfuse.backends.codegen.routines.function import BufferView, Function, Size
from numfuse.backends.codegen.storage import largest
from numfuse.errors import Unsupported
from numfuse.ir.types import DType

_STRIP = 16


@dataclasses.dataclass(frozen=True)
class WorkArray:
    """A workspace whose size the routine is asked for. With `counted`, its size follows it.

    LAPACK works out its answer in its own integers, where it may wrap around: with 32 bits, the
    SVD of 26,754 by 26,754 asks for 1.8 million elements and uses 2.1 billion. So the answer is
    trusted only if `enough` fits in one. Otherwise the routine gets `least`, if that fits.
    """

    dtype: DType
    enough: Size  # At least the minimum in LAPACK's manual. It serves where none can be allocated.
    counted: bool = True
    least: Size | None = None  # A tighter bound on what it uses, if `enough` can be far more.


Argument = str | Size | BufferView | WorkArray


class Fortran:
    """The routines for one dtype, whose names lack their first letter."""

    def __init__(self, function: Function, model: BufferView) -> None:
        self._function = function
        self._builder = function.builder
        self.dtype = model.dtype
        self.is_complex = model.dtype.kind == "c"
        self.integer = function.lapack_integer or addresses.fortran_integer()
        self._integer_type = I32 if self.integer.itemsize == 4 else I64
        self._most = int(np.iinfo(self.integer).max)
        function.grain = None  # The library has threads of its own.
        self.require_countable(*model.shape)

    def require_countable(self, *sizes: Size) -> None:
        """Refuse a size that LAPACK's integers cannot hold, or fail at run time if it varies."""
        for size in sizes:
            if not isinstance(size, int):
                self._function.require(self._builder.index(size) < self._most)
            elif size >= self._most:
                raise Unsupported(
                    f"this matrix is too large for a LAPACK with {8 * self.integer.itemsize}-bit "
                    f"integers, which would have to count {size:,} elements",
                    hint="call NumPy for it outside the compiled function, or with `nf.host_call`",
                )

    def widened(self, integer: Value) -> Index:
        return self._builder.index(self._builder.sext(integer, I64))

    def leading(self, size: Size) -> Size:
        """A leading dimension, which must be positive even if the matrix is empty."""
        return largest(self._builder, size, 1)

    def matrix(self, rows: Size, columns: Size) -> BufferView:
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
        if isinstance(argument, BufferView):
            return argument.data
        if isinstance(argument, str):
            value = I8(ord(argument))
        else:
            value = builder.trunc(builder.index(argument), self._integer_type)
        slot = builder.stack(value.type)
        builder.store(value, slot)
        return slot

    def blas(self, name: str, *arguments: Argument) -> None:
        self._call("blas", name, list(arguments))

    def lapack(self, name: str, *arguments: Argument) -> Value:
        """Call a routine, and say whether it failed. The `info` argument is added."""
        info = self._function.allocate(self.integer)
        self._call("lapack", name, [*arguments, info])
        return self._builder.icmp_signed("!=", info[0], self._integer_type(0))

    def prepare(self, name: str, *arguments: Argument) -> Callable[[], Value]:
        """Allocate each `WorkArray`, and return what calls the routine."""
        builder, allocate = self._builder, self._function.allocate

        def with_workspaces(
            find: Callable[[int, WorkArray], tuple[BufferView, Size]],
        ) -> list[Argument]:
            filled: list[Argument] = []
            for at, item in enumerate(arguments):
                filled += (
                    find(at, item)[: 1 + item.counted] if isinstance(item, WorkArray) else [item]
                )
            return filled

        def planned(at: int, work: WorkArray) -> tuple[BufferView, Size]:
            size = (work.enough if work.enough < self._most else least[at]) + 1
            return allocate(work.dtype, size), size

        works = {at: item for at, item in enumerate(arguments) if isinstance(item, WorkArray)}
        least = {at: x.enough if x.least is None else x.least for at, x in works.items()}
        self.require_countable(*least.values())
        if self._function.avoids_heap and all(isinstance(x.enough, int) for x in works.values()):
            return partial(self.lapack, name, *with_workspaces(planned))
        answers: dict[int, BufferView] = {}

        def question(at: int, work: WorkArray) -> tuple[BufferView, Size]:
            answers[at] = allocate(work.dtype)
            answers[at].clear()
            return answers[at], -1

        def workspace(at: int, work: WorkArray) -> tuple[BufferView, Size]:
            if work.dtype == self.integer:
                asked = self.widened(answers[at][0])
            else:
                asked = builder.fptosi(builder.read(F64, answers[at].data), I64)
            is_trusted = builder.index(work.enough) < self._most
            size = self.leading(builder.choose(is_trusted, asked, least[at]))
            self.require_countable(size)
            return allocate(work.dtype, size), size

        self.lapack(name, *with_workspaces(question))
        return partial(self.lapack, name, *with_workspaces(workspace))


def each_element(matrix: BufferView, element: Callable[[Index, Index], Value]) -> None:
    """Set a matrix in C order to `element(row, column)`."""
    rows, columns = matrix.shape
    with matrix.builder.loop(0, rows) as outer, matrix.builder.loop(0, columns) as inner:
        matrix[outer.index * columns + inner.index] = element(outer.index, inner.index)


def _transpose(result: BufferView, source: BufferView, rows: Size, columns: Size) -> None:
    """Fill a corner of `result`, in strips so that no cache line is fetched twice."""
    builder = result.builder
    with builder.loop(0, columns, _STRIP) as strip, builder.loop(0, rows) as outer:
        stop = builder.minimum(strip.index + _STRIP, columns)
        with builder.loop(strip.index, stop) as inner:
            i, j = outer.index, inner.index
            result[i * result.shape[1] + j] = source[j * source.shape[1] + i]


def to_columns(columns: BufferView, source: BufferView) -> None:
    """Copy a matrix into the corner of one that is held by columns."""
    _transpose(columns, source, *source.shape[::-1])


def from_columns(result: BufferView, columns: BufferView) -> None:
    _transpose(result, columns, *result.shape)
