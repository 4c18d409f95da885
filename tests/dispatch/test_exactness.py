"""Fine points in which a compiled function could differ from the plain one without a word."""

import enum
import inspect
import itertools
import sys
import time
import types

import numpy as np
import pytest
from harness import agree

import numfuse as nf
from numfuse.dispatch.breaks import heat, payoff
from numfuse.dispatch.compounding import compounding

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.linspace(0.1, 1, 8)
WARM = 6  # Calls, after which a guard program serves the next.


@pytest.fixture(autouse=True)
def every_region_pays(monkeypatch):
    monkeypatch.setattr(heat, "_HOT", 0)
    monkeypatch.setattr(payoff, "check", lambda *args, **kwargs: 0.0)


def jit(function, **options):
    return nf.jit(function, backend="reference", **options)


def collides(x):
    made = set()
    for key in (7, 15, 23):
        made.add(key)
    return made, list(made)


def literal(x):
    return {7, 15, 23, -2, 39}, [*{7, 15, 23, 31}]


def shrinks(x):
    made = {key * 7 for key in range(30)}
    for key in range(27):
        made.discard(key * 7)
    return made, list(made)


def chosen_set(x):
    made = {key * 8 + 7 for key in range(3)} if x[0] > 0 else {7 + key * 8 for key in range(3)}
    return made, list(made)


@pytest.mark.parametrize("function", [collides, literal, shrinks, chosen_set])
def test_a_set_comes_back_in_pythons_order(function):
    fast = jit(function, strict=function in (collides, literal))
    for _ in range(3):
        assert list(map(list, fast(X))) == list(map(list, function(X)))


def test_members_are_added_to_the_callers_set_in_order():
    def add(held):
        held.add(15)
        held.add(7)

    jit(add)(got := set()), add(want := set())
    assert list(got) == list(want)


class Stop(Exception):
    pass


def always_handles(x, at):
    try:
        raise Stop("first")
    except Stop:
        if x[0] > 0:
            raise ValueError("second")  # noqa: B904


def handles_a_raise(x, at):
    try:
        if x[0] > 0:
            raise Stop("first")
    except Stop:
        raise ValueError("second") from None


def handles_a_check(x, at):
    try:
        return x[at]
    except IndexError:
        raise Stop("second")  # noqa: B904


def fails_a_check(x, at):
    try:
        if x[0] > 0:
            raise Stop("first")
    except Stop:
        return x[at]


def handles_one_of_two(x, at):
    try:
        if x[0] < 0:
            raise Stop("negative")
        if x[0] > 0:
            raise Stop(at)
    except Stop:
        raise ValueError("second")  # noqa: B904


def has_handled(x, at):
    try:
        x[at]
    except IndexError:
        at += 1
    return x[at]


def chain(function):
    with pytest.raises((ValueError, IndexError, Stop)) as caught:
        function(X, 99)
    error, links = caught.value, []
    while error:
        links.append((type(error), type(error) is Stop and error.args, error.__suppress_context__))
        error = error.__context__
    return links


@pytest.mark.parametrize(
    "function",
    [
        always_handles,
        handles_a_raise,
        handles_a_check,
        fails_a_check,
        handles_one_of_two,
        has_handled,
    ],
)
def test_an_exception_has_its_context(function):
    fast = nf.jit(function, strict=function is not handles_one_of_two)
    assert [chain(fast) for _ in range(WARM)] == [chain(function)] * WARM


def test_a_chosen_view_is_one_object_where_python_has_one():
    def choose(x, i, j):
        one, other = x[i : i + 2], x[i : i + 2]
        for at in range(j):
            one = x[at : at + 2]
            other = one if x[at] > 0.3 else x[at : at + 2]
            one += 0
            other += 0
        return one, other, one is other

    fast = nf.jit(choose, strict=True)
    for j in range(WARM):
        one, other, is_one = fast(X.copy(), 1, j)
        assert (one is other) is is_one is choose(X.copy(), 1, j)[2]


def test_a_view_that_joins_have_copied_is_one_object_too():
    def choose(x, flags):
        tail = x[1:]
        one = other = tail if flags[0] else x[:-1]
        if flags[1]:
            other = x[1:]
        return [tail, one, other]

    fast = nf.jit(choose, strict=True)
    for flags in map(np.array, itertools.product((0, 1), repeat=2)):
        got, want = (function(X, flags) for function in (fast, choose))
        assert [a is b for a in got for b in got] == [a is b for a in want for b in want]


def test_a_view_of_a_strided_argument_has_its_base():
    fast, whole = nf.jit(lambda x: x[::-1][1:], strict=True), X.copy()
    for view in [fast(whole[::-2]) for _ in range(WARM)]:
        assert view.base is whole and list(view) == list(whole[3::2])


