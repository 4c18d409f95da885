"""`scipy.special`: its ufuncs as native calls, and their derivatives."""

import warnings

import numpy as np
import pytest
from harness import agree, assert_same, check
from scipy import special
from scipy.special import _ufuncs

import numfuse as nf
from numfuse.ops.special.slopes import EQUIVALENTS, INVERSES, SLOPES

X = np.array([0.15, 0.4, 0.85])
UFUNCS = sorted(
    {item.__name__ for item in vars(special).values() if isinstance(item, np.ufunc)} - {"sph_harm"}
)
# Operands that suit a function better than numbers between 0 and 1 do. Integers do not vary.
OPERANDS = {
    "_zeta": (3, X),
    "_binom_pmf": (2, 5, X),
    "_binom_cdf": (2, 5, X),
    "_binom_sf": (2, 5, X),
    "_lambertw": (X * 9 - 3 + 0.1j, 0, 1e-8),
    "fdtri": (X + 3, X + 5, X),
    "lpmv": (np.array([0, 1, 2]), 2, X),
    "pdtri": (2, X),
    "ndtri_exp": (-X,),
    "ellipk": (X - 0.15,),
    "ellipe": (X - 0.15,),
    "ellipkinc": (X * 9, X - 0.1501),
    "ellipeinc": (X * 9, X - 0.1501),
    "gammainc": (np.array([2.0, 3, 40]), np.array([0.5, 9, 37])),
    "betainc": (np.array([2.0, 3, 40]), np.array([1.0, 4, 55]), X),
    "stdtr": (X * 9, X * 4 - 1.6),
    **dict.fromkeys(["rgamma", "j1", "i1", "log_ndtr", "exprel"], (np.array([-2.0, 0, 1.3]),)),
    **dict.fromkeys(["sici", "gamma", "psi", "i0e", "i1e"], (np.array([-2.5, 0.3, 1.3]),)),
    **dict.fromkeys(["bdtr", "bdtrc", "nbdtr", "nbdtrc"], (2, 5, X)),
    **dict.fromkeys(["pdtr", "pdtrc"], (2, X)),
}


def operands_of(name):
    ufunc = getattr(_ufuncs, name)
    found = [*OPERANDS.get(name, [np.roll(X, at) + 0.03 * at for at in range(ufunc.nin)])]
    if name.startswith(("eval_", "_spherical")) or name in ("yn", "kn", "expn"):
        found[0] = np.array([0, 1, 4])
    if name.startswith("eval_") and ufunc.nin > 2:
        found[1:-1] = [2, 1][: ufunc.nin - 2]
    return found


def varying(name):
    """The function of each operand for which it has a derivative, and that operand."""
    ufunc, operands = getattr(_ufuncs, name), operands_of(name)
    for at, operand in enumerate(operands):
        if np.asarray(operand).dtype.kind != "i" and (name not in SLOPES or SLOPES[name][at]):

            def function(x, at=at):
                return np.asarray(ufunc(*operands[:at], x, *operands[at + 1 :]))

            yield function, operand


def slope_of(function):
    return lambda x: nf.jvp(function, (x,), (np.ones_like(x),))[1]


