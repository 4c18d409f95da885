"""Copies of a call's inputs, so that a report can run it and leave the user's own alone."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from numfuse.frontend.boundary import signature
from numfuse.frontend.boundary.memory import view_at
from numfuse.frontend.boundary.signature import Kind, kind_of
from numfuse.frontend.program import Program
from numfuse.ir.devices import DeviceArray
from numfuse.ir.types import Array, is_bfloat16
from numfuse.loops.passes.buffers import ALIGNMENT

_WIDER = {"d": np.longdouble, "F": np.complex128, "D": np.clongdouble}


def on_host(array: Any) -> Array:
    return np.asarray(array.to_numpy() if isinstance(array, DeviceArray) else array)


def reachable(thing: Any) -> list[Any]:
    return list(signature.reachable(thing))


def duplicate(thing: Any) -> Any:
    """A deep copy whose arrays keep their strides, flags and overlaps, and are on the host.

    What cannot be copied, such as an open file, is shared.
    """
    items = reachable(thing)
    memo: dict[int, Any] = {}
    arrays = [x for x in items if type(x) in (np.ndarray, np.memmap) and not x.dtype.hasobject]
    for group in _overlapping(array for array in arrays if array.size):
        low, high = byte_bounds(group[0])[0], max(byte_bounds(array)[1] for array in group)
        block = np.empty(high - low + ALIGNMENT, np.uint8)
        shift = (low - block.ctypes.data) % ALIGNMENT - low
        for array in group:
            made = view_at(
                block, array.ctypes.data + shift, array.shape, array.strides, array.dtype, True
            )
            made[...] = array
            if not array.flags.writeable:
                made.flags.writeable = False
            memo[id(array)] = made
    memo |= {id(item): np.array(item.to_numpy()) for item in items if isinstance(item, DeviceArray)}
    return _deep_copy(thing, items, memo)


def widened(thing: Any) -> Any:
    """A deep copy with wider floats in its arrays, which then overlap no more."""
    items, memo = reachable(thing), {}
    for item in items:
        if isinstance(item, np.ndarray | DeviceArray):
            array = on_host(item)
            is_float = array.dtype.kind in "fc" or is_bfloat16(array.dtype)
            wider = _WIDER.get(array.dtype.char, np.float64)
            memo[id(item)] = array.astype(wider if is_float else array.dtype)
    return _deep_copy(thing, items, memo)


def _deep_copy(thing: Any, items: Sequence[Any], memo: dict[int, Any]) -> Any:
    for item in reversed(items):  # Parts come before what holds them.
        kind = kind_of(item)
        if kind is Kind.STATIC:
            memo[id(item)] = item
        elif (kind is Kind.BINDER or _is_opaque(item, kind)) and id(item) not in memo:
            attempt = dict(memo)  # A copy that fails leaves half-made objects in its memo.
            memo[id(item)] = item
            with contextlib.suppress(Exception):
                copy.deepcopy(item, attempt)
                memo = attempt
    return copy.deepcopy(thing, memo)


def _is_opaque(item: Any, kind: Kind) -> bool:
    is_keyed = kind is Kind.CONTAINER and isinstance(item, dict | set)
    return kind is Kind.OPAQUE or (is_keyed and not signature.has_known_keys(item))


def private_items(program: Program, items: Sequence[Any], is_for_host: bool) -> list[Any]:
    """A call's items, with copies of the arrays that it writes and of those that they overlap."""
    positions = {*program.written, *(at for group in program.groups for at, _ in group)}
    if is_for_host:
        positions.update(at for at in program.arrays if isinstance(items[at], DeviceArray))
    copies = duplicate({at: items[at] for at in positions})
    return [copies.get(at, item) for at, item in enumerate(items)]


def _overlapping(arrays: Iterator[Array]) -> list[list[Array]]:
    groups: list[list[Array]] = []
    reach = 0
    for array in sorted(arrays, key=byte_bounds):
        low, high = byte_bounds(array)
        if low >= reach:
            groups.append([])
        groups[-1].append(array)
        reach = max(reach, high)
    return groups
