"""The distributions of `scipy.stats`: values at every kind of point, gradients, and freezing."""

import numpy as np
import pytest
from harness import agree, assert_same, check
from scipy import stats

import numfuse as nf
from numfuse.libraries.scipy.stats import univariate

# Each with valid shapes. Integers are not differentiated for.
SHAPES = {
    **dict.fromkeys(["norm", "uniform", "expon", "cauchy", "halfcauchy", "halfnorm"], ()),
    **dict.fromkeys(["laplace", "logistic", "gumbel_r", "gumbel_l", "rayleigh", "maxwell"], ()),
    **dict.fromkeys(["gamma", "t", "chi2", "chi", "lognorm", "weibull_min", "lomax"], (2.5,)),
    **dict.fromkeys(["pareto", "invgamma", "poisson"], (3.0,)),
    **dict.fromkeys(["genextreme", "genpareto"], (0.0,)),
    **dict.fromkeys(["triang", "bernoulli", "geom"], (0.3,)),
    **dict.fromkeys(["beta", "f", "loguniform", "truncnorm"], (0.25, 3.0)),
    "binom": (6, 0.4),
    "nbinom": (2.5, 0.4),
    "randint": (1, 5),
}
COMMON = ["gamma", "poisson"]
NAMES = [n if n in COMMON else pytest.param(n, marks=pytest.mark.thorough) for n in SHAPES]
POINTS = np.array([-np.inf, -3, 0, 0.2, 0.5, 1, 1.5, 2, 3, 7, 30, np.inf, np.nan])
DATA = np.array([0.3, 1.1, 2.9, 0.8])
INTERPRETED = {"backends": ["reference"]}
SLAB, COUNTS = stats.t(4, scale=2.0), stats.binom(5, p=0.3)
COV = np.array([[2.0, 0.3, 0.1], [0.3, 1, -0.2], [0.1, -0.2, 1.5]])
CLOUD = np.random.default_rng(0).standard_normal((4, 3))


def methods(name):
    distribution = getattr(stats, name)
    is_discrete = isinstance(distribution, stats.rv_discrete)
    names = univariate.DISCRETE if is_discrete else univariate.CONTINUOUS
    return distribution, is_discrete, [n for n in names if (name, n) != ("truncnorm", "isf")]


def interpreted(function):
    return nf.jit(function, backend="reference", strict=True)


def differences(function, x, step=1e-6):
    moves = step * np.eye(x.size).reshape(-1, *x.shape)
    found = [(function(x + move) - function(x - move)) / (2 * step) for move in moves]
    return np.stack(found, -1).reshape(np.shape(found[0]) + x.shape)