def test_a_call_makes_the_checks_that_lower_does_not():
    def wait(job, x):
        while not job.stop:
            x += 1
            if x[0] > 5:
                break

    fast, job = jit(wait), types.SimpleNamespace(stop=False)
    fast.lower(job, X.copy())
    fast(job, X.copy())
    assert "flag" in fast._policy.refusal.message


def factorial(x, n):
    x[0], product = n, 1
    for i in range(2, n):
        product *= i
        x[product % len(x)] += 1
    return product


def fibonacci(x, n):
    x[0], a, b = n, 0, 1
    for _ in range(4 * n):
        a, b = b, a + b
    return a


def hashed(x, n):
    x[0], code = n, 1
    for i in range(n):
        code = (code * 31 + i) % (2**61 - 1)
    return code


def sifts(x, n):
    root = 0
    while (child := 2 * root + 1) < n:
        x[root], root = x[child], child


def counts(x, n):
    k = total = seed = 1
    for _ in range(n):
        k, total, seed = k + 1, total + k, (seed * 48271) % (2**31 - 1)
        x[0] = total + seed


@pytest.mark.parametrize("function", [factorial, fibonacci, hashed])
@pytest.mark.parametrize("size", [8, 10**5])
def test_a_compounded_int_may_outgrow_64_bits_in_a_warm_call(function, size):
    fast = nf.jit(function)
    for n in [5] * WARM + [40]:
        agree(fast, function, np.zeros(size), n)


@pytest.mark.parametrize("function", [sifts, counts])
def test_an_int_that_stays_small_does_not_compound(function):
    assert not compounding(jit(function).lower(X.copy(), 5)._stages.program.graph)


def test_an_overflow_that_has_happened_is_expected_from_then_on():
    def square(x, n):
        x[0] += 1
        return n * n

    fast = nf.jit(square)
    for n in [2**40] + [2] * WARM + [2**40]:
        agree(fast, square, np.zeros(2), n)


def test_inspect_knows_the_kind_of_function():
    def generator():
        yield

    async def coroutine():
        pass

    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.signature)
    for function, test in itertools.product((generator, coroutine, counts), tests):
        assert test(nf.jit(function)) == test(function)


def test_equal_strings_may_be_two_objects():
    fast, text = jit(lambda a, b: a is b), "some text"
    assert [fast(text, text), fast(text, text[:4] + text[4:])] == [True, False]


def test_a_private_class_keeps_its_name():
    class Owner:
        def make(self, x):
            class __Hidden:
                pass

            def __helper():
                pass

            return x + sys.getrecursionlimit(), __Hidden.__name__, __helper.__name__

    agree(jit(Owner.make), Owner.make, Owner(), X)


def test_a_change_of_name_is_seen():
    class Named:
        size: int

    @nf.jit
    def wrapper():
        pass

    colour, module = enum.Enum("Colour", "RED", module=__name__).RED, types.ModuleType("first")
    cases = [
        (lambda: repr(Named), Named, "__qualname__"),
        (lambda: f"{Named}", Named, "__module__"),
        (lambda: colour.name, colour, "_name_"),
        (lambda: repr(colour), colour, "_name_"),
        (lambda: module.__name__, module, "__name__"),
        (lambda: wrapper.__name__, wrapper, "__name__"),
    ]
    for number, (function, owner, name) in enumerate(cases):
        fast = jit(function)
        assert fast() == function()
        setattr(owner, name, f"name{number}")
        assert fast() == function()
    fast = jit(lambda: list(Named.__annotations__))
    assert fast() == ["size"]
    Named.__annotations__["more"] = float
    assert fast() == ["size", "more"]


def test_vars_of_a_class_with_a_mutable_attribute():
    class Settings:
        scales, weights = [2.0], np.ones(8)

    def scaled(x):
        return x * vars(Settings)["scales"][0] * Settings.__dict__["weights"], "scales" in vars(
            Settings
        )

    fast = jit(scaled, strict=True)
    for scale in (2.0, 3.0):
        Settings.scales[0] = Settings.weights[0] = scale
        agree(fast, scaled, X)


def test_an_inputs_dict_is_assigned():
    class Box:
        def __init__(self):
            self.old, self.kept = 1.0, 2.0

    def reset(box, x):
        box.__dict__ = {"new": x + box.old, "kept": 3.0}
        return box.kept

    for strict in (True, False):
        agree(jit(reset, strict=strict), reset, Box(), X)


@pytest.mark.filterwarnings("error::numfuse.HostCallWarning")
def test_a_clock_and_a_native_draw_need_no_warning():
    def timed(x, rng):
        return time.time() > 0, x + rng.normal()

    agree(jit(timed), timed, X, np.random.default_rng(0))
