"""Captures a call whose result is to be differentiated for some of its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.api.leaves import (
    Numbers,
    argument_name,
    describe,
    function_name,
    is_inexact,
    settled,
    type_error,
)
from numfuse.errors import CaptureError
from numfuse.frontend.containers import trees
from numfuse.frontend.containers.substitutes import Substitutes, like
from numfuse.frontend.control.subgraphs import Subgraph
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import traced
from numfuse.frontend.values.tracers import Opaque, Traced
from numfuse.ir.graph import Region, Value, building
from numfuse.ops import build
from numfuse.ops.slopes import at_order, order
from numfuse.transforms import forward


def _call_with_aux(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], has_aux: bool
) -> Any:
    result = current().call(function, *args, **kwargs)
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list):
        result = settled(result, "the result")
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise type_error(
            f"with `has_aux=True`, {function_name(function)} must return a pair, "
            f"not {describe(result)}"
        )
    return result


class Differentiated:
    """The first parameters of the region are the `inputs`, and its first results the `outputs`."""

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        argnums: Sequence[int],
        has_aux: bool,
        allow_int: bool,
    ) -> None:
        self.function = function
        self.argnums = [self._position(number, len(args)) for number in argnums]
        self.inputs = {at: self._inputs(args[at], at, allow_int) for at in self.argnums}
        self.items = [item for numbers in self.inputs.values() for item in numbers.items]
        self.primals = [value for numbers in self.inputs.values() for value in numbers.contents]
        self.subgraph = Subgraph()
        self.region = self.subgraph.region
        self._substitutes = Substitutes(self.subgraph)
        with at_order((order.get() or 0) + 1):
            self.subgraph.capture(lambda: self._call(args, kwargs, has_aux))
        self._substitutes.verify()
        self.operands = self.subgraph.operands
        self.count = len(self.subgraph.outputs)

    def _position(self, number: int, count: int) -> int:
        if not -count <= number < count:
            raise type_error(
                f"`argnums` has {number}, but {function_name(self.function)} was given "
                f"{count} positional argument{'s' * (count != 1)}"
            )
        return number % count

    def _inputs(self, argument: Any, position: int, allow_int: bool) -> Numbers:
        name = argument_name(self.function, position)
        numbers = Numbers(settled(argument, f"`{name}`"), "fc", distinct=True)
        for at, leaf in enumerate(numbers.leaves):
            is_unknown_array = isinstance(leaf, Opaque) and isinstance(leaf.example, np.ndarray)
            kind = trees.number_kind(leaf)
            is_excused = numbers.structure.is_in_object(at) or (kind and allow_int)
            is_odd = not is_inexact(leaf) and (kind or leaf is numbers.tree) and not is_excused
            if is_odd or is_unknown_array:
                shown = leaf.example if isinstance(leaf, Opaque) else leaf
                raise type_error(
                    f"cannot differentiate {function_name(self.function)} for "
                    f"`{numbers.structure.name(at, name)}`, which is "
                    + (describe(leaf) if kind else f"a {type(shown).__name__}"),
                    "convert it to floating point, or choose other arguments with `argnums`",
                )
        return numbers

    def _call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], has_aux: bool
    ) -> tuple[list[Value], Any]:
        parameters = iter([self.subgraph.parameter(value) for value in self.primals])
        given = list(args)
        for at, numbers in self.inputs.items():
            leaves = [self._substitutes.leaf(item, next(parameters)) for item in numbers.items]
            made = dict(zip(numbers.positions, leaves, strict=True))
            replacements = {
                place: made[first] for place, first in enumerate(numbers.ties) if first in made
            }
            given[at] = self._substitutes.tree(numbers.tree, replacements)
        others = self.function, kwargs, [x for at, x in enumerate(args) if at not in self.inputs]
        try:
            result, aux = _call_with_aux(self.function, given, kwargs, has_aux)
        except Exception as error:
            if not isinstance(error, CaptureError):  # The caller may catch it, and look.
                self._substitutes.write_back(others)
            raise
        self.outputs = Numbers(settled(result, "the result"), "fc")
        self._substitutes.write_back(others)
        self._require_constant([leaf.value for leaf in self.outputs.leaves if type(leaf) is Opaque])
        return self.outputs.contents, (tuple(self.outputs.others()), aux)

    def _require_constant(self, objects: list[Value]) -> None:
        """An object from Python may be a number. If it moves, forward mode names the host call."""
        if objects:
            so_far = Region(self.region.parameters, self.region.nodes, objects)
            with building(Region()):
                forward.jvp(so_far, self.subgraph.operands, self.padded(self.primals))

    def padded(self, tangents: Sequence[Value]) -> list[Value | None]:
        """A tangent for each of the region's parameters, given those of the inputs."""
        return [*tangents, *[None] * (len(self.subgraph.operands) - len(tangents))]

    def active(self) -> list[bool]:
        return [at < len(self.primals) for at in range(len(self.operands))]

    def finish(self, results: Sequence[Value]) -> tuple[Any, Any]:
        """The function's result and its auxiliary result. Its changes take effect."""
        self.others, aux = self.subgraph.finish(results)
        items = list(map(like, self.outputs.items, results[: self.count]))
        return self.outputs.build_result(items, self.others), aux

    def by_argument(self, items: Sequence[Traced]) -> list[Any]:
        """One of these for each input, as a tree for each of `argnums`."""
        remaining = iter(items)
        parts = {at: [next(remaining) for _ in own.items] for at, own in self.inputs.items()}
        return [self.inputs[at].build(parts[at], constants(self.inputs[at])) for at in self.argnums]


def constants(numbers: Numbers, others: Sequence[Any] | None = None) -> list[Any]:
    """What a derivative has for the leaves that have none: integers are zero, settings stay."""

    def derivative(at: int, leaf: Any) -> Any:
        if not trees.number_kind(leaf) or numbers.structure.is_setting(at, leaf):
            return leaf
        found = traced(leaf)
        return like(found, build.full(found.dims, 0, found.dtype))

    leaves = numbers.others() if others is None else others
    return [derivative(at, leaf) for at, leaf in enumerate(leaves)]
