"""The Python side of one call: its objects, and the host calls that the device asks for."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from numfuse.ir.graph import Effect, Value
from numfuse.ir.interpreter import Interpreter
from numfuse.ir.types import INDEX, OBJECT, Array, ArrayType, box
from numfuse.stablehlo.exporting.host import HostStep
from numfuse.stablehlo.exporting.module import Module

_running: dict[int, HostState] = {}


def trimmed(value: Value, padded: Array, sizes: Iterator[Array]) -> Array:
    """Without its padding. `sizes` gives the size of each axis that has any."""
    ends: Any = [slice(size if isinstance(size, int) else int(next(sizes))) for size in value.shape]
    return padded[(*ends, ...)]


def _padded(array: Array | None, type: ArrayType) -> Array:
    if array is not None and array.shape == type.shape:
        return array
    shape: Any = type.shape
    padded = np.zeros(shape, type.dtype)
    if array is not None:  # One that does not fit fails the check that follows.
        common = tuple(map(slice, map(min, array.shape, shape)))
        padded[common] = array[common]
    return padded


def serve(callback: HostStep, caller: Array, is_clear: Array, *operands: Array) -> list[Array]:
    """What a runtime calls for a callback, on any thread."""
    call = _running.get(int(caller))
    results = call.ask(callback, operands) if call and is_clear else None
    missing: list[Array | None] = [None] * len(callback.node.results)
    found = [np.array(results is not None), *(results or missing)]
    return [_padded(array, type) for array, type in zip(found, callback.types, strict=True)]


class HostState:
    """A program that outgrows a guess runs again. Host calls that it has made are not repeated."""

    def __init__(self, constants: Sequence[Any]) -> None:
        self.objects = list(constants)
        self.error: BaseException | None = None
        self._answers: list[list[Array]] = []
        self._answered = 0
        self._remembers = False
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def to_device(self, array: Array) -> Array:
        if array.dtype != OBJECT:
            return array
        self.objects.append(array[()])
        return np.array(len(self.objects) - 1, INDEX)

    def from_device(self, value: Value, array: Array) -> Array:
        return box(self.objects[int(array)]) if value.dtype == OBJECT else array

    def run(
        self, module: Module, loaded: Callable[[Sequence[Any]], Sequence[Any]], inputs: list[Any]
    ) -> Sequence[Any]:
        if module.takes_caller:
            inputs = [*inputs, np.array(id(self), INDEX)]
        _running[id(self)], self._answered, self._remembers = self, 0, module.has_guesses
        try:
            if any(callback.node.effect for callback in module.callbacks):
                return self._run_aside(loaded, inputs)
            return loaded(inputs)
        finally:
            del _running[id(self)]

    def _run_aside(
        self, loaded: Callable[[Sequence[Any]], Sequence[Any]], inputs: list[Any]
    ) -> Sequence[Any]:
        """The user's code runs on the user's thread, with its locks, contexts and signals."""
        outputs: Future[Sequence[Any]] = Future()

        def execute() -> None:
            try:
                outputs.set_result(loaded(inputs))
            except BaseException as error:
                outputs.set_exception(error)
            finally:
                self._requests.put(None)

        threading.Thread(target=execute, name="numfuse-device").start()
        self._attend()
        if self.error and not isinstance(self.error, Exception):
            raise self.error
        return outputs.result()

    def _attend(self) -> None:
        """Answer until the program ends. After an exception or an interrupt, every call fails."""
        reply = None
        while True:
            try:
                if reply:
                    reply.put(None)
                if (request := self._requests.get()) is None:
                    return
                callback, operands, reply = request
                if self.error is None:
                    reply.put(self._answer(callback, operands))
                    reply = None
            except BaseException as error:
                self.error = error

    def ask(self, callback: HostStep, operands: Sequence[Array]) -> list[Array] | None:
        if not callback.node.effect:
            return self._answer(callback, operands)
        reply: queue.SimpleQueue[list[Array] | None] = queue.SimpleQueue()
        self._requests.put((callback, operands, reply))
        return reply.get()

    def _answer(self, callback: HostStep, operands: Sequence[Array]) -> list[Array]:
        node, interpreter = callback.node, Interpreter()
        is_effect = node.effect is not Effect.NONE
        self._answered += is_effect
        if is_effect and self._answered <= len(self._answers):
            return self._answers[self._answered - 1]
        count = len(node.operands)
        interpreter.arrays.update(zip(callback.symbols, operands[count:], strict=True))
        for value, padded in zip(node.operands, operands, strict=False):
            ends: Any = (slice(interpreter.dim(size)) for size in value.shape)
            interpreter.arrays[value] = self.from_device(value, np.array(padded[(*ends, ...)]))
        interpreter.step(node)
        results = [self.to_device(interpreter.arrays[value]).copy() for value in node.results]
        if is_effect and self._remembers:
            self._answers.append(results)
        return results
