"""Arrays whose contents stay with a back end between calls."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Hashable, Iterator
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from numfuse.ir.types import Array, DType

# What only describes an array's memory is left out, so that asking for it never moves data.
_READERS = frozenset(
    "T all any argmax argmin argsort astype clip conj cumprod cumsum dot flatten imag item mT max "  # noqa: SIM905
    "mean min prod ravel real reshape round squeeze std sum swapaxes tobytes tolist transpose "
    "var".split()
)


class DeviceArray(NDArrayOperatorsMixin, abc.ABC):
    """A C-ordered array on a device, or in shards. `np.asarray` gives its contents.

    Outside compiled code, operators and methods run in NumPy, on a copy of those.
    """

    __module__ = "numfuse"

    shape: tuple[int, ...]
    dtype: DType
    place: Hashable  # Where it lives. A function compiles once for each.

    @abc.abstractmethod
    def to_numpy(self) -> Array:
        """The contents, which later writes must not change. They may be read-only."""

    @abc.abstractmethod
    def assign(self, array: Array, /) -> None:
        """Replace the contents by those of an array of the same shape and dtype."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a device cannot be read without a copy")
        contents = np.array(self.to_numpy(), dtype, copy=copy).view()
        # A write to it would be lost without a word.
        contents.flags.writeable = bool(copy)
        return contents

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        targets = inputs[:1] if method == "at" else outputs
        written = {id(item): item for item in targets if isinstance(item, DeviceArray)}
        copies = {key: np.array(item) for key, item in written.items()}

        def on_host(item: Any) -> Any:
            if isinstance(item, DeviceArray):
                return copies[id(item)] if id(item) in copies else item.to_numpy()
            return tuple(map(on_host, item)) if type(item) is tuple else item

        options = {name: on_host(item) for name, item in options.items()}
        result = getattr(ufunc, method)(*on_host(inputs), **options)
        for key, item in written.items():
            item.assign(copies[key])
        if len(outputs) <= 1:
            return outputs[0] if outputs else result
        return tuple(
            made if out is None else out for out, made in zip(outputs, result, strict=True)
        )

    def __getattr__(self, name: str) -> Any:
        if name not in _READERS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        contents = np.array(self)
        contents[key] = value
        self.assign(contents)

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __bool__(self) -> bool:
        return bool(self.to_numpy())

    def copy(self) -> Self:
        """Another array with these contents, in the same place."""
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}{list(self.shape)} on {self.place})"
