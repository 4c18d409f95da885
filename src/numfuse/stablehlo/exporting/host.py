"""Calls back into Python, for a target that can make them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Primitive, Value, values_in
from numfuse.ir.types import BOOL_SCALAR, ArrayType
from numfuse.ops.effects import HostCall
from numfuse.ops.routines import Routine
from numfuse.ops.special import SpecialFunction
from numfuse.stablehlo.exporting.builder import Tensor, constant, scalar
from numfuse.stablehlo.exporting.lowering import Exporter, lowers


@dataclass(frozen=True)
class HostStep:
    """Runs a node with NumPy, unless a check has failed.

    It takes the caller, whether all is well, the operands and the symbols. It gives whether it
    succeeded, then the results. Each call waits for the last, whose success it depends on.
    """

    node: Node
    symbols: Sequence[Value]  # Those of the node's sizes.
    types: Sequence[ArrayType]


def may_run_on_host(node: Node) -> bool:
    return node.calls_host or node.op.calls_library or isinstance(node.op, SpecialFunction)


@lowers(HostCall, Routine, SpecialFunction)
def on_host(lowering: Exporter, op: Primitive, node: Node) -> list[Tensor]:
    call_host = lowering.target.call_host
    if call_host is None:
        if node.calls_host:
            raise lowering.refuse(f"`{op.title}`, which runs in Python")
        if isinstance(op, SpecialFunction):
            raise lowering.refuse(f"`{op.title}`, which is a call into SciPy")
        raise lowering.refuse(f"this {type(op).__name__}, which needs a library")
    assert lowering.caller
    sizes: list[Dim] = [size for value in node.operands for size in value.shape]
    symbols = list(dict.fromkeys([*values_in(sizes), *op.dim_values]))
    types = [BOOL_SCALAR, *map(lowering.type, node.results)]
    operands = [lowering.caller, lowering.faults.is_clear() or constant(True), *lowering.operands()]
    operands += [scalar(symbol.dim) for symbol in symbols]
    lowering.callbacks.append(HostStep(node, symbols, types))
    succeeded, *results = call_host(len(lowering.callbacks) - 1, operands, types)
    lowering.require(succeeded, [])
    return results
