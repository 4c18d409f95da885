"""Carries residuals out of loops and branches. A tape is an ordinary carried array.

    for i in range(n):              for i in range(n):
        s = s * s                       tape[i] = s
                                        s = s * s

The backward loop then reads `tape[i]`. If the number of trips is not known beforehand, the tape
grows by a row on each. A branch returns its residuals, and its other side returns filler for them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Region, Value, building, emit, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ir.types import INDEX_SCALAR, ArrayType
from numfuse.ops import build
from numfuse.ops.control import If, Loop
from numfuse.ops.sources import Undefined
from numfuse.ops.tools import fit, row, row_window
from numfuse.transforms.residuals import Reader

_LARGEST_FILLER = 64  # Elements that a loop may tape for a branch that it did not take.


class TapedLoop:
    """Emits a loop that also records `stored`, values of its body, on each trip."""

    def __init__(self, body: Region, operands: Sequence[Value], stored: Sequence[Value]) -> None:
        self.body = body
        self.index = body.parameters[0]
        self.operands = list(operands)
        self.pushes: dict[Node | None, list[Node]] = {}
        self.positions: dict[Value, int] = {}
        self.offsets: dict[Value, Value] = {}
        stops_early = not (build.known(operands[1]) and build.known(body.results[0]))
        self.counter = self._carry_size(1, None) if stops_early else None
        self.trips = dims.maximum(operands[0].dim, 0)
        for value in stored:
            if any(size.region is body for size in values_in(value.shape)):
                self._record_flat(value)
            else:
                self._record_rows(value)
        # A push follows the read at once, so that the array that was read can change in place.
        nodes = self.pushes.get(None, [])
        for node in body.nodes:
            nodes += [node, *self.pushes.get(node, [])]
        body.nodes = nodes
        self.results = emit(Loop(), self.operands, [body]).results
        for parameter, result in zip(body.parameters[1:], self.results, strict=True):
            if parameter is self.counter or parameter in self.offsets.values():
                result.low = 0
        if self.counter:
            self.trips = self.results[len(operands) - 2].dim

    @contextlib.contextmanager
    def _after(self, value: Value | None) -> Iterator[None]:
        start = len(self.body.nodes)
        with building(self.body):
            yield
        self.pushes.setdefault(value.producer if value else None, []).extend(
            self.body.nodes[start:]
        )
        del self.body.nodes[start:]

    def _carry_size(self, growth: Dim, after: Value | None) -> Value:
        self.operands.append(build.dim_value(0))
        size = self.body.parameter(INDEX_SCALAR)
        size.low = 0
        with self._after(after):
            self.body.results.append(build.dim_value(size.dim + growth))
        return size

    def _carry_tape(self, value: Value, initial: ArrayType, length: Dim) -> Value:
        self.positions[value] = len(self.operands) - 2
        self.operands.append(Undefined(initial)())
        return self.body.parameter(initial.with_shape((length, *initial.shape[1:])))

    def _record_rows(self, value: Value) -> None:
        # A size may be negative if the loop makes no trips, or a check in it fails.
        shape = tuple(dims.maximum(size, 0) for size in value.shape)
        initial = value.type.with_shape((0 if self.counter else self.trips, *shape))
        tape = self._carry_tape(value, initial, self.counter.dim if self.counter else self.trips)
        with self._after(value):
            entry = fit(value, shape)
            if self.counter:
                tape = build.concatenate([tape, build.broadcast(entry, (1, *shape))], 0)
            else:
                tape = build.update(tape, row_window(tape.shape, [self.index.dim]), entry)
        self.body.results.append(tape)

    def _record_flat(self, value: Value) -> None:
        offset = self.offsets[value] = self._carry_size(value.type.size, value)
        tape = self._carry_tape(value, value.type.with_shape((0,)), offset.dim)
        with self._after(value):
            flat = build.reshape(value, (value.type.size,))
            self.body.results.append(build.concatenate([tape, flat], 0))
        self._record_rows(offset)

    def reader(self, value: Value) -> Reader:
        tape = self.results[self.positions[value]]

        def read(restored: Cloner) -> Value:
            type = restored.type(value.type)
            if value not in self.offsets:
                return fit(row(tape, restored.value(self.index).dim), type.shape)
            start = self.reader(self.offsets[value])(restored).dim
            return build.reshape(build.slice_axis(tape, 0, start, type.size), type.shape)

        return read


def emit_branch(
    condition: Value,
    regions: Sequence[Region],
    types: Sequence[ArrayType],
    stored: Sequence[Value],
    looped: bool,
) -> tuple[Sequence[Value], dict[Value, Reader]]:
    """Emit an `If` that also returns `stored`. The other side returns filler in their place."""
    declared = list(types)
    positions = {}

    def export(owner: Region, value: Value, type: ArrayType, filler: ArrayType) -> None:
        declared.append(type)
        for region in regions:
            with building(region):
                if region is owner:
                    region.results.append(value)
                elif filler == INDEX_SCALAR:
                    region.results.append(build.dim_value(0))
                else:
                    region.results.append(Undefined(filler)())

    for value in stored:
        size = value.type.size
        bulky = looped and isinstance(size, int) and size > _LARGEST_FILLER
        shape, empty = list(value.shape), list(value.shape)
        for axis, length in enumerate(value.shape):
            if not isinstance(length, int) or (bulky and axis == 0):
                shape[axis], empty[axis] = dims.result(len(declared)), 0
                with building(value.region):
                    actual = build.dim_value(length)
                export(value.region, actual, INDEX_SCALAR, INDEX_SCALAR)
        positions[value] = len(declared)
        shaped = value.type.with_shape
        export(value.region, value, shaped(tuple(shape)), shaped(tuple(empty)))
    results = emit(If(tuple(declared)), [condition], regions).results

    def reader(value: Value) -> Reader:
        return lambda restored: fit(results[positions[value]], restored.type(value.type).shape)

    return results[: len(types)], {value: reader(value) for value in stored}
