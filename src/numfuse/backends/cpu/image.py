"""A compiled program that is not loaded yet, and its form on disk."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.backends.codegen import flow
from numfuse.backends.fingerprint import Fingerprint, Indescribable
from numfuse.backends.records import Reader, Row, Writer
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.exits import FrameState
from numfuse.ir.graph import Value
from numfuse.ir.location import Location
from numfuse.ir.types import Array, ArrayType
from numfuse.loops.ir.program import Allocate, Callback, Unwind
from numfuse.ops.effects import Check, HostCall

_CLASSES = {name: one for name, one in vars(builtins).items() if isinstance(one, type)}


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
    needs_gil: bool  # Whether it draws from a `random.Random`, which nothing else guards.


def to_bytes(image: Image, source: Fingerprint) -> bytes:
    """Raises `Indescribable` if the image holds a Python object that its source does not."""

    def special(item: Any) -> Row | None:
        if (number := source.number(item)) is not None:
            return "reference", number
        if isinstance(item, Value):
            raise Indescribable(Value)
        if isinstance(item, type) and _CLASSES.get(item.__name__) is item:
            return "built in", item.__name__
        return None

    writer = Writer(special)
    writer.number(image)
    return writer.section()


def from_bytes(data: bytes, source: Fingerprint) -> Image:
    makers: Any = {"reference": source.references.__getitem__, "built in": _CLASSES.__getitem__}
    image: Image = Reader(makers).read(data)
    return image
