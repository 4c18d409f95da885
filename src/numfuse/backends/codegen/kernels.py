"""Emits each distinct kernel once, and launches it inline or on the thread pool.

A kernel is outlined as `kernel(*slots, *scalars, first, stop)`, which runs a range of its tiles.
Kernels that print alike share that function, so a network's equal layers are compiled once.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from numfuse.backends.codegen import tiling
from numfuse.backends.codegen.closures import Captures, define_task, pack_context, unpack_context
from numfuse.backends.codegen.llvm.builder import I64, POINTER, Value
from numfuse.backends.codegen.llvm.evaluator import Environment
from numfuse.backends.codegen.llvm.lookups import table_size
from numfuse.backends.codegen.nests import emit_nest
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.storage import Storage
from numfuse.backends.codegen.tiling import Sweep, Tiling, is_small
from numfuse.ir import dims
from numfuse.loops.ir.printer import Printer
from numfuse.loops.ir.program import Block, Kernel, Step, places_of, walk

_log = logging.getLogger(__name__)
_INLINE_WORK = 256  # Beyond this a call costs little, and each inlined copy is compiled anew.
_MOST_TASKS = 1 << 12


def identify(step: Step) -> tuple[Hashable, Captures]:
    """A key that steps share if they do the same to their slots and scalars, and those in order."""
    printer = Printer()
    text = tuple(printer.step(step))
    scratch = step.scratch if isinstance(step, Kernel) else ()
    slots = [slot for slot in printer.slots if slot not in scratch]
    dtypes = tuple(getattr(item, "dtype", None) for item in (*printer.slots, *printer.symbols))
    # The code for a lookup in a small table depends on its size, which the text does not show.
    places = (place for inner in walk(Block([step])) for place in places_of(inner))
    tables = tuple(table_size(place) for place in places if place.indirections)
    return (text, dtypes, tables), Captures(slots, list(printer.symbols))


def emit_sweep(frame: Environment, sweep: Sweep, first: Value | int, stop: Value) -> None:
    """Run a range of its tiles."""
    tiles = list(sweep.tiles.items())
    with contextlib.ExitStack() as stack:
        if tiles:
            number = stack.enter_context(frame.builder.loop(first, stop)).index
            for tile, count in reversed(tiles[1:]):
                size = frame.size(count)
                frame.symbols[tile], number = number % size, number // size
            frame.symbols[tiles[0][0]] = number
        for position, nest in enumerate(sweep.nests):
            emit_nest(frame, nest, position in sweep.minor)


class _Function:
    """A sweep, as a function that runs a range of its tiles."""

    def __init__(self, caller: Environment, sweep: Sweep, captures: Captures) -> None:
        self.sweep = sweep
        used = {place.slot for nest in sweep.nests for place in nest.places}
        slots = [*sweep.scratch, *(slot for slot in captures.slots if slot in used)]
        self.captures = Captures(slots, captures.symbols)
        self.may_thread = bool(sweep.tiles) and not is_small(sweep.work)
        is_once = not caller.builder.open_loops
        work = None if sweep.minor else sweep.work
        is_large = work > _INLINE_WORK if isinstance(work, int) else is_once
        self.function = self._define(caller, ["noinline"] if is_large or self.may_thread else [])
        self.task = self._define_task(caller) if self.may_thread else None

    def _define(self, caller: Environment, attributes: Sequence[str]) -> Value:
        frame, (first, stop) = self.captures.define(caller, "kernel", 2, attributes)
        emit_sweep(frame, self.sweep, first, stop)
        return frame.builder.finish()

    def _define_task(self, caller: Environment) -> Value:
        builder = define_task(caller, "task", [POINTER, I64, I64])
        context, index, thread = builder.arguments
        fields = unpack_context(builder, context, [*self.captures.types, I64, I64, I64])
        *arguments, thread_bytes, tiles, run = fields
        for position in range(len(self.sweep.scratch)):
            arguments[position] = builder.offset(arguments[position], thread * thread_bytes)
        first = index * run
        builder.call(self.function, [*arguments, first, builder.minimum(first + run, tiles)])
        return builder.finish()

    def launch(self, frame: Environment, thread_bytes: Value | int) -> None:
        builder, work = frame.builder, self.sweep.work
        arguments = self.captures.values(frame)
        tiles = frame.dim(dims.product(self.sweep.tiles.values()))
        if not self.task:
            builder.call(self.function, [*arguments, I64(0), tiles])
            return

        def in_parallel() -> None:
            tasks = builder.minimum(frame.dim(work) // tiling.TASK_WORK, _MOST_TASKS)
            run = builder.maximum(tiles // builder.maximum(tasks, 1), 1)
            fields = [*arguments, builder.index(thread_bytes), tiles, run]
            context = pack_context(builder, fields)
            pool.call_parallel(builder, self.task, context, builder.ceil_divide(tiles, run))

        if isinstance(work, int):
            in_parallel()
            return
        with builder.if_else(frame.dim(work) < tiling.PARALLEL_WORK) as (small, large):
            with small:
                builder.call(self.function, [*arguments, I64(0), tiles])
            with large:
                in_parallel()


@dataclass(frozen=True)
class _Compiled:
    plan: Tiling
    captures: Captures  # Of the first kernel with this key, whose names the plan uses.
    functions: list[_Function]
    small: _Function | None


class Kernels:
    def __init__(self, frame: Environment, storage: Storage) -> None:
        self.frame = frame
        self.storage = storage
        self._compiled: dict[Hashable, _Compiled] = {}

    def call(self, kernel: Kernel, is_minor: bool = False) -> None:
        text, captures = identify(kernel)
        key = text, is_minor
        if key not in self._compiled:
            self._compiled[key] = self._compile(kernel, captures, is_minor)
        compiled, builder = self._compiled[key], self.frame.builder
        values = captures.values(self.frame)
        frame = compiled.captures.frame(builder, self.frame.options, values)
        if not compiled.small:
            self._launch(compiled, frame, captures)
            return
        is_small = frame.dim(compiled.small.sweep.work) < tiling.PARALLEL_WORK
        with builder.if_else(is_small, likely=True) as (small, large):
            with small:
                compiled.small.launch(frame, 0)
            with large:
                self._launch(compiled, frame, captures)

    def _compile(self, kernel: Kernel, captures: Captures, is_minor: bool) -> _Compiled:
        plan = tiling.plan(kernel, self.frame.options.target, is_minor)
        counts = [list(sweep.tiles.values()) for sweep in plan.sweeps]
        _log.debug("the kernel over %s has %s tiles", kernel.nests[0].sizes, counts)
        extended = Captures([*captures.slots, *plan.partials], captures.symbols)
        functions = [_Function(self.frame, sweep, extended) for sweep in plan.sweeps]
        small = _Function(self.frame, plan.small, captures) if plan.small else None
        return _Compiled(plan, captures, functions, small)

    def _launch(self, compiled: _Compiled, frame: Environment, own: Captures) -> None:
        first = compiled.functions[0]
        # A plan has scratch for each thread or shared partial results, but never both.
        shapes = {**first.sweep.scratch, **compiled.plan.partials}
        threads = self.storage.threads if first.sweep.scratch and first.may_thread else 1
        # Storage may plan by the bounds of this call's own symbols.
        names = dict(zip(compiled.captures.symbols, map(dims.of, own.symbols), strict=True))
        arrays = [
            (tuple(dims.substitute(size, names.get) for size in shape), slot.dtype.itemsize)
            for slot, shape in shapes.items()
        ]
        pointers, thread_bytes = self.storage.scratch(self.frame, arrays, threads)
        captures = Captures([*shapes, *compiled.captures.slots], compiled.captures.symbols)
        values = [*pointers, *compiled.captures.values(frame)]
        frame = captures.frame(frame.builder, frame.options, values)
        for function in compiled.functions:
            function.launch(frame, thread_bytes)
