"""The tables of rules for the transforms. A rule for a class also serves its subclasses.

JVP: `rule(op, operands, tangents, *results)` returns the results' tangents. None is a zero, and
some operand's tangent is not. Tangents may only pass through operations that have a transpose.

TRANSPOSE: `rule(op, operands, *cotangents)` adds to each operand that is a `Cotangent`. Those are
the ones that the operation is linear in; the others are values.

BATCH: `rule(op, *operands)` returns the results. All have the batch axis first, and an operand
that is the same for every element comes as a broadcast. With no rule, a loop runs the operation.

The table of sharding rules is in `ops.factors`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from numfuse.ir.graph import Node, Primitive, Value
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.tools import total

Tangents: TypeAlias = Sequence[Value | None]
_Returned = TypeVar("_Returned")
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class NotLinearError(Exception):
    """An operation cannot be transposed, as it is not linear in the operands that vary."""


class Table(Generic[_Returned]):
    def __init__(self) -> None:
        self.rules: dict[type[Primitive], Callable[..., _Returned]] = {}
        self.exempt: set[type[Primitive]] = set()  # From the rule of a base class.

    def register(self, *kinds: type[Primitive]) -> Callable[[_Rule], _Rule]:
        def note(rule: _Rule) -> _Rule:
            self.rules.update(dict.fromkeys(kinds, rule))
            return rule

        return note

    def find(self, op: Primitive) -> Callable[..., _Returned] | None:
        kinds = () if type(op) in self.exempt else type(op).__mro__
        return next((self.rules[kind] for kind in kinds if kind in self.rules), None)


JVP: Table[Value | Tangents | None] = Table()
TRANSPOSE: Table[None] = Table()
BATCH: Table[Value | Sequence[Value]] = Table()


def push_forward(node: Node, tangents: Tangents) -> Tangents:
    """A tangent for each result of a node that has a rule."""
    rule = JVP.find(node.op)
    assert rule
    found = rule(node.op, node.operands, tangents, *node.results)
    return [found] if found is None or isinstance(found, Value) else found


def bilinear(
    kind: type[Primitive], product: Callable[..., Value], *transposes: Callable[..., Value]
) -> None:
    """Enter the JVP and TRANSPOSE rules of a product, which is linear in either of two operands.

    `product(op, left, right)` emits it. For each operand, `transpose(op, cotangent, other)` gives
    that operand's cotangent.
    """

    @JVP.register(kind)
    def jvp(op: Primitive, operands: Sequence[Value], tangents: Tangents, _: Value) -> Value | None:
        (left, right), (first, second) = operands, tangents
        return total(first and product(op, first, right), second and product(op, left, second))

    @TRANSPOSE.register(kind)
    def transpose(op: Primitive, operands: Sequence[Value | Cotangent], cotangent: Value) -> None:
        for own, other, rule in zip(operands, operands[::-1], transposes, strict=True):
            if isinstance(own, Cotangent) and isinstance(other, Value):
                return own.add(rule(op, cotangent, other))
        raise NotLinearError
