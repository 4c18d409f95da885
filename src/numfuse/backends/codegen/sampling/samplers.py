"""Chooses the code for each draw."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import F32, F64, I64, Builder, Value
from numfuse.backends.codegen.sampling.legacy import Legacy
from numfuse.backends.codegen.sampling.scalars import Code, Imports, Real
from numfuse.backends.codegen.sampling.sources import BitGenerator, Permuted, PythonRandom, Source
from numfuse.ops.effects.draws import SCRATCH_WORDS, Draw, Stream, scratch_offsets

_SOURCES: dict[Stream, type[Source]] = {
    "Generator": Permuted,
    "RandomState": Legacy,
    "Random": PythonRandom,
}
_TYPES = {"float32": F32, "float64": F64}


class Samplers(Code):
    def __init__(self, builder: Builder, imports: Imports) -> None:
        super().__init__(builder, imports)
        self._scratches: dict[str, Value] = {}

    def _scratch(self, symbol: str, position: Value) -> Value:
        """What the numbers of one array share. It is cleared for the first."""
        builder = self.builder
        if symbol not in self._scratches:
            self._scratches[symbol] = builder.stack(I64, SCRATCH_WORDS)
        scratch = self._scratches[symbol]
        with builder.if_then(builder.index(position).equals(0)):
            builder.write(0, scratch)
            builder.write(-1, scratch, SCRATCH_WORDS - 3)
        return scratch

    def draw(self, op: Draw, operands: Sequence[Value]) -> Value:
        builder, symbol, dtype = self.builder, op.symbol, op.types[0].dtype
        *given, position = map(builder.wrap, operands)
        type = _TYPES.get(dtype.name, I64)
        if op.stream is None:
            return self.call(symbol, type, *given)
        source = _SOURCES[op.stream](builder, self.imports).at(given[0])
        if isinstance(source, Legacy) and symbol == "method_binomial":
            return source.binomial(*given[1:], self._scratch(symbol, position))
        if own := getattr(source, symbol, None):
            result = own(*given[1:])
            return result.value if isinstance(result, Real) else result
        if isinstance(source, BitGenerator) and symbol.startswith("random_buffered_"):
            bits = 1 if symbol.endswith("bool") else 8 * dtype.itemsize
            number = given[1] + source.buffered(bits, self._scratch(symbol, position), *given[2:])
            return builder.trunc(number, ir.IntType(8 * dtype.itemsize))
        if scratch_offsets(symbol):
            given.append(self._scratch(symbol, position))
        return self.call(symbol, type, *given)
