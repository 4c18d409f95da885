"""Arrays on a GPU, and their exchange with other libraries without a copy."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

from numfuse.backends.cuda import dlpack
from numfuse.backends.cuda.driver import STREAM, Allocation, Driver, driver_for
from numfuse.ir.devices import DeviceArray
from numfuse.ir.types import DTYPES, Array, DType, is_bfloat16

_NO_STREAM = -1  # In DLPack, a consumer that needs no waiting.


class CudaArray(DeviceArray):
    """A C-ordered array on a GPU. The work that computes it may still be queued."""

    def __init__(
        self, memory: Allocation, shape: tuple[int, ...], dtype: DType, is_read_only: bool = False
    ) -> None:
        self.memory, self.shape, self.dtype, self.is_read_only = memory, shape, dtype, is_read_only
        self.place = f"cuda:{memory.driver.ordinal}"

    @classmethod
    def empty(cls, driver: Driver, shape: tuple[int, ...], dtype: DType) -> Self:
        """Call this inside `with driver`."""
        return cls(driver.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)

    @classmethod
    def copy_of(cls, driver: Driver, array: Array) -> Self:
        with driver:
            made = cls.empty(driver, array.shape, array.dtype)
            driver.upload(made.memory.address, np.asarray(array, order="C"))
        return made

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (self.memory.driver.ordinal, self.to_numpy())

    def __deepcopy__(self, memo: object = None) -> Self:
        with (driver := self.memory.driver):
            made = self.empty(driver, self.shape, self.dtype)
            driver.copy(made.memory.address, self.memory.address, self.nbytes)
        return made

    __copy__ = __deepcopy__

    def to_numpy(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        with self.memory.driver:
            self.memory.driver.download(array, self.memory.address)
        return array

    def assign(self, array: Array, /) -> None:
        if self.is_read_only:
            raise ValueError("assignment destination is read-only")
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(f"{self} cannot take {array.dtype}{list(array.shape)}")
        with self.memory.driver:
            self.memory.driver.upload(self.memory.address, np.asarray(array, order="C"))

    def block_until_ready(self) -> Self:
        """Wait for the queued work, as a timing must."""
        with self.memory.driver:
            self.memory.driver.synchronize()
        return self

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.memory.driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False:
                raise BufferError(f"{self} cannot go to another device without a copy")
            return self.to_numpy().__dlpack__(max_version=max_version, dl_device=dl_device)
        shared = self.copy() if copy else self
        memory, driver = shared.memory, shared.memory.driver
        if stream not in (None, _NO_STREAM, STREAM):
            with driver:
                driver.order(STREAM, stream)
        memory.is_shared = True
        layout = dlpack.Layout(memory.address, self.shape, self.dtype, None, shared.is_read_only)
        return dlpack.capsule_of(layout, driver.ordinal, memory, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if is_bfloat16(self.dtype):
            raise AttributeError("`__cuda_array_interface__` has no bfloat16: use DLPack")
        self.memory.is_shared = True
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.memory.address if self.size else 0, self.is_read_only),
            "strides": None,
            "stream": STREAM,
        }


def _restored(ordinal: int, contents: Array) -> CudaArray:
    return CudaArray.copy_of(driver_for(ordinal), contents)


def adopt(driver: Driver, array: Any) -> CudaArray:
    """Another library's array. One on this GPU is shared, and one on the host is copied."""
    if not hasattr(array, "__dlpack__"):
        return _shared(driver, _from_interface(driver, array.__cuda_array_interface__), array)
    kind, ordinal = array.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return CudaArray.copy_of(driver, np.from_dlpack(array))
    _require_device(driver, ordinal)
    try:
        capsule = array.__dlpack__(stream=STREAM, max_version=dlpack.VERSION)
    except TypeError:  # From before version 1.0.
        capsule = array.__dlpack__(stream=STREAM)
    return _shared(driver, dlpack.layout_of(capsule), capsule)


def _require_device(driver: Driver, ordinal: int) -> None:
    if ordinal != driver.ordinal:
        raise ValueError(
            f"this array is on GPU {ordinal}, not GPU {driver.ordinal}: "
            f"use `nf.backends.CUDA(device={ordinal})`"
        )


def _from_interface(driver: Driver, interface: dict[str, Any]) -> dlpack.Layout:
    (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    if dtype not in DTYPES or interface.get("mask") is not None:
        raise TypeError(f"an array that is masked, or of dtype {dtype}, cannot go to a device")
    with driver:
        if address:
            _require_device(driver, driver.ordinal_of(address))
        if (stream := interface.get("stream")) not in (None, STREAM):
            driver.order(stream, STREAM)
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return dlpack.Layout(address, shape, dtype, strides, is_read_only)


def _shared(driver: Driver, layout: dlpack.Layout, lender: object) -> CudaArray:
    shape, itemsize = layout.shape, layout.dtype.itemsize
    for axis, step in enumerate(layout.strides or ()):
        if step != math.prod(shape[axis + 1 :]) * itemsize and shape[axis] != 1 and all(shape):
            raise ValueError(
                "only a C-ordered array on a GPU can be shared: "
                "call `tensor.contiguous()` or `cupy.ascontiguousarray` first"
            )
    memory = Allocation(driver, layout.address, math.prod(shape) * itemsize, lender)
    return CudaArray(memory, shape, layout.dtype, layout.is_read_only)
