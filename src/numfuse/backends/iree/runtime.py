"""Runs compiled modules on one of IREE's devices, and keeps arrays there."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from iree import runtime as iree

from numfuse.backends.iree.compiler import Compiler
from numfuse.backends.portable.runner import Runner, RuntimeArray
from numfuse.errors import Unsupported
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph
from numfuse.ir.types import Array
from numfuse.stablehlo.exporting.module import Module


@functools.cache
def _device(driver: str) -> Any:
    try:
        return iree.get_device(driver)
    except (RuntimeError, ValueError) as error:
        known = ", ".join(iree.query_available_drivers())
        raise ValueError(f"IREE has no device {driver!r} (its drivers: {known}): {error}") from None


class IREEArray(RuntimeArray):
    def __init__(self, buffer: Any, runtime: IREERuntime) -> None:
        self.buffer, self._runtime, self.place = buffer, runtime, f"iree:{runtime.driver}"
        self.shape, self.dtype = tuple(buffer.shape), np.dtype(buffer.dtype)

    def to_numpy(self) -> Array:
        return self._runtime.fetch(self.buffer)

    def assign(self, array: Array) -> None:
        self.buffer = self._runtime.copied(array)

    def __dlpack__(self, **options: Any) -> Any:
        """The consumer gets a copy on the host, since IREE's buffers must never change."""
        if options.pop("copy", None) is False:
            raise BufferError("an array on an IREE device cannot be shared without a copy")
        return np.array(self.to_numpy()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


@contextlib.contextmanager
def _refusing(action: str) -> Iterator[None]:
    """IREE's OUT_OF_RANGE would pass for the program's own IndexError.

    It comes of a kernel with over 64 arrays, or of commands that fail IREE's own validation.
    """
    try:
        yield
    except IndexError as error:
        cause = str(error).partition("OUT_OF_RANGE; ")[2].partition(";")[0]
        hint = 'use `backend="cpu"` for this function'
        raise Unsupported(f"IREE cannot {action} this: {cause}", hint=hint) from error


class Loaded:
    def __init__(self, code: bytes, runtime: IREERuntime) -> None:
        device, instance = _device(runtime.driver), iree.VmInstance()
        module = iree.VmModule.copy_buffer(instance, code)
        with _refusing("load"):
            context = iree.VmContext(instance, [iree.create_hal_module(instance, device), module])
        self._main = iree.FunctionInvoker(context, device, module.lookup_function("main"))
        self._runtime, self._lock = runtime, threading.Lock()  # A context is not thread-safe.

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        buffers = [self._runtime.copied(x) if isinstance(x, np.ndarray) else x for x in inputs]
        with self._lock, _refusing("run"):
            outputs = self._main(*buffers)
        return () if outputs is None else outputs if isinstance(outputs, tuple) else (outputs,)


class IREERuntime:
    def __init__(self, compiler: Compiler, driver: str) -> None:
        self.compiler, self.driver = compiler, driver
        self.lowering_target = compiler.lowering_target

    def compile(self, graph: Graph) -> Runner:
        return Runner(graph, self)

    def load(self, module: Module) -> Loaded:
        return Loaded(self.compiler.compile(module.text), self)

    def copied(self, array: Array) -> Any:
        return iree.asdevicearray(_device(self.driver), array)

    def fetch(self, buffer: Any) -> Array:
        contents: Array = buffer.to_host().view()
        contents.flags.writeable = False
        return contents

    def adopt(self, buffer: Any) -> IREEArray:
        return IREEArray(buffer, self)

    def put(self, array: Any) -> IREEArray:
        if not isinstance(array, np.ndarray):
            array = np.from_dlpack(array, device="cpu")
        return self.adopt(self.copied(array))

    def holds(self, array: DeviceArray) -> bool:
        return isinstance(array, IREEArray) and array.place == f"iree:{self.driver}"
