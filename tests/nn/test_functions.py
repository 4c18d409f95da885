"""Activations, normalisation, attention and losses, against their definitions."""

import numpy as np
import pytest
from harness import check
from scipy import special, stats

import numfuse as nf
from numfuse import nn

pytestmark = pytest.mark.filterwarnings("error")
X, Y = np.random.default_rng(0).standard_normal((2, 3, 4, 5)) * 3
SCALE, SHIFT = np.linspace(1, 2, 5), np.linspace(-1, 1, 5)
LABELS = np.arange(12).reshape(3, 4) % 5
KEY = nf.random.key(0)
MASK = np.tri(4, k=1, dtype=bool)


def like(array, x):
    return array.astype(x.dtype)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def attended(x, offsets):
    return special.softmax(x @ Y.mT / np.sqrt(5) + offsets, -1) @ x


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def surprise(x, weights):
    return -(special.log_softmax(x, -1) * weights).sum(-1)


CASES = {
    "relu": (nn.relu, lambda x: np.maximum(x, 0)),
    "relu6": (nn.relu6, lambda x: x.clip(0, 6)),
    "leaky_relu": (nn.leaky_relu, lambda x: np.maximum(x, x / 100)),
    "elu": (lambda x: nn.elu(x, np.float64(2)), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    "tanh": (nn.tanh, np.tanh),
    "sigmoid": (nn.sigmoid, special.expit),
    "log_sigmoid": (nn.log_sigmoid, special.log_expit),
    "softplus": (nn.softplus, lambda x: np.logaddexp(x, 0)),
    "silu": (nn.silu, lambda x: x * special.expit(x)),
    "gelu": (nn.gelu, tanh_gelu),
    "exact gelu": (lambda x: nn.gelu(x, approximate=False), lambda x: x * stats.norm.cdf(x)),
    "softmax": (lambda x: nn.softmax(x, 1), lambda x: special.softmax(x, 1)),
    "log_softmax": (nn.log_softmax, lambda x: special.log_softmax(x, -1)),
    "logsumexp": (nn.logsumexp, special.logsumexp),
    "logsumexp of axes": (
        lambda x: nn.logsumexp(x, (0, 2)),
        lambda x: special.logsumexp(x, (0, 2)),
    ),
    "layer_norm": (
        lambda x: nn.layer_norm(x, like(SCALE, x), like(SHIFT, x)),
        lambda x: standardised(x, -1) * SCALE + SHIFT,
    ),
    "rms_norm": (nn.rms_norm, lambda x: x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)),
    "batch_norm": (
        lambda x: nn.batch_norm(x, like(SCALE, x), like(SHIFT, x)),
        lambda x: standardised(x, (0, 1)) * SCALE + SHIFT,
    ),
    "batch_norm, given statistics": (
        lambda x: nn.batch_norm(x, mean=like(SHIFT, x), variance=like(SCALE, x), eps=0),
        lambda x: (x - SHIFT) / np.sqrt(SCALE),
    ),
    "attention": (
        lambda x: nn.attention(x, like(Y, x), x, mask=MASK, bias=like(SHIFT[:4], x)),
        lambda x: attended(x, np.where(MASK, SHIFT[:4], -np.inf)),
    ),
    "causal attention": (
        lambda x: nn.attention(x, like(Y, x), x, causal=True),
        lambda x: attended(x, np.where(np.tri(4), 0, -np.inf)),
    ),
    "dropout": (
        lambda x: nn.dropout(KEY, x, 0.2),
        lambda x: x / 0.8 * nf.random.bernoulli(KEY, 0.8, x.shape),
    ),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, LABELS),
        lambda x: surprise(x, np.eye(5)[LABELS]),
    ),
    "smoothed cross_entropy": (
        lambda x: nn.cross_entropy(x, nn.one_hot(LABELS, 5), label_smoothing=0.1),
        lambda x: surprise(x, 0.9 * np.eye(5)[LABELS] + 0.02),
    ),
    "binary_cross_entropy": (
        lambda x: nn.binary_cross_entropy(x, Y > 0),
        lambda x: -special.log_expit(np.where(Y > 0, x, -x)),
    ),
    "squared_error": (lambda x: nn.squared_error(x, like(Y, x)), lambda x: (x - Y) ** 2),
    "absolute_error": (lambda x: nn.absolute_error(x, like(Y, x)), lambda x: abs(x - Y)),
    "huber_loss": (
        lambda x: nn.huber_loss(x, like(Y, x), np.float64(2)),
        lambda x: special.huber(2, x - Y),
    ),
}


