"""np.fft and scipy.fft, against the libraries themselves."""

import numpy as np
import pytest
import scipy.fft
from harness import agree, check
from numpy import fft

import numfuse as nf

REFERENCE = ["reference"]


def signal(*shape, dtype="f8"):
    real, imaginary = 9 * np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def transforms(x, n=None, axis=-1, norm=None, library=fft):
    options = {"n": n, "axis": axis, "norm": norm}
    found = [f(x, **options) for f in (library.fft, library.ifft, library.irfft, library.hfft)]
    return found + [f(x.real, **options) for f in (library.rfft, library.ihfft)]


@pytest.mark.parametrize(
    ("shape", "dtype", "n", "axis", "norm"),
    [
        ((16,), "c16", None, -1, None),
        ((7, 3), "c8", None, 0, "ortho"),
        ((2, 5, 3), "f4", 8, 1, "forward"),
        ((2, 10), "i2", 5, 1, "backward"),
        ((3, 2), "f8", 1, 1, None),
        ((0, 4), "c16", None, 1, None),
        ((101, 256), "c16", None, 1, None),
    ],
)
def test_along_one_axis(shape, dtype, n, axis, norm):
    check(lambda x: transforms(x, n, axis, norm), signal(*shape, dtype=dtype))


def in_several_axes(x, library=fft):
    found = []
    for options in [
        {},
        {"s": (3, 8), "axes": (2, 0)},
        {"s": (-1, 5), "axes": (0, 1), "norm": "ortho"},
    ]:
        found += [f(x, **options) for f in (library.fft2, library.ifft2, library.irfft2)]
        found += [f(x, **options) for f in (library.fftn, library.ifftn, library.irfftn)]
        found += [f(x.real, **options) for f in (library.rfft2, library.rfftn)]
    return found


@pytest.mark.parametrize("dtype", ["c16", "f4"])
def test_along_several_axes(dtype):
    check(in_several_axes, signal(4, 3, 6, dtype=dtype), backends=REFERENCE)


def test_run_time_lengths():
    def spectra(x):
        padded = fft.rfft(x, 2 * len(x))
        return transforms(x), fft.irfft(padded * fft.rfftfreq(2 * len(x)), 7), fft.fftshift(x)

    fast = nf.jit(spectra, strict=True, dynamic_axes={"x": {0: "n"}})
    for length in (9, 12, 2, 1, 0):
        agree(fast, spectra, signal(length))


def test_out():
    def into(x, out, real):
        same = fft.fftn(x, out=out) is out
        return same, fft.ifft(x, out=x), fft.irfftn(out, x.shape, (0, 1), out=real)

    check(into, signal(4, 6, dtype="c16"), np.zeros((4, 6), complex), np.zeros((4, 6)))
    with pytest.raises(nf.CaptureError, match="out="):
        nf.jit(lambda x: fft.ifft2(x, out=x), strict=True)(signal(2, 2, dtype="c16"))


def test_results_are_laid_out_as_the_operand():
    def flattened(x):
        spectrum = fft.fft(x.T, axis=0)
        spectrum.reshape(-1)[0] = 0
        return spectrum

    check(flattened, signal(3, 4), backends=REFERENCE)


def test_frequencies_and_shifts():
    def helpers(x, spacing):
        grids = [f(n, spacing) for f in (fft.fftfreq, fft.rfftfreq) for n in (1, 6, 7)]
        shifts = [f(x, axes) for f in (fft.fftshift, fft.ifftshift) for axes in (None, 1, (0,))]
        return grids, fft.fftfreq(len(x)), shifts

    check(helpers, signal(5, 4), 0.1, exact=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fft.fft(x, 0),
        lambda x: fft.irfft(x[:, :1]),
        lambda x: fft.fft(x, axis=2),
        lambda x: fft.fft(x, norm="unit"),
        lambda x: fft.rfft(x * 1j),
        lambda x: fft.fft(x, axis=0, out=x[0] * 1j),
        lambda x: fft.rfft(x, out=x * 1j),
        lambda x: fft.fftn(x, (2,), (0, 1)),
        lambda x: fft.fftfreq(x[0, 0]),
    ],
)
def test_errors(function):
    with pytest.raises((ValueError, TypeError, IndexError)):
        function(signal(3, 4))
    check(function, signal(3, 4), backends=REFERENCE)


def test_a_spectral_time_loop():
    def diffuse(u, steps):
        k = fft.fftfreq(len(u))[:, None] ** 2 + fft.rfftfreq(len(u)) ** 2
        for _ in range(steps):
            u = fft.irfft2(fft.rfft2(u - 0.001 * u**3) / (1 + k))
        return u

    check(diffuse, signal(16, 16), 10)


def test_scipy():
    def both(x):
        shifted = scipy.fft.fftshift(scipy.fft.fft(x, workers=2, overwrite_x=False))
        return transforms(x, 5, 0, "ortho", scipy.fft), in_several_axes(x, scipy.fft), shifted

    check(both, signal(4, 3, 6, dtype="f4"), backends=REFERENCE)
