"""Emits a program as one native function, which knows nothing of Python.

    int64 numfuse_main(void **arrays, void *host)

`arrays` holds the data of the arguments, then of the results, then the workspace. The status is 0,
`FAILED` or `OUT_OF_MEMORY`. The function needs two others, which return nonzero to stop it:

    int64 numfuse_callback(void *host, int64 site, int64 *words)
    int64 numfuse_poll(void *host)

A callback's words are the values of `Site.symbols`, then two for each operand: a scalar itself,
or an array's address. The callback replaces the first words with the address of each result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from numfuse.backends.cpu import pool
from numfuse.backends.cpu.closures import scalar_type
from numfuse.backends.cpu.kernels import Kernels
from numfuse.backends.cpu.library_calls import LibraryCalls
from numfuse.backends.cpu.nests import emit_nest
from numfuse.backends.cpu.storage import FAILED, Storage
from numfuse.backends.llvm.builder import I64, POINTER, Value, declare, define
from numfuse.backends.llvm.evaluator import Evaluator, Frame, Options
from numfuse.backends.llvm.vectors import ONE_LANE, Access
from numfuse.ir import dims, graph
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Graph, values_in
from numfuse.ir.types import Array
from numfuse.loops.expressions import Expression, Slot
from numfuse.loops.memory import Memory, alias_classes
from numfuse.loops.program import (
    Allocate,
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Product,
    Program,
    Repeat,
    Reserve,
    RoutineCall,
    Step,
    Swap,
    is_scalar_code,
    walk,
)
from numfuse.passes.fusion import LONGEST_UNROLLED, at_most

MAIN, CALLBACK, POLL = "numfuse_main", "numfuse_callback", "numfuse_poll"
_WORK_BETWEEN_POLLS = 1 << 20
_STEP_WORK = 4
_MOST_UNROLLED_STEPS = 128


@dataclass(frozen=True)
class Site:
    """A place where the program calls back."""

    step: Callback | Allocate
    symbols: tuple[graph.Value, ...]  # Those in the shapes of its arrays.


@dataclass(frozen=True)
class Emitted:
    text: str
    sites: list[Site]
    constants: dict[str, Array]
    imports: dict[str, Callable[[], int]]
    workspace_bytes: int


def emit_program(source: Graph, program: Program, memory: Memory, options: Options) -> Emitted:
    return _Main(source, program, memory, options).emit()


def _site(step: Callback | Allocate) -> Site:
    if isinstance(step, Allocate):
        return Site(step, tuple(dict.fromkeys(values_in(step.shape))))
    node = step.node
    sizes = values_in(size for value in (*node.operands, *node.results) for size in value.shape)
    return Site(step, tuple(size for size in dict.fromkeys(sizes) if size.producer is not node))


def _word_count(step: Callback | Allocate) -> int:
    arrays = 2 * len(step.operands) + len(step.results) if isinstance(step, Callback) else 1
    return len(_site(step).symbols) + arrays


def _work(step: Step) -> Dim:
    """Roughly how long a step takes, without its blocks."""
    match step:
        case Kernel(nests):
            return sum(nest.work for nest in nests) + _STEP_WORK
        case Product(shape, depth):
            return dims.product(shape) * (depth + 1) + _STEP_WORK
        case RoutineCall():
            return step.work + _STEP_WORK
    return _STEP_WORK


def _is_worth_unrolling(loop: Repeat, count: int) -> bool:
    steps = list(walk(loop.body))
    is_short = count <= LONGEST_UNROLLED and count * len(steps) <= _MOST_UNROLLED_STEPS
    return (
        is_short
        and loop.runs_through
        and all(is_scalar_code(step) or isinstance(step, Branch) for step in steps)
    )


class _Main:
    def __init__(self, source: Graph, program: Program, memory: Memory, options: Options) -> None:
        self.source = source
        self.program = program
        self.module = ir.Module(source.name)
        builder = self.builder = define(self.module, MAIN, I64, [POINTER, POINTER])
        arrays, self.host = builder.arguments
        workspace = len(source.parameters) + len(source.results)
        self.storage = Storage(
            builder, memory, arrays, workspace, builder.append_basic_block("end")
        )
        tags = self._alias_tags(alias_classes(program, memory))
        self.frame = Frame(builder, options, {}, self.storage.pointer, tags)
        self.kernels = Kernels(self.frame, self.storage)
        self.library = LibraryCalls(self.frame, self.storage)
        self.sites: list[Site] = []
        calls = [step for step in walk(program.body) if isinstance(step, Callback | Allocate)]
        self.words = builder.stack(I64, max([2, *map(_word_count, calls)]), align=16)
        self.budget = builder.variable(_WORK_BETWEEN_POLLS)
        self.loop_work: list[int] = []  # For each open loop, the static work of an iteration.
        self.homes = {slot.home: slot for slot in memory.blocks if slot.home is not None}

    def _alias_tags(self, classes: dict[Slot, int]) -> dict[Slot, Value]:
        describe = self.module.add_metadata
        root = describe(["slots"])
        kinds = {number: describe([f"class{number}", root, I64(0)]) for number in classes.values()}
        return {slot: describe([kinds[at], kinds[at], I64(0)]) for slot, at in classes.items()}

    def emit(self) -> Emitted:
        builder, storage = self.builder, self.storage
        self._lend_arguments()
        body = builder.append_basic_block("program")
        builder.branch(body)
        builder.position_at_end(body)
        self._block(self.program.body)
        storage.deliver(self.frame, self.program.deliveries)
        builder.branch(storage.finish)
        builder.position_at_end(storage.finish)
        storage.release()
        builder.ret(storage.status.get())
        imports = dict(self.library.imports)
        if pool.SYMBOL in self.module.globals:
            imports[pool.SYMBOL] = pool.address
        text = str(self.module)
        return Emitted(text, self.sites, storage.constants, imports, storage.workspace_bytes)

    def _lend_arguments(self) -> None:
        parameters = self.source.parameters
        for home, slot in self.homes.items():
            for size in values_in(parameters[home].shape):
                address = self.storage.home(parameters.index(size))
                self.frame.symbols[size] = self.builder.read(I64, address)
            self.storage.lend(self.frame, slot, parameters[home].shape)

    def _values(self, expressions: Sequence[Expression]) -> list[Value]:
        return list(map(Evaluator(self.frame).value, expressions))

    def _block(self, block: Block) -> list[Value]:
        for step in block.steps:
            self._step(step)
            self._charge(_work(step))
        return self._values(block.scalars)

    def _charge(self, work: Dim) -> None:
        """Count work towards the next poll."""
        if self.loop_work and isinstance(work, int):
            self.loop_work[-1] = min(self.loop_work[-1] + work, _WORK_BETWEEN_POLLS)
        elif self.loop_work:
            self.budget.set(self.budget.get() - self.frame.dim(work))

    def _step(self, step: Step) -> None:
        match step:
            case Assign(value, expression):
                (self.frame.symbols[value],) = self._values([expression])
            case Kernel((nest,)) if not nest.sizes:
                emit_nest(self.frame, nest)
            case Kernel():
                self.kernels.call(step)
            case Product():
                self.library.product(step)
            case RoutineCall():
                self.library.routine(step)
            case Reserve():
                self.storage.reserve(self.frame, step)
            case Swap(first, second):
                self.storage.swap(first, second)
            case Callback(unless=Expression() as holds):
                with self.builder.if_then(self.builder.not_(*self._values([holds])), likely=False):
                    self._call_back(step)
                    self.storage.fail(FAILED)
            case Callback() | Allocate():
                self.storage.fail_unless(self._call_back(step).equals(0), FAILED)
                results = step.results if isinstance(step, Callback) else [step.slot]
                for position, slot in enumerate(results):
                    self.storage.point(slot, self.builder.read(POINTER, self.words, position))
            case Branch():
                self._branch(step)
            case Repeat(count=int(count)) if _is_worth_unrolling(step, count):
                self._unroll(step, count)
            case Repeat():
                self._repeat(step)

    def _call_back(self, step: Callback | Allocate) -> Value:
        builder, site = self.builder, _site(step)
        self.sites.append(site)
        for position, symbol in enumerate(site.symbols):
            builder.write(self.frame.symbols[symbol], self.words, position)
        for position, operand in enumerate(step.operands if isinstance(step, Callback) else ()):
            word = builder.offset(self.words, len(site.symbols) + 2 * position, I64)
            if isinstance(operand, Slot):
                builder.store(self.storage.pointer(operand), word)
            else:
                value = Evaluator(self.frame).value(operand)
                Access(builder, operand.dtype, ONE_LANE).store(value, word, 1)
        return builder.call_named(CALLBACK, I64, self.host, len(self.sites) - 1, self.words)

    def _branch(self, step: Branch) -> None:
        builder = self.builder
        outcomes = []
        with builder.if_else(*self._values([step.condition])) as sides:
            for side, block in zip(sides, step.sides, strict=True):
                with side:
                    outcomes.append((self._block(block), builder.block))
        for position, result in enumerate(step.results):
            merged = self.frame.symbols[result] = builder.phi(scalar_type(result))
            for values, source in outcomes:
                merged.add_incoming(values[position], source)

    def _unroll(self, step: Repeat, count: int) -> None:
        state = self._values(step.initial)[1:]
        for index in range(count):
            self.frame.symbols.update(zip(step.carried, state, strict=True))
            self.frame.symbols[step.index] = self.builder.index(index)
            state = self._block(step.body)[1:]
        self.frame.symbols.update(zip(step.results, state, strict=True))

    def _repeat(self, step: Repeat) -> None:
        builder, symbols = self.builder, self.frame.symbols
        count = self.frame.dim(step.count)
        self.loop_work.append(_STEP_WORK)
        with builder.while_loop([0, *self._values(step.initial)]) as loop:
            index, proceed, *carried = loop.values
            loop.require(builder.and_(proceed, index < count))
            symbols.update(zip((step.index, *step.carried), (index, *carried), strict=True))
            following = self._block(step.body)
            work = self.loop_work.pop()
            is_short = at_most(step.count * work, _WORK_BETWEEN_POLLS) and all(
                isinstance(_work(inner), int) and not isinstance(inner, Repeat)
                for inner in walk(step.body)
            )
            if not is_short:
                self._poll(work)
            loop.carry(builder.add(index, I64(1), flags=["nuw", "nsw"]), *following)
        if is_short and self.loop_work:
            self.budget.set(self.budget.get() - index * work)
        symbols.update(zip(step.results, carried, strict=True))

    def _poll(self, work: int) -> None:
        """Let the host stop the program, whenever enough work has been done since it last could."""
        builder = self.builder
        self.budget.set(self.budget.get() - work)
        with builder.if_then(self.budget.get() < 0, likely=False):
            poll = declare(self.module, POLL, I64, [POINTER])
            # It touches none of the program's memory, so values may stay in registers.
            for attribute in ("inaccessiblememonly", "cold", "nounwind"):
                poll.attributes.add(attribute)
            self.budget.set(_WORK_BETWEEN_POLLS)
            self.storage.fail_unless(
                builder.index(builder.call(poll, [self.host])).equals(0), FAILED
            )
