"""Fourier transforms of any length in O(n log n), computed in double precision.

A length whose prime factors are small takes one Stockham pass for each. Any other becomes a
convolution with a chirp, after Bluestein, which is done by transforms of a power of two.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import (
    F64,
    I1,
    I64,
    POINTER,
    VOID,
    Builder,
    Index,
    Value,
    define,
)
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.routines.function import BufferView, Function, Size
from numfuse.ir.types import DType
from numfuse.ops.fourier import Fourier

_REAL: DType = np.dtype(np.float64)
_COMPLEX: DType = np.dtype(np.complex128)
_PRIMES = (2, 3, 5, 7, 11, 13)
_GRAIN = 16  # Each run of rows computes its own tables.


class _Arithmetic:
    """On complex128 scalars."""

    def __init__(self, builder: Builder, target: Target) -> None:
        self.builder, self.target = builder, target

    def __call__(self, name: str, *operands: Value) -> Value:
        return maths.apply(self.builder, self.target, name, _COMPLEX, operands)

    def parts(self, z: Value) -> list[Value]:
        return [self.builder.extract_value(z, at) for at in (0, 1)]

    def scaled(self, z: Value, factor: Value) -> Value:
        return types.pair(
            self.builder, *(self.builder.fmul(part, factor) for part in self.parts(z))
        )

    def conjugate_if(self, condition: Value, z: Value) -> Value:
        return maths.select(self.builder, condition, self("conjugate", z), z)

    def root(self, numerator: Value, denominator: Size) -> Value:
        """exp(-2 pi i numerator / denominator), which is exact on the axes."""
        builder, whole = self.builder, self.builder.index(denominator)
        quarters = (numerator * 8 + whole) // (whole * 2)
        rest = (builder.sitofp(size, F64) for size in (numerator * 4 - quarters * whole, whole))
        angle = builder.fmul(builder.fdiv(*rest), F64(-math.pi / 2))
        cosine, sine = (
            maths.apply(builder, self.target, f, _REAL, [angle]) for f in ("cos", "sin")
        )
        z = types.pair(builder, cosine, sine)
        turned = types.pair(builder, sine, builder.fneg(cosine))
        z = maths.select(builder, (quarters & 1).differs(0), turned, z)
        return maths.select(builder, (quarters & 2).differs(0), self("negative", z), z)


def _emit_pass(
    calculate: _Arithmetic, arrays: list[BufferView], radix: Size, done: Index, rest: Index
) -> None:
    """Join `radix` transforms of length `done` at a time. Then `rest` of them are left."""
    builder, (source, result, roots) = calculate.builder, arrays
    with builder.loop(0, done) as outer, builder.loop(0, rest) as inner:
        k, j = outer.index, inner.index

        def term(at: Size, frequency: Value) -> Value:
            return calculate(
                "multiply", source[(k * radix + at) * rest + j], roots[frequency * rest]
            )

        first = source[k * radix * rest + j]
        if radix == 2:
            second = term(1, k)
            result[k * rest + j] = calculate("add", first, second)
            result[(k + done) * rest + j] = calculate("subtract", first, second)
            return
        with builder.loop(k, done * radix, done) as outputs:
            frequency = outputs.index
            with builder.loop(1, radix, 1, [first, frequency]) as terms:
                total, turn = terms.values
                total, turn = calculate("add", total, term(terms.index, turn)), turn + frequency
                terms.carry(total, builder.choose(turn < done * radix, turn, turn - done * radix))
            result[frequency * rest + j] = terms.values[0]


def _transform(
    function: Function, data: BufferView, spare: BufferView, roots: BufferView, size: Size
) -> None:
    """In place and forwards, for a size with small factors and its roots of unity."""
    module, name = function.builder.module, "transform"
    if name not in module.globals:
        builder = define(module, name, VOID, [*[POINTER] * 3, I64], attributes=["noinline"])
        calculate, (*pointers, length) = _Arithmetic(builder, function.target), builder.arguments
        home = BufferView(builder, pointers[0], (length,), _COMPLEX)
        with builder.while_loop([1, *pointers[:2]]) as passes:
            done, source, result = passes.values
            passes.require(done < length)
            with builder.loop(2, length) as search:
                search.require((length // done % search.index).differs(0))
            radix, rest = search.index, length // done // search.index
            arrays = [replace(home, data=at) for at in (source, result, pointers[2])]
            with builder.if_else(radix.equals(2)) as sides:
                for side, factor in zip(sides, (2, radix), strict=True):
                    with side:
                        _emit_pass(calculate, arrays, factor, done, rest)
            passes.carry(done * radix, result, source)
        with builder.if_then(builder.icmp_unsigned("!=", source, home.data)):
            home.copy_from(replace(home, data=source))
        builder.ret_void()
    function.builder.call_named(name, VOID, data.data, spare.data, roots.data, size)


def _padded(builder: Builder, length: Size) -> Size:
    """The length itself if its factors are small, or else a power of two that is twice as long."""
    if isinstance(length, int):
        is_smooth = pow(math.prod(_PRIMES), length.bit_length(), max(length, 1)) == 0
        return length if is_smooth else 1 << (2 * length - 1).bit_length()
    rest = length
    for prime in _PRIMES:
        with builder.while_loop([rest]) as loop:
            (rest,) = loop.values
            loop.require((rest % prime).equals(0))
            loop.carry(rest // prime)
    bits = 64 - builder.index(builder.call_named("llvm.ctlz.i64", I64, length * 2 - 1, I1(0)))
    return builder.choose(rest.equals(1), length, builder.shl(I64(1), bits))


class _Plan:
    """The tables for one length, and `data`, which `run` transforms."""

    def __init__(self, function: Function, length: Size) -> None:
        builder = self._builder = function.builder
        self._function, self._length = function, length
        self.calculate = _Arithmetic(builder, function.target)
        size = self._size = _padded(builder, length)

        def table(is_needed: bool = True) -> BufferView:
            room = (
                (size * is_needed,) if isinstance(size, int) else (4, length)
            )  # No padding is longer.
            return function.allocate(_COMPLEX, *room).part(0, size)

        self.data, self._spare, self._roots = (table() for _ in range(3))
        self._chirp, self._filter = (table(size != length) for _ in range(2))
        with builder.loop(0, size // 2 + 1) as loop:
            root = self.calculate.root(loop.index, size)
            self._roots[(size - loop.index) % size] = self.calculate("conjugate", root)
            self._roots[loop.index] = root
        self._is_padded = builder.index(size).differs(length)
        with builder.if_then(self._is_padded):
            self._make_filter()

    def _transform(self, data: BufferView) -> None:
        _transform(self._function, data, self._spare, self._roots, self._size)

    def _make_filter(self) -> None:
        builder, length, size = self._builder, self._length, self._builder.index(self._size)
        scale = builder.fdiv(F64(1), builder.sitofp(size, F64))
        self._filter.clear()
        with builder.loop(0, length, 1, [0]) as loop:
            (square,) = loop.values
            self._chirp[loop.index] = chirp = self.calculate.root(square, 2 * length)
            weight = self.calculate.scaled(self.calculate("conjugate", chirp), scale)
            self._filter[loop.index] = self._filter[(size - loop.index) % size] = weight
            loop.carry((square + 2 * loop.index + 1) % (2 * length))
        self._transform(self._filter)

    def _modulate(self, factors: BufferView, count: Size, conjugates: bool) -> None:
        with self._builder.loop(0, count) as loop:
            value = self.data[loop.index]
            value = self.calculate("conjugate", value) if conjugates else value
            self.data[loop.index] = self.calculate("multiply", value, factors[loop.index])

    def run(self) -> None:
        builder, length = self._builder, self._length
        with builder.if_then(self._is_padded):
            self._modulate(self._chirp, length, conjugates=False)
            self.data.part(length, self._size - length).clear()
        self._transform(self.data)
        with builder.if_then(self._is_padded):
            # The inverse is the conjugate of the conjugate's transform.
            with builder.loop(0, self._size) as loop:
                product = self.calculate(
                    "multiply", self.data[loop.index], self._filter[loop.index]
                )
                self.data[loop.index] = self.calculate("conjugate", product)
            self._transform(self.data)
            self._modulate(self._chirp, length, conjugates=True)


def fourier(function: Function, op: Fourier, source: BufferView, result: BufferView) -> None:
    builder, target, is_inverse = function.builder, function.target, op.name.startswith("i")
    function.grain = _GRAIN
    (length,) = (source if op.name == "rfft" else result).shape
    with builder.if_then((function.count * length).equals(0)):
        function.leave()
    plan, divisor = _Plan(function, length), builder.sitofp(builder.index(length), F64)
    calculate = plan.calculate
    if op.scaling == 0.5:
        divisor = builder.call_named("llvm.sqrt.f64", F64, divisor)
    factor = builder.fdiv(F64(1), divisor if op.scaling else F64(1))

    def real_at_ends(z: Value, frequency: Value) -> Value:
        """A real signal has no imaginary part at the lowest frequency, nor at the highest."""
        real = types.pair(builder, calculate.parts(z)[0], F64(0))
        return maths.select(builder, (frequency * 2 % length).equals(0), real, z)

    with function.items() as index:
        signal, answer = source.item(index), result.item(index)
        with builder.loop(0, length) as loop:
            at, is_mirrored = loop.index, I1(0)
            if op.name == "irfft":
                is_mirrored = at * 2 > length
                at = builder.choose(is_mirrored, length - at, at)
            z = maths.cast(builder, target, signal[at], source.dtype, _COMPLEX)
            z = real_at_ends(z, at) if op.name == "irfft" else z
            plan.data[loop.index] = calculate.conjugate_if(
                builder.xor(is_mirrored, I1(is_inverse)), z
            )
        plan.run()
        with builder.loop(0, result.size) as loop:
            z = calculate.scaled(
                calculate.conjugate_if(I1(is_inverse), plan.data[loop.index]), factor
            )
            z = real_at_ends(z, loop.index) if op.name == "rfft" else z
            answer[loop.index] = maths.cast(builder, target, z, _COMPLEX, result.dtype)
