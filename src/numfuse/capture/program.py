"""Captures a call, and runs what was captured on later calls that match it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse import numpy_api  # noqa: F401  (It fills the dispatch table.)
from numfuse.capture import calls, hooks, memory, unsourced
from numfuse.capture.fetchers import Fetch
from numfuse.capture.footprints import Footprint, check_footprint
from numfuse.capture.growth import Growth
from numfuse.capture.inputs import Inputs
from numfuse.capture.outputs import Ending, Leaves, Outputs
from numfuse.capture.session import Session
from numfuse.capture.signature import Walk, bits
from numfuse.capture.snapshots import ExportSnapshots, Snapshots
from numfuse.errors import CaptureError
from numfuse.ir.devices import DeviceArray
from numfuse.ir.exits import take_progress
from numfuse.ir.graph import Effect, Graph, Node, Value, building, located
from numfuse.ir.location import Location
from numfuse.ir.meshes import Grid
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import Array, GraphError
from numfuse.passes.dead_code import remove_dead_code
from numfuse.passes.versions import partly_written
from numfuse.tracing.origins import user_location
from numfuse.tracing.raising import as_python_raises, raised_at
from numfuse.tracing.recipes import Run
from numfuse.tracing.templates import Template
from numfuse.tracing.trace import HostUse, Leaf, Plan, Restart, tracing


@dataclass(frozen=True)
class Call:
    """A function and its arguments, walked in that order. Keyword arguments come last."""

    walk: Walk
    names: Sequence[tuple[str, bool]]  # For each of them: its name, and whether it is static.
    keywords: Sequence[str]
    footprint: Footprint | None = None  # To be filled in.
    is_export: bool = False  # Whether all parameters are kept, and the results are plain leaves.
    may_miss: bool = False  # Whether a `Miss` is raised as itself, or else as its refusal.
    has_snapshots: bool = True


@dataclass
class Program:
    """A graph, when it is valid, and how to feed it and read it."""

    graph: Graph
    host_calls: Sequence[HostUse]
    unrolled_loops: Mapping[Location | None, tuple[int, CaptureError | str]]
    plan: Plan
    roots: Sequence[Callable[[], Any]]
    root_tokens: list[Hashable]
    pins: Sequence[tuple[int, Hashable, Leaf]]
    arrays: Sequence[int]
    written: frozenset[int]
    groups: list[memory.Group]
    fetchers: Sequence[Fetch]
    copied_back: Sequence[memory.Copy]
    end: Ending
    # Tokens name modules' globals by id, which stays unique only while they live.
    namespaces: Sequence[Any]
    names: Mapping[int, str]  # By position, as the user would write them.
    positions: Mapping[Value, int]  # Of the array that each parameter holds, if it is one.
    orders: Mapping[Value, tuple[int, ...]]  # That array's axes, in the parameter's order.
    result_names: Sequence[str]  # For export alone.
    # With arrays on a device among the inputs, the results that may stay there. Otherwise None.
    resident: frozenset[int] | None
    mesh: Grid | None

    def walk_roots(self, walk: Walk) -> bool:
        """Extend a walk of the arguments to the globals. Whether those are still alike."""
        start = len(walk.items)
        for getter in self.roots:
            walk.visit(getter())
        return walk.tokens[start:] == self.root_tokens

    def changed_pins(self, walk: Walk) -> list[Leaf]:
        return [leaf for at, key, leaf in self.pins if bits(walk.items[at]) != key]

    def matches(self, walk: Walk) -> bool:
        start = len(walk.items)
        if (
            self.walk_roots(walk)
            and not self.changed_pins(walk)
            and memory.overlaps(walk.items, self.arrays, self.written) == self.groups
        ):
            return True
        walk.truncate(start)
        return False

    def run(self, execute: Callable[[Sequence[Array]], Sequence[Array]], items: list[Any]) -> Any:
        arguments = [fetch(items) for fetch in self.fetchers]
        if self.copied_back:
            execute = functools.partial(memory.copying_back, execute, self.copied_back, items)
        try:
            results = execute(arguments)
        except BaseException as error:
            self.unwind(error, items)
            raise
        return self._finish(results, items)

    def unwind(self, error: BaseException, items: Sequence[Any]) -> None:
        """Store what a run had changed when this exception ended it."""
        if progress := take_progress(error):
            if progress.restore:
                progress.restore(progress.arrays, items)
            else:
                self._finish(progress.arrays, items)

    def _finish(self, results: Sequence[Array], items: Sequence[Any]) -> Any:
        if self.resident is not None:
            kept = {*self.resident, *self.graph.writes}
            results = [
                np.array(item) if isinstance(item, DeviceArray) and at not in kept else item
                for at, item in enumerate(results)
            ]
        return self.end(Run(results, items))


@np.errstate(all="ignore")  # The compiler's own arithmetic is not subject to the user's modes.
def capture(call: Call, strict: bool, varying: set[Leaf], growth: Growth) -> Program:
    """On return, the call's walk has been extended to the globals that the program reads."""
    plan, length = Plan(varying=set(varying), strict=strict), len(call.walk.items)
    try:
        return _capture(call, plan, length, growth)
    except CaptureError:
        if not plan.has_tables:
            raise
    # Python can do more with a dict, a set or a string than a table can.
    plan = Plan(varying=set(varying), strict=strict, allows_tables=False)
    return _capture(call, plan, length, growth)


