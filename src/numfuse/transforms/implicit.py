"""Differentiates a root at the root, and never through the iterations that found it.

Let `f(x, p) = 0` at `x`, and let `J` be the Jacobian for `x` there, taken as a constant. The *chord
step* `x - inv(J) @ f(x, p)` leaves the root where it is, and has the root's true first derivative:

    x = brent(f, p)                 dx = -inv(J) @ jvp(f)(dp)

Each further step makes one more order right. So a root gets as many steps as derivatives will be
taken, and the ordinary rules do the rest, in either mode and for whatever `f` closes over. Only the
tangents of the steps are used, so the value stays the solver's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numfuse.ir import dims
from numfuse.ir.graph import Region, Value, building
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.control import calls
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.factorisations import matrices
from numfuse.ops.slopes import differentiated_as, order
from numfuse.ops.tools import is_inexact, or_zeros
from numfuse.transforms import forward, reverse
from numfuse.transforms.batched_calls import spread
from numfuse.transforms.batching import batch

Map = Callable[..., Sequence[Value]]


def region_of(function: Map, like: Sequence[Value]) -> Region:
    with building(Region()) as region:
        region.results = list(function(*(region.parameter(value.type) for value in like)))
    return region


def applied(region: Region, *arguments: Value) -> list[Value]:
    return Cloner().inline(region, arguments)


def frozen(value: Value) -> Value:
    return StopGradient()(value) if is_inexact(value) and order.get() else value


def moving_as(value: Value, model: Value) -> Value:
    return differentiated_as(value, lambda: model)


def pushed(region: Region, x: Sequence[Value], tangents: Sequence[Value | None]) -> list[Value]:
    """The tangents of the region's results at `x`."""
    results, found = forward.jvp(region, x, tangents)
    return list(map(or_zeros, found, results))


def gradient(objective: Region, x: Value) -> Value:
    (value,), pullback = reverse.vjp(objective, [x], [True])
    return or_zeros(pullback([build.constant(1, value.dtype)])[0], x)


def mapped(region: Region, *arguments: Value) -> Value:
    """The region's one result for each row of the arguments."""
    count = arguments[0].shape[0]
    (result,), (is_batched,) = batch(region, arguments, [True] * len(arguments), count)
    return spread(result, is_batched, count)


def jacobian(region: Region, x: Value) -> Value:
    """Of a region with one parameter and one result, as a matrix."""
    grid = (x.type.size, x.type.size)
    ones = build.cast(build.apply("equal", build.iota(grid, 0), build.iota(grid, 1)), x.dtype)
    column = region_of(lambda unit: pushed(region, [x], [unit]), [x])
    columns = mapped(column, build.reshape(ones, (x.type.size, *x.shape)))
    flat = build.reshape(columns, (x.type.size, dims.product(columns.shape[1:])))
    return build.transpose(flat, (1, 0))


def with_chord_steps(residual: Region, root: Sequence[Value], solve: Map) -> list[Value]:
    """The frozen `root`, with its derivatives. `solve` applies `inv(J)`, and is a constant map."""
    point = list(root)
    for _ in range(order.get() or 0):
        errors = [moving_as(build.zeros(one.type), one) for one in applied(residual, *point)]
        point = list(map(moving_as, root, map(build.subtract, point, solve(*errors))))
    return point


def root_of_system(residual: Region, x: Value, matrix: Value) -> Value:
    """For a residual with as many elements as the frozen `x`, and its Jacobian there."""
    matrix = frozen(matrix)

    def solve(error: Value) -> list[Value]:
        side = build.reshape(error, (x.type.size, 1))
        step = build.divide(side, matrix) if x.type.size == 1 else matrices.solve(matrix, side)
        return [build.reshape(step, x.shape)]

    return with_chord_steps(residual, [x], solve)[0]


def root_of_each(residual: Region, x: Value) -> Value:
    """For a residual of the type of `x`, each of whose elements depends on its own one of `x`."""
    x = frozen(x)
    slopes = frozen(pushed(residual, [x], [build.full(x.shape, 1, x.dtype)])[0])
    return with_chord_steps(residual, [x], lambda error: [build.divide(error, slopes)])[0]


def constant_linear_map(linear: Region) -> Map:
    """One whose derivative is itself. It may loop, and what it closes over counts as constant."""
    captured = calls.inputs_for(linear.free_values())
    closed, held = calls.close(linear, captured), list(map(frozen, captured))

    def apply(held: Sequence[Value], vector: Sequence[Value]) -> Sequence[Value]:
        def rule(*both: Value) -> list[Value]:
            return [*apply(held, both[: len(vector)]), *apply(held, both[len(vector) :])]

        body = region_of(lambda *own: applied(closed, *held, *own), vector)
        return calls.custom_jvp(body, vector, lambda: region_of(rule, [*vector, *vector]), held)

    return lambda *vector: apply(held, vector)
