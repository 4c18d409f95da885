"""Derivatives of smooth functions that are computed through a kink, such as `cos(norm(x))` at 0.

With `r = norm(x)`, a smooth `f(r)` is `f(0) + f''(0) * r**2 / 2` near the origin. The chain rule
loses the second term, since it gives `r` no slope there. But `r**2 / 2` is smooth, and its tangent
is `x @ dx`. So a kink starts two more tangents, which are zero at all other points: a *probe*,
which is 1, and a *spread*, which is `x @ dx`. Each operation downstream passes both on, and adds
its second derivative along the two to its ordinary tangent. `cos` adds `-cos(0) * 1 * (x @ dx)`.
That is 0 at the origin, but its derivative is the Hessian, `-I`.

So this matters only if another derivative is to be taken. The exception is the root of something
that is not a sum of squares: the spread of `sqrt(x)` is `dx / 2`, and `cos(sqrt(x))` needs it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numfuse.ir.graph import Node, Region, Value, building, emit
from numfuse.ops import build
from numfuse.ops.elementwise import Cast, Elementwise
from numfuse.ops.factorisations import SVD, Eigh, spectra
from numfuse.ops.factorisations.matrices import conjugate, real
from numfuse.ops.reductions import MatMul, Reduce
from numfuse.ops.slopes import at_order, order
from numfuse.ops.tables import Tangents, push_forward
from numfuse.ops.tools import half_square_tangent, is_inexact, or_zeros, scale, total
from numfuse.ops.views import View

# Forward mode without these corrections, as `jvp(region, primals, tangents)`.
Jvp = Callable[[Region, Sequence[Value], Tangents], tuple[list[Value], Tangents]]
# The positions of a region's results that take a probe and a spread along, and which are spectral.
Crossing = dict[int, bool]

_EVEN = ("cos", "cosh", "power")
_DEEPEST_SUM = 12


class _Response(NamedTuple):
    probe: Value
    spread: Value
    is_spectral: bool = False
    vanishes: bool = False  # Whether the value is 0 wherever it has a probe or a spread.


def _is_sum_of_squares(value: Value, depth: int = _DEEPEST_SUM) -> bool:
    """Whether a value is visibly flat wherever it is zero."""
    if (fixed := build.known(value)) is not None:
        return bool((fixed.real >= 0).all())
    node = value.producer
    if not node or not depth:
        return False
    match node.op, node.operands:
        case Elementwise("multiply") | MatMul(), (a, b) if _source(a) is _source(b):
            return True
        case Elementwise("power"), (_, b):
            fixed = build.known(b)
            return fixed is not None and bool((fixed == 2).all())
        case Elementwise("add" | "multiply" | "divide") | Reduce("add") | View() | Cast(), operands:
            return all(_is_sum_of_squares(operand, depth - 1) for operand in operands)
    return False


def _source(value: Value) -> Value:
    while value.producer and value.producer.op.copies_operand:
        value = value.producer.operands[0]
    return value


def _is_kept_from_zero(value: Value) -> bool:
    """Whether a positive constant has been added, as it is to a variance."""
    node = value.producer
    terms = map(build.known, node.operands) if node and node.op == Elementwise("add") else ()
    return any(term is not None and (term.real > 0).all() for term in terms)


def _without_poles(node: Node, given: list[_Response | None]) -> list[_Response | None]:
    """`x / norm(x)` has no finite value at the kink, so there is nothing to follow."""
    match node.op, given:
        case Elementwise("divide"), [first, _Response(vanishes=True)]:
            return [first, None]
        case Elementwise("log"), [_Response(vanishes=True)]:
            return [None]
    return given


def _still_vanishes(node: Node, given: Sequence[_Response | None]) -> bool:
    if not all(response.vanishes for response in given if response):
        return False
    if node.op == Elementwise("power"):
        exponent = build.known(node.operands[1])
        return exponent is not None and bool((exponent.real > 0).all())
    return node.op == Elementwise("multiply") or node.op.copies_operand


class Kinks:
    """Follows the kinks of one region while it is differentiated. All values are the new ones."""

    def __init__(self, jvp: Jvp) -> None:
        self.jvp = jvp
        self.later = order.get() or 0
        self.responses: dict[Value, _Response] = {}

    def corrected(self, node: Node, moves: Tangents, tangents: Tangents) -> Tangents:
        """The tangents of a node's results, given those of its operands and the chain rule's."""
        given = _without_poles(node, list(map(self.responses.get, node.operands)))
        if self._follows(node, given):
            tangents = list(map(total, tangents, self._pass_on(node, given)))
        match node.op:
            case Elementwise("absolute" | "hypot" | "sqrt" as name) if tangents[0]:
                return [self._norm(name, node, moves, tangents[0])]
            case Eigh() if self.later and moves[0]:
                found = spectra.eigenvalue_kinks(node.op, node.operands[0], moves[0])
                self._start(node.results[0], *found)
            case SVD() if self.later and moves[0]:
                found = spectra.singular_value_kinks(node.operands[0], moves[0])
                self._start(node.results[0], *found)
        return tangents

    def crossing(
        self,
        ends: Sequence[Sequence[Value]],
        positions: Sequence[int],
        known: Crossing | None = None,
    ) -> Crossing:
        """What is `known`, and the positions at which one of these lists has a response."""
        found = dict(known or {})
        for values, at in itertools.product(ends if self.later else (), positions):
            if response := self.responses.get(values[at]):
                found[at] = found.get(at, False) or response.is_spectral
        return found

    def packed(self, values: Sequence[Value], crossing: Crossing) -> list[Value]:
        """The probes of the values that cross, then their spreads."""
        found = [self._response(values[at]) for at in crossing]
        return [*(item.probe for item in found), *(item.spread for item in found)]

    def unpack(self, values: Sequence[Value], crossing: Crossing, packed: Sequence[Value]) -> None:
        for at, probe, spread in zip(crossing, packed, packed[len(crossing) :], strict=False):
            self.responses[values[at]] = _Response(probe, spread, crossing[at])

    def _response(self, value: Value) -> _Response:
        zeros = build.zeros(value.type)
        return self.responses.get(value) or _Response(zeros, zeros)

    def leaving(self, value: Value, tangent: Value) -> Value:
        """A tangent that goes into a custom rule. Tied eigenvalues then give NaN."""
        response = self.responses.get(value)
        if not response or not response.is_spectral:
            return tangent
        unknown = build.full(value.shape, math.nan, value.dtype)
        return build.add(tangent, scale(response.spread, unknown))

    def _start(self, values: Value, probe: Value, spread: Value) -> None:
        if earlier := self.responses.get(values):
            probe, spread = build.add(probe, earlier.probe), build.add(spread, earlier.spread)
        self.responses[values] = _Response(probe, spread, is_spectral=True)

    def _follows(self, node: Node, given: Sequence[_Response | None]) -> bool:
        if not any(given):
            return False
        if self.later:
            return True
        # A first derivative pays for this only where an even function meets a multiple of a root.
        match node.op:
            case Elementwise("multiply" | "negative" | "cos" | "cosh"):
                return True
            case Elementwise("divide" | "power"):
                return not given[1]
        return node.op.copies_operand

    def _pass_on(self, node: Node, given: Sequence[_Response | None]) -> Tangents:
        """Note the responses of the results, and return the second derivatives."""
        probes = [response and response.probe for response in given]
        spreads = [response and response.spread for response in given]
        with building(Region()) as region, at_order(self.later + 1):
            operands = [
                region.parameter(operand.type) if response else operand
                for operand, response in zip(node.operands, given, strict=True)
            ]
            copy = emit(node.op, operands)
            moved = push_forward(copy, probes)
            region.results = [*copy.results, *map(or_zeros, moved, copy.results)]
        primals = [value for value, on in zip(node.operands, given, strict=True) if on]
        values, tangents = self.jvp(region, primals, list(filter(None, spreads)))
        count = len(node.results)
        if self.later or not (isinstance(node.op, Elementwise) and node.op.name in _EVEN):
            is_spectral = any(response.is_spectral for response in given if response)
            vanishes = _still_vanishes(node, given)
            for result, probe, spread in zip(node.results, values[count:], tangents, strict=False):
                if spread and is_inexact(result):
                    self.responses[result] = _Response(probe, spread, is_spectral, vanishes)
        return tangents[count:]

    def _norm(self, name: str, node: Node, moves: Tangents, tangent: Value) -> Value:
        first, root = node.operands[0], node.result
        is_norm = name != "sqrt" or _is_sum_of_squares(first)
        if (is_norm and not self.later) or (name == "sqrt" and _is_kept_from_zero(first)):
            return tangent
        if name == "sqrt":
            spread = moves[0] and build.multiply(moves[0], 0.5)
        else:
            spread = total(*map(self._half_square_tangent, node.operands, moves))
        if not spread:
            return tangent
        at_kink, earlier = build.apply("equal", root, 0), self._response(root)
        self.responses[root] = earlier._replace(
            probe=build.select(at_kink, 1, earlier.probe),
            spread=build.select(at_kink, spread, earlier.spread),
            vanishes=root not in self.responses,
        )
        return build.select(at_kink, 0, tangent) if is_norm else tangent

    def _half_square_tangent(self, x: Value, tangent: Value | None) -> Value | None:
        response = self.responses.get(x)
        bend = response and real(scale(response.spread, conjugate(response.probe)))
        return total(tangent and half_square_tangent(x, tangent), bend)
