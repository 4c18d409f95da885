"""The Mersenne Twister of Matsumoto and Nishimura (1998), for `RandomState` and `random.Random`."""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import (
    F64,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Type,
    Value,
    define,
)
from numfuse.backends.codegen.sampling.probes import TWISTER_WORDS
from numfuse.backends.codegen.sampling.scalars import Code

_AHEAD = 397  # A new word mixes in the one that is this far ahead.
_LANES = 8
_PAIR = ir.VectorType(I32, 2)


def _filled(type: Type, number: int) -> Value:
    return type([number] * type.count) if isinstance(type, ir.VectorType) else type(number)


def _tempered(builder: Builder, words: Value) -> Value:
    def like(number: int) -> Value:
        return _filled(words.type, number)

    words = builder.xor(words, builder.lshr(words, like(11)))
    for distance, mask in ((7, 0x9D2C5680), (15, 0xEFC60000)):
        words = builder.xor(words, builder.and_(builder.shl(words, like(distance)), like(mask)))
    return builder.xor(words, builder.lshr(words, like(18)))


def _twist(builder: Builder, words: Value, type: Type, *places: Value | int) -> None:
    """Renew the words at the first place, from themselves, their successors and those ahead."""
    pointers = [builder.offset(words, place, I32) for place in places]
    own, following, ahead = (builder.load(one, typ=type, align=4) for one in pointers)
    top = builder.and_(own, _filled(type, 2**31))
    mixed = builder.or_(top, builder.and_(following, _filled(type, 2**31 - 1)))
    odd = builder.sub(_filled(type, 0), builder.and_(following, _filled(type, 1)))
    new = builder.xor(builder.lshr(mixed, _filled(type, 1)), ahead)
    builder.store(
        builder.xor(new, builder.and_(odd, _filled(type, 0x9908B0DF))), pointers[0], align=4
    )


def _renewal(module: ir.Module) -> Value:
    """The function that replaces all the words."""
    if (name := "twister.renew") in module.globals:
        return module.globals[name]
    builder = define(module, name, VOID, [POINTER], internal=True, attributes=["noinline"])
    (words,), turn, last = builder.arguments, TWISTER_WORDS - _AHEAD, TWISTER_WORDS - 1
    for start, stop, ahead in ((0, turn, _AHEAD), (turn, last, -turn)):
        middle = stop - (stop - start) % _LANES
        for bounds, type in (
            ((start, middle, _LANES), ir.VectorType(I32, _LANES)),
            ((middle, stop), I32),
        ):
            with builder.loop(*bounds) as loop:
                _twist(builder, words, type, loop.index, loop.index + 1, loop.index + ahead)
    _twist(builder, words, I32, last, 0, _AHEAD - 1)
    return builder.finish()


@dataclass
class Twister:
    code: Code
    words: Value  # Pointers to its words, and to the position of the next one.
    position: Value

    def _next_position(self) -> Value:
        builder = self.code.builder
        return builder.index(builder.zext(builder.read(I32, self.position), I64))

    def half(self) -> Value:
        """32 bits, in an int64."""
        builder, at = self.code.builder, self._next_position()
        with builder.if_then(is_spent := at >= TWISTER_WORDS, likely=False):
            builder.call(_renewal(builder.module), [self.words])
        at = builder.choose(is_spent, 0, at)
        builder.write(builder.trunc(at + 1, I32), self.position)
        word = _tempered(builder, builder.read(I32, self.words, at))
        return builder.index(builder.zext(word, I64))

    def fraction(self) -> Value:
        """A float64 in [0, 1), from the top 27 bits of one word and 26 of the next."""
        builder, at = self.code.builder, self._next_position()
        with self.code.outcome() as bits:
            with builder.if_then(at < TWISTER_WORDS - 1, likely=True):
                builder.write(builder.trunc(at + 2, I32), self.position)
                place = builder.offset(self.words, at, I32)
                pair = _tempered(builder, builder.load(place, typ=_PAIR, align=4))
                halves = (builder.extract_element(pair, I32(lane)) for lane in (0, 1))
                bits.give(_joined(*(builder.index(builder.zext(one, I64)) for one in halves)))
            bits.give(builder.call(self._across(), [self.words, self.position]))
        return builder.fmul(builder.sitofp(bits.value, F64), F64(2.0**-53))

    def _across(self) -> Value:
        """The function that gives a fraction's bits where the words run out."""
        module = self.code.builder.module
        if (name := "twister.across") not in module.globals:
            builder = define(
                module, name, I64, [POINTER] * 2, internal=True, attributes=["noinline"]
            )
            twister = Twister(Code(builder, self.code.imports), *builder.arguments)
            builder.ret(_joined(twister.half(), twister.half()))
        return module.globals[name]


def _joined(first: Value, second: Value) -> Value:
    return (first >> 5 << 26) | (second >> 6)