@pytest.mark.parametrize(("function", "definition"), CASES.values(), ids=CASES)
def test_values_dtypes_and_gradients(function, definition):
    np.testing.assert_allclose(function(X), definition(X), 1e-12, 1e-13, strict=True)
    assert function(X.astype(np.float32)).dtype == np.float32
    check(function, X.astype(np.float32), backends=["reference"])

    def total(x):
        return np.sum(np.sin(function(x)))

    gradient = nf.jit(nf.grad(total), backend="reference", strict=True)(X)
    slope = (total(X + 1e-6 * Y) - total(X - 1e-6 * Y)) / 2e-6
    np.testing.assert_allclose(np.vdot(gradient, Y), slope, 1e-6)


def test_huge_inputs_overflow_nothing_and_slopes_at_zero_are_the_usual_ones():
    at_zero = {nn.relu: 0, nn.relu6: 0, nn.elu: 1, nn.sigmoid: 0.25, nn.softplus: 0.5}
    at_zero |= {nn.log_sigmoid: 0.5, nn.silu: 0.5, nn.gelu: 0.5, nn.logsumexp: 0}
    functions, x = list(at_zero), np.float32([0, -1e4, 1e4])

    def slopes(x):
        return [nf.grad(lambda x, f=f: np.sum(f(x)))(x) for f in functions]

    found = np.array(nf.jit(slopes, strict=True)(x))
    assert found[:, 0].tolist() == list(at_zero.values())
    assert np.isfinite(found).all()
    assert all(np.isfinite(function(x)).all() for function in functions)
    assert np.isnan(nn.relu(np.nan))


def test_excluded_alternatives_leave_no_nan():
    assert nn.logsumexp([-np.inf, -np.inf]) == nn.logsumexp(np.zeros(0)) == -np.inf
    assert nn.softmax(np.uint8([0, 255]))[1] == 1

    def total(x):
        logits = np.where(np.arange(5) == 1, -np.inf, x[0, 0])
        blind = nn.attention(x, x, x, mask=np.zeros((4, 4), bool))
        return nn.cross_entropy(logits, 0) + blind.sum()

    value, gradient = nf.jit(nf.value_and_grad(total), backend="reference")(X)
    assert value == pytest.approx(total(X)) == -special.log_softmax(np.delete(X[0, 0], 1))[0]
    assert np.isfinite(gradient).all()


def test_float16_is_normalised_without_overflow():
    got = nn.layer_norm(np.float16([-1000, 1000]))
    np.testing.assert_array_equal(got, np.float16([-1, 1]), strict=True)


def test_dropout_takes_any_rate_with_one_compile():
    fast, ones = nf.jit(nn.dropout, strict=True), np.ones(20_000, np.float32)
    for rate in (0.0, 0.3, 1.0):
        got = fast(KEY, ones, rate)
        np.testing.assert_array_equal(got, nn.dropout(KEY, ones, rate), strict=True)
        assert np.mean(got == 0) == pytest.approx(rate, abs=0.01)
    assert fast.cache_info().compiles == 1


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: nn.cross_entropy(x, LABELS + 1), IndexError, "from 0 to 4"),
        (lambda x: nn.cross_entropy(x, LABELS - 1), IndexError, "from 0 to 4"),
        (lambda x: nn.cross_entropy(x, LABELS * 1.0), TypeError, "must be integers"),
        (lambda x: nn.cross_entropy(x, LABELS[..., None]), ValueError, r"not \(3, 4, 1\)"),
        (lambda x: nn.squared_error(x[0, :, :1], x[0, :, 0]), ValueError, "targets of that shape"),
        (lambda x: nn.one_hot(x, 3), TypeError, "must be integers"),
        (lambda x: nn.dropout(KEY, x, 1.5), ValueError, "from 0 to 1"),
        (lambda x: nn.layer_norm(x, SCALE[:4]), ValueError, r"`weight` must have shape \(5,\)"),
        (lambda x: nn.batch_norm(x, mean=SHIFT), ValueError, "both"),
        (lambda x: nn.batch_norm(x[0, 0]), ValueError, "needs a batch axis"),
        (lambda x: nn.attention(x, x[..., :2], x), ValueError, "must have shapes"),
        (lambda x: nn.attention(x, x, x, mask=np.eye(4)), TypeError, "`bias`"),
    ],
)
def test_wrong_arguments_are_explained_with_or_without_jit(call, kind, message):
    for function in (call, nf.jit(call, backend="reference")):
        with pytest.raises(kind, match=message):
            function(X)
