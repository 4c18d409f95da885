"""Arrays whose contents stay with a back end between calls."""

from __future__ import annotations

import abc
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from numfuse.ir.types import Array, DType


class DeviceArray(abc.ABC):
    """A C-ordered array on a device, or in shards. `np.asarray` gives its contents."""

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

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}{list(self.shape)} on {self.place})"
