"""The discrete Fourier transform."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Node
from numfuse.ops.fourier import Fourier
from numfuse.stablehlo.exporting.arrays import iota
from numfuse.stablehlo.exporting.builder import Tensor, full, joined, parts, simple, where
from numfuse.stablehlo.exporting.host import on_host
from numfuse.stablehlo.exporting.lowering import Exporter, lowers


@lowers(Fourier)
def _fourier(lowering: Exporter, op: Fourier, node: Node) -> Tensor | Sequence[Tensor]:
    name, length = op.name, op.length
    if not isinstance(length, int):
        return on_host(lowering, op, node)
    (x,), type = lowering.operands(), lowering.type(node.result)
    if length <= 0 or 0 in type.shape:
        return full(type)
    if name == "irfft":  # NumPy ignores what a real signal's spectrum cannot hold.
        (real, imaginary), frequencies = parts(x), iota(x.shape[-1:])
        x = joined(real, where(((2 * frequencies) % length).equals(0), 0, imaginary))
    result = simple("fft", [x], type, f", type = {name.upper()}, length = [{length}]")
    # StableHLO divides the inverse transforms by the length.
    factor = length ** (name.startswith("i") - float(op.scaling))
    if factor == 1:
        return result
    return (
        joined(*(part * factor for part in parts(result))) if name != "irfft" else result * factor
    )
