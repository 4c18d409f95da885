"""Roots of systems, minima and fits, which SciPy finds with compiled callbacks.

A minimum is differentiated as a root of the gradient. A variable that rests on a bound has another
equation, which says that it stays there.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import optimize

from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.control.callees import model, quiet
from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.control.subprograms import Compiled
from numfuse.frontend.values import specialisation, structures
from numfuse.frontend.values.convert import fit, truth, value_of
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir.graph import Region, Value
from numfuse.libraries.numpy.linear_systems import as_columns
from numfuse.libraries.numpy.operands import FLOAT64, flat, static
from numfuse.libraries.scipy.solving import calls, hosting
from numfuse.libraries.scipy.solving.calls import call
from numfuse.ops import build
from numfuse.ops.factorisations import matrices
from numfuse.ops.slopes import at_order, nan_where, order
from numfuse.transforms import implicit

Function = Callable[[Any], Any]  # Of tracers.
_START = np.array([1.5, 0.5, 1.2])  # Of the small problems by which a result's fields are learned.
_NEAR = 1e-4  # A Newton step. Solvers often give up this close, for lack of precision.
_BOUNDED = ("l-bfgs-b", "tnc", "slsqp", "powell", "nelder-mead", "trust-constr", "cobyla", "cobyqa")
_MISFIT = "a solver's function returns an array of another size than its result has"
_LOSSES: Mapping[str, Function] = {  # Of a squared residual.
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(np.maximum(z, 1)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


def _start(x0: Any, ndim: Sequence[int] | None = (0, 1)) -> Any:
    """SciPy works in the precision of some narrower floats."""
    start = calls.numbers(x0, "x0", ndim, "iuf")
    calls.require(start.dtype.kind != "f" or start.dtype == FLOAT64, f"`x0` of dtype {start.dtype}")
    return fresh(flat(value_of(start, FLOAT64)))


def _callback(function: Any, shapes: Any, args: Any, count: int = 1) -> Compiled:
    """A minimum has one derivative fewer than its objective."""
    with at_order(depth + 1) if (depth := order.get()) else contextlib.nullcontext():
        found = hosting.callback(function, shapes, args, count)
    calls.require(found.region.results[0].dtype.kind != "c", "a function with complex values")
    return found


def _with_jacobian(fun: Any, x: Any, args: Any, jac: Any) -> tuple[Compiled, Any]:
    """With `jac=True`, the function returns it too."""
    calls.require(not isinstance(jac, str) or jac != "cs", "complex steps")
    jac = hosting.callback(jac, [x.dims], args) if callable(jac) else static(jac)
    return _callback(fun, [x.dims], args, 2 if jac is True else 1), jac


def _values(function: Compiled, *arguments: Any) -> Any:
    """The callback's first result, as a vector."""
    given = [one.value for one in arguments]
    with spliced():
        found = implicit.applied(quiet(function.region), *given)[0]
    return fresh(flat(build.cast(found, FLOAT64)))


def _region(function: Function, x: Value) -> Region:
    return model(lambda point: [function(fresh(point)).value], [x])


def _solution(equations: Region, at: Value, matrix: Value, is_success: Any) -> Any:
    """A solver that has given up far from a solution leaves a point whose slopes are NaN."""
    with spliced():
        root = implicit.root_of_system(equations, at, matrix)
        if is_success is True:
            return fresh(root)
        step = matrices.solve(matrix, as_columns(*implicit.applied(equations, at)))
    is_near = np.all(abs(fresh(step)[:, 0]) <= _NEAR * (1 + abs(fresh(at))))
    return fresh(implicit.moving_as(root, nan_where(truth(~(is_near | is_success)), root)))


def _root(residuals: Function, x: Any, is_success: Any) -> Any:
    at = x.value
    region = _region(lambda point: fresh(fit(residuals(point).value, at.shape, _MISFIT)), at)
    with spliced():
        matrix = implicit.jacobian(region, at)
    return _solution(region, at, matrix, is_success)


