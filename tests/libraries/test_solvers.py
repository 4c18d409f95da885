"""SciPy's integrators, root finders and optimisers: their results, errors and derivatives."""

import math
import re
import warnings

import numpy as np
import pytest
from harness import assert_same, check, whole_graph
from scipy import integrate, optimize

import numfuse as nf
from numfuse.libraries.scipy.solving import calls, initial_values, integrals, zeros
from numfuse.libraries.scipy.solving.polyfills import quadrature
from numfuse.libraries.scipy.solving.polyfills import zeros as iterations

thorough = pytest.mark.thorough
P, TIMES = np.array([2.0, 1.3]), np.linspace(0, 2, 4)
TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def interpreted(function, strict=False):
    return nf.jit(function, backend="reference", strict=strict)


def assert_close(got, want, tolerance=1e-7):
    """The size of an adaptive step comes from a small difference, which magnifies rounding."""
    if isinstance(want, integrate.OdeSolution):
        assert type(got) is type(want)
        got, want = [got.ts, got(TIMES)], [want.ts, want(TIMES)]
    if isinstance(want, dict):
        assert (type(got), list(got)) == (type(want), list(want))
        got, want = list(got.values()), list(want.values())
    if isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(want, np.ndarray | float):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
    else:
        assert_same(got, want)


def assert_derivative(f, exact, p=P, transforms=(nf.jacrev,), tolerance=1e-6):
    """`exact` is the same function in closed form."""
    for transform in transforms:
        assert_close(nf.jit(transform(f))(p), interpreted(transform(exact))(p), tolerance)


def predators(t, y, a, b):
    return [a * y[0] - y[0] * y[1], y[0] * y[1] - b * y[1]]


def throw(p, method, **options):
    def ground(t, y):
        return y[0]

    ground.terminal, ground.direction = True, -1
    events = [ground, lambda t, y: y[1], lambda t, y: t + 1]
    fall = lambda t, y: [y[1], -p[1]]  # noqa: E731
    return integrate.solve_ivp(fall, (0, 20), [0, p[0]], method, events=events, **options)


def test_the_polyfills_take_the_installed_release_s_steps():
    for comparison in (zeros._compare_brentq, zeros._compare_newton, integrals._compare):
        calls.agrees(comparison)
    for method in ("RK23", "RK45", "DOP853"):
        calls.agrees(initial_values._compare, method)


def test_a_release_that_takes_other_steps_is_left_to_python(monkeypatch):
    def f(p):
        return integrate.solve_ivp(predators, (0, 1), [1, 2], args=p).y[0, -1]

    monkeypatch.setattr(integrate.RK45, "_estimate_error_norm", lambda *_: 0.1)
    monkeypatch.setattr(calls, "_agrees", calls._agrees.__wrapped__)
    with pytest.warns(nf.HostCallWarning):
        assert nf.jit(f)(P) == f(P)
    with pytest.raises(nf.CaptureError, match="this release of SciPy"):
        nf.grad(f)(P)


@pytest.mark.parametrize("seed", range(3))
def test_brent_s_iterates_are_scipy_s(seed):
    for a, b, level, most in np.random.default_rng(seed).uniform(1, 20, (30, 4)):

        def f(x, level=level):
            return math.atan(x * x * x - level)

        want = optimize.brentq(f, -a, b + 3, maxiter=int(most), full_output=True, disp=False)[1]
        got = iterations.brent(f, -a, b + 3, 2e-12, 4 * 2.0**-52, int(most), False)
        assert got == (want.root, want.iterations, want.function_calls, want.converged)


@pytest.mark.parametrize("tolerance", [1e-4, 1.49e-8, 1e-11])
def test_quadrature_samples_as_often_as_quadpack(tolerance):
    finite = [np.log, lambda x: x**-0.9, lambda x: np.sin(70 * x), lambda x: 1 / x]
    finite += [lambda x: abs(x - 0.3), lambda x: 1.0 * (x > 0.37), lambda x: 1 / (1e-4 + x * x)]
    endless = [lambda x: np.exp(-x) / np.sqrt(x), lambda x: 1 / (1 + x) ** 1.5, np.sinc]
    for f, end in [*((f, 1) for f in finite), *((f, np.inf) for f in endless)]:
        points, ends = [], (1,) * (end > 1)
        rule = integrals._rule(15 if ends else 21)

        def sample(x, f=f, points=points):
            points.extend(x)
            return f(x)

        with np.errstate(all="ignore"):
            area, _, stands = quadrature.integrate(sample, rule, 0, end, ends, *[tolerance] * 2, 50)
        want, _, report, *warning = integrate.quad(f, 0, end, (), True, tolerance, tolerance)
        assert stands == (not warning)
        if stands:
            assert (area, len(points)) == (pytest.approx(want, 1e-12), report["neval"])


