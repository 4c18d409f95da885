"""A loop program: steps over *slots*, which point at arrays, and scalars, which are in SSA form.

`np.exp(x).sum(axis=1)`, for 100 rows of 50, is one `Kernel` with one `Nest`:

    kernel:
      for i0 < 100, reduced i1 < 50:
        t0: float64 = exp(m0[50*i0 + i1])
        m1[i0] = reduce_add(t0)

A nest says what to compute at each point, but not in what order. Tiles, vectors and threads are a
back end's choice. `Branch` and `Repeat` hold blocks of steps, as the graph's `If` and `Loop` hold
regions, but pass only scalars: arrays change hands by `Swap`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import offset_of, unravel
from numfuse.loops.ir.expressions import (
    Expression,
    Indirect,
    Literal,
    Load,
    Place,
    Rewriter,
    Scalar,
    Slot,
    cost,
    dims_in,
    loads_in,
    ordered,
)
from numfuse.loops.ir.reasons import Apart, StoreReason
from numfuse.ops.routines import Routine


class Origin(NamedTuple):
    """What a store is for. Passes read only `RELEASES`, and whether a scatter is `in_order`."""

    node: Node | None
    reason: StoreReason


@dataclass(frozen=True)
class Store:
    """Writes `value`, or with `combine`, its reduction over the nest's reduced axes.

    With `label`, it writes the smallest label among the first NaNs or else the extreme values.
    An alarm writes only where its value is true, so any number of points may share its place.
    With `skips_zeros`, the place holds zeros already, so a back end need not store those.
    """

    place: Place
    value: Expression
    combine: str | None = None
    label: Expression | None = None
    is_alarm: bool = False
    origin: Origin | None = field(default=None, compare=False)
    skips_zeros: bool = False

    @property
    def is_rounded_sum(self) -> bool:
        return self.combine == "add" and self.value.dtype.kind in "fc"

    @property
    def changes_nothing(self) -> bool:
        if self.combine or not isinstance(self.value, Load):
            return False
        source = self.value.place
        return source.slot is self.place.slot and source.offset == self.place.offset

    def rewritten(self, rewriter: Rewriter) -> Store:
        label = self.label and rewriter.expression(self.label)
        value = rewriter.expression(self.value)
        place = rewriter.place(self.place)
        return Store(
            place, value, self.combine, label, self.is_alarm, self.origin, self.skips_zeros
        )


@dataclass(frozen=True)
class Nest:
    """Stores at every point of a box. At each point, all loads come before all stores.

    Points are independent, except that those which differ only along `serial` axes run in C order.
    """

    sizes: Shape
    stores: tuple[Store, ...]
    reduced: frozenset[int] = frozenset()
    serial: frozenset[int] = frozenset()

    @functools.cached_property
    def expressions(self) -> list[Expression]:
        roots = []
        for store in self.stores:
            roots += [store.value, *(symbol.expression for symbol in store.place.indirections)]
            roots += [store.label] if store.label else []
        return ordered(roots)

    @functools.cached_property
    def loads(self) -> list[Place]:
        return [node.place for node in self.expressions if isinstance(node, Load)]

    @functools.cached_property
    def places(self) -> list[Place]:
        return [*self.loads, *(store.place for store in self.stores)]

    @functools.cached_property
    def indexes(self) -> list[Dim]:
        """Every offset and position."""
        return [*dims_in(self.expressions), *(store.place.offset for store in self.stores)]

    @functools.cached_property
    def cost(self) -> int:
        """Of one point."""
        return sum(map(cost, self.expressions)) + len(self.stores)

    @property
    def work(self) -> Dim:
        return dims.product(self.sizes) * self.cost

    @functools.cached_property
    def inputs(self) -> list[Symbol]:
        """The scalars that it needs from outside."""
        found = [symbol for dim in (*self.sizes, *self.indexes) for symbol in dims.symbols(dim)]
        found += [node.value for node in self.expressions if isinstance(node, Scalar)]
        inner = Indirect | dims.Placeholder
        return [symbol for symbol in dict.fromkeys(found) if not isinstance(symbol, inner)]

    def rewritten(self, rewriter: Rewriter, sizes: Shape | None = None) -> Nest:
        stores = tuple(store.rewritten(rewriter) for store in self.stores)
        return Nest(self.sizes if sizes is None else sizes, stores, self.reduced, self.serial)

    def with_stores(self, stores: Iterable[Store]) -> Nest:
        return dataclasses.replace(self, stores=tuple(stores))

    def keeping(self, stores: Sequence[Store]) -> Nest:
        """With only some of its stores, which may leave nothing to reduce."""
        reduced = self.reduced if any(store.combine for store in stores) else frozenset()
        return Nest(self.sizes, tuple(stores), reduced, self.serial)

    def renumbered(self, kept: Sequence[int], sizes: Shape, fixed: Mapping[int, Dim]) -> Nest:
        """A nest of the `kept` axes, in that order. Each other one is at `fixed`, or else at 0."""
        values = {**fixed, **{axis: dims.axis(at) for at, axis in enumerate(kept)}}
        axes = [values.get(axis, 0) for axis in range(len(self.sizes))]
        reduced = frozenset(at for at, axis in enumerate(kept) if axis in self.reduced)
        serial = frozenset(at for at, axis in enumerate(kept) if axis in self.serial)
        return Nest(sizes, self.rewritten(Rewriter(axes)).stores, reduced, serial)

    def made_for(self, origin: Origin) -> Nest:
        return self.with_stores(dataclasses.replace(store, origin=origin) for store in self.stores)


@dataclass(frozen=True)
class Kernel:
    """Nests that run in order. They share `depth` leading axes, whose rows are independent.

    Nothing outside the kernel uses its `scratch`, so only the rows in progress need memory.
    """

    nests: tuple[Nest, ...]
    depth: int = 0
    scratch: tuple[Slot, ...] = ()
    origin: Node | None = field(default=None, compare=False)  # The loop that it was made from.
    # The later operations that it could not take in.
    refusals: tuple[tuple[Node | None, Apart], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Assign:
    value: Value
    expression: Expression
    is_hidden: bool = False  # An integer that a later optimiser must not reason about.


@dataclass(frozen=True)
class Product:
    """A matrix product. Its operands are affine in the axes (batch..., row, column) of each."""

    shape: Shape
    depth: Dim
    left: Place
    right: Place
    result: Slot
    epilogue: Nest | None = None  # Over all of `shape`. It may rewrite the result in place.
    layout: Dim | None = None  # Each element's offset, if not in C order. Rows are contiguous.
    origin: Node | None = field(default=None, compare=False)
    is_triangle: bool = False  # What it leaves above the diagonal is unspecified.

    @property
    def output(self) -> Place:
        if self.layout is not None:
            return Place.flat(self.result, self.layout)
        index = tuple(0 if size == 1 else dims.axis(axis) for axis, size in enumerate(self.shape))
        return Place(self.result, self.shape, index)

    def with_epilogue(self, nest: Nest) -> Product | None:
        """The nest may see the product's rows in another shape, but not its columns."""
        *rows, columns = self.shape
        *own_rows, own_columns = (*nest.sizes, 1) if columns == 1 else nest.sizes
        if self.epilogue or nest.reduced or own_columns != columns:
            return None
        index = [0 if size == 1 else dims.axis(axis) for axis, size in enumerate(rows)]
        axes = [entry for entry, size in zip(index, rows, strict=True) if size != 1]
        if own_rows != [size for size in rows if size != 1]:
            axes = list(unravel(offset_of(tuple(rows), index), tuple(own_rows)))
        epilogue = nest.rewritten(Rewriter([*axes, dims.axis(len(rows))]), self.shape)
        return dataclasses.replace(self, epilogue=epilogue)


