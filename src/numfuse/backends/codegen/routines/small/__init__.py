"""Factorisations of matrices of up to 16 rows, in generated code.

A call of LAPACK costs more than the arithmetic of such a matrix, and its rows are too short for
vectors. Here a vector holds the same entry of several matrices instead, where the caller has laid
them side by side (`loops.passes.tiling.interleaving`). Any other call takes one matrix at a time.

Each method also says whether it is *sure* of an item. It is not where a NaN is at work, or where
rounding decides something visible: whether a pivot is exactly zero, or the sign of a vector.
LAPACK is then the *referee*, and does that item again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numfuse.backends.codegen.llvm.builder import I8, I64, NULL, Value
from numfuse.backends.codegen.llvm.vectors import Lanes
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.backends.codegen.routines.small import (
    reflections,
    rotations,
    singular,
    spectra,
    systems,
)
from numfuse.backends.codegen.routines.small.items import LONGEST_UNROLLED, Array, Element, Items
from numfuse.ir import dims
from numfuse.ir.shapes import at_most, static_size
from numfuse.loops.ir.program import RoutineCall
from numfuse.ops.factorisations import LU, QR, REAL, SVD, Cholesky, Eigh, TriangularSolve
from numfuse.ops.routines import Routine

_SHORTER_SIDE, _LONGER_SIDE, _MOST_ENTRIES = 16, 64, 512  # At most.
_MOST_SINGULAR = 8  # With more values, too many items are left to LAPACK.
_METHODS: dict[type[Routine], Callable[..., Element | None]] = {
    LU: systems.lu,
    Cholesky: systems.cholesky,
    TriangularSolve: systems.triangular_solve,
    QR: reflections.qr,
    Eigh: spectra.eigh,
    SVD: singular.svd,
}
# Up to these sides a method rounds as OpenBLAS's AVX-512 kernels do, and needs no referee.
_UNREFEREED: dict[type[Routine], int] = {LU: 4, Cholesky: 6}


def is_small(step: RoutineCall) -> bool:
    """Whether there is a method for a call. Its function then needs no memory, and cannot fail."""
    op = step.op
    shape: Any = step.item_shapes[0]
    if type(op) not in _METHODS:
        return False
    if not static_size(shape) or (side := min(shape)) > _SHORTER_SIDE or max(shape) > _LONGER_SIDE:
        return False
    if isinstance(op, LU | Cholesky | TriangularSolve):
        return True
    if step.slots[0].dtype != REAL or side == 1:
        return False
    if not all(at_most(dims.product(item), _MOST_ENTRIES) for item in step.item_shapes):
        return False
    if isinstance(op, SVD):
        has_signs = op.mode != "values"
        if side > _MOST_SINGULAR or (has_signs and shape[1] != side):
            return False
    else:
        has_signs = isinstance(op, Eigh) and op.vectors
    return not has_signs or rotations.numpy_has_these_signs()


def repays_code(step: RoutineCall, is_in_loop: bool) -> bool:
    """LAPACK keeps a lone matrix that it would have to referee, which saves compiling both."""
    if step.count != 1 or is_in_loop or isinstance(step.op, TriangularSolve):
        return True
    return at_most(step.item_shapes[0][0], _UNREFEREED.get(type(step.op), 0))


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
    # A sweep waits for square roots and divisions, so it has room for a second vector.
    width = min(spacing, function.target.lanes(REAL.itemsize) * (2 if op.iterates else 1))
    items = Items(builder, function.target, Lanes(width, width), side <= LONGEST_UNROLLED)
    # An export's LAPACK is not NumPy's, so it has no better claim on the last bit.
    is_refereed = type(op) not in _UNREFEREED or (
        function.has_scipy and side > _UNREFEREED[type(op)]
    )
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
