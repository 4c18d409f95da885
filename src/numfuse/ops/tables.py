"""The three tables of rules. Every primitive is in each, with a rule or a reason for having none.

JVP: `rule(op, operands, tangents, *results)` returns the results' tangents. None is a zero, and
some operand's tangent is not. Tangents may only pass through operations that have a transpose.

TRANSPOSE: `rule(op, operands, *cotangents)` adds to each operand that is a `Cotangent`. Those are
the ones that the operation is linear in; the others are values.

BATCH: `rule(op, *operands)` returns the results. All have the batch axis first, and an operand
that is the same for every element comes as a broadcast. With no rule, a loop runs the operation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from numfuse.ir.graph import Node, Primitive, Value
from numfuse.ops import control, effects, elementwise, indexing, reductions, sources
from numfuse.ops.control import calls
from numfuse.ops.effects import draws
from numfuse.ops.elementwise import markers

Tangents: TypeAlias = Sequence[Value | None]
_Returned = TypeVar("_Returned")
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class NotLinearError(Exception):
    """An operation cannot be transposed, as it is not linear in the operands that vary."""


class Table(Generic[_Returned]):
    def __init__(self) -> None:
        self.rules: dict[type[Primitive], Callable[..., _Returned]] = {}
        self.reasons: dict[type[Primitive], str] = {}

    def register(self, *kinds: type[Primitive]) -> Callable[[_Rule], _Rule]:
        def note(rule: _Rule) -> _Rule:
            self.rules.update(dict.fromkeys(kinds, rule))
            return rule

        return note

    def waive(self, reason: str, *kinds: type[Primitive]) -> None:
        self.reasons.update(dict.fromkeys(kinds, reason))


JVP: Table[Value | Tangents | None] = Table()
TRANSPOSE: Table[None] = Table()
BATCH: Table[Value | Sequence[Value]] = Table()


def push_forward(node: Node, tangents: Tangents) -> Tangents:
    """A tangent for each result of a node that has a rule."""
    found = JVP.rules[type(node.op)](node.op, node.operands, tangents, *node.results)
    return [found] if found is None or isinstance(found, Value) else found


for _table in (JVP, TRANSPOSE, BATCH):
    _table.waive("it has no operands", sources.Constant, sources.Undefined, sources.Iota)
    _table.waive("the transforms rebuild its regions", control.If, control.Loop, calls.Checkpoint)
    _table.waive("it brings its own rules", calls.CustomJvp, calls.CustomVjp)
    _table.waive("it is only a base class", calls.Call, calls.CustomCall, effects.Exit)
    _table.waive("it is only a base class", markers.Marker)
    _table.waive("no transformed region has one", effects.Snapshot, effects.Safepoint)
    _table.waive("only Python knows what it does", effects.HostCall, draws.Draw)
for _table in (JVP, TRANSPOSE):
    _table.waive("it has no results", effects.Check)
    _table.waive("it gives positions or sizes", sources.DimValue, indexing.Nonzero)
    _table.waive("it gives positions or sizes", reductions.ArgReduce, reductions.ArgSort)
    _table.waive("its result is constant by definition", elementwise.Bitcast, markers.StopGradient)
TRANSPOSE.waive("tangents go around it", markers.Barrier, markers.WithSlopes)
TRANSPOSE.waive("it is not linear", reductions.Sort)
BATCH.waive("its count belongs to one element", indexing.Nonzero)
BATCH.waive("the transform evaluates dimensions", sources.DimValue)
