"""Parses a module with MLIR, which also verifies it."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from numfuse.errors import CaptureError, needs_extra
from numfuse.ir.location import Location
from numfuse.stablehlo.importing.attributes import contents, decoded, leaf_types
from numfuse.stablehlo.importing.program import Operation, ParsedBlock, TensorType

with needs_extra("xla", "importing StableHLO"):
    from jax.extend.mlir import ir, passmanager
    from jax.extend.mlir.dialects import stablehlo
    from jax.interpreters.mlir import make_ir_context

_POSITION = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):\d+')
_UNNAMED = "-"  # What MLIR calls the text itself.
_BYTECODE = b"ML\xefR"
_numbers = itertools.count()  # Shared, so that blocks from different modules can call each other.


def parse(source: str | bytes, entry: str, file: str) -> ParsedBlock:
    """The function `entry`, with all that it calls. `file` names the source in messages."""
    with make_ir_context() as context:
        if isinstance(source, bytes) and source.startswith(_BYTECODE):
            source = _from_bytecode(context, source)
        try:
            module = ir.Module.parse(source)
        except ir.MLIRError as error:
            raise _malformed(error, file) from None
        return _Reader(module, file).function(entry)


@functools.cache
def decomposition(name: str, operands: tuple[str, ...], result: str) -> ParsedBlock:
    """A CHLO operation on scalars of these types, as MLIR's own definition in StableHLO."""
    types = [f"tensor<{element}>" for element in operands]
    names = [f"%x{at}" for at in range(len(types))]
    text = f"""
        func.func @main({", ".join(map(": ".join, zip(names, types, strict=True)))})
            -> tensor<{result}> {{
          %y = "{name}"({", ".join(names)}) : ({", ".join(types)}) -> tensor<{result}>
          return %y : tensor<{result}>
        }}"""
    stablehlo.register_stablehlo_passes()
    with make_ir_context():
        module = ir.Module.parse(text)
        pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(pipeline).run(module.operation)
        return _Reader(module, f"<{name}>").function("main")


def _from_bytecode(context: Any, source: bytes) -> str:
    try:
        module = stablehlo.deserialize_portable_artifact(context, source)
    except (ValueError, ir.MLIRError):
        raise ValueError("the StableHLO bytecode is damaged, or too new for this jaxlib") from None
    return str(module.operation.get_asm(enable_debug_info=True))


def _malformed(error: Any, file: str) -> ValueError:
    for diagnostic in error.error_diagnostics:
        where = _location(diagnostic.location, file, "")
        return ValueError(
            f"malformed StableHLO at line {where.line} of {where.file}: {diagnostic.message}"
        )
    return ValueError(f"malformed StableHLO: {error}")


def _location(location: Any, file: str, function: str) -> Location:
    """The innermost place that a `loc` gives, or else the line of the text."""
    if not (match := _POSITION.search(str(location))):
        return Location(file, 0, function)
    return Location(file if match[1] == _UNNAMED else match[1], int(match[2]), function)


class _Reader:
    def __init__(self, module: Any, file: str) -> None:
        self.module, self.file = module, file
        self.definitions = {
            decoded(operation.attributes["sym_name"]): operation.operation
            for operation in module.body.operations
            if operation.operation.name == "func.func" and len(operation.regions[0].blocks) == 1
        }
        self.functions: dict[str, ParsedBlock] = {}
        self.stack: list[str] = []
        self.leaves: dict[Any, tuple[int, ...]] = {}

    def function(self, name: str) -> ParsedBlock:
        if name in self.stack:
            raise CaptureError(f"the StableHLO function `@{name}` is recursive")
        if name not in self.definitions:
            defined = ", ".join(f"@{each}" for each in self.definitions) or "none"
            raise ValueError(f"the module defines no function @{name}: it has {defined}")
        if name not in self.functions:
            self.stack.append(name)
            self.functions[name] = self.block(self.definitions[name].regions[0].blocks[0])
            self.stack.pop()
        return self.functions[name]

    def define(self, values: Iterable[Any]) -> tuple[tuple[int, ...], tuple[TensorType, ...]]:
        values, types = list(values), []
        for value in values:
            own = leaf_types(value.type)
            self.leaves[value] = tuple(next(_numbers) for _ in own)
            types += own
        return self.use(values), tuple(types)

    def use(self, values: Iterable[Any]) -> tuple[int, ...]:
        return tuple(number for value in values for number in self.leaves[value])

    def block(self, block: Any) -> ParsedBlock:
        *body, last = (view.operation for view in block.operations)
        try:
            parameters, types = self.define(block.arguments)
        except CaptureError as error:
            error.where = self.locate(block.owner.operation)
            raise
        operations = tuple(map(self.located, body))
        return ParsedBlock(parameters, types, operations, self.use(last.operands))

    def locate(self, operation: Any) -> Location:
        return _location(operation.location, self.file, f"@{self.stack[-1]}")

    def located(self, operation: Any) -> Operation:
        where = self.locate(operation)
        try:
            return self.operation(operation, where)
        except CaptureError as error:
            error.where = error.where or where
            raise

    def operation(self, operation: Any, where: Location) -> Operation:
        name, operands = operation.name.removeprefix("stablehlo."), self.use(operation.operands)
        results, types = self.define(operation.results)
        if name in ("constant", "chlo.constant", "arith.constant"):
            value = contents(operation, types[0], self.resource)
            return Operation("constant", (), results, types, {"value": value}, (), where)
        found = operation.attributes
        attributes = {key: decoded(found[key]) for key in found}
        callees: Sequence[str] = attributes.get("called_computations", [])
        if name == "custom_call":
            name = f"@{attributes['call_target_name']}"
            for key in ("backend_config", "mhlo.backend_config", "mhlo.attributes"):
                attributes |= attributes[key] if isinstance(attributes.get(key), dict) else {}
        elif name in ("func.call", "composite"):
            callees = [attributes.get("callee") or attributes["decomposition"]]
        elif name == "get_tuple_element":
            whole = operation.operands[0].type
            start = sum(len(leaf_types(whole.get_type(at))) for at in range(attributes["index"]))
            name, operands = "tuple", operands[start : start + len(results)]
        regions = [self.block(region.blocks[0]) for region in operation.regions]
        regions += map(self.function, callees)
        return Operation(name, operands, results, types, attributes, tuple(regions), where)

    @functools.cached_property
    def resources(self) -> dict[str, str]:
        text = self.module.operation.get_asm().rpartition("{-#")[2]
        # The first four bytes give the alignment.
        return dict(re.findall(r'(\S+): "0x[0-9A-F]{8}([0-9A-F]*)"', text))

    def resource(self, name: str) -> bytes:
        if name not in self.resources:
            raise CaptureError(f"the module leaves out the contents of the constant `{name}`")
        return bytes.fromhex(self.resources[name])
