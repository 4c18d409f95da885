"""A linear solve, which is differentiated at its solution and never through its solver.

If `A(p) @ x = b`, then `A @ dx = db - dA @ x`, which is one more solve with the same matrix:

    x = solve(b)                    x = solve(b);  dx = solve(db - jvp(matvec)(dp, x))

The solve is linear in `b`, and its transpose is a solve with `A.T`. So its derivatives of any
order, in either mode, consist of solves and products. The solver may loop, or call Python.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import NamedTuple

from numfuse.errors import CaptureError
from numfuse.ir.graph import Effect, Primitive, Region, Value, building, emit, primitive
from numfuse.ir.interpreter import Interpreter
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import Array, ArrayType
from numfuse.ops import build
from numfuse.ops.control import calls
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.tables import JVP, TRANSPOSE, NotLinearError, Tangents
from numfuse.ops.tools import is_inexact, or_zeros, total
from numfuse.transforms import forward, reverse


class System(NamedTuple):
    """Regions from a vector to a vector, each of which is a list of arrays of the same types."""

    matvec: Region
    first: Region  # The solve that was asked for. It may have more results, such as a status.
    solve: Region  # For derivatives.
    transpose_solve: Region | None


@primitive
class LinearSolve(Primitive):
    """Takes the `captured` operands, and then the right-hand side. So does each of its regions.

    The regions are attributes, so that no transform enters them. `inline_calls` removes it.
    """

    system: System = field(repr=False)
    captured: int
    types: tuple[ArrayType, ...] = field(repr=False)
    transposed: bool = False

    @property
    def effect(self) -> Effect:  # type: ignore[override]
        return max((node.effect for node in self.system.first.nodes), default=Effect.NONE)

    def infer(self, *operands: ArrayType) -> tuple[ArrayType, ...]:
        return self.types

    def reference(self, *operands: Array) -> Sequence[Array]:
        return Interpreter().run(self.system.first, operands)

    def again(self, transposed: bool, operands: Sequence[Value]) -> Sequence[Value]:
        """Emit a solve with the same matrix, or with its transpose."""
        if not (solve := self.system.transpose_solve if transposed else self.system.solve):
            raise CaptureError(
                "reverse mode needs the transpose of this linear solve",
                hint="pass `transpose_solve=` or `symmetric=True` to `custom_linear_solve`",
            )
        types = self.types[: len(operands) - self.captured]
        system = self.system._replace(first=solve)
        op = dataclasses.replace(self, system=system, types=types, transposed=transposed)
        return emit(op, operands).results


def linear_solve(system: System, b: Sequence[Value]) -> Sequence[Value]:
    """The results of `system.first(*b)`. The regions may use the enclosing values."""
    regions = list(filter(None, system))
    captured = calls.inputs_for(value for region in regions for value in region.free_values())
    closed = [region and calls.close(region, captured) for region in system]
    # The solution does not depend on what only the solvers use, such as a preconditioner.
    of_matrix = set(system.matvec.free_values())
    given = [
        StopGradient()(value) if is_inexact(value) and value not in of_matrix else value
        for value in captured
    ]
    types = tuple(value.type for value in system.first.results)
    return emit(LinearSolve(System._make(closed), len(given), types), [*given, *b]).results


def _region(function: Callable[..., Sequence[Value]], like: Sequence[Value]) -> Region:
    with building(Region()) as region:
        region.results = list(function(*(region.parameter(value.type) for value in like)))
    return region


def transposed_product(
    matvec: Callable[..., Sequence[Value]], vector: Sequence[Value]
) -> list[Value]:
    """`A.T @ vector`, where `matvec` emits a product with `A`."""
    zeros = [build.zeros(value.type) for value in vector]
    _, pullback = reverse.vjp(_region(matvec, vector), zeros, [True] * len(vector))
    return list(map(or_zeros, pullback(vector), vector))


@JVP.register(LinearSolve)
def _jvp(
    op: LinearSolve, operands: Sequence[Value], tangents: Tangents, *results: Value
) -> Tangents:
    captured, x = operands[: op.captured], results[: len(operands) - op.captured]
    moving = [at for at in range(op.captured) if tangents[at]]

    def product(*parameters: Value) -> Sequence[Value]:
        replaced = dict(zip(moving, parameters, strict=True))
        given = [replaced.get(at, value) for at, value in enumerate(captured)]

        def matvec(*vector: Value) -> Sequence[Value]:
            return Cloner().inline(op.system.matvec, [*given, *vector])

        return transposed_product(matvec, x) if op.transposed else matvec(*x)

    changes = list(tangents[op.captured :])
    if primals := [captured[at] for at in moving]:
        _, losses = forward.jvp(_region(product, primals), primals, [tangents[at] for at in moving])
        gains = (loss and build.apply("negative", loss) for loss in losses)
        changes = list(map(total, changes, gains))
    if not any(changes):
        return [None] * len(results)
    moved = op.again(op.transposed, [*captured, *map(or_zeros, changes, x)])
    return [*moved, *[None] * (len(results) - len(x))]


@TRANSPOSE.register(LinearSolve)
def _transpose(op: LinearSolve, operands: Sequence[Value | Cotangent], *cotangents: Value) -> None:
    captured = [value for value in operands[: op.captured] if isinstance(value, Value)]
    if len(captured) < op.captured:
        raise NotLinearError
    sides = operands[op.captured :]
    narrow = [build.cast(one, type.dtype) for one, type in zip(cotangents, op.types, strict=True)]
    pulled = op.again(not op.transposed, [*captured, *narrow[: len(sides)]])
    for side, value in zip(sides, pulled, strict=True):
        if isinstance(side, Cotangent):
            side.add(build.cast(value, side.type.dtype))
