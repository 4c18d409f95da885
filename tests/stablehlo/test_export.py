"""`as_text("stablehlo")`, as someone without numfuse would run it."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from harness import assert_same
from numeric_samples import sample
from stablehlo import outsider

import numfuse as nf

thorough = pytest.mark.thorough


def exported(function, *args, **options):
    return nf.jit(function, **options).lower(*args).as_text("stablehlo")


def outputs(text, *args):
    """By name."""
    signature = next(line for line in text.splitlines() if "@main" in line)
    names = [part.split('"')[0] for part in signature.split(") -> (")[1].split('name = "')[1:]]
    return dict(zip(names, outsider.run(text, *args), strict=True))


def assert_gives(text, function, *args):
    """The results, once their padding is cut off, are NumPy's."""
    found, want = outputs(text, *args), function(*args)
    assert found.get("status", 0) == 0
    leaves = enumerate(want) if isinstance(want, tuple) else [(None, want)]
    for position, leaf in leaves:
        name = "result" if position is None else f"result[{position}]"
        ends = [found.get(f"{name}.shape[{axis}]") for axis in range(np.ndim(leaf))]
        got = found[name][(*map(slice, ends), ...)]
        assert_same(got, np.asarray(leaf), name, is_whole_program=True)


def test_main_takes_the_arguments_leaves_and_gives_the_results_and_no_more():
    def model(params, x, unused, scale):
        return {"y": scipy.special.erf(x @ params["w"] + params["b"]) * scale, "n": x.sum()}

    params, x = {"w": sample(3, 4), "b": sample(4)}, sample(2, 3)
    text = exported(model, params, x, x, 2.0)
    found = outputs(text, *params.values(), x, x, 3.0)
    want = model(params, x, x, 3.0)
    assert_same(found, {f"result[{key!r}]": np.asarray(leaf) for key, leaf in want.items()})
    assert "numfuse.name = \"params['w']\"" in text
    assert "precision = [HIGHEST, HIGHEST]" in text
    assert f'"model"("{__file__}":{model.__code__.co_firstlineno + 1}:0)' in text


def test_writes_and_checks_are_further_results():
    def count(totals, ids):
        for i in ids:
            totals[i] += 1
        return totals.max()

    totals, ids = np.zeros(3), np.array([2, -1, 0])
    text = exported(count, totals, ids)
    found = outputs(text, totals, ids)
    assert {name: x.tolist() for name, x in found.items()} == dict(
        result=2, totals=[1, 0, 2], status=0
    )
    assert outputs(text, totals, ids + 1)["status"] == 1
    line = count.__code__.co_firstlineno + 2
    assert f'numfuse.checks = ["{__file__}:{line}: IndexError: index' in text


def test_a_users_text_cannot_break_out_of_a_string():
    def f(entries):
        (x,) = entries.values()
        if x[0] < 0:
            raise ValueError('"}\n\\ négatif')
        return x

    f.__name__ = 'a"b\n'
    text = exported(f, {'"} \\\n': np.ones(2)})
    assert text.isascii()
    assert [x.tolist() for x in outsider.run(text, -np.ones(2))] == [[-1, -1], 1]


