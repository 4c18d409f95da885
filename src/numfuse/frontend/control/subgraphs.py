"""Subgraph tracing: captures one call as a region, for a transform to rewrite and splice back.

For `grad(f)(x)` inside a compiled function:

    subgraph = Subgraph()
    own = subgraph.parameter(x)       a parameter of the region, whose operand is `x`
    subgraph.capture(body)            traces `f(own)`, and rolls back whatever it changes
    with spliced():                   the transform emits its rewrite of `subgraph.region`
        results = ...
    subgraph.finish(results)          puts the changes in force

If `f` does `stats.last = own.sum()`, that sum is one more result of the region, as at a join, and
`finish` assigns it. So a transform sees a pure function.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numfuse.frontend.control.escapes import drop_local_pools
from numfuse.frontend.control.joins import Join, Path
from numfuse.frontend.trace import current, refuse
from numfuse.ir.graph import Node, Region, Value, building
from numfuse.ir.types import ArrayType
from numfuse.ops import build
from numfuse.ops.tools import row
from numfuse.ops.views import View, Window


def _adopt(nodes: Sequence[Node]) -> None:
    scope = current().scope
    for node in nodes:
        for value in node.results:
            value.region = scope
    scope.nodes += nodes


@contextlib.contextmanager
def spliced() -> Iterator[None]:
    """Emit here, but without sharing nodes, which a transform may retract or give new bounds."""
    current().snapshot()
    with building(Region()) as region:
        yield
    _adopt(region.nodes)


def _first(batch: Value) -> Value:
    """The element for which a loop over the batch would have raised, or zeros if it has none."""
    zeros = build.zeros(batch.type.with_shape((1, *batch.shape[1:])))
    return row(build.concatenate([batch, zeros], 0), 0)


class Subgraph:
    """The region's results are its `outputs`, then whatever else outlives the call.

    That is what the call changed around it, and the part of its result that is not transformed.
    """

    def __init__(self) -> None:
        current().snapshot()
        self._join = Join()
        self._path = Path()
        self._path.scope.is_subgraph = True
        self.region: Region = self._path.scope
        self.start = self._path.scope.start
        self.operands: list[Value] = []
        self.outputs: list[Value] = []

    def parameter(self, operand: Value, type: ArrayType | None = None) -> Value:
        self.operands.append(operand)
        return self.region.parameter(type or operand.type)

    def capture(self, body: Callable[[], tuple[Sequence[Value], Any]]) -> None:
        """`body` returns the outputs, and any Python value for `finish` to hand back."""
        path = self._path
        try:
            with path.entered():
                outputs, path.result = body()
        except Exception:
            self._abandon()
            raise
        self.outputs = list(outputs)
        drop_local_pools(path)
        self._join.cover([path])
        with path.entered():
            self.region.results = [*outputs, *self._join.values(path)]

    def _abandon(self) -> None:
        """Whatever came before an exception has still happened, and its message may need it."""
        pairs = list(zip(self.region.parameters, self.operands, strict=True))
        pairs = [(own, _first(given) if given.ndim > own.ndim else given) for own, given in pairs]
        if any(parameter.type != operand.type for parameter, operand in pairs):
            return  # A custom derivative's sizes are parameters too.
        for parameter, operand in pairs:
            whole = Window.whole(operand.shape)
            parameter.producer = Node(View(whole.shape, whole.index), (operand,))
            parameter.producer.results = (parameter,)
            _adopt([parameter.producer])
        _adopt(self.region.nodes)
        for key, (slot, _) in self._path.scope.journal.items():
            current().assign(slot, self._path.states[key])

    def require_no_changes(self, what: str) -> None:
        for slot in self._path.changed_slots():
            name = f"`{slot.name}`" if hasattr(slot, "name") else "an array"
            raise refuse(
                f"{what} changes {name}, which is outside it",
                "return the new value, and store it afterwards",
            )

    def finish(self, results: Sequence[Value]) -> Any:
        """Put the call's changes in force, given what stands for the region's results."""
        return self._join.assign(results[len(self.outputs) : len(self.region.results)])
