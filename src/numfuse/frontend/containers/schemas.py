"""Describes what a real dict or set holds, and converts it to arrays of 64-bit words.

A *schema* says what all the items have in common, and nothing of their number or their values. An
item has a fixed number of words. One of any length, such as a list, has its start and its length in
a second array, `rest`.

    {7: [1, 2], 9: [3]}      Fields(Scalars(int), Many(list, Scalars(int)))

    entries    [[7, 0, 2], [9, 2, 1]]
    rest       [1, 2, 3]

`given.py` reads the items in compiled code. `dispatch.native.conversion` does as `converted` does.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from numfuse.ir.types import INDEX, Array

_NUMPY = (
    *(np.int64, np.float64, np.int32, np.float32, np.int16, np.int8, np.bool_),
    *(np.uint64, np.uint32, np.uint16, np.uint8),
)
CLASSES: dict[str, Any] = {
    "int": int,
    "float": float,
    "bool": bool,
    **{f"numpy.{cls.__name__}": cls for cls in _NUMPY},
    "None": type(None),
}
COLLECTIONS: dict[str, Any] = {
    cls.__name__: cls for cls in (list, tuple, set, frozenset, dict, str)
}
_MOST_FIELDS, _DEEPEST = 16, 4
MOST_SEARCHED = 64  # Items of an inner set or dict, which has no hash table.


@dataclass(frozen=True)
class Scalars:
    """One word, which for a float is the bits of a float64. Several classes need a tag first."""

    names: tuple[str, ...]  # Of `CLASSES`, in that order.

    @property
    def width(self) -> int:
        return 1 + (len(self.names) > 1)


@dataclass(frozen=True)
class Fields:
    """A tuple of one length."""

    parts: tuple[Schema, ...]

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)


@dataclass(frozen=True)
class Many:
    """A collection. A dict's items are pairs, and a string's are code points."""

    name: str  # Of `COLLECTIONS`.
    item: Schema | None  # None if all are empty.
    is_short: bool = False  # Whether none is longer than `MOST_SEARCHED`.

    @property
    def width(self) -> int:
        return 2


@dataclass(frozen=True)
class Arrays:
    """Arrays in C order. Each element is a word, and the length is that of the first axis."""

    name: str  # Of `CLASSES`.
    length: int | None  # None if they differ in it.
    others: tuple[int, ...]  # The sizes of the other axes.

    @property
    def width(self) -> int:
        return 2


Schema: TypeAlias = Scalars | Fields | Many | Arrays
_LAYOUT = operator.attrgetter("dtype", "shape", "flags.c_contiguous")
_CODES = Scalars(("int",))


class _Mismatch(Exception):
    pass


def _members(collections: Sequence[Any]) -> list[Any]:
    if collections and isinstance(collections[0], dict):
        collections = list(map(dict.items, collections))
    return list(itertools.chain.from_iterable(collections))


def described(table: Any) -> Many | None:
    """None if no schema fits. The table is a dict or a set, and may be of a standard subclass."""
    is_dict = isinstance(table, dict)
    try:
        schema = Many(
            "dict" if is_dict else "set", _item(_members([table]), is_dict, not is_dict, 0)
        )
    except _Mismatch:
        return None
    return schema if converted(schema, table) else None


def _item(members: list[Any], is_pair: bool, is_key: bool, depth: int) -> Schema | None:
    if not members:
        return None
    if not is_pair:
        return _schema(members, is_key, depth)
    keys, values = (list(map(operator.itemgetter(at), members)) for at in (0, 1))
    return Fields((_schema(keys, True, depth), _schema(values, False, depth)))


def _schema(items: list[Any], is_key: bool, depth: int) -> Schema:
    classes = set(map(type, items))
    if classes.issubset(CLASSES.values()):
        return Scalars(tuple(name for name, cls in CLASSES.items() if cls in classes))
    cls = classes.pop()
    if cls is np.ndarray and not classes and not is_key:
        return _arrays_like(items)
    if classes or cls not in COLLECTIONS.values() or depth == _DEEPEST:
        raise _Mismatch
    if cls is str:
        return Many("str", _CODES)
    lengths = set(map(len, items))
    if cls is tuple and len(lengths) == 1 and 0 < (length := max(lengths)) <= _MOST_FIELDS:
        columns = (list(map(operator.itemgetter(at), items)) for at in range(length))
        return Fields(tuple(_schema(column, is_key, depth + 1) for column in columns))
    if is_key:
        raise _Mismatch
    is_hashed = cls not in (list, tuple)
    item = _item(_members(items), cls is dict, is_hashed, depth + 1)
    return Many(cls.__name__, item, is_hashed and max(lengths) <= MOST_SEARCHED)


def _arrays_like(arrays: list[Array]) -> Arrays:
    name, shapes = f"numpy.{arrays[0].dtype.type.__name__}", {array.shape for array in arrays}
    _require(name in CLASSES and () not in shapes)
    shape = arrays[0].shape
    return Arrays(name, shape[0] if len(shapes) == 1 else None, shape[1:])


def has_arrays(schema: Schema | None) -> bool:
    if isinstance(schema, Fields):
        return any(map(has_arrays, schema.parts))
    return has_arrays(schema.item) if isinstance(schema, Many) else isinstance(schema, Arrays)


def converted(schema: Many, table: Any) -> tuple[Array, Array] | None:
    """The entries and the rest, or None unless the table fits the schema.

    A NaN fits nowhere that Python would look for it by its identity.
    """
    rest: list[Array] = []
    try:
        entries = _rows(schema, _members([table]), rest)
    except (_Mismatch, OverflowError):
        return None
    return entries, np.concatenate([np.empty(0, INDEX), *rest])


def _rows(schema: Many, members: list[Any], rest: list[Array]) -> Array:
    if schema.item is None:
        _require(not members)
        return np.empty((0, 1), INDEX)
    return np.stack(_columns(schema.item, members, rest, keyed_parts(schema)), 1)


def keyed_parts(schema: Many) -> bool | tuple[bool, bool]:
    """Whether an item is a key, or for a pair whether each part is."""
    return (True, False) if schema.name == "dict" else schema.name in ("set", "frozenset")


def _require(holds: Any) -> None:
    if not holds:
        raise _Mismatch


def _columns(
    schema: Schema, items: list[Any], rest: list[Array], is_key: bool | tuple[bool, ...]
) -> list[Array]:
    if isinstance(schema, Scalars):
        return _scalars([CLASSES[name] for name in schema.names], items, bool(is_key))
    if isinstance(schema, Arrays):
        return _arrays(schema, items, rest)
    cls = tuple if isinstance(schema, Fields) else COLLECTIONS[schema.name]
    _require(set(map(type, items)) <= {cls})
    lengths = np.fromiter(map(len, items), INDEX, len(items))
    if isinstance(schema, Fields):
        _require((lengths == len(schema.parts)).all())
        keys = is_key if isinstance(is_key, tuple) else itertools.repeat(is_key)
        return [
            column
            for at, (part, own) in enumerate(zip(schema.parts, keys, strict=False))
            for column in _columns(part, list(map(operator.itemgetter(at), items)), rest, own)
        ]
    _require(not schema.is_short or (lengths <= MOST_SEARCHED).all())
    if cls is str:
        codes = np.frombuffer("".join(items).encode("utf-32-le", "surrogatepass"), "<u4")
        rows = codes.astype(INDEX)[:, None]
    else:
        rows = _rows(schema, _members(items), rest)
    starts = sum(map(len, rest)) + rows.shape[1] * (np.cumsum(lengths) - lengths)
    rest.append(rows.ravel())
    return [starts, lengths]


def _arrays(schema: Arrays, items: list[Any], rest: list[Array]) -> list[Array]:
    _require(set(map(type, items)) <= {np.ndarray})
    dtype = np.dtype(CLASSES[schema.name])
    for own, shape, is_dense in set(map(_LAYOUT, items)):
        _require(own == dtype and is_dense and shape and shape[1:] == schema.others)
        _require(schema.length in (None, shape[0]))
    lengths = np.fromiter(map(len, items), INDEX, len(items))
    elements = np.concatenate(items).ravel() if items else np.empty(0, dtype)
    starts = sum(map(len, rest)) + math.prod(schema.others) * (np.cumsum(lengths) - lengths)
    rest.append(_as_words(elements))
    return [starts, lengths]


def _scalars(classes: Sequence[Any], items: list[Any], is_key: bool) -> list[Array]:
    _require(set(map(type, items)).issubset(classes))
    if len(classes) == 1:
        return [_words(classes[0], items, is_key)]
    tags = np.fromiter(map(classes.index, map(type, items)), INDEX, len(items))
    words = np.empty(len(items), INDEX)
    for tag, cls in enumerate(classes):
        words[tags == tag] = _words(cls, list(itertools.compress(items, tags == tag)), is_key)
    return [tags, words]


def _words(cls: Any, items: list[Any], is_key: bool) -> Array:
    if cls is type(None):
        return np.zeros(len(items), INDEX)
    numbers = np.fromiter(items, cls, len(items))
    _require(not (is_key and np.isnan(numbers).any()))
    return _as_words(numbers)


def _as_words(numbers: Array) -> Array:
    if numbers.dtype.kind != "f":
        return numbers.astype(INDEX, copy=False)
    return numbers.astype(np.float64, copy=False).view(INDEX)
