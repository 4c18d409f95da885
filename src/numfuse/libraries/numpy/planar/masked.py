"""Masked arrays: a plane of data and a plane of bools. This has their making and their elements.

`numpy.ma` drops a mask that hides nothing, though not always, and some results depend on that. So a
model also says whether it is *bare*, which may be known only at run time. A bare one's mask is all
false. An element is a choice between a number and `np.ma.masked`.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numfuse.frontend.control.regions import branch
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray, equal, has_tracers, traced, truth
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.planes import is_masked_constant
from numfuse.frontend.values.reconstruction import Applied, Rebuild
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.structures import nested
from numfuse.frontend.values.tracers import NOTHING, Choice, Traced, TracedArray
from numfuse.ir.types import DTYPES, Array
from numfuse.libraries.numpy import creation
from numfuse.libraries.numpy.operands import folded, static, strong
from numfuse.libraries.numpy.planar.arranging import rearranged
from numfuse.libraries.numpy.planar.arrays import ENTRIES, ArrayModel, lowers, lowers_each, view_of
from numfuse.ops import build

_ABSENT = object()
# By id, the models that are no join's copy of another.
_CONSTRUCTED: weakref.WeakValueDictionary[int, Masked] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Masked(ArrayModel):
    is_bare: Any = False
    fill: Any = None  # None for the default. NumPy does not always give it the data's dtype.

    kinds = ("masked",)
    priority = 3
    inherits_lowerings = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _CONSTRUCTED[id(self)] = self

    @classmethod
    def own_attributes(cls) -> Collection[str]:
        return ("data", "mask", "fill_value")

    @classmethod
    def opened(cls, item: Any, planes: Sequence[Any], attribute: Callable[[str], Any]) -> Any:
        trace, (data,) = current(), planes
        is_plain = attribute("_hardmask") is False and attribute("_baseclass") is np.ndarray
        if not (is_plain and data.ndim) or trace.call(bool, attribute("_optinfo")):
            return None
        mask, fill = attribute("_mask"), attribute("_fill_value")
        if fill is not None and not (isinstance(fill, TracedArray) and not fill.ndim):
            return None
        if isinstance(mask, TracedArray):
            return masked(data, mask, False, fill) if mask.ndim == data.ndim else None
        with trace.at_root():
            clear = unmasked(data)
        clear.birth = clear.cell.birth = -1
        return masked(data, clear, True, fill)

    @property
    def data(self) -> Any:
        return self.planes[0]

    @property
    def mask(self) -> Any:
        return self.planes[1]

    def like(self, planes: Sequence[Any], is_new: bool = False) -> Any:
        return replace(self, planes=tuple(planes))

    def example(self) -> Any:
        return super().example().view(np.ma.MaskedArray)

    def element(self, planes: Sequence[Any]) -> Any:
        data, mask = (plane[()] for plane in planes)
        return data if self.is_bare is True else unless_masked(mask, data)

    def by_bareness(self, function: Callable[[Masked], Any]) -> Any:
        """The function is given this array, with `is_bare` known."""
        if type(self.is_bare) is bool:
            return function(self)
        return branch(
            truth(self.is_bare),
            lambda: function(replace(self, is_bare=True)),
            lambda: function(replace(self, is_bare=False)),
        )

    def fill_value(self) -> Any:
        if isinstance(self.fill, Choice):
            raise Unlowered
        return self.example().fill_value if self.fill is None else self.fill[()]

    def visible_fill(self) -> Any:
        """NumPy keeps a default once it is read, and an integer's would pass on to floats."""
        if self.fill is None and self.dtype.kind not in "fc":
            raise Unlowered
        return self.fill_value()

    def filled(self, value: Any) -> Any:
        """As a new array."""
        return np.where(self.mask, strong(value).astype(self.dtype), self.data)

    def read(self, name: str) -> Any:
        if name == "mask":
            return self.by_bareness(lambda one: np.False_ if one.is_bare else view_of(one.mask))
        if name in ("data", "fill_value"):
            return view_of(self.data) if name == "data" else self.visible_fill()
        return super().read(name)

    def operate(self, function: Any, operands: Sequence[Any]) -> Any:
        if function is operator.getitem and operands[1] is self:  # An index's mask is ignored.
            if isinstance(operands[0], TracedArray | Masked):
                return operands[0][self.data]
        return super().operate(function, operands)

    def select(self, key: Any) -> Any:
        return super().select(key.data if isinstance(key, Masked) else key)

    def store(self, key: Any, value: Any) -> None:
        hides = is_masked_constant(value) or isinstance(value, Masked)
        if any(isinstance(part, ArrayModel) for part in nested(key)):
            if hides and isinstance(key, Masked):
                return self.store(key.data, value)
            if not isinstance(key, Masked):
                raise Unlowered
            self.data[key.data] = value
        elif hides and self.is_bare is not False:
            if isinstance(value, Masked) and value.is_bare is not False:
                raise Unlowered
            self.give_mask()
            self.store(key, value)
        elif is_masked_constant(value):
            self.mask[key] = True
        else:
            self.data[key] = value.data if hides else value
            if self.is_bare is not True:
                self.mask[key] = value.mask if hides else False
        return None

    def give_mask(self) -> None:
        """NumPy gives one to this object alone, so no copy of the model may be about."""
        trace, old = current(), self.mask
        is_own = _CONSTRUCTED.get(id(self)) is self and trace.birth(self) >= trace.scope.start
        if not is_own or trace.original(self) is not None or self.data.cell.links:
            raise Unlowered
        mask = branch(truth(self.is_bare), lambda: unmasked(self.data), lambda: old)
        vars(self).update(planes=(self.data, mask), is_bare=False)

    def deconstruct(self, deconstructor: Any) -> Rebuild:
        (data,), of = deconstructor.plane(self.data), deconstructor.of
        mask = of(None if self.is_bare is True else self.mask)
        return Applied(_rebuilt, [data, mask, of(self.is_bare), of(self.fill)])


