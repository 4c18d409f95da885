"""`jacfwd`, `jacrev` and `hessian`: one batch of derivatives, along every unit direction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numfuse.api.differentiated import Differentiated
from numfuse.api.gradients import Argnums, as_tuple, checked_argnums, require_dtypes
from numfuse.api.leaves import describe, function_name, is_inexact, type_error
from numfuse.api.transformed import transformed
from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.values.convert import scalar_or_array
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, building
from numfuse.ops import build
from numfuse.ops.tools import or_zeros, row
from numfuse.transforms import forward, reverse
from numfuse.transforms.batched_calls import spread
from numfuse.transforms.batching import batch

# The region's results, and for each output its derivative for each input.
_Blocks = tuple[list[Value], list[list[Value]]]


def _along_units(
    points: Sequence[Value], linear: Callable[[list[Value]], tuple[list[Value], list[Value]]]
) -> _Blocks:
    """Run `linear` on each unit vector in the space of `points`.

    It returns what does not depend on the vector, and what does. Of the latter, each point gets a
    block with its own axes first.
    """
    starts: list[Dim] = [0]
    for point in points:
        starts.append(starts[-1] + point.type.size)
    total, units = starts.pop(), []
    for point, start in zip(points, starts, strict=True):
        grid = (total, point.type.size)
        ones = build.apply("equal", build.iota(grid, 0), build.add(build.iota(grid, 1), start))
        units.append(build.reshape(build.cast(ones, point.dtype), (total, *point.shape)))
    with building(Region()) as region:
        fixed, moving = linear([region.parameter(point.type) for point in points])
        region.results = [*fixed, *moving]
    results, flags = batch(region, units, [True] * len(units), total)
    pairs = list(zip(results, flags, strict=True))
    stacks = [spread(value, flag, total) for value, flag in pairs[len(fixed) :]]

    def block(stack: Value, point: Value, start: Dim) -> Value:
        rows = build.slice_axis(stack, 0, start, point.type.size)
        return build.reshape(rows, (*point.shape, *stack.shape[1:]))

    blocks = [[block(stack, *at) for stack in stacks] for at in zip(points, starts, strict=True)]
    return [row(value, 0) if flag else value for value, flag in pairs[: len(fixed)]], blocks


def _by_columns(call: Differentiated) -> _Blocks:
    def push(tangents: list[Value]) -> tuple[list[Value], list[Value]]:
        results, found = forward.jvp(call.region, call.operands, call.padded(tangents), call.count)
        return results, list(map(or_zeros, found, results))

    def outputs_first(block: Value, primal: Value) -> Value:
        return build.transpose(block, [*range(primal.ndim, block.ndim), *range(primal.ndim)])

    results, blocks = _along_units(call.primals, push)
    columns = list(zip(blocks, call.primals, strict=True))
    return results, [
        [outputs_first(column[at], primal) for column, primal in columns]
        for at in range(call.count)
    ]


def _by_rows(call: Differentiated) -> _Blocks:
    results, pullback = reverse.vjp(call.region, call.operands, call.active(), call.count)

    def pull(cotangents: list[Value]) -> tuple[list[Value], list[Value]]:
        return [], list(map(or_zeros, pullback(cotangents), call.primals))

    outputs = results[: call.count]
    if len(outputs) == 1 and not outputs[0].ndim:  # A gradient, which needs no batch.
        return results, [pull([build.constant(1, outputs[0].dtype)])[1]]
    return results, _along_units(outputs, pull)[1]


def _jacobian(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: Argnums,
    has_aux: bool,
    holomorphic: bool,
    allow_int: bool,
    is_forward: bool,
) -> Any:
    call = Differentiated(function, args, kwargs, as_tuple(argnums), has_aux, allow_int)
    outputs = call.outputs
    for at, leaf in enumerate(outputs.leaves):
        if not is_inexact(leaf) and not outputs.structure.is_in_object(at):
            raise type_error(
                f"a Jacobian needs floating-point results, but {function_name(function)} returns "
                f"{describe(leaf)} as `{outputs.structure.name(at, 'result')}`",
                "convert it, or return it with `has_aux`",
            )
    require_dtypes(call, holomorphic, real_inputs=is_forward)
    with spliced():
        results, blocks = _by_columns(call) if is_forward else _by_rows(call)
    _, aux = call.finish(results)
    rows = [call.by_argument(list(map(scalar_or_array, own))) for own in blocks]
    parts = [tuple(own) if isinstance(argnums, tuple) else own[0] for own in rows]
    jacobian = outputs.build_result(parts, call.others)
    return (jacobian, aux) if has_aux else jacobian


def jacfwd(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """The Jacobian by forward mode, which suits few inputs. The result's axes come first."""
    settings = bool(has_aux), bool(holomorphic), False
    return transformed(_jacobian, fun, checked_argnums(argnums), *settings, True)


def jacrev(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """The Jacobian by reverse mode, which suits few outputs. The result's axes come first."""
    settings = bool(has_aux), bool(holomorphic), bool(allow_int)
    return transformed(_jacobian, fun, checked_argnums(argnums), *settings, False)


def hessian(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """All second derivatives: `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