def test_roots_of_one_variable():
    def f(p):
        def cubic(x, level):
            return x * x * x + x - level

        derivatives = {"fprime": lambda x, _: 3 * x * x + 1, "fprime2": lambda x, _: 6 * x}
        return (
            optimize.brentq(cubic, 0, p[0], args=p[1], full_output=True),
            optimize.newton(cubic, 1, args=(p[0],), full_output=True),
            optimize.newton(cubic, p[1], args=(p[0],), full_output=True, **derivatives),
            tuple(optimize.newton(cubic, p, args=(p,), full_output=True)),
            optimize.newton(cubic, [1, 2], args=(p,), **derivatives),
        )

    check(f, P, backends=["reference"])


@pytest.mark.parametrize(
    "f",
    [
        lambda p: optimize.brentq(lambda x: x * x + p[0], 0, 1),
        lambda p: optimize.newton(lambda x: x * x + p[0], 0, lambda x: 2 * x),
        lambda p: optimize.newton(lambda x: x * x + p[0], 1.0, maxiter=3),
        pytest.param(lambda p: optimize.brentq(lambda x: np.log(x - p[0]), 0, 5), marks=thorough),
        pytest.param(
            lambda p: integrate.solve_ivp(lambda t, y: -y, (0, p[1]), p, t_eval=TIMES),
            marks=thorough,
        ),
    ],
)
def test_errors_are_scipy_s(f):
    with pytest.raises((ValueError, RuntimeError)) as caught, np.errstate(all="ignore"):
        f(P)
    with pytest.raises(caught.type, match=re.escape(str(caught.value))):
        interpreted(f, strict=True)(P)


def test_a_root_is_differentiated_at_the_root():
    def f(p):
        return optimize.brentq(lambda x: p[1] * x**3 - p[0], 0, 5, xtol=1e-14)

    def exact(p):
        return np.cbrt(p[0] / p[1])

    assert_close(interpreted(nf.hessian(f))(P), interpreted(nf.hessian(exact))(P))
    at_once = interpreted(nf.grad(lambda a: optimize.newton(lambda x: x * x - a, 2.0)))
    assert at_once(4.0) == 0.25


@thorough
def test_roots_in_batches_and_to_third_order():
    def f(a):
        return optimize.brentq(lambda x: x**3 - a, 0, 5, xtol=1e-14)

    assert_close(nf.vmap(nf.grad(f))(P), P ** (-2 / 3) / 3)
    assert_close(nf.grad(nf.grad(nf.grad(f)))(2.0), 10 / 27 * 2 ** (-8 / 3))
    assert_derivative(lambda p: optimize.newton(lambda x: x**3 - p, np.ones(2)), np.cbrt)
    coupled = nf.jacrev(
        lambda p: optimize.newton(lambda x: 9 * x + x.sum() - p, p, lambda x: p * 5)
    )
    with pytest.raises(nf.CaptureError, match="not independent"):
        coupled(P)


def test_solve_ivp_has_scipy_s_result_and_calls():
    def f(p):
        count = 0

        def counted(t, y):
            nonlocal count
            count += 1
            return predators(t, y, *p)

        path = integrate.solve_ivp(counted, (0, 2), [1, 2], dense_output=True)
        if not path.success:
            raise RuntimeError(path.message)
        return path, path.sol(0.5), count

    assert_close(nf.jit(f, strict=True)(P), f(P))


