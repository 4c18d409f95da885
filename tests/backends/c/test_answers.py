"""Exported code gives NumPy's answers, natively and on ARM64, within exactly sized buffers."""

import dataclasses
import math

import numpy as np
import pytest
import scipy.linalg
from backends.c.callers import (
    ARM,
    CHECKED,
    CPLUSPLUS,
    IS_X86,
    NATIVE,
    check,
    compare,
    exported,
    run,
)

import numfuse as nf

pytestmark = pytest.mark.system
RANDOM = np.random.default_rng(0)
both = pytest.mark.parametrize("machine", [NATIVE, ARM], ids=["native", "arm"])
arm_if_thorough = pytest.mark.parametrize(
    "machine", [CHECKED, pytest.param(ARM, marks=pytest.mark.thorough)], ids=["valgrind", "arm"]
)


def normal(*shape, dtype=np.float64):
    values = RANDOM.standard_normal((2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def allocates(caller):
    calls = bool({b"malloc", b"posix_memalign"}.intersection(run("nm", "-u", caller.code).split()))
    assert calls != ("it allocates nothing" in caller.header)
    return calls


LAYERS = [normal(*shape, dtype=np.float32) / 4 for shape in [(37, 70), (70,), (70, 11)]]


def predict(x):
    logits = np.maximum(x @ LAYERS[0] + LAYERS[1], 0) @ LAYERS[2]
    chances = np.exp(logits - logits.max(1, keepdims=True))
    return chances / chances.sum(1, keepdims=True), logits.argmax(1)


@pytest.mark.parametrize(
    "machine",
    [CHECKED, ARM, dataclasses.replace(NATIVE, cpu="native")]
    + [dataclasses.replace(CHECKED, cpu="x86-64-v3")] * IS_X86,
    ids=lambda machine: machine.cpu or machine.triple,
)
def test_a_network_takes_any_batch(machine):
    x = normal(101, 37, dtype=np.float32)
    caller = check(predict, x, machine=machine, dynamic_axes={"x": {0: "batch"}})
    assert not allocates(caller)
    for batch in (1,) if "valgrind" in machine.runner else (0, 1, 3, 7):
        compare(caller, predict, x[:batch])


def test_tiles_of_run_time_size_lie_in_the_workspace():
    def mixed(x):
        return np.tanh(x @ x.T) @ x

    caller = check(mixed, normal(9, 8), dynamic_axes={"x": {0: "n"}})
    assert not allocates(caller)
    compare(caller, mixed, normal(771, 8))


@pytest.mark.parametrize("machine", [NATIVE, CPLUSPLUS, ARM], ids=["c", "c++", "arm"])
def test_every_dtype_passes_by_value_and_by_pointer(machine):
    """There are more of each kind than registers, and a pair of parts finds only one left."""
    import ml_dtypes  # Imported while tests are collected, it would add a dtype to those of others.

    codes = [*"dfDFDDdFD?bBhHiIlLe?bhfFDd", ml_dtypes.bfloat16]
    numbers = [
        (normal(dtype=complex) * 9 + 30).astype(code)[()] for code in codes if code in ("F", "D")
    ]
    numbers = iter(numbers)
    scalars = [
        next(numbers) if code in ("F", "D") else np.array(at + 2.5).astype(code)[()]
        for at, code in enumerate(codes)
    ]
    arrays = [np.full(3, item) for item in {item.dtype: item for item in scalars}.values()]
    check(
        lambda *items: [item + item for item in items],
        *scalars,
        *arrays,
        machine=machine,
        exact=True,
    )


def descend(x, rate, steps):
    """It changes `x`, by way of branches, loops and a swap."""
    other, count = x.copy(), 0
    for step in range(steps):
        x[1:-1] = (other[2:] + other[:-2]) * rate if step % 3 else other[1:-1] - 1
        x, other = other, x
    while np.abs(x).max() > 1e-3:
        x /= 2
        count += 1
    return count, other


@arm_if_thorough
def test_control_flow_and_written_arguments(machine):
    caller = check(descend, normal(35), 0.5, 7, machine=machine, dynamic_axes={"x": {0: "n"}})
    compare(caller, descend, normal(4), 0.25, 2)
    assert not allocates(caller)


@both
def test_gradients(machine):
    def loss(w, x):
        for _ in range(20):
            x = np.tanh(x @ w) if x.sum() > 0 else np.sin(x) + 0.5
        return np.sum(x**2)

    gradient = nf.value_and_grad(loss)
    assert not allocates(check(gradient, normal(9, 9) / 3, normal(5, 9), machine=machine))


def collect(x, limit):
    found, row = [], 0
    while len(found) < limit:
        found.append(x[row % len(x)] * row)
        row += 1
    return np.stack(found), np.nonzero(x > 0)[1]


@arm_if_thorough
def test_only_what_has_no_bound_is_allocated_and_none_of_it_leaks(machine):
    caller = check(collect, normal(4, 3), 50, machine=machine)
    assert allocates(caller)


def test_lists_and_slices_with_a_bound_lie_in_the_workspace():
    def f(x, starts):
        kept, total, width = [], 0.0, 0
        for row in x:
            for item in row:
                if item > 0:
                    kept.append(item)
            width += row[0] > 0
            total += np.cumsum(row[starts[0] : starts[1]]).sum() + np.sort(np.ones(width)).sum()
        return np.sort(np.array(kept)[::2] * 2).size, np.cumsum(np.array(kept)), total

    assert not allocates(check(f, normal(30, 9), np.array([2, 7])))
    assert not allocates(check(f, np.ones((30, 9)), np.array([0, 99])))


@both
def test_each_check_has_its_message(machine):
    def f(x, at):
        if x[0] < 0:
            raise ValueError("a {negative} start")
        assert x[1] < 5, "too large"
        return math.sqrt(x[at]) + 1 // (at - 1)

    caller = check(f, np.ones(3), 0, machine=machine)
    for x, at, kind, message in [
        ([-1, 0, 0], 0, ValueError, r"^ValueError: a \{negative\} start \(test_answers.py:\d+\)$"),
        ([0, 9, 0], 0, AssertionError, "too large"),
        ([0, 0, 0], 3, IndexError, "out of bounds for axis 0 with size 3"),
        ([0, 0, -1], 2, ValueError, "math domain error|nonnegative"),
        ([0, 0, 0], 1, ZeroDivisionError, "by zero"),
    ]:
        with pytest.raises(kind, match=message):
            caller([np.array(x, float), np.array(at)])


@both
def test_threads_share_kernels_products_routines_and_loops(machine):
    def f(x, links):
        scores = np.exp(x @ x.T / 50)
        steps = np.zeros(len(links), np.int64)
        for start in range(len(links)):
            at = start
            while at:
                at = links[at]
                steps[start] += 1
        return np.sort(scores / scores.sum(1, keepdims=True)), np.fft.fft(x), scores.sum(), steps

    x, links = normal(300, 60), np.arange(20000) * 7 // 8
    caller = check(f, x, links, machine=machine, threads=3)
    assert "pthreads" in caller.header
    links[-5] = 10**6
    with pytest.raises(IndexError, match="out of bounds"):
        caller([x, links])


def order(x):
    middle = len(x) // 2
    return (
        np.sort(x, stable=True),
        np.argsort(x, stable=True),
        np.partition(x, middle)[middle],
        x[np.argpartition(x, middle)[middle]],
    )


@both
def test_sorts(machine):
    def f(a, b, c, d, e):
        return [order(x) for x in (a, b, c, d, e)]

    specials = RANDOM.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 2, 3, 4], (2, 1500))
    pairs = specials.T.copy().view(complex)[:, 0]
    mixed = np.where(RANDOM.random(1500) < 0.3, specials[0], normal(1500))
    arrays = [mixed, mixed.astype("f2"), pairs, RANDOM.integers(0, 256, 1500, "u1"), mixed > 0]
    caller = exported(
        f, *arrays, machine=machine, dynamic_axes={name: {0: "n"} for name in "abcde"}
    )
    for count in (1, 2, 8, 9, 31, 700, 1500):
        compare(caller, f, *(array[:count] for array in arrays), exact=True)
    got = caller([np.array(1500), *arrays])[0]
    assert got.tobytes() == np.sort(mixed, stable=True).tobytes()  # Zeros keep their order.


