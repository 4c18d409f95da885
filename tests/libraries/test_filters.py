"""The filters of `scipy.ndimage`, and through them every rule of `Correlate`."""

import numpy as np
import pytest
from backends.mesh.kit import SQUARE, TWO, check, kinds, normal
from scipy.ndimage import convolve1d, correlate1d

import numfuse as nf
from numfuse import P

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
X, WEIGHTS = normal(6, 9), normal(5)


def blur(x, weights):
    return np.tanh(convolve1d(correlate1d(x * 2, weights, 0, mode="wrap"), weights, origin=1))


def assert_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 20 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(found, expected, tolerance, tolerance * np.nanmax(abs(expected)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", [correlate1d, convolve1d])
@pytest.mark.parametrize("taps", [1, 2, 5, 8])
def test_every_mode_and_origin(function, mode, taps):
    def filtered(x, weights):
        origins = {-(taps // 2), 0, (taps - 1) // 2}
        return [function(x, weights, at, None, mode, 0.3, o) for at in (0, 1, -1) for o in origins]

    args = normal(1, 3, 9), normal(taps)  # The weights may be longer than the axis.
    found = nf.jit(filtered, strict=True, backend="reference")(*args)
    for pair in zip(found, filtered(*args), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_compiles(backend, dtype):
    def smooth(x, weights):
        return correlate1d(convolve1d(x, [1, 2, 1], 0), weights, mode="constant", cval=0.1)

    x = X.astype(dtype)
    x[2, 3] = np.nan
    assert_close(nf.jit(smooth, strict=True, backend=backend)(x, WEIGHTS), smooth(x, WEIGHTS))


@pytest.mark.parametrize("weights", [[1e-20, 2e-20, 5e-20], [1.0, 2, np.nan], [1e-16, 3, -2e-16]])
def test_nearly_symmetric_weights_are_mirrored_as_in_scipy(weights):
    found = nf.jit(lambda x, w: correlate1d(x, w), strict=True)(X, np.array(weights))
    assert_close(found, correlate1d(X, weights))


@pytest.mark.parametrize(
    "options", [{"origin": 3}, {"axis": 2}, {"mode": "mean"}, {"weights": np.ones(0)}], ids=str
)
@pytest.mark.filterwarnings("ignore")
def test_scipy_raises_its_own_errors(options):
    def filtered(x):
        return correlate1d(x, **{"weights": WEIGHTS} | options)

    with pytest.raises((ValueError, RuntimeError)) as expected:
        filtered(X)
    with pytest.raises(expected.type, match=str(expected.value)[:12]):
        nf.jit(filtered)(X)


def test_a_sum_that_is_rounded_and_then_truncated_is_a_host_call():
    x = np.arange(9)
    with pytest.warns(Warning, match="correlate1d"):
        found = nf.jit(lambda x: correlate1d(x, WEIGHTS))(x)
    np.testing.assert_array_equal(found, correlate1d(x, WEIGHTS), strict=True)


def test_it_fuses_with_its_reader():
    def energy(x):
        return np.sum(correlate1d(x, [-1.0, 0, 1]) ** 2)

    text = nf.jit(energy, strict=True).lower(normal(1000)).as_text("loops")
    assert text.count("float64[1000]") == 1  # The argument. The filtered signal is never stored.


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("weights", [WEIGHTS / 3, np.array([0.25, 0.5, 0.25])], ids=["any", "even"])
def test_derivatives(backend, weights):
    def loss(x, weights):
        return np.sum(blur(x, weights) * X[::-1])

    gradients = nf.jit(nf.grad(loss, (0, 1)), strict=True, backend=backend)(X, weights)
    for dx, dw in ((normal(6, 9, seed=1), 0), (0, normal(len(weights), seed=2))):
        ahead, behind = (loss(X + h * dx, weights + h * dw) for h in (1e-6, -1e-6))
        found = np.sum(gradients[0] * dx) + np.sum(gradients[1] * dw)
        assert found == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_batching(axes):
    xs, ws = normal(3, 6, 9), normal(3, 5) / 3
    args = [stack if axis == 0 else stack[0] for stack, axis in zip((xs, ws), axes, strict=True)]
    expected = [blur(xs[at * (axes[0] == 0)], ws[at * (axes[1] == 0)]) for at in range(3)]
    assert_close(nf.jit(nf.vmap(blur, axes), strict=True)(*args), np.array(expected))


def test_sharding():
    fast = check(lambda x: correlate1d(x, WEIGHTS), X, mesh=TWO, in_shardings=P("x"))
    assert not kinds(fast, X)  # Each rank filters its own rows.
    check(blur, X, WEIGHTS / 3, mesh=SQUARE, in_shardings=(P("x", "y"), P()))


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_sizes_that_only_the_run_knows(backend):
    def filtered(x):
        rows = x[x[:, 0] > 0]
        return correlate1d(rows, WEIGHTS), correlate1d(np.append(rows, 1.0), WEIGHTS)

    for pair in zip(nf.jit(filtered, strict=True, backend=backend)(X), filtered(X), strict=True):
        assert_close(*pair)
