"""`check`, `debug_nans` and `NUMFUSE_DUMP`."""

import copy
import sys
import traceback
from random import Random

import numpy as np
import pytest
from harness import BACKENDS, assert_same

import numfuse as nf
from numfuse.reports.copies import duplicate

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
CALLS = 0
TOTALS = np.zeros(3)


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr("numfuse.reports.measuring._MOST_RUNS", 3)


def slow(function, **options):
    return nf.jit(function, backend="reference", **options)


def test_check_agrees_and_leaves_the_arguments():
    def step(state, x):
        state["w"] -= 0.1 * np.tanh(x).sum(axis=0)
        state["t"] += 1
        state["log"].append(x.mean())
        return state["w"] @ x.T

    state = {"w": np.ones(50), "t": 0, "log": []}
    before, report = copy.deepcopy(state), nf.check(step, state, x=np.ones((40, 50)))
    assert report and report.agrees and report.max_error < 1e-12
    assert report.speedup == report.numpy_seconds / report.compiled_seconds > 0
    assert "step agrees with NumPy" in str(report) and "speed-up" in str(report)
    assert_same(state, before, exact=True)


def test_check_names_each_difference():
    def two_faced(x, out):
        out[2] = nf.is_compiling()
        wrong = np.nan if nf.is_compiling() else 1
        return {"near": x + 1e-13 * nf.is_compiling(), "nan": x * wrong, "type": wrong}

    report = nf.check(slow(two_faced), np.ones(3), np.zeros(4, int))
    assert not report and "DIFFERS" in str(report)
    assert report.differences == (
        "the result['nan'][0] is nan, where NumPy has 1.0 (3 of 3 elements differ)",
        "the result['type'] has type float, where NumPy has int",
        "out[2] is 1, where NumPy has 0 (1 of 4 elements differ)",
    )


def test_check_runs_inner_compiled_functions_as_numpy():
    inner = nf.jit(lambda x: x + nf.is_compiling())
    assert not nf.check(slow(lambda x: inner(x)), np.ones(3))


def test_copies_keep_overlaps_strides_and_flags():
    memory = np.arange(10.0)
    frozen = memory[::-2]
    frozen.flags.writeable = False
    front, (back, file) = duplicate((memory[:6], [frozen, sys.stdout]))
    front += 100
    assert back.tolist() == [9, 7, 105, 103, 101] and back.strides == (-16,)
    assert not back.flags.writeable and file is sys.stdout
    assert memory.tolist() == list(range(10))


def test_check_undoes_changes_to_globals_objects_and_generators():
    class Model:
        def __init__(self):
            self.steps, self.random = 0, np.random.default_rng(0)

        def __call__(self, x, random):
            global CALLS
            CALLS += 1
            self.steps += 1
            TOTALS[:] += x + self.random.normal() + random.normal() + np.random.rand()
            return TOTALS, CALLS + self.steps

    model, random, legacy = Model(), np.random.default_rng(1), np.random.get_state()[2]
    report = nf.check(slow(model), np.ones(3), random)
    assert report, report
    assert (CALLS, model.steps, TOTALS.tolist(), np.random.get_state()[2]) == (
        0,
        0,
        [0] * 3,
        legacy,
    )
    assert model.random.normal() == np.random.default_rng(0).normal()
    assert random.normal() == np.random.default_rng(1).normal()


def test_check_compares_and_undoes_a_global_that_is_only_written():
    def remember(x):
        global LAST
        LAST = x.sum() + nf.is_compiling()

    (difference,) = nf.check(slow(remember), np.ones(3)).differences
    assert difference == "LAST is 4.0, where NumPy has 3.0" and "LAST" not in globals()


def test_check_shares_what_cannot_be_copied():
    class Shapes:
        @staticmethod
        def double(x):
            return x * 2

        @classmethod
        def quadruple(cls, x):
            return cls.double(Shapes.double(x))

    assert nf.check(slow(lambda x, shapes: shapes.quadruple(x)), np.ones(3), Shapes())


