"""Functions of one matrix, and Toeplitz systems. `held` stops a derivative."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def _pade(degree: int) -> tuple[float, ...]:
    """The numerator of the exponential's diagonal approximant."""
    return tuple(math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1))


_LOW, _HIGH = _pade(7), _pade(13)
# Up to these norms, their backward errors are below the unit roundoff (Al-Mohy and Higham, 2009).
_LOW_LIMIT, _HIGH_LIMIT = 0.95, 4.25
_HIGH_ERROR = 1 / (math.comb(26, 13) * math.factorial(27))  # The first term of that error.


def _norm(a: Any) -> Any:
    return np.abs(a).sum(0).max(initial=0.0)


def _halvings(a: Any, size: Any) -> int:
    """How often to halve `a`. More are needed where its powers are small only by cancellation."""
    count = max(math.ceil(math.log2(max(size, 1.0) / _HIGH_LIMIT)), 0)
    sizes, sums = np.abs(a) * 0.5**count, np.ones(len(a))
    if _norm(sizes) > _HIGH_LIMIT:
        for _ in range(27):
            sums = sums @ sizes
        error = sums.max() * _HIGH_ERROR * 2.0**53 / _norm(sizes)
        if 1 < error < math.inf:
            count += math.ceil(math.log2(error) / 26)
    return count


def expm(a: Any, held: Any, may_vary: bool) -> Any:
    """Scaling and squaring of a Padé approximant."""
    fixed, one = held(a), np.eye(len(a), dtype=a.dtype)
    has_lower, has_upper = np.tril(fixed, -1).any(), np.triu(fixed, 1).any()
    if not (may_vary or has_lower or has_upper):
        return np.diag(np.exp(np.diagonal(a)))
    second = a @ a
    fourth = second @ second
    sixth = fourth @ second
    size = max(_norm(held(fourth)) ** (1 / 4), _norm(held(sixth)) ** (1 / 6))
    count = _halvings(fixed, size) if size < math.inf else 0
    if size < _LOW_LIMIT and count == 0:
        odd = a @ (_LOW[7] * sixth + _LOW[5] * fourth + _LOW[3] * second + _LOW[1] * one)
        even = _LOW[6] * sixth + _LOW[4] * fourth + _LOW[2] * second + one
    else:
        c = np.array(_HIGH) * (0.5**count) ** np.arange(14)
        odd = sixth @ (c[13] * sixth + c[11] * fourth + c[9] * second)
        odd = a @ (odd + c[7] * sixth + c[5] * fourth + c[3] * second + c[1] * one)
        even = sixth @ (c[12] * sixth + c[10] * fourth + c[8] * second)
        even = even + c[6] * sixth + c[4] * fourth + c[2] * second + one
    x = np.linalg.solve(even - odd, 2 * odd) + one
    for left in range(count - 1, -1, -1):
        x = x @ x
        if not (has_lower and has_upper):  # Its diagonal is known, so errors there need not grow.
            x += np.diag(np.exp(np.diagonal(fixed) * 0.5**left) - np.diagonal(held(x)))
    return x


def each_expm(stack: Any, held: Any, may_vary: bool) -> Any:
    if stack.ndim == 2:
        return expm(stack, held, may_vary)
    results = np.empty(stack.shape, stack.dtype)
    for at in range(len(stack)):
        results[at] = each_expm(stack[at], held, may_vary)
    return results


def triangular(t: Any, z: Any) -> tuple[Any, Any]:
    """A complex Schur form from a real one: a rotation clears what is below each block."""
    t, rows = t.astype(complex), z.T.astype(complex, order="C")
    for at in range(len(t) - 1):
        if t[at + 1, at] != 0:
            block = t[at : at + 2, at : at + 2]
            half = (block[0, 0] - block[1, 1]) / 2
            first, second = half + np.sqrt(half * half + block[0, 1] * block[1, 0]), block[1, 0]
            size = np.hypot(abs(first), abs(second))
            c, s = first / size, second / size
            for pair, cosine in (
                (t[at : at + 2], np.conjugate(c)),
                (t.T[at : at + 2], c),
                (rows[at : at + 2], c),
            ):
                upper, lower = pair[0].copy(), pair[1].copy()
                pair[0], pair[1] = (
                    cosine * upper + s * lower,
                    np.conjugate(cosine) * lower - s * upper,
                )
            t[at + 1, at] = 0
    return t, rows.T


def triangular_root(t: Any) -> Any:
    """Each row of the root, from the last up, follows from those below it."""
    root, roots = np.triu(t), np.sqrt(np.diagonal(t))
    for row in range(len(t) - 1, -1, -1):
        root[row, row] = roots[row]
        for at in range(row + 1, len(t)):
            if root[row, at] != 0:
                root[row, at] /= roots[row] + roots[at]
                root[row, at + 1 :] -= root[row, at] * root[at, at + 1 :]
    return root


def sylvester(u: Any, c: Any) -> Any:
    """The `y` with `u @ y + y @ u = c`, for an upper triangular `u`."""
    y = c.copy()
    for row in range(len(u) - 1, -1, -1):
        rest = y[row] - u[row, row + 1 :] @ y[row + 1 :]
        for at in range(len(u)):
            rest[at] /= u[row, row] + u[at, at]
            rest[at + 1 :] -= rest[at] * u[at, at + 1 :]
        y[row] = rest
    return y


def levinson(column: Any, row: Any, b: Any) -> Any:
    """Solves ever larger leading systems, for `b` and for the first and last unit vectors."""
    size, turned = len(b), column[::-1].copy()
    x, first, last = np.zeros((b.shape[1], size), b.dtype), np.zeros_like(row), np.zeros_like(row)
    if column[0] == 0:
        raise np.linalg.LinAlgError("Singular principal minor")
    first[0] = last[-1] = 1 / column[0]  # `last` grows towards the start of its array.
    x[:, 0] = b[0] / column[0]
    for known in range(1, size):
        below, start = turned[size - 1 - known : -1], size - known
        over, under = np.sum(below * first[:known]), np.sum(row[1 : known + 1] * last[start:])
        if over * under == 1:
            raise np.linalg.LinAlgError("Singular principal minor")
        scale, ahead, behind = 1 / (1 - over * under), first[: known + 1], last[start - 1 :]
        for at in range(known + 1):
            p, q = ahead[at], behind[at]
            ahead[at], behind[at] = (p - over * q) * scale, (q - under * p) * scale
        for side in range(len(x)):
            x[side, : known + 1] += (b[known, side] - np.sum(below * x[side, :known])) * behind
    return x.T
