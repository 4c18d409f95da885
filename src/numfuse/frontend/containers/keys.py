"""The keys of a hash table as 64-bit words, so that equal keys, and no others, have equal words.

All keys of one table have one *form*: a `Part`, or a tuple of forms. A part that only ever holds
integers is one word. Once it has held anything else it is two, a tag and a payload:

    1, True, 1.0, np.int8(1)      WHOLE, 1
    -0.0                          WHOLE, 0
    0.5, np.float32(0.5)          FRACTION, the bits of the float64
    None                          NONE, 0
    a linked object               POOLED plus the number of its pool, its handle

A date or a duration is one word, its count. All those in one part must have one unit.

A string's word is only a digest of it, so a table also compares the key that it finds.
"""

from __future__ import annotations

import enum
import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values import texts
from numfuse.frontend.values.abstract_values import identical
from numfuse.frontend.values.convert import value_of
from numfuse.frontend.values.mixed import picked, type_of_number
from numfuse.frontend.values.planes import DATE_TYPES, Planar, plane_of
from numfuse.frontend.values.structures import Reference
from numfuse.frontend.values.tracers import Choice
from numfuse.frontend.values.wide_ints import Wide, as_word
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, DType
from numfuse.ops import build
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.views import Window

_FLOAT, _UNSIGNED = np.dtype(np.float64), np.dtype(np.uint64)
_WHOLE, _FRACTION, _ABOVE_INT64, _NONE, _TEXT, _POOLED = range(6)
# CPython hashes a tuple by a variant of xxHash.
_XXHASH_PRIMES = 11400714785074694791, 14029467366897019727, 2870177450012600261
_LENGTH_SALT, _FOR_MINUS_ONE = 3527539, 1546275796


class Part(enum.Enum):
    INTEGER = enum.auto()
    TEXT = enum.auto()
    TAGGED = enum.auto()


@dataclass(frozen=True)
class Dated:
    dtype: DType


Form: TypeAlias = "Part | Dated | tuple[Form, ...]"


class Unlike(Exception):
    """No form covers these keys."""


def _is_tuple(key: Any) -> bool:
    cls: Any = type(key)
    return issubclass(cls, tuple) and cls.__eq__ is tuple.__eq__ and cls.__hash__ is tuple.__hash__


def _is_known_by_identity(key: Any) -> bool:
    cls: Any = isinstance(key, Reference) and key.python_type
    return cls and cls.__eq__ is object.__eq__ and cls.__hash__ is object.__hash__


def _is_date(key: Any) -> bool:
    return (key.python_type if isinstance(key, Planar) else type(key)) in DATE_TYPES


def _count_of(date: Any) -> Value:
    return value_of(date.planes[0] if isinstance(date, Planar) else plane_of(date, INDEX, 0), INDEX)


def form_of(key: Any) -> Form:
    if isinstance(key, Choice):
        return functools.reduce(joined, map(form_of, key.options))
    if _is_tuple(key):
        return tuple(map(form_of, key))
    if _is_date(key):
        return Dated(key.dtype)
    if key is None or isinstance(key, Wide) or _is_known_by_identity(key):
        return Part.TAGGED
    if texts.kind_of_text(key) and current().decisions.allows_texts:
        return Part.TEXT
    if not (number := type_of_number(key)) or number.dtype.kind not in "biuf":
        raise Unlike
    return Part.INTEGER if np.can_cast(number.dtype, INDEX) else Part.TAGGED


def joined(one: Form, other: Form) -> Form:
    if isinstance(one, Part) and isinstance(other, Part):
        return one if one is other else Part.TAGGED
    if isinstance(one, Dated) and one == other:
        return one
    if not (isinstance(one, tuple) and isinstance(other, tuple)) or len(one) != len(other):
        raise Unlike
    return tuple(map(joined, one, other))


def width(form: Form | None) -> int:
    if isinstance(form, tuple):
        return sum(map(width, form))
    return 2 if form is Part.TAGGED else 1


def words_of(key: Any, form: Form) -> list[Value]:
    """The form covers the key."""
    if isinstance(key, Choice):
        key.check_live()
        options = [words_of(option, form) for option in key.options]
        return [picked(key.tag, words) or words[0] for words in zip(*options, strict=True)]
    if isinstance(form, tuple):
        return [word for pair in zip(key, form, strict=True) for word in words_of(*pair)]
    if form is Part.INTEGER:
        return [build.cast(value_of(key), INDEX)]
    if isinstance(form, Dated):
        return [_count_of(key)]
    if isinstance(key, Reference):
        return [_word(_POOLED + list(current().pools).index(key.pool)), value_of(key.handle)]
    if texts.kind_of_text(key):
        digest = texts.digest(texts.as_text(key))
        return [digest] if form is Part.TEXT else [_word(_TEXT), digest]
    if isinstance(key, Wide):
        word, is_above = as_word(key)
        return [build.select(is_above, _word(_ABOVE_INT64), _word(_WHOLE)), word]
    return [_word(_NONE), _word(0)] if key is None else _tagged(value_of(key))


