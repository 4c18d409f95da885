"""Host calls: what cannot be compiled is called in Python, at run time and in program order.

`print("step", i, x[:2])` becomes one `HostCall` node, whose operands are the traced values in its
arguments, `i` and `x[:2]`. When the run gets there, the node's callback:

1. rebuilds the real arguments from those operands, with copies for arrays and containers;
2. calls `print`, and refuses if that changed a copy that it was not expected to change;
3. checks the result against what capture expected, and hands over its arrays.

Inside a `try`, an exception comes back as two more results: see `control/exceptions.py`.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.host import effects, expectations
from numfuse.frontend.host.calling import as_called_here
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.host.expectations import Mismatch
from numfuse.frontend.host.journal import is_lasting, journal
from numfuse.frontend.origins import user_location
from numfuse.frontend.trace import HostUse, active, current, tracing
from numfuse.frontend.values import structures
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.planes import Planar
from numfuse.frontend.values.reconstruction import Applied, Rebuild, Run
from numfuse.frontend.values.storage import Allocation, Cell, refuse_if
from numfuse.frontend.values.tracers import NOTHING, Opaque, TracedArray, TracedScalar
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, emit, values_in
from numfuse.ir.types import BOOL_SCALAR, INDEX, INDEX_SCALAR, OBJECT, OPAQUE, Array, ArrayType, box
from numfuse.ops.effects import HostCall
from numfuse.ops.effects.draws import sets_up_stream


def itself(item: Any) -> Any:
    """As a host call, this makes the real thing that its argument stands for."""
    return item


def _native_copy(array: Array) -> Array:
    return array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), "C")


def _writeable(array: Array) -> Array:
    """Cython's functions reject a read-only array, even where they only read it."""
    return array if array.flags.writeable else array.copy()


def _fingerprint(item: Any, seen: set[int]) -> Any:
    """Something that is equal before and after a call unless the call changed `item`."""
    if id(item) in seen:
        return None
    seen.add(id(item))
    if isinstance(item, np.ndarray | np.void):
        return item.shape, item.tobytes()
    if structures.is_container(item):
        layout, values = structures.split(item)
        return layout, [(id(value), _fingerprint(value, seen)) for value in values]
    return None


class _Arguments(Deconstructor):
    """Remembers what it copies, since a change to a copy would be lost, and what it does not."""

    def __init__(self, borrows: bool) -> None:
        super().__init__()
        self.borrows = borrows
        self.copies: list[Rebuild] = []
        self.arrays: dict[Cell, Rebuild] = {}
        self.containers: list[Any] = []
        self.handles: list[Any] = []  # Through which Python may reach real objects.

    def own(self, array: Rebuild) -> Rebuild:  # type: ignore[override]
        return Applied(_writeable, [array]) if self.borrows else super().own(array)

    def of(self, item: Any) -> Rebuild:
        rebuild = super().of(item)
        if isinstance(item, TracedArray):
            self.arrays[item.cell] = rebuild
            self.copies.append(rebuild)
        elif isinstance(item, Planar):  # Python gets the whole, which may be a copy of its planes.
            cells = (plane.cell for plane in item.planes if isinstance(plane, TracedArray))
            self.arrays.update(dict.fromkeys(cells, rebuild))
            self.copies.append(rebuild)
        elif not structures.is_container(item):
            self.handles.append(item)
        else:
            self.handles.append(type(item))
            if structures.is_mutable(type(item)):
                self.containers.append(item)
                self.copies.append(rebuild)
        return rebuild


