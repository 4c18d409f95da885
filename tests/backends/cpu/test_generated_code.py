"""What ordinary programs compile to, and that those forms give NumPy's results."""

import math
import signal
import weakref

import numpy as np
import pytest
from backends.cpu.inspection import Recording, loops, normal, rng
from harness import agree

import numfuse as nf


def softmax(x, gain):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, gain):
    centred = x - x.mean(axis=-1, keepdims=True)
    return gain * centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5) + gain


@pytest.mark.parametrize("function", [softmax, layer_norm])
def test_row_functions_are_one_kernel_with_no_temporary(function):
    backend = Recording()
    loops(
        function,
        normal(3, 100, 500, dtype="f"),
        normal(500, dtype="f"),
        exact=False,
        backend=backend,
    )
    assert (backend.executable.kernels, backend.executable.temp_bytes) == (1, 0)


def distances(x):
    out = np.empty((len(x), len(x)))
    for i in range(len(x)):
        for j in range(len(x)):
            total = 0.0
            for k in range(x.shape[1]):
                total += (x[i, k] - x[j, k]) * (x[i, k] - x[j, k])
            out[i, j] = math.sqrt(total)
    return out


def forces(x):
    out = np.zeros((len(x), 3))
    for i in range(len(x)):
        for j in range(len(x)):
            if i != j:
                gap = x[j, :3] - x[i, :3]
                out[i] += gap / (gap[0] * gap[0] + 1)
    return out


def correlation(x):
    out = np.zeros((len(x) - 4, x.shape[1] - 4))
    for i in range(len(out)):
        for j in range(out.shape[1]):
            total = 0.0
            for down in range(5):
                for across in range(5):
                    total += x[i + down, j + across] * x[down, across]
            out[i, j] = total
    return out


@pytest.mark.parametrize("function", [distances, forces, correlation])
@pytest.mark.parametrize("rows", [13, 101])
def test_independent_loops_become_kernels_that_round_alike(function, rows):
    assert "repeat" not in loops(function, normal(rows, 15))


def test_loops_that_depend_on_their_order_keep_it():
    def function(a, b):
        for i in range(1, len(a)):
            a[i] = a[i - 1] + b[i]
        for i in range(len(b)):
            b[len(b) - 1 - i] = b[i] * 2

    assert loops(function, normal(50), normal(50)).count("repeat") == 2


def test_a_branch_that_guards_an_index_stays_a_branch():
    def function(a, out):
        for i in range(len(a)):
            if i > 0:
                out[i] = a[i - 1]

    assert "if " in loops(function, normal(50), normal(50))


@pytest.mark.parametrize("position", [0, 20, 36])
def test_a_check_in_a_kernel_raises_only_where_python_would(position):
    def function(a, wanted):
        out = np.zeros(len(a))
        for i in range(len(a)):
            if wanted[i]:
                out[i] = math.sqrt(a[i] - 1)
        return out

    fast, a = nf.jit(function), np.full(37, 5.0)
    a[position] = 0
    assert "repeat" not in fast.lower(a, a > 0).as_text("loops")
    agree(fast, function, a, a > 0)
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        fast(a, a >= 0)


def test_a_recurrence_has_no_branch():
    def function(a, table):
        for j in range(1, len(a)):
            if a[j] == 0:
                table[1, j] = table[0, j - 1]
            else:
                table[1, j] = 1 + max(table[1, j - 1], min(table[0, j], 7), table[0, j - 1])

    assert "if " not in loops(function, rng.integers(0, 3, 99), rng.integers(-9, 9, (2, 99)))


@pytest.mark.parametrize("step", [1, -1, 3, -2])
def test_rolled_and_padded_arrays_are_not_stored(step):
    def function(u):
        padded = np.ones((len(u) + 2, u.shape[1] + 3))
        padded[1:-1, 2:-1] = u
        around = np.roll(u, 1, 0) - np.roll(np.roll(u, -2, 1), 5, 0) + padded[2:, :-3]
        return around[::step, ::step].T

    backend = Recording()
    loops(function, normal(50, 61), backend=backend)
    assert backend.executable.temp_bytes == 0


def test_an_array_that_is_reread_across_its_rows_is_transposed_first():
    def function(x):
        return np.abs(x[:, None] - x[None]).max(axis=-1).argmin(axis=1), x

    assert "[i0 + 96*i1] = " in loops(function, normal(96, 6))


