"""The functions that only make, copy or move whole elements, and so treat each plane alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.python.models import Model
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import (
    as_shape,
    asarray,
    planar_constant,
    traced,
)
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.planes import (
    DATE_TYPES,
    family_of,
)
from numfuse.frontend.values.structures import nested
from numfuse.frontend.values.tracers import (
    TracedArray,
    TracedScalar,
    python_int,
)
from numfuse.ir.types import DType
from numfuse.libraries.numpy import creation
from numfuse.libraries.numpy.planar.arrays import (
    ArrayModel,
    as_model,
    examples,
    lowers,
    lowers_each,
    model_class,
    of_dynamic_list,
    view_of,
)


@lowers_each(ArrayModel, "shape size ndim")
def _measure(name: str, a: Any) -> Any:
    return as_model(a).read(name)


@lowers(ArrayModel, "result_type")
def _result_type(*items: Any) -> Any:
    return np.result_type(*examples(items))


@lowers_each(
    ArrayModel,
    """reshape transpose swapaxes moveaxis squeeze expand_dims flip flipud fliplr roll repeat tile
    take delete .reshape .transpose .flatten""",
)
def rearranged(name: str, a: Any, /, *args: Any, **kwargs: Any) -> Any:
    model, others = as_model(a), nested((args, kwargs))
    has_models = any(isinstance(one, Model) for one in others)
    if has_models or "out" in kwargs or any(field.dtype.shape for field in model.fields):
        raise Unlowered
    if model.is_scalar or (name == "take" and len(args) > 2):
        raise Unlowered
    if name[0] == ".":
        return model.mapped(lambda plane: getattr(plane, name[1:])(*args, **kwargs))
    return model.mapped(lambda plane: view_of(getattr(np, name)(plane, *args, **kwargs)))


@lowers(ArrayModel, ".copy")
def _copy_method(a: Any) -> Any:
    if a.is_scalar and isinstance(a.planes[0], TracedScalar):
        return a
    planes = [plane.copy() for plane in a.planes]
    return type(a).made(planes) if a.is_scalar else a.like(planes, is_new=True)


@lowers(ArrayModel, "copy")
def _copy(a: Any) -> Any:
    return array(a)


@lowers(ArrayModel, "array")
def array(object: Any, dtype: Any = None, *, copy: Any = True) -> Any:
    if isinstance(object, ListStorage) and copy is not False:
        return of_dynamic_list(object, dtype)
    if dtype is None:
        dtype = np.array(examples(object)).dtype
    if copy is not True and copy is not None:
        raise Unlowered
    if isinstance(object, ArrayModel) and not family_of(np.ndarray, np.dtype(dtype)):
        return asarray(object.call("astype", (dtype,), {}))
    cls = model_class(dtype)
    if copy is None and isinstance(object, ArrayModel) and object.dtype == cls.dtype:
        if type(object) is cls or isinstance(object.planes[0], TracedArray):
            return object if type(object) is cls else cls(tuple(map(view_of, object.planes)))
    return cls.converted(object)


@lowers_each(ArrayModel, "asarray asanyarray")
def _asarray(name: str, a: Any, dtype: Any = None) -> Any:
    if name == "asanyarray" and isinstance(a, ArrayModel) and not a.is_scalar:
        if dtype is not None:
            raise Unlowered
        return a
    return array(a, dtype, copy=None)


def blank(name: str, shape: Any, dtype: Any) -> Any:
    cls, sizes = model_class(dtype), tuple(map(python_int, as_shape(shape)))
    make = creation.empty if name == "empty" else creation.zeros
    made = cls.made([make((*sizes, *one.dtype.shape), one.dtype.base) for one in cls.fields])
    if name == "ones":
        made.store(..., planar_constant(np.ones((), dtype)))
    return made


lowers_each(ArrayModel, "zeros empty ones")(blank)


@lowers(ArrayModel, "full")
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    if isinstance(fill_value, tuple | list):
        raise Unlowered
    made = blank("empty", shape, as_model(fill_value).dtype if dtype is None else dtype)
    made.store(..., type(made).converted(fill_value))
    return made


@lowers_each(ArrayModel, "zeros_like empty_like ones_like")
def _blank_like(name: str, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    like = as_model(a) if isinstance(a, (ArrayModel, *DATE_TYPES)) else traced(a)
    first: Any = like.planes[0] if isinstance(like, ArrayModel) else like
    if like.python_type is not np.ndarray or first.order != tuple(range(first.ndim)):
        raise Unlowered
    sizes = tuple(map(python_int, like.dims)) if shape is None else shape
    make = getattr(np, name.removesuffix("_like"))
    return current().call(make, sizes, like.dtype if dtype is None else dtype)


@lowers(ArrayModel, "full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    made = _blank_like("empty_like", a, dtype)
    if isinstance(fill_value, tuple | list):
        raise Unlowered
    made[...] = type(made).converted(fill_value) if isinstance(made, ArrayModel) else fill_value
    return made


@lowers(ArrayModel, ".fill")
def _fill(a: Any, value: Any, /) -> None:
    if not isinstance(a, ArrayModel) or np.ndim(examples(value)):
        raise Unlowered
    a.example().fill(examples(value))
    a.store(..., value)


def unified(items: Sequence[Any], dtype: DType) -> tuple[Any, list[ArrayModel]]:
    cls = model_class(dtype)
    return cls, [one if type(one) is cls else cls.converted(one) for one in items]


@lowers(ArrayModel, "concatenate")
def concatenate(arrays: Any, /, axis: Any = 0) -> Any:
    if type(arrays) not in (list, tuple) or type(axis) is not int:
        raise Unlowered
    flat = [np.ravel(one)[:1] for one in examples(tuple(arrays))]
    cls, parts = unified(arrays, np.concatenate(flat).dtype)
    if len({part.ndim for part in parts}) > 1 or not -parts[0].ndim <= axis < parts[0].ndim:
        raise Unlowered
    columns = zip(*(part.planes for part in parts), strict=True)
    return cls.made([np.concatenate(column, axis % parts[0].ndim) for column in columns])


@lowers_each(ArrayModel, "hstack vstack stack")
def _stack(name: str, arrays: Any, /) -> Any:
    if type(arrays) not in (list, tuple):
        raise Unlowered
    parts = list(map(array, arrays))
    if name == "stack" and len({part.dims for part in parts}) > 1:
        raise Unlowered
    rank = {"hstack": 1, "vstack": 2, "stack": parts[0].ndim + 1}[name]
    parts = [
        part.select((None,) * (rank - part.ndim)) if part.ndim < rank else part for part in parts
    ]
    return concatenate(parts, int(name == "hstack" and parts[0].ndim > 1))


@lowers(ArrayModel, "append")
def _append(arr: Any, values: Any) -> Any:
    dtype = np.append(*examples((arr, values))).dtype
    _, parts = unified((arr, values), dtype)
    if any(part.ndim > 1 for part in parts):
        raise Unlowered
    return concatenate([one if one.ndim else one.select(None) for one in parts])


@lowers(ArrayModel, "where")
def _where(condition: Any, x: Any, y: Any, /) -> Any:
    test = traced(condition)
    flat = [np.ravel(one)[:1] if np.ndim(one) else one for one in examples((x, y))]
    cls, (first, second) = unified((x, y), np.where(True, *flat).dtype)
    return cls.made(
        [
            np.where(test[(..., *[None] * field.dtype.ndim)] if field.dtype.shape else test, a, b)
            for field, a, b in zip(cls.fields, first.planes, second.planes, strict=True)
        ]
    )


def stacked(cls: Any, items: Sequence[Any]) -> ArrayModel:
    """The array that a list of elements, or of lists, makes."""
    parts = [cls.converted(item).planes for item in items]
    if len({tuple(plane.dims for plane in planes) for planes in parts}) != 1:
        raise Unlowered
    made: ArrayModel = cls.made([np.stack(column) for column in zip(*parts, strict=True)])
    return made
