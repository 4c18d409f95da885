"""Convolution and pooling against loops over their definitions, and their derivatives."""

import numpy as np
import pytest
from harness import check

import numfuse as nf
from numfuse import nn


def sample(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def windows_by_loops(x, window, stride, margins, dilation):
    """For each position of the result, the offsets in its window that lie in `x`, and where."""
    lengths = np.array(x.shape[-len(window) - 1 : -1])
    before, after = np.array(margins).T
    counts = (lengths + before + after - (np.array(window) - 1) * dilation - 1) // stride + 1
    found = np.empty(counts, object)
    for position in np.ndindex(*counts):
        places = {
            offset: np.multiply(position, stride) + np.multiply(offset, dilation) - before
            for offset in np.ndindex(*window)
        }
        found[position] = {
            offset: x[..., *place, :]
            for offset, place in places.items()
            if ((place >= 0) & (place < lengths)).all()
        }
    return found


def conv_by_loops(x, weight, margins, stride=1, dilation=1, groups=1, padding=None):
    windows = windows_by_loops(x, weight.shape[:-2], stride, margins, dilation)
    depth, outputs = weight.shape[-2:]
    result = np.zeros((*x.shape[: -windows.ndim - 1], *windows.shape, outputs))
    for position, pixels in np.ndenumerate(windows):
        for offset, pixel in pixels.items():
            for output in range(outputs):
                first = output // (outputs // groups) * depth
                filter = weight[offset][:, output]
                result[..., *position, output] += pixel[..., first : first + depth] @ filter
    return result


CONVOLUTIONS = [
    ((2, 9, 3), (3, 3, 4), [(0, 0)], {}),
    ((11, 2), (4, 2, 3), [(1, 2)], {"padding": "same"}),
    ((2, 1, 12, 4), (3, 2, 6), [(2, 2)], {"stride": 3, "dilation": 2, "padding": 2, "groups": 2}),
    ((2, 6, 7, 3), (3, 3, 3, 5), [(1, 1), (1, 1)], {"padding": "same"}),
    ((6, 7, 2), (3, 3, 2, 2), [(0, 1), (1, 1)], {"padding": "SAME", "stride": 2}),
    ((2, 5, 6, 4), (1, 1, 4, 3), [(0, 0), (0, 0)], {"padding": "same", "stride": 2}),
    ((2, 7, 8, 4), (2, 3, 2, 6), [(2, 0), (1, 1)], {"padding": [(2, 0), 1], "groups": 2}),
    ((2, 7, 8, 3), (3, 2, 1, 6), [(0, 0)] * 2, {"stride": (2, 1), "dilation": (1, 3), "groups": 3}),
    ((3, 4, 5, 2), (2, 2, 2, 2, 3), [(0, 0)] * 3, {}),
    ((0, 4, 4, 2), (3, 3, 2, 3), [(0, 0)] * 2, {}),
]


@pytest.mark.parametrize(("shape", "filters", "margins", "options"), CONVOLUTIONS)
def test_conv(shape, filters, margins, options):
    def convolve(x, weight, bias, options):
        return nn.conv(x, weight, bias, **options)

    x, weight, bias = sample(*shape), sample(*filters), sample(filters[-1])
    want = conv_by_loops(x, weight, margins, **options) + bias
    np.testing.assert_allclose(convolve(x, weight, bias, options), want, atol=1e-12, strict=True)
    check(convolve, x, weight, bias, options, backends=["reference"])


@pytest.mark.parametrize(
    ("shape", "window", "margins", "options"),
    [
        ((2, 6, 7, 3), (2, 2), [(0, 0)] * 2, {}),
        ((7, 8, 2), (3, 3), [(1, 1)] * 2, {"stride": 2, "padding": 1}),
        ((2, 8, 3), (3,), [(0, 1)], {"padding": "same"}),
    ],
)
def test_pooling(shape, window, margins, options):
    def pools(x):
        return (
            nn.max_pool(x, window, **options),
            nn.avg_pool(x, window, **options),
            nn.avg_pool(x, window, count_include_pad=False, **options),
        )

    x = sample(*shape) - 5  # Padding with zeros would win.
    largest, mean, inner_mean = pools(x)
    windows = windows_by_loops(x, window, options.get("stride", window), margins, 1)
    assert largest.shape == (*shape[: -len(window) - 1], *windows.shape, shape[-1])
    for position, pixels in np.ndenumerate(windows):
        at, values = (..., *position, slice(None)), np.array([*pixels.values()])
        np.testing.assert_array_equal(largest[at], values.max(0))
        np.testing.assert_allclose(mean[at], values.sum(0) / np.prod(window))
        np.testing.assert_allclose(inner_mean[at], values.mean(0))
    check(pools, x, backends=["reference"])


def test_max_pool_takes_integers_bools_and_a_dilation():
    column = np.int8([[-3], [-9], [-1], [-7]])
    got = nn.max_pool(column, (2,), stride=1, dilation=2, padding=1)
    np.testing.assert_array_equal(got, np.int8([[-9], [-1], [-7], [-1]]), strict=True)
    assert nn.max_pool(column > -2, (2,), padding=1).ravel().tolist() == [False, True, False]


def tower(parameters):
    x, dense, grouped, depthwise = parameters
    x = nn.max_pool(nn.relu(nn.conv(x, dense, padding="same")), (2, 2))
    x = np.tanh(nn.conv(x, grouped, stride=(2, 1), dilation=(1, 2), padding=2, groups=2))
    x = nn.max_pool(nn.conv(x, depthwise, padding=1, groups=6), (3, 3), stride=2, padding=1)
    return np.sum(np.sin(nn.avg_pool(x, (2, 2), stride=1)))


def test_derivatives_to_second_order_match_finite_differences():
    shapes = [(2, 9, 10, 3), (3, 3, 3, 4), (2, 3, 2, 6), (2, 2, 1, 6)]
    point = [0.3 * sample(*shape) for shape in shapes]
    direction = [sample(1, *shape)[0] for shape in shapes]
    ahead, behind = (
        [a + h * b for a, b in zip(point, direction, strict=True)] for h in (1e-6, -1e-6)
    )
    gradient = nf.jit(nf.grad(tower), strict=True)
    slope = sum(map(np.vdot, gradient(point), direction))
    np.testing.assert_allclose(slope, (tower(ahead) - tower(behind)) / 2e-6, 1e-6)

    def forward(point, direction):
        return nf.jvp(nf.value_and_grad(tower), (point,), (direction,))[1]

    forward_slope, curvature = nf.jit(forward, backend="reference")(point, direction)
    np.testing.assert_allclose(forward_slope, slope, 1e-11)
    for got, more, less in zip(curvature, gradient(ahead), gradient(behind), strict=True):
        np.testing.assert_allclose(got, (more - less) / 2e-6, 1e-5, 1e-6)


def test_one_compile_serves_every_batch_size_and_vmap_agrees():
    def features(x, weight):
        return nn.max_pool(nn.conv(x, weight, padding=1), (2, 2))

    weight = sample(3, 3, 2, 4)
    fast = nf.jit(features, strict=True, dynamic_axes={"x": {0: "batch"}})
    for x in (sample(1, 6, 6, 2), sample(5, 6, 6, 2)):
        np.testing.assert_allclose(fast(x, weight), features(x, weight), atol=1e-12)
    assert fast.cache_info().compiles == 1
    mapped = nf.jit(nf.vmap(features, in_axes=(0, None)), backend="reference")
    np.testing.assert_allclose(mapped(x, weight), features(x, weight), atol=1e-12)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x, w: nn.conv(x.T, w), ValueError, "then 4 channels"),
        (lambda x, w: nn.conv(x, w[0, 0]), ValueError, "`weight` must have shape"),
        (lambda x, w: nn.conv(x, w, np.ones(1)), ValueError, r"`bias` must have shape \(6,\)"),
        (lambda x, w: nn.conv(x, w, groups=4), ValueError, "into 4 groups"),
        (lambda x, w: nn.conv(x, w, stride=0), ValueError, "`stride` must be at least 1"),
        (lambda x, w: nn.conv(x, w, stride=1.5), TypeError, "`stride` must hold integers"),
        (lambda x, w: nn.conv(x, w, dilation=(1, 1, 1)), ValueError, "or 2 of them"),
        (lambda x, w: nn.conv(x, w, dilation=3), ValueError, "does not fit"),
        (lambda x, w: nn.conv(x, w, padding="full"), ValueError, '"same", "valid"'),
        (lambda x, w: nn.conv(x, w, padding=-1), ValueError, "at least 0"),
        (lambda x, w: nn.max_pool(x, 2), TypeError, r"like \(2, 2\)"),
        (lambda x, w: nn.avg_pool(x[0, 0], (2, 2)), ValueError, "2 spatial axes"),
    ],
)
def test_wrong_arguments_are_explained_with_or_without_jit(call, kind, message):
    for function in (call, nf.jit(call, backend="reference")):
        with pytest.raises(kind, match=message):
            function(sample(2, 5, 5, 4), sample(3, 3, 4, 6))
