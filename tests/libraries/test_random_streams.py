"""Streams that are shared between threads, host calls and exceptions."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import BACKENDS, agree

import numfuse as nf


def every_kind(rng, x, count):
    found = []
    for scale in x:
        scalars = rng.random(), rng.normal(1, scale), rng.uniform(high=scale), rng.poisson(scale)
        others = rng.integers(count), rng.integers(-5, 2**40), rng.gamma(scale), rng.beta(1, scale)
        if rng.standard_normal() > 0:
            rng.choice(count, p=x[:count] / x[:count].sum())
        found.append((*scalars, *others, rng.exponential(), rng.lognormal(sigma=scale)))
    arrays = rng.random((2, 3)), rng.normal(x, x[:, None]), rng.integers(1, 7, size=5)
    rest = rng.poisson(x, (2, len(x))), rng.standard_exponential(()), rng.uniform(-x, x.sum())
    return found, arrays, rest, rng.random(3, np.float32), rng.standard_normal((x > 1).sum())


@pytest.mark.parametrize("backend", BACKENDS)
def test_streams(backend):
    fast = nf.jit(every_kind, backend=backend, strict=True)
    for bits in (np.random.PCG64(1), np.random.MT19937(2), np.random.Philox(3)):
        agree(fast, every_kind, np.random.Generator(bits), np.array([0.5, 2, 30]), 3, exact=True)
    for x, count in (([1, -1, 1.0], 2), ([1, np.inf, 1], 2), ([1, 0, 1.0], 2), ([1, 1, 1.0], 0)):
        agree(fast, every_kind, np.random.default_rng(4), np.array(x), count)


def test_a_generator_made_inside_draws_without_python():
    def walk(seed, steps):
        rng, position = np.random.default_rng(seed), 0.0
        for _ in range(steps):
            position += rng.normal() if rng.random() < 0.5 else -rng.exponential(2)
        return position, rng

    fast = nf.jit(walk)
    for seed in (1, 2):
        agree(fast, walk, seed, 1000, exact=True)
    assert fast.lower(1, 1000).as_text("llvm").count("call i64 @numfuse_callback") == 2


def is_free(rng):
    """Whether another thread can take its lock."""
    lock = rng.bit_generator.lock
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: lock.acquire(False) and not lock.release()).result()


def in_threads(*jobs):
    results = {}
    threads = [
        threading.Thread(target=lambda job=job: results.update({job: job()}), daemon=True)
        for job in jobs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    return [results[job] for job in jobs]


@pytest.mark.parametrize("backend", BACKENDS)
def test_threads_share_two_generators_in_either_order(backend):
    size = 100_000 if backend == "cpu" else 100

    def both(first, second):
        singles = np.empty(size)
        for at in range(size):
            singles[at] = second.random()
        return first.random(size), singles

    fast, a, b = nf.jit(both, backend=backend), np.random.default_rng(0), np.random.default_rng(1)
    found = in_threads(
        lambda: [fast(a, b) for _ in range(5)],
        lambda: [fast(b, a)[::-1] for _ in range(5)],
        lambda: [(a.random(size), b.random(size)) for _ in range(5)],
    )
    for seed, rng in enumerate((a, b)):
        drawn = np.concatenate([pair[seed] for pairs in found for pair in pairs])
        alone = np.random.default_rng(seed)
        assert np.array_equal(np.sort(drawn), np.sort(alone.random(drawn.size)))
        assert rng.random() == alone.random()


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_host_call_may_wait_for_a_thread_that_draws():
    def elsewhere(rng):
        return np.array(in_threads(rng.random))

    def draws(rng):
        return rng.random(), nf.host_call(elsewhere, nf.ArraySpec(1, float), rng), rng.random()

    agree(nf.jit(draws), draws, np.random.default_rng(0), exact=True)


@pytest.mark.parametrize("size", [1, 999_983])
def test_a_long_loop_lets_threads_in_and_is_interrupted_between_arrays(size, request):
    @nf.jit
    def spin(rng, count):
        total = 0.0
        for _ in range(count):
            total += rng.random(size)[0]
        return total

    def interrupt():
        while not drawn():
            pass
        rng.random(size)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def drawn():
        """Philox makes four numbers for each step of its counter."""
        state = rng.bit_generator.state
        return 4 * int(state["state"]["counter"][0]) + state["buffer_pos"] - 4

    rng = np.random.Generator(np.random.Philox(0))
    spin(np.random.default_rng(0), 1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may have been ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        spin(rng, 2**62)
    assert drawn() % size == 0
    assert is_free(rng)


def test_an_exception_leaves_the_stream_where_numpy_does():
    def fails(rng, x):
        for _ in range(100):
            rng.normal(size=3)
            x[rng.integers(len(x) + 1)] += rng.random()

    got, want = np.random.default_rng(0), np.random.default_rng(0)
    for function, rng in ((nf.jit(fails), got), (fails, want)):
        with pytest.raises(IndexError):
            function(rng, np.zeros(9))
    assert got.bit_generator.state == want.bit_generator.state
    assert is_free(got)


def test_a_python_thread_shares_a_random_with_compiled_code():
    @nf.jit(strict=True)
    def fill(rng, out):
        for at in range(len(out)):
            out[at] = rng.random()

    def draw():
        while not done.is_set() and len(own) < len(out):
            own.append(rng.random())

    out, done = np.zeros(4_000_000), threading.Event()
    for _ in range(2):  # Python dispatches the first, and native code the second.
        fill(random.Random(0), out)
        rng, own = random.Random(1), []
        done.clear()
        (thread := threading.Thread(target=draw)).start()
        fill(rng, out)
        done.set()
        thread.join()
        numbers = np.sort(np.concatenate([out, own]))
        assert np.diff(numbers).all()
        fill(random.Random(0), out)
