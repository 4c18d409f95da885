"""Conjugate gradients and restarted GMRES, with SciPy's rules for stopping.

Each takes the products with the matrix and with the preconditioner, the right-hand side, a first
guess that it overwrites, and the residual that is small enough. It gives the solution, and 0 or
else the number of iterations that were not enough. These also run as plain Python.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import norm


def _residual(matvec: Any, b: Any, x: Any) -> Any:
    return (b - matvec(x)).astype(b.dtype) if x.any() else b.copy()


def cg(matvec: Any, psolve: Any, b: Any, x: Any, enough: Any, most: Any, callback: Any) -> Any:
    if norm(b) == 0:
        return b.copy(), 0
    r, direction, last = _residual(matvec, b, x), np.zeros_like(b), b.dtype.type(np.inf)
    info = most
    for step in range(most):
        if norm(r) < enough:
            info = 0
            break
        z = psolve(r)
        size = b.dtype.type(np.vdot(r, z))
        direction *= size / last if step else b.dtype.type(0)
        direction += z
        image = matvec(direction)
        distance = size / np.vdot(direction, image)
        x += distance * direction
        r -= distance * image
        last = size
        if callback is not None:
            callback(x)
    return x, info


def _rotation(f: Any, g: Any) -> tuple[Any, Any]:
    """The cosine and sine of the Givens rotation that takes `(f, g)` to `(r, 0)`."""
    size = np.hypot(abs(f), abs(g))
    if size == 0:
        return type(f)(1), type(f)(0)
    phase = f / abs(f) if f != 0 else type(f)(1)
    return type(f)(abs(f) / size), phase * np.conjugate(g) / size


def _rotate(vector: Any, at: int, cosine: Any, sine: Any) -> None:
    first, second = vector[at], vector[at + 1]
    vector[at] = cosine * first + sine * second
    vector[at + 1] = cosine * second - np.conjugate(sine) * first


def _cycle(apply: Any, start: Any, basis: Any, enough: Any, watch: Any) -> Any:
    """The best correction in a Krylov space, its residual, and whether the space is exhausted."""
    most, dtype = len(basis) - 1, basis.dtype
    columns, rotations = np.zeros((most, most + 1), dtype), np.zeros((most, 2), dtype)
    target, count, left, is_exhausted = np.zeros(most + 1, dtype), 0, norm(start), False
    target[0], basis[0] = left, start * (1 / left)
    for step in range(most):
        w, column = np.array(apply(basis[step]), dtype), columns[step]
        before = norm(w)
        for at in range(step + 1):
            column[at] = np.vdot(basis[at], w)
            w -= column[at] * basis[at]
        after = norm(w)
        is_exhausted = bool(after <= np.finfo(dtype).eps * before)
        if not is_exhausted:
            column[step + 1], basis[step + 1] = after, w * (1 / after)
        for at in range(step + 1):
            if at == step:
                rotations[at, 0], rotations[at, 1] = _rotation(column[at], column[at + 1])
            _rotate(column, at, rotations[at, 0], rotations[at, 1])
        _rotate(target, step, rotations[step, 0], rotations[step, 1])
        count, left = step + 1, abs(target[step + 1])
        if watch is not None:
            watch(left)
        if left <= enough or is_exhausted:
            break
    if columns[count - 1, count - 1] == 0:
        target[count - 1] = 0
    for at in range(count - 1, -1, -1):
        if target[at] != 0:
            target[at] /= columns[at, at]
            target[:at] -= target[at] * columns[at, :at]
    return target[:count] @ basis[:count], left, is_exhausted


def gmres(
    matvec: Any, psolve: Any, b: Any, x: Any, enough: Any, most: Any, callback: Any,
    restart: Any = 20, shows_residuals: bool = False,
) -> Any:  # fmt: skip
    if (size := norm(b)) == 0:
        return b.copy(), 0
    # A cycle sees only the preconditioned residual. Its goal adapts to how well that has served.
    goal, caution = float(norm(psolve(b)) * min(1.0, enough / size)), 1.0
    r, basis = _residual(matvec, b, x), np.empty((min(restart, len(b)) + 1, len(b)), b.dtype)
    if (error := norm(r)) < enough:
        return x, 0
    watch = (lambda left: callback(left / size)) if shows_residuals else None
    for _ in range(most):
        start = psolve(r).astype(b.dtype)
        step, left, is_exhausted = _cycle(lambda v: psolve(matvec(v)), start, basis, goal, watch)
        x += step
        r = (b - matvec(x)).astype(b.dtype)
        error = norm(r)
        if callback is not None and not shows_residuals:
            callback(x)
        if error <= enough or is_exhausted:
            break
        eps = float(np.finfo(b.dtype).eps)
        caution = max(eps, caution / 4) if left <= goal else min(1.0, caution * 1.5)
        goal = float(left * min(caution, enough / error))
    return x, 0 if error <= enough else most
