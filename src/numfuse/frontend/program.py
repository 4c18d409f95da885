"""Captures a call, and runs what was captured on later calls that match it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.boundary import memory, sharing, unsourced, views
from numfuse.frontend.boundary.fetchers import Fetch
from numfuse.frontend.boundary.guards import Guards
from numfuse.frontend.boundary.inputs import Inputs
from numfuse.frontend.boundary.misses import Miss, missing
from numfuse.frontend.boundary.outputs import Ending, Leaves, Outputs
from numfuse.frontend.boundary.preconditions import Preconditions
from numfuse.frontend.boundary.session import Invocation, Session
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.boundary.snapshots import ExportSnapshots, Snapshots, WriteBack
from numfuse.frontend.boundary.tables import Tables, has_tried_tables
from numfuse.frontend.containers.growth import Growth
from numfuse.frontend.control.raising import as_python_raises, raised_at
from numfuse.frontend.decisions import Decisions, Restart, Topic
from numfuse.frontend.garbage import collect_attempt
from numfuse.frontend.origins import user_location
from numfuse.frontend.python import calls, hooks
from numfuse.frontend.trace import HostUse, tracing
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Run
from numfuse.ir.devices import DeviceArray
from numfuse.ir.exits import take_progress
from numfuse.ir.graph import Effect, Graph, Node, Value, building, located
from numfuse.ir.location import Location
from numfuse.ir.meshes import Grid
from numfuse.ir.types import Array, GraphError
from numfuse.ops.effects.draws import sets_up_stream
from numfuse.passes.dead_code import remove_dead_code
from numfuse.passes.runner import is_verifying
from numfuse.passes.versions import partly_written


@dataclass
class Program:
    """A graph, when it is valid, and how to feed it and read it."""

    graph: Graph
    host_calls: Sequence[HostUse]
    unrolled_loops: Mapping[Location | None, tuple[int, CaptureError | str]]
    decisions: Decisions
    guards: Guards
    arrays: Sequence[int]
    written: frozenset[int]
    groups: list[memory.Group]
    fetchers: Sequence[Fetch]
    copied_back: Sequence[memory.Copy]
    written_views: Sequence[Fetch]  # The strided parameters that are written in place.
    end: Ending
    # Guard keys name modules' globals by id, which stays unique only while they live.
    namespaces: Sequence[Any]
    names: Mapping[int, str]  # By position, as the user would write them.
    positions: Mapping[Value, int]  # Of the array that each parameter holds, if it is one.
    orders: Mapping[Value, tuple[int, ...]]  # That array's axes, in the parameter's order.
    result_names: Sequence[str]  # For export alone.
    # With arrays on a device among the inputs, the results that may stay there. Otherwise None.
    resident: frozenset[int] | None
    mesh: Grid | None

    def positions_under(self, arguments: range) -> set[int]:
        """Those of these arguments, and of all that has been read from them."""
        found = set(arguments)
        start = len(self.names) - len(self.guards.reads)
        for position, (source, _) in enumerate(self.guards.reads, start):
            if source.parent in found:
                found.add(position)
        return found

    def matches(self, flat: FlatInputs) -> bool:
        """Given a call's arguments, whose keys are right. If so, `flat` then has all the inputs."""
        start = len(flat.items)
        if (
            self.guards.accept(flat)
            and memory.overlaps(flat.items, self.arrays, self.written) == self.groups
        ):
            return True
        flat.truncate(start)
        return False

    def run(self, execute: Callable[[Sequence[Array]], Sequence[Array]], items: list[Any]) -> Any:
        arguments = [fetch(items) for fetch in self.fetchers]
        originals = memory.originals(self.copied_back, arguments) if self.copied_back else {}
        try:
            results = execute(arguments)
        except BaseException as error:
            self.unwind(error, items, arguments, originals)
            raise
        if self.copied_back:
            memory.copy_back(self.copied_back, items, originals, arguments)
        return self._finish(results, items)

    def unwind(
        self,
        error: BaseException,
        items: Sequence[Any],
        arguments: Sequence[Array],
        originals: Mapping[Fetch, Array],
    ) -> None:
        """Store what a run had changed when this exception ended it."""
        if progress := take_progress(error):
            saved = memory.with_views(progress.arrays, [one(items) for one in self.written_views])
            if isinstance(progress.restore, WriteBack):
                kept = {self.fetchers[at]: array for at, array in progress.originals}
                progress.restore(saved, items, {**kept, **originals})
            elif progress.restore:
                progress.restore(saved, items)
            else:
                memory.copy_back(self.copied_back, items, originals, arguments)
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
def capture(call: Invocation, strict: bool, growth: Growth) -> Program:
    """On return, `call.flat` has been extended with all that the program reads."""
    is_rehearsal = call.changed is not None
    first = Decisions(strict, call.may_miss and not is_rehearsal, is_rehearsal)
    first.allows_texts = call.is_host
    first.steps_left = call.budget.steps
    first.dear_calls = dict(call.budget.dear_calls) if first.may_break else {}
    first.budget = call.budget.for_capture()
    try:
        return _capture_with_real_calls(call, first, growth)
    finally:
        first.let_go_of_frames()


