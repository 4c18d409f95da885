"""Emits branches, loops, checks and scalar code, and counts work so that Ctrl-C is noticed.

Each iteration of a loop takes its estimated work from a budget, and the program polls the host when
that runs out. If all iterations cost the same, say 64 of a budget of 2**20, the loop's own counter
serves, and it polls at every 16,384th.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from numfuse.backends.codegen.closures import scalar_type
from numfuse.backends.codegen.frame_table import FrameTable, store_operand
from numfuse.backends.codegen.lanes import emit_side_by_side
from numfuse.backends.codegen.llvm.builder import I64, POINTER, Builder, Value, declare
from numfuse.backends.codegen.llvm.evaluator import Environment, Evaluator
from numfuse.backends.codegen.nests import emit_nest
from numfuse.ir import dims, graph
from numfuse.ir.dims import Dim
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import LONGEST_UNROLLED, at_most
from numfuse.ir.sizes import is_negligible
from numfuse.loops.ir.expressions import Expression
from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import (
    Allocate,
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Product,
    Repeat,
    RoutineCall,
    Step,
    Unwind,
    blocks_of,
    is_scalar_code,
    walk,
)
from numfuse.loops.passes.lanes.costs import plain_cost
from numfuse.ops.effects.draws import Draw

POLL = "numfuse_poll"
WORK_BETWEEN_POLLS = 1 << 20
_STEP_WORK = 4
_MOST_UNROLLED_STEPS = 128


@dataclass(frozen=True)
class CallbackSite:
    """A place where the program calls back."""

    step: Callback | Allocate | Unwind
    symbols: tuple[graph.Value, ...]  # Those in the shapes of its arrays.
    places: tuple[int, ...] = ()  # The word of each operand.


def site_of(step: Callback | Allocate | Unwind) -> CallbackSite:
    if isinstance(step, Allocate):
        return CallbackSite(step, ())
    node = step.node
    values = node.saved if isinstance(step, Unwind) else (*node.inputs, *node.results)
    sizes = values_in(size for value in values for size in value.shape)
    return CallbackSite(
        step, tuple(size for size in dict.fromkeys(sizes) if size.producer is not node)
    )


def step_work(step: Step) -> Dim:
    """Roughly how long a step takes, without its blocks."""
    match step:
        case Kernel(nests):
            return sum(nest.work for nest in nests) + _STEP_WORK
        case Product(shape, depth):
            return dims.product(shape) * (depth + 1) + _STEP_WORK
        case RoutineCall():
            return step.work + _STEP_WORK
    return _STEP_WORK


def minor_kernels(block: Block) -> set[int]:
    """The ids of the kernels of run-time size that do next to none of their block's work."""
    works = list(map(step_work, block.steps))
    heavy = {work for work in works if not isinstance(work, int)}
    found = set()
    for step, work in zip(block.steps, works, strict=True):
        if isinstance(step, Kernel) and is_negligible(work, heavy):
            found.add(id(step))
        found.update(*map(minor_kernels, blocks_of(step)))
    return found


def _is_worth_unrolling(loop: Repeat, count: int) -> bool:
    steps = list(walk(loop.body))
    is_short = count <= LONGEST_UNROLLED and count * len(steps) <= _MOST_UNROLLED_STEPS
    return (
        is_short
        and loop.runs_through
        and all(is_scalar_code(step) or isinstance(step, Branch) for step in steps)
    )


def _draws_an_array(loop: Repeat) -> bool:
    nodes = (step.node for step in walk(loop.body) if isinstance(step, Callback))
    return any(isinstance(node.op, Draw) and node.operands[-1] is loop.index for node in nodes)


def call_poll(builder: Builder, host: Value) -> Value:
    poll = declare(builder.module, POLL, I64, [POINTER])
    # It touches none of the program's memory, so values may stay in registers.
    for attribute in ("inaccessiblememonly", "cold", "nounwind"):
        poll.attributes.add(attribute)
    return builder.index(builder.call(poll, [host]))


