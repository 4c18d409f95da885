"""Rules for reductions and matrix products."""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops.build import as_view, can_read_again
from numfuse.ops.reductions import ArgReduce, MatMul, Reduce, identity
from numfuse.ops.views import Window
from numfuse.passes import windows
from numfuse.passes.emitter import Emitter, uniform


def simplify_reduce(out: Emitter, op: Reduce, operand: Value) -> Value | None:
    shape, dtype = operand.shape, operand.dtype
    neutral, element = identity(op.combine, dtype), uniform(operand)
    if 0 in shape or (dtype.kind in "iub" and element is not None and element == neutral):
        return out.fill(op.infer(operand.type).shape, neutral, dtype)
    if op.in_order and out.fast_math:
        return out.make(Reduce(op.combine, op.axes), operand)
    if dtype.kind == "c" and op.combine == "multiply":
        return None  # NumPy starts from 1, which changes a complex infinity.
    axes = [axis for axis in range(len(shape)) if shape[axis] != 1 or axis not in op.axes]
    if (view := as_view(operand)) and (op.combine == "add" or dtype.kind in "iub"):
        order = windows.used_axes(view[1].index)
        # A view that cannot be merged would be transposed back again, without end.
        if sorted(order) == axes and operand.producer and can_read_again(operand.producer):
            axes = order  # Follow the memory, which lets a transpose of the operand cancel.
    if op.axes and axes == list(range(len(shape))):
        return None
    result = out.view(operand, Window.transposing(shape, axes))
    if reduced := tuple(at for at, axis in enumerate(axes) if axis in op.axes):
        result = out.make(Reduce(op.combine, reduced, in_order=op.in_order), result)
    elif op.combine == "add":  # NumPy starts from 0.0, which changes -0.0.
        result = out.apply("add", result, out.fill(result.shape, 0, dtype))
    kept = [axis for axis in axes if axis not in op.axes]
    return out.view(result, Window.transposing(result.shape, [*map(kept.index, sorted(kept))]))


def simplify_arg_reduce(out: Emitter, op: ArgReduce, operand: Value) -> Value | None:
    if operand.shape[op.axis] not in (0, 1):
        return None
    return out.fill(op.infer(operand.type).shape, 0, INDEX)


def simplify_product(out: Emitter, op: MatMul, left: Value, right: Value) -> Value | None:
    """Multiply out an outer product, and make one tall one of a batch with one right operand."""
    shape = (*left.shape[:-1], right.shape[-1])
    if left.shape[-1] == 0:
        return out.fill(shape, 0, left.dtype)
    if left.shape[-1] == 1:
        rows, columns = ([*range(len(shape) - 2), len(shape) - last] for last in (2, 1))
        factors = (
            out.view(
                value, Window.transposing(value.shape, axes).then(windows.spreading(shape, axes))
            )
            for value, axes in ((left, rows), (right, columns))
        )
        return out.apply("add", out.apply("multiply", *factors), out.fill(shape, 0, left.dtype))
    if right.ndim == 2 or not (view := as_view(right)):
        return None
    base, window = view
    matrix_axes = [right.ndim - 2, right.ndim - 1]
    if not set(windows.used_axes(window.index)).issubset(matrix_axes):
        return None
    matrix = window.then(Window.transposing(right.shape, matrix_axes))
    if not (windows.has_elements(shape[:-2]) or windows.lies_inside(matrix, base.shape)):
        return None
    tall = out.reshape(left, (dims.product(left.shape[:-1]), left.shape[-1]))
    return out.reshape(out.make(op, tall, out.view(base, matrix)), shape)
