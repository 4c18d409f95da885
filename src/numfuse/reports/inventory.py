"""A loop program as a numbered list of the things that take time, with their lines and costs."""

from __future__ import annotations

import collections
import enum
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from numfuse.backends.cpu.backend import CPU
from numfuse.backends.protocol import Backend
from numfuse.ir.dims import Shape, Symbol
from numfuse.ir.graph import Graph, Node
from numfuse.ir.location import Location
from numfuse.loops.ir.expressions import Expression, Load, Scalar, Slot, ordered
from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Product,
    Program,
    Repeat,
    RoutineCall,
    Step,
    Swap,
    is_scalar_code,
    nests_of,
)
from numfuse.loops.ir.reasons import StoreReason
from numfuse.loops.ir.tiles import as_written
from numfuse.loops.passes.tiling.interleaving import Interleave
from numfuse.loops.pipeline import lower
from numfuse.ops.reductions import MatMul
from numfuse.reports.subject import Subject, parameter_names
from numfuse.reports.trips import Count, Known, Path, Side
from numfuse.reports.work import Work, work_of

_MOST_WRITERS = 8  # That are remembered for an array that is written in parts.
_MOST_NAMES = 6
_FEW_OPERATIONS = 8


class Kind(enum.StrEnum):
    KERNEL = "kernel"
    COPY = "copy"
    PRODUCT = "product"
    ROUTINE = "routine"
    SCALAR_LOOP = "scalar loop"  # One with nothing but scalar code inside.
    SCALARS = "scalars"  # The scalar code between the other kinds, in one loop or outside all.
    HOST_CALL = "host call"
    COLLECTIVE = "collective"
    DELIVERY = "delivery"  # At the end, of the arrays that swaps have left out of their homes.

    @property
    def is_kernel(self) -> bool:
        return self not in (Kind.SCALARS, Kind.HOST_CALL, Kind.COLLECTIVE, Kind.DELIVERY)


@dataclass(eq=False)
class Entry:
    """The counts are over the whole call."""

    kind: Kind
    step: Step | None  # None for the scalar code outside all loops, and for the delivery.
    path: Path
    runs: Count
    work: Work = field(default_factory=Work)  # Of one run. Scalar code has only its dtype here.
    name: str = ""
    title: str = ""
    flops: Count = field(default=Count(0))
    bytes: Count = field(default=Count(0))
    effort: collections.Counter[Node | None] = field(default_factory=collections.Counter)
    lines: dict[Location, float] = field(default_factory=dict)  # Each one's share of the effort.
    sources: dict[Entry, None] = field(default_factory=dict)  # Those whose results it reads.
    inputs: dict[str, None] = field(default_factory=dict)  # The arguments that it reads.

    @property
    def loops(self) -> list[Repeat]:
        return [level for level in self.path if isinstance(level, Repeat)]

    @property
    def operations(self) -> list[Node]:
        """In the order in which they were captured, and without views, which take no work."""
        nodes = (node for node in self.effort if node and not node.regions)
        working = (node for node in nodes if not (node.op.reindexes and node.op.copies_operand))
        if isinstance(self.step, Kernel):  # It may only prepare the operands of another step.
            working = (node for node in working if not _is_own_step(node))
        return sorted(working, key=lambda node: [value.serial for value in node.results])