def _rebuilt(data: Array, mask: Array, is_bare: bool, fill: Any) -> Any:
    made: Any = data.view(np.ma.MaskedArray)
    made._mask = np.ma.nomask if np.all(is_bare) else mask  # `vmap` gives a flag for each row.
    made._fill_value = fill if fill is None else np.asarray(fill)
    return made


def masked(data: Any, mask: Any, is_bare: Any = False, fill: Any = None) -> Masked:
    if data.dtype not in DTYPES or data.visible_dtype != data.dtype:
        raise Unlowered
    return Masked.typed(data.dtype, np.ma.MaskedArray)((data, mask), is_bare, fill)


def unmasked(data: Any) -> Any:
    return np.zeros_like(data, bool, "C")


def unless_masked(is_masked: Any, number: Any) -> Any:
    return branch(truth(is_masked), lambda: np.ma.masked, lambda: number)


def shrunk(mask: Any) -> Any:
    """Whether NumPy would drop this mask."""
    return current().call(operator.not_, np.any(mask))


def both(one: Any, other: Any) -> Any:
    if type(one) is bool or type(other) is bool:
        return (one and other) if type(one) is bool else (other and one)
    return one & other


def as_masked(item: Any) -> Masked:
    """Anything as `numpy.ma` takes it, where a Python number has a dtype. It may have no axes."""
    if isinstance(item, Masked):
        return item
    if is_masked_constant(item):
        return masked(asarray(traced(0.0)), asarray(traced(True)))
    data = asarray(_plain(item))
    return masked(data, unmasked(data), True)


def _plain(item: Any) -> Traced:
    if any(isinstance(leaf, ArrayModel) or is_masked_constant(leaf) for leaf in nested(item)):
        raise Unlowered
    return traced(item)


def _as_fill(value: Any, dtype: Any) -> Any:
    if not has_tracers(value):
        try:
            found = np.ma.array([], dtype, fill_value=value).fill_value
        except TypeError:
            raise Unlowered from None
    elif np.can_cast(
        (found := _plain(value)).dtype, dtype, "safe" if dtype.kind != "f" else "same_kind"
    ):
        found = asarray(found).astype(dtype)[()]
    else:
        raise Unlowered
    if found.ndim:
        raise Unlowered
    return found


