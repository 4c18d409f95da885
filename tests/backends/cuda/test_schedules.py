"""Each schedule gives NumPy's answer, at sizes on both sides of its warps, blocks and tiles."""

import re

import ml_dtypes
import numpy as np
import pytest
from harness import agree, assert_same
from scipy.ndimage import correlate1d

import numfuse as nf

RNG = np.random.default_rng(0)
thorough = pytest.mark.thorough


def sample(*shape, dtype=np.float32):
    """Whole numbers make ties, and sums that no order changes."""
    real = RNG.integers(-9, 10, shape)
    kind = np.dtype(dtype).kind
    if kind == "c":
        return (real + 1j * RNG.integers(-2, 3, shape)).astype(dtype)
    return real > 0 if kind == "b" else real.astype(dtype)


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def run(gpu, function, *args, uses=(), exact=True, **options):
    """Compare with NumPy, and see that the schedules under test were chosen."""
    fast = nf.jit(function, backend=gpu, strict=True, **options)
    agree(fast, function, *args, exact=exact)
    if uses:
        assert set(uses.split()) <= set(kernels(fast, *args))
    return fast


def kernels(fast, *args):
    return re.findall(r"define ptx_kernel void @(\w+)_\d+\(", fast.lower(*args).as_text("llvm"))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, gain):
    centred = x - x.mean(axis=-1, keepdims=True)
    return gain * centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.float32, np.int64, np.complex64])
def test_wide_steps_and_their_tails(gpu, dtype):
    def f(x, y):
        return x * y + x, x != y

    x, y = sample(2, 1031, dtype=dtype)
    fast = run(gpu, f, x, y, uses="elementwise", dynamic_axes={"x": {0: "n"}, "y": {0: "n"}})
    for length in (0, 1, 7, 8, 1024):
        agree(fast, f, x[:length].copy(), y[:length].copy(), exact=True)


def test_arithmetic_is_bit_identical(gpu):
    def f(a, b, c):
        return a * b + c, a / b - c, np.sqrt(np.abs(a)), a * a * 1e-38, (a * b).astype(np.float16)

    run(gpu, f, *normal(3, 500))
    run(gpu, f, *normal(3, 500, dtype=np.float64))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=thorough)])
def test_elementary_functions(gpu, dtype):
    def f(x):
        positive = np.abs(x)
        return np.sin(x), np.exp(-positive), np.log(positive), np.tanh(x), positive**0.3, x % 3

    x = np.concatenate([normal(100), [0, 1e-40, 1e6, 1e30, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        for got, want in zip(nf.jit(f, backend=gpu)(x), f(x), strict=True):
            np.testing.assert_array_max_ulp(got[~np.isnan(want)], want[~np.isnan(want)], 5)
            assert_same(np.isnan(got), np.isnan(want))


def test_stencils_and_gathers(gpu):
    def f(u, table, rows):
        u[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] - u[1:-1, :-2]
        return (
            np.roll(u, 1, 0) + np.roll(u, -1, 1),
            table[rows],
            table[rows, rows % 8],
            u[::-2, ::3],
        )

    run(gpu, f, sample(260, 263), sample(50, 24), RNG.integers(-50, 50, 333))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_stores_that_start_between_boundaries(gpu, dtype):
    def f(out, x, flat):
        out[1:-1, 1:-1] = x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] - x[1:-1, :-2]
        flat[3:-2] += np.arange(len(flat) - 5).astype(dtype)
        return x[:, 1:-7] - x[:, :-8]

    run(gpu, f, *sample(2, 5, 264, dtype=dtype), sample(700, dtype=dtype))


def test_a_short_loop_over_shifts_is_one_pass(gpu):
    def f(image, weights):
        out = np.zeros((40, 32), image.dtype)
        for i in range(len(weights)):
            for j in range(len(weights)):
                out += weights[i, j] * image[i : i + 40, j : j + 32]
        return out

    arguments = normal(44, 36), normal(5, 5)
    assert kernels(run(gpu, f, *arguments), *arguments) == ["elementwise"]


@pytest.mark.parametrize("dtype", [np.float32, bool, np.complex128])
def test_transposes_go_through_tiles(gpu, dtype):
    def f(x, y, z):
        return x.T + y, z.transpose(0, 2, 1).copy()

    arrays = (sample(*shape, dtype=dtype) for shape in [(45, 70), (70, 45), (3, 32, 17)])
    run(gpu, f, *arrays, uses="transpose")


@pytest.mark.parametrize(
    ("shape", "uses"),
    [
        ((300, 5), "reduce_rows reduce_columns"),
        ((37, 130), "reduce_rows reduce_columns"),
        ((2, 20_004), "reduce_rows"),
        ((5000, 33), "reduce_columns"),
        pytest.param((9, 1028), "reduce_rows", marks=thorough),
        pytest.param((7, 11, 13), "reduce_rows", marks=thorough),
    ],
)
def test_reductions_along_each_axis(gpu, shape, uses):
    def f(x, y):
        return x.sum(-1), x.argmax(-1), y.sum(0), y.min(0), y.argmin(0)

    run(gpu, f, sample(*shape), sample(*shape), uses=uses)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float64, np.complex64])
