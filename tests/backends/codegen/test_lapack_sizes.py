"""LAPACK counts in its own integers, so sizes are checked before it is called."""

import ctypes

import numpy as np
import pytest
import scipy
from harness import check

import numfuse as nf
from numfuse.backends import Unsupported
from numfuse.backends.codegen.routines import addresses

is_narrow = pytest.mark.skipif(addresses.fortran_integer().itemsize > 4, reason="has 64 bits")


def spec(*shape, dtype=float):
    return nf.ArraySpec(shape, dtype)


@is_narrow
@pytest.mark.parametrize(
    ("function", "matrix"),
    [
        (np.linalg.svd, spec(26_754, 26_754)),
        (np.linalg.pinv, spec(24_000, 48_000)),
        (np.linalg.svd, spec(21_000, 21_000, dtype=complex)),
        (np.linalg.eigh, spec(32_768, 32_768)),
        (lambda a: np.linalg.lstsq(a, a[:, 0])[0], spec(46_341, 90_000)),
    ],
)
def test_a_workspace_that_cannot_be_counted_is_refused(function, matrix):
    with pytest.raises(Unsupported, match="32-bit integers"):
        nf.jit(lambda a: function(a), strict=True).lower(matrix).as_text("llvm")


@pytest.mark.parametrize("shape", [(26_000, 26_000), (50_000_000, 3)])
def test_a_large_matrix_with_a_countable_workspace_compiles(shape):
    lowered = nf.jit(lambda a: np.linalg.svd(a, full_matrices=False)[0]).lower(spec(*shape))
    assert "dgesdd_" in lowered.as_text("llvm")


def test_an_export_refuses_it_too(tmp_path):
    lowered = nf.jit(lambda a: np.linalg.svd(a)).lower(spec(26_754, 26_754))
    with pytest.raises(Unsupported, match="32-bit integers"):
        lowered.export_c(tmp_path, "large")


@is_narrow
def test_a_run_time_size_is_checked(monkeypatch):
    """With a limit of 16 bits, small matrices take the paths of huge ones."""
    limits = np.iinfo
    monkeypatch.setenv("NUMFUSE_CACHE", "0")
    monkeypatch.setattr(
        "numfuse.backends.codegen.routines.fortran.np",
        type("Narrow", (), {"iinfo": lambda dtype: limits(np.int16)}),
    )

    def rebuilt(a):
        u, s, v = np.linalg.svd(a, full_matrices=False)
        return u * s @ v

    fast, rng = nf.jit(rebuilt, strict=True, dynamic_axes={"a": {0: "m", 1: "n"}}), np.random
    for shape in [(20, 20), (85, 85), (2000, 40), (40, 2000), (120, 70), (70, 128)]:
        a = rng.default_rng(0).normal(size=shape)
        np.testing.assert_allclose(fast(a), a, atol=1e-11)
    with pytest.raises(MemoryError, match="LAPACK"):
        fast(np.ones((110, 110)))


def test_integers_follow_the_configuration_of_scipy(monkeypatch):
    @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)
    def getrf(*pointers):
        def integers(at, count=1):
            return np.frombuffer((ctypes.c_int64 * count).from_address(pointers[at]), np.int64)

        (side,) = {int(integers(at)[0]) for at in (0, 1, 3)}
        columns = np.frombuffer((ctypes.c_double * side**2).from_address(pointers[2]))
        factors, pivots, info = scipy.linalg.lapack.dgetrf(columns.reshape(side, side).T)
        columns[:], integers(4, side)[:], integers(5)[:] = factors.T.ravel(), pivots + 1, info

    configuration = {"Build Dependencies": {"blas": {"cython blas ilp64": True}}}
    address = ctypes.cast(getrf, ctypes.c_void_p).value
    monkeypatch.setenv("NUMFUSE_CACHE", "0")
    monkeypatch.setattr(scipy, "show_config", lambda mode: configuration)
    monkeypatch.setattr(addresses, "of_fortran", lambda library, name: address)
    a = np.random.default_rng(0).normal(size=(9, 9))
    fast = check(lambda a: np.linalg.det(a), a, backends=["cpu"])
    assert "sext i32" not in fast.lower(a).as_text("llvm")
