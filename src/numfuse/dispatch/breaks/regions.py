"""A site's life: it waits until its statements are hot, then compiles as many as it can.

Take `a = f(x); b = a * a + x; plot(b); c = g(b)`. The site before the first statement captures all
four, and is refused in the third. That becomes a *boundary*, and the site compiles the first two.
The site before `plot(b)` is refused in its own statement, and turns itself off. The last one
compiles `c = g(b)`. Capture works on stand-ins, so a refusal has changed nothing.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple, Protocol, TypeAlias

from numfuse.dispatch import error_modes
from numfuse.dispatch.breaks import heat, lifetimes, payoff
from numfuse.dispatch.breaks.constants import Constants
from numfuse.dispatch.breaks.observers import Observer
from numfuse.dispatch.misses import Misses, Policy
from numfuse.dispatch.options import Options
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.misses import Miss
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.breaks import direct, drivers
from numfuse.frontend.breaks.drivers import RESULT, RETURNED, Anatomy, Position
from numfuse.frontend.breaks.outlining import Outlined, outline
from numfuse.frontend.decisions import SharedBudget, Topic
from numfuse.frontend.origins import is_internal_frame
from numfuse.frontend.program import Program
from numfuse.frontend.rewrite.scopes import read_names
from numfuse.ir.location import Location

_log = logging.getLogger(__name__)
Cells: TypeAlias = Mapping[str, CellType]
_MOST_CAPTURES = 6
_WORTH_A_COMPILE = 20_000_000  # A gain at each run for which it pays to compile each case.
_CAPTURE_WORK = 600  # A capture counts once more for each this many operations.
_RUNS_WATCHED = 4096
_SPARE_MISSES = 16  # A region that misses this much more often than it hits is given up.
_HITS_FOR_DIRECT = 64  # After these, a function that is one region gets a direct driver.
_FRAMES_TO_COMPILE = 250


def has_stack_to_compile() -> bool:
    """Deep in a recursion, compiling would raise a RecursionError that Python would not."""
    try:
        sys._getframe(max(sys.getrecursionlimit() - _FRAMES_TO_COMPILE, 0))
    except ValueError:
        return True
    return False


class Compiled(Protocol):
    def __call__(self, /, *args: Any) -> Any: ...

    def cache_info(self) -> tuple[int, int]: ...


class Owner(Protocol):
    """The function that a site belongs to."""

    anatomy: Anatomy
    namespace: dict[str, Any]
    options: Options
    observer: Observer
    budget: SharedBudget
    constants: Constants

    def compiled(self, function: FunctionType, options: Options, policy: Policy) -> Compiled: ...

    def turned_off(self, refusal: CaptureError | None) -> None: ...

    def go_direct(self, site: RegionSite, outlined: Outlined) -> None: ...


class Refused(NamedTuple):
    """What a region returns in place of running."""

    refusal: CaptureError


@dataclasses.dataclass
class Run:
    """What the sites of one run of statements share."""

    sites: dict[int, RegionSite] = dataclasses.field(default_factory=dict)
    boundaries: set[int] = dataclasses.field(default_factory=set)


class _RegionPolicy(Misses):
    """What one region asks before it captures. Its site decides.

    A thread may still be in a region that the site has replaced. It captures nothing more there.
    """

    def __init__(self, site: RegionSite, budget: SharedBudget) -> None:
        super().__init__(budget)
        self._site = site

    def admit(self, program: Program, flat: FlatInputs) -> None:
        self._site.admit(program, flat)

    def note(self, program: Program) -> None:
        self._site.note(program)

    def may_miss(self, flat: FlatInputs) -> bool:
        return True

    def recall(self, key: Hashable, flat: FlatInputs) -> CaptureError | None:
        if not self._site.is_current(self):
            return CaptureError("this region has been replaced")
        return super().recall(key, flat)

    def known(self, key: Hashable, flat: FlatInputs, args: Sequence[Any]) -> CaptureError | None:
        return self.recall(key, flat) or self._site.objection(args)

    def remember(self, key: Hashable, miss: Miss) -> None:
        self._site.count_capture()
        super().remember(key, miss)

    def run(self, refusal: CaptureError, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Refused:
        return Refused(refusal)


class RegionSite:
    """It chooses its region's extent, and whether each capture is worth making."""

    def __init__(self, owner: Owner, position: Position, run: Run) -> None:
        self._owner, self._run, (self._all, self._start) = owner, run, position
        run.sites[self._start] = self
        run.boundaries.add(len(self._all))
        self._lock = threading.RLock()  # For changes of extent. It is never held while code runs.
        self.cell = CellType(owner.observer.untimed(self._count))  # Drivers call what is in it.
        self.region: Compiled | None = None
        self._policy: _RegionPolicy | None = None  # The latest region's.
        self.refusal: CaptureError | None = None  # Why it is off.
        self._stop = len(self._all)
        self._wait: int | None = None
        self._parameters: Sequence[str] = ()
        self._unbound: frozenset[str] = frozenset()
        self._captures = self._misses = self._scale = 0

    @property
    def statements(self) -> Sequence[ast.stmt]:
        return self._all[self._start : self._stop]

    @property
    def is_native(self) -> bool:
        return self.region is not None and self.region.cache_info()[0] > 0

    @property
    def has_run(self) -> bool:
        return self._wait is not None or self.refusal is not None

    def is_promising(self, is_patient: bool) -> bool:
        """Whether it is native or warming up. With patience, a loop not yet reached counts too."""
        if self.refusal:
            return False
        return self._wait is not None or (is_patient and drivers.has_loop(self.statements))

    def _count(self, cells: Cells) -> int:
        """Its first run, which finds how many are to go by before it is captured."""
        if not has_stack_to_compile():
            return 0
        with self._lock:
            if self.refusal:
                return 0
            if is_first := self.region is None:  # Or else another thread has just made it.
                self._stop = self._next_boundary()
        if is_first and not self._is_hot(cells):
            return 0
        try:
            return self._outline(cells)
        except BaseException as error:
            _hide_entry(error)
            raise

    def _is_hot(self, cells: Cells) -> bool:
        """If not, the site is off, or asleep until it is."""
        read, namespace = read_names(self._all[self._start]), self._owner.namespace
        local = read & self._owner.anatomy.variables.all
        given = [*_contents(cells, local).values(), *map(namespace.get, read - local)]
        is_eager = self._owner.observer.is_eager
        if not (is_eager or heat.may_pay(self.statements, given)):
            self.turn_off(payoff.TooSmall("there is no array work here", self._where()))
            return False
        inputs, recurs = self._inputs(cells), self._owner.anatomy.is_recursive
        self._wait = wait = heat.runs_until_hot(self.statements, inputs.values(), recurs)
        if wait > 1 and not is_eager:
            self._sleep(wait - 1, self._outline)
            return False
        return True

    def _sleep(self, runs: int, then: Callable[[Cells], int]) -> None:
        """Say 0 for so many runs. `next(answers, cells)` does, and needs no frame of Python's."""

        def wake() -> int:
            with self._lock:
                if self.cell.cell_contents is asleep:
                    self.cell.cell_contents = then
            return 0

        # Threads may share these iterators, as they may not share a `chain`.
        is_last = map(runs.__le__, itertools.count(1))
        answers = map(collections.defaultdict(wake, {False: 0}).__getitem__, is_last)
        asleep = functools.partial(next, answers)
        with self._lock:
            if self.region is None and self.cell.cell_contents is not None:
                self.cell.cell_contents = asleep

    def _next_boundary(self) -> int:
        return min(at for at in tuple(self._run.boundaries) if at > self._start)

    def _outline(self, cells: Cells, is_again: bool = False) -> int:
        if not has_stack_to_compile():
            return 0
        with self._owner.observer.compiling(), self._lock:
            if is_again or (self.region is None and not self.refusal):  # Else a thread was first.
                self._install(cells)
            enter: Callable[[Cells], int] | None = self.region and self.cell.cell_contents
        try:
            return enter(cells) if enter else 0
        except BaseException as error:
            _hide_entry(error)
            raise

    def _install(self, cells: Cells) -> None:
        owner, anatomy = self._owner, self._owner.anatomy
        self._stop = stop = self._next_boundary()
        statements = self._all[self._start : stop]
        values = _contents(cells, anatomy.variables.mentioned(statements))
        kept = lifetimes.holders(statements, values)
        parameters = anatomy.variables.interface(statements, self._unbound, kept).parameters
        self._unbound |= frozenset(parameters) - values.keys()
        interface = anatomy.variables.interface(statements, self._unbound, kept)
        outlined = outline(statements, interface, anatomy.code, anatomy.global_names)
        code = outlined.caller if outlined.code.co_freevars else outlined.code
        options = dataclasses.replace(owner.options, static=frozenset(), dynamic={})
        self._parameters = interface.parameters
        self._policy = policy = _RegionPolicy(self, owner.budget)
        self.region = owner.compiled(FunctionType(code, owner.namespace), options, policy)
        names: dict[str, Any] = {"region": self.region, "namespace": owner.namespace}
        names |= {"outline": self._outline, "refused": functools.partial(self._refused, policy)}
        if direct.is_whole(anatomy, statements):
            names["hits"] = itertools.count(1)
            names["go_direct"] = functools.partial(owner.go_direct, self, outlined)
        self.cell.cell_contents = _entry(outlined, stop, names)

    def is_current(self, policy: _RegionPolicy) -> bool:
        return self.region is not None and policy is self._policy

    def _refused(self, policy: _RegionPolicy, refusal: CaptureError, cells: Cells) -> int:
        """Returns what the site says to its driver. Of many threads, the first makes any change."""
        with self._lock:
            if self.is_current(policy) and not self._retreat(refusal, cells):
                return 0
            enter: Callable[[Cells], int] | None = self.cell.cell_contents
        return enter(cells) if enter else 0

    def _retreat(self, refusal: CaptureError, cells: Cells) -> bool:
        """Returns whether there are fewer statements to try."""
        assert self.region is not None
        self._misses += 1
        compiles, hits = self.region.cache_info()
        if compiles or not error_modes.are_quiet():
            if self._misses > _SPARE_MISSES + hits:
                self.turn_off(refusal)
        elif isinstance(refusal, payoff.TooSmall):
            return self._too_small(refusal, cells)
        else:
            culprit = self._culprit(refusal)
            culprit = (self._start + self._stop) // 2 if culprit is None else culprit
            if culprit != self._start:
                self._shorten({culprit})
                return True
            self.turn_off(refusal)
        return False

    def _shorten(self, boundaries: set[int]) -> None:
        self._run.boundaries |= boundaries
        self.region, self._wait, self._captures = None, None, 0
        self.cell.cell_contents = self._count

    def _too_small(self, refusal: CaptureError, cells: Cells) -> bool:
        places = range(self._start, self._stop)
        loops = [at for at in places if drivers.has_loop(self._all[at : at + 1])]
        if not loops:  # No part would pay either.
            for site in filter(None, map(self._run.sites.get, places)):
                if not site.is_native:
                    site.turn_off(refusal)
        elif len(places) > 1:  # A loop alone has fewer inputs to check.
            self._shorten({*loops, *(at + 1 for at in loops)})
            return True
        else:
            self.region, self.refusal = None, refusal
            self._scale, self._wait = heat.scale(self._inputs(cells).values()), 0
            self.cell.cell_contents = self._watch
        return False

    def _watch(self, cells: Cells) -> int:
        """A loop that was too short to pay is tried again if its inputs grow, for a while."""
        self._wait = runs = 2 * (self._wait or 0) + 1
        if heat.scale(self._inputs(cells).values()) >= 2 * self._scale:
            self.refusal, self._captures = None, 0
            return self._outline(cells)
        if runs > _RUNS_WATCHED and self.refusal:
            self.turn_off(self.refusal)
        elif runs > 1:
            self._sleep(runs // 2, self._watch)
        return 0

    def _inputs(self, cells: Cells) -> dict[str, Any]:
        return _contents(cells, self._owner.anatomy.variables.mentioned(self.statements))

    def avoid(self, refusal: CaptureError) -> None:
        """The whole function has met this refusal, so its first region need not meet it again."""
        if (culprit := self._culprit(refusal)) == self._start:
            self.turn_off(refusal)
        elif culprit is not None:
            with self._lock:
                self._run.boundaries.add(culprit)

    def _culprit(self, refusal: CaptureError) -> int | None:
        """The statement in which capture was refused, if that is known."""
        code = self._owner.anatomy.code
        # What follows an early exit is captured inside it, so the innermost frame tells.
        for place in (refusal.where, *refusal.callers[::-1]):
            if place and (place.file, place.function) == (code.co_filename, code.co_name):
                for at, statement in enumerate(self.statements, self._start):
                    if statement.lineno <= place.line <= (statement.end_lineno or 0):
                        return at
        return None

    def turn_off(self, refusal: CaptureError) -> None:
        _log.debug("line %d runs in Python: %s", self.statements[0].lineno, refusal.message)
        with self._lock:
            self.cell.cell_contents, self.region, self.refusal = None, None, refusal
            self._policy = None
        self._owner.turned_off(refusal)

    def _unsteady(self) -> CaptureError:
        message = "the shapes, types or constants that these lines use keep changing"
        return CaptureError(message, self._where(), "keep them the same from run to run")

    def note(self, program: Program) -> None:
        self._captures += len(list(program.graph.walk())) // _CAPTURE_WORK

    def objection(self, args: Sequence[Any]) -> CaptureError | None:
        """A reason not to capture a call that is new to the region."""
        if self._captures >= _MOST_CAPTURES:
            return self._unsteady()
        if not has_stack_to_compile():
            return CaptureError("the recursion is too deep here to compile", self._where())
        if self._owner.constants.has_new_length(self._parameters, args):
            return self._unsteady()
        return None

    def admit(self, program: Program, flat: FlatInputs) -> None:
        payoff.check(program, flat)
        if payoff.saving(program, flat) < _WORTH_A_COMPILE:
            self._owner.constants.admit(program, flat, self._parameters, self.statements[0])
        has_chosen = (
            program.decisions[Topic.TRACKS_ADDRESSES] or program.decisions[Topic.KEEPS_VIEWS]
        )
        if has_chosen and _tests_identity(self._owner.anatomy.tree):
            message = "compiled code makes a new view for each variable, which `is` could tell"
            raise CaptureError(message, self._where(), "compare positions instead")
        self.count_capture()

    def count_capture(self) -> None:
        self._captures += 1

    def _where(self) -> Location:
        code = self._owner.anatomy.code
        return Location(code.co_filename, self.statements[0].lineno, code.co_name)


def _tests_identity(tree: ast.AST) -> bool:
    """Whether it asks if two things are one object, where neither is a constant such as None."""
    return any(
        isinstance(node, ast.Compare)
        and any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops)
        and not any(isinstance(side, ast.Constant) for side in (node.left, *node.comparators))
        for node in ast.walk(tree)
    )


