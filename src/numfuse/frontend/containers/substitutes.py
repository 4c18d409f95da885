"""Copies of arguments whose leaves are a region's parameters, and the way back for their changes.

They must be copies: in `grad(loss)(params, params)`, only the first is differentiated.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend.containers import trees
from numfuse.frontend.control.subgraphs import Subgraph
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import structures
from numfuse.frontend.values.abstract_values import identical
from numfuse.frontend.values.convert import traced
from numfuse.frontend.values.slots import before_change
from numfuse.frontend.values.storage import Cell, Step
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar, fresh
from numfuse.ir.graph import Value
from numfuse.ops import build


def like(item: Any, value: Value) -> Traced:
    """`value` as the kind of thing that `item` is: an array, a NumPy scalar or a Python number."""
    model = traced(item)
    if isinstance(model, TracedArray):
        return fresh(value, model.order if model.ndim == value.ndim else None)
    return fresh(value) if value.ndim else TracedScalar(value, model.is_python)


def _shared() -> CaptureError:
    return refuse(
        "the transformed function changes something that it reaches both through a "
        "differentiated or mapped argument and in another way",
        "pass a copy of it, or change a copy",
    )


class _Copy(Cell):
    """Stands for part of `original`, so it is out of date once that is written."""

    def __init__(self, value: Value, original: Cell, layout_known: bool) -> None:
        super().__init__(value, layout_known=layout_known)
        self.initial = value
        self.original: Cell | None = original
        self.expected = original.value

    def read(self, steps: Sequence[Step] = ()) -> Value:
        if self.original and self.original.value is not self.expected:
            raise _shared()
        return super().read(steps)


class Substitutes:
    """Use it while the subgraph is capturing."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph = subgraph
        self._arrays: list[tuple[TracedArray, TracedArray, _Copy]] = []
        self._containers: list[tuple[Any, Any, tuple[structures.Layout, list[Any]]]] = []
        self._originals: dict[int, tuple[Any, Any]] = {}
        # Each original's contents go by a parameter of their own, which shows if they are read.
        self._aliases: dict[Cell, tuple[Value, Value]] = {}
        self._unread: list[Value] = []

    def leaf(self, original: Traced, parameter: Value, axis: int | None = None) -> Traced:
        """What stands for `original`, or for one of its slices along `axis`."""
        if not isinstance(original, TracedArray) or (axis is not None and not parameter.ndim):
            return TracedScalar(parameter, original.is_python)
        for cell in (original.cell, *(twin for twin, _ in original.cell.twins())):
            if cell not in self._aliases:
                self._aliases[cell] = (cell.value, self._subgraph.parameter(cell.value))
                current().touch(cell)
                cell.value = self._aliases[cell][1]
        order = original.order
        is_known = original.cell.layout_known and original.is_dense(order)
        if axis is not None:
            is_known &= order[0] == axis
            order = tuple(at - (at > axis) for at in order if at != axis)
        stored = build.transpose(parameter, order)
        cell = _Copy(stored, original.cell, is_known or parameter.ndim < 2)
        cell.is_swapped = original.is_swapped
        copy = TracedArray.over(cell, order)
        copy.writeable, cell.read_only = original.writeable, not original.writeable
        self._arrays.append((original, copy, cell))
        return copy

    def tree(self, tree: Any, replacements: Mapping[int, Traced]) -> Any:
        """A copy of `tree`, with other leaves at these positions."""
        if not replacements:
            return tree
        leaves, structure = trees.flatten(tree)
        copy = structure.build([replacements.get(at, leaf) for at, leaf in enumerate(leaves)])
        pairs = zip(trees.nodes(tree), trees.nodes(copy), strict=True)
        made = [(old, new) for old, new in pairs if new is not old]
        self._originals.update({id(new): (new, old) for old, new in made})
        copies = {id(old): new for old, new in made if structures.is_container(new)}
        for old, new in made:
            if id(old) in copies:
                self._rebind(new, copies)
                if structures.is_mutable(type(new)):
                    self._containers.append((old, new, structures.split(new)))
        if not _reachable(list(filter(callable, trees.flatten(copy)[0]))).isdisjoint(copies):
            raise refuse(
                f"a function inside this {type(tree).__name__} refers back to it, so it would read "
                "arrays that are not the differentiated or mapped ones",
                "make that function a method, or pass it what it needs",
            )
        return copy

    def _rebind(self, container: Any, copies: Mapping[int, Any]) -> None:
        """After `self.step = self.fast_step`, the copy's `step` must be the copy's own method."""
        layout, values = structures.split(container)
        for at, old in enumerate(values):
            is_own = isinstance(old, MethodType) and id(old.__self__) in copies
            if is_own and structures.is_fillable(type(container)):
                values[at] = new = MethodType(old.__func__, copies[id(old.__self__)])
                self._originals[id(new)] = (new, old)
                structures.fill(container, layout, values)

    def call(self, function: Any, args: Any, kwargs: Any, leaves: Sequence[Any]) -> Any:
        """Call it on copies of its arguments, each with its own `leaves` in place of the old."""
        given = list(map(self.tree, [*args, *kwargs.values()], leaves))
        keywords = dict(zip(kwargs, given[len(args) :], strict=True))
        try:
            return current().call(function, *given[: len(args)], **keywords)
        except Exception:
            self.release()
            raise

    def written(self) -> list[tuple[TracedArray, Value]]:
        """After the call: each original whose substitute was written, and what that now holds."""
        counts = collections.Counter(original.cell for original, _, _ in self._arrays)
        found = []
        for original, copy, cell in self._arrays:
            if cell.value is not cell.initial or any(twin.dirty for twin, _ in cell.twins()):
                if counts[original.cell] > 1:
                    raise _shared()
                found.append((original, copy.value))
                cells = (original.cell, *(twin for twin, _ in original.cell.twins()))
                self._unread += [self._aliases[one][1] for one in cells if one in self._aliases]
        self.release()
        return found

    def release(self) -> None:
        """The call is over, so originals and substitutes may both be read freely."""
        for _, _, cell in self._arrays:
            cell.original = None
        for outer, (before, alias) in self._aliases.items():
            if outer.value is alias:
                outer.value = before

    def changed_containers(self) -> Iterator[tuple[Any, Any]]:
        for original, copy, (old_layout, old_values) in self._containers:
            layout, values = structures.split(copy)
            if layout != old_layout or not all(map(identical, old_values, values)):
                yield original, copy

    def write_back(self, others: Any) -> None:
        """Make the call's changes to the originals, which must not be among `others`."""
        for array, value in self.written():
            array.write(value)
        changed = list(self.changed_containers())
        reached = _reachable(others) if changed else set()
        counts = collections.Counter(id(original) for original, _, _ in self._containers)
        for original, copy in changed:
            if id(original) in reached or counts[id(original)] > 1:
                raise _shared()
            layout, values = structures.split(copy)
            values = [self._originals.get(id(value), (None, value))[1] for value in values]
            before_change(original)
            structures.fill(original, layout, values)

    def verify(self) -> None:
        """Once the region is complete: refuse if it read what a write should have reached."""
        region = self._subgraph.region
        used = {*region.results, *(value for node in region.nodes for value in node.uses)}
        if not used.isdisjoint(self._unread):
            raise _shared()


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _reachable(root: Any) -> set[int]:
    """The ids of what `root` holds, closes over or has read as a global."""
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        if id(item := pending.pop()) in found:
            continue
        found[id(item)] = item
        if isinstance(item, FunctionType):
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
            pending += map(item.__globals__.get, _global_names(item.__code__))
        elif isinstance(item, MethodType):
            pending += [item.__func__, item.__self__]
        elif isinstance(item, functools.partial):
            pending += [item.func, item.args, item.keywords]
        elif structures.is_container(item):
            pending += structures.split(item)[1]
    return set(found)
