"""Decides which values of a region are stored. Every other array is computed where it is read.

A forward sweep bounds the *cone* of each value, the expression that it stands for if nothing
before it is stored. A backward sweep then knows all of a value's readers, and stores it if they
would repeat costly work. In

    e = exp(x - 1)
    y = e / e.sum()

`x - 1` has one reader, and is inlined. `e` has two, the sum and the division, and an `exp` costs
more than a store and a load, so it is stored. Operations describe their own cones and reads: see
`ops.fusible`.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from numfuse.ir.graph import Node, Region, Value, values_in
from numfuse.ir.shapes import at_most, static_size
from numfuse.ir.types import BOOL, INDEX_SCALAR
from numfuse.loops.ir.reasons import StoreReason
from numfuse.loops.lowering.concatenations import is_join
from numfuse.ops.control import If
from numfuse.ops.effects import Safepoint
from numfuse.ops.fusible import Cone, Fusible, Pointwise, Read
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.reductions import Accumulate, Reduce
from numfuse.ops.sources import Undefined
from numfuse.ops.views import Concatenate, Reshape
from numfuse.passes.dead_code import may_never_end

_DEEPEST = 48  # Bounds both the size of an expression and the recursion that builds it.
_MOST_COPIES = 16
_CHEAP = 3  # So few additions cost less than storing their result and loading it again.
_CHEAP_MASK = 20
_CHEAP_BESIDE_SCATTER = 32  # In vectors, so many take no longer than one update of an element.
_MOST_JOINS = 16
_MOST_JOINED_COST = 512  # Each piece of a nest repeats its code.
_MOST_HELD, _SMALL_BYTES = 3, 4 << 20
_LEAF = Cone(loads=0, depth=-1)  # What lies below an operation with no operands.
_OPAQUE = Fusible()
_REASONS = {Concatenate: StoreReason.JOIN, Accumulate: StoreReason.SCAN}


def rules_of(node: Node) -> Fusible:
    """The node's operation, or the cautious defaults for one that says nothing about fusion."""
    return node.op if isinstance(node.op, Fusible) else _OPAQUE


def is_undefined(value: Value) -> bool:
    return bool(value.producer and isinstance(value.producer.op, Undefined))


def prefix_source(value: Value, may_pass: Callable[[Value], bool] = lambda _: True) -> Value:
    """The array whose leading elements `value` consists of, through reshapes and slices."""
    while (node := value.producer) and may_pass(value) and rules_of(node).is_prefix(node):
        value = node.operands[0]
    return value


@dataclass
class _Readers:
    """The stages that would compute a value if it were not stored."""

    paths: set[Hashable] = field(default_factory=set)
    repeated: bool = False
    in_memory: bool = False  # By something that can follow strides but cannot compute.
    last: int = -1
    uncuttable: bool = False  # By a stage that could not be cut where the value's parts meet.
    # By a stage that is not a scatter or the check of its indexes, and by one that is no reduction.
    beyond_scatters: bool = False
    beyond_reductions: bool = False

    def add(self, other: _Readers, step: Hashable = None) -> None:
        if len(self.paths) < 2:
            self.paths.update((path, step) if step else path for path in other.paths)
        self.repeated |= other.repeated
        self.in_memory |= other.in_memory
        self.uncuttable |= other.uncuttable
        self.beyond_scatters |= other.beyond_scatters
        self.beyond_reductions |= other.beyond_reductions
        self.last = max(self.last, other.last)


