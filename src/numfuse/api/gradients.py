"""`grad`, `value_and_grad`, `jvp` and `vjp`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numfuse.api.differentiated import Differentiated, constants
from numfuse.api.leaves import describe, function_name, type_error
from numfuse.api.pullbacks import pullback_of
from numfuse.api.transformed import transformed
from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.control.subgraphs import spliced
from numfuse.ir.types import kind_of
from numfuse.ops import build
from numfuse.ops.tools import or_zeros
from numfuse.transforms import forward, reverse

Argnums = int | tuple[int, ...]


def checked_argnums(argnums: int | Sequence[int]) -> Argnums:
    if isinstance(argnums, Sequence):
        return tuple(map(operator.index, argnums))
    return operator.index(argnums)


def as_tuple(argnums: Argnums) -> tuple[int, ...]:
    return argnums if isinstance(argnums, tuple) else (argnums,)


def require_dtypes(call: Differentiated, holomorphic: bool, real_inputs: bool = False) -> None:
    """A complex derivative is one number only if the function is holomorphic."""
    inputs, outputs = (
        {kind_of(item.dtype) for item in side} for side in (call.items, call.outputs.items)
    )
    name = function_name(call.function)
    if holomorphic and "f" in inputs | outputs:
        raise type_error(f"with `holomorphic=True`, {name} must take and return complex values")
    if not holomorphic and "c" in (inputs if real_inputs else outputs):
        raise type_error(
            f"{name} {'takes' if real_inputs else 'returns'} a complex value",
            "pass `holomorphic=True` if it is holomorphic, or else use `jvp` or `vjp`",
        )


def _gradient(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: Argnums,
    has_aux: bool,
    holomorphic: bool,
    allow_int: bool,
    with_value: bool,
) -> Any:
    call = Differentiated(function, args, kwargs, as_tuple(argnums), has_aux, allow_int)
    outputs = call.outputs
    if not outputs.items or outputs.tree is not outputs.leaves[0] or outputs.items[0].ndim:
        raise type_error(
            f"a gradient needs a floating-point scalar, but {function_name(function)} returns "
            f"{describe(outputs.tree)}",
            "return a float, such as a sum, or use `has_aux`, `jacrev` or `vjp`",
        )
    require_dtypes(call, holomorphic)
    with spliced():
        results, pullback = reverse.vjp(call.region, call.operands, call.active(), call.count)
        found = list(map(or_zeros, pullback([build.constant(1, results[0].dtype)]), call.primals))
    value, aux = call.finish(results)
    parts = call.by_argument(list(map(like, call.items, found)))
    gradient = tuple(parts) if isinstance(argnums, tuple) else parts[0]
    if with_value:
        return (value, aux) if has_aux else value, gradient
    return (gradient, aux) if has_aux else gradient


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """The gradient of a scalar function, with the structure and types of the arguments `argnums`.

    With `has_aux`, `fun` returns `(scalar, aux)` and the result is `(gradient, aux)`.
    """
    settings = bool(has_aux), bool(holomorphic), bool(allow_int)
    return transformed(_gradient, fun, checked_argnums(argnums), *settings, False)


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """As `grad`, but the function returns `(fun(...), gradient)`."""
    settings = bool(has_aux), bool(holomorphic), bool(allow_int)
    return transformed(_gradient, fun, checked_argnums(argnums), *settings, True)


def _jvp(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], has_aux: bool) -> Any:
    primals, tangents = args[: len(args) // 2], args[len(args) // 2 :]
    seeds = []
    call = Differentiated(function, primals, kwargs, range(len(primals)), has_aux, True)
    for at, numbers in call.inputs.items():
        seeds += numbers.matching(tangents[at], f"tangents[{at}]")
    with spliced():
        results, found = forward.jvp(call.region, call.operands, call.padded(seeds), call.count)
        dense = list(map(or_zeros, found, results))
    value, aux = call.finish(results)
    outputs = call.outputs
    items = list(map(like, outputs.items, dense))
    tangent = outputs.build_result(items, constants(outputs, call.others))
    return (value, tangent, aux) if has_aux else (value, tangent)


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative in the direction `tangents`. With `has_aux`, also aux."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise type_error("`primals` and `tangents` must be tuples or lists of arguments")
    if len(primals) != len(tangents):
        raise type_error(f"`jvp` got {len(primals)} primals, but {len(tangents)} tangents")
    result: tuple[Any, ...] = transformed(_jvp, fun, bool(has_aux), keeps_axes=False)(
        *primals, *tangents
    )
    return result


def _vjp(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], has_aux: bool) -> Any:
    call = Differentiated(function, args, kwargs, range(len(args)), has_aux, True)
    with spliced():
        results, pullback = reverse.vjp(call.region, call.operands, call.active(), call.count)
    backward = pullback_of(call, results[: call.count], pullback)
    value, aux = call.finish(results)
    return (value, backward, aux) if has_aux else (value, backward)


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from its cotangent to a tuple of one for each primal.

    That function never runs `fun` again. With `has_aux`, aux comes third.
    """
    result: tuple[Any, ...] = transformed(_vjp, fun, bool(has_aux))(*primals)
    return result
