"""Measures how far rounding can move each element of a result, by Monte Carlo arithmetic.

The graph is interpreted with a random error of a few units in the last place wherever compiled code
may round otherwise than NumPy. In `[1e8, 1e-3] * 2` nothing moves. A sum of `[1e8, -1e8, 1e-3]`
moves by about 1e-7, so the same difference is a fault in the first and rounding in the second.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numfuse.backends.reference import Reference
from numfuse.ir.graph import Effect, Node, Region
from numfuse.ir.interpreter import Interpreter
from numfuse.ir.types import OBJECT, Array, DType, is_bfloat16, kind_of
from numfuse.ops.elementwise import FUNCTIONS, Elementwise
from numfuse.ops.elementwise.markers import Scale

_MOST_ULPS = 4


def epsilon(dtype: DType) -> float:
    return 2.0**-7 if is_bfloat16(dtype) else float(np.finfo(dtype).eps)


def _is_reordered(node: Node) -> bool:
    return node.op.sums_products or node.op.combiner in ("add", "multiply", "logaddexp")


def _is_approximate(node: Node, is_loose: bool) -> bool:
    if not isinstance(node.op, Elementwise | Scale) or not FUNCTIONS[node.op.name].ulps:
        return False
    if kind_of(node.result.dtype) not in "fc":
        return False
    if node.operands[0].dtype.kind == "c":
        return is_loose or node.op.name not in ("add", "subtract")
    return node.op.name != "absolute" and (is_loose or FUNCTIONS[node.op.name].ulps > 0.5)


def may_round(region: Region, is_loose: bool) -> bool:
    """Whether compiled code could differ from NumPy at all."""
    return any(_is_reordered(node) or _is_approximate(node, is_loose) for node in region.walk())


def _are_counts(array: Array) -> bool:
    """Whole numbers that are so small that their sums are exact in any order."""
    if array.dtype.kind != "f":
        return False
    return bool((array == np.rint(array)).all() and abs(array).sum() * epsilon(array.dtype) < 1)


class _Jittering(Interpreter):
    def __init__(self, random: np.random.Generator, is_loose: bool) -> None:
        super().__init__()
        self._random, self._is_loose = random, is_loose

    def _moved(self, array: Array) -> Array:
        if kind_of(array.dtype) not in "fc":
            return array
        ulps = self._random.integers(-_MOST_ULPS, _MOST_ULPS + 1, (2, *array.shape), np.int8)
        steps = ulps[0] + 1j * ulps[1] if array.dtype.kind == "c" else ulps[0]
        factors = np.asarray(1 + epsilon(array.dtype) * steps).astype(array.dtype)
        return np.where(np.isfinite(array), array * factors, array)

    def step(self, node: Node) -> None:
        if node.op.effect is Effect.ORDERED and not node.op.is_collective:
            # Its effects must not happen again, so only one that gives no numbers can be passed.
            if any(value.dtype != OBJECT for value in node.results):
                raise LookupError("the result of a host call is not known")
            self.arrays.update({value: np.empty((), OBJECT) for value in node.results})
            return
        terms = node.operands[1:] if node.op.updates_base else node.operands
        exact = {value: self.arrays[value] for value in terms}
        is_sum = node.op.is_reduction and node.op.combiner == "add" and not node.op.sums_products
        with np.errstate(all="ignore"):
            if _is_reordered(node) and not (is_sum and all(map(_are_counts, exact.values()))):
                self.arrays.update({value: self._moved(array) for value, array in exact.items()})
            super().step(node)
            self.arrays.update(exact)
            if _is_approximate(node, self._is_loose):
                self.arrays[node.result] = self._moved(self.arrays[node.result])


class Jitter(Reference):
    """A back end that rounds differently on each run. If `is_loose`, plain arithmetic does too."""

    def __init__(self, is_loose: bool) -> None:
        self._random, self._is_loose = np.random.default_rng(0), is_loose

    def interpret(self, graph: Region, arguments: Sequence[Array]) -> list[Array]:
        return _Jittering(self._random, self._is_loose).run(graph, arguments)
