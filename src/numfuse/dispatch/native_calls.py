"""Makes the table that does one specialisation's calls natively: guards, run and result."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.backends.cpu.callbacks import WORD, is_large
from numfuse.backends.cpu.executable import NativeExecutable, take_workspace, workspaces
from numfuse.backends.cpu.results import memory_handler
from numfuse.dispatch.error_modes import are_quiet
from numfuse.dispatch.guards import Guards, Unsuitable
from numfuse.dispatch.native import steps
from numfuse.dispatch.native.error_state import loud_bits
from numfuse.dispatch.native.table import Finished, Register, Table
from numfuse.dispatch.settings import is_disabled
from numfuse.frontend.boundary.fetchers import Fetch, Scalar, Size, Stored
from numfuse.frontend.boundary.outputs import Ending
from numfuse.frontend.boundary.signature import Walk
from numfuse.frontend.program import Program
from numfuse.frontend.trace import active
from numfuse.frontend.values import lowerings, reconstruction, structures
from numfuse.frontend.values.reconstruction import Recipe, Run
from numfuse.frontend.values.tracers import UNBOUND
from numfuse.ir.exits import Progress, note_progress

_MOST_FRAME_BYTES = 2048  # A smaller workspace lies in the frame of the table that runs it.


def shortcut(
    program: Program,
    executable: object,
    walk: Walk,
    positional: int,
    keywords: tuple[str, ...],
    hits: ctypes.c_int64,
) -> Finished | None:
    """A table for calls like this one, whose walk has matched the program. It counts its hits."""
    if type(executable) is not NativeExecutable:
        return None
    table = Table()
    table.add(steps.returns, table.keep(active), id(None))
    table.add(steps.returns, table.keep(is_disabled), id(False))
    if where := loud_bits():
        table.add(steps.lacks_bits, table.keep(where[0]), where[1])
    else:
        table.add(steps.returns, table.keep(are_quiet), id(True))
    revision = functools.partial(vars(lowerings).get, "revision")
    table.add(steps.returns, table.keep(revision), table.keep(walk.revision))
    count, names = positional + len(keywords), table.keep(keywords) if keywords else 0
    arguments = table.unpack(steps.arguments, count, positional, names, count)
    guards = Guards(table, walk)
    try:
        guards.check(program, [table.constant(walk.items[0]), *arguments])
        table.keep(hits)
        table.add(steps.commit, ctypes.addressof(hits))
        return table.finished(_run(table, guards, program, executable))
    except (Unsuitable, OverflowError):  # A result may have a shape that no array can.
        return None


def _run(table: Table, guards: Guards, program: Program, executable: NativeExecutable) -> Register:
    inputs = guards.registers
    operands = [place for fetch in program.fetchers for place in _place(fetch, guards)]
    if len(operands) < len(program.fetchers) or not executable.runs_in_tables:
        return table.call(functools.partial(program.run, executable), table.tuple_of(inputs))
    results = _add_run(table, program, executable, operands, inputs)
    try:
        _Builder(Table(), results, inputs).end(program.end)  # A trial, since steps have effects.
    except Unsuitable:
        finish = functools.partial(_end_in_python, program.end)
        return table.call(finish, table.tuple_of(results), table.tuple_of(inputs))
    return _Builder(table, results, inputs).end(program.end)


def _add_run(
    table: Table,
    program: Program,
    executable: NativeExecutable,
    arguments: Sequence[int],
    inputs: Sequence[Register],
) -> list[Register]:
    """Do natively what calling `executable` does. Results that are written arguments are left out.

    An exception is shown to `program.unwind`, with the `inputs`. If the run has changes that are
    yet to be stored, so is that of a signal which came during it.
    """
    table.keep(executable)
    written, results = dict(executable.writes), []
    for position, (shape, dtype) in enumerate(executable.layouts):
        handler = table.keep(memory_handler()) if is_large(shape, dtype) else 0
        layout = (id(np.ndarray), table.keep(dtype), handler, len(shape), *shape)
        results.append(table.words(0) if position in written else table.make(steps.empty, *layout))
    is_borrowed = executable.workspace_bytes > _MOST_FRAME_BYTES
    if is_borrowed:
        workspace = table.call(take_workspace, table.constant(executable.workspace_bytes))
    else:
        workspace = table.words(-(-executable.workspace_bytes // WORD))
    arrays = [*arguments, *results, workspace]
    entry = (executable.main, table.keep(executable.new_call([])), executable.is_brief)
    status = table.words(1)
    table.add(steps.run, status, *entry, table.words(len(arrays)), len(arrays), *arrays)
    made = [result for position, result in enumerate(results) if position not in written]
    observer = table.keep(functools.partial(_unwound, program, len(inputs)))
    shown, has_changes = [*inputs, *made], bool(program.end.changes)
    table.add(steps.settle, status, has_changes, observer, table.words(2), len(shown), *shown)
    if is_borrowed:
        table.call(workspaces.append, workspace)
    return made


def _unwound(program: Program, count: int, error: BaseException, shown: Sequence[Any]) -> None:
    """`shown` is whether the run has finished, its `count` inputs, and its results."""
    has_finished, *items = shown
    if has_finished:
        note_progress(error, Progress(None, items[count:]))
    program.unwind(error, items[:count])


def _place(fetch: Fetch, guards: Guards) -> list[int]:
    """Where a parameter's data lies, unless Python has to make it."""
    match fetch:
        case Stored(position):
            return [guards.registers[position]]
        case Scalar(position):
            return [guards.scalars[position]]
        case Size(position, axis):
            return [guards.sizes[position, axis]]
    return []


