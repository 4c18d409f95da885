"""The generated matrix product, `C[batch] = A[batch] @ B[batch]`, for float32 and float64.

    product = Gemm(
        dtype, rows=m, columns=n, depth=k,
        a=Matrix(a_pointer, row_stride=k, column_stride=1),
        b=Matrix(b_pointer, row_stride=n, column_stride=1),
        c=Matrix(c_pointer, row_stride=n, column_stride=1),
        scratch=scratch_pointer,
    )
    routines = call_matmul(builder, product)
    imports = {routine.symbol: address(target, routine) for routine in routines}

Sizes and strides are Python ints or i64 IR values. Give ints wherever you can, above all for unit
strides: they decide which routines are called, and only those are compiled. Any size may be zero.
Strides count elements, and those of A and B may be anything, even zero or negative. C has a unit
column stride, overlaps nothing, and need not be initialised. Elements are naturally aligned.

`Gemm.batch` gives the sizes of up to three batch axes, outermost first, and each matrix has a
`batch_strides` of the same length, with zero where A or B is broadcast. If only A varies over a
batch and its rows are evenly spaced, it is faster to fold the batch into `rows`. If two of
the three sizes are only a few elements, or rows and columns are both 1, a fused loop is faster.

`Gemm.scratch` points to `scratch_bytes(target)` bytes aligned to 64, which nothing else uses
during the call. The product allocates nothing.

`Gemm.epilogue`, if given, is a function

    void epilogue(void *context, int64 batch, int64 row_start, int64 row_stop,
                  int64 column_start, int64 column_stop)

that is called exactly once for each finished, non-empty block of C, by the thread that computed
it, and may change that block in place. `batch` is the flat index in C order, and `column_start` is
a multiple of 16.

Large products run on the thread pool. Each element is summed in an order that does not depend on
the number of threads. For an exported object, call `emit_matmul` for each routine and `emit_pool`
once, in place of importing addresses.
"""

from __future__ import annotations

import functools

from llvmlite import ir

from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.matmul.blocked import Blocked
from numfuse.backends.codegen.matmul.descriptor import Gemm, Matrix
from numfuse.backends.codegen.matmul.dispatch import Variant, call_matmul
from numfuse.backends.codegen.matmul.machine import Machine, thread_scratch_bytes
from numfuse.backends.codegen.matmul.skinny import Dots, Rows
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.runtime.prebuilt import load_once

__all__ = ["Gemm", "Matrix", "Variant", "address", "call_matmul", "emit_matmul", "scratch_bytes"]


def scratch_bytes(target: Target, threads: int | None = None) -> int:
    """The scratch that any product needs, by default with this process's pool."""
    return thread_scratch_bytes(target) * (threads or pool.thread_count())


def emit_matmul(module: ir.Module, target: Target, routine: Variant, threads: int) -> None:
    """Define `void routine.symbol(descriptor *)`, for a pool of this many threads."""
    machine = Machine(module, routine.symbol, target, routine.dtype, threads)
    if routine.method == "blocked":
        Blocked(machine).emit()
    elif routine.method == "dots":
        Dots(machine, routine.rows).emit()
    else:
        Rows(machine, routine.rows).emit()


def address(target: Target, routine: Variant) -> int:
    """The address of `routine.symbol`, compiled on first use."""
    threads = pool.thread_count()
    emit = functools.partial(emit_matmul, target=target, routine=routine, threads=threads)
    imports = {pool.SYMBOL: pool.address()}
    library = load_once((target, routine, threads), emit, target, [routine.symbol], imports)
    return library.address(routine.symbol)
