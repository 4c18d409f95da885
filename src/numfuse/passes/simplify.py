"""One sweep of folding, algebra, common subexpressions and simpler control flow.

The graph is copied node by node through an `Emitter`, so a rule sees operands that are simplified
already. A branch whose condition is known is inlined, a cheap one becomes selects (if-conversion),
and a loop stops carrying what it never changes:

    if c:                           y = select(c, x + 1, x)
        y = x + 1
    else:
        y = x * 1

To add an identity, write `rule(out, op, *operands)` and list it in `_RULES`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Graph, Node, Primitive, Region, Value, building, emit
from numfuse.ir.rewrite import Cloner, by_op, declared_types
from numfuse.ir.types import INDEX_SCALAR, ArrayType
from numfuse.ops.control import If, Loop, index_parameter
from numfuse.ops.effects import Check
from numfuse.ops.elementwise import Bitcast, Cast, Elementwise, Select
from numfuse.ops.reductions import ArgReduce, MatMul, Reduce
from numfuse.ops.sources import DimValue
from numfuse.ops.views import Concatenate, Reshape, Update, View
from numfuse.passes import algebra, contractions, layout, regions
from numfuse.passes.emitter import Emitter, Rule, uniform
from numfuse.passes.folding import decide_by_range, fold_constants, fold_dimension
from numfuse.passes.ranges import HIGHEST

# Emits a better way to a node's result, which an analysis of the whole graph has found.
Rewrite: TypeAlias = Callable[["Simplifier"], Value]

_DEEPEST_MERGED = 48  # Merging branches nests them, and every stage recurses on nested regions.
_POINTWISE: list[Rule] = [layout.work_before_views, fold_constants]
_RULES: Mapping[type[Primitive], Sequence[Rule]] = {
    Elementwise: [
        *_POINTWISE,
        algebra.simplify_elementwise,
        decide_by_range,
        algebra.compare_each_choice,
        algebra.multiply_by_reciprocal,
        layout.update_one_part,
    ],
    Select: [algebra.simplify_select, *_POINTWISE],
    Cast: [algebra.simplify_cast, *_POINTWISE, algebra.compare_each_choice],
    Bitcast: [algebra.simplify_bitcast, *_POINTWISE],
    DimValue: [fold_dimension],
    View: [layout.simplify_view, fold_constants],
    Update: [layout.simplify_update, fold_constants],
    Reshape: [layout.simplify_reshape, fold_constants],
    Concatenate: [layout.simplify_concatenate, fold_constants],
    Reduce: [contractions.simplify_reduce, fold_constants],
    ArgReduce: [contractions.simplify_arg_reduce, fold_constants],
    MatMul: [contractions.simplify_product, fold_constants],
}


def _rules(op: Primitive) -> Sequence[Rule]:
    """An operation with no algebra of its own gets the rules that its traits allow."""
    if type(op) in _RULES:
        return _RULES[type(op)]
    # NumPy's matrix routines may round otherwise than the back end's.
    is_kept = op.is_marker or op.is_generated or op.sums_products or op.mesh
    return () if is_kept else _POINTWISE if op.is_pointwise else [fold_constants]


def _is_false(condition: Value) -> bool:
    truth = uniform(condition)
    return truth is not None and not truth


class Simplifier(Cloner):
    """Copies a graph through an `Emitter`. The copy is left with dead code."""

    def __init__(self, old: Graph, fast_math: bool, rewrites: Mapping[Node, Rewrite]) -> None:
        super().__init__()
        self._old = old
        self._new = old.blank()
        self.out = Emitter(self._new, _rules, fast_math)
        self._rewrites = rewrites
        self._places: dict[Node, tuple[Sequence[Node], int]] = {}
        self._merged: set[Node] = set()
        self.unfinished = False  # Whether another sweep is known to find more.

    def sweep(self) -> Graph:
        with building(self._new) as graph:
            arguments = [self.parameter(value, graph) for value in self._old.parameters]
            for argument in arguments:
                # NumPy limits an array's bytes, counting an empty axis as one element.
                for size in map(dims.as_atom, argument.shape):
                    if isinstance(size, Value):
                        self.out.ranges.narrow(size, (0, HIGHEST // argument.dtype.itemsize))
            graph.results = self.inline(self._old, arguments)
        return graph

    def value(self, old: Value) -> Value:
        new = self.copies.get(old, old)
        return self.out.truths.get(new, new)

    def parameter(self, old: Value, region: Region) -> Value:
        new = super().parameter(old, region)
        self.out.ranges.define(new)
        return new

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        super().inline(region, arguments)
        return self._passed(region.results)

    def _passed(self, old: Sequence[Value]) -> list[Value]:
        """Values that enter or leave a region, where a size must be spelt as the types spell it."""
        sizes = {size for value in old for size in value.shape}
        return [
            self.out.dim_value(self.dim(value.dim))
            if value.expression in sizes
            else self.value(value)
            for value in old
        ]

    def run(self, nodes: Sequence[Node]) -> None:
        for position, node in enumerate(nodes):
            if node.regions:
                self._places[node] = nodes, position
        super().run(nodes)

    def visit(self, node: Node) -> Sequence[Value]:
        if node in self._merged:
            self._merged.remove(node)
            return self.values(node.results)
        if not any(map(regions.has_bounds, node.results)):
            return self._replace(node)
        start = Symbol().serial
        results = self._replace(node)
        self._restate_bounds(node.results, results, start)
        return results

    @by_op
    def _replace(self, node: Node) -> Sequence[Value]:
        if rewrite := self._rewrites.get(node):
            return [rewrite(self)]
        op, operands = node.op.map_dims(self.dim), self.values(node.operands)
        if op.effect or not node.results:
            return emit(op, operands).results
        if len(node.results) == 1:
            return [self.out.make(op, *operands)]
        return self.out.make_several(op, *operands)

    @_replace.register(Check)
    def _check(self, node: Node, op: Check) -> Sequence[Value]:
        operands = self.values(node.operands)
        if not uniform(operands[0]):
            emit(op, operands)
            self.out.assume(operands[0], True)
        return ()

    def _restate_bounds(self, olds: Sequence[Value], news: Sequence[Value], start: int) -> None:
        """Bounds may rely on the checks so far, so an older value has them only from here on."""
        self.bind(olds, news)
        ranges = self.out.ranges
        for old, new in zip(olds, news, strict=True):
            if not regions.has_bounds(old) or new.type != INDEX_SCALAR:
                continue
            low, high = (None if end is None else self.dim(end) for end in (old.low, old.high))
            mentioned = [symbol for end in (low, high) for symbol in dims.symbols(end or 0)]
            is_newest = all(symbol.serial < new.serial for symbol in mentioned)
            if new.serial > start and is_newest and new.expression is None:
                new.low, new.high = low, high
                ranges.read_bounds(new)
                continue
            if low is not None:
                ranges.assume_nonnegative(ranges.exact(new) - low)
            if high is not None:
                ranges.assume_nonnegative(high - ranges.exact(new))

    @_replace.register(If)
    def _branch(self, node: Node, op: If) -> Sequence[Value]:
        condition = self.value(node.operands[0])
        if (truth := uniform(condition)) is not None:
            return self.inline(node.regions[0 if truth else 1], [])
        tail = regions.mergeable_tail(*self._places[node])
        if tail and self.out.depth + node.height + tail[-1].height > _DEEPEST_MERGED:
            tail = ()
        later = tail[-1].results if tail else ()

        def side(taken: bool) -> list[Value]:
            results = self.inline(node.regions[0 if taken else 1], [])
            if not tail:
                return results
            self.bind(node.results, results)
            self.run(tail)
            return self._passed((*node.results, *later))

        start = Symbol().serial
        results = self._fork(condition, declared_types((*node.results, *later), self.dim), side)
        if tail:
            self._restate_bounds((*node.results, *later), results, start)
            self._merged.add(tail[-1])
            self.unfinished = True
        return results[: len(node.results)]

    def _fork(
        self, condition: Value, types: Sequence[ArrayType], side: Callable[[bool], list[Value]]
    ) -> list[Value]:
        sides = []
        for taken in (True, False):
            with self.out.region(is_loop=False) as region:
                self.out.assume(condition, taken)
                region.results = side(taken)
            sides.append(region)
        match condition.producer:
            case Node(Elementwise("invert"), [operand]):
                condition, sides = operand, sides[::-1]
        if all(map(regions.is_number, sides[0].results)) and regions.can_speculate(sides):
            pairs = zip(*(self.inline(region, []) for region in sides), strict=True)
            return [self.out.select(condition, *pair) for pair in pairs]
        return self._join(condition, types, sides)

    def _join(
        self, condition: Value, types: Sequence[ArrayType], sides: Sequence[Region]
    ) -> list[Value]:
        """Emit a branch with only the results that need one."""
        sizes = {symbol for type in types for size in type.shape for symbol in dims.symbols(size)}
        outside: dict[int, Value] = {}
        renumbered: dict[int, Dim] = {}
        for position, (a, b) in enumerate(zip(*(side.results for side in sides), strict=True)):
            if a is b:
                outside[position] = a
            elif a.producer and b.producer and a.producer.op == b.producer.op == DimValue(a.dim):
                outside[position] = self.out.dim_value(a.dim)
            elif regions.is_number(a) and a.region not in sides and b.region not in sides:
                is_size = dims.as_atom(dims.result(position)) in sizes
                if not is_size:
                    outside[position] = self.out.select(condition, a, b)
            is_kept = position not in outside
            renumbered[position] = (
                dims.result(position - len(outside)) if is_kept else outside[position].dim
            )
        kept = [position for position in range(len(types)) if position not in outside]
        for side in sides:
            side.results = [side.results[position] for position in kept]
        op = If(
            tuple(types[at].map_dims(lambda dim: dims.fill(dim, "r", renumbered)) for at in kept)
        )
        outside.update(zip(kept, emit(op, [condition], sides).results, strict=True))
        return [outside[position] for position in range(len(types))]

    @_replace.register(Loop)
    def _loop(self, node: Node, op: Loop) -> Sequence[Value]:
        out, (body,) = self.out, node.regions
        count, proceed, *initial = self._passed(node.operands)
        zero = out.dim_value(0)
        if _is_false(proceed) or out.ranges.decide("less_equal", count, zero):
            return initial
        if not self._runs_once_at_most(count, body):
            return self._repeat(node, count, proceed, initial)
        runs = out.apply("bitwise_and", proceed, out.apply("less", zero, count))

        def side(taken: bool) -> list[Value]:
            return self.inline(body, [zero, *initial])[1:] if taken else initial

        if uniform(runs):
            return side(True)
        return self._fork(runs, declared_types(node.results, self.dim), side)

    def _runs_once_at_most(self, count: Value, body: Region) -> bool:
        return self.out.ranges.span(count)[1] <= 1 or _is_false(body.results[0])

    def _repeat(
        self, node: Node, count: Value, proceed: Value, initial: list[Value]
    ) -> Sequence[Value]:
        (old,) = node.regions
        fixed = regions.unchanging(node)
        changing = [position for position, is_fixed in enumerate(fixed) if not is_fixed]
        with self.out.region(is_loop=True) as body:
            self.out.assume(proceed, True)
            index = self.copies[old.parameters[0]] = self._index(old, body, count)
            for parameter, start, is_fixed in zip(old.parameters[1:], initial, fixed, strict=True):
                self.copies[parameter] = start if is_fixed else self.parameter(parameter, body)
            again, *following = self.inline(old, [index, *self.values(old.parameters[1:])])
            body.results = [again, *(following[position] for position in changing)]
        loop = emit(Loop(), [count, proceed, *(initial[at] for at in changing)], [body])
        if any(regions.unchanging(loop)) or self._runs_once_at_most(count, body):
            self.unfinished = True
        results = dict(zip(changing, loop.results, strict=True))
        return [results.get(position, start) for position, start in enumerate(initial)]

    def _index(self, old: Region, body: Region, count: Value) -> Value:
        ranges = self.out.ranges
        index = index_parameter(body, ranges.exact(count) if ranges.is_exact(count) else HIGHEST)
        if old.parameters[0].high is not None:  # Dimensions may have been simplified by this one.
            index.high = self.dim(old.parameters[0].high)
        ranges.define(index)
        ranges.narrow(index, (0, ranges.span(count)[1] - 1))
        return index
