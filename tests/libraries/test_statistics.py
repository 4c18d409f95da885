"""Statistics, histograms, differences, signals, polynomials and special functions."""

import subprocess
import sys

import numpy as np
import pytest
from harness import agree, check
from numeric_samples import SPECIAL, sample, with_nan
from scipy import special

X, CUBE, VECTOR, INTS = sample(4, 6), sample(2, 3, 5), sample(40), sample(4, 6, dtype="i2")
GAPPY, WEIGHTS, GRID = with_nan(sample(5, 4)), np.abs(sample(6)), np.sort(sample(6, seed=2))
SKIPPING = (np.nansum, np.nanprod, np.nanmax, np.nanmin, np.nanmean, np.nanvar, np.nanstd)
METHODS = (
    *("inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf"),
    *("hazen", "weibull", "linear", "median_unbiased", "normal_unbiased"),
    *("lower", "higher", "midpoint", "nearest"),
)
MODES = ("full", "same", "valid")


def along(functions, *axes, **keywords):
    return lambda a: [[f(a, axis=axis, **keywords) for f in functions] for axis in axes]


def quantiles(a, q):
    kept = np.nanpercentile(a, [[10], [55]], axis=1, keepdims=True)
    return (
        np.quantile(a, q),
        np.percentile(a, [25, 75], 0),
        np.nanquantile(a, q, 0),
        kept,
        np.quantile(a, 1),
    )


def covariances(a, w):
    weighted = np.cov(a, aweights=w), np.cov(a, fweights=[1, 2, 3, 1, 2, 3], aweights=w, ddof=2)
    return (
        weighted,
        np.cov(a),
        np.cov(a[0]),
        np.cov(a[0], a[1], bias=True),
        np.cov(a, rowvar=False),
        np.corrcoef(a),
        np.corrcoef(a[0], a[1]),
    )


def histograms(a):
    spread = np.histogram(a, 4, (-1, 1), density=True), np.histogram_bin_edges(a, 3)
    return (
        spread,
        np.histogram(a),
        np.histogram(a, [-1, 0, 0.5, 2], weights=a),
        np.histogram(a[a > 99], 2),
    )


def joint_histograms(a, b):
    fixed = np.histogram2d(a, b, (3, [-1, 0, 2]), [(-1, 1), None], density=True)
    return fixed, np.histogram2d(a, b), np.histogramdd(a.reshape(-1, 4), 2, weights=b[:10])


def differences(a):
    edges = np.diff(a, prepend=0, append=a[:, :2]), np.ediff1d(a, to_begin=a[0], to_end=1)
    totals = np.cumulative_sum(a, axis=1, include_initial=True), np.cumulative_prod(a[0])
    return edges, totals, np.diff(a), np.diff(a, 2, 0), np.diff(a > 0), np.diff(a, 5, 0)


def calculus(a, x, h):
    uneven = np.gradient(a, x, axis=1), np.gradient(a, h, x, edge_order=2)
    return (
        uneven,
        np.gradient(a),
        np.gradient(a[0], h),
        np.trapezoid(a),
        np.trapezoid(a, x),
        np.trapezoid(a, dx=h, axis=0),
    )


def convolutions(a, v):
    return [(f(a, v, mode), f(v, a, mode)) for f in (np.convolve, np.correlate) for mode in MODES]


def interpolations(x, xp, fp):
    scalar = np.interp(0.1, xp, fp), np.interp(xp, xp, fp), np.interp(x, xp[:1], fp[:1])
    return (
        scalar,
        np.interp(x, xp, fp),
        np.interp(x, xp, fp * 1j, -5, 5),
        np.interp(x, xp, fp, period=2),
    )


def windows(n):
    return np.hanning(n), np.hamming(n), np.blackman(n), np.bartlett(n), np.kaiser(n, 8.6)


def polynomials(p, q, x):
    changed = np.polyder(p), np.polyder(p, 2), np.polyint(p), np.polyint(q, 2, [1, 2])
    return (
        changed,
        np.polyval(p, x),
        np.polyval([1, 2], x),
        np.polyval(x, 0.5),
        np.polyadd(p, q),
        np.polysub(q, p),
        np.polymul(p, q),
    )