def _capture(call: Call, plan: Plan, length: int, growth: Growth) -> Program:
    plan.roles.update(growth.roles)
    plan.is_rehearsal = call.footprint is not None
    groups: list[memory.Group] = []
    while True:
        if plan.miss:
            raise plan.miss if call.may_miss else plan.miss.refusal
        growth.learn(plan)
        call.walk.truncate(length)
        with contextlib.suppress(Restart):
            is_draft = growth.drafts_first
            program = _attempt(call, plan, groups, length, growth, is_draft)
            growth.drafts_first = False
            # Arrays are first taken to be separate, which holds unless one is written.
            found = memory.overlaps(call.walk.items, program.arrays, program.written)
            if found and found != groups:
                groups = found
            elif not is_draft:
                program.groups = found
                break
    if plan.strict and program.host_calls:
        name, where, _ = program.host_calls[0]
        hint = "take it out of the compiled function, or drop `strict=True`"
        raise CaptureError(
            f"`{name}` would run in Python, which `strict=True` forbids", where, hint
        )
    return program


def _attempt(
    call: Call, plan: Plan, groups: list[memory.Group], length: int, growth: Growth, is_draft: bool
) -> Program:
    """A draft only teaches the plan, so it takes no snapshots, which are dear for a large state."""
    session = Session(calls.call, plan)
    inputs = Inputs(session, call.walk, groups, hooks, unsourced.adapt, session.watch)
    session.inputs, outputs = inputs, Leaves(inputs) if call.is_export else Outputs(inputs)
    recorder = ExportSnapshots if call.is_export else Snapshots
    snapshots = recorder(inputs, is_draft) if call.has_snapshots and not call.footprint else None
    closing = session.closing_if_abandoned()
    with tracing(session), building(session.root), located(user_location), closing:
        with session.watching():
            function, *arguments = inputs.arguments(call.names)
            count = len(arguments) - len(call.keywords)
            keywords = dict(zip(call.keywords, arguments[count:], strict=True))
            session.snapshots = snapshots
            result = _result_of(
                session, lambda: calls.call(function, *arguments[:count], **keywords)
            )
        growth.drafts_first |= bool(snapshots and snapshots.are_dear())
        end = outputs.finish(result)
        growth.note(outputs.resized)
        final = {cell: cell.read() for cell in inputs.arrays}
    stored = snapshots.stored_cells() if isinstance(snapshots, ExportSnapshots) else ()
    written = [
        item
        for cell, item in inputs.arrays.items()
        if final[cell] is not item.parameter or cell in stored
    ]
    if snapshots:
        snapshots.protect(written)
    root = session.root
    root.results = [*outputs.values, *(final[item.cell] for item in written)]
    name = getattr(call.walk.items[0], "__name__", "main")
    graph = remove_dead_code(Cloner().graph(Graph(root.parameters, root.nodes, root.results, name)))
    kept = root.parameters if call.is_export else [item.parameter for item in written]
    copies = dict(zip(root.parameters, graph.parameters, strict=True))
    needed = _drop_unused(graph, {copies[value] for value in kept})
    places = [needed.index(root.parameters.index(item.parameter)) for item in written]
    graph.writes = dict(enumerate(places, len(outputs.values)))
    if session.footprints or call.footprint:
        used = set(root.parameters if call.footprint else (root.parameters[at] for at in needed))
        check_footprint(session, outputs, used, written, call.footprint or Footprint())
    partial = () if all(item.is_direct for item in written) else partly_written(graph)
    arrays = [item for item in inputs.arrays.values() if item.order is not None]
    return Program(
        graph=graph,
        host_calls=list(dict.fromkeys(session.host_calls)),
        unrolled_loops=session.unrolled_loops,
        plan=plan,
        roots=inputs.roots,
        root_tokens=call.walk.tokens[length:],
        pins=[(at, bits(call.walk.items[at]), leaf) for at, leaf in inputs.pins.items()],
        arrays=[at for item in inputs.arrays.values() for at in item.positions],
        written=frozenset(at for item in written for at in item.positions),
        groups=groups,
        fetchers=[inputs.fetchers[at] for at in needed],
        copied_back=[
            memory.Copy(at, item.stored, at in partial)
            for at, item in zip(places, written, strict=True)
            if not item.is_direct
        ],
        end=end,
        namespaces=[namespace.owner for namespace in inputs.namespaces.values()],
        names=inputs.names,
        positions={copies[item.parameter]: item.positions[0] for item in arrays},
        orders={copies[item.parameter]: item.order or () for item in arrays},
        result_names=outputs.names if isinstance(outputs, Leaves) else (),
        resident=frozenset(outputs.resident) if outputs.is_resident() else None,
        mesh=session.mesh,
    )


