"""A few plain NumPy programs, checked and timed with and without numfuse."""

from __future__ import annotations

import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numfuse.api.decorator import jit

Array = NDArray[Any]
_SECONDS_PER_TIMING = 0.15
_SECONDS_TO_SETTLE = 0.15  # Idle threads spin for a while, and would slow the other side down.
_ROW = "{:<36}{:>11}{:>11}{:>10}{:>10}  {}"


def softmax(x: Array) -> Any:
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def layer_norm(x: Array, gain: Array, bias: Array) -> Any:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return gain * centred / np.sqrt(variance + 1e-5) + bias


def perceptron(layers: list[tuple[Array, Array]], x: Array) -> Any:
    for weight, bias in layers[:-1]:
        x = np.maximum(x @ weight + bias, 0)
    weight, bias = layers[-1]
    return softmax(x @ weight + bias)


def diffuse(u: Array, steps: int) -> Array:
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return u


def edit_distance(a: Array, b: Array) -> Any:
    cost = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int64)
    cost[:, 0] = np.arange(len(a) + 1)
    cost[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                cost[i, j] = cost[i - 1, j - 1]
            else:
                cost[i, j] = 1 + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost[-1, -1]


class Showcase(NamedTuple):
    title: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def programs() -> list[Showcase]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, dtype=np.float32)

    layers = [
        (normal(inputs, outputs) * inputs**-0.5, normal(outputs))
        for inputs, outputs in itertools.pairwise((784, 256, 256, 10))
    ]
    words = random.integers(4, size=300), random.integers(4, size=300)
    return [
        Showcase("softmax, 2000 x 1000", softmax, (normal(2000, 1000),)),
        Showcase("layer norm, 2000 x 768", layer_norm, (normal(2000, 768), *normal(2, 768))),
        Showcase("three-layer network, batch of 256", perceptron, (layers, normal(256, 784))),
        Showcase("heat stencil, 100 steps in place", diffuse, (random.random((300, 300)), 100)),
        Showcase("edit distance, loops and branches", edit_distance, words),
    ]


def _agrees(got: Array, want: Array) -> bool:
    if (type(got), got.shape, got.dtype) != (type(want), want.shape, want.dtype):
        return False
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    tolerance = 100 * np.finfo(want.dtype).eps * np.abs(want).max()
    return bool(np.abs(got - want).max() <= tolerance)


def _seconds_per_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    arguments = copy.deepcopy(arguments)
    time.sleep(_SECONDS_TO_SETTLE)
    samples: list[float] = []
    deadline = time.perf_counter() + _SECONDS_PER_TIMING
    while len(samples) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function(*arguments)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _report(program: Showcase) -> bool:
    title, function, arguments = program
    fast = jit(function, strict=True)
    start = time.perf_counter()
    fast.lower(*arguments).compile()
    compiling = time.perf_counter() - start
    agrees = _agrees(fast(*copy.deepcopy(arguments)), function(*copy.deepcopy(arguments)))
    plain = _seconds_per_call(function, arguments)
    compiled = _seconds_per_call(fast, arguments)
    times = f"{plain * 1e3:.2f} ms", f"{compiled * 1e3:.2f} ms"
    answer = "same" if agrees else "DIFFERS"
    row = _ROW.format(title, *times, f"{plain / compiled:.1f}x", f"{compiling:.2f} s", answer)
    print(row, flush=True)
    return agrees


def run(chosen: Iterable[Showcase]) -> bool:
    """Print a row for each program, and return whether all gave NumPy's answer."""
    print("Each program is plain NumPy, run as it stands and then through numfuse.jit.\n")
    print(_ROW.format("program", "NumPy", "numfuse", "speed-up", "compile", "answer"))
    wrong = [program.title for program in chosen if not _report(program)]
    for title in wrong:
        print(f"numfuse: the answer differs from NumPy's: {title}", file=sys.stderr)
    return not wrong