def fits(x, y):
    weighted = np.polyfit(x, y.T, 1, w=abs(x), cov=True)
    return weighted, np.polyfit(x, y[0], 2), np.polyfit(x, y[0], 1, full=True)


def scipy_ufuncs(x):
    unary = (
        special.erf,
        special.erfc,
        special.erfcx,
        special.ndtr,
        special.gammaln,
        special.expit,
        special.logit,
        special.log_expit,
        special.entr,
    )
    return [f(x) for f in unary], special.xlogy(x[:, None], x), special.xlog1py(x[:, None], x)


def scipy_reductions(a):
    signed = special.logsumexp(a, 1, b=a, return_sign=True), special.logsumexp(a, 0, keepdims=True)
    return signed, special.logsumexp(a), special.softmax(a, 1), special.log_softmax(a)


CASES = [
    (
        "skipping nan",
        along((*SKIPPING, np.nanmedian, np.nancumsum, np.nancumprod), None, 0),
        (GAPPY,),
    ),
    (
        "skipping in float32",
        along((*SKIPPING, np.nanargmax, np.nanargmin), 1, keepdims=True),
        (GAPPY.astype("f4"),),
    ),
    ("nothing to skip", along((*SKIPPING, np.nanmedian, np.nanargmax), 0), (INTS,)),
    ("all nan", lambda a: np.nanargmax(a, 0), (GAPPY,)),
    ("nan without freedom", lambda a: np.nanvar(a, 1, ddof=3), (GAPPY,)),
    ("median", along([np.median], None, 0, -1, (0, 2), keepdims=True), (CUBE,)),
    (
        "median of others",
        lambda *arrays: [np.median(a, 0) for a in arrays],
        (GAPPY, INTS, X.astype("f2"), X[:0]),
    ),
    ("median at run time", lambda a: (np.median(a[a > 0]), np.median(a[a > 9])), (X,)),
    *((f"quantiles of {a.dtype}", quantiles, (a, 0.3)) for a in (X.astype("f4"), INTS, GAPPY)),
    (
        "quantile methods",
        lambda a, q: [np.quantile(a, q, 1, method=m) for m in METHODS],
        (X, np.arange(13) / 12),
    ),
    (
        "weighted quantile",
        lambda a, w: np.quantile(a, [0, 0.4, 1], 1, method="inverted_cdf", weights=w),
        (X, WEIGHTS),
    ),
    ("quantile out of range", quantiles, (X, 1.5)),
    ("quantile of nothing", lambda a: np.quantile(a[a > 9], 0.5), (X,)),
    (
        "average",
        lambda a, w: (
            np.average(a),
            np.average(a, 1, w, True),
            np.average(a, weights=a * a),
            np.average(a, 0, returned=True),
        ),
        (INTS, WEIGHTS),
    ),
    ("weights sum to zero", lambda a: np.average(a, weights=a * 0), (X,)),
    ("weights need an axis", lambda a, w: np.average(a, weights=w), (X, WEIGHTS)),
    *(
        (f"covariance of {a.dtype}", covariances, (a, WEIGHTS))
        for a in (INTS, sample(4, 6, dtype=complex))
    ),
    *((f"histograms of {a.dtype}", histograms, (a,)) for a in (VECTOR, VECTOR.astype("f4"), INTS)),
    ("histogram on the edges", lambda a: np.histogram(a, 30), (np.arange(31) * 0.1,)),
    ("histogram of one value", lambda a: np.histogram(a, 3), (np.ones(4, "f4"),)),
    ("histogram of nan", lambda a: np.histogram(a), (GAPPY,)),
    (
        "histogram drops nan",
        lambda a: (np.histogram(a, 3, (0, 1)), np.histogram(a, [0, 1])),
        (SPECIAL,),
    ),
    ("joint histograms", joint_histograms, (VECTOR, sample(40, seed=1))),
    (
        "bincount",
        lambda a, w: (np.bincount(a), np.bincount(a, w, 20), np.bincount(a[:0])),
        (np.abs(INTS[0]), WEIGHTS),
    ),
    ("negative bincount", lambda a: np.bincount(a.ravel()), (INTS,)),
    *((f"differences of {a.dtype}", differences, (a,)) for a in (X, INTS)),
    *((f"calculus of {a.dtype}", calculus, (a, GRID, 0.5)) for a in (X.astype("f4"), INTS)),
    ("gradient of too few", lambda a: np.gradient(a[:1]), (X,)),
    (
        "unwrap",
        lambda a, n: (np.unwrap(a * 4), np.unwrap(a * 4, 5, 0), np.unwrap(n, period=4)),
        (X, INTS),
    ),
    ("short kernel", convolutions, (VECTOR, np.array([1, np.inf, 2, 3]))),
    ("long kernel", convolutions, (sample(30, dtype=complex), sample(19, dtype="c8"))),
    ("run-time kernel", lambda a, v: convolutions(a, v[v > 0]), (INTS[0], INTS.ravel())),
    ("interp", interpolations, (with_nan(VECTOR), GRID, X[0])),
    ("windows", windows, (9,)),
    (
        "windows at run time",
        lambda a: [windows(n) for n in (a[0], a[1], a[2])],
        (np.array([0, 1, 6]),),
    ),
    ("polynomials", polynomials, (X[0], np.array([0, 2, 1]), VECTOR)),
    ("polyfit", fits, (GRID, X)),
    (
        "sinc and i0",
        lambda a: (np.sinc(a), np.i0(a), np.i0(a[0]), np.i0(a * 30) / np.exp(abs(a * 30))),
        (np.append(VECTOR, 0),),
    ),
    *((f"scipy ufuncs of {a.dtype}", scipy_ufuncs, (a,)) for a in (SPECIAL, VECTOR.astype("f4"))),
    *((f"scipy reductions of {a.dtype}", scipy_reductions, (a,)) for a in (X * 300, INTS)),
    ("logsumexp of infinities", lambda a: special.logsumexp(a[:, None], 1), (SPECIAL,)),
]


