"""`cost_analysis` against closed forms."""

import numpy as np
import pytest

import numfuse as nf


def f32(*shape):
    return nf.ArraySpec(shape, np.float32)


def f64(*shape):
    return nf.ArraySpec(shape, np.float64)


def costs(function, *arguments, **options):
    return nf.jit(function, **options).lower(*arguments).cost_analysis()


def totals(function, *arguments, **options):
    found = costs(function, *arguments, **options)
    assert found.is_exact
    assert found.flops == sum(kernel.flops for kernel in found.per_kernel)
    assert found.bytes_accessed == sum(kernel.bytes_accessed for kernel in found.per_kernel)
    return found.flops, found.bytes_accessed


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("m, k, n", [(128, 784, 256), (3, 4, 5), (1, 900, 700), (50, 60, 1)])
def test_a_matrix_product(backend, m, k, n):
    found = costs(lambda a, b: a @ b, f32(m, k), f32(k, n), backend=backend)
    assert (found.flops, found.bytes_accessed) == (2 * m * k * n, 4 * (m * k + k * n + m * n))
    assert (found.kernels, found.temp_bytes) == (1, 0)
    assert {type(x) for x in (found.flops, found.bytes_accessed, found.kernels)} == {int}


def test_batched_and_transposed_products():
    flops = 2 * 6 * 40 * 50 * 30
    assert totals(np.matmul, f64(6, 40, 50), f64(6, 50, 30)) == (flops, 48 * (2000 + 1500 + 1200))
    assert totals(lambda a, b: a @ b.T, f64(6, 40, 50), f64(30, 50)) == (
        flops,
        8 * (6 * 2000 + 1500 + 6 * 1200),
    )


def test_two_layers_keep_one_temporary():
    def network(x, w, b, v):
        return np.maximum(x @ w + b, 0) @ v

    found = costs(network, f32(64, 100), f32(100, 80), f32(80), f32(80, 30))
    first, second = found.per_kernel
    assert first.flops == 2 * 64 * 100 * 80 + 2 * 64 * 80
    assert first.bytes_accessed == 4 * (64 * 100 + 100 * 80 + 80 + 64 * 80)
    assert second.flops == 2 * 64 * 80 * 30
    assert found.temp_bytes == first.temp_bytes == second.temp_bytes == 4 * 64 * 80
    assert [where.line for where in first.lines] == [network.__code__.co_firstlineno + 1]


def test_a_chain_that_runs_in_parts_has_the_flops_of_the_whole():
    found = costs(
        lambda q, k, v: np.exp(q @ k) @ v, f32(64, 1024, 16), f32(64, 16, 1024), f32(64, 1024, 16)
    )
    assert found.flops == 64 * 1024 * 1024 * (4 * 16 + 1)
    assert all(kernel.runs > 1 for kernel in found.per_kernel) and not found.loops


def test_elementwise_work_and_reductions():
    assert totals(lambda x, y: np.tanh(x * y + 1), f32(1000), f32(1000)) == (3000, 12000)
    assert totals(lambda x: x.sum(), f64(1000)) == (1000, 8008)
    assert totals(lambda x: x[::2] * 2, f64(1000)) == (500, 8000)
    assert totals(lambda x: x + 1, nf.ArraySpec(1000, np.int32)) == (0, 8000)
    assert totals(lambda x: x * x, nf.ArraySpec(1000, np.complex64)) == (6000, 16000)


def test_softmax_passes_over_memory_once():
    def softmax(x):
        e = np.exp(x - x.max(axis=1, keepdims=True))
        return e / e.sum(axis=1, keepdims=True)

    assert totals(softmax, f32(300, 200)) == (5 * 60000, 2 * 4 * 60000)


@pytest.mark.parametrize("taps, first_terms", [(50, 0), (5, 1)])
def test_a_convolution_of_signals(taps, first_terms):
    """A short one is written out, and does not add its first term to zero."""
    outputs = 1000 - taps + 1
    assert totals(lambda a, v: np.convolve(a, v, "valid"), f64(1000), f64(taps)) == (
        outputs * (2 * taps - first_terms),
        8 * (1000 + taps + outputs),
    )


