"""The distributions whose draws are vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.broadcasting import broadcast_into, broadcast_shape
from numfuse.frontend.values.convert import as_index, equal, is_number
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, ArrayType, DType
from numfuse.libraries.numpy.operands import FLOAT64, flat
from numfuse.libraries.numpy.random.distributions import not_negative, probability, sample
from numfuse.libraries.numpy.random.parameters import array_of, forbid, insist, numbers, shape_of
from numfuse.libraries.numpy.random.streams import LEGACY, NEW, Stream, element, lowers, replaced
from numfuse.ops import build
from numfuse.ops.sources import Undefined


def _in_turn(
    shape: Shape,
    dtype: DType,
    starts: list[Value],
    parameters: list[Value],
    step: Callable[..., Any],
) -> Value:
    """Vectors whose parts each depend on those before, in one loop that nothing can split.

    `step(position, is_last, *parameters, *state)` gives a part and the next state. Each vector
    begins with its `starts`.
    """
    count, width = dims.product(shape), shape[-1]
    columns = [flat(broadcast_into(value, shape)) for value in parameters]
    firsts = [flat(broadcast_into(value, shape[:-1])) for value in starts]

    def part(index: Value, filled: Value, row: Value, column: Value, *state: Value) -> list[Value]:
        is_first, is_last = equal(column.dim, 0), equal(column.dim, width - 1)
        held = (
            build.select(is_first, element(first, row), one)
            for first, one in zip(firsts, state, strict=True)
        )
        number, *after = step(index, is_last, *(element(one, index) for one in columns), *held)
        place = (
            build.add(row, build.cast(is_last, INDEX)),
            build.select(is_last, 0, build.add(column, 1)),
        )
        return [replaced(filled, index, number), *place, *after]

    zeros = [build.constant(0, kind) for kind in (INDEX, INDEX, *(one.dtype for one in starts))]
    filled, *_ = build.repeat(count, [Undefined(ArrayType((count,), dtype))(), *zeros], part)
    return build.reshape(filled, shape)


def _totals(rows: Value) -> Value:
    """Along the last axis, strictly in order."""
    *outer, width = rows.shape

    def add(index: Value, total: Value) -> list[Value]:
        column = build.slice_axis(rows, len(outer), index.dim, 1)
        return [build.add(total, build.reshape(column, total.shape))]

    return build.repeat(width, [build.full(tuple(outer), 0, FLOAT64)], add)[0]


def _totals_after(terms: Value) -> Value:
    """For each term, the sum of those that follow it, taken from the end."""

    def add(position: Value, is_last: Value, term: Value, total: Value) -> list[Value]:
        return [total, build.add(total, term)]

    totals = _in_turn(terms.shape, FLOAT64, [build.constant(0.0)], [build.flip(terms, 0)], add)
    return build.flip(totals, 0)


@lowers("multinomial", NEW, LEGACY)
def _multinomial(stream: Stream, n: Any, pvals: Any, size: Any = None) -> Any:
    trials, shares = numbers(n, INDEX), numbers(pvals)
    is_batch = trials.ndim or shares.ndim > 1
    if not shares.ndim or (stream.is_legacy and is_batch):
        raise Unlowered
    if not stream.is_legacy:
        message = "pvals must have at least 1 dimension and the last dimension of pvals must be"
        insist(build.at_most(1, shares.shape[-1]), f"{message} greater than 0.")
    probability(shares, "pvals", "contains NaNs")
    others = "[...,:-1]" if shares.ndim > 1 else "[:-1]"
    forbid(np.sum(fresh(shares)[..., :-1], -1) > 1 + 1e-12, f"sum(pvals{others}) > 1.0")
    not_negative(trials, "n")
    outer = broadcast_shape([trials.shape, shares.shape[:-1]]) if size is None else shape_of(size)
    if max(trials.ndim, shares.ndim - 1) > len(outer):
        raise Unlowered

    def step(
        position: Value, is_last: Value, share: Value, left: Value, rest: Value
    ) -> list[Value]:
        tried = build.select(is_last, 0, left)  # With no trials, nothing is drawn.
        given = (build.divide(share, rest), tried)
        count = stream.one("random_binomial", INDEX, *given, position=position)
        after = build.apply("maximum", build.subtract(left, count), 0), build.subtract(rest, share)
        return [build.select(is_last, left, count), *after]

    starts = [trials, build.constant(1.0)]
    return fresh(_in_turn((*outer, shares.shape[-1]), INDEX, starts, [shares], step))


@lowers("multivariate_hypergeometric", NEW)
def _multivariate_hypergeometric(
    stream: Stream, colors: Any, nsample: Any, size: Any = None, method: Any = "marginals"
) -> Any:
    counts = numbers(colors, INDEX)
    is_whole = is_number(nsample) and array_of(nsample).dtype.kind == "i"
    if type(method) is not str or method != "marginals" or counts.ndim != 1 or not is_whole:
        raise Unlowered
    wanted = build.dim_value(as_index(nsample))
    insist(build.at_most(0, wanted.dim), "nsample must be nonnegative.")
    message = "colors must be a one-dimensional sequence of nonnegative integers not exceeding"
    forbid(fresh(counts) < 0, f"{message} {2**63 - 1}.")
    total = build.reduce("add", build.apply("minimum", counts, 10**9))
    message = 'When method is "marginals", sum(colors) must be less than 1000000000.'
    insist(build.at_most(total.dim, 10**9 - 1), message)
    insist(build.at_most(wanted.dim, total.dim), "nsample > sum(colors)")
    is_most = build.at_most(dims.floordiv(total.dim, 2) + 1, wanted.dim)  # Then the rest is drawn.

    def step(position: Value, is_last: Value, own: Value, left: Value, pool: Value) -> list[Value]:
        pool = build.subtract(pool, own)
        (count,) = build.branch(
            build.any_of(is_last, build.at_most(left.dim, 0)),
            lambda: [left],
            lambda: [
                stream.one("random_hypergeometric", INDEX, own, pool, left, position=position)
            ],
        )
        kept = build.select(is_most, build.subtract(own, count), count)
        return [kept, build.subtract(left, count), pool]

    starts = [build.select(is_most, build.subtract(total, wanted), wanted), total]
    return fresh(_in_turn((*shape_of(size), *counts.shape), INDEX, starts, [counts], step))


@lowers("dirichlet", NEW, LEGACY)
def _dirichlet(stream: Stream, alpha: Any, size: Any = None) -> Any:
    weights = numbers(alpha)
    if weights.ndim != 1:
        raise Unlowered
    relation, sign = ("less_equal", "<=") if stream.is_legacy else ("less", "<")
    forbid(build.apply(relation, weights, 0), f"alpha {sign} 0")
    shape = (*shape_of(size), *weights.shape)

    def from_gammas() -> list[Value]:
        parts = sample(stream, "standard_gamma", FLOAT64, shape, broadcast_into(weights, shape))
        factors = build.broadcast(build.divide(1.0, _totals(parts)), shape, range(len(shape) - 1))
        return [build.multiply(parts, factors)]

    def step(position: Value, is_last: Value, own: Value, rest: Value, stick: Value) -> list[Value]:
        """Tiny gammas would all be 0, so each part is broken off what is left of a stick."""
        is_spent = build.apply("equal", build.add(own, rest), 0)
        (share,) = build.branch(
            build.any_of(is_last, is_spent),
            lambda: [build.constant(1.0)],
            lambda: [stream.one("random_beta", FLOAT64, own, rest, position=position)],
        )
        return [build.multiply(stick, share), build.multiply(stick, build.subtract(1, share))]

    def from_betas() -> list[Value]:
        stick = build.cast(build.reduce("bitwise_or", build.apply("greater", weights, 0)), FLOAT64)
        return [_in_turn(shape, FLOAT64, [stick], [weights, _totals_after(weights)], step)]

    if stream.is_legacy:
        return fresh(from_gammas()[0])
    is_tiny = build.reduce("bitwise_and", build.apply("less", weights, 0.1))
    return fresh(build.branch(is_tiny, from_betas, from_gammas)[0])


@lowers("multivariate_normal", NEW)
def _multivariate_normal(
    stream: Stream,
    mean: Any,
    cov: Any,
    size: Any = None,
    check_valid: Any = "warn",
    tol: Any = 1e-8,
    *,
    method: Any = "svd",
) -> Any:
    centre, matrix = fresh(numbers(mean)), fresh(numbers(cov))
    is_named = type(method) is str and type(check_valid) is str
    is_known = (
        is_named
        and method in ("svd", "eigh", "cholesky")
        and check_valid in ("warn", "raise", "ignore")
    )
    if not is_known or (centre.ndim, matrix.ndim) != (1, 2):
        raise Unlowered
    insist(equal(*matrix.dims), "cov must be 2 dimensional and square")
    insist(equal(centre.dims[0], matrix.dims[0]), "mean and cov must have same length")
    shape = (*shape_of(size), *centre.dims)
    noise = sample(stream, "standard_normal", FLOAT64, (dims.product(shape[:-1]), shape[-1]))
    factor, is_valid = _factor(matrix, method, tol, stream.is_legacy)
    message = "covariance is not symmetric positive-semidefinite."
    if check_valid == "raise":
        insist(is_valid, message)
    elif check_valid == "warn" and is_valid is not True:
        hint = 'pass `check_valid="raise"` or `"ignore"`'
        refuse_if(np.logical_not(is_valid).value, f"NumPy would warn that the {message[:-1]}", hint)
    return fresh(build.reshape((centre + fresh(noise) @ factor).value, shape))


def _factor(matrix: TracedArray, method: str, tol: Any, is_legacy: bool) -> tuple[Any, Any]:
    """What rows of white noise are multiplied by, and whether the matrix is a covariance."""
    call = current().call
    if method == "cholesky":
        return call(np.linalg.cholesky, matrix).T, True
    if method == "eigh":
        values, vectors = call(np.linalg.eigh, matrix)
        return (vectors * np.sqrt(abs(values))).T, ~np.any(values < -tol)
    left, values, right = call(np.linalg.svd, matrix)
    is_valid = np.all(np.isclose((right.T * values) @ right, matrix, tol, tol))
    return np.sqrt(values)[:, None] * (right if is_legacy else left.T), is_valid


@lowers("multivariate_normal", LEGACY)
def _legacy_multivariate_normal(
    stream: Stream,
    mean: Any,
    cov: Any,
    size: Any = None,
    check_valid: Any = "warn",
    tol: Any = 1e-8,
) -> Any:
    return _multivariate_normal(stream, mean, cov, size, check_valid, tol)
