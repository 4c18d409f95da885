"""The derivatives of special functions, in terms of special functions, so that they repeat.

A function is in one of three tables, by its name in SciPy's module of ufuncs:

    SLOPES["j0"] = [lambda x, y: -F.j1(x)]                        # For each operand.
    EQUIVALENTS["chdtr"] = lambda v, x: F.gammainc(v / 2, x / 2)   # Differentiate this instead.
    INVERSES["erfinv"] = 0, lambda y: F.erf(y)                     # It solves this for operand 0.

A slope takes the operands and then the outputs, and gives a term for each output. None, or no
entry, is a derivative that is refused. The identities are those of the DLMF.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from math import pi
from typing import Any

from numfuse.ops.elementwise.special import sinc_derivative
from numfuse.ops.special.incomplete import beta_slope, gamma_slope
from numfuse.ops.special.orders import bessel_k_slope
from numfuse.ops.special.terms import F, Term, where

Formula = Callable[..., Any]
_ROOT_2, _ROOT_PI, _DEGREE = math.sqrt(2), math.sqrt(pi), pi / 180


def _normal(x: Term) -> Any:
    return F.exp(-x * x / 2) / math.sqrt(2 * pi)


def _log_ndtr(x: Term, y: Term) -> Term:
    """In the left tail the density and the mass both underflow."""
    return where(F.real(x) < 0, _ROOT_2 / _ROOT_PI / F.erfcx(-x / _ROOT_2), _normal(x) / F.exp(y))


def _reciprocal_gamma(x: Term, y: Term) -> Term:
    """Reflected, it has a slope at the poles of the gamma function."""
    reflected = F.gamma(1 - x) * (F._cospi(x) - F.psi(1 - x) * F._sinpi(x) / pi)
    return where(F.real(x) < 0.5, reflected, -y * F.psi(x))


def _gamma_density(a: Term, x: Term) -> Any:
    return F.exp(F.xlogy(a - 1, x) - x - F.gammaln(a))


def _beta_density(a: Any, b: Any, x: Term) -> Any:
    return F.exp(F.xlogy(a - 1, x) + F.xlog1py(b - 1, -x) - F.betaln(a, b))


def _t_density(df: Term, t: Term) -> Term:
    finite = F.poch(df / 2, 0.5) / F.sqrt(pi * df) * F.exp(-(df + 1) / 2 * F.log1p(t * t / df))
    return where(F.isinf(df), _normal(t), finite)


def _t_by_freedom(df: Term, t: Term, _: Term) -> Any:
    square = t * t
    by_shape = beta_slope(df / 2, 0 * df + 0.5, df / (df + square), square / (df + square))
    return -F.sign(t) * by_shape / 4 - t * _t_density(df, t) / (2 * df)


def _binomial(k: Term, n: Term, p: Term, _: Term) -> Any:
    def mass(k: Term) -> Term:
        return where((k > -1) & (k < n), F._binom_pmf(k, n - 1, p), 0)

    return n * (mass(k - 1) - mass(k))


def _ratio(x: Term, y: Term) -> Term:
    """`x / y`, which is 0 where both are, as for the slope of `xlogy`."""
    return x / where(F.equal(x, 0) & F.equal(y, 0), 1, y)


def _recurrence(name: str, lower: float, upper: float) -> Formula:
    """A cylinder function's slope is half of a sum of its neighbours in order, with these signs."""
    function = getattr(F, name)
    return lambda v, x, *_: (lower * function(v - 1, x) + upper * function(v + 1, x)) / 2


def _spherical(name: str, lower: float, upper: float) -> Formula:
    def slope(n: Term, x: Term, *_: Term) -> Any:
        below, above = (getattr(F, name)(order, x) for order in (abs(n - 1), n + 1))
        return (lower * n * below + upper * (n + 1) * above) / (2 * n + 1)

    return slope


def _scaled_airy(x: Term, ai: Term, aip: Term, bi: Term, bip: Term) -> list[Term]:
    rate = F.sqrt(where(x > 0, x, 0))
    return [aip + rate * ai, x * ai + rate * aip, bip - rate * bi, x * bi - rate * bip]