@both
def test_fourier_transforms(machine):
    def f(z):
        single = z.real.astype(np.float32)
        odd = np.fft.irfft(z, 2 * z.shape[1] - 1), np.fft.irfft(z, z.shape[1], norm="forward")
        return np.fft.fft(z), np.fft.ifft(z, norm="ortho"), np.fft.rfft(single), odd

    caller = exported(f, normal(2, 8, dtype=complex), machine=machine, dynamic_axes={"z": {1: "n"}})
    for length in (1, 2, 3, 8, 17, 45, 286, 1009, 4096):
        compare(caller, f, normal(2, length, dtype=complex))
    assert not allocates(check(f, normal(2, 34, dtype=complex), machine=machine))


def factorise(a, wide):
    hermitian = a @ a.conj().T + np.eye(len(a))
    lower = np.linalg.cholesky(hermitian)
    u, values, v = np.linalg.svd(wide, full_matrices=False)
    eigenvalues, vectors = np.linalg.eigh(hermitian)
    q, r = np.linalg.qr(wide.T, "complete")
    return (
        (np.linalg.solve(hermitian, wide), scipy.linalg.solve_triangular(lower, wide, lower=True)),
        (u * values @ v, np.linalg.svd(wide.T)[1], np.linalg.svdvals(wide), q @ r),
        (vectors * eigenvalues @ vectors.conj().T, np.linalg.eigvalsh(hermitian)),
        (np.sort(np.abs(np.linalg.eigvals(a + 0j))), np.linalg.lstsq(wide, a)[0]),
    )