def test_whole_reductions_share_blocks(gpu, dtype):
    def f(x):
        return x.sum(), x.max(), x.argmax(), x.any()

    fast = run(gpu, f, sample(40_001, dtype=dtype), dynamic_axes={"x": {0: "n"}})
    for length in (0, 1, 33):
        agree(fast, f, sample(length, dtype=dtype), exact=True)


def test_the_first_nan_wins_a_search(gpu):
    x = sample(30_000)
    x[[29_000, 777, 15_000]] = np.nan
    run(gpu, lambda x, y: (x.argmax(), x.argmin(), x.max(), y.argmax()), x, np.full(9000, -np.inf))


def test_a_long_sum_keeps_its_accuracy(gpu, monkeypatch):
    monkeypatch.setattr("numfuse.backends.cuda.schedules.reductions.ENOUGH_BLOCKS", 0)
    x = np.full(1 << 20, 0.1, np.float32)
    assert abs(nf.jit(lambda x: x.sum(), backend=gpu)(x) / x.sum(dtype=float) - 1) < 2e-6


@pytest.mark.parametrize(
    ("shape", "dtype", "name"),
    [
        ((300, 6), np.float32, "held_rows"),
        ((21, 100), np.float32, "held_rows"),
        ((9, 1000), np.float32, "held_rows"),
        pytest.param((8, 4099), np.float32, "held_rows", marks=thorough),
        ((8, 12_000), np.float64, "rows"),
    ],
)
def test_softmax_and_layer_norm_are_one_kernel_each(gpu, shape, dtype, name):
    x, gain = normal(*shape, dtype=dtype), normal(shape[-1], dtype=dtype)
    assert kernels(run(gpu, softmax, x, exact=False), x) == [name]
    assert kernels(run(gpu, layer_norm, x, gain, exact=False), x, gain) == [name]


@pytest.mark.parametrize("length", [12, 52, 333, pytest.param(2048, marks=thorough)])
def test_held_rows_are_written_in_place_and_give_their_totals(gpu, length):
    def f(x, table, at):
        x += table[at]
        highest = x.max(1, keepdims=True)
        x -= highest
        return highest, x.argmin(1), (x < -3).sum(1), x * x.sum(1, keepdims=True)

    run(gpu, f, sample(19, length), sample(7, length), RNG.integers(0, 7, 19), uses="held_rows")


@pytest.mark.parametrize("length", [16, 600])
def test_all_threads_of_a_row_see_the_same_zero(gpu, length):
    x = np.copysign(np.zeros((9, length), np.float32), normal(9, length))
    signs = nf.jit(lambda x: np.copysign(x + 1, x.max(1, keepdims=True)), backend=gpu)(x)
    assert_same(signs, np.broadcast_to(signs[:, :1], x.shape), exact=True)


def test_rows_of_run_time_length(gpu):
    fast = run(gpu, softmax, normal(5, 300), exact=False, dynamic_axes={"x": {0: "m", 1: "n"}})
    for shape in [(0, 3), (3, 1), (1030, 9)]:
        agree(fast, softmax, normal(*shape))


def test_rows_with_several_results_each(gpu, monkeypatch):
    def f(points, centres):
        distance = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1)
        return distance.min(axis=1), distance.argmin(axis=1)

    run(gpu, f, sample(70, 16), sample(37, 16), uses="rows")
    run(gpu, f, sample(11, 300), sample(5, 300), uses="rows")
    monkeypatch.setattr("numfuse.backends.cuda.schedules.rows.ENOUGH_THREADS", 300)
    arguments = sample(300, 16), sample(37, 16)
    assert "shfl" not in run(gpu, f, *arguments, uses="rows").lower(*arguments).as_text("llvm")