def _near_zero(x: Term, series: Formula, closed: Term) -> Term:
    """The closed form cancels there. The series sees nothing else, as it may not end for it."""
    is_near = abs(x) < 0.25
    return where(is_near, series(where(is_near, x, 0)), closed)


def _complete_first(m: Term, rest: Term, k: Term) -> Term:
    """Of `k = ellipk(m)`, with `rest = 1 - m`."""
    closed = (F.ellipe(m) - rest * k) / (2 * m * rest)
    return _near_zero(m, lambda m: pi / 8 * F.hyp2f1(1.5, 1.5, 2.0, m), closed)


def _complete_second(m: Term, e: Term) -> Term:
    closed = (e - F.ellipk(m)) / (2 * m)
    return _near_zero(m, lambda m: -pi / 8 * F.hyp2f1(0.5, 1.5, 2.0, m), closed)


def _delta(angle: Term, m: Term) -> Any:
    return F.sqrt(1 - m * F.sin(angle) ** 2)


def _legendre_d(angle: Term, m: Term) -> Term:
    """`(F - E) / m`, which near 0 is taken from Carlson's form."""
    turns = F.rint(angle / pi)
    sine, cosine = F.sin(angle - pi * turns), F.cos(angle)
    part = sine**3 * F.elliprd(cosine * cosine, 1 - m * sine * sine, 1.0) / 3
    near = part - 4 * turns * _complete_second(m, F.ellipe(m))
    return where(abs(m) < 1e-3, near, (F.ellipkinc(angle, m) - F.ellipeinc(angle, m)) / m)


def _incomplete_first(angle: Term, m: Term, f: Term) -> Any:
    return (f - _legendre_d(angle, m) - F.sin(2 * angle) / (2 * _delta(angle, m))) / (2 * (1 - m))


def _jacobi_by_parameter(u: Term, m: Term, sn: Term, cn: Term, dn: Term, angle: Term) -> list[Term]:
    turn = -dn * _incomplete_first(angle, m, u)
    return [cn * turn, -sn * turn, -sn * (sn / 2 + m * cn * turn) / dn, turn]


def _each_of_three(slope: Formula) -> list[Formula]:
    """For a function that is symmetric in its first operands, from its slope in the third."""
    return [lambda x, y, z, *r: slope(y, z, x, *r), lambda x, y, z, *r: slope(z, x, y, *r), slope]


def _third_kind(x: Term, y: Term, z: Term, p: Term, rj: Term) -> Any:
    return (rj - F.elliprd(x, y, z)) / (2 * (p - z))


def _by_pole(x: Term, y: Term, z: Term, p: Term, rj: Term, count: int = 3) -> Any:
    """Moving all the operands together only moves the end of the integral."""
    others = sum(slope(x, y, z, p, rj) for slope in _each_of_three(_third_kind)[:count])
    return -1.5 / (p * F.sqrt(x * y * z)) - others


def _lowered(n: Term, slope: Term) -> Term:
    """A polynomial of degree 0 is flat, whatever SciPy gives for degree -1."""
    return where(F.equal(n, 0), 0, slope)


def _legendre(n: Term, x: Term, _: Term) -> Term:
    n = where(n < -0.5, -n - 1, n)
    return _lowered(n, F.eval_gegenbauer(n - 1, 1.5, x))


def _chebyshev_second(n: Term, x: Term, _: Term) -> Term:
    degree = abs(n + 1) - 1
    slope = 2 * F.sign(n + 1) * F.eval_gegenbauer(degree - 1, 2.0, x)
    return _lowered(degree * (n + 1), slope)


def _exprel(x: Term, *_: Term) -> Any:
    closed = (F.exp(x) - F.exprel(x)) / x
    return _near_zero(x, lambda x: F.hyp1f1(2.0, 3.0, x) / 2, closed)


def _box_cox(logarithm: Term, power: Term, y: Term) -> Term:
    return where(F.isinf(logarithm), -y / power, logarithm**2 * _exprel(power * logarithm))


