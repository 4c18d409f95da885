"""NumPy's floating-point error modes are obeyed, around a call and inside it."""

import functools
import io
import sys
import warnings

import numpy as np
import pytest
from harness import agree, whole_graph

import numfuse as nf
from numfuse.dispatch.native.error_state import loud_bits

GOOD, BAD = np.array([1.0, 2.0]), np.array([1.0, 0.0])
DEBUG = False


@pytest.fixture(autouse=True)
def restored_modes():
    with np.errstate():
        yield


def hidden(x):
    """Its division by zero leaves no trace in the result."""
    return np.minimum(1 / x, 5)


def warm(fast, *args):
    for _ in range(5):
        fast(*args)
    return fast


def python_frames(function, *args):
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return frames


def test_a_warm_call_raises_with_one_warning_and_then_is_native_again():
    fast = warm(nf.jit(hidden), BAD)
    with np.errstate(divide="raise"), pytest.warns(nf.HostCallWarning) as caught:
        for _ in range(3):
            with pytest.raises(FloatingPointError, match="divide by zero"):
                fast(BAD)
        assert fast(GOOD).tolist() == [1, 0.5]
    (warning,) = caught
    assert warning.filename == __file__
    assert "divide='raise'" in str(warning.message) and "np.isfinite" in str(warning.message)
    assert loud_bits()
    for mode in ("ignore", "warn"):
        with np.errstate(all=mode):
            assert not python_frames(fast, BAD)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_modes_that_call_log_and_print(capfd):
    fast, calls, log = warm(nf.jit(hidden), BAD), [], io.StringIO()
    with np.errstate(divide="call", call=lambda *given: calls.append(given)):
        fast(BAD)
    with np.errstate(divide="log", call=log):
        fast(BAD)
    with np.errstate(divide="print"):
        fast(BAD)
    assert calls == [("divide by zero", 1)]
    assert "divide by zero" in log.getvalue()
    assert "divide by zero" in "".join(capfd.readouterr())
    with np.errstate(under="raise"), pytest.raises(FloatingPointError, match="underflow"):
        fast(np.array([1.7e308, 1.0]))


def in_a_block(x):
    x[0] += 1
    with np.errstate(divide="raise"):
        return hidden(x)


def caught_inside(x):
    total = 0.0
    for item in x:
        try:
            with np.errstate(all="raise"):
                total += hidden(item)
        except FloatingPointError:
            total -= 100
    return total


def on_a_branch(x):
    with np.errstate(divide="raise" if x[0] > 0 else "ignore"):
        return hidden(x)


def be_strict():
    return np.seterr(all="raise")


def set_by_a_helper(x):
    old = be_strict()
    try:
        return hidden(x)
    finally:
        np.seterr(**old)


def set_by_a_host_function(x):
    with np.errstate():
        nf.host(be_strict)()
        return hidden(x)


def in_a_generator(x):
    def items():
        with np.errstate(divide="raise"):
            yield from (hidden(item) for item in x)

    return sum(items())


def decorated_inside(x):
    @np.errstate(divide="raise")
    def inner():
        return hidden(x)

    return inner()


class Model:
    @np.errstate(divide="raise")
    def step(self, x):
        x[0] += 1
        return hidden(x)


decorated = np.errstate(divide="raise")(hidden)
unsourced = {"np": np, "hidden": hidden}
exec("def f(x):\n with np.errstate(divide='raise'):\n  return hidden(x)", unsourced)
INSIDE = [
    *(in_a_block, caught_inside, on_a_branch, set_by_a_helper, in_a_generator, decorated_inside),
    *(set_by_a_host_function, decorated, Model().step, unsourced["f"]),
    *(lambda x: decorated(x) + 1, lambda x: Model().step(x), lambda x: nf.jit(in_a_block)(x)),
]


@pytest.mark.parametrize("function", INSIDE)
def test_modes_set_inside(function):
    fast = nf.jit(function)
    with pytest.warns(nf.HostCallWarning, match="runs in Python") as caught:
        outcomes = [outcome(fast, x) for x in (GOOD, BAD, GOOD, BAD)]
    assert sum(f"`{function.__name__}`" in str(one.message) for one in caught) == 1
    with nf.disable_jit():
        assert outcomes == [outcome(function, x) for x in (GOOD, BAD, GOOD, BAD)]
    with pytest.raises(nf.CaptureError, match="detects no floating-point errors"):
        nf.jit(function, strict=True)(GOOD.copy())


