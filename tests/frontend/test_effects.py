"""The table of effects: what may be a host call, and that compiling has no effect of its own."""

import colorsys
import enum
import importlib
import logging
import random
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse
import scipy.special
from harness import agree, assert_same, check, whole_graph

import numfuse as nf
from numfuse.frontend.host import effects

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.array([1.0, 2.0, 3.0])
COMPILERS = pytest.mark.parametrize("compiler", [nf.jit, whole_graph])


def _owner(path):
    try:
        return importlib.import_module(path)
    except ImportError:
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(module), name)


def test_every_name_in_the_table_exists():
    for _, paths, names in effects.TABLE:
        owners = [_owner(path) for path in paths.split() if not path.startswith("tqdm")]
        for name in set(names.split()) - {"*"} if owners else ():
            assert any(hasattr(owner, name.lstrip("-")) for owner in owners), (paths, name)


def test_a_function_is_listed_by_identity_and_not_by_name():
    def expm(a):
        return a

    expm.__module__ = scipy.linalg.expm.__module__
    assert effects.is_pure(scipy.linalg.expm)
    for function in (expm, scipy.sparse.rand, np.load, np.frompyfunc(abs, 1, 1)):
        assert effects.of(function) is None
    assert effects.of(np.random.rand).effect is effects.Effect.DRAWS


def _random_matrix(x):
    return x * float(scipy.sparse.rand(3, 3, 0.9).sum())


def _class_body(x):
    np.random.seed(7)

    class Initial:
        scale = 2
        weights = np.random.rand(3) * scale

    return x * Initial.weights


class Noise(enum.Enum):
    UNIFORM = 1

    @property
    def sample(self):
        return np.random.rand() * self.value


def _enum_property(x):
    return x + Noise.UNIFORM.sample


def _draw_as_a_callback(x):
    return x * float(scipy.integrate.fixed_quad(np.random.normal, 0, 1)[0])


@COMPILERS
@pytest.mark.parametrize("f", [_random_matrix, _class_body, _enum_property, _draw_as_a_callback])
def test_compiling_draws_nothing(f, compiler):
    def twice(function):
        np.random.seed(0)
        return function(X), function(X), np.random.rand()

    assert_same(twice(compiler(f)), twice(f))


@pytest.mark.parametrize("make", [np.datetime64, lambda text: np.array([text], "M8[s]")])
def test_the_present_is_no_constant(make):
    with pytest.raises(nf.CaptureError, match="would run in Python"):
        nf.jit(lambda: make("now"), strict=True)()
    assert nf.jit(lambda: np.datetime64("2020-02-03"), strict=True)() == np.datetime64("2020-02-03")


def test_a_warning_on_a_path_that_is_not_taken_is_not_issued():
    def f(x):
        return np.mean(()) if x[0] < 0 else x[0]

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert nf.jit(f)(X) == whole_graph(f)(X) == 1


def _deprecated(level):
    warnings.warn("old", FutureWarning, stacklevel=level)


@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_warning_names_the_users_line(level):
    def f(x):
        if x[0] > 0:
            _deprecated(level)
        return x

    def issued(function):
        with warnings.catch_warnings(record=True, action="always", category=FutureWarning) as log:
            function(X)
        return [(item.filename, item.lineno) for item in log]

    assert issued(whole_graph(f)) == issued(f)


@COMPILERS
def test_a_log_record_names_the_users_line(compiler, caplog):
    def f(x):
        logging.getLogger("effects").warning("%.1f", x.sum())

    f(X), compiler(f)(X)
    want, got = ((r.pathname, r.lineno, r.funcName, r.message) for r in caplog.records)
    assert got == want


