"""One call: the host's walk through a plan. It waits for the device only to read from it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numfuse.backends.cuda.array import CudaArray
from numfuse.backends.cuda.driver import Driver, Matrices
from numfuse.backends.cuda.module import Entry
from numfuse.backends.cuda.planning import HostProgram
from numfuse.backends.cuda.schedules.scalars import DETAILS
from numfuse.backends.cuda.steps import Bind, Choose, HostStep, Iterate, Launch, Multiply, Release
from numfuse.backends.cuda.thread import WIDEST
from numfuse.backends.cuda.values import Orders, Values
from numfuse.ir.changes import with_snapshots, write_back
from numfuse.ir.dims import Shape, Symbol
from numfuse.ir.graph import Graph, Value
from numfuse.ir.location import blame
from numfuse.ir.types import INDEX, OBJECT, Array, DType, box
from numfuse.loops.ir.expressions import Expression, Slot
from numfuse.loops.ir.program import Allocate, Callback, Reserve, Swap
from numfuse.ops.effects import Check

MOST_BLOCKS = 1 << 20
_UNSEEN_ITERATIONS = 1024  # A loop that only a failed check would end must notice that.


@dataclass(frozen=True)
class Loaded:
    driver: Driver
    graph: Graph
    plan: HostProgram
    entries: dict[Launch, Entry]
    functions: dict[str, Any]
    constants: dict[Slot, CudaArray]
    offsets: dict[Slot, int]  # In the workspace.
    keys: dict[Slot, Hashable]  # Slots of run-time size with equal keys take turns in one span.
    cell_bytes: int
    workspace_bytes: int
    fast_math: bool
    partly_written: frozenset[int]
    orders: Orders = field(default_factory=dict)


class _Span(NamedTuple):
    address: int
    size: int = 0  # In bytes, for a slot of run-time size.
    owner: object = None


class _CheckFailed(Exception):
    """Carries a check's error to the end of the call. A `map` would swallow a StopIteration."""


def _span_of(array: CudaArray) -> _Span:
    return _Span(array.memory.address, array.memory.size, array.memory)


