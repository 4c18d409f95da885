"""A trace, together with what capture adds to it: the inputs, and a watch on unhooked code."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend import visits
from numfuse.frontend.boundary import unsourced
from numfuse.frontend.boundary.classes import Classes
from numfuse.frontend.boundary.inputs import Inputs
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.boundary.snapshots import Snapshots
from numfuse.frontend.boundary.sources import Fact
from numfuse.frontend.containers.growth import Growth
from numfuse.frontend.control.exceptions import NOT_THE_USERS, ExceptionLowering
from numfuse.frontend.decisions import Decisions, SharedBudget
from numfuse.frontend.origins import is_user_frame, is_users
from numfuse.frontend.rewrite import functions, source
from numfuse.frontend.trace import Trace, active, current, refuse
from numfuse.frontend.values.structures import Standin
from numfuse.ir.graph import Value, current_region
from numfuse.ir.location import Location

_CALLERS = (functools.partial, operator.methodcaller, operator.attrgetter, collections.defaultdict)
_ASKED_FOR = ("__init__", "__post_init__", "__call__", "__repr__", "__str__")
_SLOTS = (GetSetDescriptorType, MemberDescriptorType)


@dataclass(frozen=True)
class Invocation:
    """A function and its arguments, flattened in that order. Keyword arguments come last."""

    flat: FlatInputs
    names: Sequence[tuple[str, bool]]  # For each of them: its name, and whether it is static.
    keywords: Sequence[str]
    changed: list[Any] | None = None  # For a rehearsal: to be filled with the inputs it changes.
    is_export: bool = False  # Whether all parameters are kept, and the results are plain leaves.
    may_miss: bool = False  # Whether a `Miss` is raised as itself, or else as its refusal.
    has_snapshots: bool = True
    takes_views: bool = False  # Whether the back end works on strided arrays where they lie.
    is_host: bool = False  # Whether the back end can take strings and hash tables of any size.
    budget: SharedBudget = field(default_factory=SharedBudget)


Capture = Callable[[Invocation, bool, Growth], object]


def _recursion_limit(function: object) -> int:
    return sys.getrecursionlimit()


class Session(Trace):
    inputs: Inputs
    snapshots: Snapshots | None = None  # Unless the graph is only for StableHLO, or to be examined.

    def __init__(self, call: Callable[..., Any], decisions: Decisions, capture: Capture) -> None:
        super().__init__(call, decisions, ExceptionLowering())
        self.capture = capture  # Of another function, apart from this one.
        self.defined: dict[int, tuple[FunctionType, int]] = {}  # By id: the key of its tree.
        self.generators: list[Generator[Any, Any, Any]] = []
        self.saved_modes: list[Any] = []  # What `np.seterr` and `np.geterr` have returned.
        self._watched: set[type] = set()

    @functools.cached_property
    def classes(self) -> Classes:
        return Classes(self.inputs)

    def original(self, item: Any) -> Value | None:
        position = self.inputs.positions.get(id(item))
        return None if position is None else self.inputs.boxed(position)

    def snapshot(self, starts_iteration: bool = False) -> None:
        if self.snapshots and not self.is_at_root and current_region() is self.scope:
            if not any(scope.is_subgraph for scope in self.scope.chain()):
                self.snapshots.take(starts_iteration)

    def recursion_limit(self) -> int:
        self.inputs.note_once(Fact(0, _recursion_limit), "sys.getrecursionlimit()")
        return super().recursion_limit()

    def plain_function(self, item: Any) -> Callable[..., Any] | None:
        if id(item) not in self.defined:
            return None
        node = self.inputs.definitions[self.defined[id(item)][1]]
        if self.decisions.may_break and functions.is_annotated(node):
            message = f"`{item.__name__}` has annotations, which Python may look at"
            raise refuse(message, "define it outside the compiled function")
        return functions.plain_maker(item, node, item.__globals__.owner)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.getprofile()
        try:
            yield
        finally:
            if self._watched and sys.getprofile() == self._on_event:
                sys.setprofile(before)

    @contextlib.contextmanager
    def closing_if_abandoned(self) -> Iterator[None]:
        """Left to the collector, generators' `finally` blocks would run later, and for real."""
        try:
            yield
        except BaseException:
            for generator in self.generators[::-1]:
                with contextlib.suppress(Exception, *NOT_THE_USERS):
                    generator.close()
            raise

    def watch(self, cls: type) -> None:
        """Python itself calls some methods, as `sorted` calls `__lt__`, and those have no hooks."""
        if is_users(cls) and cls not in self._watched:
            self._watched.add(cls)
            if self.is_exposed or _has_implicit_methods(cls):
                self.expose()

    def watch_collection(self, cls: type, name: str) -> None:
        self.classes.watch_collection(cls, name)

    def expose(self) -> None:
        """Watch every call from now on. That makes capture five times slower, so it starts late."""
        self.is_exposed = True
        if self._watched and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def hand_over(self, items: Iterable[Any]) -> None:
        """Code without hooks may call these."""
        if not self.is_exposed and any(map(_may_run_methods, items)):
            self.expose()

    def note_reached(self, item: Any) -> None:
        """Code without hooks may do anything with this."""
        if not self.is_exposed and (_has_methods(item) or _may_run_methods(item)):
            self.expose()

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event != "call" or type(frame.f_globals) is not dict or not is_user_frame(frame):
            return
        code = frame.f_code
        receiver = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if type(receiver) in self._watched and active() is self:
            visits.note_unhooked(code)
            if not (unsourced.is_harmless(frame, self.inputs) and self._guards(frame)):
                raise CaptureError(
                    f"`{code.co_qualname}` is called by Python itself or by code with no source, "
                    "so numfuse cannot follow the outside state that it uses",
                    Location(code.co_filename, code.co_firstlineno, code.co_name),
                    "call it by name from a function that is in a file or a notebook cell",
                )

    def _guards(self, frame: FrameType) -> bool:
        """Guard what an unhooked method may read from classes. False if some of it is mutable."""
        codes = [frame.f_code, *source.within(frame.f_code)]
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        used = list(frame.f_locals.values())
        for name in filter(frame.f_globals.__contains__, names):
            self.inputs.watch(frame.f_globals, name, name)
            used.append(frame.f_globals[name])
        classes = dict.fromkeys(item if isinstance(item, type) else type(item) for item in used)
        return not any(any(self.classes.unguarded(cls, names)) for cls in classes)


def _has_methods(item: Any) -> bool:
    return type(item) is not FunctionType and not isinstance(item, Standin) and is_users(item)


def _may_run_methods(item: Any) -> bool:
    if type(item) is MethodType:
        return is_users(item.__self__)
    return type(item) in _CALLERS or (callable(item) and _has_methods(item))


def _has_implicit_methods(cls: type) -> bool:
    """Whether Python may run code of this class that nothing has asked it to."""
    return not cls.__module__.startswith("numfuse.") and any(
        _is_implicit(name, member)
        for base in filter(is_users, cls.__mro__)
        for name, member in vars(base).items()
    )


def _is_implicit(name: str, member: Any) -> bool:
    if name in _ASKED_FOR or isinstance(member, _SLOTS):
        return False
    if type(member) is property:
        return name.startswith("__")
    if not isinstance(member, FunctionType | staticmethod | classmethod):
        return hasattr(type(member), "__get__") or (name.startswith("_") and callable(member))
    is_special = name.startswith("__") or (name.startswith("_") and name.endswith("_"))
    return is_special and not functions.is_generated(getattr(member, "__wrapped__", member))


def session() -> Session:
    trace = current()
    assert isinstance(trace, Session)
    return trace