@dataclass(frozen=True)
class RoutineCall:
    """A `Routine` on `count` items. The slots are those of its operands, then of its results."""

    op: Routine
    count: Dim
    slots: tuple[Slot, ...]
    item_shapes: tuple[Shape, ...]
    origin: Node | None = field(default=None, compare=False)
    offsets: Shape = ()  # Where in each slot the items start, if not at its front.
    is_interleaved: bool = False  # Entry `j` of item `i` lies at `count*j + i`.

    @property
    def work(self) -> Dim:
        """Roughly, in the units of `Nest.cost`."""
        item = self.item_shapes[0]
        for_each_element = item[-1] + 4 if len(item) == 2 else 16
        return self.count * sum(map(dims.product, self.item_shapes)) * for_each_element


@dataclass(frozen=True)
class Reserve:
    """Makes room in a slot for an array of this shape, and keeps the first `kept` elements."""

    slot: Slot
    shape: Shape
    kept: Dim = 0


@dataclass(frozen=True)
class Allocate:
    """Has the caller make the array for a result of run-time size, and points a slot at it."""

    slot: Slot
    shape: Shape
    result: int


@dataclass(frozen=True)
class Swap:
    first: Slot
    second: Slot


@dataclass(frozen=True)
class Unwind:
    """Hands the host a node's frame state, in a call that ends there: see `ir.exits`."""

    node: Node
    operands: tuple[Expression | Slot, ...]
    block: Block  # It runs first, and computes the arrays that are not stored anyway.
    reads: tuple[Slot, ...]


