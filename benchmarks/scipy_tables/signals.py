"""Calls of `scipy.interpolate`, `signal`, `ndimage`, `fft` and `spatial`, and of NumPy's series."""

import numpy as np
from numpy import polynomial
from scipy import fft, interpolate, ndimage, signal
from scipy.spatial import distance


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def one_by_one(curve, points):
    total = 0.0
    for point in points:
        total += curve(point)
    return total


def interpolants(large):
    x = np.linspace(0, 1, 1000 if large else 12)
    y, ascending = np.sin(9 * x), np.linspace(0, 1, 500_000 if large else 20)
    shuffled = np.random.default_rng(0).permutation(ascending)
    knots = np.linspace(0, 1, 100_000 if large else 12)
    makers = {
        "interp1d": interpolate.interp1d,
        "CubicSpline": interpolate.CubicSpline,
        "PchipInterpolator": interpolate.PchipInterpolator,
        "make_interp_spline": interpolate.make_interp_spline,
    }
    for name, make in makers.items():
        yield f"{name}, made", lambda make, x, y: make(x, y)(0.3), (make, knots, np.sin(knots))
        yield f"{name}, ascending", lambda curve, at: curve(at), (make(x, y), ascending)
        yield f"{name}, shuffled", lambda curve, at: curve(at), (make(x, y), shuffled)
        yield f"{name}, one by one", one_by_one, (make(x, y), shuffled[:1000])
    for rank in (2, 3):
        axes, values = (x[:: 10 if large else 1],) * rank, noise(*[100 if large else 12] * rank)
        table = interpolate.RegularGridInterpolator(axes, values)
        at = np.random.default_rng(0).uniform(0, 0.9, (len(shuffled), rank))
        yield f"RegularGridInterpolator, {rank}-D", lambda table, at: table(at), (table, at)
    yield "interpn", lambda *given: interpolate.interpn(*given), (axes, values, at[:10])
    yield "chebval", lambda x, c: polynomial.chebyshev.chebval(x, c), (shuffled, noise(12))
    yield "Polynomial", lambda p, x: p.deriv()(x), (polynomial.Polynomial(noise(6)), shuffled)
    yield "Legendre.fit", lambda x, y: polynomial.Legendre.fit(x, y, 5).coef, (knots, knots**7)


def filters(large):
    x, image = noise(2**19 if large else 64), noise(*[700 if large else 16] * 2)
    b, a = signal.butter(4, 0.2)
    sos = signal.butter(6, 0.2, output="sos")
    for taps in (9, 2001 if large else 33):
        for function in (signal.convolve, signal.fftconvolve, signal.oaconvolve):
            name = f"{function.__name__}, {taps} taps"
            yield name, lambda f, x, w: f(x, w, "same"), (function, x, noise(taps))
    for side in (3, 9):
        for function in (signal.convolve, signal.convolve2d, ndimage.convolve):
            name = f"{function.__module__.split('.')[1]}.{function.__name__}, {side} by {side}"
            yield name, lambda f, x, w: f(x, w), (function, image, noise(side, side))
    for name, samples in (("", x), (", rows", image), (", two rows", x.reshape(2, -1))):
        yield f"lfilter{name}", lambda b, a, x: signal.lfilter(b, a, x), (b, a, samples)
        yield f"sosfilt{name}", lambda sos, x: signal.sosfilt(sos, x), (sos, samples)
    yield "lfilter, columns", lambda b, a, x: signal.lfilter(b, a, x, 0), (b, a, image)
    yield "lfilter, no feedback", lambda b, x: signal.lfilter(b, 1, x), (noise(31), x)
    yield "filtfilt", lambda b, a, x: signal.filtfilt(b, a, x), (b, a, x)
    yield "sosfiltfilt", lambda sos, x: signal.sosfiltfilt(sos, x), (sos, x)
    yield "correlate1d", lambda x, w: ndimage.correlate1d(x, w), (x, noise(5))
    for sigma in (1.5, 12.0):
        yield (
            f"gaussian_filter, {sigma}",
            lambda x, s: ndimage.gaussian_filter(x, s),
            (image, sigma),
        )
    yield "uniform_filter", lambda x: ndimage.uniform_filter(x, 9), (image,)
    yield "sobel", lambda x: ndimage.sobel(x), (image,)
    yield "laplace", lambda x: ndimage.laplace(x), (image,)
    yield "spline_filter", lambda x: ndimage.spline_filter(x), (image,)
    at = np.indices(image.shape) + noise(2, *image.shape)
    for order in (1, 3):
        name = f"map_coordinates, order {order}"
        yield name, lambda x, at, k: ndimage.map_coordinates(x, at, order=k), (image, at, order)


def transforms(large):
    x, image = noise(2**18 if large else 64), noise(*[512 if large else 8] * 2)
    for function in (fft.dct, fft.dst):
        for kind in (1, 2, 3, 4):
            samples = noise(len(x) + (kind == 1) * (1 if function is fft.dct else -1))
            yield f"{function.__name__} {kind}", lambda f, x, k: f(x, k), (function, samples, kind)
    yield "dctn", lambda x: fft.dctn(x, norm="ortho"), (image,)
    yield "idctn", lambda x: fft.idctn(x, norm="ortho"), (image,)
    yield "dctn of blocks", lambda x: fft.dctn(x, axes=(1, 2)), (image.reshape(-1, 8, 8),)


def distances(large):
    for width in (3, 64):
        points = noise(700 if large else 10, width)
        for metric in ("euclidean", "cityblock", "cosine", "chebyshev"):
            name = f"{metric}, {width} columns"
            yield f"cdist, {name}", lambda x, m: distance.cdist(x, x, m), (points, metric)
            yield f"pdist, {name}", lambda x, m: distance.pdist(x, m), (points, metric)
    condensed = distance.pdist(points)
    for name, given in (("vector", condensed), ("matrix", distance.squareform(condensed))):
        yield f"squareform of a {name}", lambda x: distance.squareform(x), (given,)


def calls(large):
    for group in (interpolants, filters, transforms, distances):
        yield from group(large)
