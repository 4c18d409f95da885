"""The common methods of `np.random.Generator`, drawn natively from the generator's own state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.trace import current
from numfuse.frontend.values.broadcasting import broadcast_into, broadcast_shape
from numfuse.frontend.values.convert import as_shape, is_number, require, traced, value_of
from numfuse.frontend.values.lowerings import DECLINED, RULES
from numfuse.frontend.values.tracers import Opaque, TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, ArrayType
from numfuse.libraries.numpy.operands import FLOAT64, flat
from numfuse.ops import build
from numfuse.ops.build import repeat
from numfuse.ops.effects.draws import OPENING, draw, open_generator
from numfuse.ops.sources import Undefined
from numfuse.ops.views import Window

_LARGEST_RATE = 2.0**63 - 10 * 2.0**31.5  # Of `poisson`, as in NumPy.


def _require_all(holds: Value, message: str, kind: type[Exception] = ValueError) -> None:
    require(build.reduce("bitwise_and", holds), kind, message)


def _not_negative(value: Value, name: str) -> Value:
    is_negative = build.apply(
        "bitwise_and", build.apply("signbit", value), build.apply("equal", value, value)
    )
    _require_all(build.apply("invert", is_negative), f"{name} < 0")
    return value


def _positive(value: Value, name: str) -> Value:
    _require_all(build.apply("invert", build.apply("less_equal", value, 0)), f"{name} <= 0")
    return value


def _uniform(low: Value, high: Value) -> Sequence[Value]:
    width = build.subtract(high, low)
    _require_all(build.apply("isfinite", width), "the range exceeds valid bounds", OverflowError)
    return low, _not_negative(width, "high - low")


def _poisson(lam: Value) -> Sequence[Value]:
    _require_all(build.apply("greater_equal", lam, 0), "lam < 0 or lam is NaN")
    _require_all(build.apply("less_equal", lam, _LARGEST_RATE), "lam value too large")
    return (lam,)


def _integers(low: Value, high: Value) -> Sequence[Value]:
    _require_all(build.apply("less", low, high), "low >= high")
    unused = build.full(low.shape, 0, INDEX)  # A mask, and whether to use it.
    return low, build.subtract(build.subtract(high, low), 1), unused, unused


# For each method: its C function, its defaults, and what makes that function's arguments.
_METHODS: dict[str, tuple[str, dict[str, Any], Callable[..., Sequence[Value]]]] = {
    "random": ("standard_uniform", {}, tuple),
    "standard_normal": ("standard_normal", {}, tuple),
    "standard_exponential": ("standard_exponential", {}, tuple),
    "uniform": ("uniform", {"low": 0.0, "high": 1.0}, _uniform),
    "normal": ("normal", {"loc": 0.0, "scale": 1.0}, lambda a, b: (a, _not_negative(b, "scale"))),
    "lognormal": (
        "lognormal",
        {"mean": 0.0, "sigma": 1.0},
        lambda a, b: (a, _not_negative(b, "sigma")),
    ),
    "exponential": ("exponential", {"scale": 1.0}, lambda a: (_not_negative(a, "scale"),)),
    "gamma": (
        "gamma",
        {"shape": None, "scale": 1.0},
        lambda a, b: (_not_negative(a, "shape"), _not_negative(b, "scale")),
    ),
    "beta": ("beta", {"a": None, "b": None}, lambda a, b: (_positive(a, "a"), _positive(b, "b"))),
    "poisson": ("poisson", {"lam": 1.0}, _poisson),
    "integers": ("bounded_uint64", {"low": None, "high": None}, _integers),
}


def open_state(generator: Any) -> None:
    """Find a generator's state where it is made, so that no loop has to."""
    if isinstance(generator, Opaque) and type(generator.example) is np.random.Generator:
        generator.state = call_host(
            OPENING, open_generator, [generator], {}, 0, effect=Effect.DRAWS
        )


def _bound(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any] | None:
    """The parameters and the size, if the call has nothing else."""
    defaults = {**_METHODS[name][1], "size": None}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(key, kind, default=None) for key in defaults])
    try:
        *parameters, size = {**defaults, **signature.bind(*args, **kwargs).arguments}.values()
    except TypeError:
        return None
    if name == "integers" and parameters[1] is None:
        parameters = [0, parameters[0]]
    kinds = "i" if name == "integers" else "biuf"
    for item in parameters:
        is_numeric = is_number(item) or (isinstance(item, TracedArray) and name != "integers")
        is_huge = type(item) is int and abs(item) >= 2**63
        if not is_numeric or is_huge or traced(item).dtype.kind not in kinds:
            return None
    return None if isinstance(size, Opaque) else (parameters, size)


def drawn(method: BoundMethod, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of this method call, or DECLINED if Python has to make it."""
    generator, name = method.receiver, method.name
    is_plain = isinstance(generator, Opaque) and type(generator.example) is np.random.Generator
    if not is_plain or name not in _METHODS or not (found := _bound(name, args, kwargs)):
        return DECLINED
    if generator.state is None and generator.birth < 0:
        with current().at_root():
            open_state(generator)
    if generator.state is None:
        return DECLINED
    (parameters, size), (symbol, _, prepare) = found, _METHODS[name]
    values = [value_of(item, INDEX if name == "integers" else FLOAT64) for item in parameters]
    own = broadcast_shape([value.shape for value in values])
    shape = own if size is None else as_shape(size)
    if len(own) > len(shape) or (
        name == "integers" and not dims.nonnegative(dims.product(shape) - 1)
    ):
        return DECLINED  # NumPy checks no bounds for an empty result.
    values = list(prepare(*(broadcast_into(value, own) for value in values)) if values else ())
    dtype = INDEX if name in ("integers", "poisson") else FLOAT64

    def one(operands: Sequence[Value], position: Value) -> Value:
        operands = [generator.state.value, *operands, position]
        return draw(f"Generator.{name}", f"random_{symbol}", dtype, operands)

    if size is None and not shape:
        return TracedScalar(one(values, build.full((), 0, INDEX)), is_python=name != "integers")
    columns = [flat(broadcast_into(value, shape)) for value in values]

    def step(index: Value, filled: Value) -> list[Value]:
        place = Window((), (index.dim,))
        number = one([build.view(item, place) for item in columns], index)
        return [build.update(filled, place, number)]

    count = dims.product(shape)
    (filled,) = repeat(count, [Undefined(ArrayType((count,), dtype))()], step)
    return fresh(build.reshape(filled, shape))


RULES.call_method, RULES.note_host_result = drawn, open_state
