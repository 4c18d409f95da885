"""The XLA back end keeps the promise, and keeps arrays on its device."""

import concurrent.futures
import copy
import importlib.util
import pickle
import signal
import threading
import traceback

import jax
import ml_dtypes
import numpy as np
import pytest
from harness import agree, assert_same, check
from numeric_samples import sample

import numfuse as nf
from numfuse.backends.xla.runtime import XLARuntime

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")


def on_xla(function, *args, **options):
    return check(function, *args, backends=["xla"], **options)


@pytest.fixture
def loads(monkeypatch):
    """The modules that XLA has been given."""
    modules, load = [], XLARuntime.load
    monkeypatch.setattr(XLARuntime, "load", lambda self, m: modules.append(m) or load(self, m))
    return modules


def test_64_bits_stay_and_results_are_the_callers_own():
    x, n = np.array([1 + 2.0**-50]), np.array([2**62 + 1])
    fast = on_xla(lambda x, n: (x * 1, n + 1, x + 0, x + 0), x, n, exact=True)
    results = fast(x, n)
    results[2][0] = 5
    assert results[3][0] == x[0] != 5
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("fast_math", [False, True])
def test_a_nan_survives_a_large_reduction(fast_math):
    x = sample(300, 700, dtype="f4")
    x[5, 300] = np.nan
    on_xla(lambda x: (x.max(), x.min(1), np.maximum(x, 0).sum(1)), x, fast_math=fast_math)


def test_products_round_separately_and_zeros_are_added():
    def f(x, y, zero):
        sums = zero + 0.0, zero - 0.0, zero - -0.0, (np.conj(-zero + 0j) + 0).imag
        return x * 0.1 - y * 0.1, x * y + x, np.signbit(sums)

    on_xla(f, sample(40), sample(40), np.array([-0.0, 0.0]), exact=True)


def test_a_long_inner_product_stays_accurate():
    x = np.full(2**20, 0.1, np.float32)
    assert_same(nf.jit(np.dot, backend="xla")(x, x), np.square(x).sum())


def test_bfloat16_is_rounded_at_each_step():
    x = sample(20).astype(ml_dtypes.bfloat16)
    on_xla(lambda x: ((x * x + x) / 3).astype(np.float32), x, exact=True)


def test_a_bad_index_stops_the_loop_and_raises_at_its_line():
    def chase(links, at):
        while at != 0:  # A clamped index would go round for ever.
            at = links[at]
        return at

    fast = nf.jit(chase, backend="xla")
    with pytest.raises(
        IndexError, match="index 7 is out of bounds for axis 0 with size 3"
    ) as raised:
        fast(np.array([0, 2, 7]), np.int64(1))
    assert traceback.extract_tb(raised.tb)[-1].lineno == chase.__code__.co_firstlineno + 2


def test_no_loop_or_host_call_starts_after_a_failed_check(capsys):
    def f(x, i):
        step = x[i]
        print("reached")
        if step < 1:
            while x[0] < 1:
                x[0] += step
        return x

    with pytest.raises(IndexError):
        nf.jit(f, backend="xla")(np.zeros(2), 5)
    assert capsys.readouterr().out == ""


def test_an_exception_holds_arrays_of_run_time_size():
    def f(x):
        if (x < 0).any():
            raise ValueError("negative", x[x < 0])
        return x

    with pytest.raises(ValueError, match="negative") as raised:
        nf.jit(f, backend="xla")(np.array([1.0, -2.0, 3.0, -4.0]))
    assert raised.value.args[1].tolist() == [-2, -4]


def test_a_list_with_no_bound_gets_more_room_and_host_calls_are_made_once(capsys, loads):
    def countdown(n):
        print("start")
        path = [n]
        while path[-1] > 1:
            path.append(path[-1] - 1)
        print(len(path))
        return np.array(path)

    fast = nf.jit(countdown, backend="xla")
    for n in (np.int64(5), np.int64(3000), np.int64(4000), np.int64(7)):
        assert_same(fast(n), np.arange(n, 0, -1))
        assert capsys.readouterr().out == f"start\n{n}\n"
    assert len(loads) == 2


def test_a_size_from_the_data_gets_more_room_until_there_is_none():
    def square(sizes):
        return np.eye(sizes[0]) @ np.arange(sizes[0])

    fast = on_xla(square, np.array([3]))
    for n in (0, 200, -1):
        agree(fast, square, np.array([n]))
    with pytest.raises(MemoryError):
        fast(np.array([2**40]))


def test_a_padded_matrix_or_signal_is_transformed_at_its_true_size():
    def f(a, n):
        part = a[:n, :n]
        positive = part @ part.T + np.eye(len(part))
        systems = np.linalg.solve(part, a[:n, 0]), np.linalg.cholesky(positive)
        spectra = np.linalg.eigvalsh(positive), np.fft.rfft(part[0])
        return *systems, *spectra, *np.linalg.qr(a[:n, 1:])

    fast = on_xla(f, sample(5, 5), np.int64(3))
    agree(fast, f, sample(5, 5), np.int64(5))


def test_each_size_of_a_dynamic_axis_compiles_once(loads):
    def f(x):
        x[1:] += x[3]
        return x[::2].sum(0)

    fast = nf.jit(f, backend="xla", dynamic_axes={"x": {0: "batch"}})
    for rows in (4, 9, 4, 2, 0, 9):
        agree(fast, f, sample(rows, 2))
    assert (fast.cache_info().compiles, len(loads)) == (1, 4)


