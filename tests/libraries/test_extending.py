"""Libraries of the user's: `nf.implements`, and code written to the array API standard."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from harness import assert_same, check, whole_graph

import numfuse as nf
import numfuse.api.public
from numfuse.frontend.values import lowerings

X = np.linspace(0.5, 2, 6).reshape(2, 3)


@pytest.fixture(autouse=True)
def registry():
    before = dict(lowerings.FUNCTIONS)
    yield
    lowerings.FUNCTIONS.clear()
    lowerings.FUNCTIONS.update(before)


def through_text(x, scale=1.0, digits=17):
    """Stands for a function that cannot be compiled."""
    return scale * np.array([float(f"{item:.{digits}g}") for item in x.flat]).reshape(x.shape)


def energy(x):
    return np.sum(through_text(x, scale=3.0) ** 2)


def test_a_replacement_compiles_and_transforms():
    @nf.implements(through_text)
    def replacement(x, scale=1.0):
        return scale * x

    check(energy, X)
    assert_same(nf.grad(energy)(X), 18 * X)
    assert_same(nf.vmap(energy)(X), 9 * np.sum(X**2, axis=1))
    with pytest.raises(nf.CaptureError, match="through_text` with `digits=`"):
        nf.jit(lambda x: through_text(x, digits=2), strict=True)(X)
    with pytest.warns(nf.HostCallWarning, match="through_text` with `digits=`"):
        assert_same(nf.jit(lambda x: through_text(x, digits=1))(X), through_text(X, digits=1))


def exponential(x):
    return scipy.special.exp10(x)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_registering_leaves_no_stale_code():
    fast = whole_graph(exponential)
    for _ in range(8):  # Enough for calls to take the native route.
        assert_same(fast(X), 10**X)
    nf.implements(scipy.special.exp10)(lambda x: x + 1)
    assert_same(fast(X), X + 1)
    nf.implements(scipy.special.exp10)(lambda x: x + 2)
    assert_same(fast(X), X + 2)
    assert_same(exponential(X), 10**X)


def test_a_replacement_reads_its_closure_at_each_call():
    shift, fast = np.zeros(3), nf.jit(exponential, strict=True)
    nf.implements(scipy.special.exp10)(lambda x: x + shift)
    assert_same(fast(X), X)
    shift += 1
    assert_same(fast(X), X + 1)


def test_a_replacement_may_call_the_original():
    nf.implements(np.sinc)(lambda x: 2 * np.sinc(x))
    assert_same(nf.jit(lambda x: np.sinc(x), strict=True)(X), 2 * np.sinc(X))
    nf.implements(through_text)(lambda x: 2 * through_text(x, digits=2))
    with pytest.warns(nf.HostCallWarning):
        assert_same(whole_graph(lambda x: through_text(x))(X), 2 * through_text(X, digits=2))


class Table:
    def __init__(self, scale):
        self.scale = scale

    def look_up(self, x):
        return through_text(x, self.scale)


def test_a_method_and_a_derivative_of_its_own():
    nf.implements(Table.look_up)(lambda self, x: self.scale * x)
    check(lambda table, x: table.look_up(x), Table(2.0), X)
    steep = nf.custom_jvp(lambda x: 10**x)
    steep.defjvp(lambda primals, tangents: (10 ** primals[0], 5 * tangents[0]))
    nf.implements(scipy.special.exp10)(steep)
    assert_same(nf.grad(lambda x: exponential(x).sum())(X), np.full_like(X, 5))


def test_the_examples_in_the_manual(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    source, file = "\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), tmp_path / "manual.py"
    file.write_text(source)
    exec(compile(source, str(file), "exec"), {"__name__": "manual"})


def portable(xp, x):
    if not xp.isdtype(x.dtype, "real floating"):
        x = xp.astype(x, xp.float64)
    weights = xp.arange(x.shape[-1], dtype=x.dtype, device=x.device)
    weights = weights + xp.ones_like(weights) + xp.asarray(0.5, dtype=x.dtype)
    top = xp.max(x, axis=-1, keepdims=True)
    scores = xp.exp(x - top) / xp.linalg.vector_norm(x, axis=-1, keepdims=True)
    both = xp.concat([scores, xp.clip(xp.pow(x, 2), min=0.5, max=3)]).to_device(x.device)
    both = xp.sort(both, axis=0) + xp.zeros(both.shape, dtype=x.dtype) * xp.finfo(x.dtype).eps
    gram = xp.permute_dims(both, (1, 0)) @ xp.reshape(both, (-1, x.shape[-1]))
    running = xp.cumulative_sum(xp.vecdot(gram.mT, weights), include_initial=True)
    return xp.std(running, correction=1) + xp.sum(xp.take(running, xp.argsort(running)[:2]))


def by_method(x):
    return portable(x.__array_namespace__(), x)


@pytest.mark.parametrize("x", [X, X.astype(np.float32), (3 * X).astype(int)], ids=str)
def test_the_namespace_of_an_array(x):
    check(by_method, x)


def test_array_api_compat():
    compat = pytest.importorskip("array_api_compat")

    def by_helper(x):
        assert compat.is_numpy_array(x) and not compat.is_torch_array(x)
        x = compat.to_device(x, compat.device(x))
        return portable(compat.array_namespace(x, 1.0), x) / compat.size(x)

    check(by_helper, X)
    assert_same(nf.grad(by_helper)(X), nf.grad(by_method)(X) / X.size)