class Execution:
    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.driver, self.plan = loaded, loaded.driver, loaded.plan
        self.values = Values(self._read_back, loaded.orders)
        self.objects = list(self.plan.program.objects)
        self.spans: dict[Hashable, _Span] = {}
        self.homes: dict[int, CudaArray] = {}  # By position among the arguments, then results.
        self.cells: Array | None = None  # A copy of the device's, unless a kernel has changed them.
        self.is_unsettled = False  # Whether a check may have failed unseen.
        self.workspace = 0

    def call(self, arguments: Sequence[Any]) -> list[Any]:
        try:
            given = with_snapshots(arguments, self.loaded.partly_written)
            self._prepare(given)
            self._run(self.plan.steps)
            self._deliver()
            self._settle()
            return self._results(arguments, given)
        except _CheckFailed as failure:
            (error,) = failure.args
        finally:  # A traceback keeps this object, but need not keep the device's memory.
            self.spans, self.homes, self.objects = {}, {}, []
        raise error

    def _key(self, slot: Slot) -> Hashable:
        return self.loaded.keys.get(slot, slot)

    def _address(self, slot: Slot) -> int:
        span = self.spans.get(self._key(slot))
        return self.workspace + self.loaded.offsets[slot] if span is None else span.address

    def _shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.values.dim, shape))

    def _prepare(self, arguments: Sequence[Any]) -> None:
        loaded, driver = self.loaded, self.driver
        graph, memory = loaded.graph, self.plan.program.memory
        if loaded.workspace_bytes:
            workspace = driver.allocate(loaded.workspace_bytes)
            self.workspace, self.spans[self] = workspace.address, _Span(0, 0, workspace)
        if self.plan.checks.steps:
            driver.clear(self.workspace, INDEX.itemsize)
        for at, value in enumerate(graph.results, len(arguments)):
            is_static = value.ndim and all(isinstance(size, int) for size in value.shape)
            if is_static and at - len(arguments) not in graph.writes:
                self.homes[at] = CudaArray.empty(driver, self._shape(value.shape), value.dtype)
        for slot in memory.slots:
            if slot in self.plan.on_host:
                if slot.home is not None and slot.home < len(arguments):
                    self.values[slot] = self._scalar(arguments[slot.home])
            elif slot.home is not None:
                self.spans[self._key(slot)] = _span_of(self._home(slot.home, arguments))
        self.spans.update((slot, _span_of(array)) for slot, array in loaded.constants.items())
        for slot, (host, offset) in memory.overlays.items():
            self.spans[slot] = _Span(self._address(host) + offset)
        for at in graph.writes.values():
            if graph.parameters[at].ndim:
                self._home(at, arguments)

    def _home(self, position: int, arguments: Sequence[Any]) -> CudaArray:
        if position not in self.homes:
            array = arguments[position]
            if not isinstance(array, CudaArray):
                array = CudaArray.copy_of(self.driver, array)
            elif array.memory.address % WIDEST:  # A slice of another library's array.
                original, array = array, CudaArray.empty(self.driver, array.shape, array.dtype)
                self.driver.copy(array.memory.address, original.memory.address, array.nbytes)
            self.homes[position] = array
        return self.homes[position]

    def _scalar(self, array: Array) -> Any:
        """A Python object becomes its position in a table."""
        if array.dtype != OBJECT:
            return array[()]
        self.objects.append(array[()])
        return len(self.objects) - 1

    def _array(self, scalar: Any, dtype: DType) -> Array:
        return box(self.objects[scalar]) if dtype == OBJECT else np.array(scalar, dtype)

    def _run(self, steps: Sequence[HostStep]) -> None:
        values = self.values
        for step in steps:
            match step:
                case Launch():
                    self._launch(step)
                case Bind(names, expressions):
                    values.update(zip(names, list(map(values.evaluate, expressions)), strict=True))
                case Multiply():
                    self._multiply(step)
                case Reserve():
                    self._reserve(step)
                case Release(slots):
                    for slot in slots:
                        del self.spans[slot]
                case Swap(first, second):
                    one, other = (
                        self.spans.get(self._key(slot))
                        or _Span(0 if slot.size is None else self._address(slot))
                        for slot in (first, second)
                    )
                    self.spans[self._key(first)], self.spans[self._key(second)] = other, one
                case Allocate(slot, shape, result):
                    self._settle()
                    array = CudaArray.empty(self.driver, self._shape(shape), slot.dtype)
                    self.homes[len(self.loaded.graph.parameters) + result] = array
                    self.spans[self._key(slot)] = _span_of(array)
                case Callback():
                    self._call_back(step)
                case Choose(condition, sides):
                    self._run(sides[0] if values.evaluate(condition) else sides[1])
                case Iterate():
                    for index in range(values.dim(step.count)):
                        if not values.evaluate(step.condition):
                            break
                        values[step.index] = index
                        self._run(step.body)
                        if (index + 1) % _UNSEEN_ITERATIONS == 0:
                            self._settle()

    def _launch(self, step: Launch) -> None:
        entry, blocks = self.loaded.entries[step], min(self.values.dim(step.blocks), MOST_BLOCKS)
        if blocks <= 0:
            return
        words = [*map(self._address, entry.slots)]
        for symbol in entry.symbols:
            words += self.values.words(symbol)
        self.driver.launch(self.loaded.functions[entry.name], blocks, step.threads, tuple(words))
        for value in step.results:
            self.values.pop(value, None)
        if step.results or step.has_checks:
            self.cells = None
            self.is_unsettled |= step.has_checks

    def _multiply(self, step: Multiply) -> None:
        dim, dtype = self.values.dim, step.operands[0].slot.dtype
        if not step.is_static:
            self._settle()  # Unlike a kernel, cuBLAS would go on after a check that it relies on.
        if min(sizes := self._shape(step.sizes)) > 0:
            operands = [
                Matrices(
                    self._address(item.slot) + dim(item.offset) * dtype.itemsize,
                    *(dim(item.spacing), dim(item.batch_stride), item.is_transposed),
                )
                for item in step.operands
            ]
            self.driver.multiply(dtype, sizes, operands, self.loaded.fast_math)

    def _reserve(self, step: Reserve) -> None:
        key, itemsize = self._key(step.slot), step.slot.dtype.itemsize
        old, needed = self.spans.get(key), math.prod(self._shape(step.shape)) * itemsize
        if old and old.address and 0 <= needed <= old.size:
            return
        kept = min(self.values.dim(step.kept) * itemsize, old.size) if old else 0
        try:
            # Doubling keeps the cost of appending constant on average.
            memory = self.driver.allocate(max(needed, 2 * kept) if kept > 0 else needed)
        except MemoryError:
            self._settle()
            raise
        if old and kept > 0:
            self.driver.copy(memory.address, old.address, min(kept, memory.size))
        self.spans[key] = _Span(memory.address, memory.size, memory)

    def _read_cells(self) -> Array:
        if self.cells is None:
            self.cells, self.is_unsettled = np.empty(self.loaded.cell_bytes, np.uint8), False
            self.driver.download(self.cells, self.workspace)
            if self.plan.checks.steps and (number := _element(self.cells, 0, INDEX)):
                step = self.plan.checks.steps[number - 1]
                details = [
                    self._array(_element(self.cells, DETAILS * at, item.dtype), value.dtype)
                    for at, (item, value) in enumerate(
                        zip(step.operands, step.node.operands[1:], strict=True), 1
                    )
                ]
                assert isinstance(step.node.op, Check)
                raise _CheckFailed(blame(step.node.op.error(*details), step.node.location))
        return self.cells

    def _read_back(self, symbol: Symbol) -> Any:
        cell = self.plan.cells[symbol]
        return _element(self._read_cells(), self.loaded.offsets[cell], cell.dtype)

    def _settle(self) -> None:
        """Raise the error of a check that has failed on the device."""
        if self.is_unsettled:
            self._read_cells()

    def _operand(self, operand: Expression | Slot, value: Value) -> Array:
        if isinstance(operand, Expression):
            return self._array(self.values.evaluate(operand), value.dtype)
        array = np.empty(self._shape(value.shape), value.dtype)
        self.driver.download(array, self._address(operand))
        return array

    def _call_back(self, step: Callback) -> None:
        node, op = step.node, step.node.op
        if step.unless and self.values.evaluate(step.unless):
            return
        self._settle()
        sources = node.operands[1:] if step.unless else node.operands
        operands = list(map(self._operand, step.operands, sources))
        try:  # A check that gets here has failed.
            returned = op.reference(False, *operands) if op.raises else op.reference(*operands)
        except BaseException as error:
            raise blame(error, node.location)  # noqa: B904
        for slot, value, result in zip(step.results, node.results, returned, strict=True):
            array, shape = np.asarray(result), self._shape(value.shape)
            # The kernels trust the declared type when they read this memory.
            if (array.shape, array.dtype) != (shape, value.dtype):
                found, wanted = f"{array.dtype}{list(array.shape)}", f"{value.dtype}{list(shape)}"
                raise blame(TypeError(f"{op.title} returned {found}, not {wanted}"), node.location)
            if value.ndim:
                self.spans[slot] = _span_of(CudaArray.copy_of(self.driver, array))
            else:
                self.values[slot] = self.values[value] = self._scalar(array)

    def _deliver(self) -> None:
        """Copy each array that did not end up in its home, by way of a spare if it has to."""
        moves = []
        for delivery in self.plan.program.deliveries:
            home, source = self.homes[delivery.home], _Span(self._address(delivery.slot))
            if source.address != home.memory.address:
                if self.plan.program.memory.may_be_displaced(delivery):
                    spare = self.driver.allocate(home.nbytes)
                    self.driver.copy(spare.address, source.address, home.nbytes)
                    source = _Span(spare.address, owner=spare)
                moves.append((home, source))
        for home, source in moves:
            self.driver.copy(home.memory.address, source.address, home.nbytes)

    def _results(self, arguments: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        graph, results = self.loaded.graph, []
        stays = any(isinstance(argument, CudaArray) for argument in arguments)
        scalars = {
            slot.home: slot for slot in self.plan.program.memory.slots if slot in self.plan.on_host
        }
        for position, value in enumerate(graph.results):
            home = graph.writes.get(position, len(arguments) + position)
            result: Any
            if not value.ndim:
                result = self._array(self.values[scalars[home]], value.dtype)
                if position in graph.writes:
                    write_back(arguments[home], given[home], result)
            elif position not in graph.writes:
                result = self.homes[home] if stays else self.homes[home].to_numpy()
            elif given[home] is not arguments[home]:
                write_back(arguments[home], given[home], self.homes[home].to_numpy())
            elif not isinstance(arguments[home], CudaArray):
                self.driver.download(arguments[home], self.homes[home].memory.address)
            elif arguments[home] is not (copy := self.homes[home]):
                self.driver.copy(arguments[home].memory.address, copy.memory.address, copy.nbytes)
            results.append(arguments[home] if position in graph.writes else result)
        return results


def _element(memory: Array, offset: int, dtype: DType) -> Any:
    return memory[offset : offset + dtype.itemsize].view(dtype)[0]
