"""Forward mode: each value is computed together with its tangent.

    y = sin(x)                      y = sin(x);  dy = cos(x) * dx
    z = y * w                       z = y * w;   dz = dy * w

An operation's rule is in the `JVP` table. A value with no tangent, such as `w`, costs nothing. A
branch returns the tangents of its results beside them, and a loop carries them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numfuse.errors import CaptureError
from numfuse.ir.graph import Node, Region, Value, building, emit
from numfuse.ir.rewrite import Cloner, by_op, declared_types
from numfuse.ir.types import OBJECT
from numfuse.ops import build
from numfuse.ops.control.calls import CustomCall, CustomJvp
from numfuse.ops.elementwise.derivatives import squared_norm
from numfuse.ops.elementwise.markers import WithSlopes
from numfuse.ops.slopes import order
from numfuse.ops.tables import JVP, Tangents, push_forward
from numfuse.ops.tools import is_inexact, or_zeros
from numfuse.transforms.dependence import dependents, influences
from numfuse.transforms.detours import require_no_detour
from numfuse.transforms.kinks import Crossing, Kinks
from numfuse.transforms.linear import CustomTranspose
from numfuse.transforms.partial_evaluation import partially_evaluate
from numfuse.transforms.signs import Signs
from numfuse.transforms.transposition import transpose


def jvp(
    region: Region,
    primals: Sequence[Value],
    tangents: Tangents,
    count: int | None = None,
    for_transposing: bool = False,
    through_kinks: bool = True,
) -> tuple[list[Value], list[Value | None]]:
    """Emit `region(*primals)` and the tangents of its first `count` results. None is a zero.

    With `for_transposing`, a `custom_vjp` leaves a node that only transposition understands.
    """
    given = zip(region.parameters, tangents, strict=True)
    seeds = {value: tangent for value, tangent in given if tangent and is_inexact(value)}
    wanted = region.results[:count]
    useful = influences(region, wanted)
    varying = dependents(region, seeds, enter_custom=False)
    differentiator = _Differentiator(
        varying & useful, useful, dict(seeds), for_transposing, through_kinks
    )
    results = differentiator.inline(region, primals)
    require_no_detour(region, varying, useful)
    return results, [differentiator.tangents.get(value) for value in wanted]


class _Differentiator(Cloner):
    def __init__(
        self,
        active: set[Value],
        useful: set[Value],
        tangents: dict[Value, Value | None],
        for_transposing: bool,
        through_kinks: bool,
    ) -> None:
        super().__init__()
        self.active = active
        self.useful = useful
        self.tangents = tangents
        self.for_transposing = for_transposing
        self.through_kinks = through_kinks
        self.kinks = Kinks(functools.partial(jvp, through_kinks=False))
        self.signs = Signs()

    def dense(self, values: Sequence[Value], positions: Sequence[int]) -> list[Value]:
        return [or_zeros(self.tangents.get(values[at]), self.value(values[at])) for at in positions]

    def visit(self, node: Node) -> Sequence[Value]:
        results = self.differentiate(node)
        if isinstance(node.op, WithSlopes) and not order.get():  # No later derivative needs it.
            return self.values(node.operands[:1])
        return results

    def differentiate(self, node: Node) -> Sequence[Value]:
        if self.useful.isdisjoint(node.results) or not any(map(self.tangents.get, node.uses)):
            return super().visit(node)
        if node.op.is_transparent:
            return self.control(node)
        results, tangents = self.with_tangents(node)
        for value, tangent in zip(node.results, tangents, strict=True):
            self.tangents[value] = tangent if is_inexact(value) else None
        return results

    @by_op
    def with_tangents(self, node: Node) -> tuple[Sequence[Value], Tangents]:
        new = self.copy(node)
        return new.results, self.by_rule(node, new)

    def by_rule(self, old: Node, new: Node) -> Tangents:
        varies = any(is_inexact(value) or value.dtype == OBJECT for value in old.results)
        if not varies or old.op.is_locally_constant:
            return [None] * len(old.results)
        smooth = squared_norm(old)
        if smooth and self.value(smooth[0]) not in self.kinks.responses:
            operand, push = smooth
            tangent = self.tangents.get(operand)
            return [tangent and push(self.value(operand), tangent)]
        if not JVP.find(old.op):
            name = f"`{type(old.op).__name__}`"
            if old.calls_host:
                name = f"`{old.op.title}`, which runs in Python"
            raise CaptureError(
                f"cannot differentiate through {name}",
                old.location,
                hint="give it a derivative with `custom_jvp` or `custom_vjp`, "
                "or pass its arguments through `stop_gradient`",
            )
        moves = list(map(self.tangents.get, old.operands))
        found = push_forward(new, moves)
        if not self.through_kinks:
            return found
        return self.kinks.corrected(new, moves, self.signs.corrected(new, moves, found))

    def control(self, node: Node) -> Sequence[Value]:
        """The same node, with a further result for each that is active, and two for each kink."""
        moving = [at for at, value in enumerate(node.results) if value in self.active]
        initial, count = [carry.initial for carry in node.op.carries(node)], len(node.results)
        operands, starts = self.values(node.operands), self.values(initial)
        crossing = self.kinks.crossing([starts] if starts else [], moving)
        skipped = len(node.regions[0].results) - count  # A loop's index and condition.
        while True:  # What has a kink is known only once the regions are built.
            regions = [self.extended(old, moving, crossing, skipped) for old in node.regions]
            ends = [region.results[skipped:] for region in regions]
            found = self.kinks.crossing(ends, moving, crossing)
            if found == crossing:
                break
            crossing = found
        if starts:
            operands += self.dense(initial, moving) + self.kinks.packed(starts, crossing)
        types = declared_types(node.results, self.dim)
        further = [types[at] for at in (*moving, *crossing, *crossing)]
        new = emit(node.op.with_types([*types, *further]), operands, regions)
        results, added = self.adopt(node.results, new.results[:count]), new.results[count:]
        for at, tangent in zip(moving, added, strict=False):
            self.tangents[node.results[at]] = tangent
        self.kinks.unpack(results, crossing, added[len(moving) :])
        return results

    def extended(
        self, old: Region, moving: Sequence[int], crossing: Crossing, skipped: int
    ) -> Region:
        """A copy with tangents added. A loop's index and condition are `skipped`."""
        with building(Region()) as region:
            arguments = [self.parameter(value, region) for value in old.parameters]
            if arguments:
                carried = arguments[skipped:]
                for at in moving:
                    self.tangents[old.parameters[skipped + at]] = region.parameter(carried[at].type)
                responses = [region.parameter(carried[at].type) for at in (*crossing, *crossing)]
                self.kinks.unpack(carried, crossing, responses)
            results = self.inline(old, arguments)
            tangents = self.dense(old.results[skipped:], moving)
            region.results = [*results, *tangents, *self.kinks.packed(results[skipped:], crossing)]
        return region

    def for_rule(self, values: Sequence[Value], positions: Sequence[int]) -> list[Value]:
        """The tangents that a custom rule is given."""
        new = [self.value(values[at]) for at in positions]
        return list(map(self.kinks.leaving, new, self.dense(values, positions)))

    @with_tangents.register(CustomCall)
    def custom(self, node: Node, op: CustomCall) -> tuple[Sequence[Value], Tangents]:
        if any(map(self.tangents.get, node.operands[: op.captured])):
            raise CaptureError(
                "a function with a custom derivative is differentiated for a value it closes over",
                node.location,
                hint="pass that value to the function as an argument",
            )
        operands, count = self.values(node.operands), len(node.results)
        own = node.operands[op.captured :]
        if isinstance(op, CustomJvp):
            tangents = self.for_rule(own, range(len(own)))
            outputs = Cloner().inline(op.rules()[0], [*operands, *tangents])
            return outputs[:count], outputs[count:]
        forward, backward = op.rules()
        outputs = Cloner().inline(forward, operands)
        results, residuals = outputs[:count], outputs[count:]
        moving = [at for at, value in enumerate(own) if self.tangents.get(value)]
        with building(Region()) as adjoint:
            cotangents = [
                adjoint.parameter(value.type) if is_inexact(value) else build.zeros(value.type)
                for value in results
            ]
            pulled = Cloner().inline(backward, [*operands[: op.captured], *residuals, *cotangents])
            adjoint.results = [pulled[at] for at in moving]
        pushed = iter(self.transpose_of(adjoint, self.for_rule(own, moving)))
        return results, [next(pushed, None) if is_inexact(value) else None for value in results]

    def transpose_of(self, adjoint: Region, tangents: Sequence[Value]) -> Tangents:
        if not adjoint.parameters:
            return []
        if self.for_transposing:
            op = CustomTranspose(tuple(value.type for value in adjoint.parameters))
            return emit(op, tangents, [adjoint]).results
        _, linear = partially_evaluate(adjoint, [], adjoint.results)
        return transpose(linear, tangents)