def _minimum(objective: Function, x: Any, is_success: Any, bounds: Any = None) -> Any:
    """A bound holds a variable if a Newton step along its axis would cross that bound."""
    at = x.value
    region = _region(objective, at)
    equations = gradient = implicit.region_of(lambda x: [implicit.gradient(region, x)], [at])
    with spliced():
        (slopes,), matrix = implicit.applied(gradient, at), implicit.jacobian(gradient, at)
    if bounds is not None:
        where: Any = np.where  # Of tracers.
        (low, high), slope = bounds, fresh(slopes)
        bound = where(slope > 0, low, high)
        is_near = abs(x - bound) * abs(fresh(matrices.diagonal(matrix))) <= abs(slope)
        is_held = (is_near & (slope != 0)) | (low == high)
        held, rests = is_held.value, where(is_held, bound, 0.0).value
        matrix = where(is_held[:, None], fresh(matrices.identity_like(matrix)), fresh(matrix)).value
        equations = implicit.region_of(
            lambda x: [
                build.select(held, build.subtract(x, rests), *implicit.applied(gradient, x))
            ],
            [at],
        )
    return _solution(equations, at, matrix, is_success)


def _squares(function: Compiled, x: Any) -> Any:
    return np.sum(_values(function, x) ** 2)


def _moving(item: Any, model: Any) -> Any:
    """A field with the derivatives of `model`, which has its elements."""
    own = item.value
    moves = fit(flat(value_of(model, own.dtype)), (own.type.size,), _MISFIT)
    return like(item, implicit.moving_as(own, build.reshape(moves, own.shape)))


def _with_models(result: Any, root: Any, **models: Any) -> Any:
    """The fields that have no model refuse to be differentiated."""

    def field(name: str, item: Any) -> Any:
        if name in models:
            return _moving(item, models[name])
        refusing = functools.partial(hosting.without_derivative, sources=[root.value], name=name)
        return structures.map_nested(refusing, item)

    return calls.record(type(result), **{name: field(name, one) for name, one in result.items()})


def _cubes(x: Any) -> Any:
    return x + 0.1 * x**3 - 1


def _slopes(x: Any) -> Any:
    return np.diag(1 + 0.3 * x**2)


def fsolve(func: Any, x0: Any, args: Any, fprime: Any, full_output: Any, **options: Any) -> Any:
    x, full_output = _start(x0, None), calls.flag(full_output)
    function, fprime = _with_jacobian(func, x, calls.as_arguments(args), fprime)
    example = (_cubes, _START, (), fprime and _slopes, full_output)
    expected = hosting.rehearsed(optimize.fsolve, {3: x.dims[0]}, *example)
    given = (function, x, (), fprime, full_output)
    found = hosting.solve("scipy.optimize.fsolve", optimize.fsolve, expected, *given, **options)
    if not order.get():
        return found
    if not full_output:  # SciPy warns of a failure.
        return _root(functools.partial(_values, function), found, True)
    root = _root(functools.partial(_values, function), found[0], found[2] == 1)
    return root, _with_models(found[1], root, fvec=_values(function, root)), *found[2:]


def root(fun: Any, x0: Any, args: Any, method: Any, jac: Any, callback: Any, **options: Any) -> Any:
    calls.require(type(method) is str, "a `method` that is no string")
    calls.require(callback is None, "`callback=`")
    is_fit = method.lower() == "lm"
    x = _start(x0, None if is_fit or method.lower() == "hybr" else [1])
    function, jac = _with_jacobian(fun, x, calls.as_arguments(args), jac)
    example = (_cubes, _START, (), method, _slopes if jac else None)
    expected = hosting.rehearsed(optimize.root, {} if is_fit else {3: x.dims[0]}, *example)
    expected["x"] = hosting.reals(*x.dims)
    given = (function, x, (), method, jac)
    found = hosting.solve("scipy.optimize.root", optimize.root, expected, *given, **options)
    if not order.get():
        return found
    if is_fit:
        root = _minimum(functools.partial(_squares, function), found["x"], found["success"])
    else:
        root = _root(functools.partial(_values, function), found["x"], found["success"])
    return _with_models(found, root, x=root, fun=_values(function, root))


