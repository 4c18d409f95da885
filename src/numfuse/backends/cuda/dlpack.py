"""Reads and makes DLPack capsules for memory on a GPU."""

from __future__ import annotations

import ctypes
import importlib
import types
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.backends.codegen.runtime import cpython
from numfuse.ir.types import DTYPES, DType, is_bfloat16

CUDA, CUDA_MANAGED = 2, 13  # Device types.
VERSION = (1, 0)
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BFLOAT = 4
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


@dataclass(frozen=True)
class Layout:
    address: int
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None  # In bytes. None stands for C order.
    is_read_only: bool


def _opened(capsule: object) -> tuple[_Tensor, int]:
    """The tensor and its flags. A capsule with no version cannot say that it may be written."""
    name = cpython.function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    address = cpython.in_capsule(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), _READ_ONLY
    managed = _Versioned.from_address(address)
    if name != b"dltensor_versioned" or managed.version[0] != VERSION[0]:
        raise BufferError("this DLPack capsule has been used, or is of an unknown version")
    return managed.tensor, managed.flags


def _dtype(tensor: _Tensor) -> DType:
    if tensor.code == _BFLOAT:
        importlib.import_module("ml_dtypes")  # That adds bfloat16 to the dtypes.
    for dtype in DTYPES:
        code = _BFLOAT if is_bfloat16(dtype) else _CODES[dtype.kind]
        if (tensor.code, tensor.bits, tensor.lanes) == (code, 8 * dtype.itemsize, 1):
            return dtype
    raise TypeError(f"DLPack's type {tensor.code} of {tensor.bits} bits is not one of NumPy's")


def layout_of(capsule: object) -> Layout:
    """The capsule stays unconsumed, so it frees the tensor when it is dropped."""
    tensor, flags = _opened(capsule)
    dtype, axes = _dtype(tensor), range(tensor.ndim)
    shape = tuple(tensor.shape[axis] for axis in axes)
    strides = tuple(tensor.strides[at] * dtype.itemsize for at in axes) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return Layout(address, shape, dtype, strides, bool(flags & _READ_ONLY))


def capsule_of(layout: Layout, ordinal: int, owner: object, version: tuple[int, int] | None) -> Any:
    """A capsule that keeps `owner` alive.

    NumPy makes it, without reading the memory, because its deleter is safe to call from any thread
    and while an exception is on its way. Only the device then needs correcting.
    """
    is_brain_float = is_bfloat16(layout.dtype)
    interface = {
        "version": 3,
        "shape": layout.shape,
        "typestr": "<u2" if is_brain_float else layout.dtype.str,
        "data": (layout.address, layout.is_read_only),
    }
    carrier = types.SimpleNamespace(__array_interface__=interface, owner=owner)
    capsule = np.asarray(carrier).__dlpack__(max_version=version)
    tensor, _ = _opened(capsule)
    tensor.device_type, tensor.device_id = CUDA, ordinal
    if is_brain_float:
        tensor.code = _BFLOAT
    return capsule
