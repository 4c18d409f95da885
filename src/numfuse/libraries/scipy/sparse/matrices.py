"""The model of a sparse matrix.

Its methods compute `Entries`. What class SciPy gives those, with which dtypes, and which arrays
it shares, differs between its releases. So `like_scipy` makes the same call on tiny real matrices,
and fits the result to theirs. For `csr + coo` it learns that the result is a new `csr_array` with
32-bit indexes. If the result cannot be fitted, the call is not lowered.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from numfuse.frontend.boundary.session import session
from numfuse.frontend.python import library_source, models
from numfuse.frontend.python.models import Model
from numfuse.frontend.silence import silenced
from numfuse.frontend.trace import current, tracing
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import as_index, as_shape, asarray, equal, is_number, require
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.reconstruction import Applied, Constant
from numfuse.frontend.values.slots import before_change
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Opaque, Traced, TracedArray, TracedScalar, python_int
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.operands import static
from numfuse.libraries.scipy.sparse.dense import Dense
from numfuse.libraries.scipy.sparse.entries import FIELDS, Entries, length, require_equal
from numfuse.libraries.scipy.sparse.vectors import Vector
from numfuse.ops import build

_FLAGS = ("_has_canonical_format", "_has_sorted_indices", "has_canonical_format")
_TIDYING = ("sum_duplicates", "sort_indices")
_STATE = {"_shape", "data", "indptr", "indices", "coords", "offsets"}
_OPERATORS: dict[Any, str] = {
    **{operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.pow: "pow"},
    **{operator.matmul: "dot", operator.truediv: "divide", operator.getitem: "item"},
    **{operator.neg: "negative", abs: "absolute"},
}
# These make a new matrix, where `*=` and `/=` change the old one.
_REBINDING = {operator.iadd: operator.add, operator.isub: operator.sub}


def assume(holds: Value, what: str) -> None:
    refuse_if(build.apply("invert", holds), f"only SciPy can handle {what}", "call it outside")


def sizes(shape: Any) -> tuple[Any, Any]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise Unlowered
    rows, columns = map(python_int, as_shape(shape))
    return rows, columns


def _rebuilt(cls: Any, state: Any, shape: Any, data: Any, *structure: Any) -> Any:
    """As unpickling makes one. Its constructor would take longer than most small operations."""
    made = cls.__new__(cls)
    fields = {"coords": structure} if "coords" in dict(state) else {}
    vars(made).update(state, _shape=shape, data=data)
    vars(made).update(fields or zip(FIELDS[made.format], structure, strict=True))
    return made


class Matrix(Model):
    """What is known while capturing is in its class, so that a join keeps unlike matrices apart."""

    attributes = frozenset(
        "shape ndim dtype format nnz size T data indptr indices row col coords offsets".split()  # noqa: SIM905
    )
    methods = frozenset(
        """
        asformat astype conj conjugate copy diagonal dot getcol getrow mean multiply power sum
        sort_indices sum_duplicates toarray tocoo tocsc tocsr todense trace transpose
        """.split()  # noqa: SIM905
    )
    static_fields = ("shape", "structure")
    facts: ClassVar[dict[str, Any]]  # Those of its entries.
    state: ClassVar[tuple[tuple[str, Any], ...]]  # The attributes of a real one, but for arrays.
    source: Any = None  # The real object, if this is adopted.

    def __init__(self, entries: Entries) -> None:
        self.shape, self.structure, self.data = entries.shape, entries.structure, entries.data

    @property
    def entries(self) -> Entries:
        if self.data.ndim != (2 if self.facts["format"] == "dia" else 1):
            raise self.refusal("a batch")
        return Entries(shape=self.shape, structure=self.structure, data=self.data, **self.facts)

    @property
    def has_fields(self) -> bool:
        return bool(self.facts["is_exact"] and self.facts["format"] == self.python_type._format)

    def deconstruct(self, deconstructor: Any) -> Any:
        if not self.has_fields:
            raise self.refusal("the layout")
        parts = map(deconstructor.of, (self.shape, self.entries.data, *self.structure))
        return Applied(_rebuilt, [Constant(self.python_type), Constant(self.state), *parts])

    def read(self, name: str) -> Any:
        format = self.facts["format"]
        if name == "T":
            return self.call("transpose", (), {})
        found = {"shape": self.shape, "ndim": 2, "dtype": self.data.dtype}
        if self.has_fields:
            found.update(zip(FIELDS[format], self.structure, strict=True))
            found.update(format=format, data=self.data)
            if format != "dia":
                found.update(dict.fromkeys(("nnz", "size"), length(self.data)))
            if format == "coo":
                found.update(coords=self.structure)
        if name not in found:
            raise Unlowered
        return found[name]

    def assign(self, name: str, value: Any) -> None:
        if value is not self.data or name != "data":
            is_vector = isinstance(value, TracedArray) and value.ndim == self.data.ndim == 1
            if name != "data" or self.source is not None or not (self.has_fields and is_vector):
                raise Unlowered
            assume(equal(*value.dims, *self.data.dims), "data of another length")
            before_change(self, name)
            self.data = value

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _TIDYING:
            if (
                args
                or kwargs
                or not self.facts["is_canonical"]
                or self.python_type._format not in ("csr", "csc")
            ):
                raise Unlowered
            return None
        args = [self, *map(models.adopted, args)]
        try:
            bound = inspect.signature(method := getattr(Matrix, name)).bind(*args, **kwargs)
        except TypeError:
            raise Unlowered from None
        result = method(*bound.args)
        return like_scipy(result, getattr(self.python_type, name), *args, **kwargs)

    def operate(self, function: Any, operands: Sequence[Any]) -> Any:
        given = list(map(models.adopted, operands))
        first, other = given[0], given[-1]
        if function in (operator.imul, operator.itruediv) and is_number(other):
            asked(function, *given)
            first.data *= other if function is operator.imul else 1.0 / other
            return operands[0]
        if isinstance(first, Matrix) or is_number(first):
            function = _REBINDING.get(function, function)
        name = _OPERATORS.get(function, "")
        if not isinstance(first, Matrix):
            name, first, other = f"r{name}", other, first
        if not (method := getattr(first, name, None)) or isinstance(other, Opaque):
            raise Unlowered
        result = method(*[other][: len(given) - 1])
        if function is operator.getitem:
            given[1] = (
                tuple(map(_first_index, other)) if type(other) is tuple else _first_index(other)
            )
        return like_scipy(result, function, *given)

    def _scaled(self, function: Callable[[Any], Any], is_linear: bool = True) -> Entries:
        entries = self.entries if is_linear else self.entries.canonical()
        return entries._replace(data=function(entries.data))

    def negative(self) -> Entries:
        return self._scaled(operator.neg)

    def absolute(self) -> Entries:
        return self._scaled(abs, is_linear=False)

    def conjugate(self, copy: Any = True) -> Entries:
        return self._scaled(np.conjugate) if self.data.dtype.kind == "c" else self.entries

    def copy(self) -> Entries:
        return self.entries

    def power(self, n: Any) -> Entries:
        if not is_number(n) or not static(n):
            raise Unlowered
        return self._scaled(lambda data: data**n, is_linear=False)

    def pow(self, n: Any) -> Entries:
        if not issubclass(self.python_type, sparse().sparray):
            raise Unlowered
        return self.power(n)

    def astype(self, dtype: Any, casting: Any = "unsafe", copy: Any = True) -> Entries:
        if np.dtype(dtype) == self.data.dtype:
            return self.entries
        return self._scaled(lambda data: data.astype(dtype, casting=casting)).canonical()

    def transpose(self, axes: Any = None, copy: Any = False) -> Entries:
        if axes is not None:
            raise Unlowered
        return self.entries.transposed()

    def asformat(self, format: Any = None, copy: Any = False) -> Entries:
        """`like_scipy` converts them."""
        return self.entries

    def tocsr(self, copy: Any = False) -> Entries:
        return self.entries

    def toarray(self, order: Any = None) -> Any:
        order = order or ("F" if self.facts["format"] == "csc" else "C")
        return self.entries.add_to(current().call(np.zeros, self.shape, self.data.dtype, order))

    conj, tocsc, tocoo, todense = conjugate, tocsr, tocsr, toarray

    def diagonal(self, k: Any = 0) -> Any:
        offset = as_index(k)
        return self.entries.diagonal(dims.maximum(-offset, 0), dims.maximum(offset, 0))

    def trace(self, offset: Any = 0) -> Any:
        return self.diagonal(offset).sum()

    def sum(self, axis: Any = None) -> Any:
        entries, axis = self.entries, static(axis)
        if axis is None and entries.format != "dia":
            return entries.data.sum()
        if axis not in (None, 0, 1, -1, -2):
            raise Unlowered
        entries = entries.transposed() if axis in (0, -2) else entries
        dtype = np.zeros(1, self.data.dtype).sum().dtype
        sums = entries.times(current().call(np.ones, entries.shape[1], dtype))
        return sums.sum() if axis is None else sums

    def mean(self, axis: Any = None) -> Any:
        if self.data.dtype.kind not in "fc":
            raise Unlowered
        total = self.sum(axis)
        count = self.shape[0] * self.shape[1] if axis is None else self.shape[static(axis)]
        return total * current().call(operator.truediv, 1, count)

    def dot(self, other: Any) -> Any:
        if isinstance(other, Matrix):
            return self.entries.product(other.entries)
        return self.multiply(other) if is_number(other) else self.entries.times(_dense(other))

    def rdot(self, other: Any) -> Any:
        return self.entries.transposed().times(_dense(other).T).T

    def multiply(self, other: Any) -> Entries:
        if is_number(other):
            return self._scaled(lambda data: data * other)
        if isinstance(other, Matrix):
            pairs = zip(map(as_index, self.shape), map(as_index, other.shape), strict=True)
            assume(build.all_of(*(equal(*pair) for pair in pairs)), "sparse broadcasting")
            return self.entries.combine(operator.mul, other.entries)
        factors, entries = asarray(np.atleast_2d(_dense(other))), self.entries.to("coo")
        if any(size == 1 for size in (*map(as_index, self.shape), dims.product(factors.dims))):
            raise Unlowered
        picked = np.broadcast_to(factors, self.shape)[entries.structure]
        return entries._replace(data=entries.data * picked)

    def mul(self, other: Any) -> Any:
        is_array = issubclass(self.python_type, sparse().sparray)
        return self.multiply(other) if is_array else self.dot(other)

    def rmul(self, other: Any) -> Any:
        is_array = issubclass(self.python_type, sparse().sparray)
        return self.multiply(other) if is_array or is_number(other) else self.rdot(other)

    def divide(self, other: Any) -> Entries:
        if not is_number(other):
            return self.multiply(np.divide(1, _dense(other)))
        dtype = np.result_type(self.data.dtype, np.float64)
        wide = self.astype(dtype) if dtype.kind == "f" else self.entries
        return wide._replace(data=wide.data * current().call(operator.truediv, 1, other))

    def add(self, other: Any, function: Any = operator.add) -> Any:
        if isinstance(other, Matrix):
            a, b = self.entries, other.entries
            if a.format == b.format == "dia":
                return a.add_diagonals(function, b)
            if a.format == "dia" and function is operator.add:
                a, b = b, a
            return a.combine(function, b)
        if is_number(other) and not isinstance(other, Traced) and other == 0:
            return self.entries
        other = _dense(other)
        require_equal(np.broadcast_to(other, self.shape).shape, self.shape, "inconsistent shapes")
        return function(self.toarray(), other)

    def sub(self, other: Any) -> Any:
        return self.add(other, operator.sub)

    def rsub(self, other: Any) -> Any:
        return self.add(_dense(other), lambda own, other: other - own)

    radd = add

    def getrow(self, i: Any) -> Any:
        return self._line("csr", i, slice(None))

    def getcol(self, j: Any) -> Any:
        return self._line("csc", slice(None), j)

    def _line(self, format: str, *key: Any) -> Any:
        """Across the format, SciPy may take a product, which leaves out zeros."""
        if self.facts["format"] != format or not any(map(is_number, key)):
            raise Unlowered
        return self.item(key)

    def item(self, key: Any) -> Any:
        keys = list(key) if type(key) is tuple else [key, slice(None)]
        if len(keys) != 2 or self.facts["format"] not in ("csr", "csc"):
            raise Unlowered
        if all(map(is_number, keys)):
            row, column = map(_position, keys, self.shape)
            return self.entries.diagonal(row, column, 1)[0]
        if not any(isinstance(one, slice) or is_number(one) for one in keys):  # As from `np.ix_`.
            rows, columns = map(asarray, keys)
            if rows.dims[1:] != (1,) or columns.dims[:-1] not in ((), (1,)):
                raise Unlowered
            keys = [rows.ravel(), columns.ravel()]
        return self.entries.part(*map(_selection, keys, self.shape))


def sparse() -> Any:
    return sys.modules["scipy.sparse"]


def _dense(item: Any) -> TracedArray:
    if (array := asarray(item)).ndim not in (1, 2):
        raise Unlowered
    return array


def _position(key: Any, size: Any) -> dims.Dim:
    index, size = as_index(key), as_index(size)
    inside = build.all_of(build.at_most(-size, index), build.at_most(index, size - 1))
    require(inside, IndexError, "index ({}) out of range", index)
    return as_index(python_int(index) % python_int(size))


def _selection(key: Any, size: Any) -> Any:
    if is_number(key):
        start = _position(key, size)
        return slice(python_int(start), python_int(start + 1))
    if isinstance(key, slice):
        return key if key.step is None else current().call(np.arange, size)[key]
    if key is None or key is Ellipsis or (array := asarray(key)).ndim != 1:
        raise Unlowered
    return current().call(np.arange, size)[array]


def _first_index(item: Any) -> Any:
    """A key of the same kind, which suits a tiny matrix."""
    if isinstance(item, slice):
        return slice(None if item.start is item.stop is None else 0, None, item.step and 2)
    return 0 if is_number(item) and not isinstance(item, bool) else asarray(item)


@functools.cache
def _class_for(cls: type, state: Any, format: str, is_canonical: bool, is_exact: bool) -> Any:
    facts = {"format": format, "is_canonical": is_canonical, "is_exact": is_exact}
    fields = {"python_type": cls, "state": state, "facts": facts, "__module__": __name__}
    return type(cls.__name__, (Matrix,), fields)


def _arrays_of(real: Any) -> list[Any]:
    return [getattr(real, name) for name in (*FIELDS[real.format], "data")]


def _modelled(entries: Entries, real: Any) -> Matrix:
    """With the class and the settings of this real matrix."""
    state = []
    for name, value in vars(real).items():
        if name not in _STATE and name != "maxprint" and name not in _FLAGS:
            raise Unlowered
        if name not in _FLAGS or entries.is_canonical or not name.startswith("_"):
            is_stale = name in _FLAGS and not entries.is_canonical
            state.append((name, None if name in _STATE else False if is_stale else value))
    if "_shape" not in vars(real) or "data" not in vars(real):
        raise Unlowered
    facts = (entries.format, entries.is_canonical, entries.is_exact)
    cls: Any = type(real)
    made: Matrix = _class_for(cls, tuple(state), *facts)(entries)
    return made


def adopt(item: Opaque) -> Matrix:
    cls = type(item.example)
    if not library_source.is_readable(item) or cls is not getattr(sparse(), cls.__name__):
        raise Unlowered
    inputs, format = session().inputs, item.example.format
    read = functools.partial(inputs.attribute, inputs.positions[id(item)])
    shape, data = sizes(read("_shape")), read("data")
    structure = read("coords") if format == "coo" else tuple(map(read, FIELDS[format]))
    if type(structure) is not tuple or {*map(type, (*structure, data))} != {TracedArray}:
        raise Unlowered
    if format in ("csr", "csc"):
        assume(equal(as_index(structure[0][-1]), data.dims[0]), "a matrix with unused entries")
    made: Matrix = _class_for(cls, (), format, False, True)(Entries(format, shape, structure, data))
    made.source = item
    return made


class _Examples:
    """Makes tiny real arguments, and remembers what each of their objects stands for."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Any, Any]] = []

    def __call__(self, item: Any) -> Any:
        if isinstance(item, TracedScalar):
            return item.python_type(1)
        if isinstance(item, TracedArray):
            made = np.ones([1 if size == 1 else 2 for size in item.dims], item.dtype)
            made = made if item.dtype.kind not in "iu" else made * 0
        elif isinstance(item, Matrix):
            shape = [1 if as_index(size) == 1 else 2 for size in item.shape]
            with tracing(None):
                made = item.python_type(np.eye(*shape, dtype=item.data.dtype))
                for name in FIELDS[made.format]:
                    indexes = getattr(made, name).astype(item.entries.index_dtype)
                    vars(made).update({name: indexes} if made.format != "coo" else {})
                if made.format == "coo":
                    made.coords = tuple(one.astype(indexes.dtype) for one in made.coords)
            if item.facts["format"] == made.format:
                self.pairs += zip(item.entries.arrays, _arrays_of(made), strict=True)
        elif isinstance(item, Opaque | Model):
            raise Unlowered
        else:
            return item
        self.pairs.append((item, made))
        return made