def test_a_grid_may_be_smaller_than_its_work(gpu, monkeypatch):
    monkeypatch.setattr("numfuse.backends.cuda.running.MOST_BLOCKS", 2)

    def f(x):
        return softmax(x), x.T * 2, x.sum(0), np.sort(x), np.cumsum(x, axis=1)

    run(gpu, f, sample(70, 90), exact=False)


@pytest.mark.parametrize("shape", [(19, 33), (2, 1500), (20_000,)])
def test_scans(gpu, shape):
    def f(x, n):
        return (
            np.cumsum(x, -1),
            np.cumsum(x, 0),
            np.maximum.accumulate(x, -1),
            np.cumprod(n | 1, -1),
        )

    x = sample(*shape)
    x.flat[:2], x.flat[-5] = -0.0, np.nan
    fast = run(gpu, f, x, sample(*shape, dtype=int), uses="scan")
    assert np.signbit(fast(x, sample(*shape, dtype=int))[0].flat[:2]).all()


def test_scans_that_round_otherwise_stay_in_order(gpu):
    def f(x):
        return (
            np.cumprod(1 + x / 100, 1),
            np.subtract.accumulate(x, 1),
            np.cumsum(x.astype("f2"), 1),
        )

    x = normal(3, 200)
    assert "scan" not in kernels(run(gpu, f, x), x)


def test_masks(gpu):
    def f(x):
        return x[x > 3], np.packbits(x > 0), np.packbits(x < 0, bitorder="little")

    fast = run(gpu, f, sample(13_001), uses="scan", dynamic_axes={"x": {0: "n"}})
    for length in (0, 5, 1024):
        agree(fast, f, sample(length), exact=True)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((70, 11), np.float32),
        ((2, 1300), np.float64),
        ((3, 513), np.complex64),
        pytest.param((5000,), np.uint8, marks=thorough),
        pytest.param((512,), np.float16, marks=thorough),
        pytest.param((600,), bool, marks=thorough),
    ],
)
def test_sorts_are_stable_with_nan_last(gpu, shape, dtype):
    x = sample(*shape, dtype=dtype)
    if x.dtype.kind in "fc":
        x.real.flat[::7] = np.nan
    if x.dtype.kind == "c":
        x.imag.flat[::5] = np.nan
    run(gpu, lambda x: (np.sort(x), np.argsort(x, stable=True)), x, uses="sort")


def test_the_ends_of_a_sort(gpu):
    def f(x):
        return np.sort(x)[:, :3], np.argsort(x, stable=True)[:, -2:]

    run(gpu, f, sample(3, 700), uses="sort")


def test_sorts_of_run_time_length(gpu):
    def f(x):
        return np.sort(x), np.unique(x)

    fast = run(gpu, f, sample(2100), dynamic_axes={"x": {0: "n"}})
    for length in (0, 1, 512, 1025):
        agree(fast, f, sample(length), exact=True)


def test_repeated_indexes_are_applied_in_numpys_order(gpu):
    def f(a, b, c, at, values):
        a[at] = values
        np.add.at(b, at, values)
        np.subtract.at(c, (at, at % 3), values[:, 0])

    at = RNG.integers(-40, 40, 1100)
    run(gpu, f, *normal(3, 40, 6), at, normal(1100, 6), uses="scatter_in_order")


def test_scatters_along_an_axis(gpu):
    def f(a, at, values):
        np.put_along_axis(a, at, values, 1)
        np.put_along_axis(a, at[:, :9] % 5, values[:, :9], 0)

    run(gpu, f, normal(5, 9), RNG.integers(0, 9, (5, 70)), normal(5, 70), uses="scatter_in_order")


def test_integer_scatters_are_atomic(gpu, make_gpu):
    def f(at, highest, lowest):
        np.maximum.at(highest, at, at * 7 % 11 - 5)
        np.minimum.at(lowest, at, (at * 5 - 20).astype(np.uint32))
        return np.bincount(at, minlength=20)

    at = RNG.integers(0, 20, 900)
    arguments = at, np.full(20, -3), np.full(20, 30, np.uint32)
    assert "sort" not in kernels(run(gpu, f, *arguments, uses="scatter_atomically"), *arguments)
    add = lambda totals, at, values: np.add.at(totals, at, values)  # noqa: E731
    run(make_gpu(fast_math=True), add, sample(20), at, sample(900), uses="scatter_atomically")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_read_operands_through_their_strides(gpu, dtype):
    def f(a, b, c):
        plain = a @ b, b.T @ a.T, a.T @ a, a @ a.T, a[2:, 3:] @ b[3:, :9], np.maximum(a @ b + 1, 0)
        heads = c.transpose(0, 2, 1, 3)
        merged = (heads @ heads.swapaxes(2, 3) @ heads).transpose(0, 2, 1, 3).reshape(2, 20, -1)
        return *plain, a[::-1, ::2] @ b[::2], c @ b[:16], a[:, :20] @ heads[::-1], merged

    run(gpu, f, *(sample(*shape, dtype=dtype) for shape in [(20, 30), (30, 17), (2, 20, 3, 16)]))


