"""Makes the guard program for one specialisation's calls: guards, run and result."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.backends.cpu.callbacks import WORD, is_large
from numfuse.backends.cpu.executable import NativeExecutable, take_workspace, workspaces
from numfuse.backends.cpu.results import memory_handler
from numfuse.dispatch.error_modes import are_quiet
from numfuse.dispatch.guards import Guards, Unsuitable
from numfuse.dispatch.native import opcodes
from numfuse.dispatch.native.error_state import loud_bits
from numfuse.dispatch.native.guard_program import Finished, GuardProgram, Register
from numfuse.dispatch.settings import is_disabled
from numfuse.frontend.boundary.fetchers import Fetch, Scalar, Size, Stored
from numfuse.frontend.boundary.outputs import Ending
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.program import Program
from numfuse.frontend.trace import active
from numfuse.frontend.values import lowerings, reconstruction, structures
from numfuse.frontend.values.reconstruction import Rebuild, Run
from numfuse.frontend.values.tracers import UNBOUND
from numfuse.ir.exits import Progress, note_progress

_MOST_FRAME_BYTES = 2048  # A smaller workspace lies in the frame of the guard program.


def assemble(
    program: Program,
    executable: object,
    flat: FlatInputs,
    positional: int,
    keywords: tuple[str, ...],
    hits: ctypes.c_int64,
) -> Finished | None:
    """A guard program for calls like this one, which has matched `program`. It counts its hits."""
    if type(executable) is not NativeExecutable:
        return None
    code = GuardProgram()
    code.add(opcodes.returns, code.keep(active), id(None))
    code.add(opcodes.returns, code.keep(is_disabled), id(False))
    if where := loud_bits():
        code.add(opcodes.lacks_bits, code.keep(where[0]), where[1])
    else:
        code.add(opcodes.returns, code.keep(are_quiet), id(True))
    revision = functools.partial(vars(lowerings).get, "revision")
    code.add(opcodes.returns, code.keep(revision), code.keep(flat.revision))
    count, names = positional + len(keywords), code.keep(keywords) if keywords else 0
    arguments = code.unpack(opcodes.arguments, count, positional, names, count)
    guards = Guards(code, flat)
    try:
        guards.check(program, [code.constant(flat.items[0]), *arguments])
        code.keep(hits)
        code.add(opcodes.commit, ctypes.addressof(hits))
        return code.finished(_run(guards, program, executable))
    except (Unsuitable, OverflowError):  # A result may have a shape that no array can.
        return None


def _run(guards: Guards, program: Program, executable: NativeExecutable) -> Register:
    code, inputs = guards.code, guards.registers
    operands = [place for fetch in program.fetchers for place in _place(fetch, guards)]
    if len(operands) < len(program.fetchers) or not executable.runs_without_python:
        return code.call(functools.partial(program.run, executable), code.tuple_of(inputs))
    results = _add_run(guards, program, executable, operands)
    try:
        # A trial, since instructions have effects.
        _Builder(GuardProgram(), results, inputs).end(program.end)
    except Unsuitable:
        run = code.call(Run, code.tuple_of(results), code.tuple_of(inputs))
        return code.call(program.end, run)
    return _Builder(code, results, inputs).end(program.end)


def _add_run(
    guards: Guards, program: Program, executable: NativeExecutable, arguments: Sequence[int]
) -> list[Register]:
    """Do natively what calling `executable` does. Results that are written arguments are left out.

    An exception is shown to `program.unwind`, with the inputs. If the run has changes that are
    yet to be stored, so is that of a signal which came during it.
    """
    code, inputs = guards.code, guards.registers
    code.keep(executable)
    written, results = dict(executable.writes), []
    for position, (shape, dtype) in enumerate(executable.layouts):
        handler = code.keep(memory_handler()) if is_large(shape, dtype) else 0
        layout = (id(np.ndarray), code.keep(dtype), handler, len(shape), *shape)
        results.append(code.words(0) if position in written else code.make(opcodes.empty, *layout))
    is_borrowed = executable.workspace_bytes > _MOST_FRAME_BYTES
    if is_borrowed:
        workspace = code.call(take_workspace, code.constant(executable.workspace_bytes))
    else:
        workspace = code.words(-(-executable.workspace_bytes // WORD))
    arrays = [*arguments, *results, workspace]
    entry = (executable.main, code.keep(executable.new_call([])), executable.is_brief)
    status = code.words(1)
    code.add(opcodes.run, status, *entry, code.words(len(arrays)), len(arrays), *arrays)
    made = [result for position, result in enumerate(results) if position not in written]
    observer = code.keep(functools.partial(_unwound, program, len(inputs)))
    shown, has_changes = [*inputs, *made], bool(program.end.changes)
    code.add(opcodes.settle, status, has_changes, observer, code.words(2), len(shown), *shown)
    if is_borrowed:
        code.call(workspaces.append, workspace)
    return made


def _unwound(program: Program, count: int, error: BaseException, shown: Sequence[Any]) -> None:
    """`shown` is whether the run has finished, its `count` inputs, and its results."""
    has_finished, *items = shown
    if has_finished:
        note_progress(error, Progress(None, items[count:]))
    program.unwind(error, items[:count], (), {})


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


class _Builder:
    """Reconstructs the outputs in instructions."""

    def __init__(self, code: GuardProgram, results: list[Register], inputs: list[Register]) -> None:
        self.code, self.results, self.inputs = code, results, inputs
        self._built: dict[int, Register | None] = {}  # None while it is being built.

    def end(self, ending: Ending) -> Register:
        for change in ending.changes:
            self._build(change)
        return self._build(ending.result)

    def _build(self, rebuild: Rebuild) -> Register:
        match rebuild:
            case reconstruction.Operand(position):
                return self.results[position]
            case reconstruction.Input(position):
                return self.inputs[position]
            case reconstruction.Constant(item) if item is not UNBOUND:
                return self.code.constant(item)
            case reconstruction.Applied(function, parts):
                return self.code.call(function, *map(self._build, parts))
            case reconstruction.Later(rebuild=inner):
                return self._build(inner)
            case reconstruction.Shared(key, rebuild=inner):
                if key not in self._built:
                    self._built[key] = None
                    self._built[key] = self._build(inner)
                if (register := self._built[key]) is not None:
                    return register
            case reconstruction.Container(_, layout, parts) if layout.setting is None:
                return self._container(layout, list(map(self._build, parts)))
        raise Unsuitable

    def _container(self, layout: structures.Layout, parts: list[Register]) -> Register:
        code, cls = self.code, layout.cls
        if cls is dict:
            return code.dict_of(layout.items, parts)
        if (
            structures.standard_base(cls) is object
            and cls.__dictoffset__
            and not structures.slots(cls)
        ):
            made = code.call(object.__new__, code.constant(cls))
            attributes = code.dict_of(layout.attributes, parts)
            code.call(dict.update, code.attribute(made, "__dict__"), attributes)
            return made
        values = code.tuple_of(parts)
        if cls is tuple:
            return values
        if cls is list:
            return code.call(list, values)
        if issubclass(cls, tuple) and not layout.attributes:
            return code.call(tuple.__new__, code.constant(cls), values)
        return code.call(structures.join, code.constant(layout), values)