def test_host_calls_run_on_the_callers_thread_and_may_raise_or_use_xla():
    seen, inner = [], nf.jit(np.square, backend="xla")

    def visit(x):
        seen.append(threading.get_ident())
        if x[0] > 20:
            signal.raise_signal(signal.SIGINT)
        return inner(x)

    def f(x, count):
        for _ in range(count):
            x = nf.host_call(visit, x, x)
        return x

    fast = nf.jit(f, backend="xla")
    assert fast(np.array([2.0]), np.int64(2)) == 16
    with pytest.raises(KeyboardInterrupt):
        fast(np.array([2.0]), np.int64(10**15))
    assert set(seen) == {threading.get_ident()}


def test_threads_may_outgrow_a_guess_together():
    fast = nf.jit(lambda n: np.arange(n[0]).sum() + np.ones(n[0])[::2], backend="xla")
    sizes = [5, 3000, 70, 9000, 2, 3000]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for n, got in zip(sizes, pool.map(fast, np.array(sizes)[:, None]), strict=True):
            assert_same(got, np.full((n + 1) // 2, n * (n - 1) / 2 + 1))


def test_a_training_loop_copies_nothing(monkeypatch):
    def step(params, moments, x):
        loss, slopes = nf.value_and_grad(lambda p: np.sum(np.tanh(x @ p["w"]) ** 2))(params)
        moments *= 0.9
        moments += slopes["w"]
        return {"w": params["w"] - 0.01 * moments}, loss

    params, moments, x = {"w": sample(3, 2)}, np.zeros((3, 2)), sample(5, 3)
    fast, there = nf.jit(step, backend="xla"), nf.device_put([params, moments, x])
    fast(*nf.device_put([params, moments, x]))
    fetched, fetch = [], XLARuntime.fetch
    with monkeypatch.context() as patch:
        patch.setattr(XLARuntime, "fetch", lambda s, b: fetched.append(b.shape) or fetch(s, b))
        patch.delattr(type(there[2]), "to_numpy")
        for _ in range(5):
            there[0], loss = fast(*there)
            params, want = step(params, moments, x)
    assert set(fetched) == {()}
    assert_same(
        [np.asarray(there[0]["w"]), np.asarray(there[1]), loss], [params["w"], moments, want]
    )


def test_device_arrays_are_copies_and_speak_dlpack():
    source = np.zeros(4096)
    x = nf.device_put(source, nf.backends.XLA("cpu"))
    source += 1
    before, shared = np.asarray(x), np.from_dlpack(x)
    nf.jit(lambda x: np.add(x, 2, out=x), backend="xla")(x)
    assert (before.max(), shared.max(), np.from_dlpack(x).min()) == (0, 0, 2)
    with jax.enable_x64(True):
        foreign = jax.dlpack.from_dlpack(x) * 2
    assert_same(np.asarray(nf.device_put(foreign)), np.full(4096, 4.0))


def test_device_arrays_can_be_copied_and_saved():
    x = nf.device_put(np.zeros(3))
    copies = [x.copy(), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    x += 1
    assert [type(item) for item in copies] == [type(x), type(x), np.ndarray]
    assert_same(np.array([x, *copies]).sum(1), np.array([3.0, 0, 0, 0]))


def test_device_put_keeps_ties_and_drops_no_mask():
    tied = nf.device_put(dict.fromkeys("ab", np.ones(2)))
    assert tied["a"] is tied["b"]
    with pytest.raises(TypeError, match="MaskedArray"):
        nf.device_put(np.ma.masked_array([1.0, 2.0], [False, True]))


def test_a_masked_result_stays_on_the_device_at_its_true_size():
    kept = nf.jit(lambda x: x[x > 1], backend="xla")(nf.device_put(np.arange(4)))
    assert isinstance(kept, nf.DeviceArray)
    assert np.asarray(kept).tolist() == [2, 3]


def test_xlas_own_text_and_costs():
    def f(a, b):
        return np.tanh(a @ b) * 2 + 1

    args = sample(8, 16), sample(16, 4)
    assert "f64[8,4]{1,0} dot(" in nf.jit(f).lower(*args).as_text("hlo")
    assert " fusion(" in nf.jit(f).lower(*args).as_text("optimized_hlo")
    costs = nf.jit(f, backend="xla").lower(*args).compile().cost_analysis()
    assert costs["flops"] >= 2 * 8 * 16 * 4


def test_choosing_a_device():
    backend = pickle.loads(pickle.dumps(nf.backends.XLA(platform="cpu")))
    check(np.sin, sample(3), backends=[backend])
    with pytest.raises(ValueError, match="no device 99"):
        nf.device_put(sample(3), nf.backends.XLA("cpu", 99))
    with pytest.raises(RuntimeError, match="abacus"):
        nf.jit(np.sin, backend=nf.backends.XLA("abacus"))(sample(3))
    with pytest.raises(ValueError, match="or a Backend object"):
        nf.device_put(sample(3), nf.backends.XLA)


@pytest.mark.skipif(importlib.util.find_spec("libtpu") is not None, reason="it is installed")
def test_a_missing_plugin_names_its_install_command():
    with pytest.raises(RuntimeError, match=r"pip install 'jax\[tpu\]'"):
        nf.device_put(sample(3), nf.backends.XLA("tpu"))
