"""Prints a graph for people to read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Expr, Symbol
from numfuse.ir.graph import Graph, Node, Region, Value
from numfuse.ir.types import ArrayType

_LONGEST_CONSTANT = 8


class Printer:
    """Numbers values in order of appearance, so equal graphs print alike."""

    def __init__(self, locations: bool = True) -> None:
        self.locations = locations
        self.numbers: dict[Symbol, int] = {}

    def name(self, symbol: Symbol) -> str:
        if not isinstance(symbol, Value):
            return repr(symbol)
        return f"%{self.numbers.setdefault(symbol, len(self.numbers))}"

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def typed(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {self.attribute(value.type)}" for value in values)

    def attribute(self, item: Any) -> str:
        match item:
            case Expr():
                return dims.render(item, self.name)
            case ArrayType(shape, dtype):
                return f"{dtype}{self.attribute(shape) if shape else ''}"
            case tuple():
                return f"[{', '.join(map(self.attribute, item))}]"
            case np.ndarray():
                return repr(item.tolist()) if item.size <= _LONGEST_CONSTANT else "..."
            case str() if not item.isidentifier():
                return repr(item)
        return str(getattr(item, "__name__", item))

    def node(self, node: Node) -> list[str]:
        attributes = ", ".join(map(self.attribute, _shown_attributes(node)))
        line = f"{self.typed(node.results)} = " if node.results else ""
        line += type(node.op).__name__.lower() + (f"<{attributes}>" if attributes else "")
        line += f"({self.names(node.inputs)})" if node.inputs else ""
        line += f" saving {self.names(node.saved)}" if node.saved else ""
        if self.locations and node.location:
            line += f"  # {os.path.basename(node.location.file)}:{node.location.line}"
        return [line, *(f"  {text}" for region in node.regions for text in self.region(region))]

    def region(self, region: Region, title: str = "region") -> list[str]:
        head = f"{title}({self.typed(region.parameters)}):"
        body = [line for node in region.nodes for line in self.node(node)]
        body.append(f"return {self.names(region.results)}".rstrip())
        return [head, *(f"  {line}" for line in body)]


def _shown_attributes(node: Node) -> Iterator[Any]:
    """A keyword-only field is a flag, which shows as its name if it is set."""
    op: Any = node.op
    for name, field in op.__dataclass_fields__.items():
        if field.repr and not field.kw_only:
            yield getattr(op, name)
        elif field.repr and getattr(op, name):
            yield name


def to_text(graph: Graph, locations: bool = True) -> str:
    printer = Printer(locations)
    lines = printer.region(graph, f"graph {graph.name}")
    for position in graph.strides:
        name, strides = printer.name(graph.parameters[position]), graph.strides_of(position)
        lines.append(f"  {name} has strides {printer.attribute(strides)}")
    for positions in graph.optional.items():
        array, flag = (printer.name(graph.results[at]) for at in positions)
        lines.append(f"  {array} is read only if {flag}")
    for result, parameter in graph.writes.items():
        source, destination = graph.results[result], graph.parameters[parameter]
        lines.append(f"  write {printer.name(source)} to {printer.name(destination)}")
    return "\n".join(lines) + "\n"
