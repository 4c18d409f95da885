"""Factorisations of matrices of up to 16 rows, in generated code.

A call of LAPACK costs more than the arithmetic of such a matrix, and its rows are too short for
vectors. Here a vector holds the same entry of several matrices instead, where the caller has laid
them side by side (`loops.passes.interleaving`). Any other call takes one matrix at a time.

Each method also says whether it is *sure* of an item. It is not where a NaN is at work, or where
rounding decides something visible: whether a pivot is exactly zero, or the sign of an eigenvector.
LAPACK is then the *referee*, and does that item again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from numfuse.backends.codegen.llvm.builder import I8, I64, NULL, Value
from numfuse.backends.codegen.llvm.vectors import Lanes
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.backends.codegen.routines.small import spectra, systems
from numfuse.backends.codegen.routines.small.items import LONGEST_UNROLLED, Array, Element, Items
from numfuse.loops.ir.program import RoutineCall
from numfuse.ops.factorisations import LU, REAL, Cholesky, Eigh, TriangularSolve
from numfuse.ops.routines import Routine

_LONGEST_SIDE = 16
_METHODS: dict[type[Routine], Callable[..., Element | None]] = {
    LU: systems.lu,
    Cholesky: systems.cholesky,
    TriangularSolve: systems.triangular_solve,
    Eigh: spectra.eigh,
}
# Up to these sides a method rounds as OpenBLAS's AVX-512 kernels do, and needs no referee.
_UNREFEREED: dict[type[Routine], int] = {LU: 4, Cholesky: 6}


def is_small(step: RoutineCall) -> bool:
    """Whether there is a method for a call. Its function then needs no memory, and cannot fail."""
    op, shape = step.op, step.item_shapes[0]
    if type(op) not in _METHODS:
        return False
    if not all(isinstance(size, int) and 0 < size <= _LONGEST_SIDE for size in shape):
        return False
    if isinstance(op, Eigh):
        is_real = step.slots[0].dtype == REAL and shape != (1, 1)
        return is_real and (not op.vectors or spectra.numpy_has_these_signs())
    return True


def repays_code(step: RoutineCall, is_in_loop: bool) -> bool:
    """An iteration is slow to compile, so LAPACK keeps a lone matrix."""
    return step.count != 1 or is_in_loop or not step.op.iterates


def emit(
    function: Function,
    step: RoutineCall,
    buffers: Sequence[BufferView],
    referee: Callable[[], Value],
) -> None:
    """`referee` defines the function that calls LAPACK."""
    builder, op, side = function.builder, step.op, max(buffers[0].shape)
    spacing = step.count if step.is_interleaved else 1
    assert isinstance(spacing, int)
    width = min(spacing, function.target.lanes(REAL.itemsize))
    items = Items(builder, function.target, Lanes(width, width), side <= LONGEST_UNROLLED)
    # An export's LAPACK is not NumPy's, so it has no better claim on the last bit.
    is_refereed = op.iterates or (function.has_scipy and side > _UNREFEREED.get(type(op), 0))
    with builder.loop(0, spacing if step.is_interleaved else function.count, width) as loop:
        first = loop.index
        if spacing == 1:
            own = [buffer.item(first) for buffer in buffers]
        else:
            own = [replace(buffer, data=buffer.pointer(first)) for buffer in buffers]
        is_sure = _METHODS[type(op)](items, op, *(Array(items, at, spacing) for at in own))
        if is_sure and is_refereed:
            with items.if_any(~is_sure, likely=False):
                _appeal(items, is_sure, referee(), own, spacing)


def _appeal(
    items: Items, is_sure: Element, referee: Value, buffers: Sequence[BufferView], spacing: int
) -> None:
    builder = items.builder
    if spacing == 1:
        builder.call(referee, [I64(1), NULL, *(buffer.data for buffer in buffers)])
        return
    plain = [replace(at, data=builder.stack(I8, at.bytes + 16, align=16)) for at in buffers]
    doubts = builder.index(builder.zext(items.bits(~is_sure), I64))
    with (
        builder.loop(0, items.lanes.width) as lanes,
        builder.if_then((doubts >> lanes.index & 1).differs(0)),
    ):
        with builder.loop(0, plain[0].size) as loop:
            plain[0][loop.index] = buffers[0][loop.index * spacing + lanes.index]
        builder.call(referee, [I64(1), NULL, *(buffer.data for buffer in plain)])
        for result, own in zip(buffers[1:], plain[1:], strict=True):
            with builder.loop(0, own.size) as loop:
                result[loop.index * spacing + lanes.index] = own[loop.index]
