"""The state of one attempt at capturing a function."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeAlias

from numfuse.errors import CaptureError
from numfuse.frontend.decisions import Decisions, Topic
from numfuse.frontend.origins import is_user_frame, user_location
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Effect, Node, Primitive, Region, Value, building
from numfuse.ir.location import Location
from numfuse.ir.meshes import Grid
from numfuse.ops.effects import Snapshot

HOOKS = "_nf_"  # The global under which rewritten code finds `frontend.python.hooks`.
MOST_NODES = 60_000
_MOST_NODES_WITH_BREAKS = 20_000  # Where Python may run the call instead.
_ARRAY_SIZE = 4  # An operation on arrays takes this many times as long to compile.
# Unrolling this far, and into this many nodes, is preferred to a hash table.
SHORT_LOOP, SMALL_LOOP = 64, 5000
LONG_LOOP = 100_000  # From here on, a key that is only the index is refused.

Site: TypeAlias = Hashable  # A branch or loop in the source, as reached by one chain of calls.
Leaf: TypeAlias = Hashable  # A Python scalar among the inputs, named alike in every attempt.


def tick() -> int:
    """The time, on the clock that numbers values: whatever is made later has a larger one."""
    return Symbol().serial


class HostUse(NamedTuple):
    name: str
    where: Location | None
    is_explicit: bool  # The user asked for it, and needs no warning.
    is_output: bool = False  # Nor does printing or logging.
    is_unavoidable: bool = False  # Nor does what has no native form, such as reading a clock.
    # Those of a solver, and how often it usually calls each: see `control.subprograms`.
    callbacks: tuple[tuple[Region, int], ...] = ()


class Slot(Protocol):
    """A place that the user's code can change. `key` identifies it."""

    @property
    def key(self) -> Hashable: ...

    @property
    def birth(self) -> int: ...

    def get(self) -> Any: ...

    def set(self, state: Any, /) -> None: ...


class PartlyRead(Protocol):
    """An input of which only some parts have been read: see `boundary.unread`."""

    def read(self, key: Any, /) -> None: ...

    def read_whole(self) -> None: ...

    def measure(self, function: Callable[[Any], Hashable], /) -> None: ...

    def before_store(self, key: Any, /) -> None: ...

    def changes(self) -> dict[Any, Any]: ...


@dataclass(eq=False)
class Scope(Region):
    """A region under capture. It shares equal nodes, so that equal sizes are equal values."""

    parent: Scope | None = None
    site: Site | None = None
    index: Value | None = None  # If it is a loop's body.
    # For a loop's body, and for the loops inside it: see `control.fixpoints`.
    visit: Hashable = None
    fixpoints: dict[Hashable, list[Any]] = field(default_factory=dict)
    start: int = field(default_factory=tick)
    is_open: bool = True
    waits: CaptureError | None = None  # If it is a loop's body: see `control.flags`.
    can_fail: bool = False  # Whether it may end early, on the way to a `try` around it.
    is_split: bool = False  # Whether it is what follows a check inside a `try`.
    is_subgraph: bool = False  # Whether a transform will rewrite it.
    containers: collections.Counter[Hashable] = field(default_factory=collections.Counter)
    shared: dict[tuple[Primitive, tuple[Value, ...]], Node] = field(default_factory=dict)
    # The state that each older slot had before this region first changed it.
    journal: dict[Hashable, tuple[Slot, Any]] = field(default_factory=dict)

    def existing(self, op: Primitive, operands: tuple[Value, ...]) -> Node | None:
        if op.effect or op.runs_regions:
            return None
        for scope in self.chain():
            if node := scope.shared.get((op, operands)):
                return node
        return None

    def append(self, node: Node) -> None:
        trace = current()
        for value in (*node.operands, *node.op.dim_values):
            if isinstance(value.region, Scope) and not value.region.is_open:
                raise refuse(
                    "a value is used after the branch or loop that made it, by way of something "
                    "that numfuse cannot follow, such as a function or an iterator",
                    "keep the value in a variable, list, dict or attribute",
                )
        exceptions = trace.exceptions
        if (exceptions.handlers or exceptions.handled is not None) and exceptions.intercept(node):
            return
        if _may_end_call(node):
            trace.snapshot()
        trace.nodes += not isinstance(node.op, Snapshot)
        trace.size += _ARRAY_SIZE if node.regions or any(x.ndim for x in node.results) else 1
        trace.decisions.work += 1
        if trace.nodes > _MOST_NODES_WITH_BREAKS and trace.nodes > trace.most_nodes():
            raise trace.too_large()
        self.nodes.append(node)
        self.shared[node.op, node.operands] = node

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


