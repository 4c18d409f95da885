"""Uniform bits from each kind of stream, and the samplers that are little more than those."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Self

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import F64, I1, I32, I64, POINTER, Type, Value
from numfuse.backends.codegen.sampling import probes
from numfuse.backends.codegen.sampling.scalars import Code, Real
from numfuse.backends.codegen.sampling.twister import Twister
from numfuse.ops.effects.draws import HAS_SPARE, SPARE

_I128 = ir.IntType(128)
_NEXT_WORD, _NEXT_HALF, _NEXT_FRACTION = 1, 2, 3  # The functions in a `bitgen_t`, after its state.
_HALF = 2**32 - 1


class Source(Code):
    """The code for one draw from the stream at an address."""

    def at(self, address: Value) -> Self:
        self.address = address
        self.pointer = self.builder.inttoptr(address, POINTER)
        return self

    def _state(self) -> Value:
        return self.builder.read(POINTER, self.pointer)

    def _leading_zeros(self, word: Value) -> Value:
        return self.builder.call_named("llvm.ctlz.i64", I64, word, I1(0))

    def random_standard_uniform(self) -> Value:
        raise NotImplementedError

    def uniform(self) -> Real:
        return self.real(self.random_standard_uniform())

    def paired(self, make: Callable[[], tuple[Real, Real]]) -> Value:
        """The first of two Gaussians. The stream keeps the second for the next draw."""
        builder = self.builder
        flag, spare = (builder.offset(self.pointer, at) for at in (HAS_SPARE, SPARE))
        with self.outcome() as result:
            with builder.if_then(builder.icmp_signed("!=", builder.read(I32, flag), I32(0))):
                kept = builder.read(F64, spare)
                builder.write(I32(0), flag)
                builder.write(F64(0), spare)
                result.give(kept)
            first, second = make()
            builder.write(I32(1), flag)
            builder.write(second.value, spare)
            result.give(first)
        return result.value


class BitGenerator(Source):
    """One of NumPy's. A subclass expects one kind, and calls any other through its pointers."""

    recogniser: Callable[[], int]

    def _called(self, function: int, type: Type) -> Value:
        pointer = self.builder.read(POINTER, self.pointer, function)
        return self.builder.call_pointer(pointer, type, self._state())

    @contextlib.contextmanager
    def _if_expected(self) -> Iterator[None]:
        builder = self.builder
        expected = builder.read(I64, self.table(type(self).recogniser))
        with builder.if_then(expected.equals(builder.read(I64, self.pointer, _NEXT_WORD)), True):
            yield

    def _own_half(self) -> Value:
        raise NotImplementedError

    def _own_fraction(self) -> Value:
        raise NotImplementedError

    def half(self) -> Value:
        with self.outcome() as result:
            with self._if_expected():
                result.give(self._own_half())
            result.give(self.builder.zext(self._called(_NEXT_HALF, I32), I64))
        return result.value

    def random_standard_uniform(self) -> Value:
        with self.outcome() as result:
            with self._if_expected():
                result.give(self._own_fraction())
            result.give(self._called(_NEXT_FRACTION, F64))
        return result.value

    def _is_narrow(self, top: Value) -> Value:
        return self.builder.icmp_unsigned("<", top - 1, I64(_HALF))

    def random_interval(self, top: Value) -> Value:
        """Masks words until one is at most `top`."""
        builder = self.builder
        with self.outcome() as result:
            with builder.if_then(self._is_narrow(top), likely=True):
                mask = builder.lshr(I64(-1), self._leading_zeros(top))
                with self.retrying():
                    number = self.half() & mask
                    result.give_if(number <= top, number)
            result.give(self.call("random_interval", I64, self.address, top))
        return result.value

    def random_bounded_uint64(self, low: Value, top: Value, *masking: Value) -> Value:
        """Lemire's method (2019): the high half of a product, unless its low half is too small."""
        builder = self.builder
        with self.outcome() as result:
            with builder.if_then(self._is_narrow(top), likely=True), self.retrying():
                product = self.half() * (top + 1)
                number, rest = low + builder.lshr(product, I64(32)), product & _HALF
                result.give_if(rest > top, number, likely=True)
                result.give_if(rest >= (_HALF - top) % (top + 1), number)
            result.give(self.call("random_bounded_uint64", I64, self.address, low, top, *masking))
        return result.value

    def buffered(self, bits: int, scratch: Value, top: Value, mask: Value, masks: Value) -> Value:
        """As those two, on pieces of a word. `scratch` has how many are left, and then the word."""
        builder, most = self.builder, 2**bits - 1
        with self.outcome() as result:
            result.give_if(top.equals(0), I64(0))
            with self.retrying() as reject_if:
                with builder.if_then(builder.read(I64, scratch).equals(0)):
                    builder.write(32 // bits, scratch)
                    builder.write(self.half(), scratch, 1)
                left, word = (builder.read(I64, scratch, at) for at in (0, 1))
                builder.write(left - 1, scratch)
                builder.write(word >> bits, scratch, 1)
                with builder.if_then(masks.differs(0)):
                    reject_if((word & mask) > top)
                    result.give(word & mask)
                product = (word & most) * (top + 1)
                result.give_if((product & most) > top, product >> bits, likely=True)
                result.give_if((product & most) >= (most - top) % (top + 1), product >> bits)
        return result.value


class Permuted(BitGenerator):
    """Expects O'Neill's PCG64, which is what `default_rng` makes."""

    recogniser = staticmethod(probes.pcg_step)

    def _peek(self) -> tuple[Value, Callable[[], None]]:
        """The next word, and what takes it."""
        builder = self.builder
        pair = builder.read(POINTER, self._state())
        state, increment = (builder.read(_I128, pair, at, align=8) for at in (0, 1))
        state = builder.add(builder.mul(state, _I128(probes.PCG_MULTIPLIER)), increment)
        high = builder.trunc(builder.lshr(state, _I128(64)), I64)
        folded = builder.xor(high, builder.trunc(state, I64))
        word = builder.call_named("llvm.fshr.i64", I64, folded, folded, builder.lshr(high, I64(58)))
        return word, lambda: builder.write(state, pair, align=8)

    def _own_fraction(self) -> Value:
        word, take = self._peek()
        take()
        return (self.real(self.builder.lshr(word, I64(11))) * 2.0**-53).value

    def _own_half(self) -> Value:
        builder, state = self.builder, self._state()
        with self.outcome() as result:
            with builder.if_then(builder.icmp_signed("!=", builder.read(I32, state, 2), I32(0))):
                builder.write(I32(0), state, 2)
                result.give(builder.zext(builder.read(I32, state, 3), I64))
            word, take = self._peek()
            take()
            builder.write(I32(1), state, 2)
            builder.write(builder.trunc(word >> 32, I32), state, 3)
            result.give(word & _HALF)
        return result.value

    def _ziggurat(
        self, symbol: str, layers: Callable[[], int], split: Callable[[Value], tuple[Value, ...]]
    ) -> Value:
        """`split` gives a word's layer, its steps along that, and a sign bit."""
        builder = self.builder
        with self.outcome() as result:
            with self._if_expected():
                word, take = self._peek()
                layer, steps, sign = split(word)
                row = builder.offset(self.table(layers), layer * 2, I64)
                with builder.if_then(steps < builder.read(I64, row), likely=True):
                    take()
                    size = builder.bitcast(
                        (self.real(steps) * builder.read(F64, row, 1)).value, I64
                    )
                    result.give(builder.bitcast(builder.or_(size, sign), F64))
            result.give(self.call(symbol, F64, self.address))
        return result.value

    def random_standard_normal(self) -> Value:
        def split(word: Value) -> tuple[Value, ...]:
            return word & 0xFF, (word >> 9) & (2**52 - 1), word >> 8 << 63

        return self._ziggurat("random_standard_normal", probes.normal_layers, split)

    def random_standard_exponential(self) -> Value:
        def split(word: Value) -> tuple[Value, ...]:
            return (word >> 3) & 0xFF, (word >> 11) & (2**53 - 1), I64(0)

        return self._ziggurat("random_standard_exponential", probes.exponential_layers, split)


class Twisted(BitGenerator):
    """Expects an MT19937, which is what a `RandomState` makes."""

    recogniser = staticmethod(probes.twister_step)

    def _twister(self) -> Twister:
        words = self._state()
        return Twister(self, words, self.builder.offset(words, probes.TWISTER_WORDS, I32))

    def _own_half(self) -> Value:
        return self._twister().half()

    def _own_fraction(self) -> Value:
        return self._twister().fraction()


class PythonRandom(Source):
    """A `random.Random`. Its state is the position, and then the words."""

    def _twister(self) -> Twister:
        position = self._state()
        return Twister(self, self.builder.offset(position, 1, I32), position)

    def random_standard_uniform(self) -> Value:
        return self._twister().fraction()

    method_random = random_standard_uniform

    def method_getrandbits(self, count: Value) -> Value:
        """Fewer than 64. The low word comes first, and the last is cut to its top bits."""
        with self.outcome() as result:
            result.give_if(count.equals(0), I64(0), likely=False)
            low = self._twister().half()
            with self.builder.if_then(count <= 32, likely=True):
                result.give(low >> (32 - count))
            result.give(low | (self._twister().half() >> (64 - count) << 32))
        return result.value

    def method__randbelow(self, limit: Value) -> Value:
        count = 64 - self._leading_zeros(limit)
        with self.outcome() as result, self.retrying():
            number = self.method_getrandbits(count)
            result.give_if(number < limit, number)
        return result.value

    def method_gauss(self) -> Value:
        """Box and Muller's method."""

        def make() -> tuple[Real, Real]:
            angle = self.uniform() * math.tau
            radius = (-2.0 * (1.0 - self.uniform()).log()).sqrt()
            return angle.map("cos") * radius, angle.map("sin") * radius

        return self.paired(make)
