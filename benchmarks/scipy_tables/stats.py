"""Calls of `scipy.special` and `scipy.stats`."""

import numpy as np
from scipy import special, stats

UNARY = "j0 k1e gamma digamma erfinv ndtri log_ndtr ellipk exp1 airy sici lambertw exprel log1p"
SHAPES = {
    **{"norm": (), "uniform": (), "cauchy": (), "logistic": (), "gamma": (2.5,), "t": (4.0,)},
    **{"beta": (2.0, 3.5), "lognorm": (0.7,), "weibull_min": (1.5,), "truncnorm": (-1.0, 2.0)},
    **{"genextreme": (0.1,), "poisson": (3.5,), "binom": (20, 0.3), "nbinom": (4.5, 0.4)},
}


def calling(function):
    return lambda *arguments: function(*arguments)


def calling_method(owner, name):
    return lambda *arguments: getattr(owner, name)(*arguments)


def one_at_a_time(x):
    total = 0.0
    for point in x:
        total += special.j0(point) + special.gamma(point)
    return total


def likelihood(x, mean):
    total = 0.0
    for point in x:
        total += stats.norm.logpdf(point, mean, 2.0)
    return total


def calls(large):
    generator = np.random.default_rng(0)
    x = generator.uniform(0.01, 0.99, 2**16 if large else 16)
    counts = generator.poisson(4, x.size)
    for name in UNARY.split():
        yield f"special.{name}", calling(getattr(special, name)), (x,)
    for name in ("jv", "gammainc", "eval_legendre", "polygamma", "spherical_jn"):
        yield f"special.{name}", calling(getattr(special, name)), (3, x)
    yield "special.betainc", calling(special.betainc), (2.0, 3.5, x)
    yield "special, in a loop", one_at_a_time, (x[:4096],)
    for name, shapes in SHAPES.items():
        distribution = getattr(stats, name)
        is_discrete = isinstance(distribution, stats.rv_discrete)
        for method in ("logpmf" if is_discrete else "logpdf", "cdf", "logcdf", "ppf"):
            points = counts if is_discrete and method != "ppf" else x
            yield f"stats.{name}.{method}", calling_method(distribution, method), (points, *shapes)
    yield "stats, frozen outside", calling_method(stats.t(4, scale=2), "pdf"), (x,)
    yield "stats, frozen inside", lambda x, a: stats.gamma(a, scale=2).sf(x), (x, 2.5)
    yield "stats, in a loop", likelihood, (x[:256], 0.3)
    for size in (3, 200) if large else (3,):
        root, points = generator.standard_normal((size, size)), np.resize(x, (x.size // size, size))
        arguments = points, root[0], root @ root.T + np.eye(size)
        density = calling_method(stats.multivariate_normal, "logpdf")
        yield f"stats.multivariate_normal.logpdf, {size} axes", density, arguments
