"""Calls: what stays on the device, when the host waits, failures, and memory."""

import copy
import gc
import threading
import traceback

import numpy as np
import pytest
from harness import agree, assert_same

import numfuse as nf
from numfuse.backends.cuda.driver import Driver

X = np.arange(600.0).reshape(20, 30)


def called(device, name):
    return [call[1:] for call in device.calls if call[0].startswith(name)]


def step(w, x):
    x += 1
    return np.tanh(x @ w / 1e4).T @ x - w * x.mean()


def test_arrays_stay_on_the_device_between_calls(gpu):
    fast, want = nf.jit(step, backend=gpu), [X.T @ X / 1e6, X.copy()]
    w, x = nf.device_put(want, gpu)
    for _ in range(3):
        w, want[0] = fast(w, x), step(*want)
    assert isinstance(w, nf.DeviceArray) and w.place == "cuda:0"
    assert_same([np.asarray(w.block_until_ready()), np.asarray(x)], want)


def test_a_call_on_the_device_neither_copies_nor_waits(gpu, device):
    fast, arguments = nf.jit(step, backend=gpu), nf.device_put((np.eye(30), X), gpu)
    fast(*arguments)
    gc.collect()
    device.calls.clear()
    fast(*arguments)
    assert called(device, "cuLaunchKernel") and len(called(device, "cublasGemm")) == 2
    assert not called(device, "cuMemcpy") and not called(device, "cuStreamSynchronize")
    assert not device.contexts.stack


def test_a_loop_reads_back_only_its_condition(gpu, device):
    def relax(u, sweeps):
        for _ in range(sweeps):
            u = u * 0.5
        while u.max() > 1:
            u = (u + u[::-1]) * 0.25
        return u

    fast, u = nf.jit(relax, backend=gpu), nf.device_put(X, gpu)
    device.calls.clear()
    result = fast(u, 3)
    sizes = [size for _, _, size, _ in called(device, "cuMemcpyDtoH")]
    # The `while` loop has six iterations.
    assert len(sizes) == 7 and max(sizes) < 256 and not called(device, "cuMemcpyHtoD")
    assert_same(np.asarray(result), relax(X, 3))


def test_a_check_on_the_device_raises_at_its_line_and_stops_later_kernels(gpu):
    def f(x, at):
        picked = x[at]
        x[at] = picked * 2
        return x[int(x[0, 1]) :][:10] @ x.T

    fast = nf.jit(f, backend=gpu)
    agree(fast, f, X, np.arange(1, 20))
    at = np.array([3] * 18 + [10**9])
    with pytest.raises(IndexError) as want:
        f(X.copy(), at)
    with pytest.raises(IndexError, match=str(want.value)) as got:
        fast(*nf.device_put((X, at), gpu))
    assert traceback.extract_tb(got.tb)[-1].lineno == f.__code__.co_firstlineno + 1


def test_an_iterator_that_runs_out_on_the_device_raises(gpu):
    def f(x):
        items, total = iter(x), 0.0
        while total < 1e9:
            total += next(items)
        return total

    agree(nf.jit(f, backend=gpu), f, X[0])


def test_checks_are_read_once_at_the_end(gpu, device):
    def f(x, at):
        for _ in range(5):
            at = at[at]
        return x[at]

    arguments = nf.device_put((X, np.arange(20)[::-1]), gpu)
    device.calls.clear()
    nf.jit(f, backend=gpu)(*arguments)
    assert len(called(device, "cuMemcpyDtoH")) == 1


def test_a_failed_check_ends_an_endless_loop(gpu):
    def f(x, at):
        while True:
            x += x[at]
            at += 1

    agree(nf.jit(f, backend=gpu), f, np.ones(700), np.zeros(700, int))


def test_lists_and_host_calls(gpu):
    @nf.host
    def spectrum(a):
        return np.linalg.eigvalsh(a)

    def f(x, scale):
        history = []
        while x.sum() > 1:
            x = x * scale
            history.append(spectrum(x @ x.T)[-3:])
        return np.array(history), f"{x.max():.3f}"

    agree(nf.jit(f, backend=gpu), f, X, 0.25)


def test_threads_share_a_function(gpu):
    fast, results = nf.jit(lambda x: (x - x.mean(0)).max(1), backend=gpu), {}
    fast(X)
    work = [threading.Thread(target=lambda k=k: results.update({k: fast(X * k)})) for k in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in work:
            action(thread)
    for k in range(4):
        assert_same(results[k], (X * k - (X * k).mean(0)).max(1))


def test_too_little_memory_is_a_memory_error(gpu):
    fast = nf.jit(lambda x, n: np.cumsum(np.arange(n) * x[0, 0]), backend=gpu, dynamic_axes={})
    with pytest.raises(MemoryError, match=r"GPU 0 has no room for [\d,]+ more bytes"):
        fast(X, 1 << 40)
    assert_same(fast(X, 50), np.zeros(50))


def test_an_allocation_is_tried_again_when_the_queue_is_empty(gpu, device, monkeypatch):
    x = nf.device_put(X, gpu)
    monkeypatch.setattr(device, "capacity", 0)
    device.calls.clear()
    with pytest.raises(MemoryError, match="no room for 4,800 more bytes"):
        x.copy()
    names = [call[0] for call in device.calls if not call[0].startswith("cuCtx")]
    assert names == ["cuMemAllocAsync", "cuStreamSynchronize", "cuMemAllocAsync"]


def test_memory_and_modules_are_given_back(gpu, device):
    gc.collect()
    before = set(device.sizes)
    fast = nf.jit(lambda x, at: np.sort(x[at], None) + np.array([1.0, 2] * 450), backend=gpu)
    fast(X, np.arange(30) % 20)
    constants = set(device.sizes)
    with pytest.raises(IndexError):
        fast(X, np.arange(30))
    assert set(device.sizes) == constants
    del fast
    gc.collect()
    assert set(device.sizes) <= before and called(device, "cuModuleUnload")


@pytest.mark.parametrize(("fast_math", "compute_type"), [(False, 68), (True, 77)])
def test_tf32_needs_fast_math(make_gpu, device, fast_math, compute_type):
    nf.jit(lambda x: x @ x.T, backend=make_gpu(fast_math=fast_math))(X.astype(np.float32))
    assert [call[-2] for call in called(device, "cublasGemm")] == [compute_type]


def test_a_missing_or_old_gpu_is_named(device, monkeypatch):
    with pytest.raises(ValueError, match="there is no GPU 3: the driver has 1"):
        nf.device_put(X, nf.backends.CUDA(device=3))
    monkeypatch.setattr(device, "capability", (6, 1))
    with pytest.raises(RuntimeError, match=r"compute capability 6\.1"):
        Driver(0)


def test_a_deep_copy_has_its_own_memory(gpu):
    x = nf.device_put(X, gpu)
    other = copy.deepcopy(x)
    x.assign(X * 2)
    assert_same([np.asarray(x), np.asarray(other)], [X * 2, X])
