"""Gathers from a small table by permuting registers, which is several times quicker than by loads.

One AVX-512 instruction picks each lane from two registers, so from 16 float64. A table of 64 takes
four of those, and three blends on the index's higher bits.
"""

from __future__ import annotations

from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import Builder, Value
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.llvm.vectors import Access, Lanes, integers, shuffle
from numfuse.ir import dims
from numfuse.ir.types import DType
from numfuse.loops.ir.expressions import Place

_REGISTER = 64  # Bytes.
_MOST_REGISTERS = 14


def table_size(place: Place) -> int:
    """The length of the array that is gathered from, if it fits in registers. Otherwise 0."""
    slot = place.slot
    # A kernel's scratch has memory for fewer elements than its slot says.
    is_whole = not slot.layout and slot.size == dims.product(place.shape)
    is_small = slot.nbytes <= _MOST_REGISTERS * _REGISTER
    is_word = slot.dtype.kind in "iuf" and slot.dtype.itemsize in (4, 8)
    return (slot.size or 0) if place.indirections and is_whole and is_small and is_word else 0


def can_look_up(target: Target, width: int) -> bool:
    return target.has("avx512f") and target.vector_bytes == _REGISTER and width >= 8


def look_up(builder: Builder, table: Value, dtype: DType, size: int, indexes: Value) -> Value:
    """An index that is out of range gives any element."""
    lanes, width = _REGISTER // dtype.itemsize, indexes.type.count
    word = ir.IntType(8 * dtype.itemsize)
    bits = ir.VectorType(word, lanes)
    registers = []
    for start in range(0, size, lanes):
        access = Access(builder, dtype, Lanes(lanes, min(lanes, size - start)))
        loaded = access.load(builder.offset(table, start * dtype.itemsize), 1)
        registers.append(builder.bitcast(loaded, bits))
    registers += registers[-1:] * (len(registers) % 2)
    permute = f"llvm.x86.avx512.vpermi2var.{'q' if dtype.itemsize == 8 else 'd'}.512"
    indexes = builder.trunc(indexes, ir.VectorType(word, width))

    def one_register(start: int) -> Value:
        own = shuffle(builder, indexes, (min(start + lane, width - 1) for lane in range(lanes)))
        pairs = zip(registers[::2], registers[1::2], strict=True)
        found, bit = (
            [builder.call_named(permute, bits, low, own, high) for low, high in pairs],
            2 * lanes,
        )
        while len(found) > 1:
            is_set = builder.icmp_unsigned(
                "!=", builder.and_(own, integers([bit] * lanes, word)), bits(None)
            )
            blends = [
                builder.select(is_set, *pair) for pair in zip(found[1::2], found[::2], strict=False)
            ]
            found, bit = blends + found[2 * len(blends) :], 2 * bit
        return found[0]

    parts = [one_register(start) for start in range(0, width, lanes)]
    while len(parts) > 1:
        both = integers(range(2 * parts[0].type.count), ir.IntType(32))
        parts = [
            builder.shuffle_vector(*pair, both)
            for pair in zip(parts[::2], parts[1::2], strict=True)
        ]
    return builder.bitcast(
        shuffle(builder, parts[0], range(width)), types.register_type(dtype, width)
    )
