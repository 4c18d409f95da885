"""`explain`, and the warning for a function that keeps recompiling."""

import inspect
import warnings

import numpy as np
import pytest

import numfuse as nf
from numfuse.loops.ir.reasons import Apart, StoreReason

pytestmark = pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
X = np.ones((64, 100))
SCALE = 2.0


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = (at for at, line in enumerate(lines, first) if text in line)
    return f"test_explain.py:{number} "


def section(text, title):
    return next(part for part in text.split("\n\n") if part.startswith(title))


def test_the_lines_of_each_kernel_and_why_the_next_is_apart():
    def normalise(x):
        shifted = x - 1
        e = np.exp(shifted)
        total = e.sum()
        return e / total

    first, second = section(nf.jit(normalise).explain(X), "Kernels").split("  k2:")
    for text in ("x - 1", "np.exp", "e.sum()"):
        assert line_of(normalise, text) in first and line_of(normalise, text) not in second
    assert line_of(normalise, "e / total") in second
    assert f"not fused with k2: {Apart.WAITS.value}" in first


def neighbours(x):
    y = np.exp(x)
    return y[1:] + y[:-1]


def reversed_rows(x):
    y = np.exp(x)
    return y + y[::-1]


@pytest.mark.parametrize(
    "function, reasons",
    [
        (lambda x: np.exp(x) @ x.T, ["a matrix product reads its operands from memory"]),
        (lambda x: x - x.sum(axis=0), [Apart.TOTAL.value, StoreReason.REDUCTION.value]),
        (lambda x: np.sort(np.exp(x)), ["a library routine"]),
        (neighbours, [Apart.SHAPES.value, StoreReason.SHARED.value]),
        (reversed_rows, [Apart.NEIGHBOURS.value]),
    ],
)
def test_reasons(function, reasons):
    text = nf.jit(function).explain(X)
    assert all(reason in text for reason in reasons), text


def test_loops_that_are_unrolled_kept_and_turned_into_kernels():
    def model(x, layers, out):
        for layer in layers:
            x = np.tanh(x * layer)
        for i in range(2):
            x = x + layers[i]
        for _ in range(500):
            x = x / x.sum()
        for j in range(64):
            out[j] = x[j, 0] + 1

    text = section(nf.jit(model).explain(X, [X[0], X[1], X[2]], np.ones(64)), "Loops")
    lines = text.splitlines()[1:]
    fates = dict(zip(lines[::2], lines[1::2], strict=True))

    def fate(source):
        return next(fate for head, fate in fates.items() if line_of(model, source) in head)

    assert "unrolled into 3 copies, because it runs over a list" in fate("for layer")
    assert "unrolled into 2 copies" in fate("for i in") and "`i`" in fate("for i in")
    assert line_of(model, "layers[i]") in fate("for i in")
    assert "stays a loop: 500 trips" in fate("range(500)")
    assert "became kernel" in fate("for j in")


def test_copies_and_host_calls(capsys, always_pays):
    def shift(x, y):
        x[:10] = x[5:15] * 2
        for i in range(3):
            print(x[i])
        return y.T.copy()

    text = nf.jit(shift).explain(np.ones(1000), X)
    assert line_of(shift, "y.T.copy()") in section(text, "Copies")
    assert "copies 51.2 kB" in section(text, "Copies")
    assert line_of(shift, "print") in section(text, "Host calls")
    assert "`print` is called in Python 3 times" in text
    assert capsys.readouterr().out == ""


def test_a_method_and_a_gradient():
    class Model:
        @nf.jit
        def predict(self, x):
            return np.tanh(x)

    assert "tanh over [64,100]" in Model().predict.explain(X)
    assert "cos" in nf.grad(lambda x: np.sin(x).sum()).explain(X)


def step(params, x, mode="sum", axis=0):
    return getattr(x * params["w"] * SCALE, mode)(axis=axis)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"x": np.ones((5, 3))}, "`x` changed from float64[2, 3] to float64[5, 3]"),
        ({"x": np.ones((3, 2)).T}, "`x` has other strides"),
        ({"params": {"w": np.ones(3, "f")}}, "`params['w']` changed from float64[3] to float32[3]"),
        ({"params": {"w": 1.0}}, "`params['w']` changed from float64[3] to float"),
        ({"params": {"w": 1, "b": 1}}, "`params['w']` changed from float64[3] to int"),
        ({"mode": "max"}, "`mode` changed from 'sum' to 'max'"),
        ({"axis": 1}, "`axis` changed from 0 to 1"),
    ],
)
def test_the_cause_of_a_recompile(changes, cause):
    first = {"params": {"w": np.ones(3)}, "x": np.ones((2, 3)), "mode": "sum", "axis": 0}
    fast, second = nf.jit(step, backend="reference"), (first | changes).values()
    fast(*first.values())
    assert "would recompile" in fast.explain(*second) and cause in fast.explain(*second)
    fast(*second)
    text = section(fast.explain(*first.values()), "Recompiles")
    assert "compile 2: " in text and cause in text and "would" not in text
    assert fast.cache_info().compiles == 2


def test_a_global_is_named_as_the_cause(monkeypatch):
    fast, arguments = nf.jit(step, backend="reference"), ({"w": np.ones(3)}, np.ones((2, 3)))
    fast(*arguments)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    fast(*arguments)
    assert "`SCALE` changed from 2.0 to 3.0" in fast.explain(*arguments)


def test_a_function_that_keeps_recompiling_warns_once():
    fast = nf.jit(lambda batch: batch[(*[None] * len(batch),)], backend="reference")
    with pytest.warns(nf.RecompileWarning) as caught:
        for size in range(1, 30):
            fast(np.ones(size))
    (warning,) = caught
    assert "`batch` changed from float64[7] to float64[8]" in str(warning.message)
    assert "dynamic_axes={'batch': {0: " in str(warning.message)
    assert warning.filename == __file__


def test_hits_and_lowering_do_not_warn():
    fast = nf.jit(lambda x: x + 1, backend="reference")
    with warnings.catch_warnings(action="error"):
        for size in range(1, 30):
            fast(np.ones(size % 3))
            fast.lower(np.ones(size))


def test_collectives_are_listed_with_their_bytes_and_lines():
    def total(x):
        return nf.psum(x * 2, "data")

    fast = nf.jit(
        nf.shard_map(total, mesh=nf.Mesh({"data": 2}), in_specs=nf.P("data"), out_specs=nf.P())
    )
    text = section(fast.explain(np.ones(200)), "Collectives")
    assert line_of(total, "psum") in text and "all-reduce" in text
    costs = fast.lower(np.ones(200)).cost_analysis()
    assert [item.bytes_sent for item in costs.collectives] == [800] == [costs.collective_bytes]


def test_inputs_that_python_copies_are_listed():
    def f(column, swapped, front, back, numbers):
        front += back
        return column.sum() + swapped.sum() + np.array(numbers).sum()

    memory = np.ones(9)
    text = nf.jit(f, strict=True).explain(
        X[:, 0], X[:, ::2].astype(">f8"), memory[:6], memory[3:], [1.0] * 2000
    )
    swapped, numbers = (line for line in text.splitlines() if "on each call" in line)
    assert swapped.startswith("  `swapped` (25.6 kB) is copied on each call, because")
    assert "A list of 2,000 numbers" in numbers
