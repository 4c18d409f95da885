"""Emits a program as one native function, which knows nothing of Python.

    int64 numfuse_main(void **arrays, void *host)

`arrays` holds the data of the arguments, then of the results, then the workspace. The status is 0,
`FAILED` or `OUT_OF_MEMORY`. The function needs two others, which return nonzero to stop it:

    int64 numfuse_callback(void *host, int64 site, int64 *words)
    int64 numfuse_poll(void *host)

A callback's words are the values of `CallbackSite.symbols`, then two for each operand: a scalar
itself, or an array's address. Those that ask for a result's array are its shape, and then null or a
block that is offered as its memory. The host takes that unless it fails.
The callback replaces the first words with each result's address.
A function that has been stopped at an exit then hands over its frame state, in words of that form:

    void numfuse_unwind(void *host, int64 site, int64 *words)

An operand that many exits share lies further on in those words: see `frame_table.py`. The
address of an array that has never been written may be null.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from llvmlite import ir

from numfuse.backends.codegen.flow import CallbackSite, Flow, call_poll, minor_kernels, site_of
from numfuse.backends.codegen.frame_table import FrameTable
from numfuse.backends.codegen.kernels import Kernels
from numfuse.backends.codegen.library_calls import LibraryCalls
from numfuse.backends.codegen.llvm.builder import I8, I64, POINTER, VOID, Builder, Value, define
from numfuse.backends.codegen.llvm.evaluator import CodeOptions, Environment
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.repacking import repack
from numfuse.backends.codegen.routines.calls import RoutineCalls
from numfuse.backends.codegen.routines.small import is_small
from numfuse.backends.codegen.runtime import pool, recycling
from numfuse.backends.codegen.shared_loops import share_loops
from numfuse.backends.codegen.storage import FAILED, Storage, copy_bytes
from numfuse.backends.codegen.tile_planning import plan_tiles
from numfuse.backends.codegen.tile_steps import FINISHED, TileEmitter
from numfuse.ir.graph import Graph, Node, values_in
from numfuse.ir.types import Array
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import (
    Allocate,
    Block,
    Callback,
    Delivery,
    Kernel,
    Memory,
    Product,
    Program,
    Repeat,
    Reserve,
    RoutineCall,
    Step,
    Swap,
    Tiles,
    Unwind,
    exit_of,
    slots_of,
    walk,
    walk_with_cold,
)
from numfuse.loops.passes.demand import Demand, plan_demand
from numfuse.loops.passes.lanes.pipeline import lane_passes
from numfuse.loops.passes.lanes.short_rows import transpose_short_rows
from numfuse.loops.passes.memory import alias_classes
from numfuse.loops.passes.searches import search_in_rounds
from numfuse.loops.passes.sequential.promotion import promote_accumulators
from numfuse.loops.passes.sequential.substitution import add_newest_terms_last
from numfuse.loops.passes.tiling.compaction import compact_loops
from numfuse.loops.passes.tiling.interleaving import interleave_stacks
from numfuse.loops.passes.tiling.operands import fuse_operands
from numfuse.loops.passes.tiling.producer_consumer import tile_products
from numfuse.loops.passes.tiling.scatters import strip_scatters
from numfuse.loops.passes.tiling.shared_rows import share_rows
from numfuse.loops.passes.tiling.sorted_rows import tile_sorts
from numfuse.loops.passes.tiling.time_tiling import tile_passes
from numfuse.loops.pipeline import lower
from numfuse.ops.effects.draws import Draw
from numfuse.passes.runner import Pass, unchanged

MAIN, CALLBACK, UNWIND = "numfuse_main", "numfuse_callback", "numfuse_unwind"


@dataclass(frozen=True)
class Emitted:
    text: str
    sites: list[CallbackSite]
    constants: dict[str, Array]
    imports: dict[str, Callable[[], int]]
    workspace_bytes: int


def lower_for(
    graph: Graph, target: Target, threads: int, fast_math: bool = False, shares_loops: bool = True
) -> Program:
    """The loop pipeline, with the passes that depend on a processor."""
    passes: list[Pass[Program]] = [
        ("interleave", partial(interleave_stacks, lanes=target.lanes(8), is_small=is_small)),
        ("fuse_operands", fuse_operands),
        ("repack", partial(repack, target=target)),
        ("tile_products", partial(tile_products, threads=threads)),
        ("tile_sorts", tile_sorts),
        ("strip_scatters", partial(strip_scatters, fast_math=fast_math)),
        ("share_loops", partial(share_loops, target=target) if shares_loops else unchanged),
        ("share_rows", share_rows),
        ("compact_loops", partial(compact_loops, vector_bytes=target.vector_bytes)),
        ("tile_passes", partial(tile_passes, threads=threads)),
        ("search_in_rounds", search_in_rounds),
        ("add_newest_terms_last", add_newest_terms_last),
        ("promote_accumulators", promote_accumulators),
        ("transpose_short_rows", transpose_short_rows),
        ("plan_tiles", partial(plan_tiles, target=target)),
    ]
    return lower(graph, passes, lane_passes(target.vector_bytes, fast_math))


def _word_count(step: Callback | Allocate | Unwind) -> int:
    if isinstance(step, Allocate):
        return len(step.shape) + 1
    results = len(step.results) if isinstance(step, Callback) else 1
    return len(site_of(step).symbols) + 2 * len(step.operands) + results


class Main(Flow):
    routine_calls: type[RoutineCalls] = RoutineCalls

    def __init__(self, source: Graph, program: Program, options: CodeOptions) -> None:
        self.source = source
        self.program = program
        self.module = ir.Module(source.name)
        builder = define(self.module, MAIN, I64, [POINTER, POINTER])
        arrays, self.host = builder.arguments
        workspace = len(source.parameters) + len(source.results)
        self.demand = self._plan_demand()
        self.storage = self._storage(builder, self.demand.memory, arrays, workspace)
        tags = self._alias_tags(alias_classes(program, self.demand.memory))
        super().__init__(Environment(builder, options, {}, self.storage.pointer, tags), [])
        self.kernels = Kernels(self.frame, self.storage)
        self.library = LibraryCalls(self.frame, self.storage, self.routine_calls)
        steps = list(walk_with_cold(program.body))
        calls = [step for step in steps if isinstance(step, Callback | Allocate)]
        calls += map(self._allocation, self.demand.handovers)
        exits = list(filter(None, map(exit_of, steps)))
        self.words = builder.stack(I64, max([2, *map(_word_count, calls)]), align=16)
        self.table: FrameTable = FrameTable(self.frame, exits, max([2, *map(_word_count, exits)]))
        self.saved_words = self.table.words
        self.minor = minor_kernels(program.body)
        self.homes = {slot.home: slot for slot in program.memory.blocks if slot.home is not None}

    def _plan_demand(self) -> Demand:
        return plan_demand(self.program)

    def _storage(self, builder: Builder, memory: Memory, arrays: Value, workspace: int) -> Storage:
        return Storage(builder, memory, arrays, workspace, pool.thread_count())

    def _alias_tags(self, classes: dict[Slot, int]) -> dict[Slot, Value]:
        describe = self.module.add_metadata
        root = describe(["slots"])
        kinds = {number: describe([f"class{number}", root, I64(0)]) for number in classes.values()}
        return {slot: describe([kinds[at], kinds[at], I64(0)]) for slot, at in classes.items()}

    def _emit_body(self) -> None:
        builder, storage = self.builder, self.storage
        self.table.start(storage)
        self._lend_arguments()
        body = builder.append_basic_block("program")
        builder.branch(body)
        builder.position_at_end(body)
        storage.start()
        self._block(self.program.body)
        self._deliver()
        builder.branch(storage.finish)
        builder.position_at_end(storage.finish)
        storage.release()
        builder.ret(storage.status.get())

    def _deliver(self) -> None:
        builder, storage, first = self.builder, self.storage, self.program.argument_count
        storage.provide(item.slot for item in self.demand.deliveries)
        for item in self.demand.handovers:
            if (flag := self.source.optional.get(item.home - first)) is None:
                self._hand_over(item)
                continue
            is_read = builder.read(I8, storage.home(first + flag))
            with builder.if_then(builder.icmp_unsigned("!=", is_read, I8(0))):
                self._hand_over(item)
        storage.deliver(self.frame, self.demand.deliveries)

    def _hand_over(self, item: Delivery) -> None:
        builder, storage = self.builder, self.storage
        storage.provide([item.slot])
        size = storage.byte_count(self.frame, item.shape, item.slot.dtype.itemsize)
        source = storage.pointer(item.slot)
        home = self._allocate(self._allocation(item), storage.offer(item.slot, size))
        with builder.if_then(builder.icmp_unsigned("!=", source, home)):
            copy_bytes(builder, home, source, size)

    def _allocation(self, item: Delivery) -> Allocate:
        return Allocate(item.slot, item.shape, item.home - self.program.argument_count)

    def _allocate(self, step: Allocate, offered: Value) -> Value:
        """The address of a result's new array. A host that fails has not taken the block."""
        builder = self.builder
        builder.write(offered, self.words, len(step.shape))
        with builder.if_then(self._call_back(step).differs(0), likely=False):
            builder.call_named(recycling.GIVE, VOID, offered)
            self.storage.fail(FAILED)
        return builder.read(POINTER, self.words)

    def emit(self) -> Emitted:
        self._emit_body()
        storage, imports = self.storage, dict(self.library.imports)
        if pool.SYMBOL in self.module.globals:
            imports[pool.SYMBOL] = pool.address
        for symbol in recycling.SYMBOLS:
            if symbol in self.module.globals:
                imports[symbol] = partial(recycling.address, symbol)
        text = str(self.module)
        return Emitted(text, self.sites, storage.constants, imports, storage.workspace_bytes)

    def _lend_arguments(self) -> None:
        parameters = self.source.parameters
        for home, slot in self.homes.items():
            for size in values_in(parameters[home].shape):
                address = self.storage.home(parameters.index(size))
                self._define([size], [self.builder.read(I64, address)])
            self.storage.lend(self.frame, slot, parameters[home].shape)

    def _block(self, block: Block) -> list[Value]:
        for step in block.steps:
            if needs := self.demand.needs.get(id(step)):
                with self._if_entered(step) if isinstance(step, Repeat) else nullcontext():
                    self.storage.provide(needs)
            super()._block(Block([step]))
            for number in () if self.is_cold else self.demand.last_uses.get(id(step), ()):
                self.storage.give_back(number)
        return self._values(block.scalars)

    @contextmanager
    def _if_entered(self, loop: Repeat) -> Iterator[None]:
        (proceed,), count = self._values(loop.initial[:1]), self.frame.dim(loop.count)
        with self.builder.if_then(self.builder.and_(proceed, self.builder.index(count) > 0)):
            yield

    def _kernel(self, kernel: Kernel) -> None:
        for zeros in self.demand.zeros.get(id(kernel), ()):
            size = self.storage.byte_count(self.frame, zeros.shape, zeros.slot.dtype.itemsize)
            with self.builder.if_then(self.builder.not_(self.storage.clear(zeros.slot, size))):
                self.kernels.call(zeros.fill)
        if not (rest := self.demand.remains.get(id(kernel), kernel)):
            return
        if not (sparse := self.demand.sparse.get(id(kernel))):
            self.kernels.call(rest, id(kernel) in self.minor)
            return
        size = self.storage.byte_count(self.frame, sparse.shape, sparse.slot.dtype.itemsize)
        with self.builder.if_else(self.storage.clear(sparse.slot, size)) as sides:
            for side, version in zip(sides, (sparse.kernel, rest), strict=True):
                with side:
                    self.kernels.call(version, id(kernel) in self.minor)

    def _step(self, step: Step) -> None:
        match step:
            case Kernel(nests) if nests[0].sizes:
                self._kernel(step)
            case Product():
                self.library.product(step)
            case RoutineCall():
                self.library.routine(step)
            case Reserve():
                self.storage.reserve(self.frame, step, id(step) in self.demand.put_off)
            case Swap(first, second):
                self.storage.swap(first, second)
            case Callback(Node(Draw() as op), operands, (slot,)):
                numbers = self._values(operands)  # type: ignore[arg-type]
                self.builder.store(self.library.samplers.draw(op, numbers), self.words)
                self.storage.point(slot, self.words)
            case Allocate(slot, shape):
                if id(step) not in self.demand.remains:  # Else it is handed over at the end.
                    size = self.storage.byte_count(self.frame, shape, slot.dtype.itemsize)
                    self.storage.point(slot, self._allocate(step, self.storage.offer_new(size)))
            case Callback(unless=None):
                self._leave_unless(self._call_back(step).equals(0), exit_of(step))
                for position, slot in enumerate(step.results):
                    self.storage.point(slot, self.builder.read(POINTER, self.words, position))
            case Tiles() if not self.is_cold:
                self._tiles(step)
            case _:
                super()._step(step)

    def _call_back(self, step: Callback | Allocate) -> Value:
        site = self._describe(step, self.words)
        return self.builder.call_named(CALLBACK, I64, self.host, site, self.words)

    def _fail(self, check: Callback) -> None:
        self._cold(check.fallback)
        self._report(self._describe(check, self.words))
        self._leave(check.exit)

    def _report(self, site: Value | int) -> None:
        """Set the status for the check whose words have been written."""
        self.builder.call_named(CALLBACK, I64, self.host, site, self.words)
        self.storage.status.set(FAILED)

    def _leave(self, exit: Unwind | None) -> None:
        if exit:
            self._cold(exit.block)
            self.storage.mark_blank(self.demand.needs.get(id(exit), ()))
            self._unwind(self._describe(exit, self.saved_words))
        self.builder.branch(self.storage.finish)

    def _unwind(self, site: Value | int) -> None:
        self.builder.call_named(UNWIND, VOID, self.host, site, self.saved_words)

    def _leave_unless(self, holds: Value, exit: Unwind | None) -> None:
        """Where this does not hold, the host has an exception to raise."""
        with self.builder.if_then(self.builder.not_(holds), likely=False):
            self.storage.status.set(FAILED)
            self._leave(exit)

    def _may_stop(self, exit: Unwind | None) -> None:
        self._leave_unless(call_poll(self.builder, self.host).equals(0), exit)

    def _side_by_side(self, step: SideBySide) -> None:
        used = (slot for inner in walk(step.body) for slot in slots_of(inner))
        self.storage.provide(dict.fromkeys(used))
        super()._side_by_side(step)

    def _tiles(self, loop: Tiles) -> None:
        builder = self.builder
        steps = list(walk_with_cold(loop.body))  # Other threads cannot take blocks.
        bare = (replace(at, exit=None) if isinstance(at, Callback | Repeat) else at for at in steps)
        used = dict.fromkeys(slot for step in bare for slot in slots_of(step))
        saved = dict.fromkeys(slot for step in steps for slot in slots_of(step) if slot not in used)
        with self._if_entered(loop):
            self.storage.provide(slot for slot in used if slot not in loop.private)
        self.storage.mark_blank(slot for slot in saved if slot not in loop.private)
        emitter = TileEmitter(self, self.storage, self.library, loop)
        if not emitter.may_end_early:
            self._charge(emitter.run_through())
            return
        shared = emitter.run_watched(self.host, (self.words, self.saved_words))
        with builder.if_then(shared.outcome >= 0, likely=False):
            self._report(shared.outcome)
            if any(map(exit_of, steps)):
                with builder.if_then(shared.exit >= 0):
                    self._unwind(shared.exit)
            self._leave(None)
        self._define([loop.index], [shared.done])
        self._leave_unless(shared.outcome.equals(FINISHED), loop.exit)
        self.budget.set(self.budget.get() - shared.work)