class Fusion:
    """The decisions for a graph. Values with no axes are always held, in registers."""

    def __init__(self, graph: Region) -> None:
        self._inlined: set[Value] = set()
        self._sources: dict[Value, tuple[Value, ...]] = {}
        self._cones: dict[Value, Cone] = {}
        self._readers: dict[Value, _Readers] = {}
        self._overwritten: dict[Region, set[Value]] = {}
        self._dead: set[Node] = set()
        self._gathered: set[Value] = set()  # Made from gathers, perhaps of what a scatter updates.
        self._reasons: dict[Value, StoreReason] = {}
        self._plan(graph)

    def is_inlined(self, value: Value) -> bool:
        return value in self._inlined

    def store(self, value: Value, reason: StoreReason) -> None:
        """Overrule the decision to inline a value, before anything has asked for `sources`."""
        if value in self._inlined:
            self._inlined.remove(value)
            self._reasons[value] = reason

    def is_dead(self, node: Node) -> bool:
        return node in self._dead

    def why_stored(self, node: Node) -> StoreReason:
        """For a node with one result, which is not inlined."""
        if reason := self._reasons.get(node.result):
            return reason
        if node.op.updates_base or node.op.is_reduction:
            return StoreReason.REDUCTION if node.op.is_reduction else StoreReason.ASSIGNMENT
        return _REASONS.get(type(node.op), StoreReason.TOO_LARGE)

    def stored_front(self, value: Value) -> Value:
        """The stored array that starts with this value, if there is one."""
        return prefix_source(value, self.is_inlined)

    def sources(self, value: Value) -> tuple[Value, ...]:
        """The stored arrays that reading `value` reads."""
        if value not in self._inlined:
            return (value,) if value.ndim else ()
        if value not in self._sources:
            assert value.producer
            found = (item for operand in value.producer.operands for item in self.sources(operand))
            self._sources[value] = tuple(dict.fromkeys(found))
        return self._sources[value]

    def _plan(self, region: Region) -> None:
        for node in region.nodes:
            self._measure(node)
        self._choose(region)
        self._release_early(region)
        self._protect_updates(region)
        for node in region.nodes:
            for inner in node.regions:
                self._plan(inner)

    def _cone(self, value: Value) -> Cone:
        return self._cones.get(value) or Cone(loads=min(value.ndim, 1))

    def _measure(self, node: Node) -> None:
        """Record the cone of a node that can be inlined."""
        if len(node.results) != 1 or not node.result.ndim:
            return
        if isinstance(node.op, Reshape) and not self._cone(node.operands[0]).flat:
            del self._cones[node.operands[0]]  # Its coordinates would take divisions.
            self._reasons[node.operands[0]] = StoreReason.RESHAPED
        parts = [self._cone(operand) for operand in dict.fromkeys(node.operands)]
        costs, loads, depths, copies, flats, joins = zip(_LEAF, *parts, strict=True)
        depth = max(depths) + 1
        if isinstance(node.op, Gather) or not self._gathered.isdisjoint(node.operands):
            self._gathered.add(node.result)
        if not is_join(node):
            below = Cone(sum(costs), sum(loads), depth, max(copies), all(flats), sum(joins))
            cone = rules_of(node).cone(node, below)
            if cone and _is_modest(cone):
                self._cones[node.result] = cone
        elif depth <= _DEEPEST and max(costs) <= 1 and max(loads) <= 1:
            self._cones[node.result] = Cone(depth=depth, flat=False, joins=max(joins) + 1)

    def _choose(self, region: Region) -> None:
        """Walk backwards, so that all of a value's readers are known when it is reached."""
        readers: dict[Value, _Readers] = {}
        needed = set(region.results)
        needed.update(values_in(size for value in region.results for size in value.shape))
        yielded = set(region.results)
        for value in region.results:
            end = len(region.nodes)
            readers.setdefault(value, _Readers()).add(_Readers({end}, in_memory=True, last=end))
        for position, node in reversed(list(enumerate(region.nodes))):
            is_wanted = not needed.isdisjoint(node.results) or isinstance(node.op, Safepoint)
            if not is_wanted and not _must_run(node):
                self._dead.add(node)
                continue
            needed.update(node.uses)
            through = _Readers({position}, last=position)
            through.beyond_scatters = not _serves_scatter(node)
            through.beyond_reductions = not isinstance(node.op, Reduce)
            if len(node.results) == 1 and node.result in self._cones:
                own = self._readers[node.result] = readers.get(node.result, through)
                if reason := self._reason_to_store(node, own, node.result in yielded):
                    self._reasons[node.result] = reason
                else:
                    self._inlined.add(node.result)
                    through = own
            for operand in node.saved:  # Only a call that ends here would have to compute it.
                readers.setdefault(operand, _Readers()).add(_Readers(last=position))
            inner = (value for region in node.regions for value in region.free_values())
            for read in (*rules_of(node).reads(node), *(Read(x, in_memory=True) for x in inner)):
                seen = readers.setdefault(read.value, _Readers())
                seen.add(through, read.path)
                seen.repeated |= read.repeated
                seen.in_memory |= read.in_memory
                seen.uncuttable |= not read.straight
        for node in region.nodes:
            if node.op.is_pointwise and node not in self._dead:
                if node.result not in yielded and self._should_recompute(node.result, readers):
                    self._inlined.add(node.result)

    def _should_recompute(self, value: Value, readers: dict[Value, _Readers]) -> bool:
        """Whether it is a few cheap steps from one stored array, which lives as long anyway.

        Cones cannot tell, since they are measured before anything is known to be stored.
        """
        own = self._readers.get(value)
        if not own or value in self._inlined or own.in_memory or own.repeated:
            return False
        cost, stored, pending = 0, set(), [value]
        while pending and cost <= _CHEAP:
            item = pending.pop()
            node = item.producer
            if item is not value and item not in self._inlined:
                stored.add(item)
            elif node and isinstance(node.op, Pointwise):
                cost += node.op.cost
                pending += (operand for operand in node.operands if operand.ndim)
            elif not (node and node.op.reindexes and not node.operands[0].ndim):
                return False
        if cost > _CHEAP or len(stored) != 1:
            return False
        (source,) = stored
        return source in readers and readers[source].last >= own.last

    def _reason_to_store(
        self, node: Node, readers: _Readers, is_yielded: bool
    ) -> StoreReason | None:
        value = node.result
        if is_yielded and not is_undefined(value):
            # Left as it is, the front of an array can take over that array's memory.
            source = prefix_source(value)
            is_whole = isinstance(node.op, Reshape) or source.type.size == value.type.size
            is_front = source is not value and (is_whole or static_size(source.shape) is None)
            return None if is_front else StoreReason.RESULT
        if rules_of(node).is_free:
            return None
        cone = self._cones[value]
        if readers.in_memory or (readers.uncuttable and is_join(node)):
            return StoreReason.IN_MEMORY if readers.in_memory else StoreReason.JOIN
        if _is_mask(node) and not (cone.loads or readers.beyond_reductions):
            if cone.cost <= _CHEAP_MASK:  # It compares broadcasts, and is far larger than they are.
                return None
        if readers.repeated:
            is_slight = cone.cost <= (1 if cone.loads else 4) and cone.loads <= 1
            return None if is_slight else StoreReason.REPEATED
        is_cheap = cone.loads <= 1 and cone.cost <= _CHEAP
        if not (readers.beyond_scatters or value in self._gathered):
            is_cheap |= cone.cost <= _CHEAP_BESIDE_SCATTER
        return None if len(readers.paths) <= 1 or is_cheap else StoreReason.SHARED

    def _release_early(self, region: Region) -> None:
        """Store a partial result, rather than hold all the terms of `a @ u + a @ v + ...`."""
        nodes = [(at, node) for at, node in enumerate(region.nodes) if node not in self._dead]
        made = [at for at, node in nodes if any(map(self._is_large_array, node.results))]
        if len(made) <= _MOST_HELD:
            return
        last_use = {value: at for at, node in nodes for value in node.uses}
        last_use.update(dict.fromkeys(region.results, len(region.nodes)))
        held: dict[Value, set[Value]] = {}  # The arrays that live on for this value alone.
        for position, node in nodes:
            if len(node.results) != 1 or node.result not in self._inlined:
                continue
            value = node.result
            held[value] = set()
            for operand in node.operands:
                if last_use[operand] == position and operand.region is region and operand.producer:
                    is_own = self._is_large_array(operand)
                    held[value] |= {operand} if is_own else held.get(operand, set())
            freed = sum(at_most(value.type.size, array.type.size) for array in held[value])
            later = made[bisect.bisect(made, position) :][:1]
            if freed >= _MOST_HELD and later and later[0] < self._readers[value].last:
                self.store(value, StoreReason.RELEASES)

    def _is_large_array(self, value: Value) -> bool:
        """Whether it is stored, and may be large."""
        is_small = at_most(value.type.size * value.dtype.itemsize, _SMALL_BYTES)
        return not is_small and value not in self._inlined

    def _protect_updates(self, region: Region) -> None:
        """Store a small view at once, if reading it late would force a copy of its base."""
        overwritten_at: dict[Value, tuple[int, Node]] = {}
        for position, node in enumerate(region.nodes):
            if node not in self._dead:
                for value in node.uses:
                    overwritten_at.pop(value, None)
                overwritten_at.update(dict.fromkeys(self._overwrites(node), (position, node)))
        for node in region.nodes:
            if not node.op.reindexes or node.result not in self._inlined:
                continue
            base = prefix_source(node.operands[0])
            if base not in overwritten_at or base in self._inlined or base in region.results:
                continue
            position, writer = overwritten_at[base]
            last = self._readers[node.result].last
            is_late = last > position or (last == position and bool(writer.regions))
            is_taken = node.result in self._taken_by(writer)
            if is_late and not is_taken and not at_most(base.type.size, node.result.type.size):
                self.store(node.result, StoreReason.OVERWRITTEN)

    def _taken_by(self, node: Node) -> list[Value]:
        """The arrays whose memory the node can take over, if they are not used again."""
        if node.op.updates_base or node.op == Concatenate(0):
            return [node.operands[0]]
        if not isinstance(node.op, If):
            return [carry.initial for carry in node.op.carries(node)]
        taken: list[Value] = []
        for region in node.regions:
            if region not in self._overwritten:
                inner = [value for item in region.nodes for value in self._taken_by(item)]
                self._overwritten[region] = {*inner, *region.results}
            taken += self._overwritten[region]
        return taken

    def _overwrites(self, node: Node) -> list[Value]:
        return [prefix_source(value) for value in self._taken_by(node) if value.ndim]


def _serves_scatter(node: Node) -> bool:
    """Whether it is a scatter, or finds the range of some integers, as a check of indexes does."""
    is_range = isinstance(node.op, Reduce) and node.op.combine in ("minimum", "maximum")
    return isinstance(node.op, Scatter) or (is_range and node.result.type == INDEX_SCALAR)


def _is_mask(node: Node) -> bool:
    """Whether it makes a mask, or applies one."""
    return node.op.is_pointwise and any(at.dtype == BOOL for at in (node.result, *node.operands))


def _must_run(node: Node) -> bool:
    return not node.is_pure or any(map(may_never_end, (node, *node.nested)))


def _is_modest(cone: Cone) -> bool:
    has_few_pieces = cone.joins <= _MOST_JOINS and cone.joins * cone.cost <= _MOST_JOINED_COST
    return cone.depth <= _DEEPEST and cone.copies <= _MOST_COPIES and has_few_pieces