@pytest.mark.parametrize("dtype", [float, complex])
def test_lapack_is_called_by_its_standard_symbols(dtype):
    caller = check(factorise, normal(40, 40, dtype=dtype), normal(40, 130, dtype=dtype))
    assert "LAPACK" in caller.header
    assert f"{'d' if dtype is float else 'z'}getrf_" in caller.header
    assert not allocates(caller)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        exported(lambda a: np.linalg.inv(a), np.eye(9))([np.zeros((9, 9))])


@arm_if_thorough
def test_stacks_of_small_systems_need_no_lapack(machine):
    def systems(a, b):
        definite = a @ a.mT + np.eye(7)
        return np.linalg.solve(definite, b), np.linalg.det(definite), np.linalg.cholesky(definite)

    axes = {"a": {0: "n"}, "b": {0: "n"}}
    caller = check(systems, normal(21, 7, 7), normal(21, 7, 2), machine=machine, dynamic_axes=axes)
    assert "LAPACK" not in caller.header
    compare(caller, systems, normal(3, 7, 7), normal(3, 7, 2))


def test_small_spectra_and_covariances():
    def spectra(a, x):
        return np.linalg.eigvalsh(a), np.linalg.svdvals(a), np.cov(x.T)

    a = normal(50, 3, 3)
    a[7] = 0
    check(spectra, a, normal(5000, 40))


@pytest.mark.thorough
def test_lapack_with_dynamic_sizes():
    axes = {"a": {0: "n", 1: "n"}, "wide": {0: "n", 1: "m"}}
    caller = check(factorise, normal(9, 9), normal(9, 12), machine=CHECKED, dynamic_axes=axes)
    compare(caller, factorise, normal(30, 30), normal(30, 31))
