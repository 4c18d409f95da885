"""Finds the systems for which SciPy may issue a `LinAlgWarning`, so that it makes those calls.

SciPy warns where the condition number is beyond `1 / eps`. One step of Hager's method estimates
that from the factors, by two solves. If `inv(A)` is nearly `outer(v, u) / s`, then a solve gives
the signs of `v`, and the adjoint solve with those gives `u * norm(v, 1) / s`. Its largest element
is the 1-norm of `inv(A)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import truth, value_of
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import fresh
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.factorisations import TriangularSolve
from numfuse.ops.factorisations.matrices import conjugate

Factors = Sequence[tuple[TriangularSolve, Value]]  # Of a matrix, but for the order of its rows.
_MARGIN = 16  # The estimate is a lower bound, as is SciPy's, which takes more steps.


def leave_if(is_doubtful: Any) -> None:
    """A whole graph goes on without the warning."""
    if current().may_break_here():
        message = "this matrix is nearly singular, and only SciPy can warn of that"
        refuse_if(truth(is_doubtful), message, "scale the matrix, or use `np.linalg`")


def check(a: Value, factors: Factors, dtype: Any) -> None:
    if not current().may_break_here():
        return
    probe = np.cos(1.0 + 2.4 * fresh(build.iota((*a.shape[:-1], 1), a.ndim - 2)))
    x = build.cast(probe.value, a.dtype)
    for op, factor in factors:
        x = op(factor, x)
    x = conjugate(value_of(np.sign(fresh(x))))
    for op, factor in reversed(factors):
        x = TriangularSolve(op.lower, op.unit, not op.transposed)(factor, x)
    size = abs(fresh(a)).sum(-2).max(-1, initial=0.0)
    estimate = size * abs(fresh(x)).max((-2, -1), initial=0.0)
    leave_if(~np.all(estimate < 1 / (_MARGIN * float(np.finfo(dtype).eps))))
