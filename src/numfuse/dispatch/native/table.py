"""Assembles a table of steps."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from numfuse.dispatch.native import machine, steps

Register: TypeAlias = int
Finished: TypeAlias = tuple[bytes, list[object]]  # The words, and all that they point to.


class Table:
    def __init__(self) -> None:
        self._steps: list[int] = []
        self._objects: list[object] = []
        self._registers = 0
        self._words = -steps.COMMITTED

    def add(self, step: steps.Emitter, *operands: int) -> None:
        self._steps += [machine.address(step), len(operands) + 2, *operands]

    def keep(self, item: object) -> int:
        """The address of an object, which will live as long as the table."""
        self._objects.append(item)
        return id(item)

    def words(self, count: int) -> int:
        self._words += count
        return -self._words

    def registers(self, count: int) -> range:
        self._registers += count
        return range(self._registers - count, self._registers)

    def unpack(self, step: steps.Emitter, count: int, *operands: int) -> range:
        """Add a step whose last operand is the first of the registers that it fills."""
        out = self.registers(count)
        self.add(step, *operands, out.start)
        return out

    def make(self, step: steps.Emitter, *operands: int) -> Register:
        """Add a step whose first operand is the register that it fills."""
        (out,) = self.registers(1)
        self.add(step, out, *operands)
        return out

    def constant(self, item: object) -> Register:
        return self.unpack(steps.constant, 1, self.keep(item))[0]

    def attribute(self, item: Register, name: str) -> Register:
        """As `object.__getattribute__`. The table gives up if there is none."""
        return self.unpack(steps.attribute, 1, item, self.keep(name), id(AttributeError))[0]

    def call(self, function: Callable[..., Any], *arguments: Register) -> Register:
        count = len(arguments)
        return self.make(steps.call, self.keep(function), self.words(count), count, *arguments)

    def tuple_of(self, items: Sequence[Register]) -> Register:
        return self.make(steps.make_tuple, len(items), *items)

    def dict_of(self, keys: Iterable[object], values: Sequence[Register]) -> Register:
        pairs = zip(map(self.keep, keys), values, strict=True)
        return self.make(steps.make_dict, len(values), *(word for pair in pairs for word in pair))

    def finished(self, result: Register) -> Finished:
        header = [self._registers, self._words, result, machine.HEADER + len(self._steps)]
        return array.array("q", header + self._steps).tobytes(), self._objects
