"""The compile budget: where Python may run the call, capture gives up on long unrolling early.

`for x, y in samples:` over a list of 200 pairs of arrays would become 200 copies of its body, and
take seconds to compile. After two iterations capture knows the size of a copy, and so of the whole.
It misses at that loop. Python then runs the loop, and the body is a region that is compiled once.

Sizes count operations and never seconds, so a program compiles the same way on every machine.
Short unrolling, as over the layers of a network, is left alone, and so is all of a whole graph.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from numfuse.errors import CaptureError
from numfuse.frontend.origins import user_location
from numfuse.frontend.trace import SHORT_LOOP, Trace

# In `Trace.size`, of which about 4,000 take a second to compile.
_LONG_LOOP_SIZE = 2000
_REPEATED_SIZE = 6000  # Inside a native loop, which a miss would take into Python too.
_NEST_SIZE = 12_000  # Of short loops, one inside another.
_RECURSION_SIZE, _SHORT_RECURSION = 3000, 16
_SAMPLE = 2  # The iterations from which the rest are foreseen.


class TooLong(CaptureError):
    """Unrolling this would take long to compile. It needs no warning, as its body compiles."""


class Unrolling:
    """One loop that Python runs while capturing. `expected` is its count, or else 0."""

    def __init__(self, trace: Trace, expected: int = 0) -> None:
        self._trace, self._expected = trace, expected
        self._size, self._iterations = trace.size, trace.iterations
        self._count = 0

    def advance(self) -> None:
        """Call this before each iteration."""
        trace, done = self._trace, self._count
        self._count, trace.iterations = done + 1, trace.iterations + 1
        trace.decisions.work += 1
        if (
            done < _SAMPLE
            or trace.iterations + self._expected <= SHORT_LOOP
            or not _is_bound(trace)
        ):
            return
        size, count = trace.size - self._size, max(self._expected, self._count)
        is_repeated = any(scope.index for scope in trace.scope.chain())
        limit = _REPEATED_SIZE if is_repeated else _LONG_LOOP_SIZE
        is_long = count > SHORT_LOOP and size * count > limit * done
        is_deep = trace.iterations - self._iterations > SHORT_LOOP and size > _NEST_SIZE
        if (
            is_long
            or is_deep
            or (size + trace.iterations > _NEST_SIZE and trace.decisions.is_spent)
        ):
            raise _too_long("this loop", "loop over a range or an array, which stays a loop")


@contextlib.contextmanager
def inlining(trace: Trace, code: object) -> Iterator[None]:
    """Around the capture of a call of a function, which may be recursive."""
    if code not in trace.recursions:
        trace.recursions[code] = trace.size, 0
        try:
            yield
        finally:
            del trace.recursions[code]
        return
    size, calls = trace.recursions[code]
    trace.recursions[code] = size, calls + 1
    trace.decisions.work += 1
    is_large = trace.size - size + calls > _RECURSION_SIZE
    if calls > _SHORT_RECURSION and is_large and _is_bound(trace):
        raise _too_long("this recursion", "write it as a loop")
    yield


def _is_bound(trace: Trace) -> bool:
    """A transform needs its function whole, wherever it is called from."""
    return trace.decisions.may_break and not any(one.is_subgraph for one in trace.scope.chain())


def _too_long(what: str, hint: str) -> TooLong:
    return TooLong(f"{what} would be unrolled into too much code", user_location(), hint)
