"""Builds branches and loops over a set of variables, of which each path holds only some.

A *register* is such a variable, and a `Held` says what each holds now. One that is absent is dead,
so where paths meet it is given filler. Each size of an array that may vary crosses as an int.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, bind_results, building, emit
from numfuse.ir.types import INDEX_SCALAR, ArrayType, DType
from numfuse.ops import build
from numfuse.ops.control import FOREVER, If, Loop, index_parameter
from numfuse.ops.sources import Undefined


@dataclass(eq=False)
class Register:
    dtype: DType
    shape: tuple[Dim | None, ...] = ()  # None for a size that varies.
    is_size: bool = False  # Whether it is an int that is never negative.

    def filler(self) -> Value:
        if not self.shape:
            return build.constant(0, self.dtype)
        return Undefined(ArrayType(tuple(0 if n is None else n for n in self.shape), self.dtype))()


Held: TypeAlias = dict[Register, Value]


def _types(registers: Iterable[Register]) -> list[ArrayType]:
    types: list[ArrayType] = []
    for register in registers:
        shape = []
        for size in register.shape:
            shape.append(dims.result(len(types)) if size is None else size)
            types += [INDEX_SCALAR] * (size is None)
        types.append(ArrayType(tuple(shape), register.dtype))
    return types


def _operands(registers: Iterable[Register], held: Held) -> list[Value]:
    operands = []
    for register in registers:
        value = held.get(register) or register.filler()
        sizes = zip(value.shape, register.shape, strict=True)
        operands += [*(build.dim_value(size) for size, fixed in sizes if fixed is None), value]
    return operands


def _held(registers: Iterable[Register], phis: Sequence[Value]) -> Held:
    held, pending = {}, iter(phis)
    for register in registers:
        for _ in range(register.shape.count(None)):
            next(pending).low = 0
        held[register] = next(pending)
        if register.is_size:
            held[register].low = 0
    return held


def _parameters(body: Region, registers: Sequence[Register]) -> Held:
    made: list[Value] = []
    for declared in _types(registers):
        made.append(body.parameter(bind_results(declared, made)))
    return _held(registers, made)


def branch(condition: Value, if_true: Callable[[], Held], if_false: Callable[[], Held]) -> Held:
    if (truth := build.known(condition)) is not None:
        return if_true() if truth else if_false()
    regions, sides = (Region(), Region()), []
    for region, side in zip(regions, (if_true, if_false), strict=True):
        with building(region):
            sides.append(side())
    first, second = sides
    same = {register: value for register, value in first.items() if second.get(register) is value}
    merged = [register for register in first | second if register not in same]
    for region, held in zip(regions, sides, strict=True):
        with building(region):
            region.results = _operands(merged, held)
    return same | _held(merged, emit(If(tuple(_types(merged))), [condition], regions).results)


def repeat(
    held: Held,
    read: Sequence[Register],
    test: Callable[[Held], Value],
    step: Callable[[Held], Held],
) -> Held:
    """`while test(held): held = step(held)`, where a step needs only the registers in `read`."""
    with building(Region()) as body:
        index_parameter(body, FOREVER)
        after = step(_parameters(body, read))
        others = [register for register in after if register not in read]
        _parameters(body, others)
        carried = [*read, *others]
        body.results = [test(after), *_operands(carried, after)]
    operands = [build.dim_value(FOREVER), test(held), *_operands(carried, held)]
    return held | _held(carried, emit(Loop(), operands, [body]).results)
