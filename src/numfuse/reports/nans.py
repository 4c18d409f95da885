"""`debug_nans`: follows a NaN among the results back to the line that made it.

A NaN that goes no further, as in the side of `np.where` that is not chosen, is no fault.
"""

from __future__ import annotations

import functools
import linecache
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numfuse.backends.protocol import Executable
from numfuse.capture.program import Program
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Effect, Node
from numfuse.ir.interpreter import Interpreter
from numfuse.ir.location import Location, blame
from numfuse.ir.types import Array
from numfuse.ops.collectives import Constrain, OnMesh
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.sources import Constant
from numfuse.reports.copies import on_host
from numfuse.reports.subject import parameter_names
from numfuse.reports.wording import operation_name, short
from numfuse.transforms.inlining import inline_calls


class _Culprit(NamedTuple):
    is_input: bool  # A NaN that the function made is the better answer, so those sort first.
    moment: int
    what: str
    where: Location | None


def _nans(array: Array) -> Array:
    return np.asarray(False if array.dtype.kind in "biuO" else array != array)


class _Tracker(Interpreter):
    """Arrays pass through branches and loops as the same objects, so those need no rule."""

    def __init__(self) -> None:
        super().__init__()
        self._moment = 0
        self._culprits: dict[int, tuple[weakref.ref[Array], _Culprit]] = {}

    def accuse(self, array: Array, culprit: _Culprit) -> None:
        self._culprits[id(array)] = weakref.ref(array), culprit

    def first(self, arrays: Sequence[Array]) -> _Culprit | None:
        found = ((array, self._culprits.get(id(array))) for array in arrays)
        live = (entry[1] for array, entry in found if entry and entry[0]() is array)
        return min(live, key=lambda culprit: culprit[:2], default=None)

    def step(self, node: Node) -> None:
        operands = [self.arrays[value] for value in node.operands]
        if isinstance(node.op, Constrain):  # It only says where an array is kept.
            self.arrays[node.result] = operands[0]
            return
        super().step(node)
        self._moment += 1
        for result in () if node.regions else (self.arrays[value] for value in node.results):
            if _nans(result).any():
                culprit = self.first(operands)
                if culprit is None or (culprit.is_input and _has_new_nans(node, result, operands)):
                    is_constant = isinstance(node.op, Constant)
                    what = "as a constant" if is_constant else f"by `{operation_name(node)}`"
                    culprit = _Culprit(False, self._moment, f"was made {what}", node.location)
                self.accuse(result, culprit._replace(where=culprit.where or node.location))


def _has_new_nans(node: Node, result: Array, operands: Sequence[Array]) -> bool:
    """Whether an elementwise operation has a NaN where none of its operands has."""
    if not isinstance(node.op, Elementwise):
        return False
    return bool(np.any(_nans(result) & ~functools.reduce(np.logical_or, map(_nans, operands))))


def _error(culprit: _Culprit | None) -> FloatingPointError:
    if culprit is None:
        return FloatingPointError(
            "a result holds NaN only when compiled: look at `fast_math`, at sums that overflow, "
            "and at elements of `np.empty` that are never written"
        )
    message, where = f"the first NaN {culprit.what}", culprit.where
    if where:
        message += f"{', and was first used' if culprit.is_input else ''} at {short(where)}"
        message += f"\n    {linecache.getline(where.file, where.line).strip()}".rstrip()
    return blame(FloatingPointError(message), where)


def watching_for_nans(executable: Executable, program: Program) -> Executable:
    """Raises FloatingPointError if a result or a written argument holds a NaN."""
    graph = inline_calls(program.graph)
    has_effects = any(node.effect is Effect.ORDERED for node in graph.nodes)
    on_mesh = (node for node in graph.walk() if isinstance(node.op, OnMesh))
    mapped = next((node for node in on_mesh if not isinstance(node.op, Constrain)), None)
    written = set(graph.writes.values())
    names = parameter_names(program)

    def interpreted(arguments: Sequence[Any]) -> tuple[list[Array], _Culprit | None]:
        tracker, arrays = _Tracker(), list(map(on_host, arguments))
        for at, array in enumerate(arrays):
            if _nans(array).any():
                name = f"`{names[at]}`" if at in names else "an input"
                tracker.accuse(array, _Culprit(True, 0, f"came in with {name}", None))
        results = tracker.run(graph, arrays)
        return results, tracker.first(results)

    def run_twice(arguments: Sequence[Any]) -> Sequence[Array]:
        before = [on_host(x).copy() if at in written else x for at, x in enumerate(arguments)]
        results = executable(arguments)
        if any(_nans(on_host(result)).any() for result in results):
            if mapped:  # The interpreter is one device.
                message = (
                    "a result holds NaN, which cannot be followed through `shard_map` or `pmap`"
                )
                raise blame(FloatingPointError(message), mapped.location)
            raise _error(interpreted(before)[1])
        return results

    def run_once(arguments: Sequence[Any]) -> Sequence[Array]:
        """A host call must not be repeated, so the interpreter makes the only run."""
        results, culprit = interpreted(arguments)
        results = [np.array(result, order="C") for result in results]
        for result, parameter in graph.writes.items():
            if isinstance(argument := arguments[parameter], DeviceArray):
                argument.assign(results[result])
            else:
                argument[...] = results[result]
            results[result] = argument
        if culprit:
            raise _error(culprit)
        return results

    return run_once if has_effects and not mapped else run_twice
