"""Divides a loop program between the host and the device.

A scalar lives on the device if it depends on the contents of an array. The host reads it back only
when it needs it: as a condition, a size, an operand of a host call, or a result. So in
`x / x.sum()` the total stays in a *cell* of device memory, and the host launches both kernels
without waiting. In `while x.sum() > 1`, it waits once in each iteration.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from numfuse.backends.cuda.schedules import scalars
from numfuse.backends.cuda.schedules.choice import schedule
from numfuse.backends.cuda.schedules.scalars import Checks, fits_one_thread
from numfuse.backends.cuda.schedules.walks import likely
from numfuse.backends.cuda.steps import Bind, Choose, HostStep, Iterate, Launch
from numfuse.backends.cuda.thread import THREADS
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Graph, Value
from numfuse.ir.types import BOOL_SCALAR, INDEX, ArrayType
from numfuse.loops.ir.expressions import (
    Expression,
    Load,
    Scalar,
    Slot,
    machine_dtype,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Product,
    Program,
    Repeat,
    RoutineCall,
    Step,
    blocks_of,
    defined_by,
    is_scalar_code,
    program_users,
    walk,
)
from numfuse.loops.passes.dependence import defined_in

_MOST_STEPS = 48  # In one kernel of scalar code, which has a parameter for each scalar.


@dataclass(frozen=True)
class HostProgram:
    program: Program
    steps: list[HostStep]
    cells: dict[Symbol, Slot]  # Where each scalar of the device is.
    on_host: set[Slot]  # Arguments and results with no axes, and such results of host calls.
    checks: Checks


def plan(graph: Graph, program: Program, fast_math: bool) -> HostProgram:
    planner = _Planner(graph, program, fast_math)
    steps = planner.steps(program.body.steps)
    return HostProgram(program, steps, planner.cells, planner.on_host, planner.checks)


class _Planner:
    def __init__(self, graph: Graph, program: Program, fast_math: bool) -> None:
        self.graph, self.fast_math, self.users = graph, fast_math, program_users(program)
        self.checks = Checks(Slot(INDEX, None))
        self.cells: dict[Symbol, Slot] = {}
        edges = [*graph.parameters, *graph.results]
        self.on_host = {
            at for at in program.memory.slots if at.home is not None and not edges[at.home].ndim
        }
        for step in walk(program.body):
            if isinstance(step, Callback):
                lent = zip(step.results, step.node.results, strict=True)
                self.on_host.update(slot for slot, value in lent if not value.ndim)
        known = -1
        while known < len(self.cells):  # A loop may carry a scalar back to where it was passed.
            known = len(self.cells)
            self._locate(program.body)

    def _keep(self, values: Iterable[Value]) -> None:
        for value in values:
            self.cells.setdefault(value, Slot(machine_dtype(value.dtype), 1))

    def _needs_device(self, expression: Expression) -> bool:
        nodes = ordered([expression])
        if any(isinstance(at, Load) and at.place.slot not in self.on_host for at in nodes):
            return True
        return not self.cells.keys().isdisjoint(symbols_in(nodes))

    def _is_scalar_on_device(self, step: Step) -> bool:
        match step:
            case Assign(_, expression):
                return self._needs_device(expression)
            case Kernel((nest,)):
                return is_scalar_code(step) and nest.stores[0].place.slot not in self.on_host
            case Callback(unless=Expression() as holds):
                return fits_one_thread(step) and self._needs_device(holds)
            case Branch(condition, sides) if self._is_sequential(step):
                inner = (item for side in sides for item in side.steps)
                return self._needs_device(condition) or any(map(self._is_scalar_on_device, inner))
        return isinstance(step, Repeat) and self._is_sequential(step)

    def _is_sequential(self, step: Branch | Repeat) -> bool:
        """Whether it is scalar code, with no loop inside that many threads could share."""
        loops = (at for block in blocks_of(step) for at in walk(block) if isinstance(at, Repeat))
        return fits_one_thread(step) and not any(
            likely(loop.count) >= THREADS
            and scalars.private_to_iterations(loop, self.users) is not None
            for loop in loops
        )

    def _locate(self, block: Block) -> None:
        """Give a cell to each scalar that the device computes for later steps."""
        for step in block.steps:
            flows: list[tuple[Sequence[Value], Sequence[Expression]]] = []
            if self._is_scalar_on_device(step):
                self._keep(defined_by(step))
            elif isinstance(step, Branch):
                for side in step.sides:
                    self._locate(side)
                    flows.append((step.results, side.scalars))
            elif isinstance(step, Repeat):
                self._locate(step.body)
                flows = [(step.carried, step.initial[1:]), (step.carried, step.body.scalars[1:])]
                flows.append((step.results, list(map(Scalar, step.carried))))
            for values, sources in flows:
                pairs = zip(values, sources, strict=True)
                self._keep(value for value, source in pairs if self._needs_device(source))

    def steps(
        self, steps: Sequence[Step], names: Sequence[Value] = (), sources: Sequence[Expression] = ()
    ) -> list[HostStep]:
        """The steps, and then an assignment of all the sources to all the names at once."""
        done: list[HostStep] = []
        waiting: list[Step] = []

        def flush() -> None:
            if waiting:
                results = [at for step in waiting for at in defined_by(step) if at in self.cells]
                made = scalars.in_one_thread(list(waiting), self.checks, results)
                done.append(self._without_locals(made, waiting))
                waiting.clear()

        for step in steps:
            if isinstance(step, Repeat):
                if (private := scalars.private_to_iterations(step, self.users)) is not None:
                    flush()
                    made = scalars.thread_per_iteration(step, self.checks, private)
                    done.append(self._without_locals(made, [step]))
                    continue
            if self._is_scalar_on_device(step):
                waiting.append(step)
                if len(waiting) >= _MOST_STEPS:
                    flush()
                continue
            # What the host computes depends on nothing that is waiting.
            if not isinstance(step, Assign):
                flush()
            done += self._step(step)
        pairs = list(zip(names, sources, strict=True))
        moves = [(name, source) for name, source in pairs if name in self.cells]
        copies = [Value(ArrayType((), source.dtype), self.graph) for _, source in moves]
        waiting += [Assign(copy, source) for copy, (_, source) in zip(copies, moves, strict=True)]
        waiting += [
            Assign(name, Scalar(copy)) for copy, (name, _) in zip(copies, moves, strict=True)
        ]
        flush()
        if rest := {name: source for name, source in pairs if name not in self.cells}:
            done.append(Bind(tuple(rest), tuple(rest.values())))
        return done

    def _without_locals(self, made: Launch, steps: Sequence[Step]) -> Launch:
        """A scalar with a cell stays, because a loop's new value may depend on its old one."""
        local = defined_in(*steps)
        is_kept = tuple(at in self.cells or at not in local for at in made.symbols)
        kept = tuple(at for at, keeps in zip(made.symbols, is_kept, strict=True) if keeps)
        return dataclasses.replace(made, symbols=kept, key=(made.key, is_kept))

    def _step(self, step: Step) -> list[HostStep]:
        match step:
            case Assign(value, expression):
                return [Bind((value,), (expression,))]
            case Kernel((nest,)) if is_scalar_code(step):
                (store,) = nest.stores
                return [Bind((store.place.slot,), (store.value,))]
            case Kernel() | Product() | RoutineCall():
                return schedule(step, self.fast_math)
            case Branch(condition, sides, results):
                first, second = (self.steps(side.steps, results, side.scalars) for side in sides)
                return [Choose(condition, (first, second))]
            case Repeat():
                return self._loop(step)
        return [step]

    def _loop(self, loop: Repeat) -> list[HostStep]:
        proceed = Value(BOOL_SCALAR, self.graph)
        if any(map(self._needs_device, (loop.initial[0], loop.body.scalars[0]))):
            self._keep([proceed])
        skipped = int(loop.runs_through)
        names = (proceed, *loop.carried)[skipped:]
        body = self.steps(loop.body.steps, names, loop.body.scalars[skipped:])
        return [
            *self.steps([], names, loop.initial[skipped:]),
            Iterate(loop.index, loop.count, body, ALWAYS if skipped else Scalar(proceed)),
            *self.steps([], loop.results, list(map(Scalar, loop.carried))),
        ]