def test_a_convolution_of_images():
    image, weights, output = 2 * 16 * 16 * 8, 3 * 3 * 8 * 32, 2 * 14 * 14 * 32
    patches = 2 * 14 * 14 * 3 * 3 * 8  # They are written, and then read by a product.
    assert totals(nf.nn.conv, f32(2, 16, 16, 8), f32(3, 3, 8, 32)) == (
        2 * output * 3 * 3 * 8,
        4 * (image + 2 * patches + weights + output),
    )


def test_a_loop_multiplies_by_the_trips_of_this_call():
    def power(x, w, steps):
        for _ in range(steps):
            x[...] = x @ w
        return x

    fast = nf.jit(power)
    for steps in (7, 0, 1000):
        found = fast.lower(f32(64, 64), f32(64, 64), steps).cost_analysis()
        assert (found.flops, found.bytes_accessed) == (steps * 2 * 64**3, steps * 3 * 4 * 64**2)
        assert [(loop.line.line, loop.trips) for loop in found.loops] == [
            (power.__code__.co_firstlineno + 1, steps)
        ]
        assert found.per_kernel[0].runs == steps


def test_a_product_written_as_loops():
    def product(a, b, c):
        for i in range(a.shape[0]):
            for j in range(b.shape[1]):
                for k in range(a.shape[1]):
                    c[i, j] += a[i, k] * b[k, j]

    found = costs(product, f64(10, 12), f64(12, 14), f64(10, 14))
    assert (found.flops, found.bytes_accessed) == (2 * 1680, 8 * (120 + 168 + 2 * 140))
    assert [loop.trips for loop in found.loops] == [10, 14, 12]


def test_scalar_and_triangular_loops():
    def recurrence(x):
        total = x[0]
        for i in range(1, len(x)):
            total = total * 0.5 + x[i]
        return total

    def triangle(a):
        for i in range(len(a)):
            for j in range(i):
                a[i, j] *= 3

    assert totals(recurrence, f64(1000)) == (2 * 999, 8 * 1000)
    assert totals(triangle, f64(100, 100)) == (4950, 2 * 8 * 4950)
    large = costs(triangle, f64(30000, 30000))
    assert not large.is_exact and large.flops == pytest.approx(30000**2 / 2, rel=1e-3)


def test_a_dynamic_axis_has_the_size_that_was_given():
    fast = nf.jit(lambda x, w: np.tanh(x @ w) @ w, dynamic_axes={"x": {0: "batch"}})
    for rows in (10, 200):
        found = fast.lower(f32(rows, 64), f32(64, 64)).cost_analysis()
        assert (found.flops, found.temp_bytes) == (rows * 64 * (4 * 64 + 1), 4 * rows * 64)


def test_what_depends_on_data_is_marked():
    def settle(x):
        while x.sum() > 1:
            x = x * 0.5
        return x

    found = costs(settle, f64(100))
    assert not found.is_exact and [loop.trips for loop in found.loops] == [None]
    assert None in [kernel.runs for kernel in found.per_kernel]
    assert "depend on the data" in str(found)


def test_a_branch_on_a_number_counts_only_the_side_that_is_taken():
    def either(x, w, n):
        return x @ w if n > 3 else x + w

    assert totals(either, f32(64, 64), f32(64, 64), 5)[0] == 2 * 64**3
    assert totals(either, f32(64, 64), f32(64, 64), 2)[0] == 64**2


def test_routines_have_their_textbook_counts():
    def routine(function, argument):
        (found,) = (k for k in costs(function, argument).per_kernel if k.kind == "routine")
        return found.flops

    assert routine(lambda a: np.linalg.cholesky(a), f64(90, 90)) == 90**3 // 3
    assert routine(lambda a: np.fft.fft(a), nf.ArraySpec((3, 1024), complex)) == 3 * 5 * 1024 * 10
    assert routine(lambda a: np.sort(a), f64(1000)) == 0
