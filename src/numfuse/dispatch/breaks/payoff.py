"""Whether compiling pays. It is decided by counts, so a program compiles alike on every machine.

Costs are in rough nanoseconds. `y = a * x + b` on 100 elements saves two NumPy calls, about 900,
and entering a region of three arrays costs about 700, so it pays. On three floats it saves 60, and
does not. In a loop of a thousand trips it does again, unless each trip makes a host call.

A whole function is judged in the same way. `values[i] + 1` saves next to nothing, and if `values`
is a list of 50,000 floats, each call would first have to convert them.

A loop whose length depends on data is taken to be long. Two such loops, one inside the other, would
then excuse any host call in a third. So a host call in one must also be repaid if all are short.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.columns import Column, ColumnLength, Conversion, cell_count
from numfuse.frontend.boundary.fetchers import (
    Boxed,
    Codes,
    Copied,
    Length,
    PackedList,
    Scalar,
    Size,
)
from numfuse.frontend.boundary.list_edits import ListEdits
from numfuse.frontend.boundary.signature import FlatInputs, has_known_keys, packed, packed_class
from numfuse.frontend.boundary.sources import Contents, Converted, Fact
from numfuse.frontend.containers import schemas
from numfuse.frontend.decisions import Topic
from numfuse.frontend.host.callbacks import Callback
from numfuse.frontend.host.effects import Intended, OutputOnly
from numfuse.frontend.program import Program
from numfuse.frontend.trace import HostUse
from numfuse.frontend.values import reconstruction
from numfuse.ir import dims
from numfuse.ir.graph import Graph, Node, Region, Value
from numfuse.ir.location import Location
from numfuse.ir.types import Array
from numfuse.ops.control import FOREVER, Loop
from numfuse.ops.effects import COLLECTING, HostCall
from numfuse.ops.effects.draws import OPENING, Draw, sets_up_stream
from numfuse.ops.views import Concatenate
from numfuse.reports.trips import Known

# What compiling saves for each. A function is one such as `np.exp`.
_SCALAR_STEP, _SCALAR_FUNCTION, ARRAY_STEP, _ELEMENT = 30, 150, 400, 0.5
_HOST_CALL, _DRAW = 8000, 20
_WITH_ARRAYS = 2  # The factor for a host call that takes or gives an array.
_FIELD = 5000  # For each array or number in a solver's result.
_NATIVE_ENTRY, _NATIVE_GUARD = 450, 20  # For a call, and for each thing that it checks.
_PYTHON_ENTRY, _PYTHON_GUARD = 25_000, 700  # The same, where arguments overlap.
_SCANNED, _COPIED = 45, 0.5  # For each item of a container that is read, and of an array.
_TABLE, _CONVERTED = 1500, 25  # For a dict or set that is converted, and for each word of it.
_OWN_NUMBERS = 0.35  # A loop over a table meets Python's own numbers, on which it is fast.
_TABLE_LINE, _FAR_LONGER = 4, 1024  # The first is as `_LONG_LINE`, where there is such a table.
_BUILT, _OBJECTS = 25, 2500  # For each step of building the result, and for passing any objects.
# A function that the user has decorated is compiled unless that loses more than this at each call.
_TOLERATED = 4000
# Each input of a region takes milliseconds to compile. Beyond a few, 1,000 calls must repay that.
_FEW_INPUTS, _COMPILED_INPUT = 128, 5000
_USUAL_COUNT, _USUAL_TRIPS = 64, 1000  # For a size, and a loop's length, that depend on data.
_FEW_TRIPS = 32  # The same, in doubt. After a long list is converted, it may be a bisection.
_LONG_LINE = 32  # More scalar steps in one line stand for one of Python's, as in `key in table`.
_RARELY = 1 / 16  # How often a branch with output or `nf.host` is taken.
_UNWALKED = (
    1000  # For a letter. The loops in `find` or `split` count as saving, but Python's are C.
)
_SCALARS = (Scalar, Size, Length, ColumnLength)
_LISTS = {PackedList, Column}
_LIST_EDITS = 40_000  # For finding what has changed in such a list.
_CONVERSION = 2000  # For each column of a list that is passed in.
_WORD = 400  # For each string in one, whose hash Python has kept and compiled code computes anew.
# What each graph saves, with the numbers for which that was last worked out.
_latest: weakref.WeakKeyDictionary[Graph, tuple[bytes, float]] = weakref.WeakKeyDictionary()


class TooSmall(CaptureError):
    """Entering this code would cost more than it saves."""


def _calls_python(node: Node, runs: float, opens_natively: bool) -> bool:
    if not isinstance(node.op, HostCall) or isinstance(node.op, Draw) or node.op.name == COLLECTING:
        return False
    return node.op.name != OPENING or runs > 1 or not opens_natively


def _use(node: Node) -> HostUse | None:
    function = node.op.function if isinstance(node.op, HostCall) else None
    return function.use if isinstance(function, Callback) else None


def _is_bookkeeping(node: Node) -> bool:
    """Whether it builds a hash table's slots, or is the branch within a line that stores to one."""
    if node.calls_host:
        return False
    if not node.regions or isinstance(node.op, Loop):
        return node.location is None
    has_arrays = any(result.shape for result in node.results)
    return has_arrays and all(one.location == node.location for one in node.nested)


