"""`scipy.interpolate` and `np.polynomial`, and through them the objects of covered classes."""

import copy

import numpy as np
import pytest
from harness import agree, assert_same, check
from libraries.expressions import ARGUMENTS, GRID, check_transforms, check_value, lines
from numpy.polynomial import Chebyshev, Polynomial
from scipy import interpolate

import numfuse as nf

X, Y, INSIDE = ARGUMENTS["x"], ARGUMENTS["y"], ARGUMENTS["inside"]
DIFFERENTIABLE = """
cubic(around, 1, False)
spline(around)
table(points)
CubicSpline(x, y)(around)
Chebyshev.fit(x, y, 3).deriv()(inside)
"""
MORE_DIFFERENTIABLE = """
cubic.derivative()(s)
cubic.antiderivative(2)(around)
cubic.integrate(s, -1)
CubicSpline(x, Y.T, axis=1, bc_type=((1, c[:3]), "natural"))(around)
CubicSpline(x, np.append(y[:-1], y[0]), bc_type="periodic").integrate(-s, 11)
PchipInterpolator(x, Y)(around)
Akima1DInterpolator(x, y)(inside)
PPoly(B, x[::-1]).antiderivative()(around)
PPoly(B, x[::-1]).integrate(s, 3.9)
interp1d(x, y)(inside)
interp1d(x, y, "cubic")(inside)
interp1d(x, Y, "quadratic", axis=0, fill_value="extrapolate")(around)
interp1d(x, y, "zero", bounds_error=False, fill_value=(0, s))(around)
make_interp_spline(x, Y, bc_type="natural")(around)
make_interp_spline(x, y + 1j, 5)(around, 2)
BSpline(x, c, 3, "periodic")(around)
spline.derivative()(around)
spline.integrate(0, s)
RegularGridInterpolator((x[:6], -x[:7]), A, bounds_error=False, fill_value=None)(points)
RegularGridInterpolator((x,), Y)(inside)
interpn(grid, A, (points[:, 0], s / 3))
Laguerre(y, [0, s]).convert([1, 3], Legendre, [0, 1]).coef
Polynomial.fit(x, y, 3, w=x).convert()(inside)
HermiteE(c, [0, s]).integ()(inside)
legendre.legval(x, legendre.legder(legendre.legfit(x, Y, [0, 2, 3])))
"""
OTHERS = """
interp1d(x, y)(around)
interp1d(x, y, "previous", bounds_error=False)(around)
CubicSpline(y, x)
CubicSpline(x, c)
table(points + 0.5)
table(np.where(points > 0.8, np.nan, points)[:, 0] * 0 + 0.5 * points[:, 1:].T)
RegularGridInterpolator((x[:6], -x[:7]), (A * 9).astype(int), "nearest", False, None)(points)
RegularGridInterpolator((x[:1], x[:7]), A[:1], bounds_error=False, fill_value=None)(points)
RegularGridInterpolator((y[:6], x[:7]), A)
PPoly(B, np.sort(x.round()))([np.nan, np.inf, -np.inf, 0, 1, 4, 5, s])
BSpline(x.round(), y, 2)([np.nan, 1, 2, 3, 4, 9, s], 1)
Hermite([s, 0, 0]).convert(kind=HermiteE).coef
"""


@pytest.mark.parametrize("line", lines(OTHERS, MORE_DIFFERENTIABLE))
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


def one_by_one(curve, points):
    total = 0.0
    for point in points:
        total += curve(point)
    return total


def test_an_argument_is_read_afresh_at_each_call():
    fast = nf.jit(one_by_one, strict=True)
    curve = interpolate.interp1d(X, Y)
    for _ in range(5):  # The last calls are native.
        curve.y[3] += 1
        assert fast(curve, INSIDE) == pytest.approx(one_by_one(curve, INSIDE))


@pytest.mark.thorough
def test_objects_whose_options_and_sizes_change():
    fast = nf.jit(one_by_one, strict=True, backend="reference")
    for degree in (1, 2, 3, 3):
        agree(fast, one_by_one, interpolate.make_interp_spline(X[degree:], Y[degree:], degree), X)


def test_objects_that_are_returned_are_whole():
    def made(x, y, values):
        table = interpolate.RegularGridInterpolator((GRID[0], -GRID[1]), values)
        return interpolate.PchipInterpolator(x, y), table, Chebyshev(y, x[:2])

    values = ARGUMENTS["A"].copy()
    found, expected = (
        nf.jit(made, strict=True, backend="reference")(X, Y, values),
        made(X, Y, values),
    )
    assert list(map(type, found)) == list(map(type, expected))
    assert_same(found[0].roots(), expected[0].roots(), is_whole_program=True)
    assert found[2] == expected[2]
    values += 1  # Both tables hold a view of it.
    assert_same(found[1]([0.3, -0.4]), expected[1]([0.3, -0.4]))


def test_changes_to_an_object_are_written_back():
    def changed(curve, series, points):
        curve.c[0] *= 2
        curve.extrapolate = False
        series.coef = series.coef * 3
        return curve(points) + series(points)

    objects = interpolate.CubicSpline(X, Y), Polynomial([1.0, 2])
    twins, points = copy.deepcopy(objects), ARGUMENTS["around"]
    found = nf.jit(changed, strict=True, backend="reference")(*objects, points)
    assert_same(found, changed(*twins, points))
    assert_same([each(points) for each in objects], [each(points) for each in twins])


class Doubled(interpolate.PPoly):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_subclass():
    check(lambda c, x: Doubled(c, x)(x), ARGUMENTS["B"], X, backends=["reference"])


def roots(x, y):
    return interpolate.PchipInterpolator(x, y).roots().sum()


def smooth_table(x, y):
    return interpolate.RegularGridInterpolator((x,), y, "cubic")(INSIDE).sum()


@pytest.mark.parametrize(
    "function", [roots, pytest.param(smooth_table, marks=pytest.mark.thorough)]
)
def test_what_is_not_covered_runs_in_python_and_has_no_derivative(function):
    with pytest.warns(nf.HostCallWarning):
        assert nf.jit(function, backend="cpu")(X, Y) == pytest.approx(function(X, Y))
    with pytest.raises(nf.CaptureError, match="interpolate"):
        nf.grad(function, 1)(X, Y)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_poor_fit_warns():
    fast = nf.jit(lambda x, y: Polynomial.fit(x, y, 3).coef)
    fast(X, Y)
    with pytest.warns(np.exceptions.RankWarning):
        fast(np.sign(X - 2), Y)


@pytest.mark.thorough
def test_many_points_whether_or_not_they_ascend():
    knots, points = np.linspace(0, 1, 300), np.linspace(-0.1, 1.1, 20_000)
    curve = interpolate.CubicSpline(knots, np.sin(9 * knots))
    fast = nf.jit(lambda curve, points: curve(points), strict=True)
    for each in (points, points[::-1].copy(), points**40):
        assert_same(fast(curve, each), curve(each), is_whole_program=True)
