"""The distributions of single numbers, as one table for `Generator` and `RandomState`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_together
from numfuse.frontend.values.convert import fit
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, DType
from numfuse.libraries.numpy.operands import FLOAT64, folded
from numfuse.libraries.numpy.random.parameters import (
    dtype_among,
    forbid,
    insist,
    numbers,
    result,
    shape_of,
    spread,
)
from numfuse.libraries.numpy.random.streams import LEGACY, METHODS, NEW, Stream, lowers, numpy_fuses
from numfuse.ops import build, slopes

_LARGEST_RATE = 2.0**63 - 10 * 2.0**31.5  # Of `poisson`, as in NumPy.
# Takes a parameter, its name, and how NumPy's messages speak of a NaN in this call.
_Constraint: TypeAlias = Callable[[Value, str, str], None]


def _any(value: Value, name: str, nan: str) -> None:
    pass


def not_negative(value: Value, name: str, nan: str = "") -> None:
    if value.dtype.kind != "f":
        forbid(folded("less", value, 0), f"{name} < 0")
        return
    signs = folded("signbit", value), folded("invert", folded("isnan", value))  # Nor is -0.0.
    forbid(
        build.apply("bitwise_and", *signs) if value.shape else build.all_of(*signs), f"{name} < 0"
    )


def _positive(value: Value, name: str, nan: str) -> None:
    forbid(folded("less_equal", value, 0), f"{name} <= 0")


def _positive_number(value: Value, name: str, nan: str) -> None:
    forbid(folded("isnan", value), f"{name} must not be NaN")
    _positive(value, name, nan)


def _within(above: str, low: float, below: str | None, faults: str) -> _Constraint:
    def constraint(value: Value, name: str, nan: str) -> None:
        message = faults.format(name, nan=nan)
        insist(folded(above, value, low), message)
        if below:
            insist(folded(below, value, 1), message)

    return constraint


probability = _within("greater_equal", 0, "less_equal", "{0} < 0, {0} > 1 or {0} {nan}")
_possible = _within("greater", 0, "less_equal", "{0} <= 0, {0} > 1 or {0} contains NaNs")
_uncertain = _within("greater_equal", 0, "less", "{0} < 0, {0} >= 1 or {0} {nan}")
_above_one = _within("greater", 1, None, "{0} <= 1 or {0} {nan}")
_from_one = _within("greater_equal", 1, None, "{0} < 1 or {0} {nan}")


def _rate(value: Value, name: str, nan: str) -> None:
    checks = [
        (folded("greater_equal", value, 0), f"lam < 0 or lam {nan}"),
        (folded("less_equal", value, _LARGEST_RATE), "lam value too large"),
    ]
    for holds, message in checks[:: -1 if value.shape else 1]:
        insist(holds, message)


def _corners(left: Value, mode: Value, right: Value) -> None:
    forbid(fresh(left) > fresh(mode), "left > mode")
    forbid(fresh(mode) > fresh(right), "mode > right")
    forbid(fresh(left) == fresh(right), "left == right")


def _urn(good: Value, bad: Value, sample: Value) -> None:
    forbid(fresh(good) + fresh(bad) < fresh(sample), "ngood + nbad < nsample")


def _small_urn(good: Value, bad: Value, sample: Value) -> None:
    for value in (good, bad):
        insist(folded("less", value, 10**9), "both ngood and nbad must be less than 1000000000")
    _urn(good, bad, sample)


def _bounded_rate(*values: Value) -> None:
    for check, value, name in zip((_positive_number, _possible), values, "np", strict=True):
        check(value, name, "")
    n, p = map(fresh, values)
    message = "n too large or p too small, see Generator.negative_binomial Notes"
    forbid((1 - p) / p * (n + 10 * np.sqrt(n)) > _LARGEST_RATE, message)


@dataclass(frozen=True)
class _Distribution:
    """`standard` names the sampler that is stretched by the last parameter and, if `is_shifted`,
    moved by the first. That sampler takes `fixed`, or else the other parameters."""

    parameters: dict[str, _Constraint]
    defaults: Sequence[float] = ()
    dtype: DType = FLOAT64
    standard: str | None = None
    is_shifted: bool = False
    fixed: Sequence[float] = ()
    whole: Sequence[str] = ()  # The parameters that are integers.
    together: Callable[..., None] | None = None  # A check of all the parameters, ahead of theirs.


_LOCATED = _Distribution({"loc": _any, "scale": not_negative}, (0.0, 1.0), is_shifted=True)
_SCALED = _Distribution({"scale": not_negative}, (1.0,))
_URN = {"ngood": not_negative, "nbad": not_negative, "nsample": not_negative}
_FREEDOMS: dict[str, _Constraint] = {"dfnum": _positive, "dfden": _positive}
_NEW = {
    "normal": replace(_LOCATED, standard="standard_normal"),
    "laplace": replace(_LOCATED, standard="laplace", fixed=(0, 1)),
    "gumbel": replace(_LOCATED, standard="gumbel", fixed=(0, 1)),
    "logistic": replace(_LOCATED, standard="logistic", fixed=(0, 1)),
    "exponential": replace(_SCALED, standard="standard_exponential"),
    "rayleigh": replace(_SCALED, standard="rayleigh", fixed=(1,)),
    "gamma": _Distribution(
        {"shape": not_negative, "scale": not_negative}, (1.0,), standard="standard_gamma"
    ),
    "lognormal": _Distribution({"mean": _any, "sigma": not_negative}, (0.0, 1.0)),
    "beta": _Distribution({"a": _positive, "b": _positive}),
    "chisquare": _Distribution({"df": _positive}),
    "f": _Distribution(_FREEDOMS),
    "noncentral_chisquare": _Distribution({"df": _positive, "nonc": not_negative}),
    "noncentral_f": _Distribution({**_FREEDOMS, "nonc": not_negative}),
    "pareto": _Distribution({"a": _positive}),
    "power": _Distribution({"a": _positive}),
    "standard_cauchy": _Distribution({}),
    "standard_t": _Distribution({"df": _positive}),
    "triangular": _Distribution(dict.fromkeys(("left", "mode", "right"), _any), together=_corners),
    "vonmises": _Distribution({"mu": _any, "kappa": not_negative}),
    "wald": _Distribution({"mean": _positive, "scale": _positive}),
    "weibull": _Distribution({"a": not_negative}),
    "binomial": _Distribution({"n": not_negative, "p": probability}, (), INDEX, whole=["n"]),
    "geometric": _Distribution({"p": _possible}, (), INDEX),
    "hypergeometric": _Distribution({**_URN}, (), INDEX, whole=[*_URN], together=_small_urn),
    "logseries": _Distribution({"p": _uncertain}, (), INDEX),
    "negative_binomial": _Distribution({"n": _any, "p": _any}, (), INDEX, together=_bounded_rate),
    "poisson": _Distribution({"lam": _rate}, (1.0,), INDEX),
    "zipf": _Distribution({"a": _above_one}, (), INDEX),
}
_LEGACY = _NEW | {
    "standard_normal": _Distribution({}),
    "standard_exponential": _Distribution({}),
    "standard_gamma": _Distribution({"shape": not_negative}),
    "hypergeometric": replace(
        _NEW["hypergeometric"], parameters={**_URN, "nsample": _from_one}, together=_urn
    ),
    "negative_binomial": _Distribution({"n": _positive, "p": probability}, (), INDEX),
}
# The samplers that a `RandomState` has in common with a `Generator`.
_SHARED = ("standard_uniform", "uniform", "laplace", "gumbel", "logistic", "triangular", "poisson")


def sample(stream: Stream, name: str, dtype: DType, shape: Shape, *values: Value) -> Value:
    if stream.is_legacy and name not in _SHARED:
        return stream.many(f"method_{name}", dtype, shape, *values)
    if name == "inverted_exponential":
        shares = build.cast(sample(stream, "standard_uniform", dtype, shape), FLOAT64)
        logarithms = stream.many("log1p", FLOAT64, shape, build.apply("negative", shares))
        return build.cast(build.apply("negative", logarithms), dtype)
    suffix = "_f" if dtype == np.float32 else ""
    given = values[::-1] if name == "binomial" else values
    return stream.many(f"random_{name}{suffix}", dtype, shape, *given)


def _transformed(
    stream: Stream, name: str, kind: _Distribution, shape: Shape, *values: Value
) -> Value:
    """A derivative needs the parameters outside the draw. Otherwise that is only faster."""
    if name == "lognormal" and slopes.order.get():
        return build.apply("exp", _transformed(stream, "normal", _NEW["normal"], shape, *values))
    if not kind.standard or (kind.is_shifted and numpy_fuses() and not slopes.order.get()):
        return sample(stream, name, kind.dtype, shape, *values)
    others = [build.constant(one, FLOAT64) for one in kind.fixed] or values[kind.is_shifted : -1]
    scaled = build.multiply(values[-1], sample(stream, kind.standard, FLOAT64, shape, *others))
    return build.add(values[0], scaled) if kind.is_shifted else scaled


def _lowering(name: str, kind: _Distribution) -> Callable[..., Any]:
    required = [inspect.Parameter.empty] * (1 + len(kind.parameters) - len(kind.defaults))
    pairs = zip(
        ("stream", *kind.parameters, "size"), (*required, *kind.defaults, None), strict=True
    )
    way = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(key, way, default=one) for key, one in pairs])

    def lower(*args: Any, **kwargs: Any) -> Any:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        stream, *given, size = bound.args
        dtypes = (INDEX if key in kind.whole else FLOAT64 for key in kind.parameters)
        values = list(map(numbers, given, dtypes))
        if kind.together:
            kind.together(*values)
        nan = "contains NaNs" if any(value.shape for value in values) else "is NaN"
        for (key, constraint), value in zip(kind.parameters.items(), values, strict=True):
            constraint(value, key, nan)
        shape, values = spread(values, size)
        return result(_transformed(stream, name, kind, shape, *values), size)

    lower.__signature__ = signature  # type: ignore[attr-defined]
    return lower


for _class, _table in ((NEW, _NEW), (LEGACY, _LEGACY)):
    METHODS.update({(_class, name): _lowering(name, kind) for name, kind in _table.items()})


@lowers("uniform", NEW, LEGACY)
def _uniform(stream: Stream, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    start, stop = numbers(low), numbers(high)
    width = build.subtract(*broadcast_together([stop, start]))
    what = "Range" if stream.is_legacy or width.shape else "high - low range"
    insist(build.apply("isfinite", width), f"{what} exceeds valid bounds", OverflowError)
    if not stream.is_legacy:
        not_negative(width, "high - low")
    shape, values = spread([start, width], size)
    kind = replace(_LOCATED, standard="standard_uniform")
    return result(_transformed(stream, "uniform", kind, shape, *values), size)


def _standard(stream: Stream, name: str, size: Any, dtype: Any, out: Any, *values: Value) -> Any:
    """A sampler that has a float32 form, and may fill `out`."""
    dtype = dtype_among(dtype, "f")
    if out is not None:
        is_fit = isinstance(out, TracedArray) and out.visible_dtype == dtype and out.writeable
        if not is_fit or not out.flags.c_contiguous:
            raise Unlowered
        if size is not None:
            fit(out.value, shape_of(size), "size must match out.shape when used together")
        size = out.shape
    shape, given = spread([build.cast(value, dtype) for value in values], size)
    drawn = sample(stream, name, dtype, shape, *given)
    if out is None:
        return result(drawn if size is not None or shape else build.cast(drawn, FLOAT64), size)
    out.write(drawn)
    return out


@lowers("random", NEW)
def _random(stream: Stream, size: Any = None, dtype: Any = float, out: Any = None) -> Any:
    return _standard(stream, "standard_uniform", size, dtype, out)


@lowers("standard_normal", NEW)
def _standard_normal(stream: Stream, size: Any = None, dtype: Any = float, out: Any = None) -> Any:
    return _standard(stream, "standard_normal", size, dtype, out)


@lowers("standard_exponential", NEW)
def _standard_exponential(
    stream: Stream, size: Any = None, dtype: Any = float, method: Any = "zig", out: Any = None
) -> Any:
    if type(method) is not str:
        raise Unlowered
    name = "standard_exponential" if method == "zig" else "inverted_exponential"
    return _standard(stream, name, size, dtype, out)


@lowers("standard_gamma", NEW)
def _standard_gamma(
    stream: Stream, shape: Any, size: Any = None, dtype: Any = float, out: Any = None
) -> Any:
    not_negative(value := numbers(shape), "shape")
    return _standard(stream, "standard_gamma", size, dtype, out, value)


@lowers("random random_sample", LEGACY)
def _random_sample(stream: Stream, size: Any = None) -> Any:
    return _random(stream, size)


@lowers("rand", LEGACY)
def _rand(stream: Stream, *sizes: Any) -> Any:
    return _random(stream, sizes or None)


@lowers("randn", LEGACY)
def _randn(stream: Stream, *sizes: Any) -> Any:
    return _standard_normal(stream, sizes or None)
