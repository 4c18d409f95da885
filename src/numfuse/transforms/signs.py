"""The slope at 0 of an odd function that is computed from a sign and a magnitude.

`sign(x) * log1p(abs(x))` has slope 1 at 0, although both `sign` and `abs` have slope 0 there. What
the chain rule misses is that `sign(x) * abs(x)` is `x`. So where `x` is 0, the product
`c * sign(x) * g(abs(x))` gets the tangent `c * g'(0) * dx`. So does `copysign(g(abs(x)), x)`.
"""

from __future__ import annotations

from numfuse.ir.graph import Node, Value
from numfuse.ops import build
from numfuse.ops.elementwise import Elementwise, Select
from numfuse.ops.elementwise.markers import WithSlopes
from numfuse.ops.tables import Tangents, push_forward
from numfuse.ops.tools import are_alike, is_inexact, total

_FACTORS_DEEP = 3
_FORMULA_DEEP = 16


def _sign_in(value: Value, depth: int = _FACTORS_DEEP) -> Node | None:
    """The `sign` that a value is a multiple of."""
    node = value.producer
    if not node or not isinstance(node.op, Elementwise):
        return None
    if node.op.name == "sign":
        return node
    if not depth or node.op.name not in ("multiply", "negative"):
        return None
    return next(filter(None, (_sign_in(factor, depth - 1) for factor in node.operands)), None)


def _slope(
    value: Value, slopes: dict[Value, Value | None], depth: int = _FORMULA_DEEP
) -> Value | None:
    """The slope of an elementwise formula, given those of some of its terms."""
    node = value.producer
    if value not in slopes and node and depth and is_inexact(value):
        slopes[value] = None
        if isinstance(node.op, Elementwise | Select | WithSlopes):
            moves = [_slope(operand, slopes, depth - 1) for operand in node.operands]
            if any(moves):
                slopes[value] = push_forward(node, moves)[0]
    return slopes.get(value)


def _ones(value: Value) -> Value:
    return build.full(value.shape, 1, value.dtype)


class Signs:
    """Watches one region while it is differentiated. All values are the new ones."""

    def __init__(self) -> None:
        self.magnitudes: list[tuple[Node, Value]] = []  # Each `abs`, and its operand's tangent.

    def corrected(self, node: Node, moves: Tangents, tangents: Tangents) -> Tangents:
        """The tangents of a node's results, given those of its operands and the chain rule's."""
        match node.op, node.operands:
            case Elementwise("absolute"), (x,) if moves[0] and x.dtype.kind != "c":
                self.magnitudes.append((node, moves[0]))
            case Elementwise("copysign"), (size, x):
                return [total(tangents[0], self._at_zero(x, size, None))]
            case Elementwise("multiply"), (a, b) if self.magnitudes:
                for signed, size in ((a, b), (b, a)):
                    if sign := _sign_in(signed):
                        factor = _slope(signed, {sign.result: _ones(signed)})
                        return [total(tangents[0], self._at_zero(sign.operands[0], size, factor))]
        return tangents

    def _at_zero(self, x: Value, size: Value, factor: Value | None) -> Value | None:
        """`factor * g'(0) * dx`, where `size` is `g(abs(x))`. No factor stands for `copysign`."""
        own = {node.result: dx for node, dx in self.magnitudes if are_alike(node.operands[0], x)}
        slope = _slope(size, {magnitude: _ones(magnitude) for magnitude in own}) if own else None
        if not slope:
            return None
        slope = build.multiply(slope, factor) if factor else build.apply("absolute", slope)
        # A signed root has no slope at 0, and keeps the 0 that `abs` gives it.
        applies = build.all_of(build.apply("equal", x, 0), build.apply("isfinite", slope))
        tangent = list(own.values())[-1]
        return build.multiply(build.select(applies, tangent, 0), build.select(applies, slope, 0))
