"""Runs the steps on a stack of small matrices a tile at a time, with vectors across the stack.

In `solve(a @ a.mT + eye, b)` for 10,000 matrices of 3 by 3, no row fills a vector, and each step
would take the whole stack through memory. So the steps become the body of a tile step. A tile first
*interleaves* its 32 items of `a` and `b` into *mirrors*, where entry `j` of item `i` lies at
`32*j + i`. Every step then works on mirrors, a lane for each item, and only `x` is copied back:

    tiles s0 < 313, private m3 m4 ...:
      interleave: m0 to m3
      kernel: ...
      lu: m4, m5, ...
      interleave back: m9 to m2

The last tile fills its idle lanes with the last item, so that no step needs a tail. What depends
on all the items, such as the check that none is singular, waits until after the tiles. Steps may
overtake such a check only if they cannot fault, and write nothing that the caller could see.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from numpy.linalg import LinAlgError

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import primitive
from numfuse.ir.shapes import ceiling, static_size
from numfuse.ir.sizes import guess
from numfuse.loops.ir import tiles
from numfuse.loops.ir.expressions import Load, Place, Position, Rewriter, Slot, ordered, symbols_in
from numfuse.loops.ir.program import (
    Allocate,
    Assign,
    Callback,
    Kernel,
    Nest,
    Product,
    Program,
    Reserve,
    RoutineCall,
    Step,
    Store,
    Swap,
    defined_by,
    nests_of,
    places_of,
    program_users,
    slots_of,
    walk,
    written_slots,
)
from numfuse.loops.passes.rewriting import Unsuitable, require, rewrite_blocks
from numfuse.loops.passes.tiling.stack_steps import (
    LONGEST_WINDOW,
    Rows,
    Use,
    parts_of,
    use_of,
    uses_of,
)
from numfuse.ops.routines import Routine

_log = logging.getLogger(__name__)
_FEWEST_ITEMS = 16
_LONGEST_PRODUCT = 16  # A product with a longer side has rows that fill vectors.
_MOST_LEADING = 24  # The steps before a factorisation that may join it.
_MOST_STEPS = 160
_LONGEST_PROGRAM = 1000  # Steps. Like kernels share code, but not once they are in tiles.
_TILE_BYTES = 32 << 10
_MOST_VECTORS = 4


@primitive
class Interleave(Routine):
    """Transposes the first columns of some rows into a mirror, or back if it `is_undone`."""

    calls_library = False

    item_axes: ClassVar[int] = 2

    is_undone: bool


def interleave_stacks(
    program: Program, lanes: int, is_small: Callable[[RoutineCall], bool]
) -> Program:
    """`is_small` says which routines can work on items that lie side by side."""
    if sum(1 for _ in walk(program.body)) > _LONGEST_PROGRAM:
        return program
    if lanes == 1 or not any(_stack_size(step, is_small) for step in walk(program.body)):
        return program
    users = program_users(program)
    exposed = {slot for slot in users if slot.is_shared or _is_argument(slot, program)}
    if any(slot.writable for slot in exposed):
        traded = {
            at for step in walk(program.body) if isinstance(step, Swap) for at in slots_of(step)
        }
    else:
        traded = set()
    gone: set[Slot] = set()

    def rule(steps: list[Step]) -> Iterable[Step]:
        done: list[Step] = []
        position = 0
        for anchor, step in enumerate(steps):
            if anchor < position or not (count := _stack_size(step, is_small)):
                continue
            for start in range(max(position, anchor - _MOST_LEADING), anchor + 1):
                run = _Run(count, is_small, exposed, traded)
                stop = start + run.gather(steps[start : start + _MOST_STEPS], anchor - start)
                if stop > anchor:
                    break
            if stop <= anchor or not run.pays:
                continue
            _log.debug("interleaving %d steps on %s items", stop - start, count)
            private = {at for at in run.written if at.home is None and run.users[at] == users[at]}
            gone.update(private)
            done += [*steps[position:start], *run.ahead, _Tile(run, private, lanes).step()]
            done += run.after
            position = stop
        return done + steps[position:]

    def tidy(steps: list[Step]) -> Iterable[Step]:
        return (step for step in steps if not (isinstance(step, Reserve) and step.slot in gone))

    return rewrite_blocks(rewrite_blocks(program, rule), tidy)


def _is_argument(slot: Slot, program: Program) -> bool:
    return slot.home is not None and slot.home < program.argument_count


def _stack_size(step: Step, is_small: Callable[[RoutineCall], bool]) -> Dim | None:
    """The number of items, for a step that gains enough to pay for interleaving them."""
    if isinstance(step, RoutineCall):
        return step.count if is_small(step) and guess(step.count) >= _FEWEST_ITEMS else None
    boxes = [(*step.shape, step.depth)] if isinstance(step, Product) else []
    boxes += [nest.sizes for nest in nests_of(step) if _is_product(nest)]
    for sizes in boxes:
        if all(isinstance(size, int) and size <= _LONGEST_PRODUCT for size in sizes[-3:]):
            if guess(count := dims.product(sizes[:-3])) >= 2 * _FEWEST_ITEMS:
                return count
    return None


def _is_product(nest: Nest) -> bool:
    is_sum = any(store.is_rounded_sum for store in nest.stores)
    return is_sum and nest.reduced == {len(nest.sizes) - 1} and len(nest.loads) > 1


def _symbols(step: Step) -> set[Symbol]:
    """The scalars that a step needs."""
    sizes: list[Dim] = []
    match step:
        case Assign(_, expression):
            return set(symbols_in(ordered([expression])))
        case Callback(node):
            return set(node.uses)
        case Reserve(_, shape) | Allocate(_, shape):
            sizes = list(shape)
        case Product():
            sizes = [
                *step.shape,
                step.depth,
                step.left.offset,
                step.right.offset,
                step.output.offset,
            ]
    found = {symbol for size in sizes for symbol in dims.symbols(size)}
    return found.union(*(nest.inputs for nest in nests_of(step)))


@dataclass
class _Run:
    """Neighbouring steps, as those that run `ahead` of the tiles, in them, and `after` them."""

    count: Dim
    is_small: Callable[[RoutineCall], bool]
    exposed: set[Slot]  # The caller's memory.
    traded: set[Slot]  # What may come to point at that.
    ahead: list[Step] = field(default_factory=list)
    parts: list[tuple[Nest | RoutineCall, list[Use]]] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    windows: dict[Rows, tuple[int, int]] = field(default_factory=dict)
    written: set[Slot] = field(default_factory=set)
    users: Counter[Slot] = field(default_factory=Counter)
    late_reads: set[Slot] = field(default_factory=set)
    late_writes: set[Slot | Symbol] = field(default_factory=set)
    verdicts: set[Symbol] = field(default_factory=set)  # Scalars that only the items decide.
    has_call: bool = False
    has_check: bool = False
    guards_lookups: bool = False  # Whether such a check may be that of their indexes.

    @property
    def pays(self) -> bool:
        """A lone product that is a nest has as much to gain as its copies would cost."""
        products = sum(isinstance(part, Nest) and _is_product(part) for part, _ in self.parts)
        return self.has_call or products > 1

    def gather(self, steps: Sequence[Step], anchor: int) -> int:
        """Take in as many as it can, and say how many. The first and the anchor must join."""
        for position, step in enumerate(steps):
            try:
                self._join(step)
            except Unsuitable:
                if position in (0, anchor) or not self._pass_over(step):
                    return position
        return len(steps)

    def _must_wait(self, step: Step, writes: set[Slot]) -> bool:
        is_late = not self.late_writes.isdisjoint([*slots_of(step), *_symbols(step)])
        is_seen = self.has_check and not writes.isdisjoint(self.exposed | self.traded)
        return is_late or is_seen or not self.late_reads.isdisjoint(writes)

    def _join(self, step: Step) -> None:
        totals: list[Kernel] = []
        parts = [_for_each(part, totals) for part in parts_of(step, self.count, self.is_small)]
        uses = list(map(uses_of, parts))
        writes = {use.rows.slot for own in uses for use in own if use.is_store}
        results = {slot for total in totals for slot in written_slots(total)}
        require(not self._must_wait(step, writes), "it depends on all the items")
        require(self.exposed.isdisjoint(writes), "it writes the caller's memory")
        lookups = (
            at.indirections for part in parts if isinstance(part, Nest) for at in part.places
        )
        require(not (self.guards_lookups and any(lookups)), "a check may guard its indexes")
        windows = dict(self.windows)
        for use in (use for own in uses for use in own):
            low, high = windows.get(use.rows, (use.low, use.high))
            windows[use.rows] = min(low, use.low), max(high, use.high)
        slots = Counter(rows.slot for rows in windows)
        require(results.isdisjoint(slots), "a total is used in the tiles")
        for rows, (low, high) in windows.items():
            require(high - low < LONGEST_WINDOW, "an item is spread out")
            if rows.slot in writes or rows.slot in self.written:
                is_own = isinstance(rows.pitch, int) and high < rows.pitch
                require(is_own and slots[rows.slot] == 1, "items meet in what is written")
        self.parts += zip(parts, uses, strict=True)
        self.windows, self.written = windows, self.written | writes
        self.users.update(slots_of(step))
        self.has_call |= not isinstance(step, Kernel)
        for total in totals:
            (terms,) = total.nests[0].loads
            self.users[terms.slot] += 1  # The program knows of none, so it is not private.
            self.ahead += [Reserve(terms.slot, terms.shape)] if terms.slot.size is None else []
            self._put_off(total, written_slots(total))

    def _put_off(self, step: Step, writes: set[Slot]) -> None:
        self.after.append(step)
        self.late_reads.update(slots_of(step))
        self.late_writes.update(writes, defined_by(step))

    def _pass_over(self, step: Step) -> bool:
        """Move a step out of the way, if it can be."""
        if isinstance(step, Callback):
            if step.unless is None or step.fallback:
                return False
            nodes, writes = ordered([step.unless]), set[Slot]()
            if (inputs := set(symbols_in(nodes))) and inputs <= self.verdicts:
                self.has_check = True
                self.guards_lookups |= getattr(step.node.op, "kind", None) is not LinAlgError
                self._put_off(step, writes)
                return True
        elif isinstance(step, Kernel | Product | Assign | Reserve | Allocate):
            writes = written_slots(step)
        else:
            return False
        is_free = self.written.isdisjoint(slots_of(step)) and writes.isdisjoint(self.users)
        if is_free and not self._must_wait(step, writes) and self._may_overtake(step):
            self.ahead.append(step)
            return True
        if isinstance(step, Callback):
            return False
        if isinstance(step, Assign) and _symbols(step) <= self.verdicts:
            if self.late_writes.issuperset(slots_of(step)):
                self.verdicts.add(step.value)
        self._put_off(step, writes)
        return True

    def _may_overtake(self, step: Step) -> bool:
        """Checks keep their order among themselves, the caller's writes and what they guard."""
        if isinstance(step, Callback):
            return not self.has_check and self.late_writes.isdisjoint(self.exposed | self.traded)
        return not (self.guards_lookups and any(place.indirections for place in places_of(step)))


