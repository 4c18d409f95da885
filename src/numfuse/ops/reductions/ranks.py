"""The element of one rank in each of many short rows, by a sorting network.

A network is a fixed list of pairs of positions, each of which is put in order in its turn. For
three elements it is `(0, 2), (0, 1), (1, 2)`. It has no branches, so a vector can take a row in
each lane. The minima and maxima on which the wanted rank does not depend are never computed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from numfuse.ir.dims import Shape
from numfuse.ir.graph import Node, primitive
from numfuse.ir.shapes import static_size
from numfuse.ir.types import BOOL, Array, ArrayType, require
from numfuse.ops.elementwise import Elementwise, Select
from numfuse.ops.fusible import Cone, E, Elements, Fusible


def network(length: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange, as in Knuth's Algorithm 5.2.2M."""
    spans = [1 << power for power in reversed(range((length - 1).bit_length()))]
    for span in spans:
        rounds = [(span, 0), *((wider - span, span) for wider in spans if wider > span)]
        for gap, parity in rounds:
            yield from ((at, at + gap) for at in range(length - gap) if at & span == parity)


@primitive
class OrderStatistic(Fusible):
    """The element that sorting the last `axes` axes, as one, puts at `rank`.

    Their sizes are static. Only passes make it: see `passes.selections`.
    """

    is_total = True

    rank: int
    axes: int

    def infer(self, rows: ArrayType) -> ArrayType:
        length = static_size(rows.shape[-self.axes :]) or 0
        require(0 <= self.rank < length and rows.dtype.kind in "iuf", "a row lacks this rank")
        return rows.with_shape(rows.shape[: -self.axes])

    def reference(self, rows: Array) -> Array:
        stack, row = rows.shape[: -self.axes], rows.shape[-self.axes :]
        return np.sort(rows.reshape(*stack, static_size(row) or 0))[..., self.rank]

    def cone(self, node: Node, below: Cone) -> Cone:
        """Readers of several ranks then share one network, once LLVM has found it repeated."""
        length = static_size(node.operands[0].shape[-self.axes :]) or 0
        cost = length * (below.cost + 2 * length.bit_length())
        return below._replace(
            cost=cost, loads=length * below.loads, copies=below.copies * 4, flat=False
        )

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        rows, dtype = node.operands[0], node.result.dtype
        row: Any = rows.shape[-self.axes :]
        wires = [elements.at(rows, (*index, *at)) for at in itertools.product(*map(range, row))]

        def test(name: str, *operands: E) -> E:
            return elements.apply(Elementwise(name), operands, BOOL, node)

        def choose(*operands: E) -> E:
            return elements.apply(Select(), operands, dtype, node)

        def add(*operands: E) -> E:
            return elements.apply(Elementwise("add"), operands, dtype, node)

        number = functools.partial(elements.literal, dtype=dtype)
        # NaN goes through as infinity. It is the answer if too few elements are numbers.
        nans = [test("isnan", wire) for wire in wires if dtype.kind == "f"]
        if nans:
            wires = [choose(test("less", at, number(np.inf)), at, number(np.inf)) for at in wires]
        for low, high in network(len(wires)):
            pair = wires[low], wires[high]
            is_swapped = test("less", *reversed(pair))
            wires[low], wires[high] = choose(is_swapped, *reversed(pair)), choose(is_swapped, *pair)
        if not nans:
            return wires[self.rank]
        count = number(0)
        for nan in nans:
            count = choose(nan, add(count, number(1)), count)
        is_number = test("less", count, number(len(wires) - self.rank))
        return choose(is_number, wires[self.rank], number(np.nan))