def _may_end_call(node: Node) -> bool:
    """Whether it has an exit. Those in a region that capture made have been seen to already."""
    if not node.regions:
        return node.op.effect is Effect.ORDERED or bool(node.op.raises)
    return not isinstance(node.regions[0], Scope) and (
        bool(node.op.trips(node))
        or any(_may_end_call(inner) for region in node.regions for inner in region.nodes)
    )


class Trace:
    """`call` is how tracers hand over whatever is done to them: see `frontend.python.calls`."""

    def __init__(self, call: Callable[..., Any], decisions: Decisions, exceptions: Any) -> None:
        self.call = call
        self.exceptions = exceptions  # See `control.exceptions.ExceptionLowering`.
        self.callers_exception = sys.exception()  # The one being handled around this call.
        self.decisions = decisions
        self.root = self.scope = Scope()
        self.nodes = 0
        self.is_exposed = False  # Whether a user's method may run without hooks: see `Session`.
        self.size = 0  # How much has been captured: see `budget`.
        self.copies = 1  # How many the open unrolled loops are expected to make.
        self.recursions: dict[object, tuple[int, int]] = {}  # By code: the size before, and calls.
        self.open_recursions: list[Any] = []  # Those with real calls: see `control.recursion`.
        self.reentries: dict[CodeType, tuple[object, int]] = {}  # The latest's arguments and time.
        self.calling: list[CodeType] = []  # The functions being captured, outermost first.
        self.library_calls: int | None = None  # How many more, while inside a library's source.
        self.mesh: Grid | None = None  # Set by whatever shards a value.
        self.error_modes: dict[str, Any] = {}  # Those set by the open `np.errstate` blocks.
        # Inside `warnings.catch_warnings`: the calls that have added filters, and its region.
        self.warning_filters: tuple[list[Callable[[], None]], Scope] | None = None
        self.scalar_inputs: dict[Value, Leaf] = {}
        self.example_values: dict[Value, Any] = {}  # The scalar inputs of the call being compiled.
        self.typical_strides: dict[Symbol, int] = {}  # See `values.layout`.
        self.host_calls: list[HostUse] = []
        # By a loop's line: the most copies made of its body, and why.
        self.unrolled_loops: dict[Location | None, tuple[int, CaptureError | str]] = {}
        self.trips: dict[Site, float] = {}  # What unrolling each site would multiply its code by.
        self.entries: dict[Site, int] = {}  # How many nodes there were when each loop's body began.
        self.raising: set[Site] = set()  # The branches of which only the false side raised.
        # By id, the constant strings that may become run-time values: each name, and if it changes.
        self.constant_texts: dict[int, list[tuple[str, bool]]] = {}
        self.most_texts = 0  # That any one `Concatenation` stands for.
        self.unrolled = 1  # How many times the code that is running now is being captured.
        # If set, it is raised rather than unroll much or refuse: see `representations.cheaply`.
        self.objection: Callable[[CaptureError], BaseException] | None = None
        self.origins: dict[int, frozenset[Site]] = {}  # By id, where each container may be from.
        self.unlisted_calls: list[tuple[HostUse, list[Any]]] = []  # See `boundary.sharing`.
        self.serials: dict[object, int] = {}  # By a view's identity: see `values.addresses`.
        # By id, each set whose hash table is not the one that Python's has, and the order of that.
        self.set_orders: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self.touched: set[int] = set()  # The ids of the objects whose slots have been changed.
        self.partial: dict[int, PartlyRead] = {}  # By the id of its stand-in.
        self.is_at_root = False
        self.searches: collections.deque[Any] = collections.deque(maxlen=8)  # In hash tables.
        self.takes_tables = False  # Whether a dict or set among the inputs may be a hash table.
        # See `addresses`. By cell: the number of its memory, or the address that it is a copy of.
        self.memories: dict[Any, int] = {}
        self.addresses: dict[Any, tuple[Any, object]] = {}
        self.bases: dict[Any, Scope] = {}  # Cells of which a part has an address, and their makers.
        self.lists_share_arrays = False  # Whether a listed array may be the caller's, or repeat.
        self.pools: dict[Any, Any] = {}  # By representation: see `heap.pools`.
        self._births: dict[int, tuple[object, int]] = {}
        self.allocations: dict[int, tuple[object, Any]] = {}  # See `storage.allocation_of`.

    def original(self, item: Any) -> Value | None:
        """A value that holds the real object, if `item` stands in for an input."""
        return None

    def plain_function(self, item: Any) -> Callable[..., Any] | None:
        """For a function defined while capturing: what makes it plain, given its cells."""
        return None

    def snapshot(self, starts_iteration: bool = False) -> None:
        """Record what the caller would see if the call ended here: see `snapshots.py`."""

    def recursion_limit(self) -> int:
        """Python's, which later calls then have to have too."""
        return sys.getrecursionlimit()

    def born(self, item: Any, is_input: bool = False) -> Any:
        """Note that `item` was made just now. What is never noted counts as older than all."""
        self._births[id(item)] = (item, -1 if is_input else tick())
        return item

    @contextlib.contextmanager
    def at_root(self) -> Iterator[None]:
        """Emit ahead of the regions that are open, as for an input that is first read in one."""
        outer = self.scope, self.is_at_root
        self.scope, self.is_at_root = self.root, True
        try:
            with building(self.root), self.exceptions.suspended():
                yield
        finally:
            self.scope, self.is_at_root = outer

    def birth(self, item: object) -> int:
        return self._births.get(id(item), (None, -1))[1]

    def touch(self, slot: Slot) -> None:
        """Call this before changing a slot, so that the region around the change sees it."""
        scope = self.scope
        self.touched.add(id(getattr(slot, "owner", None)))
        if self.exceptions.handlers:
            self.exceptions.note(slot)
        if scope.parent and slot.birth < scope.start and slot.key not in scope.journal:
            scope.journal[slot.key] = (slot, slot.get())

    def assign(self, slot: Slot, state: Any) -> None:
        self.touch(slot)
        slot.set(state)

    def note_unrolled(self, copies: int, why: CaptureError | str) -> None:
        """Only the user's own loops are kept: they call their frame directly."""
        if copies > 1 and is_user_frame(sys._getframe(2)):
            most, _ = self.unrolled_loops.get(where := user_location(), (0, ""))
            self.unrolled_loops[where] = max(most, copies), why

    def may_break_here(self) -> bool:
        """A transform needs its function whole, wherever it is called from."""
        return self.decisions.may_break and not any(one.is_subgraph for one in self.scope.chain())

    def most_nodes(self) -> int:
        return _MOST_NODES_WITH_BREAKS if self.may_break_here() else MOST_NODES

    def too_large(self) -> CaptureError:
        message = f"the function unrolls to more than {self.most_nodes():,} operations"
        for need in filter(None, map(self.decisions.static_need, self.decisions[Topic.STATIC])):
            return CaptureError(f"{message}, because {need.message}", need.where, need.hint)
        return refuse(message, "loop with `for` over a range or an array, which stays a loop")


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
active = _trace.get


def current() -> Trace:
    if trace := _trace.get():
        return trace
    raise escaped()


@contextlib.contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


def refuse(message: str, hint: str) -> CaptureError:
    """A refusal at the line that the user's code has reached."""
    return CaptureError(message, user_location(), hint)


def escaped() -> CaptureError:
    return refuse(
        "a traced value escaped from the function that was being compiled, and has no contents",
        "return the value from the compiled function, or store it in one of its arguments",
    )