@pytest.mark.parametrize(("name", "function", "args"), CASES, ids=[case[0] for case in CASES])
def test_agrees_with_numpy(name, function, args):
    check(function, *args)


def test_scipy_is_not_imported_for_its_lowerings():
    code = "import sys, numfuse.libraries.numpy; sys.exit('scipy.special' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("size", [300, 20_000])
def test_interp_of_many_points_whether_or_not_they_ascend(size):
    def interpolate(x, xp, fp):
        return np.interp(x, xp, fp, left=-5)

    random = np.random.default_rng(0)
    xp, fp = np.linspace(0, 1, size), random.normal(size=size)
    x = np.sort(np.append(random.uniform(-0.1, 1.1, 20_000), xp[:: size // 100]))
    fast = check(interpolate, x, xp, fp)
    for points in (x[::-1].copy(), np.where(x > 0.5, x + 0.3, x), np.where(x > 0.9, np.nan, x)):
        agree(fast, interpolate, points, xp, fp)


@pytest.mark.parametrize("function", [np.percentile, np.nanpercentile])
@pytest.mark.parametrize("method", ["linear", "lower"])
@pytest.mark.parametrize("keepdims", [False, True])
def test_quantiles_are_written_to_out_as_numpy_writes_them(function, method, keepdims):
    def f(x, out):
        axis = 1 if x.ndim > 1 else None
        return function(x, 35, axis, out, method=method, keepdims=keepdims) is out

    x = np.arange(12.0)
    for source in (x, x.reshape(3, 4)):
        for shape, dtype in [((), "f"), (1, "d"), (3, "d"), ((2, 3), "d"), ((3, 2), "d")]:
            check(f, source, np.zeros(shape, dtype), backends=["reference"])
    check(f, x, np.zeros((1,) * keepdims, int))


def test_corners_of_single_functions():
    x = np.array([1.0, np.nan, -np.inf, -3.0])
    for values in (x, x[::3]):
        check(lambda x: np.quantile(x, 0.5, method="inverted_cdf", weights=np.ones(len(x))), values)
    for factor in (0.0, 2.0):
        check(lambda x, k: (np.dot(x, k), np.dot(k, x[1:2]), np.dot(k, x[None, None])), x, factor)
    check(lambda x: np.median(x, (0, 1)), np.zeros((2, 3, 0)))
