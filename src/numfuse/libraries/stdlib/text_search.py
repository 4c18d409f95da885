"""Searching and ordering run-time texts, on values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values import texts
from numfuse.frontend.values.texts import Text
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value, located
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.indexing import Gather

_MOST_CODES = 4096  # In a table that a letter indexes.
_FEW_KEYS = 4


def _places(text: Text, part: Text) -> Dim:
    return dims.maximum(text.size - part.size + 1, 0)


def _occurs(text: Text, part: Text, at: Dim) -> Value:
    rest, last = text.part(at, part.size), part.size - 1
    if isinstance(last, int):
        return texts.begins_with(rest, part)

    def compare() -> list[Value]:
        """Testing both ends first leaves few branches for the processor to mispredict."""
        ends = [build.apply("equal", rest.at(end), part.at(end)) for end in (0, last)]
        return [texts.provided(build.all_of(*ends), lambda: texts.begins_with(rest, part))]

    return build.branch(build.at_most(0, last), compare, lambda: [build.constant(True)])[0]


def first_position(text: Text, part: Text, is_from_end: bool = False) -> Value:
    """Where `part` occurs, or -1."""
    count = _places(text, part)

    def step(index: Value, _: Value) -> list[Value]:
        at = count - 1 - index.dim if is_from_end else index.dim
        is_found = _occurs(text, part, at)
        return [build.apply("invert", is_found), build.select(is_found, at, -1)]

    return build.repeat_while(count, [build.constant(-1, INDEX)], step)[0]


def occurrences(text: Text, part: Text) -> Value:
    """How many there are that do not overlap."""

    def of_letter() -> list[Value]:
        are_equal = build.apply("equal", text.codes, part.at(0))
        return [build.reduce("add", build.cast(are_equal, INDEX))]

    def step(index: Value, total: Value, free: Value) -> list[Value]:
        at = index.dim
        is_found = texts.provided(build.at_most(free.dim, at), lambda: _occurs(text, part, at))
        return [
            build.add(total, build.cast(is_found, INDEX)),
            build.select(is_found, build.dim_value(at + part.size), free),
        ]

    def of_any() -> Sequence[Value]:
        return build.repeat(_places(text, part), [build.constant(0, INDEX)] * 2, step)[:1]

    return build.branch(texts.is_size(part.size, 1), of_letter, of_any)[0]


def ordering(left: Text, right: Text) -> Sequence[Value]:
    """Two integers that compare as the texts do: their first unequal codes, or their sizes."""
    if left.size == 1 and right.size == 1:
        return left.at(0), right.at(0)
    sizes = [build.dim_value(text.size) for text in (left, right)]

    def step(index: Value, *_: Value) -> list[Value]:
        codes = [build.cast(text.at(index.dim), INDEX) for text in (left, right)]
        is_tied = build.apply("equal", *codes)
        return [is_tied, *(build.select(is_tied, *pair) for pair in zip(sizes, codes, strict=True))]

    with located(lambda: None):  # As in `texts.begins_with`.
        return build.repeat_while(dims.minimum(left.size, right.size), sizes, step)


def _taken(table: Any, at: Value) -> Value:
    return Gather()(build.constant(table), build.cast(at, INDEX))


def position_among(text: Text, keys: Sequence[Any]) -> Value | None:
    """The position of an equal one among these constants, or -1. None if two share a digest."""
    places: dict[Any, int] = {key: at for at, key in enumerate(keys) if type(key) is text.kind}
    if text.size == 1:
        places = {key: at for key, at in places.items() if len(key) == 1}
        if (count := max(map(ord, places), default=0) + 2) < _MOST_CODES:
            table = np.full(count, -1, INDEX)
            table[list(map(ord, places))] = list(places.values())
            return _taken(table, build.apply("minimum", text.at(0), count - 1))
    if len(places) <= _FEW_KEYS:
        found = build.constant(-1, INDEX)
        for key, at in places.items():
            found = build.select(texts.are_equal(text, texts.as_text(key)), at, found)
        return found
    by_digest = {texts.digest_of(key): key for key in places}
    if len(by_digest) < len(places):
        return None
    digests, wanted = sorted(by_digest), texts.digest(text)
    low, count = build.constant(0, INDEX), len(digests)
    while count > 1:  # A bisection, for the last digest that is not above the one wanted.
        middle, count = build.add(low, count // 2), count - count // 2
        is_below = build.apply("less_equal", _taken(np.array(digests, INDEX), middle), wanted)
        low = build.select(is_below, middle, low)
    ordered = [by_digest[one] for one in digests]
    position = _taken(np.array([places[key] for key in ordered], INDEX), low)
    return build.select(texts.are_equal(text, texts.picked(ordered, low)), position, -1)
