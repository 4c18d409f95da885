"""Makes the guard program for one specialisation's calls: guards, run and result."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from numfuse.backends.cpu import locking
from numfuse.backends.cpu.callbacks import WORD, is_large
from numfuse.backends.cpu.executable import NativeExecutable, take_workspace, workspaces
from numfuse.backends.cpu.results import memory_handler
from numfuse.dispatch.error_modes import are_quiet
from numfuse.dispatch.guards import NativeGuards, Unsuitable
from numfuse.dispatch.misses import SETTINGS
from numfuse.dispatch.native import opcodes
from numfuse.dispatch.native.error_state import loud_bits
from numfuse.dispatch.native.guard_program import Finished, GuardProgram, Register
from numfuse.dispatch.native_results import add_ending
from numfuse.dispatch.replay import Replay
from numfuse.dispatch.settings import is_disabled
from numfuse.frontend.boundary.fetchers import (
    Boxed,
    Codes,
    Copied,
    Fetch,
    Length,
    Scalar,
    Size,
    Stored,
    Stride,
    code_points,
)
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.program import Program
from numfuse.frontend.trace import active
from numfuse.frontend.values.reconstruction import Run
from numfuse.frontend.values.texts import CODES
from numfuse.ir.types import INDEX
from numfuse.ops.effects import HostCall, draws

_BYPASSED_CALLS = 4096
_MOST_FRAME_BYTES = 2048  # A smaller workspace lies in the frame of the guard program.


def assemble(
    program: Program,
    executable: object,
    flat: FlatInputs,
    positional: int,
    keywords: tuple[str, ...],
    hits: ctypes.c_int64,
    replay: Replay | None,
    countdown: ctypes.c_int64 | None,
) -> Finished | None:
    """A guard program for calls like this one, which has matched `program`. It counts its hits.

    It leaves a call to Python whenever a `countdown` is at zero: see `hot_shapes`.
    """
    if type(executable) is not NativeExecutable:
        return None
    code = GuardProgram()
    code.add(opcodes.returns, code.keep(active), id(None))
    code.add(opcodes.returns, code.keep(is_disabled), id(False))
    if where := loud_bits():
        code.add(opcodes.lacks_bits, code.keep(where[0]), where[1])
    else:
        code.add(opcodes.returns, code.keep(are_quiet), id(True))
    count, names = positional + len(keywords), code.keep(keywords) if keywords else 0
    arguments = code.unpack(opcodes.arguments, count, positional, names, count)
    guards = NativeGuards(code, flat)
    try:
        guards.check(program, [code.constant(flat.items[0]), *arguments])
        if countdown is not None:
            code.keep(countdown)
            code.add(opcodes.counts_down, ctypes.addressof(countdown))
        code.keep(hits)
        code.add(opcodes.commit, ctypes.addressof(hits))
        return code.finished(_run(guards, program, executable, replay))
    except (Unsuitable, OverflowError):  # A result may have a shape that no array can.
        return None


def assemble_bypass(choose: Callable[[], tuple[Any, ...]], args: Sequence[Any]) -> Finished:
    """One that has Python run the next calls that are like this one. See `Policy.bypass`."""
    code, uncounted = GuardProgram(), ctypes.c_int64()
    code.add(opcodes.returns, code.keep(active), id(None))
    code.add(opcodes.returns, code.keep(is_disabled), id(False))
    arguments = code.unpack(opcodes.arguments, len(args), len(args), 0, len(args))
    for register, item in zip(arguments, args, strict=True):
        code.add(opcodes.typed, register, code.keep(type(item)))
        if type(item) in SETTINGS:
            code.add(opcodes.equal, register, code.keep(item))
    remains = functools.partial(next, itertools.repeat(True, _BYPASSED_CALLS), False)
    code.add(opcodes.returns, code.keep(remains), id(True))
    code.keep(uncounted)
    code.add(opcodes.commit, ctypes.addressof(uncounted))
    callee = code.call(operator.itemgetter(0), code.call(choose))
    return code.finished(code.call(operator.call, callee, *arguments))


def _run(
    guards: NativeGuards, program: Program, executable: NativeExecutable, replay: Replay | None
) -> Register:
    code, inputs, items = guards.code, guards.registers, guards.flat.items
    written = [copy.stored(items) for copy in program.copied_back]
    is_plain = all(array.dtype.isnative for array in written)
    boxes = [program.fetchers[at] for at in executable.object_arguments]
    is_plain &= not (replay and replay.needs_checkpoint)
    if executable.object_results or not is_plain or any(type(one) is not Boxed for one in boxes):
        execute = replay.warm(executable) if replay else executable
        return code.call(functools.partial(program.run, execute), code.tuple_of(inputs))
    results = _Runner(guards, program, executable).add(replay)
    return add_ending(code, program.end, results, inputs, items)


class _Runner:
    """Does in instructions what `Program.run` and the executable do, up to the ending."""

    def __init__(
        self, guards: NativeGuards, program: Program, executable: NativeExecutable
    ) -> None:
        self.guards, self.program, self.executable = guards, program, executable
        self.code, self.inputs = guards.code, guards.registers
        self._objects: list[int] = []  # The positions of the inputs that are passed as objects.
        self._answers = [0] * len(executable.sites)

    def add(self, replay: Replay | None) -> list[Register]:
        """Gives the results, without those that are written arguments.

        An exception is shown to `program.unwind`. If the run has changes that are yet to be
        stored, so is that of a signal which came during it.
        """
        code, program, executable = self.code, self.program, self.executable
        code.keep(executable)
        arguments, results = list(map(self._argument, program.fetchers)), self._results()
        originals = {
            stored: code.call(np.ndarray.copy, arguments[at])
            for at, stored, is_partial in program.copied_back
            if is_partial
        }
        homes = [self._array(copy.stored) for copy in program.copied_back]
        is_borrowed = executable.workspace_bytes > _MOST_FRAME_BYTES
        if is_borrowed:
            workspace = code.call(take_workspace, code.constant(executable.workspace_bytes))
        else:
            workspace = code.words(-(-executable.workspace_bytes // WORD))
        arrays, status = [*arguments, *results, workspace], code.words(1)
        handler, locks = self._handler()
        answers = code.table(self._answers) if any(self._answers) else 0
        keeps_gil = executable.is_brief or executable.needs_gil
        entry = (executable.main, handler, keeps_gil, code.words(len(arrays)), answers)
        code.add(opcodes.run, status, *entry, len(arrays), *arrays)
        if locks is not None:
            code.add(opcodes.always, code.keep(locking.RELEASE), locks)
        for home, (at, stored, _) in zip(homes, program.copied_back, strict=True):
            dtype = program.graph.parameters[at].dtype
            parts = 2 if dtype.kind == "c" else 1
            copies = (originals.get(stored, arguments[at]), arguments[at])
            code.add(opcodes.copy_back, status, home, *copies, dtype.itemsize // parts, parts)
        made = [one for at, one in enumerate(results) if at not in program.graph.writes]
        observer = functools.partial(_unwound, program, replay, len(self.inputs), list(originals))
        shown, listens = [*self.inputs, *originals.values(), *made], bool(program.end.changes)
        code.add(
            opcodes.settle, status, listens, code.keep(observer), code.words(2), len(shown), *shown
        )
        if is_borrowed:
            code.call(workspaces.append, workspace)
        return made

    def _argument(self, fetch: Fetch) -> int:
        """The register or the word where a parameter's data lies."""
        code, guards = self.code, self.guards
        match fetch:
            case Stored(position):
                return self.inputs[position]
            case Scalar(position):
                return guards.scalars[position]
            case Size(position, axis):
                return guards.sizes[position, axis]
            case Stride(position, axis):
                return guards.sizes[position, guards.flat.items[position].ndim + axis]
            case Length(position):
                code.add(opcodes.length, self.inputs[position], word := code.words(1))
                return word
            case Codes(position) if type(guards.flat.items[position]) is bytes:
                return code.call(np.frombuffer, self.inputs[position], code.constant(CODES[bytes]))
            case Codes(position):
                return code.call(code_points, self.inputs[position])
            case Boxed(position):
                number = len(self.executable.objects) + len(self._objects)
                self._objects.append(position)
                return code.constant(np.array(number, INDEX))
        return self._array(fetch)

    def _array(self, fetch: Fetch) -> Register:
        code = self.code
        match fetch:
            case Stored(position, None):
                return self.inputs[position]
            case Stored(position, order):
                return code.call(np.ndarray.transpose, self.inputs[position], code.constant(order))
            case Copied(stored, dtype):
                layout = map(code.constant, (dtype, "C"))
                return code.call(np.ndarray.astype, self._array(stored), *layout)
        return code.call(fetch, code.tuple_of(self.inputs))

    def _results(self) -> list[int]:
        code, executable, results = self.code, self.executable, []
        late = {site.action for site in executable.sites if isinstance(site.action, int)}
        for position, (shape, dtype) in enumerate(executable.layouts):
            if position in self.program.graph.writes:
                results.append(code.words(0))
            elif position in late:  # The run asks for it, once it knows the shape.
                results.append(code.constant(np.empty(shape, dtype)))
            else:
                handler = code.keep(memory_handler()) if is_large(shape, dtype) else 0
                layout = (id(np.ndarray), code.keep(dtype), handler, len(shape), *shape)
                results.append(code.make(opcodes.empty, *layout))
        for number, site in enumerate(executable.sites):
            if isinstance(site.action, int):
                dtype = site.results[0].dtype
                kind = (code.keep(dtype), dtype.itemsize, code.keep(memory_handler()), site.sizes)
                out = results[site.action]
                self._answers[number] = code.answer(opcodes.allocate, out, id(np.ndarray), *kind)
        return results

    def _handler(self) -> tuple[Register, Register | None]:
        """What serves the other callbacks, and the list of the locks that it holds, if any."""
        code, executable = self.code, self.executable
        calls = [site for site in executable.sites if isinstance(site.action, HostCall)]
        openings = list(filter(locking.opens_generator, calls))
        given = [type(self.guards.flat.items[position]) for position in self._objects]
        if not self._objects and not any(site.results for site in calls):
            return code.constant(executable.new_call()), None  # It has no state to keep.
        if calls and calls == openings and len(given) == 1:
            if all(len(site.results) == 1 for site in calls):
                return self._open_stream(*given)
        objects = [self.inputs[position] for position in self._objects]
        handler = code.call(executable.new_call, *objects)
        return handler, code.attribute(handler, "held") if openings else None

    def _open_stream(self, cls: type) -> tuple[Register, Register]:
        """Find the state of the one random stream and take its lock, as its host call would."""
        code, executable, state = self.code, self.executable, self.code.words(1)
        stream = self.inputs[self._objects[0]]
        if cls is np.random.Generator:  # This runs no Python.
            bits = code.attribute(stream, "bit_generator")
            code.add(opcodes.pointer, code.attribute(bits, "capsule"), state)
            lock = code.attribute(bits, "lock")
        else:
            found = code.call(draws.located, stream)
            address, lock = (code.call(operator.getitem, found, code.constant(at)) for at in (0, 1))
            code.add(opcodes.python_int, address, code.keep(OverflowError), state)
        for number, site in enumerate(executable.sites):
            if locking.opens_generator(site):
                self._answers[number] = code.answer(opcodes.supply, state)
        held = code.call(list, code.tuple_of([lock]))
        objects = list(executable.objects)
        shared = locking.OneLockCallState(executable.sites, objects, executable.argument_count)
        handler = code.call(MethodType, code.constant(shared), held)
        code.call(locking.WAIT, lock)  # Nothing can fail between this and the run.
        return handler, held


def _unwound(
    program: Program,
    replay: Replay | None,
    count: int,
    copied: Sequence[Fetch],
    error: BaseException,
    shown: Sequence[Any],
) -> None:
    """`shown` is whether the run has finished, its `count` inputs, the originals, its results."""
    has_finished, *rest = shown
    items, rest = rest[:count], rest[count:]
    if has_finished:
        program.end(Run(rest[len(copied) :], items))
    else:
        if replay:
            replay.stopped(error)
        program.unwind(error, items, (), dict(zip(copied, rest, strict=False)))
