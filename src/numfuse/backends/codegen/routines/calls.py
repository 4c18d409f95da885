"""Emits the steps that do a `Routine`, and shares their items among threads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

from numfuse.backends.codegen import tiling
from numfuse.backends.codegen.closures import define_task, pack_context, unpack_context
from numfuse.backends.codegen.llvm.builder import I64, NULL, POINTER, Builder, Value, define
from numfuse.backends.codegen.llvm.evaluator import Environment
from numfuse.backends.codegen.routines import EMITTERS, interleaving, small
from numfuse.backends.codegen.routines.function import BufferView, Function, Imports
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.storage import Arrays, Storage
from numfuse.ir.dims import Dim
from numfuse.loops.ir.program import RoutineCall
from numfuse.loops.passes.tiling.interleaving import Interleave
from numfuse.ops.routines import Routine

_MOST_RUNS = 64
_MOST_REFEREE_BYTES = 1 << 16  # For one array, on the stack.


def _run_time_sizes(step: RoutineCall) -> list[Dim]:
    sizes = (size for shape in step.item_shapes for size in shape if not isinstance(size, int))
    return list(dict.fromkeys(sizes))


def _arguments(frame: Environment, step: RoutineCall) -> list[Value]:
    pointers = list(map(frame.pointer, step.slots))
    for at, offset in enumerate(step.offsets):
        size = step.slots[at].dtype.itemsize
        pointers[at] = frame.builder.offset(pointers[at], frame.size(offset * size))
    return [*pointers, *map(frame.dim, _run_time_sizes(step))]


def _buffers(builder: Builder, step: RoutineCall, arguments: Sequence[Value]) -> list[BufferView]:
    sizes = dict(zip(_run_time_sizes(step), arguments[len(step.slots) :], strict=True))
    return [
        BufferView(builder, data, tuple(sizes.get(size, size) for size in shape), slot.dtype)
        for data, slot, shape in zip(arguments, step.slots, step.item_shapes, strict=False)
    ]


class RoutineCalls:
    emitters: Mapping[type[Routine], Callable[..., None]] = EMITTERS
    function: type[Function] = Function

    def __init__(self, frame: Environment, storage: Storage, imports: Imports) -> None:
        self._frame = frame
        self._storage = storage
        self._imports = imports
        self._functions: dict[Hashable, Function] = {}

    def call(self, step: RoutineCall) -> Value:
        """Returns the status, which is nonzero if memory ran out."""
        frame, builder = self._frame, self._frame.builder
        function = self._function_for(step, builder.open_loops > 0)
        count = frame.dim(step.count)
        arguments = _arguments(frame, step)
        is_alone = function.grain is None or step.count == 1 or tiling.is_small(step.work)
        threads = 1 if is_alone else self._storage.threads
        scratch, spacing = NULL, 0
        if function.scratch:
            (scratch, *_), spacing = self._storage.scratch(frame, function.scratch, threads)
        if function.grain is None or is_alone:
            return builder.call(function.builder.function, [count, scratch, *arguments])
        status = builder.words([0])
        runs = builder.minimum(count // function.grain, frame.dim(step.work) // tiling.TASK_WORK)
        runs = builder.maximum(builder.minimum(runs, _MOST_RUNS), 1)
        context = pack_context(
            builder, [status, runs, builder.index(spacing), count, scratch, *arguments]
        )
        task = self._define_task(step, function, function.grain)
        with builder.if_else(runs > 1) as (several, one):
            with several:
                pool.call_parallel(builder, task, context, runs)
            with one:
                builder.call(task, [context, I64(0), I64(0)])
        return builder.read(I64, status)

    def scratch_of(self, step: RoutineCall) -> Arrays:
        """What one thread needs."""
        return self._function_for(step).scratch

    def call_alone(self, frame: Environment, step: RoutineCall, scratch: Value) -> Value:
        """As `call`, in any function and on its own thread."""
        routine = self._function_for(step).builder.function
        return frame.builder.call(
            routine, [frame.dim(step.count), scratch, *_arguments(frame, step)]
        )

    def _function_for(self, step: RoutineCall, is_in_loop: bool = True) -> Function:
        """Sizes that are arguments need not agree, unless the caller's scratch depends on them."""
        names = {size: f"size{at}" for at, size in enumerate(_run_time_sizes(step))}
        shapes = tuple(tuple(names.get(size, size) for size in shape) for shape in step.item_shapes)
        is_small = small.is_small(step) and small.repays_code(step, is_in_loop)
        dtypes = tuple(slot.dtype for slot in step.slots)
        general = (
            step.op.map_dims(lambda _: -1),
            shapes,
            dtypes,
            step.is_interleaved and step.count,
            is_small,
        )
        exact = (general, step.item_shapes)
        if not (function := self._functions.get(general) or self._functions.get(exact)):
            function = self._define(step, is_small)
            self._functions[exact if function.scratch else general] = function
        return function

    def _define(self, step: RoutineCall, is_small: bool) -> Function:
        function, buffers = self._start(step)
        if isinstance(step.op, Interleave):
            interleaving.interleave(function, step.op, *buffers)
        elif is_small:
            small.emit(function, step, buffers, lambda: self._referee(step))
        else:
            self.emitters[type(step.op)](function, step.op, *buffers)
        function.leave()
        return function

    def _referee(self, step: RoutineCall) -> Value:
        """The library's way with small items. All its memory is on the stack, so it cannot fail."""
        function, buffers = self._start(step)
        function.avoids_heap, function.most_stack_bytes = True, _MOST_REFEREE_BYTES
        self.emitters[type(step.op)](function, step.op, *buffers)
        function.leave()
        assert not function.scratch
        return function.builder.function

    def _start(self, step: RoutineCall) -> tuple[Function, list[BufferView]]:
        module = self._frame.builder.module
        name = f"{type(step.op).__name__.lower()}{len(module.globals)}"
        parameters = [I64, *[POINTER] * (1 + len(step.slots)), *[I64] * len(_run_time_sizes(step))]
        builder = define(module, name, I64, parameters, internal=True, attributes=["noinline"])
        for argument in builder.function.args[2 : 2 + len(step.slots)]:
            argument.add_attribute("noalias")  # Only slots that nothing writes can overlap.
        sizes = dict(
            zip(builder.arguments[2 + len(step.slots) :], _run_time_sizes(step), strict=True)
        )
        function = self.function(builder, self._frame.options.target, self._imports, sizes)
        return function, _buffers(builder, step, builder.arguments[2:])

    def _define_task(self, step: RoutineCall, function: Function, grain: int) -> Value:
        """Runs start at multiples of the grain, and so depend on shapes alone."""
        routine = function.builder.function
        builder = define_task(self._frame, "run", [POINTER, I64, I64])
        context, run, thread = builder.arguments
        fields = [POINTER, I64, I64, *routine.ftype.args]
        status, runs, spacing, count, scratch, *arguments = unpack_context(builder, context, fields)
        start, stop = (count // grain * at // runs * grain for at in (run, run + 1))
        stop = builder.choose((run + 1).equals(runs), count, stop)
        pointers = [buffer.item(start).data for buffer in _buffers(builder, step, arguments)]
        own = builder.offset(scratch, thread * spacing)
        outcome = builder.call(routine, [stop - start, own, *pointers, *arguments[len(pointers) :]])
        with builder.if_then(builder.index(outcome).differs(0), likely=False):
            builder.atomic_rmw("or", status, I64(1), "monotonic")
        return builder.finish()
