"""Keeps what many exits hand over in one table, so that code does not grow as exits times state.

Updating 200 arrays with a check between each gives 200 frame states of 200 addresses. An exit that
wrote its own would need 200 stores. Instead each address has a *cell*, which is stored when the
address is set, and the exit's site tells the host which cells to read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from numfuse.backends.codegen.llvm.builder import I64, Value
from numfuse.backends.codegen.llvm.evaluator import Environment, Evaluator
from numfuse.backends.codegen.llvm.vectors import ONE_LANE, Access
from numfuse.backends.codegen.storage import Storage
from numfuse.ir import graph
from numfuse.loops.ir.expressions import Expression, Literal, Scalar, Slot
from numfuse.loops.ir.program import Unwind

# A cell costs a store in a call that goes on, so only large states that repeat often get any.
_LARGE_STATE, _MANY_EXITS = 8, 16


def store_operand(frame: Environment, operand: Expression | Slot, word: Value) -> None:
    """Write a scalar itself, or an array's address."""
    if isinstance(operand, Slot):
        frame.builder.store(frame.pointer(operand), word)
    else:
        value = Evaluator(frame).value(operand)
        Access(frame.builder, operand.dtype, ONE_LANE).store(value, word, 1)


def _key(operand: Expression | Slot) -> Hashable:
    if isinstance(operand, Literal):
        return operand.dtype, operand.dtype.type(operand.value).tobytes()
    return operand.value if isinstance(operand, Scalar) else operand


class FrameTable:
    """`words` has `head` words for what an exit writes itself, and then two for each cell."""

    def __init__(self, frame: Environment, exits: Sequence[Unwind], head: int) -> None:
        large = [exit.operands for exit in exits if len(exit.operands) >= _LARGE_STATE]
        operands = {_key(operand): operand for state in large for operand in state}
        uses = Counter(key for state in large for key in set(map(_key, state)))
        common = [key for key in operands if uses[key] >= _MANY_EXITS]
        self._cells = {key: (head + 2 * at, operands[key]) for at, key in enumerate(common)}
        self._filled: dict[Hashable, int] = {}
        self._frame = frame
        self.words = frame.builder.stack(I64, head + 2 * len(common), align=16)

    def start(self, storage: Storage) -> None:
        """Store the constants and the addresses. From here on, an address's cell follows it."""
        for key, (_, operand) in self._cells.items():
            if isinstance(operand, Slot):
                storage.mirror(operand, self._fill(key))
            elif isinstance(operand, Literal):
                self._fill(key)

    def define(self, value: graph.Value) -> None:
        """Called wherever a scalar gets its value."""
        if value in self._cells:
            self._fill(value)

    def place(self, operand: Expression | Slot) -> int | None:
        """The word that holds this operand already, if one does."""
        return self._filled.get(_key(operand)) if self._filled else None

    def _fill(self, key: Hashable) -> Value:
        self._filled[key], operand = self._cells[key]
        word = self._frame.builder.offset(self.words, self._filled[key], I64)
        store_operand(self._frame, operand, word)
        return word
