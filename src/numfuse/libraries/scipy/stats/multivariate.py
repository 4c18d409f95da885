"""The density of `multivariate_normal`.

SciPy whitens by eigenvectors, which have no derivative where eigenvalues repeat, as the identity's
do. Here the eigenvalues only decide, by SciPy's threshold, whether the covariance is refused or is
singular. One that must be regular is whitened by its Cholesky factor.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from numfuse.frontend.host.effects import class_of
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported, imported
from numfuse.libraries.numpy.operands import require_all, static
from numfuse.libraries.scipy.stats.frozen import Frozen

_MODULE = "scipy.stats._multivariate"
_NEGLIGIBLE = 1e6 * np.finfo(float).eps  # An eigenvalue, as a share of the largest.
_OFF_SUPPORT = 1e3  # The distance from a singular one's subspace, in negligible eigenvalues.


def _floats(item: Any) -> Any:
    if (array := asarray(item)).dtype.kind == "c":
        raise Unlowered
    return array.astype(float)


def _parameters(mean: Any, cov: Any, allow_singular: bool) -> tuple[Any, Any]:
    """A vector and a matrix, which has been checked. SciPy is left to reject a wrong shape."""
    cov = _floats(1 if cov is None else cov)
    mean = _floats(np.zeros(cov.shape[0] if cov.ndim > 1 else 1) if mean is None else mean)
    size = operator.index(mean.size)
    if size == 1 and operator.index(cov.size) == 1:
        mean, cov = mean.reshape(1), cov.reshape(1, 1)
    if cov.ndim < 2:
        cov = np.diag(cov) if cov.ndim else cov * np.eye(size)
    if not size or mean.ndim != 1 or tuple(map(operator.index, cov.shape)) != (size, size):
        raise Unlowered
    require_all(np.isfinite(cov), ValueError, "array must not contain infs or NaNs")
    spectrum = np.linalg.eigvalsh(cov)
    least, message = _NEGLIGIBLE * abs(spectrum).max(), "input matrix must be symmetric positive"
    require_all(spectrum >= -least, ValueError, f"The {message} semidefinite.")
    if not allow_singular:
        message = f"When `allow_singular is False`, the {message} definite."
        require_all(spectrum > least, np.linalg.LinAlgError, message)
    return mean, cov


def _deviation(x: Any, mean: Any) -> Any:
    """In one dimension a vector holds many points."""
    return (x[:, None] if x.ndim == 1 and operator.index(mean.size) == 1 else x) - mean


def _regular(deviation: Any, cov: Any) -> Any:
    factor, solve = np.linalg.cholesky(cov), imported("scipy.linalg", "solve_triangular")
    inverse = current().call(solve, factor, np.eye(len(cov)), lower=True, check_finite=False)
    constant = len(cov) * math.log(math.tau) + 2 * np.log(np.diagonal(factor)).sum()
    return -0.5 * (constant + np.square(deviation @ inverse.T).sum(-1))


def _maybe_singular(deviation: Any, cov: Any) -> Any:
    spectrum, axes = np.linalg.eigh(cov)
    least = _NEGLIGIBLE * abs(spectrum).max()
    is_kept, squares = spectrum > least, np.square(deviation @ axes)
    variances = np.where(is_kept, spectrum, 1)
    constant = np.where(is_kept, np.log(math.tau * variances), 0).sum()
    found = -0.5 * (constant + (squares * (is_kept / variances)).sum(-1))
    is_inside = np.sqrt(np.where(is_kept, 0, squares).sum(-1)) < _OFF_SUPPORT * least
    return np.where(is_inside | is_kept.all(), found, -math.inf)


def _density(
    is_logarithm: bool, _: Any, x: Any, mean: Any = None, cov: Any = 1, allow_singular: Any = False
) -> Any:
    x, allow_singular = _floats(x), bool(static(allow_singular))
    mean, cov = _parameters(mean, cov, allow_singular)
    found = (_maybe_singular if allow_singular else _regular)(_deviation(x, mean), cov)
    return np.squeeze(found if is_logarithm else np.exp(found))[()]


for _name in ("pdf", "logpdf"):
    implements_once_imported(_MODULE, f"multivariate_normal_gen.{_name}", reads_receiver=True)(
        functools.partial(_density, _name == "logpdf")
    )


@implements_once_imported(_MODULE, "multivariate_normal_frozen.logpdf", reads_receiver=True)
def _frozen_logpdf(frozen: Any, x: Any) -> Any:
    """One that is an input has factorised its covariance already."""
    call = current().call
    mean, cov = (call(getattr, frozen, name) for name in ("mean", "cov_object"))
    rank, log_determinant = (asarray(call(getattr, cov, name)) for name in ("rank", "log_pdet"))
    if (mean := asarray(mean)).ndim != 1 or log_determinant.ndim:
        raise Unlowered
    deviation = _deviation(_floats(x), mean)
    squares = np.square(asarray(call(call(getattr, cov, "whiten"), deviation)))
    found = -0.5 * (rank * math.log(math.tau) + log_determinant + squares.sum(-1))
    if hasattr(class_of(cov), "_support_mask"):
        is_inside = asarray(call(call(getattr, cov, "_support_mask"), deviation))
        found = np.where((rank >= mean.size) | is_inside, found, -math.inf)
    return np.squeeze(found)[()]


@implements_once_imported(_MODULE, "multivariate_normal_gen.__call__", reads_receiver=True)
def _freeze(distribution: Any, mean: Any = None, cov: Any = 1, allow_singular: Any = False) -> Any:
    _parameters(mean, cov, bool(static(allow_singular)))
    kept = None if cov is None else asarray(cov).copy()  # SciPy factorises it at once.
    cls = imported(_MODULE, "multivariate_normal_frozen")
    return Frozen(cls, distribution, (mean, kept, allow_singular), {})
