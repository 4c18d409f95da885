"""Converts a list as `boundary.columns` does, by the native code that converts dicts and sets.

That code gives a row of words for each item. It serves for 64-bit numbers and tuples of them, in
a list or in a list of lists. Any other list, and one that does not fit, is left to Python.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numfuse.backends.codegen.runtime import cpython
from numfuse.dispatch.native.conversion import reader_for
from numfuse.frontend.boundary import columns
from numfuse.frontend.boundary.columns import Conversion, Fields, Rows, Schema
from numfuse.frontend.boundary.sources import Converted
from numfuse.frontend.containers import schemas

_NAMES = {schemas.CLASSES[name]: name for name in ("int", "float", "numpy.int64", "numpy.float64")}


def _leaves(schema: Schema) -> Iterator[Any]:
    if isinstance(schema, Fields) and schema.parts:
        for part in schema.parts:
            yield from _leaves(part)
    else:
        yield schema


def _in_words(schema: Any) -> schemas.Schema:
    if isinstance(schema, Rows):
        return schemas.Many("list", _in_words(schema.item))
    if isinstance(schema, Fields):
        return schemas.Fields(tuple(map(_in_words, schema.parts)))
    return schemas.Scalars((_NAMES[schema],))


def converter_for(schema: Schema) -> Callable[[list[Any]], Conversion]:
    """For lists that are expected to have this schema."""
    leaves = list(_leaves(schema.item if isinstance(schema, Rows) else schema))
    if not _NAMES.keys() >= set(leaves) or cpython.IS_FREE_THREADED:
        return columns.converted
    read = reader_for(Converted(0, schemas.Many("list", _in_words(schema)), most=math.inf))
    return functools.partial(_converted, read, schema, list(map(np.dtype, leaves)))


def _converted(
    read: Callable[[Any], Any], schema: Schema, dtypes: list[Any], items: list[Any]
) -> Conversion:
    """Where there are no items, any schema fits."""
    if (found := read(items)) is None:
        return columns.converted(items)
    made, (words, rest) = Conversion([]), found
    made.schema = schema
    if isinstance(schema, Rows):
        made.columns.append(words[:, 1].copy())
        made.rows.append(items[:])
        words = rest.reshape(-1, len(dtypes))
    made.columns += [np.ascontiguousarray(words[:, at]).view(one) for at, one in enumerate(dtypes)]
    return made
