"""The compile budget: where Python may run the call, capture gives up on long unrolling early.

`for x, y in samples:` over a list of 200 pairs of arrays would become 200 copies of its body, and
take seconds to compile. After two iterations capture knows the size of a copy, and so of the whole.
It misses at that loop. Python then runs the loop, and the body is a region that is compiled once.

Sizes count operations and never seconds, so a program compiles the same way on every machine.
Short unrolling, as over the layers of a network, is allowed more. A whole graph has no such limit.
Once a large capture has come to nothing, the iterations and calls inside a copy count as well.

Capture can also work long and emit little, as on a graph of Python objects. So it counts its own
*steps* too, of about ten microseconds, and gives up when those have used the budget.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

from numfuse.errors import CaptureError
from numfuse.frontend.decisions import Decision, Topic
from numfuse.frontend.origins import is_internal_code, user_location
from numfuse.frontend.trace import HOOKS, SHORT_LOOP, Trace
from numfuse.ir.graph import Region

# In `Trace.size`, of which about 4,000 take a second to compile.
_LONG_LOOP_SIZE = 2000
_REPEATED_SIZE = 6000  # Inside a native loop, which a miss would take into Python too.
_SHORT_LOOP_SIZE, _FEW = 10_000, 4  # A few copies are little worse than one.
_RECURSION_SIZE, _WHOLE_RECURSION_SIZE, _SHORT_RECURSION = 3000, 30_000, 16
_AS_LOOP = "write it as a loop"
_SAMPLE = 2  # The iterations from which the rest are foreseen.
_NODE_STEPS = 64  # Each operation earns these, so that a deep network is captured whole.
_CALL_STEPS, _WATCHED = 3, 6  # For a call, and the factor while a profile hook sees each.


class TooLong(CaptureError):
    """Unrolling this would take long to compile. It needs no warning, as its body compiles."""


def spend(trace: Trace, steps: int) -> None:
    trace.decisions.steps_left -= steps * _WATCHED if trace.is_exposed else steps


def step(trace: Trace) -> None:
    """Before each call that is captured, and each object that is read whole."""
    spend(trace, _CALL_STEPS)
    if trace.decisions.steps_left + _NODE_STEPS * trace.nodes < 0 and trace.may_break_here():
        hint = "keep the data in arrays rather than in many objects"
        raise TooLong("this would take long to compile", user_location(), hint)


@contextlib.contextmanager
def unrolling(trace: Trace, expected: int = 0) -> Iterator[Callable[[], None]]:
    """Around a loop that Python runs while capturing. Call what it gives before each iteration.

    `expected` is the loop's count, or else 0.
    """
    decisions, around, done = trace.decisions, trace.copies, 0
    size_before, work_before = trace.size, decisions.work

    def advance() -> None:
        nonlocal done
        decisions.work += 1
        trace.copies = around * max(expected, 1)
        if done >= _SAMPLE:
            work = decisions.work - work_before if decisions.follows_waste else 0
            size = max(trace.size - size_before, work)
            _foresee(trace, size / done, around * max(expected, done + 1))
        done += 1

    try:
        yield advance
    finally:
        trace.copies = around


def _foresee(trace: Trace, size: float, copies: int) -> None:
    """Of one iteration, and how many the loop and those around it will make."""
    if copies <= _FEW or (size * copies <= _LONG_LOOP_SIZE and not trace.decisions.is_spent):
        return
    is_repeated = any(scope.index for scope in trace.scope.chain())
    limit = _REPEATED_SIZE if is_repeated else _LONG_LOOP_SIZE
    is_long = size * copies > (limit if copies > SHORT_LOOP else _SHORT_LOOP_SIZE)
    if (is_long or (copies > SHORT_LOOP and trace.decisions.is_spent)) and trace.may_break_here():
        raise _too_long("this loop", "loop over a range or an array, which stays a loop")


@contextlib.contextmanager
def inlining(trace: Trace, code: CodeType) -> Iterator[None]:
    """Around the capture of a call of a function, which may be recursive."""
    if code not in trace.recursions:
        trace.recursions[code] = trace.size, 0
        try:
            yield
        except RecursionError:
            if trace.recursions[code][1] > _SHORT_RECURSION:
                stop_inlining(trace, [code, code], _too_long("this recursion", _AS_LOOP))
            raise
        finally:
            del trace.recursions[code]
        return
    size, calls = trace.recursions[code]
    trace.recursions[code] = size, calls + 1
    trace.decisions.work += 1
    most = _RECURSION_SIZE if is_plain(trace) else _WHOLE_RECURSION_SIZE
    if calls > _SHORT_RECURSION and trace.size - size + calls > most:
        need = _too_long("this recursion", _AS_LOOP)
        stop_inlining(trace, trace.calling, need)
        if trace.may_break_here():
            raise need
    yield


def is_plain(trace: Trace) -> bool:
    """If not, this is for a transform or a device, which does better with calls inlined."""
    is_transformed = any(scope.is_subgraph for scope in trace.scope.chain())
    return not is_transformed and (trace.decisions.may_break or trace.decisions.strict)


def gains_by_inlining(trace: Trace, levels: Iterable[Region]) -> bool:
    """If the depth is a setting, that can be compiled in: the levels then fuse, at fixed sizes."""
    nodes = (node for level in levels for node in level.walk())
    works = (node for node in nodes if node.op.is_pointwise or node.op.sums_products)
    return not is_plain(trace) or any(value.ndim for node in works for value in node.operands)


def ends_on_data() -> CaptureError:
    message = "this recursion ends on a condition that is known only at run time"
    return CaptureError(message, user_location(), "write it as a `while` loop")


def is_own_frame(code: CodeType) -> bool:
    """Whether it is a plain function of the user's, for which Python would make a frame too."""
    is_named = code.co_name.isidentifier() or code.co_name == "<lambda>"
    is_made_up = code.co_name.startswith(HOOKS) or is_internal_code(code)
    return is_named and not is_made_up and not code.co_flags & inspect.CO_GENERATOR


def stop_inlining(trace: Trace, calling: Iterable[CodeType], need: CaptureError) -> CaptureError:
    """Restart with real calls for the recursion among these. Or else say why it can have none."""
    decisions, counts = trace.decisions, collections.Counter(filter(is_own_frame, calling))
    for code, count in counts.most_common(1):  # The outermost, where they take turns.
        if count > 1 and code not in decisions[Topic.RECURSIVE]:
            decisions.decide(Decision(Topic.UNMET, decisions.for_inlining, need))
            decisions.require(Topic.RECURSIVE, code, need=need)
        return decisions[Topic.INLINED].get(code, need)  # type: ignore[no-any-return]
    return need


def _too_long(what: str, hint: str) -> TooLong:
    return TooLong(f"{what} would be unrolled into too much code", user_location(), hint)
