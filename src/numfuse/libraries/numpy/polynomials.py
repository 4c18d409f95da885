"""Polynomials as arrays of coefficients, the highest power first."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import (
    fit,
    require,
    result_like,
    scalar_or_array,
    truth,
    value_of,
)
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Choice, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.decompositions import EIGENVALUES_MAY_BE_REAL
from numfuse.libraries.numpy.operands import converted, static, strong
from numfuse.libraries.numpy.signals import convolve
from numfuse.ops import build
from numfuse.ops.build import repeat
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.slopes import differentiated_as, order
from numfuse.ops.views import Window

_MOST_UNROLLED_TERMS = 32


def _coefficients(p: Any) -> Any:
    if isinstance(p, np.poly1d) or (found := np.atleast_1d(strong(p))).ndim != 1:
        raise Unlowered
    return found


def _countdown(size: dims.Dim) -> Any:
    """`size`, ..., 2, 1."""
    return fresh(build.subtract(size, build.iota((size,), 0)))


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    if isinstance(x, np.poly1d):
        raise Unlowered
    p, x = strong(p), strong(x)
    if not p.ndim:
        raise TypeError("iteration over a 0-d array")
    dtype, count = common_dtype(p, x), p.dims[0]
    if p.ndim > 1 or count == 0:
        zero = result_like(build.zeros(x.value.type), [x])
        return functools.reduce(lambda total, row: total * x + row, p, zero)
    terms, point = value_of(p, dtype), value_of(x, dtype)

    def step(index: dims.Dim, total: Value) -> Value:
        return build.add(build.multiply(total, point), build.view(terms, Window((), (index,))))

    total = build.zeros(point.type)
    if isinstance(count, int) and count <= _MOST_UNROLLED_TERMS:
        for index in range(count):
            total = step(index, total)
    else:
        (total,) = repeat(count, [total], lambda index, total: [step(index.dim, total)])
    return scalar_or_array(total, [x])


def _order(m: Any, what: str) -> int:
    if (order := int(m)) < 0:
        raise ValueError(f"Order of {what} must be positive")
    return order


@implements(np.polyder)
def _polyder(p: Any, m: Any = 1) -> Any:
    p = _coefficients(p)
    for _ in range(_order(m, "derivative")):
        p = p[:-1] * _countdown(p[:-1].dims[0])
    return p


@implements(np.polyint)
def _polyint(p: Any, m: Any = 1, k: Any = None) -> Any:
    p, order = _coefficients(p), _order(m, "integral")
    constants = _coefficients(0.0 if k is None else k)
    if len(constants) == 1 and order > 1:
        constants = constants[0] * np.ones(order)
    if len(constants) < order:
        raise ValueError("k must be a scalar or a rank-1 array of length 1 or >m.")
    for index in range(order):
        p = np.concatenate([p / _countdown(p.dims[0]), constants[index : index + 1]])
    return p


def _termwise(ufunc: np.ufunc, /, a1: Any, a2: Any) -> Any:
    values = [_coefficients(item).value for item in (a1, a2)]
    size = dims.maximum(values[0].shape[0], values[1].shape[0])

    def padded(value: Value) -> Any:
        zeros = build.full((size - value.shape[0],), 0, value.dtype)
        return fresh(value if zeros.shape == (0,) else build.concatenate([zeros, value], 0))

    return ufunc(*map(padded, values))


implements(np.polyadd)(functools.partial(_termwise, np.add))
implements(np.polysub)(functools.partial(_termwise, np.subtract))


def _without_leading_zeros(p: Any) -> Any:
    p = np.concatenate([np.zeros(1, p.dtype), p])  # What is left of an empty one.
    is_term = p != 0
    return p[np.where(np.any(is_term), np.argmax(is_term), python_int(p.dims[0] - 1))[()] :]


@implements(np.polymul)
def _polymul(a1: Any, a2: Any) -> Any:
    return convolve(*(_without_leading_zeros(_coefficients(item)) for item in (a1, a2)))


@implements(np.polyfit)
def _polyfit(
    x: Any, y: Any, deg: Any, rcond: Any = None, full: Any = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, terms, cov = strong(x) + 0.0, strong(y) + 0.0, int(deg) + 1, static(cov)
    if terms < 1:
        raise ValueError("expected deg >= 0")
    if x.ndim != 1 or y.ndim not in (1, 2):
        raise TypeError("expected a 1D vector for x, and a 1D or 2D array for y")
    (count,), message = x.dims, "expected x, y and w to have the same length"
    require(build.at_most(1, count), TypeError, "expected non-empty vector for x")
    y = fresh(fit(y.value, (count, *y.dims[1:]), message, kind=TypeError))
    rcond = strong(np.finfo(x.dtype).eps) * python_int(count) if rcond is None else rcond
    design = np.vander(x, terms)
    if w is not None:
        w = fresh(fit((strong(w) + 0.0).value, x.dims, message, kind=TypeError))
        design, y = converted(design * w[:, None], design.dtype), converted((y.T * w).T, y.dtype)
    # Columns of equal length make the problem better conditioned.
    lengths = np.sqrt(np.sum(design * design, 0))
    design = design / lengths
    scaled, residuals, rank, singular_values = np.linalg.lstsq(design, y, rcond)
    found = (scaled.T / lengths).T
    if static(full):
        return found, residuals, rank, singular_values, rcond
    if current().may_break_here():
        message = "this fit is poorly conditioned, and only NumPy can warn of that"
        refuse_if(truth(rank != terms), message, "lower the degree, or pass `full=True`")
    if not cov:
        return found
    spread = np.linalg.inv(design.T @ design) / (lengths[:, None] * lengths)
    spread = spread if y.ndim == 1 else spread[:, :, None]
    if cov == "unscaled":
        return found, spread
    message = "the number of data points must exceed order to scale the covariance matrix"
    require(build.at_most(terms + 1, count), ValueError, message)
    return found, spread * (residuals / python_int(count - terms))


@implements(np.poly)
def _poly(seq_of_zeros: Any) -> Any:
    zeros = _coefficients(seq_of_zeros)
    if zeros.dtype.kind == "c" or not isinstance(count := zeros.dims[0], int):
        raise Unlowered  # The type of the result then depends on the data.
    if not count:
        return 1.0
    roots = value_of(zeros, np.dtype(np.mintypecode(zeros.dtype.char)))

    def step(index: Value, total: Value) -> list[Value]:
        root = build.view(roots, Window((), (index.dim,)))
        window = build.slice_window(total.shape, 0, 1, count)
        shifted = build.multiply(build.slice_axis(total, 0, 0, count), root)
        # The places that no root has reached hold zeros, which an infinite one must not touch.
        is_reached = build.apply("less_equal", build.iota((count,), 0), index)
        lowered = build.subtract(build.view(total, window), build.select(is_reached, shifted, 0))
        return [build.update(total, window, lowered)]

    one = build.cast(build.apply("equal", build.iota((count + 1,), 0), 0), roots.dtype)
    return fresh(repeat(count, [one], step)[0])


def _with_all_slopes(roots: Any, p: Any, is_trimmed: Any) -> Any:
    """Zeros that were trimmed from `p` still move its roots, as Newton's method on all of it shows.

    From an exact root, `k` steps have the first `2**k - 1` derivatives right.
    """

    def model() -> Value:
        found = fresh(StopGradient()(roots.value))
        for _ in range((order.get() or 0).bit_length()):
            value = np.polyval(p, found)
            # A repeated root has no derivative.
            slope = np.polyval(p[:-1] * _countdown(dims.maximum(p.dims[0] - 1, 0)), found)
            found = found - value / np.where(slope == 0, np.nan, slope)
        return value_of(np.where(is_trimmed, found, roots), roots.dtype)

    return fresh(differentiated_as(roots.value, model))


@implements(np.roots)
def _roots(p: Any) -> Any:
    terms = np.atleast_1d(strong(p))
    if terms.ndim != 1:
        raise ValueError("Input must be a rank-1 array.")
    whole: Any = terms if terms.dtype.kind in "fc" else terms + 0.0
    terms = np.trim_zeros(whole, "f")
    core: Any = np.trim_zeros(terms, "b")
    at_origin = python_int(dims.maximum(value_of(terms).shape[0] - core.dims[0], 0))
    call = current().call

    def from_companion() -> Any:
        companion = call(
            np.eye, python_int(dims.maximum(core.dims[0] - 1, 0)), k=-1, dtype=core.dtype
        )
        companion[:1] = -core[1:] / core[0]
        values = found = np.linalg.eigvals(companion)
        if core.dtype.kind == "f" and not EIGENVALUES_MAY_BE_REAL:  # Roots still may be.
            found = regions.branch(
                truth(np.all(found.imag == 0)), lambda: values.real, lambda: values
            )
        return call(np.pad, found, (0, at_origin))

    roots = regions.branch(
        build.at_most(2, core.dims[0]), from_companion, lambda: call(np.zeros, at_origin)
    )
    if not order.get():
        return roots
    is_trimmed = python_int(core.dims[0]) < python_int(whole.dims[0])
    finish = functools.partial(_with_all_slopes, p=whole, is_trimmed=is_trimmed)
    return regions.for_each_option(roots, finish) if isinstance(roots, Choice) else finish(roots)


@implements(np.polydiv)
def _polydiv(u: Any, v: Any) -> Any:
    dividend, divisor = _coefficients(u) + 0.0, _coefficients(v) + 0.0
    dtype, scale = (dividend[0] + divisor[0]).dtype, 1.0 / divisor[0]
    (size,), (width,) = dividend.dims, divisor.dims
    terms, factor = value_of(divisor, dtype), value_of(scale, dtype)

    def step(index: Value, quotient: Value, rest: Value) -> list[Value]:
        place, window = Window((), (index.dim,)), build.slice_window((size,), 0, index.dim, width)
        term = build.multiply(factor, build.view(rest, place))
        reduced = build.subtract(build.view(rest, window), build.multiply(terms, term))
        return [build.update(quotient, place, term), build.update(rest, window, reduced)]

    count = dims.maximum(size - width + 1, 0)
    initial = [build.full((dims.maximum(count, 1),), 0, dtype), value_of(dividend, dtype)]
    quotient, rest = map(fresh, repeat(count, initial, step))
    is_kept = ~np.isclose(rest, 0) | (fresh(build.iota((size,), 0)) == python_int(size - 1))
    return quotient, rest[np.argmax(is_kept) :]
