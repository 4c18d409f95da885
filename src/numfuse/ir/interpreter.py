"""Runs any graph with NumPy. What it computes is what the graph means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.exits import Progress, note_progress
from numfuse.ir.graph import Effect, Node, Primitive, Region, Value
from numfuse.ir.location import blame
from numfuse.ir.types import Array


class RegionPrimitive(Primitive):
    """An operation that runs regions."""

    runs_regions = True
    is_transparent = True

    def interpret(
        self, interpreter: Interpreter, regions: Sequence[Region], *operands: Array
    ) -> Sequence[Array]:
        raise NotImplementedError


class Interpreter:
    """Holds the arrays computed so far. No operation changes an array that it is given."""

    def __init__(self) -> None:
        self.arrays: dict[Value, Array] = {}
        self.progress: Progress | None = None  # As of the latest exit that it has reached.

    def dim(self, dim: Dim) -> Dim:
        return dims.wrapped(dims.substitute(dim, self._integer))

    def _integer(self, symbol: Symbol) -> int | None:
        return int(self.arrays[symbol]) if isinstance(symbol, Value) else None

    def call(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        """As `run`, for a whole call. An exception says how far it got."""
        try:
            return self.run(region, arguments)
        except BaseException as error:
            if self.progress:
                note_progress(error, self.progress)
            raise

    def run(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        self.arrays.update(zip(region.parameters, arguments, strict=True))
        for node in region.nodes:
            self.step(node)
        return [self.arrays[value] for value in region.results]

    def step(self, node: Node) -> None:
        op = node.op.map_dims(self.dim)
        operands = [self.arrays[value] for value in node.inputs]
        if op.state:
            saved = [self.arrays[value] for value in node.saved]
            self.progress = Progress(op.state.restore, saved) if op.state.restore else None
        results: Any
        if isinstance(op, RegionPrimitive):
            results = op.interpret(self, node.regions, *operands)
        elif op.effect is Effect.NONE:
            with np.errstate(all="ignore"):
                results = op.reference(*operands)
        else:
            try:
                results = op.reference(*operands)
            except Exception as error:
                raise blame(error, node.location)  # noqa: B904
        if isinstance(results, np.ndarray | np.generic):
            results = [results]
        self.arrays.update(zip(node.results, map(np.asarray, results), strict=True))


def interpret(region: Region, arguments: Sequence[Array]) -> list[Array]:
    return Interpreter().call(region, arguments)
