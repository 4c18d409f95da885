"""Whether compiling pays. It is decided by counts, so a program compiles alike on every machine.

Costs are in rough nanoseconds. `y = a * x + b` on 100 elements saves two NumPy calls, about 900,
and entering a region of three arrays costs about 600, so it pays. On three floats it saves 60, and
does not. In a loop of a thousand trips it does again, unless each trip makes a host call.
"""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.fetchers import PackedList, Scalar, Size, Stored
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.breaks.drivers import has_loop, operations
from numfuse.frontend.host.effects import OutputOnly
from numfuse.frontend.program import Program
from numfuse.ir import dims
from numfuse.ir.graph import Node, Region
from numfuse.ir.location import Location
from numfuse.ops.control import FOREVER, Loop
from numfuse.ops.effects import HostCall
from numfuse.ops.effects.draws import OPENING, Draw
from numfuse.reports.trips import Known

_SCALAR_STEP, _ARRAY_STEP, _ELEMENT = 25, 400, 0.3  # What compiling saves for each.
_HOST_CALL, _DRAW = 10_000, 20
_NATIVE_ENTRY, _NATIVE_GUARD = 500, 30  # For a call, and for each thing that it checks.
_PYTHON_ENTRY, _PYTHON_GUARD, _LISTED = 6000, 700, 60
_USUAL_COUNT, _USUAL_TRIPS = 64, 1000  # For a size, and a loop's length, that depend on data.
_RARELY = 1 / 16  # How often a branch with a host call is taken, as for a progress report.
_HOT = 2_000_000  # Statements are captured once Python has spent about this much on them.
_BLAZING = 30 * _HOT  # Statements that cost this much are captured before they have ever run.


class TooSmall(CaptureError):
    """Entering this region would cost more than it saves."""


def runs_until_hot(statements: Sequence[ast.stmt], inputs: Iterable[Any]) -> int:
    """The run at which to capture these statements. A loop is captured at its first."""
    if has_loop(statements):
        return 1
    cost = operations(statements) * (_ARRAY_STEP + max(map(_size, inputs), default=0))
    return 1 if cost > _BLAZING else 2 + _HOT // max(cost, _ARRAY_STEP)


def scale(inputs: Iterable[Any]) -> int:
    """The largest of the sizes and integers on which the length of a loop may depend."""

    def of(item: Any) -> int:
        if type(item) in (int, np.int64):
            return abs(int(item))
        return len(item) if type(item) in (list, tuple) else _size(item)

    return max([1, *map(of, inputs)])


def _size(item: Any) -> int:
    """Of an array, or of the largest that an object holds directly."""
    if type(item) is np.ndarray:
        return item.size
    try:
        held = (
            item.values()
            if type(item) is dict
            else object.__getattribute__(item, "__dict__").values()
        )
    except AttributeError:
        held = item[:8] if type(item) in (list, tuple) else ()
    return max((one.size for one in list(held)[:64] if type(one) is np.ndarray), default=0)


def _calls_python(node: Node, runs: float) -> bool:
    if not isinstance(node.op, HostCall) or isinstance(node.op, Draw):
        return False
    return node.op.name != OPENING or runs > 1


class _Estimate:
    def __init__(self, program: Program, flat: FlatInputs) -> None:
        pairs = zip(program.graph.parameters, program.fetchers, strict=True)
        scalars = {one: fetch(flat.items) for one, fetch in pairs if type(fetch) in (Scalar, Size)}
        self._known = Known(program.graph, scalars)
        self.saved = 0.0
        self._outputs = {call.name for call in program.host_calls if call.is_output}
        self.host_calls: collections.Counter[tuple[str, Location | None]] = collections.Counter()
        self._add(program.graph, 1)

    def _add(self, region: Region, runs: float) -> None:
        for node in region.nodes:
            if isinstance(node.op, Draw):
                self.saved += runs * _DRAW
            elif _calls_python(node, runs):
                self.host_calls[node.op.name, node.location] += runs * _HOST_CALL  # type: ignore[assignment]
            elif not node.regions:
                self.saved += runs * self._saving(node)
            for inner in node.regions:
                self._add(inner, runs * self._share(node, inner))

    def _share(self, node: Node, region: Region) -> float:
        """How many times a region runs, for each time that its node does."""
        if isinstance(node.op, Loop):
            count = self._known.dim(node.operands[0].dim)
            return max(count, 0) if isinstance(count, int) and count != FOREVER else _USUAL_TRIPS
        calls = any(_calls_python(one, 1) for one in region.nodes)
        return _RARELY if calls and len(node.regions) > 1 else 1 / len(node.regions)

    def _saving(self, node: Node) -> float:
        if not node.operands or not node.results:
            return 0
        if not (shape := node.results[0].shape) and not node.op.is_reduction:
            return _SCALAR_STEP
        size = dims.product(shape or node.operands[0].shape)
        elements = self._known.count(size, usual=_USUAL_COUNT).value
        return _ARRAY_STEP / 4 if node.op.reindexes else _ARRAY_STEP + _ELEMENT * elements

    def check(self) -> None:
        if self.host_calls and self.host_calls.total() > self.saved:
            (((name, where), _),) = self.host_calls.most_common(1)
            kind = OutputOnly if name in self._outputs else CaptureError
            message = f"calling `{name}` from compiled code would cost more than compiling saves"
            raise kind(message, where, "call it less often, or once for a whole array")


def saving(program: Program, flat: FlatInputs) -> float:
    """Of one call like this, over Python."""
    return _Estimate(program, flat).saved


def check_host_calls(program: Program, flat: FlatInputs) -> None:
    if program.host_calls:
        _Estimate(program, flat).check()


def check_region(program: Program, flat: FlatInputs) -> None:
    estimate = _Estimate(program, flat)
    estimate.check()
    guards = len(flat.items)
    if program.groups or not all(type(one) in (Stored, Scalar, Size) for one in program.fetchers):
        listed = sum(
            len(flat.items[one.position]) for one in program.fetchers if type(one) is PackedList
        )
        entry = _PYTHON_ENTRY + _PYTHON_GUARD * guards + _LISTED * listed
    else:
        entry = _NATIVE_ENTRY + _NATIVE_GUARD * guards
    if estimate.saved - estimate.host_calls.total() < entry:
        raise TooSmall("there is too little work here to repay a call of compiled code")
