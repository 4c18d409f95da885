"""Lazy code motion: costly invariant work that a loop may never reach is done once, if it does.

`hoisting` leaves such work in place, since ahead of the loop it could waste any amount of time and
memory. Here the loop is made to carry its results, from the first iteration that needs them:

    for i in range(n):              done, gram = False, an array with no elements
        if x[i] < 0:                for i in range(n):
            gram = a @ a.T              if x[i] < 0:
            total += gram[i, i]             if not done:
                                                done, gram = True, a @ a.T
                                            total += gram[i, i]

Where it can be told beforehand whether the work is reached, as under `if verbose`, it goes ahead of
the loop under that condition instead. The loop then carries nothing more, and may still get vectors
and threads.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Graph, Node, Region, Value, building, emit, reachable, values_in
from numfuse.ir.rewrite import Cloner, declared_types
from numfuse.ir.shapes import static_size
from numfuse.ir.types import BOOL_SCALAR, INDEX_SCALAR, OBJECT, ArrayType
from numfuse.ops import build
from numfuse.ops.control import If, Loop
from numfuse.ops.effects import UNREACHABLE
from numfuse.ops.sources import Undefined
from numfuse.ops.views import View, Window
from numfuse.passes.invariants import is_safe
from numfuse.passes.waste import is_free, is_linear, is_slight

_MOST_SET_ASIDE = 1 << 20  # Elements.


def defer(graph: Graph) -> Graph:
    """The same graph if there is no such work. Otherwise the new one is left to be simplified."""
    plans = {loop: found for loop in _outermost_loops(graph) if (found := _Search(loop).jobs)}
    return _Deferrer(plans).graph(graph) if plans else graph


def _is_fallback(node: Node) -> bool:
    return any(side.nodes and side.nodes[-1].op == UNREACHABLE for side in node.regions)


def _outermost_loops(region: Region) -> list[Node]:
    loops = []
    for node in region.nodes:
        if isinstance(node.op, Loop):
            loops.append(node)
        elif isinstance(node.op, If) and not _is_fallback(node):
            loops += (loop for side in node.regions for loop in _outermost_loops(side))
    return loops


@dataclass(eq=False)
class _Job:
    """Invariant nodes of one region, with no effect between them, of which the first is costly."""

    path: Sequence[tuple[Node, Region]]  # From the outermost loop down to its region.
    follows_effect: bool
    nodes: list[Node] = field(default_factory=list)
    derived: set[Value] = field(default_factory=set)  # Its results, and what is made from them.
    is_foreseen: bool = False

    @property
    def results(self) -> list[Value]:
        """Dead code removal drops those that only the job itself reads."""
        return [value for node in self.nodes for value in node.results]


class _Search:
    def __init__(self, loop: Node) -> None:
        self.jobs: list[_Job] = []
        self._inside = {*loop.regions, *(at for node in loop.nested for at in node.regions)}
        self._invariant: set[Value] = set()
        self._jobs_by_value: dict[Value, _Job] = {}
        self._has_met_effect = False
        self._visit([(loop, loop.regions[0])])
        for job in self.jobs:
            job.is_foreseen = self._can_foresee(job)

    def _is_outside(self, value: Value) -> bool:
        return value.region not in self._inside

    def _is_invariant(self, node: Node) -> bool:
        sizes = values_in(size for value in node.results for size in value.shape)
        is_steady = all(self._is_outside(at) or at in self._invariant for at in node.uses)
        if any(value.dtype == OBJECT for value in node.results):
            return False
        return is_steady and node.is_pure and is_safe(node) and all(map(self._is_outside, sizes))

    def _visit(self, path: list[tuple[Node, Region]]) -> None:
        job = None
        for node in path[-1][1].nodes:
            if node.results and self._is_invariant(node):
                self._invariant.update(node.results)
                is_costly = not is_slight(node)
                if is_costly and job is None:
                    self.jobs.append(job := _Job(path, self._has_met_effect))
                if job and (is_costly or not job.derived.isdisjoint(node.uses)):
                    self._add(job, node)
                continue
            if isinstance(node.op, If | Loop) and not _is_fallback(node):
                for region in node.regions:
                    self._visit([*path, (node, region)])
            if node.effect:
                job, self._has_met_effect = None, True

    def _add(self, job: _Job, node: Node) -> None:
        """Views and dimensions stay where they are, for what later passes see through them."""
        job.derived.update(node.results)
        if not is_free(node) and node.results[0].expression is None:
            job.nodes.append(node)
            self._jobs_by_value.update(dict.fromkeys(node.results, job))

    def _sources(self, values: Sequence[Value]) -> list[Value]:
        """These values and those that they are made from, as far as they are in the loop."""

        def step(value: Value) -> Sequence[Value]:
            is_made_here = value in self._invariant and value not in self._jobs_by_value
            return value.producer.uses if is_made_here and value.producer else ()

        return [value for value in reachable(values, step) if not self._is_outside(value)]

    def _can_foresee(self, job: _Job) -> bool:
        """A check that fails ends the call, so a pass over data may be wasted ahead of one."""
        if job.follows_effect and not all(map(is_linear, job.nodes)):
            return False
        conditions = self._sources([value for node, _ in job.path for value in _tested(node)])
        if not all(at in self._invariant and at not in self._jobs_by_value for at in conditions):
            return False
        used = self._sources([value for node in job.nodes for value in node.uses])
        others = {self._jobs_by_value.get(value, job) for value in used} - {job}
        return all(other.is_foreseen for other in others)


def _tested(node: Node) -> Sequence[Value]:
    """What decides whether a branch's side, or a loop's first iteration, runs."""
    return node.operands[:2] if isinstance(node.op, Loop) else node.operands


def _has_length(shape: Shape) -> bool:
    """Whether an array is held with a length of its own, so that it has no memory while absent."""
    size = static_size(shape)
    return size is None or size > _MOST_SET_ASIDE


def _absent(type: ArrayType) -> list[Value]:
    """What is held for a result that has not been computed. See `_present`."""
    if not type.shape:
        return [build.constant(np.zeros((), type.dtype))]
    array = Undefined(_with_length(type, 0))()
    return [array] if not _has_length(type.shape) else [build.dim_value(0), array]


def _present(value: Value) -> list[Value]:
    """An array comes after its length, if it has one."""
    if not _has_length(value.shape):
        return [value]
    return [build.dim_value(value.shape[0]), value]


class _Deferrer(Cloner):
    def __init__(self, plans: dict[Node, list[_Job]]) -> None:
        super().__init__()
        self._plans = plans
        self._leaders: dict[Node, _Job] = {}
        self._members: dict[Node, _Job] = {}
        self._carriers: dict[Node, list[_Job]] = {}  # The jobs whose state passes through each.
        # A job's state is whether it is done, and then what is held for each of its results.
        self._states: dict[_Job, list[Value]] = {}

    def visit(self, node: Node) -> Sequence[Value]:
        for job in self._plans.get(node, ()):
            self._prepare(job)
        if node in self._leaders:
            self._force(self._leaders[node])
        if node in self._members:
            return self.values(node.results)
        if not (jobs := self._carriers.get(node)):
            return self.copy(node).results
        new = self._loop(node, jobs) if isinstance(node.op, Loop) else self._branch(node, jobs)
        self._hold(jobs, new.results[len(node.results) :])
        return self.adopt(node.results, new.results[: len(node.results)])

    def _held(self, jobs: Sequence[_Job]) -> list[Value]:
        return [value for job in jobs for value in self._states[job]]

    def _hold(self, jobs: Sequence[_Job], values: Sequence[Value]) -> None:
        remaining = iter(values)
        for job in jobs:
            self._states[job] = [next(remaining) for _ in self._states[job]]

    def _types(self, job: _Job) -> list[ArrayType]:
        """Those of a state, but for the lengths of its arrays."""
        types = [BOOL_SCALAR]
        for value in job.results:
            type = self.type(value.type)
            if _has_length(type.shape):
                types.append(INDEX_SCALAR)
            types.append(type)
        return types

    def _declared(self, jobs: Sequence[_Job], first: int) -> tuple[ArrayType, ...]:
        """The types of these states, as a branch's results from position `first` on."""
        types = enumerate((type for job in jobs for type in self._types(job)), first)
        return tuple(_with_length(type, dims.result(at - 1)) for at, type in types)

    def _prepare(self, job: _Job) -> None:
        """Ahead of the outermost loop."""
        self._leaders[job.nodes[0]] = job
        self._members.update(dict.fromkeys(job.nodes, job))
        self._states[job] = [build.constant(False)]
        for value in job.results:
            self._states[job] += _absent(self.type(value.type))
        if job.is_foreseen:
            self._compute(job, build.apply("invert", self._is_reached(job)))
            return
        for node, _ in job.path:
            self._carriers.setdefault(node, []).append(job)

    def _is_reached(self, job: _Job) -> Value:
        conditions = []
        for node, region in job.path:
            tested = self._ahead(job, _tested(node))
            if isinstance(node.op, Loop):
                conditions += [build.apply("less", 0, tested[0]), tested[1]]
            else:
                is_first = region is node.regions[0]
                conditions.append(tested[0] if is_first else build.apply("invert", tested[0]))
        return build.all_of(*conditions)

    def _ahead(self, job: _Job, values: Sequence[Value]) -> list[Value]:
        """Invariant values of the job's loop, computed here from the results of other jobs."""
        inside = {region for _, region in job.path}
        cloner = Cloner()
        cloner.copies = ChainMap({}, self.copies)
        made = reachable(values, lambda at: self._makers(at, job, inside))
        nodes = {
            at.producer: None
            for at in sorted(made, key=lambda at: at.serial)
            if at.region in inside
        }
        for node in filter(None, nodes):
            if (other := self._members.get(node, job)) is not job:
                cloner.bind(other.results, self._results(other))
            else:
                cloner.run([node])
        return cloner.values(values)

    def _makers(self, value: Value, job: _Job, inside: set[Region]) -> Sequence[Value]:
        node = value.producer
        return (
            node.uses
            if node and value.region in inside and self._members.get(node, job) is job
            else ()
        )

    def _compute(self, job: _Job, is_spared: Value) -> None:
        with building(Region()) as work:
            work.results = [build.constant(True)]
            for value in self._ahead(job, job.results):
                work.results += _present(value)
        sides = [Region(results=self._states[job]), work]
        self._states[job] = list(emit(If(self._declared([job], 0)), [is_spared], sides).results)

    def _results(self, job: _Job) -> list[Value]:
        """They may be read only where the job is done."""
        arrays = iter(self._states[job][1:])
        results = []
        for value in job.results:
            held, shape = next(arrays), self.type(value.type).shape
            if _has_length(shape):
                held = View(shape, Window.whole(shape).index)(next(arrays))
            results.append(held)
        return results

    def _force(self, job: _Job) -> None:
        if not job.is_foreseen:
            self._compute(job, self._states[job][0])
        self.bind(job.results, self._results(job))

    def _branch(self, node: Node, jobs: Sequence[_Job]) -> Node:
        before, sides = self._held(jobs), []
        for old in node.regions:
            self._hold(jobs, before)
            sides.append(self.region(old))
            sides[-1].results += self._held(jobs)
        types = declared_types(node.results, self.dim) + self._declared(jobs, len(node.results))
        return emit(If(types), self.values(node.operands), sides)

    def _loop(self, node: Node, jobs: Sequence[_Job]) -> Node:
        (old,), initial = node.regions, self._held(jobs)
        with building(Region()) as body:
            arguments = [self.parameter(value, body) for value in old.parameters]
            for type in (type for job in jobs for type in self._types(job)):
                body.parameter(_with_length(type, dims.of(body.parameters[-1])))
            self._hold(jobs, body.parameters[len(arguments) :])
            body.results = [*self.inline(old, arguments), *self._held(jobs)]
        return emit(Loop(), [*self.values(node.operands), *initial], [body])


def _with_length(type: ArrayType, length: Dim) -> ArrayType:
    return type if not _has_length(type.shape) else type.with_shape((length, *type.shape[1:]))
