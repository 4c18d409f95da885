"""Decides which values of a region are stored. Every other array is computed where it is read."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Effect, Node, Region, Value, values_in
from numfuse.ir.shapes import LONGEST_UNROLLED, at_most, offset_of, static_size
from numfuse.loops.ir.expressions import function_cost
from numfuse.loops.ir.reasons import Stored
from numfuse.loops.lowering.concatenations import is_join, keeps_borders_straight
from numfuse.ops.control import If, Loop
from numfuse.ops.effects import Safepoint
from numfuse.ops.elementwise import Bitcast, Cast, Elementwise, Select
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.reductions import Accumulate, ArgReduce, MatMul, Reduce
from numfuse.ops.sources import Iota, Undefined
from numfuse.ops.views import Concatenate, Reshape, Update, View, Window
from numfuse.passes.dead_code import may_never_end

POINTWISE = (Elementwise, Select, Cast, Bitcast)
_DEEPEST = 48  # Bounds both the size of an expression and the recursion that builds it.
_MOST_COPIES = 16
_CHEAP = 3  # So few additions cost less than storing their result and loading it again.
_MOST_JOINS = 16
_MOST_JOINED_COST = 512  # Each piece of a nest repeats its code.
_SPARSE = 4  # A gather of this small a share may compute what it picks.
_SMALL_MATRIX_VECTOR = 1 << 16
_TINY_PRODUCT = 512


def contiguous_start(window: Window, base: Shape) -> Dim | None:
    """Where the window starts, if it is an unbroken run of the base in C order."""
    own = offset_of(window.shape, Window.whole(window.shape).index)
    start = offset_of(base, window.start)
    return start if offset_of(base, window.index) == start + own else None


def is_library_product(node: Node) -> bool:
    """Whether a MatMul pays for a call of the tuned routine. If not, it is a plain reduction."""
    rows, columns = node.result.shape[-2:]
    work = rows * columns * node.operands[0].shape[-1]
    if node.result.dtype.char not in "fd" or rows == columns == 1:
        return False
    return not at_most(work, _SMALL_MATRIX_VECTOR if 1 in (rows, columns) else _TINY_PRODUCT)


def unrolled_length(node: Node) -> int | None:
    """How many terms a reduction has, if they are few enough to write out."""
    if not isinstance(node.op, Reduce):
        return None
    length = dims.product(node.operands[0].shape[axis] for axis in node.op.axes)
    return length if isinstance(length, int) and length <= LONGEST_UNROLLED else None


def prefix_source(value: Value) -> Value:
    """The array whose leading elements `value` consists of, through reshapes and slices."""
    while node := value.producer:
        if isinstance(node.op, View):
            if not node.op.index or contiguous_start(node.op.window, node.operands[0].shape) != 0:
                break
        elif not isinstance(node.op, Reshape):
            break
        value = node.operands[0]
    return value


@dataclass(frozen=True)
class _Cone:
    """An upper bound on the expression that an unstored value stands for."""

    cost: int = 0
    loads: int = 1  # Of arrays that are not broadcast.
    depth: int = 0
    copies: int = 1  # How often unrolled reductions repeat its leaves.
    flat: bool = True  # Needs only an element's C-order position, not its coordinates.
    joins: int = 0


@dataclass
class _Readers:
    """The stages that would compute a value if it were not stored."""

    paths: set[Hashable] = field(default_factory=set)
    repeated: bool = False
    in_memory: bool = False  # By something that can follow strides but cannot compute.
    last: int = -1
    uncuttable: bool = False  # By a stage that could not be cut where the value's parts meet.

    def add(self, other: _Readers, step: Hashable = None) -> None:
        if len(self.paths) < 2:
            self.paths.update((path, step) if step else path for path in other.paths)
        self.repeated |= other.repeated
        self.in_memory |= other.in_memory
        self.uncuttable |= other.uncuttable
        self.last = max(self.last, other.last)


class Fusion:
    """The decisions for a graph. Values with no axes are always held, in registers."""

    def __init__(self, graph: Region) -> None:
        self._inlined: set[Value] = set()
        self._sources: dict[Value, tuple[Value, ...]] = {}
        self._cones: dict[Value, _Cone] = {}
        self._readers: dict[Value, _Readers] = {}
        self._overwritten: dict[Region, set[Value]] = {}
        self._dead: set[Node] = set()
        self._reasons: dict[Value, Stored] = {}
        self._plan(graph)

    def is_inlined(self, value: Value) -> bool:
        return value in self._inlined

    def store(self, value: Value, reason: Stored) -> None:
        """Overrule the decision to inline a value, before anything has asked for `sources`."""
        if value in self._inlined:
            self._inlined.remove(value)
            self._reasons[value] = reason

    def is_dead(self, node: Node) -> bool:
        return node in self._dead

    def why_stored(self, node: Node) -> Stored:
        """For a node with one result, which is not inlined."""
        if reason := self._reasons.get(node.result):
            return reason
        if isinstance(node.op, Update | Scatter | Concatenate):
            return Stored.JOIN if isinstance(node.op, Concatenate) else Stored.ASSIGNMENT
        if isinstance(node.op, Reduce | ArgReduce | MatMul):
            return Stored.REDUCTION
        return Stored.SCAN if isinstance(node.op, Accumulate) else Stored.TOO_LARGE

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
        self._protect_updates(region)
        for node in region.nodes:
            for inner in node.regions:
                self._plan(inner)

    def _cone(self, value: Value) -> _Cone:
        return self._cones.get(value) or _Cone(loads=min(value.ndim, 1))

    def _measure(self, node: Node) -> None:
        """Record the cone of a node that can be inlined."""
        op, length = node.op, unrolled_length(node)
        if isinstance(op, Iota | Undefined):
            self._cones[node.result] = _Cone(loads=0)
            return
        if is_join(node):
            parts = [self._cone(operand) for operand in node.operands]
            depth, joins = max(part.depth for part in parts), max(part.joins for part in parts)
            if depth < _DEEPEST and all(part.cost <= 1 and part.loads <= 1 for part in parts):
                self._cones[node.result] = _Cone(depth=depth + 1, flat=False, joins=joins + 1)
            return
        if length is None and not isinstance(op, (*POINTWISE, View, Reshape, Gather)):
            return
        if not node.result.ndim:
            return
        if isinstance(op, Reshape) and not self._cone(node.operands[0]).flat:
            del self._cones[node.operands[0]]  # Its coordinates would take divisions.
            self._reasons[node.operands[0]] = Stored.RESHAPED
        below = [self._cone(operand) for operand in dict.fromkeys(node.operands)]
        cost, loads = sum(cone.cost for cone in below), sum(cone.loads for cone in below)
        copies, flat = max(cone.copies for cone in below), all(cone.flat for cone in below)
        if isinstance(op, View):
            if op.window.repeats:
                cost = loads = 0
            unbroken = contiguous_start(op.window, node.operands[0].shape) is not None
            flat = not op.index or (flat and unbroken)
        elif length is not None:
            cost, loads, copies, flat = (cost + 1) * length, loads * length, copies * length, False
        elif isinstance(op, Gather):
            by_rows = node.result.ndim > node.operands[1].ndim
            cost, flat = cost + (1 if by_rows else 4), False
        elif not isinstance(op, Reshape):
            cost += function_cost(op.name) if isinstance(op, Elementwise) else 1
        depth = 1 + max(cone.depth for cone in below)
        joins = sum(cone.joins for cone in below)
        has_few_pieces = joins <= _MOST_JOINS and joins * cost <= _MOST_JOINED_COST
        if depth <= _DEEPEST and copies <= _MOST_COPIES and has_few_pieces:
            self._cones[node.result] = _Cone(cost, loads, depth, copies, flat, joins)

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
            if len(node.results) == 1 and node.result in self._cones:
                own = self._readers[node.result] = readers.get(node.result, through)
                if reason := self._reason_to_store(node, own, node.result in yielded):
                    self._reasons[node.result] = reason
                else:
                    self._inlined.add(node.result)
                    through = own
            for operand in node.saved:  # Only a call that ends here would have to compute it.
                readers.setdefault(operand, _Readers()).add(_Readers(last=position))
            for operand, step, repeated, in_memory in _reads(node):
                seen = readers.setdefault(operand, _Readers())
                seen.add(through, step)
                seen.repeated |= repeated
                seen.in_memory |= in_memory
                seen.uncuttable |= not keeps_borders_straight(node, operand)
        for node in region.nodes:
            if isinstance(node.op, POINTWISE) and node not in self._dead:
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
            elif node and isinstance(node.op, POINTWISE):
                cost += function_cost(node.op.name) if isinstance(node.op, Elementwise) else 1
                pending += (operand for operand in node.operands if operand.ndim)
            elif not (node and isinstance(node.op, View) and not node.operands[0].ndim):
                return False
        if cost > _CHEAP or len(stored) != 1:
            return False
        (source,) = stored
        return source in readers and readers[source].last >= own.last

    def _reason_to_store(self, node: Node, readers: _Readers, is_yielded: bool) -> Stored | None:
        value = node.result
        if isinstance(node.op, Undefined) or not value.ndim:
            return None if value.ndim else Stored.RESULT
        if is_yielded:
            # Left as it is, the front of an array can take over that array's memory.
            source = prefix_source(value)
            is_whole = isinstance(node.op, Reshape) or source.type.size == value.type.size
            is_front = source is not value and (is_whole or static_size(source.shape) is None)
            return None if is_front else Stored.RESULT
        if isinstance(node.op, View | Reshape | Iota):
            return None
        cone = self._cones[value]
        if readers.in_memory or (readers.uncuttable and is_join(node)):
            return Stored.IN_MEMORY if readers.in_memory else Stored.JOIN
        if readers.repeated:
            is_slight = cone.cost <= (1 if cone.loads else 4) and cone.loads <= 1
            return None if is_slight else Stored.REPEATED
        is_cheap = cone.loads <= 1 and cone.cost <= _CHEAP
        return None if len(readers.paths) <= 1 or is_cheap else Stored.SHARED

    def _protect_updates(self, region: Region) -> None:
        """Store a small view at once, if reading it late would force a copy of its base."""
        overwritten_at: dict[Value, tuple[int, Node]] = {}
        for position, node in enumerate(region.nodes):
            if node not in self._dead:
                for value in node.uses:
                    overwritten_at.pop(value, None)
                overwritten_at.update(dict.fromkeys(self._overwrites(node), (position, node)))
        for node in region.nodes:
            if not isinstance(node.op, View | Gather | Reshape) or node.result not in self._inlined:
                continue
            base = prefix_source(node.operands[0])
            if base not in overwritten_at or base in self._inlined or base in region.results:
                continue
            position, writer = overwritten_at[base]
            last = self._readers[node.result].last
            is_late = last > position or (last == position and bool(writer.regions))
            is_taken = node.result in self._taken_by(writer)
            if is_late and not is_taken and not at_most(base.type.size, node.result.type.size):
                self._inlined.remove(node.result)
                self._reasons[node.result] = Stored.OVERWRITTEN

    def _taken_by(self, node: Node) -> list[Value]:
        """The arrays whose memory the node can take over, if they are not used again."""
        if isinstance(node.op, Update | Scatter) or node.op == Concatenate(0):
            return [node.operands[0]]
        if isinstance(node.op, Loop):
            return list(node.operands[2:])
        if not isinstance(node.op, If):
            return []
        taken: list[Value] = []
        for region in node.regions:
            if region not in self._overwritten:
                inner = [value for item in region.nodes for value in self._taken_by(item)]
                self._overwritten[region] = {*inner, *region.results}
            taken += self._overwritten[region]
        return taken

    def _overwrites(self, node: Node) -> list[Value]:
        return [prefix_source(value) for value in self._taken_by(node) if value.ndim]


def _must_run(node: Node) -> bool:
    inner = (item for region in node.regions for item in region.walk())
    return node.effect is not Effect.NONE or any(map(may_never_end, (node, *inner)))


def _reads(node: Node) -> Iterator[tuple[Value, Hashable, bool, bool]]:
    """Each array that a node reads: how, whether repeatedly, and whether only from memory."""
    op = node.op
    if isinstance(op, View):
        yield node.operands[0], op, op.window.repeats, False
    elif isinstance(op, MatMul):
        others = (node.result.shape[-1], node.result.shape[-2])
        for operand, other in zip(node.operands, others, strict=True):
            yield operand, None, other != 1, is_library_product(node)
    elif isinstance(op, Gather | Scatter):
        first_index = 1 if isinstance(op, Gather) else 2
        by_rows = node.operands[0].ndim > len(node.operands) - first_index
        is_sparse = at_most(_SPARSE * node.result.type.size, node.operands[0].type.size)
        yield node.operands[0], node, isinstance(op, Gather) and not is_sparse, False
        for position, operand in enumerate(node.operands[1:], 1):
            yield operand, None, by_rows and position >= first_index, False
    else:
        is_pointwise = isinstance(op, POINTWISE)
        for position, operand in enumerate(node.inputs):
            yield operand, None if is_pointwise else (node, position), False, False
        for region in node.regions:
            for value in region.free_values():
                yield value, None, False, True