@thorough
@pytest.mark.parametrize(
    "f",
    [
        lambda p: throw(p, "DOP853", dense_output=True),
        lambda p: integrate.solve_ivp(predators, (2, 0), p, "RK23", [2, 1], args=p, max_step=0.1),
        lambda p: integrate.solve_ivp(lambda t, y: y * y, (0, 2), p[1:], t_eval=TIMES).message,
        lambda p: integrate.solve_ivp(lambda t, y: 1j * y, (p[0], 2), p + 0j),
    ],
    ids=["events", "backwards", "failure", "empty span"],
)
def test_solve_ivp_s_options(f):
    assert_close(nf.jit(f, strict=True)(P), f(P))


@thorough
@pytest.mark.parametrize("method", ["RK45", "LSODA"])
def test_derivatives_of_events_and_dense_output(method):
    def f(p):
        path = throw(p, method, dense_output=True, **TIGHT)
        return np.array([path.t[-1], path.y[1, -1], path.y_events[1][0, 0], path.sol(p[1])[1]])

    def exact(p):
        return np.array([2 * p[0] / p[1], -p[0], p[0] ** 2 / p[1] / 2, p[0] - p[1] ** 2])

    assert_derivative(f, exact)


@pytest.mark.parametrize(
    "solve",
    [
        lambda f, y, t: integrate.odeint(f, y, t, tfirst=True, **TIGHT)[:, 0],
        pytest.param(
            lambda f, y, t: integrate.solve_ivp(f, t[[0, -1]], y, t_eval=t, **TIGHT).y[0],
            marks=thorough,
        ),
    ],
    ids=["odeint", "solve_ivp"],
)
def test_derivatives_for_the_start_the_times_and_a_closure(solve):
    def f(p):
        return solve(lambda t, y: -p[0] * t * y, p[1:], p[1] * TIMES + p[0] / 4)[1]

    def exact(p):
        times = p[1] * TIMES + p[0] / 4
        return p[1] * np.exp(-p[0] * (times[1] ** 2 - times[0] ** 2) / 2)

    assert_derivative(f, exact, transforms=[nf.hessian])


def test_quad_and_leibniz_s_rule():
    def f(p):
        return integrate.quad(lambda x: np.exp(-p[0] * x), p[1], np.inf)[0]

    got = interpreted(nf.value_and_grad(f))(P)
    assert_close(got, interpreted(nf.value_and_grad(lambda p: np.exp(-p[0] * p[1]) / p[0]))(P))


@thorough
def test_quad_warns_and_differentiates_a_singular_integrand():
    def f(p):
        return integrate.quad(lambda x: x ** (p[0] - 2.5), 0, p[1])[0]

    assert_close(nf.jit(f)(P), f(P))
    assert_derivative(f, lambda p: p[1] ** (p[0] - 1.5) / (p[0] - 1.5), tolerance=1e-5)
    with pytest.warns(integrate.IntegrationWarning):
        whole_graph(f)(np.array([1.5, 1.0]))


def test_fixed_samples():
    def f(p):
        y = np.exp(p[0] * np.linspace(0, 1, 9))
        area = integrate.fixed_quad(lambda x, a: x**a, 0, p[1], (p[0],), 4)
        return area, integrate.romb(y, p[1]), integrate.cumulative_simpson(y, dx=p[1])

    check(f, P, backends=["reference"])


def cubes(x, p):
    return [p[1] * x[0] ** 3 - p[0], x[1] - x[0] * p[1]]


def root_of_cubes(p):
    return np.cbrt(p[0] / p[1]) * np.array([1, p[1]])


def test_a_solver_in_scipy_gives_its_result_object():
    def f(p):
        return optimize.root(cubes, [1, 1], args=(p,))

    with warnings.catch_warnings(action="error"):
        assert_close(whole_graph(f, backend="reference")(P), f(P))
    with pytest.raises(nf.CaptureError, match="strict"):
        nf.jit(f, strict=True)(P)


def line(x, p):
    return x[0] + x[1] * TIMES - p[0] * TIMES**2 - p[1]


def best_line(p):
    return np.linalg.pinv(np.vander(TIMES, 2, True)) @ (p[0] * TIMES**2 + p[1])


def bowl(x, p):
    return np.sum((x - p) ** 2) + x[0] * x[1]


