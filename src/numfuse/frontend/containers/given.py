"""Reads the items of a dict or set that is passed in, from the arrays that `schemas.py` makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numfuse.frontend.containers import schemas
from numfuse.frontend.containers.schemas import Arrays, Fields, Many, Scalars, Schema
from numfuse.frontend.trace import current
from numfuse.frontend.values import copies
from numfuse.frontend.values.convert import as_index
from numfuse.frontend.values.mixed import Mixed, Number, picked, promoted_dtype
from numfuse.frontend.values.representations import Representation
from numfuse.frontend.values.texts import CODES, Text
from numfuse.frontend.values.tracers import Choice, TracedArray, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import TAG, DType
from numfuse.ops import build
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.tools import row

_FLOAT = np.dtype(np.float64)


class Given:
    """What a table held when the call began. `inner` makes the stand-in for a collection in it."""

    def __init__(
        self,
        schema: Many,
        entries: Value,
        rest: Value,
        representation: Representation,
        inner: Callable[[Given, Many, Any, Any], Any],
    ) -> None:
        self.schema, self.representation, self._inner = schema, representation, inner
        self._entries, self._rest = entries, rest
        self._codes = build.cast(rest, CODES[str])
        self.count: Dim = entries.shape[0] if schema.item else 0
        self.read_classes: set[type] = set()  # Of the mutable collections that have been read.

    def part(self, position: Dim, index: int) -> Any:
        """The key of an entry, or with index 1 its value."""
        schema: Any = self.schema.item
        parts = schema.parts if self.schema.name == "dict" else (schema,)
        if index == len(parts):
            return None
        columns = range(parts[0].width * index, schema.width)
        return self._read(parts[index], (row(self._entries, position, at) for at in columns))

    def member(self, schema: Many, start: Any, index: Any) -> Any:
        """An item of an inner collection."""
        if schema.item is None:
            raise IndexError(f"{schema.name} index out of range")
        first = as_index(start) + schema.item.width * as_index(index)
        words = (row(self._rest, first + at) for at in range(schema.item.width))
        return self._read(schema.item, words)

    def _read(self, schema: Schema, words: Iterator[Value]) -> Any:
        if isinstance(schema, Scalars):
            return _scalar([schemas.CLASSES[name] for name in schema.names], words)
        if isinstance(schema, Fields):
            return tuple(self._read(part, words) for part in schema.parts)
        start, length = next(words), next(words)
        if length.expression is None:
            length.low = 0
        if isinstance(schema, Arrays):
            return self._array(schema, start.dim, length.dim)
        if schema.name == "str":
            return Text(str, self._codes, start.dim, 1, length.dim)
        self.read_classes.add(schemas.COLLECTIONS[schema.name])
        made = self._inner(self, schema, python_int(start.dim), python_int(length.dim))
        return current().born(made)

    def _array(self, schema: Arrays, start: Dim, length: Dim) -> TracedArray:
        shape = (length if schema.length is None else schema.length, *schema.others)
        words = build.slice_axis(self._rest, 0, start, dims.product(shape))
        array = fresh(build.reshape(_number(words, np.dtype(schemas.CLASSES[schema.name])), shape))
        copies.hold(array, self.representation, is_copy=True)
        self.read_classes.add(np.ndarray)
        return array


def _number(words: Value, dtype: DType) -> Value:
    return build.cast(Bitcast(_FLOAT)(words) if dtype.kind == "f" else words, dtype)


def _scalar(classes: list[Any], words: Iterator[Value]) -> Any:
    tag, word = next(words) if len(classes) > 1 else None, next(words)
    types = [
        Number(np.dtype(cls), not issubclass(cls, np.generic))
        for cls in classes
        if cls is not type(None)
    ]
    values = [_number(word, one.dtype) for one in types]
    numbers = [one.holding(value) for one, value in zip(types, values, strict=True)]
    if tag is None:
        return numbers[0] if numbers else None
    number = numbers[0]
    if len(numbers) > 1:
        own, dtype = (
            build.cast(build.apply("minimum", tag, len(types) - 1), TAG),
            promoted_dtype(types),
        )
        shared = picked(own, [build.cast(value, dtype) for value in values])
        assert shared is not None
        number = Mixed(own, numbers, shared)
    if len(numbers) == len(classes):
        return number
    return Choice(build.cast(build.apply("equal", tag, len(types)), tag.dtype), [number, None])