def asked(function: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, _Examples]:
    examples = _Examples()
    args, kwargs = structures.map_nested(examples, (args, kwargs))
    try:
        with tracing(None), silenced() as warned:
            real = function(*args, **kwargs)
    except Exception:
        raise Unlowered from None
    if warned:
        raise Unlowered
    return real, examples


def like_scipy(result: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`result`, as what SciPy gives for this call."""
    real, examples = asked(function, *args, **kwargs)
    if isinstance(result, Entries) != sparse().issparse(real):
        raise Unlowered
    if not isinstance(result, Entries):
        if type(real) is np.matrix and real.dtype == result.dtype and result.ndim:
            return Dense(
                result if result.ndim == 2 else np.expand_dims(result, int(real.shape[1] == 1))
            )
        if type(real) is not result.python_type or real.dtype != result.dtype:
            raise Unlowered
        return result
    for item, example in examples.pairs:
        if example is real:
            return item if item.source is None else item.source
    if real.ndim == 1 and function is operator.getitem:
        row = (
            result
            if is_number(args[1][0] if type(args[1]) is tuple else args[1])
            else result.transposed()
        )
        cls: Any = type(real)
        return Vector(_class_for(cls, (), row.format, False, False)(row), cls)
    if real.ndim != 2 or real.format not in FIELDS or real.dtype != result.data.dtype:
        raise Unlowered
    if real.format == "dia" and result.format != "dia":  # It is held by rows, with no fields.
        *structure, data = (array.copy() for array in result.arrays)
        return _modelled(
            result._replace(structure=tuple(structure), data=data, is_exact=False), real
        )
    result, arrays = result.to(real.format), []
    for array, theirs in zip(result.arrays, _arrays_of(real), strict=True):
        given = [(own, one) for own, one in examples.pairs if isinstance(own, TracedArray)]
        shared = [own for own, one in given if np.may_share_memory(one, theirs)]
        if shared and not any(own.cell is array.cell for own in shared):
            raise Unlowered
        arrays.append(array if shared else array.astype(theirs.dtype, order="C"))
    if arrays[0].dtype == np.int32:
        largest = functools.reduce(dims.maximum, map(as_index, result.shape), *arrays[-1].dims[:1])
        assume(build.at_most(largest, 2**31 - 1), "a matrix that outgrows 32-bit indexes")
    return _modelled(result._replace(structure=tuple(arrays[:-1]), data=arrays[-1]), real)