def test_products_of_run_time_size(gpu):
    def f(a, b):
        return a @ b, b.T @ a.T, a @ b[:, 0]

    sizes = {"a": {0: "m", 1: "k"}, "b": {0: "k", 1: "n"}}
    fast = run(gpu, f, sample(9, 20), sample(20, 7), dynamic_axes=sizes)
    for m, k, n in [(1, 5, 1), (4, 1, 3), (0, 3, 2), (3, 0, 2)]:
        agree(fast, f, sample(m, k), sample(k, n), exact=True)


def test_bfloat16(gpu):
    def f(x):
        return x * x + x, x.max(0), np.sort(x)

    x = sample(40, 24).astype(ml_dtypes.bfloat16)
    for got, want in zip(nf.jit(f, backend=gpu)(x), f(x), strict=True):
        assert_same(got.astype(np.float32), want.astype(np.float32), exact=True)


def test_a_scalar_loop_is_one_kernel(gpu):
    def f(x, n):
        steps, state = 0, x[:3].copy()
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            x[steps % len(x)] += n
            state = state[::-1] * 0.5 + x[0]
            steps += 1
        return steps, state

    x = sample(50)
    assert kernels(run(gpu, f, x, 27), x, 27).count("scalars") == 1


def test_irregular_iterations_get_a_thread_each(gpu):
    def f(starts, columns, values, x):
        y = np.zeros(len(starts) - 1)
        for row in range(len(y)):
            for at in range(starts[row], starts[row + 1]):
                y[row] += values[at] * x[columns[at]]
        return y

    starts = np.concatenate([[0], np.cumsum(RNG.integers(0, 6, 300))])
    columns, values = RNG.integers(0, 40, starts[-1]), normal(starts[-1], dtype=float)
    fast = run(gpu, f, starts, columns, values, normal(40, dtype=float), uses="iterations")
    columns[[100, 500]] = 40
    agree(fast, f, starts, columns, values, normal(40, dtype=float))


@pytest.mark.parametrize("width", [0, 21])
def test_nested_irregular_iterations_get_a_thread_each(gpu, width):
    def mandelbrot(real, imaginary):
        counts = np.zeros((len(imaginary), len(real)), np.int32)
        for row in range(len(imaginary)):
            height = imaginary[row]
            for column in range(len(real)):
                z, steps = 0j, 0
                while steps < 30 and z.real * z.real + z.imag * z.imag < 4:
                    z, steps = z * z + complex(real[column], height), steps + 1
                counts[row, column] = steps
        return counts

    arguments = np.linspace(-2, 1, width), np.linspace(-1, 1, 40)
    run(gpu, mandelbrot, *arguments, uses="iterations", dynamic_axes={"real": {0: "n"}})


def test_a_sequential_loop_launches_the_irregular_one_inside_it(gpu):
    def f(x, sweeps):
        for sweep in range(sweeps):
            for at in range(len(x)):
                while x[at] > sweep:
                    x[at] -= 2.5

    run(gpu, f, sample(300), 3, uses="iterations")


def test_products_of_floats_keep_their_order(gpu):
    def f(x):
        return x.prod(), x.reshape(4, -1).prod(1), x.reshape(-1, 3).prod(0), np.cumprod(x)

    run(gpu, f, np.tile([1e100, 1e-100], 600))


def test_a_filter_and_its_gradient(gpu):
    def edges(x, weights):
        return correlate1d(correlate1d(x, weights, 0), [-1, 0, 1], mode="wrap")

    args = sample(37, 70), sample(4)
    run(gpu, edges, *args)
    gradient = nf.grad(lambda x, weights: np.sum(edges(x, weights) * x), (0, 1))
    found, expected = (nf.jit(gradient, backend=each)(*args) for each in (gpu, "reference"))
    assert_same(found, expected)
