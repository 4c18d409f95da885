"""The state of one attempt at capturing a function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from numfuse.errors import CaptureError
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Effect, Node, Primitive, Region, Value
from numfuse.ir.interpreter import RegionPrimitive
from numfuse.ir.location import Location
from numfuse.ops.effects import Check
from numfuse.tracing.origins import user_location

HOOKS = "_nf_"  # The global under which rewritten code finds `capture.hooks`.
MOST_NODES = 60_000

Site: TypeAlias = Hashable  # A branch or loop in the source, as reached by one chain of calls.
Leaf: TypeAlias = Hashable  # A Python scalar among the inputs, named alike in every attempt.


def tick() -> int:
    """The time, on the clock that numbers values: whatever is made later has a larger one."""
    return Symbol().serial


class Restart(BaseException):
    """The plan has changed, so capture begins again."""


@dataclass
class Plan:
    """What earlier attempts have learned."""

    # Branches to decide and loops to unroll while capturing, each with the need that forced it.
    static_sites: dict[Site, CaptureError] = field(default_factory=dict)
    # Scalars compiled as constants. True marks those that only a shape wanted.
    pinned: dict[Leaf, bool] = field(default_factory=dict)
    # Scalars known to change from call to call, which are pinned only if Python must have them.
    varying: set[Leaf] = field(default_factory=set)


class HostUse(NamedTuple):
    name: str
    where: Location | None
    is_explicit: bool  # The user asked for it, and needs no warning.


class Slot(Protocol):
    """A place that the user's code can change. `key` identifies it."""

    @property
    def key(self) -> Hashable: ...

    @property
    def birth(self) -> int: ...

    def get(self) -> Any: ...

    def set(self, state: Any, /) -> None: ...


@dataclass(eq=False)
class Scope(Region):
    """A region under capture. It shares equal nodes, so that equal sizes are equal values."""

    parent: Scope | None = None
    site: Site | None = None
    start: int = field(default_factory=tick)
    is_open: bool = True
    shared: dict[tuple[Primitive, tuple[Value, ...]], Node] = field(default_factory=dict)
    # The state that each older slot had before this region first changed it.
    journal: dict[Hashable, tuple[Slot, Any]] = field(default_factory=dict)

    def existing(self, op: Primitive, operands: tuple[Value, ...]) -> Node | None:
        if op.effect is not Effect.NONE or isinstance(op, RegionPrimitive):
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
        if isinstance(node.op, Check):
            trace.require_uncaught(node.op.kind)
        trace.nodes += 1
        if trace.nodes > MOST_NODES:
            raise trace.too_large()
        self.nodes.append(node)
        self.shared[node.op, node.operands] = node

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


class Trace:
    """`call` is how tracers hand over whatever is done to them: see `capture.calls`."""

    def __init__(self, call: Callable[..., Any], plan: Plan) -> None:
        self.call = call
        self.plan = plan
        self.root = self.scope = Scope()
        self.nodes = 0
        self.scalar_inputs: dict[Value, Leaf] = {}
        self.example_values: dict[Value, Any] = {}  # The scalar inputs of the call being compiled.
        self.host_calls: list[HostUse] = []
        # The exception types that each open `try` or `with` block would intercept.
        self.handlers: list[tuple[type[BaseException], ...]] = []
        self._births: dict[int, tuple[object, int]] = {}
        self.allocations: dict[int, tuple[object, Any]] = {}  # See `storage.allocation_of`.

    def original(self, item: Any) -> Value | None:
        """A value that holds the real object, if `item` stands in for an input."""
        return None

    def plain_function(self, item: Any) -> tuple[Callable[..., Any], Any] | None:
        """For a function defined while capturing: how to make it plain, and from which state."""
        return None

    def born(self, item: Any) -> Any:
        """Note that `item` was made just now. What is never noted counts as older than all."""
        self._births[id(item)] = (item, tick())
        return item

    def birth(self, item: object) -> int:
        return self._births.get(id(item), (None, -1))[1]

    def touch(self, slot: Slot) -> None:
        """Call this before changing a slot, so that the region around the change sees it."""
        scope = self.scope
        if scope.parent and slot.birth < scope.start and slot.key not in scope.journal:
            scope.journal[slot.key] = (slot, slot.get())

    def assign(self, slot: Slot, state: Any) -> None:
        self.touch(slot)
        slot.set(state)

    def require_uncaught(self, kind: type[BaseException] | None) -> None:
        """Refuse a run-time error (of any kind, for None) that an open block would handle."""
        if kind is CaptureError:
            return
        if any(caught and (kind is None or issubclass(kind, caught)) for caught in self.handlers):
            raise refuse(
                f"this can raise {kind.__name__ if kind else 'an exception'} at run time, inside "
                "a `try` or `with` block that would handle it",
                "test for the condition with `if`, or move the block around the compiled call",
            )

    def too_large(self) -> CaptureError:
        message = f"the function unrolls to more than {MOST_NODES:,} operations"
        for need in self.plan.static_sites.values():
            return CaptureError(f"{message}, because {need.message}", need.where, need.hint)
        return refuse(message, "loop with `for` over a range or an array, which stays a loop")

    def make_static(self, site: Site | None, need: CaptureError) -> BaseException:
        """What to raise so that `site` is run by Python, or the refusal if that is no help."""
        if site is None or site in self.plan.static_sites:
            return need
        self.plan.static_sites[site] = need
        return Restart()


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def active() -> Trace | None:
    return _trace.get()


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
