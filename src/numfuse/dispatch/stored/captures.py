"""Memoises capture on disk, so that a new process starts without it.

What capture gives depends on its settings, on the function and its arguments, and on what it reads
from there. The first two are described, and are the key. Under one key lie a few entries, each with
guards for the rest. An entry holds the whole `Program`, or the miss, so all that follows capture
goes as it would have: the choice to compile, its warnings, replay, reports and every back end. The
CPU's machine code is found by the graph, as it is after a real capture.

Whatever has no exact description is not stored, and whatever goes wrong in reading is a miss. At
the level DEBUG, the logger `numfuse.dispatch.stored` says why.
"""

from __future__ import annotations

import contextlib
import dataclasses
import decimal
import dis
import hashlib
import logging
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from numfuse.backends import disk, records
from numfuse.backends.fingerprint import Indescribable
from numfuse.dispatch.stored import entries
from numfuse.dispatch.stored.descriptions import Describer, digest, is_volatile
from numfuse.errors import CaptureError
from numfuse.frontend import program as capturing
from numfuse.frontend import visits
from numfuse.frontend.boundary import memory
from numfuse.frontend.boundary.extents import Widening, extents_of
from numfuse.frontend.boundary.guards import Guards
from numfuse.frontend.boundary.misses import Miss
from numfuse.frontend.boundary.session import Invocation
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.containers.growth import Growth
from numfuse.frontend.decisions import Topic
from numfuse.frontend.host.callbacks import Callback
from numfuse.frontend.origins import is_users
from numfuse.frontend.program import Program
from numfuse.frontend.values import lowerings
from numfuse.frontend.visits import Visits
from numfuse.passes.runner import is_verifying

_log = logging.getLogger(__package__)
_log.setLevel(_log.level or logging.INFO)  # It speaks at each capture, so only if asked by name.
_MOST_ENTRIES, _MOST_BYTES = 16, 4 << 20  # Under one key. The newest may be larger by itself.
# Only a later attempt asks about these, and their subjects belong to one process.
_FOR_ATTEMPTS = (Topic.STATIC, Topic.UNMET, Topic.REPRESENTATION, Topic.UNCOPIED, Topic.UNCAPTURED)
_OF_CODE = (Topic.RECURSIVE, Topic.PEELED, Topic.INLINED)  # Only their names are kept.
_SET_MAKERS = ("set", "frozenset", "keys")
_PASSING = (RecursionError, MemoryError, OSError, ImportError)  # No guard says when these recur.
# The entries that this process has written. It reads none, so that a new `jit` captures afresh.
_written: set[bytes] = set()


class _Outcome(NamedTuple):
    """What a capture has given or raised, and what else it has changed."""

    guards: Guards
    result: Program | CaptureError
    is_miss: bool  # Whether a refusal is raised with the guards.
    wasted: int
    steps: int
    resizes: int


@dataclasses.dataclass
class Verdict:
    """Stores that a program was too small to pay, so that the next process need not load its graph.

    `judge` is plain data that stands for whoever decides. Without one, no verdict is used.
    """

    judge: object = None
    store: Callable[[Miss], None] | None = None  # Capture sets it, if it has stored the program.