# The tables are laid out by hand, so that each entry takes a line or two.
# fmt: off
SLOPES: dict[str, Sequence[Formula | None]] = {
    # Gamma and beta functions
    "gamma": [lambda x, y: y * F.psi(x)],
    "rgamma": [_reciprocal_gamma],
    "loggamma": [lambda x, y: F.psi(x)],
    "psi": [lambda x, y: F._zeta(2.0, x)],
    "_zeta": [None, lambda s, q, y: -s * F._zeta(s + 1, q)],
    "poch": [lambda z, m, y: y * (F.psi(z + m) - F.psi(z)), lambda z, m, y: y * F.psi(z + m)],
    "betaln": [lambda a, b, y: F.psi(a) - F.psi(a + b), lambda a, b, y: F.psi(b) - F.psi(a + b)],
    "beta": [lambda a, b, y: y * (F.psi(a) - F.psi(a + b)),
             lambda a, b, y: y * (F.psi(b) - F.psi(a + b))],
    "binom": [lambda n, k, y: y * (F.psi(n + 1) - F.psi(n - k + 1)),
              lambda n, k, y: y * (F.psi(n - k + 1) - F.psi(k + 1))],
    "gammainc": [lambda a, x, y: gamma_slope(a, x), lambda a, x, y: _gamma_density(a, x)],
    "betainc": [lambda a, b, x, y: beta_slope(a, b, x, 1 - x),
                lambda a, b, x, y: -beta_slope(b, a, 1 - x, x),
                lambda a, b, x, y: _beta_density(a, b, x)],
    "stdtr": [_t_by_freedom, lambda df, t, y: _t_density(df, t)],
    "_binom_pmf": [None, None, _binomial],
    # Error functions
    "erf": [lambda x, y: 2 / _ROOT_PI * F.exp(-x * x)],
    "erfi": [lambda x, y: 2 / _ROOT_PI * F.exp(x * x)],
    "erfcx": [lambda x, y: 2 * x * y - 2 / _ROOT_PI],
    "wofz": [lambda z, y: 2j / _ROOT_PI - 2 * z * y],
    "dawsn": [lambda x, y: 1 - 2 * x * y],
    "ndtr": [lambda x, y: _normal(x)],
    "log_ndtr": [_log_ndtr],
    "fresnel": [lambda x, s, c: [F.sin(pi / 2 * x * x), F.cos(pi / 2 * x * x)]],
    "owens_t": [lambda h, a, y: -_normal(h) * F.erf(a * h / _ROOT_2) / 2,
                lambda h, a, y: _normal(h) * _normal(a * h) / (1 + a * a)],
    # Bessel functions and their relatives
    "j0": [lambda x, y: -F.j1(x)],
    "j1": [lambda x, y: (F.j0(x) - F.jv(2.0, x)) / 2],
    "y0": [lambda x, y: -F.y1(x)],
    "y1": [lambda x, y: F.y0(x) - y / x],
    "i0": [lambda x, y: F.i1(x)],
    "i1": [lambda x, y: (F.i0(x) + F.iv(2.0, x)) / 2],
    "k0": [lambda x, y: -F.k1(x)],
    "k1": [lambda x, y: -F.k0(x) - y / x],
    "i0e": [lambda x, y: F.i1e(x) - F.sign(x) * y],
    "i1e": [lambda x, y: (F.i0e(x) + F.ive(2.0, x)) / 2 - F.sign(x) * y],
    "k0e": [lambda x, y: y - F.k1e(x)],
    "k1e": [lambda x, y: y - F.k0e(x) - y / x],
    **{name: [None, _recurrence(name, 1, -1)]
       for name in ("jv", "jve", "yv", "yve", "yn", "hankel1", "hankel2")},
    "iv": [None, _recurrence("iv", 1, 1)],
    "kv": [bessel_k_slope, _recurrence("kv", -1, -1)],
    "kn": [None, _recurrence("kn", -1, -1)],
    "ive": [None, lambda v, x, y: _recurrence("ive", 1, 1)(v, x) - F.sign(x) * y],
    "kve": [bessel_k_slope, lambda v, x, y: _recurrence("kve", -1, -1)(v, x) + y],
    "hankel1e": [None, lambda v, z, y: _recurrence("hankel1e", 1, -1)(v, z) - 1j * y],
    "hankel2e": [None, lambda v, z, y: _recurrence("hankel2e", 1, -1)(v, z) + 1j * y],
    "itj0y0": [lambda x, *_: [F.j0(x), F.y0(x)]],
    "iti0k0": [lambda x, *_: [F.i0(x), F.k0(x)]],
    "struve": [None, lambda v, x, y: F.struve(v - 1, x) - _ratio(v * y, x)],
    "modstruve": [None, lambda v, x, y: F.modstruve(v - 1, x) - _ratio(v * y, x)],
    "ber": [lambda x, y: F.berp(x)],
    "bei": [lambda x, y: F.beip(x)],
    "ker": [lambda x, y: F.kerp(x)],
    "kei": [lambda x, y: F.keip(x)],
    "berp": [lambda x, y: -F.bei(x) - _ratio(y, x)],
    "beip": [lambda x, y: where(F.equal(x, 0), 0.5, F.ber(x) - y / x)],
    "kerp": [lambda x, y: -F.kei(x) - y / x],
    "keip": [lambda x, y: F.ker(x) - y / x],
    "airy": [lambda x, ai, aip, bi, bip: [aip, x * ai, bip, x * bi]],
    "airye": [_scaled_airy],
    # Elliptic integrals and functions
    "ellipk": [lambda m, y: _complete_first(m, 1 - m, y)],
    "ellipkm1": [lambda p, y: -_complete_first(1 - p, p, y)],
    "ellipe": [_complete_second],
    "ellipkinc": [lambda angle, m, y: 1 / _delta(angle, m), _incomplete_first],
    "ellipeinc": [lambda angle, m, y: _delta(angle, m),
                  lambda angle, m, y: -_legendre_d(angle, m) / 2],
    "ellipj": [lambda u, m, sn, cn, dn, _: [cn * dn, -sn * dn, -m * sn * cn, dn],
               _jacobi_by_parameter],
    "elliprf": _each_of_three(lambda x, y, z, _: -F.elliprd(x, y, z) / 6),
    "elliprg": _each_of_three(
        lambda x, y, z, _: F.elliprf(x, y, z) / 4 - z * F.elliprd(x, y, z) / 12),
    "elliprj": [*_each_of_three(_third_kind), _by_pole],
    "elliprd": [lambda x, y, z, rd: _third_kind(y, z, x, z, rd),
                lambda x, y, z, rd: _third_kind(z, x, y, z, rd),
                lambda x, y, z, rd: _by_pole(x, y, z, z, rd, 2)],
    # Exponential integrals
    "exp1": [lambda x, y: -F.exp(-x) / x],
    "expi": [lambda x, y: F.exp(x) / x],
    "expn": [None, lambda n, x, y: where(n < 1, -y - y / x, -F.expn(abs(n - 1), x))],
    "sici": [lambda x, *_: [Term(sinc_derivative(0, x.value)), F.cos(x) / x]],
    "shichi": [lambda x, *_: [(F.exprel(x) + F.exprel(-x)) / 2, F.cosh(x) / x]],
    # Orthogonal polynomials
    "eval_legendre": [None, _legendre],
    "eval_chebyt": [None, lambda n, x, y: _lowered(n, n * F.eval_chebyu(n - 1, x))],
    "eval_chebyu": [None, _chebyshev_second],
    "eval_gegenbauer": [
        None, None, lambda n, a, x, y: _lowered(n, 2 * a * F.eval_gegenbauer(n - 1, a + 1, x))],
    "eval_jacobi": [None, None, None, lambda n, a, b, x, y: _lowered(
        n, (n + a + b + 1) / 2 * F.eval_jacobi(n - 1, a + 1, b + 1, x))],
    "eval_genlaguerre": [
        None, None, lambda n, a, x, y: _lowered(n, -F.eval_genlaguerre(n - 1, a + 1, x))],
    "eval_hermite": [None, lambda n, x, y: _lowered(n, 2 * n * F.eval_hermite(n - 1, x))],
    "eval_hermitenorm": [None, lambda n, x, y: _lowered(n, n * F.eval_hermitenorm(n - 1, x))],
    "lpmv": [None, None, lambda m, v, x, y: (
        ((v + 1) * x * y - (v - m + 1) * F.lpmv(m, v + 1, x)) / (1 - x * x))],
    # Hypergeometric functions
    "hyp0f1": [None, lambda b, z, y: F.hyp0f1(b + 1, z) / b],
    "hyp1f1": [None, None, lambda a, b, z, y: a / b * F.hyp1f1(a + 1, b + 1, z)],
    "hyperu": [None, None, lambda a, b, z, y: -a * F.hyperu(a + 1, b + 1, z)],
    "hyp2f1": [None, None, None,
               lambda a, b, c, z, y: a * b / c * F.hyp2f1(a + 1, b + 1, c + 1, z)],
    # Others
    "_lambertw": [lambda z, k, tolerance, w: F.exp(-w) / (1 + w), None, None],
    "wrightomega": [lambda z, w: w / (1 + w)],
    "spence": [lambda x, y: -1 / F.exprel(F.log(x))],
    "exprel": [_exprel],
    "exp10": [lambda x, y: math.log(10) * y],
    "cosm1": [lambda x, y: -F.sin(x)],
    "_sinpi": [lambda x, y: pi * F._cospi(x)],
    "_cospi": [lambda x, y: -pi * F._sinpi(x)],
    "sindg": [lambda x, y: _DEGREE * F.cosdg(x)],
    "cosdg": [lambda x, y: -_DEGREE * F.sindg(x)],
    "tandg": [lambda x, y: _DEGREE * (1 + y * y)],
    "cotdg": [lambda x, y: -_DEGREE * (1 + y * y)],
    "xlogy": [lambda x, z, y: F.log(z), lambda x, z, y: _ratio(x, z)],
    "xlog1py": [lambda x, z, y: F.log1p(z), lambda x, z, y: _ratio(x, 1 + z)],
    "rel_entr": [lambda p, q, y: F.log(p / q) + 1, lambda p, q, y: -_ratio(p, q)],
    "boxcox": [lambda x, power, y: x ** (power - 1),
               lambda x, power, y: _box_cox(F.log(x), power, y)],
    "boxcox1p": [lambda x, power, y: (1 + x) ** (power - 1),
                 lambda x, power, y: _box_cox(F.log1p(x), power, y)],
}
EQUIVALENTS: dict[str, Formula] = {
    "_factorial": lambda n: where(n < 0, 0, F.gamma(n + 1)),
    "gammaincc": lambda a, x: -F.gammainc(a, x),
    "betaincc": lambda a, b, x: -F.betainc(a, b, x),
    "erfc": lambda x: -F.erf(x),
    "expm1": lambda x: F.expm1(x),
    "log1p": lambda x: F.log1p(x),
    "voigt_profile": lambda x, sigma, gamma: (
        F.real(F.wofz((x + 1j * gamma) / (_ROOT_2 * sigma))) / (_ROOT_2 * _ROOT_PI * sigma)),
    "elliprc": lambda x, y: F.hyp2f1(0.5, 0.5, 1.5, 1 - x / y) / F.sqrt(y),
    "agm": lambda a, b: pi / 4 * (a + b) / F.ellipkm1(4 * a * b / (a + b) ** 2),
    "eval_chebyc": lambda n, x: 2 * F.eval_chebyt(n, x / 2),
    "eval_chebys": lambda n, x: F.eval_chebyu(n, x / 2),
    "eval_laguerre": lambda n, x: F.eval_genlaguerre(n, 0.0, x),
    "eval_sh_chebyt": lambda n, x: F.eval_chebyt(n, 2 * x - 1),
    "eval_sh_chebyu": lambda n, x: F.eval_chebyu(n, 2 * x - 1),
    "eval_sh_legendre": lambda n, x: F.eval_legendre(n, 2 * x - 1),
    "eval_sh_jacobi": lambda n, p, q, x: (
        F.eval_jacobi(n, p - q, q - 1, 2 * x - 1) / F.binom(2 * n + p - 1, n)),
    "kl_div": lambda p, q: F.rel_entr(p, q) - p + q,
    "powm1": lambda x, power: x**power,
    "radian": lambda d, m, s: _DEGREE * (d + m / 60 + s / 3600),
    "huber": lambda delta, r: where(abs(r) > delta, delta * (abs(r) - delta / 2), r * r / 2),
    "pseudo_huber": lambda delta, r: r * r / (1 + F.hypot(1, r / delta)),
    # Distributions
    "chdtr": lambda v, x: F.gammainc(v / 2, x / 2),
    "gdtr": lambda rate, a, x: F.gammainc(a, rate * x),
    "pdtr": lambda k, mean: F.gammaincc(F.floor(k) + 1, mean),
    "fdtr": lambda m, n, x: F.betainc(m / 2, n / 2, m * x / (n + m * x)),
    "fdtrc": lambda m, n, x: F.betainc(n / 2, m / 2, n / (n + m * x)),
    "bdtr": lambda k, n, p: where(k < n, F.betaincc(F.floor(k) + 1, n - F.floor(k), p), 1),
    "nbdtr": lambda k, n, p: F.betainc(F.floor(n), F.floor(k) + 1, p),
    "chdtrc": lambda v, x: -F.chdtr(v, x),
    "gdtrc": lambda rate, a, x: -F.gdtr(rate, a, x),
    "pdtrc": lambda k, mean: -F.pdtr(k, mean),
    "bdtrc": lambda k, n, p: -EQUIVALENTS["bdtr"](k, n, p),
    "nbdtrc": lambda k, n, p: -EQUIVALENTS["nbdtr"](k, n, p),
    "_beta_pdf": lambda x, a, b: _beta_density(a, b, x),
    "_binom_cdf": lambda k, n, p: EQUIVALENTS["bdtr"](k, n, p),
    "_binom_sf": lambda k, n, p: -F._binom_cdf(k, n, p),
    "_nbinom_pmf": lambda k, n, p: _beta_density(n, k + 1, p) * p / (n + k),
    "_nbinom_cdf": lambda k, n, p: F.betainc(n, k + 1, p),
    "_nbinom_sf": lambda k, n, p: -F.betainc(n, k + 1, p),
    "_skewnorm_cdf": lambda x, mean, scale, a: (
        F.ndtr((x - mean) / scale) - 2 * F.owens_t((x - mean) / scale, a)),
}
INVERSES: dict[str, tuple[int, Formula]] = {
    "erfinv": (0, F.erf), "erfcinv": (0, F.erfc), "ndtri": (0, F.ndtr),
    "ndtri_exp": (0, F.log_ndtr), "inv_boxcox": (0, F.boxcox), "inv_boxcox1p": (0, F.boxcox1p),
    "gammaincinv": (1, F.gammainc), "gammainccinv": (1, F.gammaincc),
    "betaincinv": (2, F.betainc), "betainccinv": (2, F.betaincc),
    "stdtrit": (1, F.stdtr), "chdtri": (1, F.chdtrc), "fdtri": (2, F.fdtr),
    "gdtrix": (2, F.gdtr), "pdtri": (1, F.pdtr),
    "_beta_ppf": (0, lambda x, a, b: F.betainc(a, b, x)),
    "_cauchy_ppf": (0, lambda x, centre, scale: F.arctan((x - centre) / scale) / pi),
    "_cauchy_isf": (0, lambda x, centre, scale: -F.arctan((x - centre) / scale) / pi),
    "_skewnorm_ppf": (0, F._skewnorm_cdf),
    "_skewnorm_isf": (0, lambda *operands: -F._skewnorm_cdf(*operands)),
}
# fmt: on
for _kind, _signs in {"j": (1, -1), "y": (1, -1), "i": (1, 1), "k": (-1, -1)}.items():
    _name = f"_spherical_{_kind}n"
    EQUIVALENTS[f"{_name}_d"] = _spherical(_name, *_signs)
    SLOPES[_name] = [None, EQUIVALENTS[f"{_name}_d"]]

# These are constant between their jumps.
STEPWISE = {"gammasgn", "round", "_binom_ppf", "_binom_isf", "_nbinom_ppf", "_nbinom_isf"}
# Their scaling makes these no analytic functions of a complex operand.
ONLY_REAL = {"airye", "ive", "jve", "yve"}
