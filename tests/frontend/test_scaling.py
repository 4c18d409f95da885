"""Deep and long programs are captured with polynomial work, and without deep recursion."""

import importlib.util

import numpy as np
import pytest

import numfuse as nf
from numfuse.frontend import program
from numfuse.ir import dims

X = np.arange(100.0)


@pytest.fixture
def define(tmp_path):
    def define(*lines):
        path = tmp_path / f"module{len(list(tmp_path.iterdir()))}.py"
        path.write_text("\n".join(["import numpy as np", *lines, ""]))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.f

    return define


@pytest.fixture
def captured(monkeypatch):
    """Checks a function against Python, and gives the program that was captured."""
    made, attempt = [], program._attempt
    monkeypatch.setattr(program, "_attempt", lambda *args: made.append(attempt(*args)) or made[-1])

    def captured(function, *args):
        fast = nf.jit(function, strict=True, backend="reference")
        np.testing.assert_equal(fast(*args), function(*args))
        return made[-1]

    return captured


def nested(depth, before, head, body, after):
    lines = ["def f(x):", " total = 0; a = b = 0; y = x * 1; found = []"]
    for level in range(depth):
        lines += [" " * (level + 1) + line.format(level) for line in (*before, *head)]
    lines.append(" " * (depth + 1) + body)
    for level in reversed(range(depth)):
        lines += [" " * (level + 1) + line.format(level) for line in after]
    return [*lines, " return total, a, y, found"]


FOR = "for i{0} in range(int(x[0])):"
NESTS = {
    "for": ([], [FOR], "total += x[i0]", []),
    "while": (["i{0} = 0"], ["while i{0} < x[0]:", " i{0} += 1"], "total += x[0]", []),
    "widening": ([], [FOR], "a = b; b = total; total = total + x[0]", []),
    "writing": ([], [FOR], "y[i0] += 1", []),
    "temporaries": (["t{0} = np.zeros(2)"], [FOR, " t{0}[0] += 1"], "pass", ["total += t{0}[0]"]),
    "appending": ([], [FOR], "found.append(x[i0])", []),
    "raising": ([], ["if x[0] > -{0}:"], "total += x[0]", ["else: raise ValueError"]),
}


@pytest.mark.parametrize("kind", NESTS)
def test_nesting_takes_polynomial_work(define, captured, kind):
    shallow, deep = (
        captured(define(*nested(depth, *NESTS[kind])), np.ones(2)).decisions for depth in (5, 10)
    )
    assert deep.attempts == shallow.attempts and deep.work < 8 * shallow.work


@pytest.mark.parametrize(
    "step",
    ["if x[{0}] > 3: text += 'fault {0};'", "text = 'a' + text if x[{0}] > 8 else text + 'b'"],
)
def test_text_built_by_branches_takes_polynomial_work(define, captured, step):
    def work(count):
        steps = [" " + step.format(at) for at in range(count)]
        return captured(define("def f(x):", " text = ''", *steps, " return text"), X).decisions.work

    assert work(16) < 5 * work(8)


def test_a_few_dozen_texts_are_still_used_natively(define, captured):
    steps = [f" if x[{at}] > 3: text += 'fault {at};'" for at in range(6)]
    captured(define("def f(x):", " text = ''", *steps, " return len(text) if text else -1"), X)


@pytest.mark.parametrize("key", ["k:", ":-k", "k : k + 90", "::2", "::k", "len(x) // 9 :"])
def test_slices_of_slices_keep_their_sizes_small(define, captured, key):
    function = define("def f(x, k):", " x = x[x >= 0]", *[f" x = x[{key}]"] * 10, " return x")
    graph = captured(function, X, 2).graph
    assert sum(1 for _ in dims.symbols(graph.results[0].shape[0])) < 100


def test_slices_of_slices_compile(define):
    function = define("def f(x, k):", *[" x = x[k:]"] * 8, " return x * 2")
    fast = nf.jit(function, strict=True)
    for k in (2, 0, -7, 30):
        np.testing.assert_equal(fast(X, k), function(X, k))


EDGES = range(150)
DEEP = {
    "sum": [" return " + " + ".join(["2 * x"] * 1200)],
    "horner": [" return " + "1 + x / 99 * (" * 150 + "x" + ")" * 150],
    "methods": [" return x" + ".clip(0, 50)" * 400],
    "order": [" it = iter(range(400))", " return x" + " * 0.5 + next(it)" * 400],
    "nested function": [" def g(y): return " + " - ".join(["y"] * 1200), " return g(x)"],
    "returns": [*(f" if x[70] < {n}: return x * {n}" for n in EDGES), " return -x"],
    "elif": [
        " if x[70] < 0: y = x",
        *(f" elif x[70] < {n}: y = x * {n}" for n in EDGES),
        " else: y = -x",
        " return y",
    ],
    "elif returns": [
        " if x[70] < 0: return x",
        *(f" elif x[70] < {n}: return x * {n}" for n in EDGES),
        " else: return -x",
    ],
    "or": [" return " + " or ".join(f"x[70] == {n}" for n in EDGES)],
    "conditionals": [" return " + "".join(f"{n}.5 if x[70] < {n} else " for n in EDGES) + "0.5"],
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_syntax_compiles(define, kind):
    function = define("def f(x):", *DEEP[kind])
    fast = nf.jit(function, strict=True, backend="reference")
    for x in (X, X - 71, X - 39, X - 38, X + 79, X + 80):
        np.testing.assert_equal(fast(x), function(x))
