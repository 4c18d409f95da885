"""`quad`. The usual case is native, and SciPy takes the rest, with the integrand compiled.

The derivative is Leibniz's: the integral of the integrand's derivative, its values at the moving
ends, and its jumps at moving `points`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import integrate

from numfuse.errors import CaptureError
from numfuse.frontend.control.callees import quiet
from numfuse.frontend.control.regions import branch
from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.control.subprograms import Compiled
from numfuse.frontend.trace import current
from numfuse.frontend.values import specialisation
from numfuse.frontend.values.convert import traced, truth, value_of
from numfuse.frontend.values.tracers import TracedScalar, fresh
from numfuse.ir.graph import Region, Value
from numfuse.libraries.numpy.operands import FLOAT64, static
from numfuse.libraries.scipy.solving import calls, hosting
from numfuse.libraries.scipy.solving.intrinsics import constant
from numfuse.libraries.scipy.solving.polyfills import quadrature
from numfuse.ops import build
from numfuse.ops.control.calls import close, inputs_for
from numfuse.ops.slopes import order
from numfuse.ops.tables import Tangents
from numfuse.ops.tools import scale, total
from numfuse.transforms import implicit
from numfuse.transforms.sensitivities import by_columns, with_rule

_NAME = "scipy.integrate.quad"
_ULPS = 2.0**-48  # A step that is sure to cross a break point.
_MOST_PARTS = 10_000  # Room for them all is cleared at each call that needs a second.


@functools.cache
def _rule(count: int) -> tuple[Any, ...]:
    """The nodes, their Kronrod weights, and the Gauss weights, which every other one has."""
    from scipy.integrate._rules import GaussKronrodQuadrature

    nodes, kronrod = GaussKronrodQuadrature(count).nodes_and_weights
    gauss = np.zeros(count)
    gauss[1::2] = np.polynomial.legendre.leggauss(count // 2)[1]
    return np.array(nodes), np.array(kronrod), gauss


def _compare() -> tuple[Any, Any]:
    problems: list[Any] = [(np.log, 0, 1, ()), (np.cos, 40, 0, ()), (np.exp, -np.inf, 1, (-1,))]
    ours = [
        quadrature.integrate(f, _rule(15 if ends else 21), a, b, ends, 1e-4, 1e-4, 50)[:2]
        for f, a, b, ends in problems
    ]
    return ours, [integrate.quad(f, a, b, (), 0, 1e-4, 1e-4, 50) for f, a, b, _ in problems]


def _is_native(function: Compiled, limit: Any, options: Mapping[str, Any]) -> bool:
    """It samples many points at once, and SciPy may start again, so nothing else may see that."""
    try:
        calls.agrees(_compare)
    except calls.Uncovered:
        return False
    is_watched = current().exceptions.handlers or any(n.calls_host for n in function.region.nodes)
    is_plain = all(one is None for one in options.values())
    return is_plain and not is_watched and type(limit) is int and 1 < limit <= _MOST_PARTS


def quad(
    func: Any, a: Any, b: Any, args: Any, full_output: Any, epsabs: Any, epsrel: Any, limit: Any,
    **options: Any,
) -> Any:  # fmt: skip
    calls.require(not calls.flag(full_output), "`full_output=True`")
    calls.require(not calls.flag(options.pop("complex_func", False)), "`complex_func=True`")
    ends = [value_of(calls.numbers(one, "a limit", [0]), FLOAT64) for one in (a, b)]
    function = hosting.callback(func, [None], calls.as_arguments(args))
    (value,) = function.region.results
    calls.require(not value.ndim and value.dtype.kind != "c", "an integrand that is no real number")
    integrand = implicit.region_of(
        lambda x: [build.cast(implicit.applied(quiet(function.region), x)[0], FLOAT64)], ends[:1]
    )
    settings = {"epsabs": epsabs, "epsrel": epsrel, "limit": static(limit)}

    def in_scipy() -> Any:
        return hosting.solve(
            _NAME, integrate.quad, (0.0, 0.0), function, a, b, **settings, **options
        )

    def sample(points: Any) -> Any:
        at = points.value
        with spliced():
            values = implicit.mapped(integrand, at)
        return fresh(values)

    if _is_native(function, settings["limit"], options):
        known = map(specialisation.constant, ends)
        signs = sorted({int(np.sign(end)) for end in known if end is not None and np.isinf(end)})
        rule = tuple(map(traced, _rule(15 if signs else 21)))
        given = (sample, rule, a, b, tuple(signs[::-1]), *settings.values())
        *found, stands = current().call(quadrature.integrate, *given)
        area, error = branch(truth(stands), lambda: tuple(found), in_scipy)
    else:
        area, error = in_scipy()
    if order.get():
        fixed, varying = hosting.split_options(settings | options)
        area = value_of(constant(area), FLOAT64)
        with spliced():
            area = _integral(integrand, fixed, {"a": ends[0], "b": ends[1], **varying}, area)
        area = TracedScalar(area, is_python=True)
    return area, constant(error)


def _area(options: Mapping[str, Any], function: Any, **arguments: Any) -> Any:
    return integrate.quad(function, **options, **arguments)[0]


def _jumps(closed: Region, held: Sequence[Value], given: Mapping[str, Value], move: Value) -> Value:
    """Each break point between the ends closes one integral and opens another."""
    points = build.cast(given["points"], FLOAT64)
    a, b = (build.broadcast(given[name], points.shape) for name in "ab")
    gap = build.add(build.multiply(build.apply("absolute", implicit.frozen(points)), _ULPS), 1e-300)
    height = implicit.region_of(lambda x: implicit.applied(closed, *held, x), [given["a"]])
    left, right = (implicit.mapped(height, at(points, gap)) for at in (build.subtract, build.add))
    sides = [build.cast(build.apply("less", end, points), FLOAT64) for end in (a, b)]
    passed = scale(build.subtract(*sides), build.subtract(left, right))
    return build.reduce("add", scale(build.cast(move, FLOAT64), passed))


def _integral(
    integrand: Region,
    options: Mapping[str, Any],
    arguments: Mapping[str, Value],
    area: Value | None = None,
) -> Value:
    """The `arguments` begin with the ends. It is computed here unless its `area` is given."""
    captured, names = inputs_for(integrand.free_values()), list(arguments)
    closed = close(integrand, captured)

    def rule(area: Value, operands: Sequence[Value], tangents: Tangents) -> Value | None:
        given, held = dict(zip(names, operands, strict=False)), operands[len(names) :]
        moves = dict(zip(names, tangents, strict=False))
        if options.get("weight") and any(map(moves.get, ("a", "b", "wvar"))):
            hint = "put the weight into the integrand"
            raise CaptureError(
                "`quad` with a weight is differentiated for it, or an end", hint=hint
            )

        def column(direction: Tangents) -> Value:
            slope = implicit.region_of(
                lambda x: implicit.pushed(closed, [*held, x], [*direction, None]), [area]
            )
            return _integral(slope, options, given)

        def edge(name: str, sign: int) -> Value | None:
            if not (move := moves[name]):
                return None
            (height,) = build.branch(
                build.apply("isinf", given[name]),
                lambda: [build.zeros(area.type)],
                lambda: implicit.applied(closed, *held, given[name]),
            )
            return scale(move, build.multiply(height, sign))

        inside = by_columns(area, held, tangents[len(names) :], column)
        jumps = (move := moves.get("points")) and _jumps(closed, held, given, move)
        return total(inside, edge("a", -1), edge("b", 1), jumps)

    if area is None:
        solver = functools.partial(_area, options)
        area = hosting.solve_again(_NAME, solver, arguments["a"].type, integrand, arguments)
    return with_rule(area, [*arguments.values(), *captured], rule)
