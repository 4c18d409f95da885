"""The leaves of what goes into and comes out of a transformed function, and their errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.api.transformed import innermost
from numfuse.dispatch.options import positional_names
from numfuse.errors import CaptureError
from numfuse.frontend.containers import ties, trees
from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.control.subgraphs import Subgraph
from numfuse.frontend.origins import user_location
from numfuse.frontend.trace import refuse
from numfuse.frontend.values.abstract_values import is_choice
from numfuse.frontend.values.convert import fit, traced, value_of
from numfuse.frontend.values.mixed import promoted
from numfuse.frontend.values.tracers import (
    Choice,
    Opaque,
    Traced,
    TracedArray,
    TracedScalar,
    Tracer,
)
from numfuse.ir.graph import Value
from numfuse.ir.types import ArrayType
from numfuse.ops import build


class TransformTypeError(CaptureError, TypeError):
    """A refusal for which JAX raises TypeError."""

    __module__ = "numfuse"


class TransformValueError(CaptureError, ValueError):
    """A refusal for which JAX raises ValueError."""

    __module__ = "numfuse"


def type_error(message: str, hint: str = "") -> CaptureError:
    return TransformTypeError(message, user_location(), hint)


def value_error(message: str, hint: str = "") -> CaptureError:
    return TransformValueError(message, user_location(), hint)


def function_name(function: Any) -> str:
    function = innermost(function)
    return f"`{getattr(function, '__name__', type(function).__name__)}`"


def argument_name(function: Any, position: int) -> str:
    names, rest = positional_names(innermost(function))
    return names[position] if position < len(names) else f"{rest}[{position - len(names)}]"


def describe(item: Any) -> str:
    if isinstance(item, Opaque):
        return "an object that only Python knows"
    if not trees.number_kind(item):
        return "None" if item is None else f"a {type(item).__name__}"
    found = traced(item)
    if found.is_python:
        return f"a Python {found.python_type.__name__}"
    return f"{found.dtype} of shape {_shape(found.dims)}"


def _shape(shape: Sequence[Any]) -> str:
    sizes = [str(size) if isinstance(size, int) else "?" for size in shape]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def is_inexact(item: Any) -> bool:
    return trees.number_kind(item) in ("f", "c")


def _promoted(leaf: Any) -> Any:
    if is_choice(leaf) and all(isinstance(option, TracedArray) for option in leaf.options):
        dtype = np.result_type(*(option.dtype for option in leaf.options))
        return for_each_option(leaf, lambda array: array.astype(dtype, copy=False))
    return promoted(leaf)


def settled(tree: Any, what: str) -> Any:
    """`tree` with one type for each leaf: the promoted one, where paths gave it different ones."""

    def plain(item: Any) -> Any:
        leaves, structure = trees.flatten(item)
        return structure.build(list(map(plain_leaf, leaves)))

    def plain_leaf(leaf: Any) -> Any:
        if isinstance(leaf, TracedArray) and not leaf.ndim:
            return TracedScalar(leaf.value)
        return for_each_option(leaf, plain) if is_choice(leaf) else leaf

    leaves, structure = trees.flatten(tree)
    if not any(isinstance(leaf, Choice) for leaf in leaves):
        return tree
    tree = structure.build([plain_leaf(leaf) if is_choice(leaf) else leaf for leaf in leaves])
    leaves, structure = trees.flatten(tree)
    tree = structure.build(list(map(_promoted, leaves)))
    if any(isinstance(leaf, Choice) for leaf in trees.flatten(tree)[0]):
        raise refuse(
            f"{what} is a different kind of value on different paths through the function",
            "give it the same structure and number of dimensions on every path",
        )
    return tree


class Numbers:
    """A tree, with the arrays and numbers at `positions` picked out as `items`.

    With `distinct`, a tied array is one item, at its first place.
    """

    def __init__(
        self,
        tree: Any,
        kinds: str = "biufc",
        only_traced: bool = False,
        static: bool = False,
        distinct: bool = False,
    ) -> None:
        self.tree = tree
        self.leaves, self.structure = trees.flatten(tree)
        self.ties = tuple(range(len(self.leaves)))
        if distinct:
            self.ties = ties.of_parameters(self.leaves, self.structure)
        self.positions = [
            at
            for at, leaf in enumerate(self.leaves)
            if (trees.number_kind(leaf) or "O") in kinds
            and self.ties[at] == at
            and (static or not self.structure.is_static(at))
            and (isinstance(leaf, Traced) or not only_traced)
        ]
        self.items: list[Traced] = [traced(self.leaves[at]) for at in self.positions]
        self.contents = [item.value for item in self.items]  # As they are now.

    def others(self) -> list[Any]:
        """The leaves, with None for each of the `items`."""
        picked = set(self.positions)
        return [None if at in picked else leaf for at, leaf in enumerate(self.leaves)]

    def require_no_objects(self, what: str, subgraph: Subgraph) -> None:
        """Only the items can leave the subgraph, so the other leaves must be older than it."""
        start = subgraph.start
        if any(isinstance(leaf, Tracer) and leaf.birth > start for leaf in self.others()):
            raise refuse(f"{what} returns a Python object", "return arrays or numbers")

    def build(self, items: Sequence[Any], others: Sequence[Any] | None = None) -> Any:
        others = self.leaves if others is None else others
        return merged(self.structure, self.positions, self.ties, items, others)

    def build_result(
        self,
        items: Sequence[Any],
        others: Sequence[Any] | None = None,
        keys: Sequence[Any] | None = None,
    ) -> Any:
        """As `build`, but items that were one array, and have equal keys, are one again."""
        picked = [self.leaves[at] for at in self.positions]
        return self.build(ties.retied(ties.among(picked, keys), items), others)

    def matching(self, other: Any, what: str) -> list[Value]:
        """What `other` has in place of the items, as values of their types."""
        types = [value.type for value in self.contents]
        values = matching(self.structure, self.positions, other, types, what)
        if tied := [(first, at) for at, first in enumerate(self.ties) if first != at]:
            given = self.structure.leaves_of(settled(other, what))
            for first, at in tied:
                names = [self.structure.name(place, what) for place in (first, at)]
                ties.require_equal(given[first], given[at], names)
        return values


def merged(
    structure: trees.Structure,
    positions: Sequence[int],
    tied: ties.Ties,
    items: Sequence[Any],
    others: Sequence[Any],
) -> Any:
    given = dict(zip(positions, items, strict=True))
    return structure.build([given.get(first, others[first]) for first in tied])


def matching(
    structure: trees.Structure,
    positions: Sequence[int],
    tree: Any,
    types: Sequence[ArrayType],
    what: str,
) -> list[Value]:
    """What `tree` has at these positions, as values of these types. None is a zero."""
    try:
        leaves = structure.leaves_of(settled(tree, what))
    except ValueError as error:
        raise type_error(f"`{what}` has the wrong structure: {error}") from None
    return [
        _conformed(leaves[at], type, structure.name(at, what))
        for at, type in zip(positions, types, strict=True)
    ]


def _conformed(item: Any, type: ArrayType, name: str) -> Value:
    if item is None:
        return build.zeros(type)
    message = (
        f"`{name}` is {describe(item)}, but must be {type.dtype} of shape {_shape(type.shape)}"
    )
    kind = trees.number_kind(item)
    if not kind or (kind == "c" and type.dtype.kind != "c"):
        raise type_error(message)
    value = value_of(item, type.dtype)
    sizes = zip(value.shape, type.shape, strict=False)
    if value.ndim != type.ndim or any(isinstance(a - b, int) and a != b for a, b in sizes):
        raise value_error(message)
    return fit(value, type.shape, message.replace("{", "{{").replace("}", "}}"))