def _capture_with_real_calls(call: Invocation, first: Decisions, growth: Growth) -> Program:
    """Where nothing else can run the call, a recursion is last tried afresh with all inlined."""
    length, second = len(call.flat.items), dataclasses.replace(first, fallbacks={}, log=[])
    try:
        return _capture_with_texts(call, first, growth)
    except CaptureError as refusal:
        if first.may_break or not first[Topic.RECURSIVE]:
            raise
        for topic in (Topic.RECURSIVE, Topic.INLINED):
            second[topic].update(dict.fromkeys(first[Topic.RECURSIVE], refusal))
        call.flat.truncate(length)
        with contextlib.suppress(CaptureError):  # The first refusal says more.
            return _capture_with_texts(call, second, growth)
        raise


def _capture_with_texts(call: Invocation, first: Decisions, growth: Growth) -> Program:
    """Python can do anything with a constant string, so that is tried if run-time text fails."""
    length, spent = len(call.flat.items), (call.budget.wasted, call.budget.steps)
    second = dataclasses.replace(
        first, allows_texts=False, fallbacks={}, log=[], dear_calls=dict(first.dear_calls)
    )
    try:
        program = _capture_either_way(call, first, growth, length)
        if not (first.has_texts and _is_ill_served(program)):
            return program
    except Exception as error:
        if not first.has_texts or (isinstance(error, GraphError) and is_verifying()):
            raise
    call.flat.truncate(length)
    call.budget.wasted, call.budget.steps = spent
    try:
        return _capture_either_way(call, second, growth, length)
    finally:
        second.let_go_of_frames()


def _is_ill_served(program: Program) -> bool:
    """Whether constant strings might spare it a host call, or run-time sizes on a device."""
    calls = (call for call in program.host_calls if not (call.is_output or call.is_explicit))
    return program.resident is not None or any(not call.is_unavoidable for call in calls)


def _capture_either_way(call: Invocation, first: Decisions, growth: Growth, length: int) -> Program:
    try:
        return _capture(call, first, length, growth)
    except Miss as miss:
        if not has_tried_tables(first):
            call.budget.waste(first)
            raise
        first.note("capture starts afresh, without tables", miss.refusal)
    except CaptureError as error:
        if first.has_pools:
            first.note("capture starts afresh, without pools", error)
            first.forget_pools()
            with contextlib.suppress(CaptureError):  # The first refusal says more.
                return _capture_either_way(call, first, growth, length)
            raise
        if not first.has_tables:
            call.budget.waste(first)
            raise
        first.note("capture starts afresh, without tables", error)
    # Unrolling can do more with a dict, a set or a string than a table can. The answers so far may
    # all rest on a table, so only the log and the work done are kept.
    second = dataclasses.replace(first, allows_tables=False, fallbacks={})
    try:
        return _capture(call, second, length, growth)
    except (Miss, CaptureError):
        call.budget.waste(second)
        raise


def _capture(call: Invocation, decisions: Decisions, length: int, growth: Growth) -> Program:
    decisions.representations.update(growth.representations)
    stretches: list[memory.Stretch] = []
    while True:
        if decisions.has_pools and not decisions.allows_pools:
            decisions.forget_pools()
            decisions.representations.update(growth.representations)
        for miss in decisions[Topic.MISS]:
            raise miss if call.may_miss else miss.refusal
        growth.learn(decisions)
        if decisions.attempts:
            collect_attempt()
        decisions.begin_attempt()
        call.flat.truncate(length)
        with contextlib.suppress(Restart):
            is_draft = growth.drafts_first
            program = _attempt(call, decisions, stretches, growth, is_draft)
            growth.drafts_first = False
            # Arrays are first taken to be separate, which holds unless one is written.
            items = call.flat.items
            found = memory.overlaps(items, program.arrays, program.written)
            actual = [memory.Stretch.of(group, items) for group in found]
            met = {id(items[at]) for at in program.arrays}
            is_stale = any(not met.issuperset(one.offsets) for one in stretches)
            if is_stale or (found and list(map(vars, actual)) != list(map(vars, stretches))):
                stretches = actual
                decisions.note("some arrays among the inputs overlap")
            decisions.restart_if_changed()
            if not is_draft:
                program.groups = found
                break
    calls = [c for c in program.host_calls if not (c.is_unavoidable and sets_up_stream(c.name))]
    if decisions.strict and calls:
        name, where, *_ = calls[0]
        hint = "take it out of the compiled function, or drop `strict=True`"
        raise CaptureError(
            f"`{name}` would run in Python, which `strict=True` forbids", where, hint
        )
    return program