def _for_each(part: Nest | RoutineCall, totals: list[Kernel]) -> Nest | RoutineCall:
    """A reduction of the whole stack gives a term for each item, and a kernel to combine those."""
    if isinstance(part, RoutineCall) or 0 not in part.reduced:
        return part
    require(len(part.reduced) == len(part.sizes), "it combines the items into an array")
    stores, count = [], part.sizes[0]
    for store in part.stores:
        require(not store.label, "it searches the stack")
        if store.combine:
            terms = Place(Slot(store.value.dtype, static_size((count,))), (count,), (dims.axis(0),))
            total = Store(store.place, Load(terms), store.combine, origin=store.origin)
            totals.append(Kernel((Nest((count,), (total,), frozenset([0])),)))
            store = replace(store, place=terms)
        stores.append(store)
    return Nest(part.sizes, tuple(stores), part.reduced - {0})


class _Tile:
    def __init__(self, run: _Run, private: set[Slot], lanes: int) -> None:
        self.run, self.private = run, private
        self.first: dict[Rows, int] = {}  # The parts that use each mirror first and last.
        self.last: dict[Rows, int] = {}
        for position, (_, uses) in enumerate(run.parts):
            for rows in (use.rows for use in uses if use.rows.pitch != 0):
                self.first.setdefault(rows, position)
                self.last[rows] = position
        self.mirrors = self._share_mirrors()
        item = sum(slot.nbytes for slot in set(self.mirrors.values()))
        self.length = lanes * _MOST_VECTORS
        while self.length > lanes and (
            self.length * item > _TILE_BYTES or 2 * self.length > guess(run.count)
        ):
            self.length //= 2
        for mirror in set(self.mirrors.values()):
            mirror.size = (mirror.size or 0) * self.length
        self.trips = ceiling(run.count, self.length)
        self.index = tiles.counter(self.trips)
        self.start = self.index.dim * self.length

    def _size(self, rows: Rows) -> int:
        low, high = self.run.windows[rows]
        return high - low + 1

    def _share_mirrors(self) -> dict[Rows, Slot]:
        """As for one lane. A mirror serves again after its last use, while it is in cache."""
        mirrors: dict[Rows, Slot] = {}
        busy: dict[Slot, int] = {}
        for rows, first in self.first.items():
            kind = rows.slot.dtype, self._size(rows)
            idle = (at for at, last in busy.items() if last < first and (at.dtype, at.size) == kind)
            mirrors[rows] = next(idle, None) or Slot(*kind)
            busy[mirrors[rows]] = self.last[rows]
        return mirrors

    def step(self) -> Step:
        run, body = self.run, list[Step]()
        for position, (part, uses) in enumerate(run.parts):
            own = [rows for rows in dict.fromkeys(use.rows for use in uses) if rows in self.mirrors]
            shared = [rows for rows in own if rows.slot not in self.private]
            new = (rows for rows in shared if self.first[rows] == position)
            body += [self._copy(rows, False) for rows in new if not self._is_replaced(rows, uses)]
            body.append(self._nest(part) if isinstance(part, Nest) else self._routine(part, uses))
            ending = (rows for rows in shared if self.last[rows] == position)
            body += [self._copy(rows, True) for rows in ending if rows.slot in run.written]
        work = sum(part.work for part, _ in run.parts)
        mirrors = list(dict.fromkeys(self.mirrors.values()))
        return tiles.tile_step(self.index, self.trips, body, work, mirrors)

    def _is_replaced(self, rows: Rows, uses: Sequence[Use]) -> bool:
        """Whether a part stores a whole window before it loads any of it."""
        use = next(use for use in uses if use.rows == rows)
        return use.is_store and use.is_whole and (use.low, use.high) == self.run.windows[rows]

    def _copy(self, rows: Rows, is_undone: bool) -> RoutineCall:
        count, length = self.run.count, self.length
        is_even = dims.exact_quotient(count, length) is not None
        active = length if is_even else dims.minimum(count - self.start, length)
        shapes = (active, rows.pitch), (self._size(rows), length)
        offset = rows.start + rows.pitch * self.start + self.run.windows[rows][0]
        slots = rows.slot, self.mirrors[rows]
        return RoutineCall(Interleave(is_undone), 1, slots, shapes, offsets=(offset, 0))

    def _routine(self, call: RoutineCall, uses: Sequence[Use]) -> RoutineCall:
        slots = tuple(self.mirrors[use.rows] for use in uses)
        offsets = tuple((use.low - self.run.windows[use.rows][0]) * self.length for use in uses)
        return replace(call, count=self.length, slots=slots, offsets=offsets, is_interleaved=True)

    def _nest(self, nest: Nest) -> Kernel:
        """The axis of the items becomes the last."""
        lane, last = Symbol(0), len(nest.sizes) - 1

        def move(place: Place) -> Place:
            rows = use_of(nest, place).rows
            if rows not in self.mirrors:
                return place
            first = rows.start + rows.pitch * dims.axis(0) + self.run.windows[rows][0]
            shape = self._size(rows), self.length
            return Place(self.mirrors[rows], shape, (place.offset - first, dims.of(lane)))

        item = dims.minimum(self.start + dims.axis(last), self.run.count - 1)
        scalars = {lane: Position(dims.axis(last))}
        rewriter = Rewriter([item, *map(dims.axis, range(last))], move, scalars=scalars)
        marks = (frozenset(axis - 1 for axis in axes) for axes in (nest.reduced, nest.serial))
        return Kernel(
            (Nest((*nest.sizes[1:], self.length), nest.rewritten(rewriter).stores, *marks),)
        )
