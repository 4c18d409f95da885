"""Reads masks many elements at a time, as the bits of an integer."""

from __future__ import annotations

from llvmlite import ir

from numfuse.backends.codegen.llvm.builder import I8, I64, POINTER, Builder, Index, Value
from numfuse.backends.codegen.llvm.vectors import Access, Lanes, integers, shuffle
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.ops.indexing import Nonzero
from numfuse.ops.reductions import PackBits

_WORD = 64


def _bits(mask: BufferView, start: Index, is_big: bool = False) -> Index:
    """A word of elements, from the lowest bit up. `is_big` reverses the bits of each byte."""
    builder = mask.builder
    truths = Access(builder, mask.dtype, Lanes(_WORD, _WORD)).load(mask.pointer(start), 1)
    if is_big:
        truths = shuffle(builder, truths, (lane ^ 7 for lane in range(_WORD)))
    return builder.index(builder.bitcast(truths, I64))


def _last_bits(mask: BufferView, start: Index, is_big: bool = False) -> Index:
    """As `_bits`, for the elements from `start` on, which are fewer than a word."""
    builder = mask.builder
    with builder.loop(start, mask.size, carried=[0]) as loop:
        place = builder.xor(loop.index - start, I64(7 * is_big))
        loop.carry(loop.values[0] | builder.shl(builder.zext(mask[loop.index], I64), place))
    return builder.index(loop.values[0])


def pack_bits(function: Function, op: PackBits, masks: BufferView, results: BufferView) -> None:
    builder = function.builder
    whole = builder.index(masks.size) & -_WORD
    with function.items() as index:
        mask, result = masks.item(index), results.item(index)
        with builder.loop(0, whole, _WORD) as loop:
            word = _bits(mask, loop.index, op.is_big)
            builder.write(word, result.pointer(loop.index >> 3), align=1)
        with builder.loop(whole >> 3, result.size, 1, [_last_bits(mask, whole, op.is_big)]) as loop:
            result[loop.index] = builder.trunc(loop.values[0], I8)
            loop.carry(loop.values[0] >> 8)


def _places_of_bits(builder: Builder) -> Value:
    """A table with eight bytes for each byte, which start with the places of its set bits."""
    name = "places_of_bits"
    if name not in builder.module.globals:
        rows = (bytes(at for at in range(8) if byte >> at & 1) for byte in range(256))
        data = bytearray(b"".join(row.ljust(8, b"\0") for row in rows))
        table = ir.GlobalVariable(builder.module, ir.ArrayType(I8, len(data)), name)
        table.initializer = table.value_type(data)
        table.linkage, table.global_constant, table.type = "internal", True, POINTER
    return builder.module.globals[name]


def nonzero(function: Function, op: Nonzero, mask: BufferView, result: BufferView) -> None:
    builder, found = function.builder, function.builder.variable(0)
    whole, table = builder.index(mask.size) & -_WORD, _places_of_bits(builder)

    def ones(bits: Value) -> Index:
        return builder.index(builder.ctpop(bits))

    def one_by_one(bits: Index, start: Index) -> None:
        with builder.while_loop([bits]) as loop:
            (rest,), used = loop.values, found.get()
            loop.require(builder.and_(rest.differs(0), used < result.size))
            result[used] = start + builder.cttz(rest, ir.IntType(1)(1))
            found.set(used + 1)
            loop.carry(rest & (rest - 1))

    def by_eights(bits: Index, start: Index) -> None:
        """Each store has eight positions, and the next one overwrites those that were not set."""
        for shift in range(0, _WORD, 8):
            byte = (bits >> shift) & 255
            places = builder.read(ir.VectorType(I8, 8), table, byte, align=1)
            first = builder.add(builder.splat(start, 8), integers([shift] * 8))
            positions = builder.add(first, builder.zext(places, first.type))
            builder.write(positions, result.pointer(found.get()), align=8)
            found.set(found.get() + ones(byte))

    with builder.loop(0, whole, _WORD) as words:
        bits = _bits(mask, words.index)
        is_dense = builder.and_(ones(bits) > 4, found.get() + _WORD <= result.size)
        with builder.if_else(is_dense) as (dense, sparse):
            with dense:
                by_eights(bits, words.index)
            with sparse:
                one_by_one(bits, words.index)
    one_by_one(_last_bits(mask, whole), whole)