def alike(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Those that do the same for the same lines, as the layers of a network do."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.title, frozenset(entry.lines)), []).append(entry)
    return list(groups.values())


def _is_own_step(node: Node) -> bool:
    is_product = isinstance(node.op, MatMul) and node.op.is_library_call(node)
    return is_product or node.op.calls_library or node.calls_host


def lowered(graph: Graph, backend: Backend) -> Program:
    """Other back ends get the part of the lowering that knows no processor."""
    return backend._lower(graph) if isinstance(backend, CPU) else lower(graph)


def _kind(step: Step) -> Kind | None:
    match step:
        case Kernel(nests) if not is_scalar_code(step):
            stores = (store for nest in nests for store in nest.stores)
            is_copy = all(_is_plain_load(store.value) and not store.combine for store in stores)
            return Kind.COPY if is_copy else Kind.KERNEL
        case Product():
            return Kind.PRODUCT
        case RoutineCall():
            return Kind.ROUTINE
        case Callback(node, unless=None) if not node.op.symbol:
            if getattr(node.op, "continues", False):  # A collective's later step is not listed.
                return None
            return Kind.COLLECTIVE if node.op.is_collective else Kind.HOST_CALL
    return None


def _stores_changes(step: Step | None) -> bool:
    """Whether it only gives the caller's arrays the elements that have changed in their copies."""
    origins = [store.origin for nest in nests_of(step) for store in nest.stores] if step else []
    return bool(origins) and all(at and at.reason is StoreReason.CHANGES for at in origins)


def _is_plain_load(value: Expression) -> bool:
    return isinstance(value, Load) and not value.operands


class Inventory:
    def __init__(
        self,
        subject: Subject,
        backend: Backend | None = None,
        numbers: collections.Counter[str] | None = None,
    ) -> None:
        """For the subject's own back end, unless another is given.

        Inventories that share `numbers` give their entries different names.
        """
        self.subject = subject
        self.graph = subject.graph
        self.program = lowered(self.graph, backend or subject.backend)
        self.known = Known(self.graph, subject.scalars(self.graph))
        self.outside = Entry(Kind.SCALARS, None, (), Count(1))
        self.delivery = Entry(Kind.DELIVERY, None, (), Count(1))
        self.of_step: dict[int, Entry] = {}  # By id. A loop's entry is for its own scalar code.
        self._writers: dict[Slot | Symbol, dict[Entry, None]] = {}
        self.names = parameter_names(subject.program)
        self._visit(self.program.body, (), self.outside)
        found = [*self.of_step.values(), self.outside]
        if any(item.slot.home != item.home for item in self.program.deliveries):
            found.append(self.delivery)
        self.entries = [entry for entry in found if _matters(entry)]
        for entry in reversed(found):
            self._describe(entry, found)
        numbers = collections.Counter() if numbers is None else numbers
        for entry in self.entries:
            prefix = "k" if entry.kind.is_kernel else entry.kind[0]
            numbers[prefix] += 1
            entry.name = f"{prefix}{numbers[prefix]}"
        for entry in self.entries:
            entry.sources = {
                item: None for item in entry.sources if item.name and item is not entry
            }

    def _visit(self, block: Block, path: Path, scalars: Entry) -> None:
        for step in block.steps:
            if isinstance(step, Branch):
                holds = self.known.holds(step.condition)
                for side, is_true in zip(step.sides, (True, False), strict=True):
                    if holds in (None, is_true):
                        self._visit(side, (*path, Side(step, is_true)), scalars)
            elif isinstance(step, Repeat):
                own, before = self._new(Kind.SCALARS, step, path), len(self.of_step)
                loop = as_written(step)
                self._visit(loop.body, (*path, loop), own)
                own.kind = Kind.SCALAR_LOOP if len(self.of_step) == before else Kind.SCALARS
                self._writers.update({result: {own: None} for result in step.results})
            elif isinstance(step, Swap):
                first, second = (self._writers.get(slot, {}) for slot in (step.first, step.second))
                self._writers[step.first], self._writers[step.second] = second, first
            elif kind := _kind(step):
                entry = self._new(kind, step, path)
                entry.work = self._add(entry, step, path)
            else:
                scalars.work.dtype = self._add(scalars, step, path).dtype or scalars.work.dtype

    def _new(self, kind: Kind, step: Step, path: Path) -> Entry:
        entry = self.of_step[id(step)] = Entry(kind, step, path, self.known.total(1, path))
        return entry

    def _add(self, entry: Entry, step: Step, path: Path) -> Work:
        known, work = self.known, work_of(step, self.known.dim)
        entry.flops = entry.flops.plus(known.total(work.flops, path))
        entry.bytes = entry.bytes.plus(known.total(work.bytes, path))
        for node, effort in work.effort.items():
            entry.effort[node] += known.likely(effort, path)
        self._connect(entry, step, work)
        return work

    def _connect(self, entry: Entry, step: Step, work: Work) -> None:
        read: list[Slot | Symbol] = [*work.reads]
        read += [symbol for nest in nests_of(step) for symbol in nest.inputs]
        operands = step.operands if isinstance(step, Callback) else ()
        roots = [step.expression] if isinstance(step, Assign) else operands
        for node in ordered(root for root in roots if isinstance(root, Expression)):
            read += [node.value] if isinstance(node, Scalar) else []
            read += [node.place.slot] if isinstance(node, Load) else []
        sources = {writer: None for item in read for writer in self._writers.get(item, ())}
        if isinstance(step, Assign):  # Scalars are wires between the entries.
            self._writers[step.value] = sources
        if entry is self.outside:
            return
        entry.sources |= sources
        homes = (slot.home for slot in work.reads if slot not in self._writers)
        entry.inputs |= {self.names[home]: None for home in homes if home in self.names}
        for slot, count in work.writes.items():
            is_part = slot.size is not None and count != slot.size
            earlier = list(self._writers.get(slot, ()))[-_MOST_WRITERS:] if is_part else []
            self._writers[slot] = dict.fromkeys([*earlier, entry])
        for slot in step.results if isinstance(step, Callback) else ():
            self._writers[slot] = {entry: None}

    def _describe(self, entry: Entry, everything: Iterable[Entry]) -> None:
        origin: Node | None = getattr(entry.step, "origin", None)
        around = (loop.origin.location for loop in entry.loops[::-1] if loop.origin)
        shares = collections.Counter[Location]()
        for node, effort in entry.effort.items():
            if where := (node and node.location) or (origin and origin.location):
                shares[where] += effort or 1
        if not shares and entry.kind is Kind.COPY:  # The compiler's own, which its reader wants.
            reader = next((other for other in everything if entry in other.sources), None)
            shares.update(list(reader.lines)[:1] if reader else ())
        if not shares and (where := (origin and origin.location) or next(around, None)):
            shares[where] = 1
        entry.lines = {where: share / shares.total() for where, share in shares.most_common()}
        if _stores_changes(entry.step) and not entry.operations:
            entry.kind = Kind.COPY
        entry.title = self._title(entry)

    def shape(self, shape: Shape) -> str:
        sizes = map(self.known.dim, shape)
        return f"[{','.join(str(size) if isinstance(size, int) else '?' for size in sizes)}]"

    def _title(self, entry: Entry) -> str:
        names = list(dict.fromkeys(node.op.title for node in entry.operations))
        names[_MOST_NAMES:] = ["..."] if names[_MOST_NAMES:] else []
        listed = ", ".join(names)
        match entry.step:
            case Product(shape, depth):
                sides = self.shape((*shape[:-1], depth)), self.shape((depth, shape[-1]))
                after = "".join(f", {name}" for name in names if name != "matmul")
                return f"matmul {sides[0]} @ {sides[1]}{after}"
            case Kernel(nests):
                sizes = max((nest.sizes for nest in nests), key=len)
                what = "copy" if entry.kind is Kind.COPY else listed or "fill"
                if entry.kind is Kind.COPY and _stores_changes(entry.step):
                    return f"copy of changes to the caller's {self.shape(sizes)}"
                return f"{what} over {self.shape(sizes)}"
            case RoutineCall(Interleave(is_undone), _, _, (_, shape)):
                return f"copy {'from' if is_undone else 'to'} interleaved {self.shape(shape)}"
            case RoutineCall(_, count, _, shapes):
                return f"{listed} of {self.shape(shapes[0] if count == 1 else (count, *shapes[0]))}"
            case Callback():
                return listed
            case None if entry is self.delivery:
                return "copy of swapped arrays to the caller's"
        what = "scalar loop" if entry.kind is Kind.SCALAR_LOOP else "scalar code"
        what = "loop in vector lanes" if isinstance(entry.step, SideBySide) else what
        return f"{what}: {listed}" if listed else what


def _matters(entry: Entry) -> bool:
    """Scalar code that only counts and indexes is not worth a line in a report."""
    if entry.kind is not Kind.SCALARS or entry.flops.value or entry.bytes.value:
        return True
    operations = entry.operations
    is_busy = len(operations) > _FEW_OPERATIONS or any(at.op.symbol for at in operations)
    return bool(entry.step and is_busy)