class Callback:
    """Returns the arrays for the result, then those that were written, then whether each array
    that was lent has been kept. Inside `try`, a cause and an exception follow."""

    is_record = True  # See `backends.records`.

    def __init__(
        self,
        use: HostUse,
        call: Sequence[Any],
        expected: Any,
        written: Sequence[TracedArray],
        effect: Effect | None,
        may_keep: bool,
    ) -> None:
        function, args, kwargs = call
        self.types: list[ArrayType] = []
        expectations.declare(expected, self.types)
        self.routes = current().exceptions.routes()
        is_held = OPAQUE in self.types or (may_keep and not effect)
        may_keep = is_held and not use.callbacks  # What a solver keeps is its own copy.
        # A log record keeps its arguments, and a flag such as `overwrite_a` allows a write.
        only_reads = effect in (Effect.PURE, Effect.DRAWS, Effect.WRITES) or function is print
        borrows = only_reads and not (is_held or written or self.routes)
        flags = map(effects.class_of, (*args, *kwargs.values()))
        deconstructor = _Arguments(borrows and bool not in flags)
        self.parts = list(map(deconstructor.of, (function, *args)))
        self.keywords = {name: deconstructor.of(item) for name, item in kwargs.items()}
        self.written = list(map(deconstructor.of, written))
        self.extract = expectations.extractor(expected, deconstructor)
        self.lent = list(deconstructor.arrays.values()) if may_keep else []
        sizes = [size for type in self.types for size in type.shape] if self.routes else []
        # After a failure, a size that the call would have returned is 0.
        self.sizes: dict[Dim, Callable[[Run], Any]] = {
            size: expectations.size_in(
                size if type(size) is int or any(values_in([size])) else 0, deconstructor
            )
            for size in sizes
        }
        self.use, self.given, self.borrows = use, deconstructor, deconstructor.borrows
        is_trusted = effect is not None and not (may_keep or deconstructor.containers)
        self.copies = [] if (is_trusted and not written) or use.callbacks else deconstructor.copies
        self.call = as_called_here(function)
        self.effect, self.is_lasting = effect, is_lasting(effect, function, args)

    @property
    def may_refuse(self) -> bool:
        """Whether it may give a result or an exception that compiled code cannot take."""
        is_checked = bool(self.copies) or any(one != OPAQUE for one in self.types)
        is_barred = any(isinstance(cause, CaptureError) for _, cause in self.routes)
        return is_barred or (self.effect is Effect.PURE and is_checked)

    def _call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if done := journal.get():
            done.is_reversible &= not self.is_lasting
            if self.effect is Effect.DRAWS:
                return done.draw(self.call, function, args, kwargs)
        return self.call(function, args, kwargs)

    def __call__(self, *arrays: Array) -> list[Array]:
        run = Run(arrays)
        if not self.routes:
            try:
                return self._results(run)
            except BaseException as error:
                if self.borrows:  # The arrays in its frames are about to be freed.
                    traceback.clear_frames(error.__traceback__)
                    del arrays, run
                raise
        try:
            return [*self._results(run), np.array(0, INDEX), box(None)]
        except CaptureError:
            raise
        except tuple(kind for kind, _ in self.routes) as error:
            cause = next(cause for kind, cause in self.routes if isinstance(error, kind))
            if isinstance(cause, CaptureError):
                raise CaptureError(cause.message, cause.where, cause.hint) from error
            shapes = [[self.sizes[size](run) for size in one.shape] for one in self.types]
            return [
                *map(np.zeros, shapes, (one.dtype for one in self.types)),
                *(_native_copy(rebuild(run)) for rebuild in self.written),
                *[np.array(False)] * len(self.lent),
                *(np.array(cause, INDEX), box(error)),
            ]

    def _results(self, run: Run) -> list[Array]:
        if active():  # The function has been called from one that is being captured.
            with tracing(None):
                return self._results(run)
        function, *args = [part(run) for part in self.parts]
        kwargs = {name: part(run) for name, part in self.keywords.items()} if self.keywords else {}
        if not self.copies:
            return self._extracted(self._call(function, args, kwargs), run)
        written = [rebuild(run) for rebuild in self.written]
        copies = tuple(rebuild(run) for rebuild in self.copies)
        real = [array.item() for array in run.arrays if array.dtype == OBJECT]
        skipped = set(map(id, (*written, *real)))
        before = _fingerprint(copies, set(skipped))
        lent = [rebuild(run) for rebuild in self.lent]
        references = list(map(sys.getrefcount, lent))
        result = self._call(function, args, kwargs)
        kept = map(int.__gt__, list(map(sys.getrefcount, lent)), references)
        if before != _fingerprint(copies, skipped):
            message = (
                f"`{self.use.name}` runs in Python on copies of its arguments, and changed one"
            )
            raise CaptureError(message, self.use.where, "have it return the new value instead")
        return [*self._extracted(result, run), *map(_native_copy, written), *map(np.array, kept)]

    def _extracted(self, result: Any, run: Run) -> list[Array]:
        try:
            return self.extract(result, run)
        except Mismatch:
            is_array = isinstance(result, np.ndarray)
            got = f"{result.dtype}{list(result.shape)}" if is_array else type(result)
            message = f"`{self.use.name}` returned {got}, which is not the result that was expected"
            hint = "declare its result with `nf.host_call`, and convert it to that"
            raise CaptureError(message, self.use.where, hint) from None