def _result_of(session: Session, run: Callable[[], Any]) -> Any:
    """An exception is raised now, unless it needs run-time values or something must come first."""
    try:
        return run()
    except RecursionError as error:
        hint = "write it as a loop, or make it end on a Python argument"
        raise CaptureError(
            "this recursion is too deep to compile", raised_at(error), hint
        ) from None
    except (CaptureError, GraphError):
        raise
    except Exception as error:
        template = Template()
        template.of(error)
        is_late = session.snapshots and session.snapshots.delays_errors()
        if template.values or is_late or any(map(_comes_first, session.root.nodes)):
            session.attempts.throw(error)
            return None
        raise as_python_raises(error) from error.__cause__


def _comes_first(node: Node) -> bool:
    """Whether a later exception must wait: this is an effect, or may end the run on purpose."""
    is_refusal = getattr(node.op, "kind", None) is CaptureError
    return node.effect is Effect.ORDERED or is_refusal or bool(node.effect and node.regions)


def _drop_unused(graph: Graph, kept: set[Value]) -> list[int]:
    """Remove the parameters that nothing reads. Returns the old positions of the others."""
    used = {*graph.results, *(value for node in graph.nodes for value in node.uses)}
    is_size = [value.low is not None for value in graph.parameters]
    needed = [
        at
        for at, value in enumerate(graph.parameters)
        if value in used or value in kept or is_size[at]
    ]
    graph.parameters = [graph.parameters[at] for at in needed]
    return needed
