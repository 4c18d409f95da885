"""A compiled program that is not loaded yet, and its form on disk: JSON, followed by raw bytes."""

from __future__ import annotations

import builtins
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.backends.codegen import flow, matmul
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.routines import addresses
from numfuse.backends.codegen.runtime import pool, recycling
from numfuse.backends.fingerprint import Fingerprint, Indescribable, is_atom
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Expr, Placeholder, Symbol
from numfuse.ir.exits import FrameState
from numfuse.ir.graph import Value
from numfuse.ir.location import Location
from numfuse.ir.types import OBJECT, Array, ArrayType
from numfuse.loops.ir.program import Allocate, Callback, Unwind
from numfuse.ops.effects import Check, HostCall, draws

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class SiteRecord:
    """A callback. In its types, `dims.result(k)` counts through its sizes, then its results."""

    # An int asks for the array of the result at that position.
    action: Check | HostCall | FrameState | int
    location: Location | None
    sizes: int
    operands: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    places: tuple[int, ...] = ()  # The word of each operand.

    @staticmethod
    def of(site: flow.CallbackSite) -> SiteRecord:
        step = site.step
        made = step.node.results if isinstance(step, Callback) else ()
        places: dict[Symbol, Dim] = {
            value: dims.result(at) for at, value in enumerate([*site.symbols, *made])
        }

        def placed(type: ArrayType) -> ArrayType:
            if all(isinstance(size, int) for size in type.shape):
                return type
            return type.map_dims(lambda size: dims.substitute(size, places.get))

        def types(values: Sequence[Value]) -> tuple[ArrayType, ...]:
            return tuple(placed(value.type) for value in values)

        if isinstance(step, Allocate):
            result = ArrayType(tuple(map(dims.result, range(len(step.shape)))), step.slot.dtype)
            return SiteRecord(step.result, None, result.ndim, (), (result,))
        op, operands = step.node.op, step.node.inputs
        if isinstance(step, Unwind):
            assert op.state
            return SiteRecord(
                op.state, None, len(site.symbols), types(step.node.saved), (), site.places
            )
        where, sizes = step.node.location, len(site.symbols)
        if isinstance(op, Check):
            return SiteRecord(op, where, sizes, types(operands[1:]), (), site.places)
        assert isinstance(op, HostCall)
        call = HostCall(op.name, op.function, types(made), borrows=op.borrows)
        return SiteRecord(call, where, sizes, types(operands), call.types, site.places)


@dataclass(frozen=True)
class Image:
    code: bytes
    imports: dict[str, Callable[[], int]]
    constants: dict[str, Array]
    sites: tuple[SiteRecord, ...]
    objects: tuple[object, ...]  # What each call's table of Python objects starts with.
    # Those that the caller makes beforehand. Passes may learn a size that capture did not.
    results: tuple[ArrayType | None, ...]
    workspace_bytes: int
    temp_bytes: int
    kernels: int
    is_brief: bool  # Whether a run is too short to be worth releasing the GIL for.


def _polynomial(terms: Any) -> Dim:
    return sum(dims.product(monomial) * factor for monomial, factor in terms)


def _call(name: Any, left: Dim, right: Dim) -> Dim:
    return dims.of(dims.Application(name, left, right))


def _array(data: bytes, dtype: Any, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(data, dtype).reshape(shape).copy()  # A copy is aligned.


# Reading an entry can call or name only what is listed here.
_RECORDS = (Image, SiteRecord, Check, HostCall, FrameState, ArrayType, Target, matmul.Variant)
_FINDERS = (
    *(pool.address, matmul.address, recycling.address, draws.address_of),
    *(addresses.of_fortran, addresses.of_sort, addresses.of_fourier_loop),
)
_MAKERS: dict[str, Callable[..., Any]] = {
    **{record.__name__: record for record in _RECORDS},
    "tuple": lambda *items: items,
    "dict": dict,
    "dtype": np.dtype,
    "array": _array,
    "sum": _polynomial,
    "call": _call,
    "size": dims.result,
    "error": functools.partial(getattr, builtins),
    "finder": lambda number, *arguments: functools.partial(_FINDERS[number], *arguments),
}


def to_bytes(image: Image, source: Fingerprint) -> bytes:
    """Raises `Indescribable` if the image holds a Python object that its source does not."""
    raw = bytearray()

    def tagged(tag: str, *parts: object) -> list[object]:
        return [tag, *map(plain, parts)]

    def plain(item: Any) -> object:
        if is_atom(item):
            return item
        if (number := source.number(item)) is not None:
            return ["reference", number]
        match item:
            case bytes():
                raw.extend(item)
                return ["bytes", len(raw) - len(item), len(raw)]
            case tuple():
                return tagged("tuple", *item)
            case dict():
                return tagged("dict", tuple(item.items()))
            case np.dtype():
                return tagged("dtype", item.name)
            case np.ndarray() if item.dtype != OBJECT:
                return tagged("array", item.tobytes(), item.dtype, item.shape)
            case Expr():
                return tagged("sum", item.terms)
            case dims.Application():
                return tagged("call", item.name, item.left, item.right)
            case Placeholder(prefix="r"):
                return tagged("size", item.position)
            case type(__name__=name) if vars(builtins).get(name) is item:
                return tagged("error", name)
            case functools.partial() if item.func in _FINDERS and not item.keywords:
                return tagged("finder", _FINDERS.index(item.func), *item.args)
        if type(item) in _RECORDS:
            values = (getattr(item, name) for name in item.__match_args__)
            return tagged(type(item).__name__, *values)
        if item is pool.address:
            return tagged("finder", _FINDERS.index(item))
        raise Indescribable(type(item))

    text = json.dumps(plain(image), separators=(",", ":")).encode()
    return len(text).to_bytes(_LENGTH_BYTES) + text + raw


def from_bytes(data: bytes, source: Fingerprint) -> Image:
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])

    def made(item: Any) -> Any:
        match item:
            case ["reference", number]:
                return source.references[number]
            case ["bytes", first, last]:
                return data[start + first : start + last]
            case [tag, *parts]:
                return _MAKERS[tag](*map(made, parts))
        return item

    image: Image = made(json.loads(data[_LENGTH_BYTES:start]))
    return image