def call_host(
    name: str,
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    expected: Any = NOTHING,
    written: Sequence[TracedArray] = (),
    effect: Effect | None = None,
    is_explicit: bool = False,
    may_keep: bool = True,
    callbacks: tuple[tuple[Region, int], ...] = (),
) -> Any:
    """Call `function` at run time, in order. It may change only the arrays in `written`.

    For `expected`, see `expectations`. Unless its `effect` is known, or the user has asked for it,
    it is a graph break wherever there may be one. In a whole graph, see `boundary.sharing`.
    """
    trace = current()
    is_unwanted = trace.decisions.may_break and not (effect or is_explicit)
    if is_unwanted or trace.library_calls is not None:
        raise effects.graph_break(name, function, args)
    makes_text = effect is Effect.PURE and type(expected) is str
    is_output = makes_text or effect in (Effect.OUTPUT, Effect.WRITES)
    is_unavoidable = (
        effect is Effect.CLOCK
        or (effect is Effect.DRAWS and sets_up_stream(name))
        or bool(callbacks)
    )
    use = HostUse(name, user_location(), is_explicit, is_output, is_unavoidable, callbacks)
    if (dear := trace.decisions.dear_calls.get((name, use.where))) and trace.may_break_here():
        raise type(dear)(dear.message, dear.where, dear.hint)
    trace.host_calls.append(use)
    callback = Callback(use, (function, args, kwargs), expected, written, effect, may_keep)
    given = callback.given
    del callback.given  # The program keeps the callback, and must not keep this call's arguments.
    if not effect:
        trace.unlisted_calls.append((use, given.handles))
    declared = (
        *callback.types,
        *(ArrayType(array.dims, array.dtype) for array in written),
        *[BOOL_SCALAR] * len(callback.lent),
        *([INDEX_SCALAR, OPAQUE] if callback.routes else []),
    )
    may_remember = effect in (None, Effect.WRITES)
    op = HostCall(name, callback, declared, may_remember=may_remember, borrows=callback.borrows)
    values = iter(emit(op, given.values).results)
    result = expectations.rebuild(expected, values)
    for array in written:
        array.write(next(values))
    # An array may not change in the runs where Python keeps its copy.
    for cell in given.arrays if callback.lent else ():
        cell.link(Allocation(-1), is_kept := next(values), exact=False)
        if any(scope.parameters and cell.key in scope.journal for scope in trace.scope.chain()):
            message = f"`{name}` keeps an array that the loop around it changes"
            refuse_if(is_kept, message, "keep a `.copy()` of it")
    holders = (item.holds_copies for item in given.handles if isinstance(item, Opaque))
    if given.copies or any(holders):
        for leaf in structures.nested(result):
            if isinstance(leaf, Opaque):
                leaf.holds_copies = True
    if any(isinstance(cause, int) for _, cause in callback.routes):  # The others are refusals.
        trace.exceptions.set_cause(TracedScalar(next(values), True), Opaque(next(values)))
        trace.exceptions.resume()
    return result
