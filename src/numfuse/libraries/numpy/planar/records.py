"""Structured arrays, recarrays and their records. A field is a view of one plane, or of several."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.boundary.memory import view_at
from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import has_tracers, traced
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.planes import Field, fields_of
from numfuse.frontend.values.reconstruction import Applied, Constant, Rebuild
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.texts import Text
from numfuse.frontend.values.tracers import Traced, TracedArray, TracedScalar, python_int
from numfuse.ir.graph import Value
from numfuse.ir.types import DTYPES, Array, DType
from numfuse.libraries.numpy.bits import Reinterpreted
from numfuse.libraries.numpy.planar.arranging import blank, stacked
from numfuse.libraries.numpy.planar.arrays import (
    ENTRIES,
    ArrayModel,
    as_model,
    constant,
    examples,
    lowers,
    lowers_each,
    model_class,
    of_dynamic_list,
    view_of,
)
from numfuse.ops import build

_NARROWEST_WORD = 4  # With narrower ones, NumPy puts the fields together sooner.


class Records(ArrayModel):
    """The planes of one record are views too, with no axes of the array's."""

    kinds = "V"
    priority = 2

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return cls.dtype.names or ()

    @classmethod
    def own_attributes(cls) -> Collection[str]:
        has_them = cls.python_type not in (np.ndarray, np.void)
        return [name for name in cls.names() if has_them and not hasattr(cls.python_type, name)]

    @classmethod
    def made(cls, planes: Sequence[Any]) -> Any:
        for plane in planes:
            plane.cell.layout_known = False  # NumPy's fields lie between one another.
        return cls(tuple(planes))

    @classmethod
    def converted(cls, item: Any) -> ArrayModel:
        if not has_tracers(item):
            return as_model(constant(item, cls.dtype))
        if isinstance(item, ListStorage):
            return as_model(of_dynamic_list(item, cls.dtype))
        if type(item) is list:
            return stacked(cls, item)
        shape = () if isinstance(item, tuple) else _sized(item).dims
        made: Records = blank("empty", tuple(map(python_int, shape)), cls.dtype)
        made.store(..., item)
        return made

    def element(self, planes: Sequence[TracedArray]) -> Any:
        return Records.typed(self.dtype, self.dtype.type)(tuple(planes))

    def planes_of(self, name: str) -> tuple[Any, ...]:
        before = self.names()[: self.names().index(name)]
        start = sum(len(fields_of(self.dtype[other])) for other in before)
        return self.planes[start : start + len(fields_of(self.dtype[name]))]

    def column(self, name: str) -> Any:
        """A field as an array, even that of one record."""
        dtype, planes = self.dtype[name].base, tuple(map(view_of, self.planes_of(name)))
        if dtype in DTYPES:
            return planes[0]
        if dtype.names and self.python_type not in (np.ndarray, np.void):
            return Records.typed(np.dtype((np.record, dtype)), np.recarray)(planes)
        return model_class(dtype)(planes)

    def _name(self, key: Any) -> str | None:
        if self.is_scalar and (type(key) is int or isinstance(key, TracedScalar | np.integer)):
            self.example()[place := operator.index(key)]
            return self.names()[place]
        if type(key) is str and key not in self.names():
            self.example()[key]
            raise Unlowered  # It is a title.
        return key if type(key) is str else None

    def _subset(self, key: Any) -> Any:
        if type(key) is list and key and all(type(name) is str for name in key):
            found = self.example()[key]
            planes = tuple(view_of(plane) for name in key for plane in self.planes_of(name))
            return Records.typed(found.dtype, type(found))(planes)
        return None

    def example(self) -> Any:
        found = super().example()
        return found.view(np.recarray) if self.python_type is np.recarray else found

    def select(self, key: Any) -> Any:
        key = _spelled(key)
        if (name := self._name(key)) is not None:
            column = self.column(name)
            return column[()] if self.is_scalar and not column.ndim else column
        subset = self._subset(key)
        return super().select(key) if subset is None else subset

    def store(self, key: Any, value: Any) -> None:
        key = _spelled(key)
        if (name := self._name(key)) is not None:
            column = self.column(name)
            column[() if self.is_scalar and not column.ndim else ...] = value
        elif (subset := self._subset(key)) is not None and not self.is_scalar:
            subset.store(..., value)
        elif self.is_scalar or _has_model(key):
            raise Unlowered
        else:
            self._store_rows(key, value)

    def _store_rows(self, key: Any, value: Any) -> None:
        names = self.names()
        if isinstance(value, list | ListStorage) or not has_tracers(value):
            value = self.array_class().converted(value)
        if isinstance(value, Records):
            if len(value.names()) != len(names):
                np.empty((), self.dtype)[...] = np.empty((), value.dtype)
            if value.dtype == self.dtype:  # It may be these very planes, in another order.
                for plane, new in zip(self.planes, [p.copy() for p in value.planes], strict=True):
                    plane[self.key_for(plane, key)] = new
                return
            pairs = zip(names, value.names(), strict=True)
            if any(self.dtype[a].shape != value.dtype[b].shape for a, b in pairs):
                raise Unlowered
            parts = [value.column(name).__copy__() for name in value.names()]
        elif isinstance(value, tuple):
            if len(value) != len(names):
                np.empty(1, self.dtype)[0] = examples(tuple(value))
            parts = [self._cell(*pair) for pair in zip(names, value, strict=True)]
        elif any(field.dtype.shape for field in self.fields) and _sized(value).ndim:
            raise Unlowered
        else:
            parts = [value] * len(names)
        for name, part in zip(names, parts, strict=True):
            column = self.column(name)
            column[self.key_for(column, key)] = part

    def _cell(self, name: str, item: Any) -> Any:
        """An item of a tuple, converted for its field."""
        dtype = self.dtype[name]
        if getattr(item, "ndim", 0) > dtype.ndim:
            raise Unlowered
        made = current().call(np.empty, dtype.shape, dtype.base)
        made[()] = item
        return made

    def operate(self, function: Any, operands: Sequence[Any]) -> Any:
        if function is len and self.is_scalar:
            return len(self.names())
        return super().operate(function, operands)

    def read(self, name: str) -> Any:
        return self.select(name) if name in self.own_attributes() else super().read(name)

    def assign(self, name: str, value: Any) -> None:
        if name not in self.own_attributes():
            raise Unlowered
        self.store(name, value)

    def __iter__(self) -> Any:
        return iter(list(map(self.select, self.names()))) if self.is_scalar else super().__iter__()

    def _words(self, word: DType) -> Value:
        """The records' bytes, with one more axis for the words of each."""
        columns, end = [], 0
        ordered = sorted(zip(self.fields, self.planes, strict=True), key=lambda one: one[0].offset)
        for (dtype, offset), plane in ordered:
            columns.append(build.full((*self.dims, (offset - end) // word.itemsize), 0, word))
            shape = (*self.dims, math.prod(dtype.shape))
            flat = build.reshape(retype(plane.value, (*self.dims, *dtype.shape)), shape)
            columns.append(Reinterpreted(word).read(flat))
            end = offset + dtype.itemsize
        columns.append(
            build.full((*self.dims, (self.dtype.itemsize - end) // word.itemsize), 0, word)
        )
        return build.concatenate([one for one in columns if one.shape[-1]], self.ndim)

    def deconstruct(self, deconstructor: Any) -> Rebuild:
        sizes = (n for dtype, offset in self.fields for n in (dtype.base.itemsize, offset))
        width = math.gcd(8, self.dtype.itemsize, *sizes)
        if self.ndim and width >= _NARROWEST_WORD and deconstructor.may_pack(self.planes):
            words = deconstructor.operand(self._words(np.dtype(f"u{width}")))
            rows = Applied(
                np.ndarray.view, [words, Constant(self.dtype), Constant(self.python_type)]
            )
            return Applied(np.ndarray.squeeze, [rows, Constant(-1)])
        found = [deconstructor.plane(plane, is_copied=True) for plane in self.planes]
        form = Constant((self.dtype, self.fields, self.is_scalar, self.python_type is np.recarray))
        return Applied(_rebuilt, [form, *(parts[0] for parts in found), *found[0][1:]])


def _spelled(key: Any) -> Any:
    """With the names of fields as constants."""
    if type(key) is list:
        return list(map(_spelled, key))
    return key.concrete("the name of a field") if isinstance(key, Text) else key


def _has_model(key: Any) -> bool:
    return any(isinstance(part, ArrayModel) for part in (key if type(key) is tuple else [key]))


def _sized(item: Any) -> Any:
    return item if isinstance(item, ArrayModel) else traced(item)


def _rebuilt(form: tuple[DType, Sequence[Field], bool, bool], *arrays: Array) -> Any:
    """From the planes, after which come the inputs that the first of them may be a view of."""
    dtype, fields, is_scalar, is_recarray = form
    planes, first = arrays[: len(fields)], arrays[0]
    shape = first.shape[: first.ndim - fields[0][0].ndim]
    if any(np.may_share_memory(first, home) for home in arrays[len(fields) :]):
        strides = first.strides[: len(shape)]
        made = view_at(first, -fields[0][1], shape, strides, dtype, first.flags.writeable)
    else:
        made = np.zeros(shape, dtype)
        for field, plane in zip(fields, planes, strict=True):
            made.setfield(plane, *field)
    return made[()] if is_scalar else made.view(np.recarray) if is_recarray else made


def _recarray(records: Records) -> Any:
    return Records.typed(np.dtype((np.record, records.dtype)), np.recarray)(records.planes)


@lowers(Records, ".view")
def _view(a: Any, dtype: Any = None, *, type: Any = None) -> Any:
    if not isinstance(a, Records) or a.is_scalar:
        raise Unlowered
    if dtype is None and type is None:
        return a.mapped(view_of)
    if (dtype is None) == (type is None) or (type or dtype) is not np.recarray:
        raise Unlowered
    return _recarray(a.mapped(view_of))


@lowers(Records, ".item .tolist")
def _item(a: Any) -> Any:
    if not a.is_scalar or not all(a.dtype[name] in DTYPES for name in a.names()):
        raise Unlowered
    return tuple(a.select(name).item() for name in a.names())


@lowers(Records, "astype")
def _astype(a: Any, dtype: Any) -> Any:
    if getattr(a, "python_type", None) is not np.ndarray:
        raise Unlowered
    return model_class(dtype).converted(a)


def _new_recarray(shape: Any, dtype: Any) -> Any:
    return _recarray(blank("empty", shape, dtype))


def _from_arrays(arrayList: Any, dtype: Any = None, *, names: Any = None) -> Any:
    if type(arrayList) not in (list, tuple):
        raise Unlowered
    columns = list(map(_sized, arrayList))
    if len({column.ndim for column in columns}) != 1:
        raise Unlowered
    samples = [np.ones(1, column.dtype) for column in columns]
    kind = np.rec.fromarrays(samples, dtype, names=names).dtype
    if len({column.dims for column in columns}) != 1:
        raise Unlowered
    made = _new_recarray(tuple(map(python_int, columns[0].dims)), kind)
    for name, column in zip(made.names(), columns, strict=True):
        made.store(name, column)
    return made


ENTRIES |= {"rec.recarray": _new_recarray, "rec.fromarrays": _from_arrays}


@lowers_each(Records, "equal.operator not_equal.operator")
def _compare(name: str, a: Any, b: Any) -> Any:
    if not (isinstance(a, Records) and isinstance(b, Records) and a.dtype == b.dtype):
        raise Unlowered
    call, tests = current().call, []
    for field in a.names():
        same = call(operator.eq, a.column(field), b.column(field))
        tests.append(np.all(same, axis=tuple(range(-a.dtype[field].ndim, 0))))
    found = functools.reduce(operator.and_, tests)
    return found if name.startswith("equal") else ~found


def _keys(records: Records, names: Sequence[str]) -> list[Traced]:
    """The numbers by which records are ordered, the most significant first."""
    keys: list[Traced] = []
    for name in names:
        column = records.column(name)
        if records.dtype[name].shape or column.dtype.kind == "c":
            raise Unlowered
        if isinstance(column, Records):
            keys += _keys(column, column.names())
        elif column.dtype.kind in "US":
            keys += [column.planes[0][..., at] for at in range(column.planes[0].dims[-1])]
        else:
            keys.append(column.planes[0] - 1 if isinstance(column, ArrayModel) else column)
    return keys


@lowers(Records, "argsort")
def _argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None) -> Any:
    if not isinstance(a, Records) or a.ndim != 1 or a.python_type is not np.ndarray:
        raise Unlowered
    np.argsort(a.example(), axis, kind, order)
    first = [] if order is None else [order] if isinstance(order, str) else list(order)
    return np.lexsort(tuple(_keys(a, list(dict.fromkeys([*first, *a.names()])))[::-1]))


@lowers(Records, "sort")
def _sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None) -> Any:
    if not isinstance(a, Records):
        raise Unlowered
    return a.select(_argsort(Records.typed(a.dtype)(a.planes), axis, kind, order))


@lowers(Records, ".sort")
def _sort_in_place(a: Any, axis: Any = -1, kind: Any = None, order: Any = None) -> None:
    a.store(..., _sort(a, operator.index(axis), kind, order))