def difference(function, x, step=1e-4):
    near, far = (function(x + size) - function(x - size) for size in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def interpreted(function):
    return nf.jit(function, backend="reference", strict=True)


def assert_slopes(name, order):
    for function, x in varying(name):
        lower = interpreted(slope_of(function)) if order > 1 else function
        got = interpreted(slope_of(slope_of(function) if order > 1 else function))(x)
        np.testing.assert_allclose(got, difference(lower, x), rtol=2e-6, atol=1e-7)


def test_kinds_of_loop_give_scipys_results():
    def calls(x, n, z):
        return (
            (special.j0(x), special.jv(n, x), special.gamma(x.astype(np.float32))),
            (special.eval_legendre(n, x), special.airy(x), special.digamma(x[0, 0])),
            (special.lambertw(x), special.erf(z), special.polygamma(n, x), special.zeta(x + 2, 2)),
            (special.spherical_jn(n, x - 1), special.jvp(1, x), special.erfinv(x[:0])),
            special.betainc(2, 3, x.T, out=np.zeros(x.T.shape), where=x.T < 1),
        )

    x = np.linspace(-0.5, 3, 66).reshape(3, 22)[:, ::2]
    x[1, 1], x[2, 2] = np.nan, np.inf
    check(calls, x, np.arange(11), X + 1j)


def test_a_scalar_loop_and_a_long_array():
    def total(radii):
        found = 0.0
        for r in radii[:50]:
            found += r * special.j0(3 * r)
        return found, special.k1e(radii)

    fast = nf.jit(total, strict=True, dynamic_axes={"radii": {0: "n"}})
    for size in (0, 3, 20_001):
        agree(fast, total, np.linspace(0.1, 5, size))


def test_kernels_that_differ_only_in_the_function_are_not_shared():
    def calls(x):
        y = np.cumsum(special.airy(np.cumsum(special.airy(x)[0]) / 999)[1])
        return np.cumsum(special.j1(np.cumsum(special.j0(y))))

    fast = nf.jit(calls, strict=True)
    x = np.linspace(0, 1, 999)
    np.testing.assert_allclose(fast(x), calls(x), rtol=1e-7)


def test_a_call_is_made_only_where_it_is_asked_for():
    def guarded(n, x):
        out = np.zeros(len(x))
        for i in range(len(x)):
            if n[i] == np.floor(n[i]):
                out[i] = special.kn(n[i], x[i])  # It warns of a fractional order.
        return out

    n = np.arange(40) / 8
    with warnings.catch_warnings(action="error"):
        assert_same(nf.jit(guarded, strict=True)(n, n + 1), guarded(n, n + 1))


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_scipys_error_modes_are_obeyed():
    fast = nf.jit(lambda x: special.gamma(x))
    for size in (3, 20_000):
        x = np.ones(size)
        x[-1] = -2
        for _ in range(5):
            assert_same(fast(x), special.gamma(x))
        with special.errstate(all="raise"), pytest.raises(special.SpecialFunctionError):
            fast(x)


@pytest.mark.parametrize("name", ["gammainc", "betainc", "airy", "_lambertw", "erfinv", "chdtr"])
def test_kinds_of_derivative(name):
    assert_slopes(name, 1)


def test_slopes_at_the_ends_of_a_range():
    x = np.array([-np.inf, 0, np.nan])
    np.testing.assert_array_equal(interpreted(slope_of(special.exprel))(x), [0, 0.5, np.nan])


def test_gradients_are_batched_and_keep_their_dtype():
    def f(x):
        return special.gammainc(x, 2 * x) * special.i0e(x)

    for x in (X, X.astype(np.float32)):
        got = interpreted(nf.vmap(nf.grad(f)))(x)
        assert got.dtype == x.dtype
        np.testing.assert_allclose(got, difference(f, X), rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda v: special.jv(v, 2.0), special.kolmogorov, lambda x: special.ive(1, x * 1j).real],
)
def test_a_missing_derivative_is_refused(function):
    with pytest.raises(nf.CaptureError, match=r"scipy.special.\w+` has no derivative"):
        nf.grad(lambda x: function(x))(0.5)


@pytest.mark.thorough
def test_xla_calls_back_for_them():
    check(lambda x: (special.airy(x), special.kv(1, x[x > 0.2]).sum()), X, backends=["xla"])


def test_an_export_is_refused(tmp_path):
    lowered = nf.jit(lambda x: special.j0(x)).lower(X)
    with pytest.raises(nf.CaptureError, match="j0` is a call into SciPy"):
        lowered.export_c(tmp_path, "bessel")
    with pytest.raises(nf.CaptureError, match="j0`, which is a call into SciPy"):
        lowered.as_text("stablehlo")


@pytest.mark.thorough
def test_every_ufunc():
    ufuncs = [getattr(_ufuncs, name) for name in UFUNCS]

    def calls(operands):
        return [ufunc(*given) for ufunc, given in zip(ufuncs, operands, strict=True)]

    def whole(ufunc):
        """Where SciPy has a loop for whole numbers it warns of any others."""
        loop = min(ufunc.types, key=lambda loop: -loop.count("l"))
        return [np.array([1, 2, 3]) if code == "l" else X for code in loop[: ufunc.nin]]

    check(calls, list(map(whole, ufuncs)), backends=["cpu"])


@pytest.mark.thorough
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", [*SLOPES, *EQUIVALENTS, *INVERSES])
def test_every_derivative(name, order):
    assert_slopes(name, order)


def test_the_slope_of_k_in_its_order():
    x = np.array([1e-12, 1e-3, 0.7, 9, 600, 1e7])
    for order in (0, -1, 2):  # DLMF 10.38.4
        n = abs(order)
        terms = ((x / 2) ** (k - n) * special.kve(k, x) / (n - k) for k in range(n))
        want = np.sign(order) * special.factorial(n) / 2 * sum(terms) + 0 * x
        got = interpreted(slope_of(lambda v: special.kve(v, x)))(order + 0 * x)
        np.testing.assert_allclose(got, want, 1e-12)
