"""The function that `vjp` returns. It is a container of residuals, so it can cross any `jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.api.differentiated import Differentiated, constants
from numfuse.api.leaves import matching, merged
from numfuse.api.transformed import transformed
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import value_of
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.structures import Transparent
from numfuse.frontend.values.tracers import Opaque, Traced, TracedArray, TracedScalar, fresh
from numfuse.ir.graph import Region, Value, building
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import OBJECT
from numfuse.ops.control import calls
from numfuse.ops.tools import or_zeros
from numfuse.transforms import reverse


@dataclass(frozen=True, eq=False)
class Pullback(Transparent):
    """Maps a cotangent of a function's result to a tuple of cotangents of its arguments."""

    __module__ = "numfuse"
    holds_residuals = True  # They are no results, and may be anything where they are not read.

    _backward: Callable[..., Any]
    _state: tuple[Any, ...]

    def __call__(self, cotangent: Any) -> Any:
        return transformed(_apply, self._backward)(self._state, cotangent)


def _apply(backward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return backward(*args)


def _held(value: Value) -> Any:
    if value.dtype == OBJECT:
        return Opaque(value)
    return fresh(value) if value.ndim else TracedScalar(value)


def _maker(item: Traced) -> Callable[[Value], Traced]:
    """As `like`, but holding nothing of this trace."""
    if isinstance(item, TracedArray):
        return functools.partial(fresh, order=item.order)
    return functools.partial(TracedScalar, is_python=item.is_python)


def pullback_of(call: Differentiated, outputs: Sequence[Value], emit: reverse.Pullback) -> Pullback:
    with building(Region()) as region:
        cotangents = [region.parameter(value.type) for value in outputs]
        region.results = list(map(or_zeros, emit(cotangents), call.primals))
    residuals = calls.inputs_for(region.free_values())
    closed, count = calls.close(region, residuals), len(residuals)
    result = call.outputs.structure, call.outputs.positions
    arguments = [(own.structure, own.positions, own.ties) for own in call.inputs.values()]
    makers = list(map(_maker, call.items))

    def backward(state: tuple[Any, ...], cotangent: Any) -> tuple[Any, ...]:
        cloner, (held, others) = Cloner(), state
        for parameter, item in zip(closed.parameters, held, strict=False):
            # Outside the trace that made them, sizes and shapes are no longer tied together.
            value = item.value if isinstance(item, Opaque) else value_of(item)
            shape = cloner.type(parameter.type).shape
            cloner.copies[parameter] = value if value.shape == shape else retype(value, shape)
        types = [cloner.type(parameter.type) for parameter in closed.parameters[count:]]
        given = matching(*result, cotangent, types, "cotangent")
        found = cloner.inline(closed, [*cloner.values(closed.parameters[:count]), *given])
        items = iter([make(value) for make, value in zip(makers, found, strict=True)])
        return tuple(
            merged(structure, positions, tied, [next(items) for _ in positions], rest)
            for (structure, positions, tied), rest in zip(arguments, others, strict=True)
        )

    others = tuple(tuple(constants(numbers)) for numbers in call.inputs.values())
    made: Pullback = current().born(Pullback(backward, (tuple(map(_held, residuals)), others)))
    return made
