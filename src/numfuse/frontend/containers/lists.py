"""The basic operations of a dynamic list. `polyfills.lists` adds the rest."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from numfuse.frontend.containers import iteration
from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.host.expectations import ExpectedArray
from numfuse.frontend.trace import current
from numfuse.frontend.values import slices
from numfuse.frontend.values.abstract_values import AbstractValue, Tree
from numfuse.frontend.values.convert import as_index, require, traced, truth
from numfuse.frontend.values.mixed import Number, Numbers, converted, promoted_dtype, types_of
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.texts import Letters
from numfuse.frontend.values.tracers import TracedScalar, python_int
from numfuse.frontend.values.wide_ints import Width
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.types import INDEX
from numfuse.ops import build


class DynamicList(ListStorage):
    __hash__ = None  # type: ignore[assignment]

    def __len__(self) -> int:
        length: int = python_int(self.size)
        return length

    def __iter__(self) -> Iterator[Any]:
        return iteration.Cursor(iteration.indexed(self))

    def _position(self, key: Any) -> Dim:
        index, size = as_index(current().call(operator.index, key)), self.size
        inside = build.all_of(build.at_most(-size, index), build.at_most(index, size - 1))
        require(inside, IndexError, f"{self.python_type.__name__} index out of range")
        return slices.from_start(index, size)

    def is_slice(self, key: Any) -> bool:
        if isinstance(key, slice) and self.python_type is collections.deque:
            raise TypeError("sequence index must be integer, not 'slice'")
        return isinstance(key, slice)

    def __getitem__(self, key: Any) -> Any:
        if self.is_slice(key):
            return self.part(*slices.sliced(key, self.size), self.python_type)
        return self.read(self._position(key))

    def __setitem__(self, key: Any, item: Any) -> None:
        if self.is_slice(key):
            raise self.unsupported("assigning to a slice")
        self.write(self._position(key), item)

    def append(self, item: Any) -> None:
        self.push([item])

    def drops_end(self, index: Any) -> bool:
        """Remove the item at `index` if that is plainly the first or the last."""
        is_end = type(index) is int and index in (0, -1)
        if is_end:
            self.drop(from_start=index == 0)
        return is_end

    def checked(self, key: Any) -> Any:
        return python_int(self._position(key))

    def clamped(self, key: Any) -> Any:
        """Where `insert` puts an item."""
        return python_int(slices.sliced(slice(current().call(operator.index, key)), self.size)[2])

    def write_at(self, position: Any, item: Any) -> None:
        self.write(as_index(position), item)

    def shift(self, start: Any, stop: Any, by: int) -> None:
        """Move these items one place up or down."""
        first, count = as_index(self.first) + as_index(start), as_index(stop) - as_index(start)
        self.move_rows(first, first + by, dims.maximum(count, 0))

    def converted(self, python_type: type) -> ListStorage:
        return self.part(0, 1, self.size, python_type)

    def copy(self) -> Any:
        made = self.converted(self.python_type)
        if self.limit is not None:
            made.limit = self.limit
        return made

    __copy__ = copy

    @property
    def maxlen(self) -> int | None:
        return self.limit

    def _refuse(self, *others: Any) -> NoReturn:
        raise self.unsupported("this operation")

    __mul__ = __rmul__ = __imul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __deepcopy__ = rotate = extendleft = _refuse


def _order(keys: Sequence[Any], reverse: bool) -> Any:
    return np.array(sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse), INDEX)


def _as_array(keys: Any) -> Any:
    """Real numbers in one dtype, if they compare there as they do in Python."""
    types: Sequence[Number] = ()
    abstract = keys.representation.item if isinstance(keys, ListStorage) else None
    if isinstance(abstract, Width):
        return keys.as_array(np.dtype(np.int64 if abstract.is_signed else np.uint64))
    if isinstance(abstract, Number | Numbers):
        types = abstract.types if isinstance(abstract, Numbers) else [abstract]
    elif isinstance(keys, list | tuple) and all(map(types_of, keys)):
        types = [one for key in keys for one in types_of(key)]
    if not types or (dtype := promoted_dtype(types)).kind == "c":
        return None
    if not all(one.fits(dtype) for one in types):
        return None
    if isinstance(keys, ListStorage):
        return keys.as_array(dtype)
    return traced([TracedScalar(converted(key, dtype)) for key in keys])


def _has_total_order(abstract: AbstractValue) -> bool:
    """Then every stable sort gives Python's order, which is not so with a NaN."""
    if isinstance(abstract, Tree):
        return abstract.layout.cls is tuple and all(map(_has_total_order, abstract.children))
    is_integer = isinstance(abstract, Number) and abstract.dtype.kind in "biu"
    return is_integer or isinstance(abstract, Letters | Width)


def needs_merging(keys: Any) -> bool:
    """Whether these are texts or tuples, which NumPy cannot sort but a merge sort can."""
    abstract = keys.representation.item if isinstance(keys, ListStorage) else None
    return isinstance(abstract, Tree | Letters) and _has_total_order(abstract)


def sorting_order(keys: Any, reverse: Any) -> Any:
    """The indexes that put these keys in the order that `sorted` gives."""
    count = as_index(current().call(len, keys))
    array = _as_array(keys) if type(reverse) is bool else None
    if array is None:
        return call_host(
            "sorted",
            _order,
            (keys, reverse),
            {},
            ExpectedArray((count,), INDEX),
            effect=Effect.PURE,
        )
    message = "Python's order for these keys depends on how it sorts, because one is NaN"
    refuse_if(truth(np.any(array != array)), message, "use `np.sort` or `np.argsort`")
    if not reverse:
        return np.argsort(array, kind="stable")
    return python_int(count - 1) - np.argsort(array[::-1], kind="stable")[::-1]