def _limits(bounds: Any, are_pairs: bool = False) -> tuple[Any, Any]:
    """The lower and the upper bounds, as arrays. In a pair, None is no bound."""
    if isinstance(bounds, optimize.Bounds):
        bounds = call(getattr, bounds, "lb"), call(getattr, bounds, "ub")
    elif are_pairs and isinstance(bounds, list | tuple):
        calls.require(all(call(len, pair) == 2 for pair in bounds), "`bounds` that are no pairs")
        bounds = [
            [absent if pair[side] is None else pair[side] for pair in bounds]
            for side, absent in enumerate((-np.inf, np.inf))
        ]
    elif are_pairs:
        bounds = calls.numbers(bounds, "bounds", [2]).T
    calls.require(static(call(len, bounds)) == 2, "`bounds` that are no pair")
    return calls.floats(bounds[0], "bounds", [0, 1]), calls.floats(bounds[1], "bounds", [0, 1])


def minimize(
    fun: Any, x0: Any, args: Any, method: Any, jac: Any, hess: Any, hessp: Any, bounds: Any,
    constraints: Any, callback: Any, **options: Any,
) -> Any:  # fmt: skip
    calls.require(method is None or type(method) is str, "a `method` that is no string")
    calls.require(isinstance(constraints, tuple | list) and not constraints, "`constraints=`")
    calls.require(callback is None, "`callback=`")
    calls.without(options.get("options") or {}, "return_all", "workers")
    x, args, limits, kind = _start(x0), calls.as_arguments(args), None, str(method).lower()
    if bounds is not None:
        calls.require(method is None or kind in _BOUNDED, f"`bounds=` for {method}")
        keeps_feasible = kind == "trust-constr" and isinstance(bounds, optimize.Bounds)
        calls.require(not keeps_feasible, "`Bounds` for trust-constr")
        bounds = np.stack(limits := _limits(bounds, are_pairs=True), 1)
    function, jac = _with_jacobian(fun, x, args, jac)
    hess = hosting.callback(hess, [x.dims], args) if callable(hess) else hess
    hessp = hessp and hosting.callback(hessp, [x.dims, x.dims], args)
    value = function.region.results[0]
    number = float if function.subprogram.gives_python_numbers else value.dtype.type
    example = (
        *(lambda x: number(np.sum(x**2 / 2 + x**4 / 40 - x)), _START, (), method),
        _cubes if jac is True or isinstance(jac, Compiled) else jac,
        _slopes if isinstance(hess, Compiled) else hess,
        hessp and (lambda x, v: _slopes(x) @ v),
        limits and [(-2, 2)] * 3,
    )
    expected = hosting.rehearsed(optimize.minimize, {3: x.dims[0]}, *example)
    given = (function, x, (), method, jac, hess, hessp, bounds)
    found = hosting.solve("scipy.optimize.minimize", optimize.minimize, expected, *given, **options)
    if not order.get():
        return found
    root = _minimum(lambda x: np.sum(_values(function, x)), found["x"], found["success"], limits)
    return _with_models(found, root, x=root, fun=_values(function, root))


def _cost(residuals: Any, options: Mapping[str, Any]) -> Any:
    width = options.get("f_scale", 1.0)
    return 0.5 * width**2 * np.sum(_LOSSES[options.get("loss", "linear")]((residuals / width) ** 2))


def _require_plain_fit(options: Mapping[str, Any]) -> None:
    calls.without(options, "jac_sparsity", "callback", "workers")
    loss = options.get("loss", "linear")
    calls.require(type(loss) is str and loss in _LOSSES, "this `loss`")