def outcome(function, x):
    x = x.copy()
    try:
        return np.asarray(function(x)).tolist(), x.tolist()
    except FloatingPointError as error:
        return str(error), x.tolist()


def test_the_warning_names_the_block_and_capture_is_not_repeated(monkeypatch):
    fast = nf.jit(in_a_block)
    with pytest.warns(nf.HostCallWarning) as caught:
        fast(GOOD.copy())
    assert caught[0].lineno == in_a_block.__code__.co_firstlineno + 2
    monkeypatch.setattr("numfuse.api.specialiser.capture", None)
    assert fast(GOOD.copy()).tolist() == [0.5, 0.5]


def test_a_global_that_turns_the_modes_off_brings_compiled_code_back(monkeypatch):
    @nf.jit
    def fast(x):
        with np.errstate(divide="raise" if DEBUG else "ignore"):
            return hidden(x)

    monkeypatch.setitem(globals(), "DEBUG", True)
    with pytest.warns(nf.HostCallWarning), pytest.raises(FloatingPointError):
        fast(BAD)
    monkeypatch.setitem(globals(), "DEBUG", False)
    assert fast(BAD).tolist() == [1, 5]
    assert fast.cache_info().compiles == 1


def test_strict_refuses_around_the_call():
    fast = warm(nf.jit(hidden, strict=True), BAD)
    with np.errstate(all="raise"), pytest.raises(nf.CaptureError, match="strict=True"):
        fast(GOOD)


def test_quiet_decorators_compile():
    quiet = np.errstate(divide="ignore")(hidden)
    agree(nf.jit(lambda x: quiet(x) + 1, strict=True), lambda x: quiet(x) + 1, BAD)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_host_calls_see_the_modes_of_their_block():
    def modes(x):
        with np.errstate(all="ignore", over="warn"):
            with np.errstate(under="warn"):
                inner = np.geterr()
            middle = np.geterr()
        return inner, middle, np.geterr(), x + 1

    fast = whole_graph(modes)
    assert fast(GOOD)[:3] == modes(GOOD)[:3]
    assert fast.cache_info().compiles == 1


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_quiet_modes_are_saved_and_restored_by_compiled_code():
    def quietly(x):
        old = np.seterr(all="ignore")
        y = hidden(x)
        np.seterr(**old)
        return y, old

    fast, before = whole_graph(quietly), np.geterr()
    assert fast(BAD)[1] == before == np.geterr()
    assert fast.cache_info().compiles == 1


def log_sum(x):
    return np.log(x).sum() + np.float32(1e-30) * np.float32(1e-30)  # The constant underflows.


WHOLE = {
    "grad": lambda: nf.grad(log_sum),
    "jit of grad": lambda: nf.jit(nf.grad(log_sum), strict=True),
    "vmap": lambda: nf.vmap(log_sum),
    "jvp": lambda: lambda x: nf.jvp(log_sum, (x,), (GOOD,)),
    "compiled": lambda: nf.jit(log_sum).lower(GOOD).compile(),
    "mesh": lambda: nf.jit(log_sum, mesh=nf.Mesh({"x": 2}), in_shardings=nf.P("x")),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_graph_checks_its_result(name):
    np.seterr(all="raise")
    with warnings.catch_warnings(action="error"):
        function = warm(WHOLE[name](), GOOD)
        with pytest.raises(FloatingPointError, match="infinity"):
            function(BAD)
        np.seterr(divide="ignore", over="ignore")
        function(BAD)


def test_a_whole_graph_checks_what_it_stores_but_not_what_it_reads():
    def update(state, x):
        state["mean"] = np.sqrt(x - 1).mean()
        state["sum"] += np.log(x)

    state = {"unread": np.full(2, np.nan), "mean": np.float64(0), "sum": np.zeros(2)}
    run, calls = functools.partial(nf.jit(update).lower(state, GOOD).compile(), state), []
    with np.errstate(all="call", call=lambda error, _: calls.append(error)):
        run(GOOD)
        assert not calls
        run(BAD)
    assert sorted(calls) == ["divide by zero", "invalid value"]


def test_residuals_are_no_results():
    np.seterr(all="raise")
    value, pullback = nf.vjp(lambda x: np.arctan(1 / x), BAD)
    assert np.allclose(value, [np.pi / 4, np.pi / 2])
    with pytest.raises(FloatingPointError, match="NaN"):
        pullback(np.array([np.nan, 1]))
