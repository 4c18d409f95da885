"""Stable ascending sorts of one contiguous row, in NumPy's order.

    void sort(const T *in, T *out, int64 n, void *scratch)
    void argsort(const T *in, int64 *out, int64 n, void *scratch)

`Sort(dtype, indexes=False)` names the first and `Sort(dtype, indexes=True)` the second. Call
`routine.symbol`, and import `address(target, routine)` under that name. T is bool, an integer, a
float (float16 as its bits) or a complex number. `scratch` is aligned to 8 and holds
`n * routine.scratch_per_element` bytes. None of `in`, `out` and `scratch` overlap. The routines
use one thread, so rows may be sorted in parallel, each thread with its own scratch.

Elements become unsigned keys, which are distributed by their leading bits into about as many
buckets as there are keys. Large buckets are treated likewise, and an insertion sort finishes the
small ones. Each level uses up several bits, so the time is linear in `n` at worst.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.cpu.routines import load_once
from numfuse.backends.llvm.builder import (
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Index,
    Type,
    Value,
    define,
)
from numfuse.backends.llvm.target import Target

_INSERTION_LENGTH = 16
_MOST_BUCKET_BITS = 11  # The counts, and the line being filled in each bucket, stay in cache.


@dataclass(frozen=True)
class Sort:
    """One sorting routine."""

    dtype: np.dtype[Any]
    indexes: bool

    @property
    def symbol(self) -> str:
        return f"numfuse_{'argsort' if self.indexes else 'sort'}_{self.dtype.name}"

    @property
    def key_bytes(self) -> int:
        """A complex key has a word more, for the bit that says that either part is NaN."""
        return self.dtype.itemsize + (8 if self.dtype.kind == "c" else 0)

    @property
    def carries_indexes(self) -> bool:
        return self.indexes or self.dtype.kind == "c"

    @property
    def scratch_per_element(self) -> int:
        if not self.carries_indexes:
            return self.key_bytes
        return 2 * self.key_bytes + (8 if self.indexes else 16)


def address(target: Target, routine: Sort) -> int:
    """The address of `routine.symbol`, compiled on first use."""
    emit = functools.partial(emit_sort, routine=routine)
    return load_once((target, routine), emit, target, [routine.symbol]).address(routine.symbol)


def emit_sort(module: ir.Module, routine: Sort) -> None:
    """Define `routine.symbol`. It is the same for every target."""
    if routine.dtype.kind not in "biufc" or routine.dtype.char in "gG":
        raise ValueError(f"cannot sort {routine.dtype}")
    sorter = _Sorter(module, routine)
    builder = define(module, routine.symbol, VOID, [POINTER, POINTER, I64, POINTER])
    source, out, count, scratch = builder.arguments
    if routine.carries_indexes:
        _sort_with_indexes(builder, sorter, source, out, count, scratch)
    else:
        _sort_keys(builder, sorter, source, out, count, scratch)
    builder.ret_void()


def _sort_with_indexes(
    builder: Builder, sorter: _Sorter, source: Value, out: Value, count: Index, scratch: Value
) -> None:
    routine = sorter.routine
    order = out if routine.indexes else builder.offset(scratch, count, I64)
    keys = builder.offset(scratch, count * (1 if routine.indexes else 2), I64)
    with builder.loop(0, count) as each:
        key = _key(builder, routine, _read(builder, sorter.element, source, each.index))
        sorter.put(builder, [key, each.index], [keys, order], each.index)
    spare_keys = builder.offset(keys, count * routine.key_bytes)
    builder.call(sorter.function, [count, keys, order, spare_keys, scratch])
    if not routine.indexes:
        with builder.loop(0, count) as each:
            element = _read(builder, sorter.element, source, builder.read(I64, order, each.index))
            _write(builder, element, out, each.index)


def _sort_keys(
    builder: Builder, sorter: _Sorter, source: Value, out: Value, count: Index, scratch: Value
) -> None:
    """Sort the keys alone, in `out`, and turn them back into elements."""
    routine, bits = sorter.routine, sorter.element
    sign = bits(1 << bits.width - 1)
    # A float's key forgets the sign of a zero and all of a NaN, so these are put back afterwards.
    lossy = [sign, bits(-1)] if routine.dtype.kind == "f" else []
    with builder.loop(0, count, 1, [I1(0), *[0] * len(lossy)]) as each:
        key = _key(builder, routine, _read(builder, bits, source, each.index))
        _write(builder, key, out, each.index)
        any_lossy, *starts = each.values
        for position, special in enumerate(lossy):
            any_lossy = builder.or_(any_lossy, builder.icmp_unsigned("==", key, special))
            starts[position] += builder.zext(builder.icmp_unsigned("<", key, special), I64)
        each.carry(any_lossy, *starts)
    any_lossy, *starts = each.values
    builder.call(sorter.function, [count, out, scratch])
    if routine.dtype.kind in "bu":
        return
    with builder.loop(0, count) as each:
        key = _read(builder, bits, out, each.index)
        element = builder.xor(key, sign)
        if lossy:
            negative = builder.or_(builder.neg(element), sign)
            element = builder.select(builder.icmp_unsigned("<", key, sign), negative, element)
        _write(builder, element, out, each.index)
    cursors = [builder.variable(start) for start in starts]
    with builder.if_then(any_lossy), builder.loop(0, count) as each:
        element = _read(builder, bits, source, each.index)
        key = _key(builder, routine, element)
        for special, cursor in zip(lossy, cursors, strict=True):
            with builder.if_then(builder.icmp_unsigned("==", key, special)):
                _write(builder, element, out, cursor.get())
                cursor.set(cursor.get() + 1)


def _key(builder: Builder, routine: Sort, element: Value) -> Value:
    """An unsigned integer that is ordered as the element is, and is equal for equal elements."""
    bits = element.type
    if routine.dtype.kind in "bu":
        return element
    if routine.dtype.kind == "i":
        return builder.xor(element, bits(1 << bits.width - 1))
    if routine.dtype.kind == "f":
        return _float_key(builder, element)[0]
    # NumPy orders by the real part and then the imaginary, but puts any NaN after all the rest.
    half, wide = ir.IntType(bits.width // 2), ir.IntType(8 * routine.key_bytes)
    real, real_nan = _float_key(builder, builder.trunc(element, half))
    upper = builder.lshr(element, bits(half.width))
    imaginary, imaginary_nan = _float_key(builder, builder.trunc(upper, half))
    key = builder.zext(builder.or_(real_nan, imaginary_nan), wide)
    for part in (real, imaginary):
        key = builder.or_(builder.shl(key, wide(half.width)), builder.zext(part, wide))
    return key


def _float_key(builder: Builder, element: Value) -> tuple[Value, Value]:
    """The key of a float's bits, and whether it is NaN."""
    bits = element.type
    sign = 1 << bits.width - 1
    infinity = int(np.array(np.inf, f"f{bits.width // 8}").view(f"u{bits.width // 8}"))
    magnitude = builder.and_(element, bits(sign - 1))
    negative = builder.ashr(element, bits(bits.width - 1))
    signed = builder.sub(builder.xor(magnitude, negative), negative)
    is_nan = builder.icmp_unsigned(">", magnitude, bits(infinity))
    return builder.or_(builder.xor(signed, bits(sign)), builder.sext(is_nan, bits)), is_nan


