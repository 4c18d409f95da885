"""Finds the nodes of a loop that can run before it, and the checks that only need its ends.

    for i in range(n):
        check(i < len(x))
        x[i] *= exp(t)

Here `exp(t)` uses nothing that the loop changes. It may pass the check only because it cannot fail.
The check is *convex*: `i` is affine in the index, so the condition holds for every index between
two for which it holds. Testing 0 and `n - 1` is enough. `hoisting` then moves both.

Work that the loop might not reach moves only if little would be wasted. `laziness` has the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from numfuse.ir import dims
from numfuse.ir.graph import Effect, Node, Region, Value, values_in
from numfuse.ir.shapes import at_most
from numfuse.ir.types import INDEX_SCALAR
from numfuse.ops.build import as_view
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.sources import DimValue, Iota
from numfuse.ops.views import View
from numfuse.passes.dead_code import may_never_end
from numfuse.passes.emitter import uniform
from numfuse.passes.ranges import OVERFLOWS
from numfuse.passes.regions import has_bounds
from numfuse.passes.waste import is_linear, is_slight

_LARGEST_FALLBACK = 1000  # Nodes. A check is a small part of a longer loop, and may stay in it.


def is_safe(node: Node) -> bool:
    """Whether the node may run although a check or a condition before it fails."""
    if node.regions or node.op.is_marker or any(map(has_bounds, node.results)):
        return False
    return not node.op.may_fail(node)


def _tested(check: Node) -> list[Value]:
    """What a check uses, other than for its frame state."""
    return [*check.inputs, *values_in(size for value in check.inputs for size in value.shape)]


class Invariants:
    """What moves out of one loop, whose own inner loops have been dealt with.

    `guards` has the fallbacks of those inner loops, each with the guards that follow it. If the
    loop is inside others, the values from before them all have serial numbers below `nest_start`.
    """

    def __init__(
        self, loop: Node, nest_start: int | None, guards: Mapping[Node, Sequence[Node]]
    ) -> None:
        (self._body,) = loop.regions
        self._guards = guards
        nodes = list(self._body.walk())
        checks = [node for node in nodes if node.op.effect is Effect.CHECK]
        self._keeps_order = any(check.op.state for check in checks)
        self._is_one_statement = len({check.location for check in checks}) == 1
        self._may_fall_back = len(nodes) <= _LARGEST_FALLBACK
        self.needs_fallback = False  # Whether a check that moves might not be the first to fail.
        self._index = self._body.parameters[0]
        self._nest_start = nest_start
        self._count = loop.operands[0].dim
        self._is_sure_to_run = bool(uniform(loop.operands[1])) and at_most(1, self._count)
        self._steady: set[Value] = set()  # What it makes from values from before all the loops.
        self._varying: set[Value] = set(self._body.parameters)
        self._candidates: list[Node] = []  # In order, all that could run before the loop.
        self._repeated: set[Value] = set()  # Cheap work on nothing but broadcasts.
        # Scalars computed from the index and invariants alone; those of them that are affine in
        # it; and conditions that hold for every index between two for which they hold.
        self.indexed: set[Value] = {self._index}
        self._affine: set[Value] = {self._index}
        self._convex: set[Value] = set()
        self._checked: set[tuple[str, tuple[Value, ...]]] = set()
        ends_early = not uniform(self._body.results[0]) or may_never_end(loop)
        self._runs_through = not (ends_early or loop.calls_host)
        # How many it is sure to make, unless a check fails.
        self._trips = self._count if uniform(loop.operands[1]) and not ends_early else 0
        self.moved: set[Node] = set()  # These leave the body.
        self.at_ends: set[Node] = set()  # Those of them that check the first and last index.
        self._scan()
        self.moved.update(node for node in self._body.nodes if self._has_lost_its_guards(node))
        self.ahead = self._needed()  # These run before the loop.

    def may_waste(self, node: Node) -> bool:
        """Whether the node may run although the loop makes no trips.

        A branch around an inner loop of fixed length would keep the nest from becoming a kernel.
        """
        start, counts = self._nest_start, values_in([self._count])
        is_fixed = start is not None and all(value.serial < start for value in counts)
        return is_slight(node, self._trips) or (is_fixed and is_linear(node))

    def _is_invariant(self, values: Iterable[Value]) -> bool:
        return self._varying.isdisjoint(values)

    def _scan(self) -> None:
        remaining = Effect.NONE  # The strongest effect among the nodes that stay so far.
        for node in self._body.nodes:
            if (node.op.state and node.is_pure) or node in self._guards:  # A safepoint stays.
                continue
            if node.op.effect is Effect.CHECK:
                if not self._take_check(node, remaining):
                    remaining = max(remaining, node.effect)
            elif self._is_invariant(node.uses) and self._may_lead(node, remaining):
                self._take(node)
            else:
                remaining = max(remaining, node.effect)
                self._keep(node)
                self._follow_index(node)

    def _take_check(self, node: Node, remaining: Effect) -> bool:
        is_invariant = self._is_invariant(_tested(node)) and remaining < Effect.ORDERED
        if not (is_invariant or self._is_convex_check(node)):
            return False
        is_first = (is_invariant and not remaining) or self._is_one_statement
        if self._keeps_order and not (is_first and node.op.state and self._is_steady(node)):
            if not self._may_fall_back:
                return False
            self.needs_fallback = True
        self._take(node)
        if not is_invariant:
            self.at_ends.add(node)
            self._note_overflow_check(node.operands[0])
        return True

    def _is_steady(self, check: Node) -> bool:
        """Whether its frame state is the same in every iteration."""
        return self._is_invariant(set(check.uses).difference(_tested(check)).union(check.saved))

    def _has_lost_its_guards(self, node: Node) -> bool:
        return node in self._guards and self.moved.issuperset(self._guards[node])

    def _may_lead(self, node: Node, remaining: Effect) -> bool:
        if node.effect is Effect.ORDERED or (remaining and not is_safe(node)):
            return False
        if self._nest_start is None:
            return not remaining or is_linear(node)
        if all(at.serial < self._nest_start or at in self._steady for at in node.uses):
            self._steady.update(node.results)
            return self._is_sure_to_run or not is_safe(node) or is_slight(node)
        return True

    def _keep(self, node: Node) -> None:
        self._varying.update(node.results)
        # Work from a branch may never have been reached. Ahead of the outermost loop, that
        # wastes it at most once.
        for region in node.regions if self._nest_start is None else ():
            self._speculate(region)

    def _speculate(self, region: Region) -> None:
        self._varying.update(region.parameters)
        for node in region.nodes:
            if not (self._is_invariant(node.uses) and is_safe(node)):
                self._keep(node)
            elif is_slight(node):
                self._take(node, is_wanted=any(item.ndim for item in node.operands))
            elif self._is_light(node):
                self._take(node, is_wanted=not node.result.ndim)
            else:
                self._keep(node)

    def _is_light(self, node: Node) -> bool:
        """Whether it is part of a sum, say, that takes no memory and no longer than the loop."""
        is_fused = node.op.is_pointwise or (node.op.is_reduction and not node.result.ndim)
        return is_fused and is_slight(node, self._trips)

    def _take(self, node: Node, is_wanted: bool = True) -> None:
        self._candidates.append(node)
        if is_wanted and not self._is_free(node):
            self.moved.add(node)

    def _is_free(self, node: Node) -> bool:
        """Whether reading the result from memory would cost as much as making it in place."""
        if len(node.results) != 1 or not node.result.ndim:
            return False
        if node.op.is_cheap and self._are_repeated(node.operands):
            self._repeated.add(node.result)
            return True
        return isinstance(node.op, View | Iota)

    def _are_repeated(self, values: Sequence[Value]) -> bool:
        views = (as_view(value) for value in values if value not in self._repeated)
        return all(view and view[1].repeats for view in views)

    def _needed(self) -> list[Node]:
        """The nodes that move and those that they use, which stay in the body as well."""
        used: set[Value] = set()
        ahead = []
        for node in reversed(self._candidates):
            if node in self.moved or not used.isdisjoint(node.results):
                ahead.append(node)
                is_guard = self.needs_fallback and node.op.effect is Effect.CHECK
                used.update(node.operands[:1] if is_guard else node.uses)
        return ahead[::-1]

    def _is_among(self, values: Iterable[Value], known: set[Value]) -> bool:
        return all(value in known or value not in self._varying for value in values)

    def _is_convex_check(self, node: Node) -> bool:
        is_convex = self._runs_through and self._is_among(node.operands[:1], self._convex)
        return is_convex and self._is_among(_tested(node), self.indexed)

    def _follow_index(self, node: Node) -> None:
        is_dimension = len(node.results) == 1 and node.result.expression is not None
        if not (node.op.is_pointwise or is_dimension) or node.result.ndim:
            return
        if not self._is_among(node.uses, self.indexed) or has_bounds(node.result):
            return
        self.indexed.add(node.result)
        self._candidates.append(node)
        if self._is_affine(node.result):
            self._affine.add(node.result)
        elif self._is_convex(node):
            self._convex.add(node.result)

    def _is_affine(self, value: Value) -> bool:
        """Arithmetic that may wrap around is not, unless a check that has moved rules that out."""
        if self._is_among([value], self._affine):
            return value.type == INDEX_SCALAR
        match value.producer:
            case Node(DimValue(dim) as op):
                others = [item for item in op.dim_values if item is not self._index]
                return self._is_invariant(others) and dims.coefficient(dim, self._index) is not None
            case Node(Elementwise(name), operands):
                return (name, operands) in self._checked
        return False

    def _is_convex(self, node: Node) -> bool:
        match node:
            case Node(Elementwise("less" | "less_equal" | "equal"), operands):
                return all(map(self._is_affine, operands))
            case Node(Elementwise("bitwise_and"), operands):
                return self._is_among(operands, self._convex)
            case Node(Elementwise("bitwise_or"), operands):
                has_invariant = any(operand not in self._varying for operand in operands)
                return has_invariant and self._is_among(operands, self._convex)
        return self._affine_arithmetic(node.result) is not None

    def _affine_arithmetic(self, holds: Value) -> tuple[str, tuple[Value, ...]] | None:
        """The affine arithmetic of which this condition says that it does not overflow."""
        match holds.producer:
            case Node(Elementwise("invert"), [Value(Node(Elementwise(name), operands))]):
                is_square = name == "multiply_overflows" and self._varying.issuperset(operands)
                if name in OVERFLOWS and not is_square and all(map(self._is_affine, operands)):
                    return OVERFLOWS[name], tuple(operands)
        return None

    def _note_overflow_check(self, holds: Value) -> None:
        if arithmetic := self._affine_arithmetic(holds):
            self._checked.add(arithmetic)