@dataclass(frozen=True)
class Callback:
    """Runs a `HostCall`, or raises a `Check`'s error unless `unless` holds.

    An array operand is a slot. Each result slot is pointed at memory that lasts until the next
    host call. A check with a `fallback` leaves the raising to that: see `passes.hoisting`.
    """

    node: Node
    operands: tuple[Expression | Slot, ...]
    results: tuple[Slot, ...] = ()
    unless: Expression | None = None
    exit: Unwind | None = None
    fallback: Block | None = None


@dataclass(eq=False)
class Block:
    steps: list[Step] = field(default_factory=list)
    scalars: list[Expression] = field(default_factory=list)  # What it yields.


@dataclass(frozen=True)
class Branch:
    condition: Expression
    sides: tuple[Block, Block]
    results: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Repeat:
    """A `Loop`. `initial` and what the body yields are the condition, then the carried scalars."""

    count: Dim
    index: Value
    initial: tuple[Expression, ...]
    carried: tuple[Value, ...]
    body: Block
    results: tuple[Value, ...]
    slots: tuple[Slot, ...] = ()  # Those whose contents pass from one iteration to the next.
    origin: Node | None = field(default=None, compare=False)
    exit: Unwind | None = None  # For Ctrl-C, ahead of an iteration.
    # It stands for operations on whole arrays, so Ctrl-C waits for it and passes leave it alone.
    is_indivisible: bool = False

    @property
    def runs_through(self) -> bool:
        """Whether only its count ends it."""
        conditions = self.initial[0], self.body.scalars[0]
        return all(isinstance(item, Literal) and item.value for item in conditions)


class Reduction(NamedTuple):
    """A slot whose elements a tile only ever replaces by `combine(element, term)`."""

    slot: Slot
    shape: Shape
    combine: str


@dataclass(frozen=True)
class Tiles(Repeat):
    """A loop whose iterations, its *tiles*, may run at once on several threads: see `tiles.py`."""

    work: Dim | None = None  # Of all the tiles, as `Nest.work`. With None, it is found as they run.
    private: tuple[Slot, ...] = ()
    reductions: tuple[Reduction, ...] = ()


Step: TypeAlias = (
    Kernel | Assign | Product | RoutineCall | Reserve | Allocate | Swap | Callback | Branch | Repeat
)


@dataclass(frozen=True)
class Delivery:
    """At the end, the array in a slot must be in this one of the call's arrays."""

    slot: Slot
    shape: Shape
    home: int


@dataclass(frozen=True, eq=False)
class Memory:
    """Where each slot lies: see `loops.passes.memory`."""

    slots: list[Slot]  # All but the scratch of kernels.
    offsets: dict[Slot, int]  # Where in the arena a slot starts. Single elements need none.
    arena_bytes: int
    overlays: dict[Slot, tuple[Slot, int]]  # Where in a result, before that is first written.
    blocks: dict[Slot, int]  # Which growing block a slot of run-time size uses.
    block_count: int
    # Slots that can trade pointers form a family, named by one of them. Others are not listed.
    families: dict[Slot, Slot]
    homeless: frozenset[Slot] = frozenset()  # Of static size, but with no memory at the start.
    owing: frozenset[Slot] = frozenset()  # Of run-time size, whose room may wait for its first use.

    def may_be_displaced(self, delivery: Delivery) -> bool:
        """Whether the array can end up in the home of another, which is about to be written."""
        family = self.families.get(delivery.slot)
        members = [slot for slot, own in self.families.items() if own is family]
        return any(slot.home not in (None, delivery.home) for slot in (delivery.slot, *members))


@dataclass(frozen=True, eq=False)
class Program:
    body: Block
    deliveries: list[Delivery]
    objects: list[object]  # The constants that every call's table of Python objects starts with.
    argument_count: int  # The call's arrays after these are new, and start with nothing in them.
    memory: Memory = field(default=Memory([], {}, 0, {}, {}, 0, {}))  # Empty until the last pass.