def _read(builder: Builder, type: Type, array: Value, index: Value) -> Value:
    size = type.width // 8
    return builder.load(builder.offset(array, index * size), typ=type, align=min(size, 4))


def _write(builder: Builder, value: Value, array: Value, index: Value) -> None:
    size = value.type.width // 8
    builder.store(value, builder.offset(array, index * size), align=min(size, 4))


class _Sorter:
    """Emits `function(count, *arrays, *spares)`, which sorts the arrays by the first, in place."""

    def __init__(self, module: ir.Module, routine: Sort) -> None:
        self.routine = routine
        self.element = ir.IntType(8 * routine.dtype.itemsize)
        self.key = ir.IntType(8 * routine.key_bytes)
        self.types = [self.key, I64] if routine.carries_indexes else [self.key]
        parameters = [I64, *[POINTER] * (2 * len(self.types))]
        builder = define(module, f"{routine.symbol}.keys", VOID, parameters, internal=True)
        self.function = builder.function
        count, *pointers = builder.arguments
        arrays, spares = pointers[: len(self.types)], pointers[len(self.types) :]
        is_long = count > _INSERTION_LENGTH
        with builder.if_then(is_long):
            self.distribute(builder, count, arrays, spares)
        pairs = zip(spares, arrays, strict=True)
        self.insert(builder, count, [builder.select(is_long, *pair) for pair in pairs], arrays)
        builder.ret_void()

    def get(self, builder: Builder, arrays: list[Value], index: Value) -> list[Value]:
        pairs = zip(self.types, arrays, strict=True)
        return [_read(builder, type, array, index) for type, array in pairs]

    def put(self, builder: Builder, record: list[Value], arrays: list[Value], index: Value) -> None:
        for value, array in zip(record, arrays, strict=True):
            _write(builder, value, array, index)

    def distribute(
        self, builder: Builder, count: Index, arrays: list[Value], spares: list[Value]
    ) -> None:
        """Move the records to the spares, in order but for that within small buckets."""
        with builder.loop(0, count, 1, [self.key(-1), self.key(0)]) as each:
            key = _read(builder, self.key, arrays[0], each.index)
            each.carry(
                *(
                    builder.select(builder.icmp_unsigned(order, key, bound), key, bound)
                    for order, bound in zip("<>", each.values, strict=True)
                )
            )
        lowest, highest = each.values
        with builder.if_then(builder.icmp_unsigned("==", lowest, highest)):
            builder.ret_void()
        bucket_bits = builder.minimum(_bit_length(builder, count) + 1, _MOST_BUCKET_BITS)
        spread = _bit_length(builder, builder.sub(highest, lowest))
        shift = builder.maximum(spread - bucket_bits, 0)

        def bucket_of(key: Value) -> Index:
            leading = builder.lshr(builder.sub(key, lowest), _resize(builder, shift, self.key))
            return builder.index(_resize(builder, leading, I64))

        buckets = bucket_of(highest) + 1
        # Sized at run time, so that deep recursion on short runs needs little stack.
        cursors = builder.offset(builder.alloca(I64, buckets), 0)
        builder.call_named("memset", POINTER, cursors, I32(0), buckets * 8)

        def advance(key: Value) -> Value:
            cursor = builder.offset(cursors, bucket_of(key), I64)
            position = builder.read(I64, cursor)
            builder.write(position + 1, cursor)
            return position

        with builder.loop(0, count) as each:
            advance(_read(builder, self.key, arrays[0], each.index))
        with builder.loop(0, buckets, 1, [0, 0]) as sizes:
            size = builder.read(I64, cursors, sizes.index)
            builder.write(sizes.values[0], cursors, sizes.index)
            sizes.carry(sizes.values[0] + size, builder.maximum(sizes.values[1], size))
        with builder.loop(0, count) as each:
            record = self.get(builder, arrays, each.index)
            self.put(builder, record, spares, advance(record[0]))

        unfinished = builder.and_(shift > 0, sizes.values[1] > _INSERTION_LENGTH)
        with builder.if_then(unfinished), builder.loop(0, buckets, 1, [0]) as each:
            start, stop = each.values[0], builder.read(I64, cursors, each.index)
            with builder.if_then(stop - start > _INSERTION_LENGTH):
                pairs = zip(spares + arrays, self.types * 2, strict=True)
                parts = [builder.offset(array, start * (type.width // 8)) for array, type in pairs]
                builder.call(self.function, [stop - start, *parts])
            each.carry(stop)

    def insert(
        self, builder: Builder, count: Index, sources: list[Value], arrays: list[Value]
    ) -> None:
        """An insertion sort from the sources to the arrays, which may be the same."""
        with builder.loop(0, count) as each:
            record = self.get(builder, sources, each.index)
            with builder.while_loop([each.index]) as search:
                (place,) = search.values
                search.require(place > 0)
                before = self.get(builder, arrays, place - 1)
                search.require(builder.icmp_unsigned(">", before[0], record[0]))
                self.put(builder, before, arrays, place)
                search.carry(place - 1)
            self.put(builder, record, arrays, place)


def _resize(builder: Builder, value: Value, type: Type) -> Value:
    return (builder.zext if type.width > value.type.width else builder.trunc)(value, type)


def _bit_length(builder: Builder, value: Value) -> Index:
    zeros = builder.call_named(f"llvm.ctlz.i{value.type.width}", value.type, value, I1(0))
    return builder.index(_resize(builder, builder.sub(value.type(value.type.width), zeros), I64))
