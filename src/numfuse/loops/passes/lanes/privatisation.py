"""Gives threads to a loop whose iterations meet only in totals, by giving each tile its own.

    for i in range(n):                      tiles t < 16, reducing force and energy by add:
        for j in range(i):                      for i in the tile's sixteenth of range(n):
            force[j] += pull(i, j)                  for j in range(i):
            energy += potential(i, j)                   ...

That regroups the terms, so it is done only to integers, or under `fast_math`. The number of tiles
follows from the sizes alone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.ir.shapes import at_most
from numfuse.loops.ir.expressions import (
    Expression,
    Literal,
    Load,
    Place,
    Position,
    Rewriter,
    Scalar,
    Slot,
    combined,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.kept import ALWAYS, choose
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Program,
    Reduction,
    Repeat,
    Step,
    Store,
    Tiles,
    places_of,
    walk,
    walk_with_cold,
)
from numfuse.loops.ir.tiles import counter, named, tile_step
from numfuse.loops.passes.copying import Copier
from numfuse.loops.passes.dependence import are_distinct, defined_in
from numfuse.loops.passes.lanes import costs
from numfuse.loops.passes.lanes.accumulations import Accumulation, Term, combiner, terms_of
from numfuse.loops.passes.lanes.fission import (
    Lateness,
    contested_places,
    is_watched,
    new_scalar,
    scalars_used,
    stored,
)
from numfuse.loops.passes.lanes.plans import MOST_UNPOLLED_WORK
from numfuse.loops.passes.lanes.temporaries import Temporaries
from numfuse.loops.passes.rewriting import Unsuitable, attempt, require, rewrite_steps

_LEAST_WORK = 1 << 19  # In additions of scalars. With vectors that is some ten microseconds.
_MOST_TILES = 16
_WORK_FOR_EACH_ELEMENT = 200  # Of a tile's own totals, which it has to clear and to hand in.
_OTHER_USE = "a total is read"


def privatise(program: Program, fast_math: bool) -> Program:
    if not any(isinstance(step, Repeat) for step in walk(program.body)):
        return program
    temporaries = Temporaries(program)

    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        if isinstance(step, Tiles):
            return [step]
        return attempt("privatisation", step, lambda loop: _in_tiles(loop, temporaries, fast_math))

    return rewrite_steps(program, rule)


class _Flows:
    """Follows the totals through a loop, and collects the terms that each one takes in."""

    def __init__(self, loop: Repeat, slots: Collection[Slot]) -> None:
        self._slots = slots
        self._state: set[Value | Slot] = {*loop.carried, *slots}
        totals: list[Value | Slot] = [*loop.carried, *slots]
        self.terms: dict[Value | Slot, list[Term]] = {total: [] for total in totals}
        # The scalars that hold something of a total, in terms of the totals.
        self._held: dict[Symbol, Expression] = {value: Scalar(value) for value in loop.carried}
        self._stale: set[Symbol] = set()  # Those that have missed a store since they were loaded.
        for value, outcome in zip(loop.carried, self._block(loop.body)[1:], strict=True):
            self.terms[value] += terms_of(outcome, value, self._state)

    def _seen_through(self, expression: Expression) -> Expression:
        require(self._stale.isdisjoint(symbols_in(ordered([expression]))), "a store intervenes")
        return Rewriter(scalars=self._held).expression(expression)

    def _sources(self, *expressions: Expression) -> list[Symbol | Place]:
        nodes = ordered(expressions)
        loads = [at.place for at in nodes if isinstance(at, Load) and at.place.slot in self._slots]
        return [*loads, *filter(self._held.__contains__, symbols_in(nodes))]

    def _hold(self, value: Value, expression: Expression) -> None:
        if self._sources(expression):
            self._held[value] = expression

    def _block(self, block: Block) -> list[Expression]:
        for step in block.steps:
            match step:
                case Assign(value, expression):
                    self._hold(value, self._seen_through(expression))
                case Kernel(nests):
                    for nest in nests:
                        require(not self._sources(*map(Position, nest.sizes)), _OTHER_USE)
                        self._stores(nest.stores)
                case Branch(condition, sides, results):
                    self._branch(self._seen_through(condition), sides, results)
                case Repeat():
                    self._repeat(step)
                case Callback(unless=Expression()):
                    require(self._held.keys().isdisjoint(scalars_used([step])), _OTHER_USE)
                    cold = walk_with_cold(Block([step]))
                    used = (place.slot for inner in cold for place in places_of(inner))
                    require(step.fallback or self._state.isdisjoint(used), _OTHER_USE)
                case _:
                    raise Unsuitable("it has a call, a product or an array that grows")
        return list(map(self._seen_through, block.scalars))

    def _stores(self, stores: Iterable[Store]) -> None:
        written = []
        for store in stores:
            place, value = store.place, self._seen_through(store.value)
            require(not self._sources(Position(place.offset), store.label or ALWAYS), _OTHER_USE)
            if place.slot in self._slots:
                require(not store.combine and not store.is_alarm, "a total is overwritten")
                self.terms[place.slot] += terms_of(value, place, self._state)
                written.append(place)
            else:
                require(not self._sources(value), _OTHER_USE)
        for name, expression in self._held.items():
            loads = [at for at in self._sources(expression) if isinstance(at, Place)]
            if any(a.slot is b.slot and not are_distinct(a, b) for a in loads for b in written):
                self._stale.add(name)

    def _branch(self, test: Expression, sides: Iterable[Block], results: Iterable[Value]) -> None:
        if self._sources(test):  # As for `if x < least: least = x`.
            require(all(isinstance(at, Assign) for side in sides for at in side.steps), _OTHER_USE)
        for result, *pair in zip(results, *map(self._block, sides), strict=True):
            self._hold(result, choose(test, *pair))

    def _repeat(self, loop: Repeat) -> None:
        """An inner loop stands for one more term, of the kind of those that it takes in."""
        initial = list(map(self._seen_through, loop.initial))
        require(not self._sources(Position(loop.count), initial[0]), _OTHER_USE)
        own = {at: first for at, first in zip(loop.carried, initial[1:], strict=True)}
        own = {value: first for value, first in own.items() if self._sources(first)}
        for name, expression in self._held.items():
            if any(isinstance(at, Place) for at in self._sources(expression)):
                self._stale.add(name)
        self._held |= {value: Scalar(value) for value in own}
        self._state.update(own)
        proceed, *outcomes = self._block(loop.body)
        require(not self._sources(proceed), _OTHER_USE)
        for value, result, outcome in zip(loop.carried, loop.results, outcomes, strict=True):
            require(value in own or not self._sources(outcome), _OTHER_USE)
            if value in own:
                require(
                    not any(isinstance(at, Place) for at in self._sources(own[value])), _OTHER_USE
                )
                total = own[value]
                for kind in dict.fromkeys(at.kind for at in terms_of(outcome, value, self._state)):
                    total = Term(kind, Literal(0, total.dtype)).onto(total)
                self._held[result] = total


def _in_tiles(loop: Repeat, temporaries: Temporaries, fast_math: bool) -> list[Step]:
    require(loop.runs_through and not at_most(loop.count, _MOST_TILES), "it is short, or may be")
    likely = costs.plain_cost(loop.body, 1) * costs.trips(loop)
    require(likely >= _LEAST_WORK, "it does little work")
    require(any(isinstance(step, Repeat) for step in walk(loop.body)), "it has no inner loop")
    require(not is_watched(loop), "a call that ends in it would show its totals")
    private, inner = temporaries.of(loop), defined_in(loop)
    contested = contested_places(loop, private)
    require(contested or loop.carried, "it has no totals")
    places = [at for step in walk(loop.body) for at in places_of(step)]
    shapes = {at.slot: at.shape for at in places if at in contested}
    for place in (place for place in places if place.slot in shapes):
        is_steady = place.shape == shapes[place.slot] != (0,)
        require(is_steady and inner.isdisjoint(values_in(place.shape)), "a total changes its shape")
        require(not (place.slot.is_shared or place.slot.layout), "a total is the caller's")
    reused = {slot: replace(slot) for slot in private if slot in loop.slots}
    require(all(slot.size is not None for slot in reused), "a temporary has its room from outside")
    lateness = Lateness(loop, [*loop.carried, *contested])
    inner_loops = (step for step in walk(loop.body) if isinstance(step, Repeat))
    require(any(map(lateness.is_whole, inner_loops)), "its totals wait for its inner loops")
    kinds = {}
    for target, terms in _Flows(loop, shapes).terms.items():
        kind = Accumulation(Place(Slot(target.dtype, 1), (), ()), target.dtype, terms).joining(
            fast_math
        )
        require(kind, "the order of its terms matters")
        # A partial of Python's `min` would have to pass over a NaN where the tiles are joined.
        require(isinstance(target, Value) or kind == combiner(kind or ""), "it chooses elements")
        kinds[target] = kind or ""
    work = costs.most_work(loop)
    require(work is not None, "its work is not known")
    assert work is not None
    size = sum(map(dims.product, shapes.values())) + 1
    count = dims.minimum(
        dims.maximum(dims.floordiv(work, _WORK_FOR_EACH_ELEMENT * size), 1), _MOST_TILES
    )
    require(count != 1, "its totals are large")
    reductions = [Reduction(slot, shape, kinds[slot]) for slot, shape in shapes.items()]
    if reused:  # The tiles' own copies are not the array that the steps outside see.
        moving = Rewriter(move=lambda at: replace(at, slot=reused.get(at.slot, at.slot)))
        body = Copier(moving, reused).block(loop.body)
        slots = tuple(slot for slot in loop.slots if slot not in reused)
        loop, private = (
            replace(loop, body=body, slots=slots),
            [reused.get(at, at) for at in private],
        )
    return _tiles(loop, count, work, private, reductions, [kinds[at] for at in loop.carried])


def _tiles(
    loop: Repeat,
    count: Dim,
    work: Dim,
    private: list[Slot],
    reductions: list[Reduction],
    kinds: list[str],
) -> list[Step]:
    before: list[Step] = []
    steps: list[Step] = []
    count, total = named(count, 1, _MOST_TILES, before), dims.maximum(loop.count, 0)
    tile = counter(count)
    start = named(dims.floordiv(tile.dim * total, count), 0, total, steps)
    stop = named(dims.floordiv((tile.dim + 1) * total, count), start, total, steps)
    index = counter(stop - start)
    body = Block(
        [Assign(loop.index, Position(start + index.dim)), *loop.body.steps], loop.body.scalars
    )
    results = tuple(new_scalar(value.dtype, value) for value in loop.results)
    neutrals = [Term(kind, Scalar(at)).neutral for kind, at in zip(kinds, results, strict=True)]
    part = replace(loop, count=stop - start, index=index, initial=(ALWAYS, *neutrals), body=body)
    steps.append(replace(part, results=results))
    after: list[Step] = []
    for kind, own, neutral, first, result in zip(
        kinds, results, neutrals, loop.initial[1:], loop.results, strict=True
    ):
        place = Place(Slot(own.dtype, 1), (), ())
        reductions.append(Reduction(place.slot, (), combiner(kind)))
        before.append(stored(Store(place, neutral)))
        steps.append(stored(Store(place, combined(combiner(kind), Load(place), Scalar(own)))))
        after.append(Assign(result, Term(kind, Load(place)).onto(first)))
    tiles = tile_step(tile, count, steps, work, private, reductions, loop.origin)
    if not at_most(work, MOST_UNPOLLED_WORK):
        tiles = replace(tiles, is_indivisible=False, exit=loop.exit)
    return [*before, tiles, *after]
