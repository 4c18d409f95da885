"""Finds the stream and the lowering for a call, and emits draws from that stream."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.sources import Global
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.calling import call_method
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.trace import current
from numfuse.frontend.values.lowerings import DECLINED, HANDLERS, RULES, Unlowered, unsupported
from numfuse.frontend.values.tracers import Opaque
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, ArrayType, DType
from numfuse.libraries.numpy.operands import flat, static
from numfuse.ops import build
from numfuse.ops.effects import draws
from numfuse.ops.sources import Undefined
from numfuse.ops.views import Window

_Function = TypeVar("_Function", bound=Callable[..., Any])
NEW, LEGACY = np.random.Generator, np.random.RandomState
# By class and name. Each takes a `Stream` first, and may raise `Unlowered` before it draws.
METHODS: dict[tuple[type, str], Callable[..., Any]] = {}
_MOST_SPAWNED = 64  # A loop over them is unrolled.
_signature = functools.cache(inspect.signature)


def lowers(names: str, *classes: type) -> Callable[[_Function], _Function]:
    def register(lowering: _Function) -> _Function:
        METHODS.update({(cls, name): lowering for cls in classes for name in names.split()})
        return lowering

    return register


@functools.cache
def numpy_fuses() -> bool:
    """Whether NumPy's C compiler has made one rounding of `a + b * c`, as is usual on ARM64."""
    shares, drawn = LEGACY(0).random(64), LEGACY(0).uniform(0.1, 0.8, 64)
    return not np.array_equal(drawn, 0.1 + (0.8 - 0.1) * shares)


def element(vector: Value, index: Value) -> Value:
    return build.view(vector, Window((), (index.dim,)))


def replaced(vector: Value, index: Value, number: Value) -> Value:
    return build.update(vector, Window((), (index.dim,)), number)


class Stream:
    """One call of a method of an open stream."""

    def __init__(self, receiver: Opaque, address: Value, name: str) -> None:
        self.receiver, self._address, self.has_drawn = receiver, address, False
        self._kind: Any = type(receiver.example).__name__
        self.is_legacy, self.title = type(receiver.example) is LEGACY, f"{self._kind}.{name}"

    def one(
        self, symbol: str, dtype: DType, *parameters: Value, position: Value | None = None
    ) -> Value:
        """With a loop's index as `position`, no thread and no Ctrl-C can split that loop."""
        if self.is_legacy and symbol.startswith("method_") and numpy_fuses():
            raise Unlowered  # Ours would round otherwise.
        self.has_drawn = True
        operands = [*parameters, position or build.constant(0, INDEX)]
        if not symbol.startswith(("random_", "method_")):
            return draws.draw(self.title, None, symbol, dtype, operands)
        return draws.draw(self.title, self._kind, symbol, dtype, [self._address, *operands])

    def many(self, symbol: str, dtype: DType, shape: Shape, *parameters: Value) -> Value:
        """An array in C order. Each parameter is a scalar, or has that shape."""
        if not shape:
            return self.one(symbol, dtype, *parameters)
        columns = [flat(value) if value.shape else value for value in parameters]

        def step(index: Value, filled: Value) -> list[Value]:
            given = (element(value, index) if value.shape else value for value in columns)
            return [replaced(filled, index, self.one(symbol, dtype, *given, position=index))]

        count = dims.product(shape)
        (filled,) = build.repeat(count, [Undefined(ArrayType((count,), dtype))()], step)
        return build.reshape(filled, shape)


def _can_open(item: Any) -> bool:
    cls = type(item.example) if isinstance(item, Opaque) else None
    if cls is LEGACY:
        return draws.legacy_offset() is not None
    return cls is NEW or (cls is random.Random and draws.is_random_as_expected())


def _opened(stream: Opaque) -> Any:
    return call_host(draws.OPENING, draws.open_stream, [stream], {}, 0, effect=Effect.DRAWS)


def _open_where_made(result: Any) -> None:
    """So that no loop has to."""
    if _can_open(result):
        # As an option of a choice it keeps its address, which a joined object would lose.
        result.state, result.stays_apart = _opened(result), True


def _drawn(stream: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of this call of a method, or DECLINED if Python has to make it."""
    if not _can_open(stream) or not (lowering := METHODS.get((type(stream.example), name))):
        return DECLINED
    try:
        _signature(lowering).bind(None, *args, **kwargs)
    except TypeError:
        return DECLINED
    if stream.state is None and stream.birth < 0:
        with current().at_root():
            _open_where_made(stream)
    if stream.state is None:
        return DECLINED
    opened = Stream(stream, stream.state.value, name)
    try:
        return lowering(opened, *args, **kwargs)
    except Unlowered:
        if opened.has_drawn:  # A host call would draw again.
            raise unsupported(f"`{opened.title}` with these arguments") from None
        return DECLINED


@lowers("spawn", NEW)
def _spawn(stream: Stream, n_children: Any) -> Any:
    count = static(n_children)
    if type(count) is not int or not 0 <= count <= _MOST_SPAWNED:
        raise Unlowered
    given, expected = (stream.receiver, "spawn", count), [stream.receiver.example] * count
    children = call_host(stream.title, call_method, given, {}, expected, effect=Effect.DRAWS)
    for child in children:
        _open_where_made(child)
    return children


def _from_global(module: ModuleType, held: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    stream = session().inputs.root((id(module), held), Global(vars(module), held), module.__name__)
    return _drawn(stream, name, args, kwargs)


def handle_functions(module: ModuleType, held: str) -> None:
    """Those of a module that are methods of the stream that it has under the name `held`."""
    for name in module.__all__:
        if getattr(function := getattr(module, name), "__self__", None) is vars(module)[held]:
            HANDLERS[function] = functools.partial(_from_global, module, held, name)


RULES.call_method = lambda method, args, kwargs: _drawn(method.receiver, method.name, args, kwargs)
RULES.note_host_result = _open_where_made
handle_functions(np.random.mtrand, "_rand")
HANDLERS[np.random.sample] = HANDLERS[np.random.ranf] = HANDLERS[np.random.random_sample]
