"""Fourier transforms by the inner loops of NumPy's own ufuncs, which run pocketfft.

    void loop(char **data, const intp *sizes, const intp *strides, void *direction)

The data are the signals, the factor and the results. The sizes are the number of rows and the two
lengths. The strides are the three between rows, then the two within them.
"""

from __future__ import annotations

from functools import partial

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import I32, I64, NULL, VOID
from numfuse.backends.codegen.routines import addresses
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.ops.fourier import Fourier

_MODULE = "numpy.fft._pocketfft_umath"
# Each call plans its transform anew, and takes rows in groups as wide as a vector.
_GRAIN = 16
# The last word of the results until it is written. It belongs to a signalling NaN in either
# precision, which no arithmetic gives.
_UNWRITTEN = {4: I32(0x7FA5C3E1), 8: I64(0x7FF5C3E1A5C3E1B7)}


def fourier(function: Function, op: Fourier, source: BufferView, result: BufferView) -> None:
    builder, part = function.builder, types.component_dtype(source.dtype)
    function.grain = _GRAIN
    length = builder.index((source if op.name == "rfft" else result).size)
    with builder.if_then((length * function.count).equals(0)):
        function.leave()

    factor, real = function.allocate(part), types.memory_type(part)
    divisor = builder.sitofp(length, real) if op.scaling else real(1)
    if op.scaling == 0.5:
        divisor = builder.call_named(f"llvm.sqrt.f{8 * part.itemsize}", real, divisor)
    factor[0] = builder.fdiv(real(1), divisor)
    strides = [source.bytes, 0, result.bytes, source.dtype.itemsize, result.dtype.itemsize]
    sizes = [function.count, source.size, result.size]
    arrays = list(map(builder.words, ([source.data, factor.data, result.data], sizes, strides)))
    letters = source.dtype.char + part.char, result.dtype.char

    def call(name: str) -> None:
        symbol = f"numpy_{name}_{part.name}"
        find = partial(addresses.of_ufunc_loop, _MODULE, name, "->".join(letters))
        direction = NULL
        if source.dtype == result.dtype:
            direction = function.link_data(f"{symbol}_direction", partial(find, "data"))
        function.link(symbol, partial(find, "functions"))
        builder.call_named(symbol, VOID, *arrays, direction)

    # The loop reports a lack of memory only to Python, which a pool thread would never hear of.
    last = builder.offset(result.item(function.count).data, -part.itemsize)
    mark = _UNWRITTEN[part.itemsize]
    builder.store(mark, last)
    if op.name == "rfft":
        with builder.if_else((length % 2).equals(0)) as sides:
            for side, name in zip(sides, ("rfft_n_even", "rfft_n_odd"), strict=True):
                with side:
                    call(name)
    else:
        call(op.name)
    is_written = builder.icmp_unsigned("!=", builder.read(mark.type, last), mark)
    function.require(builder.or_(is_written, length.equals(1)))  # One point is merely copied.
