"""Emits the steps that call a prebuilt routine: matrix products, sorts, LAPACK and the like."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from numfuse.backends.codegen import matmul
from numfuse.backends.codegen.closures import Captures, define_task, pack_context, unpack_context
from numfuse.backends.codegen.kernels import identify
from numfuse.backends.codegen.llvm import special_functions
from numfuse.backends.codegen.llvm.builder import I64, NULL, POINTER, Value
from numfuse.backends.codegen.llvm.evaluator import Environment
from numfuse.backends.codegen.llvm.vectors import element_pointer
from numfuse.backends.codegen.matmul.descriptor import BATCH_AXES
from numfuse.backends.codegen.nests import emit_nest
from numfuse.backends.codegen.routines.addresses import of_ufunc_loop
from numfuse.backends.codegen.routines.calls import RoutineCalls
from numfuse.backends.codegen.sampling.samplers import Samplers
from numfuse.backends.codegen.storage import OUT_OF_MEMORY, Storage
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.shapes import unravel
from numfuse.loops.ir.expressions import Place, Rewriter, Slot, stride
from numfuse.loops.ir.program import Product, RoutineCall
from numfuse.ops import special


class LibraryCalls:
    def __init__(self, frame: Environment, storage: Storage, routines: type[RoutineCalls]) -> None:
        self.frame = frame
        self.builder = frame.builder
        self.target = frame.options.target
        self.storage = storage
        self._imports: dict[str, Callable[[], int]] = {}
        self.product_routines: list[matmul.Variant] = []
        self._products: dict[Hashable, Value] = {}
        self.routines = routines(frame, storage, self._imports)
        self.samplers = Samplers(self.builder, self._imports)

    @property
    def imports(self) -> dict[str, Callable[[], int]]:
        """How to find each routine. That compiles it, so it waits until the program is loaded."""
        loops = special_functions.imported(self.builder.module)
        finders = {symbol: partial(of_ufunc_loop, special.MODULE, *loop) for symbol, loop in loops}
        return self._imports | finders

    def product(self, step: Product) -> None:
        size = matmul.scratch_bytes(self.target, self.storage.threads)
        (scratch,), _ = self.storage.scratch(self.frame, [((), size)], 1)
        self.multiply(self.frame, step, scratch, alone=0)

    def multiply(
        self, caller: Environment, step: Product, memory: Value, alone: Value | int
    ) -> None:
        """Emit a product in any function, which provides its scratch."""
        key, captures = identify(step)
        scratch = Slot(step.result.dtype, None)
        if key not in self._products:
            extended = Captures([scratch, *captures.slots], captures.symbols)
            frame, (flag,) = extended.define(caller, "product", 1, ["noinline"])
            for routine in _emit_product(frame, step, frame.pointer(scratch), flag):
                self.product_routines.append(routine)
                self._imports[routine.symbol] = partial(matmul.address, self.target, routine)
            self._products[key] = frame.builder.finish()
        caller.builder.call(
            self._products[key], [memory, *captures.values(caller), caller.builder.index(alone)]
        )

    def routine(self, step: RoutineCall) -> None:
        status = self.builder.index(self.routines.call(step))
        self.storage.fail_unless(status.equals(0), OUT_OF_MEMORY)


def _emit_product(
    frame: Environment, step: Product, scratch: Value, alone: Value
) -> list[matmul.Variant]:
    shape = step.shape
    places = [step.left, step.right, step.output]
    batch = [axis for axis, size in enumerate(shape[:-2]) if size != 1]
    looped, batch = batch[:-BATCH_AXES], batch[-BATCH_AXES:]
    with contextlib.ExitStack() as stack:
        corner: list[Dim] = [0] * len(shape)
        for axis in looped:
            symbol = Symbol(0)
            loop = stack.enter_context(frame.builder.loop(0, frame.size(shape[axis])))
            frame.symbols[symbol], corner[axis] = loop.index, dims.of(symbol)
        a, b, c = (_matrix(frame, place, corner, batch) for place in places)
        rows, columns, depth = map(frame.size, (*shape[-2:], step.depth))
        c = matmul.Matrix(c.data, columns if shape[-2] == 1 else c.row_stride, 1, c.batch_strides)
        counts = [frame.size(shape[axis]) for axis in batch]
        epilogue, context = _epilogue(frame, step, corner, batch)
        product = matmul.Gemm(
            step.result.dtype, rows, columns, depth, a, b, c, scratch, counts, epilogue, context
        )
        product = replace(product, alone=alone, triangle=int(step.is_triangle))
        return matmul.call_matmul(frame.builder, product)


def _matrix(frame: Environment, place: Place, corner: list[Dim], batch: list[int]) -> matmul.Matrix:
    start = frame.dim(dims.fill(place.offset, "i", tuple(corner)))
    data = element_pointer(frame.builder, frame.pointer(place.slot), start, place.slot.dtype)
    axes = (len(corner) - 2, len(corner) - 1, *batch)
    row, column, *others = (frame.size(stride(place.offset, axis) or 0) for axis in axes)
    return matmul.Matrix(data, row, column, others)


def _epilogue(
    frame: Environment, step: Product, corner: list[Dim], batch: list[int]
) -> tuple[Value, Value]:
    """The function that finishes a block of the product, and its context."""
    if not step.epilogue:
        return NULL, NULL
    block = [Symbol(0) for _ in range(5)]
    number, row, row_stop, column, column_stop = map(dims.of, block)
    axes = [*corner[:-2], row + dims.axis(0), column + dims.axis(1)]
    counts = tuple(step.shape[axis] for axis in batch)
    for axis, entry in zip(batch, unravel(number, counts), strict=True):
        axes[axis] = entry
    nest = step.epilogue.rewritten(Rewriter(axes), (row_stop - row, column_stop - column))
    slots = list(dict.fromkeys(place.slot for place in nest.places))
    captures = Captures(slots, [symbol for symbol in nest.inputs if symbol not in block])

    inner, bounds = captures.define(frame, "finish", len(block))
    inner.symbols.update(zip(block, bounds, strict=True))
    emit_nest(inner, nest)

    builder = define_task(frame, "epilogue", [POINTER, *[I64] * len(block)])
    context, *bounds = builder.arguments
    arguments = unpack_context(builder, context, captures.types)
    builder.call(inner.builder.finish(), [*arguments, *bounds])
    function = frame.builder.offset(builder.finish(), 0)
    return function, pack_context(frame.builder, captures.values(frame))