def _attempt(
    call: Invocation,
    decisions: Decisions,
    stretches: list[memory.Stretch],
    growth: Growth,
    is_draft: bool,
) -> Program:
    """A draft only leads to decisions, so it takes no snapshots, which can be dear."""
    session, flat = Session(calls.call, decisions, capture), call.flat
    tables = Tables(decisions, growth.first_keys)
    inputs = Inputs(session, flat, stretches, hooks, unsourced.adapt, session.watch, tables)
    inputs.is_export, session.takes_tables = call.is_export, call.is_host
    session.inputs, outputs = inputs, Leaves(inputs) if call.is_export else Outputs(inputs)
    recorder = ExportSnapshots if call.is_export else Snapshots
    snapshots = recorder(inputs, is_draft) if call.has_snapshots else None
    closing = session.closing_if_abandoned()
    with missing(inputs), tracing(session), building(session.root), located(user_location), closing:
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
        for passed in inputs.passed.values():
            growth.note_length(passed.site, len(flat.items[passed.position]))
        final = {cell: cell.read() for cell in inputs.arrays}
        dirty = (item for cell, item in inputs.arrays.items() if final[cell] is not item.parameter)
        inputs.require_unwritten_tables([at for item in dirty for at in item.positions])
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
    name = getattr(flat.items[0], "__name__", "main")
    graph = Graph(root.parameters, root.nodes, root.results, name)
    preconditions = Preconditions(inputs.symbols.chosen, outputs.lost_views())
    graph = remove_dead_code(preconditions.graph(graph))
    kept = root.parameters if call.is_export else [item.parameter for item in written]
    copies = dict(zip(root.parameters, graph.parameters, strict=True))
    needed = _drop_unused(graph, {copies[value] for value in kept})
    places = [needed.index(root.parameters.index(item.parameter)) for item in written]
    graph.writes = dict(enumerate(places, len(outputs.values)))
    graph.optional = outputs.optional
    items = call.flat.items
    changed = [*outputs.changed, *(items[at] for item in written for at in item.positions)]
    if call.changed is not None:
        call.changed[:] = changed
    elif session.unlisted_calls:
        if inputs.opened:  # Such a call might assign to those attributes.
            decisions.require(Topic.KEEPS_OPAQUE)
        used = {root.parameters[at] for at in needed}
        read = (item.positions[0] for item in inputs.arrays.values() if item.parameter in used)
        sharing.require_apart(session.unlisted_calls, inputs, [items[at] for at in read], changed)
    strided = []
    if call.takes_views and not outputs.is_resident():
        strided = list(views.passed_as_they_are(inputs, {item.parameter for item in written}))
    for item in strided:
        item.is_direct, inputs.fetchers[root.parameters.index(item.parameter)] = True, item.stored
    graph.strides = views.strides_by_position(strided, [root.parameters[at] for at in needed])
    partial = () if all(item.is_direct for item in written) else partly_written(graph)
    arrays = [item for item in inputs.arrays.values() if item.order is not None]
    return Program(
        graph=graph,
        host_calls=list(dict.fromkeys(session.host_calls)),
        unrolled_loops=session.unrolled_loops,
        decisions=decisions,
        guards=inputs.guards(),
        arrays=[at for item in inputs.arrays.values() for at in item.positions],
        written=frozenset(at for item in written for at in item.positions),
        groups=[],
        fetchers=[inputs.fetchers[at] for at in needed],
        copied_back=[
            memory.Copy(at, item.stored, at in partial)
            for at, item in zip(places, written, strict=True)
            if not item.is_direct
        ],
        written_views=[item.stored for item in strided if item.parameter in kept],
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
        deconstructor = Deconstructor()
        deconstructor.of(error)
        is_late = session.snapshots and session.snapshots.delays_errors()
        if deconstructor.values or is_late or any(map(_comes_first, session.root.nodes)):
            session.exceptions.throw(error)
            return None
        if (renamed := as_python_raises(error)) is error:
            raise
        raise renamed from error.__cause__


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