def test_check_rewinds_every_kind_of_generator():
    legacy, python = np.random.RandomState(0), Random(0)
    report = nf.check(slow(lambda x: x + legacy.rand() + python.random()), np.ones(3))
    assert report, report
    assert (legacy.rand(), python.random()) == (np.random.RandomState(0).rand(), Random(0).random())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_allows_for_cancellation_and_for_no_more(dtype):
    def residue(x, fault):
        x = x[::-1] if nf.is_compiling() else x  # As a reordered sum would.
        return {"means": (x - x.mean(axis=0)).mean(axis=0) + fault * nf.is_compiling()}

    fast, x = slow(residue), np.random.default_rng(0).normal(size=(40, 300)).astype(dtype)
    report = nf.check(fast, x, 0.0)
    assert report and "wider floats" in str(report)
    assert not nf.check(fast, x, 100 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("prints", [False, True])
def test_check_judges_a_small_element_by_its_own_size(dtype, prints, always_pays):
    def sums(x):
        if prints:
            print(x[0, 0])
        totals = np.sqrt(x).sum(axis=1)
        totals[1] *= 1 + nf.is_compiling()
        return totals + nf.is_compiling() * np.spacing(totals)

    x = np.array([[1.1, 1.3]], dtype) * [[np.finfo(dtype).max / 2], [np.finfo(dtype).tiny]]
    (difference,) = nf.check(slow(sums), x).differences
    assert difference.startswith("the result[1] is") and "1 of 2" in difference


def test_check_allows_each_element_its_own_cancellation():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(120, 120)))[0].astype(np.float32)

    def residues(count):
        waves = np.sin(np.arange(count)[:, None] * np.linspace(0, 2 * np.pi, 200))
        return basis.T @ basis, waves.sum(axis=1)

    report = nf.check(nf.jit(residues), 50)
    assert report and "other rounding" in str(report), report


def test_check_makes_a_host_call_once_on_each_side(capsys):
    def noisy(x):
        print("here")
        return x

    report = nf.check(slow(noisy), np.ones(3))
    assert capsys.readouterr().out == "here\nhere\n" and "happened twice" in str(report)


def test_check_compares_exceptions():
    def pick(x, i):
        return x[i[0] * (1 if nf.is_compiling() else i[1])]

    both = nf.check(slow(pick), np.ones(3), np.array([5, 1]))
    assert both and "Both raise IndexError" in str(both)
    (difference,) = nf.check(slow(pick), np.ones(3), np.array([5, 0])).differences
    assert "raises IndexError" in difference and difference.endswith("where NumPy returns")


def test_check_of_a_transform_uses_the_interpreter():
    report = nf.check(nf.grad(lambda x: np.sin(x).sum()), np.ones(5))
    assert report and "interpreted" in str(report)


def test_check_needs_real_arrays():
    with pytest.raises(TypeError, match="rather than ArraySpecs"):
        nf.check(np.sin, nf.ArraySpec(3, float))


def decay(x, steps):
    safe = np.where(x > 0, np.log(x), 0)
    for _ in range(steps):
        x -= 1
        safe = safe + np.sqrt(x + 3)
    return (safe * 2).sum()


@pytest.mark.parametrize("backend", BACKENDS)
def test_debug_nans_names_the_line_that_made_the_first(backend):
    fast = nf.jit(decay, backend=backend, debug_nans=True)
    for _ in range(5):  # The NaN that `where` drops is no fault.
        assert np.isfinite(fast(np.array([-1.0, 4.0]), 2))
    with pytest.raises(FloatingPointError, match=r"by `sqrt` at test_debugging.py:\d+") as caught:
        fast(np.array([-1.0, 4.0]), 3)
    assert traceback.extract_tb(caught.tb)[-1].line == "safe = safe + np.sqrt(x + 3)"


