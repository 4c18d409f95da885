"""The most that this machine does in a second, measured with code from the same compiler."""

from __future__ import annotations

import functools
import math
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from numfuse.backends.codegen.runtime import pool
from numfuse.backends.cpu.backend import CPU
from numfuse.ir.graph import Graph, Value, building
from numfuse.ir.types import ArrayType, DType
from numfuse.ops import build
from numfuse.ops.build import repeat
from numfuse.ops.reductions import MatMul

_MEMORY_BYTES = 256 << 20  # More than a processor's caches hold.
_CACHE_BYTES = 512 << 10  # For each thread.
_CACHE_PASSES = 256
_SIDE = 384  # For one thread. Short runs give the best chance of one that nothing interrupts.
_FEWEST_TRIES = 4
_SECONDS = 0.06  # For each figure.


@dataclass(frozen=True)
class Ceilings:
    """Bytes and flops in a second, with all threads."""

    memory: float
    cache: float
    single: float
    double: float
    threads: int

    def compute(self, dtype: DType | None) -> float:
        return self.double if dtype is not None and dtype.char in "dD" else self.single

    def __str__(self) -> str:
        return (
            f"{self.memory / 1e9:.0f} GB/s from memory, {self.cache / 1e9:.0f} GB/s from cache, "
            f"{self.single / 1e9:.0f} GFLOP/s in float32 and {self.double / 1e9:.0f} in float64"
        )


def _best_seconds(type: ArrayType, body: Callable[[Value], Value], in_place: bool) -> float:
    with building(Graph()) as graph:
        graph.results = [body(graph.parameter(type))]
    graph.writes = {0: 0} if in_place else {}
    run = functools.partial(CPU().compile(graph), [np.ones(type.shape, type.dtype)])
    times: list[float] = []
    while len(times) < _FEWEST_TRIES or sum(times) < _SECONDS:
        times.append(timeit.timeit(run, number=1))
    return min(times)


def _bandwidth(size: int, passes: int) -> float:
    """Negating an array in place reads and writes each byte, and does next to nothing else."""

    def body(array: Value) -> Value:
        return repeat(passes, [array], lambda _, now: [build.apply("negative", now)])[0]

    type = ArrayType((size // 4,), np.dtype(np.float32))
    return 2 * size * passes / _best_seconds(type, body, in_place=True)


def _flop_rate(dtype: type) -> float:
    side = 64 * round(_SIDE / 64 * math.cbrt(pool.thread_count()))
    type = ArrayType((side, side), np.dtype(dtype))
    return 2 * side**3 / _best_seconds(type, lambda a: MatMul()(a, a), in_place=False)


@functools.cache
def measured() -> Ceilings:
    """Once in a process."""
    threads = pool.thread_count()
    memory, cache = _bandwidth(_MEMORY_BYTES, 1), _bandwidth(threads * _CACHE_BYTES, _CACHE_PASSES)
    single, double = _flop_rate(np.float32), _flop_rate(np.float64)
    return Ceilings(memory, max(cache, memory), single, double, threads)