def _host_cost(node: Node) -> int:
    has_arrays = any(value.ndim for value in (*node.operands, *node.results))
    return _HOST_CALL * (_WITH_ARRAYS if has_arrays else 1)


def _scalars(program: Program, flat: FlatInputs) -> dict[Value, Array]:
    pairs = zip(program.graph.parameters, program.fetchers, strict=True)
    return {one: fetch(flat.items) for one, fetch in pairs if type(fetch) in _SCALARS}


def _spelled(scalars: dict[Value, Array]) -> bytes:
    return b"".join(one.tobytes() for one in scalars.values())


class _Estimate:
    def __init__(
        self, program: Program, flat: FlatInputs, trips: int = _USUAL_TRIPS, longer: int = -1
    ) -> None:
        """`longer` is the position of a converted table that is to be taken as far longer."""
        scalars = _scalars(program, flat)
        tables = {at + step: at for at in _tables(program, flat) for step in (2, 3)}
        self._table_sizes: set[dims.Symbol] = set()
        for value, fetch in zip(program.graph.parameters, program.fetchers, strict=True):
            if type(fetch) is Size and fetch.position in tables:
                self._table_sizes.add(value)
                if tables[fetch.position] == longer:
                    scalars[value] = np.asarray((scalars[value] + 1) * _FAR_LONGER)
        self._known = Known(program.graph, scalars)
        self._has_words = any(type(item) is Conversion and item.text_count for item in flat.items)
        self._has_tables = bool(tables) or self._has_words  # Python is as fast on a list of words.
        self._counts: dict[dims.Shape, int] = {}
        self._loop: Node | None = None  # The innermost that repeats.
        self._steps: collections.Counter[tuple[int, Location | None]] = collections.Counter()
        self.saved = 0.0
        self._trips = trips if _LISTS.isdisjoint(map(type, program.fetchers)) else _FEW_TRIPS
        # A recursion with a loop inside is no bisection, whatever it is given.
        self._recursive_trips = trips if program.decisions[Topic.RECURSIVE] else 0
        self._outputs = {call.name for call in program.host_calls if call.is_output}
        self._solvers = {call.name for call in program.host_calls if call.callbacks}
        is_alone = sum(type(fetch) is Boxed for fetch in program.fetchers) == 1
        self._opens_natively = is_alone and all(one.name == OPENING for one in program.host_calls)
        self._dear = program.decisions.dear_calls
        explicit = {call.name for call in program.host_calls if call.is_explicit}
        self._rare = self._outputs | self._solvers | explicit
        self.host_calls: collections.Counter[tuple[str, Location | None]] = collections.Counter()
        self._add(program.graph, 1)
        if trips == _USUAL_TRIPS and longer < 0:
            _latest[program.graph] = _spelled(scalars), self.saved

    def _add(self, region: Region, runs: float, is_inner: bool = False) -> None:
        line, steps = None, 0
        for node in region.nodes:
            line, steps = node.location, steps + 1 if node.location == line else 0
            if self._has_tables and _is_bookkeeping(node):
                continue
            if isinstance(node.op, Draw):
                self.saved += runs * _DRAW
            elif (use := _use(node)) and use.callbacks:
                self._add_solver(node, use, runs)
            elif _calls_python(node, runs, self._opens_natively):
                self.host_calls[node.op.title, node.location] += runs * _host_cost(node)  # type: ignore[assignment]
            elif not node.regions:
                saving = self._saving(node)
                if 0 < saving <= _SCALAR_STEP:
                    saving *= self._weight(line) if self._has_tables else steps < _LONG_LINE
                self.saved += runs * saving
            for inner in node.regions:
                share, outer = self._share(node, inner), self._loop
                self._loop = node if isinstance(node.op, Loop) and share > 1 else outer
                is_guess = self._loop is node and self._trip_count(node) is None
                if is_guess and self._has_tables and not is_inner:  # It may follow a short chain.
                    share = _FEW_TRIPS
                elif is_guess and is_inner and outer and outer.location != node.location:
                    share = max(share, self._recursive_trips)
                self._add(inner, runs * share, is_inner or is_guess)
                self._loop = outer

    def _weight(self, line: Location | None) -> float:
        """Of a scalar step beside a table. A search has many steps, and is one for Python."""
        self._steps[id(self._loop), line] += 1
        if self._steps[id(self._loop), line] > _TABLE_LINE:
            return 0
        count = dims.symbols(self._loop.operands[0].dim) if self._loop else ()
        return 1 if self._table_sizes.isdisjoint(count) else _OWN_NUMBERS

    def _add_solver(self, node: Node, use: HostUse, runs: float) -> None:
        """Its callbacks may repay it. If not, Python had better call it directly."""
        cost = _HOST_CALL * _WITH_ARRAYS + _FIELD * len(node.results)
        self.host_calls[use.name, node.location] += runs * cost  # type: ignore[assignment]
        for callback, calls in use.callbacks:
            self._add(callback, runs * calls)

    def _trip_count(self, loop: Node) -> int | None:
        count = self._known.dim(loop.operands[0].dim)
        return max(count, 0) if isinstance(count, int) and count != FOREVER else None

    def _share(self, node: Node, region: Region) -> float:
        """How many times a region runs, for each time that its node does."""
        if isinstance(node.op, Loop):
            is_endless = self._known.dim(node.operands[0].dim) == FOREVER
            if is_endless and all(one.location == node.location for one in region.walk()):
                return 1  # No `while` of the user's, but a search in a hash table or the like.
            return self._trips if (count := self._trip_count(node)) is None else count
        calls = (one.op.title for one in region.nodes if isinstance(one.op, HostCall))
        return (
            _RARELY
            if self._rare.intersection(calls) and len(node.regions) > 1
            else 1 / len(node.regions)
        )

    def _saving(self, node: Node) -> float:
        op = node.op
        if not node.operands or not node.results:
            return 0
        if not node.results[0].shape and (op.reindexes or not node.operands[0].shape):
            return _SCALAR_STEP if op.is_cheap or not op.is_pointwise else _SCALAR_FUNCTION
        if self._has_words and (op.reindexes or isinstance(op, Concatenate)):
            return _SCALAR_STEP  # It most likely moves letters, which takes no call of NumPy.
        if op.reindexes or op.updates_base:  # They do not touch the rest of their first operand.
            return ARRAY_STEP / 4 + _ELEMENT * self._largest(node.operands[1:])
        return ARRAY_STEP + _ELEMENT * self._largest([*node.operands, *node.results])

    def _largest(self, values: Iterable[Value]) -> int:
        return max((self._count(value.shape) for value in values), default=0)

    def _count(self, shape: dims.Shape) -> int:
        if shape not in self._counts:
            self._counts[shape] = self._known.count(dims.product(shape), usual=_USUAL_COUNT).value
        return self._counts[shape]

    def check(self) -> None:
        if self.host_calls and self.host_calls.total() > self.saved:
            (((name, where), _),) = self.host_calls.most_common(1)
            is_expected = name in self._solvers or sets_up_stream(name)
            kind: type[CaptureError] = Intended if is_expected else CaptureError
            kind = OutputOnly if name in self._outputs else kind
            message = f"calling `{name}` from compiled code would cost more than compiling saves"
            hint = "call it less often, or once for a whole array"
            self._dear[name, where] = kind(message, where, hint)  # It holds no traceback.
            raise kind(message, where, hint)


