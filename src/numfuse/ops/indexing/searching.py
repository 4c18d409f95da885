"""Binary search in a sorted array, as gathers."""

from __future__ import annotations

from typing import Any

from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX, kind_of
from numfuse.ops import build
from numfuse.ops.build import all_of, any_of, apply, repeat
from numfuse.ops.indexing import Gather


def _precedes(a: Value, b: Value) -> Value:
    """Whether sorting puts `a` strictly before `b`."""
    if kind_of(a.dtype) == "f":
        return all_of(apply("invert", apply("greater_equal", a, b)), apply("equal", a, a))
    if a.dtype.kind != "c":
        return apply("less", a, b)

    def keys(value: Value) -> list[Value]:
        parts = [apply("real", value), apply("imag", value)]
        return [*(apply("isnan", part) for part in parts), *parts]

    result = build.full(a.shape, False, BOOL)
    for mine, theirs in reversed(list(zip(keys(a), keys(b), strict=True))):
        is_tied = apply("invert", _precedes(theirs, mine))
        result = any_of(_precedes(mine, theirs), all_of(is_tied, result))
    return result


def insertion_points(
    table: Value, wanted: Value, side: str, within: tuple[Value, int] | None = None
) -> Value:
    """A binary search for all elements at once. It has no branch, so it runs in vectors.

    `within` narrows it to a part of the table for each element: the start and the length.
    """
    low, size = within or (build.full(wanted.shape, 0, INDEX), table.shape[0])

    def narrow(low: Value, half: Any) -> Value:
        probe = Gather()(table, build.add(low, half - 1))
        if side == "left":
            return build.select(_precedes(probe, wanted), build.add(low, half), low)
        return build.select(_precedes(wanted, probe), low, build.add(low, half))

    # Before step k, the answer is among the `(size >> k) + 1` places that start at `low`.
    if isinstance(size, int):
        for k in range(size.bit_length()):
            low = narrow(low, ((size >> k) + 1) // 2)
        return low

    def step(k: Value, low: Value) -> list[Value]:
        return [narrow(low, (apply("right_shift", size, k).dim + 1) // 2)]

    return repeat(build.bit_length(build.dim_value(size)).dim, [low], step)[0]
