"""`vectorize` and `guvectorize` make real ufuncs, which compiled code sees through."""

import math
import pickle

import numpy as np
import pytest
from harness import check

import numfuse as nf

X = np.linspace(-2.0, 3.0, 12).reshape(3, 4)


@nf.vectorize(["int64(int64, int64)", "f8(f8, f8)"], identity=0, nopython=True)
def larger_size(a, b):
    """The larger magnitude."""
    return abs(a) if abs(a) > abs(b) else abs(b)


@nf.vectorize("float64(float64, float64)")
def rooted(a, b):
    return math.sqrt(a) + b


@nf.vectorize
def ramp(x, slope):
    return x * slope if x > 0 else 0


@nf.guvectorize(["void(f8[:], i8, f8[:], f8[:])"], "(n),()->(n),()", target="parallel")
def smooth(x, width, out, last):
    for i in range(len(x)):
        out[i] = x[max(0, i - width + 1) : i + 1].mean()
    last[0] = out[-1]


def test_a_real_ufunc():
    assert type(larger_size) is np.ufunc
    assert (larger_size.types, larger_size.identity) == (["ll->l", "dd->d"], 0)
    assert "larger magnitude" in larger_size.__doc__
    assert np.array_equal(larger_size(X, 1), np.maximum(abs(X), 1))
    with pytest.raises(TypeError):
        larger_size(1j, 1)


@pytest.mark.thorough
def test_methods_and_keywords():
    size, like = abs(X), np.maximum
    for axis in (0, 1, None):
        assert np.array_equal(larger_size.reduce(X, axis), like.reduce(size, axis))
    for axis in (0, 1):
        assert np.array_equal(
            larger_size.accumulate(size[::-1], axis), like.accumulate(size[::-1], axis)
        )
    assert np.array_equal(larger_size.outer(X[0], X[:, 1]), like.outer(size[0], size[:, 1]))
    assert np.array_equal(larger_size.reduceat(size[0], [0, 2]), like.reduceat(size[0], [0, 2]))
    assert larger_size.reduce(np.zeros(0)) == 0
    assert larger_size(np.int8(-3), 2).dtype == np.int64
    out = X.copy()
    assert rooted(out, 1.0, out=out, where=X > 0) is out
    assert np.allclose(out, np.where(X > 0, np.sqrt(size) + 1, X))
    larger_size.at(out, (0, [0, 0]), [7.0, -9.0])
    assert out[0, 0] == 9
    assert pickle.loads(pickle.dumps(larger_size)) is larger_size


@pytest.mark.thorough
@pytest.mark.parametrize("size", [3, 30_000])
def test_exceptions(size):
    values = np.full(size, -1.0)
    for use in (
        lambda: rooted(values, 1),
        lambda: rooted(np.float32(values), 1),
        lambda: rooted(values, 1, where=values < 0, out=None),
        lambda: rooted.reduce(values),
        lambda: rooted.accumulate(values),
        lambda: rooted.reduceat(values, [0]),
        lambda: rooted.at(values.copy(), [0], 1),
    ):
        with pytest.raises(ValueError, match=r"domain|nonnegative"):
            use()


@pytest.mark.thorough
def test_without_signatures():
    assert np.array_equal(ramp(X, 2), np.maximum(X, 0) * 2)
    assert ramp(np.float32(X), np.float32(2)).dtype == np.float32
    assert ramp.reduce(np.array([2, 3, 4])) == 24

    @nf.guvectorize("(m,n),(n)->(m)")
    def apply(matrix, vector, out):
        out[:] = matrix @ vector

    assert np.allclose(apply(X, X, np.empty((3, 3))), X @ X.T)


@pytest.mark.thorough
def test_generalised():
    assert type(smooth) is np.ufunc
    out, last = smooth(X.T, 2, axes=[0, (), 0, ()])
    assert np.allclose(out.T[:, 1:], (X[:, 1:] + X[:, :-1]) / 2)
    assert np.array_equal(last, out[-1])
    assert smooth(np.zeros((0, 3)), 1)[0].shape == (0, 3)


@pytest.mark.thorough
def test_in_compiled_code():
    def uses(x):
        y = larger_size(x[:, None], x)
        rooted(y, 1, out=y)
        folds = larger_size.reduce(x), rooted.reduce(y[0, 0]), larger_size.accumulate(x, axis=1)
        return y, folds, larger_size.outer(x[0], x[1]), ramp(x, 2), ramp(x[2, 0], 2), smooth(x, 2)

    check(uses, X)


def test_gradients():
    def loss(x):
        return ramp(x, 3.0).sum() + larger_size.reduce(x[0]) + smooth(x, 2)[1].sum()

    expected = 3.0 * (X > 0) + np.array([0, 0, 0.5, 0.5])
    expected[0, 0] -= 1
    assert np.allclose(nf.jit(nf.grad(loss), backend="reference")(X), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nf.vectorize(["float64(float64"])(abs),
        lambda: nf.vectorize(["f8(f8[:])"])(lambda x: x),
        lambda: nf.vectorize(["f8(f8, f8)"])(lambda x: x),
        lambda: nf.vectorize(["f8(f8)"], fast=True),
        lambda: nf.guvectorize(["void(f8[:], f8)"], "(n)->()")(lambda x, out: None),
        lambda: nf.guvectorize(["void(f8[:], f8[:])"]),
        lambda: nf.jit(paralel=True),
    ],
)
def test_bad_declarations(make):
    with pytest.raises(TypeError):
        make()


def test_jit_takes_the_options_of_njit():
    decorate = nf.jit("f8[:, ::1](f8[:, ::1])", parallel=True, cache=True, backend="reference")
    assert np.array_equal(decorate(lambda x: x + 1)(X), X + 1)