def _contents(cells: Cells, names: Iterable[str]) -> dict[str, Any]:
    return {name: cells[name].cell_contents for name in names if not _is_empty(cells[name])}


def _is_empty(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False


def _hide_entry(error: BaseException) -> None:
    """A handler in the driver may show the traceback."""
    entry = error.__traceback__
    while entry and is_internal_frame(entry.tb_frame):
        entry = entry.tb_next
    error.__traceback__ = entry or error.__traceback__


def _entry(outlined: Outlined, stop: int, names: dict[str, Any]) -> Callable[[Cells], int]:
    """A function that moves values between a driver's cells and the region, with no loop."""
    interface = outlined.interface

    def contents(variables: Sequence[str]) -> str:
        return "".join(f"cells[{name!r}].cell_contents, " for name in variables)

    closure = "".join(f"cells[{name!r}], " for name in outlined.code.co_freevars)
    # It is made once for each call of the driver, and kept among its cells.
    made = f"cells.setdefault(key, FunctionType(code, namespace, None, None, ({closure})))"
    function = f"cells.get(key) or {made}, " if closure else ""
    lines = [
        f"try: arguments = ({function}{contents(interface.parameters)})",
        "except ValueError: arguments = None",
        "if arguments is None: return outline(cells, True)",
        "results = region(*arguments)",
        "if type(results) is Refused: return refused(results.refusal, cells)",
    ]
    if "go_direct" in names:
        lines += [f"if next(hits) == {_HITS_FOR_DIRECT}: go_direct()"]
    if outlined.returns:
        lines += [
            f"if results[0]: cells[{RESULT!r}].cell_contents = results[1]; return {RETURNED}",
            "results = results[2:]",
        ]
    lines += [f"({contents(interface.results)}) = results"]
    lines += [f"del cells[{name!r}].cell_contents" for name in interface.released]
    text = "\n  ".join(["def enter(cells):\n try:", *lines, f"return {stop}"])
    text += "\n except BaseException as error: hide(error); raise"
    names |= {"FunctionType": FunctionType, "Refused": Refused, "code": outlined.code}
    names |= {"hide": _hide_entry, "key": object()}
    exec(compile(text, __file__, "exec"), names)
    enter: Callable[[Cells], int] = names["enter"]
    return enter