def assert_gradient(function, x):
    got = interpreted(nf.grad(function))(x)
    np.testing.assert_allclose(got, differences(function, x), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", NAMES)
def test_values_inside_outside_and_for_bad_parameters(name):
    distribution, is_discrete, names = methods(name)
    if is_discrete and univariate._has_early_quantiles():
        names = names[:-2]

    def calls(x, given):
        return [getattr(distribution, method)(x, *given) for method in names]

    shapes = [np.array([[shape], [shape], [-shape], [0], [1]]) for shape in SHAPES[name]]
    placing = [1] if is_discrete else [0.5, np.array([[2.0], [-1], [1], [1], [1]])]
    check(calls, POINTS, [*shapes, *placing], **INTERPRETED)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_in_every_parameter(name):
    distribution, is_discrete, names = methods(name)
    placing = () if is_discrete else (0.1, 1.3)
    given = (*SHAPES[name], *placing)
    x = np.array([-1, 0, 1, 2, 4]) if is_discrete else np.array([-1, 0.3, 0.9, 1.7, 2.6])

    def total(theta):
        found, parameters = 0.0, [n if type(n) is int else theta[at] for at, n in enumerate(given)]
        for weight, method in enumerate(names, 1):
            points = np.array([0.21, 0.72]) if method in ("ppf", "isf") else x
            values = getattr(distribution, method)(points, *parameters)
            found += weight * np.where(np.isfinite(values), values, 0).sum()
        return found

    assert_gradient(total, np.array(given, float))


def test_bad_parameters_never_reach_scipys_loops():
    def calls(k, n, p):
        return (
            stats.nbinom.pmf(k, n, p),
            stats.nbinom.ppf(0.3, n, p),
            stats.hypergeom.sf(k, 9, n, 4),
        )

    n, p = np.array([[0.001], [3], [np.nan], [-1]]), np.array([[[0.0]], [[0.5]], [[-2]]])
    if not univariate._has_early_quantiles():
        check(calls, POINTS, n, p, **INTERPRETED)


def hierarchical(theta, y, counts):
    prior = stats.halfcauchy.logpdf(theta[1], scale=5) + stats.gamma(2, scale=3).logpdf(theta[2])
    spread = stats.t.logpdf(y, theta[2], theta[0], theta[1]).sum() + SLAB.logpdf(theta[0])
    return prior + spread + stats.poisson.logpmf(k=counts, mu=theta[2]).sum()


def test_a_model_under_each_transform():
    theta, counts = np.array([0.2, 1.3, 2.0]), np.array([0, 3, 1])

    def density(theta):
        return hierarchical(theta, DATA, counts)

    slope = nf.jit(nf.grad(density), strict=True)
    np.testing.assert_allclose(slope(theta), differences(density, theta), rtol=1e-7)
    curvature = interpreted(nf.hessian(density))(theta)
    np.testing.assert_allclose(curvature, differences(slope, theta), rtol=1e-6, atol=1e-8)
    thetas = np.stack([theta, -theta, 2 * theta])
    assert_same(interpreted(nf.vmap(density))(thetas), np.array(list(map(density, thetas))))


def test_run_time_sizes_dtypes_and_layouts():
    def calls(x):
        return stats.norm.cdf(x.T, 1), stats.expon.ppf(x.astype(np.float32)), COUNTS.pmf(x > 1)

    fast = nf.jit(calls, strict=True, backend="reference", dynamic_axes={"x": {0: "n"}})
    for x in (CLOUD, CLOUD[:1], CLOUD[:0]):
        agree(fast, calls, x)


def test_a_frozen_distribution_is_passed_and_returned():
    def update(prior, x):
        posterior = stats.norm(prior.median() + x.mean(), scale=x.std())
        total = 0.0
        for point in x:
            total += posterior.logpdf(point) + prior.sf(point)
        return total, posterior.interval(0.9), posterior

    fast = nf.jit(update, strict=True, backend="reference")
    for prior in (stats.norm(1.0, 2.0), stats.norm(3.0, 0.5), stats.gamma(a=2.0)):
        (*got, made), (*want, real) = fast(prior, DATA), update(prior, DATA)
        assert_same((got, made.args, made.kwds), (want, real.args, real.kwds))
        assert type(made) is type(real)


class Wedge(stats.rv_continuous):
    def _pdf(self, x, power):
        return (power + 1) * x**power


class Centred(stats.rv_continuous):
    def _pdf(self, x):
        return x - x.mean()


def test_a_users_distribution_is_captured():
    wedge = Wedge(a=0, b=1)
    check(lambda x: wedge.logpdf(x, 2, scale=2), DATA, **INTERPRETED)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, centred=Centred(a=0, b=1): centred.pdf(x),  # noqa: B008
        lambda x: stats.levy_stable.pdf(x[:1], x[1:2], 0.0),
        lambda x: stats.skewnorm.cdf(x, 2),
        lambda x: stats.norm(x[0]).rvs(2, random_state=1),
        lambda x: stats.norm(x[0], scale=2).kwds,
        lambda x: stats.gamma.pdf(x),
        lambda x: stats.multivariate_normal.pdf(x, x, np.eye(3)),
    ],
)
def test_what_is_not_covered_is_left_to_scipy(function):
    check(function, DATA, strict=False, **INTERPRETED)
    with pytest.raises(nf.CaptureError):
        interpreted(function)(DATA)


def test_a_release_that_fills_otherwise_is_left_to_scipy(monkeypatch):
    monkeypatch.setattr(stats.beta, "pdf", lambda x, *given: np.zeros_like(x), raising=False)
    monkeypatch.setattr(univariate, "_agrees_with_scipy", univariate._agrees_with_scipy.__wrapped__)
    with pytest.raises(nf.CaptureError, match="would run in Python"):
        interpreted(lambda x: stats.expon.pdf(x))(DATA)


def test_multivariate_normal():
    normal, outside = stats.multivariate_normal, stats.multivariate_normal(CLOUD[0], COV)

    def calls(x, cov):
        flat = cov[:, :2] @ cov[:2]
        return (
            (normal.logpdf(x, x[0], cov), normal.pdf(x[0], cov=cov), normal.pdf(x[:1], x[1], 2.0)),
            (normal.logpdf(x[0], 1, 2), normal(x[1], np.diag(cov)).pdf(x), outside.logpdf(x)),
            normal.logpdf(np.stack([x[0], flat[0]]), None, flat, allow_singular=True),
        )

    fast = check(calls, CLOUD, COV, **INTERPRETED)
    for cov in (-COV, np.ones((3, 3)), COV * np.nan):
        agree(fast, calls, CLOUD, cov)
    for cov in (COV, np.eye(3)):
        assert_gradient(lambda cov: normal.logpdf(CLOUD, cov[0], cov).sum(), cov)
    assert_gradient(lambda x: outside.pdf(x).sum(), CLOUD)
    batched = nf.vmap(lambda x: outside.logpdf(x) + normal.logpdf(x, 0 * x, np.exp(x)))
    want = [outside.logpdf(x) + normal.logpdf(x, 0 * x, np.exp(x)) for x in CLOUD]
    assert_same(interpreted(batched)(CLOUD), np.array(want))
