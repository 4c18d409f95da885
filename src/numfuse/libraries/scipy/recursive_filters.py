"""The recursive filters of `scipy.signal`, and their design.

SciPy's source arranges the arrays. The recurrence itself is one loop over time, whose delays are
its carried values. It rounds exactly as SciPy's does, which a filter of high order needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.origins import cover
from numfuse.frontend.python.library_calls import call_unlowered
from numfuse.frontend.values import structures
from numfuse.frontend.values.broadcasting import broadcast_into
from numfuse.frontend.values.convert import asarray, fit, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported, imported
from numfuse.frontend.values.specialisation import is_steady
from numfuse.frontend.values.tracers import Traced, fresh
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.operands import converted, one_axis, require_all, static
from numfuse.ops import build
from numfuse.ops.build import add, multiply, subtract
from numfuse.ops.tools import counted_loop, row, row_window

_PACKAGE = "scipy.signal"
_MOST_DELAYS = 128  # Each is written out.
_DESIGNS = """
    bessel butter cheby1 cheby2 ellip iirfilter iirnotch iirpeak firwin savgol_coeffs get_window
"""
Step = Callable[[Value, Sequence[Value]], tuple[Value, Sequence[Value]]]

cover(_PACKAGE, "lfilter", "sosfilt", "filtfilt", "sosfiltfilt", "lfilter_zi", "sosfilt_zi")


def scan(step: Step, x: Value, state: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    """Along the first axis of `x`, `step(sample, state)` gives each output and the next state."""

    def advance(at: Any, outputs: Value, *state: Value) -> list[Value]:
        output, after = step(row(x, at), state)
        return [build.update(outputs, row_window(x.shape, [at]), output), *after]

    outputs, *last = counted_loop(x.shape[0], [build.zeros(x.type), *state], advance)
    return outputs, last


def _section(b: Sequence[Value], a: Sequence[Value], x: Value, delays: Sequence[Value]) -> Any:
    """One step of the transposed direct form II."""
    y = add(delays[0], multiply(x, b[0]))
    fed = [multiply(x, weight) for weight in b[1:]]
    fed[:-1] = map(add, delays[1:], fed)
    return y, [subtract(part, multiply(y, weight)) for part, weight in zip(fed, a[1:], strict=True)]


@implements_once_imported(f"{_PACKAGE}._sigtools", "_linear_filter")
def _linear_filter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    b, a, x, *given = (asarray(item) for item in (b, a, x, zi) if item is not None)
    dtype = np.result_type(*(item.dtype for item in (b, a, x, *given)))
    order = max(len(a), len(b)) - 1
    if dtype.char not in "fdFD" or not 0 < order <= _MOST_DELAYS or a.ndim != 1 or b.ndim != 1:
        raise Unlowered
    if 0 in x.dims or not x.ndim or any(item.ndim != x.ndim for item in given):
        raise Unlowered
    require_all(a[0] != 0, ValueError, "BUG: filter coefficient a[0] == 0 not supported yet")
    b, a = (np.pad(converted(each, dtype), (0, order + 1 - len(each))) for each in (b, a))
    weights = [[value_of(each[at] / a[0]) for at in range(order + 1)] for each in (b, a)]
    axis = one_axis(static(axis), x.ndim)
    samples = build.move_axis(value_of(x, dtype), axis, 0)
    start = build.full((order, *samples.shape[1:]), 0, dtype)
    for initial in given:
        moved = build.move_axis(value_of(initial, dtype), axis, 0)
        delays = fit(moved, (order, *moved.shape[1:]), "Unexpected shape for zi")
        start = broadcast_into(delays, start.shape)
    step = functools.partial(_section, weights[0], weights[1])
    y, last = scan(step, samples, [row(start, at) for at in range(order)])
    found = fresh(build.move_axis(y, 0, axis))
    return (found, np.stack(list(map(fresh, last)), axis)) if given else found


def _cascade(sections: Sequence[Sequence[Value]], x: Value, delays: Sequence[Value]) -> Any:
    after: list[Value] = []
    for at, (b0, b1, b2, _, a1, a2) in enumerate(sections):
        y = add(multiply(x, b0), delays[2 * at])
        after.append(add(subtract(multiply(x, b1), multiply(y, a1)), delays[2 * at + 1]))
        after.append(subtract(multiply(x, b2), multiply(y, a2)))
        x = y
    return x, after


@implements_once_imported(f"{_PACKAGE}._signaltools", "_sosfilt")
def _second_order_sections(sos: Any, x: Any, zi: Any) -> None:
    """Filters the rows of `x` in place. `zi[row, section]` has two delays."""
    if not 0 < 2 * (count := len(sos)) <= _MOST_DELAYS:
        raise Unlowered
    sections = [[sos[at, term].value for term in range(6)] for at in range(count)]
    places = [(slice(None), at, delay) for at in range(count) for delay in (0, 1)]
    start = [fit(zi[place].value, x.dims[:1], "Invalid zi shape") for place in places]
    y, last = scan(functools.partial(_cascade, sections), x.T.value, start)
    x[...] = fresh(y).T
    zi[...] = np.stack(list(map(fresh, last)), 1).reshape(zi.shape)


def _design(name: str, /, *args: Any, **keywords: Any) -> Any:
    """SciPy designs the filter while capturing, if its parameters can be made constants."""

    def fixed(item: Any) -> Any:
        if not isinstance(item, Traced):
            return item
        if not is_steady(item.value) or (item.ndim and item.dtype.char not in "ld"):
            raise Unlowered
        return static(item).tolist() if item.ndim else static(item)

    return call_unlowered(imported(_PACKAGE, name), *structures.map_nested(fixed, (args, keywords)))


for _name in _DESIGNS.split():
    implements_once_imported(_PACKAGE, _name)(functools.partial(_design, _name))
