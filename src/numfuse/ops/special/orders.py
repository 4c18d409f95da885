"""The slope of the Bessel function K in its order, which a Matérn kernel's smoothness needs.

`K(v, x)` is the integral of `cosh(v t) exp(-x cosh t)` over positive `t` (DLMF 10.32.9). So the
slope of its logarithm is the mean of `t tanh(v t)` under that weight. The weight is analytic and
falls doubly exponentially, so a few dozen equal steps give the mean to rounding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.special.terms import F, NoLoop, Term, where

_MOST_STEPS = 100_000


def bessel_k_slope(v: Term, x: Term, k: Term) -> Term:
    """`k` is `kv(v, x)`, or that times any function of `x`."""
    if x.value.dtype.kind == "c":
        raise NoLoop("kv")
    shape, peak = x.value.shape, F.arcsinh(abs(v) / x)
    width = 0.2 / F.sqrt(1 + F.hypot(v, x) / 12)

    def weight(t: Term) -> Term:
        """Relative to its peak."""
        fall = 2 * x * F.sinh((t + peak) / 2) * F.sinh((t - peak) / 2) + abs(v) * peak
        found: Term = F.exp(v * t - fall) + F.exp(-v * t - fall)
        return found

    def step(index: Value, *state: Value) -> Sequence[Value]:
        mass, moment, is_open = map(Term, state)
        t = where(is_open, (Term(build.broadcast(index, shape)) + 0.5) * width, peak)
        term = where(is_open, weight(t), 0)
        is_open = is_open & (where(t < peak, 1, term) > 1e-20)
        sums = mass + term, moment + term * t * F.tanh(v * t)
        return [build.reduce("bitwise_or", is_open.value), *(one.value for one in (*sums, is_open))]

    zeros, is_needed = build.zeros(x.value.type), (k > 0) & F.isfinite(peak * width * k)
    start = [zeros, zeros, is_needed.value]
    *_, mass, moment, is_open = map(Term, build.repeat_while(_MOST_STEPS, start, step))
    return where(F.equal(k, 0), 0, k * where(is_open, math.nan, moment) / mass)