def least_squares(
    fun: Any, x0: Any, jac: Any, bounds: Any, method: Any, args: Any, kwargs: Any, **options: Any
) -> Any:
    _require_plain_fit(options)
    calls.require(type(method) is str, "a `method` that is no string")

    def bound(function: Any) -> Any:
        return lambda x: call(function, x, *args, **(kwargs or {}))

    x, limits = _start(x0), _limits(bounds)
    function, jac = _with_jacobian(bound(fun), x, (), bound(jac) if callable(jac) else jac)
    known = [specialisation.constant(side.value) for side in limits]
    is_free = all(side is not None and np.isinf(side).all() for side in known)
    # The dtype of `active_mask` depends on that.
    reach = np.inf if is_free or method == "lm" else 9.0
    example = (lambda x: np.resize(_cubes(x), 5), _START, "2-point", (-reach, reach))
    expected = hosting.rehearsed(optimize.least_squares, {3: x.dims[0]}, *example, method=method)
    name, given = "scipy.optimize.least_squares", (function, x, jac, limits, method)
    found = hosting.solve(name, optimize.least_squares, expected, *given, **options)
    if not order.get():
        return found
    root = _minimum(
        lambda x: _cost(_values(function, x), options), found["x"], found["success"], limits
    )
    residuals = _values(function, root)
    return _with_models(found, root, x=root, fun=residuals, cost=_cost(residuals, options))


def _fit(model: Any, count: int, *args: Any, jac: Any, **options: Any) -> Any:
    """The callbacks have closed over the points. SciPy may count parameters by a signature."""

    def function(_: Any, *parameters: Any) -> Any:
        return model(*parameters)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    if options["p0"] is None:
        names = [inspect.Parameter(f"p{at}", kind) for at in range(count + 1)]
        vars(function)["__signature__"] = inspect.Signature(names)
    slopes = (lambda _, *parameters: jac(*parameters)) if callable(jac) else jac
    return optimize.curve_fit(function, *args, jac=slopes, **options)


def curve_fit(
    f: Any, xdata: Any, ydata: Any, p0: Any, sigma: Any, bounds: Any, jac: Any, **options: Any
) -> Any:
    _require_plain_fit(options)
    calls.without(options, "nan_policy")
    calls.require(not calls.flag(options.pop("full_output", False)), "`full_output=True`")
    calls.require(not isinstance(jac, str) or jac != "cs", "complex steps")
    is_array = isinstance(xdata, list | tuple | TracedArray)
    calls.require(is_array and callable(f), "`xdata` that is no array")
    x, y = calls.floats(xdata, "xdata"), calls.floats(ydata, "ydata")
    if p0 is None:
        kinds = [one.kind for one in inspect.signature(f).parameters.values()]
        count = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds) - 1
        calls.require(count > 0, "a function whose parameters cannot be counted")
    else:
        count = static(call(len, p0 := _start(p0)))
    limits, shapes = _limits(bounds), [()] * count
    function = _callback(lambda *p: call(f, x, *p), shapes, ())
    slopes = hosting.callback(lambda *p: call(jac, x, *p), shapes) if callable(jac) else jac
    options |= {"p0": p0, "sigma": sigma, "bounds": limits, "jac": slopes}
    name, expected = "scipy.optimize.curve_fit", (hosting.reals(count), hosting.reals(count, count))
    best, covariance = hosting.solve(name, _fit, expected, function, count, x, y, **options)
    if not order.get():
        return best, covariance

    def cost(p: Any) -> Any:
        residuals = _values(function, *(p[at] for at in range(count))) - y
        spread = calls.numbers(1.0 if sigma is None else sigma, "sigma")
        if spread.ndim == 2:
            return _cost(np.linalg.solve(np.linalg.cholesky(spread), residuals), options)
        return _cost(residuals / spread, options)

    root = _minimum(cost, best, True, limits)  # SciPy raises on a failure.
    return root, hosting.without_derivative(covariance, [root.value], "pcov")
