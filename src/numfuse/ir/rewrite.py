"""Copies graphs node by node, which is how every pass and transform builds its result."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, Protocol, TypeVar, cast

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Graph, Node, Region, Value, building, current_region, emit, located
from numfuse.ir.types import ArrayType

Rule = Callable[[Node], Value | Sequence[Value] | None]
_Result = TypeVar("_Result", covariant=True)
_Method = TypeVar("_Method", bound=Callable[..., Any])


class RuleTable(Protocol[_Result]):
    def __call__(self, *arguments: Any, **named: Any) -> _Result: ...

    def register(self, *kinds: type) -> Callable[[_Method], _Method]: ...


def by_op(default: Callable[..., _Result]) -> RuleTable[_Result]:
    """Make a method of a node dispatch on its operation, with the method's body as the default.

    A rule serves subclasses too, and is given the operation after the node:

        @by_op
        def visit(self, node): ...

        @visit.register(Loop)
        def unroll(self, node, op): ...
    """
    names: dict[type, str] = {}

    def dispatch(self: object, node: Node, *rest: Any) -> _Result:
        for kind in type(node.op).__mro__:
            if kind in names:
                return cast(_Result, getattr(self, names[kind])(node, node.op, *rest))
        return default(self, node, *rest)

    def register(*kinds: type) -> Callable[[_Method], _Method]:
        return lambda rule: names.update(dict.fromkeys(kinds, rule.__name__)) or rule

    vars(dispatch)["register"] = register
    return cast(RuleTable[_Result], dispatch)


def declared_types(
    results: Sequence[Value], convert: Callable[[Dim], Dim] = lambda dim: dim
) -> tuple[ArrayType, ...]:
    """The types of a node with these results, in which a size may be one of the others."""
    positions: dict[Symbol, Dim] = {value: dims.result(at) for at, value in enumerate(results)}
    return tuple(
        value.type.map_dims(lambda dim: convert(dims.substitute(dim, positions.get)))
        for value in results
    )


class Cloner:
    """Re-emits nodes into the region being built. Override `visit` to change them.

    A value with no copy stands for itself, so a region can be copied within its own graph.
    """

    def __init__(self) -> None:
        self.copies: MutableMapping[Value, Value] = {}

    def value(self, old: Value) -> Value:
        return self.copies.get(old, old)

    def values(self, old: Sequence[Value]) -> list[Value]:
        return list(map(self.value, old))

    def dim(self, old: Dim) -> Dim:
        return dims.substitute(old, self._copied_dim)

    def _copied_dim(self, symbol: Symbol) -> Dim | None:
        return self.value(symbol).dim if isinstance(symbol, Value) else None

    def type(self, old: ArrayType) -> ArrayType:
        return old.map_dims(self.dim)

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self.copies.update(zip(old, new, strict=True))

    def keep_bounds(self, old: Value, new: Value) -> None:
        """Carry what is known of an integer over to a value that was just made in its place."""
        new.low = None if old.low is None else self.dim(old.low)
        new.high = None if old.high is None else self.dim(old.high)

    def adopt(self, old: Sequence[Value], new: Sequence[Value]) -> Sequence[Value]:
        """Bind values to those that were just made in their place, keeping their bounds."""
        self.bind(old, new)
        for pair in zip(old, new, strict=True):
            self.keep_bounds(*pair)
        return new

    def parameter(self, old: Value, region: Region) -> Value:
        new = self.copies[old] = region.parameter(self.type(old.type))
        self.keep_bounds(old, new)
        return new

    def copy(self, node: Node) -> Node:
        regions = list(map(self.region, node.regions))
        new = emit(node.op.map_dims(self.dim), self.values(node.operands), regions)
        for old_result, new_result in zip(node.results, new.results, strict=True):
            self.keep_bounds(old_result, new_result)
        return new

    def visit(self, node: Node) -> Sequence[Value]:
        """Emit what replaces `node`, and return what replaces its results."""
        return self.copy(node).results

    def run(self, nodes: Sequence[Node]) -> None:
        node: Node
        with located(lambda: node.location):
            for node in nodes:
                self.bind(node.results, self.visit(node))

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        """Emit the nodes of `region` here, and return its results."""
        self.bind(region.parameters, arguments)
        self.run(region.nodes)
        return self.values(region.results)

    def region(self, old: Region, new: Region | None = None) -> Region:
        with building(new or Region()) as region:
            arguments = [self.parameter(value, region) for value in old.parameters]
            region.results = self.inline(old, arguments)
        return region

    def graph(self, old: Graph) -> Graph:
        new = old.blank()
        self.region(old, new)
        return new


class Rewriter(Cloner):
    """Copies each node, then lets a rule replace the copy."""

    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.rule = rule

    def visit(self, node: Node) -> Sequence[Value]:
        nodes = current_region().nodes
        new = self.copy(node)
        position = len(nodes) - 1
        replacement = self.rule(new)
        if replacement is None:
            return new.results
        del nodes[position]
        return [replacement] if isinstance(replacement, Value) else replacement


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Apply `rule` once to each node, whose operands are already rewritten.

    The rule returns None to keep the node, or emits and returns what replaces its results.
    """
    return Rewriter(rule).graph(graph)