def test_it_needs_no_extra():
    script = """
import sys
sys.modules.update(jax=None, jaxlib=None, iree=None)
import numpy as np, numfuse as nf
print(nf.jit(np.tanh).lower(np.ones(2)).as_text("stablehlo"))
nf.jit(np.tanh, backend="xla")(np.ones(2))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "stablehlo.tanh" in done.stdout
    assert "pip install '.[xla]'" in done.stderr


@pytest.mark.parametrize("dtype", ["?", "u8", "i1", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("count", [4, 40])
def test_constants_keep_their_bits(dtype, count):
    weights = sample(count, dtype=dtype)
    if weights.dtype.kind in "fc":
        weights[:3] = np.nan, -np.inf, -0.0
    (got,) = outsider.run(exported(lambda keep: np.where(keep, weights, weights[::-1]), True), True)
    assert got.tobytes() == weights.tobytes()


def softmax_layer(x):
    scores = np.exp(x @ np.ones((3, 2)) - x.max(1, keepdims=True))
    return scores / scores.sum(0), scores.argmax(0), x.reshape(-1)[1:], np.sort(x, 0)[::-2]


def chosen_rows(x):
    kept = x[x[:, 0] > 0]
    return kept, kept.sum(0), np.cumsum(kept[:, 1]), np.argsort(kept[:, 2]), kept.T @ kept


def triangle(x):
    y = np.zeros(len(x))
    for i in range(len(x)):
        y[i] = np.tanh(x[i, 0] - x[:i, 1] @ y[:i])
        y[i:] += 0.25
    return y


def growing_list(x):
    found = [0.0]
    for row in x:
        for item in row:
            if item > found[-1] / 2:
                found.append(item)
    return np.array(found)


def ragged_rows(x):
    flat, totals = x.ravel(), np.zeros(len(x))
    ends = np.cumsum(x[:, 0] > 0) * 2
    for i in range(1, len(x)):
        totals[i] = np.sum(flat[ends[i - 1] : ends[i]] ** 2)
    return totals


@nf.grad
def taped_until_small(x):
    for _ in range(50):
        x = np.sin(x) * 0.5
        if np.abs(x).max() < 0.01:
            break
    return x.sum()


@nf.grad
def taped_list(x):
    states = [x[0]]
    for row in np.roll(x, 1, 0):
        states.append(np.tanh(states[-1] + row))
    return np.stack(states).sum()


def last_write_wins(x):
    slots = np.zeros(2)
    slots[(x > 0).astype(int)] = x
    return slots


PROGRAMS = [
    *(softmax_layer, chosen_rows, triangle, growing_list),
    *(ragged_rows, taped_until_small, taped_list, last_write_wins),
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_sizes_with_a_bound_are_padded(function):
    assert_gives(exported(function, sample(6, 3)), function, sample(6, 3, seed=1))


@pytest.mark.parametrize("rows", [7, pytest.param(1, marks=thorough)])
@pytest.mark.parametrize("function", PROGRAMS)
def test_a_dynamic_axis_is_a_question_mark(function, rows):
    text = exported(function, sample(4, 3), dynamic_axes={"x": {0: "batch"}})
    assert "tensor<?x3xf64>" in text
    assert_gives(text, function, sample(rows, 3))


@pytest.mark.parametrize("dtype", [float, pytest.param(complex, marks=thorough)])
def test_linear_algebra_and_fourier_transforms_are_standard_operations(dtype):
    def f(a, b):
        positive = a @ a.conj().mT + np.eye(4)
        systems = np.linalg.solve(a, b), np.linalg.det(a), np.linalg.cholesky(positive)
        factors = *np.linalg.qr(b), *np.linalg.qr(b, "complete"), *np.linalg.qr(b.mT)
        spectra = np.fft.fft(a, norm="ortho"), np.fft.irfft(b), np.fft.rfft(a.real, 7)
        return *systems, *factors, *spectra, *scipy.linalg.lu_factor(a[0])

    args = sample(2, 4, 4, dtype=dtype), sample(2, 4, 3, dtype=dtype)
    assert_gives(exported(f, *args), f, *args)


def unbounded(x):
    found = [x[0]]
    while found[-1] < 100:
        found.append(found[-1] * 2)
    return np.array(found)


def eigenvalues(x):
    square = np.outer(x, x)
    return np.linalg.eigvalsh(square)


@pytest.mark.parametrize(("function", "cause"), [(unbounded, "a bound"), (eigenvalues, "library")])
def test_what_has_no_standard_form_is_refused_at_its_line(function, cause):
    with pytest.raises(nf.backends.Unsupported, match=cause) as refusal:
        exported(function, np.ones(2))
    assert refusal.value.where.line == function.__code__.co_firstlineno + 2
