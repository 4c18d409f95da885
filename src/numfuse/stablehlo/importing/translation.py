"""Emits blocks into the graph that is being built, with a rule for each operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from numfuse.errors import CaptureError
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Region, Value, building, located
from numfuse.ir.interpreter import interpret
from numfuse.ir.types import ArrayType, DType, GraphError
from numfuse.ops import build
from numfuse.stablehlo.importing.program import Operation, ParsedBlock, TensorType
from numfuse.stablehlo.importing.sizes import agreeing, fit
from numfuse.transforms.batching import batch

Rule = Callable[..., Value | Sequence[Value]]
RULES: dict[str, Rule] = {}
_Rule = TypeVar("_Rule", bound=Rule)
_LONGEST_SHAPE = 16


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    """Register a function that takes a `OpContext` and the operands, and emits the results."""

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def title(operation: Operation) -> str:
    name = operation.name
    if name.startswith("@"):
        return f"`stablehlo.custom_call {name}`"
    return f"`{name}`" if "." in name else f"`stablehlo.{name}`"


@dataclass(frozen=True)
class OpContext:
    """An operation, where it is being emitted. Indexing gives its attributes."""

    operation: Operation
    values: dict[int, Value]

    def __getitem__(self, name: str) -> Any:
        return self.operation.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.operation.attributes.get(name, default)

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def dtype(self) -> DType:
        return self.operation.types[0].dtype

    @property
    def shape(self) -> Shape:
        """That of the first result, for an operation that cannot work it out."""
        shape: Any = self.operation.types[0].shape
        if None in shape:
            raise self.unsupported("with a result of dynamic shape")
        return tuple(shape)

    @property
    def bodies(self) -> list[Body]:
        return [Body(region, self.values) for region in self.operation.regions]

    def unsupported(self, detail: str) -> CaptureError:
        message = f"{title(self.operation)} is not supported {detail}"
        return CaptureError(message, self.operation.location)


@dataclass(frozen=True)
class Body:
    """A block with the values around it. Calling it emits it."""

    block: ParsedBlock
    values: dict[int, Value]

    def __call__(self, *arguments: Value) -> list[Value]:
        values = self.values
        values.update(zip(self.block.parameters, arguments, strict=True))
        for operation in self.block.operations:
            results = apply(operation, [values[number] for number in operation.operands], values)
            values.update(zip(operation.results, results, strict=True))
        return [values[number] for number in self.block.results]

    def mapped(self, *arrays: Value) -> list[Value]:
        """A block that takes scalars, for each element of these arrays."""
        return mapped(self, agreeing(*arrays))

    def promoted(self, arrays: Sequence[Value]) -> list[Value]:
        """The arrays in the dtypes of the first parameters, which a reduction may widen."""
        pairs = zip(arrays, self.block.types, strict=False)
        return [build.cast(array, type.dtype) for array, type in pairs]


def mapped(function: Callable[..., list[Value]], arrays: Sequence[Value]) -> list[Value]:
    shape = arrays[0].shape
    if not shape:
        return function(*arrays)
    with building(Region()) as region:
        rows = [region.parameter(ArrayType(shape[1:], array.dtype)) for array in arrays]
        region.results = mapped(function, rows)
    results, _ = batch(region, arrays, [True] * len(arrays), shape[0])
    return [build.broadcast(result, shape) for result in results]


def apply(operation: Operation, operands: Sequence[Value], values: dict[int, Value]) -> list[Value]:
    def emit() -> list[Value]:
        found = RULES[operation.name](OpContext(operation, values), *operands)
        results = [found] if isinstance(found, Value) else found
        return [declared(*pair) for pair in zip(results, operation.types, strict=True)]

    with located(lambda: operation.location):
        try:
            return _folded(emit) if _computes_sizes(operation, operands) else emit()
        except (ValueError, GraphError) as error:
            shown = ", ".join(str(operand.type) for operand in operands)
            where = operation.location
            raise CaptureError(
                f"{title(operation)} cannot take ({shown}): {error}", where
            ) from error


def declared(value: Value, type: TensorType) -> Value:
    """`value`, which must have the type's dtype and the sizes that it gives."""
    if value.dtype != type.dtype or value.ndim != len(type.shape):
        raise ValueError(f"the result is {value.type}, not {type}")
    pairs = zip(value.shape, type.shape, strict=True)
    return fit(value, tuple(own if size is None else size for own, size in pairs))


def _computes_sizes(operation: Operation, operands: Sequence[Value]) -> bool:
    """Whether this is arithmetic on a few known integers, which a later shape may need."""
    return (
        bool(operands and operation.types and not operation.regions)
        and all(type.dtype.kind in "biu" and len(type.shape) < 2 for type in operation.types)
        and all((size or 0) <= _LONGEST_SHAPE for type in operation.types for size in type.shape)
        and all(None not in type.shape for type in operation.types)
        and all(value.producer and not value.producer.operands for value in operands)
        and all(build.known(value) is not None for value in operands)
    )


def _folded(emit: Callable[[], list[Value]]) -> list[Value]:
    with building(Region()) as region:
        region.results = emit()
    region.nodes[:0] = [value.producer for value in region.free_values() if value.producer]
    return [build.constant(array) for array in interpret(region, [])]
