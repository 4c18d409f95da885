"""Loop fission: parts a loop's body into what waits for no earlier iteration, and the rest.

    for j in range(i):                   for j in range(i):            the early part
        w = exp(-distance(i, j))             w = exp(-distance(i, j))
        rho[j] += w                          rho[j] += w
        rho[i] += w                          passed[j] = w
                                         for j in range(i):            the late part
                                             rho[i] += passed[j]

The iterations of the early part are independent. The late part has the carried scalars, the
elements that several iterations reach, and all that follows from those. It runs in order, so every
result keeps its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.ir.types import ArrayType, DType
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Kept,
    Load,
    Place,
    Position,
    Scalar,
    Slot,
    dtype_of,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Nest,
    Repeat,
    Reserve,
    Step,
    Store,
    Swap,
    Unwind,
    defined_by,
    exit_of,
    is_scalar_code,
    nests_of,
    places_of,
    slots_of,
    walk,
    walk_with_cold,
)
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import require


def new_scalar(dtype: DType, beside: Value) -> Value:
    return Value(ArrayType((), dtype), beside.region)


def stored(*stores: Store) -> Kernel:
    return Kernel((Nest((), stores),))


def stores_in(steps: Iterable[Step]) -> list[Store]:
    return [store for step in steps for nest in nests_of(step) for store in nest.stores]


def changed_slots(block: Block) -> set[Slot]:
    steps = list(walk(block))
    moved = (slot for at in steps if isinstance(at, Swap | Reserve) for slot in slots_of(at))
    return {store.place.slot for store in stores_in(steps)}.union(moved)


def _nodes(step: Step) -> list[Expression]:
    """All that a step itself evaluates, with its places as loads and its sizes as positions."""
    roots: list[Expression] = [Load(store.place) for store in stores_in([step])]
    sizes: list[Dim] = [size for nest in nests_of(step) for size in nest.sizes]
    match step:
        case Assign(_, expression):
            roots.append(expression)
        case Kernel(nests):
            roots += (node for nest in nests for node in nest.expressions)
        case Branch(condition, sides):
            roots += (condition, *sides[0].scalars, *sides[1].scalars)
        case Repeat():
            roots += (Position(step.count), *step.initial, *step.body.scalars)
        case Reserve(_, shape, kept):
            sizes += (*shape, kept)
        case Callback(unless=Expression() as holds):
            roots.append(holds)
    return ordered([*roots, *map(Position, sizes)])


def given_to(site: Callback | Unwind) -> list[Symbol]:
    """The scalars that the host gets."""
    given = symbols_in(ordered(item for item in site.operands if isinstance(item, Expression)))
    arrays = site.node.saved if isinstance(site, Unwind) else site.node.inputs
    return [*given, *values_in(size for array in arrays for size in array.shape)]


def scalars_used(steps: Sequence[Step]) -> set[Symbol]:
    """By these steps at any depth, or by what runs when one of them ends the call."""
    found: set[Symbol] = set()
    for step in walk_with_cold(Block(list(steps))):
        found.update(symbols_in(_nodes(step)))
        if isinstance(step, Callback):
            found.update(given_to(step))
        if exit := exit_of(step):
            found.update(given_to(exit))
    return found


def is_watched(loop: Repeat) -> bool:
    """Whether a call that ends inside the loop would show how far the loop had got."""
    changed, inner = changed_slots(loop.body), defined_in(loop)
    return any(
        exit.block.steps
        or not changed.isdisjoint(exit.reads)
        or not inner.isdisjoint(given_to(exit))
        for exit in filter(None, map(exit_of, walk_with_cold(Block([loop]))))
    )


def contested_places(loop: Repeat, private: Collection[Slot]) -> set[Place]:
    """The places at which one iteration may store to an element that another reaches."""
    steps, varying = list(walk(loop.body)), defined_in(loop) - {loop.index}
    written = {store.place for store in stores_in(steps)}
    places = dict.fromkeys(place for step in steps for place in places_of(step))

    def slope(entry: Dim) -> Dim | None:
        is_steady = all(isinstance(at, Value) and at not in varying for at in dims.symbols(entry))
        return dims.coefficient(entry, loop.index) if is_steady else None

    def never_reaches(entry: Dim, other: Dim) -> bool:
        gap = entry - other
        return slope(other) == 0 and (dims.nonnegative(gap - 1) or dims.nonnegative(-gap - 1))

    def contested(own: Sequence[Place]) -> Sequence[Place]:
        if len({place.shape for place in own}) > 1:
            return own
        entries = (item for place in own if place in written for item in enumerate(place.index))
        for axis, entry in dict.fromkeys(entries):
            others = [place for place in own if place.index[axis] != entry]
            if isinstance(step := slope(entry), int) and step != 0:
                if all(never_reaches(entry, place.index[axis]) for place in others):
                    return () if written.isdisjoint(others) else others
        return own

    slots = {place.slot for place in written}.difference(private)
    return {at for slot in slots for at in contested([at for at in places if at.slot is slot])}


class Lateness:
    """Follows some scalars, places and slots of a loop to all that depends on them.

    An inner loop or kernel is late as a whole, or not at all.
    """

    def __init__(self, loop: Repeat, roots: Iterable[Symbol | Place | Slot]) -> None:
        self.late: set[Symbol | Place | Slot] = set(roots)
        self._changed = changed_slots(loop.body)
        self._steps: set[int] = set()
        known = -1
        while known < len(self.late):
            known = len(self.late)
            self._visit(loop.body)

    def is_whole(self, step: Step) -> bool:
        """Whether all of a step is late."""
        return id(step) in self._steps

    def reaches(self, *expressions: Expression) -> bool:
        return any(map(self.is_source, ordered(expressions)))

    def is_source(self, node: Expression) -> bool:
        """Whether this very node is late, whatever its operands are."""
        marks: list[Symbol | Place | Slot] = [*symbols_in([node])]
        if isinstance(node, Load):
            marks += (node.place, node.place.slot, *values_in(node.place.shape))
        return not self.late.isdisjoint(marks)

    def is_late_store(self, store: Store) -> bool:
        return self.reaches(store.value, Load(store.place))

    def _visit(self, block: Block) -> None:
        for step in block.steps:
            if isinstance(step, Branch) and not self.reaches(step.condition):
                for side in step.sides:
                    self._visit(side)
                    pairs = zip(step.results, side.scalars, strict=True)
                    self.late.update(result for result, source in pairs if self.reaches(source))
            elif isinstance(step, Kernel) and is_scalar_code(step):
                self._delay(at.place for at in stores_in([step]) if self.is_late_store(at))
            elif not self.is_whole(step) and self._is_reached(step):
                inside = list(walk(Block([step])))
                self._steps.add(id(step))
                self.late.update(defined_in(step))
                self._delay(store.place for store in stores_in(inside))
                if not isinstance(step, Assign | Callback):
                    self._delay(place for at in inside for place in places_of(at))
                moves = (at for at in inside if isinstance(at, Swap | Reserve))
                self.late.update(slot for at in moves for slot in slots_of(at))

    def _is_reached(self, step: Step) -> bool:
        return any(
            any(map(self.is_source, _nodes(inner)))
            or (isinstance(inner, Swap | Reserve) and not self.late.isdisjoint(slots_of(inner)))
            for inner in walk(Block([step]))
        )

    def _delay(self, places: Iterable[Place]) -> None:
        self.late.update(
            [at.slot for at in places if at not in self.late and at.slot in self._changed]
        )


class Fission:
    """The two bodies. `passing` gives a place through which a scalar goes from one to the other."""

    def __init__(
        self, loop: Repeat, private: Collection[Slot], passing: Callable[[DType], Place]
    ) -> None:
        self._loop, self._passing = loop, passing
        self._changed = changed_slots(loop.body)
        moves = (step for step in walk(loop.body) if isinstance(step, Swap | Reserve))
        moved = {slot for step in moves for slot in slots_of(step)}.difference(private)
        self.lateness = Lateness(loop, [*loop.carried, *contested_places(loop, private), *moved])
        self._inner = defined_in(loop) - {loop.index}
        self._wanted: set[Symbol] = set()  # What the late steps that follow will read.
        self._repeated: set[Symbol] = set()  # Indexes, which both parts work out.
        for step in walk(loop.body):
            if isinstance(step, Assign) and isinstance(step.expression, Position):
                used = self._inner.intersection(symbols_in(ordered([step.expression])))
                if not step.expression.operands and used <= self._repeated:
                    self._repeated.add(step.value)
        self.early, self.late = self._parts(loop.body, [True] * len(loop.body.scalars))
        exits = filter(None, map(exit_of, walk_with_cold(self.late)))
        saved = (slot for exit in exits for slot in exit.reads)
        require(changed_slots(self.early).isdisjoint(saved), "an error would show later iterations")

    def _parts(self, block: Block, are_late: Sequence[bool]) -> tuple[Block, Block]:
        """Working backwards, so that it is known which early scalars have to be passed on."""
        early: list[Step] = []
        late: list[Step] = []

        def take(steps: Iterable[tuple[Step | None, Step | None]]) -> None:
            for first, second in steps:
                for value in defined_by(first) if first else ():
                    if value in self._wanted and value not in self._repeated:
                        place = self._passing(dtype_of(value))
                        early.append(stored(Store(place, Scalar(value))))
                        late.append(Assign(value, Load(place)))
                    elif value in self._wanted:
                        second = first
                early.extend([first] if first else [])
                if second:
                    late.append(second)
                    self._wanted |= scalars_used([second])

        names: list[Step] = []
        pairs = list(zip(block.scalars, are_late, strict=True))
        yields = [self._named(item, names) for item, is_late in pairs if is_late]
        self._wanted.update(symbols_in(ordered(yields)))
        take((name, None) for name in reversed(names))
        for step in reversed(block.steps):
            take(self._step(step))
        own = [item for item, is_late in pairs if not is_late]
        return Block(early[::-1], own), Block(late[::-1], yields)

    def _step(self, step: Step) -> Iterator[tuple[Step | None, Step | None]]:
        """Its early and late parts, the last first."""
        lateness = self.lateness
        names: list[Step] = []
        match step:
            case Assign(value, expression) if lateness.is_whole(step):
                yield None, Assign(value, self._named(expression, names))
            case _ if lateness.is_whole(step):
                yield None, step
            case Branch(condition, sides, results):
                are_late = [result in lateness.late for result in results]
                early, late = zip(*(self._parts(side, are_late) for side in sides), strict=True)
                own = tuple(result for result in results if result not in lateness.late)
                rest = tuple(result for result in results if result in lateness.late)
                if rest or any(side.steps for side in late):
                    yield None, Branch(self._named(condition, names), (late[0], late[1]), rest)
                yield Branch(condition, (early[0], early[1]), own), None
            case Kernel((nest,)) if not nest.sizes:
                firsts = [store for store in nest.stores if not lateness.is_late_store(store)]
                seconds = [
                    replace(store, value=self._named(store.value, names))
                    for store in nest.stores
                    if store not in firsts
                ]
                self._require_late_indexes(store.place for store in seconds)
                yield stored(*firsts) if firsts else None, stored(*seconds) if seconds else None
            case _:
                yield step, None
        for name in reversed(names):
            yield name, None

    def _require_late_indexes(self, places: Iterable[Place]) -> None:
        nodes = ordered(symbol.expression for place in places for symbol in place.indirections)
        loads = (at for at in nodes if isinstance(at, Load) and at.place.slot in self._changed)
        require(all(map(self.lateness.is_source, loads)), "a late index reads an early array")

    def _named(self, root: Expression, names: list[Step]) -> Expression:
        """A late expression, in which each early part is a scalar that one of `names` assigns."""
        copies: dict[Expression, Expression] = {}

        def copy(node: Expression) -> Expression:
            if node not in copies:
                copies[node] = made(node)
            return copies[node]

        def made(node: Expression) -> Expression:
            if isinstance(node, Kept) or self.lateness.reaches(node):
                if isinstance(node, Apply):
                    return Apply(node.op, list(map(copy, node.operands)), node.dtype).made_by(
                        node.origin
                    )
                self._require_late_indexes([node.place] if isinstance(node, Load) else [])
                require(isinstance(node, Load) or not node.operands, "a late index is computed")
            elif isinstance(node, Load) or node.operands:
                name = new_scalar(node.dtype, self._loop.index)
                names.append(Assign(name, node))
                return Scalar(name)
            return node

        return copy(root)
