"""The parameters of an exported function, as C sees them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from numfuse.backends.c.names import Namer
from numfuse.errors import Unsupported
from numfuse.ir import dims
from numfuse.ir.dims import Shape, Symbol
from numfuse.ir.graph import Value
from numfuse.ir.standalone import Role, Standalone
from numfuse.ir.types import OBJECT


class ParameterKind(enum.Enum):
    SIZE = enum.auto()
    NUMBER = enum.auto()
    READ = enum.auto()
    WRITTEN = enum.auto()
    RESULT = enum.auto()
    # These follow a result whose shape depends on more than the sizes.
    CAPACITY = enum.auto()
    SHAPE = enum.auto()


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: ParameterKind
    value: Value  # For a capacity or a shape, the result that it belongs to.
    spelling: str  # In Python.
    position: int  # In the program's `arrays`.


class Interface:
    """The program's arrays are those of `cpu.emission`, then two for each result."""

    def __init__(self, standalone: Standalone, name: str) -> None:
        self.name, self.prefix = name, name.upper()
        graph, namer = standalone.graph, Namer()
        self.workspace_position = len(graph.parameters) + len(graph.results)
        self.array_count = self.capacity_position(len(graph.results))
        self.parameters: list[Parameter] = []

        def add(
            spelling: str, kind: ParameterKind, value: Value, position: int, suffix: str = ""
        ) -> None:
            if value.dtype == OBJECT:
                raise Unsupported(
                    f"`{spelling}` is a Python object, so this function cannot be exported",
                    value.producer.location if value.producer else None,
                    "pass and return arrays and numbers, or containers of them",
                )
            parameter = Parameter(namer(spelling + suffix), kind, value, spelling, position)
            self.parameters.append(parameter)

        ports = zip(standalone.parameters, graph.parameters, strict=True)
        for at, (port, value) in enumerate(ports):
            kind = ParameterKind.WRITTEN if at in graph.writes.values() else ParameterKind.READ
            kind = {Role.SIZE: ParameterKind.SIZE, Role.NUMBER: ParameterKind.NUMBER}.get(
                port.role, kind
            )
            add(port.name, kind, value, at)
        self.sizes = [item for item in self.parameters if item.kind is ParameterKind.SIZE]
        self.size_names: dict[Symbol, str] = {item.value: item.name for item in self.sizes}
        for at, (spelling, value) in enumerate(
            zip(standalone.results, graph.results, strict=False)
        ):
            add(spelling, ParameterKind.RESULT, value, len(graph.parameters) + at)
            if not self.is_known(value.shape):
                add(
                    spelling, ParameterKind.CAPACITY, value, self.capacity_position(at), "_capacity"
                )
                add(spelling, ParameterKind.SHAPE, value, self.capacity_position(at) + 1, "_shape")
        self.workspace = namer("workspace")

    def capacity_position(self, result: int) -> int:
        """Where a result's capacity is, with its shape next."""
        return self.workspace_position + 1 + 2 * result

    def is_known(self, shape: Shape) -> bool:
        """Whether the caller can work out this shape before the call."""
        return all(symbol in self.size_names for size in shape for symbol in dims.symbols(size))
