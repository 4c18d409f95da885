"""The functions that make sparse matrices."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from numfuse.frontend.boundary.session import session
from numfuse.frontend.python import models
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import as_index, asarray, equal, is_number, require, truth
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import TracedArray, python_int
from numfuse.ir import dims
from numfuse.libraries.numpy.operands import ABSENT, require_all, static
from numfuse.libraries.scipy.sparse.entries import Entries, length, may_vary, require_equal
from numfuse.libraries.scipy.sparse.matrices import (
    Matrix,
    asked,
    assume,
    like_scipy,
    sizes,
    sparse,
)
from numfuse.ops import build


def _vectors(data: Any, *structure: Any) -> list[TracedArray]:
    indexes = (
        one.astype(int) if one.dims == (0,) and one.dtype == float else one
        for one in map(asarray, structure)
    )
    arrays = [asarray(data), *indexes]
    if any(one.ndim != 1 for one in arrays) or any(one.dtype.kind != "i" for one in arrays[1:]):
        raise Unlowered
    return arrays


def _extent(indexes: Any) -> Any:
    require(build.at_most(1, indexes.dims[0]), ValueError, "cannot infer the matrix's dimensions")
    return python_int(dims.maximum(as_index(indexes.max()) + 1, 0))


def _from_triplets(data: Any, structure: Any, shape: Any) -> Entries:
    shape = shape or tuple(map(_extent, structure))
    for indexes, size in zip(structure, shape, strict=True):
        require_equal(indexes.shape, data.shape, "index and data arrays must have the same length")
        require_all((indexes >= 0) & (indexes < size), ValueError, "an index exceeds the matrix")
    return Entries("coo", shape, tuple(structure), data)


def _from_rows(format: str, arrays: Any, shape: Any) -> Entries:
    (data, indices, indptr), step = arrays, 1 if format == "csr" else -1
    shape = shape or (length(indptr) - 1, _extent(indices))[::step]
    require_equal(indptr.shape, [shape[::step][0] + 1], "index pointer size is wrong")
    require(truth(indptr[0] == 0), ValueError, "index pointer should start with 0")
    require_equal(indices.shape, data.shape, "indices and data should have the same size")
    assume(equal(as_index(indptr[-1]), data.dims[0]), "a matrix with unused entries")
    need = refuse("this changes an array that a sparse matrix may share", "change a copy of it")
    for array in (data, indices):  # SciPy copies a small view of a large array, and shares others.
        if array.cell in session().inputs.arrays or not array.is_whole(array.order):
            array.cell.objection = lambda: need
    return Entries(format, shape, (indptr, indices), data)


def _from_dense(array: TracedArray) -> Entries:
    if array.ndim != 2:
        raise Unlowered
    drops = not may_vary(array)
    structure = np.nonzero(array if drops else np.ones_like(array))
    return Entries("coo", sizes(array.shape), structure, array[structure], True, drops)


def _construct(
    name: str, /, arg1: Any, shape: Any = None, dtype: Any = None, copy: Any = False
) -> Any:
    source, shape = models.adopted(arg1), shape and sizes(shape)
    tiny: dict[str, Any] = {}
    if type(source) is tuple and all(map(is_number, source)) and not shape:
        empty = current().call(np.zeros, 0, np.int32)
        entries = Entries("coo", sizes(source), (empty, empty), empty.astype(float), True)
        source = (2, 2)
    elif type(source) is tuple and len(source) == 2 and type(source[1]) in (tuple, list):
        data, *structure = _vectors(source[0], *source[1])
        if len(structure) != 2:
            raise Unlowered
        entries, tiny = _from_triplets(data, structure, shape), {"shape": (2, 2)}
        source = (data, tuple(structure))
    elif type(source) is tuple and len(source) == 3 and not name.startswith("coo"):
        source = tuple(_vectors(*source))
        entries, tiny = _from_rows(name[:3], source, shape), {"format": name[:3]}
    elif type(source) is tuple:
        raise Unlowered
    else:
        source = source if isinstance(source, Matrix) else asarray(source)
        entries = source.entries if isinstance(source, Matrix) else _from_dense(source)
        for given, own in zip(shape or (), entries.shape, strict=False):
            assume(equal(as_index(given), as_index(own)), "another shape than the data's")
    if dtype is not None:
        entries = entries._replace(data=entries.data.astype(dtype, copy=False))
    make = functools.partial(_tiny, getattr(sparse(), name), dtype=dtype, copy=static(copy), **tiny)
    return like_scipy(entries, make, source)


def _tiny(cls: Any, source: Any, format: str | None = None, **options: Any) -> Any:
    """Makes a real matrix from examples, whose contents have to fit one another."""
    if format:
        data, _, indptr = source
        indptr[-1] = len(data)
    return cls(source, **options)


csr_array, csc_array, coo_array, csr_matrix, csc_matrix, coo_matrix = (
    functools.partial(_construct, f"{format}_{kind}")
    for kind in ("array", "matrix")
    for format in ("csr", "csc", "coo")
)


def _banded(parts: Any, offsets: list[int], shape: Any, dtype: Any) -> Entries:
    rows, columns = map(as_index, shape)
    lengths = [dims.minimum(rows + min(at, 0), columns - max(at, 0)) for at in offsets]
    ends = (dims.minimum(rows + at, columns - at) + max(at, 0) for at in offsets)
    width = python_int(dims.maximum(functools.reduce(dims.maximum, ends), 0))
    data = current().call(np.zeros, (len(offsets), width), dtype)
    for at, (part, offset, count) in enumerate(zip(parts, offsets, lengths, strict=True)):
        require(build.at_most(0, count), ValueError, f"Offset {offset} (index {at}) out of bounds")
        data[at, max(offset, 0) :][: python_int(count)] = part[: python_int(count)]
    return Entries("dia", shape, (asarray(np.array(offsets, np.int32)),), data)


def _diagonals(
    name: str,
    /,
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: Any = None,
    dtype: Any = ABSENT,
) -> Any:
    offsets = np.asarray(structures.map_nested(static, offsets))
    given = list(diagonals) if offsets.ndim else [diagonals]
    parts, places = [np.atleast_1d(asarray(part)) for part in given], offsets.ravel().tolist()
    is_plain = offsets.dtype.kind == "i" and len(set(places)) == len(places) == len(parts) > 0
    if not is_plain or any(part.ndim != 1 for part in parts) or is_number(diagonals):
        raise Unlowered
    shape = sizes(shape or [length(parts[0]) + abs(places[0])] * 2)
    options = {} if dtype is ABSENT else {"dtype": dtype}
    make = functools.partial(getattr(sparse(), name), shape=(2, 2), format=format, **options)
    common = np.result_type(*(part.dtype for part in parts))
    if dtype is ABSENT or dtype is None:  # Integers become floats in some releases.
        dtype = asked(make, np.ones(2, common))[0].dtype
    return like_scipy(_banded(parts, places, shape, dtype), make, np.ones(2, common))


def spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: Any = None) -> Any:
    data, offsets = np.atleast_2d(asarray(data)), np.ravel(structures.map_nested(static, diags))
    if data.ndim != 2 or offsets.dtype.kind != "i" or len({*offsets}) != len(offsets):
        raise Unlowered
    require_equal(data.shape[:1], offsets.shape, "the numbers of diagonals and offsets differ")
    shape = sizes([data.shape[1]] * 2 if m is n is None else m if n is None else (m, n))
    entries = Entries("dia", shape, (asarray(offsets.astype(np.int32)),), data)
    return like_scipy(entries, lambda data: sparse().spdiags(data[:1], 0, 2, 2, format), data)


def _eye(
    name: str, /, m: Any, n: Any = None, k: Any = 0, dtype: Any = float, format: Any = None
) -> Any:
    shape, offset = sizes((m, m if n is None else n)), static(k)
    rows, columns = map(as_index, shape)
    assume(build.all_of(build.at_most(-offset, rows), build.at_most(offset, columns)), "this `k`")
    entries = _banded([current().call(np.ones, 1, dtype)], [offset], shape, dtype)
    return like_scipy(entries, getattr(sparse(), name), 2, dtype=dtype, format=format)


diags, diags_array = (functools.partial(_diagonals, name) for name in ("diags", "diags_array"))
eye, eye_array = (functools.partial(_eye, name) for name in ("eye", "eye_array"))


def identity(n: Any, dtype: Any = "d", format: Any = None) -> Any:
    return _eye("identity", n, dtype=dtype, format=format)


def issparse(x: Any) -> Any:
    return current().call(isinstance, x, (sparse().sparray, sparse().spmatrix))


def _operand(item: Any) -> Any:
    return item if isinstance(item := models.adopted(item), Matrix | None) else asarray(item)


def _entries(operand: Any) -> Entries:
    if operand is None:
        raise Unlowered
    return operand.entries if isinstance(operand, Matrix) else _from_dense(operand)


def kron(A: Any, B: Any, format: Any = None) -> Any:
    a, b = map(_entries, given := [_operand(A), _operand(B)])
    # Unless it is told otherwise, SciPy stores whole blocks if half of B is filled.
    spare = dims.product(map(as_index, b.shape)) - 2 * dims.product(b.data.dims) - 1
    is_exact = format is not None or dims.nonnegative(spare)
    if not is_exact and current().may_break_here():
        raise Unlowered
    a, b = a.to("coo"), b.to("coo")
    pairs = zip(a.structure, b.structure, b.shape, strict=True)
    structure = tuple((i.astype(np.int64)[:, None] * size + j).ravel() for i, j, size in pairs)
    shape = (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1])
    data, is_exact = (a.data[:, None] * b.data).ravel(), is_exact and a.is_exact and b.is_exact
    entries = Entries("coo", shape, structure, data, is_exact=is_exact)
    return like_scipy(entries, sparse().kron, *given, format=format or "coo")


def _blocks(name: str, /, blocks: Any, format: Any = None, dtype: Any = None) -> Any:
    """The order of the entries is SciPy's own choice, so the result has no fields."""
    is_grid = name in ("bmat", "block_array")
    if not all(type(one) in (list, tuple) for one in (blocks, *(blocks if is_grid else ()))):
        raise Unlowered
    given = [[*map(_operand, row)] for row in blocks] if is_grid else [*map(_operand, blocks)]
    placed = (
        {(i, j): one for i, row in enumerate(given) for j, one in enumerate(row) if one is not None}
        if is_grid
        else {
            (at * (name != "hstack"), at * (name != "vstack")): one for at, one in enumerate(given)
        }
    )
    parts = {place: _entries(one).to("coo") for place, one in placed.items()}
    if not parts or dtype is not None:
        raise Unlowered
    structure, shape = [], []
    for axis in (0, 1):
        lengths = {place[axis]: part.shape[axis] for place, part in parts.items()}
        for place, part in parts.items():
            require_equal([part.shape[axis]], [lengths[place[axis]]], "incompatible dimensions")
        starts = {at: sum(size for key, size in lengths.items() if key < at) for at in lengths}
        moved = [one.structure[axis].astype(int) + starts[at[axis]] for at, one in parts.items()]
        structure.append(np.concatenate(moved))
        shape.append(sum(lengths.values()))
    data = np.concatenate([part.data for part in parts.values()])
    entries = Entries("coo", sizes(shape), tuple(structure), data, is_exact=False)
    return like_scipy(entries, getattr(sparse(), name), given, format=format)


bmat, block_array, block_diag, hstack, vstack = (
    functools.partial(_blocks, name)
    for name in ("bmat", "block_array", "block_diag", "hstack", "vstack")
)
