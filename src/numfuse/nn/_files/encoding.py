"""The safetensors format, written and read without a second copy of the arrays.

A file is the length of a JSON header in eight bytes, that header, and each array's bytes. The
library's own writer needs all the arrays in memory at once, and aborts if an allocation fails.

Version 2 has the metadata `numfuse: {"version": 2, "tied": {"decoder": "encoder"}}`, where the
array `decoder` is not stored because it is `encoder`. A file without that is of version 1.
"""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from numfuse.ir.types import Array, DType

VERSION = 2
METADATA = "__metadata__"
PIECE_BYTES = 2**22  # The most that is copied at a time.
_LONGEST_HEADER = 100_000_000  # The library reads no more.
_CODES = {
    **{
        f"{kind}{bits}": f"{word}{bits}"
        for bits in (8, 16, 32, 64)
        for kind, word in (("I", "int"), ("U", "uint"))
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "C64": "complex64", "BF16": "bfloat16"},
}
_CODE_OF = {name: code for code, name in _CODES.items()}


class Tensor(NamedTuple):
    """An array to write. `pieces` gives arrays whose elements are its own, in C order."""

    shape: tuple[int, ...]
    dtype: DType
    pieces: Callable[[], Iterable[Array]]


def is_storable(dtype: DType) -> bool:
    return dtype.name in _CODE_OF


def _bytes(array: Array) -> Any:
    """The memory of a C-ordered array."""
    return array.reshape(-1).view(np.uint8).data


def _packed(array: Array) -> Iterator[Array]:
    """Its elements, in arrays that are C-ordered and little-endian."""
    dtype = array.dtype.newbyteorder("<")
    if array.nbytes <= PIECE_BYTES or (array.flags.c_contiguous and array.dtype == dtype):
        yield np.asarray(array, dtype, order="C")
    elif rows := PIECE_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield from _packed(array[start : start + rows])
    else:
        for row in array:
            yield from _packed(row)


def write(file: BinaryIO, tensors: Mapping[str, Tensor], tied: Mapping[str, str]) -> None:
    # With the widest elements first, every array is aligned.
    order = sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize)
    sizes = (math.prod(tensor.shape) * tensor.dtype.itemsize for _, tensor in order)
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    header: dict[str, Any] = {METADATA: {"numfuse": json.dumps({"version": VERSION, "tied": tied})}}
    for (name, (shape, dtype, _)), span in zip(order, spans, strict=True):
        header[name] = {"dtype": _CODE_OF[dtype.name], "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(f"{len(order):,} names are too many for one file: turn lists into arrays")
    file.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in order:
        for piece in itertools.chain.from_iterable(map(_packed, tensor.pieces())):
            file.write(_bytes(piece))


class Extent(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    offset: int


def _dtype(code: str) -> DType:
    if code == "BF16":
        import ml_dtypes

        dtype: DType = np.dtype(ml_dtypes.bfloat16)
        return dtype
    if code not in _CODES:
        raise ValueError(f"it has the unknown dtype {code}")
    return np.dtype(_CODES[code])


class Reader:
    """`places` has every name. Those of a tied array have the very same place."""

    def __init__(self, file: BinaryIO, path: str | os.PathLike[str]) -> None:
        self._file, self.path = file, os.fspath(path)
        try:
            with safe_open(self.path, "np"):  # It checks the header against the file's length.
                pass
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
            notes = json.loads((header.pop(METADATA, None) or {}).get("numfuse", "{}"))
            self.version: int = notes.get("version", 1)
            if self.version > VERSION:
                raise ValueError(f"it is of version {self.version}, which needs a newer numfuse")
            self.places = {
                name: Extent(
                    tuple(at["shape"]), _dtype(at["dtype"]), 8 + length + at["data_offsets"][0]
                )
                for name, at in header.items()
            }
            self.places |= {name: self.places[to] for name, to in notes.get("tied", {}).items()}
        except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot read {self.path} as safetensors: {error}") from None

    def read(self, name: str) -> Array:
        shape, dtype, offset = self.places[name]
        array = np.empty(shape, dtype.newbyteorder("<"))
        self._file.seek(offset)
        if self._file.readinto(_bytes(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"cannot read {self.path} as safetensors: it ends in {name!r}")
        return array.astype(dtype, copy=False).view(dtype)

    def are_equal(self, one: str, other: str) -> bool:
        """Whether two names have the same bytes."""
        first, second = self.places[one], self.places[other]
        if first == second or first[:2] != second[:2]:
            return first == second
        size, descriptor = math.prod(first.shape) * first.dtype.itemsize, self._file.fileno()
        return all(
            os.pread(descriptor, min(PIECE_BYTES, size - start), first.offset + start)
            == os.pread(descriptor, min(PIECE_BYTES, size - start), second.offset + start)
            for start in range(0, size, PIECE_BYTES)
        )
