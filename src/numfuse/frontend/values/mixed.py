"""A number whose type depends on the path that ran.

After `best = 1e30` and a loop with `if x[i] < best: best = x[i]` over float32, `best` is the Python
float 1e30 or a float32. It is a tagged union of the two, with one more value, `shared`, which is
the number converted to their promoted dtype. NumPy would convert 1e30 to float32 to compare it, so
the loop reads `shared` alone. The tag is dead code unless something can tell the types apart.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numfuse.frontend.silence import silenced
from numfuse.frontend.values.convert import is_number, is_python_number, python_scalar
from numfuse.frontend.values.tracers import PYTHON_TYPES, Choice, TracedScalar
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, TAG, Array, DType, arithmetic_dtype, kind_of
from numfuse.ops import build


class Mixed(Choice):
    """A choice of numbers. Whichever it is, `shared` is that number cast to its own dtype."""

    def __init__(self, tag: Value, options: Sequence[Any], shared: Value) -> None:
        super().__init__(tag, options)
        self.shared = shared


def cast_constant(number: Any, dtype: DType) -> Array:
    with np.errstate(all="ignore"), silenced():
        return np.asarray(number).astype(dtype)


@dataclass(frozen=True)
class Number:
    """The type of a number. With `bits`, it stands for the one number `constant`."""

    dtype: DType
    is_python: bool
    bits: bytes | None = None
    constant: Any = field(default=None, compare=False)

    @property
    def opened(self) -> Number:
        return Number(self.dtype, self.is_python)

    @property
    def example(self) -> Any:
        if self.bits is not None:
            return self.constant
        return (PYTHON_TYPES[self.dtype.kind] if self.is_python else self.dtype.type)(1)

    def fits(self, dtype: DType) -> bool:
        """Whether `dtype` holds every such number exactly."""
        if self.bits is not None:
            own, held = np.asarray(self.constant).item(), cast_constant(self.constant, dtype).item()
            return bool(own == held or (own != own and held != held and type(own) is type(held)))
        is_rounded = self.dtype.kind in "iu" and self.dtype.itemsize == 8 and dtype.kind in "fc"
        return bool(np.can_cast(self.dtype, dtype)) and not is_rounded

    def holding(self, value: Value) -> Any:
        return python_scalar(value) if self.is_python else TracedScalar(value)

    def rank(self) -> tuple[Any, ...]:
        """The type that a loop is likeliest to settle on comes first: see `passes.versioning`."""
        width = "cfiub".index(kind_of(self.dtype)), -self.dtype.itemsize
        return self.is_python, self.bits is not None, width, self.dtype.name, self.bits or b""


def type_of_number(item: Any) -> Number | None:
    """None unless `item` is one number that a run-time value can hold."""
    if not is_number(item) or (type(item) is int and not -(2**63) <= item < 2**63):
        return None
    if isinstance(item, TracedScalar):
        return Number(item.dtype, item.is_python)
    array = np.asarray(item)
    return Number(array.dtype, is_python_number(item), array.tobytes(), item)


def options_of(item: Any) -> Sequence[Any]:
    return item.options if isinstance(item, Mixed) else (item,)


def types_of(item: Any) -> list[Number]:
    """The type of each option. There are none if `item` is no number."""
    return [found for option in options_of(item) if (found := type_of_number(option))]


def promoted_dtype(types: Sequence[Number]) -> DType:
    """As NumPy promotes, except that a Python int is weak only where it is sure to fit."""
    strong = [one.dtype for one in types if not one.is_python] or [one.dtype for one in types]
    weak = [one for one in types if one.is_python]
    try:
        dtype = np.result_type(*strong, *(one.opened.example for one in weak))
    except TypeError:  # bfloat16 has no promotion with some dtypes.
        dtype = np.result_type(*(arithmetic_dtype(one.dtype) for one in types))
    if dtype.kind in "iu" and not all(one.fits(dtype) for one in weak):
        return np.result_type(dtype, INDEX)
    return dtype


def picked(tag: Value, values: Sequence[Value | None]) -> Value | None:
    """`values[tag]`, where None is for a tag that does not matter."""
    found = None
    for at, value in reversed(list(enumerate(values))):
        if value is not None and found is not None and value is not found:
            found = build.select(build.apply("equal", tag, at), value, found)
        elif value is not None:
            found = value
    return found


def retagged(tag: Value, tags: Sequence[Value]) -> Value:
    """`tags[tag]`."""
    if [build.known(new) for new in tags] == list(range(len(tags))):
        return tag
    return picked(tag, tags) or tag


def converted(item: Any, dtype: DType, among: Iterable[Number] | None = None) -> Value:
    """A number cast to `dtype`, with no check. With `among`, only options of those types matter."""
    if isinstance(item, TracedScalar):
        return build.cast(item.value, dtype)
    if not isinstance(item, Mixed):
        return build.constant(cast_constant(item, dtype))
    item.check_live()
    types, shared = types_of(item), item.shared
    if among is None:
        if dtype == shared.dtype or all(one.fits(shared.dtype) for one in types):
            return build.cast(shared, dtype)
        among = types
    wanted = {one.opened for one in among}
    values = [
        converted(option, dtype) if one.opened in wanted else None
        for option, one in zip(item.options, types, strict=True)
    ]
    return picked(item.tag, values) or build.constant(0, dtype)


def promoted(item: Any) -> Any:
    """A number of one type in place of a mixed one, for what can have only one."""
    if not isinstance(item, Mixed):
        return item
    types = types_of(item)
    common = Number(promoted_dtype(types), all(one.is_python for one in types))
    return common.holding(converted(item, common.dtype))


@dataclass(frozen=True)
class Numbers:
    """The abstract value of a mixed number. Its phis are the tag, then one of each of `dtypes`."""

    types: tuple[Number, ...]

    @staticmethod
    def of(types: Sequence[Number]) -> Number | Numbers:
        """The narrowest abstract value that covers them all, with each type once."""
        found: dict[Number, Number] = {}
        for one in types:
            found[one.opened] = one if found.get(one.opened, one) == one else one.opened
        if len(found) == 1:
            return types[0].opened
        # A constant float saves nothing beside a value of its dtype, and may cost another pass.
        # An infinity or a NaN may be a sentinel, which `is` has to recognise.
        held = [one.dtype for one in found.values() if one.bits is None and one.dtype.kind in "fc"]
        kept = (
            one.opened if one.dtype in held and np.isfinite(one.example) else one
            for one in found.values()
        )
        return Numbers(tuple(sorted(kept, key=Number.rank)))

    @functools.cached_property
    def dtypes(self) -> list[DType]:
        """That of `shared` comes first. A constant needs no value."""
        own = (one.dtype for one in self.types if one.bits is None)
        return list(dict.fromkeys([promoted_dtype(self.types), *own]))

    def phi_operands(self, item: Any) -> list[Value]:
        """For what is no number, they hold anything."""
        if not (types := types_of(item)):
            return [build.constant(0, dtype) for dtype in (TAG, *self.dtypes)]
        positions = [one.opened for one in self.types]
        tags = [build.constant(positions.index(one.opened), TAG) for one in types]
        shared, *others = self.dtypes
        values = [retagged(item.tag, tags) if isinstance(item, Mixed) else tags[0]]
        values.append(converted(item, shared))
        for dtype in others:
            among = [one for one in types if one.dtype == dtype]
            values.append(converted(item, dtype, among) if among else build.constant(0, dtype))
        return values

    def elements(self, tags: Value, phis: Iterator[Value], dtype: DType) -> Value:
        """Arrays of the phis as one array, given that no number in it is wider than `dtype`."""
        held = {own: next(phis) for own in self.dtypes}
        if dtype == self.dtypes[0] and all(np.can_cast(own, dtype) for own in held):
            return held[dtype]
        columns = {own: build.cast(held[own], dtype) for own in held if np.can_cast(own, dtype)}
        found = picked(tags, [columns.get(one.dtype) for one in self.types])
        return found or build.full(tags.shape, 0, dtype)

    def filled(self, tag: Value, phis: Iterator[Value]) -> Any:
        held = {dtype: next(phis) for dtype in self.dtypes}
        options = [
            one.holding(held[one.dtype]) if one.bits is None else one.constant for one in self.types
        ]
        known, shared = build.known(tag), next(iter(held.values()))
        return Mixed(tag, options, shared) if known is None else options[int(known)]
