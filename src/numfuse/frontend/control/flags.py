"""Leaves to Python a loop that waits on a flag which only a signal handler or a thread can set.

Compiled code reads `job.stop` once, so `while not job.stop: step(x)` would never end. The rewriter
marks the tests that end a loop by themselves. If no loop around one changes what it reads, it is
there to be changed from outside. So Python runs the loop and its test, and the body is a region.

It may also be a mere setting. A loop that is sure to end within milliseconds therefore stays
native: a change during it might as well have come just after it.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.trace import Scope, current, refuse
from numfuse.frontend.values import structures
from numfuse.frontend.values.specialisation import constant
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import TracedArray, TracedScalar
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, located, values_in
from numfuse.ops import build
from numfuse.ops.effects.draws import Draw

_BRIEF_WORK = 2e7  # Operations on elements.
_FLOAT = np.dtype(np.float64)


def flag(loop: Hashable, outcome: Any, *owners: Any) -> Any:
    """Returns the outcome of a marked test. The owner is given if it is a local variable's."""
    trace = current()
    if not trace.decisions.may_break or not all(map(_is_shared, owners)):
        return outcome
    body = next((scope for scope in _open_loops() if _statement(scope) == loop), None)
    if body and (not isinstance(outcome, TracedScalar) or _is_invariant(outcome.value)):
        body.waits = refuse(
            "this loop ends on a flag that only a signal handler or another thread could change",
            "read it into a variable before the loop, if it is only a setting",
        )
    return outcome


def check_waiting(body: Scope, count: Dim) -> None:
    """Call this once a loop's types have settled. An outer loop may yet change the flag."""
    if not (refusal := body.waits) or any(one.is_subgraph for one in body.chain()):
        return
    if outer := next(_open_loops(), None):
        outer.waits = refusal
        return
    is_long = build.apply("greater", _loop_work(body, count, refusal), _BRIEF_WORK)
    if (known := constant(is_long)) is None:
        with located(lambda: refusal.where):
            refuse_if(is_long, refusal.message, refusal.hint)
    elif known:
        raise refusal


def _open_loops() -> Iterator[Scope]:
    return (scope for scope in current().scope.chain() if scope.index)


def _statement(body: Scope) -> Hashable:
    return body.site[0] if isinstance(body.site, tuple) else None


def _is_shared(owner: Any) -> bool:
    """Whether the caller has it too, and can change it."""
    if isinstance(owner, TracedArray):
        return owner.cell.birth < 0
    return current().birth(owner) < 0 and structures.is_mutable(type(owner))


def _is_invariant(value: Value) -> bool:
    """Whether it is the same in all iterations of all the open loops."""
    start = min(scope.start for scope in _open_loops())
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()).serial > start and value not in seen:
            seen.add(value)
            if value.producer and not value.producer.calls_host:
                pending += value.producer.uses
            elif value.region is not current().root:
                return False
    return True


def _loop_work(body: Region, count: Dim, refusal: CaptureError) -> Value:
    if not _is_at_hand(count):
        raise refusal
    return build.multiply(_as_float(count), _work(body, refusal))


def _work(region: Region, refusal: CaptureError) -> Value:
    sizes: Dim = 1
    parts = []
    for node in region.nodes:
        if node.calls_host and not node.regions and not isinstance(node.op, Draw):
            raise refusal  # It may sleep.
        if trips := node.op.trips(node):
            parts.append(_loop_work(node.regions[0], trips.limit.dim, refusal))
        elif node.regions:
            parts += (_work(inner, refusal) for inner in node.regions)
        elif node.results:
            edge = node.results if node.op.reindexes else (*node.operands, *node.results)
            edge = node.operands[1:] if node.op.updates_base else edge
            sizes += sum(dims.product(value.shape) for value in edge)
    if not _is_at_hand(sizes):
        raise refusal
    return functools.reduce(build.add, parts, _as_float(sizes))


def _is_at_hand(size: Dim) -> bool:
    """Whether it is known before the loop starts."""
    around = set(current().scope.chain())
    return all(value.region in around for value in values_in([size]))


def _as_float(size: Dim) -> Value:
    return build.cast(build.dim_value(size), _FLOAT)
