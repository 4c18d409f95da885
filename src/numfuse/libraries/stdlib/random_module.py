"""The `random` module, whose functions are methods of one global `random.Random`.

Three of its methods are written in C or reach the spare Gaussian, and `_randbelow` is in every hot
loop. Those are draws. The others are captured from their installed source, so they follow
whichever Python is running. `sample` and `choices` would be unrolled, so they have polyfills.
"""

from __future__ import annotations

import functools
import operator
import random
from typing import Any

import numpy as np

from numfuse.frontend.polyfills import draws as polyfills
from numfuse.frontend.python.library_source import attempted, from_source
from numfuse.frontend.python.operators import type_of
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import as_index
from numfuse.frontend.values.lowerings import DECLINED, Unlowered
from numfuse.frontend.values.tracers import TracedScalar
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.operands import FLOAT64
from numfuse.libraries.numpy.random.parameters import array_of
from numfuse.libraries.numpy.random.streams import METHODS, Stream, handle_functions, lowers
from numfuse.ops import build, slopes
from numfuse.ops.elementwise import Elementwise

_FROM_SOURCE = """
    randrange randint shuffle uniform triangular normalvariate lognormvariate
    expovariate vonmisesvariate gammavariate betavariate paretovariate weibullvariate
    binomialvariate
"""
_MOST_UNROLLED = 8
_C_NAMES = {
    "log": "log",
    "log2": "log2",
    "exp": "exp",
    "cos": "cos",
    "arccos": "acos",
    "power": "pow",
    "python_power": "pow",
}


@lowers("random", random.Random)
def _random(stream: Stream, /) -> Any:
    return TracedScalar(stream.one("method_random", FLOAT64), True)


@lowers("getrandbits", random.Random)
def _getrandbits(stream: Stream, k: Any, /) -> Any:
    if not 0 <= (count := operator.index(k)) < 64:
        raise Unlowered
    bits = stream.one("method_getrandbits", INDEX, build.constant(count, INDEX))
    bits.low, bits.high = 0, 2**count - 1
    return TracedScalar(bits, True)


@lowers("_randbelow", random.Random)
def _randbelow(stream: Stream, n: Any) -> Any:
    if type(n) is int and n >= 2**63:
        raise Unlowered
    number = stream.one("method__randbelow", INDEX, build.dim_value(limit := as_index(n)))
    number.low = 0
    if isinstance(limit, int):
        number.high = max(limit - 1, 0)
    return TracedScalar(number, True)


@lowers("gauss", random.Random)
def _gauss(stream: Stream, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    call, noise = current().call, TracedScalar(stream.one("method_gauss", FLOAT64), True)
    return call(operator.add, mu, call(operator.mul, noise, sigma))


def _as_python_rounds(stream: Stream, name: str, *operands: Value) -> Value | None:
    """Python's `math` calls the C library, from which numfuse's functions may differ by an ULP.

    No sampler raises a negative number to a power, so each power is real.
    """
    if name not in _C_NAMES or any(value.shape or value.dtype != FLOAT64 for value in operands):
        return None
    if slopes.order.get():
        return Elementwise(name.removeprefix("python_"))(*operands)
    return stream.one(_C_NAMES[name], FLOAT64, *operands)


def _captured(function: Any, stream: Stream, /, *args: Any, **kwargs: Any) -> Any:
    with build.overriding(functools.partial(_as_python_rounds, stream)):
        return from_source(function, stream.receiver, *args, **kwargs)


def _polyfilled(polyfill: Any, stream: Stream, *args: Any) -> Any:
    run = functools.partial(current().call, polyfill, stream.receiver, *args)
    if (result := attempted(polyfill, run)) is DECLINED:
        raise Unlowered
    return result


def _few(count: Any) -> int | None:
    return max(count, 0) if type(count) is int and count <= _MOST_UNROLLED else None


@lowers("choice", random.Random)
def _choice(stream: Stream, seq: Any) -> Any:
    if type_of(seq) is range:
        return _polyfilled(polyfills.choice_in_range, stream, seq)
    return _captured(random.Random.choice, stream, seq)


@lowers("sample", random.Random)
def _sample(stream: Stream, population: Any, k: Any, *, counts: Any = None) -> Any:
    if counts is not None or type_of(population) not in (list, tuple, range, str):
        return _captured(random.Random.sample, stream, population, k, counts=counts)
    if type_of(k) is not int and type_of(k) is not np.int64:
        raise Unlowered
    return _polyfilled(polyfills.sample, stream, population, current().call(int, k), _few(k))


@lowers("choices", random.Random)
def _choices(
    stream: Stream, population: Any, weights: Any = None, *, cum_weights: Any = None, k: Any = 1
) -> Any:
    vectors = [None if one is None else array_of(one) for one in (weights, cum_weights)]
    given = [one for one in vectors if one is not None]
    is_plain = all(one.ndim == 1 and one.dtype.kind in "if" for one in given)
    if len(given) > 1 or not is_plain or type_of(k) not in (int, np.int64):
        raise Unlowered
    count = current().call(int, k)
    return _polyfilled(polyfills.choices, stream, population, *vectors, count, _few(k))


handle_functions(random, "_inst")
for _name in filter(vars(random.Random).__contains__, _FROM_SOURCE.split()):
    METHODS[random.Random, _name] = functools.partial(_captured, getattr(random.Random, _name))
