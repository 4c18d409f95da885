"""Assembles a guard program, an instruction at a time."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from numfuse.dispatch.native import machine, opcodes

Register: TypeAlias = int
Finished: TypeAlias = tuple[bytes, list[object]]  # The words, and all that they point to.


class GuardProgram:
    def __init__(self) -> None:
        self._instructions: list[int] = []
        self._objects: list[object] = []
        self._registers = 0
        self._words = -opcodes.COMMITTED

    def add(self, opcode: opcodes.Emitter, *operands: int) -> None:
        self._instructions += [machine.address(opcode), len(operands) + 2, *operands]

    @contextlib.contextmanager
    def skippable(self, opcode: opcodes.Emitter, *operands: int) -> Iterator[None]:
        """Add an instruction that may skip those added here. Their length is its last operand."""
        self.add(opcode, *operands, 0)
        start = len(self._instructions)
        yield
        self._instructions[start - 1] = len(self._instructions) - start

    def table(self, words: Iterable[int]) -> int:
        """The address of these words."""
        held = array.array("q", words)
        self.keep(held)
        return held.buffer_info()[0]

    def answer(self, opcode: opcodes.Emitter, *operands: int) -> int:
        """The address of an instruction that serves a callback: see `opcodes.run`."""
        return self.table([machine.address(opcode), *operands])

    def keep(self, item: object) -> int:
        """The address of an object, which will live as long as the program."""
        self._objects.append(item)
        return id(item)

    def words(self, count: int) -> int:
        self._words += count
        return -self._words

    def registers(self, count: int) -> range:
        self._registers += count
        return range(self._registers - count, self._registers)

    def unpack(self, opcode: opcodes.Emitter, count: int, *operands: int) -> range:
        """Add an instruction whose last operand is the first of the registers that it fills."""
        out = self.registers(count)
        self.add(opcode, *operands, out.start)
        return out

    def make(self, opcode: opcodes.Emitter, *operands: int) -> Register:
        """Add an instruction whose first operand is the register that it fills."""
        (out,) = self.registers(1)
        self.add(opcode, out, *operands)
        return out

    def constant(self, item: object) -> Register:
        return self.unpack(opcodes.constant, 1, self.keep(item))[0]

    def attribute(self, item: Register, name: str) -> Register:
        """As `object.__getattribute__`. The program gives up if there is none."""
        return self.unpack(opcodes.attribute, 1, item, self.keep(name), id(AttributeError))[0]

    def call(self, function: Callable[..., Any], *arguments: Register) -> Register:
        count = len(arguments)
        return self.make(opcodes.call, self.keep(function), self.words(count), count, *arguments)

    def tuple_of(self, items: Sequence[Register]) -> Register:
        return self.make(opcodes.make_tuple, len(items), *items)

    def dict_of(self, keys: Iterable[object], values: Sequence[Register]) -> Register:
        pairs = zip(map(self.keep, keys), values, strict=True)
        return self.make(opcodes.make_dict, len(values), *(word for pair in pairs for word in pair))

    def finished(self, result: Register) -> Finished:
        header = [self._registers, self._words, result, machine.HEADER + len(self._instructions)]
        return array.array("q", header + self._instructions).tobytes(), self._objects
