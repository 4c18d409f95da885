"""`debug_nans`: follows a NaN among the results back to the line that made it.

A NaN that goes no further, as in the side of `np.where` that is not chosen, is no fault.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from numfuse.backends.protocol import Executable
from numfuse.frontend.program import Program
from numfuse.ir.changes import with_snapshots, write_back
from numfuse.ir.devices import DeviceArray
from numfuse.ir.exits import Progress, note_progress
from numfuse.ir.graph import Node
from numfuse.ir.interpreter import Interpreter
from numfuse.ir.location import Location, blame
from numfuse.ir.types import Array
from numfuse.ops.collectives import Constrain
from numfuse.ops.elementwise import Elementwise
from numfuse.passes.exits import attach_frame_states
from numfuse.reports.copies import on_host
from numfuse.reports.subject import parameter_names
from numfuse.reports.wording import short, source
from numfuse.transforms.inlining import inline_calls


@dataclass(eq=False)
class _Culprit:
    is_input: bool  # A NaN that the function made is the better answer, so those sort first.
    number: int
    what: str
    where: Location | None  # For an input, the line that first passed its NaN on.


_Guilt: TypeAlias = dict[_Culprit, Array]  # Which of an array's elements each has made NaN.


def _nans(array: Array) -> Array:
    return np.asarray(False if array.dtype.kind in "biuO" else array != array)


def _first(guilts: Iterable[_Guilt]) -> _Culprit | None:
    culprits = (culprit for guilt in guilts for culprit in guilt)
    return min(culprits, key=lambda culprit: (culprit.is_input, culprit.number), default=None)


class _Tracker(Interpreter):
    """Arrays pass through branches and loops as the same objects, so those need no rule."""

    def __init__(self) -> None:
        super().__init__()
        self._makers: dict[Node, _Culprit] = {}
        self._guilts: dict[int, tuple[weakref.ref[Array], _Guilt]] = {}  # By id.

    def accuse(self, array: Array, guilt: _Guilt) -> None:
        """The entry goes when the array does, so that its id can be used again."""
        guilts, key = self._guilts, id(array)
        guilts[key] = weakref.ref(array, lambda _: guilts.pop(key, None)), guilt

    def guilt(self, array: Array) -> _Guilt:
        return self._guilts[id(array)][1] if id(array) in self._guilts else {}

    def step(self, node: Node) -> None:
        operands = [self.arrays[value] for value in node.inputs]
        if node.op.mesh:  # A constraint, which only says where an array is kept.
            self.arrays[node.result] = operands[0]
            return
        super().step(node)
        for position, value in enumerate(() if node.regions else node.results):
            if (left := _nans(result := self.arrays[value])).any():
                guilt = {}
                for culprit, reached in self._spread(node, operands, position):
                    if (own := left & reached).any():
                        guilt[culprit], culprit.where = own, culprit.where or node.location
                left = functools.reduce(lambda rest, own: rest & ~own, guilt.values(), left)
                if left.any():
                    maker = self._maker(node)
                    guilt[maker] = left | guilt.get(maker, False)
                self.accuse(result, guilt)

    def _maker(self, node: Node) -> _Culprit:
        how = f"by `{node.op.title}`" if node.op.contents is None else "as a constant"
        new = _Culprit(False, len(self._makers), f"was made {how}", node.location)
        return self._makers.setdefault(node, new)

    def _spread(
        self, node: Node, operands: Sequence[Array], position: int
    ) -> Iterator[tuple[_Culprit, Any]]:
        """The elements of a result that each culprit among the operands' would reach alone."""
        guilts = list(map(self.guilt, operands))
        culprits = list(dict.fromkeys(culprit for guilt in guilts for culprit in guilt))
        op = node.op.map_dims(self.dim)
        for culprit in culprits:
            masks = [guilt.get(culprit, False) for guilt in guilts]
            if isinstance(op, Elementwise):
                yield culprit, functools.reduce(np.logical_or, masks)
            elif len(culprits) == 1 or op.effect or op.calls_library:
                yield culprit, True
            else:
                with np.errstate(all="ignore"):
                    alone: Any = op.reference(*map(_with_only, operands, masks))
                alone = alone if isinstance(alone, np.ndarray | np.generic) else alone[position]
                yield culprit, _nans(alone)


def _with_only(array: Array, mask: Any) -> Array:
    """With a number in place of every NaN outside the mask."""
    others = _nans(array) & ~np.asarray(mask)
    return np.where(others, np.ones((), array.dtype), array) if others.any() else array


def _error(culprit: _Culprit | None) -> FloatingPointError:
    if culprit is None:
        return FloatingPointError(
            "a result holds NaN only when compiled: look at `fast_math`, at sums that overflow, "
            "and at elements of `np.empty` that are never written"
        )
    message, where = f"the first NaN {culprit.what}", culprit.where
    if where:
        message += f"{', and was first used' if culprit.is_input else ''} at {short(where)}"
        message += f"\n    {source(where)}".rstrip()
    return blame(FloatingPointError(message), where)


def _after(results: Sequence[Array], error: BaseException) -> BaseException:
    """The call has finished, so the caller's objects get their changes as its arrays have."""
    note_progress(error, Progress(None, results))
    return error


def watching_for_nans(executable: Executable, program: Program) -> Executable:
    """Raises FloatingPointError if a result or a written argument holds a NaN."""
    graph = attach_frame_states(inline_calls(program.graph))
    has_effects = any(node.calls_host for node in graph.nodes)
    on_mesh = (node for node in graph.walk() if node.op.mesh)
    mapped = next((node for node in on_mesh if not isinstance(node.op, Constrain)), None)
    written = set(graph.writes.values())
    names = parameter_names(program)

    def interpreted(arguments: Sequence[Any]) -> tuple[list[Array], _Culprit | None]:
        tracker, arrays = _Tracker(), list(map(on_host, arguments))
        for at, array in enumerate(arrays):
            if _nans(array).any():
                name = f"`{names[at]}`" if at in names else "an input"
                culprit = _Culprit(True, at, f"came in with {name}", None)
                tracker.accuse(array, {culprit: _nans(array)})
        results = tracker.call(graph, arrays)
        return results, _first(map(tracker.guilt, results))

    def run_twice(arguments: Sequence[Any]) -> Sequence[Array]:
        before = [on_host(x).copy() if at in written else x for at, x in enumerate(arguments)]
        results = executable(arguments)
        if any(_nans(on_host(result)).any() for result in results):
            if mapped:  # The interpreter is one device.
                message = (
                    "a result holds NaN, which cannot be followed through `shard_map` or `pmap`"
                )
                raise _after(results, blame(FloatingPointError(message), mapped.location))
            raise _after(results, _error(interpreted(before)[1]))
        return results

    def run_once(arguments: Sequence[Any]) -> Sequence[Array]:
        """A host call must not be repeated, so the interpreter makes the only run."""
        given = with_snapshots(arguments, written)
        results, culprit = interpreted(given)
        results = [np.array(result, order="C") for result in results]
        for result, parameter in graph.writes.items():
            if isinstance(argument := arguments[parameter], DeviceArray):
                argument.assign(results[result])
            else:
                write_back(argument, given[parameter], results[result])
            results[result] = argument
        if culprit:
            raise _after(results, _error(culprit))
        return results

    return run_once if has_effects and not mapped else run_twice
