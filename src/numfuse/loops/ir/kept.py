"""Stores that leave some elements alone.

`a[i] = select(mask[i], 0, kept(a[i]))` means the same as it would with a plain load. But where the
choice falls on a `Kept`, nothing may be stored, so the CPU makes it a store of 0 under `mask[i]`.
A complex element has a mask for each of its two parts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from numfuse.ir.types import BOOL
from numfuse.loops.ir.expressions import Apply, Expression, Kept, Literal, Place, combined
from numfuse.loops.ir.program import Store
from numfuse.ops.elementwise import Bitcast, Elementwise, Select

ALWAYS, NEVER = Literal(True, BOOL), Literal(False, BOOL)
_PARTS = ("real", "imag")
_Part: TypeAlias = str | None  # One of those, or None for a real number.


def choose(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    if if_true is if_false or condition is ALWAYS:
        return if_true
    if condition is NEVER:
        return if_false
    if if_true is ALWAYS and if_false is NEVER:
        return condition
    return Apply(Select(), (condition, if_true, if_false), if_true.dtype)


def masks(store: Store) -> list[Expression] | None:
    """For each part of the element, when it is stored. None if all of it always is."""

    @functools.cache
    def mask(node: Expression, part: _Part, wanted: _Part) -> Expression:
        """Whether this part of the node is anything but the old contents of the `wanted` one."""
        match node:
            case Kept(place=place) if part == wanted and place.slot is store.place.slot:
                return NEVER if place.offset == store.place.offset else ALWAYS
            case Apply(op=Select(), operands=(condition, *choices)):
                return choose(condition, *(mask(choice, part, wanted) for choice in choices))
            case Apply(op=Elementwise("complex")) if part:
                return mask(node.operands[_PARTS.index(part)], None, wanted)
            case Apply(op=Elementwise("real" | "imag" as name)):
                return mask(node.operands[0], name, wanted)
            case Apply(op=Bitcast()):
                return mask(node.operands[0], part, wanted)
        return ALWAYS

    parts: Sequence[_Part] = _PARTS if store.value.dtype.kind == "c" else [None]
    found = [mask(store.value, part, part) for part in parts]
    return None if all(item is ALWAYS for item in found) else found


def _parts(value: Expression) -> list[Expression]:
    if value.dtype.kind != "c":
        return [value]
    return [Apply(Elementwise(name), [value], np.finfo(value.dtype).dtype) for name in _PARTS]


def masked(place: Place, value: Expression, conditions: Sequence[Expression]) -> Store:
    """A store of each part of the value where its condition holds."""
    parts = list(map(choose, conditions, _parts(value), _parts(Kept(place))))
    whole = Apply(Elementwise("complex"), parts, value.dtype) if len(parts) == 2 else parts[0]
    return Store(place, whole)


def changes(place: Place, before: Expression, after: Expression) -> Store:
    """A store of `after` where its bits are not those of `before`."""
    return masked(place, after, list(map(_differ, _parts(before), _parts(after))))


def differs(before: Expression, after: Expression) -> Expression:
    """Whether any bit does."""
    parts = map(_differ, _parts(before), _parts(after))
    return functools.reduce(functools.partial(combined, "bitwise_or"), parts)


def _differ(first: Expression, second: Expression) -> Expression:
    if first.dtype == BOOL:
        return combined("bitwise_xor", first, second)
    bits = np.dtype(f"u{first.dtype.itemsize}")
    pair = [x if x.dtype.kind in "iu" else Apply(Bitcast(bits), [x], bits) for x in (first, second)]
    return Apply(Elementwise("not_equal"), pair, BOOL)
