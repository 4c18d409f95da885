"""Raises the errors of a loop that has become a kernel, which cannot stop midway.

In the kernel a check only sets an *alarm*. If that says all that Python would, its error is raised
when the kernel ends. Otherwise the kernel is a speculation: on an alarm its stores are undone, and
the original loop runs and raises at the right iteration. Conditions that are cheap, such as that of
`math.sqrt(x[i])`, are tested ahead of the kernel instead, and then there is nothing to undo.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

from numfuse.ir.graph import Node, Value
from numfuse.ir.types import BOOL, BOOL_SCALAR
from numfuse.loops.ir.expressions import (
    Expression,
    Literal,
    Load,
    Place,
    Scalar,
    Slot,
    combined,
    negated,
)
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Callback,
    Kernel,
    Nest,
    Repeat,
    Reserve,
    Step,
    Store,
    nests_of,
    walk,
)
from numfuse.loops.passes.backups import backups
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import require
from numfuse.ops.effects import UNREACHABLE

_CHEAP_TEST = 10  # In additions. A backup costs about as much.


def with_checks(
    loop: Repeat, kernel: Kernel, alarms: Mapping[Place, Callback], private: Collection[Slot]
) -> list[Step]:
    """The steps that do the work of `loop`, of which `kernel` does all but the checks."""
    steps: list[Step] = [Kernel((Nest((), (Store(at, Literal(False, BOOL)),)),)) for at in alarms]

    def raising(check: Callback, alarm: Expression) -> list[Step]:
        holds = Value(BOOL_SCALAR, loop.index.region)
        return [Assign(holds, negated(alarm)), dataclasses.replace(check, unless=Scalar(holds))]

    if not _needs_rerun(loop):
        require(not any(check.operands for check in alarms.values()), "an error quotes a value")
        late = (step for at, check in alarms.items() for step in raising(check, Load(at)))
        return [*steps, kernel, *late]

    def rerun(*undo: Step) -> list[Step]:
        node = Node(UNREACHABLE, (), location=loop.origin.location if loop.origin else None)
        flags: list[Expression] = list(map(Load, alarms))
        alarm = functools.reduce(functools.partial(combined, "bitwise_or"), flags)
        return raising(Callback(node, (), fallback=Block([*undo, loop])), alarm)

    kept = backups(loop, private)
    if kept and (parts := _test_and_work(kernel)):
        return [*steps, parts[0], *rerun(), parts[1]]
    steps += (Reserve(item.copy, item.shape) for item in kept if item.copy.size is None)
    steps += (Kernel((item.save(),), origin=loop.origin) for item in kept)
    return [*steps, kernel, *rerun(*(Kernel((item.restore(),)) for item in kept))]


def _needs_rerun(loop: Repeat) -> bool:
    """Whether it matters which check fails first, or in which iteration."""
    steps = list(walk(loop.body))
    checks = [step for step in steps if isinstance(step, Callback)]
    if not any(check.node.op.state or check.fallback for check in checks):
        return False
    if len({check.node.location for check in checks}) > 1:
        return True
    written = {store.place.slot for s in steps for nest in nests_of(s) for store in nest.stores}
    varying = defined_in(loop)
    return any(
        check.operands
        or check.fallback
        or (
            check.exit and not (written.isdisjoint(check.exit.reads) and _is_steady(check, varying))
        )
        for check in checks
    )


def _is_steady(check: Callback, varying: Collection[object]) -> bool:
    assert check.exit
    return not check.exit.block.steps and not any(value in varying for value in check.node.saved)


def _test_and_work(kernel: Kernel) -> Sequence[Kernel]:
    """The kernel's alarms and its other stores apart, if that is possible and costs little."""
    nest, *others = kernel.nests
    if others or nest.serial or kernel.scratch:
        return ()
    test, work = (
        nest.with_stores(store for store in nest.stores if store.is_alarm == is_alarm)
        for is_alarm in (True, False)
    )
    if test.cost > _CHEAP_TEST or not (test.stores and work.stores):
        return ()
    return [dataclasses.replace(kernel, nests=(part,)) for part in (test, work)]
