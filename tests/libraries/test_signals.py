"""`scipy.signal`, `scipy.ndimage`, the cosine transforms and the distances."""

import numpy as np
import pytest
from harness import agree, assert_same, check
from libraries.expressions import ARGUMENTS, check_transforms, check_value, function_of, lines
from scipy import fft, ndimage, signal
from scipy.spatial import distance

import numfuse as nf

DIFFERENTIABLE = """
signal.fftconvolve(v, c, "same")
signal.lfilter(c, [s, 0.1], A, 0, B[:3])[0]
ndimage.sobel(ndimage.gaussian_filter(A, 0.6), 0)
fft.dctn(A, norm="ortho")
distance.cdist(points, points)
"""
MORE_DIFFERENTIABLE = """
signal.convolve(c, v, "same")
signal.correlate(c, v + 1j, "valid", "fft")
signal.correlate(K, A, "full", "direct")
signal.convolve(A, B, "same", "direct")
signal.fftconvolve(A, B[:, :1], "valid", axes=0)
signal.oaconvolve(np.tile(v, 5), c, "same")
signal.convolve2d(A, A, "same", "symm")
signal.correlate2d(A, K, "same", fillvalue=s)
signal.lfilter(c, 2.0, A, 0)
signal.sosfilt(sos, v, zi=signal.sosfilt_zi(sos) * s)[1]
signal.filtfilt(c, [s, 0.1, 0.2], v)
signal.sosfiltfilt(sos, v)
ndimage.gaussian_filter(A, s, order=(1, 2), mode=["wrap", "constant"])
ndimage.uniform_filter(A, 4, origin=1)
ndimage.correlate(K, A, mode="mirror", origin=(1, -1))
ndimage.map_coordinates(A, points.T * 5)
fft.idst(A, 4, 9, 0)
distance.squareform(distance.pdist(A, "minkowski", p=3, w=around**2))
distance.pdist(points, "mahalanobis", VI=K.T @ K)
"""
OTHERS = """
signal.convolve((A * 9).astype(int), (K * 9).astype(int))
signal.convolve(A, Y, "valid")
[signal.convolve2d(K, A, mode, "wrap") for mode in ("full", "same", "valid")]
signal.lfilter(*signal.butter(3, s / 10), A.astype("f"), zi=c[None, :3])
signal.lfilter(c, [0, 0.1], v)
signal.sosfilt(signal.butter(2, [0.1, 0.3], "band", output="sos"), A, 0)
ndimage.sobel((A * 9).astype(int).astype("B"))
ndimage.convolve((A > 0).astype(int), np.ones((3, 3), int), mode="wrap")
ndimage.convolve(np.where(A > 1, np.nan, A), [[0, 1, 0], [1, -4, 1], [0, 1, 0]])
ndimage.uniform_filter1d(np.where(v > 1.5, np.nan, v), 3)
ndimage.laplace(A[:0]), ndimage.convolve1d(A + 1j, c, output=np.complex64)
[ndimage.map_coordinates(y[:5], [np.arange(-12, 12, 0.25)], order=0, mode=m) for m in MODES]
[f(y[:5], t, norm="ortho") for f in (fft.dct, fft.idst) for t in (1, 2, 3, 4)]
fft.dct(y, 4), fft.idct(np.tile(v, 210) + 1j), fft.dstn(A.astype("f"), 3, (2, 8))
[distance.pdist(np.where(A > 1.5, np.nan, A), m) for m in ("chebyshev", "cosine", "canberra")]
distance.squareform(distance.pdist(np.tile(points, (21, 1)) * np.arange(105)[:, None], "cityblock"))
distance.squareform(c)
distance.squareform(A[:, :6])
"""
MORE_OTHERS = """
[ndimage.map_coordinates(y[:5], [v * 6], order=k, mode=m) for k in (1, 2, 5) for m in MODES]
[ndimage.map_coordinates(y[:n], [v], mode=m, cval=2) for n in (1, 2) for m in MODES]
[ndimage.map_coordinates(y, [[np.nan]], order=1, mode=m, cval=2) for m in MODES]
[f(y[:n], t) for f in (fft.dct, fft.idct, fft.dst, fft.idst) for t in (2, 3, 4) for n in (1, 2, 8)]
[distance.cdist(A, B, m) for m in ("correlation", "hamming", "braycurtis", "seuclidean")]
"""


@pytest.mark.parametrize("line", lines(OTHERS, MORE_OTHERS + MORE_DIFFERENTIABLE.lstrip()))
def test_values_and_errors(line):
    check_value(line)


@pytest.mark.parametrize("line", lines(DIFFERENTIABLE, MORE_DIFFERENTIABLE))
def test_transforms(line):
    check_transforms(line)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("line", lines(DIFFERENTIABLE))
def test_back_ends(line, backend):
    check_value(line, backend)


@pytest.mark.thorough
def test_sizes_that_only_the_run_knows():
    def filtered(v, c):
        kept = v[v > 0]
        smooth = signal.lfilter(c, [1, 0.2], signal.convolve(kept, c, "same"))
        return fft.dct(ndimage.gaussian_filter(smooth, 1)), distance.pdist(kept[:, None])

    check(filtered, ARGUMENTS["v"], ARGUMENTS["c"])


def test_a_filter_of_high_order_rounds_as_scipy_s():
    b, a = signal.butter(10, 0.02)
    check(lambda x: signal.lfilter(b, a, x), ARGUMENTS["v"], backends=["cpu"], exact=True)


def test_the_last_sample_has_the_slope_from_inside():
    def sampled(at):
        return ndimage.map_coordinates([1.0, 4, 2], at, order=1).sum()

    slopes = nf.jit(nf.grad(sampled), backend="reference")(np.array([[0.0, 2, 3]]))
    assert slopes.tolist() == [[3, -2, 0]]


def test_an_output_is_written_in_place():
    def twice(x):
        return ndimage.gaussian_filter(x, 1, output=x) is x

    check(twice, ARGUMENTS["A"].T, backends=["reference"])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_convolution_that_is_not_finite_warns():
    def blurred(v):
        return signal.convolve(v, v[:3], method="fft")

    fast = nf.jit(blurred)
    agree(fast, blurred, ARGUMENTS["v"])
    with pytest.warns(RuntimeWarning, match="fft convolution"):
        assert np.isnan(fast(np.full(40, np.nan))).all()


@pytest.mark.parametrize(
    "line", lines('distance.cdist(A, B, "jaccard")', "signal.lfilter(*signal.butter(2, x[0]), v)")
)
def test_what_is_not_covered_runs_in_python_and_has_no_derivative(line):
    function, args = function_of(line)
    with pytest.warns(nf.HostCallWarning):
        assert_same(nf.jit(function)(*args), function(*args))
    with pytest.raises(nf.CaptureError, match="scipy"):
        nf.grad(lambda args: function(*args).sum())(args)