def capture(call: Invocation, strict: bool, growth: Growth, verdict: Verdict) -> Program:
    """As `frontend.program.capture`."""
    start, describer, key = len(call.flat.items), Describer(), None
    if disk.directory() is not None and not call.flat.examples:
        with _optional("is not looked for", call):
            key = _key(describer, call, (strict, growth.resizes))
    found = _load(key, describer, call, verdict.judge) if key else None
    _log.debug("`%s` is %s", _name(call), "loaded" if found else "captured")
    if key is None:
        return capturing.capture(call, strict, growth)
    if found:
        call.budget.wasted, call.budget.steps = found.wasted, found.steps
        growth.recall(found.resizes)
        if isinstance(found.result, Program):
            return found.result
        raise Miss(found.result, found.guards) if found.is_miss else found.result

    def keep(
        guards: Any, result: Program | CaptureError, is_miss: bool = False, judge: object = None
    ) -> bool:
        changes = call.budget.wasted, call.budget.steps, growth.resizes
        outcome = _Outcome(guards, result, is_miss, *changes)
        with _optional("is not stored", call):
            _store(key, describer.copy(), call, start, outcome, seen, judge)
            return True
        return False

    def keep_verdict(miss: Miss) -> None:
        if call.budget.dear_calls.keys() == dear_calls:  # No entry holds a change to these.
            keep(miss.guards, miss.refusal, True, judge)

    with visits.recording() as seen:
        try:
            program = capturing.capture(call, strict, growth)
        except (Miss, CaptureError) as error:
            is_passing = any(isinstance(cause, _PASSING) for cause in _causes(error))
            if call.may_miss and seen.guards and not (seen.lacks_source or is_passing):
                if isinstance(error, Miss):
                    keep(error.guards, error.refusal, is_miss=True)
                else:  # It is about all the attempts, or about a finished graph.
                    keep(seen.guards, error)
            raise
    judge, dear_calls = verdict.judge, set(call.budget.dear_calls)
    if keep(program.guards, _trimmed(program)) and judge and not _calls_back(program):
        verdict.store = keep_verdict
    return program


@contextlib.contextmanager
def _optional(otherwise: str, call: Invocation) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's objects may be anything, and nested to any depth.
        if _log.isEnabledFor(logging.DEBUG):
            is_expected = isinstance(error, Indescribable | entries.Stale)
            _log.debug("`%s` %s: %s", _name(call), otherwise, repr(error), exc_info=not is_expected)


def _name(call: Invocation) -> str:
    return getattr(call.flat.items[0], "__name__", "main")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _key(describer: Describer, call: Invocation, settings: object) -> str:
    flat, budget = call.flat, call.budget
    fields = (field.name for field in dataclasses.fields(call))
    asked = [(name, getattr(call, name)) for name in fields if name not in ("flat", "budget")]
    spent = budget.wasted, budget.steps, [name for name, _ in budget.dear_calls]
    inputs = list(map(describer.of_input, flat.items, flat.guard_keys))
    parts = (
        asked,
        settings,
        spent,
        _extents(flat),
        _surroundings(),
        inputs,
        describer.of(tuple(_taught())),
    )
    return f"capture {digest(parts)}"


def _extents(flat: FlatInputs) -> object:
    """Which sizes and numbers are to be run-time values. If none is, the arguments' sizes.

    Guards check all of this. In the key, it keeps apart the programs that accept one call.
    """
    if not (flat.dynamic or flat.widening):
        return [extents_of(flat.items[at]) for at in flat.arrays()]
    widening = flat.widening or Widening()
    numbers = [(name, label) for (name, _), label in widening.numbers.items()]
    labels = [*flat.dynamic.values(), *widening.arrays.values()]
    return numbers, labels, list(map(flat.labels, flat.arrays()))


def _surroundings() -> object:
    """The settings of the process that bear on capture, or on the calls that it folds."""
    numbers = decimal.getcontext()
    traps = (signal for signal, is_on in numbers.traps.items() if is_on)
    return (
        (sys.flags.optimize, sys.getrecursionlimit(), sys.get_int_max_str_digits()),
        (np.get_printoptions(), numbers.prec, numbers.rounding, numbers.Emin, numbers.Emax),
        (numbers.capitals, numbers.clamp, sorted(one.__name__ for one in traps)),
        is_verifying(),
    )


def _taught() -> Iterator[tuple[Any, Callable[..., Any]]]:
    """What `nf.implements` has registered. Any other lowering of the user's runs unguarded."""
    if lowerings.EXTENDERS:
        raise Indescribable(f"the lowerings of {sorted(lowerings.EXTENDERS)}")
    for function, lowering in lowerings.FUNCTIONS.copy().items() if lowerings.revision else ():
        replacement: Any = lowering.function
        if lowering.is_taught and hasattr(replacement, "equivalent"):  # A ufunc's has none.
            yield function, replacement.equivalent.function