def _own_fill(source: Masked) -> Any:
    """For where NumPy would cast it."""
    if source.fill is not None and source.fill_value().dtype != source.dtype:
        raise Unlowered
    return source.fill


def _as_mask(mask: Any, data: Any) -> Any:
    if not mask.ndim:
        return np.full_like(data, mask, bool, "C")
    if mask.ndim != data.ndim:
        raise Unlowered
    are_equal = build.all_of(*map(equal, mask.dims, data.dims))
    refuse_if(folded("invert", are_equal), "this mask has not the data's shape", "reshape it")
    return mask


def _construct(
    data: Any, mask: Any = _ABSENT, dtype: Any = None, copy: Any = False, *, fill_value: Any = None
) -> Masked:
    old, copy = as_masked(data), True if static(copy) else None
    if not old.ndim or (isinstance(data, Masked) and dtype is not None):
        raise Unlowered
    source = old.data if isinstance(data, Masked) else data if has_tracers(data) else old.data
    if dtype is not None and not has_tracers(data):
        source = _plain(np.array(data, dtype))
    values = view_of(creation.array(source, dtype, copy=copy))
    fill = _own_fill(old) if fill_value is None else _as_fill(fill_value, values.dtype)
    if mask is _ABSENT or mask is np.False_:
        return masked(values, old.mask.copy() if copy else view_of(old.mask), old.is_bare, fill)
    if getattr(mask, "python_type", None) is np.bool_:  # It may be `nomask`.
        raise Unlowered
    given = mask.data if isinstance(mask, Masked) else _plain(False if mask is None else mask)
    given = _as_mask(creation.array(given, bool, copy=copy), values)
    if old.is_bare is not True and old.is_bare is not False:
        raise Unlowered
    return masked(values, given if old.is_bare else given | old.mask, False, fill)


def _array(
    data: Any, dtype: Any = None, copy: Any = False, *, mask: Any = _ABSENT, fill_value: Any = None
) -> Masked:
    return _construct(data, mask, dtype, copy, fill_value=fill_value)


def _where(condition: Any, a: Any) -> Masked:
    old, test = as_masked(a), as_masked(condition)
    if not old.ndim:
        raise Unlowered
    hides = test.data.astype(bool) if test.is_bare is True else test.filled(True).astype(bool)
    mask = creation.array(_as_mask(hides, old.data) | old.mask, copy=None, order="C")
    is_bare = both(old.is_bare, shrunk(hides))
    return masked(creation.array(old.data), mask, is_bare, _own_fill(old))


def _invalid(a: Any) -> Masked:
    return replace(_where(~np.isfinite(as_masked(a).data), a), is_bare=False)


def _compared(name: str, x: Any, value: Any) -> Masked:
    old, other = as_masked(x), _plain(value)
    made = _where(getattr(np, name)(old.data, asarray(other)) | old.mask, old)
    return replace(made, fill=_as_fill(value, made.dtype)) if name == "equal" else made


def _between(is_inside: bool, x: Any, v1: Any, v2: Any) -> Masked:
    old, (a, b) = as_masked(x), (one if has_tracers(one) else static(one) for one in (v1, v2))
    if _plain(a).ndim or _plain(b).ndim:
        raise Unlowered

    def test(low: Any, high: Any) -> Any:
        data = old.data
        return (data >= low) & (data <= high) if is_inside else (data < low) | (data > high)

    is_reversed = truth(current().call(operator.lt, b, a))
    return _where(branch(is_reversed, lambda: test(b, a), lambda: test(a, b)), old)


def _filled(a: Any, fill_value: Any = None) -> Any:
    """With nothing to fill, NumPy gives the data itself."""
    if not isinstance(a, Masked):
        return asarray(_plain(a))
    if a.is_bare is True:
        return view_of(a.data)
    value = a.visible_fill() if fill_value is None else _as_fill(fill_value, a.dtype)
    if not np.can_cast(value.dtype, a.dtype, "same_kind"):
        raise Unlowered
    return branch(truth(np.any(a.mask)), lambda: a.filled(value), lambda: view_of(a.data))


