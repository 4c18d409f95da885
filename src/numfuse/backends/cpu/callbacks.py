"""Serves a running program's callbacks: failed checks, host calls and frame states.

A host call may be in a hot loop, so all that its site fixes is worked out once.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.backends.codegen.storage import TOO_LARGE
from numfuse.backends.cpu.image import SiteRecord
from numfuse.backends.cpu.results import SMALLEST_RECYCLED, recycled_arrays
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.exits import FrameState, note_progress
from numfuse.ir.location import blame
from numfuse.ir.types import INDEX, INDEX_SCALAR, OBJECT, Array, ArrayType, DType
from numfuse.loops.ir.expressions import machine_dtype
from numfuse.ops.effects import Check, HostCall

POLLED = -1  # In place of a site's number: the program has paused to let signals be handled.
WORD = ctypes.sizeof(ctypes.c_int64)
_word_at = ctypes.c_int64.from_address
_DATA = object.__basicsize__  # An array's data pointer directly follows its object header.


class _Item:
    """An operand or result of a site, and its place among the words or the sizes."""

    def __init__(self, place: int, type: ArrayType) -> None:
        self.place = place
        self.shape: Any = type.shape
        self.is_static = all(isinstance(size, int) for size in type.shape)
        self.dtype, self.machine_dtype = type.dtype, machine_dtype(type.dtype)
        self.is_object, self.is_size = type.dtype == OBJECT, type == INDEX_SCALAR


class PreparedSite:
    def __init__(self, site: SiteRecord) -> None:
        self.action, self.location, self.sizes = site.action, site.location, site.sizes
        self._site = site
        self.borrows = isinstance(site.action, HostCall) and site.action.borrows
        self.results = [_Item(at, type) for at, type in enumerate(site.results, site.sizes)]
        count = max(site.sizes, max(site.places, default=-2) + 2, len(site.results))
        self.words_at = (ctypes.c_int64 * count).from_address

    @functools.cached_property
    def operands(self) -> list[_Item]:
        """Made when first needed, since most sites are exits that are never taken."""
        return list(map(_Item, self._site.places, self._site.operands))


class CallState:
    """The state of one call, and the handler of its callbacks."""

    __slots__ = ("argument_count", "lent", "objects", "sites")

    def __init__(
        self,
        sites: Sequence[PreparedSite],
        objects: list[object],
        argument_count: int,
    ) -> None:
        self.argument_count = argument_count
        self.sites = sites
        self.objects = objects
        self.lent: list[Array] = []  # The last host call's results, which the program reads.

    def close(self) -> None:
        """Let go of whatever the program held while it ran."""

    def handle(self, boxed: Array) -> Array:
        self.objects.append(boxed[()])
        return np.array(len(self.objects) - 1, INDEX)

    def __call__(self, number: int, address: int) -> None:
        if number == POLLED:
            return
        site = self.sites[number]
        action, words = site.action, site.words_at(address)
        sizes = dict(enumerate(words[: site.sizes])) if site.sizes else {}
        operands = self._operands(site, words, sizes) if site.operands else ()
        if isinstance(action, Check):
            raise blame(action.error(*operands), site.location)
        assert isinstance(action, HostCall)  # Native code makes results: see `results.Answers`.
        try:
            returned = action.function(*operands)
        except BaseException as error:
            raise blame(error, site.location)  # noqa: B904
        self.lent = self._results(site, action, returned, sizes)
        for position, array in enumerate(self.lent):
            words[position] = _word_at(id(array) + _DATA).value

    def unwind(self, number: int, address: int, arrays: int, error: BaseException) -> None:
        """Note a frame state on the exception. `arrays` is the address of the program's own."""
        site = self.sites[number]
        state, words = site.action, site.words_at(address)
        assert isinstance(state, FrameState)
        arguments = set((ctypes.c_int64 * self.argument_count).from_address(arrays))
        saved = self._operands(site, words, dict(enumerate(words[: site.sizes])), arguments)
        note_progress(error, state.progress(saved))

    def _operands(
        self, site: PreparedSite, words: Any, sizes: Mapping[int, int], lasting: Container[int] = ()
    ) -> list[Array]:
        """Copies, except of the arrays whose addresses are `lasting`."""
        arrays: list[Array] = []
        for item in site.operands:
            if item.is_object:
                array = np.empty((), OBJECT)
                array[()] = self.objects[words[item.place]]
            elif not item.shape:
                array = np.ndarray((), item.machine_dtype, words, WORD * item.place).copy()
            else:
                shape = item.shape if item.is_static else _concrete(item.shape, sizes)
                address = words[item.place]
                take = _view if site.borrows or address in lasting else _copy
                is_blank = not address and 0 not in shape
                array = (_blank if is_blank else take)(address, shape, item.machine_dtype)
            arrays.append(array)
        return arrays

    def _results(
        self, site: PreparedSite, op: HostCall, returned: Sequence[Array], sizes: dict[int, int]
    ) -> list[Array]:
        arrays = []
        for item, result in zip(site.results, returned, strict=True):
            array = np.asarray(result, order="C")
            shape = item.shape if item.is_static else _concrete(item.shape, sizes)
            # The program trusts the declared type when it reads this memory.
            if array.shape != shape or array.dtype != item.dtype:
                found, wanted = f"{array.dtype}{list(array.shape)}", f"{item.dtype}{list(shape)}"
                raise blame(TypeError(f"{op.name} returned {found}, not {wanted}"), site.location)
            if item.is_size:
                sizes[item.place] = int(array)
            if item.is_object:
                array = self.handle(array)
            arrays.append(array if array.flags.aligned else array.copy())
        return arrays


def _view(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))


def _blank(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    """An array that has no contents, such as one that stands for None, takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _copy(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    array = _empty(shape, dtype)
    if array.size:
        ctypes.memmove(_word_at(id(array) + _DATA).value, address, array.nbytes)
    return array


def _concrete(shape: Shape, sizes: Mapping[int, int]) -> Any:
    return tuple(dims.fill(size, "r", sizes) for size in shape)


def is_large(shape: tuple[int, ...], dtype: DType) -> bool:
    return SMALLEST_RECYCLED <= math.prod(shape) * dtype.itemsize < TOO_LARGE


def _empty(shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        if is_large(shape, dtype):
            return recycled_arrays([(shape, dtype)])[0]
        return np.empty(shape, dtype)
    except ValueError as error:
        raise MemoryError(f"cannot allocate an array of shape {shape}: {error}") from None
