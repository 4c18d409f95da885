"""What the host does, besides the loop program's `Reserve`, `Allocate`, `Swap` and `Callback`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from numfuse.backends.cuda.thread import THREADS, Thread
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.loops.ir.expressions import Expression, Slot
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.printer import Printer
from numfuse.loops.ir.program import Allocate, Callback, Reserve, Step, Swap, written_slots


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel. It loops over its work, so any number of blocks does all of it."""

    name: str
    blocks: Dim
    emit: Callable[[Thread], None]
    key: Hashable  # Equal for kernels that do the same to their slots and symbols, in this order.
    slots: tuple[Slot, ...]
    symbols: tuple[Symbol, ...]
    read_only: frozenset[Slot]  # Those that share no memory with what it writes.
    threads: int = THREADS
    results: tuple[Value, ...] = ()  # The scalars that it leaves on the device.
    has_checks: bool = False


def launch(
    name: str,
    blocks: Dim,
    emit: Callable[[Thread], None],
    steps: Sequence[Step] = (),
    *,
    reads: Sequence[Slot] = (),
    writes: Sequence[Slot] = (),
    sizes: Shape = (),
    details: Hashable = (),
    own: Collection[Slot | Symbol] = (),
) -> Launch:
    """A kernel whose code depends on these alone. It provides its `own` slots and symbols."""
    printer = Printer()
    text = [line for step in steps for line in printer.step(step)]
    text += [*map(printer.slot, (*reads, *writes)), printer.shape(sizes)]
    named = [*printer.slots, *printer.symbols]
    kinds = tuple((getattr(item, "dtype", None), item in own) for item in named)
    slots = tuple(slot for slot in printer.slots if slot not in own)
    symbols = tuple(symbol for symbol in printer.symbols if symbol not in own)
    read_only = frozenset(slots).difference(writes, *map(written_slots, steps))
    key = (name, tuple(text), kinds, details)
    return Launch(name, blocks, emit, key, slots, symbols, read_only)


@dataclass(frozen=True)
class Operand:
    """Matrices in a slot, as `driver.Matrices` describes them."""

    slot: Slot
    offset: Dim
    spacing: Dim
    batch_stride: Dim
    is_transposed: bool


@dataclass(frozen=True)
class Multiply:
    """A call of cuBLAS."""

    sizes: Shape  # The batch, the rows, the columns and the depth.
    operands: tuple[Operand, ...]  # Left, right and result.

    @functools.cached_property
    def is_static(self) -> bool:
        """Whether nothing that the program computes decides which memory it touches."""
        layouts = [(item.offset, item.spacing, item.batch_stride) for item in self.operands]
        return not any(True for shape in (self.sizes, *layouts) for _ in values_in(shape))


@dataclass(frozen=True)
class Bind:
    """Evaluates the expressions on the host, and then gives their values to the names."""

    names: tuple[Symbol | Slot, ...]
    expressions: tuple[Expression, ...]


@dataclass(frozen=True)
class Release:
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Choose:
    condition: Expression
    sides: tuple[list[HostStep], list[HostStep]]


@dataclass(frozen=True)
class Iterate:
    """Runs its body up to `count` times, for as long as the condition holds before each."""

    index: Symbol
    count: Dim
    body: list[HostStep]
    condition: Expression = ALWAYS


HostStep: TypeAlias = (
    Launch | Multiply | Bind | Release | Choose | Iterate | Reserve | Allocate | Swap | Callback
)


def all_steps(steps: Iterable[HostStep]) -> Iterator[HostStep]:
    for step in steps:
        yield step
        if isinstance(step, Choose):
            yield from all_steps([*step.sides[0], *step.sides[1]])
        elif isinstance(step, Iterate):
            yield from all_steps(step.body)


def with_temporaries(sizes: dict[Slot, Dim], steps: Iterable[HostStep]) -> list[HostStep]:
    """The steps, with room for so many elements in each slot while they run."""
    room = [Reserve(slot, (size,)) for slot, size in sizes.items()]
    return [*room, *steps, Release(tuple(sizes))] if sizes else list(steps)