def test_debug_nans_sees_written_arguments_and_inputs():
    def divide(params, y):
        params["w"] /= y

    fast = slow(divide, debug_nans=True)
    with pytest.raises(FloatingPointError, match="made by `divide`"):
        fast({"w": np.array([0.0, 1, np.nan])}, np.array([0.0, 1, 1]))
    with pytest.raises(FloatingPointError, match=r"came in with `params\['w'\]`"):
        fast({"w": np.array([0.0, 1, np.nan])}, np.ones(3))
    with pytest.raises(FloatingPointError, match=r"came in with `y`"):
        fast({"w": np.ones(3)}, np.nan)
    with pytest.raises(FloatingPointError, match="came in with `x`"):  # These only spread it.
        slow(lambda x: np.cumsum(x @ x, axis=0), debug_nans=True)(np.diag([np.nan, 1]))


def prefilled(x):
    out = np.full(len(x), np.nan)
    for i in range(len(x)):
        out[i] = np.sqrt(x[i] - 1)
    return out


def chosen(x):
    return np.where(x > 1, np.log(x - 1), np.sqrt(x - 1))


def sliced(x):
    both = np.concatenate([np.log(x - 1), np.sqrt(x - 1)]).reshape(2, -1)
    return (both @ np.ones(len(x)))[1]


def masked(x):
    return (np.log(2 - x) + np.sqrt(x - 1))[:2]


@pytest.mark.parametrize("function", [prefilled, chosen, sliced, masked])
def test_debug_nans_does_not_blame_an_earlier_nan_that_is_dropped(function):
    with pytest.raises(FloatingPointError, match="made by `sqrt`"):
        slow(function, debug_nans=True)(np.arange(4.0))


def test_debug_nans_never_repeats_a_host_call(capsys):
    def noisy(x):
        print("here")
        x *= 2
        return np.log(x)

    fast, x = nf.jit(noisy, debug_nans=True), np.array([0.5])
    assert fast(x).tolist() == [0] and x.tolist() == [1]
    with pytest.raises(FloatingPointError, match="`log`"):
        fast(-x)
    assert capsys.readouterr().out == "here\nhere\n"


def test_debug_nans_in_a_gradient():
    def norm(x):
        return np.sqrt((x * x).sum() - 1)

    with pytest.raises(FloatingPointError, match=r"np.sqrt\("):
        slow(nf.grad(norm), debug_nans=True)(np.zeros(3))


def test_debug_nans_on_a_mesh():
    mesh, x, split = nf.Mesh({"data": 2}), np.array([1.0, -1.0]), nf.P("data")
    with pytest.raises(FloatingPointError, match="made by `log`"):
        slow(lambda x: np.log(x), mesh=mesh, in_shardings=split, debug_nans=True)(x)
    mapped = nf.shard_map(lambda x: np.log(x), mesh=mesh, in_specs=split, out_specs=split)
    with pytest.raises(FloatingPointError, match="cannot be followed through `shard_map`"):
        slow(mapped, debug_nans=True)(x)


def test_dump_writes_every_pass_even_when_the_code_is_cached(tmp_path, monkeypatch):
    def twice(x):
        return np.exp(x).T.T + np.exp(x)

    nf.jit(twice)(np.ones((3, 2)))
    monkeypatch.setenv("NUMFUSE_DUMP", str(tmp_path / "new"))
    nf.jit(twice)(np.ones((3, 2)))
    files = sorted((tmp_path / "new").iterdir())
    passes = [file.stem.rpartition("-")[2] for file in files]
    texts = dict(zip(passes, (file.read_text() for file in files), strict=True))
    landmarks = ["capture", "inline", "simplify", "optimized", "lower", "repack", "plan_memory"]
    assert [name for name in passes if name in landmarks] == landmarks
    assert all(texts[name].startswith("graph twice(") for name in passes[: passes.index("lower")])
    lowered = nf.jit(twice).lower(np.ones((3, 2)))
    assert texts["optimized"] == lowered.as_text("optimized")
    assert texts["plan_memory"].startswith(lowered.as_text("loops"))
