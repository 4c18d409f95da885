"""Describes a captured graph as plain data, so that another process can recognise it.

The Python things in a graph (functions, exception classes, objects and source locations) do not
shape its code. They are *references*, numbered in order of appearance. Cached code names them by
number, and so finds those of the process that loads it.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Expr, Placeholder
from numfuse.ir.graph import Graph, Node, Region, Value
from numfuse.ir.location import Location
from numfuse.ir.types import OBJECT, ArrayType

_ATOMS = (type(None), bool, int, str)
FOR_DERIVATIVES = ("rules", "slopes")  # Attributes that have done their work once capture ends.


class Indescribable(Exception):
    """Something has no description as plain data, so its program stays out of the cache."""


def is_atom(item: Any) -> bool:
    """Whether `item` is its own description. A Python object may be an int of any length."""
    return type(item) in _ATOMS and (type(item) is not int or item.bit_length() <= 128)


def _identity(item: object) -> Hashable:
    return item if isinstance(item, Location) else id(item)


class Fingerprint:
    """Graphs with one `digest` do the same thing, each with its own `references`."""

    def __init__(self, graph: Graph) -> None:
        self.references: list[Any] = []
        self._reference_numbers: dict[Hashable, int] = {}
        self._value_numbers: dict[Value, int] = {}
        self._types: dict[ArrayType, int] = {}
        self._hash = hashlib.sha256()
        self._region(graph)
        self._add(graph.writes, graph.strides, graph.optional)
        self.digest = self._hash.hexdigest()

    def number(self, item: object) -> int | None:
        """Where `item` is among the references."""
        return self._reference_numbers.get(_identity(item))

    def _add(self, *parts: object) -> None:
        self._hash.update(ascii(parts).encode())

    def _refer(self, item: object) -> int:
        number = self._reference_numbers.setdefault(_identity(item), len(self.references))
        if number == len(self.references):
            self.references.append(item)
        return number

    def _python(self, item: Any) -> object:
        """What the compiler could also come by for itself, such as `()`, is more than a number."""
        if is_atom(item):
            return [item]
        if type(item) is tuple and not item:
            return ()
        if isinstance(item, np.dtype):
            return str(item), self._refer(item)
        return item.__name__ if isinstance(item, type) else None, self._refer(item)

    def _region(self, region: Region) -> None:
        self._add("region", self._define(region.parameters))
        for node in region.nodes:
            self._node(node)
        self._add("return", [self._value_numbers[value] for value in region.results])

    def _node(self, node: Node) -> None:
        op, attributes = node.op, node.op.attributes()
        convert = self._python_or_plain if op.effect else self._plain
        attributes = {name: one for name, one in attributes.items() if name not in FOR_DERIVATIVES}
        self._add(
            type(op),
            [convert(attribute) for attribute in attributes.values()],
            [self._value_numbers[value] for value in node.operands],
            node.location and self._refer(node.location),
            len(node.regions),
        )
        for region in node.regions:
            self._region(region)
        self._add(self._define(node.results))

    def _define(self, values: Any) -> list[object]:
        for value in values:
            self._value_numbers[value] = len(self._value_numbers)
        return [
            (self._plain(value.type), self._plain((value.low, value.high, value.expression)))
            for value in values
        ]

    def _python_or_plain(self, item: Any) -> object:
        return self._python(item) if callable(item) else self._plain(item)

    def _plain(self, item: Any) -> object:
        cls = type(item)
        if cls in _ATOMS:
            return item
        if cls is float:
            return "float", item.hex()
        if cls is tuple:
            return [part if type(part) in _ATOMS else self._plain(part) for part in item]
        if cls is ArrayType:
            if item not in self._types:
                self._types[item] = len(self._types)
                return "type", self._plain(item.shape), item.dtype.name
            return "type", self._types[item]
        if cls is Expr:
            return "sum", self._plain(dims.terms(item))
        if cls is Placeholder:
            return item.prefix, item.position
        if cls is Value and item in self._value_numbers:
            return "value", self._value_numbers[item]
        if cls is np.ndarray:
            return self._array(item)
        if isinstance(item, np.dtype):
            return "dtype", item.name
        if isinstance(item, np.integer | np.bool_):
            return item.item()
        if dataclasses.is_dataclass(item):
            return cls, [self._plain(getattr(item, at.name)) for at in dataclasses.fields(item)]
        raise Indescribable(cls)

    def _array(self, array: Any) -> object:
        if array.dtype == OBJECT:
            return "object", self._python(array[()])
        contents = hashlib.sha256(array.tobytes()).hexdigest()
        # Code may use a constant as it stands, and then need not store another copy of it.
        return "array", array.dtype.name, array.shape, contents, array.ndim and self._refer(array)
