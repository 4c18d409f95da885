"""Every call of NVIDIA's driver and of cuBLAS. All work goes on the legacy default stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.errors import needs_extra
from numfuse.ir.types import Array, DType

STREAM = 1  # CU_STREAM_LEGACY. DLPack and `__cuda_array_interface__` give it the same number.
_OLDEST = (7, 5)
_CUDA_R_32F, _CUDA_R_64F = 0, 1
_USE_ANOTHER = 'use backend="cpu", or read the kernels with `lower(...).as_text("ptx")`'


@dataclass(frozen=True)
class Matrices:
    """A batch of matrices, with contiguous rows or else contiguous columns."""

    address: int
    spacing: int  # In elements, from one such row or column to the next.
    batch_stride: int
    is_transposed: bool = False  # Whether it is the columns that are contiguous.


class Driver:
    """One GPU's primary context, which PyTorch and CuPy share. Calls go inside `with driver`."""

    def __init__(self, ordinal: int) -> None:
        with needs_extra("cuda", 'backend="cuda"'):
            from cuda.bindings import driver as api
        self._api, self.ordinal, self._stream = api, ordinal, api.CUstream(STREAM)
        try:
            self._call(api.cuInit, 0)
        except RuntimeError as error:
            problem = 'backend="cuda" found no NVIDIA driver with a GPU'
            raise RuntimeError(f"{problem}: {error}\nhint: {_USE_ANOTHER}") from None
        if ordinal not in range(count := self._call(api.cuDeviceGetCount)):
            raise ValueError(f"there is no GPU {ordinal}: the driver has {count}, counted from 0")
        device = self._call(api.cuDeviceGet, ordinal)
        major, minor = (
            self._call(api.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        if (major, minor) < _OLDEST:
            problem = f"GPU {ordinal} has compute capability {major}.{minor}"
            raise RuntimeError(f"{problem}, and numfuse needs 7.5\nhint: {_USE_ANOTHER}")
        self._capacity = self._call(api.cuDeviceTotalMem, device)
        self._context = self._call(api.cuDevicePrimaryCtxRetain, device)
        with self:
            # The pool would otherwise give its memory back at every synchronisation.
            pool = self._call(api.cuDeviceGetDefaultMemPool, device)
            threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            self._call(api.cuMemPoolSetAttribute, pool, threshold, api.cuuint64_t(self._capacity))

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        returned = function(*arguments)
        if status := returned[0]:
            if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise MemoryError(f"GPU {self.ordinal} is out of memory")
            raise RuntimeError(f"{function.__name__} failed with {status.name}")
        return returned[-1]

    def __enter__(self) -> None:
        """Another library may have made another GPU current on this thread, and gets it back."""
        self._call(self._api.cuCtxPushCurrent, self._context)

    def __exit__(self, *exception: object) -> None:
        self._api.cuCtxPopCurrent()

    def allocate(self, size: int, is_last_try: bool = False) -> Allocation:
        """Memory for the work that is queued from now on."""
        if 0 <= size <= self._capacity:
            try:
                address = self._call(self._api.cuMemAllocAsync, max(size, 1), self._stream)
                return Allocation(self, int(address), size)
            except MemoryError:
                if not is_last_try:  # The pool cannot rearrange what queued work has yet to free.
                    self.synchronize()
                    return self.allocate(size, is_last_try=True)
        raise MemoryError(f"GPU {self.ordinal} has no room for {size:,} more bytes")

    def free(self, address: int) -> None:
        self._call(self._api.cuMemFreeAsync, address, self._stream)

    def ordinal_of(self, address: int) -> int:
        attribute = self._api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self._call(self._api.cuPointerGetAttribute, attribute, address))

    def upload(self, address: int, array: Array) -> None:
        if array.size:
            source = array.ctypes.data
            self._call(self._api.cuMemcpyHtoDAsync, address, source, array.nbytes, self._stream)
            self.synchronize()

    def download(self, array: Array, address: int) -> None:
        if array.size:
            target = array.ctypes.data
            self._call(self._api.cuMemcpyDtoHAsync, target, address, array.nbytes, self._stream)
            self.synchronize()

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._call(self._api.cuMemcpyDtoDAsync, target, source, size, self._stream)

    def clear(self, address: int, size: int) -> None:
        self._call(self._api.cuMemsetD8Async, address, 0, size, self._stream)

    def synchronize(self) -> None:
        self._call(self._api.cuStreamSynchronize, self._stream)

    def synchronize_all_streams(self) -> None:
        self._call(self._api.cuCtxSynchronize)

    def order(self, earlier: int, later: int) -> None:
        """Make one stream wait for what is queued on another."""
        api = self._api
        event = self._call(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        try:
            self._call(api.cuEventRecord, event, api.CUstream(earlier))
            self._call(api.cuStreamWaitEvent, api.CUstream(later), event, 0)
        finally:
            self._call(api.cuEventDestroy, event)

    def load(self, ptx: str, names: Sequence[str]) -> tuple[Any, dict[str, Any]]:
        """A module, and its kernels by name."""
        module = self._call(self._api.cuModuleLoadData, ptx.encode() + b"\0")
        find = self._api.cuModuleGetFunction
        return module, {name: self._call(find, module, name.encode()) for name in names}

    def unload(self, module: Any) -> None:
        # After a fault every call fails, and the caller has heard of it.
        with contextlib.suppress(RuntimeError), self:
            self.synchronize()
            self._call(self._api.cuModuleUnload, module)

    def launch(self, kernel: Any, blocks: int, threads: int, words: tuple[int, ...]) -> None:
        shape, parameters = (blocks, 1, 1, threads, 1, 1), (words, (ctypes.c_int64,) * len(words))
        self._call(self._api.cuLaunchKernel, kernel, *shape, 0, self._stream, parameters, 0)

    @functools.cached_property
    def _blas(self) -> tuple[Any, int]:
        with needs_extra("cuda", "a matrix product on a GPU"):
            from nvmath.bindings import cublas
        try:
            handle = cublas.create()
        except (RuntimeError, cublas.cuBLASError) as error:
            problem = f"cuBLAS could not start: {error}"
            raise RuntimeError(f"{problem}\nhint: the `cuda` extra installs it") from None
        cublas.set_stream(handle, STREAM)
        return cublas, handle

    def multiply(
        self, dtype: DType, sizes: Sequence[int], operands: Sequence[Matrices], fast_math: bool
    ) -> None:
        """`c = a @ b`, for `sizes` of batch, rows, columns and depth, and `operands` a, b and c."""
        (cublas, handle), (count, rows, columns, depth), (a, b, c) = self._blas, sizes, operands
        kinds, kind = cublas.ComputeType, _CUDA_R_64F if dtype == np.float64 else _CUDA_R_32F
        single = kinds.COMPUTE_32F_FAST_TF32 if fast_math else kinds.COMPUTE_32F
        one, zero = np.ones((), dtype), np.zeros((), dtype)
        # cuBLAS reads by columns, so it sees each matrix transposed, and computes `b.T @ a.T`.
        turns = (cublas.Operation.T if x.is_transposed else cublas.Operation.N for x in (b, a))
        first, second, third = ((x.address, kind, x.spacing, x.batch_stride) for x in (b, a, c))
        cublas.gemm_strided_batched_ex_64(
            *(handle, *turns, columns, rows, depth),
            *(one.ctypes.data, *first, *second, zero.ctypes.data, *third, count),
            kinds.COMPUTE_64F if dtype == np.float64 else single,
            cublas.GemmAlgo.DEFAULT,
        )


class Allocation:
    """Device memory. Once this object is dropped, it lasts until the queued work is done."""

    def __init__(self, driver: Driver, address: int, size: int, lender: object = None) -> None:
        """Memory with a `lender` is another library's, and lasts for as long as that is kept."""
        self.driver, self.address, self.size, self._lender = driver, address, size, lender
        self.is_shared = lender is not None  # Whether streams other than ours may be using it.

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with contextlib.suppress(RuntimeError), self.driver:
                if self.is_shared:
                    self.driver.synchronize_all_streams()
                if self._lender is None:
                    self.driver.free(self.address)


@functools.cache
def driver_for(ordinal: int) -> Driver:
    return Driver(ordinal)
