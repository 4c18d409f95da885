"""Things that are stored as one array: numbers, and arrays wherever they live."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from numfuse.backends.mesh.arrays import HostShards
from numfuse.ir.devices import DeviceArray
from numfuse.ir.types import Array
from numfuse.nn._files.encoding import PIECE_BYTES, Tensor


class Unstorable(Exception):
    """Its message says what the thing is."""


class StoredArray(NamedTuple):
    """`restore` makes a thing like the one that `tensor` came from, out of the file's array."""

    tensor: Tensor
    restore: Callable[[Array], Any]
    is_resizable: bool = False  # Whether the file's may have another size, and width of element.


def is_instance(item: object, module: str, *names: str) -> bool:
    """Of a class of an optional library. If that has not been imported, it has no instances."""
    library = sys.modules.get(module)
    return library is not None and isinstance(item, tuple(getattr(library, n) for n in names))


def _on_host(array: Array, restore: Callable[[Array], Any] = np.asarray) -> StoredArray:
    return StoredArray(Tensor(array.shape, array.dtype, lambda: [array]), restore)


def resizable(array: Array) -> StoredArray:
    return _on_host(array)._replace(is_resizable=True)


def as_json(value: Any) -> StoredArray:
    """Text, integers of any size, and lists and dicts of them, as the bytes of their JSON."""

    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic) and item.dtype.char in "?bBhHiIlLqQefdU":
            return item.tolist()
        raise Unstorable(f"a holder of a {type(item).__name__}")

    text = np.frombuffer(json.dumps(value, default=plain).encode(), np.uint8)
    return resizable(text)._replace(restore=lambda array: json.loads(array.tobytes()))


def _rows(array: HostShards) -> Iterator[Array]:
    """The whole of a sharded array, a few rows at a time."""
    count, *rest = array.shape
    step = max(PIECE_BYTES // max(math.prod(rest) * array.dtype.itemsize, 1), 1)
    for start in range(0, count, step):
        piece = np.empty((min(step, count - start), *rest), array.dtype)
        for rank, (rows, *others) in array.indexes.items():
            low, high = max(rows.start, start), min(rows.stop, start + step)
            if low < high:
                block = array.blocks[rank][low - rows.start : high - rows.start]
                piece[(slice(low - start, high - start), *others)] = block
        yield piece


def _placed(item: DeviceArray) -> StoredArray:
    def pieces() -> Iterator[Array]:
        if isinstance(item, HostShards) and item.mesh.comm is None:
            yield from _rows(item)
        else:
            yield item.to_numpy()

    def restore(array: Array) -> DeviceArray:
        made = item.copy()
        made.assign(array)
        return made

    return StoredArray(Tensor(tuple(item.shape), item.dtype, pieces), restore)


def _jax(item: Any) -> StoredArray:
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key):
        data, kind = _jax(jax.random.key_data(item)), jax.random.key_impl(item)
        return StoredArray(
            data.tensor, lambda x: jax.random.wrap_key_data(data.restore(x), impl=kind)
        )

    def restore(array: Array) -> Any:
        with jax.enable_x64(True):  # Else a float64 would be rounded.
            return jax.device_put(array, item.sharding if item.committed else None)

    return StoredArray(Tensor(item.shape, item.dtype, lambda: [np.asarray(item)]), restore)


def _torch(item: Any) -> StoredArray:
    torch = sys.modules["torch"]
    is_plain = type(item) in (torch.Tensor, torch.nn.Parameter) and not item.is_meta
    if not is_plain or item.layout != torch.strided:
        raise Unstorable(f"a {type(item).__name__} that is not a dense array")
    try:
        dtype = torch.empty(0, dtype=item.dtype, device="cpu").numpy().dtype
    except TypeError:
        raise Unstorable(f"a tensor of {item.dtype}") from None

    def restore(array: Array) -> Any:
        made = torch.from_numpy(array).to(item.device)
        made = torch.nn.Parameter(made, False) if isinstance(item, torch.nn.Parameter) else made
        return made.requires_grad_(item.requires_grad)

    return StoredArray(Tensor(tuple(item.shape), dtype, lambda: [item.numpy(force=True)]), restore)


def on_host(item: Any) -> StoredArray | None:
    """A number, or a plain array of numbers."""
    if type(item) in (bool, int, float, complex):
        return _on_host(np.asarray(item), lambda array: type(item)(array[()]))
    if type(item) in (np.ndarray, np.memmap, np.matrix) or isinstance(item, np.generic):
        if item.dtype.names is None and item.dtype.kind in "biufcV":
            if isinstance(item, np.generic):
                return _on_host(np.asarray(item), lambda array: type(item)(array[()]))
            cls = np.matrix if type(item) is np.matrix else np.ndarray
            return _on_host(np.asarray(item), lambda array: array.view(cls))
    return None


def elsewhere(item: Any) -> StoredArray | None:
    """An array on a device, in shards, or of another library."""
    if isinstance(item, StoredArray):
        return item
    if isinstance(item, DeviceArray):
        return _placed(item)
    if is_instance(item, "jax", "Array"):
        return _jax(item)
    return _torch(item) if is_instance(item, "torch", "Tensor") else None
