"""Calls of `scipy.integrate` and `scipy.optimize`."""

import functools

import numpy as np
from scipy import integrate, optimize


def reaction(t, u, rate):
    return rate * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) + u * (1 - u)


def decay(y, t, rate):
    return -rate * y


def cubes(x, level):
    return x**3 + x - level


def curve(t, height, rate):
    return height * np.exp(-rate * t)


def sampled(rule, y, x):
    return rule(y, x=x)


def path(method, u, rate):
    return integrate.solve_ivp(reaction, (0, 5), u, method, args=(rate,)).y[:, -1]


def calls(large):
    count = 2**18 + 1 if large else 33
    x = np.linspace(0, 3, count)
    y = curve(x, 2, 1.3) + 0.01 * np.sin(40 * x)
    for name in ("trapezoid", "cumulative_trapezoid", "simpson", "cumulative_simpson"):
        yield name, functools.partial(sampled, getattr(integrate, name)), (y, x)
    yield "romb", lambda y: integrate.romb(y, 0.1), (y,)
    nodes = 500 if large else 5
    yield "fixed_quad", lambda a: integrate.fixed_quad(curve, 0, 3, (1, a), nodes), (1.3,)
    for method in ("RK23", "RK45", "DOP853"):
        u = np.linspace(0.1, 0.9, 20_000 if large else 3)
        yield f"solve_ivp {method}", functools.partial(path, method), (u, 0.5)
    u = np.linspace(0.1, 0.9, 100 if large else 2)
    for method in ("Radau", "BDF", "LSODA"):
        yield f"solve_ivp {method}*", functools.partial(path, method), (u, 50.0)
    yield "odeint*", lambda u, t: integrate.odeint(decay, u, t, (2.0,)), (u, x[:: count // 8])
    yield "quad*", lambda y: integrate.quad(lambda t: np.exp(-t * y).sum(), 0, 3), (y,)
    yield (
        "quad, weighted*",
        lambda a: integrate.quad(curve, 0, 3, (1, a), weight="cos", wvar=9),
        (1.3,),
    )
    yield "brentq", lambda y: optimize.brentq(lambda t: np.mean(cubes(t, y)), 0, 3), (y,)
    yield "newton", lambda y: optimize.newton(cubes, np.ones(len(y)), args=(y,)), (y,)
    yield "fsolve*", lambda u: optimize.fsolve(cubes, np.ones(len(u)), (u,)), (u,)
    yield "root*", lambda u: optimize.root(cubes, np.ones(len(u)), (u,)), (u,)
    for method in ("BFGS", "L-BFGS-B"):

        def lowest(u, method=method):
            return optimize.minimize(lambda x: np.sum(cubes(x, u) ** 2), u, method=method)

        yield f"minimize {method}*", lowest, (u,)
    yield (
        "least_squares*",
        lambda x, y: optimize.least_squares(lambda p: curve(x, *p) - y, [1, 1]),
        (x, y),
    )
    yield "curve_fit*", lambda x, y: optimize.curve_fit(curve, x, y), (x, y)