@COMPILERS
def test_filters_last_for_their_block(compiler):
    def f(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.warn("hidden", FutureWarning, stacklevel=1)
        warnings.warn("shown", FutureWarning, stacklevel=1)

    with warnings.catch_warnings(record=True, action="always", category=FutureWarning) as log:
        before = list(warnings.filters)
        compiler(f)(X)
        assert warnings.filters == before
    assert [str(item.message) for item in log] == ["shown"]


def test_a_block_that_ignores_warnings_is_native_and_one_that_raises_them_is_obeyed():
    def f(x, action):
        with warnings.catch_warnings():
            warnings.simplefilter(action, RuntimeWarning)
            return np.nanmean(x)

    check(f, X, "ignore")
    with pytest.raises(RuntimeWarning):
        nf.jit(f)(X * np.nan, "error")


@pytest.mark.filterwarnings("error::numfuse.HostCallWarning")
def test_output_and_progress_bars_give_no_warning():
    tqdm = pytest.importorskip("tqdm").tqdm

    def f(x, log):
        for step in tqdm(range(3), disable=True):
            x = x * 2
            print(step, log, f"{x[0]:.1f}")
            log.info("step %d", step)
            warnings.warn("slow", FutureWarning, stacklevel=1)
        return x

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert_same(nf.jit(f)(X, logging.getLogger("effects")), X * 8)


@pytest.mark.parametrize(
    ("call", "values"),
    [
        (lambda x: np.emath.sqrt(x), (X, -X)),
        (lambda x: scipy.linalg.sqrtm(np.diag(x)), (X, -X)),
        (lambda x: random.Random(int(x[0])).choice([1, 2.5, "three"]), (X, X + 4, X - 1)),
    ],
)
def test_a_result_whose_type_depends_on_the_data(call, values):
    def f(x):
        return call(x), np.sin(np.outer(np.tile(x, 200), np.tile(x, 200))).sum()

    fast = nf.jit(f)
    for x in values:
        agree(fast, f, x)


def test_a_listed_call_is_lent_its_arrays():
    x, fast = np.ones(1_000_000), whole_graph(lambda x, rng: rng.choice(x))
    rng = np.random.default_rng(0)
    fast(x, rng)
    tracemalloc.start()
    try:
        assert fast(x, rng) == 1
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
    finally:
        tracemalloc.stop()


RATES = np.ones(3)
GAIN = 1.0


def _decay(t):
    return GAIN * RATES.sum() * t


def _sets_array(x):
    RATES[:] = x
    return float(scipy.integrate.quad_vec(_decay, 0, 1)[0])


def _sets_global(x):
    global GAIN
    GAIN = x.sum()
    return float(scipy.integrate.quad_vec(_decay, 0, 1)[0])


def _declares(x):
    RATES[:] = x
    return nf.host_call(_decay, x[0], 0.5)


@pytest.mark.parametrize("f", [_sets_array, _sets_global, _declares])
def test_python_may_not_reach_what_a_whole_graph_changes(f, monkeypatch):
    monkeypatch.setitem(globals(), "RATES", np.ones(3))
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    with pytest.raises(nf.CaptureError, match="can reach what the compiled code uses"):
        whole_graph(f)(X)
    assert_same(nf.jit(f)(X), f(X))


def test_a_whole_graph_may_not_share_memory_with_a_library_object():
    matrix = scipy.sparse.bsr_array(np.eye(3))

    def f(entries, x):
        entries[:] = x
        return float((matrix @ x).sum())

    assert whole_graph(f)(np.ones(3), X) == 6
    with pytest.raises(nf.CaptureError, match=r"declare it with `nf\.host`"):
        whole_graph(f)(matrix.data.ravel(), X)


def test_a_transform_may_call_python_that_reaches_nothing_of_its_own():
    def f(x):
        return (x**2).sum() * float(scipy.integrate.quad_vec(_decay, 0, 1)[0])

    assert_same(nf.grad(f)(X), 3 * X)


def test_a_librarys_python_source_is_captured():
    def f(x):
        return np.polynomial.chebyshev.chebval(x, [1.0, 2.0, 3.0]).sum()

    check(f, X)
    assert_same(nf.grad(f)(X), 2 + 12 * X)
    check(lambda x: scipy.integrate.cumulative_trapezoid(x) + scipy.integrate.simpson(x), X)
    check(lambda x: colorsys.rgb_to_yiq(x, x * 2, x * 3), X)


def test_a_library_function_that_cannot_be_captured_is_named_at_the_users_line():
    def f(x):
        return scipy.linalg.hessenberg(np.outer(x, x))

    with pytest.raises(nf.CaptureError, match="hessenberg` would run in Python") as caught:
        nf.jit(f, strict=True)(X)
    assert caught.value.where.line == f.__code__.co_firstlineno + 1


def test_what_a_library_function_warns_of_is_issued_when_it_runs():
    fast = nf.jit(lambda x: np.polynomial.polynomial.polyfit(x, x, 2))
    fast(X)
    with pytest.warns(np.exceptions.RankWarning):
        fast(np.ones(3))


def test_a_number_that_is_saved_and_loaded_has_no_derivative(tmp_path):
    def f(x):
        np.save(tmp_path / "x.npy", x)
        return x.sum() * float(np.load(tmp_path / "x.npy")[0])

    with pytest.raises(nf.CaptureError, match="cannot differentiate through"):
        nf.grad(f)(X)


def test_the_attributes_of_a_librarys_object_are_inputs():
    def sweep(matrix, x):
        for row in range(matrix.shape[0]):
            for at in range(matrix.indptr[row], matrix.indptr[row + 1]):
                x[row] += matrix.data[at] * x[matrix.indices[at]]
                matrix.data[at] *= 2

    fast = nf.jit(sweep, strict=True)
    for scale in range(1, 7):
        want, got = ((scipy.sparse.csr_array(np.tri(3) * scale), X.copy()) for _ in range(2))
        sweep(*want), fast(*got)
        assert_same((got[0].data, got[1]), (want[0].data, want[1]))
    assert fast.cache_info().compiles == 1


def test_a_method_that_only_reads_a_librarys_object_is_captured():
    series = np.polynomial.Polynomial([1.0, 2.0, 3.0])
    slope = nf.grad(lambda x: series(x).sum() * series.degree())
    assert_same(slope(X), 4 + 12 * X)
    series.coef = np.array([0.0, 5.0])
    assert_same(slope(X), np.full(3, 5.0))


@COMPILERS
def test_an_attribute_that_python_assigns_to_is_read_again(compiler):
    class Worker(threading.Thread):
        def advance(self):
            self.count += 1

    def f(worker, x):
        before = worker.count
        worker.advance()
        return x * int(before) * int(worker.count)

    worker, fast = Worker(), compiler(f)
    worker.count = 1
    assert_same((fast(worker, X), fast(worker, X)), (X * 2, X * 6))


def test_an_estimators_attributes_are_numbers():
    base = pytest.importorskip("sklearn.base")

    class Ridge(base.BaseEstimator):
        def __init__(self, alpha=0.5):
            self.alpha = alpha

        def penalty(self, w):
            return self.alpha * np.sum(w * w)

    assert_same(nf.grad(Ridge().penalty)(X), X)
    assert_same(nf.jit(lambda model, x: x * model.get_params()["alpha"])(Ridge(2.0), X), 2 * X)