@pytest.mark.parametrize(
    ("f", "exact"),
    [
        (
            lambda p: (
                optimize.minimize(bowl, [0, 0], (p,), bounds=[(None, p[1] ** 2 / 4), (0, 9)]).x
            ),
            lambda p: np.array([p[1] ** 2 / 4, p[1] - p[1] ** 2 / 8]),
        ),
        pytest.param(
            lambda p: optimize.fsolve(cubes, [1, 1], (p,), xtol=1e-12),
            root_of_cubes,
            marks=thorough,
        ),
        pytest.param(
            lambda p: optimize.least_squares(line, [1, 1], bounds=(-9, 9), args=(p,)).cost,
            lambda p: np.sum(line(best_line(p), p) ** 2) / 2,
            marks=thorough,
        ),
        pytest.param(
            lambda p: optimize.curve_fit(lambda t, a, b: a + b * t, TIMES, -line([0, 0], p))[0],
            best_line,
            marks=thorough,
        ),
    ],
    ids=["active bound", "fsolve", "least_squares", "curve_fit"],
)
def test_second_derivatives_of_solutions(f, exact):
    assert_derivative(f, exact, transforms=[nf.hessian])


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda p: optimize.minimize(bowl, p, (p,), callback=print).fun, "with `callback=`"),
        (lambda p: optimize.minimize(bowl, p, (p,)).hess_inv.sum(), "differentiate `hess_inv`"),
        (lambda p: integrate.solve_ivp(predators, (0, 1), p, args=p, jac=None), "with `jac=`"),
        (lambda p: optimize.fsolve(lambda x: np.subtract(x, p, x), p)[0], "changes its argument"),
    ],
)
def test_what_is_not_covered_is_refused_under_a_transform(f, message):
    with pytest.raises(nf.CaptureError, match=message):
        nf.grad(f)(P)


@thorough
def test_a_minimum_that_was_not_reached_has_no_slope():
    def f(p, steps, is_checked):
        found = optimize.minimize(lambda x: np.cosh(x - p).sum(), -P, options={"maxiter": steps})
        return p.sum() if is_checked and not found.success else found.x.sum()

    slope = nf.jit(nf.grad(f))
    assert np.isnan(slope(P, 1, False)).all()
    assert_close(slope(P, 1, True), np.ones(2))
    assert_close(slope(P, 99, False), np.ones(2))


@thorough
def test_a_field_that_is_an_object_is_not_taken_for_a_constant():
    def f(p, uses_it):
        found = optimize.minimize(lambda x: np.sum(p * (x - p) ** 2), -P, method="L-BFGS-B")
        return found.hess_inv.todense().sum() if uses_it else found.x.sum()

    assert_close(nf.grad(lambda p: f(p, False))(P), np.ones(2), 1e-4)
    with warnings.catch_warnings(action="ignore"), pytest.raises(nf.CaptureError, match="hess_inv"):
        nf.grad(lambda p: f(p, True))(P)


@thorough
def test_the_end_of_a_stiff_dense_output_moves_with_its_event():
    def f(p):
        return throw(p, "Radau", dense_output=True, **TIGHT).sol.t_max

    assert_derivative(f, lambda p: 2 * p[0] / p[1])


@thorough
@pytest.mark.parametrize(("method", "times"), [("RK45", None), ("DOP853", TIMES)])
def test_a_system_at_rest_has_the_slope_of_one_that_moves(method, times):
    def f(p):
        found = integrate.solve_ivp(
            lambda t, y: p[0] - 2 - 5 * y, (0, 2), [p[1] - 1.3], method, times
        )
        return found.y[0, -1], (found.t, found.y, found.nfev)

    (_, fields), slopes = nf.jit(nf.value_and_grad(f, has_aux=True))(P)
    assert_close(fields, f(P)[1])
    assert_close(slopes, np.array([(1 - np.exp(-10)) / 5, np.exp(-10)]))


@thorough
def test_an_integrand_that_jumps_at_a_moving_point():
    def f(p):
        return integrate.quad(lambda x: p[1] * x if x < p[0] else 1.0, 3, 0, points=[p[0], 2.5])[0]

    assert_derivative(
        f, lambda p: p[0] - 3 - p[1] * p[0] ** 2 / 2, transforms=(nf.jacrev, nf.hessian)
    )
