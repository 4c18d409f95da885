"""The transforms and their compositions on NumPy programs, against finite differences."""

import functools

import numpy as np
import pytest
from transforms.programs import POINT, PROGRAMS

import numfuse as nf

POINTS = np.stack([POINT, 0.83 * POINT + 0.05, 1.13 * POINT[::-1]])
assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)


def compiled(function, backend="reference", **options):
    fast = nf.jit(function, backend=backend, strict=True, **options)
    return lambda x: fast(x.copy())


def slopes(function, x):
    with np.errstate(all="ignore"):
        steps = [function(x + step) - function(x - step) for step in 1e-6 * np.eye(len(x))]
    return np.stack(steps, -1) / 2e-6


@pytest.mark.parametrize("name", PROGRAMS)
def test_compositions(name):
    function = PROGRAMS[name]
    expected = [slopes(function, x) for x in POINTS]
    gradient = compiled(nf.grad(function))
    assert_close(list(map(gradient, POINTS)), expected)
    assert_close(compiled(nf.hessian(function))(POINT), slopes(gradient, POINT))
    assert_close(compiled(nf.vmap(nf.grad(function)))(POINTS), expected)
    assert_close(compiled(nf.grad(lambda rows: nf.vmap(function)(rows).sum()))(POINTS), expected)


@pytest.mark.parametrize("name", ["masks", "growing_slices", "converges", "returns_early"])
def test_native_code(name):
    function = PROGRAMS[name]
    assert_close(compiled(nf.grad(function), "cpu")(POINT), slopes(function, POINT))


@pytest.mark.parametrize("name", ["writes_its_argument", "masks", "branches", "returns_early"])
def test_one_compile_for_every_size(name):
    function = PROGRAMS[name]
    fast = nf.jit(
        nf.vmap(nf.grad(function)),
        backend="reference",
        dynamic_axes={"x": {0: "rows", 1: "columns"}},
    )
    for rows in (POINTS, POINTS[:2, :4].copy()):
        assert_close(fast(rows.copy()), [slopes(function, x) for x in rows])
    assert fast.cache_info().compiles == 1


def test_third_derivatives_in_every_order():
    def power(x):
        result = 1.0
        while result < 20:
            result *= x
        return result

    def forward(function):
        return lambda x: nf.jvp(function, (x,), (1.0,))[1]

    for outer in (nf.grad, forward):
        for middle in (nf.grad, forward):
            third = outer(nf.jit(middle(nf.grad(power))))
            assert nf.jit(third, backend="reference")(2.0) == 5 * 4 * 3 * 2.0**2


def test_nested_derivatives_are_not_confused():
    def function(x):
        return x * nf.grad(lambda y: x * y + y * y)(x)

    assert nf.jit(nf.grad(function), backend="reference")(2.0) == 12.0


def test_finite_gradients_at_singular_points():
    def gradients(x):
        return [
            nf.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())(x),
            nf.grad(lambda x: (x**0).sum())(x),
            nf.grad(lambda x: np.linalg.norm(x) ** 2)(x),
            nf.grad(lambda x: np.abs(x).sum())(x),
            nf.grad(lambda x: (np.sqrt(x) ** 2).sum())(x) - 1,
            nf.grad(np.prod)(x + np.arange(3)) - [2, 0, 0],
        ]

    np.testing.assert_array_equal(nf.jit(gradients)(np.zeros(3)), np.zeros((6, 3)))


def test_a_constant_gradient_folds_away():
    fast = nf.jit(nf.grad(lambda x: np.sum(3 * x + 1) + np.mean(x - 2)))
    text = fast.lower(np.ones(4)).as_text("optimized")
    assert "3.25" in text
    assert not any(word in text.lower() for word in ("multiply", "add", "reduce", "select"))


def exponentials(x, axis=1):
    return np.exp(x - x.max(axis, keepdims=True))


@pytest.mark.parametrize(
    ("function", "cancels"),
    [
        (lambda x: (e := exponentials(x)) / e.sum(1, keepdims=True), True),
        (lambda x: x.max() + np.log(np.exp(x - x.max()).sum()), True),
        (lambda x: (y := x - x.max(0)) - np.log(np.exp(y).sum(0)), True),
        (lambda x: (e := exponentials(x)) / e.sum(0, keepdims=True), False),
        (lambda x: (e := exponentials(x)) / e.sum(1), False),
        (lambda x: (e := exponentials(x)) / (1 + e.sum(1, keepdims=True)), False),
        (lambda x: np.log(exponentials(x).sum(1)), False),
    ],
)
def test_a_maximum_that_cancels_is_not_differentiated(function, cancels):
    def score(x):
        return np.sin(3 * function(x.reshape(2, 2))).sum()

    fast = nf.jit(nf.grad(score), backend="reference")
    assert_close(fast(POINT[:4]), slopes(score, POINT[:4]))
    assert_close(compiled(nf.hessian(score))(POINT[:4]), slopes(fast, POINT[:4]))
    assert ("equal" not in fast.lower(POINT[:4]).as_text("graph")) == cancels


def test_a_product_of_stored_values_is_not_stored():
    def function(x):
        for i in range(1, len(x)):
            x[i] = np.sin(2 * x[i] * x[i - 1] + 1)
        return x.sum()

    assert nf.jit(nf.grad(function)).lower(np.ones(9)).as_text("graph").count("undefined") == 2


def test_the_loops_of_a_gradient_touch_no_whole_array():
    def function(x):
        y, i = x.copy(), 1
        while i < len(y) and y[i - 1] < 2:
            if y[i - 1] > 0:
                y[i] *= np.sin(y[i - 1])
            i += 1
        return y @ y

    lines = nf.jit(nf.grad(function)).lower(np.ones(7700)).as_text("loops").splitlines()
    assert sum("repeat" in line for line in lines) == 2
    assert not any(line.startswith("    ") and "kernel" in line for line in lines)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.linalg.norm(x) ** 2,
        lambda x: np.sum(np.abs(x) ** 2),
        lambda x: np.square(np.abs(x[0] + 1j * x[1])),
        lambda x: abs(float(x[0])) ** 2 + np.linalg.norm(x[1:]) ** 2.0,
    ],
)
def test_a_squared_norm_keeps_its_curvature_at_the_origin(function):
    for point in (np.zeros(2), POINT[:2]):
        assert_close(compiled(nf.hessian(function))(point), 2 * np.eye(2))
        assert_close(compiled(nf.grad(function))(point), 2 * point)


def test_the_gradient_of_swaps_copies_no_whole_array():
    def insertion_sort(x):
        y = x.copy()
        for i in range(1, len(y)):
            while i > 0 and y[i - 1] > y[i]:
                y[i], y[i - 1] = y[i - 1], y[i]
                i -= 1
        return np.sin(y) @ x

    lines = nf.jit(nf.grad(insertion_sort)).lower(np.ones(7700)).as_text("loops").splitlines()
    assert not any(line.startswith("      ") and "< 7700:" in line for line in lines)
    assert_close(compiled(nf.grad(insertion_sort))(POINT), slopes(insertion_sort, POINT))
