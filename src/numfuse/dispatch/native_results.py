"""Compiles the end of a call into instructions: the edits to the caller's objects, and the result.

`frontend.boundary.outputs` is the definition. For `self.total += x.sum(); return x[1:]`:

    call                 the new total, from its array
    skip_if_identical    to the old one
    attribute, call      store it in `self.__dict__`
    view                 of `x`
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numfuse.dispatch.guards import Unsuitable
from numfuse.dispatch.native import opcodes
from numfuse.dispatch.native.guard_program import GuardProgram, Register
from numfuse.frontend.boundary.edits import Edit, Edits
from numfuse.frontend.boundary.outputs import Ending, View
from numfuse.frontend.boundary.signature import WRITEABLE
from numfuse.frontend.values import reconstruction, structures
from numfuse.frontend.values.reconstruction import Rebuild, Run
from numfuse.frontend.values.tracers import UNBOUND

_MOST_BRANCHES = 256  # Nested options that share their parts could take exponentially many.


def add_ending(
    code: GuardProgram,
    ending: Ending,
    results: Sequence[Register],
    inputs: Sequence[Register],
    examples: Sequence[Any],
) -> Register:
    """`examples` are the inputs of one call, whose types the guards have fixed."""
    try:
        _Builder(GuardProgram(), results, inputs, examples).end(ending)  # A trial.
    except Unsuitable:
        return code.call(ending, code.call(Run, code.tuple_of(results), code.tuple_of(inputs)))
    return _Builder(code, results, inputs, examples).end(ending)


def _compared_bytes(item: Any) -> int:
    """How `identical` compares this with another of its type."""
    if type(item) in (int, str, bytes):
        return opcodes.BY_VALUE
    is_number = type(item) in (float, complex) or isinstance(item, np.number)
    return np.asarray(item).itemsize if is_number else 0


class _Builder:
    """Reconstructs the outputs in instructions."""

    def __init__(
        self,
        code: GuardProgram,
        results: Sequence[Register],
        inputs: Sequence[Register],
        examples: Sequence[Any],
    ) -> None:
        self.code, self.results, self.inputs, self.examples = code, results, inputs, examples
        self._branches = 0
        self._homes: dict[int, Register] = {}  # Of the shared objects, by key.
        # Those that every run has built by here, and with False, those being built.
        self._built: dict[int, bool] = {}

    def end(self, ending: Ending) -> Register:
        for change in ending.changes:
            if isinstance(change, Edits):
                for edit in change.edits:
                    self._edit(edit)
            else:
                self._build(change)
        return self._build(ending.result)

    def _edit(self, edit: Edit) -> None:
        code, parts = self.code, list(map(self._build, edit.parts))
        if edit.before is None:
            code.call(edit.function, *parts)
            return
        old, size = self._build(edit.before), _compared_bytes(self.examples[edit.before.position])
        with code.skippable(opcodes.skip_if_identical, old, parts[-1], size):
            code.call(edit.function, *parts)

    @contextlib.contextmanager
    def _branch(self, opcode: opcodes.Emitter, *operands: int) -> Iterator[None]:
        self._branches += 1
        if self._branches > _MOST_BRANCHES:
            raise Unsuitable
        built = dict(self._built)
        with self.code.skippable(opcode, *operands):
            yield
        self._built = built

    def _build(self, rebuild: Rebuild) -> Register:
        match rebuild:
            case reconstruction.Operand(position):
                return self.results[position]
            case reconstruction.Input(position):
                return self.inputs[position]
            case reconstruction.Constant(item) if item is not UNBOUND:
                return self.code.constant(item)
            case reconstruction.Applied(object.__getattribute__, [owner, name]) if isinstance(
                name, reconstruction.Constant
            ):
                return self.code.attribute(self._build(owner), name.item)
            case reconstruction.Applied(function, parts):
                return self.code.call(function, *map(self._build, parts))
            case reconstruction.Later(rebuild=inner):
                return self._build(inner)
            case reconstruction.Shared(key, rebuild=inner) if self._built.get(key, True):
                return self._shared(key, inner)
            case reconstruction.Selected(tag, options):
                return self._selected(self.code.call(int, self._build(tag)), options)
            case View():
                return self._view(rebuild)
            case reconstruction.Container(_, layout, parts) if layout.setting is None:
                return self._container(layout, list(map(self._build, parts)))
        raise Unsuitable

    def _shared(self, key: int, rebuild: Rebuild) -> Register:
        if key not in self._built:
            self._built[key] = False
            if (home := self._homes.get(key)) is None:
                (self._homes[key],) = self.code.registers(1)
                self.code.add(opcodes.move, self._homes[key], self._build(rebuild))
            else:  # An earlier branch has built it, if that was taken.
                with self._branch(opcodes.skip_if_filled, home):
                    self.code.add(opcodes.move, home, self._build(rebuild))
            self._built[key] = True
        return self._homes[key]

    def _selected(self, tag: Register, options: Sequence[Rebuild]) -> Register:
        (out,) = self.code.registers(1)
        for number, option in enumerate(options):
            with self._branch(opcodes.skip_unless_equal, tag, self.code.keep(number)):
                self.code.add(opcodes.move, out, self._build(option))
        return out

    def _view(self, view: View) -> Register:
        code, numbers = self.code, [*view.offset.items, *view.shape.items, *view.strides.items]
        pairs = [(-1, one) if isinstance(one, int) else (self._build(one), 0) for one in numbers]
        kind = (id(np.ndarray), code.keep(view.dtype), WRITEABLE if view.writeable else 0)
        layout = (code.words(len(numbers)), len(view.shape.items), *itertools.chain(*pairs))
        return code.make(opcodes.view, self._build(view.base), *kind, *layout)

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
