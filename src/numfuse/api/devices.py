"""`device_put`, and calls whose arguments live on a device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from numfuse.backends import registry
from numfuse.backends.protocol import Backend, Device, Executable
from numfuse.frontend.containers import trees
from numfuse.frontend.trace import active
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph
from numfuse.ir.types import DTYPES, Array


def device_put(x: Any, device: str | Backend | Device = "xla") -> Any:
    """`x`, with each array that has an axis on a back end's device. Other leaves stay as they are.

    A compiled call that gets such arrays returns its own arrays there too.
    """
    if active():
        return x
    is_device = isinstance(device, Device) and not isinstance(device, type)
    place: Any = device if is_device else registry.chosen(cast(Backend, device))
    leaves, structure = trees.flatten(x, _is_foreign)
    distinct = {id(leaf): leaf for leaf in leaves}  # Tied weights stay one array.
    moved = {key: _put(leaf, place) for key, leaf in distinct.items()}
    return structure.build([moved[id(leaf)] for leaf in leaves])


def _is_foreign(item: object) -> bool:
    return hasattr(item, "__dlpack__") or hasattr(item, "__cuda_array_interface__")


def _put(leaf: Any, place: Backend | Device) -> Any:
    if not (_is_foreign(leaf) or isinstance(leaf, DeviceArray)) or not leaf.shape:
        return leaf
    if isinstance(leaf, np.ndarray) and type(leaf) not in (np.ndarray, np.memmap):
        raise TypeError(f"a {type(leaf).__name__} cannot go to a device: pass a plain array")
    if not isinstance(place, Device):
        return np.array(leaf, order="C")  # This back end works on NumPy's arrays.
    if isinstance(leaf, DeviceArray):
        return leaf if place.holds(leaf) else place.put(leaf.to_numpy())
    if isinstance(leaf, np.ndarray):
        if leaf.dtype.newbyteorder("=") not in DTYPES:
            raise TypeError(f"an array of dtype {leaf.dtype} cannot go to a device")
        leaf = np.require(leaf, leaf.dtype.newbyteorder("="), ["C", "A", "E"])
    return place.put(leaf)


def with_transfers(executable: Executable, graph: Graph, backend: Backend) -> Executable:
    """Copy the arguments that live elsewhere to the host, and back if they are written."""
    device = backend if isinstance(backend, Device) else None  # Testing for a protocol is slow.

    @functools.wraps(executable, assigned=(), updated=())
    def run(arguments: Sequence[Any]) -> Sequence[Array]:
        copies = {
            at: np.array(item.to_numpy(), order="C")
            for at, item in enumerate(arguments)
            if isinstance(item, DeviceArray) and not (device and device.holds(item))
        }
        results = executable([copies.get(at, item) for at, item in enumerate(arguments)])
        for at in copies.keys() & graph.writes.values():
            arguments[at].assign(copies[at])
        return results

    return run
