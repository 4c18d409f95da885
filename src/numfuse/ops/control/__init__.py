"""Branches and loops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import field
from typing import Self

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Application, Dim
from numfuse.ir.graph import Carry, Node, Region, Trips, Value, bind_results, primitive
from numfuse.ir.interpreter import Interpreter, RegionPrimitive
from numfuse.ir.rewrite import declared_types
from numfuse.ir.types import BOOL_SCALAR, INDEX, INDEX_SCALAR, Array, ArrayType, require

FOREVER = 2**63 - 1  # The count of a loop that only its condition ends.


def _require_fit(declared: Sequence[ArrayType], values: Sequence[Value], what: str) -> None:
    require(len(declared) == len(values), f"{what}: {len(values)} values, not {len(declared)}")
    for type, value in zip(declared, values, strict=True):
        if value.type != (expected := bind_results(type, values)):
            require(False, f"{what}: {value.type}, not {expected}")


@primitive
class If(RegionPrimitive):
    """Runs the first region if its operand is true, else the second. Neither has parameters.

    A size that differs between the regions is an earlier result, `dims.result(k)` in `types`.
    """

    types: tuple[ArrayType, ...] = field(repr=False)

    def result_types(self, operands: Sequence[Value], regions: Sequence[Region]) -> list[ArrayType]:
        require([value.type for value in operands] == [BOOL_SCALAR], "a branch's condition")
        require([region.parameters for region in regions] == [[], []], "a branch's regions")
        for region in regions:
            _require_fit(self.types, region.results, "a branch's results")
        return list(self.types)

    def interpret(
        self, interpreter: Interpreter, regions: Sequence[Region], *operands: Array
    ) -> Sequence[Array]:
        return interpreter.run(regions[0] if operands[0] else regions[1], [])

    def flows(self, node: Node) -> Sequence[tuple[Value, Value]]:
        return [
            pair for side in node.regions for pair in zip(side.results, node.results, strict=True)
        ]

    def controls(self, node: Node) -> Sequence[Value]:
        return node.operands

    def may_fail(self, node: Node) -> bool:
        return any(inner.op.may_fail(inner) for side in node.regions for inner in side.nodes)

    def with_types(self, types: Iterable[ArrayType]) -> Self:
        return type(self)(tuple(types))


@primitive
class Loop(RegionPrimitive):
    """`for` and `while` in one: runs its body up to `count` times, while `proceed` holds.

    The operands are `(count, proceed, *carried)`. The body takes `(index, *carried)`, with the
    index counting from 0, and returns `(proceed, *carried)`. The results are the carried values.
    A size that changes is an earlier carried value, which the parameters' types mention.
    """

    def result_types(self, operands: Sequence[Value], regions: Sequence[Region]) -> list[ArrayType]:
        (body,) = regions
        heads = [value.type for value in (*operands[:2], *body.parameters[:1], *body.results[:1])]
        require(heads == [INDEX_SCALAR, BOOL_SCALAR] * 2, "a loop's count, index and conditions")
        types = list(declared_types(body.parameters[1:]))
        _require_fit(types, operands[2:], "a loop's initial values")
        _require_fit(types, body.results[1:], "a loop's next values")
        return types

    def interpret(
        self, interpreter: Interpreter, regions: Sequence[Region], *operands: Array
    ) -> Sequence[Array]:
        count, proceed, *carried = operands
        for index in range(int(count)):
            if not proceed:
                break
            proceed, *carried = interpreter.run(regions[0], [np.array(index, INDEX), *carried])
        return carried

    def carries(self, node: Node) -> Sequence[Carry]:
        (body,) = node.regions
        return list(
            map(Carry, node.operands[2:], body.parameters[1:], body.results[1:], node.results)
        )

    def flows(self, node: Node) -> Sequence[tuple[Value, Value]]:
        return [
            pair
            for initial, parameter, following, result in self.carries(node)
            for pair in ((initial, parameter), (following, parameter), (parameter, result))
        ]

    def controls(self, node: Node) -> Sequence[Value]:
        return (*node.operands[:2], node.regions[0].results[0])

    def trips(self, node: Node) -> Trips:
        count, *conditions = self.controls(node)
        return Trips(node.regions[0].parameters[0], count, conditions)


def index_parameter(body: Region, count: Dim) -> Value:
    """Start a loop's body with its index, bounded for range analysis."""
    atom = dims.as_atom(count)
    if isinstance(atom, Application) and atom.name == "max" and atom.left == 0:
        count = atom.right  # The body runs only if the count is positive.
    index = body.parameter(INDEX_SCALAR)
    index.low, index.high = 0, count - 1
    return index