def _end_in_python(end: Callable[[Run], Any], results: Sequence[Any], inputs: Sequence[Any]) -> Any:
    return end(Run(results, inputs))


class _Builder:
    """Follows recipes in steps."""

    def __init__(self, table: Table, results: list[Register], inputs: list[Register]) -> None:
        self.table, self.results, self.inputs = table, results, inputs
        self._built: dict[int, Register | None] = {}  # None while it is being built.

    def end(self, ending: Ending) -> Register:
        for change in ending.changes:
            self._build(change)
        return self._build(ending.result)

    def _build(self, recipe: Recipe) -> Register:
        match recipe:
            case reconstruction.Operand(position):
                return self.results[position]
            case reconstruction.Input(position):
                return self.inputs[position]
            case reconstruction.Constant(item) if item is not UNBOUND:
                return self.table.constant(item)
            case reconstruction.Applied(function, parts):
                return self.table.call(function, *map(self._build, parts))
            case reconstruction.Later(recipe=inner):
                return self._build(inner)
            case reconstruction.Shared(key, recipe=inner):
                if key not in self._built:
                    self._built[key] = None
                    self._built[key] = self._build(inner)
                if (register := self._built[key]) is not None:
                    return register
            case reconstruction.Container(_, layout, parts) if layout.setting is None:
                return self._container(layout, list(map(self._build, parts)))
        raise Unsuitable

    def _container(self, layout: structures.Layout, parts: list[Register]) -> Register:
        table, cls = self.table, layout.cls
        if cls is dict:
            return table.dict_of(layout.items, parts)
        if (
            structures.standard_base(cls) is object
            and cls.__dictoffset__
            and not structures.slots(cls)
        ):
            made = table.call(object.__new__, table.constant(cls))
            attributes = table.dict_of(layout.attributes, parts)
            table.call(dict.update, table.attribute(made, "__dict__"), attributes)
            return made
        values = table.tuple_of(parts)
        if cls is tuple:
            return values
        if cls is list:
            return table.call(list, values)
        if issubclass(cls, tuple) and not layout.attributes:
            return table.call(tuple.__new__, table.constant(cls), values)
        return table.call(structures.join, table.constant(layout), values)