class Flow(ABC):
    """The steps of one function."""

    def __init__(self, frame: Environment, sites: list[CallbackSite]) -> None:
        self.frame = frame
        self.builder = frame.builder
        self.sites = sites
        self.budget = self.builder.variable(WORK_BETWEEN_POLLS)
        self.is_cold = False
        self.table: FrameTable | None = None
        self.loop_work: list[int] = []  # For each open loop, the static work of an iteration.

    @abstractmethod
    def _fail(self, check: Callback) -> None:
        """Report a check that does not hold, and leave the function."""

    @abstractmethod
    def _may_stop(self, exit: Unwind | None) -> None:
        """Leave the function if the host wants that."""

    def _values(self, expressions: Sequence[Expression]) -> list[Value]:
        return list(map(Evaluator(self.frame).value, expressions))

    def _define(self, names: Iterable[graph.Value], values: Iterable[Value]) -> None:
        for name, value in zip(names, values, strict=True):
            self.frame.symbols[name] = value
            if self.table:
                self.table.define(name)

    def _block(self, block: Block) -> list[Value]:
        for step in block.steps:
            self._step(step)
            self._charge(step_work(step))
            if not self.frame.options.target.is_gpu:
                self.builder.cut_long_block()
        return self._values(block.scalars)

    def _cold(self, block: Block | None) -> None:
        """Emit steps that only a call which is ending runs."""
        if block and block.steps:
            outer = self.loop_work, self.is_cold
            self.loop_work, self.is_cold = [], True
            self._block(block)
            self.loop_work, self.is_cold = outer

    def _charge(self, work: Dim) -> None:
        """Count work towards the next poll."""
        if self.loop_work and isinstance(work, int):
            self.loop_work[-1] = min(self.loop_work[-1] + work, WORK_BETWEEN_POLLS)
        elif self.loop_work:
            self.budget.set(self.budget.get() - self.frame.dim(work))

    def _step(self, step: Step) -> None:
        match step:
            case Assign(value, expression, is_hidden=True):
                kind = scalar_type(value)
                identity = ir.InlineAsm(ir.FunctionType(kind, [kind]), "", "=r,0")
                hidden = self.builder.call(identity, self._values([expression]), attrs=["readnone"])
                self._define([value], [hidden])
            case Assign(value, expression):
                self._define([value], self._values([expression]))
            case Kernel((nest,)):
                emit_nest(self.frame, nest)
            case Callback(unless=Expression() as holds):
                with self.builder.if_then(self.builder.not_(*self._values([holds])), likely=False):
                    self._fail(step)
            case Branch():
                self._branch(step)
            case SideBySide():
                self._side_by_side(step)
            case Repeat(count=int(count)) if _is_worth_unrolling(step, count):
                self._unroll(step, count)
            case Repeat():
                self._repeat(step)

    def _describe(self, step: Callback | Allocate | Unwind, words: Value) -> int:
        """Write the words of a callback, and give the number of its site."""
        builder, site = self.builder, site_of(step)
        for position, symbol in enumerate(site.symbols):
            builder.write(self.frame.symbols[symbol], words, position)
        for position, size in enumerate(step.shape if isinstance(step, Allocate) else ()):
            builder.write(self.frame.dim(size), words, position)
        table, places = self.table if isinstance(step, Unwind) else None, []
        for position, operand in enumerate(() if isinstance(step, Allocate) else step.operands):
            if (place := table.place(operand) if table else None) is None:
                place = len(site.symbols) + 2 * position
                store_operand(self.frame, operand, builder.offset(words, place, I64))
            places.append(place)
        self.sites.append(replace(site, places=tuple(places)))
        return len(self.sites) - 1

    def _branch(self, step: Branch) -> None:
        builder = self.builder
        outcomes = []
        with builder.if_else(*self._values([step.condition])) as sides:
            for side, block in zip(sides, step.sides, strict=True):
                with side:
                    outcomes.append((self._block(block), builder.block))
        merged = [builder.phi(scalar_type(result)) for result in step.results]
        for values, source in outcomes:
            for phi, value in zip(merged, values, strict=True):
                phi.add_incoming(value, source)
        self._define(step.results, merged)

    def _side_by_side(self, step: SideBySide) -> None:
        def poll(work: int) -> None:
            self.budget.set(self.budget.get() - (work + _STEP_WORK))
            self._poll(step.exit)

        emit_side_by_side(self.frame, step, poll)
        self._charge(int(plain_cost(step.body, 1)))

    def _unroll(self, step: Repeat, count: int) -> None:
        state = self._values(step.initial)[1:]
        for index in range(count):
            self._define((step.index, *step.carried), (self.builder.index(index), *state))
            state = self._block(step.body)[1:]
        self._define(step.results, state)

    def _repeat(self, step: Repeat) -> None:
        builder = self.builder
        count = self.frame.dim(step.count)
        works = [None if isinstance(at, Repeat) else step_work(at) for at in walk(step.body)]
        known = [work for work in works if isinstance(work, int)]
        is_even, work = len(known) == len(works), min(sum(known) + _STEP_WORK, WORK_BETWEEN_POLLS)
        self.loop_work.append(_STEP_WORK)
        with builder.while_loop([0, *self._values(step.initial)]) as loop:
            index, proceed, *carried = loop.values
            loop.require(builder.and_(proceed, index < count))
            self._define((step.index, *step.carried), (index, *carried))
            if step.is_indivisible or _draws_an_array(step):
                pass  # NumPy does that in one piece, which no other thread or Ctrl-C can split.
            elif not is_even:
                self._poll(step.exit)
            elif not at_most(step.count * work, WORK_BETWEEN_POLLS):
                # The counter tells how much has been done, which spares a register and an update.
                mask = (1 << (WORK_BETWEEN_POLLS // work).bit_length() - 1) - 1
                with builder.if_then(((index + 1) & mask).equals(0), likely=False):
                    self._may_stop(step.exit)
            following = self._block(step.body)
            charged = self.loop_work.pop()
            if not is_even:
                self.budget.set(self.budget.get() - charged)
            loop.carry(builder.add(index, I64(1), flags=["nuw", "nsw"]), *following)
        if is_even and self.loop_work:
            self.budget.set(self.budget.get() - index * work)
        self._define(step.results, carried)

    def _poll(self, exit: Unwind | None) -> None:
        """Let the host stop the program, whenever enough work has been done since it last could."""
        with self.builder.if_then(self.budget.get() < 0, likely=False):
            self.budget.set(WORK_BETWEEN_POLLS)
            self._may_stop(exit)
