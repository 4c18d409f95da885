"""One number from a random stream: a `Generator`, a `RandomState` or a `random.Random`.

A host call *opens* a stream, which gives an address. Draws then work on the stream's own memory, so
however a call ends, it is left as Python would leave it. At that address lie

    0   a `bitgen_t`, or for a `Random` the pointer to its Mersenne Twister
    48  whether a `RandomState` or a `Random` has a spare Gaussian, as a C int
    56  that Gaussian
"""

from __future__ import annotations

import ctypes
import functools
import random
import threading
import weakref
from collections.abc import Sequence
from dataclasses import field
from typing import Any, Literal, TypeAlias

import numpy as np

from numfuse.ir.graph import Value, primitive
from numfuse.ir.types import INDEX, Array, ArrayType, DType
from numfuse.ops.effects import HostCall

Stream: TypeAlias = Literal["Generator", "RandomState", "Random"]
OPENING = "the opening of a random stream"  # The name of the host call to `open_stream`.
HAS_SPARE, SPARE = 48, 56
SCRATCH_WORDS = 32  # More than NumPy's `binomial_t` takes.
_BITGEN_BYTES = 40
_SETTING_UP = """
    seed spawn default_rng Generator RandomState Random
    SeedSequence PCG64 PCG64DXSM MT19937 Philox SFC64
"""
_METHOD = "method_"
# By its address, the lock of each stream that has been opened.
locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_scratches: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By a stream's lock.


class _Record(ctypes.Structure):
    _fields_ = (
        ("twister", ctypes.c_void_p),
        ("unused", ctypes.c_char * (HAS_SPARE - 8)),
        ("has_spare", ctypes.c_int),
        ("spare", ctypes.c_double),
    )


class _RandomLock:
    """A `Random` has no lock, and its spare Gaussian is an attribute. While this is held, native
    code finds that in a record instead."""

    def __init__(self, stream: random.Random) -> None:
        self.stream = weakref.ref(stream)
        self.record = _Record(id(stream) + object.__basicsize__)
        self._lock = threading.RLock()
        self._loaded: float | None = None

    def acquire(self, blocking: bool = True) -> bool:
        if not self._lock.acquire(blocking):
            return False
        self._loaded = spare = getattr(self.stream(), "gauss_next", None)
        self.record.has_spare, self.record.spare = (
            spare is not None,
            0.0 if spare is None else spare,
        )
        return True

    def release(self) -> None:
        try:
            spare = self.record.spare if self.record.has_spare else None
            if spare != self._loaded and (stream := self.stream()):
                stream.gauss_next = self._loaded = spare  # type: ignore[attr-defined]
        finally:
            self._lock.release()

    __enter__ = acquire

    def __exit__(self, *details: object) -> None:
        self.release()


_random_locks: weakref.WeakKeyDictionary[random.Random, _RandomLock] = weakref.WeakKeyDictionary()


@functools.cache
def legacy_offset() -> int | None:
    """Where a `RandomState` has its `bitgen_t`, if a pointer to that and the spare follow it."""
    stream = np.random.RandomState(np.random.SFC64(0))
    stream.standard_normal()
    spare = stream.get_state(legacy=False)["gauss"]
    for offset in range(object.__basicsize__, type(stream).__basicsize__ - SPARE, 8):
        address = id(stream) + offset
        record, pointer = (
            _Record.from_address(address),
            _Record.from_address(address + _BITGEN_BYTES),
        )
        if (pointer.twister, record.has_spare, record.spare) == (address, 1, spare):
            return offset
    return None


@functools.cache
def is_random_as_expected() -> bool:
    """Whether a `Random` starts with its position and its words."""
    (stream := random.Random(0)).random()
    *words, position = stream.getstate()[1]
    if random.Random.__basicsize__ < object.__basicsize__ + 4 * (len(words) + 1):
        return False
    held = (ctypes.c_uint32 * (len(words) + 1)).from_address(id(stream) + object.__basicsize__)
    return held[:] == [position, *words]


def located(stream: Any) -> tuple[int, Any]:
    """Its address and its lock."""
    if type(stream) is np.random.RandomState:
        return id(stream) + (legacy_offset() or 0), stream._bit_generator.lock
    if type(stream) is np.random.Generator:
        bits = stream.bit_generator
        return int(bits.ctypes.bit_generator.value or 0), bits.lock
    lock = _random_locks.get(stream) or _random_locks.setdefault(stream, _RandomLock(stream))
    return ctypes.addressof(lock.record), lock


def open_stream(stream: Any) -> int:
    """Its address. Whoever draws from that must hold its lock."""
    address, lock = located(stream)
    if locks.get(address) is not lock:
        locks[address] = lock
    return address


def sets_up_stream(name: str) -> bool:
    """Whether a listed host call makes, seeds or opens a stream. Only Python can do that."""
    return name == OPENING or name.rpartition(".")[2] in _SETTING_UP.split()


@primitive
class Draw(HostCall):
    """A host call that a back end may make natively.

    `symbol` is a function that NumPy exports, or `method_` and the name of one of the stream's own
    methods. The operands are scalars: the stream's address, the parameters, and last the number's
    position in the array that is being drawn, or else 0.

    With no `stream` there is no address, and `symbol` is a function of the C library. A sampler
    that is captured from source needs those, since numfuse's own may round another way.
    """

    symbol: str = field(repr=True)
    stream: Stream | None = field(repr=False)
    may_remember: bool = field(default=False, repr=False, kw_only=True)


def address_of(symbol: str) -> int:
    """NumPy exports its distributions from this library, for use through CFFI."""
    function = getattr(ctypes.CDLL(np.random._generator.__file__), symbol)
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


def scratch_offsets(symbol: str) -> tuple[int, ...]:
    """Some functions also take pointers to memory that the numbers of one array share."""
    if symbol == "random_binomial":
        return (0,)
    return (0, 4) if symbol.startswith("random_buffered_") else ()


@functools.cache
def _caller(symbol: str, dtypes: tuple[DType, ...]) -> ctypes._FuncPointer:
    return ctypes.CFUNCTYPE(*map(np.ctypeslib.as_ctypes_type, dtypes))(address_of(symbol))


def _call_function(symbol: str, dtype: DType, *operands: Array) -> list[Array]:
    function = _caller(symbol, (dtype, *(operand.dtype for operand in operands[:-1])))
    return [np.array(function(*(operand.item() for operand in operands[:-1])), dtype)]


def _call_sampler(symbol: str, dtype: DType, *operands: Array) -> list[Array]:
    *given, position = operands
    with (lock := locks[address := int(given[0])]):
        if symbol.startswith(_METHOD):
            if isinstance(lock, _RandomLock):
                stream = lock.stream()
            else:
                stream = ctypes.cast(address - (legacy_offset() or 0), ctypes.py_object).value
            method = getattr(stream, symbol.removeprefix(_METHOD))
            return [np.array(method(*(operand.item() for operand in given[1:])), dtype)]
        for offset in scratch_offsets(symbol):
            if not position and not offset:
                _scratches[lock] = np.zeros(SCRATCH_WORDS, INDEX)
            given.append(np.array(_scratches[lock].ctypes.data + offset))
        return _call_function(symbol, dtype, *given, position)


def draw(
    name: str, stream: Stream | None, symbol: str, dtype: DType, operands: Sequence[Value]
) -> Value:
    function = functools.partial(_call_sampler if stream else _call_function, symbol, dtype)
    return Draw(name, function, (ArrayType((), dtype),), symbol, stream)(*operands)