def _tables(program: Program, flat: FlatInputs) -> dict[int, Converted]:
    """By position. The arrays of each come two and three positions later."""
    reads = enumerate(program.guards.reads, len(flat.items) - len(program.guards.reads))
    return {at: source for at, (source, _) in reads if type(source) is Converted}


def _table_cost(program: Program, flat: FlatInputs, position: int, source: Converted) -> float:
    """For its entries, any of which may have to be written back."""
    entries, rest = flat.items[position]
    each = _CONVERTED * (entries.shape[1] + 1) * (2 if program.end.changes else 1)
    each += ARRAY_STEP if schemas.has_arrays(source.schema) else 0
    return float(each * (len(entries) + 1) + _CONVERTED * len(rest) // 4)


def _limit_tables(program: Program, flat: FlatInputs, saved: float, margin: float) -> None:
    """Have the guards turn away a table that is too long, unless the work grows along with it."""
    for position, source in _tables(program, flat).items():
        count, cost = len(flat.items[source.parent]), _table_cost(program, flat, position, source)
        if _Estimate(program, flat, longer=position).saved - saved < cost * _FAR_LONGER / 2:
            source.most = min(source.most, (count + 1) * (1.5 + margin / cost))


def _guards(program: Program, flat: FlatInputs) -> float:
    scanned = sum(
        len(flat.items[source.parent])
        for source, _ in program.guards.reads
        if (type(source) is Fact and source.function in (packed, packed_class, has_known_keys))
        or (type(source) is Contents and type(flat.items[source.parent]) in (set, frozenset))
    )
    call, each = (
        (_PYTHON_ENTRY, _PYTHON_GUARD) if program.groups else (_NATIVE_ENTRY, _NATIVE_GUARD)
    )
    return call + each * len(flat.items) + _SCANNED * scanned


def _conversions(program: Program, flat: FlatInputs) -> float:
    cost: float = _OBJECTS if program.host_calls and Boxed in map(type, program.fetchers) else 0
    cost += sum(_TABLE + _table_cost(program, flat, *one) for one in _tables(program, flat).items())
    for fetch in program.fetchers:
        if type(fetch) is PackedList:
            cost += _SCANNED * len(flat.items[fetch.position])
        elif type(fetch) is Codes:
            each = _COPIED if program.decisions.walks_text else _UNWALKED
            cost += each * len(flat.items[fetch.position])
        elif type(fetch) is Copied:
            cost += _COPIED * fetch.stored(flat.items).size
    for item in flat.items:
        if type(item) is Conversion:
            cost += _CONVERSION * len(item.columns) + _SCANNED * cell_count(item)
            cost += _WORD * item.text_count
    cost += _LIST_EDITS * sum(type(change) is ListEdits for change in program.end.changes)
    return cost + sum(_COPIED * copy.stored(flat.items).size for copy in program.copied_back)


def _ending(program: Program) -> float:
    """Each output has to be built, and each edit made, by a call of its own."""
    seen: set[int] = set()
    pending: list[Any] = [program.end.result, *program.end.changes]
    steps = 0
    for part in pending:
        if id(part) not in seen:
            seen.add(id(part))
            steps += isinstance(part, reconstruction.Applied | reconstruction.Operand)
            for name in ("parts", "options", "edits"):
                pending += (inner := getattr(part, name, ()))
                steps += len(inner)
            pending += filter(None, [getattr(part, "rebuild", None)])
    return _BUILT * steps


def saving(program: Program, flat: FlatInputs) -> float:
    """Of one call like this, over Python."""
    numbers, saved = _latest.get(program.graph, (None, 0.0))
    return saved if numbers == _spelled(_scalars(program, flat)) else _Estimate(program, flat).saved


def check(program: Program, flat: FlatInputs, is_whole: bool = False) -> None:
    """Raises CaptureError if Python should run this call instead."""
    estimate = _Estimate(program, flat)
    estimate.check()
    if estimate.host_calls:
        short = _Estimate(program, flat, _FEW_TRIPS)
        for call in short.host_calls.keys() - (estimate.host_calls - short.host_calls).keys():
            del short.host_calls[call]  # Its count is no guess.
        short.check()
    entry = _guards(program, flat) + _conversions(program, flat) + _ending(program)
    if not is_whole:
        entry += _COMPILED_INPUT * max(len(program.fetchers) - _FEW_INPUTS, 0)
    saved = estimate.saved - estimate.host_calls.total() - entry
    if saved < (-_TOLERATED if is_whole else 0):
        hint = "give it more work for each call, and arrays rather than long containers"
        raise TooSmall("there is too little work here to repay a call of compiled code", None, hint)
    _limit_tables(program, flat, estimate.saved, saved + _TOLERATED * is_whole)