def test_columns_that_a_loop_rereads_are_transposed_ahead_of_it():
    def function(points, centres):
        nearest = np.full(len(points), np.inf)
        for x, y in centres:
            nearest = np.minimum(nearest, np.abs(points[:, 0] - x) + np.abs(points[:, 1] - y))
        return nearest

    text = loops(function, normal(96, 2), normal(200, 2))
    assert "[i0 + 96*i1] = " in text.partition("repeat")[0]


def test_alternating_stores_and_strided_loads():
    def function(x):
        return np.stack([x[::2] + 1, x[1::2] * x[-1::-2]], -1), x[:999].reshape(-1, 3)[:, ::-1] + 1

    loops(function, normal(1000, dtype="f"))


def test_a_write_through_a_reshape_copies_nothing():
    def function(a):
        flat = a.reshape(-1)
        for i in range(1, len(flat)):
            flat[i] = flat[i - 1] + a[i // 10, i % 10]

    assert "kernel" not in loops(function, normal(10, 10))


def test_tiny_arrays_in_a_loop_are_scalars():
    def function(s, steps):
        for _ in range(steps):
            s += np.array([s[1], -s[0], s.max()]) / 8

    assert "kernel" not in loops(function, normal(3), 10)


def test_an_outer_product_is_elementwise():
    def function(total, a, b):
        total += a[:, None] @ b[None]

    text = loops(function, normal(40, 50), normal(40), normal(50))
    assert text.count("kernel") == 1 and "reduce" not in text and "matmul" not in text


def test_a_loop_that_may_never_end_is_kept():
    def function(x):
        y = x[0]
        while y < 2:
            y = np.cos(y)
        return x + 1

    assert "repeat" in loops(function, np.full(3, 2.0))


def test_large_results_are_ordinary_arrays_whose_memory_is_recycled():
    fast, x = nf.jit(lambda x: x + 1), np.arange(123_457.0)
    first, second = fast(x), fast(x)
    address, reference = first.ctypes.data, weakref.ref(first)
    assert first.flags.owndata and address % 64 == 0 and not np.shares_memory(first, second)
    del first
    assert reference() is None and fast(x).ctypes.data == address
    second.resize(300_000, refcheck=False)
    np.testing.assert_array_equal(second, np.pad(x + 1, (0, len(second) - len(x))))
    held = [fast(x) for _ in range(300)]  # More than are kept, once they are freed.
    assert len({array.ctypes.data for array in held}) == len(held)
    del held
    np.testing.assert_array_equal(fast(x), x + 1)


def sparse_product(starts, columns, x):
    out = np.zeros(len(starts) - 1)
    for row in range(len(out)):
        out[row] = x[columns[starts[row] : starts[row + 1]]].max()
        for entry in range(starts[row], starts[row + 1]):
            out[row] += x[columns[entry]]
    return out


@pytest.mark.parametrize("bad", [None, 0, 29_999])
def test_irregular_rows_are_shared_among_threads(bad):
    arguments = np.arange(0, 30_001, 20), rng.integers(0, 50, 30_000), normal(50)
    if bad is not None:
        arguments[1][bad] = 50
    fast = nf.jit(sparse_product)
    agree(fast, sparse_product, *arguments, exact=True)
    assert "numfuse_parallel" in fast.lower(*arguments).as_text("llvm")


@pytest.mark.parametrize("endless", [0, 2500, 4999])
def test_a_signal_stops_a_shared_loop(endless):
    def function(x):
        for i in range(len(x)):
            while x[i] > 1:
                x[i] /= 2

    def interrupt(number, frame):
        raise TimeoutError

    fast, x = nf.jit(function), np.full(5000, 1e30)
    agree(fast, function, x)
    x[endless] = np.inf
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            fast(x)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_loop_of_unknown_length_is_compiled_for_short_and_long():
    def function(a, out):
        for i in range(len(a)):
            for j in range(i):
                out[j] += a[i, j]

    text = loops(function, normal(40, 40), normal(40))
    assert (text.count("repeat"), text.count("kernel")) == (2, 1)


def test_a_few_picked_elements_are_computed_alone():
    def function(z, labels):
        shifted = z - z.max(axis=1, keepdims=True)
        return (shifted * 2)[np.arange(len(z)), labels]

    backend = Recording()
    loops(function, normal(64, 500), rng.integers(0, 500, 64), backend=backend)
    assert backend.executable.temp_bytes < 64 * 500


def test_updates_of_many_arrays_take_one_kernel_each():
    def function(weights, speeds, slopes):
        speeds = [0.9 * speed + slope for speed, slope in zip(speeds, slopes, strict=True)]
        return [weight - speed for weight, speed in zip(weights, speeds, strict=True)], speeds

    trees = [[normal(20 + size) for size in range(10)] for _ in range(3)]
    assert loops(function, *trees).count("kernel") == 10


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, bool])
def test_an_axis_may_turn_out_to_be_broadcast(dtype):
    def function(a, b):
        return a * b

    fast = nf.jit(function, dynamic_axes={"a": {0: "n"}, "b": {0: "m"}})
    for sizes in [(75, 75), (1, 75), (75, 1), (1, 1), (0, 1), (3, 75)]:
        agree(
            fast, function, *(rng.integers(0, 3, size).astype(dtype) for size in sizes), exact=True
        )


