"""A parsed module as plain data, which outlives MLIR's context. Values are numbered."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numfuse.ir.location import Location
from numfuse.ir.types import DType


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int | None, ...]  # None for `?`.
    dtype: DType
    element: str  # As MLIR spells it.

    def __str__(self) -> str:
        sizes = ("?" if size is None else str(size) for size in self.shape)
        return f"tensor<{'x'.join([*sizes, self.element])}>"


@dataclass(frozen=True, eq=False)
class Operation:
    """`name` has no "stablehlo." in front, and that of a custom call is "@" and its target.

    The functions that it calls come after its own regions. A tuple stands for its leaves.
    """

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    types: tuple[TensorType, ...]
    attributes: Mapping[str, Any]
    regions: tuple[ParsedBlock, ...]
    location: Location


@dataclass(frozen=True, eq=False)
class ParsedBlock:
    parameters: tuple[int, ...]
    types: tuple[TensorType, ...]
    operations: tuple[Operation, ...]
    results: tuple[int, ...]

    def walk(self, seen: set[ParsedBlock] | None = None) -> Iterator[Operation]:
        """Every operation that may run, once each."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            for operation in self.operations:
                yield operation
                for region in operation.regions:
                    yield from region.walk(seen)
