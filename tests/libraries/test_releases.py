"""Where NumPy's releases answer differently, compiled code agrees with the installed one."""

import numpy as np
import pytest
from harness import check

from numfuse.ir.numpy_release import NUMPY

BYTES = np.array([-100, 100, -90, 7], np.int8)
INFINITIES = np.array([np.inf, 1.0, -np.inf])
MATRIX = np.random.default_rng(0).normal(size=(4, 4))
LARGE = np.array([2**60 + 1, 2**60, -1, 3])

CHANGED = {
    "where": (lambda a: np.where(a > 0, a, 1000), BYTES),
    "where at run time": (lambda a: np.where(a > 0, a, int(a[1]) * 10), BYTES),
    "nextafter": (lambda a: np.signbit(np.nextafter(a, -a)), np.array([0, -0.0], np.float16)),
    "reciprocal": (lambda a: np.reciprocal(a).real, np.array([0j, 1j])),
    "linspace": (lambda a: np.linspace(a, a, 3), INFINITIES),
    "i0": (lambda a: np.i0(a), np.array([np.inf, -np.inf, 710, 713, 715, np.nan])),
    "i0 of float32": (lambda a: np.i0(a), np.array([np.inf, 88, 89, 91, 95], np.float32)),
    "unwrap": (lambda a: np.unwrap(a), BYTES),
    "unwrap of unsigned": (lambda a: np.unwrap(a, period=10), BYTES.astype(np.uint8)),
    "cond": (lambda a: np.linalg.cond(a), np.array([[np.nan, 1], [1, 2]])),
    "nuclear cond": (lambda a: np.linalg.cond(a, "nuc"), np.zeros((2, 2))),
    "pinv": (lambda a: np.linalg.pinv(a, rtol=None), np.eye(2, dtype=int)),
    "empty pinv": (lambda a: np.linalg.pinv(a), np.zeros((0, 3), int)),
    "tensorsolve": (lambda a: np.linalg.tensorsolve(a, a[0], axes=(-2,)), MATRIX),
    "fftn": (lambda a: np.fft.fftn(a, (2, 3), (0, 1), out=np.zeros((2, 3), complex)), MATRIX),
    "rot90": (lambda a: np.rot90(a, 270 / 90), MATRIX),
}
LEFT_TO_NUMPY = {
    "intersect1d": (lambda a: np.intersect1d(a, a.astype(np.uint64)), LARGE),
    "quantile": (lambda a: np.quantile(a, np.float16(0.3)), np.arange(5000.0)),
    "unwrap": (lambda a: np.unwrap(a, period=np.arange(1.0, 5.0)[:, None]), MATRIX),
}
CORRECTED = {
    "gradient": (lambda a: np.gradient(a * 1.0, a + 2**60), np.array([0, 1, 5, 4])),
    "digitize": (lambda a: np.digitize(a, a[:2]), LARGE),
    "digitize with NaN": (lambda a: np.digitize(a, a), np.array([0, 1, np.nan])),
}


@pytest.mark.filterwarnings("ignore:Passing a value for k")
@pytest.mark.parametrize(("function", "argument"), CHANGED.values(), ids=CHANGED)
def test_a_changed_function(function, argument):
    check(function, argument)


@pytest.mark.parametrize(("function", "argument"), LEFT_TO_NUMPY.values(), ids=LEFT_TO_NUMPY)
def test_a_changed_function_that_may_be_a_host_call(function, argument):
    check(function, argument, strict=False)


@pytest.mark.skipif(NUMPY < (2, 6), reason="earlier answers are meaningless")
@pytest.mark.parametrize(("function", "argument"), CORRECTED.values(), ids=CORRECTED)
def test_a_corrected_function(function, argument):
    check(function, argument)