def kernels_for(nests: Iterable[Nest]) -> list[Step]:
    """A kernel for each nest that does anything."""

    def does_anything(nest: Nest) -> bool:
        free = (size for axis, size in enumerate(nest.sizes) if axis not in nest.reduced)
        return 0 not in free and not all(store.changes_nothing for store in nest.stores)

    return [Kernel((nest,)) for nest in nests if does_anything(nest)]


def blocks_of(step: Step) -> Sequence[Block]:
    if isinstance(step, Repeat):
        return [step.body]
    return step.sides if isinstance(step, Branch) else []


def walk(block: Block) -> Iterator[Step]:
    for step in block.steps:
        yield step
        for inner in blocks_of(step):
            yield from walk(inner)


def defined_by(step: Step) -> Sequence[Value]:
    """The scalars that a step leaves for later ones."""
    if isinstance(step, Assign):
        return [step.value]
    return step.results if isinstance(step, Branch | Repeat) else []


def bound_by(step: Step) -> Sequence[Value]:
    """The scalars that a step defines for its own blocks."""
    return [step.index, *step.carried] if isinstance(step, Repeat) else []


def exit_of(step: Step) -> Unwind | None:
    return step.exit if isinstance(step, Callback | Repeat) else None


def cold_blocks_of(step: Step) -> list[Block]:
    """The blocks that only a call which is ending runs. Passes and reports leave them alone."""
    fallback, exit = step.fallback if isinstance(step, Callback) else None, exit_of(step)
    return [block for block in (fallback, exit and exit.block) if block]


def walk_with_cold(block: Block) -> Iterator[Step]:
    for step in block.steps:
        yield step
        for inner in (*blocks_of(step), *cold_blocks_of(step)):
            yield from walk_with_cold(inner)


def nests_of(step: Step) -> Sequence[Nest]:
    if isinstance(step, Product):
        return [step.epilogue] if step.epilogue else []
    return step.nests if isinstance(step, Kernel) else []


def places_of(step: Step) -> list[Place]:
    """The elements that a step's own nests or expression load and store."""
    if isinstance(step, Assign):
        return loads_in([step.expression])
    return [place for nest in nests_of(step) for place in nest.places]


def slots_of(step: Step) -> list[Slot]:
    """The slots that a step itself touches, without those of its blocks."""
    found = [place.slot for place in places_of(step)]
    match step:
        case Product():
            found += [step.left.slot, step.right.slot, step.result]
        case RoutineCall():
            found += step.slots
        case Reserve(slot) | Allocate(slot):
            found.append(slot)
        case Swap(first, second):
            found += [first, second]
        case Callback():
            found += [item for item in (*step.operands, *step.results) if isinstance(item, Slot)]
        case Repeat():
            found += step.slots
    if exit := exit_of(step):
        found += exit.reads
    if isinstance(step, Callback) and step.fallback:
        found += (slot for inner in walk(step.fallback) for slot in slots_of(inner))
    return list(dict.fromkeys(found))


def written_slots(step: Step) -> set[Slot]:
    """The slots that a step or its blocks may change."""
    if isinstance(step, Kernel | Product | Assign):
        stored = {store.place.slot for nest in nests_of(step) for store in nest.stores}
        return stored | {step.result} if isinstance(step, Product) else stored
    inner = (item for block in blocks_of(step) for item in block.steps)
    return set(slots_of(step)).union(*map(written_slots, inner))


def slot_users(block: Block) -> Counter[Slot]:
    """How many steps use each slot, other than to make room in it."""
    steps = (step for step in walk(block) if not isinstance(step, Reserve))
    return Counter(slot for step in steps for slot in slots_of(step))


def program_users(program: Program) -> Counter[Slot]:
    """As `slot_users`, with a delivery counting as a use."""
    return slot_users(program.body) + Counter(delivery.slot for delivery in program.deliveries)


def private_slots(loop: Repeat, users: Counter[Slot]) -> list[Slot]:
    """The temporaries of a loop's body, which no iteration passes on."""
    own = (slot for slot, count in slot_users(loop.body).items() if count == users[slot])
    return [slot for slot in own if slot.writable and slot.home is None]


def is_scalar_code(step: Step) -> bool:
    """Whether a step handles single elements, with no loop of its own."""
    return isinstance(step, Assign) or (isinstance(step, Kernel) and not step.nests[0].sizes)


def kernel_count(program: Program) -> int:
    loops = (
        step for step in walk(program.body) if isinstance(step, Kernel | Product | RoutineCall)
    )
    return sum(not is_scalar_code(step) for step in loops)
