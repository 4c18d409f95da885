"""Arrays on one of XLA's devices."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from numfuse.backends.portable.runner import RuntimeArray
from numfuse.ir.types import Array


def copied_to(device: Any, array: Any) -> Any:
    """A buffer that shares no memory with a NumPy array, or one that speaks DLPack."""
    with jax.enable_x64(True):  # Otherwise JAX narrows 64 bits to 32.
        if not isinstance(array, np.ndarray | jax.Array):
            is_on_host = array.__dlpack_device__()[0] == 1
            array = (
                np.from_dlpack(array) if is_on_host else jax.dlpack.from_dlpack(array, copy=True)
            )
        # On the CPU, JAX may use the very memory that it is given.
        own = np.array(array, order="C") if isinstance(array, np.ndarray) else array.copy()
        return jax.device_put(own, device).block_until_ready()


class XLAArray(RuntimeArray):
    def __init__(self, buffer: Any, device: Any) -> None:
        self.buffer, self.place = buffer, device
        self.shape, self.dtype = buffer.shape, buffer.dtype

    def to_numpy(self) -> Array:
        return np.asarray(self.buffer)

    def assign(self, array: Array) -> None:
        self.buffer = copied_to(self.place, array)

    def __dlpack__(self, **options: Any) -> Any:
        return self.buffer.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.buffer.__dlpack_device__()