def _word(number: int) -> Value:
    return build.constant(number, INDEX)


def _tagged(value: Value) -> list[Value]:
    if value.dtype.kind != "f":
        word = build.cast(value, INDEX)
        if value.dtype != _UNSIGNED:
            return [_word(_WHOLE), word]
        return [
            build.select(build.apply("less", word, 0), _word(_ABOVE_INT64), _word(_WHOLE)),
            word,
        ]
    value = build.cast(value, _FLOAT)
    is_whole = build.all_of(
        build.apply("equal", build.apply("floor", value), value),
        build.apply("greater_equal", value, -(2.0**63)),
        build.apply("less", value, 2.0**64),
    )
    is_above = build.apply("greater_equal", value, 2.0**63)
    wrapped = build.select(is_above, build.subtract(value, 2.0**64), value)
    whole = build.cast(build.select(is_whole, wrapped, build.constant(0.0, _FLOAT)), INDEX)
    tag = build.select(is_above, _word(_ABOVE_INT64), _word(_WHOLE))
    return [
        build.select(is_whole, tag, _word(_FRACTION)),
        build.select(is_whole, whole, Bitcast(INDEX)(value)),
    ]


def has_nan(key: Any) -> Value:
    """A NaN or NaT equals nothing, and Python finds it again only by its identity."""
    return build.any_of(*_nans(key))


def _nans(key: Any) -> Iterator[Value]:
    if isinstance(key, Choice):
        for tag, option in enumerate(key.options):
            for flag in _nans(option):
                yield build.all_of(build.apply("equal", key.tag, tag), flag)
    elif isinstance(key, tuple):
        for part in key:
            yield from _nans(part)
    elif _is_date(key):
        yield build.apply("equal", _count_of(key), np.iinfo(INDEX).min)
    elif (number := type_of_number(key)) and number.dtype.kind == "f":
        yield build.apply("isnan", value_of(key))


def is_key(key: Any) -> bool:
    """Whether `==` finds it as hashing would. A duration equals an int that has another hash."""
    try:
        return not _has_dates(form_of(key))
    except Unlike:
        return False


def _has_dates(form: Form) -> bool:
    return any(map(_has_dates, form)) if isinstance(form, tuple) else isinstance(form, Dated)


def are_same(one: Any, other: Any) -> bool:
    """Whether they are sure to be."""
    if type(one) is type(other) is tuple:
        return len(one) == len(other) and all(map(are_same, one, other))
    if type(one) is type(other) is texts.Text:
        layouts = [(text.python_type, text.start, text.step, text.size) for text in (one, other)]
        return one.base is other.base and layouts[0] == layouts[1]
    return identical(one, other)


def are_exact(key: Any) -> bool:
    """Whether only equal keys have the same words as this one."""
    parts = key.options if isinstance(key, Choice) else key if isinstance(key, tuple) else None
    return not texts.kind_of_text(key) if parts is None else all(map(are_exact, parts))


def with_run_time_texts(key: Any) -> Any:
    """The same key, as one kind of item for a dynamic list, whichever strings it has."""
    if type(key) is tuple:
        return tuple(map(with_run_time_texts, key))
    if type(key) in (str, bytes):
        texts.wanted_at_run_time(key, if_data=True)
    is_text = texts.kind_of_text(key) and current().decisions.allows_texts
    return texts.as_text(key) if is_text else key


def python_hashes(words: Value, form: Form | None) -> Value | None:
    """What `hash` gives for the key in each row, if they hold only integers."""
    count = words.shape[0]
    columns = (
        build.view(words, Window.of((count,), [dims.axis(0), at])) for at in itertools.count()
    )
    try:
        return _python_hash(form or Part.INTEGER, columns)
    except Unlike:
        return None


def _python_hash(form: Form, columns: Iterator[Value]) -> Value:
    if form is Part.INTEGER:
        word = next(columns)
        return _unless_minus_one(build.apply("fmod", word, sys.hash_info.modulus), -2)
    if not isinstance(form, tuple) or not form:
        raise Unlike
    first, second, fifth = _XXHASH_PRIMES
    state: Any = fifth
    for part in form:
        lane = build.cast(_python_hash(part, columns), _UNSIGNED)
        state = build.add(build.multiply(lane, second), state)
        halves = build.apply("left_shift", state, 31), build.apply("right_shift", state, 33)
        state = build.multiply(build.apply("bitwise_or", *halves), first)
    state = build.add(state, len(form) ^ fifth ^ _LENGTH_SALT)
    return _unless_minus_one(build.cast(state, INDEX), _FOR_MINUS_ONE)


def _unless_minus_one(hashes: Value, instead: int) -> Value:
    is_error = build.apply("equal", hashes, -1)
    return build.select(is_error, build.full(hashes.shape, instead, INDEX), hashes)
