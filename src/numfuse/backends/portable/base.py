"""The base of back ends that other packages build on a compiler of StableHLO."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.backends.portable.runner import Loaded, Runner, RuntimeArray
from numfuse.backends.protocol import Executable
from numfuse.ir.graph import Graph
from numfuse.ir.types import Array
from numfuse.stablehlo.exporting.lowering import Consumer
from numfuse.stablehlo.exporting.module import Module


class StableHLO(abc.ABC):
    """A back end that needs only `load`. Checks, writes and run-time sizes are done round it."""

    __module__ = "numfuse.backends"

    stages: tuple[str, ...] = ()

    def __init__(self, fast_math: bool = False) -> None:
        self.fast_math = fast_math

    @abc.abstractmethod
    def load(self, text: str, /) -> Callable[[Sequence[Array]], Sequence[Any]]:
        """Compile a module of static shapes, and return what runs its `@main`.

        That takes a NumPy array for each parameter, and gives what `np.asarray` accepts for each
        result. It must not write its arguments. Raise `Unsupported` for what the device lacks.
        """

    def compile(self, graph: Graph, /) -> Executable:
        return Runner(graph, _OnHost(self, Consumer(type(self).__name__, fast_math=self.fast_math)))

    def as_text(self, graph: Graph, stage: str, /) -> str:
        raise ValueError(f"{type(self).__name__} has no stage {stage!r}")


@dataclass(frozen=True)
class _OnHost:
    """A runtime whose arrays are on the host between calls."""

    backend: StableHLO
    lowering_target: Consumer

    def load(self, module: Module) -> Loaded:
        return self.backend.load(module.text)

    def fetch(self, buffer: Any) -> Array:
        return np.asarray(buffer)

    def put(self, array: Any) -> RuntimeArray:
        raise AssertionError("only a call with arrays on the device leaves its results there")

    adopt = put