def _load(key: str, describer: Describer, call: Invocation, judge: object) -> _Outcome | None:
    flat, start = call.flat, len(call.flat.items)
    for entry in records.parted(disk.load(key) or b""):
        if _written and _checksum(entry) in _written:
            continue
        with _optional("has an entry that does not fit", call):
            found: _Outcome = entries.read(describer.copy(), flat, entry, judge)
            if isinstance(program := found.result, Program):
                if memory.overlaps(flat.items, program.arrays, program.written) != program.groups:
                    raise entries.Stale("the arrays that overlap")
                if program.decisions.may_break:
                    program.decisions.dear_calls = dict(call.budget.dear_calls)
                program.graph.name = _name(call)
            return found
        flat.truncate(start)
    return None


def _trimmed(program: Program) -> Program:
    old = program.decisions
    new = dataclasses.replace(old, fallbacks={}, log=[], needs=set(), dear_calls={})
    new.for_inlining = []
    for topic in Topic:
        if topic in _OF_CODE:
            new[topic].update(dict.fromkeys(code.co_qualname for code in old[topic]))
        elif topic not in _FOR_ATTEMPTS:
            new[topic].update(old[topic])
    return dataclasses.replace(program, decisions=new)


def _calls_anything(outcome: _Outcome) -> bool:
    """Whether it rests on all that some host call could reach: see `boundary.sharing`."""
    if not isinstance(program := outcome.result, Program):
        return not outcome.is_miss
    return _calls_back(program)


def _calls_back(program: Program) -> bool:
    nodes = program.graph.walk() if program.host_calls else ()
    functions = (getattr(node.op, "function", None) for node in nodes)
    return any(isinstance(one, Callback) and one.effect is None for one in functions)


def _has_sets(flat: FlatInputs, seen: Visits) -> bool:
    codes = [code for one in seen.functions.values() for code in records.codes_in(one.__code__)]
    held = (*flat.items, *(constant for code in codes for constant in code.co_consts))
    steps = (step for code in codes for step in dis.get_instructions(code))
    return any(map(visits.has_own_order, held)) or any(
        step.opname == "BUILD_SET" or (step.opcode in dis.hasname and step.argval in _SET_MAKERS)
        for step in steps
    )


def _require_described(describer: Describer, seen: Visits) -> None:
    """Code that runs without hooks leaves no guards on the methods that it calls."""
    for code in seen.unhooked.values():
        if describer.number(code) is None:
            raise Indescribable(f"Python itself has called `{code.co_qualname}`")
    for item in describer.objects if seen.lacks_source else ():
        if issubclass(type(item), type | ModuleType) and is_users(item):
            raise Indescribable(f"code without source may read anything in `{item.__name__}`")
        if is_volatile(item):
            raise Indescribable("code without source may read a file or a clock")


def _store(
    key: str,
    describer: Describer,
    call: Invocation,
    start: int,
    outcome: _Outcome,
    seen: Visits,
    judge: object,
) -> None:
    if sys.getprofile() is not None:  # See `Session.expose`.
        raise Indescribable("a profiler may have hidden calls from capture")
    if seen.objection:
        raise Indescribable(seen.objection)
    if seen.warnings:
        raise Indescribable("capture has issued a warning")
    if seen.lacks_source and _has_sets(call.flat, seen):
        raise Indescribable("code without source may depend on the order of a set")
    is_open = _calls_anything(outcome)
    visited = seen.functions.values()
    entry = entries.write(
        describer, call.flat, start, outcome.guards, visited, is_open, outcome, judge
    )
    _require_described(describer, seen)
    _written.add(_checksum(entry))
    kept, size = [entry], 0
    for other in records.parted(disk.load(key) or b""):
        if (
            entries.head_of(other) != entries.head_of(entry)
            and (size := size + len(other)) < _MOST_BYTES
        ):
            kept.append(other)
    disk.store(key, records.joined(kept[:_MOST_ENTRIES]))


def _checksum(entry: bytes) -> bytes:
    return hashlib.sha256(entry).digest()
