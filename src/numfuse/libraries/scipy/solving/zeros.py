"""`brentq` and `newton`, whose iterations are native, with the callbacks inline."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from numfuse.frontend.trace import active
from numfuse.frontend.values.convert import is_number
from numfuse.frontend.values.tracers import python_int
from numfuse.libraries.scipy.solving import calls
from numfuse.libraries.scipy.solving.calls import call
from numfuse.libraries.scipy.solving.intrinsics import leave_to_scipy_if, root_of
from numfuse.libraries.scipy.solving.polyfills import zeros


def _bound(function: Any, args: Any) -> Callable[[Any], Any] | None:
    return None if function is None else lambda x: call(function, x, *args)


def _result(function: Any, found: Any, method: str, full_output: Any) -> Any:
    x, *counts = (call(operator.getitem, found, at) for at in range(4))
    root = root_of(function, x)
    if not calls.flag(full_output):
        return root
    fields = call(zeros.summary, root, *counts, method)
    return root, calls.record(optimize.RootResults, **fields) if active() else fields


def _cubic(x: Any, level: float) -> Any:
    return x**3 - 2 * x - level


def _compare_brentq() -> tuple[Any, Any]:
    problems = [(_cubic, -1.0, 9.0, (5.0,)), (np.tan, 1.0, 2.0, ()), (np.cbrt, -1.0, 2.0, ())]
    settings = (1e-6, 1e-10, 99, True, False)
    ours = [brentq(*problem, *settings) for problem in problems]
    return ours, [optimize.brentq(*problem, *settings) for problem in problems]


def brentq(
    f: Any, a: Any, b: Any, args: Any, xtol: Any, rtol: Any, maxiter: Any, full_output: Any,
    disp: Any,
) -> Any:  # fmt: skip
    if active():
        calls.agrees(_compare_brentq)
        for name, item in {"a": a, "b": b, "xtol": xtol, "rtol": rtol}.items():
            calls.numbers(item, name, [0])
    function, most = _bound(f, calls.as_arguments(args)), call(operator.index, maxiter)
    found = call(zeros.brent, function, a, b, xtol, rtol, most, disp)
    return _result(function, found, "brentq", full_output)


def _compare_newton() -> tuple[Any, Any]:
    derivatives = (lambda x, _: 3 * x**2 - 2, lambda x, _: 6 * x)
    cases: list[Any] = [
        (_cubic, x0, slope, (5.0,), 1e-4, 50, curvature, None, 0.0, True, True)
        for x0 in (3.0, np.array([1.5, 4.0]))
        for slope, curvature in ((None, None), (derivatives[0], None), derivatives)
    ]
    return [newton(*case) for case in cases], [optimize.newton(*case) for case in cases]


def newton(
    func: Any, x0: Any, fprime: Any, args: Any, tol: Any, maxiter: Any, fprime2: Any, x1: Any,
    rtol: Any, full_output: Any, disp: Any,
) -> Any:  # fmt: skip
    if active():
        calls.agrees(_compare_newton)
        calls.require(isinstance(args, tuple | list), "`args` that is no tuple")
        calls.require(is_number(tol), "`tol` that is no number")
        x0 = calls.numbers(x0, "x0", kinds="iufc")
        size = x0.value.type.size
    else:
        size = np.size(x0)
    f, slope, curvature = (_bound(one, args) for one in (func, fprime, fprime2))
    most = call(operator.index, maxiter)
    call(zeros.check_newton, tol, most)
    if size in (0, 1):
        if slope is None:
            found, method = call(zeros.secant, f, x0, x1, (rtol, tol), most, disp), "secant"
        else:
            found = call(zeros.newton, f, x0, slope, curvature, (rtol, tol), most, disp)
            method = "halley" if curvature else "newton"
        return _result(f, found, method, full_output)
    if not isinstance(size, int):
        leave_to_scipy_if(python_int(size) < 2, "one starting point in an array of changing size")
    if slope is None:
        found = call(zeros.secant_each, f, x0, tol, most)
    else:
        found = call(zeros.newton_each, f, x0, slope, curvature, tol, most)
    root = root_of(f, found.root)  # type: ignore[arg-type]
    return found._replace(root=root) if calls.flag(full_output) else root