@pytest.mark.parametrize("options", [{}, {"dynamic_axes": {"x": {0: "rows", 1: "columns"}}}])
def test_scans_of_several_rows_run_together(options):
    def scans(x):
        smoothed = x.copy()
        for i in range(len(x)):
            for t in range(1, x.shape[1]):
                smoothed[i, t] += 0.5 * smoothed[i, t - 1]
        return np.cumsum(x, axis=1), np.maximum.accumulate(x, axis=1), smoothed

    loops(scans, normal(43, 100), **options)


@pytest.mark.parametrize("dynamic_axes", [None, {"a": {0: "m"}, "b": {0: "n"}}])
@pytest.mark.parametrize("back", [1, 2])
def test_a_recurrence_does_its_independent_work_in_vectors(back, dynamic_axes):
    def common_length(a, b):
        table = np.zeros((len(a) + 1, len(b) + 2), np.int64)
        for i in range(len(a)):
            for j in range(len(b)):
                matched = table[i, j + 1] + (a[i] == b[j])
                earlier = table[i + 1, j + 2 - back] - 1
                table[i + 1, j + 2] = max(matched, table[i, j + 2], earlier, table[i + 1, j + 1])
        return table

    a, b = np.arange(9) % 4, np.arange(70) ** 2 % 5
    fast = nf.jit(common_length, dynamic_axes=dynamic_axes)
    for pair in ((a, b), (a, b[:0]), (b, a)):
        np.testing.assert_array_equal(fast(*pair), common_length(*pair))
    assert "for i0 <" in fast.lower(a, b).as_text("loops").partition("repeat")[2]


@pytest.mark.parametrize("dynamic_axes", [None, {"u": {0: "m", 1: "n"}, "v": {0: "m", 1: "n"}}])
def test_coupled_fields_on_a_torus_take_one_pass(dynamic_axes):
    def step(u, v):
        reaction = u * v * v
        return np.roll(u, 1, 0) + np.roll(u, -1, 1) - reaction, (
            np.roll(v, 1, 0) + np.roll(v, -1, 1) + reaction
        )

    backend, fields = Recording(), (normal(50, 61), normal(50, 61))
    fast = nf.jit(step, strict=True, dynamic_axes=dynamic_axes, backend=backend)
    np.testing.assert_array_equal(fast(*fields), step(*fields))
    assert backend.executable.temp_bytes == 0


def test_an_assigned_slice_is_read_back_from_its_array():
    def smooth(u, v):
        v[1:-1] = u[:-2] + u[1:-1] + u[2:]
        u[1:-1] = v[:-2] + v[1:-1] + v[2:]

    backend = Recording()
    loops(smooth, normal(5000), normal(5000), backend=backend)
    assert backend.executable.temp_bytes == 0


def test_lookups_in_tables_of_different_sizes_do_not_share_code():
    def function(short, long, near, far):
        return short[near], long[far]

    loops(function, normal(20), normal(90), rng.integers(0, 20, 300), rng.integers(0, 90, 300))


def test_a_stencil_whose_rows_are_aligned_stores_nothing_before_them():
    def function(x):
        near, far = x[:, :-1], x[:, 1:]
        pairs = np.zeros((*near.shape, 3))
        total = near + far
        pairs[..., 1] = near * far
        return total, pairs

    loops(function, normal(64, 257))