def _compressed(x: Any) -> Any:
    def compress(one: Masked) -> Any:
        return np.ravel(one.data) if one.is_bare else np.ravel(one.data)[~np.ravel(one.mask)]

    return as_masked(x).by_bareness(compress)


def _mask_array(arr: Any) -> Any:
    return as_masked(arr).by_bareness(lambda one: unmasked(one.data) if one.is_bare else one.mask)


def _data(a: Any) -> Any:
    return view_of(a.data) if isinstance(a, Masked) else asarray(_plain(a))


def _choose(condition: Any, x: Any, y: Any) -> Masked:
    test, *options = map(as_masked, (condition, x, y))
    is_first, given = test.filled(False), [one.data for one in options]
    for at, one in enumerate((x, y)):
        if is_masked_constant(one):  # It takes the other's dtype.
            given[at] = creation.zeros((), options[1 - at].dtype)
    data = np.where(is_first, *given)
    mask = np.where(is_first, *(one.mask for one in options)) | test.mask
    if not data.ndim:
        raise Unlowered
    return masked(data, mask, shrunk(mask))


def _blank(name: str, shape: Any, dtype: Any = float) -> Masked:
    data = (creation.ones if name == "ones" else creation.zeros)(shape, dtype)
    if not data.ndim:
        raise Unlowered
    return masked(data, ~unmasked(data)) if name == "masked_all" else as_masked(data)


ENTRIES |= {f"ma.{n}": functools.partial(_blank, n) for n in ("zeros", "ones", "masked_all")}
ENTRIES |= {
    "ma.where": _choose,
    "ma.MaskedArray": _construct,
    "ma.array": _array,
    "ma.masked_where": _where,
    "ma.masked_invalid": _invalid,
    "ma.masked_inside": functools.partial(_between, True),
    "ma.masked_outside": functools.partial(_between, False),
    "ma.filled": _filled,
    "ma.compressed": _compressed,
    "ma.getmaskarray": _mask_array,
    "ma.getmask": lambda a: as_masked(a).read("mask"),
    "ma.getdata": _data,
    "ma.is_masked": lambda x: current().call(bool, np.any(as_masked(x).mask)),
    "ma.isMaskedArray": lambda x: isinstance(x, Masked) or is_masked_constant(x),
}
for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    ENTRIES[f"ma.masked_{_name}"] = functools.partial(_compared, _name)
lowers(Masked, ".filled")(_filled)
lowers(Masked, ".compressed")(_compressed)


@lowers_each(Masked, "shape size ndim")
def _measure(name: str, a: Any) -> Any:
    return as_masked(a).read(name)


@lowers_each(Masked, ".reshape .transpose .ravel .flatten .copy")
def _rearranged(name: str, a: Any, /, *args: Any) -> Any:
    if not isinstance(a, Masked) or any(type(one) is str for one in args):
        raise Unlowered
    _own_fill(a)
    return rearranged(name, a, *args)


@lowers(Masked, ".astype")
def _astype(a: Any, dtype: Any) -> Masked:
    """A fill value is cast too, even a default one that has been read."""
    if a.fill is not None or np.dtype(dtype).kind != "f":
        raise Unlowered
    data = a.data.astype(dtype)
    return masked(data, a.mask.copy(), a.is_bare)


@lowers_each(Masked, "array asarray asanyarray")
def _as_array(name: str, a: Any) -> Any:
    if not isinstance(a, Masked):
        raise Unlowered
    if name == "asanyarray":
        return a
    return creation.array(a.data) if name == "array" else view_of(a.data)


@lowers(Masked, "as_number")
def _as_number(*operands: Any) -> Any:
    """Python would warn or raise on meeting `masked` here, which hardly any run does."""
    if current().scope.parent is None:
        raise Unlowered
    refuse_if(build.constant(True), "a masked element is taken as a number", "fill it first")
    return NOTHING
