"""Planes: how an array is held whose dtype the graph lacks.

Such an array is a model over ordinary traced arrays, its *planes*. Dates have one plane of int64.
Records have one for each field, and a masked array has its data and its mask. A plane has the
array's axes, and then those of a field that is itself an array:

    bodies: [("mass", "f4"), ("x", "f8", 3)][100]     float32[100] and float64[100, 3]

An input's planes are real views of its memory, each an input in its own right. So writes, overlaps,
strides and run-time sizes need nothing new, and nothing after capture knows of these dtypes.
`libraries.numpy.planar` has the operations.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.structures import Standin
from numfuse.ir.dims import Shape
from numfuse.ir.types import DTYPES, DType, is_bfloat16

DATE_TYPES = (np.datetime64, np.timedelta64)
FAMILIES: dict[str, type[Planar]] = {}  # By the kind of dtype, and "masked".


class Field(NamedTuple):
    """Where a plane lies in each element, as `ndarray.getfield` takes it."""

    dtype: DType  # Its shape is the plane's last axes.
    offset: int


def _fields(dtype: DType, offset: int, shape: tuple[int, ...]) -> Iterator[Field | None]:
    if dtype.subdtype:
        yield from _fields(dtype.subdtype[0], offset, (*shape, *dtype.shape))
    elif dtype.names and not shape and dtype.fields:
        for name in dtype.names:
            yield from _fields(dtype[name], offset + dtype.fields[name][1], ())
    elif not (dtype.isnative and dtype.itemsize and all(shape)) or is_bfloat16(dtype):
        yield None
    elif dtype.kind in "US":
        unit = np.dtype(np.uint32 if dtype.kind == "U" else np.uint8)
        yield Field(np.dtype((unit, (*shape, dtype.itemsize // unit.itemsize))), offset)
    elif dtype.kind in "mM" or dtype in DTYPES:
        yield Field(np.dtype((np.int64 if dtype.kind in "mM" else dtype, shape)), offset)
    else:
        yield None


@functools.lru_cache(maxsize=256)
def fields_of(dtype: DType) -> tuple[Field, ...]:
    """One for each plane. There are none unless planes that lie apart can hold all of it."""
    found = list(_fields(dtype, 0, ()))
    fields = tuple(field for field in found if field)
    ordered = itertools.pairwise(sorted(fields, key=lambda field: field.offset))
    are_apart = all(one.offset + one.dtype.itemsize <= other.offset for one, other in ordered)
    return fields if are_apart and len(fields) == len(found) else ()


def is_masked_constant(item: Any) -> bool:
    """Whether this is `np.ma.masked`. It does not import `numpy.ma` to find out."""
    return type(item).__name__ == "MaskedConstant" and item is np.ma.masked


def is_planar_constant(item: Any) -> bool:
    """Whether this is a real scalar that only the lowerings of planes may be given."""
    return type(item) in DATE_TYPES or is_masked_constant(item)


def plane_of(item: Any, dtype: DType, offset: int) -> Any:
    """A view of a real array or record. A date, which cannot change, gives an int."""
    if type(item) in DATE_TYPES:
        return int(item.view(dtype))
    return np.asarray(item).getfield(dtype, offset)


@dataclass(frozen=True, eq=False, repr=False)
class Planar(Standin):
    """Each dtype and type has a subclass, so that a join keeps those that differ apart."""

    planes: tuple[Any, ...]
    dtype: ClassVar[DType]
    fields: ClassVar[tuple[Field, ...]]

    def __post_init__(self) -> None:
        current().born(self)

    @classmethod
    def typed(cls, dtype: DType, python_type: type = np.ndarray) -> type[Self]:
        family: Any = cls
        found: type[Self] = _subclass(family, dtype, repr(dtype), python_type)
        return found

    @classmethod
    def made(cls, planes: Sequence[Any]) -> Self:
        """A new array, whose planes are new too."""
        return cls(tuple(planes))

    @classmethod
    def opened(cls, item: Any, planes: Sequence[Any], attribute: Callable[[str], Any]) -> Any:
        """The stand-in for an input, or None. `attribute` gives one for an entry of its dict."""
        return cls.typed(item.dtype, type(item))(tuple(planes))

    @property
    def is_scalar(self) -> bool:
        return issubclass(self.python_type, np.generic)

    @property
    def ndim(self) -> int:
        return int(self.planes[0].ndim - self.fields[0].dtype.ndim)

    @property
    def dims(self) -> Shape:
        found: Shape = self.planes[0].dims[: self.ndim]
        return found

    def concrete(self, use: str) -> Any:
        """As `Tracer.concrete`."""
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        return current().call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        current().call(operator.setitem, self, key, value)


@functools.cache
def _subclass(family: Any, dtype: DType, spelling: str, python_type: type) -> Any:
    """Equal dtypes may differ in their spelling, as an aligned one does."""
    facts = {"dtype": dtype, "fields": fields_of(dtype), "python_type": python_type}
    return type(family.__name__, (family,), {**facts, "__module__": family.__module__})


def family_of(cls: type, dtype: DType) -> type[Planar] | None:
    """The models that stand for an array or scalar of this class and dtype, if any do."""
    if not fields_of(dtype) or dtype.metadata:
        return None
    if cls.__name__ == "MaskedArray" and cls is np.ma.MaskedArray:
        return FAMILIES.get("masked") if dtype in DTYPES else None
    is_plain = cls in (np.ndarray, *DATE_TYPES)
    is_record = cls in (np.void, np.record) or (cls.__name__ == "recarray" and cls is np.recarray)
    return FAMILIES.get(dtype.kind) if is_plain or (is_record and dtype.names) else None
