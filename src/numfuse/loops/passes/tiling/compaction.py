"""Iterates each element of a masked loop to its fixed point, and spends no time on settled ones.

    for _ in range(200):
        alive = abs(z) < 2
        z[alive] = z[alive] ** 2 + c[alive]

does 200 passes over every element, though most settle after a few (see `settling.py`). Instead each
tile keeps a list of its active elements. It packs them side by side, runs a *burst* of passes on
them in vector registers, and counts those that have settled. Once they are many, it stores all
back and drops them from the list. That is *stream compaction*.

A loop that ends once `alive.any()` is false needs no more than this: the tiles say how many passes
their slowest element took, and the loop's scalars are then advanced by so many.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Region, Value
from numfuse.ir.shapes import at_most, ceiling
from numfuse.ir.types import BOOL, INDEX, ArrayType, DType
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Load,
    Place,
    Position,
    Rewriter,
    Scalar,
    Slot,
    as_index,
    combined,
    cost,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Kernel,
    Nest,
    Program,
    Reduction,
    Repeat,
    Step,
    Store,
    Tiles,
)
from numfuse.loops.ir.tiles import Reordered, counter, is_less, named, plain_loop, tile_step
from numfuse.loops.passes.rewriting import attempt, require, rewrite_steps
from numfuse.loops.passes.tiling.pointwise_passes import PointwisePass
from numfuse.loops.passes.tiling.rounds import Rounds, copies_of
from numfuse.loops.passes.tiling.settling import Simplifier, settling
from numfuse.ops.control import FOREVER
from numfuse.ops.elementwise import Cast

_TILE = 1024  # In elements.
_FEW_ELEMENTS = 63
_FEW_PASSES = 7
_BURST_WORK = 96  # For each element, which repays loading it.
_GROWTH = 8  # A burst may also be so many times shorter than all the earlier ones.
_PACKING_WORK = 64
_LIGHT_PASS = 160  # Twice as many vectors at once then keep the processor busy.
_MOST_ROUND_WORK = 1 << 32  # Ctrl-C waits for a round.
_SHORTEST_ROUND, _LONGEST_ROUND = 32, 1024
_State: TypeAlias = Mapping[Value, tuple[Expression, Expression]]


def compact_loops(program: Program, vector_bytes: int) -> Program:
    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        if isinstance(step, Tiles | Reordered):
            return [step]
        return attempt("compaction", step, lambda loop: _Compactor(loop, vector_bytes).steps())

    return rewrite_steps(program, rule)


def _scalar(dtype: DType = INDEX) -> Value:
    value = Value(ArrayType((), dtype), Region())
    value.low = 0
    return value


def _as_number(condition: Expression) -> Expression:
    return Apply(Cast(INDEX), [condition], INDEX)


def _stores(*stores: Store) -> Kernel:
    return Kernel((Nest((), stores),))


def _carrying(loop: Repeat, state: _State, proceed: Expression = ALWAYS) -> Repeat:
    """The loop with scalars, each given with its first and its next value."""
    return replace(
        loop,
        initial=(ALWAYS, *(first for first, _ in state.values())),
        carried=tuple(state),
        body=Block(loop.body.steps, [proceed, *(following for _, following in state.values())]),
        results=copies_of(list(state)),
    )


class _Compactor:
    def __init__(self, loop: Repeat, vector_bytes: int) -> None:
        require(not at_most(loop.count, _FEW_PASSES), "it is short")
        self.loop, self.body = loop, PointwisePass(loop)
        require(not at_most(self.body.size, _FEW_ELEMENTS), "its arrays are small")
        require(self.body.arrays, "it changes no array")
        self.arrays, self.is_active = settling(loop, self.body)
        nodes = ordered([*self.arrays.values(), self.is_active])
        self.cost = sum(map(cost, nodes)) + 1
        widest = max(node.dtype.itemsize >> (node.dtype.kind == "c") for node in nodes)
        self.width = max(2 * vector_bytes // widest, 1)
        self.copies = 2 if self.cost <= _LIGHT_PASS else 1
        # What is packed for each element: its state, and what it reads that no pass changes.
        self.packed = {Load(self.body.place(slot)): Slot(slot.dtype, _TILE) for slot in self.arrays}
        self.states = dict(zip(self.arrays, self.packed.values(), strict=True))
        for node in nodes:
            if isinstance(node, Load) and self._is_input(node):
                self.packed[node] = Slot(node.dtype, _TILE)
        # Other threads may own some elements of an argument, so only changes are stored to it.
        self.originals = {at: Slot(at.dtype, _TILE) for at in self.arrays if at.is_shared}
        self.list, self.flags = Slot(INDEX, _TILE), Slot(BOOL, _TILE)
        self.ages = Slot(INDEX, _TILE) if self.body.flag and loop.carried else None
        self.total = Place(Slot(INDEX, 1), (), ())
        self.slowest = Place(Slot(INDEX, 1), (), ())  # The passes of a round with any true flag.

    def _is_input(self, node: Load) -> bool:
        if node.operands or node.place.slot in self.arrays:
            return False
        symbols = symbols_in([node])
        return self.body.element in symbols and self.loop.index not in symbols

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        size, work = self.body.size, dims.maximum(self.body.size * self.cost, 1)
        length = dims.minimum(_MOST_ROUND_WORK // work, _LONGEST_ROUND)
        rounds = Rounds(self.loop, named(dims.maximum(length, _SHORTEST_ROUND), 1, None, steps))
        inner: list[Step] = []
        passes, (condition,) = rounds.passes, self._yielded(ALWAYS)[:1]
        if condition is not ALWAYS:  # The scalars alone may end the loop.
            inner.append(trial := self._advance(rounds, passes, passes))
            passes = dims.of(trial.results[-1])
        reductions = [Reduction(self.slowest.slot, (), "maximum")] if self.body.flag else []
        inner += [_stores(Store(self.slowest, Position(0)))] if reductions else []
        tile = counter(count := ceiling(size, _TILE))
        private = [*self.packed.values(), self.list, self.flags, self.total.slot]
        private += [*self.originals.values(), *filter(None, [self.ages])]
        body = self._tile(tile.dim * _TILE, rounds.first, passes)
        inner.append(tile_step(tile, count, body, passes * work, private, reductions))
        following: list[Expression] = [ALWAYS]
        if reductions or self.loop.carried or condition is not ALWAYS:
            slowest = _scalar()
            inner.append(Assign(slowest, Load(self.slowest) if reductions else Position(passes)))
            inner.append(advance := self._advance(rounds, passes, slowest.dim))
            following = list(map(Scalar, advance.results[:-1]))
        return [*steps, rounds.loop(inner, following)]

    def _yielded(self, some: Expression, index: Dim | None = None) -> list[Expression]:
        scalars: dict[Symbol, Expression] = {self.body.some: some}
        scalars |= {} if index is None else {self.loop.index: Position(index)}
        return Simplifier()(list(map(Rewriter(scalars=scalars).expression, self.body.scalars)))

    def _advance(self, rounds: Rounds, passes: Dim, slowest: Dim) -> Repeat:
        """Run the scalars alone. That gives the condition, those carried, and the passes run."""
        number = counter(passes)
        yielded = self._yielded(is_less(number.dim, slowest), rounds.first + number.dim)
        names = _scalar(BOOL), *self.loop.carried, _scalar()
        first = ALWAYS, *map(Scalar, rounds.carried), Position(0)
        pairs = zip(first, (*yielded, Position(number.dim + 1)), strict=True)
        state = dict(zip(names, pairs, strict=True))
        return _carrying(plain_loop(number, passes, []), state, yielded[0])

    def _tile(self, start: Dim, first: Dim, passes: Dim) -> list[Step]:
        steps: list[Step] = []
        length = named(dims.minimum(_TILE, self.body.size - start), 1, _TILE, steps)
        left, done, inner = _scalar(), _scalar(), list[Step]()
        blocks = named(ceiling(left.dim, self.width * self.copies), 1, None, inner)
        padded = blocks * self.width * self.copies
        # At first all the elements are active, so vectors can copy them.
        is_whole, at = is_less(done.dim, 1), counter(padded)
        whole = Kernel((Nest((length,), self._packing(dims.axis(0), start + dims.axis(0))),))
        inner.append(Branch(is_whole, (Block([whole]), Block())))
        # Copies of the last element fill up the last block.
        unpacked = length * (1 - dims.minimum(done.dim, 1))
        position = unpacked + at.dim
        listed = as_index(Load(Place.flat(self.list, dims.minimum(position, left.dim - 1))))
        inner.append(plain_loop(at, padded - unpacked, [_stores(*self._packing(position, listed))]))
        inner.append(bursts := self._bursts(left.dim, blocks, first, done.dim, passes))
        remaining, after, _ = map(dims.of, bursts.results)
        whole = Kernel((Nest((length,), self._unpacking(dims.axis(0), start + dims.axis(0))),))
        at = counter(left.dim)
        stores = self._unpacking(at.dim, as_index(Load(Place.flat(self.list, at.dim))))
        scattered = plain_loop(at, left.dim, [_stores(*stores)])
        inner.append(Branch(is_whole, (Block([whole]), Block([scattered]))))
        inner += self._noting_slowest(left.dim, done.dim, passes, remaining, after)
        proceed = is_less(0, dims.minimum(remaining, passes - after))
        inner.append(Branch(proceed, (Block([self._filter(left.dim)]), Block())))
        state = {
            left: (Position(length), Position(remaining)),
            done: (Position(0), Position(after)),
        }
        return [*steps, _carrying(plain_loop(counter(FOREVER), FOREVER, inner), state, proceed)]

    def _packing(self, position: Dim, element: Dim) -> tuple[Store, ...]:
        rewriter = Rewriter(scalars={self.body.element: Position(element)})
        values = {own: rewriter.expression(node) for node, own in self.packed.items()}
        values |= {own: values[self.states[slot]] for slot, own in self.originals.items()}
        values[self.list] = Position(element)
        values |= {self.ages: Position(0)} if self.ages else {}
        return tuple(Store(Place.flat(own, position), value) for own, value in values.items())

    def _unpacking(self, position: Dim, element: Dim) -> tuple[Store, ...]:
        stores = []
        for slot, own in self.states.items():
            place, value = Place.flat(slot, element), Load(Place.flat(own, position))
            if original := self.originals.get(slot):
                stores.append(kept.changes(place, Load(Place.flat(original, position)), value))
            else:
                stores.append(Store(place, value))
        return tuple(stores)

    def _over(self, count: Dim, combine: str, term: Expression, steps: list[Step]) -> Dim:
        """Reduce integers along the packed elements."""
        store = Store(self.total, term, combine)
        steps.append(Kernel((Nest((count,), (store,), frozenset([0])),)))
        steps.append(Assign(total := _scalar(), Load(self.total)))
        return total.dim

    def _bursts(self, count: Dim, blocks: Dim, first: Dim, before: Dim, passes: Dim) -> Repeat:
        """Go on until the work wasted on settled elements would have paid for packing anew."""
        done, wasted, steps = _scalar(), _scalar(), list[Step]()
        wanted = dims.maximum(done.dim // _GROWTH, max(_BURST_WORK // self.cost, 1))
        burst = named(dims.minimum(wanted, passes - done.dim), 1, None, steps)
        steps.append(self._burst(blocks, first + done.dim, burst))
        flag = _as_number(Load(Place.flat(self.flags, dims.axis(0))))
        active = self._over(count, "add", flag, steps)
        waste = wasted.dim + (count - active) * burst * self.cost
        state: _State = {
            _scalar(): (Position(count), Position(active)),
            done: (Position(before), Position(done.dim + burst)),
            wasted: (Position(0), Position(waste)),
        }
        spare = dims.minimum(passes - done.dim - burst, count * _PACKING_WORK - waste)
        proceed = is_less(0, dims.minimum(active, spare))
        return _carrying(plain_loop(counter(FOREVER), FOREVER, steps), state, proceed)

    def _noting_slowest(
        self, count: Dim, before: Dim, passes: Dim, remaining: Dim, after: Dim
    ) -> list[Step]:
        steps: list[Step] = []
        if not self.body.flag:
            return steps
        # Without scalars, it matters only whether any element outlasts the round.
        slowest = passes * dims.minimum(remaining, 1) * (after // passes)
        if self.ages:
            age = Load(Place.flat(self.ages, dims.axis(0)))
            slowest = before + self._over(count, "maximum", age, steps)
        most = combined("maximum", Load(self.slowest), Position(slowest))
        return [*steps, _stores(Store(self.slowest, most))]

    def _burst(self, blocks: Dim, first: Dim, passes: Dim) -> Repeat:
        block, stores = counter(blocks), list[Store]()
        for copy in range(self.copies):
            stores += self._pass((block.dim, copy, dims.axis(0)), first + dims.axis(1))
        nest = Nest((self.width, passes), tuple(stores), serial=frozenset([1]))
        return plain_loop(block, blocks, [Kernel((nest,))])

    def _pass(self, index: Sequence[Dim], number: Dim) -> list[Store]:
        shape = _TILE // (self.copies * self.width), self.copies, self.width

        def place(slot: Slot) -> Place:
            return Place(slot, shape, tuple(index))

        own = {(at.place.slot, at.place.offset): slot for at, slot in self.packed.items()}
        packing = Rewriter(
            forward=lambda at: (
                Load(place(own[key])) if (key := (at.slot, at.offset)) in own else None
            )
        )
        scalars: dict[Symbol, Expression] = {
            self.body.element: Load(place(self.list)),
            self.loop.index: Position(number),
        }
        rewriter = Rewriter(scalars=scalars)
        values = {self.states[slot]: value for slot, value in self.arrays.items()}
        values[self.flags] = self.is_active
        if self.ages:
            values[self.ages] = combined("add", Load(place(self.ages)), _as_number(self.is_active))
        return [
            Store(place(slot), rewriter.expression(packing.expression(value)))
            for slot, value in values.items()
        ]

    def _filter(self, count: Dim) -> Repeat:
        """Drop the settled elements from the list."""
        at, filled = counter(count), _scalar()
        store = Store(Place.flat(self.list, filled.dim), Load(Place.flat(self.list, at.dim)))
        flag = _as_number(Load(Place.flat(self.flags, at.dim)))
        state: _State = {filled: (Position(0), combined("add", Scalar(filled), flag))}
        return _carrying(plain_loop(at, count, [_stores(store)]), state)
